"""The Python state that a traced branch or loop may change: variables, items and attributes."""

from __future__ import annotations

import array
import collections
import copy
import functools
import io
import types
from collections.abc import Callable, ItemsView, Iterable, KeysView, Sequence, ValuesView
from typing import Any, NamedTuple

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
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import is_pandas
from gradsmith.capture.runtime.joined_copies import Invalidated
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.tensor import Tensor

UNBOUND: Any = object()
_HOLD_NOTHING = (Tensor, int, float, str, types.NoneType, type, types.ModuleType)
# These are never carried, so they must not change.
_COMPARED = (set, collections.deque, np.ndarray, bytearray, array.array)


class MaybeBound(NamedTuple):
    """The contents of a variable that only some paths have set."""

    is_bound: Any
    value: Any


class MaybeNone(MaybeBound):
    """The contents of a variable that is None on some paths, as in a search for the best so far."""


class Lost:
    """The contents of a variable that was set in a traced block and not carried out of it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __bool__(self) -> bool:
        return local(self)


def local(value: Any) -> Any:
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


def split(contents: Any) -> MaybeBound:
    if contents is UNBOUND or type(contents) is Lost:
        return MaybeBound(False, UNBOUND)
    return contents if isinstance(contents, MaybeBound) else MaybeBound(True, contents)


def joined(is_bound: Any, value: Any, *, or_none: bool = False) -> Any:
    if isinstance(is_bound, Tensor):
        return (MaybeNone if or_none else MaybeBound)(is_bound, value)
    return value if is_bound else None if or_none else UNBOUND


class Place:
    """Somewhere that holds one value: a variable's cell, or an item of a list or dict."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def get(self) -> Any:
        if not isinstance(self.holder, types.CellType):
            return self.holder[self.key]
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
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


def _cells(function: Any) -> list[Place]:
    named = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    return [Place(cell, name) for cell, name in named if name not in (HOOKS, OUTER)]


class Variables(NamedTuple):
    """The variables that a statement's blocks bind, as the closure of a function."""

    closure: Callable[[], Any]
    needed: Sequence[str]
    read_by_closures: Sequence[str]

    def sorted_out(self) -> tuple[list[Place], list[Place]]:
        """Those that must be carried out of the blocks, and those that need not be."""
        groups: tuple[list[Place], list[Place]] = [], []
        for place in _cells(self.closure):
            is_shared = (
                place.key in self.read_by_closures and split(place.get()).value is not UNBOUND
            )
            groups[not (place.key in self.needed or is_shared)].append(place)
        return groups


NO_VARIABLES = Variables(lambda: None, (), ())


class Snapshot:
    """All the state that some functions can reach, to see what they changed and to undo that."""

    def __init__(self, functions: Iterable[Any], variables: Variables) -> None:
        self.needed, self._unneeded = variables.sorted_out()
        self._cells: dict[Place, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._others: list[tuple[Any, Any]] = []
        self.irreversible: Any = None
        self.tensors: list[Tensor] = []
        self._collect([*functions, variables.closure])

    def _collect(self, stack: list[Any]) -> None:
        recording = current_recording()
        seen: set[int] = set()
        while stack:
            value = stack.pop()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            if isinstance(value, _HOLD_NOTHING) or id(value) in seen:
                continue
            seen.add(id(value))
            if recording and recording.label_if_outliving(value):
                continue
            if isinstance(value, types.FunctionType):
                places = _cells(value)
                self._cells.update({place: place.get() for place in places})
                stack += [
                    *[self._cells[place] for place in places],
                    value.__defaults__,
                    vars(value),
                ]
            elif isinstance(value, list | dict):
                self._containers.append(
                    (value, list(value) if isinstance(value, list) else dict(value))
                )
                stack += [*value, *value.values()] if isinstance(value, dict) else value
            elif isinstance(value, tuple | frozenset | KeysView | ValuesView | ItemsView):
                stack += value
            elif isinstance(value, _COMPARED) or is_sparse(value) or is_pandas(value):
                self._others.append(
                    (value, value.copy() if hasattr(value, "copy") else copy.copy(value))
                )
                stack += _objects_in(value)
            elif isinstance(value, types.MethodType | types.BuiltinMethodType):
                stack += [value.__self__, getattr(value, "__func__", None)]
            elif isinstance(value, functools.partial):
                stack += [value.func, value.args, value.keywords]
            elif type(value).__module__.startswith("gradsmith."):
                stack.append(getattr(value, "__dict__", {}).get("_function"))
            elif is_global_generator(value):
                continue  # SciPy's distributions hold it, and a draw from it is refused anyway
            elif is_stateful(value) or _has_more_to_read(value):
                self.irreversible = value
            elif holds_data(value):
                stack.append(getattr(value, "__dict__", None))
            if is_users_class(type(value)):
                stack += [getattr(value, "__dict__", None), _Slots.of(value)]
            elif isinstance(value, _Slots):
                self._containers.append((value, dict(value.items())))
                stack += [item for _, item in value.items()]

    def changes(self) -> dict[Place, Any]:
        """The places that matter later and now hold something else."""
        changed = {
            place: place.get()
            for place, before in self._cells.items()
            if place.get() is not before and place not in self._unneeded
        }
        for container, before in self._containers:
            keys = range(len(container)) if isinstance(container, list) else container.keys()
            if list(keys) != list(range(len(before)) if isinstance(before, list) else before):
                _refuse_growth(container)
            changed.update(
                {Place(container, k): container[k] for k in keys if container[k] is not before[k]}
            )
        for value, before in self._others:
            if not _same(value, before):
                _refuse_growth(value)
        return changed

    def held(self) -> list[Any]:
        """Everything that the state holds now and that may be needed later."""
        values = [place.get() for place in self._cells if place not in self._unneeded]
        return Snapshot([*values, *[found for found, _ in self._containers]], NO_VARIABLES).tensors

    def restore(self) -> None:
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

    def commit(self, contents: dict[Place, Any]) -> None:
        """Leave the state as it is after the traced statement."""
        self.forget_unneeded()
        for place, value in contents.items():
            place.set(value)

    def forget_unneeded(self) -> None:
        for place in self._unneeded:
            place.set(Lost(place.key))


class _Slots:
    """The `__slots__` of an object, seen as a dict."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    @classmethod
    def of(cls, owner: Any) -> _Slots | None:
        members = [item for base in type(owner).__mro__ for item in vars(base).items()]
        names = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        names = [name for name in names if not name.startswith("__")]
        return cls(owner, names) if names else None

    def keys(self) -> Any:
        return dict(self.items()).keys()

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self._names if hasattr(self._owner, name)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def clear(self) -> None:
        for name in self.keys():
            object.__delattr__(self._owner, name)

    def update(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self[name] = value


def _objects_in(collection: Any) -> Iterable[Any]:
    if isinstance(collection, np.ndarray):
        return collection.flat if collection.dtype == object else ()
    return collection if isinstance(collection, set | collections.deque) else ()


def _has_more_to_read(value: Any) -> bool:
    if not isinstance(value, io.IOBase) or value.closed or not value.readable():
        return False
    return not isinstance(value, io.StringIO | io.BytesIO) or value.tell() < len(value.getvalue())


def _same(value: Any, before: Any) -> bool:
    if is_pandas(value):
        return value.equals(before)
    if is_sparse(value):
        return not (value != before).nnz
    if isinstance(value, collections.deque):
        return [*map(id, value)] == [*map(id, before)]
    return same_numbers(value, before) if isinstance(value, np.ndarray) else value == before


def _refuse_growth(container: Any) -> None:
    raise TraceError(
        f"a branch or loop that depends on traced values adds to, or changes, a Python "
        f"{'object' if isinstance(container, _Slots) else type(container).__name__}; write into an "
        "array made beforehand with room to spare and slice it afterwards, or set the item or "
        "attribute before the branch or loop"
    )
