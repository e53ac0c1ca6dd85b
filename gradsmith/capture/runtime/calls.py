"""What a call in converted code really calls."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
import itertools
import os
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from gradsmith.capture.convert.conversion import converted, is_converted, literal_defaults
from gradsmith.capture.outside.generators import kind_of
from gradsmith.capture.outside.libraries import (
    impurity,
    is_our_function,
    is_users_class,
    is_users_function,
    package_of,
)
from gradsmith.capture.outside.objects import (
    GETTERS,
    bound_instance,
    class_member,
    filled_cells,
    instance_dict,
    is_constant,
    is_dataclass_instance,
    is_traced,
)
from gradsmith.capture.outside.reads import (
    exposed,
    guard_answer,
    guard_membership,
    read_by_call,
    read_outer,
    with_stand_ins,
)
from gradsmith.capture.outside.recording import Origin, current_recording
from gradsmith.capture.runtime.assignments import inherited_assignment
from gradsmith.capture.runtime.distribution_calls import call_distribution
from gradsmith.capture.runtime.failures import shown, under_errstate
from gradsmith.capture.runtime.iterables import limited
from gradsmith.capture.runtime.library_calls import NUMERICAL_PACKAGES, call_vectorized
from gradsmith.capture.runtime.library_tracing import call_library, call_other
from gradsmith.capture.runtime.random_calls import call_random
from gradsmith.capture.runtime.recorded_lists import call_on_rows
from gradsmith.capture.runtime.state import about_to_change
from gradsmith.capture.runtime.values import (
    as_held,
    coerced,
    is_capturing,
    plain,
    real_type,
)
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.registry import users_op_for
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in
from gradsmith.symbolic.trees import flatten_tree

# Traced forms of Python's own functions. One may give NotImplemented, to let the real one run.
BUILTIN_OVERLOADS: dict[Any, Function] = {}
# Traced forms of calling an instance of one of Python's own classes, which they get first.
INSTANCE_CALLS: dict[type, Function] = {}
# What each function that a library was given stands for.
_ORIGINALS: weakref.WeakKeyDictionary[Function, object] = weakref.WeakKeyDictionary()

_MUTATORS = frozenset({
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove",
    "clear", "sort", "reverse", "add", "discard", "update", "setdefault", "rotate", "move_to_end",
    "__setitem__", "__delitem__",
})  # fmt: skip
_COMPARING = frozenset({"index", "count", "remove", "sort", "__contains__", "__eq__", "__ne__"})
_CONTEXT_MANAGER = contextlib.contextmanager(iter).__code__  # shared by all that it decorates
_PARALLEL = ("threading", "multiprocessing")
_ITERATING = (list, tuple, zip, enumerate, iter)
# These keep their arguments, or look only at their types.
_ONLY_HOLDING = (
    dict, slice, functools.partial, np.vectorize, callable, print, issubclass,
    types.SimpleNamespace, *GETTERS,
)  # fmt: skip


def callee(function: Any) -> Function:
    """What to call in place of `function` while tracing."""
    if not is_capturing():
        return function
    if op := users_op_for(function):
        return functools.partial(_call_users_op, function, op)
    return _traced_form(function)


def _call_users_op(function: Function, op: Function, /, *args: object, **kwargs: object) -> object:
    given: Any = with_stand_ins((args, kwargs))
    if not any(isinstance(leaf, Tensor) for leaf in flatten_tree(given)[0]):
        return _traced_form(function)(*args, **kwargs)
    return as_held(op(*given[0], **given[1]))


def _traced_form(function: Any) -> Function:
    if type(function) is types.FunctionType and is_converted(function):
        return function
    if is_users_function(function):
        return _converted(function)
    if isinstance(function, types.MethodType) and _is_users(function.__func__):
        return types.MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, functools.partial) and package_of(function.func) != "gradsmith":
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if is_users_class(function):
        return functools.partial(_instantiate, function)
    if type(function) in INSTANCE_CALLS:
        return functools.partial(INSTANCE_CALLS[type(function)], function)
    return special_method(function, "__call__") or functools.partial(_call_library, function)


def _is_users(function: object) -> bool:
    """Whether it is a user's function, or a library's wrapper around one."""
    return is_users_function(function) or is_users_function(getattr(function, "__wrapped__", None))


def special_method(value: object, name: str) -> Function | None:
    """The converted method, if the user's class of `value` defines it."""
    kind = type(value)
    if not is_users_class(kind):
        return None
    method = class_member(kind, name)
    if is_users_function(method):
        current_recording().adopt_attribute(kind, name)
        return types.MethodType(callee(method), value)
    if not hasattr(kind, name):
        current_recording().guards.require("not hasattr({}, {})", kind, name)
    return None


def iterated(items: Any) -> Iterator[Any]:
    method = special_method(items, "__iter__")
    found = method() if method else items
    advance = special_method(found, "__next__")
    if advance:
        return iter(advance, object())
    if isinstance(found, itertools.count | itertools.cycle | itertools.repeat):
        return limited(found)
    if isinstance(found, Tensor):
        return map(as_held, found)
    current_recording().freeze(found)
    return iter(found)


def _hooks() -> types.ModuleType:
    from gradsmith.capture.runtime import hooks  # which imports this module

    return hooks


def _converted(function: types.FunctionType) -> Function:
    recording = current_recording()
    if id(function) in recording.converted:
        return recording.converted[id(function)]
    result = converted(function, _hooks(), functools.partial(read_outer, function))
    if result is None:
        return functools.partial(_call_unconverted, function)
    guards, path = recording.guards, recording.fixed_origin(function).path
    for name in ("__defaults__", "__kwdefaults__"):
        defaults = getattr(function, name)
        if defaults is not None and literal_defaults(function):
            guards.same_value(guards.attribute(path, name), copy.copy(defaults))
        else:
            defaults = recording.adopt_attribute(function, name)
        setattr(result, name, defaults)
    recording.converted[id(function)] = result
    return result


def _call_unconverted(function: Function, /, *args: object, **kwargs: object) -> object:
    compile_ints_in(flatten_tree((args, kwargs))[0])
    if not isinstance(function, types.MethodType):
        current_recording().fixed_origin(function)
    exposed((function, args, kwargs))
    return as_held(function(*args, **kwargs))


def _instantiate(kind: Any, /, *args: object, **kwargs: object) -> object:
    initialise = class_member(kind, "__init__")
    is_ordinary = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if _is_plain_named_tuple(kind):
        kwargs.update(_omitted_arguments(kind, kind.__new__, args, kwargs))
        return kind(*args, **kwargs)
    if not is_ordinary:
        if any(map(is_users_function, (kind.__new__, initialise, type(kind).__call__))):
            return _call_unconverted(kind, *args, **kwargs)
        return kind(*coerced(args), **kwargs)
    has_own_init = is_users_function(initialise)
    instance = object.__new__(kind) if has_own_init else kind(*coerced(args), **kwargs)
    recording = current_recording()
    recording.strangers.made.add(instance)
    if initialise is object.__init__:
        recording.guards.require("{}.__init__ is {}", kind, initialise)
    elif has_own_init:
        if is_dataclass_instance(instance) and initialise.__code__.co_filename == "<string>":
            _initialise_dataclass(instance, args, kwargs)
        elif method := special_method(instance, "__init__"):
            method(*args, **kwargs)
    return instance


def _is_plain_named_tuple(kind: type[object]) -> bool:
    """Whether its only constructor is the one that `namedtuple` generated."""
    maker = next(base for base in kind.__mro__ if "__new__" in vars(base))
    return "_fields" in vars(maker) and issubclass(kind, tuple) and kind.__init__ is object.__init__


def _initialise_dataclass(
    instance: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Run a generated `__init__`, which has no source, with `__post_init__` converted."""
    finish = special_method(instance, "__post_init__")
    kind = type(instance)
    fields = kind.__dataclass_fields__.values()
    exposed([field.default_factory for field in fields if not field.init])
    kwargs = {**kwargs, **dict(_omitted_arguments(kind, kind.__init__, args, kwargs))}
    if finish is not None and hasattr(instance, "__dict__"):
        vars(instance)["__post_init__"] = finish
    elif finish is not None:
        exposed(type(instance).__post_init__)
    instance.__init__(*args, **kwargs)
    instance_dict(instance).pop("__post_init__", None)


def _as_callback(value: object) -> object:
    """An argument for a library, which may call it."""
    is_bound = isinstance(value, types.MethodType) and is_users_function(value.__func__)
    is_ours_to_trace = is_users_function(value) or is_bound or type(value) is functools.partial
    has_overload = isinstance(value, types.BuiltinFunctionType) and value in BUILTIN_OVERLOADS
    draws = kind_of(bound_instance(value)) is not None
    if is_ours_to_trace or has_overload or draws or type(value) in INSTANCE_CALLS:
        if (result := callee(value)) is not value:
            _ORIGINALS[result] = value
        return result
    return value


def attribute_of_callback(callback: Function, name: str, default: object) -> object:
    """An attribute that the user gave a function, read and guarded as if the user had asked."""
    original = (
        _ORIGINALS.get(callback, callback) if not is_users_class(type(callback)) else callback
    )
    return callee(getattr)(original, name, default)


def _call_library(function: Function, /, *args: Any, **kwargs: object) -> object:
    """Call anything that is not the user's: by its overload, as a read from outside, or as is."""
    if (on_rows := call_on_rows(function, args, kwargs)) is not NotImplemented:
        return on_rows
    is_hashable = isinstance(function, type | types.BuiltinFunctionType | types.FunctionType)
    overload = BUILTIN_OVERLOADS.get(function) if is_hashable else None
    result = overload(*args, **kwargs) if overload else NotImplemented
    if function is isinstance or function is issubclass:
        guard_membership(function, *args)
    if result is NotImplemented:
        result = call_random(function, args, kwargs)
    if result is NotImplemented:
        result = inherited_assignment(function, args)
    if result is NotImplemented:
        result = call_distribution(function, args, kwargs, _hooks())
    if result is NotImplemented:
        result = read_by_call(function, args, kwargs)
    if result is not NotImplemented:
        return result
    owner = getattr(function, "__self__", None)
    inner = function.func if isinstance(function, functools.partial) else function
    package = package_of(inner if owner is None or isinstance(owner, types.ModuleType) else owner)
    if package == "gradsmith" or is_our_function(function):
        if getattr(function, "__name__", None) == "tree_map":
            args = (callee(args[0]), *args[1:])
        trees: Any = coerced(with_stand_ins((args, kwargs)))
        return as_held(function(*trees[0], **trees[1]))
    if reason := impurity(function, args, kwargs):
        raise TraceError(f"{public_name(function)}() {reason}")
    if function is os.getenv:
        current_recording().adopt_attribute(os, "environ")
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
    return _call_exposed(function, package, args, kwargs)


def _call_exposed(
    function: Function, package: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Call a library that may read anything it is given, so all of that is guarded."""
    recording, owner = current_recording(), bound_instance(function)
    if recording.origin(function):
        recording.freeze(function)
    if isinstance(function, types.MethodType) and is_users_class(type(owner)):
        exposed(owner)  # an inherited method calls the user's own ones unconverted
    is_given_task = package in _PARALLEL and any(map(_is_task, (*args, *kwargs.values())))
    if is_given_task or _starts_worker(function):
        raise TraceError(
            f"{public_name(function)}() runs a function in another thread or process, where what "
            "it reads cannot be watched; call it directly, or outside the compiled function"
        )
    is_run = recording.is_watching and getattr(function, "__name__", "") == "run"
    if is_run and isinstance(owner, contextvars.Context) and not recording.is_open_in(owner):
        raise TraceError(
            "Context.run() calls a function in a context where what it reads cannot be watched; "
            "call it directly, or in a contextvars.copy_context() made inside the function"
        )
    args = exposed(tuple(map(_as_callback, args)))
    kwargs = exposed({name: _as_callback(value) for name, value in kwargs.items()})
    if package in NUMERICAL_PACKAGES:
        return call_library(function, args, kwargs, _hooks())
    answer = call_other(function, args, kwargs)
    guard_answer(function, answer)
    return answer


def _starts_worker(function: object) -> bool:
    """Whether it is `start` of a thread or process, whose class may be the user's."""
    method = getattr(function, "__func__", function)
    return package_of(method) in _PARALLEL and getattr(method, "__name__", "") == "start"


def _is_task(value: object) -> bool:
    return is_users_function(getattr(value, "__func__", value)) or type(value) is functools.partial


def _run_here(method: str, task: Function, /, *args: object, **kwargs: object) -> object:
    """An executor's `submit` or `map`, since what another thread reads cannot be watched."""
    if method == "map":
        return iter(list(map(callee(task), *map(iterated, args))))
    future: Future[Any] = Future()
    future.set_result(callee(task)(*args, **kwargs))
    return future


def _unpacked(collection: object) -> object:
    """A collection whose items a built-in one is about to take, without looking into them."""
    if is_users_class(type(collection)):
        current_recording().freeze(collection)
    return collection


def _pairs(source: object) -> object:
    """What `dict` is given: a mapping, or pairs that it unpacks in turn."""
    if type(source) is list or type(source) is tuple:
        return list(map(_unpacked, source))
    return _unpacked(source)


def _iterates_itself(value: object) -> bool:
    return isinstance(value, Tensor) or is_users_class(type(value))


def _call_wrapper(wrapper: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call a user's function that a library's decorator has wrapped."""
    inner = wrapper.__wrapped__
    cells = filled_cells(wrapper) if isinstance(wrapper, types.FunctionType) else []
    managers = [value for _, value in cells if isinstance(value, np.errstate)]
    if managers:
        return under_errstate(managers[0], lambda: callee(inner)(*args, **kwargs))
    if getattr(wrapper, "__code__", None) is _CONTEXT_MANAGER:
        return contextlib.contextmanager(callee(inner))(*args, **kwargs)
    if hasattr(wrapper, "dispatch") and hasattr(wrapper, "registry") and args:  # singledispatch
        return callee(dispatched(wrapper, args[0]))(*args, **kwargs)
    only_speeds_up = hasattr(wrapper, "cache_info") or hasattr(wrapper, "py_func")  # Numba's
    if only_speeds_up and is_traced((args, kwargs)):
        return callee(inner)(*args, **kwargs)
    return _call_unconverted(wrapper, *args, **kwargs)


def dispatched(generic: Any, argument: object) -> Function:
    """The overload that a `functools.singledispatch` function has for `argument`."""
    kind = real_type(argument)
    overload = generic.dispatch(kind)
    current_recording().guards.require("{}({}) is {}", generic.dispatch, kind, overload)
    return overload


def _call_container_method(
    method: Function, owner: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    if method.__name__ in _MUTATORS:
        about_to_change(owner)
    current_recording().freeze(owner)
    if method.__name__ in _COMPARING and not isinstance(owner, dict | set) and "key" not in kwargs:
        exposed((owner, args))
    elif method.__name__.startswith(("extend", "update", "union")):
        args = tuple(map(_unpacked, args))
    elif method.__name__ in ("pop", "insert", "__getitem__"):
        coerced(args[:1])
    if isinstance(owner, dict | set) and args and method.__name__ not in ("update", "union"):
        args = (plain(args[0]), *args[1:])
    return method(*args, **{name: _as_callback(value) for name, value in kwargs.items()})


def _omitted_arguments(
    kind: type, constructor: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[str, object]]:
    """The defaults that a call of a dataclass or named tuple uses, in a constructor with no source.

    Constants are guarded, and left for the constructor to fill in.
    """
    recording, code = current_recording(), constructor.__code__
    guards, positional = recording.guards, code.co_varnames[1 : code.co_argcount]
    given = {*positional[: len(args)], *kwargs}
    defaults = constructor.__defaults__ or ()
    places: list[tuple[str, str, int | str]]
    places = [(positional[i], "__defaults__", i) for i in range(-len(defaults), 0)]
    places += [(name, "__kwdefaults__", name) for name in constructor.__kwdefaults__ or ()]
    fields = getattr(kind, "__dataclass_fields__", {})
    for name, table, key in places:
        if name in given:
            continue
        factory = getattr(fields.get(name), "default_factory", dataclasses.MISSING)
        if factory is not dataclasses.MISSING:
            recording.fixed_origin(factory)
            yield name, callee(recording.stand_in(factory))()
            continue
        values = getattr(constructor, table)
        path = guards.attribute(guards.constant(constructor), table)
        if not is_constant(values[key]):
            origin = Origin(guards.item(path, key), f"{kind.__name__}.{name}")
            yield name, recording.adopt(values[key], origin)
        elif type(values) is tuple:
            guards.same_object(path, values)
        else:
            guards.same_value(guards.item(path, key), values[key])
