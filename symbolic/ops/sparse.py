"""The product of a CSR matrix with a dense array, and ops on the places of sparse entries."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, TensorType, TupleType
from gradsmith.symbolic.tracer.tensor import Tensor, as_dim


def _multiplied(*operands: TensorType, shape: Shape, transposed: bool) -> TensorType:
    return operands[-1].with_shape((shape[transposed], *operands[-1].shape[1:]))


def sparse_product(
    data: Array, indices: Array, indptr: Array, x: Array, *, shape: Shape, transposed: bool
) -> Array:
    import scipy.sparse

    if transposed:
        return scipy.sparse.csc_array((data, indices, indptr), shape[::-1]) @ x
    return scipy.sparse.csr_array((data, indices, indptr), shape) @ x


def rows_of_entries(indices: Array, indptr: Array) -> Array:
    return np.searchsorted(indptr, np.arange(len(indices)), "right") - 1


# Takes (data, indices, indptr, x), where `x` is a vector or a matrix of the data's dtype.
sparse_matmul = Op("sparse_matmul", _multiplied, sparse_product)
entry_rows = Op("entry_rows", lambda indices, indptr: indices.with_dtype(np.int64), rows_of_entries)


def ranks_among_distinct(keys: Array) -> Array:
    order = np.argsort(keys, kind="stable")  # which merges the sorted runs that keys mostly have
    ranks = np.zeros(len(keys), np.int64)
    ranks[order[1:]] = np.cumsum(np.diff(keys[order]) != 0)
    return ranks


def ranges_of_equals(left: Array, right: Array, *, bound: Dim) -> tuple[Array, ...]:
    """The order that sorts `right`, and where in it each key of `left` starts and how often."""
    order = np.argsort(right, kind="stable")
    if bound <= 8 * (len(left) + len(right)):
        counts = np.bincount(right, minlength=bound)
        return order, (np.cumsum(counts) - counts)[left], counts[left]
    starts, ends = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    return order, starts, ends - starts


def pairs_in_ranges(order: Array, starts: Array, counts: Array, *, count: Dim) -> tuple[Array, ...]:
    if not counts.size or counts.max() <= 1:
        left = np.flatnonzero(counts)
        return left, order[starts[left]]
    left = np.repeat(np.arange(len(counts)), counts)
    return left, order[np.arange(count) + (starts + counts - np.cumsum(counts))[left]]


def _ranges_type(left: TensorType, right: TensorType, *, bound: Dim) -> TupleType:
    return TupleType((right, left, left))


def _pairs_type(*_: TensorType, count: Dim) -> TupleType:
    return TupleType((INT.with_shape([count]),) * 2)


# These take int64 vectors. A key's dense rank is the number of distinct keys below it.
dense_rank = Op("dense_rank", lambda keys: keys, ranks_among_distinct, cost="sort")
_equal_ranges = Op("equal_ranges", _ranges_type, ranges_of_equals, cost="sort")
_range_pairs = Op("range_pairs", _pairs_type, pairs_in_ranges)


def matches(left: Tensor, right: Tensor, bound: Dim) -> tuple[Tensor, Tensor]:
    """Every i and j for which `left[i] == right[j]`, ordered by i. Keys lie in `range(bound)`."""
    order, starts, counts = _equal_ranges(left, right, bound=bound)
    return _range_pairs(order, starts, counts, count=as_dim(counts.sum()))
