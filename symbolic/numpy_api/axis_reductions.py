"""Sums, products, extremes and means over axes, their running forms, and those that skip NaN."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, checked, refuse_unless
from gradsmith.symbolic.numpy_api.axes import (
    AxisLike,
    axis_or_flat,
    kept_shape,
    some_axes,
    with_first,
)
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.ops import elementwise, ordering, sequences
from gradsmith.symbolic.ops import reductions as ops
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, filled, join, replaced, reshape_to
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor


def _summed_dtype(a: Tensor, dtype: DTypeArg = None) -> np.dtype:
    """The dtype in which NumPy adds or multiplies the elements: short integers are widened."""
    return np.zeros(0, a.dtype).sum(dtype=dtype).dtype


def reduced(
    op: ops.Reduction,
    a: Tensor,
    axis: AxisLike,
    keepdims: bool,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tensor:
    """A ufunc's `reduce`, in the dtype of `a`."""
    axes = () if not a.ndim and axis in (0, -1) else some_axes(axis, a.ndim)
    shape = kept_shape(a, axes)
    neutral = initial if op.ufunc.identity is None else op.ufunc.identity
    if where is not True:
        if neutral is None:
            raise ValueError(
                f"reduction operation '{op.ufunc.__name__}' does not have an identity, so to use "
                "a where mask one has to specify 'initial'"
            )
        a = elementwise.where(_mask(where, a), a, cast_to(neutral, a.dtype))
    if initial is not None and op.ufunc.identity is None:
        # One more element on one flat axis: it ties fairly, and an empty axis needs no care.
        a = with_first(sequences.merged_last(a, axes), initial)
        result = op.over(a, [a.ndim - 1])
    else:
        result = op.over(a, axes)
        if initial is not None:
            result = op.ufunc(result, cast_to(initial, a.dtype))
    return reshape_to(result, shape) if keepdims else result


def _mask(where: Operand, a: Tensor) -> Tensor:
    mask = as_tensor(where)
    if mask.dtype != bool:
        raise TypeError(f"Cannot cast array data from {mask.dtype!r} to dtype('bool')")
    return broadcast_to(mask, a._type.shape)


def _arithmetic(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(name, method=name)
    def reduce(
        a: Tensor,
        axis: AxisLike = None,
        dtype: DTypeArg = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Tensor:
        return reduced(op, cast_to(a, _summed_dtype(a, dtype)), axis, keepdims, initial, where)

    return reduce


def _extreme(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(f"{name} a{name}", method=name)
    def reduce(
        a: Tensor,
        axis: AxisLike = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Tensor:
        refuse_unless(a.dtype.kind != "c", f"the {name} of complex numbers")
        return reduced(op, a, axis, keepdims, initial, where)

    return reduce


def _logical(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(name, method=name)
    def reduce(
        a: Tensor, axis: AxisLike = None, *, keepdims: bool = False, where: Operand = True
    ) -> Tensor:
        return reduced(op, cast_to(a, bool), axis, keepdims, None, where)

    return reduce


def _position(op: Op) -> Callable[..., Tensor]:
    @computes(op.name, method=op.name)
    def find(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        x, along = axis_or_flat(a, axis)
        found, axes = op(x, axis=along), range(a.ndim) if axis is None else [along]
        return reshape_to(found, kept_shape(a, axes)) if keepdims else found

    return find


def _running(op: sequences.Accumulation, standard_name: str) -> Callable[..., Tensor]:
    @computes(op.name, method=op.name)
    def accumulate(a: Tensor, axis: int | None = None, dtype: DTypeArg = None) -> Tensor:
        a, axis = axis_or_flat(cast_to(a, _summed_dtype(a, dtype)), axis)
        return op(a, axis=axis)

    @computes(standard_name)
    def cumulative(
        x: Tensor, *, axis: int | None = None, dtype: DTypeArg = None, include_initial: bool = False
    ) -> Tensor:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension `axis` is required.")
        x, axis = axis_or_flat(x, axis)
        x = accumulate(x, axis, dtype)
        first = filled(op.ufunc.identity, x._type.with_shape(replaced(x._type.shape, axis, 1)))
        return join([first, x], axis) if include_initial else x

    return accumulate


sum_, prod = _arithmetic("sum", ops.reduce_sum), _arithmetic("prod", ops.reduce_prod)
max_, min_ = _extreme("max", ops.reduce_max), _extreme("min", ops.reduce_min)
any_, all_ = _logical("any", ops.reduce_any), _logical("all", ops.reduce_all)
argmax, argmin = _position(ordering.argmax), _position(ordering.argmin)
cumsum = _running(sequences.cumsum, "cumulative_sum")
cumprod = _running(sequences.cumprod, "cumulative_prod")


def count_of(a: Tensor, axis: AxisLike, keepdims: bool, where: Operand) -> Tensor:
    """How many elements a reduction takes in."""
    if where is True:
        return as_tensor(product(a._type.shape[i] for i in some_axes(axis, a.ndim)))
    return sum_(_mask(where, a), axis, keepdims=keepdims)


def divided_by_count(total: Tensor, count: Tensor) -> Tensor:
    """`total / count` in the dtype of `total`, which a count must not widen."""
    dtype = np.promote_types(total.dtype, np.float32 if total.dtype.kind in "fc" else np.float64)
    return cast_to(cast_to(total, dtype) / cast_to(count, dtype), total.dtype)


@computes("mean", method="mean")
def mean(
    a: Tensor,
    axis: AxisLike = None,
    dtype: DTypeArg = None,
    *,
    keepdims: bool = False,
    where: Operand = True,
) -> Tensor:
    result = np.ones(1, a.dtype).mean(dtype=dtype).dtype
    working = np.float32 if dtype is None and result == np.float16 else result
    total = sum_(a, axis, working, keepdims=keepdims, where=where)
    return cast_to(divided_by_count(total, count_of(a, axis, keepdims, where)), result)


@computes("ptp")
def ptp(a: Tensor, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@computes("count_nonzero")
def count_nonzero(a: Tensor, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    return sum_(cast_to(a, bool), axis, keepdims=keepdims)


def is_present(a: Tensor, where: Operand = True) -> Operand:
    """`where`, without the NaNs of `a`."""
    if a.dtype.kind not in "fc":
        return where
    return a == a if where is True else (a == a) & where


def _nan_as(a: Tensor, value: float) -> Tensor:
    return elementwise.where(is_present(a), a, value) if a.dtype.kind in "fc" else a


def _with_nan_as(name: str, function: Callable[..., Tensor], value: float) -> None:
    @computes(name)
    @functools.wraps(function)  # it takes the same arguments
    def skipping(a: Tensor, *args: object, **kwargs: object) -> Tensor:
        return function(_nan_as(a, value), *args, **kwargs)


_with_nan_as("nansum", sum_, 0)
_with_nan_as("nanprod", prod, 1)
_with_nan_as("nancumsum", cumsum, 0)
_with_nan_as("nancumprod", cumprod, 1)


@computes("nanmean")
def nanmean(
    a: Tensor,
    axis: AxisLike = None,
    dtype: DTypeArg = None,
    *,
    keepdims: bool = False,
    where: Operand = True,
) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=is_present(a, where))


def _nan_extreme(
    name: str, extreme: Callable[..., Tensor], position: Callable[..., Tensor], loser: float
) -> Callable[..., Tensor]:
    @computes(f"nanarg{name}")
    def find(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        found = position(_nan_as(a, loser), axis, keepdims=keepdims)
        if a.dtype.kind != "f":
            return found
        return checked(found, (a == a).any(axis), ValueError, "All-NaN slice encountered")

    @computes(f"nan{name}")
    def reduce(
        a: Tensor,
        axis: AxisLike = None,
        *,
        keepdims: bool = False,
        initial: Operand | None = None,
        where: Operand = True,
    ) -> Tensor:
        result = extreme(_nan_as(a, loser), axis, keepdims=keepdims, initial=initial, where=where)
        if a.dtype.kind != "f" or initial is not None:
            return result
        return elementwise.where((a == a).any(axis, keepdims=keepdims), result, np.nan)

    return reduce


nanmax = _nan_extreme("max", max_, argmax, -np.inf)
nanmin = _nan_extreme("min", min_, argmin, np.inf)
