"""Arrays as sets, and comparisons of whole arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    computes,
    flattened,
    in_common,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.selection import flatnonzero
from gradsmith.symbolic.numpy_api.sorting import argsort, searchsorted, sort
from gradsmith.symbolic.ops.sequences import previous
from gradsmith.symbolic.ops.shape import arange, reshape_to
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor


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


@computes("union1d")
def union1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    return unique(np.concatenate([ar1, ar2], None))


@computes("intersect1d")
def intersect1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    values = unique(in_common([ar1, ar2])[0])
    return values[isin(values, ar2)]


@computes("setdiff1d")
def setdiff1d(ar1: Tensor, ar2: Tensor) -> Tensor:
    values = unique(ar1)
    return values[isin(values, ar2, invert=True)]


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
