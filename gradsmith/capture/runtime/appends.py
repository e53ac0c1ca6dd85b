"""Tracing a loop that appends to lists into a loop op, which records the items on tapes.

While the body is traced, a stand-in takes each list's place. It can be appended to, measured, and
read near its end. Anything else raises, and the loop is then unrolled.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.capture.runtime.int_bits import MOST_UNROLLED, note_as_large_as
from gradsmith.capture.runtime.iterables import python_int
from gradsmith.capture.runtime.recorded_lists import (
    TRIAL,
    ListStandIn,
    RecordedList,
    joined_as,
    may_be_any_of,
    rows_of,
    slot_of,
)
from gradsmith.capture.runtime.state import Snapshot, about_to_change
from gradsmith.capture.runtime.values import Int, Truth, setting
from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.leaves import (
    constant_node,
    dim_of,
    fill_value,
    filled_node,
    new_variable,
    variable,
)
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import results_of
from gradsmith.symbolic.ir.types import BOOL, INT, TensorType
from gradsmith.symbolic.ops import control
from gradsmith.symbolic.ops.indexing import OPERAND, assign_out_, whole
from gradsmith.symbolic.tracer.bodies import Loop, require
from gradsmith.symbolic.tracer.path_joins import ABSENT, Slot, memory_of, outer_inputs
from gradsmith.symbolic.tracer.scope import Scope, Storage, current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import traced_ints

_MOST_KEPT_APART = 32  # iterations; the items of so short a loop are better kept apart
_MOST_APPENDS = 16  # to one list in one iteration
_MOST_RETYPINGS = 3  # of the items that are read, until they are as those that are appended
_MOST_LOOKBACK = 8  # items from the end of a list, which the loop carries

_INNERMOST: contextvars.ContextVar[Appends | None] = contextvars.ContextVar("loop", default=None)


def _variable(node: Node, scope: Scope | None) -> Tensor:
    """A tensor that belongs to `scope`, so that branches and loops inside it carry its writes."""
    result = Tensor(node)
    result._storage.writer = scope
    return result


def _zeros(kind: TensorType) -> Node:
    return filled_node(0, kind.shape, kind.dtype)


def _leaves(item: object) -> tuple[object, ...]:
    return item if type(item) is tuple else (item,)


class _ItemType(NamedTuple):
    slots: tuple[Slot, ...]
    is_tuple: bool

    @classmethod
    def of(cls, item: object) -> _ItemType:
        return cls(tuple(map(slot_of, _leaves(item) or (None,))), type(item) is tuple)


class _Append(NamedTuple):
    """One call of `append` in the body: whether this iteration made it, and with what."""

    is_made: Tensor
    leaves: list[Tensor]


def _with_offset(node: Node) -> tuple[Node, int]:
    """An int as another one plus a constant."""
    if node.op.name in ("add", "subtract") and (step := fill_value(node.operands[1])) is not None:
        base, offset = _with_offset(node.operands[0])
        return base, offset + int(step) * (1 if node.op.name == "add" else -1)
    return node, 0


def _is_set_by_branches(node: Node) -> bool:
    """Whether only branches, and no loop or region, lie between a flag and its one write."""
    if node.op.name == "get" and node.operands[0].op is control.cond:
        arms = node.operands[0].attrs.if_true, node.operands[0].attrs.if_false
        return all(_is_set_by_branches(arm.outputs[node.attrs.item]) for arm in arms)
    return not node.operands


class GrowingList(ListStandIn):
    """Stands for a list in the body of a loop. Its items are numbers, arrays or tuples of them."""

    def __init__(self, real: list[object], loop: Appends) -> None:
        super().__init__()
        self.real, self._loop = real, loop
        self._read_as: _ItemType | None = None
        self._retypings = 0
        self._length = _variable(constant_node(len(real), np.int64), loop.outer)
        self._last: list[list[Tensor]] = []  # the leaves of the items that are read, last first

    def start_iteration(self) -> None:
        self.appends: list[_Append] = []
        self._kind: _ItemType | None = None  # of what this trace of the body has appended
        self._is_read_by_number = False

    @property
    def length(self) -> Int:
        return python_int(self._length)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self._kind.slots if self._kind else self.refuse()

    def append(self, item: object) -> None:
        if _INNERMOST.get() is not self._loop or len(self.appends) == _MOST_APPENDS:
            self.refuse()
        kind = _ItemType.of(item)
        if self._kind not in (None, kind):
            raise TraceError("a traced loop appends values of different types to one list")
        self._kind, leaves = kind, list(map(as_tensor, _leaves(item)))
        self._loop.note_items(leaves)
        kept = [_variable(_zeros(slot.type), self._loop.body) for slot in kind.slots]
        self.appends.append(_Append(_variable(constant_node(False), self._loop.body), kept))
        self.appends[-1].is_made._store(as_tensor(True))
        self._length._store(self._length + 1)
        last = self._last if kind == self._read_as else []  # else the body is traced again
        moves = [(kept, leaves), *zip(last, [leaves, *last], strict=False)]
        for targets, sources in reversed(moves):
            for target, source in zip(targets, sources, strict=True):
                target._store(source)

    def at(self, position: Int) -> object:
        if type(position) is int and 0 <= position < len(self.real):
            _ItemType.of(self.real[position])  # no change to any other kind of item would be seen
            return self.real[position]
        back = self._distance_from_end(position)
        if not 0 < back <= _MOST_LOOKBACK or not (self._read_as or self._kind or self.real):
            self.refuse()
        kind = self._read_as = self._read_as or self._kind or _ItemType.of(self.real[-1])
        while len(self._last) < back:
            self._last.append(self._first_values(kind, len(self._last) + 1))
        if back > len(self.real):
            require(self.length >= back, IndexError, "list index out of range")
        pairs = zip(kind.slots, self._last[back - 1], strict=True)
        leaves = [slot.tensor(x._node) for slot, x in pairs]
        for leaf in filter(memory_of, leaves):
            leaf._storage.share_with(self._loop.items)
        return tuple(leaves) if kind.is_tuple else leaves[0]

    def _first_values(self, kind: _ItemType, back: int) -> list[Tensor]:
        """What carries the item that is `back` from the end, as it is before the loop."""
        if back > len(self.real):
            return [_variable(_zeros(slot.type), self._loop.outer) for slot in kind.slots]
        item = self.real[-back]
        found = _ItemType.of(item)
        if found != kind and (self._loop.is_exact or found.is_tuple or kind.is_tuple):
            raise TraceError("a traced loop reads a list whose items differ in type")
        self._loop.note_items(_leaves(item))
        values = map(joined_as, kind.slots, _leaves(item))
        return [_variable(x._node, self._loop.outer) for x in values]

    def _distance_from_end(self, position: Int) -> int:
        if not isinstance(position, Tensor):
            return -position
        base, offset = _with_offset(position._node)
        end, end_offset = _with_offset(self._length._node)
        if base is self._loop.number:  # as in `states[i]`, with one append an iteration
            self._is_read_by_number = True
            end, end_offset = base, len(self.real) + len(self.appends)
        # A position that is negative at first would count from the end.
        if base is not end or end_offset - offset > len(self.real):
            self.refuse()
        return end_offset - offset

    def __getitem__(self, key: Any) -> object:
        return self.refuse() if isinstance(key, slice) else self.at(python_int(key))

    def end_iteration(self) -> None:
        if self._is_read_by_number and [*map(fill_value, self._flags())] != [True]:
            self.refuse()
        # An arm whose trace was given up has left its flag unset.
        self.appends = [x for x in self.appends if fill_value(x.is_made._node) is not np.False_]
        self.flags = self._flags()
        if not all(map(_is_set_by_branches, self.flags)):
            self.refuse()
        self.is_regular = all(flag.is_constant for flag in self.flags)
        self.values = [x._node for append in self.appends for x in append.leaves]
        carried = [leaf for leaves in self._last for leaf in leaves]
        if self._read_as and self._kind and self._read_as != self._kind:
            if self._retypings == _MOST_RETYPINGS:
                self.refuse()
            self._read_as, self._last, self._retypings = self._kind, [], self._retypings + 1
            carried.append(_variable(_zeros(BOOL), self._loop.outer))
        for leaf in carried:  # a write to a new one makes the loop trace its body again
            leaf._store(leaf)

    def _flags(self) -> list[Node]:
        return [append.is_made._node for append in self.appends]

    def recorded(self) -> list[Node]:
        return [*self.values, *([] if self.is_regular else self.flags)]

    def columns(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        """For each leaf of an item, its values in order, given what `recorded` came to."""
        values, width = arrays[: len(self.values)], len(self.slots)
        columns = [_interleaved(values[i::width]) for i in range(width)]
        if self.is_regular:
            return columns
        is_made = _interleaved(arrays[len(values) :])
        return [column[is_made] for column in columns]

    def check_head(self) -> None:
        """See that the items from before the loop can be rows of one array with the new ones."""
        if self._kind is None or self._kind.is_tuple:
            self.refuse()
        with Scope():
            for item in self.real:
                joined_as(self.slots[0], item)

    def has_another_holder(self) -> bool:
        """Whether the list is held where the loop cannot reach, such as in a caller's variable."""
        # Versions of Python count their own references differently, so compare with a new list.
        self._unshared: list[object] = []
        return sys.getrefcount(self.real) > sys.getrefcount(self._unshared)

    def extend_real(self, columns: Sequence[Tensor]) -> None:
        rows = [rows_of(x, slot.form) for x, slot in zip(columns, self.slots, strict=True)]
        is_tuple = self._kind is not None and self._kind.is_tuple
        self.real.extend(zip(*rows, strict=True) if is_tuple else rows[0])

    def with_traced_length(self, column: Tensor) -> RecordedList:
        (slot,) = self.slots
        rows = np.concatenate([*[joined_as(slot, item)[None] for item in self.real], column])
        if slot.form is Form.ARRAY:
            may_be_any_of(rows, [column._storage, *[s for x in self.real for s in memory_of(x)]])
        return RecordedList(rows, slot, self.real)


def _interleaved(arrays: Sequence[Tensor]) -> Tensor:
    if len(arrays) == 1:
        return arrays[0]
    count, *shape = arrays[0].shape
    return Tensor(np.stack(arrays, axis=1).reshape(count * len(arrays), *shape)._node)


def as_arrays(tapes: Sequence[Node], recorded: Sequence[Node], count: Node) -> list[Tensor]:
    """Each tape's values as the rows of an array."""
    number = new_variable("i", INT)
    values = [new_variable("item", node.type) for node in recorded]
    types = [x.type.with_shape((dim_of(count), *x.type.shape)) for x in values]
    arrays = [new_variable("items", kind) for kind in types]
    outputs = [
        assign_out_.node(array, value, number, key=(OPERAND, *whole(value.type.shape)))
        for array, value in zip(arrays, values, strict=True)
    ]
    own = [number, *arrays, *values]
    sizes = outer_inputs([], outputs, own)
    body = Body.of([*own, *sizes], [constant_node(True), *outputs])
    layout = {"carries": len(arrays), "tapes": len(tapes), "reverse": False}
    operands = [count, *map(_zeros, types), *tapes, *sizes]
    scan = control.scan.node(*operands, body=body, types=(INT, *types), **layout)
    pairs = zip(results_of(scan)[1:], recorded, strict=True)
    return [Tensor(_of_ints(x, item) if x.type.dtype.kind in "biu" else x) for x, item in pairs]


def _of_ints(array: Node, item: Node) -> Node:
    """Ints and flags that no input decides serve as lengths, and as Python's exact ints."""
    length, watcher = array.type.shape[0], traced_ints()
    note_as_large_as(array, item)
    is_short = type(length) is int and length <= MOST_UNROLLED
    if not (is_short or watcher):
        return array
    (alone,) = prune([array])
    # An outside array would give a known value too, but should stay an input.
    if is_short and alone.is_shared and (value := known_value(alone)) is not None:
        return constant_node(value)
    inputs = [x for x in topological_order([alone]) if x.op is variable]
    if watcher and not any(watcher.sources(x).data for x in inputs):
        watcher.mark_counted(array)
    return array


class Appends:
    """The lists that one loop appends to. It `is_exact` if it could be unrolled instead."""

    def __init__(self, snapshot: Callable[[], Snapshot], *, is_exact: bool) -> None:
        self._snapshot, self.is_exact = snapshot, is_exact
        self.outer = current_scope()
        self.lists: list[GrowingList] = []
        # A list holds an array itself, not its value. This is linked to each such array, so that
        # a write to any of them, under any name and in any iteration, invalidates it.
        self.items = Storage(_zeros(BOOL))

    def add(self, real: Any, iterations: Int | None) -> bool:
        """Put a stand-in wherever the loop can reach a container that grew; false if it cannot."""
        if type(real) is not list or TRIAL.get() is None or self._is_short(iterations):
            return False
        state = self._snapshot()
        if not state.holds(real):
            return False
        self.lists.append(GrowingList(real, self))
        state.replace(real, self.lists[-1])
        return not self._snapshot().holds(real)

    def _is_short(self, iterations: Int | None) -> bool:
        return self.is_exact and type(iterations) is int and iterations <= _MOST_KEPT_APART

    def put_back(self, results: Sequence[object] = ()) -> None:
        """Replace the stand-ins by these results, or else by the real lists."""
        for i, growing in enumerate(self.lists):
            self._snapshot().replace(growing, results[i] if results else growing.real)
        self.lists = []

    @contextlib.contextmanager
    def iteration(self, number: Tensor) -> Iterator[None]:
        self.number, self.body = number._node, current_scope()
        for growing in self.lists:
            growing.start_iteration()
        with setting(_INNERMOST, self):
            yield
        for growing in self.lists:
            growing.end_iteration()

    def note_items(self, leaves: Sequence[Any]) -> None:
        for leaf in filter(memory_of, leaves):
            self.items.share_with(leaf._storage)

    def run(
        self, loop: Loop, initial: Sequence[object], iterations: Int | None, start: Truth
    ) -> tuple[list[Any], list[object]]:
        """The loop's leaves and the lists after it."""
        self._check(loop, initial, iterations)
        for growing in self.lists:
            about_to_change(growing.real)
        recorded = [growing.recorded() for growing in self.lists]
        nodes = [node for group in recorded for node in group]
        leaves = loop.run(iterations=iterations, start=start, recorded=nodes)
        if trial := TRIAL.get():
            trial.is_used = True
        try:
            return leaves, self._results(loop, recorded, iterations)
        except Exception as error:  # the loop has taken effect, so it is too late to unroll it
            raise LimitError("a list that a traced loop appends to cannot be read") from error

    def _results(
        self, loop: Loop, recorded: Sequence[Sequence[Node]], iterations: Int | None
    ) -> list[object]:
        arrays = iter(as_arrays(loop.tapes, [x for group in recorded for x in group], loop.count))
        results: list[object] = []
        for growing, group in zip(self.lists, recorded, strict=True):
            columns = growing.columns([next(arrays) for _ in group])
            for column, slot in zip(columns, growing.slots, strict=True):
                if slot.form is Form.ARRAY:
                    may_be_any_of(column, [self.items])
            if growing.is_regular and type(iterations) is int:
                growing.extend_real(columns)
                results.append(growing.real)
            else:
                results.append(growing.with_traced_length(columns[0]))
        return results

    def _check(self, loop: Loop, initial: Sequence[object], iterations: Int | None) -> None:
        if loop.changes(self.items.may_be()):
            raise TraceError("a traced loop writes into an array that a list holds; append a copy")
        if any(isinstance(leaf, GrowingList) for leaf in loop.leaving):
            raise TraceError("a traced loop gives another name to a list that it appends to")
        if self._is_short(iterations):
            raise TraceError("a short loop that appends is unrolled")
        if self.is_exact:
            _check_as_good_as_unrolled(loop, initial)
        for growing in self.lists:
            if not growing.appends:
                growing.refuse()
            if not (growing.is_regular and type(iterations) is int):
                growing.check_head()
                if growing.has_another_holder():  # a stand-in must take its place everywhere
                    raise TraceError("a traced loop appends to a list that has another name")


def _check_as_good_as_unrolled(loop: Loop, initial: Sequence[object]) -> None:
    """Prefer unrolling if it keeps the items known, or gives them other types."""
    tensors = [x for x in initial if isinstance(x, Tensor)]
    if not loop.reads_outer_values() and all(x._node.is_constant for x in tensors):
        raise TraceError("the loop appends values that are known while tracing")
    for i, slot in loop.slots.items():
        ends = [as_tensor(x) for x in (initial[i], loop.leaving[i]) if x is not ABSENT]
        types = {(x.dtype, x._form) for x in ends if x.dtype != bool}
        if types - {(slot.type.dtype, slot.form)}:
            raise TraceError("a variable changes its type from one iteration to the next")
