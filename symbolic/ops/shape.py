"""Ops that move, repeat or relabel numbers without arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, is_one_or_none, may_equal, product
from gradsmith.symbolic.ir.leaves import (
    constant,
    constant_node,
    fill_value,
    filled_node,
    known_zeros,
    node_of,
)
from gradsmith.symbolic.ir.op import ALL, FIRST, Moves, Op
from gradsmith.symbolic.ir.types import Array, DTypeLike, Number, TensorType
from gradsmith.symbolic.tracer.lengths import is_one_on_a_path
from gradsmith.symbolic.tracer.size_checks import require_equal_sizes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_dim, as_tensor

Axes = tuple[int, ...]
Item = TypeVar("Item")

# A join of more operands is built as a tree, which bounds the arity of e-nodes.
_WIDEST_JOIN = 32
_MISMATCH = "an array of shape {} met one of shape {}"


def _reshaped(x: TensorType, *, shape: Shape) -> TensorType:
    if not may_equal(x.size, product(shape)):
        raise ShapeError(f"cannot reshape an array of shape {x.shape} into {shape}")
    return x.with_shape(shape)


def _broadcast(x: TensorType, *, axes: Axes, shape: Shape) -> TensorType:
    if without(shape, axes) != x.shape:
        raise ShapeError(f"cannot broadcast shape {x.shape} along {axes} to {shape}")
    return x.with_shape(shape)


def _joined(*parts: TensorType, axis: int) -> TensorType:
    length = canonical(sum(part.shape[axis] for part in parts))
    return parts[0].with_shape(replaced(parts[0].shape, axis, length))


def checked_shape(x: Array, *, shape: Shape) -> Array:
    if x.shape != shape:
        raise ShapeError(_MISMATCH.format(x.shape, shape))
    return x


def as_diagonal(x: Array) -> Array:
    result = np.zeros(x.shape + x.shape[-1:], x.dtype)
    np.einsum("...ii->...i", result)[...] = x
    return result


def _same(x: Item, **_: object) -> Item:
    return x


stop_gradient = Op("stop_gradient", _same, _same, moves=Moves.IDENTITY, batches=True, cost="free")
# Stands on a tensor that a gradient is taken for, or stopped at, while that gradient is built.
boundary = Op("boundary", _same, _same, foldable=False)
cast = Op(
    "cast",
    lambda x, *, dtype: x.with_dtype(dtype),
    lambda x, *, dtype: x.astype(dtype),
    linear_in=FIRST,
    cost="memory",
    is_elementwise=True,
)
reshape = Op("reshape", _reshaped, lambda x, *, shape: np.reshape(x, shape), moves=Moves.RESHAPE)
transpose = Op(
    "transpose",
    lambda x, *, axes: x.with_shape(x.shape[axis] for axis in axes),
    lambda x, *, axes: np.transpose(x, axes),
    moves=Moves.PERMUTATION,
)
# `axes` are the result's new axes, so this is the transpose of a sum over the same `axes`.
broadcast = Op(
    "broadcast",
    _broadcast,
    lambda x, *, axes, shape: np.broadcast_to(np.expand_dims(x, axes), shape),
    moves=Moves.VIEW,
)
# Sizes that can be compared only at run time are made equal, or refused, by this op.
require_shape = Op(
    "require_shape", lambda x, *, shape: x.with_shape(shape), checked_shape, moves=Moves.IDENTITY
)
concatenate = Op(
    "concatenate",
    _joined,
    lambda *parts, axis: np.concatenate(parts, axis),
    moves=Moves.COPY,
    linear_in=ALL,
    batches=True,
    cost="memory",
)
# Both work on the last two axes, which have one length.
diagonal = Op(
    "diagonal",
    lambda x: x.with_shape(x.shape[:-1]),
    lambda x: np.diagonal(x, 0, -2, -1),
    moves=Moves.VIEW,
    batches=True,
)
embed_diagonal = Op(
    "embed_diagonal",
    lambda x: x.with_shape(x.shape + x.shape[-1:]),
    as_diagonal,
    moves=Moves.COPY,
    linear_in=FIRST,
    batches=True,
    cost="pass",
)
arange = Op(
    "arange",
    lambda *, length: TensorType((length,), np.dtype(np.int64)),
    lambda *, length: np.arange(length, dtype=np.int64),
    cost="memory",
)


def without(items: Sequence[Item], axes: Sequence[int]) -> tuple[Item, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def replaced(items: Sequence[Item], axis: int, item: Item) -> tuple[Item, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def inverse(permutation: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


# The functions below give `x` itself where there is nothing to do, and never a view of it.


def filled(value: Number, like: TensorType) -> Tensor:
    return Tensor(filled_node(value, *like))


def zero_cotangent(like: TensorType) -> Tensor:
    return Tensor(known_zeros.node(type=like))


def cast_to(x: Operand, dtype: DTypeLike) -> Tensor:
    dtype = np.dtype(dtype)
    if type(x) in (bool, int, float):
        return Tensor(constant_node(x, dtype))
    x = as_tensor(x)
    if x.dtype == dtype:
        return x
    node = x._node
    if node.op is constant and (node.type.dtype.kind != "c" or dtype.kind == "c"):
        value = fill_value(node)
        if value is not None:
            return filled(value.astype(dtype), x._type.with_dtype(dtype))
    return cast(x, dtype=dtype)


def reshape_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if x._type.shape == shape:
        return x
    result = reshape(x, shape=shape)
    message = "cannot reshape an array of flat shape {} into one of flat shape {}"
    require_equal_sizes((x._type.size,), (product(shape),), message, ShapeError)
    return result


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(axes)
    return x if axes == tuple(range(len(axes))) else transpose(x, axes=axes)


def spread(x: Tensor, axes: Sequence[int], shape: Sequence[Dim]) -> Tensor:
    """`x` repeated along the new `axes` of `shape`."""
    if not axes:
        return x
    value = fill_value(x._node)
    if value is not None:
        return filled(value, x._type.with_shape(shape))
    return broadcast(x, axes=tuple(sorted(axes)), shape=tuple(shape))


def conform(x: Tensor, shape: Sequence[Dim], error: type[Exception] = ShapeError) -> Tensor:
    """`x` with exactly this shape, checked at run time where it cannot be checked now."""
    shape = tuple(shape)
    have = x._type.shape
    if have == shape:
        return x
    if len(have) != len(shape) or not all(map(may_equal, have, shape)):
        raise ShapeError(f"expected shape {shape}, not {have}")
    require_equal_sizes(have, shape, _MISMATCH, error)
    return require_shape(x, shape=shape)


def compares_shapes(message: str) -> bool:
    """Whether this is the message of a check that `conform` makes."""
    return message.startswith(_MISMATCH.partition("{")[0])


def common_dim(dims: Sequence[Dim]) -> Dim | None:
    """The one length that all of `dims` must have, or None if they cannot agree."""
    chosen = next((dim for dim in dims if type(dim) is int), dims[0])
    return chosen if all(dim == chosen or may_equal(dim, chosen) for dim in dims) else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcast of the shapes. A named or run-time size never counts as 1."""
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        firm = [dim for dim in dims if not (is_one_or_none(dim) or is_one_on_a_path(dim))]
        result.append(common_dim(firm or dims or [1]))
    if None in result:
        listed = " ".join(map(str, shapes))
        raise ShapeError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def _stretched(x: Tensor, axis: int, wanted: Dim) -> Tensor:
    """`x` with the `wanted` length on an axis that has either that length or 1 at run time."""
    have = x._type.shape
    is_one = Tensor(node_of(have[axis])) == 1
    allowed = as_dim(np.where(is_one, 1, Tensor(node_of(wanted))))
    x = conform(x, replaced(have, axis, allowed))
    positions = np.where(is_one, 0, arange(length=wanted))
    return x[(*[slice(None)] * axis, positions)]


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    have = x._type.shape
    if have == shape:
        return x
    added = len(shape) - len(have)
    if added < 0 or not all(h == 1 or may_equal(h, s) for h, s in zip(have[::-1], shape[::-1])):  # noqa: B905
        raise ShapeError(f"cannot broadcast shape {have} to {shape}")
    for axis, (dim, wanted) in enumerate(zip(have, shape[added:], strict=True)):
        if dim not in (1, wanted) and is_one_or_none(dim):
            copies = spread(x, [axis], (*have[:axis], wanted, *have[axis:]))
            have = replaced(have, axis, wanted)
            x = reshape_to(copies, have)
        elif dim != wanted and is_one_on_a_path(dim):
            x, have = _stretched(x, axis, wanted), replaced(have, axis, wanted)
    ones = [axis for axis, dim in enumerate(have) if dim == 1 and shape[axis + added] != 1]
    axes = [*range(added), *(axis + added for axis in ones)]
    return spread(conform(reshape_to(x, without(have, ones)), without(shape, axes)), axes, shape)


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts, of one dtype and rank, one after another along a non-negative `axis`."""
    shapes = [part._type.shape for part in parts]
    common = [common_dim(dims) for dims in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or None in without(common, [axis]):
        raise ShapeError(f"cannot join shapes {' '.join(map(str, shapes))} along axis {axis}")
    parts = [conform(part, replaced(common, axis, part._type.shape[axis])) for part in parts]
    while len(parts) > 1:
        groups = [parts[i : i + _WIDEST_JOIN] for i in range(0, len(parts), _WIDEST_JOIN)]
        parts = [concatenate(*group, axis=axis) if group[1:] else group[0] for group in groups]
    return parts[0]
