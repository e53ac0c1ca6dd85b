"""Telling which piece of a piecewise function a point lies in.

A *switch* is a value that changes in steps as the point moves, such as a comparison. A weighted sum
of the switches labels the pieces, so bisection on that label finds where the function may jump.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import FLOAT, Function, TensorType, carries_gradient
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.tensor import Tensor

_STEPS = (
    "sign", "heaviside", "floor", "ceil", "trunc", "rint", "round", "floor_divide", "gammasgn",
    "share_of_larger", "relu_grad",
)  # fmt: skip
_WITH_BRANCH_CUT = ("log", "log2", "log10", "sqrt", "power", "constant_power")
# For an op that jumps and is no step itself, a step that switches with it.
_SWITCH_OF: dict[str, Function] = {
    "remainder": lambda x, y: np.floor(x / y),
    "fmod": lambda x, y: np.trunc(x / y),
    "fraction": lambda x: np.floor(np.log2(np.abs(x))),
    "copysign": lambda _, y: np.signbit(y),
    "arctan2": lambda y, _: np.signbit(y),
}


def piece_label(outputs: Sequence[Node], *sources: Collection[Node]) -> Node | None:
    """The label from the switches that vary with some node of each collection; None if none do."""
    order = topological_order(with_vjp_rules(outputs))
    varying = [depending_on(order, nodes) for nodes in sources]
    switches = [
        cast_to(switch, np.float64)
        for node in order
        if all(node in nodes for nodes in varying)
        for switch in _switches(node, varying)
    ]
    # No sum of a few of these weights equals another.
    terms = [math.sqrt(2 + math.e * i) * np.sum(x) for i, x in enumerate(switches)]
    return functools.reduce(np.add, terms)._node if terms else None


def _switches(node: Node, varying: Sequence[set[Node]]) -> Iterator[Tensor]:
    name, operands = node.op.name if node.op.built_in else "", list(map(Tensor, node.operands))
    if node.op in (cond, region, *LOOPS):
        yield from _in_bodies(node, varying)
    elif not isinstance(node.type, TensorType) or (node.op is get and bodies_of(node.operands[0])):
        return
    elif node.type.dtype.kind == "c":
        if name in _WITH_BRANCH_CUT:
            yield np.signbit(operands[0].imag)
    elif name in _SWITCH_OF:
        yield _SWITCH_OF[name](*operands)
    elif name in _STEPS or (
        not carries_gradient(node.type)
        and any(x in varying[0] and carries_gradient(x.type) for x in node.operands)
    ):
        yield Tensor(node)


def _in_bodies(node: Node, varying: Sequence[set[Node]]) -> Iterator[Tensor]:
    """The label of the arm that is taken, or the sum of those of a loop's iterations."""
    carried = range(1 + node.attrs.carries) if node.op in LOOPS else ()

    def label(body: Body) -> Node | None:
        pairs = list(enumerate(zip(body.parameters, node.operands, strict=True)))
        sources = [[p for i, (p, x) in pairs if x in nodes or i in carried] for nodes in varying]
        return piece_label(body.outputs, *sources)

    bodies, zero = bodies_of(node), constant_node(0.0)
    labels = {name: label(body) for name, body in bodies.items()}
    if not any(labels.values()):
        return
    attrs: dict[str, object] = dict(node.attrs)
    operands, item = node.operands, 0
    if node.op in LOOPS:
        body, item, total = node.attrs.body, len(carried), new_variable("label", FLOAT)
        parameters = [*body.parameters[:item], total, *body.parameters[item:]]
        outputs = [*body.outputs[:item], (Tensor(total) + Tensor(labels["body"] or zero))._node]
        attrs |= {"body": Body.of(parameters, outputs), "carries": item}
        operands = (*operands[:item], zero, *operands[item:])
    else:
        attrs |= {name: body.with_outputs([labels[name] or zero]) for name, body in bodies.items()}
    attrs["types"] = (*node.item_types[:item], FLOAT)
    yield Tensor(get.node(node.op.node(*operands, **attrs), item=item))
