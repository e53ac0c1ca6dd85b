"""Picking and placing elements by position or by condition."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, Shape, product
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import (
    ShapeLike,
    as_array,
    checked,
    positions,
    refuse_unless,
    writable,
)
from gradsmith.symbolic.numpy_api.axes import (
    axis_or_flat,
    flattened,
    laid_along,
    on_axis,
    with_rank,
)
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.shape import (
    arange,
    broadcast_shapes,
    broadcast_to,
    cast_to,
    filled,
    replaced,
    reshape_to,
)
from gradsmith.symbolic.tracer.paths import has_length_one
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_shape, as_tensor


@computes("flatnonzero")
def flatnonzero(a: Tensor) -> Tensor:
    mask = cast_to(a, bool)
    return ordering.flatnonzero(flattened(mask), count=as_dim(mask.sum()))


def _unravelled(flat: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    coordinates = []
    for dim in shape[:0:-1]:
        quotient = flat // dim
        coordinates.append(flat - quotient * dim)
        flat = quotient
    return (flat, *coordinates[::-1])


@computes("nonzero", method="nonzero")
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    if not a.ndim:
        raise ShapeError("Calling nonzero on 0d arrays is not allowed.")
    return _unravelled(flatnonzero(a), a._type.shape)


@computes("argwhere")
def argwhere(a: Tensor) -> Tensor:
    return np.stack(nonzero(with_rank(a, 1)), 1)[:, : a.ndim]


@computes("unravel_index")
def unravel_index(indices: Operand, shape: ShapeLike) -> tuple[Tensor, ...]:
    flat, dims = positions(indices), as_shape(shape)
    inside = (flat >= 0) & (flat < product(dims))
    return _unravelled(checked(flat, inside, ValueError, "an index is out of bounds"), dims)


def _brought_within(indices: Operand, length: Dim | Tensor, mode: str) -> Tensor:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    at = positions(indices)
    if mode == "clip":
        return np.minimum(np.maximum(at, 0), length - 1)
    return at % length if mode == "wrap" else at


@computes("ravel_multi_index")
def ravel_multi_index(
    multi_index: Iterable[Operand], dims: ShapeLike, mode: str = "raise"
) -> Tensor:
    flat = as_array(0)
    for indices, dim in zip(multi_index, as_shape(dims), strict=True):
        at = _brought_within(indices, dim, mode)
        at = checked(at, (at >= 0) & (at < dim), ValueError, "invalid entry in coordinates array")
        flat = flat * dim + at
    return flat


@computes("where", form=Form.ARRAY)
def where(condition: Tensor, *choices: Operand) -> Tensor | tuple[Tensor, ...]:
    if len(choices) not in (0, 2):
        raise ValueError("either both or neither of x and y should be given")
    return elementwise.where(condition, *choices) if choices else nonzero(condition)


@computes("select", form=Form.ARRAY)
def select(
    condlist: Iterable[Operand], choicelist: Iterable[Operand], default: Operand = 0
) -> Tensor:
    conditions, choices = [as_tensor(c) for c in condlist], [as_tensor(c) for c in choicelist]
    if not conditions or len(conditions) != len(choices):
        raise ValueError("select needs as many cases as conditions, and at least one")
    if any(condition.dtype != bool for condition in conditions):
        raise TypeError("invalid entry in condlist: should be boolean ndarray")
    dtype = np.result_type(*choices, as_tensor(default))
    result = cast_to(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = elementwise.where(condition, cast_to(choice, dtype), result)
    return result


@computes("piecewise", form=Form.ARRAY)
def piecewise(
    x: Tensor,
    condlist: Iterable[Operand],
    funclist: Sequence[Operand | Function],
    *args: object,
    **kw: object,
) -> Tensor:
    is_list = isinstance(condlist, list | tuple) or np.ndim(condlist) > x.ndim
    conditions = [cast_to(c, bool) for c in (condlist if is_list else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.stack(conditions).any(0))
    if len(funclist) != len(conditions):
        raise ValueError("piecewise needs one function for each condition, and at most one more")
    elements, result = flattened(x), flattened(filled(0, x._type))
    for condition, piece in zip(map(flattened, conditions), funclist, strict=True):
        result[condition] = piece(elements[condition], *args, **kw) if callable(piece) else piece
    return reshape_to(result, x._type.shape)


@computes("choose", method="choose")
def choose(a: Operand, choices: Iterable[Operand], *, mode: str = "raise") -> Tensor:
    options = [as_tensor(choice) for choice in choices]
    at = _brought_within(a, len(options), mode)
    at = checked(at, (at >= 0) & (at < len(options)), ValueError, "invalid entry in choice array")
    last = cast_to(options[-1], np.result_type(*options))
    return select([at == i for i in range(len(options))], options, last)


@computes("take", method="take")
def take(a: Tensor, indices: Operand, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    a, axis = axis_or_flat(a, axis)
    return a[on_axis(axis, _brought_within(indices, a._type.shape[axis], mode))]


def _grid_with(arr: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The index arrays that visit every position of the other axes, and `indices` on this one."""
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise ShapeError("`indices` and `arr` must have the same number of dimensions")
    return tuple(
        indices if i == axis else laid_along(arange(length=dim), i, arr.ndim)
        for i, dim in enumerate(arr._type.shape)
    )


@computes("take_along_axis")
def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    arr, axis = axis_or_flat(arr, axis)
    return arr[_grid_with(arr, indices, axis)]


@may_alias("put_along_axis")
def put_along_axis(
    arr: Tensor | np.ndarray, indices: Tensor, values: Operand, axis: int | None
) -> None:
    refuse_unless(axis is not None, "put_along_axis(axis=None)")
    arr, axis = axis_or_flat(writable(arr), axis)
    arr[_grid_with(arr, indices, axis)] = values


def _cycled(values: Tensor, length: Dim | Tensor) -> Tensor:
    return np.resize(values, length) if values.ndim else values


@may_alias("put", method="put")
def put(a: Tensor | np.ndarray, ind: Operand, v: Tensor, mode: str = "raise") -> None:
    at = flattened(_brought_within(ind, writable(a)._type.size, mode))
    a.flat[at] = _cycled(v, at._type.size)


@may_alias("putmask")
def putmask(a: Tensor | np.ndarray, mask: Tensor, values: Tensor) -> None:
    shape = writable(a)._type.shape
    a[...] = np.where(reshape_to(mask, shape), cast_to(_cycled(values, shape), a.dtype), a)


@may_alias("place")
def place(arr: Tensor | np.ndarray, mask: Tensor, vals: Tensor) -> None:
    put(arr, flatnonzero(reshape_to(mask, writable(arr)._type.shape)), vals)


@computes("compress")
def compress(condition: Tensor, a: Tensor, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ShapeError("condition must be a 1-d array")
    return take(a, flatnonzero(condition), axis)


@computes("", method="compress")
def compress_method(a: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    return compress(condition, a, axis)


@computes("extract")
def extract(condition: Tensor, arr: Tensor) -> Tensor:
    return take(arr, flatnonzero(condition))


@computes("delete")
def delete(arr: Tensor, obj: object, axis: int | None = None) -> Tensor:
    arr, axis = axis_or_flat(arr, axis)
    length = arr._type.shape[axis]
    if type(obj) is int or (isinstance(obj, Tensor | np.integer) and not obj.ndim):
        at = _position(obj, length, end=length)
        steps = arange(length=length - 1)
        return take(arr, steps + (steps >= at), axis)
    kept = broadcast_to(as_array(True), [length])
    kept[obj if isinstance(obj, slice) else np.ravel(obj) if np.size(obj) else []] = False
    return compress(kept, arr, axis)


def _position(index: Operand, length: Dim | Tensor, end: Dim | Tensor) -> Tensor:
    at = positions(index)
    at = checked(at, (at >= -length) & (at < end), IndexError, "an index is out of bounds")
    return np.where(at < 0, at + length, at)


@computes("insert")
def insert(arr: Tensor, obj: object, values: Tensor, axis: int | None = None) -> Tensor:
    arr, axis = axis_or_flat(arr, axis)
    shape, values = arr._type.shape, cast_to(values, arr.dtype)
    length = shape[axis]
    obj = arange(length=length)[obj] if isinstance(obj, slice) else obj
    refuse_unless(as_tensor(obj).dtype != bool, "insert with a mask")
    at = _position(obj, length, end=length + 1)
    entries: Shape = ()
    if has_length_one(at._type.size):  # the one position takes as many entries as `values` has
        values = with_rank(values, arr.ndim)
        values = values if at.ndim else np.moveaxis(values, 0, axis)
        entries = values._type.shape[axis : axis + 1]
    (count,) = broadcast_shapes(at._type.shape, entries)
    places = np.concatenate([broadcast_to(at, [count]), arange(length=length)])
    joined = np.concatenate([broadcast_to(values, replaced(shape, axis, count)), arr], axis)
    return take(joined, np.argsort(places, kind="stable"), axis)


@computes("ix_")
def ix_(*args: Operand) -> tuple[Tensor, ...]:
    grids = []
    for axis, item in enumerate(args):
        x = as_array(item)
        if x.ndim != 1:
            raise ShapeError("Cross index must be 1 dimensional")
        if x.dtype == bool:
            (x,) = nonzero(x)
        elif x.size == 0:
            x = positions(item)
        grids.append(laid_along(x, axis, len(args)))
    return tuple(grids)
