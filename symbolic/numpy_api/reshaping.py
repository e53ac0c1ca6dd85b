"""Reshapes, transposes, flips and broadcasts: the calls that give views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import (
    Dim,
    Shape,
    dim_max,
    dim_min,
    exact_quotient,
    may_equal,
    product,
    symbols_of,
)
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import ShapeLike, as_array, memory_order, refuse_unless
from gradsmith.symbolic.numpy_api.axes import AxisLike, flattened, one_axis, some_axes
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.paths import has_length_one
from gradsmith.symbolic.tracer.registry import overloads, overloads_property
from gradsmith.symbolic.tracer.size_checks import require_equal_sizes
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_shape, snapshot
from gradsmith.symbolic.tracer.views import ReadOnlyView, reshaped, transposed, view_of


def _is_fortran(a: Tensor, order: str) -> bool:
    order = memory_order(order, "C")
    follows_strides = order in "AK" and a.ndim > 1
    refuse_unless(not follows_strides, f"order={order!r}, which depends on the memory layout,")
    return order == "F"


def _free_length(size: Dim, known: Dim) -> Dim:
    """The length that -1 stands for, beside others whose product is `known`."""
    length = exact_quotient(size, known)
    if isinstance(known, int):
        return length
    message = "cannot reshape with -1 beside a length of 0"
    require_equal_sizes((dim_min(known, 1),), (1,), message, ShapeError)
    divides = set(symbols_of(length)) & set(symbols_of(known)) and product((length, known)) != size
    # The length may be computed before the check runs.
    return exact_quotient(size, dim_max(known, 1)) if divides else length


@may_alias("reshape")
def reshape(a: Tensor, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Tensor:
    refuse_unless(copy is not False, "reshape(copy=False)")
    dims = as_shape(shape)
    free = [axis for axis, dim in enumerate(dims) if type(dim) is int and dim < 0]
    known = product(ops.without(dims, free))
    if free[1:]:
        raise ShapeError("can only specify one unknown dimension")
    filled = dims
    if free and known != 0:
        filled = ops.replaced(dims, free[0], _free_length(a._type.size, known))
    if (free and known == 0) or not may_equal(product(filled), a._type.size):
        raise ShapeError(f"cannot reshape an array of shape {a._type.shape} into {dims}")
    result = reshaped(a.T, filled[::-1]).T if _is_fortran(a, order) else reshaped(a, filled)
    return np.copy(result) if copy else result


@overloads(method="reshape")
def reshape_method(
    a: Tensor, shape: ShapeLike, *more: ShapeLike, order: str = "C", copy: bool | None = None
) -> Tensor:
    return reshape(a, (shape, *more) if more else shape, order, copy=copy)


@may_alias("ravel", method="ravel")
def ravel(a: Tensor, order: str = "C") -> Tensor:
    return reshaped(a.T if _is_fortran(a, order) else a, [a._type.size], only_if_contiguous=True)


@computes("", method="flatten")
def flatten(a: Tensor, order: str = "C") -> Tensor:
    return flattened(a.T if _is_fortran(a, order) else a)


class _FlatIterator:
    """`ndarray.flat`: the elements in C order, to read or write by position."""

    def __init__(self, base: Tensor) -> None:
        self.base = base

    def __len__(self) -> int:
        return len(flattened(self.base))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: object) -> Tensor:
        return snapshot(flattened(self.base)[key])

    def __setitem__(self, key: object, value: Operand) -> None:
        elements = flatten(self.base)
        elements[key] = value
        self.base[...] = ops.reshape_to(elements, self.base._type.shape)


overloads_property("flat")(_FlatIterator)


@overloads_property("T")
@may_alias("transpose")
def transpose(a: Tensor, axes: AxisLike = None) -> Tensor:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return transposed(a, order) if a._form is Form.ARRAY else a


@overloads(method="transpose")
def transpose_method(a: Tensor, *axes: int) -> Tensor:
    """Takes the axes one by one, or as one sequence."""
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@may_alias("swapaxes", method="swapaxes")
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    i, j = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    return transposed(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@overloads_property("mT")
@may_alias("matrix_transpose")
def matrix_transpose(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {x.ndim}")
    return swapaxes(x, -1, -2)


def _moved_by(move: Function, a: Tensor, *arguments: object) -> Tensor:
    # Where each axis has its own number as its length, NumPy's result spells out the order.
    return transposed(a, move(np.empty(range(a.ndim), bool), *arguments).shape)


@may_alias("moveaxis")
def moveaxis(a: Tensor, source: AxisLike, destination: AxisLike) -> Tensor:
    return _moved_by(np.moveaxis, a, source, destination)


@may_alias("rollaxis")
def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    return _moved_by(np.rollaxis, a, axis, start)


@may_alias("squeeze", method="squeeze")
def squeeze(a: Tensor, axis: AxisLike = None) -> Tensor:
    shape = a._type.shape
    axes = [i for i in some_axes(axis, a.ndim) if axis is not None or has_length_one(shape[i])]
    if not all(may_equal(shape[i], 1) for i in axes):
        raise ShapeError("cannot select an axis to squeeze out which has size not equal to one")
    return reshaped(a, ops.without(shape, axes)) if axes else a


@may_alias("expand_dims")
def expand_dims(a: Tensor, axis: AxisLike) -> Tensor:
    added = axis if isinstance(axis, tuple | list) else (axis,)
    ndim = a.ndim + len(added)
    axes, dims = some_axes(added, ndim), iter(a._type.shape)
    return reshaped(a, [1 if i in axes else next(dims) for i in range(ndim)])


def _at_least(name: str, widen: Callable[[Shape], Shape]) -> None:
    @may_alias(name)
    def at_least(*arys: Operand) -> Tensor | tuple[Tensor, ...]:
        pairs = [(a, widen(a._type.shape)) for a in map(as_array, arys)]
        results = tuple(a if shape == a._type.shape else reshaped(a, shape) for a, shape in pairs)
        return results[0] if len(results) == 1 else results


_at_least("atleast_1d", lambda shape: shape or (1,))
_at_least("atleast_2d", lambda shape: (1,) * (2 - len(shape)) + shape)
_at_least("atleast_3d", lambda shape: shape if shape[2:] else (1, 1, *shape, 1)[-3:])


@may_alias("broadcast_to")
def broadcast_to(array: Tensor, shape: ShapeLike) -> Tensor:
    dims = as_shape(shape)
    if any(type(dim) is int and dim < 0 for dim in dims):
        raise ValueError("all elements of broadcast shape must be non-negative")
    return view_of(array, ReadOnlyView(lambda base: ops.broadcast_to(base, dims)))


@may_alias("broadcast_arrays")
def broadcast_arrays(*args: Operand) -> tuple[Tensor, ...]:
    arrays = [as_array(x) for x in args]
    shape = ops.broadcast_shapes(*[x._type.shape for x in arrays])
    return tuple(x if x._type.shape == shape else broadcast_to(x, shape) for x in arrays)


@may_alias("flip")
def flip(m: Tensor, axis: AxisLike = None) -> Tensor:
    axes = some_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@may_alias("flipud")
def flipud(m: Tensor) -> Tensor:
    return flip(m, 0)


@may_alias("fliplr")
def fliplr(m: Tensor) -> Tensor:
    return flip(m, 1)


@may_alias("rot90")
def rot90(m: Tensor, k: int = 1, axes: Sequence[int] | None = (0, 1)) -> Tensor:
    first, second = some_axes(axes, m.ndim)
    turns = int(k) % 4
    m = flip(m, [[], [second], [first, second], [first]][turns])
    return swapaxes(m, first, second) if turns % 2 else m
