"""Lists that a long loop appends to. Their items become rows of arrays, so the loop stays a loop.

Whatever this cannot do exactly is a TraceError, upon which the loop is unrolled instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.capture.state import Place, Snapshot, cells_of
from gradsmith.capture.values import about_to_change
from gradsmith.symbolic.dims import is_static
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.graph import topological_order
from gradsmith.symbolic.leaves import variable
from gradsmith.symbolic.node import Node
from gradsmith.symbolic.ops.shape import filled
from gradsmith.symbolic.paths import memory_of
from gradsmith.symbolic.scope import Storage, current_scope
from gradsmith.symbolic.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.trees import Structure, flatten_tree
from gradsmith.symbolic.views import rows_of
from gradsmith.tracing import is_float, is_written

_MOST_LEAVES = 32  # of one item; each takes an array


class _Gatherer(list[Any]):
    """Stands for a list in a loop's body. It holds only the last item, and only if that is read."""

    def __init__(self, real: list[Any], appends: Appends, *, is_read: bool) -> None:
        super().__init__(real[-1:] * is_read)
        self.real, self._appends, self._is_read = real, appends, is_read

    def append(self, item: Any) -> None:
        self._appends.add(self.real, item)
        self[:] = [item] * self._is_read


class Appends:
    """While it is open, the variables in `names` hold gatherers in place of their lists.

    `names` says of each whether the body reads its last item. It makes no other use of them.
    """

    def __init__(self, body: Any = None, names: Mapping[str, bool] = {}, trips: int = 0) -> None:
        places = [p for p in cells_of(body) if p.key in names] if names else []
        self._gatherers: dict[Place, _Gatherer] = {
            p: _Gatherer(p.get(), self, is_read=names[p.key])
            for p in places
            if type(p.get()) is list
        }
        self._trips, self._scope = trips, current_scope()
        self._buffers: dict[Any, Tensor] = {}
        # Of the last trip that was traced: each item, and each array in one with its value then.
        self._items: list[tuple[list[Any], Structure, list[tuple[Tensor, Form]]]] = []
        self._arrays: list[tuple[Tensor, Storage, Node]] = []
        self._aliases: list[tuple[Tensor, int, bool]] = []  # buffers that may hold carried arrays
        self._twins: dict[tuple[Storage, Storage], None] = {}  # or the same arrays

    def __enter__(self) -> Appends:
        for gatherer in self._gatherers.values():
            about_to_change(gatherer.real)
        for place, gatherer in self._gatherers.items():
            place.set(gatherer)
        return self

    def __exit__(self, *_: Any) -> None:
        for place, gatherer in self._gatherers.items():
            place.set(gatherer.real)

    def refuse_other_ways_in(self, state: Snapshot) -> None:
        lists = [id(gatherer.real) for gatherer in self._gatherers.values()]
        for place, gatherer in self._gatherers.items():
            is_shared = state.readers[place] > 1 or lists.count(id(gatherer.real)) > 1
            if is_shared or state.reaches(gatherer.real):
                raise TraceError(f"the list {place} can be reached by another name")

    def start_trip(self, number: Tensor) -> None:
        self._number, self._items, self._arrays = number, [], []
        self._holds_data = False

    def add(self, real: list[Any], item: Any) -> None:
        leaves, structure = flatten_tree(item)
        if len(leaves) > _MOST_LEAVES or not all(map(_is_plain_float, leaves)):
            raise TraceError("it appends something other than a few floats or arrays of them")
        if not (leaves and _is_immutable(structure)):
            raise TraceError("it appends a list, dict or object, which may change afterwards")
        columns = []
        for position, leaf in enumerate(map(as_tensor, leaves)):
            # The type of an item is known only inside the loop, but its buffer belongs outside.
            key = len(self._items), position, leaf._type
            if key not in self._buffers:
                self._buffers[key] = filled(0, leaf._type.with_shape((self._trips, *leaf.shape)))
                self._buffers[key]._storage.writer = self._scope
            buffer = self._buffers[key]
            buffer[self._number] = leaf
            columns.append((buffer, leaf._form))
            self._arrays += [(buffer, x, x.node) for x in memory_of(leaf)[:1]]
            read = topological_order([leaf._node])
            self._holds_data |= any(x.op is variable and x is not self._number._node for x in read)
        self._items.append((real, structure, columns))

    def end_trip(self, entering: Sequence[Any], leaving: Sequence[Any]) -> None:
        """A list holds an array itself, so note whether one may change after it was appended."""
        scope = current_scope()
        assert scope is not None
        carried = {x._storage for x in entering if memory_of(x)}
        writes_carried = any(is_written(x) for x in entering if memory_of(x))
        self._aliases, self._is_exact = [], True
        for buffer, storage, node in self._arrays:
            memory = set(storage.may_be())
            was_carried = not carried.isdisjoint(memory)
            is_own = all(map(scope.owns, [storage] if was_carried else memory))
            self._is_exact &= is_own and storage.node is node and storage.spoilt_at is None
            if was_carried or any(memory.intersection(memory_of(x)) for x in leaving):
                self._is_exact &= not writes_carried
                self._aliases += [
                    (buffer, i, was_carried)
                    for i, x in enumerate(leaving)
                    if (carried | memory).intersection(memory_of(x))
                    or (was_carried and memory_of(entering[i]))
                ]
            for other, its_storage, _ in self._arrays:
                if its_storage in memory:
                    self._twins[buffer._storage, other._storage] = None

    def refuse_inexact(self) -> None:
        """Judge the last trip that was traced, since earlier ones did not carry all yet."""
        if not self._is_exact:
            raise TraceError("it appends an array that may change afterwards")
        if self._items and not self._holds_data:
            raise TraceError("it appends values that are better kept known")

    def finish(self, first: Sequence[Any], last: Sequence[Any]) -> None:
        """Extend the lists, given the leaves that the loop carried in and out."""
        for one, other in self._twins:
            one.link(other)
        for buffer, i, was_carried in self._aliases:
            for storage in memory_of(last[i]) + memory_of(first[i]) * was_carried:
                buffer._storage.link(storage)
        trips: dict[int, list[Any]] = {}
        for real, structure, columns in self._items:
            rows = zip(*[rows_of(*column) for column in columns], strict=True)
            trips.setdefault(id(real), []).append(map(structure.build, rows))
        for gatherer in self._gatherers.values():
            for items in zip(*trips.get(id(gatherer.real), []), strict=True):
                gatherer.real.extend(items)


def _is_immutable(structure: Structure) -> bool:
    is_tuple = structure.kind is not None and issubclass(structure.kind, tuple)
    return structure.kind is None or (is_tuple and all(map(_is_immutable, structure.children)))


def _is_plain_float(leaf: Any) -> bool:
    if not is_float(leaf):
        return False
    x = as_tensor(leaf)
    return is_static(x._type.shape) and x._row_major and not x._dressing
