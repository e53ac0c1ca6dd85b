"""A list after a loop op has appended to it: its items are the rows of arrays.

Where the count is known, the real list gets a tensor for each row, which costs no op until it is
read. Otherwise a `RecordedList` takes the list's place. Whatever cannot be done exactly with
either raises, and the call is then traced again with such loops unrolled.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from gradsmith.capture.runtime.integers import check_sum
from gradsmith.capture.runtime.iterables import Counted, python_int
from gradsmith.capture.runtime.values import Int, as_held, setting
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ops.indexing import whole
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.path_joins import Slot, is_numeric, memory_of
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.scope import Storage, current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.views import IndexView

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# These treat a list as the array that stacking it gives.
_ON_ARRAYS = (
    np.array, np.asarray, np.asanyarray, np.sum, np.mean, np.var, np.std, np.max, np.min, np.prod,
    np.cumsum, np.diff, np.argmax, np.argmin, np.transpose, np.linalg.norm,
)  # fmt: skip
_JOINING = (np.stack, np.vstack, np.hstack, np.concatenate, np.column_stack, sum)


@dataclasses.dataclass
class Trial:
    """One trace in which loops may append. `stand_ins` are all that it made for lists."""

    is_used: bool = False
    stand_ins: list[weakref.ref[ListStandIn]] = dataclasses.field(default_factory=list)

    def has_survivor(self) -> bool:
        return any(reference() is not None for reference in self.stand_ins)


TRIAL: contextvars.ContextVar[Trial | None] = contextvars.ContextVar("appending", default=None)


def with_unrolling_as_fallback(
    trace: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Let loops that append stay loops, unless later code needs the real items."""

    @functools.wraps(trace)
    def tracing(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        trial = Trial()
        try:
            with setting(TRIAL, trial):
                result = trace(*args, **kwargs)
            if trial.has_survivor():
                gc.collect()
            if not trial.has_survivor():  # else a stand-in would reach the caller
                return result
        except Exception:
            if not trial.is_used:
                raise
        with setting(TRIAL, None):
            return trace(*args, **kwargs)

    return tracing


class ListStandIn(Counted):
    """Takes the place of a list whose length is traced. It refuses whatever it does not define."""

    kind = list

    def __init__(self) -> None:
        self.live = None
        if trial := TRIAL.get():
            trial.stand_ins.append(weakref.ref(self))

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError("this needs the items of a list that a traced loop appends to")

    extend = insert = pop = remove = clear = sort = reverse = copy = index = count = refuse
    __setitem__ = __delitem__ = __contains__ = __array__ = __reduce_ex__ = __repr__ = refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __hash__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse


def slot_of(leaf: object) -> Slot:
    """The type of a number or array that can be a row of an array."""
    x = as_tensor(leaf) if is_numeric(leaf) else None
    if x is None or x._dressing or not x._row_major or not is_static(x._type.shape):
        raise TraceError("a traced loop can append only numbers and plain arrays of a fixed shape")
    return Slot(x._type, x._form)


def joined_as(slot: Slot, item: object) -> Tensor:
    """An item as one of this type. As between paths, a number may change in form but not narrow."""
    is_number = slot_of(item).form is Form.PYTHON
    if Slot.holding(item, slot.tensor(slot.fit(item))).type != slot.type or not (
        is_number or slot_of(item).type == slot.type
    ):
        raise TraceError("a traced loop appends to a list whose items differ in type")
    return slot.tensor(slot.fit(item))


def may_be_any_of(rows: Tensor, memory: Sequence[Storage]) -> None:
    """Note that each row may be any of these arrays, or another row. No write then goes unseen."""
    storage = rows._storage
    for other in memory:
        storage.share_with(other)
    storage.links = storage.links or weakref.WeakSet()
    storage.links.add(storage)


class _Row(IndexView):
    """The view that an item has of the array that a loop recorded."""


def rows_of(array: Tensor, form: Form) -> list[Tensor]:
    kind = array._type.with_shape(array._type.shape[1:])
    rest = whole(kind.shape)
    rows = [object.__new__(Tensor) for _ in range(len(array))]
    for i, row in enumerate(rows):
        row._type, row._form, row._seen = kind, form, None
        row._storage, row._views = array._storage, (_Row((i, *rest), ()),)
    return rows


def _source(item: object) -> Storage | None:
    """The recorded array of which the item is a row."""
    is_row = type(item) is Tensor and len(item._views) == 1 and type(item._views[0]) is _Row
    return item._storage if is_row else None  # type: ignore[attr-defined]


def _has_rows(items: object) -> bool:
    if type(items) is not list or not (trial := TRIAL.get()) or not trial.is_used:
        return False
    return any(_source(x[-1] if type(x) is tuple and x else x) for x in items)


def _stacked(items: Sequence[Any]) -> Tensor | None:
    """The items as one new array, with one op for each run of rows; None if they do not fit."""
    if all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        columns = [_stacked(column) for column in zip(*items, strict=True)]
        shapes = {None if column is None else column.shape for column in columns}
        return np.stack(columns, axis=1) if len(shapes) == 1 and None not in shapes else None
    parts = []
    for storage, group in itertools.groupby(items, _source):
        run = list(group)
        if storage is not None:
            positions = [row._views[0].key[0] for row in run]
            span = slice(positions[0], positions[-1] + 1)
            is_span = positions == list(range(span.start, span.stop))
            parts.append(Tensor(storage.read())[span if is_span else np.array(positions)])
        elif all(is_numeric(x) and not getattr(x, "_dressing", None) for x in run):
            parts += [as_tensor(x)[None] for x in run]
        else:
            return None
    return np.concatenate(parts) if len({part._type.shape[1:] for part in parts}) == 1 else None


class RecordedList(ListStandIn):
    """A list whose length only the running code knows. All its items are of one type."""

    def __init__(self, rows: Tensor, slot: Slot, head: Sequence[object] = ()) -> None:
        """`head` has the first items themselves, if they are known."""
        super().__init__()
        self.rows, self.slot, self._head, self._scope = rows, slot, head, current_scope()

    @property
    def length(self) -> Int:
        return python_int(self.rows.shape[0])

    def is_empty(self) -> bool:
        """For calls whose result has other axes then, since `[]` knows nothing of its items."""
        if self._head:
            return False
        has_items = as_tensor(self.length) > 0
        followed = followed_value(has_items)
        if followed is None:
            message = "this list of arrays is empty, which changes the shape of what is made of it"
            require(has_items, ShapeError, f"{message}; test for that with `if`")
        return followed is not None and not followed

    def at(self, position: Int) -> object:
        if type(position) is int and 0 <= position < len(self._head):
            return self._head[position]
        item = self.slot.tensor(self.rows[position]._node)
        if memory_of(item):
            item._storage.share_with(self.rows._storage)
        return item

    def __getitem__(self, key: object) -> object:
        if isinstance(key, slice):
            return RecordedList(self.rows[key], self.slot)
        return self.at(python_int(key))

    def append(self, item: object) -> None:
        if current_scope() is not self._scope:
            self.refuse()
        rows = np.concatenate([self.rows, joined_as(self.slot, item)[None]])
        may_be_any_of(rows, [self.rows._storage, *memory_of(item)])
        self.rows = rows


def counted_rows(items: object) -> Counted | None:
    """A list with recorded rows, for a `for` to run over as a loop op."""
    if not (isinstance(items, list) and _has_rows(items)):
        return None
    kinds = {(x._type, x._form, x._row_major) if type(x) is Tensor else None for x in items}
    if len(kinds) > 1 or None in kinds:
        return None
    before, rows = list(items), _stacked(items)
    assert rows is not None
    may_be_any_of(rows, list({x._storage: None for x in items if x._form is Form.ARRAY}))
    table = RecordedList(rows, slot_of(items[0]))

    def at(i: Int) -> object:
        if type(i) is int:
            return items[i]
        if len(items) != len(before) or any(a is not b for a, b in zip(items, before, strict=True)):
            raise TraceError("a traced loop changes the list that it runs over; use an array")
        return table.at(i)

    return Counted(len(items), at, items)


def call_on_rows(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """A library call on a recorded list as a whole; NotImplemented if it is not one."""
    items: Any = args[0] if args else None
    is_known = any(function is known for known in (*_ON_ARRAYS, *_JOINING))
    if is_known and (type(items) is RecordedList or _has_rows(items)) and "copy" not in kwargs:
        if type(items) is RecordedList and items.rows.ndim > 1 and items.is_empty():
            return function([], *args[1:], **kwargs)
        rows = items.rows.copy() if type(items) is RecordedList else _stacked(items)
        if rows is not None and function in _ON_ARRAYS:
            return as_held(registry.call_function(function, (rows, *args[1:]), kwargs))
        if rows is not None and function is sum and len(args) == 1 and not kwargs:
            return _summed(items, rows)
        if rows is not None and function is not sum and kwargs.keys() <= {"axis"}:
            return _joined(function, rows, *args[1:], **kwargs)
    return NotImplemented


def _summed(items: RecordedList | list[Any], rows: Tensor) -> object:
    if isinstance(items, RecordedList):
        slots = {items.slot}
    elif any(type(x) is tuple for x in items):
        return NotImplemented
    else:  # one row stands for all of its array
        slots = set(map(slot_of, {_source(x) or id(x): x for x in items}.values()))
    if {slot.type.dtype for slot in slots if slot.form} - {rows.dtype} or rows.dtype == bool:
        return NotImplemented  # Python would add in other types than the array's
    form = min(max(slot.form for slot in slots), Form.SCALAR)
    if form is Form.PYTHON and rows.dtype.kind == "i":
        check_sum(rows)
    return Tensor(np.sum(rows, axis=0, dtype=rows.dtype)._node, form)


def _joined(function: object, rows: Tensor, axis: int | None = 0) -> object:
    if function is np.stack:
        return np.moveaxis(rows, 0, axis)
    if type(axis) is not int or axis:
        return NotImplemented
    if function is np.vstack and rows.ndim <= 2:
        return rows if rows.ndim == 2 else rows[:, None]
    if function is np.column_stack:
        return rows.T.copy() if rows.ndim == 2 else NotImplemented
    if function is np.hstack:
        return rows.ravel() if rows.ndim <= 2 else NotImplemented
    if rows.ndim == 1:
        return NotImplemented
    return rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
