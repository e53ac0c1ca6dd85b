"""The methods of ufuncs, such as `reduce` and `at`, and `apply_along_axis`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import DTypeLike, Function
from gradsmith.symbolic.numpy_api import creation
from gradsmith.symbolic.numpy_api.arguments import (
    DTypeArg,
    as_array,
    checked,
    for_each,
    positions,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import (
    AxisLike,
    kept_shape,
    on_axis,
    one_axis,
    some_axes,
    with_first,
)
from gradsmith.symbolic.numpy_api.axis_reductions import nanmax, nanmin, reduced
from gradsmith.symbolic.numpy_api.copies_and_casts import cast_for, destination_array
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.numpy_api.subscripts import add_into
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops import reductions as ops
from gradsmith.symbolic.ops.activations import logsumexp
from gradsmith.symbolic.ops.indexing import OPERAND, add_at, whole
from gradsmith.symbolic.ops.sequences import Accumulation, merged_last
from gradsmith.symbolic.ops.shape import arange, cast_to, filled, replaced, reshape_to, without
from gradsmith.symbolic.tracer.registry import UFUNC_METHODS
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor

_REDUCTIONS = {op.ufunc: op for op in BUILT_IN_OPS.values() if isinstance(op, ops.Reduction)}
_ACCUMULATIONS = {op.ufunc: op for op in BUILT_IN_OPS.values() if isinstance(op, Accumulation)}
# On booleans, these pairs are the same function.
_ON_BOOLEANS = {np.bitwise_or: np.logical_or, np.bitwise_and: np.logical_and}
_SKIPPING_NAN = {np.fmax: nanmax, np.fmin: nanmin}


def _method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    UFUNC_METHODS[function.__name__] = computes("")(function)
    return UFUNC_METHODS[function.__name__]


def _operand(ufunc: np.ufunc, array: Tensor, dtype: DTypeLike) -> tuple[np.ufunc, Tensor]:
    """The ufunc to run, and the array in the dtype that NumPy runs it in."""
    dtype = ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype
    ufunc = _ON_BOOLEANS.get(ufunc, ufunc) if dtype.kind == "b" else ufunc
    return ufunc, cast_to(array, dtype)


def _folded(ufunc: np.ufunc, x: Tensor, axis: int) -> Tensor:
    """The accumulation of a ufunc that has no op for it, slice by slice."""
    result = x.copy()

    def step(i: int | Tensor) -> None:
        result[on_axis(axis, i + 1)] = ufunc(result[on_axis(axis, i)], x[on_axis(axis, i + 1)])

    for_each(x._type.shape[axis] - 1, step)
    return result


@_method
def reduce(
    ufunc: np.ufunc,
    array: Tensor,
    axis: AxisLike = 0,
    dtype: DTypeArg = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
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
    x = merged_last(x, axes)
    if initial is not None:
        x = with_first(x, as_array(initial))
    if x._type.shape[-1] == 0:
        raise ShapeError(f"zero-size array to reduction {ufunc.__name__} which has no identity")
    if ufunc is np.logaddexp:
        result = logsumexp(x, axes=(x.ndim - 1,))
    else:
        result = _folded(ufunc, x, x.ndim - 1)[..., -1]
    return reshape_to(result, shape) if keepdims else result


@_method
def accumulate(ufunc: np.ufunc, array: Tensor, axis: int = 0, dtype: DTypeArg = None) -> Tensor:
    ufunc, x = _operand(ufunc, array, dtype)
    axis = one_axis(axis, x.ndim)
    ufunc = {np.logical_or: np.maximum, np.logical_and: np.minimum}.get(ufunc, ufunc)
    if ufunc in _ACCUMULATIONS:
        return _ACCUMULATIONS[ufunc](x, axis=axis)
    return _folded(ufunc, x, axis)


@_method
def reduceat(
    ufunc: np.ufunc, array: Tensor, indices: Operand, axis: int = 0, dtype: DTypeArg = None
) -> Tensor:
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
def outer(ufunc: np.ufunc, A: Tensor, B: Tensor) -> Tensor:
    return ufunc(reshape_to(A, A._type.shape + (1,) * B.ndim), B)


def at(ufunc: np.ufunc, a: Tensor | np.ndarray, indices: Operand, b: Operand | None = None) -> None:
    if destination_array(a).dtype != bool and ufunc in (np.add, np.subtract):
        value = cast_for(a, b)
        add_into(a, indices, value if ufunc is np.add else -value)
        return
    # Places may repeat, so the updates are made one after another.
    places = reshape_to(arange(length=a._type.size), a._type.shape)[indices]
    operands = [] if b is None else [np.broadcast_to(as_array(b), places.shape).flatten()]
    places, flat = places.flatten(), a.flatten()

    def step(i: int | Tensor) -> None:
        flat[places[i]] = ufunc(flat[places[i]], *[operand[i] for operand in operands])

    for_each(places._type.size, step)
    a[...] = reshape_to(flat, a._type.shape)


UFUNC_METHODS["at"] = at


@computes("apply_along_axis", form=Form.ARRAY)
def apply_along_axis(
    func1d: Function, axis: int, arr: Tensor, *args: object, **kwargs: object
) -> Tensor:
    axis = one_axis(axis, arr.ndim)
    outer = without(arr._type.shape, [axis])
    if 0 in outer:
        raise ShapeError("Cannot apply_along_axis when any iteration dimensions are 0")
    rows = np.moveaxis(arr, axis, -1).reshape(product(outer), arr._type.shape[axis])
    first = as_array(func1d(rows[0], *args, **kwargs))
    inner = first._type.shape
    results = creation.full((product(outer), *inner), first)

    def step(i: int | Tensor) -> None:
        results[i + 1] = func1d(rows[i + 1], *args, **kwargs)

    for_each(product(outer) - 1, step)
    added = range(-len(inner), 0)
    return np.moveaxis(results.reshape((*outer, *inner)), added, range(axis, axis + len(inner)))
