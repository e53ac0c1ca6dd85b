"""`scipy.ndimage`: the linear filters of which SciPy builds the others."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api.arguments import as_array, refuse_unless
from gradsmith.symbolic.numpy_api.axes import AxisLike, laid_along, one_axis, some_axes
from gradsmith.symbolic.ops.shape import arange, cast_to
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.scipy_api.windows import as_width, correlated, extended
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import write_out

Output: TypeAlias = "Tensor | DTypeLike | None"

# What np.pad calls each way of extending an array.
PAD_MODES = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip
_LEAST_SIGMA = 1e-15  # up to this, SciPy leaves an axis as it is


def in_double(value: Operand) -> Tensor:
    x = as_array(value)
    refuse_unless(x.dtype != np.float16, "scipy.ndimage on float16")
    return cast_to(x, np.result_type(x.dtype, np.float64))


def check_mode(mode: str) -> None:
    if not isinstance(mode, str) or mode not in PAD_MODES:
        raise RuntimeError("boundary mode not supported")


def for_each_axis(value: Any, count: int) -> list[Any]:
    """An argument that is one setting, or one for each axis."""
    items = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value] * count
    if len(items) != count:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return items


def delivered(result: Tensor, input: Operand, output: Output) -> Tensor:
    """`result` in the array or dtype that `output` gives, by default that of `input`."""
    is_given = isinstance(output, Tensor | np.ndarray)
    dtype = np.result_type(as_array(input) if output is None else output)
    if result.dtype.kind == "c" and dtype.kind != "c":
        if is_given:
            raise RuntimeError("output must have complex dtype")
        dtype = np.promote_types(dtype, np.complex64)
    refuse_unless(dtype.char in "fdFD", f"scipy.ndimage with results of dtype {dtype}")
    if is_given and np.shape(output) != result.shape:
        raise RuntimeError("output shape not correct")
    result = snapshot(cast_to(result, dtype))
    return write_out(result, output) if is_given else result


def _correlated(
    x: Tensor, weights: Tensor, origins: Sequence[int], mode: str, cval: Operand, skips_zeros: bool
) -> Tensor:
    check_mode(mode)
    widths = []
    for width, origin in zip(weights._type.shape, origins, strict=True):
        before = canonical(width // 2 + origin)
        refuse_unless(type(width) is int or not origin, "an origin for weights of traced length")
        if type(width) is int and not 0 <= before < width:
            raise ValueError("invalid origin")
        widths.append((before, canonical(width - 1 - before)))
    dtype = np.result_type(x.dtype, weights.dtype)
    x, weights = cast_to(x, dtype), cast_to(conjugated(weights), dtype)
    if 0 in x._type.shape:
        return x
    return correlated(extended(x, widths, PAD_MODES[mode], cval), weights, skips_zeros=skips_zeros)


@overloads("scipy.ndimage.correlate1d")
def correlate1d(
    input: Operand,
    weights: Operand,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: int = 0,
) -> Tensor:
    x, weights = in_double(input), in_double(weights)
    if weights.ndim != 1 or weights._type.size == 0:
        raise RuntimeError("no filter weights given")
    axis = one_axis(axis, x.ndim)
    origins = [operator.index(origin) * (i == axis) for i in range(x.ndim)]
    result = _correlated(x, laid_along(weights, axis, x.ndim), origins, mode, cval, False)
    return delivered(result, input, output)


@overloads("scipy.ndimage.uniform_filter1d")
def uniform_filter1d(
    input: Operand,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: int = 0,
) -> Tensor:
    if size < 1:
        raise RuntimeError("incorrect filter size")
    return correlate1d(input, np.full(size, 1 / size), axis, output, mode, cval, origin)


def _gaussian(sigma: Tensor, order: int, radius: Dim) -> Tensor:
    """The weights of a correlation that smooths, and takes the derivative of this order."""
    if order < 0:
        raise ValueError("order must be non-negative")
    offsets = cast_to(arange(length=canonical(2 * radius + 1)) - as_tensor(radius), np.float64)
    is_used = sigma > _LEAST_SIGMA
    variance = np.where(is_used, sigma, 1.0) ** 2
    bell = np.exp(-0.5 / variance * offsets**2)
    weights, before = bell / bell.sum(), 0.0
    for n in range(order):  # Hermite's recurrence
        weights, before = (offsets * weights - n * before) / variance, weights
    return np.where(is_used, weights, offsets == 0)


def _blurred(
    input: Operand, axes: AxisLike, output: Output, cval: Operand, truncate: Operand, *each: object
) -> Tensor:
    x = as_array(input)
    axes, kind = some_axes(axes, x.ndim), output.dtype if isinstance(output, Tensor) else output
    for axis, *options in zip(
        axes, *[for_each_axis(item, len(axes)) for item in each], strict=True
    ):
        sigma, order, mode, radius = in_double(options[0]), *options[1:]
        if radius is None:
            radius = cast_to(np.maximum(truncate * sigma + 0.5, 0), np.int64)
        radius = as_width(radius)
        if type(radius) is int and radius < 0:
            raise ValueError("Radius must be a nonnegative integer.")
        if not (sigma._node.is_constant and sigma <= _LEAST_SIGMA):
            x = correlate1d(
                x, _gaussian(sigma, operator.index(order), radius), axis, kind, mode, cval
            )
    return delivered(x, input, output)


@substitutes("scipy.ndimage.gaussian_filter")
def gaussian_filter(
    input: Operand,
    sigma: Operand,
    order: Operand = 0,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: Operand = 0.0,
    truncate: Operand = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: AxisLike = None,
) -> Tensor:
    return _blurred(input, axes, output, cval, truncate, sigma, order, mode, radius)


def _filtered(
    input: Operand,
    weights: Operand,
    mode: str,
    cval: Operand,
    origin: Operand,
    axes: AxisLike,
    *,
    convolves: bool,
) -> Tensor:
    x, weights = in_double(input), in_double(weights)
    axes = some_axes(axes, x.ndim)
    if weights.ndim != len(axes) or 0 in weights._type.shape:
        raise RuntimeError("filter weights array has incorrect shape")
    refuse_unless(x.ndim, "a filter of a scalar")
    given = list(map(operator.index, for_each_axis(origin, len(axes))))
    places = dict(zip(axes if len(axes) < x.ndim else range(x.ndim), given, strict=True))
    origins = [places.get(axis, 0) for axis in range(x.ndim)]
    weights = np.expand_dims(weights, [axis for axis in range(x.ndim) if axis not in axes])
    if convolves:
        origins = [int(n) % 2 - 1 - at for n, at in zip(weights.shape, origins, strict=True)]
        weights = np.flip(conjugated(weights))
    return _correlated(x, weights, origins, mode, cval, True)


@substitutes("scipy.ndimage.correlate")
def correlate(
    input: Operand,
    weights: Operand,
    output: Output = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: Operand = 0,
    *,
    axes: AxisLike = None,
) -> Tensor:
    result = _filtered(input, weights, mode, cval, origin, axes, convolves=False)
    return delivered(result, input, output)


@substitutes("scipy.ndimage.convolve")
def convolve(
    input: Operand,
    weights: Operand,
    output: Output = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: Operand = 0,
    *,
    axes: AxisLike = None,
) -> Tensor:
    result = _filtered(input, weights, mode, cval, origin, axes, convolves=True)
    return delivered(result, input, output)
