"""Folding what a loop's counter decides, by computing it for every iteration.

A slice such as `x[4 * i : 4 * i + 4]` is traced with a run-time length. If that is the same in all
iterations it becomes a constant, and a check that always holds is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.loops.groups import iterations_of
from gradsmith.rewrite.loops.parts import Loop
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import (
    bodies_of,
    map_bodies,
    substitute,
    topological_order,
    transform,
)
from gradsmith.symbolic.ir.interpreter import quiet_value
from gradsmith.symbolic.ir.leaves import constant, constant_node, node_of, size_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.ops.shape import arange, require_shape

_MOST_ITERATIONS = 1 << 20


def for_all_iterations(nodes: Sequence[Node], counter: Node, count: int) -> dict[Node, Node]:
    """Those of the scalars that the counter alone decides, each with the stack of its values."""
    decided = {counter}
    for node in topological_order(nodes):
        is_arithmetic = node.op.foldable and node.op.is_elementwise
        if node.op is constant or (is_arithmetic and decided.issuperset(node.inputs)):
            decided.add(node)
    nodes = [node for node in nodes if node in decided]
    return dict(
        zip(nodes, stacked(nodes, {counter: arange.node(length=count)}, count), strict=True)
    )


def _steady(nodes: Sequence[Node], counter: Node, count: int) -> dict[Node, Node]:
    """A constant for each scalar that the counter decides alike every time."""
    found = {}
    for node, stack in for_all_iterations(nodes, counter, count).items():
        values = quiet_value(stack) if stack.is_constant else None
        if values is not None and len(distinct := np.unique(np.asarray(values))) == 1:
            found[node] = constant_node(distinct[0])
    return found


def _with_static_sizes(node: Node) -> Node:
    if node.op is size_value and type(node.attrs.size) is int:
        return node_of(node.attrs.size)
    is_met = node.op is require_shape and node.operands[0].type == node.type
    return node.operands[0] if is_met and not node.label else node


def _folded(node: Node) -> Node:
    count = iterations_of(node)
    if not count or count > _MOST_ITERATIONS:
        return node
    loop = Loop.of(node)
    order = topological_order(loop.outputs)
    if loop.records or not any(x.op is check or definers_in(x.type) for x in order):
        return node
    # The parameters of a body would keep their run-time sizes.
    passed = [x for inner in order if bodies_of(inner) for x in inner.operands]
    if definers_in(tuple(x.type for x in (*node.attrs.body.parameters, *passed))):
        return node
    given = {inner: outer for outer, inner in loop.invariants if outer.op is constant}
    outputs, counter = substitute(loop.outputs, given), loop.control.inner
    sizes = definers_in(tuple(x.type for x in topological_order(outputs)))
    outputs = transform(outputs, _with_static_sizes, _steady(sizes, counter, count))
    tests = [x.operands[1] for x in topological_order(outputs) if x.op is check]
    holding = {x for x, value in _steady(tests, counter, count).items() if value.attrs.value.array}
    outputs = transform(
        outputs, lambda x: x.operands[0] if x.op is check and x.operands[1] in holding else x
    )
    return map_bodies(node, lambda body: body.with_outputs(outputs))


def fold_counters(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with fixed lengths for the slices in loops, and no checks that cannot fail."""
    return transform(in_bodies(outputs, fold_counters), _folded)
