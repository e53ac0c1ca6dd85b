"""Reading from libraries' objects that hide their state. The guards repeat each read."""

from __future__ import annotations

import contextvars
import logging
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.convert.conversion import is_converted
from gradsmith.capture.outside.freezing import is_constant
from gradsmith.capture.outside.libraries import (
    QUERIES,
    holds_data,
    is_cached_function,
    is_standard,
    is_users_class,
    package_of,
)
from gradsmith.capture.outside.recording import Origin, Recording, is_container
from gradsmith.capture.runtime.values import exposed, is_traced
from gradsmith.symbolic.tracer.tensor import Tensor

_UNSET = object()
_LAYOUT = ("flags", "strides", "base")


def reread_call(
    recording: Recording, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The result of a call that only looks something up outside; else NotImplemented."""
    is_method = isinstance(function, types.MethodType | types.BuiltinMethodType)
    owner = function.__self__ if is_method else function
    origin = recording.origin(owner)
    has_instance = is_method and not isinstance(owner, types.ModuleType | types.NoneType)
    is_query = has_instance and function.__name__ in QUERIES and is_standard(owner)
    if is_query and is_constant(tuple(args)) and not kwargs:
        return _query(recording, function, args)
    if origin is None:
        return NotImplemented
    if not is_method:
        if is_cached_function(function):
            return _cached_result(recording, function, origin, args, kwargs)
        is_reference = isinstance(function, weakref.ref) and not args
        return _result(recording, function, origin, "()") if is_reference else NotImplemented
    if isinstance(owner, contextvars.ContextVar) and function.__name__ == "get":
        return _context_value(recording, owner, origin, has_fallback=bool(args))
    return NotImplemented


def _query(recording: Recording, method: Any, args: Sequence[Any]) -> Any:
    owner, guards = method.__self__, recording.guards
    if isinstance(owner, logging.Logger):
        recording.fixed_origin(owner)  # even one that was looked up by name outlives the call
    call = f".{method.__name__}({', '.join(map(guards.constant, args))})"
    origin, answer = recording.origin(owner), method(*args)
    if origin is not None:
        return recording.adopt(answer, Origin(guards.step(origin.path + call), origin.label + call))
    recording.if_outside(owner, lambda path: guards.same_value(guards.step(path + call), answer))
    return answer


def guard_answer(recording: Recording, function: Any, answer: Any) -> None:
    """Guard what an outside object of the standard library may have worked out `answer` from."""
    owner = function.__self__ if isinstance(function, types.MethodType) else function
    is_instance = not isinstance(owner, type | types.FunctionType) and hasattr(owner, "__dict__")
    if is_instance and answer is not None and package_of(owner) in sys.stdlib_module_names:
        recording.freeze_state(owner)


def guard_membership(recording: Recording, test: Any, value: Any, kinds: Any) -> None:
    """Guard `isinstance` or `issubclass` with a protocol or abstract class, which gain members."""
    for kind in kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", [kinds]):
        if is_users_class(kind) and type(kind) is not type:
            origin = recording.origin(value)
            if origin is not None or is_constant(value) or isinstance(value, type):
                path = origin.path if origin else recording.guards.constant(value)
                recording.guards.require(f"{{}}({path}, {{}}) is {test(value, kind)}", test, kind)


def _result(recording: Recording, read: Callable[[], Any], origin: Origin, suffix: str) -> Any:
    value = read()
    path = recording.guards.step(origin.path + suffix)
    return recording.adopt(value, Origin(path, origin.label + suffix))


def _context_value(
    recording: Recording, variable: contextvars.ContextVar[Any], origin: Origin, has_fallback: bool
) -> Any:
    value = variable.get(_UNSET)
    if value is not recording.context.get(variable, _UNSET):
        return NotImplemented  # the function has set it
    if value is not _UNSET or not has_fallback:
        try:
            return _result(recording, variable.get, origin, ".get()")
        except LookupError:
            pass
    recording.guards.require(f"{origin.path}.get({{0}}) is {{0}}", _UNSET)
    return NotImplemented


def _cached_result(
    recording: Recording,
    function: Any,
    origin: Origin,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    guards = recording.guards
    values = [*args, *kwargs.values()]
    functions = [x for x in values if isinstance(x, types.FunctionType)]
    if is_traced(values) or any(map(is_converted, functions)):
        return NotImplemented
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


def reread_layout(recording: Recording, x: Tensor, name: str) -> Any:
    """An attribute that tells how an outside array lies in memory; else NotImplemented."""
    found = [item for item in recording.inputs if item.tensor is x] if name in _LAYOUT else []
    if not found or not isinstance(found[0].value, np.ndarray):
        return NotImplemented
    array, path = found[0].value, found[0].path
    if name == "flags":
        recording.guards.require(f"{path}.flags.num == {array.flags.num}")
        return array.flags
    if name == "strides":
        recording.guards.require(f"{path}.strides == {array.strides}")
        return array.strides
    return recording.adopt_attribute(array, Origin(path, found[0].name), name)


def reread_attribute(recording: Recording, owner: Any, origin: Origin, name: str) -> Any:
    """An attribute of a library's object from outside."""
    if isinstance(owner, type | types.ModuleType) or is_container(owner):
        return getattr(owner, name)
    try:
        value = getattr(owner, name)
    except AttributeError:
        recording.guards.require(f"not hasattr({origin.path}, {{}})", name)
        raise
    if holds_data(owner) or name.startswith("__"):
        return value  # all that it holds is guarded already
    if is_constant(value):
        recording.guards.same_value(recording.guards.attribute(origin.path, name), value)
        return value
    is_stored = getattr(owner, name) is value
    return recording.adopt_attribute(owner, origin, name) if is_stored else value
