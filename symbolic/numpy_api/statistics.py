"""Variances, weighted means, covariances, quantiles and histograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, canonical, may_equal, product
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api import axis_reductions
from gradsmith.symbolic.numpy_api.arguments import (
    DTypeArg,
    as_array,
    checked,
    in_common,
    inexact,
    positions,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import AxisLike, flattened, kept_shape, some_axes, with_rank
from gradsmith.symbolic.numpy_api.axis_reductions import (
    count_of,
    divided_by_count,
    is_present,
    sum_,
)
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.indexing import OPERAND, add_at
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.sequences import merged_last, padded
from gradsmith.symbolic.ops.shape import (
    broadcast_to,
    cast_to,
    conform,
    filled,
    inverse,
    permute,
    reshape_to,
)
from gradsmith.symbolic.ops.solving import conjugated, norm_root
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_tensor


def _variance(
    a: Tensor,
    axis: AxisLike,
    dtype: DTypeLike,
    ddof: Operand,
    keepdims: bool,
    where: Operand,
    mean: Operand,
) -> tuple[Tensor, Tensor]:
    """The variance, and its degrees of freedom."""
    a = inexact(a)
    if mean is None:
        mean = axis_reductions.mean(a, axis, dtype, keepdims=True, where=where)
    deviation = a - mean
    if where is not True:
        deviation = elementwise.where(where, deviation, 0)
    if deviation.dtype.kind == "c":
        squares = deviation.real**2 + deviation.imag**2
    else:
        squares = elementwise.square(deviation)
    freedom = count_of(a, axis, keepdims, where)
    freedom = freedom if type(ddof) is int and not ddof else np.maximum(freedom - ddof, 0)
    return divided_by_count(sum_(squares, axis, dtype, keepdims=keepdims), freedom), freedom


def _spread(name: str, *, root: bool, skips_nan: bool) -> None:
    @computes(name, method=None if skips_nan else name)
    def spread(
        a: Tensor,
        axis: AxisLike = None,
        dtype: DTypeArg = None,
        *,
        ddof: Operand = 0,
        keepdims: bool = False,
        where: Operand = True,
        mean: Operand | None = None,
        correction: Operand | None = None,
    ) -> Tensor:
        if correction is not None and ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = ddof if correction is None else correction
        where = is_present(a, where) if skips_nan else where
        result, freedom = _variance(a, axis, dtype, ddof, keepdims, where, mean)
        if skips_nan and a.dtype.kind in "fc":
            result = elementwise.where(freedom > 0, result, np.nan)
        return norm_root(result) if root else result


_spread("var", root=False, skips_nan=False)
_spread("std", root=True, skips_nan=False)
_spread("nanvar", root=False, skips_nan=True)
_spread("nanstd", root=True, skips_nan=True)


@computes("average")
def average(
    a: Tensor,
    axis: AxisLike = None,
    weights: Tensor | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        total = cast_to(count_of(a, axis, keepdims, True), result.dtype)
    else:
        weights = _aligned(weights, a, axis)
        a, weights = in_common([a, weights], np.result_type(inexact(a).dtype, weights.dtype))
        total = weights.sum(axis, keepdims=keepdims)
        message = "Weights sum to zero, can't be normalized"
        total = checked(total, total != 0, ZeroDivisionError, message)
        result = (a * weights).sum(axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result._type.shape)) if returned else result


def _aligned(weights: Tensor, a: Tensor, axis: AxisLike) -> Tensor:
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
    ddof: Operand | None = None,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
    *,
    dtype: DTypeArg = None,
) -> Tensor:
    given = [m] if y is None else [m, y]
    if any(x.ndim > 2 for x in given):
        raise ShapeError("an argument of cov has more than 2 dimensions")
    dtype = dtype or np.result_type(*given, np.float64)
    rows = [with_rank(x, 2) if rowvar or x.ndim < 2 else x.T for x in in_common(given, dtype)]
    x = np.concatenate(rows)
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
    return divided_by_count(x @ conjugated(weighted).T, freedom).squeeze()


@computes("corrcoef")
def corrcoef(
    x: Tensor, y: Tensor | None = None, rowvar: bool = True, *, dtype: DTypeArg = None
) -> Tensor:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diag(c).real)
    r = c / deviations[:, None] / deviations
    # NumPy clips what rounding puts beyond 1. That must not cut the derivatives.
    clipped = np.clip(r.real, -1, 1)
    return with_value(clipped + 1j * np.clip(r.imag, -1, 1) if r.dtype.kind == "c" else clipped, r)


class _Sample:
    """The elements that one of the quantiles is taken over, along a last axis."""

    def __init__(self, a: Tensor, axis: AxisLike, skips_nan: bool) -> None:
        refuse_unless(a.dtype.kind != "c", "a quantile of complex numbers")
        self.axes = some_axes(axis, a.ndim)
        self.values = merged_last(a, self.axes)
        length = self.values._type.shape[-1]
        self.count = as_array(length)
        self.has_nan: Tensor | None = None
        if a.dtype.kind == "f":
            is_nan = self.values != self.values
            if skips_nan:
                self.count = self.count - is_nan.sum(-1, keepdims=True)
            else:
                self.has_nan = is_nan.any(-1, keepdims=True)
            if type(length) is not int or not length:  # NaN sorts last, and answers for no data
                self.values = padded(self.values, self.values.ndim - 1, 0, 1, np.nan)

    def at(self, *ranks: Operand) -> list[Tensor]:
        """The elements at each array of ranks, from one sort."""
        count = max(np.shape(rank)[-1:] for rank in ranks) or (1,)
        shape = (*self.values._type.shape[:-1], *count)
        wanted = np.concatenate([broadcast_to(cast_to(r, int), shape) for r in ranks], -1)
        wanted = np.maximum(np.minimum(wanted, self.count - 1), 0)
        if self.has_nan is not None:
            wanted = np.where(self.has_nan, -1, wanted)
        return np.split(ordering.order_statistic(self.values, wanted), len(ranks), -1)


def _median(name: str, skips_nan: bool) -> None:
    @computes(name)
    def median(a: Tensor, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
        sample = _Sample(inexact(a), axis, skips_nan)
        if sample.count._node.is_constant and int(sample.count) % 2:
            (middle,) = sample.at(sample.count // 2)
        else:
            below, above = sample.at((sample.count - 1) // 2, sample.count // 2)
            middle = 0.5 * below + 0.5 * above
        shape = kept_shape(a, sample.axes) if keepdims else middle._type.shape[:-1]
        return reshape_to(middle, shape)


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)

# Where quantile q of n elements stands, as a rank that need not be whole. Hyndman and Fan's
# continuous family has two parameters.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_WHOLE_RANKS = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
}


def _rank(method: str, n: Tensor, q: Tensor) -> Tensor:
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return n * q + (alpha + q * (1 - alpha - beta)) - 1
    refuse_unless(method in ("linear", "midpoint"), f"a quantile with method={method!r}")
    rank = (n - 1) * q
    return rank if method == "linear" else 0.5 * (np.floor(rank) + np.ceil(rank))


def _quantile(name: str, whole: int, skips_nan: bool) -> None:
    @computes(name)
    def quantile(
        a: Tensor,
        q: Operand,
        axis: AxisLike = None,
        *,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tensor:
        q = as_tensor(q)
        stand_in = np.zeros((), q.dtype).item() if q._form is Form.PYTHON else np.zeros(1, q.dtype)
        dtype = getattr(np, name)(np.ones(2, a.dtype), stand_in, method=method).dtype
        message = f"{name}: q must be in the range [0, {whole}]"
        q = checked(q, (q >= 0) & (q <= whole), ValueError, message)
        fractions = flattened(cast_to(q, float)) / whole
        sample = _Sample(cast_to(a, dtype), axis, skips_nan)
        if method == "linear" and whole == 1 and q.dtype.kind in "biu":  # an end, even if infinite
            (result,) = sample.at(_rank(method, sample.count, fractions))
        elif method in _WHOLE_RANKS:
            (result,) = sample.at(_WHOLE_RANKS[method](sample.count, fractions))
        else:
            rank = _rank(method, sample.count, fractions)
            # At the last element the interval below it is used, so that `q` keeps its slope.
            lower = np.minimum(np.floor(rank), sample.count - 2 + (rank > sample.count - 1))
            low, high = sample.at(lower, lower + 1)
            t, gap = cast_to(rank - lower, dtype), high - low
            result = elementwise.where(t < 0.5, low + gap * t, high - gap * (1 - t))
        rest = kept_shape(a, sample.axes) if keepdims else result._type.shape[:-1]
        return reshape_to(np.moveaxis(result, -1, 0), (*q._type.shape, *rest))


_quantile("quantile", 1, skips_nan=False)
_quantile("percentile", 100, skips_nan=False)
_quantile("nanquantile", 1, skips_nan=True)
_quantile("nanpercentile", 100, skips_nan=True)


def _counted(at: Tensor, weights: Tensor | None, length: Dim | Tensor) -> Tensor:
    shape = at._type.shape
    weights = broadcast_to(as_array(1), shape) if weights is None else conform(weights, shape)
    return add_at(filled(0, weights._type.with_shape([length])), weights, at, key=(OPERAND,))


@computes("bincount")
def bincount(x: Operand, weights: Tensor | None = None, minlength: Dim | Tensor = 0) -> Tensor:
    at = positions(x)
    if at.ndim != 1:
        raise ShapeError("bincount takes an array of one dimension")
    at = checked(at, at >= 0, ValueError, "'list' argument must have no negative elements")
    length = as_dim(np.maximum(at.max(initial=-1) + 1, minlength))
    weights = None if weights is None else in_common([weights], np.float64, "safe")[0]
    return _counted(at, weights, length)


@computes("histogram_bin_edges")
def histogram_bin_edges(
    a: Tensor, bins: Any = 10, range: Sequence[Operand] | None = None
) -> Tensor:
    refuse_unless(not isinstance(bins, str), f"a histogram with bins={bins!r}")
    refuse_unless(a.dtype.kind != "c", "a histogram of complex numbers")
    if isinstance(bins, list | tuple) or np.ndim(bins):
        edges = as_array(bins)
        rising = ~(edges[:-1] > edges[1:])
        return checked(edges, rising, ValueError, "`bins` must increase monotonically")
    if type(bins) is int and bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if range is None:
        range = (0, 1) if a._type.size == 0 else (a.min(), a.max())
    low, high = (as_tensor(end) * 1.0 for end in range)
    is_valid = (low <= high) & np.isfinite(low) & np.isfinite(high)
    low = checked(low, is_valid, ValueError, "a histogram's range must be finite and not reversed")
    margin = cast_to(low == high, low.dtype) * 0.5
    dtype = a.dtype if a.dtype.kind == "f" else np.float64
    return np.linspace(low - margin, high + margin, bins + 1, dtype=dtype)


def _slots(x: Tensor, edges: Tensor) -> Tensor:
    """Each element's bin, counted from 1: the first and the last slot take what lies outside."""
    return np.where(x == edges[-1], edges.size - 1, np.searchsorted(edges, x, "right"))


def _binned(
    columns: Sequence[Tensor], edges: Sequence[Tensor], density: bool | None, weights: Tensor | None
) -> Tensor:
    shape = [canonical(e._type.size + 1) for e in edges]
    slot = _slots(columns[0], edges[0])
    for column, e, length in zip(columns[1:], edges[1:], shape[1:], strict=True):
        slot = slot * length + _slots(column, e)
    inside = (slice(1, -1),) * len(shape)
    counts = reshape_to(_counted(slot, weights, product(shape)), shape)[inside]
    if not density:
        return counts
    total = counts.sum()
    for axis, e in enumerate(edges):  # one width at a time, since their product may underflow
        counts = counts / cast_to(np.diff(e), float)[(..., *[None] * (len(edges) - axis - 1))]
    return counts / total


@computes("histogram")
def histogram(
    a: Tensor,
    bins: Any = 10,
    range: Sequence[Operand] | None = None,
    density: bool | None = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    edges = histogram_bin_edges(a, bins, range)
    weights = None if weights is None else flattened(conform(weights, a._type.shape))
    return _binned([flattened(a)], [edges], density, weights), edges


@computes("histogram2d")
def histogram2d(
    x: Tensor,
    y: Tensor,
    bins: Any = 10,
    range: Sequence[Sequence[Operand] | None] | None = None,
    density: bool | None = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, ...]:
    is_pair = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) == 2
    bins_of_each = bins if is_pair else [bins, bins]
    settings = zip(bins_of_each, [None, None] if range is None else range, strict=True)
    columns = in_common([x, conform(y, x._type.shape)])
    edges = [histogram_bin_edges(c, *own) for c, own in zip(columns, settings, strict=True)]
    return (cast_to(_binned(columns, edges, density, weights), float), *edges)
