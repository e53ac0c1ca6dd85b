"""B-splines on any knots: their basis, their values, and the spline through given points."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    checked_finite,
    in_common,
    in_float64,
)
from gradsmith.symbolic.ops import factorising
from gradsmith.symbolic.ops.sequences import padded
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.scipy_api.windows import tensor_product_sums
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

# What holds at one end: nothing, a name, or pairs of a derivative's order and its value.
End: TypeAlias = "str | Sequence[tuple[int, Operand]] | None"
Boundary: TypeAlias = "str | tuple[End, End] | None"

_VANISHING_DERIVATIVES = {"clamped": 1, "natural": 2}


def basis(knots: Tensor, degree: int, x: Tensor, nu: int = 0) -> tuple[Tensor, Tensor]:
    """For each `x`, the first B-spline that is not 0, and derivative `nu` of it and those after.

    The recurrence is de Boor's. Points outside take the nearest piece.
    """
    if nu < 0:
        raise ValueError("Order of derivative cannot be negative")
    first = np.searchsorted(knots[degree + 1 : len(knots) - degree - 1], x, side="right")
    near = knots[first + np.arange(1, 2 * degree + 1)[:, None]]
    values = np.where(np.isnan(x), np.nan, float(nu <= degree))[None]
    for j in range(1, degree + 1):
        low, high = near[degree - j : degree], near[degree : degree + j]
        share = values / np.where(high == low, np.inf, high - low)
        falling, rising = (-j, j) if j > degree - nu else (high - x, x - low)
        values = padded(share * falling, 0, 0, 1) + padded(share * rising, 0, 1, 0)
    return first, values


def spline_values(
    knots: Sequence[Operand],
    coefficients: Operand,
    degrees: Sequence[int],
    points: Sequence[Operand],
    nu: Sequence[int],
    extrapolate: bool | str = True,
) -> Tensor:
    """A tensor-product spline at `points`, which are one array an axis, all of one shape."""
    table = as_array(coefficients)
    table, shape = cast_to(table, np.result_type(table.dtype, float)), as_array(points[0]).shape
    starts, weights, masks = [], [], []
    for given, degree, at, order in zip(knots, degrees, points, nu, strict=True):
        t, x, k = in_float64(given, "a spline"), in_float64(at, "a spline").ravel(), int(degree)
        if extrapolate == "periodic":
            x = t[k] + (x - t[k]) % (t[-k - 1] - t[k])
        first, values = basis(t, k, x, operator.index(order))
        starts.append(first)
        weights.append(values)
        masks.append((x >= t[k]) & (x <= t[-k - 1]))
    result = tensor_product_sums(table, starts, weights)
    if not extrapolate:
        result = np.where(np.stack(masks).all(0), result.T, np.nan).T
    return result.reshape((*shape, *table.shape[len(starts) :]))


def _conditions(end: End, like: Tensor) -> list[tuple[int, Tensor]]:
    if isinstance(end, str) and end not in _VANISHING_DERIVATIVES:
        raise ValueError(f"Unknown boundary condition : {end}")
    pairs = [(_VANISHING_DERIVATIVES[end], np.zeros_like(like))] if isinstance(end, str) else end
    return [(int(order), as_array(value).reshape(1, -1)) for order, value in pairs or ()]


def _usual_knots(x: Tensor, k: int, has_conditions: bool) -> Tensor:
    if has_conditions:
        inner = x[1:-1]
    else:  # not-a-knot
        inner = (x if k % 2 else (x[1:] + x[:-1]) / 2)[(k + 1) // 2 : -((k + 1) // 2)]
    return np.concatenate([x[:1].repeat(k + 1), inner, x[-1:].repeat(k + 1)])


def _periodic(x: Tensor, y: Tensor, k: int) -> tuple[Tensor, Tensor]:
    message = "First and last points does not match while periodic case expected"
    y, count = checked(y, np.isclose(y[0], y[-1], atol=1e-15), ValueError, message), len(x) - 1
    one_period = x[:-1] if k % 2 else np.concatenate([x[:1], (x[:-2] + x[1:-1]) / 2])
    laps, places = np.divmod(np.arange(-k, count + k + 1), count)
    knots = one_period[places] + laps * (x[-1] - x[0])
    first, values = basis(knots, k, x[:-1])
    matrix = np.zeros_like(x, shape=(count, count))
    np.add.at(matrix, (np.arange(count), (first + np.arange(k + 1)[:, None]) % count), values)
    return knots, np.linalg.solve(matrix, y[:-1])[np.arange(count + k) % count]


def _collocated(
    x: Tensor, y: Tensor, k: int, t: Operand | None, ends: Sequence[End]
) -> tuple[Tensor, Tensor]:
    left, right = (_conditions(end, y[0]) for end in ends)
    knots = _usual_knots(x, k, bool(left or right)) if t is None else in_float64(t, "a spline")
    count = len(knots) - k - 1
    if not all(0 <= order <= k for order, _ in left + right):
        raise ValueError("Bad boundary conditions: a derivative's order is above the degree.")
    if count - len(x) != len(left + right):
        raise ValueError(
            "The number of derivatives at boundaries does not match: "
            f"expected {count - len(x)}, got {len(left)}+{len(right)}"
        )
    if t is not None:
        knots = checked(knots, knots[1:] >= knots[:-1], ValueError, "Expect t to be sorted.")
        x = checked(x, (x[0] >= knots[k]) & (x[-1] <= knots[-k]), ValueError, "Out of bounds x.")
    rows = [basis(knots, k, x[:1], order) for order, _ in left] + [basis(knots, k, x)]
    rows += [basis(knots, k, x[-1:], order) for order, _ in right]
    firsts, values = (np.concatenate(parts, -1) for parts in zip(*rows, strict=True))
    lags = np.arange(count) - firsts
    error = np.linalg.LinAlgError, "Colocation matrix is singular."
    lags, taps = checked(lags, (lags >= 0) & (lags <= k), *error), np.arange(k + 1)[:, None]
    sides = in_common([*(value for _, value in left), y, *(value for _, value in right)])
    bands = np.zeros_like(sides[0], shape=(2 * k + 1, count))
    bands[k + lags - taps, firsts + taps] = values
    return knots, factorising.solve_banded(bands, np.concatenate(sides), below=k)


def interpolating(
    x: Operand,
    y: Operand,
    k: int,
    axis: int,
    t: Operand | None = None,
    boundary: Boundary = None,
    check_finite: bool = False,
) -> tuple[Tensor, Tensor]:
    """The knots of the spline through the points, and its coefficients with `axis` first."""
    x, y, k = in_float64(x, "a spline"), np.moveaxis(as_array(y), axis, 0), operator.index(k)
    y = cast_to(y, np.result_type(y.dtype, float))
    if check_finite:
        x, y = checked_finite(x), checked_finite(y)
    if x.shape != y.shape[:1]:
        raise ValueError(f"Shapes of x {x.shape} and y {y.shape} are incompatible")
    if k < 0:
        raise ValueError("Expect non-negative k.")
    x = checked(x, ~(x[1:] <= x[:-1]), ValueError, "Expect x to be strictly increasing.")
    both = None if boundary in ("not-a-knot", "periodic") else boundary
    ends = (both, both) if both is None or isinstance(both, str) else both
    if k == 0 or (k == 1 and t is None):
        if t is not None or any(end is not None for end in ends):
            raise ValueError(f"Too much info for k={k}: t and bc_type can only be None.")
        return np.concatenate([x[:k], x, x[-1:]]), y
    columns = y.reshape(len(x), math.prod(y.shape[1:]))
    if boundary != "periodic":
        knots, coefficients = _collocated(x, columns, k, t, ends)
    elif t is None:
        knots, coefficients = _periodic(x, columns, k)
    else:
        raise NotImplementedError("For periodic case t is constructed automatically")
    return knots, coefficients.reshape(len(coefficients), *y.shape[1:])
