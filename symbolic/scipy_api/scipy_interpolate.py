"""`scipy.interpolate`: what is compiled in piecewise polynomials such as `CubicSpline`."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import static
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import write_out

if TYPE_CHECKING:
    from scipy.interpolate import PPoly


@overloads("scipy.interpolate._ppoly.evaluate")
def evaluate(c: Operand, x: Operand, xp: Operand, dx: int, extrapolate: bool, out: Tensor) -> None:
    """Derivative `dx` at `xp` of the pieces with coefficients `c`, between the breakpoints `x`."""
    c, x, xp, dx = as_tensor(c), as_tensor(x), as_tensor(xp), operator.index(dx)
    if dx < 0:
        raise ValueError("Order of derivative cannot be negative")
    if xp._type.shape == (1,):  # as in a quadrature, where a scalar index is several times as fast
        xp = xp[0]
    direction = np.where(x[-1] >= x[0], 1.0, -1.0)
    piece = np.searchsorted(direction * x[1:-1], direction * xp, side="right")
    offset, coefficients = np.expand_dims(xp - x[piece], -1), c[:, piece]
    degree = static(c._type.shape[0], "a piecewise polynomial") - 1
    result = math.perm(degree, dx) * coefficients[0] if dx <= degree else np.zeros_like(c[0, piece])
    for power in range(degree - 1, dx - 1, -1):
        result = result * offset + math.perm(power, dx) * coefficients[degree - power]
    is_inside = (direction * xp >= direction * x[0]) & (direction * xp <= direction * x[-1])
    has_value = ~np.isnan(xp) if extrapolate else is_inside
    write_out(np.where(np.expand_dims(has_value, -1), result, np.nan).reshape(out.shape), out)


@overloads("scipy.interpolate._ppoly.fix_continuity")
def fix_continuity(c: Tensor, x: Operand, order: int) -> None:
    """Set the lowest coefficients so that the derivatives up to `order` have no jumps."""
    widths, degree = np.diff(as_tensor(x))[:-1, None], len(c) - 1
    for fixed in range(order, -1, -1):
        rises = np.zeros_like(c[0, :-1])
        for power in range(degree, fixed, -1):
            rises = (rises + math.comb(power, fixed) * c[degree - power, :-1]) * widths
        c[degree - fixed, 1:] = c[degree - fixed, 0] + rises.cumsum(0)


@substitutes("scipy.interpolate._interpolate._PPolyBase._ensure_c_contiguous")
def keep_layout(self: PPoly) -> None:
    """Only compiled code cares how the arrays lie in memory."""


def wrapped_limits(a: Operand, b: Operand, start: Operand, end: Operand) -> tuple[Tensor, Tensor]:
    """The limits moved into one period, then its ends; and how many periods that leaves out."""
    start, end = as_tensor(start), as_tensor(end)
    laps, offsets = np.divmod(as_tensor([a, b]) - start, end - start)
    return np.concatenate([start + offsets, np.stack([start, end])]), laps[1] - laps[0]


def integral_between(values: Operand, axis: int, laps: Tensor | None = None) -> Tensor:
    """From an antiderivative's values at the two limits, or at what `wrapped_limits` gives."""
    at = np.moveaxis(as_tensor(values), axis, 0)
    result = at[1] - at[0] if laps is None else at[1] - at[0] + laps * (at[3] - at[2])
    return snapshot(result, Form.ARRAY)


@substitutes("scipy.interpolate.PPoly.integrate")
def integrate(self: PPoly, a: Operand, b: Operand, extrapolate: bool | str | None = None) -> Tensor:
    extrapolate = self.extrapolate if extrapolate is None else extrapolate
    primitive = self.antiderivative()
    if extrapolate == "periodic":
        ends, laps = wrapped_limits(a, b, self.x[0], self.x[-1])
        return integral_between(primitive(ends, 0, True), primitive.axis, laps)
    return integral_between(primitive(np.array([a, b], float), 0, extrapolate), primitive.axis)


def _harmonic_slopes(x: Operand, y: Operand) -> Tensor:
    """The slopes of Fritsch and Butland, with Moler's at the ends, along the first axis."""
    widths = np.diff(as_tensor(x), axis=0)
    chords = np.diff(as_tensor(y), axis=0) / widths
    if len(chords) == 1:
        return np.concatenate([chords, chords])

    def at_end(near: int, far: int) -> Tensor:
        share, chord = widths[near] / (widths[near] + widths[far]), chords[near]
        slope = chord + share * (chord - chords[far])
        overshoots = (np.sign(chord) != np.sign(chords[far])) & (abs(slope) > 3 * abs(chord))
        slope = np.where(
            np.sign(slope) != np.sign(chord), 0, np.where(overshoots, 3 * chord, slope)
        )
        return slope[None]

    is_monotonic = np.sign(chords[:-1]) * np.sign(chords[1:]) > 0
    left, right = (np.where(is_monotonic, each, 1) for each in (chords[:-1], chords[1:]))
    share = (1 + widths[1:] / (widths[:-1] + widths[1:])) / 3
    inner = np.where(is_monotonic, left * (right / (share * right + (1 - share) * left)), 0)
    return np.concatenate([at_end(0, 1), inner, at_end(-1, -2)])


@substitutes("scipy.interpolate.PchipInterpolator._find_derivatives")
def pchip_slopes(x: Operand, y: Operand, xp: object = None) -> Tensor:
    """SciPy's own selects by masks, whose counts differ between the examples of a batch."""
    return _harmonic_slopes(x, y)
