"""Which values of a graph go to memory. All others are computed where they are used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from gradsmith.backends.native.functions.formulas import formula_for
from gradsmith.backends.native.planning.native_ops import (
    COMBINERS,
    CONTROL,
    RUNNING,
    UPDATES,
    consumed_by,
    domain_of,
    is_array,
    is_gather,
    is_generated,
    is_reduction,
    is_routine,
    is_update,
    name_of,
    summed_length,
    volume,
)
from gradsmith.backends.native.planning.terms import sizes_needed, split_axes
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import is_view

_CHEAP = 2.0  # cycles that cost no more to spend again than to store and load their result
_LONGEST = 40  # ops in one expression, which bounds the depth of recursion too
_GUARD = 1.5


def is_statement(node: Node) -> bool:
    """Whether each element of a native node can be written as one expression, or one reduction."""
    others = (*CONTROL, *RUNNING, "get", "check")
    if name_of(node) == "concatenate":
        return is_gather(node)
    return not (is_update(node) or is_routine(node)) and name_of(node) not in others


def cycles_of(node: Node) -> float:
    """What one vector of a native node costs, beyond its operands."""
    name = name_of(node)
    if node.op.is_elementwise:
        formula = formula_for(name, [x.type.dtype for x in node.operands], node.type.dtype)
        return formula.cycles if formula else 0
    if name in RUNNING:
        return 16.0  # one element at a time
    if name in COMBINERS or name == "embed_diagonal":
        return 0.5
    return 0 if is_view(node) or is_generated(node) else _GUARD


def is_repeated(user: Node, operand: Node) -> bool:
    """Whether `user` reads the elements of `operand` more than once."""
    if name_of(user) in ("broadcast", "contract", "correlate", "index", "embed_diagonal"):
        return volume(domain_of(user)[0]) > volume(operand.type.shape)
    return False


def choose_stored(
    order: Sequence[Node], outside: Container[Node], wanted: set[Node], recomputed: Container[Node]
) -> set[Node]:
    """The nodes of `order` that are in memory.

    Those `outside` come from elsewhere, and those `wanted` must be stored. Those in `recomputed`
    are not stored merely to save work.
    """
    stored = set(wanted)
    uses: Counter[Node] = Counter()
    repeated = set()
    for node in reversed(order):
        stored.update(sizes_needed(node))
        if node in outside:
            stored.add(node)
            continue
        name = name_of(node)
        if not is_statement(node) or is_reduction(node):
            stored.add(node)
        if (
            name in (*CONTROL, "check")
            or is_routine(node)
            or (name == "reshape" and split_axes(node) is None)
        ):
            stored.update(node.operands)
        passes_on = is_view(node) and node not in stored
        for operand in set(node.operands):
            uses[operand] += uses[node] if passes_on else 1
            if is_repeated(node, operand) or (passes_on and node in repeated):
                repeated.add(operand)

    cycles: dict[Node, float] = {}
    length: dict[Node, int] = {}
    depth: dict[Node, int] = {}
    for node in order:
        if node not in stored:
            operands = [x for x in set(node.operands) if x not in stored]
            times = summed_length(node) if name_of(node) in COMBINERS else 1
            cycles[node] = times * (cycles_of(node) + sum(cycles[x] for x in operands))
            length[node] = times * (1 + sum(length[x] for x in operands))
            depth[node] = 1 + max((depth[x] for x in operands), default=0)
            limit = _CHEAP if is_array(node) else -1 if node.operands else 0
            is_shared = uses[node] > 1 and cycles[node] > limit
            is_repeating = node in repeated and cycles[node] > 0
            saves_work = (is_shared or is_repeating) and not (is_view(node) and is_array(node))
            is_wanted = (saves_work or length[node] > _LONGEST) and node not in recomputed
            if is_wanted or depth[node] > _LONGEST:
                stored.add(node)
    _read_before_writes(order, stored)
    return stored


def _read_before_writes(order: Sequence[Node], stored: set[Node]) -> None:
    """Store what is read from an array and used after a write, so that the write is in place."""
    writers: dict[Node, int] = {}  # for each array, a bit for each node that would write into it
    after: dict[Node, int] = {}  # the writers that a node comes after, or is
    for number, node in enumerate(node for node in order if consumed_by(node)):
        after[node] = 1 << number
        for position in consumed_by(node):
            if name_of(array := node.operands[position]) != "variable":
                writers[array] = writers.get(array, 0) | 1 << number
    reads: dict[Node, int] = {}  # the writers of the arrays that a node's expression reads
    for node in order if writers else ():
        for x in node.inputs:
            after[node] = after.get(node, 0) | after.get(x, 0)
        for position, x in enumerate(node.operands):
            is_late = reads.get(x, 0) & after[node] & ~after.get(x, 0)
            if is_late and x not in stored and (position or name_of(node) not in UPDATES):
                while name_of(x) == "broadcast":
                    x = x.operands[0]
                stored.add(x)
            mask = (writers if x in stored else reads).get(x, 0)
            reads[node] = reads.get(node, 0) | mask
