"""Sums, products, extremes and means over axes, and their running forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.numpy_api.arguments import (
    axis_or_flat,
    computes,
    kept_shape,
    refuse_unless,
    some_axes,
)
from gradsmith.symbolic.ops import elementwise, ordering, sequences
from gradsmith.symbolic.ops import reductions as ops
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, filled, join, replaced, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def summed_dtype(a: Tensor, dtype: Any = None) -> np.dtype[Any]:
    """The dtype in which NumPy adds or multiplies the elements: short integers are widened."""
    return np.zeros(0, a.dtype).sum(dtype=dtype).dtype


def reduced(
    op: ops.Reduction, a: Tensor, axis: Any, keepdims: Any, initial: Any = None, where: Any = True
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
        a = sequences.merged_last(a, axes)
        first = broadcast_to(cast_to(initial, a.dtype), (*a._type.shape[:-1], 1))
        result = op.over(join([first, a], a.ndim - 1), [a.ndim - 1])
    else:
        result = op.over(a, axes)
        if initial is not None:
            result = op.ufunc(result, cast_to(initial, a.dtype))
    return reshape_to(result, shape) if keepdims else result


def _mask(where: Any, a: Tensor) -> Tensor:
    mask = as_tensor(where)
    if mask.dtype != bool:
        raise TypeError(f"Cannot cast array data from {mask.dtype!r} to dtype('bool')")
    return broadcast_to(mask, a._type.shape)


def _arithmetic(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(name, method=name)
    def reduce(
        a: Tensor,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        return reduced(op, cast_to(a, summed_dtype(a, dtype)), axis, keepdims, initial, where)

    return reduce


def _extreme(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(f"{name} a{name}", method=name)
    def reduce(
        a: Tensor,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        refuse_unless(a.dtype.kind != "c", f"the {name} of complex numbers")
        return reduced(op, a, axis, keepdims, initial, where)

    return reduce


def _logical(name: str, op: ops.Reduction) -> Callable[..., Tensor]:
    @computes(name, method=name)
    def reduce(a: Tensor, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
        return reduced(op, cast_to(a, bool), axis, keepdims, None, where)

    return reduce


def _position(op: Op) -> Callable[..., Tensor]:
    @computes(op.name, method=op.name)
    def find(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        x, along = axis_or_flat(a, axis)
        shape = kept_shape(a, range(a.ndim) if axis is None else [along])
        return reshape_to(op(x, axis=along), shape) if keepdims else op(x, axis=along)

    return find


def _running(op: sequences.Accumulation, standard_name: str) -> Callable[..., Tensor]:
    @computes(op.name, method=op.name)
    def accumulate(a: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
        a, axis = axis_or_flat(cast_to(a, summed_dtype(a, dtype)), axis)
        return op(a, axis=axis)

    @computes(standard_name)
    def cumulative(
        x: Tensor, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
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


def count_of(a: Tensor, axis: Any, keepdims: Any, where: Any) -> Tensor:
    """How many elements a reduction takes in."""
    if where is True:
        return as_tensor(product(a._type.shape[i] for i in some_axes(axis, a.ndim)))
    return sum_(_mask(where, a), axis, keepdims=keepdims)


def per(total: Tensor, count: Tensor) -> Tensor:
    """`total / count` in the dtype of `total`, which a count must not widen."""
    dtype = np.promote_types(total.dtype, np.float32 if total.dtype.kind in "fc" else np.float64)
    return cast_to(cast_to(total, dtype) / cast_to(count, dtype), total.dtype)


@computes("mean", method="mean")
def mean(
    a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    result = np.ones(1, a.dtype).mean(dtype=dtype).dtype
    working = np.float32 if dtype is None and result == np.float16 else result
    total = sum_(a, axis, working, keepdims=keepdims, where=where)
    return cast_to(per(total, count_of(a, axis, keepdims, where)), result)


@computes("ptp")
def ptp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@computes("count_nonzero")
def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum_(cast_to(a, bool), axis, keepdims=keepdims)
