"""Copies, casts, reshapes and transposes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradsmith.symbolic.dims import canonical, product
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import cast_to, join, reshape_to
from gradsmith.symbolic.registry import spells, spells_property
from gradsmith.symbolic.tensor import Form, Tensor, as_shape, as_tensor, snapshot
from gradsmith.symbolic.views import reshaped, transposed


@spells(method="astype")
def astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    if not copy and x.dtype == dtype:
        return x
    return snapshot(cast_to(x, dtype), max(x._form, Form.SCALAR))


@spells(method="copy")
def copy(x: Tensor) -> Tensor:
    return snapshot(x)


@spells("numpy.ndim")
def ndim(a: Tensor) -> int:
    return a.ndim


@spells("numpy.where")
def where(condition: Any, x: Any, y: Any) -> Tensor:
    return elementwise.where(condition, x, y)


@spells("numpy.reshape", method="reshape")
def reshape(a: Tensor, shape: Any, *more: Any) -> Tensor:
    dims = as_shape((shape, *more) if more else shape)
    known = product(dim for dim in dims if dim != -1)
    if dims.count(-1) > 1 or (-1 in dims and known == 0):
        raise ShapeError(f"cannot reshape an array of shape {a._type.shape} into {dims}")
    return reshaped(a, [canonical(a._type.size // known) if dim == -1 else dim for dim in dims])


@spells_property("T")
@spells("numpy.transpose")
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    return transposed(
        a, range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    )


@spells("numpy.sum", method="sum")
def sum_(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    total = reduce_sum.over(cast_to(a, np.zeros(0, a.dtype).sum().dtype), axes)
    kept = [1 if i in axes else dim for i, dim in enumerate(a._type.shape)]
    return snapshot(reshape_to(total, kept) if keepdims else total, Form.SCALAR)


@spells("numpy.stack")
def stack(arrays: Any) -> Tensor:
    parts = [as_tensor(part) for part in arrays]
    dtype = np.result_type(*[part.dtype for part in parts])
    return join([reshape_to(cast_to(p, dtype), (1, *p._type.shape)) for p in parts], 0)
