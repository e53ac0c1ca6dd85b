"""Guarding everything that unconverted code can reach, since what it reads cannot be seen."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import types
from typing import Any

import numpy as np

from gradsmith.capture.guards import Guards, Path
from gradsmith.capture.libraries import (
    DRAWS,
    holds_data,
    impurity,
    is_generator_of_random_numbers,
    is_stateful,
    is_users_class,
    is_users_function,
    is_users_module,
    package_of,
)
from gradsmith.capture.source import names_in, nested_code
from gradsmith.frames import is_pandas
from gradsmith.symbolic.errors import TraceError

PLAIN = (bool, int, str, bytes, range, np.integer, np.bool_, np.dtype)
_NUMBERS = (float, complex, np.inexact)
_SIMPLE = frozenset({bool, int, float, complex, str, type(None)})
_NEVER_IMPLICIT = frozenset({"__init__", "__post_init__", "__repr__", "__module__", "__dict__"})


def stateful_use(value: Any, label: str) -> TraceError:
    if is_generator_of_random_numbers(value):
        return TraceError(f"the function {DRAWS} (it uses {label})")
    return TraceError(
        f"the function advances {label}, an iterator from outside it, which a compiled function "
        "would do only once; take the next item outside and pass it in"
    )


def global_names(code: types.CodeType) -> list[str]:
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    return sorted({s.argval for s in steps if s.opname.endswith(("_GLOBAL", "LOAD_NAME"))})


def filled_cells(function: Any) -> list[tuple[int, Any]]:
    """The position and contents of each cell of a closure that is not empty."""
    cells = enumerate(function.__closure__ or ())
    return [(i, cell.cell_contents) for i, cell in cells if cell != types.CellType()]


def _memory_of(value: Any) -> bytes | None:
    """The contents of a buffer, such as an `array.array` or memory shared between processes."""
    try:
        return memoryview(value).tobytes()
    except (TypeError, ValueError):
        return None


class Freezer:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._seen: dict[int, tuple[Any, Path]] = {}
        self._names: set[str] = set()  # the attributes that frozen code mentions
        self._namespaces: list[tuple[Any, Path, set[str]]] = []
        self._library_objects: list[tuple[Any, Path]] = []
        self._in_library = False

    def freeze(self, value: Any, path: Path) -> None:
        """Have the function traced again if `value`, or anything it leads to, changes."""
        self._visit(value, path)
        while any(self._visit_members(*namespace) for namespace in self._namespaces):
            pass

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def finish(self) -> None:
        """Look inside libraries' objects, which is done last because they fill caches when used."""
        self._in_library = True
        while self._library_objects:
            value, path = self._library_objects.pop()
            for name, item in getattr(value, "__dict__", {}).items():
                self.freeze(item, self._guards.step(f"{path}.__dict__[{{}}]", name))

    def _visit(self, value: Any, path: Path) -> None:
        guards = self._guards
        if value is None or isinstance(value, enum.Enum):
            return guards.same_object(path, value)
        if isinstance(value, PLAIN + _NUMBERS):
            return guards.same_value(path, value)
        if id(value) in self._seen:
            first = self._seen[id(value)][1]
            return None if first == path else guards.require(f"{path} is {first}")
        self._seen[id(value)] = value, path
        guards.same_type(path, value)
        if is_pandas(value):
            guards.require(f"{path}.equals({{}})", value.copy())
        elif isinstance(value, np.ndarray):
            self._visit_array(value, path)
        elif isinstance(value, set | frozenset | bytearray):
            guards.require(f"{path} == {{}}", value.copy())
        elif isinstance(value, list | tuple | dict | collections.deque | types.MappingProxyType):
            self._visit_items(value, path)
        elif not is_users_class(type(value)):
            self._visit_other(value, path)
        if is_users_class(type(value)):
            self._visit(type(value), guards.constant(type(value)))
            self._namespaces.append((value, path, set()))
        return None

    def _visit_array(self, value: Any, path: Path) -> None:
        if value.dtype == object:
            self._visit(value.tolist(), self._guards.step(f"{path}.tolist()"))
            return
        self._guards.same_value(path, value.copy())
        if isinstance(value, np.ma.MaskedArray):
            self._guards.same_value(self._guards.attribute(path, "mask"), value.mask.copy())

    def _visit_items(self, value: Any, path: Path) -> None:
        guards = self._guards
        if hasattr(value, "keys"):
            guards.require(f"list({path}) == {{}}", list(value))
            value, path = list(value.values()), guards.step(f"list({path}.values())")
        if {*map(type, value)} <= _SIMPLE:
            guards.require(f"list({path}) == {{}}", list(value))
            return
        guards.require(f"len({path}) == {len(value)}")
        for i, item in enumerate(value):
            self._visit(item, guards.item(path, i))

    def _visit_other(self, value: Any, path: Path) -> None:
        guards = self._guards
        if is_users_function(value):
            self._visit_function(value, path)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType) and not isinstance(
            value.__self__, types.ModuleType | types.NoneType
        ):
            guards.same_value(guards.attribute(path, "__name__"), value.__name__)
            self._visit_attributes(value, path, "__self__", "__func__")
        elif isinstance(value, functools.partial):
            self._visit_attributes(value, path, "func", "args", "keywords")
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit_attributes(value, path, "fget", "__func__")
        else:
            guards.same_object(path, value)
            if isinstance(value, types.ModuleType) or is_users_class(value):
                self._namespaces.append((value, path, set()))
            elif isinstance(value, types.FunctionType):
                if hasattr(value, "__wrapped__") and package_of(value) != "numpy":
                    self._visit_attributes(value, path, "__wrapped__")
            elif (memory := _memory_of(value)) is not None:
                guards.require(f"memoryview({path}).tobytes() == {{}}", memory)
            elif holds_data(value):
                self._library_objects.append((value, path))
                # A float is no cache: if tracing changes one, as a solver's step does, that shows.
                state = getattr(value, "__dict__", {}).items()
                self._visit_attributes(value, path, *[n for n, x in state if isinstance(x, float)])

    def _visit_attributes(self, value: Any, path: Path, *names: str) -> None:
        for name in names:
            if hasattr(value, name):
                self._visit(getattr(value, name), self._guards.attribute(path, name))

    def _visit_function(self, function: Any, path: Path) -> None:
        guards, code = self._guards, function.__code__
        guards.require(f"{path}.__code__ == {{}}", code)
        self._names.update(names_in(code))
        self._visit_attributes(function, path, "__defaults__", "__kwdefaults__")
        for i, value in filled_cells(function):
            if not code.co_freevars[i].startswith("_gs"):
                cell = guards.step(f"{path}.__closure__[{i}].cell_contents")
                self._visit_named(value, cell, code.co_freevars[i])
        namespace = guards.attribute(path, "__globals__")
        for name in global_names(code):
            if name in function.__globals__:
                self._visit_named(function.__globals__[name], guards.item(namespace, name), name)
            else:
                guards.require(f"{{}} not in {namespace}", name)

    def _visit_named(self, value: Any, path: Path, name: str) -> None:
        self._refuse_unsteady(value, name)
        self._visit(value, path)

    def _refuse_unsteady(self, value: Any, name: str) -> None:
        if self._in_library:
            return
        if is_stateful(value):
            raise stateful_use(value, name)
        reason = impurity(value) if callable(value) else None
        if reason:
            raise TraceError(f"code without source uses {name}(), which {reason}")

    def _visit_members(self, owner: Any, path: Path, done: set[str]) -> bool:
        """Freeze what frozen code may look up in a module, class or instance; true if new."""
        members: dict[str, Any]
        if isinstance(owner, types.ModuleType):
            # NumPy imports np.random when it is first asked for.
            asked = {*vars(owner), "random"} & self._names
            members = {name: getattr(owner, name) for name in asked if hasattr(owner, name)}
        elif isinstance(owner, type):
            bases = [base for base in reversed(owner.__mro__) if is_users_class(base)]
            members = {
                name: member
                for base in bases
                for name, member in vars(base).items()
                if name in self._names or (name.startswith("__") and is_users_function(member))
                if name not in _NEVER_IMPLICIT or name in self._names or self._is_built(name)
            }
        else:
            slots = [n for base in type(owner).__mro__ for n in vars(base).get("__slots__", ())]
            members = {n: getattr(owner, n) for n in slots if n[:2] != "__" and hasattr(owner, n)}
            members |= getattr(owner, "__dict__", {})
        new = sorted(members.keys() - done)
        for name in new:
            value = members[name]
            if name in self._names:
                self._refuse_unsteady(value, name)
            elif is_stateful(value):
                continue
            done.add(name)
            if isinstance(owner, type):
                base = next(base for base in owner.__mro__ if name in vars(base))
                self._visit(value, self._guards.step("vars({})[{}]", base, name))
            elif is_users_module(owner) or not isinstance(owner, types.ModuleType):
                self._visit(value, self._guards.attribute(path, name))
            elif isinstance(value, types.ModuleType | type) and id(value) not in self._seen:
                self._seen[id(value)] = value, self._guards.constant(value)
                self._namespaces += [(value, path, set())] * isinstance(value, types.ModuleType)
        return not done.isdisjoint(new)

    def _is_built(self, name: str) -> bool:
        """Frozen code of the user's may make instances; a library only calls their operators."""
        return bool(self._names) and name in ("__init__", "__post_init__")
