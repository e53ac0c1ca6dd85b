"""Reading `axis` arguments, and arranging an operand's axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, join, replaced, reshape_to
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

AxisLike: TypeAlias = int | Sequence[int] | None


def one_axis(axis: int, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def some_axes(axis: AxisLike, ndim: int) -> tuple[int, ...]:
    """The axes that an `axis` argument names: all of them for None."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def flattened(x: Tensor) -> Tensor:
    return reshape_to(x, [x._type.size])


def axis_or_flat(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """The operand and axis of a call for which `axis=None` means the flattened array."""
    if axis is None or not x.ndim:
        return flattened(x), one_axis(axis or 0, 1)
    return x, one_axis(axis, x.ndim)


def kept_shape(x: Tensor, axes: Sequence[int]) -> list[Dim]:
    """The shape that `keepdims` gives."""
    return [1 if axis in axes else dim for axis, dim in enumerate(x._type.shape)]


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading axes of length 1 added, until it has `ndim` axes."""
    return reshape_to(x, (1,) * (ndim - x.ndim) + x._type.shape)


def on_axis(axis: int, entry: object) -> tuple[object, ...]:
    """The index expression that applies `entry` to one axis."""
    return (*[slice(None)] * axis, entry)


def laid_along(x: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector as an array of `ndim` axes, all but one of length 1."""
    return reshape_to(x, replaced([1] * ndim, axis, x._type.size))


def with_first(x: Tensor, value: Operand) -> Tensor:
    """`x` with one more element at the start of its last axis."""
    first = broadcast_to(cast_to(value, x.dtype), (*x._type.shape[:-1], 1))
    return join([first, x], x.ndim - 1)
