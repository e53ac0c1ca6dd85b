"""`reduce`, `accumulate`, `reduceat` and `outer`, for any ufunc of two operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.numpy_api import statistics
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    computes,
    for_each,
    kept_shape,
    on_axis,
    one_axis,
    positions,
    refuse_unless,
    some_axes,
)
from gradsmith.symbolic.numpy_api.axis_reductions import reduced
from gradsmith.symbolic.ops import elementwise, sequences
from gradsmith.symbolic.ops import reductions as ops
from gradsmith.symbolic.ops.activations import logsumexp
from gradsmith.symbolic.ops.indexing import OPERAND, add_at, whole
from gradsmith.symbolic.ops.shape import (
    arange,
    broadcast_to,
    cast_to,
    filled,
    join,
    replaced,
    reshape_to,
)
from gradsmith.symbolic.tracer.registry import UFUNC_METHODS
from gradsmith.symbolic.tracer.tensor import Tensor

_REDUCTIONS = {
    op.ufunc: op
    for op in (
        ops.reduce_sum,
        ops.reduce_prod,
        ops.reduce_max,
        ops.reduce_min,
        ops.reduce_any,
        ops.reduce_all,
    )
}
_ACCUMULATIONS = {
    op.ufunc: op
    for op in (
        sequences.cumsum,
        sequences.cumprod,
        sequences.cummax,
        sequences.cummin,
        sequences.cumlogaddexp,
    )
}
# On booleans, these pairs are the same function.
_ON_BOOLEANS = {
    np.bitwise_or: np.logical_or,
    np.bitwise_and: np.logical_and,
}
_SKIPPING_NAN = {np.fmax: statistics.nanmax, np.fmin: statistics.nanmin}


def _method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    UFUNC_METHODS[function.__name__] = computes("")(function)
    return UFUNC_METHODS[function.__name__]


def _operand(ufunc: Any, array: Tensor, dtype: Any) -> tuple[Any, Tensor]:
    """The ufunc to run, and the array in the dtype that NumPy runs it in."""
    dtype = ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype
    return _ON_BOOLEANS.get(ufunc, ufunc) if dtype.kind == "b" else ufunc, cast_to(array, dtype)


def _folded(ufunc: Any, x: Tensor, axis: int) -> Tensor:
    """The accumulation of a ufunc that has no op for it, slice by slice."""
    result = x.copy()

    def step(i: Any) -> None:
        result[on_axis(axis, i + 1)] = ufunc(result[on_axis(axis, i)], x[on_axis(axis, i + 1)])

    for_each(x._type.shape[axis] - 1, step)
    return result


@_method
def reduce(
    ufunc: Any,
    array: Tensor,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    ufunc, x = _operand(ufunc, array, dtype)
    if ufunc in _REDUCTIONS:
        return reduced(_REDUCTIONS[ufunc], x, axis, keepdims, initial, where)
    if ufunc in _SKIPPING_NAN:
        return _SKIPPING_NAN[ufunc](x, axis, keepdims=keepdims, initial=initial, where=where)
    axes = some_axes(axis, x.ndim)
    ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axes)  # only some take several axes
    shape, initial = kept_shape(x, axes), ufunc.identity if initial is None else initial
    if where is not True:
        refuse_unless(ufunc.identity is not None, f"{ufunc.__name__}.reduce with `where`")
        x = elementwise.where(where, x, np.array(ufunc.identity).astype(x.dtype))
    x = sequences.merged_last(x, axes)
    if initial is not None:
        first = broadcast_to(cast_to(as_array(initial), x.dtype), (*x._type.shape[:-1], 1))
        x = join([first, x], x.ndim - 1)
    if x._type.shape[-1] == 0:
        raise ShapeError(f"zero-size array to reduction {ufunc.__name__} which has no identity")
    if ufunc is np.logaddexp:
        result = logsumexp(x, axes=(x.ndim - 1,))
    else:
        result = _folded(ufunc, x, x.ndim - 1)[..., -1]
    return reshape_to(result, shape) if keepdims else result


@_method
def accumulate(ufunc: Any, array: Tensor, axis: Any = 0, dtype: Any = None) -> Any:
    ufunc, x = _operand(ufunc, array, dtype)
    axis = one_axis(axis, x.ndim)
    ufunc = {np.logical_or: np.maximum, np.logical_and: np.minimum}.get(ufunc, ufunc)
    if ufunc in _ACCUMULATIONS:
        return _ACCUMULATIONS[ufunc](x, axis=axis)
    return _folded(ufunc, x, axis)


@_method
def reduceat(ufunc: Any, array: Tensor, indices: Any, axis: Any = 0, dtype: Any = None) -> Any:
    ufunc, x = _operand(ufunc, array, dtype)
    axis = one_axis(axis, x.ndim)
    length, starts = x._type.shape[axis], positions(indices)
    message = f"an index is out of bounds in {ufunc.__name__}.reduceat"
    starts = checked(starts, (starts >= 0) & (starts < length), IndexError, message)
    # A segment runs to the next start, and holds one element if that does not lie beyond it.
    stops = np.maximum(np.append(starts[1:], as_array(length))[: starts.size], starts + 1)
    if ufunc is not np.add:
        segments = [x[on_axis(axis, slice(*ends))] for ends in zip(starts, stops, strict=True)]
        return np.stack([reduce(ufunc, segment, axis) for segment in segments], axis)
    counts = stops - starts
    segment = np.repeat(arange(length=starts._type.size), counts)
    sources = arange(length=segment._type.size) + (stops - counts.cumsum())[segment]
    totals = filled(0, x._type.with_shape(replaced(x._type.shape, axis, starts._type.size)))
    key = replaced(whole(totals._type.shape), axis, OPERAND)
    return add_at(totals, x[on_axis(axis, sources)], segment, key=key)


@_method
def outer(ufunc: Any, A: Tensor, B: Tensor) -> Tensor:
    return ufunc(reshape_to(A, A._type.shape + (1,) * B.ndim), B)
