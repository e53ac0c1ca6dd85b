"""Calls into NumPy, SciPy and their kin, which mostly do not dispatch to tensors by themselves."""

from __future__ import annotations

import copy
import types
from typing import Any

import numpy as np

from gradsmith.capture.outside.libraries import is_sparse
from gradsmith.capture.pandas_objects import PandasTensor, bare, is_pandas
from gradsmith.capture.runtime.values import as_frame, is_traced, real_value, settled
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ops.shape import filled
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix, SparseOperator
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.scope import Scope, known_value
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.tracer.views import write
from gradsmith.symbolic.trees import flatten_tree

NUMERICAL_PACKAGES = frozenset({"numpy", "scipy", "pandas", "sklearn", "uarray"})
# These become ops even on plain arguments, so that they can fuse and cost no stored constant.
_MADE_AS_OPS = frozenset(
    f"numpy.{name}"
    for name in ["zeros", "ones", "empty", "full", "eye", "identity", "tri", "arange", "fromiter"]
)


def call_numerical(function: Any, args: Any, kwargs: Any) -> Any:
    name, owner = registry.name_of(function), getattr(function, "__self__", None)
    if name in _MADE_AS_OPS:
        return settled(registry.call_function(function, args, kwargs))
    if not is_traced((args, kwargs)):
        return _call_untraced(function, args, kwargs)
    if isinstance(function, np.ufunc):
        args = [as_frame(x) if is_pandas(x) else x for x in args]
    has_own_rules = any(isinstance(x, PandasTensor) for x in args)
    dispatches = isinstance(function, np.ufunc) or hasattr(function, "_implementation")
    if isinstance(owner, np.ufunc) or (has_own_rules and dispatches):
        return settled(
            function(
                *[as_tensor(x) if is_traced(x) and isinstance(x, list) else x for x in args],
                **kwargs,
            )
        )
    args, kwargs = bare((args, kwargs))
    if name is not None:
        return settled(registry.call_function(function, args, kwargs))
    if type(owner) is np.ndarray and function.__name__ not in ("fill", "put", "sort", "itemset"):
        return settled(getattr(as_tensor(owner), function.__name__)(*args, **kwargs))
    if is_sparse(owner) and function.__name__ == "dot":
        return SparseMatrix.of(owner) @ args[0]
    return _call_untraced(function, args, kwargs)


def _holds_sparse(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_sparse, value))
    return isinstance(value, SparseOperator)


def _call_untraced(function: Any, args: Any, kwargs: Any) -> Any:
    """`call_for_real`, where SciPy may be given a traced sparse matrix, which it does not know."""
    if not _holds_sparse([*args, *kwargs.values()]):
        return call_for_real(function, args, kwargs)
    name = public_name(function)
    if name.startswith(("scipy.sparse.issparse", "scipy.sparse.isspmatrix")):
        matrix = args[0] if args else kwargs["x"]
        return function(matrix.empty_like() if isinstance(matrix, SparseOperator) else matrix)
    try:
        return call_for_real(function, args, kwargs)
    except (TypeError, ValueError, IndexError) as error:
        raise TraceError(
            f"{name} is not supported on a sparse matrix in a traced function, where it can only "
            "be scaled, transposed, added and multiplied; compute that outside"
        ) from error


def call_vectorized(wrapper: np.vectorize, scalar: Any, args: Any, kwargs: Any) -> Any:
    """An `np.vectorize` of the function `scalar`, as a loop over the elements."""
    if kwargs or wrapper.signature or wrapper.excluded or not all(map(is_numeric, args)):
        real = copy.copy(wrapper)
        real.pyfunc, real._ufunc = _real(scalar, "np.vectorize"), {}
        return call_for_real(real, args, kwargs, "np.vectorize with these options")
    arrays = np.broadcast_arrays(*map(as_tensor, args))
    flat = [np.ravel(array) for array in arrays]

    def at(i: Any) -> Tensor:
        return as_tensor(scalar(*[settled(x[i]) for x in flat]))

    with Scope():
        dtype = wrapper.otypes[0] if wrapper.otypes else at(0).dtype
    result = filled(0, as_tensor(flat[0])._type.with_dtype(dtype))

    def step(i: Tensor, _: None) -> tuple[None, bool]:
        result[i] = at(i)
        return None, True

    repeat(step, None, iterations=flat[0].shape[0])
    return np.reshape(result, arrays[0].shape)


def call_for_real(function: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    """Call a library on the real values of its arguments, which must not depend on the call's."""
    leaves, structure = flatten_tree((tuple(args), dict(kwargs)))
    given = [_real(leaf, name or function) for leaf in leaves]
    if any(new is not old for new, old in zip(given, leaves, strict=True)):
        args, kwargs = structure.build(given)
    result = function(*args, **kwargs)
    if isinstance(result, np.nditer) and is_traced(leaves):
        raise TraceError("np.nditer is not supported in a traced function; loop over np.ndindex")
    arrays = [(x, a) for x, a in zip(leaves, given, strict=True) if isinstance(a, np.ndarray)]
    for leaf, array in arrays:
        if leaf is not array and array.tobytes() != np.asarray(leaf).tobytes():
            write(leaf, array)
    owner = getattr(function, "__self__", None)
    arrays += [(owner, owner)] if isinstance(owner, np.ndarray) else []
    if type(result) in (tuple, list):
        return type(result)(_adopted(part, arrays) for part in result)
    return _adopted(result, arrays)


def _adopted(result: Any, arguments: list[tuple[Any, Any]]) -> Any:
    """A library's result as traced code holds it, still tied to an argument that it views."""
    if not isinstance(result, np.ndarray):
        return settled(result) if isinstance(result, tuple) else result
    sources = [(leaf, array) for leaf, array in arguments if np.may_share_memory(result, array)]
    for leaf, array in sources:
        if leaf is array or result is array:
            return result if leaf is array else leaf
    tensor = settled(result)
    for leaf, _ in sources if isinstance(tensor, Tensor) else ():
        tensor._storage.share_with(leaf._storage)
    return tensor


def _real(leaf: Any, called: object) -> Any:
    if isinstance(leaf, slice):
        return slice(*[_real(part, called) for part in (leaf.start, leaf.stop, leaf.step)])
    if isinstance(leaf, types.FunctionType | types.MethodType):
        return lambda *args, **kwargs: _real_tree(leaf(*settled(args), **kwargs), called)
    if not isinstance(leaf, Tensor):
        return leaf
    value = known_value(leaf._node)
    if value is None:
        name = called if isinstance(called, str) else public_name(called)
        raise TraceError(registry.not_supported(name))
    return real_value(leaf, value)


def _real_tree(tree: Any, called: object) -> Any:
    leaves, structure = flatten_tree(tree)
    return structure.build(_real(leaf, called) for leaf in leaves)
