"""Merging loops that differ only in what they record, and branches on one predicate."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.parts import Branches, Loop, replace_nodes
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.symbolic.ir.graph import Body, substitute, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ops.control import LOOPS, cond


def _course(node: Node) -> Body:
    """What decides the carries of a loop, whatever else it and the bodies inside it give."""
    body = node.attrs.body
    steps = body.with_outputs(body.outputs[: 1 + node.attrs.carries])
    bare = current_session().remember((_course, steps), lambda: prune(steps.outputs))
    return body.with_outputs(bare)


def _merged_loops(twins: Sequence[Node]) -> dict[Node, Node]:
    loop = Loop.of(twins[0])
    for twin in twins[1:]:
        loop.records |= Loop.of(twin).records
    return {twin: loop.standing_for(twin) for twin in twins}


def _merged_branches(host: Node, guest: Node) -> dict[Node, Node]:
    """`guest` comes later and has no operand that `host` lacks, so neither needs the other."""
    parts, extra = Branches.of(host), Branches.of(guest)
    inner = dict(parts.inputs)
    renaming = {pair.inner: inner[pair.outer] for pair in extra.inputs}
    for name, nodes in extra.outputs.items():
        parts.outputs[name] += substitute(nodes, renaming)
    parts.types += extra.types
    results, count = parts.results(), len(host.item_types)
    return {host: pack.node(*results[:count]), guest: pack.node(*results[count:])}


def _find_merges(order: Sequence[Node]) -> dict[Node, Node]:
    groups: dict[object, list[Node]] = {}
    for node in order:
        if node.op in LOOPS:
            alike = node.op, node.operands, node.attrs.tapes, node.attrs.reverse
            groups.setdefault(alike, []).append(node)
        elif node.op is cond:
            groups.setdefault(node.operands[0], []).append(node)
    merges: dict[Node, Node] = {}
    for group in [group for group in groups.values() if len(group) > 1]:
        if group[0].op is not cond:
            courses: dict[Body, list[Node]] = {}
            for node in group:
                courses.setdefault(_course(node), []).append(node)
            for twins in courses.values():
                if len(twins) > 1:
                    merges |= _merged_loops(twins)
            continue
        for position, guest in enumerate(group):
            for host in group[:position]:
                is_free = host not in merges and guest not in merges
                if is_free and set(guest.operands) <= set(host.operands):
                    merges |= _merged_branches(host, guest)
    return merges


def merge_twins(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with each loop run once, however many of its tapes are wanted."""
    outputs = list(outputs)
    while merges := _find_merges(topological_order(outputs)):
        outputs = replace_nodes(outputs, merges)
    return in_bodies(outputs, merge_twins)
