"""Variances, weighted means, covariances, and the reductions that skip NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.numpy_api import axis_reductions
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    computes,
    in_common,
    inexact,
    some_axes,
    with_rank,
)
from gradsmith.symbolic.numpy_api.axis_reductions import count_of, per, sum_
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import (
    broadcast_to,
    cast_to,
    conform,
    inverse,
    permute,
    reshape_to,
)
from gradsmith.symbolic.ops.solving import norm_root
from gradsmith.symbolic.tracer.tensor import Form, Tensor


def _is_present(a: Tensor, where: Any = True) -> Any:
    """`where`, without the NaNs of `a`."""
    if a.dtype.kind not in "fc":
        return where
    return a == a if where is True else (a == a) & where


def _variance(
    a: Tensor, axis: Any, dtype: Any, ddof: Any, keepdims: bool, where: Any, mean: Any
) -> tuple[Tensor, Any]:
    """The variance, and its degrees of freedom."""
    a = inexact(a)
    if mean is None:
        mean = axis_reductions.mean(a, axis, dtype, keepdims=True, where=where)
    deviation: Any = a - mean
    if where is not True:
        deviation = elementwise.where(where, deviation, 0)
    if deviation.dtype.kind == "c":
        squares = deviation.real**2 + deviation.imag**2
    else:
        squares = elementwise.square(deviation)
    freedom = count_of(a, axis, keepdims, where)
    freedom = freedom if type(ddof) is int and not ddof else np.maximum(freedom - ddof, 0)
    return per(sum_(squares, axis, dtype, keepdims=keepdims), freedom), freedom


def _spread(name: str, *, root: bool, skips_nan: bool) -> None:
    @computes(name, method=None if skips_nan else name)
    def spread(
        a: Tensor,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Tensor:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = ddof if correction is None else correction
        where = _is_present(a, where) if skips_nan else where
        result, freedom = _variance(a, axis, dtype, ddof, keepdims, where, mean)
        if skips_nan and a.dtype.kind in "fc":
            result = elementwise.where(freedom > 0, result, np.nan)
        return norm_root(result) if root else result


_spread("var", root=False, skips_nan=False)
_spread("std", root=True, skips_nan=False)
_spread("nanvar", root=False, skips_nan=True)
_spread("nanstd", root=True, skips_nan=True)


def _nan_as(a: Tensor, value: float) -> Tensor:
    return elementwise.where(_is_present(a), a, value) if a.dtype.kind in "fc" else a


def _with_nan_as(name: str, function: Callable[..., Tensor], value: float) -> None:
    def skipping(a: Any, *args: Any, **kwargs: Any) -> Tensor:
        return function(_nan_as(as_array(a), value), *args, **kwargs)

    skipping.__wrapped__ = function  # type: ignore[attr-defined]  # it takes the same arguments
    computes(name)(skipping)


_with_nan_as("nansum", axis_reductions.sum_, 0)
_with_nan_as("nanprod", axis_reductions.prod, 1)
_with_nan_as("nancumsum", axis_reductions.cumsum, 0)
_with_nan_as("nancumprod", axis_reductions.cumprod, 1)


@computes("nanmean")
def nanmean(
    a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    return axis_reductions.mean(a, axis, dtype, keepdims=keepdims, where=_is_present(a, where))


def _nan_extreme(name: str, extreme: Any, position: Any, loser: float) -> Callable[..., Tensor]:
    @computes(f"nanarg{name}")
    def find(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        found = position(_nan_as(a, loser), axis, keepdims=keepdims)
        if a.dtype.kind != "f":
            return found
        return checked(found, _is_present(a).any(axis), ValueError, "All-NaN slice encountered")

    @computes(f"nan{name}")
    def reduce(
        a: Tensor,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        result = extreme(_nan_as(a, loser), axis, keepdims=keepdims, initial=initial, where=where)
        if a.dtype.kind != "f" or initial is not None:
            return result
        return elementwise.where(_is_present(a).any(axis, keepdims=keepdims), result, np.nan)

    return reduce


nanmax = _nan_extreme("max", axis_reductions.max_, axis_reductions.argmax, -np.inf)
nanmin = _nan_extreme("min", axis_reductions.min_, axis_reductions.argmin, np.inf)


@computes("average")
def average(
    a: Tensor,
    axis: Any = None,
    weights: Tensor | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = cast_to(count_of(a, axis, keepdims, True), result.dtype)
    else:
        weights = _aligned(weights, a, axis)
        dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
        a, weights = in_common([a, weights], dtype)
        total = weights.sum(axis, keepdims=keepdims)
        message = "Weights sum to zero, can't be normalized"
        total = checked(total, total != 0, ZeroDivisionError, message)
        result = (a * weights).sum(axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result._type.shape)) if returned else result


def _aligned(weights: Tensor, a: Tensor, axis: Any) -> Tensor:
    """Weights for all of `a` or for its `axis`, with the rank of `a`."""
    shape = a._type.shape
    if weights.ndim == a.ndim and all(map(may_equal, weights._type.shape, shape)):
        return conform(weights, shape)
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = some_axes(axis, a.ndim)
    weights = conform(weights, [shape[i] for i in axes])
    weights = permute(weights, inverse([sorted(axes).index(i) for i in axes]))
    return reshape_to(weights, [dim if i in axes else 1 for i, dim in enumerate(shape)])


@computes("cov", form=Form.ARRAY)
def cov(
    m: Tensor,
    y: Tensor | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
    *,
    dtype: Any = None,
) -> Tensor:
    given = [m] if y is None else [m, y]
    if any(x.ndim > 2 for x in given):
        raise ShapeError("an argument of cov has more than 2 dimensions")
    dtype = dtype or np.result_type(*given, np.float64)
    rows = [with_rank(x, 2) if rowvar or x.ndim < 2 else x.T for x in in_common(given, dtype)]
    x: Any = np.concatenate(rows)
    ddof = (0 if bias else 1) if ddof is None else ddof
    x = checked(x, as_array(ddof) % 1 == 0, ValueError, "ddof must be integer")
    if fweights is not None and fweights.dtype.kind == "f":
        is_whole = fweights == np.rint(fweights)
        fweights = checked(fweights, is_whole, TypeError, "fweights must be integer")
    weights: Any = None
    for part in (fweights, aweights):
        if part is not None:
            part = conform(cast_to(part, np.float64), x._type.shape[1:])
            part = checked(part, ~(part < 0), ValueError, "weights cannot be negative")
            weights = part if weights is None else weights * part
    centre, total = average(x, 1, weights, returned=True, keepdims=True)
    x = x - cast_to(centre, dtype)
    if aweights is not None:
        ddof = ddof * (weights * aweights).sum() / weights.sum()
    freedom = np.maximum(total - ddof, 0)
    weighted = x if weights is None else x * weights
    return per(x @ (weighted.conj() if x.dtype.kind == "c" else weighted).T, freedom).squeeze()


@computes("corrcoef")
def corrcoef(x: Tensor, y: Tensor | None = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diag(c).real)
    r = c / deviations[:, None] / deviations
    # NumPy clips what rounding puts beyond 1. That must not cut the derivatives.
    clipped = np.clip(r.real, -1, 1)
    return with_value(clipped + 1j * np.clip(r.imag, -1, 1) if r.dtype.kind == "c" else clipped, r)
