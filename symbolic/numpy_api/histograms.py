"""Counts, plain or weighted, of the elements that fall in each bin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import canonical, product
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    computes,
    flattened,
    in_common,
    positions,
    refuse_unless,
)
from gradsmith.symbolic.ops.indexing import OPERAND, add_at
from gradsmith.symbolic.ops.shape import (
    broadcast_to,
    cast_to,
    conform,
    filled,
    reshape_to,
)
from gradsmith.symbolic.tracer.tensor import Tensor, as_dim, as_tensor


def _counted(at: Tensor, weights: Tensor | None, length: Any) -> Tensor:
    shape = at._type.shape
    weights = broadcast_to(as_array(1), shape) if weights is None else conform(weights, shape)
    return add_at(filled(0, weights._type.with_shape([length])), weights, at, key=(OPERAND,))


@computes("bincount")
def bincount(x: Any, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    at = positions(x)
    if at.ndim != 1:
        raise ShapeError("bincount takes an array of one dimension")
    at = checked(at, at >= 0, ValueError, "'list' argument must have no negative elements")
    length = as_dim(np.maximum(at.max(initial=-1) + 1, minlength))
    weights = None if weights is None else in_common([weights], np.float64, "safe")[0]
    return _counted(at, weights, length)


@computes("histogram_bin_edges")
def histogram_bin_edges(a: Tensor, bins: Any = 10, range: Any = None) -> Any:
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


def _slots(x: Tensor, edges: Tensor) -> Any:
    """Each element's bin, counted from 1: the first and the last slot take what lies outside."""
    return np.where(x == edges[-1], edges.size - 1, np.searchsorted(edges, x, "right"))


def _binned(
    columns: Sequence[Tensor], edges: Sequence[Tensor], density: Any, weights: Tensor | None
) -> Tensor:
    shape = [canonical(e._type.size + 1) for e in edges]
    slot = _slots(columns[0], edges[0])
    for column, e, length in zip(columns[1:], edges[1:], shape[1:], strict=True):
        slot = slot * length + _slots(column, e)
    counts = reshape_to(_counted(slot, weights, product(shape)), shape)[
        (slice(1, -1),) * len(shape)
    ]
    if not density:
        return counts
    total = counts.sum()
    for axis, e in enumerate(edges):  # one width at a time, since their product may underflow
        counts = counts / cast_to(np.diff(e), float)[(..., *[None] * (len(edges) - axis - 1))]
    return counts / total


@computes("histogram")
def histogram(
    a: Tensor, bins: Any = 10, range: Any = None, density: Any = None, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    edges = histogram_bin_edges(a, bins, range)
    weights = None if weights is None else flattened(conform(weights, a._type.shape))
    return _binned([flattened(a)], [edges], density, weights), edges


@computes("histogram2d")
def histogram2d(
    x: Tensor,
    y: Tensor,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, ...]:
    is_pair = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) == 2
    settings = zip(
        bins if is_pair else [bins] * 2, [None] * 2 if range is None else range, strict=True
    )
    columns = in_common([x, conform(y, x._type.shape)])
    edges = [histogram_bin_edges(c, *own) for c, own in zip(columns, settings, strict=True)]
    return (cast_to(_binned(columns, edges, density, weights), float), *edges)
