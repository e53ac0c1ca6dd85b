"""New arrays. NumPy does not dispatch most of these calls, so source conversion routes them here.

They also get plain arguments. The result is then a constant tensor, open to traced writes, or
NumPy's own where it does not hold numbers.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import Shape, canonical, dim_max, is_expression, is_whole
from gradsmith.symbolic.ir.leaves import size_value
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    checked_finite,
    in_common,
    refuse_unless,
    shows,
)
from gradsmith.symbolic.numpy_api.copies_and_casts import laid_out
from gradsmith.symbolic.numpy_api.diagonals import band
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_dim, as_shape, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import fit


def _holds_numbers(dtype: Any) -> bool:
    return np.dtype(dtype).kind in "biufc" and np.dtype(dtype).isnative


def is_traced(value: Any) -> bool:
    """Whether `value` is, or nested lists and tuples hold, a tensor or a named size."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Tensor) or (is_expression(value) and not value.is_number)


def adopted(array: Any) -> Any:
    """A new array of NumPy's as a constant tensor, if it holds numbers."""
    return as_tensor(array) if type(array) is np.ndarray and _holds_numbers(array.dtype) else array


def sizes(shape: Any) -> Shape:
    """A shape argument, whose entries must not be negative."""
    message = "negative dimensions are not allowed"

    def guarded(size: Any) -> Any:
        is_data = isinstance(size, Tensor) and size._node.op is not size_value
        return checked(size, size >= 0, ValueError, message) if is_data else size

    dims = as_shape(
        list(map(guarded, shape)) if isinstance(shape, list | tuple) else guarded(shape)
    )
    if any(type(dim) is int and dim < 0 for dim in dims):
        raise ValueError(message)
    return dims


@shows("full")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    dims = sizes(shape)
    if not is_traced(fill_value):
        value = np.full(np.shape(fill_value), fill_value, dtype)
        if not _holds_numbers(value.dtype):
            return np.full(dims, fill_value, dtype, order)
        fill_value = value
    x = as_tensor(fill_value)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    refuse_unless(_holds_numbers(dtype), f"an array of dtype {dtype}")
    result = fit(x, TensorType(dims, dtype))
    return laid_out(snapshot(result, Form.ARRAY) if result is x or not dims else result, order)


@shows("full_like")
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Any:
    if not is_traced([a, fill_value, shape]):
        return adopted(np.full_like(a, fill_value, dtype, order, shape=shape))
    like = as_tensor(a)
    dtype = like.dtype if dtype is None else dtype
    result = full(like.shape if shape is None else shape, fill_value, dtype)
    return laid_out(result, order, like) if isinstance(result, Tensor) else result


def _filled_with(name: str, value: int) -> None:
    @shows(name)
    def new(shape: Any, dtype: Any = None, order: str = "C") -> Any:
        if not _holds_numbers(dtype):
            return getattr(np, name)(sizes(shape), dtype, order)
        return full(shape, value, np.dtype(dtype), order)

    @shows(f"{name}_like")
    def new_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
        if not is_traced([a, shape]):
            return adopted(getattr(np, f"{name}_like")(a, dtype, order, shape=shape))
        if not _holds_numbers(dtype):
            return new(np.shape(a) if shape is None else shape, dtype)
        return full_like(a, value, dtype, order, shape=shape)


_filled_with("zeros", 0)
_filled_with("ones", 1)
_filled_with("empty", 0)


def _banded(compare: Any, rows: Any, columns: Any, k: Any, dtype: Any) -> Any:
    rows, columns = sizes((rows, rows if columns is None else columns))
    return ops.cast_to(band(compare, rows, columns, k), np.dtype(dtype))


@shows("eye")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C") -> Any:
    if not _holds_numbers(dtype):
        return np.eye(N, M, k, dtype)
    return laid_out(_banded(elementwise.equal, N, M, k, dtype), order)


@shows("identity")
def identity(n: Any, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype)


@shows("tri")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    if not _holds_numbers(dtype):
        return np.tri(N, M, k, dtype)
    return _banded(elementwise.greater_equal, N, M, k, dtype)


@shows("arange")
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = None, start
    bounds = [0 if start is None else start, stop, 1 if step is None else step]
    bounds = [_plain(bound) for bound in bounds]
    start, stop, step = bounds
    counts = all(type(bound) is int or is_expression(bound) for bound in bounds)
    if counts and type(step) is int and step and (dtype is None or np.dtype(dtype) == np.int64):
        start, stop = as_dim(start), as_dim(stop)
        span = (stop - start) * (1 if step > 0 else -1)
        steps = ops.arange(length=canonical((dim_max(span, 0) + abs(step) - 1) // abs(step)))
        steps = steps if step == 1 else steps * step
        return steps if start == 0 else steps + start
    if not is_traced(bounds):
        return adopted(np.arange(start, stop, step, dtype))
    start, stop, step = in_common([*bounds, np.int64(0)])[:3]
    step = checked(step, step != 0, ValueError, "the step of arange cannot be zero")
    if start.dtype.kind == "f":
        count = ops.cast_to(np.ceil((stop - start) / step), np.int64)
    else:
        count = -((start - stop) // step)
    # NumPy's step is the distance between its first two elements, as they are stored.
    first, second = in_common([start, start + step], dtype)
    steps = ops.arange(length=as_dim(np.maximum(count, 0)))
    return first + ops.cast_to(steps, first.dtype) * (second - first)


def _plain(bound: Any) -> Any:
    """A bound of `arange` as a Python or NumPy number where it is known, or as a size."""
    if is_expression(bound) and not is_whole(as_dim(bound)):
        return as_tensor(bound)
    if not isinstance(bound, Tensor):
        return bound
    if bound._node.is_constant:
        return np.asarray(bound)[()]
    return bound._node.attrs.size if bound._node.op.name == "size_value" else bound


@shows("array")
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    if not is_traced(object) or not _holds_numbers(dtype):
        if is_traced(object):
            constant = isinstance(object, Tensor) and object._node.is_constant
            refuse_unless(constant, f"an array of dtype {np.dtype(dtype)}")
        result = np.array(object, dtype, copy=copy, order=order, subok=subok, ndmin=ndmin)
        is_shared = result is object or (not copy and result.base is not None)
        return result if is_shared else adopted(result)
    x = as_array(object)
    result = x if dtype is None else ops.cast_to(x, dtype)
    if copy or result is not object or x._form is not Form.ARRAY:
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        is_new = result is not object and result.ndim and not result._views
        result = laid_out(result if is_new else snapshot(result, Form.ARRAY), order, x)
    elif order in ("C", "F") and x.ndim and not _is_contiguous(x if order == "C" else x.T):
        result = laid_out(snapshot(x), order)
        result._storage.share_with(x._storage)  # whether NumPy copies depends on the strides
    missing = operator.index(ndmin) - result.ndim
    return np.expand_dims(result, tuple(range(missing))) if missing > 0 else result


def _is_contiguous(x: Tensor) -> bool:
    return x.ravel()._storage is x._storage


@shows("asarray")
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@shows("asanyarray")
def asanyarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order, subok=True)


@shows("asarray_chkfinite")
def asarray_chkfinite(a: Tensor, dtype: Any = None) -> Any:
    return asarray(checked_finite(a), dtype)


@shows("ascontiguousarray")
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@shows("asfortranarray")
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@shows("fromiter")
def fromiter(iter: Any, dtype: Any, count: int = -1) -> Any:
    items = list(iter) if count < 0 else [x for _, x in zip(range(count), iter, strict=False)]
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but it had {len(items)} items")
    return array(items, dtype)
