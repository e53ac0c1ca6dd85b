"""Ops that find positions, by size or by truth. Positions are integers and carry no gradient."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, Function, TensorType
from gradsmith.symbolic.ops.shape import without


def _extreme_position(name: str) -> Op:
    def infer(x: TensorType, *, axis: int) -> TensorType:
        if x.shape[axis] == 0:
            raise ValueError(f"attempt to get {name} of an empty sequence")
        return INT.with_shape(without(x.shape, [axis]))

    return Op(name, infer, f"numpy.{name}", batches=True, cost="pass", raises=ValueError)


def _ranking(name: str, kernel: str | Function) -> Op:
    return Op(name, lambda x, **_: INT.with_shape(x.shape), kernel, batches=True, cost="sort")


def partition_positions(x: Array, *, kth: tuple[int, ...], axis: int) -> Array:
    """Where each element of `np.partition` comes from; `np.argpartition` may differ from it."""
    positions = np.empty(x.shape, np.int64)
    ranked = np.argsort(np.partition(x, kth, axis), axis)
    np.put_along_axis(positions, ranked, np.argsort(x, axis), axis)
    return positions


def true_positions(mask: Array, *, count: Dim) -> Array:
    return np.flatnonzero(mask)


def values_at_ranks(x: Array, ranks: Array) -> Array:
    return np.take_along_axis(np.sort(x), ranks, -1)


argmax = _extreme_position("argmax")
argmin = _extreme_position("argmin")
argsort = _ranking("argsort", "numpy.argsort")
argpartition = _ranking("argpartition", "numpy.argpartition")
partition_order = _ranking("partition_order", partition_positions)
searchsorted = Op(
    "searchsorted",
    lambda edges, x, **_: INT.with_shape(x.shape),
    "numpy.ndarray.searchsorted",
    cost="sort",
)
flatnonzero = Op("flatnonzero", lambda mask, *, count: INT.with_shape([count]), true_positions)
# The elements that sorting the last axis puts at `ranks`; the other axes of the two agree. It
# differs from a gather by `argsort` in its gradient, which equal elements share.
order_statistic = Op(
    "order_statistic",
    lambda x, ranks: x.with_shape(ranks.shape),
    values_at_ranks,
    batches=True,
    cost="sort",
)
