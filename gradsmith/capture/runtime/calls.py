"""What a call in converted code really calls."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import os
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from gradsmith.capture.convert.conversion import converted, is_converted, literal_defaults
from gradsmith.capture.outside.freezing import GETTERS, filled_cells
from gradsmith.capture.outside.libraries import (
    class_member,
    is_library,
    is_our_function,
    is_users_class,
    is_users_function,
    package_of,
    refuse_impure,
)
from gradsmith.capture.outside.recording import Origin, current_recording
from gradsmith.capture.outside.rereading import guard_answer, guard_membership, reread_call
from gradsmith.capture.runtime.defaults import omitted_arguments
from gradsmith.capture.runtime.failures import shown
from gradsmith.capture.runtime.library_calls import (
    NUMERICAL_PACKAGES,
    call_numerical,
    call_vectorized,
)
from gradsmith.capture.runtime.limits import limited
from gradsmith.capture.runtime.opaque import call_opaque
from gradsmith.capture.runtime.values import (
    about_to_change,
    coerced,
    exported,
    exposed,
    is_traced,
    is_tracing,
    plain,
    real_type,
    settled,
)
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in
from gradsmith.symbolic.trees import flatten_tree

Function = Callable[..., Any]

# Traced forms of Python's own functions. One may give NotImplemented, to let the real one run.
STAND_INS: dict[Any, Function] = {}
# Traced forms of calling an instance of one of Python's own classes, which they get first.
INSTANCE_CALLS: dict[type, Function] = {}

_MUTATORS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove",
    "clear", "sort", "reverse", "add", "discard", "update", "setdefault", "rotate", "move_to_end",
    "__setitem__", "__delitem__",
})  # fmt: skip
_COMPARING = frozenset({"index", "count", "remove", "sort", "__contains__", "__eq__", "__ne__"})
_PARALLEL = ("threading", "multiprocessing")
_ITERATING = (list, tuple, zip, enumerate, iter)
_ONLY_HOLDING = (
    dict,
    slice,
    functools.partial,
    np.vectorize,
    callable,
    print,
    issubclass,
    types.SimpleNamespace,
    *GETTERS,
)


def callee(function: Any) -> Any:
    """What to call in place of `function` while tracing."""
    if not is_tracing():
        return function
    if is_users_function(function):
        return function if is_converted(function) else _converted(function)
    if isinstance(function, types.MethodType) and _is_users(function.__func__):
        return types.MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial) and package_of(function.func) != "gradsmith":
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if is_users_class(function):
        return functools.partial(_instantiate, function)
    if type(function) in INSTANCE_CALLS:
        return functools.partial(INSTANCE_CALLS[type(function)], function)
    return special_method(function, "__call__") or functools.partial(_call_library, function)


def _is_users(function: Any) -> bool:
    """Whether it is a user's function, or a library's wrapper around one."""
    return is_users_function(function) or is_users_function(getattr(function, "__wrapped__", None))


def special_method(value: Any, name: str) -> Function | None:
    """The converted method, if the user's class of `value` defines it."""
    if not is_users_class(type(value)):
        return None
    recording = current_recording()
    if not is_users_function(class_member(type(value), name)):
        if recording is not None and not hasattr(type(value), name):
            recording.guards.require("not hasattr({}, {})", type(value), name)
        return None
    if recording is not None:
        recording.adopt_attribute(type(value), recording.fixed_origin(type(value)), name)
    return types.MethodType(callee(class_member(type(value), name)), value)


def iterated(items: Any) -> Iterator[Any]:
    method = special_method(items, "__iter__")
    found = method() if method else items
    advance = special_method(found, "__next__")
    if advance:
        return iter(advance, object())
    if isinstance(found, itertools.count | itertools.cycle | itertools.repeat):
        return limited(found)
    if isinstance(found, Tensor):
        return map(settled, found)
    recording = current_recording()
    if recording is not None:
        recording.freeze(found)
    return iter(found)


def _converted(function: Any) -> Function:
    recording = current_recording()
    if recording is not None and id(function) in recording.converted:
        return recording.converted[id(function)]
    hooks = importlib.import_module("gradsmith.capture.runtime.hooks")
    result: Any = converted(function, hooks, functools.partial(_read_outer, function))
    if result is None:
        return functools.partial(_call_unconverted, function)
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    if recording is not None:
        origin = recording.fixed_origin(function)
        for name in ("__defaults__", "__kwdefaults__"):
            value = getattr(function, name)
            if value is not None and literal_defaults(function):
                recording.guards.same_value(
                    recording.guards.attribute(origin.path, name), copy.copy(value)
                )
            else:
                setattr(result, name, recording.adopt_attribute(function, origin, name))
        recording.converted[id(function)] = result
    return result


def _read_outer(function: Any, name: str, only_indexed: bool = False) -> Any:
    """A global, a built-in or a variable of the closure of an outside function."""
    free = function.__code__.co_freevars
    namespace = (
        {free[i]: x for i, x in filled_cells(function)} if name in free else function.__globals__
    )
    recording = current_recording()
    path = recording.fixed_origin(function).path if recording else ""
    if name not in namespace:
        if name in free or name not in function.__builtins__:
            raise NameError(f"name {name!r} is not defined", name=name)
        if recording is not None:
            recording.guards.require(
                f"{{}} not in {recording.guards.attribute(path, '__globals__')}", name
            )
        value = function.__builtins__[name]
        is_standard = callable(value) and is_library(getattr(value, "__module__", None))
        if recording is None or is_standard:
            return value
        path = recording.guards.step("{}[{}]", function.__builtins__, name)
        return recording.adopt(value, Origin(path, name))
    if recording is None:
        return namespace[name]
    if name in free:
        path = recording.guards.step(f"{path}.__closure__[{free.index(name)}].cell_contents")
    else:
        path = recording.guards.item(recording.guards.attribute(path, "__globals__"), name)
    return recording.adopt(namespace[name], Origin(path, name), only_indexed=only_indexed)


def _call_unconverted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    compile_ints_in(flatten_tree((args, kwargs))[0])
    recording = current_recording()
    if recording is not None and not isinstance(function, types.MethodType):
        recording.fixed_origin(function)
    exposed((function, args, kwargs))
    return settled(function(*args, **kwargs))


def _instantiate(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    initialise = class_member(kind, "__init__")
    is_ordinary = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if _is_plain_named_tuple(kind):
        return kind(*args, **kwargs, **omitted_arguments(kind, kind.__new__, args, kwargs, callee))
    if not is_ordinary:
        if any(map(is_users_function, (kind.__new__, initialise, type(kind).__call__))):
            return _call_unconverted(kind, *args, **kwargs)
        return kind(*coerced(args), **kwargs)
    has_own_init = is_users_function(initialise)
    instance = object.__new__(kind) if has_own_init else kind(*coerced(args), **kwargs)
    recording = current_recording()
    if recording is not None:
        recording.strangers.note_made(instance)
        if initialise is object.__init__:
            recording.guards.require("{}.__init__ is {}", kind, initialise)
    if not has_own_init:
        return instance
    if hasattr(kind, "__dataclass_fields__") and initialise.__code__.co_filename == "<string>":
        _initialise_dataclass(instance, args, kwargs)
    else:
        special_method(instance, "__init__")(*args, **kwargs)  # type: ignore[misc]
    return instance


def _is_plain_named_tuple(kind: Any) -> bool:
    """Whether its only constructor is the one that `namedtuple` generated."""
    maker = next(base for base in kind.__mro__ if "__new__" in vars(base))
    return "_fields" in vars(maker) and issubclass(kind, tuple) and kind.__init__ is object.__init__


def _initialise_dataclass(instance: Any, args: Any, kwargs: Any) -> None:
    """Run a generated `__init__`, which has no source, with `__post_init__` converted."""
    finish = special_method(instance, "__post_init__")
    kind = type(instance)
    fields = kind.__dataclass_fields__.values()
    exposed([field.default_factory for field in fields if not field.init])
    kwargs = kwargs | omitted_arguments(kind, kind.__init__, args, kwargs, callee)
    if finish is not None and hasattr(instance, "__dict__"):
        vars(instance)["__post_init__"] = finish
    elif finish is not None:
        exposed(type(instance).__post_init__)
    instance.__init__(*args, **kwargs)
    getattr(instance, "__dict__", {}).pop("__post_init__", None)


def _as_callback(value: Any) -> Any:
    """An argument for a library, which may call it."""
    is_bound = isinstance(value, types.MethodType) and is_users_function(value.__func__)
    is_ours_to_trace = is_users_function(value) or is_bound or type(value) is functools.partial
    has_stand_in = isinstance(value, types.BuiltinFunctionType) and value in STAND_INS
    if is_ours_to_trace or has_stand_in or type(value) in INSTANCE_CALLS:
        return callee(value)
    return value


def _call_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    stand_in = (
        STAND_INS.get(function)
        if isinstance(function, type | types.BuiltinFunctionType | types.FunctionType)
        else None
    )
    result = stand_in(*args, **kwargs) if stand_in else NotImplemented
    recording = current_recording()
    if (function is isinstance or function is issubclass) and recording is not None:
        guard_membership(recording, function, *args)
    if result is NotImplemented and recording is not None:
        result = reread_call(recording, function, args, kwargs)
    if result is not NotImplemented:
        return result
    owner = getattr(function, "__self__", None)
    inner = function.func if isinstance(function, functools.partial) else function
    package = package_of(inner if owner is None or isinstance(owner, types.ModuleType) else owner)
    if package == "gradsmith" or is_our_function(function):
        if getattr(function, "__name__", None) == "tree_map":
            args = (callee(args[0]), *args[1:])
        return settled(function(*coerced(exported(args)), **coerced(exported(kwargs))))
    refuse_impure(function, args, kwargs)
    if function is os.getenv and recording is not None:
        recording.adopt_attribute(os, recording.fixed_origin(os), "environ")
    if isinstance(owner, Executor) and function.__name__ in ("submit", "map"):
        return _run_here(function.__name__, *args, **kwargs)
    if isinstance(function, np.vectorize):
        exposed(function)
        return call_vectorized(function, callee(function.pyfunc), args, kwargs)
    if is_users_function(getattr(function, "__wrapped__", None)):
        return _call_wrapper(function, args, kwargs)
    if isinstance(owner, list | dict | set) or package_of(owner) == "collections":
        return _call_container_method(function, owner, args, kwargs)
    if isinstance(owner, str) and function.__name__ == "format":
        exposed((owner, args, kwargs))
        return function(*map(shown, args), **{k: shown(x) for k, x in kwargs.items()})
    if any(function is known for known in _ONLY_HOLDING):
        return function(*(map(_pairs, args) if function is dict else args), **kwargs)
    if function is iter and len(args) == 2:
        return iter(callee(args[0]), exposed(args[1]))
    if any(function is known for known in _ITERATING):
        return function(*[iterated(x) if _iterates_itself(x) else x for x in args], **kwargs)
    if recording is not None and recording.origin(function):
        recording.freeze(function)
    if isinstance(function, types.MethodType) and is_users_class(type(owner)):
        exposed(owner)  # an inherited method calls the user's own ones unconverted
    if package in _PARALLEL and any(map(_is_task, (*args, *kwargs.values()))):
        raise TraceError(
            f"{public_name(function)}() runs a function in another thread or process, where what "
            "it reads cannot be watched; call it directly, or outside the compiled function"
        )
    args = exposed(tuple(map(_as_callback, args)))
    kwargs = exposed({name: _as_callback(value) for name, value in kwargs.items()})
    if package in NUMERICAL_PACKAGES:
        return call_numerical(function, args, kwargs)
    answer = call_opaque(function, args, kwargs)
    if recording is not None:
        guard_answer(recording, function, answer)
    return answer


def _is_task(value: Any) -> bool:
    return is_users_function(getattr(value, "__func__", value)) or type(value) is functools.partial


def _run_here(method: str, task: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An executor's `submit` or `map`, since what another thread reads cannot be watched."""
    if method == "map":
        return iter(list(map(callee(task), *map(iterated, args))))
    future: Future[Any] = Future()
    future.set_result(callee(task)(*args, **kwargs))
    return future


def _unpacked(collection: Any) -> Any:
    """A collection whose items a built-in one is about to take, without looking into them."""
    recording = current_recording()
    if recording is not None and is_users_class(type(collection)):
        recording.freeze(collection)
    return collection


def _pairs(source: Any) -> Any:
    """What `dict` is given: a mapping, or pairs that it unpacks in turn."""
    return list(map(_unpacked, source)) if type(source) in (list, tuple) else _unpacked(source)


def _iterates_itself(value: Any) -> bool:
    return isinstance(value, Tensor) or is_users_class(type(value))


def _call_wrapper(wrapper: Any, args: Any, kwargs: Any) -> Any:
    """Call a user's function that a library's decorator has wrapped."""
    inner = wrapper.__wrapped__
    cells = filled_cells(wrapper) if isinstance(wrapper, types.FunctionType) else []
    managers = [value for _, value in cells if isinstance(value, np.errstate)]
    if managers:
        from gradsmith.capture.runtime.branches import under_errstate

        return under_errstate(managers[0], lambda: callee(inner)(*args, **kwargs))
    if hasattr(wrapper, "dispatch") and hasattr(wrapper, "registry") and args:  # singledispatch
        return callee(dispatched(wrapper, args[0]))(*args, **kwargs)
    only_speeds_up = hasattr(wrapper, "cache_info") or hasattr(wrapper, "py_func")  # Numba's
    if only_speeds_up and is_traced((args, kwargs)):
        return callee(inner)(*args, **kwargs)
    return _call_unconverted(wrapper, *args, **kwargs)


def dispatched(generic: Any, argument: Any) -> Any:
    """The overload that a `functools.singledispatch` function has for `argument`."""
    kind = real_type(argument)
    overload, recording = generic.dispatch(kind), current_recording()
    if recording is not None:
        recording.guards.require("{}({}) is {}", generic.dispatch, kind, overload)
    return overload


def _call_container_method(method: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    if method.__name__ in _MUTATORS:
        about_to_change(owner)
    recording = current_recording()
    if recording is not None:
        recording.freeze(owner)
    if method.__name__ in _COMPARING and not isinstance(owner, dict | set) and "key" not in kwargs:
        exposed((owner, args))
    elif method.__name__.startswith(("extend", "update", "union")):
        args = tuple(map(_unpacked, args))
    else:
        coerced(args[:1] if method.__name__ in ("pop", "insert", "__getitem__") else ())
    if isinstance(owner, dict | set) and args and method.__name__ not in ("update", "union"):
        args = (plain(args[0]), *args[1:])
    return method(*args, **{name: _as_callback(value) for name, value in kwargs.items()})
