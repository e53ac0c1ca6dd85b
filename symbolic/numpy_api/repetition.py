"""Arrays made of copies of another's elements: tiles, rolls, borders and windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, canonical, dim_max, is_static, product
from gradsmith.symbolic.numpy_api.arguments import (
    ShapeLike,
    as_array,
    checked,
    positions,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import (
    AxisLike,
    axis_or_flat,
    flattened,
    on_axis,
    one_axis,
    with_rank,
)
from gradsmith.symbolic.numpy_api.creation import is_traced, sizes
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.sequences import flipped
from gradsmith.symbolic.ops.shape import (
    arange,
    broadcast_to,
    cast_to,
    filled,
    join,
    replaced,
    reshape_to,
    spread,
)
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_shape
from gradsmith.symbolic.tracer.views import ReadOnlyView, reshaped, view_of

# Windows up to this width are slices, which fuse; wider ones are one gather.
_WIDEST_SLICED_WINDOW = 16


def _repeated(x: Tensor, axis: int, count: Dim, *, each: bool) -> Tensor:
    """`count` copies along an axis: of each element in turn, or of the whole."""
    if count == 1:
        return x
    shape = x._type.shape
    at = axis + 1 if each else axis
    copies = spread(x, [at], (*shape[:at], count, *shape[at:]))
    return reshape_to(copies, replaced(shape, axis, product((shape[axis], count))))


@computes("tile", form=Form.ARRAY)
def tile(A: Tensor, reps: ShapeLike) -> Tensor:
    counts = sizes(reps)
    result = with_rank(A, len(counts))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = _repeated(result, axis, count, each=False)
    return result


@computes("repeat", method="repeat")
def repeat(a: Tensor, repeats: Operand, axis: int | None = None) -> Tensor:
    a, axis = axis_or_flat(a, axis)
    counts = positions(repeats)
    counts = checked(counts, counts >= 0, ValueError, "repeats may not contain negative values.")
    if counts._type.size == 1:
        return _repeated(a, axis, as_dim(reshape_to(counts, ())), each=True)
    counts = broadcast_to(counts, [a._type.shape[axis]])
    sources = np.searchsorted(counts.cumsum(), arange(length=as_dim(counts.sum())), "right")
    return a[on_axis(axis, sources)]


@computes("resize", form=Form.ARRAY)
def resize(a: Tensor, new_shape: ShapeLike) -> Tensor:
    shape, size = sizes(new_shape), a._type.size
    if size == 0:
        return filled(0, a._type.with_shape(shape))
    if size != product(shape):
        a = flattened(a)[arange(length=product(shape)) % size]
    return reshape_to(a, shape)


def _paired(first: Any, second: Any) -> list[tuple[Operand, int]]:
    """Two arguments, each one value or a sequence of them, broadcast against each other."""
    a, b = (list(x) if isinstance(x, list | tuple) or np.ndim(x) else [x] for x in (first, second))
    a = a * len(b) if len(a) == 1 else a
    b = b * len(a) if len(b) == 1 else b
    return list(zip(a, b, strict=True))


@computes("roll", form=Form.ARRAY)
def roll(a: Tensor, shift: Operand, axis: AxisLike = None) -> Tensor:
    if axis is None:
        return reshape_to(roll(flattened(a), shift, 0), a._type.shape)
    for step, which in _paired(shift, axis):
        which = one_axis(which, a.ndim)
        length, step = a._type.shape[which], positions(step)
        if type(length) is not int or not step._node.is_constant:
            a = a[on_axis(which, (arange(length=length) - step) % length)]
        elif length and (moved := int(step) % length):
            parts = Span(length - moved, moved), Span(0, length - moved)
            a = join([along(a, which, part) for part in parts], which)
    return a


def _pairs(value: Operand, ndim: int) -> list[Any]:
    """An argument of `pad` as (before, after) for each axis."""
    if is_traced(value):
        return list(broadcast_to(as_array(value), (ndim, 2)))
    return np.broadcast_to(np.asarray(value), (ndim, 2)).tolist()


def _copied_border(x: Tensor, axis: int, width: Dim, mode: str) -> Tensor:
    """What `mode` puts before `x`."""
    length = x._type.shape[axis]
    if mode == "edge":
        return spread(x[on_axis(axis, 0)], [axis], replaced(x._type.shape, axis, width))
    skipped = int(mode == "reflect")
    if is_static((length, width)) and skipped + width <= length:
        if mode == "wrap":
            return along(x, axis, Span(length - width, width))
        return flipped(along(x, axis, Span(skipped, width)), axis)
    at = arange(length=width) - width
    if mode == "wrap":
        return x[on_axis(axis, at % length)]
    period = np.maximum(as_array(2 * (length - skipped)), 1)
    at = at % period
    return x[on_axis(axis, np.minimum(at, period - (1 - skipped) - at))]


def _border(x: Tensor, axis: int, width: Dim, mode: str, setting: Operand) -> Tensor:
    """What `mode` puts before `x`; what it puts after is the same for `x` reversed."""
    shape = replaced(x._type.shape, axis, width)
    if mode in ("constant", "empty"):
        return broadcast_to(cast_to(setting, x.dtype), shape)
    if x._type.shape[axis] == 0:
        raise ShapeError(f"can't extend empty axis {axis} using modes other than 'constant'")
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return _copied_border(x, axis, width, mode)
    if mode == "linear_ramp":
        edge = x[on_axis(axis, 0)]
        return np.linspace(setting, edge, width, endpoint=False, dtype=x.dtype, axis=axis)
    statistic = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}[mode]
    value = statistic(x[on_axis(axis, slice(setting))], axis, keepdims=True)
    rounded = np.rint(value) if value.dtype != x.dtype and x.dtype != bool else value
    return broadcast_to(cast_to(rounded, x.dtype), shape)


_PAD_SETTINGS = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("empty", "edge", "wrap"), ("", 0)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("maximum", "minimum", "mean", "median"), ("stat_length", None)),
}


def with_borders(
    x: Tensor, axis: int, widths: Sequence[Dim], mode: str, settings: Sequence[Operand]
) -> Tensor:
    """`pad` along one axis."""
    (before, after), (first, last), parts = widths, settings, [x]
    if before != 0:
        parts.insert(0, _border(x, axis, before, mode, first))
    if after != 0 and mode in ("constant", "empty"):
        parts.append(_border(x, axis, after, mode, last))
    elif after != 0:
        parts.append(flipped(_border(flipped(x, axis), axis, after, mode, last), axis))
    return join(parts, axis)


@computes("pad", form=Form.ARRAY)
def pad(array: Tensor, pad_width: Operand, mode: str = "constant", **kwargs: object) -> Tensor:
    refuse_unless(mode in _PAD_SETTINGS, f"pad with mode={mode!r}")
    keyword, default = _PAD_SETTINGS[mode]
    setting = kwargs.pop(keyword, default)
    if kwargs:
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': {set(kwargs)}")
    refuse_unless(keyword != "reflect_type" or setting == "even", "pad with reflect_type='odd'")
    if isinstance(pad_width, dict):
        given = {one_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(array.ndim)]
    widths, settings = _pairs(pad_width, array.ndim), _pairs(setting, array.ndim)
    for axis in range(array.ndim):
        array = with_borders(array, axis, sizes(tuple(widths[axis])), mode, settings[axis])
    return array


def _windows(x: Tensor, axis: int, width: Dim) -> Tensor:
    count = canonical(x._type.shape[axis] - width + 1)
    if is_static((count, width)):
        if count < 1 or width < 0:
            raise ShapeError("window shape cannot be negative, or larger than input array shape")
        if 0 < width <= _WIDEST_SLICED_WINDOW:
            return np.stack([along(x, axis, Span(i, count)) for i in range(width)], -1)
    message = "window shape cannot be larger than input array shape"
    starts = checked(arange(length=dim_max(count, 0)), as_array(count) > 0, ValueError, message)
    return np.moveaxis(x[on_axis(axis, starts[:, None] + arange(length=width))], axis + 1, -1)


@may_alias("lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: Tensor, window_shape: ShapeLike, axis: AxisLike = None) -> Tensor:
    widths = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else [one_axis(i, x.ndim) for i in np.ravel(axis)]
    if len(widths) != len(axes):
        raise ShapeError("window_shape must have one entry for each axis")

    def read(base: Tensor) -> Tensor:
        for which, width in zip(axes, widths, strict=True):
            base = _windows(base, which, width)
        return base

    return view_of(x, ReadOnlyView(read))


@may_alias("meshgrid")
def meshgrid(
    *xi: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    swapped = {0: 1, 1: 0} if indexing == "xy" and xi[1:] else {}
    grids = [
        reshaped(x, replaced([1] * len(xi), swapped.get(i, i), x._type.size))
        for i, x in enumerate(map(as_array, xi))
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)
