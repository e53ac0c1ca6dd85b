"""`scipy.ndimage`: the values of an image between its pixels, from splines on its grid."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import as_array, checked, in_float64, inexact, static
from gradsmith.symbolic.numpy_api.axes import laid_along, one_axis
from gradsmith.symbolic.ops.filtering import spline_prefilter
from gradsmith.symbolic.ops.shape import cast_to, stop_gradient
from gradsmith.symbolic.scipy_api.scipy_ndimage import (
    PAD_MODES,
    Output,
    check_mode,
    delivered,
    for_each_axis,
    in_double,
)
from gradsmith.symbolic.scipy_api.windows import extended, tensor_product_sums
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

# For these modes SciPy has no prefilter, and pads the image by so many pixels first.
_MARGINS = {"nearest": 12, "grid-constant": 12}
_PREFILTER_MODES = {
    "reflect": "reflect", "grid-mirror": "reflect", "nearest": "reflect", "grid-wrap": "grid-wrap",
}  # fmt: skip
# On a shorter axis SciPy's "reflect" prefilter is not quite symmetric, as its VJP would assume.
_SHORTEST_SYMMETRIC = 32


def _check(order: int, mode: str) -> None:
    if not 0 <= order <= 5:
        raise RuntimeError("spline order not supported")
    check_mode(mode)


def _prefiltered(x: Tensor, order: int, axis: int, mode: str) -> Tensor:
    _check(order, mode)
    axis, mode = one_axis(axis, x.ndim), _PREFILTER_MODES.get(mode, "mirror")
    options = {"order": operator.index(order), "mode": mode}
    length = static(x._type.shape[axis], "a spline filter")
    if order < 2 or length < 2:
        return x
    if mode == "reflect" and length < _SHORTEST_SYMMETRIC:
        matrix = spline_prefilter(np.eye(length), axis=0, **options)
        return np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return spline_prefilter(x, axis=axis, **options)


@substitutes("scipy.ndimage.spline_filter1d")
def spline_filter1d(
    input: Operand, order: int = 3, axis: int = -1, output: Output = float, mode: str = "mirror"
) -> Tensor:
    return delivered(_prefiltered(in_double(input), order, axis, mode), input, output)


def _folded(at: Tensor, length: int, mode: str, reach: int) -> Tensor:
    """Coordinates on the image, or within `reach` of it, that have the same values.

    A coordinate half-way between two pixels goes to the side to which SciPy rounds it at order 0.
    """

    def modulo(x: Tensor, period: int) -> Tensor:
        return x - period * np.floor(stop_gradient(x) / period)

    last = length - 1
    if mode in _MARGINS:
        return np.where(at < -reach, -reach, np.where(at > last + reach, last + reach, at))
    if mode == "constant":
        return np.where((at >= 0) & (at <= last), at, np.nan)
    if not last:
        return at * 0
    if mode == "grid-wrap":
        return modulo(at, length)
    if mode == "wrap":
        return np.where(at < 0, last - modulo(-at, last), np.where(at > last, modulo(at, last), at))
    period = 2 * (last if mode == "mirror" else length)
    is_before = at < 0
    distance = modulo(np.where(is_before, -at, at), period)
    if mode == "mirror":
        return np.where(distance >= length - is_before * 1.0, period - distance, distance)
    before = np.where(distance > length, period - distance, distance - 1)
    return np.where(is_before, before, np.where(distance < length, distance, period - distance - 1))


@functools.cache
def _basis_polynomials(order: int) -> np.ndarray:
    """For each power from the highest, its coefficient in each B-spline that is not 0 on [0, 1]."""
    coefficients = np.zeros((order + 1, order + 1, 1))
    for power, spline in np.ndindex(order + 1, order + 1):
        shifts = range(order - spline + 1)  # a B-spline is a sum of truncated powers
        terms = [
            (-1) ** j * math.comb(order + 1, j) * (order - spline - j) ** power for j in shifts
        ]
        coefficients[power, spline] = math.comb(order, power) * sum(terms) / math.factorial(order)
    return coefficients


class _Taps(NamedTuple):
    """For each coordinate on one axis: its first coefficient, their weights, and if it has any."""

    starts: Tensor
    weights: Tensor
    are_inside: Tensor


class _Spline:
    """An image's spline, with enough coefficients beyond its edges for any folded coordinate."""

    def __init__(
        self, input: Operand, order: int, mode: str, cval: Operand, prefilter: bool
    ) -> None:
        _check(order, mode)
        x = in_double(input)
        if not x.ndim:
            raise RuntimeError("input and output rank must be > 0")
        self.order, self.mode, self.cval, self.margin = operator.index(order), mode, cval, 0
        self.shape = [static(length, "resampling") for length in x._type.shape]
        if prefilter and order > 1:
            self.margin = _MARGINS.get(mode, 0)
            x = extended(x, [(self.margin, self.margin)] * x.ndim, PAD_MODES[mode], cval)
            for axis in range(x.ndim):
                x = _prefiltered(x, order, axis, mode)
        beyond = PAD_MODES["mirror" if mode in ("constant", "wrap") else mode]
        self.coefficients = extended(x, [(self.order + 1,) * 2] * x.ndim, beyond, cval)

    def _taps(self, at: Tensor, axis: int) -> _Taps:
        order, length = self.order, self.shape[axis] + 2 * self.margin
        at = _folded(at + self.margin if self.margin else at, length, self.mode, order // 2 + 1)
        is_near = abs(stop_gradient(at)) <= length + order // 2  # not NaN, nor too large to fold
        at = np.where(is_near, at, 0.0)
        at = at if order % 2 else at + 0.5
        cell = np.floor(stop_gradient(at))
        if order == 1 and self.mode in ("constant", "wrap", "mirror"):
            cell = cell - (at == length - 1)  # the last pixel has the slope from inside
        first, *others = _basis_polynomials(order)
        weights = np.ones_like(at)[None] * first if not others else first
        for coefficients in others:
            weights = weights * (at - cell) + coefficients
        return _Taps(cast_to(cell, np.int64) + (order + 1 - order // 2), weights, is_near)

    def _filled(self, values: Tensor, masks: Sequence[Tensor]) -> Tensor:
        outside = np.nan if self.mode in _MARGINS else self.cval
        return np.where(functools.reduce(operator.and_, masks), values, outside)

    def at_points(self, coordinates: Operand) -> Tensor:
        points = in_float64(coordinates, "map_coordinates")
        if points.ndim < 2 or len(points) != len(self.shape):
            raise RuntimeError("invalid shape for coordinate array")
        taps = [self._taps(at.ravel(), axis) for axis, at in enumerate(points)]
        starts, weights, masks = zip(*taps, strict=True)
        values = tensor_product_sums(self.coefficients, starts, weights)
        return self._filled(values, masks).reshape(points.shape[1:])

    def on_grid(self, coordinates: Sequence[Operand]) -> Tensor:
        """The values at all combinations of the axes' coordinates, an axis at a time."""
        values, masks = self.coefficients, []
        for axis, at in enumerate(coordinates):
            taps = self._taps(in_float64(at, "resampling"), axis)
            rows = np.moveaxis(values, axis, 0)
            values = np.moveaxis(tensor_product_sums(rows, [taps.starts], [taps.weights]), 0, axis)
            masks.append(laid_along(taps.are_inside, axis, values.ndim))
        return self._filled(values, masks)

    def shifted(self, shift: Operand) -> Tensor:
        moves = zip(self.shape, for_each_axis(shift, len(self.shape)), strict=True)
        return self.on_grid([np.arange(float(length)) - move for length, move in moves])

    def zoomed(self, zoom: Operand, grid_mode: bool) -> Tensor:
        grids = []
        for length, factor in zip(self.shape, for_each_axis(zoom, len(self.shape)), strict=True):
            count = int(cast_to(np.rint(length * as_array(factor)), np.int64))
            if grid_mode:
                grids.append((np.arange(count) + 0.5) * (length / max(count, 1)) - 0.5)
            else:
                grids.append(np.arange(count) * ((length - 1) / max(count - 1, 1)))
        return self.on_grid(grids)

    def transformed(self, matrix: Operand, offset: Operand, shape: Sequence[int] | None) -> Tensor:
        matrix, rank = in_float64(matrix, "affine_transform"), len(self.shape)
        shape = self.shape if shape is None else list(map(operator.index, shape))
        if matrix.shape == (rank + 1, rank + 1):
            message = "the last row of a homogeneous matrix must be [0, ..., 0, 1]"
            matrix = checked(matrix, matrix[-1] == np.eye(rank + 1)[-1], ValueError, message)[:-1]
        if matrix.shape == (rank, rank + 1):
            matrix, offset = matrix[:, :-1], matrix[:, -1]
        offsets = for_each_axis(offset, rank)
        if matrix.shape == (rank,):
            lines = zip(shape, matrix, offsets, strict=True)
            return self.on_grid([np.arange(n) * scale + start for n, scale, start in lines])
        if matrix.shape != (rank, len(shape)):
            raise RuntimeError("affine matrix has wrong number of rows or columns")
        grids = np.indices(shape, float, sparse=True)
        rows = zip(matrix, offsets, strict=True)
        return self.at_points([sum(map(operator.mul, row, grids), start) for row, start in rows])


def _sine_in_degrees(angle: Operand, quarter_turns: int) -> Tensor:
    """Exact at right angles, where `rotate` must hit the pixels on the image's edge."""
    x = inexact(as_array(angle))
    turns = np.rint(stop_gradient(x) / 90)
    rest, quadrant = np.deg2rad(x - 90 * turns), (turns + quarter_turns) % 4
    size = np.where(quadrant % 2 == 0, np.sin(rest), np.cos(rest))
    return np.where(quadrant < 2, size, -size)[()]


@substitutes("scipy.special.sindg")
def sindg(x: Operand) -> Tensor:
    return _sine_in_degrees(x, 0)


@substitutes("scipy.special.cosdg")
def cosdg(x: Operand) -> Tensor:
    return _sine_in_degrees(x, 1)


@substitutes("scipy.ndimage.map_coordinates")
def map_coordinates(
    input: Operand,
    coordinates: Operand,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Tensor:
    spline = _Spline(input, order, mode, cval, prefilter)
    return delivered(spline.at_points(coordinates), input, output)


@substitutes("scipy.ndimage.shift")
def shift(
    input: Operand,
    shift: Operand,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Tensor:
    return delivered(_Spline(input, order, mode, cval, prefilter).shifted(shift), input, output)


@substitutes("scipy.ndimage.zoom")
def zoom(
    input: Operand,
    zoom: Operand,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Tensor:
    spline = _Spline(input, order, mode, cval, prefilter)
    return delivered(spline.zoomed(zoom, grid_mode), input, output)


@substitutes("scipy.ndimage.affine_transform")
def affine_transform(
    input: Operand,
    matrix: Operand,
    offset: Operand = 0.0,
    output_shape: Sequence[int] | None = None,
    output: Output = None,
    order: int = 3,
    mode: str = "constant",
    cval: Operand = 0.0,
    prefilter: bool = True,
) -> Tensor:
    if output_shape is None and isinstance(output, np.ndarray):
        output_shape = output.shape
    spline = _Spline(input, order, mode, cval, prefilter)
    return delivered(spline.transformed(matrix, offset, output_shape), input, output)
