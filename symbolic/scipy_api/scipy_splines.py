"""`scipy.interpolate`: B-splines, and interpolation on grids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    checked_finite,
    in_float64,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import laid_along
from gradsmith.symbolic.ops.sequences import padded
from gradsmith.symbolic.scipy_api.b_splines import Boundary, interpolating, spline_values
from gradsmith.symbolic.scipy_api.scipy_interpolate import integral_between, wrapped_limits
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, snapshot

if TYPE_CHECKING:
    from scipy.interpolate import BSpline, NdBSpline, RectBivariateSpline, RegularGridInterpolator

_DEGREES = {"linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}
_KINDS: dict[str | int, int] = {"quadratic": 2, "cubic": 3}
_EXTRAPOLATIONS = ("extrapolate", "zeros", "raise", "const")


def _after_axes(values: Tensor, rank: int, axis: int) -> Tensor:
    """`values` with the points' `rank` axes moved from the front to `axis`."""
    return snapshot(np.moveaxis(values, range(rank), range(axis, axis + rank)), Form.ARRAY)


@substitutes("scipy.interpolate.BSpline.__call__")
def evaluate(
    self: BSpline, x: Operand, nu: int = 0, extrapolate: bool | str | None = None
) -> Tensor:
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    values = spline_values([self.t], self.c, [self.k], [x], [nu], extrapolate)
    return _after_axes(values, np.ndim(x), self.axis)


@substitutes("scipy.interpolate.BSpline.integrate")
def integrate(
    self: BSpline, a: Operand, b: Operand, extrapolate: bool | str | None = None
) -> Tensor:
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    start, end = self.t[self.k], self.t[-self.k - 1]
    limits, laps = np.array([a, b], float), None
    if extrapolate == "periodic":
        limits, laps = wrapped_limits(a, b, start, end)
    elif not extrapolate:
        limits = np.where(limits < start, start, np.where(limits > end, end, limits))
    return integral_between(self.antiderivative()(limits, 0, True), self.axis, laps)


@substitutes("scipy.interpolate.make_interp_spline")
def make_interp_spline(
    x: Operand,
    y: Operand,
    k: int = 3,
    t: Operand | None = None,
    bc_type: Boundary = None,
    axis: int = 0,
    check_finite: bool = True,
) -> BSpline:
    from scipy.interpolate import BSpline

    knots, coefficients = interpolating(x, y, k, axis, t, bc_type, check_finite)
    extrapolate = "periodic" if bc_type == "periodic" and k > 1 else True
    return BSpline.construct_fast(knots, coefficients, k, extrapolate, axis % np.ndim(y))


@substitutes("scipy.interpolate.interp1d")
def interp1d(
    x: Operand, y: Operand, kind: str | int = "linear", *args: object, **kwargs: object
) -> object:
    """SciPy's own looks for NaNs to choose a spline's method, which a batch cannot do."""
    from scipy.interpolate import interp1d, make_interp_spline

    self, degree = object.__new__(interp1d), _KINDS.get(kind, kind)
    is_curved = isinstance(degree, int) and degree > 1
    self.__init__(x, y, "nearest" if is_curved else kind, *args, **kwargs)
    if is_curved:
        values = self._y + np.where(np.isnan(self._y).any(), np.nan, 0.0)
        self._spline = make_interp_spline(self.x, values, degree, check_finite=False)
        self._kind, self._call = "spline", interp1d._call_spline
    return self


def _differentiated(t: Operand, c: Operand, k: int, n: int) -> tuple[Tensor, Tensor, int]:
    if n > k:
        raise ValueError(f"Order of derivative (n = {n}) must be <= order of spline (k = {k})")
    t, c = as_array(t), as_array(c)
    message = f"The spline has internal repeated knots and is not differentiable {n} times"
    for degree in range(k, k - n, -1):
        spans = t[degree + 1 : -1] - t[1 : -degree - 1]
        spans = laid_along(checked(spans, spans != 0, ValueError, message), 0, c.ndim)
        t, c = t[1:-1], padded(np.diff(c[: len(spans) + 1], axis=0) * degree / spans, 0, 0, degree)
    return t, c, k - n


@substitutes("scipy.interpolate._fitpack_impl.splder")
def splder(
    tck: tuple[Operand, Operand, int], n: int = 1, xp: object = None
) -> tuple[Tensor, Tensor, int]:
    from scipy.interpolate import splantider

    return splantider(tck, -n) if n < 0 else _differentiated(*tck, n)


def _fitpack_values(x: Operand, t: Operand, c: Operand, k: int, der: int, ext: int) -> Tensor:
    x, t = in_float64(x, "splev"), as_array(t)
    if not 0 <= der <= k or ext not in range(4):
        raise ValueError(f"splev takes der from 0 to {k} and ext from 0 to 3, not {der} and {ext}")
    start, end = t[k], t[-k - 1]
    is_outside = (x < start) | (x > end)
    if ext == 2:
        x = checked(x, ~is_outside, ValueError, "Found x value not in the domain")
    if ext == 3 and not der:
        x = np.where(x < start, start, np.where(x > end, end, x))
    values = spline_values([t], c, [k], [x], [der])
    return snapshot(np.where(is_outside, 0, values) if ext == 1 else values, Form.ARRAY)


@substitutes("scipy.interpolate._fitpack_impl.splev")
def splev(
    x: Operand, tck: tuple[Operand, Operand, int], der: int = 0, ext: int = 0
) -> Tensor | list[Tensor]:
    t, c, k = tck
    if np.ndim(c) > 1:  # a curve
        return [_fitpack_values(x, t, row, k, der, ext) for row in as_array(c)]
    return _fitpack_values(x, t, c, k, der, ext)


@substitutes("scipy.interpolate._fitpack_impl.splrep")
def splrep(
    x: Operand,
    y: Operand,
    w: Operand | None = None,
    xb: float | None = None,
    xe: float | None = None,
    k: int = 3,
    task: int = 0,
    s: float | None = None,
    t: Operand | None = None,
    full_output: int = 0,
    per: int = 0,
    quiet: int = 1,
) -> tuple[Tensor, Tensor, int]:
    """Without smoothing, FITPACK's knots are those of the not-a-knot spline."""
    is_exact = w is None if s is None else not isinstance(s, Tensor) and s == 0
    is_plain = xb is None and xe is None and t is None and not (task or full_output or per)
    refuse_unless(is_exact and is_plain, "a spline by FITPACK that does not just interpolate")
    if not 1 <= k <= 5 or np.size(x) <= k:
        raise TypeError(f"the degree must be from 1 to 5 and below the number of points, not {k}")
    knots, coefficients = interpolating(x, np.ravel(y), k, 0)
    return knots, padded(coefficients, 0, 0, k + 1), k


@substitutes("scipy.interpolate.UnivariateSpline")
def univariate_spline(
    x: Operand,
    y: Operand,
    w: Operand | None = None,
    bbox: Sequence[float | None] = (None, None),
    k: int = 3,
    s: float | None = None,
    ext: int | str = 0,
    check_finite: bool = False,
) -> object:
    from scipy.interpolate import InterpolatedUnivariateSpline, splrep

    if check_finite:
        x, y = checked_finite(as_array(x)), checked_finite(as_array(y))
    refuse_unless(s is not None and not isinstance(s, Tensor) and s == 0, "a smoothing spline")
    if ext not in (*_EXTRAPOLATIONS, *range(4)):
        raise ValueError(f"Unknown extrapolation mode {ext}.")
    mode = _EXTRAPOLATIONS.index(ext) if isinstance(ext, str) else ext
    return InterpolatedUnivariateSpline._from_tck(splrep(x, y, w, *bbox, k, s=0), mode)


@substitutes("scipy.interpolate.InterpolatedUnivariateSpline")
def interpolated_spline(
    x: Operand,
    y: Operand,
    w: Operand | None = None,
    bbox: Sequence[float | None] = (None, None),
    k: int = 3,
    ext: int | str = 0,
    check_finite: bool = False,
) -> object:
    from scipy.interpolate import UnivariateSpline

    return UnivariateSpline(x, y, w, bbox, k, 0, ext, check_finite)


@substitutes("scipy.interpolate._fitpack_impl.splint")
def splint(
    a: Operand, b: Operand, tck: tuple[Operand, Operand, int], full_output: int = 0
) -> Tensor:
    from scipy.interpolate import BSpline

    t, c, k = as_array(tck[0]), as_array(tck[1]), tck[2]
    refuse_unless(c.ndim == 1 and not full_output, "splint of a curve or with full_output")
    return BSpline.construct_fast(t, c[: len(t) - k - 1], k).integrate(a, b, extrapolate=False)


def _surface_values(
    tck: Sequence[Operand], degrees: Sequence[int], points: Sequence[Operand], nu: Sequence[int]
) -> Tensor:
    """FITPACK holds a surface level beyond its knots."""
    knots, held = list(map(as_array, tck[:2])), []
    for t, k, x in zip(knots, degrees, np.broadcast_arrays(*map(as_array, points)), strict=True):
        held.append(np.where(x < t[k], t[k], np.where(x > t[-k - 1], t[-k - 1], x)))
    shape = [len(t) - k - 1 for t, k in zip(knots, degrees, strict=True)]
    values = spline_values(knots, as_array(tck[2]).reshape(shape), degrees, held, nu)
    return snapshot(values, Form.ARRAY)


@substitutes("scipy.interpolate.RectBivariateSpline.__call__")
def evaluate_surface(
    self: RectBivariateSpline, x: Operand, y: Operand, dx: int = 0, dy: int = 0, grid: bool = True
) -> Tensor:
    points = (np.reshape(x, (-1, 1)), np.ravel(y)) if grid else (x, y)
    return _surface_values(self.tck, self.degrees, points, (dx, dy))


# ---- grids


def _as_points(xi: Operand, rank: int | None) -> Tensor:
    """Points with their coordinates last. A tuple holds one array a coordinate."""
    if isinstance(xi, tuple) and len(xi) > 1:
        return in_float64(np.stack(np.broadcast_arrays(*map(as_array, xi)), -1), "interpolation")
    points = as_array(xi[0] if isinstance(xi, tuple) else xi)
    return points.reshape(-1, rank or 1) if points.ndim == 1 else points


@substitutes("scipy.interpolate._rgi._ndim_coords_from_arrays")
def points_from_arrays(points: Operand, ndim: int | None = None) -> Tensor:
    return _as_points(points, ndim)


def _ascending(points: Sequence[Operand]) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    grid, descending = [], []
    for axis, given in enumerate(points):
        line, order = in_float64(given, "a grid"), "ascending or descending"
        try:
            is_descending = line.ndim == 1 and bool(line[0] > line[-1])
        except TraceError:
            is_descending, order = False, "ascending if they are traced in a loop, branch or vmap"
        line = line[::-1] if is_descending else line
        message = f"The points in dimension {axis} must be strictly {order}"
        grid.append(checked(line, line[1:] > line[:-1], ValueError, message))
        descending += [axis] * is_descending
    return tuple(grid), tuple(descending)


@substitutes("scipy.interpolate._rgi._check_points")
def check_grid(points: Sequence[Operand]) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    return _ascending(points)


def _coordinates(xi: Operand, rank: int) -> list[Tensor]:
    points = in_float64(xi, "interpolation")
    if points.shape[-1] != rank:
        raise ValueError(f"the points xi have dimension {points.shape[-1]}, and the grid {rank}")
    return [points[..., axis] for axis in range(rank)]


@substitutes("scipy.interpolate.NdBSpline.__call__")
def evaluate_nd(
    self: NdBSpline,
    xi: Operand,
    *,
    nu: Sequence[int] | None = None,
    extrapolate: bool | None = None,
) -> Tensor:
    rank = len(self.k)
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    orders = [0] * rank if nu is None else nu
    return spline_values(self.t, self.c, self.k, _coordinates(xi, rank), orders, extrapolate)


@substitutes("scipy.interpolate.RegularGridInterpolator._construct_spline")
def solve_later(self: RegularGridInterpolator, *_: object, **__: object) -> None:
    """SciPy solves for all coefficients by iteration; a call solves directly, an axis at a time."""


def _nearest(grid: Sequence[Operand], values: Operand, points: Sequence[Tensor]) -> Tensor:
    places = []
    for line, x in zip(map(as_array, grid), points, strict=True):
        cell = np.searchsorted(line[1:-1], x, side="right")
        if len(line) > 1:
            cell = cell + ((x - line[cell]) / (line[cell + 1] - line[cell]) > 0.5)
        places.append(cell)
    return as_array(values)[tuple(places)]


def _through_grid(
    grid: Sequence[Operand],
    values: Operand,
    points: Sequence[Tensor],
    method: str,
    nu: Sequence[int] | None,
) -> Tensor:
    if method == "nearest":
        return _nearest(grid, values, points)
    degree, knots, degrees = _DEGREES[method.removesuffix("_legacy")], [], []
    for axis, line in enumerate(map(as_array, grid)):
        degrees.append(0 if method == "linear" and len(line) == 1 else degree)
        found, coefficients = interpolating(line, values, degrees[-1], axis)
        knots.append(found)
        values = np.moveaxis(coefficients, 0, axis)
    return spline_values(knots, values, degrees, points, [0] * len(grid) if nu is None else nu)


def _within_bounds(
    result: Tensor, grid: Sequence[Operand], points: Sequence[Tensor], must: bool, fill: Operand
) -> Tensor:
    def overwritten(masks: list[Tensor], value: Operand) -> Tensor:
        mask = np.stack(masks).any(0).reshape(-1, *[1] * (result.ndim - 1))
        return np.where(mask, value, result).astype(result.dtype)

    outside = []
    for axis, (line, x) in enumerate(zip(map(as_array, grid), points, strict=True)):
        outside.append((x < line[0]) | (x > line[-1]))
        if must:
            message = f"One of the requested xi is out of bounds in dimension {axis}"
            result = checked(result, (x >= line[0]) & (x <= line[-1]), ValueError, message)
    if must:
        return result
    result = result if fill is None else overwritten(outside, fill)
    return overwritten(list(map(np.isnan, points)), np.nan)


@substitutes("scipy.interpolate.RegularGridInterpolator.__call__")
def evaluate_on_grid(
    self: RegularGridInterpolator,
    xi: Operand,
    method: str | None = None,
    *,
    nu: Sequence[int] | None = None,
) -> Tensor:
    grid, method = self.grid, self.method if method is None else method
    if method not in self._ALL_METHODS:
        raise ValueError(f"Method '{method}' is not defined")
    if nu is not None and method not in ("slinear", "cubic", "quintic"):
        raise ValueError(f"Can only compute derivatives of splines, got method={method!r}.")
    xi = _as_points(xi, len(grid))
    rows = xi.reshape(-1, xi.shape[-1])
    points, spline = _coordinates(rows, len(grid)), getattr(self, "_spline", None)
    if method == self.method and spline is not None:
        result = spline(rows, nu=nu)
    elif method == "pchip":
        result = self._evaluate_spline(rows, method)
    else:
        result = _through_grid(grid, self.values, points, method, nu)
    result = _within_bounds(result, grid, points, self.bounds_error, self.fill_value)
    return np.asarray(result.reshape(xi.shape[:-1] + result.shape[1:]))
