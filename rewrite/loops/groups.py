"""Groups of loops: those that write a tape, together with all that read it."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TapeType
from gradsmith.symbolic.ops.control import (
    LOOPS,
    check,
    cond,
    custom_vjp,
    region,
    scan,
    split_operands,
)
from gradsmith.symbolic.ops.drawing import draw

_PURE = (*LOOPS, cond, region, custom_vjp, check, draw)  # although they are not folded


def iterations_of(loop: Node) -> int | None:
    """How often a loop runs, if that is known now."""
    count = fill_value(loop.operands[0]) if loop.op is scan else None
    return None if count is None else max(int(count), 0)


def can_repeat(node: Node) -> bool:
    """Whether a node, with all in its bodies, may be computed more or less often than written."""
    inside = [x for body in bodies_of(node).values() for x in all_nodes(body.outputs)]
    return all(x.op.foldable or not x.op.built_in or x.op in _PURE for x in (node, *inside))


def source_of(tape: Node) -> Node | None:
    """The loop that recorded a tape, if it is in the same graph."""
    return tape.operands[0] if tape.op is get and tape.operands[0].op in LOOPS else None


def tapes_read(loop: Node) -> Sequence[Node]:
    return split_operands(loop.operands, loop.attrs.carries, loop.attrs.tapes)[2]


def tape_groups(outputs: Sequence[Node]) -> list[list[Node]]:
    """The groups whose tapes nothing else touches, each in the order in which its loops run.

    A loop without tapes is a group by itself.
    """
    order = topological_order(outputs)
    groups: dict[Node, set[Node]] = {}
    exposed = {source_of(x) for x in outputs if isinstance(x.type, TapeType)}
    for node in order:
        others = node.operands
        if node.op in LOOPS:
            _, carries, tapes, invariants = split_operands(
                node.operands, node.attrs.carries, node.attrs.tapes
            )
            others = (*carries, *invariants)
            sources = [source_of(tape) for tape in tapes]
            members = {node}.union(*[groups[source] for source in sources if source])
            groups |= dict.fromkeys(members, members)
            if None in sources:
                exposed.add(node)
        exposed.update(source_of(x) for x in others if isinstance(x.type, TapeType))
    found: dict[int, list[Node]] = {}
    for loop in filter(groups.__contains__, order):
        found.setdefault(id(groups[loop]), []).append(loop)
    return [group for group in found.values() if exposed.isdisjoint(group)]
