"""Integrating a derivative at run time. Back ends copy the source of these functions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import scipy

from gradsmith.symbolic.ir.types import Array, Function

INACCURATE, MOVING_JUMP = 1, 2
_MOST_BREAKS = 2000
_MOST_COMPONENTS = 64  # that are integrated one by one
_JUMP = 1e-6  # of the integrand's size; a smaller step is a kink, or rounding


def finite_range(low: float, high: float) -> tuple[float, float, Callable[[float], float] | None]:
    """A finite range of `t`, and `x(t)` if that is not `t`. Then `|dx/dt|` is `1 / t**2`."""
    if np.isfinite(low) and np.isfinite(high):
        return low, high, None
    centre = low if np.isfinite(low) else high if np.isfinite(high) else 0.0
    ends = -1.0 if np.isinf(low) else 0.0, 1.0 if np.isinf(high) else 0.0
    return *ends, lambda t: centre + (1 - abs(t)) / (t or 1e-300)


def position(x: float, low: float, high: float) -> float:
    """The `t` of `finite_range` that gives `x`."""
    if np.isfinite(low) and np.isfinite(high):
        return x
    offset = x - (low if np.isfinite(low) else high if np.isfinite(high) else 0.0)
    return np.copysign(1 / (1 + abs(offset)), offset)


def nodes_of(function: Function, low: float, high: float) -> list[float]:
    """Where `quad` evaluates the function, and so may have seen it jump."""
    nodes = []

    def noted(x: float) -> float:
        nodes.append(x)
        return np.sum(function(x))

    scipy.integrate.quad(noted, low, high, full_output=1)
    return nodes


def switching_points(label: Function, grid: Sequence[float]) -> list[tuple[float, float]]:
    """Tight brackets of the places where `label` changes between the points of a grid."""
    found: list[tuple[float, float]] = []
    cells = list(itertools.pairwise([(t, label(t)) for t in grid]))
    floor = 1e-30 * (grid[-1] - grid[0])
    while cells and len(found) < _MOST_BREAKS:
        (left, before), (right, after) = cells.pop()
        if before == after or (before != before and after != after):
            continue
        if right - left <= 1e-15 * abs(left) + floor:
            found.append((left, right))
        else:
            t = (left + right) / 2
            middle = t, label(t)
            cells += [((left, before), middle), (middle, (right, after))]
    return found


def has_jump(function: Function, brackets: Sequence[tuple[float, float]], grid: Array) -> bool:
    if not brackets or len(brackets) == _MOST_BREAKS:
        return bool(brackets)
    sides = np.array([[function(left), function(right)] for left, right in brackets])
    size = np.max(np.nan_to_num(np.abs([function(t) for t in grid[2:-2] if t]), posinf=0), axis=0)
    return not np.all(np.abs(sides[:, 0] - sides[:, 1]) <= _JUMP * size)


def each_component(
    function: Function, low: float, high: float, size: int, **options: object
) -> tuple[Array, Array, Array]:
    """The integrals, their errors and their scales. The components share their evaluations."""
    rows: list[list[float]] = []

    @functools.cache
    def row(t: float) -> list[float]:
        rows.append(function(t).tolist())
        return rows[-1]

    values, errors = np.zeros(size), np.zeros(size)
    for k in range(size):
        found = scipy.integrate.quad(lambda t, k=k: row(t)[k], low, high, (), 1, **options)
        diverges = len(found) > 3 and "divergent" in found[3]
        values[k], errors[k] = found[0], np.inf if diverges else found[1]
    typical = np.mean(np.abs(rows[:21] or [[0.0]]), axis=0)
    return values, errors, typical * (high - low if np.isfinite(high - low) else 1)


def integral_of_derivative(
    derivative: Function,
    size: int,
    limits: tuple[float, float],
    settings: Array,
    points: Array,
    weight: tuple[str, Array] | None,
    label: Function | None,
    jumps: tuple[Function, Function] | None,
) -> tuple[Array, int]:
    """The integral of each component to the tolerances, and the number of a doubt, or 0.

    The range is split where `label` changes. `jumps` has the label of the pieces whose ends move
    with a parameter, and the function that must not jump there.
    """
    (low, high), (absolute, relative, limit) = sorted(map(float, limits)), settings.tolist()
    if not low < high or not size:
        return np.full(size, 0.0 if limits[0] == limits[1] else np.nan), 0
    start, end, place = finite_range(low, high)

    def in_t(function: Function) -> Function:
        return function if place is None else lambda t: function(place(t))

    def flat(x: float) -> Array:
        return derivative(x).ravel() if size > 1 else np.ravel(derivative(x))

    breaks, doubt = [position(x, low, high) for x in points.tolist() if low < x < high], 0
    if label is not None:
        # The ends are left out, as in the quadrature. Round numbers are too, where `==` may hold.
        steps = np.concatenate([[1e-12], (np.arange(48) + 0.4342944819) / 48, [1 - 1e-12]])
        edges = np.unique([start, *breaks, *[0.0] * bool(place), end])
        between = edges[:-1, None] + np.diff(edges)[:, None] * [1e-12, 0.5 + 1e-9, 1 - 1e-12]
        grid = np.union1d(start + (end - start) * steps, between)
        with np.errstate(all="ignore"):
            if jumps is not None:
                seen = [position(x, low, high) for x in nodes_of(jumps[1], low, high)]
                moving = switching_points(in_t(jumps[0]), np.union1d(grid, seen).tolist())
                moving = [pair for pair in moving if not place or pair[0] * pair[1] > 0]
                doubt = MOVING_JUMP * has_jump(in_t(jumps[1]), moving, grid)
                breaks += [right for _, right in moving]
            breaks += [right for _, right in switching_points(in_t(label), grid.tolist())]
    breaks = sorted(t for t in (breaks + [0.0] if breaks and place else breaks) if start < t < end)
    pairs = itertools.pairwise([start, *breaks])
    breaks = [t for before, t in pairs if t - before > 1e-13 * abs(t)]

    # No absolute tolerance stops it early, since a derivative may have any scale.
    options = {"epsabs": 0.0, "epsrel": max(min(relative, 1e-2), 1e-13)}
    options["limit"] = max(int(limit), 200) + 4 * len(breaks)
    function = flat if place is None else lambda t: flat(place(t)) / (t * t)
    if weight is not None:
        fourier = absolute or 1e-300  # an infinite range then takes only an absolute tolerance
        options |= {"weight": weight[0], "wvar": weight[1], "epsabs": fourier if place else 0.0}
        values, errors, scales = each_component(flat, low, high, size, **options)
    elif size <= _MOST_COMPONENTS and breaks:
        values, errors, scales = each_component(
            function, start, end, size, points=breaks, **options
        )
    elif size <= _MOST_COMPONENTS:  # starts on the nodes that the value started on
        values, errors, scales = each_component(flat, low, high, size, **options)
    else:
        breaks += [0.0] if place else []
        options |= {"epsabs": 1e-290, "norm": "max", "points": breaks, "full_output": True}
        values, errors, _ = scipy.integrate.quad_vec(function, start, end, **options)
        scales = 1e12 * relative * np.max(np.abs(values))
    allowed = np.maximum(max(relative, 1e-9) * np.abs(values), np.maximum(absolute, 1e-12 * scales))
    doubt = doubt or INACCURATE * (not np.all(errors <= 10 * allowed))
    return values if limits[0] < limits[1] else -values, doubt
