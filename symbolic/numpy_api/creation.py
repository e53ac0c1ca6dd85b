"""New arrays: filled, evenly spaced, or converted from other values.

NumPy does not dispatch most of these calls, so source conversion routes them here. They also get
plain arguments. The result is then a constant tensor, open to traced writes, or NumPy's own where
it does not hold numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, dim_max, is_expression, is_whole
from gradsmith.symbolic.ir.leaves import size_value
from gradsmith.symbolic.ir.types import DTypeLike, TensorType
from gradsmith.symbolic.numpy_api.arguments import (
    DTypeArg,
    ShapeLike,
    as_array,
    checked,
    checked_finite,
    in_common,
    memory_order,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import laid_along, with_rank
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.tensor import (
    Form,
    Operand,
    Tensor,
    as_dim,
    as_shape,
    as_tensor,
    snapshot,
)
from gradsmith.symbolic.tracer.views import fit

_COPY_MODES = {np._CopyMode.ALWAYS: True, np._CopyMode.NEVER: False, np._CopyMode.IF_NEEDED: None}


def laid_out(x: Tensor, order: str | None, like: Tensor | None = None) -> Tensor:
    """The new tensor `x`, marked as `order` leaves it; "K" and "A" follow `like`."""
    order = memory_order(order, "K")
    x._storage.row_major = order == "C" or (order != "F" and (like is None or like._row_major))
    return x


def holds_numbers(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind in "biufc" and np.dtype(dtype).isnative


def is_traced(value: object) -> bool:
    """Whether `value` is, or nested lists and tuples hold, a tensor or a named size."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Tensor) or (
        is_expression(value) and not getattr(value, "is_number", False)
    )


def adopted(array: np.ndarray) -> Tensor | np.ndarray:
    """A new array of NumPy's as a constant tensor, if it holds numbers."""
    return as_tensor(array) if type(array) is np.ndarray and holds_numbers(array.dtype) else array


def sizes(shape: ShapeLike) -> Shape:
    """A shape argument, whose entries must not be negative."""
    message = "negative dimensions are not allowed"

    def guarded(size: Dim | Tensor) -> Dim | Tensor:
        if isinstance(size, Tensor) and size._node.op is not size_value:
            return checked(size, size >= 0, ValueError, message)
        return size

    dims = as_shape([*map(guarded, shape)] if isinstance(shape, list | tuple) else guarded(shape))
    if any(type(dim) is int and dim < 0 for dim in dims):
        raise ValueError(message)
    return dims


@may_alias("full")
def full(
    shape: ShapeLike, fill_value: Operand, dtype: DTypeArg = None, order: str = "C"
) -> Tensor | np.ndarray:
    dims = sizes(shape)
    if not is_traced(fill_value):
        value = np.full(np.shape(fill_value), fill_value, dtype)
        if not holds_numbers(value.dtype):
            return np.full(dims, fill_value, dtype, order)
        fill_value = value
    x = as_tensor(fill_value)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    refuse_unless(holds_numbers(dtype), f"an array of dtype {dtype}")
    result = fit(x, TensorType(dims, dtype))
    return laid_out(snapshot(result, Form.ARRAY) if result is x or not dims else result, order)


@may_alias("full_like")
def full_like(
    a: Operand,
    fill_value: Operand,
    dtype: DTypeArg = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
) -> Tensor | np.ndarray:
    if not is_traced([a, fill_value, shape]):
        return adopted(np.full_like(a, fill_value, dtype, order, shape=shape))
    like = as_tensor(a)
    dtype = like.dtype if dtype is None else dtype
    result = full(like.shape if shape is None else shape, fill_value, dtype)
    return laid_out(result, order, like) if isinstance(result, Tensor) else result


def _filled_with(name: str, value: int) -> None:
    @may_alias(name)
    def new(shape: ShapeLike, dtype: DTypeArg = None, order: str = "C") -> Tensor | np.ndarray:
        if not holds_numbers(dtype):
            return getattr(np, name)(sizes(shape), dtype, order)
        return full(shape, value, np.dtype(dtype), order)

    @may_alias(f"{name}_like")
    def new_like(
        a: Operand, dtype: DTypeArg = None, order: str = "K", *, shape: ShapeLike | None = None
    ) -> Tensor | np.ndarray:
        if not is_traced([a, shape]):
            return adopted(getattr(np, f"{name}_like")(a, dtype, order, shape=shape))
        if not holds_numbers(dtype):
            return new(np.shape(a) if shape is None else shape, dtype)
        return full_like(a, value, dtype, order, shape=shape)


_filled_with("zeros", 0)
_filled_with("ones", 1)
_filled_with("empty", 0)


@may_alias("arange")
def arange(
    start: Operand | None = None,
    stop: Operand | None = None,
    step: Operand | None = None,
    dtype: DTypeArg = None,
) -> Tensor | np.ndarray:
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


def _plain(bound: object) -> Operand:
    """A bound of `arange` as a Python or NumPy number where it is known, or as a size."""
    if is_expression(bound) and not is_whole(as_dim(bound)):
        return as_tensor(bound)
    if not isinstance(bound, Tensor):
        return bound
    if bound._node.is_constant:
        return np.asarray(bound)[()]
    return bound._node.attrs.size if bound._node.op is size_value else bound


@computes("linspace")
def linspace(
    start: Operand,
    stop: Operand,
    num: Dim | Tensor = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeArg = None,
    axis: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    (count,) = sizes([num])
    ends = [as_tensor(start), as_tensor(stop)]
    start, stop = in_common(ends, np.result_type(*ends, 1.0))
    ndim = len(ops.broadcast_shapes(start._type.shape, stop._type.shape))
    steps = laid_along(ops.arange(length=count), 0, ndim + 1)
    intervals = as_tensor(dim_max(count - int(endpoint), 1))
    step = (stop - start) / intervals
    result = ops.cast_to(steps, start.dtype) * step + start
    if endpoint:
        result = elementwise.where(steps == intervals, stop, result)
    if dtype is not None:
        result = ops.cast_to(np.floor(result) if np.dtype(dtype).kind in "iu" else result, dtype)
    result = np.moveaxis(result, 0, axis) if axis else result
    if retstep and type(count) is int and count <= endpoint:
        return result, as_tensor(np.nan)
    if retstep:
        return result, elementwise.where(as_tensor(count) > int(endpoint), step, np.nan)
    return result


@computes("logspace")
def logspace(
    start: Operand,
    stop: Operand,
    num: Dim | Tensor = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DTypeArg = None,
    axis: int = 0,
) -> Tensor:
    if np.ndim(base):
        start = with_rank(as_tensor(start), np.ndim(base))
    result = np.moveaxis(np.power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return result if dtype is None else ops.cast_to(result, dtype)


@computes("geomspace")
def geomspace(
    start: Tensor,
    stop: Tensor,
    num: Dim | Tensor = 50,
    endpoint: bool = True,
    dtype: DTypeArg = None,
    axis: int = 0,
) -> Tensor:
    working = np.result_type(start.dtype, stop.dtype, np.dtype(dtype), 1.0)
    start, stop = in_common([start, stop], working)
    message = "Geometric sequence cannot include zero"
    start = checked(start, (start != 0) & (stop != 0), ValueError, message)
    direction = np.sign(ops.stop_gradient(start))
    start, stop = start / direction, stop / direction
    result = np.power(10.0, linspace(np.log10(start), np.log10(stop), num, endpoint))
    count = result._type.shape[0]
    steps = laid_along(ops.arange(length=count), 0, result.ndim)
    if endpoint:
        result = elementwise.where(steps == as_tensor(count) - 1, stop, result)
    result = direction * elementwise.where(steps == 0, start, result)
    result = np.moveaxis(result, 0, axis)
    return result if dtype is None else ops.cast_to(result, dtype)


@may_alias("array")
def array(
    object: object,
    dtype: DTypeArg = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Tensor | np.ndarray:
    copy = _COPY_MODES.get(copy, copy)
    if not is_traced(object) or not holds_numbers(dtype):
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


@may_alias("asarray")
def asarray(
    a: Operand, dtype: DTypeArg = None, order: str | None = None, *, copy: bool | None = None
) -> Tensor | np.ndarray:
    return array(a, dtype, copy=copy, order=order)


@may_alias("asanyarray")
def asanyarray(
    a: Operand, dtype: DTypeArg = None, order: str | None = None, *, copy: bool | None = None
) -> Tensor | np.ndarray:
    return array(a, dtype, copy=copy, order=order, subok=True)


@may_alias("asarray_chkfinite")
def asarray_chkfinite(a: Tensor, dtype: DTypeArg = None) -> Tensor | np.ndarray:
    return asarray(checked_finite(a), dtype)


@may_alias("ascontiguousarray")
def ascontiguousarray(a: Operand, dtype: DTypeArg = None) -> Tensor | np.ndarray:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@may_alias("asfortranarray")
def asfortranarray(a: Operand, dtype: DTypeArg = None) -> Tensor | np.ndarray:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@may_alias("require")
def require(
    a: Operand, dtype: DTypeArg = None, requirements: Iterable[str] | None = None
) -> Tensor | np.ndarray:
    wanted = [flag.upper() for flag in requirements or ()]
    np.require(np.empty(0), None, wanted)  # NumPy's own errors
    letters = {flag[0] for flag in wanted}
    order = next(iter(letters & {"C", "F"}), None)
    result = array(a, dtype, copy=None, order=order)
    if not (isinstance(a, Tensor) and result is a):
        return result
    if letters & {"W", "O"} or (order and a.ndim == 1):  # whether NumPy copies is not known
        result = laid_out(snapshot(a), order or "A", a)
        result._storage.share_with(a._storage)
    return result


@may_alias("fromiter")
def fromiter(iter: Iterable[Operand], dtype: DTypeLike, count: int = -1) -> Tensor | np.ndarray:
    items = list(iter) if count < 0 else [x for _, x in zip(range(count), iter, strict=False)]
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but it had {len(items)} items")
    return array(items, dtype)
