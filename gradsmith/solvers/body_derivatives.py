"""Derivatives of the functions that solvers hold: bodies of (*closed, x) with one result."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.rewrite.autodiff.differentiate import backpropagate
from gradsmith.rewrite.sparsity.jacobian_matrices import dense_jacobians
from gradsmith.solvers.callbacks import Callback
from gradsmith.symbolic.ir.graph import Body, all_nodes
from gradsmith.symbolic.ir.leaves import filled_node, known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.control import region
from gradsmith.symbolic.tracer.tensor import Tensor


def opened(body: Body) -> tuple[Node, Node]:
    """The result on a fresh variable for `x`, and that variable."""
    *closed, last = body.parameters
    x = new_variable("x", last.type)
    return body.inline([*closed, x])[0], x


def _derived(body: Body, derive: Callable[[Node, Node], Node]) -> Body:
    result, x = opened(body)
    return Body.of([*body.parameters[:-1], x], [derive(result, x)])


def gradient_of_sum(body: Body) -> Body:
    def derive(result: Node, x: Node) -> Node:
        (found,) = backpropagate([result], [filled_node(1, *result.tensor_type)], [x])[1]
        return found or known_zeros.node(type=x.type)

    return _derived(body, derive)


def jacobian(body: Body) -> Body:
    return _derived(body, lambda result, x: dense_jacobians([result], [x])[0][0])


def derived_callback(function: Callback, derive: Callable[[Body], Body]) -> Callback:
    """One of the derivatives above, of a callback."""
    nodes = derive(function.body()).inline([*function.closed, *function.arguments])
    return Callback.of(function.arguments, nodes)


def applied(body: Body, operands: Sequence[Tensor], types: Sequence[TensorType]) -> list[Tensor]:
    """A body's results in a rule, whose operands are placeholders and so cannot define sizes."""
    nodes = [*body.parameters, *all_nodes(body.outputs)]
    if any(node.inputs is not node.operands for node in nodes):
        return list(region(*operands, body=body, errstate=(), types=tuple(types)))
    return list(map(Tensor, body.inline([x._node for x in operands])))
