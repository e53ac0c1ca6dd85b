"""Calls into libraries, which mostly take no tensors by themselves, and clear errors from them."""

from __future__ import annotations

import builtins
import copy
import importlib.machinery
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.convert.conversion import lacks_source
from gradsmith.capture.outside.libraries import is_library
from gradsmith.capture.outside.objects import is_traced, same_objects
from gradsmith.capture.pandas_objects import PandasTensor, bare, is_pandas
from gradsmith.capture.runtime import sparse_calls
from gradsmith.capture.runtime.array_flags import ALLOCATING, allocated, shares_memory
from gradsmith.capture.runtime.hidden_draws import call_unless_random, refuse_if_outside
from gradsmith.capture.runtime.pandas_constructors import construct, is_constructor, varies
from gradsmith.capture.runtime.values import Int, as_frame, as_held, real_value
from gradsmith.capture.tracebacks import causes, entries
from gradsmith.symbolic.errors import GradsmithError, TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.shape import filled
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.scope import Scope, known_value
from gradsmith.symbolic.tracer.stand_ins import holds_stand_in
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.tracer.views import write
from gradsmith.symbolic.trees import flatten_tree

NUMERICAL_PACKAGES = frozenset({"numpy", "scipy", "pandas", "sklearn", "uarray", "bottleneck"})
# These become ops even on plain arguments, so that they can fuse and cost no stored constant.
_MADE_AS_OPS = frozenset(
    f"numpy.{name}"
    for name in ["zeros", "ones", "empty", "full", "eye", "identity", "tri", "arange", "fromiter"]
)
# These say nothing about the type of an argument.
_UNRELATED = (GradsmithError, LookupError, MemoryError, OSError, RecursionError, StopIteration,
              Warning)  # fmt: skip
# Like the built-ins, these take any object, and fail on a tensor as they would on its value.
_GENERIC = ("operator", "itertools", "functools", "collections")
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def call_numerical(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    if is_constructor(function) and varies(args[0] if args else kwargs.get("data")):
        return construct(function, args, kwargs)
    if (function is np.shares_memory or function is np.may_share_memory) and is_traced(args[:2]):
        return shares_memory(*args[:2])
    result = _call_numerical(function, args, kwargs)
    name = (registry.name_of(function) or "").removeprefix("numpy.")
    if isinstance(function, np.ufunc) or name in ALLOCATING:
        allocated(result, [*args, *kwargs.values()])
    return result


def _call_numerical(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    name, owner = registry.name_of(function), getattr(function, "__self__", None)
    if name in _MADE_AS_OPS:
        return as_held(registry.call_function(function, args, kwargs))
    if name in registry.TAKE_FUNCTIONS:
        return _overload_or_values(registry.OVERLOADS[name], function, args, kwargs)
    if name is not None and name.startswith("scipy.sparse."):
        # A DOK matrix is a dict, so a real one could not turn into a traced one later.
        if sparse_calls.is_varying((args, kwargs)) or ".dok_" in name:
            return _overload_or_values(registry.OVERLOADS[name], function, args, kwargs)
        return call_on_values(function, args, kwargs)
    if sparse_calls.has_traced_form(owner) and sparse_calls.needs_traced_form(
        function, args, kwargs
    ):
        return _overload_or_values(sparse_calls.traced_method(function), function, args, kwargs)
    found = name and sparse_calls.numpy_on_stand_ins(name, function, args, kwargs)
    if name and found is not NotImplemented:
        return found
    if not is_traced((args, kwargs)):
        return _call_untraced(function, args, kwargs)
    if isinstance(function, np.ufunc):
        args = [as_frame(x) if is_pandas(x) else x for x in args]
    has_own_rules = any(isinstance(x, PandasTensor) for x in args)
    dispatches = isinstance(function, np.ufunc) or hasattr(function, "_implementation")
    if isinstance(owner, np.ufunc) or (has_own_rules and dispatches):
        args = [as_tensor(x) if isinstance(x, list) and is_traced(x) else x for x in args]
        return as_held(function(*args, **kwargs))
    args, kwargs = bare((args, kwargs))
    if name is not None:
        return as_held(registry.call_function(function, args, kwargs))
    if type(owner) is np.ndarray and function.__name__ not in ("fill", "put", "sort", "itemset"):
        return as_held(getattr(as_tensor(owner), function.__name__)(*args, **kwargs))
    return _call_untraced(function, args, kwargs)


def _overload_or_values(
    overload: Function, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """An overload. What that refuses may still run now, if it meets no traced value."""
    try:
        given, keywords = bare((args, kwargs))
        return as_held(overload(*given, **keywords))
    except TraceError as refusal:
        try:
            return _call_untraced(function, args, kwargs)
        except (TraceError, TypeError, ValueError):
            raise refusal from refusal.__cause__


def _call_untraced(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """`call_on_values`, where SciPy may be given a traced sparse matrix, which it does not know."""
    if holds_stand_in([*args, *kwargs.values()]):
        args = sparse_calls.with_real_objects(function, tuple(args))
        kwargs = {key: sparse_calls.with_real_objects(function, x) for key, x in kwargs.items()}
    return call_on_values(function, args, kwargs)


def call_vectorized(
    wrapper: np.vectorize, scalar: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """An `np.vectorize` of the function `scalar`, as a loop over the elements."""
    if kwargs or wrapper.signature or wrapper.excluded or not all(map(is_numeric, args)):
        real = copy.copy(wrapper)
        real.pyfunc, real._ufunc = _real(scalar, "np.vectorize"), {}
        return call_on_values(real, args, kwargs, "np.vectorize with these options")
    arrays = np.broadcast_arrays(*map(as_tensor, args))
    flat = [np.ravel(array) for array in arrays]

    def at(i: Int) -> Tensor:
        return as_tensor(scalar(*[as_held(x[i]) for x in flat]))

    with Scope() as probe:
        dtype = wrapper.otypes[0] if wrapper.otypes else at(0).dtype
    if not wrapper.cache:  # NumPy too makes this extra call, which may draw random numbers
        Scope.take_effects([x for x in probe.writes.items() if x[0] is not probe.effects], ())
    result = filled(0, as_tensor(flat[0])._type.with_dtype(dtype))

    def step(i: Tensor, _: None) -> tuple[None, bool]:
        result[i] = at(i)
        return None, True

    repeat(step, None, iterations=flat[0].shape[0])
    return np.reshape(result, arrays[0].shape)


def call_on_values(
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    name: str | None = None,
) -> object:
    """Call a library on the real values of its arguments, which must not depend on the call's."""
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    given = [_real(leaf, name or function) for leaf in leaves]
    for leaf in leaves:
        refuse_if_outside(leaf, function)
    if not same_objects(given, leaves):
        args, kwargs = structure.build(given)
    result: Any = call_unless_random(function, args, kwargs)
    if isinstance(result, np.nditer) and is_traced(leaves):
        raise TraceError("np.nditer is not supported in a traced function; loop over np.ndindex")
    arrays = [(x, a) for x, a in zip(leaves, given, strict=True) if isinstance(a, np.ndarray)]
    for leaf, array in arrays:
        if leaf is not array and array.tobytes() != np.asarray(leaf).tobytes():
            write(leaf, array)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ndarray):
        arrays.append((owner, owner))
    if type(result) in (tuple, list):
        return type(result)(_adopted(part, arrays) for part in result)
    return _adopted(result, arrays)


def _adopted(result: object, arguments: list[tuple[Any, np.ndarray]]) -> object:
    """A library's result as traced code holds it, still tied to an argument that it views."""
    if not isinstance(result, np.ndarray):
        return as_held(result) if isinstance(result, tuple) else result
    sources = [(leaf, array) for leaf, array in arguments if np.may_share_memory(result, array)]
    for leaf, array in sources:
        if leaf is array or result is array:
            return result if leaf is array else leaf
    tensor = as_held(result)
    if isinstance(tensor, Tensor):
        for leaf, _ in sources:
            tensor._storage.share_with(leaf._storage)
    return allocated(tensor, ()) if result.flags.owndata and result.flags.writeable else tensor


def _real(leaf: object, called: object) -> object:
    if isinstance(leaf, slice):
        return slice(*[_real(part, called) for part in (leaf.start, leaf.stop, leaf.step)])
    if isinstance(leaf, types.FunctionType | types.MethodType):
        return lambda *args, **kwargs: _real_tree(leaf(*as_held(args), **kwargs), called)
    if not isinstance(leaf, Tensor):
        return leaf
    value = known_value(leaf._node)
    if value is None:
        name = called if isinstance(called, str) else public_name(called)
        raise TraceError(registry.not_supported(name))
    return real_value(leaf, value)


def _real_tree(tree: object, called: object) -> object:
    leaves, structure = flatten_tree(tree)
    return structure.build(_real(leaf, called) for leaf in leaves)


def call_opaque(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call a library that may take tensors. If it does not, it gets real values or is refused."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if not (is_traced((args, kwargs)) and _rejects_tensors(function, error)):
            raise
    return call_on_values(function, args, kwargs)


def _rejects_tensors(function: object, error: Exception) -> bool:
    homes = [entry.tb_frame.f_globals for entry in entries(error)][1:]
    # Cython adds frames for its compiled functions.
    modules = [x.get("__name__") for x in homes if not str(x.get("__file__")).endswith(_COMPILED)]
    is_from_callback = not all(map(is_library, modules))
    is_from_tensor = bool(modules) and str(modules[-1]).startswith("gradsmith.")
    is_unrelated = isinstance(error, _UNRELATED) or is_from_tensor
    if is_from_callback or (is_unrelated and not _needed_a_value(error)):
        return False
    home = public_name(function).partition(".")[0]
    return function is memoryview or (home not in _GENERIC and not hasattr(builtins, home))


def blame_missing_source(error: Exception) -> None:
    """Say so, if the error may come from a function that ran unconverted for lack of source."""
    codes = [entry.tb_frame.f_code for entry in entries(error)]
    unconverted = [code for code in codes if lacks_source(code)]
    if not unconverted:
        return
    advice = _advice(unconverted[-1])
    refusal = next(filter(_needed_a_value, causes(error)), None)
    if isinstance(refusal, TraceError) and advice not in refusal.message:
        refusal.message += f". {advice}"
        refusal.args = (refusal.message,)
    if isinstance(refusal, TraceError) and refusal is not error:
        raise refusal from None  # NumPy has put an error of its own in the way
    is_unexplained = isinstance(error, TypeError) and "Tensor" in str(error)
    if is_unexplained and advice not in getattr(error, "__notes__", ()):
        error.add_note(advice)


def _needed_a_value(error: BaseException) -> bool:
    codes = [entry.tb_frame.f_code for entry in entries(error)]
    return bool(codes) and codes[-1] is Tensor._concrete.__code__


def _advice(code: types.CodeType) -> str:
    return (
        f"The source of {code.co_name} was not found in {code.co_filename}, and without source "
        "only NumPy's own functions and operators are traced; define it in a file or a notebook, "
        "and reload a file that was edited"
    )
