"""Tracing into the Python code of NumPy, SciPy and scikit-learn, where a call has no overload.

Their functions are converted like the user's, but only when they get values that depend on the
call's arguments, and what they read from their own modules is not guarded.
"""

from __future__ import annotations

import bisect
import builtins
import contextlib
import contextvars
import functools
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from gradsmith.capture.convert.conversion import converted, is_converted
from gradsmith.capture.outside.libraries import (
    is_library,
    is_random_generator,
    is_users_function,
    package_of,
)
from gradsmith.capture.outside.objects import bound_instance, class_member, is_size
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import PandasTensor, bare
from gradsmith.capture.runtime.failures import can_be_deferred, require_or_raise
from gradsmith.capture.runtime.hidden_draws import RandomResult
from gradsmith.capture.runtime.library_calls import call_numerical, call_opaque
from gradsmith.capture.runtime.pure_calls import global_draws, is_for_effect
from gradsmith.capture.runtime.run_time_calls import (
    GradientNeeded,
    RunTimeObject,
    call_at_run_time,
)
from gradsmith.capture.runtime.sparse_calls import has_traced_form
from gradsmith.capture.runtime.state import NO_VARIABLES, Snapshot
from gradsmith.capture.runtime.values import as_held, setting
from gradsmith.capture.tracebacks import entries
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.public_names import is_exported, public_name
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.stand_ins import holds_stand_in
from gradsmith.symbolic.tracer.substitutes import substitute_for
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import flatten_tree

_TRACED_PACKAGES = ("numpy.", "scipy.", "sklearn.")
# The derivative of a search or of a choice of steps is not that of the solution.
_SOLVERS = (
    "scipy.optimize", "scipy.differentiate", "scipy.sparse", "scipy.integrate._ivp",
    "scipy.integrate._bvp", "scipy.integrate._ode", "scipy.integrate._quad_vec",
    "scipy.integrate._quadpack", "scipy.integrate._tanhsinh", "scipy.integrate._cubature",
)  # fmt: skip
_NO_SOLVERS = ("rosen", "issparse", "isspmatrix")
_REACHED = ". It is reached from "
_IN_LIBRARY = contextvars.ContextVar("in library", default=False)


def call_library(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    hooks: types.ModuleType,
) -> object:
    """Call a numerical library: by an overload, on known values, through its source, or later."""
    try:
        return _call_library(function, args, kwargs, hooks)
    except RandomResult as refusal:
        source = source_of(function, hooks)
        if source is None or refusal.function is not function:
            raise
        try:
            return call_through_source(function, source, args, kwargs, (), None)
        except Exception:  # the call has worked on real values, so only tracing is at fault
            raise refusal from None


def _call_library(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    hooks: types.ModuleType,
) -> object:
    if _has_overload(function, args):
        try:
            return call_numerical(function, args, kwargs)
        except TraceError as refusal:
            # All of SciPy's frozen distributions share their methods, and only some are overloaded.
            is_frozen = type(bound_instance(function)).__name__.endswith("_frozen")
            if not (is_frozen and refusal.message.endswith(registry.not_supported(""))):
                raise
    leaves = flatten_tree((args, kwargs))[0]
    if any(type(leaf) is RunTimeObject for leaf in leaves):
        return call_at_run_time(function, *bare((args, kwargs)))
    source = source_of(function, hooks)
    if source is None:
        if _depend_on_arguments(leaves):
            return call_at_run_time(function, *bare((args, kwargs)))
        return call_numerical(function, args, kwargs)
    tensors = Snapshot([function, *leaves], NO_VARIABLES).tensors
    through_source = functools.partial(call_through_source, function, source, args, kwargs, tensors)
    if _depend_on_arguments([*leaves, *tensors]):
        return through_source(functools.partial(call_at_run_time, function, *bare((args, kwargs))))
    if not _IN_LIBRARY.get():
        return call_numerical(function, args, kwargs)
    if any(map(is_random_generator, leaves)):
        return through_source(None)  # as is, its draws would be compiled in
    # A helper object must keep even a constant array traced, as it may write into it. Nor should a
    # validator get an outside array's value, which would then be compiled in.
    is_kept = isinstance(function, type) or len(tensors) > sum(map(_is_tensor, leaves))
    if tensors and (is_kept or not all(x._storage.node.is_constant for x in tensors)):
        return through_source(lambda _: call_numerical(function, args, kwargs))
    with global_draws() as has_drawn:
        result = call_numerical(function, args, kwargs)
        is_random = has_drawn() or is_random_generator(result)
    return through_source(None) if is_random else result


def call_through_source(
    function: Function,
    source: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    tensors: Sequence[Tensor],
    otherwise: Callable[[TraceError], object] | None,
) -> object:
    """Call `source`; if that is refused before it has written into `tensors`, `otherwise`."""
    before = [x._storage.node for x in tensors]
    args, kwargs = bare((args, kwargs))
    try:
        with _tracing_into(function):
            return as_held(source(*args, **kwargs))
    except GradientNeeded:
        raise
    except TraceError as refusal:
        if otherwise is None or before != [x._storage.node for x in tensors]:
            raise
        return otherwise(refusal)


def call_other(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call any other library: as it is, or at run time if it takes no tensors."""
    if function is warnings.warn and _IN_LIBRARY.get() and not _surely_runs():
        return None  # it would warn of a case that has not come up
    if has_traced_form(bound_instance(function)):  # SciPy's SuperLU names no module
        return call_numerical(function, args, kwargs)
    leaves = flatten_tree((args, kwargs))[0]
    is_search = function is bisect.bisect_left or function is bisect.bisect_right
    if is_search and kwargs.get("key") is None and _depend_on_arguments(leaves):
        return call_at_run_time(function, args, kwargs)  # or each comparison would be followed
    try:
        return call_opaque(function, args, kwargs)
    except TraceError as refusal:
        is_compiled = not isinstance(function, types.FunctionType | types.MethodType)
        if (is_compiled or package_of(function) == "statistics") and _depend_on_arguments(leaves):
            return call_at_run_time(function, args, kwargs, refusal)
        raise


def _surely_runs() -> bool:
    scope = current_scope()
    return scope is None or all(each.runs_once for each in scope.outwards())


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _has_overload(function: Function, args: Sequence[object]) -> bool:
    """Whether `call_numerical` knows a traced form of the call, or has a better refusal."""
    if isinstance(bound_instance(function), np.ufunc | np.ndarray) or registry.name_of(function):
        return True
    asks_about_memory = function is np.shares_memory or function is np.may_share_memory
    if asks_about_memory or package_of(function) == "pandas":
        return True
    dispatches = isinstance(function, np.ufunc) or hasattr(function, "_implementation")
    if dispatches and any(isinstance(x, PandasTensor) for x in args):
        return True
    needs_real_objects = holds_stand_in(args) and not substitute_for(function)
    return has_traced_form(bound_instance(function)) or needs_real_objects


def _depend_on_arguments(values: Sequence[object]) -> bool:
    """Whether some value cannot be had while tracing. Unlike `known_value`, this guards nothing."""
    if any(map(is_size, values)):
        return True
    seen = {item.variable for item in current_recording().inputs}
    stack = [x._storage.node for x in values if isinstance(x, Tensor)]
    stack += [x._node for x in values if isinstance(x, Tensor) and x._views and not _is_lost(x)]
    while stack:
        node = stack.pop()
        if node.is_constant or node in seen:
            continue
        if node.op is variable:
            return True
        seen.add(node)
        stack += node.inputs
    return False


def _is_lost(x: Tensor) -> bool:
    """Whether reading it is refused. A closure may hold such a tensor, and never read it."""
    return x._storage.has_ended or x._storage.invalidated_at is not None


def _module_of(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def is_traceable(function: object) -> TypeGuard[types.FunctionType]:
    """Whether it is a library's function whose source may be traced."""
    if not isinstance(function, types.FunctionType) or is_for_effect(function):
        return False
    home = str(function.__globals__.get("__name__"))
    is_solver = home.startswith(_SOLVERS) or _module_of(function).startswith(_SOLVERS)
    if is_solver and not function.__name__.startswith(_NO_SOLVERS):
        return False
    return home.startswith(_TRACED_PACKAGES)


def source_of(function: Any, hooks: types.ModuleType) -> Function | None:
    """What runs the callable's Python code converted; None if it has none."""
    if substitute := substitute_for(function):
        return functools.partial(_call_converted, substitute, hooks)
    function = getattr(function, "_implementation", function)  # behind NumPy's dispatcher
    if isinstance(function, types.MethodType):
        method = source_of(function.__func__, hooks)
        return method and types.MethodType(method, function.__self__)
    if isinstance(function, type):
        return _constructor(function, hooks)
    if is_traceable(function) and function.__name__ == "_assert_all_finite_element_wise":
        return functools.partial(_require_finite, function)
    if is_traceable(function):
        return functools.partial(_call_converted, function, hooks)
    call = class_member(type(function), "__call__")
    has_source = is_traceable(call) or substitute_for(call)
    return source_of(types.MethodType(call, function), hooks) if has_source else None


def _require_finite(validator: Function, x: Tensor, **options: object) -> None:
    """scikit-learn's test of every input, whose branches choose words and so cannot be merged."""
    for value, test in ((np.nan, np.isnan), (np.inf, np.isinf)):
        try:
            validator(np.array([value], x.dtype), **options)
        except ValueError as error:
            require_or_raise(~np.any(test(x)), error)


def _call_converted(
    function: types.FunctionType, hooks: types.ModuleType, /, *args: object, **kwargs: object
) -> object:
    read = functools.partial(_read_name, function)
    result = None if is_converted(function) else converted(function, hooks, read)
    if result is None:
        return function(*args, **kwargs)
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result(*args, **kwargs)


def _read_name(function: types.FunctionType, name: str, only_indexed: bool = False) -> object:
    free = function.__code__.co_freevars
    if function.__closure__ and name in free:
        return function.__closure__[free.index(name)].cell_contents
    for table in (function.__globals__, vars(builtins)):
        if name in table:
            return table[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def _constructor(kind: Any, hooks: types.ModuleType) -> Function | None:
    initialise = class_member(kind, "__init__")
    is_generated = is_users_function(initialise) or hasattr(kind, "__dataclass_fields__")
    if issubclass(kind, tuple) or is_generated or issubclass(kind, BaseException):
        return kind  # a record, which only keeps what it is given
    is_ordinary = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if not (is_ordinary and is_traceable(initialise)):
        return None

    def construct(*args: object, **kwargs: object) -> object:
        instance = object.__new__(kind)
        current_recording().strangers.made.add(instance)
        _call_converted(initialise, hooks, instance, *args, **kwargs)
        return instance

    return construct


def name_package_call(error: Exception) -> None:
    """Let a refusal from inside a package that counts as the user's name the call into it."""
    if not isinstance(error, TraceError) or "is not supported on traced" not in error.message:
        return
    frames = [x.tb_frame for x in entries(error) if not is_library(_home_of(x.tb_frame))]
    packages = [_home_of(frame).partition(".")[0] for frame in frames]
    if len(set(packages)) < 2 or _REACHED in error.message:
        return
    entry = frames[next(i for i, package in enumerate(packages) if package != packages[0])]
    function = vars(sys.modules.get(_home_of(entry), builtins)).get(entry.f_code.co_name)
    if function is not None and is_exported(function):
        error.message += f"{_REACHED}{public_name(function)}"
        error.args = (error.message,)


def _home_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def _tracing_into(function: Function) -> Iterator[None]:
    """Let a refusal from deep in a library also name the outermost call, which the user knows."""
    try:
        with setting(_IN_LIBRARY, True):
            yield
    except TraceError as refusal:
        cause = refusal.message.partition(_REACHED)[0]
        refusal.message = f"{cause}{_REACHED}{public_name(function)}"
        refusal.args = (refusal.message,)
        raise
    except (TypeError, AttributeError, ValueError) as error:
        # A tensor has no memory layout, which a compiled routine may insist on.
        clue = "contiguous" if isinstance(error, ValueError) else "Tensor"
        is_about_tensors = isinstance(error, AttributeError) or clue in str(error)
        if can_be_deferred(error) or not is_about_tensors:
            raise
        raise TraceError(registry.not_supported(public_name(function))) from error
