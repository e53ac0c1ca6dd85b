"""List comprehensions. They are unrolled, unless each item calls a solver.

Arithmetic that is unrolled can be packed into array ops again, and a solve cannot. So there the
items after the first come from one loop op, which writes them into the rows of arrays.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator

from gradsmith.capture.runtime.calls import iterated
from gradsmith.capture.runtime.iterables import Counted, as_counted
from gradsmith.capture.runtime.loops import attempt_as_op
from gradsmith.capture.runtime.recorded_lists import TRIAL, rows_of, slot_of
from gradsmith.capture.runtime.state import NO_VARIABLES, Snapshot
from gradsmith.capture.runtime.values import Int
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ops.shape import filled
from gradsmith.symbolic.tracer.path_joins import is_numeric, memory_of
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import flatten_tree

Comprehension = Callable[[Iterable[object]], list[object]]

_FEWEST_ITEMS = 4
_SOLVES = contextvars.ContextVar("solves", default=0)


def note_solve() -> None:
    _SOLVES.set(_SOLVES.get() + 1)


def listed(items: object, comprehension: Comprehension) -> list[object]:
    """`comprehension(items)`."""
    trial = TRIAL.get()
    if trial is None or not isinstance(items, Tensor | range | list | Counted):
        return comprehension(items)  # type: ignore[arg-type]
    remaining, solves = iterated(items), False

    def until_a_solve() -> Iterator[object]:
        nonlocal solves
        for item in remaining:
            before = _SOLVES.get()
            yield item
            solves = _SOLVES.get() != before
            break
        yield from () if solves else remaining

    found = comprehension(until_a_solve())
    if not solves:
        return found
    sequence, rest = as_counted(items), None
    if sequence is not None and type(sequence.length) is int and sequence.length >= _FEWEST_ITEMS:
        rest = _by_loop(sequence, comprehension, found[0])
    trial.is_used |= rest is not None
    return found + (comprehension(remaining) if rest is None else rest)


def _by_loop(sequence: Counted, comprehension: Comprehension, first: object) -> list[object] | None:
    """The items after the first, if a loop op can compute them."""
    leaves, structure = flatten_tree(first)
    try:
        slots = {i: slot_of(leaf) for i, leaf in enumerate(leaves) if is_numeric(leaf)}
    except TraceError:
        return None
    count = sequence.length - 1
    tables = {i: filled(0, x.type.with_shape((count, *x.type.shape))) for i, x in slots.items()}

    def iteration(number: Int) -> bool:
        found, layout = flatten_tree(comprehension([sequence.at(number)])[0])
        memory, scope = [x for leaf in found for x in memory_of(leaf)], current_scope()
        is_new = scope and len(set(memory)) == len(memory) and all(map(scope.owns, memory))
        if not (is_new and layout == structure):
            raise TraceError("the items of a comprehension differ in structure, or share memory")
        for i, leaf in enumerate(found):
            if slot_of(leaf) != slots[i] if i in slots else not _is_same(leaf, leaves[i]):
                raise TraceError("the items of a comprehension differ in type")
            if i in slots:
                tables[i][number - 1] = leaf
        return True

    snapshot = functools.partial(Snapshot, [comprehension], NO_VARIABLES)
    if attempt_as_op(iteration, snapshot, first=1, iterations=count) is not None:
        return None
    rows = {i: rows_of(Tensor(table._node), slots[i].form) for i, table in tables.items()}
    return [
        structure.build(rows[i][k] if i in rows else leaf for i, leaf in enumerate(leaves))
        for k in range(count)
    ]


def _is_same(one: object, other: object) -> bool:
    return one is other is None or (type(one) is type(other) is str and one == other)
