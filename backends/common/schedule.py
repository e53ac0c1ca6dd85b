"""The order in which a graph's nodes are computed."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence

from gradsmith.symbolic.ir.graph import topological_order, users_of, with_nested
from gradsmith.symbolic.ir.leaves import known_zeros, parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import note_of
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.control import LOOPS, check, cond, region, while_loop
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index
from gradsmith.symbolic.tracer.paths import PathChanged

# The most nodes that may move ahead for the sake of one read, which keeps scheduling linear.
_REACH = 100


def overwritten(node: Node) -> Sequence[Node]:
    """The operands that `node` would like to update in place."""
    if node.op in (add_at, assign_out_):
        return node.operands[:1]
    if node.op in LOOPS:
        return node.operands[1 : 1 + node.attrs.carries]
    if node.op in (cond, region):
        results = set(node.item_types)
        return [operand for operand in node.operands if operand.type in results]
    return ()


def _is_array(node: Node) -> bool:
    return isinstance(node.type, TensorType) and bool(node.type.shape)


def guards_path(node: Node) -> bool:
    """Whether the node checks that a call takes the path that was traced."""
    if node.op is region:
        return any(map(guards_path, topological_order(node.attrs.body.outputs)))
    return node.op is check and node.attrs.failure.error is PathChanged


def has_check(node: Node) -> bool:
    return any(x.op is check for x in with_nested(node))


def waits_for_checks(node: Node) -> bool:
    """Whether it may fail or never end without the checks before it, and so is worth a copy.

    An index may fail too, but a copy for each one would make a loop of updates quadratic.
    """
    return any(
        x.op is while_loop or x.op.raises not in (None, IndexError, ValueError)
        for x in with_nested(node)
    )


def _is_scalar_body(order: Sequence[Node], known: Container[Node]) -> bool:
    """Whether the order is free: all is scalars, but for elements added to arrays nothing reads."""
    if not any(node.op is parameter for node in order):
        return False
    read = {node.operands[0] for node in order if node.op is index}
    for node in order:
        if node not in known and not node.is_constant:
            is_result = node.op is get and node.operands[0].op is cond
            if _is_array(node) and not (is_result or node.op is add_at):
                return False
            if has_check(node) or node.op in LOOPS or not read.isdisjoint(overwritten(node)):
                return False
    return True


def _by_line(order: Sequence[Node]) -> list[Node]:
    """The nodes as the user's lines run, and then back. Recomputed ones wait until needed."""
    places = {x: place for x in order if (place := note_of(x).place) and place.location}
    is_backward = any(place.is_backward for place in places.values())
    lines = {
        x: at.location.line for x, at in places.items() if at.location and at[1] == is_backward
    }
    return sorted(lines, key=lambda node: -lines[node] if is_backward else lines[node])


def schedule(outputs: Sequence[Node], known: Container[Node]) -> list[Node]:
    """The nodes to compute, with checks early and each array's reads before its update."""
    order = topological_order(outputs, known)
    checks = [node for node in order if node.op is check or guards_path(node)]
    if checks:
        order = topological_order([*checks, *outputs], known)
    elif _is_scalar_body(order, known):
        order = topological_order([*_by_line(order), *outputs], known)
    # What follows a guard may fail, or never end, on another path. So nothing moves past one.
    guards = itertools.accumulate(map(guards_path, order), initial=0)
    guards_before = dict(zip(order, guards, strict=False))
    counts = itertools.accumulate(map(has_check, order), initial=0)
    checks_before = dict(zip(order, counts, strict=False))
    users = users_of(order)
    done = {node: None for node in order if node in known}
    skipped = len(done)
    visited: set[Node] = set()

    def readers(array: Node) -> Iterator[Node]:
        while array.op.moves >= Moves.PERMUTATION and array not in known:
            array = array.operands[0]
        views = [] if array.is_constant or array.op in (variable, known_zeros) else [array]
        for view in views:
            if view not in visited:
                visited.add(view)
                yield from users[view]
                views += [x for x in users[view] if x.op.moves >= Moves.VIEW and _is_array(x)]

    def move_ahead(reader: Node, writer: Node) -> None:
        needed, seen = [reader], {reader}
        for node in needed:
            if node is writer or len(needed) > _REACH:
                return
            if checks_before[node] > checks_before[writer] and waits_for_checks(node):
                return
            new = [x for x in dict.fromkeys(node.inputs) if x not in done and x not in seen]
            seen.update(new)
            needed += new
        done.update(dict.fromkeys(topological_order([reader], done)))

    for node in order:
        if node not in done:
            for array in filter(_is_array, overwritten(node)):
                for reader in readers(array):
                    if reader not in done and guards_before[reader] == guards_before[node]:
                        move_ahead(reader, node)
            done[node] = None
    return list(done)[skipped:]
