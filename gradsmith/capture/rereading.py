"""Reading from libraries' objects that hide their state. The guards repeat each read."""

from __future__ import annotations

import contextvars
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradsmith.capture.freezing import is_constant
from gradsmith.capture.libraries import holds_data, is_cached_function
from gradsmith.capture.recording import Origin, Recording, is_container

_UNSET = object()
_QUERIES = ((threading.Event, "is_set"), (type, "__subclasses__"))


def reread_call(
    recording: Recording, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The result of a call that only looks something up outside; else NotImplemented."""
    is_method = isinstance(function, types.MethodType | types.BuiltinMethodType)
    owner = function.__self__ if is_method else function
    origin = recording.origin(owner)
    if origin is None:
        return NotImplemented
    if not is_method:
        if is_cached_function(function):
            return _cached_result(recording, function, origin, args, kwargs)
        is_reference = isinstance(function, weakref.ref) and not args
        return _result(recording, function, origin, "()") if is_reference else NotImplemented
    name = function.__name__
    if isinstance(owner, contextvars.ContextVar) and name == "get":
        return _context_value(recording, owner, origin, has_fallback=bool(args))
    if any(isinstance(owner, kind) and name == query for kind, query in _QUERIES):
        return _result(recording, function, origin, f".{name}()")
    return NotImplemented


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
    if not all(is_constant(x) or recording.origin(x) for x in values):
        return NotImplemented
    # Calls that do not fit in the cache together would be computed again by every check.
    calls = recording.cached_calls.setdefault(id(function), {})
    key = repr(([x if is_constant(x) else id(x) for x in values], list(kwargs)))
    if key not in calls and len(calls) == function.cache_parameters()["maxsize"]:
        return NotImplemented
    value = function(*args, **kwargs)
    if key not in calls:
        paths = [
            guards.constant(x) if is_constant(x) else recording.fixed_origin(x).path for x in values
        ]
        named = zip(kwargs, paths[len(args) :], strict=True)
        texts = paths[: len(args)] + [f"**{{{{{guards.constant(n)}: {p}}}}}" for n, p in named]
        calls[key] = guards.step(f"{origin.path}({', '.join(texts)})")
    if is_constant(value):
        guards.same_value(calls[key], value)
        return value
    return recording.adopt(value, Origin(calls[key], f"{origin.label}()"))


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
