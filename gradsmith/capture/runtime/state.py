"""The Python state that a traced branch or loop may change: variables, items and attributes."""

from __future__ import annotations

import array
import collections
import copy
import functools
import io
import types
import weakref
from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradsmith.capture.convert.syntax_templates import HOOKS, OUTER
from gradsmith.capture.outside.guards import same_numbers
from gradsmith.capture.outside.libraries import (
    holds_data,
    is_global_generator,
    is_sparse,
    is_stateful,
    is_users_class,
)
from gradsmith.capture.outside.logs import Log
from gradsmith.capture.outside.objects import instance_dict, parts_of, same_objects, slots_of
from gradsmith.capture.outside.recording import current_recording, refuse_change
from gradsmith.capture.pandas_objects import is_pandas
from gradsmith.capture.runtime.values import Block, Truth
from gradsmith.symbolic.errors import TraceError, user_location
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import Tensor

UNBOUND = object()
_HOLD_NOTHING = (Tensor, int, float, str, types.NoneType, type, types.ModuleType)
# These are never carried, so they must not change.
_COMPARED = (set, collections.deque, np.ndarray, bytearray, array.array)
# Joining paths copies lists, dicts and dataclasses, yet the copy may really be its source. As with
# arrays, changing one such twin makes the other unusable. For each trace, by id: one and its twins.
_TWINS: weakref.WeakKeyDictionary[Scope, dict[int, tuple[object, list[object]]]]
_TWINS = weakref.WeakKeyDictionary()


class MaybeBound(NamedTuple):
    """The contents of a variable that only some paths have set."""

    is_bound: Truth
    value: object


class MaybeNone(MaybeBound):
    """The contents of a variable that is None on some paths, as in a search for the best so far."""


class Lost:
    """The contents of a variable that was set in a traced block and not carried out of it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> bool:
        return bool(local(self))


def local(value: object) -> object:
    """What reading a variable with these contents gives."""
    if type(value) is MaybeBound:
        require(value.is_bound, UnboundLocalError, "a variable was read before it was set")
        return value.value
    if type(value) is MaybeNone:
        require(value.is_bound, TypeError, "a variable that is None on this path was used")
        return value.value
    if type(value) is Invalidated:
        value.refuse()
    if type(value) is Lost:
        raise TraceError(
            f"`{value.name}` is set inside a traced branch or loop and read by a nested function "
            "after it; give it a value beforehand"
        )
    return value


def split(contents: object) -> MaybeBound:
    if contents is UNBOUND or type(contents) is Lost:
        return MaybeBound(False, UNBOUND)
    return contents if isinstance(contents, MaybeBound) else MaybeBound(True, contents)


def joined(is_bound: Truth, value: object, *, or_none: bool = False) -> object:
    if isinstance(is_bound, Tensor):
        return (MaybeNone if or_none else MaybeBound)(is_bound, value)
    if is_bound:
        return value
    return None if or_none else UNBOUND


class Place:
    """Somewhere that holds one value: a variable's cell, or an item of a list or dict."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def get(self) -> object:
        if not isinstance(self.holder, types.CellType):
            return self.holder[self.key]
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: object) -> None:
        if not isinstance(self.holder, types.CellType):
            self.holder[self.key] = value
        elif value is not UNBOUND or self.key.startswith(HOOKS):
            self.holder.cell_contents = value
        else:
            self.holder.cell_contents = None
            del self.holder.cell_contents

    @property
    def is_users_variable(self) -> bool:
        return isinstance(self.holder, types.CellType) and not self.key.startswith(HOOKS)

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.holder is other.holder and self.key == other.key

    def __str__(self) -> str:
        if not isinstance(self.holder, types.CellType):
            return f"the item or attribute {self.key!r}"
        return "the returned value" if self.key.startswith(HOOKS) else f"`{self.key}`"


def _cells(function: Function) -> list[Place]:
    named = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    return [Place(cell, name) for cell, name in named if name not in (HOOKS, OUTER)]


class Variables(NamedTuple):
    """The variables that a statement's blocks bind, as the closure of a function."""

    closure: Block
    needed: Sequence[str]
    read_by_closures: Sequence[str]

    def partition(self) -> tuple[list[Place], list[Place]]:
        """Those that must be carried out of the blocks, and those that need not be."""
        carried, others = [], []
        for place in _cells(self.closure):
            is_set = split(place.get()).value is not UNBOUND
            if place.key in self.needed or (is_set and place.key in self.read_by_closures):
                carried.append(place)
            else:
                others.append(place)
        order = [*self.needed, *self.read_by_closures]
        return sorted(carried, key=lambda place: order.index(place.key)), others


NO_VARIABLES = Variables(lambda: None, (), ())


class Snapshot:
    """All the state that some functions can reach, to see what they changed and to undo that."""

    def __init__(self, functions: Iterable[object], variables: Variables) -> None:
        self.needed, self._unneeded = variables.partition()
        self._cells: dict[Place, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._others: list[tuple[Any, Any]] = []
        self.irreversible: Any = None
        self.tensors: list[Tensor] = []
        self._writes = current_recording().writes
        self._checkpoint = self._writes.checkpoint()
        self._collect([*functions, variables.closure, *self._writes.held()])

    def _collect(self, stack: list[object]) -> None:
        recording = current_recording()
        seen: set[int] = set()
        while stack:
            value = stack.pop()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            if isinstance(value, _HOLD_NOTHING) or id(value) in seen:
                continue
            seen.add(id(value))
            if recording.label_if_outliving(value):
                continue
            if isinstance(value, types.FunctionType):
                cells = {place: place.get() for place in _cells(value)}
                self._cells.update(cells)
                stack += [*cells.values(), value.__defaults__, vars(value)]
            elif isinstance(value, list):
                self._containers.append((value, list(value)))
                stack += value
            elif isinstance(value, dict | _Slots):
                self._containers.append((value, dict(value)))
                stack += [*value, *value.values()]
            elif isinstance(value, tuple | frozenset | KeysView | ValuesView | ItemsView):
                stack += value
            elif isinstance(value, _COMPARED) or is_sparse(value) or is_pandas(value):
                before = value.copy() if hasattr(value, "copy") else copy.copy(value)
                self._others.append((value, before))
                stack += _objects_in(value)
            elif isinstance(value, types.MethodType | types.BuiltinMethodType):
                stack += [value.__self__, getattr(value, "__func__", None)]
            elif isinstance(value, functools.partial):
                stack += [value.func, value.args, value.keywords]
            elif type(value).__module__.startswith("gradsmith."):
                stack.append(instance_dict(value).get("_function"))
            elif is_global_generator(value):
                continue  # SciPy's distributions hold it, and a draw from it is refused anyway
            elif is_stateful(value) or _has_more_to_read(value):
                self.irreversible = value
            elif holds_data(value):
                stack += [getattr(value, "__dict__", None), _Slots(value)]
            if is_users_class(type(value)):
                stack += [getattr(value, "__dict__", None), _Slots(value)]

    def changes(self) -> dict[Place, object]:
        """The places that matter later and now hold something else."""
        changed = {
            place: place.get()
            for place, before in self._cells.items()
            if place.get() is not before and place not in self._unneeded
        }
        for container, before in self._containers:
            if _keys(container) != _keys(before):
                _refuse_growth(container)
            for key in _keys(container):
                if container[key] is not before[key]:
                    changed[Place(container, key)] = container[key]
        for value, before in self._others:
            if not _same(value, before):
                _refuse_growth(value)
        for holder, key in self._writes.changed_items(self._checkpoint):
            changed[Place(holder, key)] = holder[key]
        return changed

    def held(self) -> list[Tensor]:
        """Everything that the state holds now and that may be needed later."""
        values = [place.get() for place in self._cells if place not in self._unneeded]
        return Snapshot([*values, *[found for found, _ in self._containers]], NO_VARIABLES).tensors

    def holds(self, container: object) -> bool:
        return any(found is container for found, _ in self._containers)

    def replace(self, old: object, new: object) -> None:
        """Put `new` in each variable, item and attribute that holds `old`."""
        items = [Place(found, key) for found, _ in self._containers for key in _keys(found)]
        for place in (*self._cells, *items):
            if place.get() is old:
                place.set(new)

    def restore(self) -> None:
        self._writes.roll_back(self._checkpoint)
        for place, before in self._cells.items():
            place.set(before)
        for value, before in (*self._containers, *self._others):
            if isinstance(value, list | bytearray | array.array):
                value[:] = before
            elif is_sparse(value):
                vars(value).update(vars(before.copy()))
            elif is_pandas(value):
                if not _same(value, before):
                    value.__init__(before.copy())
            elif isinstance(value, np.ndarray):
                if not _same(value, before):
                    value[...] = before
            else:
                value.clear()
                (value.extend if isinstance(value, collections.deque) else value.update)(before)

    def commit(self, contents: dict[Place, object]) -> None:
        """Leave the state as it is after the traced statement."""
        for place in self._unneeded:
            place.set(Lost(place.key))
        for place, value in contents.items():
            place.set(value)


class _Slots(MutableMapping[str, object]):
    """The `__slots__` of an object, seen as a dict."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._names = [name for name in slots_of(owner) if not name.startswith("__")]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> object:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: object) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)


def _keys(container: list[object] | Mapping[object, object]) -> list[object]:
    return list(range(len(container)) if isinstance(container, list) else container)


def _objects_in(collection: object) -> Iterable[object]:
    if isinstance(collection, np.ndarray):
        return collection.flat if collection.dtype == object else ()
    return collection if isinstance(collection, set | collections.deque) else ()


def _has_more_to_read(value: object) -> bool:
    if not isinstance(value, io.IOBase) or value.closed or not value.readable():
        return False
    return not isinstance(value, io.StringIO | io.BytesIO) or value.tell() < len(value.getvalue())


def _same(value: Any, before: Any) -> bool:
    if is_pandas(value):
        return value.equals(before)
    if is_sparse(value):
        return not (value != before).nnz
    if isinstance(value, collections.deque):
        return same_objects(value, before)
    return same_numbers(value, before) if isinstance(value, np.ndarray) else value == before


class GrowthError(TraceError):
    """A traced branch or loop added to `container`, or changed it in a way that is not carried."""

    container: object = None

    def about(self, container: object) -> GrowthError:
        self.container = container
        return self


def _refuse_growth(container: object) -> None:
    raise GrowthError(
        f"a branch or loop that depends on traced values adds to, or changes, a Python "
        f"{'object' if isinstance(container, _Slots) else type(container).__name__}; write into an "
        "array made beforehand with room to spare and slice it afterwards, or set the item or "
        "attribute before the branch or loop"
    ).about(container)


class Invalidated:
    """An item of a container whose twin was changed."""

    def __init__(self) -> None:
        self._where = user_location()

    def refuse(self, *_: object) -> NoReturn:
        raise TraceError(
            f"this list, dict or object may be the one that was changed at {self._where}, and "
            "whether it is is known only at run time; copy one of the two"
        )

    __bool__ = __float__ = __eq__ = __array__ = __iter__ = __getitem__ = refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = refuse


def link_twins(copy: object, source: object) -> object:
    """`copy`, after noting that each container in it may be the one at that place in `source`."""
    scope, parts, sources = current_scope(), parts_of(copy), parts_of(source)
    if scope is None or copy is source:
        return copy
    if parts and sources and not isinstance(copy, tuple):
        twins = _TWINS.setdefault(scope.root, {})
        for one, other in ((copy, source), (source, copy)):
            twins.setdefault(id(one), (one, []))[1].append(other)
    for key in parts.keys() & sources.keys():
        link_twins(parts[key], sources[key])
    return copy


def about_to_change(container: object, *, is_journalled: bool = False) -> None:
    """Note a change to the copy of an outside container, and invalidate the twins of any.

    An outside object itself may change only through the journal of writes.
    """
    recording, scope = current_recording(), current_scope()
    if type(container) is Log:
        container.give_up()
    if id(container) in recording.writes.detached:
        refuse_change(recording.writes.detached[id(container)][1])
    label = recording.label_if_outliving(container)
    if label is None:
        recording.strangers.note_changed(container)
        if is_users_class(type(container)) and id(container) not in recording.strangers.made:
            recording.freezer.originals.remember(container, may_be_new=True)
    elif id(container) in recording.writes.copies:
        recording.check_may_write(label)
        recording.writes.touch(container)
    elif not is_journalled:
        refuse_change(label)
    twins = _TWINS.get(scope.root, {}) if scope else {}
    near = twins[id(container)][1] if id(container) in twins else []
    farther = [other for source in near for other in twins[id(source)][1]]
    for twin in (*near, *farther):
        if twin is not container and not isinstance(twin, tuple):
            if label := recording.label_if_outliving(twin):
                refuse_change(label)
            for key in parts_of(twin):
                if isinstance(twin, list | dict):
                    twin[key] = Invalidated()
                else:
                    object.__setattr__(twin, key, Invalidated())
