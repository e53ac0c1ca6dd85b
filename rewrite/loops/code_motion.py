"""Loop-invariant code motion: work that is the same on every iteration leaves the loop."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.loops.parts import Input, Loop, absent
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import (
    Body,
    all_nodes,
    substitute,
    topological_order,
    transform,
    with_nested,
)
from gradsmith.symbolic.ir.leaves import constant_node, new_variable, parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import is_view
from gradsmith.symbolic.ir.tuples import results_of, unpacked
from gradsmith.symbolic.ir.types import BOOL, TensorType
from gradsmith.symbolic.ops.control import LOOPS, check, cond, scan, while_loop
from gradsmith.symbolic.ops.elementwise import greater
from gradsmith.symbolic.ops.indexing import index


def _worth_hoisting(loop: Loop) -> list[Node]:
    """The largest invariant expressions of the body. Views cost nothing and stay, unlike reads."""
    order = topological_order(loop.outputs)
    invariant = {pair.inner for pair in loop.invariants}
    has_check = any(node.op is check for node in all_nodes(loop.outputs))
    for node in order:
        is_fixed = node.op is not parameter and not definers_in(node.type)
        # A check in the body may be all that keeps an inner loop from running for ever.
        may_not_end = has_check and any(x.op is while_loop for x in with_nested(node))
        if is_fixed and not may_not_end and invariant.issuperset(node.inputs):
            invariant.add(node)
    wanted = set(loop.outputs)
    hoisted = []
    for node in reversed(order):
        if node in wanted:
            is_read = node.op is index and (len(node.operands) > 1 or node.type.ndim == 0)
            stays = not node.operands or (is_view(node) and not is_read)
            if node in invariant and isinstance(node.type, TensorType) and not stays:
                hoisted.append(node)
            else:
                wanted.update(node.inputs)
    return hoisted[::-1]


def _only_if_it_runs(loop: Loop, nodes: Sequence[Node]) -> list[Node]:
    """The nodes computed under a branch, since they may raise or warn where the loop would not."""
    control = loop.control.outer
    runs = greater.node(control, constant_node(0)) if loop.op is scan else control
    inputs = [new_variable("runs", BOOL), *[pair.inner for pair in loop.invariants]]
    guarded = cond.node(
        runs,
        *[pair.outer for pair in loop.invariants],
        if_true=Body.of(inputs, nodes),
        if_false=Body.of(inputs, [absent(node.type) for node in nodes]),
        types=tuple(node.type for node in nodes),
    )
    return results_of(guarded)


def _cannot_fail(node: Node) -> bool:
    """True of reading a fixed element of an operand."""
    return node.op is index and [x.op for x in node.inputs] == [parameter]


def _hoisted(node: Node) -> Node:
    if node.op not in LOOPS:
        return unpacked(node)
    loop = Loop.of(node)
    nodes = _worth_hoisting(loop)
    safe = [x for x in nodes if loop.surely_runs or _cannot_fail(x)]
    risky = [x for x in nodes if x not in safe]
    outside = substitute(safe, {inner: outer for outer, inner in loop.invariants})
    outside += _only_if_it_runs(loop, risky) if risky else []
    loop.invariants += map(Input, outside, safe + risky)
    return loop.standing_for(node) if nodes else node


def hoist(outputs: Sequence[Node]) -> list[Node]:
    return transform(in_bodies(outputs, hoist), _hoisted)
