"""Copies, casts, and questions about an array's type."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.numpy_api.arguments import (
    flattened,
    in_common,
    refuse_unless,
    shows,
    some_axes,
    static,
)
from gradsmith.symbolic.ops.elementwise import promotion_dtype
from gradsmith.symbolic.tracer.registry import overloads, overloads_property
from gradsmith.symbolic.tracer.tensor import Form, Tensor, snapshot


def laid_out(x: Tensor, order: Any, like: Tensor | None = None) -> Tensor:
    """The new tensor `x`, marked as `order` leaves it; "K" and "A" follow `like`."""
    order = (order or "K").upper()
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    x._storage.row_major = order == "C" or (order != "F" and (like is None or like._row_major))
    return x


@shows("astype", method="astype")
def astype(
    x: Tensor,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    dtype = np.dtype(dtype)
    refuse_unless(dtype.kind in "biufc" and dtype.isnative, f"a cast to {dtype}")
    if x.dtype == dtype and not copy and order == "K":
        return x
    (result,) = in_common([x], dtype, casting)
    result = snapshot(x) if result is x else result
    result._form = x._form
    if x.dtype == dtype and not copy:  # whether NumPy copies depends on the strides
        result._storage.share_with(x._storage)
    return laid_out(result, order, x)


@shows("copy")
def copy_function(a: Tensor, order: str = "K") -> Tensor:
    return laid_out(snapshot(a, Form.ARRAY), order, a)


@overloads(method="copy")
def copy(a: Tensor, order: str = "C") -> Tensor:
    return laid_out(snapshot(a), order, a)


@overloads(method="view")
def view(a: Tensor, dtype: Any = None) -> Tensor:
    refuse_unless(dtype is None or a.dtype == dtype, "a view with another dtype")
    return a[...] if a._form is Form.ARRAY else a


@overloads(method="item")
def item(a: Tensor, *position: Any) -> Tensor:
    if not position and static(a._type.size, "item") != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    key = position[0] if len(position) == 1 else position or 0
    element = a[key] if isinstance(key, tuple) else flattened(a)[key] if a.ndim else a
    python_dtype = type(np.zeros((), a.dtype).item())
    return snapshot(in_common([element], python_dtype)[0], Form.PYTHON)


@overloads(method="tolist")
def tolist(a: Tensor) -> Any:
    if a._node.is_constant:
        return np.asarray(a).tolist()
    return [tolist(row) for row in a] if a.ndim else item(a)


@shows("ndim")
def ndim(a: Tensor) -> int:
    return a.ndim


@shows("shape")
def shape(a: Tensor) -> tuple[Any, ...]:
    return a.shape


@shows("size")
def size(a: Tensor, axis: Any = None) -> Any:
    return a._shown(product(a._type.shape[i] for i in some_axes(axis, a.ndim)))


@overloads_property("itemsize")
def itemsize(a: Tensor) -> int:
    return a.dtype.itemsize


@overloads_property("nbytes")
def nbytes(a: Tensor) -> Any:
    return a.size * a.itemsize


@shows("iscomplexobj")
def iscomplexobj(x: Tensor) -> bool:
    return x.dtype.kind == "c"


@shows("isrealobj")
def isrealobj(x: Tensor) -> bool:
    return x.dtype.kind != "c"


@shows("can_cast")
def can_cast(from_: Tensor, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(from_.dtype, to, casting)


@shows("result_type")
def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    def stand_in(x: Tensor) -> Any:
        dtype = promotion_dtype(x)
        return dtype(0) if isinstance(dtype, type) else dtype

    return np.result_type(*[stand_in(x) if isinstance(x, Tensor) else x for x in arrays_and_dtypes])
