"""Medians and quantiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    computes,
    flattened,
    inexact,
    kept_shape,
    refuse_unless,
    some_axes,
)
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.sequences import merged_last, padded
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, reshape_to
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor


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
        return np.split(ordering.order_statistic(self.values, wanted), len(ranks), -1)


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
