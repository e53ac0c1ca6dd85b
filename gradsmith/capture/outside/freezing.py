"""Guarding everything that unconverted code can reach, since what it reads cannot be seen."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import inspect
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np

from gradsmith.capture.convert.source import global_names, names_in, nested_code
from gradsmith.capture.outside.guards import Guards, Path
from gradsmith.capture.outside.libraries import (
    PROCESS_STATE,
    QUERIES,
    holds_data,
    impurity,
    is_cached_function,
    is_logger,
    is_namespace,
    is_read_by_attribute,
    is_sparse,
    is_standard,
    is_stateful,
    is_users_class,
    is_users_function,
    is_users_module,
    package_of,
    stateful_use,
)
from gradsmith.capture.outside.objects import (
    GETTERS,
    NUMBERS,
    PLAIN,
    bound_instance,
    buffer_contents,
    class_member,
    filled_cells,
    getter_arguments,
    instance_dict,
    is_constant,
    proxied,
    public_attributes,
    slots_of,
)
from gradsmith.capture.outside.places import Originals, OutsidePlace
from gradsmith.capture.pandas_objects import is_pandas
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function

if TYPE_CHECKING:
    import pandas as pd

_SIMPLE = frozenset({bool, int, float, complex, str, type(None)})
_NEVER_IMPLICIT = frozenset({"__init__", "__post_init__", "__repr__", "__module__", "__dict__"})
_COLLECTIONS: tuple[type[Any], ...] = (
    list, tuple, dict, collections.deque, types.MappingProxyType, contextvars.Context,
    type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
# Unlike most libraries' objects, these fill no caches, so any change in them is a real one.
_PLAIN_CONTAINERS = ("collections", "weakref", "_weakrefset")
_LONGEST_HINT = 200  # characters of a string that may name attributes


def _defaults_in_use(value: object) -> set[str]:
    """The public numbers and arrays that it gets from its class, until it is given its own."""
    members = [item for base in type(value).__mro__[:-1] for item in vars(base).items()]
    data = {name for name, x in members if isinstance(x, (*NUMBERS, int, np.ndarray))}
    return {name for name in data - vars(value).keys() if not name.startswith("_")}


class Freezer:
    """Walks from a value to all that it leads to, and guards each thing on the way."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._seen: dict[int, tuple[Any, Path]] = {}
        self._names: set[str] = set()  # the attributes that frozen code mentions
        self._hints: set[str] = set()  # the words in strings, which `getattr` may be given
        self._namespaces: list[tuple[Any, Path, set[str]]] = []
        self._postponed: list[Callable[[], None]] = []
        self._in_library = False
        self.originals = Originals()

    def freeze(self, value: object, path: Path) -> None:
        """Have the function traced again if `value`, or anything it leads to, changes."""
        self._visit(value, path)
        self._visit_namespaces()

    def freeze_state(self, value: object, path: Path) -> None:
        """Freeze all that a library's object stores, even if it is not known to hold data."""
        self._postpone(self._visit_state, value, path)

    def hint(self, text: str) -> None:
        """Note that unconverted code has this string, and so may read the attributes it names."""
        if len(text) <= _LONGEST_HINT:
            self._hints.update(re.findall(r"\w+", text))

    def _postpone(self, visit: Function, *args: object) -> None:
        self._postponed.append(functools.partial(visit, *args))

    def _visit_namespaces(self) -> None:
        while any(self._visit_members(*namespace) for namespace in self._namespaces):
            pass

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def may_read(self, place: OutsidePlace, owner: object) -> bool:
        """Whether frozen code may read a place of this class, module, function or instance."""
        if isinstance(place.holder, types.CellType):
            functions = [x for x, _ in self._seen.values() if isinstance(x, types.FunctionType)]
            return any(cell is place.holder for x in functions for cell in x.__closure__ or ())
        if isinstance(owner, type | types.ModuleType | types.FunctionType):
            return place.name in self._names
        return self.has_seen(owner)

    def objects(self) -> Iterable[tuple[object, Path]]:
        return self._seen.values()

    def path_of(self, value: object) -> Path:
        return self._seen[id(value)][1]

    def catch_up(self) -> None:
        """Look at what fills a cache when it is first used, as libraries' objects do."""
        self._in_library = True
        self._visit_namespaces()
        while self._postponed:
            while self._postponed:
                self._postponed.pop()()
            self._visit_namespaces()

    def finish(self) -> None:
        """Guard what is absent too: further attributes, and two objects becoming one."""
        self.catch_up()
        guards = self._guards
        for owner, path, _ in self._namespaces:
            if isinstance(owner, type):
                for base in filter(is_users_class, owner.__mro__):
                    guards.require(f"len({{}}.__dict__) == {len(vars(base))}", base)
            elif isinstance(owner, types.ModuleType):
                if is_users_module(owner):
                    absent = self._names - vars(owner).keys()
                    guards.require(f"{path}.__dict__.keys().isdisjoint({{}})", absent)
            elif hasattr(owner, "__dict__"):
                guards.require(f"len({path}.__dict__) == {len(vars(owner))}")
        paths = [
            path
            for value, path in self._seen.values()
            if is_users_function(value) or is_users_class(type(value))
        ]
        if len(paths) > 1:
            ids = ", ".join(f"id({path})" for path in paths)
            guards.require(f"len({{{{{ids}}}}}) == {len(paths)}")

    def _visit_state(self, value: object, path: Path) -> None:
        """Freeze all that a library's object stores."""
        for name, item in getattr(value, "__dict__", {}).items():
            self._visit(item, self._guards.step(f"{path}.__dict__[{{}}]", name))
        if hasattr(value, "__dict__") and (defaults := _defaults_in_use(value)):
            self._guards.require(f"{path}.__dict__.keys().isdisjoint({{}})", defaults)
        self._visit_attributes(value, path, *slots_of(value))
        self._visit_backing(value, path)

    def _visit_backing(self, value: object, path: Path) -> None:
        """Freeze the data behind one of pandas' arrays, indexers, groups or windows."""
        if package_of(value) == "pandas":
            self._visit_attributes(value, path, "_ndarray", "obj")

    def _visit(self, value: object, path: Path) -> None:
        guards = self._guards
        if type(value) in weakref.ProxyTypes:
            return self._visit(proxied(value), guards.step(f"{{}}({path})", proxied))
        if isinstance(value, enum.Enum):
            self._postpone(self._visit_member, value)
        if value is None or isinstance(value, enum.Enum):
            return guards.same_object(path, value)
        if isinstance(value, str):
            self.hint(value)
        if isinstance(value, PLAIN + NUMBERS):
            guards.same_value(path, value)
            if not is_users_class(type(value)):
                return None
        if id(value) in self._seen:
            first = self._seen[id(value)][1]
            return None if first == path else guards.require(f"{path} is {first}")
        self._seen[id(value)] = value, path
        self.originals.remember(value)
        guards.same_type(path, value)
        if is_pandas(value):
            self._visit_frame(value, path)
        elif isinstance(value, np.ndarray):
            self._visit_array(value, path)
        elif isinstance(value, bytearray):
            guards.require(f"{path} == {{}}", value.copy())
        elif isinstance(value, set | frozenset):
            self._visit_keys(value, path)
        elif isinstance(value, _COLLECTIONS) and not is_sparse(value):
            self._visit_items(value, path)
        elif is_namespace(value):
            self._namespaces.append((value, path, set()))
        elif isinstance(value, type) or not is_users_class(type(value)):
            self._visit_other(value, path)
        if is_users_class(type(value)) and not isinstance(value, type):
            self._visit_fixed(type(value))
            self._namespaces.append((value, path, set()))
        return None

    def _visit_fixed(self, value: object) -> None:
        """Freeze something that the guards hold on to, since no path is known to lead to it."""
        self._visit(value, self._guards.constant(value))

    def _visit_member(self, member: enum.Enum) -> None:
        """Freeze the attributes of an enumeration's member, if there can be any to read."""
        has_state = not is_constant(member.value) or any(n[0] != "_" for n in vars(member))
        if id(member) not in self._seen and (has_state or self._names):
            path = self._guards.constant(member)
            self._seen[id(member)] = member, path
            self._visit_fixed(type(member))
            self._namespaces.append((member, path, {"__objclass__", "_name_", "_sort_order_"}))

    def _visit_frame(self, value: pd.Series | pd.DataFrame, path: Path) -> None:
        guards = self._guards
        # `value.copy()` would deep-copy `attrs`, which may hold anything.
        kind = getattr(sys.modules["pandas"], "Series" if value.ndim == 1 else "DataFrame")
        guards.require(f"{path}.equals({{}})", kind(value, copy=True))
        own = ["attrs", "name"] if value.ndim == 1 else ["attrs"]
        self._visit_attributes(value, path, *own, *public_attributes(value))
        # `equals` takes 0.0 for -0.0, and the copy shares the objects in its cells.
        cells = value.to_numpy()
        if cells.dtype.kind == "f" and not cells.all():
            self._visit_array(cells, guards.step(f"{path}.to_numpy()"))
        for cell in cells.flat if cells.dtype == object else ():
            if class_member(type(cell), "__hash__") in (None, object.__hash__) and cell is not None:
                self._visit_fixed(cell)
        for axis in ("index", "columns")[: value.ndim]:
            guards.same_value(guards.step(f"{path}.{axis}.name"), getattr(value, axis).name)

    def _visit_keys(self, value: Iterable[object], path: Path) -> None:
        for key, place in self._guards.same_keys(path, value):
            self._visit(key, place)

    def _visit_array(self, value: np.ndarray, path: Path) -> None:
        if value.dtype == object:
            self._visit(value.tolist(), self._guards.step(f"{path}.tolist()"))
            return
        self._guards.same_value(path, value.copy())
        self._guards.require(f"{path}.strides == {value.strides}")
        if isinstance(value, np.ma.MaskedArray):
            self._guards.same_value(self._guards.attribute(path, "mask"), value.mask.copy())
            self._visit_attributes(value, path, "fill_value")

    def _visit_items(self, value: Any, path: Path) -> None:
        guards = self._guards
        if isinstance(value, collections.defaultdict):
            self._visit_attributes(value, path, "default_factory")
        if isinstance(value, collections.deque):
            self._visit_attributes(value, path, "maxlen")
        if isinstance(value, KeysView | ValuesView | ItemsView):
            value, path = list(value), guards.step(f"list({path})")
        elif hasattr(value, "keys") and not isinstance(value, list | tuple):
            self._visit_keys(value, path)
            value, path = list(value.values()), guards.step(f"list({path}.values())")
        if {*map(type, value)} <= _SIMPLE:
            if type(value) is tuple:
                guards.same_value(path, value)
            else:
                listed = path if type(value) is list else guards.step(f"list({path})")
                guards.same_items(listed, list(value))
            return
        guards.require(f"len({path}) == {len(value)}")
        for i, item in enumerate(value):
            self._visit(item, guards.item(path, i))

    def _visit_other(self, value: Any, path: Path) -> None:
        """Freeze a function or a wrapper, which may be made anew on each read, by its parts."""
        guards = self._guards
        if is_users_function(value):
            self._visit_function(value, path)
        elif bound_instance(value) is not None:
            guards.same_value(guards.attribute(path, "__name__"), value.__name__)
            self._visit_attributes(value, path, "__self__", "__func__")
        elif isinstance(value, functools.partial):
            added = public_attributes(value)
            self._visit_attributes(value, path, "func", "args", "keywords", *added)
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit_attributes(value, path, "fget", "__func__")
        elif isinstance(value, weakref.ref):
            self._visit(value(), guards.step(f"{path}()"))
        elif isinstance(value, types.CellType):
            if value != types.CellType():
                self._visit_attributes(value, path, "cell_contents")
        else:
            guards.same_object(path, value)
            if isinstance(value, types.ModuleType) or is_users_class(value):
                self._namespaces.append((value, path, set()))
                if isinstance(value, type):
                    self._postpone(self._visit_constructor, value)
            elif not isinstance(value, type):
                self._visit_library_object(value, path)

    def _visit_library_object(self, value: object, path: Path) -> None:
        guards = self._guards
        if isinstance(value, GETTERS):
            self._visit_getter(value)
        elif isinstance(value, contextvars.ContextVar):
            self._postpone(self._visit_variable, value, path)
        elif is_cached_function(value):
            self._postpone(self._visit_cache, value, path)
        elif isinstance(value, np.ufunc):  # np.frompyfunc's holds a function
            for function in filter(is_users_function, gc.get_referents(value)):
                self._visit_fixed(function)
        elif value is os.getenv:
            self._visit(os.environ, guards.attribute(guards.constant(os), "environ"))
        elif isinstance(value, types.FunctionType):
            if hasattr(value, "__wrapped__") and package_of(value) != "numpy":
                self._visit_attributes(value, path, "__wrapped__", "registry")
        elif (memory := buffer_contents(value)) is not None:
            guards.require(f"memoryview({path}).tobytes() == {{}}", memory)
        elif package_of(value) in _PLAIN_CONTAINERS:
            self._visit_state(value, path)
        elif holds_data(value):
            self.freeze_state(value, path)
            if package_of(value) == "_thread":
                self._postpone(self._visit_named_state, value, path)
            # A float is no cache: if tracing changes one, as a solver's step does, that shows.
            floats = [name for name, x in instance_dict(value).items() if isinstance(x, float)]
            self._visit_attributes(value, path, *floats)
        else:
            self._postpone(self._visit_named_state, value, path)

    def _visit_named_state(self, value: object, path: Path) -> None:
        """Of an object such as a logger, freeze only what frozen code asks for by name."""
        self._visit_attributes(value, path, *sorted(self._names & instance_dict(value).keys()))
        self._visit_backing(value, path)
        asked = sorted(self._names.intersection(dir(type(value)))) if is_standard(value) else []
        for name in asked:
            member = class_member(type(value), name)
            if name in QUERIES:
                query = "getEffectiveLevel" if name == "isEnabledFor" else name
                self._visit(getattr(value, query)(), self._guards.step(f"{path}.{query}()"))
            elif isinstance(member, types.FunctionType):
                if not is_logger(value):
                    self._visit_state(value, path)
            elif not name.startswith("_") and is_constant(getattr(value, name, self)):
                self._visit_attributes(value, path, name)

    def _visit_constructor(self, kind: type) -> None:
        """Freeze a `__new__` or a metaclass, either of which may hand out an old instance."""
        new = getattr(class_member(kind, "__new__"), "__func__", None)
        metaclass = type(kind)
        if issubclass(kind, enum.Enum):
            for member in kind:
                self._visit_member(member)
        if is_users_class(metaclass):
            self._visit_fixed(metaclass)
        elif not is_users_function(new) or (issubclass(kind, tuple) and not self._names):
            return
        for name in ("__new__", "__init__"):
            if is_users_function(getattr(kind, name)):
                self._visit_attributes(kind, self._guards.constant(kind), name)

    def _visit_getter(self, getter: object) -> None:
        args, kwargs = getter_arguments(getter)
        if not isinstance(getter, operator.itemgetter):
            named = args[:1] if isinstance(getter, operator.methodcaller) else args
            self._names.update(part for name in named for part in name.split("."))
        for value in (*args, *kwargs.values()):
            if not is_constant(value):
                self._visit_fixed(value)

    def _visit_variable(self, variable: contextvars.ContextVar[object], path: Path) -> None:
        self._visit(variable.get(None), self._guards.step(f"{path}.get(None)"))
        try:
            self._visit(variable.get(), self._guards.step(f"{path}.get()"))
        except LookupError:
            self._guards.require(f"{path}.get({path}) is {path}")

    def _visit_cache(self, function: functools._lru_cache_wrapper[object], path: Path) -> None:
        self._visit_attributes(function, path, "__wrapped__")
        is_users = is_users_function(function.__wrapped__)
        takes_nothing = is_users and not inspect.signature(function).parameters
        if takes_nothing and function.cache_info().currsize:
            self._visit(function(), self._guards.step(f"{path}()"))
            return
        # Which entries were asked for is not known, so every object among them is frozen.
        # A bounded cache refers to its results directly, and only then to its table.
        parts = [x for x in gc.get_referents(function) if x is not vars(function)]
        table = [x for x in parts if type(x) is dict][-1]
        for result in [*(x for x in parts if x is not table), *table.values()]:
            if isinstance(result, np.ndarray | list | dict) or is_read_by_attribute(result):
                self._visit_fixed(result)

    def _visit_attributes(self, value: object, path: Path, *names: str) -> None:
        for name in names:
            if hasattr(value, name):
                self._visit(getattr(value, name), self._guards.attribute(path, name))

    def _visit_function(self, function: Any, path: Path) -> None:
        guards, code = self._guards, function.__code__
        guards.require(f"{path}.__code__ == {{}}", code)
        self._names.update(names_in(code))
        constants = [x for inner in nested_code(code) for x in inner.co_consts]
        for text in constants:
            if isinstance(text, str) and text is not function.__doc__:
                self.hint(text)
        for name, value in vars(function).items():
            if not name.startswith("__"):
                self._visit(value, guards.attribute(path, name))
        self._visit_attributes(function, path, "__defaults__", "__kwdefaults__")
        for i, value in filled_cells(function):
            if not code.co_freevars[i].startswith("_gs"):
                self._visit_named(value, guards.cell(path, i), code.co_freevars[i])
        namespace = guards.attribute(path, "__globals__")
        for name in global_names(code):
            if name in function.__globals__:
                self._visit_named(function.__globals__[name], guards.item(namespace, name), name)
            else:
                guards.require(f"{{}} not in {namespace}", name)
                value = function.__builtins__.get(name, len)
                if package_of(value) != "builtins" or not callable(value):
                    self._visit(value, guards.step("{}[{}]", function.__builtins__, name))

    def _visit_named(self, value: object, path: Path, name: str) -> None:
        self._refuse_unsteady(value, name)
        self._visit(value, path)

    def _refuse_unsteady(self, value: object, name: str) -> None:
        if self._in_library:
            return
        if is_stateful(value):
            raise stateful_use(value, name)
        reason = impurity(value) if callable(value) else None
        if reason:
            raise TraceError(f"code without source uses {name}(), which {reason}")

    def _visit_members(self, owner: object, path: Path, done: set[str]) -> bool:
        """Freeze what frozen code may look up in a module, class or instance; true if new."""
        members: dict[str, Any]
        if isinstance(owner, types.ModuleType):
            # NumPy imports np.random when it is first asked for.
            asked = {*vars(owner), "random"} & self._names
            if is_users_module(owner):
                asked |= {n for n, x in vars(owner).items() if self._is_hinted(n, x)}
            members = {name: getattr(owner, name) for name in asked if hasattr(owner, name)}
        elif isinstance(owner, type):
            bases = [base for base in reversed(owner.__mro__) if is_users_class(base)]
            items = [item for base in bases for item in vars(base).items()]
            members = {name: member for name, member in items if self._may_be_used(name, member)}
        else:
            members = {n: getattr(owner, n) for n in slots_of(owner) if hasattr(owner, n)}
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
            elif (owner.__name__, name) in PROCESS_STATE or value is os.getenv:
                self._visit(value, self._guards.attribute(self._guards.constant(owner), name))
            elif isinstance(value, types.ModuleType | type) and id(value) not in self._seen:
                self._seen[id(value)] = value, self._guards.constant(value)
                if isinstance(value, types.ModuleType):
                    self._namespaces.append((value, path, set()))
        return not done.isdisjoint(new)

    def _is_hinted(self, name: str, member: object) -> bool:
        is_data = not callable(member) and not isinstance(member, types.ModuleType)
        is_listed = "vars" in self._names and not name.startswith("_")
        is_named = name in self._hints or is_listed
        return is_named and is_data and not hasattr(type(member), "__get__")

    def _may_be_used(self, name: str, member: object) -> bool:
        """Whether frozen code may use this member of a class, by name or through an operator."""
        if name in self._names:
            return True
        # Frozen code of the user's may make instances; a library only calls their operators.
        is_constructor = bool(self._names) and name in ("__init__", "__post_init__")
        if name in _NEVER_IMPLICIT and not is_constructor:
            return False
        method = member.__func__ if isinstance(member, classmethod) else member
        return self._is_hinted(name, member) or (
            name.startswith("__") and is_users_function(method)
        )
