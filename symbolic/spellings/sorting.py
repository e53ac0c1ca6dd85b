"""Sorting, searching, quantiles and sets."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradsmith.symbolic.dims import is_static
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.sequences import merged_last, padded, previous
from gradsmith.symbolic.ops.shape import arange, broadcast_to, cast_to, reshape_to
from gradsmith.symbolic.spellings.arguments import (
    as_array,
    axis_or_flat,
    checked,
    computes,
    flattened,
    in_common,
    inexact,
    kept_shape,
    one_axis,
    refuse_unless,
    shows,
    some_axes,
    writable,
)
from gradsmith.symbolic.spellings.selection import flatnonzero, take_along_axis
from gradsmith.symbolic.tensor import Form, Tensor, as_tensor


@computes("argsort", method="argsort")
def argsort(a: Tensor, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    np.argsort([0], kind=kind, stable=stable)  # NumPy's own check of the two
    a, axis = axis_or_flat(a, axis)
    return ordering.argsort(a, axis=axis, kind="stable" if stable else kind or "quicksort")


@computes("sort")
def sort(a: Tensor, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return take_along_axis(a, argsort(a, axis, kind, stable=stable), axis)


@shows("", method="sort")
def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    writable(a)[...] = sort(a, one_axis(axis, a.ndim), kind, stable=stable)


def _pivots(a: Tensor, kth: Any, axis: Any) -> tuple[Tensor, dict[str, Any]]:
    a, axis = axis_or_flat(a, axis)
    pivots, length = tuple(map(operator.index, np.ravel(kth))), a._type.shape[axis]
    if type(length) is int and length and not all(-length <= k < length for k in pivots):
        raise ValueError(f"kth({kth}) out of bounds ({length})")
    return a, {"kth": pivots, "axis": axis}


@computes("argpartition", method="argpartition")
def argpartition(a: Tensor, kth: Any, axis: Any = -1) -> Tensor:
    a, attrs = _pivots(a, kth, axis)
    return ordering.argpartition(a, **attrs)


@computes("partition")
def partition(a: Tensor, kth: Any, axis: Any = -1) -> Tensor:
    a, attrs = _pivots(a, kth, axis)
    return take_along_axis(a, ordering.partition_order(a, **attrs), attrs["axis"])


@shows("", method="partition")
def partition_in_place(a: Any, kth: Any, axis: Any = -1) -> None:
    writable(a)[...] = partition(a, kth, one_axis(axis, a.ndim))


@computes("lexsort")
def lexsort(keys: Any, axis: Any = -1) -> Tensor:
    first, *others = keys
    order = argsort(first, axis, stable=True)
    for key in others:
        then = argsort(take_along_axis(key, order, axis), axis, stable=True)
        order = take_along_axis(order, then, axis)
    return order


@computes("searchsorted", method="searchsorted")
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Any = None) -> Tensor:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    if a.ndim != 1:
        raise ShapeError("searchsorted searches an array of one dimension")
    return ordering.searchsorted(*in_common([a if sorter is None else a[sorter], v]), side=side)


@computes("digitize")
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    side = "left" if right else "right"
    rises, falls = (bins[1:] >= bins[:-1]).all(), (bins[1:] <= bins[:-1]).all()
    message = "bins must be monotonically increasing or decreasing"
    at = searchsorted(elementwise.where(rises, bins, bins[::-1]), x, side)
    return checked(
        elementwise.where(rises, at, -at + bins.size), rises | falls, ValueError, message
    )


class _Sample:
    """The elements that one of the quantiles is taken over, along a last axis."""

    def __init__(self, a: Tensor, axis: Any, skips_nan: bool) -> None:
        refuse_unless(a.dtype.kind != "c", "a quantile of complex numbers")
        self.axes = some_axes(axis, a.ndim)
        self.values = merged_last(a, self.axes)
        length = self.values._type.shape[-1]
        self.count: Any = as_array(length)
        self.has_nan: Any = None
        if a.dtype.kind == "f":
            is_nan = self.values != self.values
            if skips_nan:
                self.count = self.count - is_nan.sum(-1, keepdims=True)
            else:
                self.has_nan = is_nan.any(-1, keepdims=True)
            if type(length) is not int or not length:  # NaN sorts last, and answers for no data
                self.values = padded(self.values, self.values.ndim - 1, 0, 1, np.nan)

    def at(self, *ranks: Any) -> list[Tensor]:
        """The elements at each array of ranks, from one sort."""
        count = max(np.shape(rank)[-1:] for rank in ranks) or (1,)
        shape = (*self.values._type.shape[:-1], *count)
        wanted: Any = np.concatenate([broadcast_to(cast_to(r, int), shape) for r in ranks], -1)
        wanted = np.maximum(np.minimum(wanted, self.count - 1), 0)
        if self.has_nan is not None:
            wanted = np.where(self.has_nan, -1, wanted)
        return np.split(ordering.order_statistic(self.values, wanted), len(ranks), -1)  # type: ignore[return-value]


def _median(name: str, skips_nan: bool) -> None:
    @computes(name)
    def median(
        a: Tensor, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
    ) -> Tensor:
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


def _rank(method: str, n: Any, q: Any) -> Any:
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
        q: Any,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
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
        if method in _WHOLE_RANKS:
            (result,) = sample.at(_WHOLE_RANKS[method](sample.count, fractions))
        else:
            rank = _rank(method, sample.count, fractions)
            # At the last element the interval below it is used, so that `q` keeps its slope.
            lower = np.minimum(np.floor(rank), sample.count - 2 + (rank > sample.count - 1))
            low, high = sample.at(lower, lower + 1)
            t, gap = cast_to(rank - lower, dtype), high - low
            result = elementwise.where(t < 0.5, low + gap * t, high - gap * (1 - t))
        rest = kept_shape(a, sample.axes) if keepdims else result._type.shape[:-1]
        return reshape_to(np.moveaxis(result, -1, 0), (*q._type.shape, *rest))  # type: ignore[arg-type]


_quantile("quantile", 1, skips_nan=False)
_quantile("percentile", 100, skips_nan=False)
_quantile("nanquantile", 1, skips_nan=True)
_quantile("nanpercentile", 100, skips_nan=True)


@computes("unique")
def unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    order = argsort(ar, None, stable=True)
    values: Any = flattened(ar)[order]
    before = previous(values, 0, 0)
    # NaNs come last and count as one value.
    is_first = ((values != before) & (before == before)) | (arange(length=ar._type.size) == 0)
    starts = flatnonzero(is_first)
    results = [values[starts]]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        results.append(reshape_to((is_first.cumsum() - 1)[argsort(order)], ar._type.shape))
    if return_counts:
        results.append(np.diff(starts, append=as_array(ar._type.size)))
    return tuple(results) if results[1:] else results[0]


@computes("isin", form=Form.ARRAY)
def isin(
    element: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    table = sort(test_elements, None)
    found = searchsorted(table, element, "right") > searchsorted(table, element)
    found = found & (element == element)
    return ~found if invert else found


@computes("allclose", form=Form.PYTHON)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return np.isclose(as_tensor(a), b, rtol, atol, equal_nan).all()


@computes("array_equal", form=Form.PYTHON)
def array_equal(a1: Tensor, a2: Tensor, equal_nan: bool = False) -> Tensor:
    if a1._type.shape != a2._type.shape:
        sizes = (*a1._type.shape, *a2._type.shape) if a1.ndim == a2.ndim else ()
        refuse_unless(is_static(sizes), "array_equal on sizes that only run time can compare")
        return as_tensor(False)
    return ((a1 == a2) | (a1 != a1) & (a2 != a2) if equal_nan else a1 == a2).all()
