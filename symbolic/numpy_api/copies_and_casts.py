"""Copies, casts, writes of a whole array, and questions about an array's type."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, product
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api.arguments import (
    DTypeArg,
    in_common,
    refuse_unless,
    static,
    writable,
)
from gradsmith.symbolic.numpy_api.axes import AxisLike, flattened, some_axes
from gradsmith.symbolic.numpy_api.creation import asarray, holds_numbers, laid_out
from gradsmith.symbolic.numpy_api.registration import may_alias
from gradsmith.symbolic.ops.elementwise import promoted, promotion_dtype
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.registry import overloads, overloads_property
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import fit, write


@may_alias("astype", method="astype")
def astype(
    x: Tensor,
    dtype: DTypeLike,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tensor:
    dtype = np.dtype(dtype)
    refuse_unless(holds_numbers(dtype), f"a cast to {dtype}")
    if x.dtype == dtype and not copy and order == "K":
        return x
    (result,) = in_common([x], dtype, casting)
    result = snapshot(x) if result is x else result
    result._form = x._form
    if x.dtype == dtype and not copy:  # whether NumPy copies depends on the strides
        result._storage.share_with(x._storage)
    return laid_out(result, order, x)


@may_alias("copy")
def copy_function(a: Tensor, order: str = "K") -> Tensor:
    return laid_out(snapshot(a, Form.ARRAY), order, a)


@overloads(method="copy")
def copy(a: Tensor, order: str = "C") -> Tensor:
    return laid_out(snapshot(a), order, a)


@overloads(method="view")
def view(a: Tensor, dtype: DTypeArg = None) -> Tensor:
    refuse_unless(dtype is None or a.dtype == dtype, "a view with another dtype")
    return a[...] if a._form is Form.ARRAY else a


@overloads(method="item")
def item(a: Tensor, *position: Operand) -> Tensor:
    if not position and static(a._type.size, "item") != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    key = position[0] if len(position) == 1 else position or 0
    element = a[key] if isinstance(key, tuple) else flattened(a)[key] if a.ndim else a
    python_dtype = type(np.zeros((), a.dtype).item())
    return snapshot(in_common([element], python_dtype)[0], Form.PYTHON)


@overloads(method="tolist")
def tolist(a: Tensor) -> object:
    if a._node.is_constant:
        return np.asarray(a).tolist()
    return [tolist(row) for row in a] if a.ndim else item(a)


def destination_array(target: Tensor | np.ndarray) -> Tensor:
    if writable(target)._form is not Form.ARRAY:
        raise TypeError("the destination must be an array, not a scalar")
    return target


def cast_for(destination: Tensor, value: Operand, casting: str = "same_kind") -> Tensor:
    x = as_tensor(value)
    if x._form is Form.PYTHON:
        x = cast_to(x, promoted(promotion_dtype(x), destination.dtype))
    return in_common([x], destination.dtype, casting)[0]


@overloads("numpy.copyto")
def copyto(
    dst: Tensor | np.ndarray, src: Operand, casting: str = "same_kind", where: Operand = True
) -> None:
    value = fit(cast_for(destination_array(dst), src, casting), dst._type)
    write(dst, value if where is True else np.where(where, value, dst))


@overloads(method="fill")
def fill(a: Tensor, value: Operand) -> None:
    if np.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    write(destination_array(a), value)


@may_alias("ndim")
def ndim(a: Tensor) -> int:
    return a.ndim


@may_alias("shape")
def shape(a: Tensor) -> tuple[Dim | Tensor, ...]:
    return a.shape


@may_alias("size")
def size(a: Tensor, axis: AxisLike = None) -> Dim | Tensor:
    return a._shown(product(a._type.shape[i] for i in some_axes(axis, a.ndim)))


@overloads_property("itemsize")
def itemsize(a: Tensor) -> int:
    return a.dtype.itemsize


@overloads_property("nbytes")
def nbytes(a: Tensor) -> Operand:
    return a.size * a.itemsize


@may_alias("iscomplexobj")
def iscomplexobj(x: Tensor) -> bool:
    return x.dtype.kind == "c"


@may_alias("isrealobj")
def isrealobj(x: Tensor) -> bool:
    return x.dtype.kind != "c"


@may_alias("can_cast")
def can_cast(from_: Tensor, to: DTypeLike, casting: str = "safe") -> bool:
    return np.can_cast(from_.dtype, to, casting)


@may_alias("result_type")
def result_type(*arrays_and_dtypes: object) -> np.dtype:
    def stand_in(x: Tensor) -> object:
        dtype = promotion_dtype(x)
        return dtype(0) if isinstance(dtype, type) else dtype

    return np.result_type(*[stand_in(x) if isinstance(x, Tensor) else x for x in arrays_and_dtypes])


@may_alias("ma.isMaskedArray ma.is_masked")
def is_masked(x: Tensor) -> bool:
    return False


@may_alias("ma.getmask")
def getmask(a: Tensor) -> np.bool:
    return np.ma.nomask


@may_alias("ma.getmaskarray")
def getmaskarray(arr: Tensor) -> Tensor:
    return np.zeros_like(arr, bool)


@may_alias("ma.getdata ma.filled")
def unmasked(a: Tensor, fill_value: object = None) -> Tensor:
    return asarray(a)
