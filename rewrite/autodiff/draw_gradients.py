"""Refusing a gradient that would have to pass through a random draw's parameters.

The sweep cannot see this for a draw of integers, which no cotangent reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from gradsmith.rewrite.autodiff.activity import active_loop_parameters, active_nodes
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import LOOPS, custom_vjp
from gradsmith.symbolic.ops.drawing import draw
from gradsmith.symbolic.ops.shape import stop_gradient


def refuse_gradients_of_draws(targets: Sequence[Node], is_source: Callable[[Node], bool]) -> None:
    if any(node.op is draw for node in all_nodes(targets)):
        _refuse_in(targets, set(filter(is_source, topological_order(targets))))


def _refuse_in(targets: Sequence[Node], sources: Collection[Node]) -> None:
    order = topological_order(targets)
    active, used = active_nodes(order, sources), set(targets)
    for node in reversed(order):
        if node not in used or node.op in (stop_gradient, custom_vjp):
            continue
        # An earlier draw only moves the state on, whatever its parameters.
        used.update(node.inputs[1:] if node.op is draw else node.inputs)
        flags = tuple(operand in active for operand in node.operands)
        if node.op is draw and any(flags):
            raise _missing(node, node.attrs.names[flags.index(True) - 1])
        for body in bodies_of(node).values() if any(flags) else ():
            if node.op in LOOPS:
                flags = active_loop_parameters(body, node.attrs.carries, flags)
            pairs = zip(body.parameters, flags, strict=True)
            _refuse_in(body.outputs, {parameter for parameter, flag in pairs if flag})


def _missing(node: Node, parameter: str) -> MissingGradientError:
    other_way = ', or draw with a Generator and method="cholesky"' if parameter == "cov" else ""
    return MissingGradientError(
        f"a random draw from {node.attrs.method} has no gradient for `{parameter}`; put that "
        f"behind gs.stop_gradient to hold the distribution fixed{other_way}",
        node.origin,
    )
