"""Sorting, searching, and arrays as sets."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.numpy_api.arguments import as_array, checked, in_common, writable
from gradsmith.symbolic.numpy_api.axes import axis_or_flat, flattened, one_axis
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.numpy_api.selection import flatnonzero, take_along_axis
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.sequences import previous
from gradsmith.symbolic.ops.shape import arange, reshape_to
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor


@computes("argsort", method="argsort")
def argsort(
    a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tensor:
    np.argsort([0], kind=kind, stable=stable)  # NumPy's own check of the two
    a, axis = axis_or_flat(a, axis)
    return ordering.argsort(a, axis=axis, kind="stable" if stable else kind or "quicksort")


@computes("sort")
def sort(
    a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tensor:
    return take_along_axis(a, argsort(a, axis, kind, stable=stable), axis)


@may_alias("", method="sort")
def sort_in_place(
    a: Tensor | np.ndarray, axis: int = -1, kind: str | None = None, *, stable: bool | None = None
) -> None:
    writable(a)[...] = sort(a, one_axis(axis, a.ndim), kind, stable=stable)


def _pivots(a: Tensor, kth: Operand, axis: int) -> tuple[int, ...]:
    pivots, length = tuple(map(operator.index, np.ravel(kth))), a._type.shape[axis]
    if isinstance(length, int) and length and not all(-length <= k < length for k in pivots):
        raise ValueError(f"kth({kth}) out of bounds ({length})")
    return pivots


@computes("argpartition", method="argpartition")
def argpartition(a: Tensor, kth: Operand, axis: int | None = -1) -> Tensor:
    a, axis = axis_or_flat(a, axis)
    return ordering.argpartition(a, kth=_pivots(a, kth, axis), axis=axis)


@computes("partition")
def partition(a: Tensor, kth: Operand, axis: int | None = -1) -> Tensor:
    a, axis = axis_or_flat(a, axis)
    order = ordering.partition_order(a, kth=_pivots(a, kth, axis), axis=axis)
    return take_along_axis(a, order, axis)


@may_alias("", method="partition")
def partition_in_place(a: Tensor | np.ndarray, kth: Operand, axis: int = -1) -> None:
    writable(a)[...] = partition(a, kth, one_axis(axis, a.ndim))


@computes("lexsort")
def lexsort(keys: Iterable[Operand], axis: int | None = -1) -> Tensor:
    first, *others = map(as_array, keys)
    order = argsort(first, axis, stable=True)
    for key in others:
        then = argsort(take_along_axis(key, order, axis), axis, stable=True)
        order = take_along_axis(order, then, axis)
    return order


@computes("searchsorted", method="searchsorted")
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Operand | None = None) -> Tensor:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    if a.ndim != 1:
        raise ShapeError("searchsorted searches an array of one dimension")
    return ordering.searchsorted(*in_common([a if sorter is None else a[sorter], v]), side=side)


@computes("digitize")
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    if "c" in (x.dtype.kind, bins.dtype.kind):
        raise TypeError("digitize takes real numbers, not complex ones")
    side = "left" if right else "right"
    rises, falls = (bins[1:] >= bins[:-1]).all(), (bins[1:] <= bins[:-1]).all()
    message = "bins must be monotonically increasing or decreasing"
    at = searchsorted(elementwise.where(rises, bins, bins[::-1]), x, side)
    at = elementwise.where(rises, at, -at + bins.size)
    return checked(at, rises | falls, ValueError, message)


@computes("unique")
def unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    order = argsort(ar, None, stable=True)
    values = flattened(ar)[order]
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


@computes("union1d")
def union1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    return np.unique(np.concatenate([ar1, ar2], None))


@computes("intersect1d")
def intersect1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    values = np.unique(in_common([ar1, ar2])[0])
    return values[isin(values, ar2)]


@computes("setdiff1d")
def setdiff1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    values = np.unique(ar1)
    return values[isin(values, ar2, invert=True)]
