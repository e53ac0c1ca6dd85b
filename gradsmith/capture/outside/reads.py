"""Reads of outside state that are not a plain attribute or item. The guards repeat each of them.

Those that may not apply give NotImplemented.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import sys
import types
import weakref
from collections.abc import ItemsView, Iterable, KeysView, Mapping, Sequence, ValuesView
from typing import Any, TypeVar

import numpy as np

from gradsmith.capture.convert.conversion import is_converted
from gradsmith.capture.outside.generators import kind_of
from gradsmith.capture.outside.libraries import (
    QUERIES,
    holds_data,
    is_cached_function,
    is_library,
    is_logger,
    is_read_by_attribute,
    is_standard,
    is_users_class,
    is_users_function,
    package_of,
)
from gradsmith.capture.outside.objects import (
    GETTERS,
    bound_instance,
    filled_cells,
    instance_dict,
    is_constant,
    is_container,
    is_dataclass_instance,
    is_traced,
    same_objects,
    slots_of,
)
from gradsmith.capture.outside.places import ABSENT, OutsidePlace
from gradsmith.capture.outside.recording import Origin, current_recording, refuse_change
from gradsmith.capture.outside.writes import UNWRITTEN
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import Parts, Tree, split_node

T = TypeVar("T")

_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, KeysView, ValuesView, ItemsView)
_UNSET = object()
_LAYOUT = ("flags", "strides", "base")


def read_by_call(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """The result of a call that only looks something up outside."""
    recording, owner = current_recording(), bound_instance(function)
    origin = recording.origin(function if owner is None else owner)
    name = None if owner is None else getattr(function, "__name__", None)
    if name in QUERIES and is_standard(owner) and is_constant(tuple(args)) and not kwargs:
        return _query(function, args)
    if origin is None:
        return NotImplemented
    if is_cached_function(function):
        return _cached_result(function, origin, args, kwargs)
    if isinstance(function, weakref.ref) and not args:
        return _adopt_result(function(), origin, "()")
    if isinstance(owner, contextvars.ContextVar) and name == "get":
        return _context_value(owner, origin, has_fallback=bool(args))
    return NotImplemented


def _query(method: Function, args: Sequence[object]) -> object:
    recording = current_recording()
    owner, guards = bound_instance(method), recording.guards
    if is_logger(owner):
        recording.fixed_origin(owner)  # even one that was looked up by name outlives the call
    call = f".{method.__name__}({', '.join(map(guards.constant, args))})"
    origin, answer = recording.origin(owner), method(*args)
    if origin is not None:
        return _adopt_result(answer, origin, call)
    recording.if_outside(owner, lambda path: guards.same_value(guards.step(path + call), answer))
    return answer


def guard_answer(function: object, answer: object) -> None:
    """Guard what an outside object of the standard library may have worked out `answer` from."""
    owner = function.__self__ if isinstance(function, types.MethodType) else function
    is_instance = not isinstance(owner, type | types.FunctionType) and hasattr(owner, "__dict__")
    if is_instance and answer is not None and package_of(owner) in sys.stdlib_module_names:
        recording = current_recording()
        recording.if_outside(owner, functools.partial(recording.freezer.freeze_state, owner))


def guard_membership(test: Function, value: object, kinds: object) -> None:
    """Guard `isinstance` or `issubclass` with a protocol or abstract class, which gain members."""
    recording = current_recording()
    for kind in kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", [kinds]):
        if is_users_class(kind) and type(kind) is not type:
            origin = recording.origin(value)
            if origin is not None or is_constant(value) or isinstance(value, type):
                path = origin.path if origin else recording.guards.constant(value)
                recording.guards.require(f"{{}}({path}, {{}}) is {test(value, kind)}", test, kind)


def _adopt_result(value: object, origin: Origin, call: str) -> object:
    recording = current_recording()
    path = recording.guards.step(origin.path + call)
    return recording.adopt(value, Origin(path, origin.label + call))


def _context_value(
    variable: contextvars.ContextVar[object], origin: Origin, has_fallback: bool
) -> object:
    recording, value = current_recording(), variable.get(_UNSET)
    if value is not recording.context.get(variable, _UNSET):
        return NotImplemented  # the function has set it
    if value is not _UNSET or not has_fallback:
        with contextlib.suppress(LookupError):
            return _adopt_result(variable.get(), origin, ".get()")
    recording.guards.require(f"{origin.path}.get({{0}}) is {{0}}", _UNSET)
    return NotImplemented


def _cached_result(
    function: functools._lru_cache_wrapper[object],
    origin: Origin,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    recording = current_recording()
    guards = recording.guards
    values = [*args, *kwargs.values()]
    functions = [x for x in values if isinstance(x, types.FunctionType)]
    if is_traced(values) or any(map(is_converted, functions)):
        return NotImplemented
    if recording.writes:
        return NotImplemented  # the guards would call it without the changes made so far
    origins = [None if is_constant(x) else recording.origin(x) for x in values]
    # Calls that do not fit in the cache together would be computed again by every check.
    calls = recording.cached_calls.setdefault(id(function), {})
    key = repr(([x if is_constant(x) else id(x) for x in values], list(kwargs)))
    if key not in calls and len(calls) == function.cache_parameters()["maxsize"]:
        return NotImplemented
    value = function(*args, **kwargs)
    if key not in calls:
        pairs = zip(values, origins, strict=True)
        paths = [found.path if found else guards.constant(exposed(x)) for x, found in pairs]
        named = zip(kwargs, paths[len(args) :], strict=True)
        texts = paths[: len(args)] + [f"**{{{{{guards.constant(n)}: {p}}}}}" for n, p in named]
        calls[key] = guards.step(f"{origin.path}({', '.join(texts)})")
    if is_constant(value):
        guards.same_value(calls[key], value)
        return value
    return recording.adopt(value, Origin(calls[key], f"{origin.label}()"))


def read_layout(x: Tensor, name: str) -> object:
    """An attribute that tells how an outside array lies in memory."""
    if name not in _LAYOUT:
        return NotImplemented
    recording = current_recording()
    found = next((item for item in recording.inputs if item.tensor is x), None)
    if found is None or not isinstance(found.value, np.ndarray):
        return NotImplemented
    array, path = found.value, found.path
    if name == "flags":
        recording.guards.require(f"{path}.flags.num == {array.flags.num}")
        return array.flags
    if name == "strides":
        recording.guards.require(f"{path}.strides == {array.strides}")
        return array.strides
    return recording.adopt_attribute(array, name, Origin(path, found.name))


def read_library_attribute(owner: object, origin: Origin, name: str) -> object:
    """An attribute of a library's object from outside."""
    recording = current_recording()
    if isinstance(owner, type | types.ModuleType) or is_container(owner):
        return getattr(owner, name)
    try:
        value = getattr(owner, name)
    except AttributeError:
        recording.guards.require(f"not hasattr({origin.path}, {{}})", name)
        raise
    if kind_of(value):
        return recording.adopt_attribute(owner, name, origin)  # its draws must move it on
    if holds_data(owner) or name.startswith("__"):
        return value  # all that it holds is guarded already
    if is_constant(value):
        recording.guards.same_value(recording.guards.attribute(origin.path, name), value)
        return value
    is_stored = getattr(owner, name) is value
    return recording.adopt_attribute(owner, name, origin) if is_stored else value


def read_outer(function: Any, name: str, only_indexed: bool = False) -> object:
    """A global, a built-in or a variable of the closure of an outside function."""
    recording = current_recording()
    place = OutsidePlace.of_variable(function, name, recording.fixed_origin(function).path)
    value = recording.writes.read(place)
    if value is ABSENT:
        raise NameError(f"name {name!r} is not defined", name=name)
    if value is UNWRITTEN:
        value = _adopt_outer(function, name, only_indexed)
        recording.writes.note_read(place, value)
    return value


def _adopt_outer(function: Any, name: str, only_indexed: bool) -> object:
    recording, free = current_recording(), function.__code__.co_freevars
    guards, path = recording.guards, recording.fixed_origin(function).path
    cells = {free[i]: contents for i, contents in filled_cells(function)} if name in free else {}
    if name in cells:
        value, path = cells[name], guards.cell(path, free.index(name))
    elif name not in free and name in function.__globals__:
        value = function.__globals__[name]
        path = guards.item(guards.attribute(path, "__globals__"), name)
    elif name not in free and name in function.__builtins__:
        guards.require(f"{{}} not in {guards.attribute(path, '__globals__')}", name)
        value = function.__builtins__[name]
        if callable(value) and is_library(getattr(value, "__module__", None)):
            return value
        path = guards.step("{}[{}]", function.__builtins__, name)
    else:
        raise NameError(f"name {name!r} is not defined", name=name)
    return recording.adopt(value, Origin(path, name), only_indexed=only_indexed)


def with_stand_ins(tree: Tree) -> Tree:
    """`tree`, safe to take apart: outside objects in it become copies that hold stand-ins."""
    recording = current_recording()
    if not recording.is_watching or isinstance(tree, Tensor | type):
        return tree
    origin = recording.origin(tree)
    parts = split_node(tree)
    if parts is None:
        return tree
    read: Iterable[object] = parts.items
    if origin is None:
        recording.strangers.note_read(tree)
    elif is_dataclass_instance(tree) and parts.static is None:
        read = [recording.adopt_attribute(tree, name) for name in parts.keys]
    elif not is_container(tree):
        read = _adopt_items(tree, parts, origin)
    new = [with_stand_ins(item) for item in read]
    if same_objects(new, parts.items):
        return tree
    result = parts.replaced(type(tree), new)
    if label := recording.label_if_outliving(tree):
        recording.writes.detached[id(result)] = result, label
    return result


def _adopt_items(tree: Tree, parts: Parts, origin: Origin) -> Iterable[object]:
    """Stand-ins for what an outside dict subclass or instance of a registered class holds."""
    recording = current_recording()
    if recording.writes.has_set_attribute_of(tree):
        refuse_change(origin.label)  # the guards would take it apart as it was before
    guards = recording.guards
    path = guards.step(f"{{}}({origin.path})", split_node)
    guards.require(f"{path}.keys == {{}} and {path}.static == {{}}", parts.keys, parts.static)
    items = guards.step(f"tuple({path}.items)")
    return recording.adopt(tuple(parts.items), origin._replace(path=items))


def exposed(value: T) -> T:
    """`value`, about to be used by unconverted code, with all that it leads to guarded."""
    recording = current_recording()
    stack: list[object] = [value]
    seen: set[int] = set()
    while recording.is_watching and stack:
        item = stack.pop()
        if type(item) is str:
            recording.freezer.hint(item)
        if isinstance(item, Tensor) or type(item) in (float, int, str) or id(item) in seen:
            continue
        seen.add(id(item))
        if (is_users_function(item) and not is_converted(item)) or isinstance(item, GETTERS):
            recording.fixed_origin(item)
        recording.freeze(item)
        if recording.origin(item) is None:
            stack += held_by(item)
    return value


def held_by(value: object) -> list[object]:
    """What unconverted code can get from something that was made while tracing."""
    held: list[object] = []
    if isinstance(value, dict):
        held += [*value, *value.values()]
    elif isinstance(value, _COLLECTIONS):
        held += value
    elif isinstance(value, slice):
        held += [value.start, value.stop, value.step]
    elif isinstance(value, types.MethodType) and is_users_function(value.__func__):
        held += [] if is_converted(value.__func__) else [value.__func__, value.__self__]
    if is_read_by_attribute(value):
        held += instance_dict(value).values()
        held += [getattr(value, name, None) for name in slots_of(value)]
    return held
