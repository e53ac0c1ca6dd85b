"""Integrating a derivative at run time. Back ends copy the source of these functions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import scipy

from gradsmith.solvers.quadrature.meshes import (
    Estimate,
    Options,
    away_from,
    confirmed,
    differ,
    estimate,
    finite_range,
    inner_points,
    position,
)
from gradsmith.symbolic.ir.types import Array, Function

INACCURATE, MOVING_JUMP, VALUE_MISSED = 1, 2, 3
_MOST_BREAKS = 2000
_MOST_COMPONENTS = 64  # that are integrated one by one
_JUMP = 1e-6  # of the integrand's size; a smaller step is a kink, or rounding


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


def switches_in(
    low: float,
    high: float,
    points: Sequence[float],
    label: Function,
    jumps: tuple[Function, Function] | None,
) -> tuple[list[float], bool]:
    """The values of `t` at which `label` changes, and whether there is a jump that moves."""
    start, end, place = finite_range(low, high)

    def in_t(function: Function) -> Function:
        return function if place is None else lambda t: function(place(t))

    # The ends are left out, as in the quadrature. Round numbers are too, where `==` may hold.
    steps = np.concatenate([[1e-12], (np.arange(48) + 0.4342944819) / 48, [1 - 1e-12]])
    edges = np.unique([start, *points, *[0.0] * bool(place), end])
    between = edges[:-1, None] + np.diff(edges)[:, None] * [1e-12, 0.5 + 1e-9, 1 - 1e-12]
    grid = np.union1d(start + (end - start) * steps, between)
    with np.errstate(all="ignore"):
        moving = []
        if jumps is not None:
            seen = [position(x, low, high) for x in nodes_of(jumps[1], low, high)]
            moving = switching_points(in_t(jumps[0]), np.union1d(grid, seen).tolist())
            moving = [pair for pair in moving if not place or pair[0] * pair[1] > 0]
        found = [right for _, right in moving + switching_points(in_t(label), grid.tolist())]
        return found, jumps is not None and has_jump(in_t(jumps[1]), moving, grid)


def each_component(
    function: Function,
    size: int,
    limits: tuple[float, float],
    breaks: Sequence[float],
    mesh: Sequence[float],
    options: Options,
) -> tuple[Array, Array, Array, list[float]]:
    """The integrals, their errors, their scales, and `mesh` with all that they added to it.

    The components share their evaluations, and each looks where another had to.
    """
    (low, high), (start, end, place) = limits, finite_range(*limits)
    rows: list[list[float]] = []

    @functools.cache
    def row(x: float) -> list[float]:
        rows.append(function(x).tolist())
        return rows[-1]

    components = [lambda x, k=k: row(x)[k] for k in range(size)]
    found = [estimate(f, low, high, breaks, options) for f in components]
    mesh = inner_points({*mesh, *[t for each in found for t in each[3]]}, start, end)
    pairs = zip(found, components, strict=True)
    values, errors = np.array([confirmed(*x, limits, mesh, options, 1e-7)[:2] for x in pairs]).T
    typical = np.mean(np.abs(rows[:21] or [[0.0]]), axis=0)
    return values, errors, typical * (1 if place else high - low), mesh


def all_components(
    function: Function, limits: tuple[float, float], mesh: Sequence[float], options: Options
) -> tuple[Array, Array, Array, list[float]]:
    """As `each_component`, with one tolerance for them all, beside the largest."""
    start, end, place = finite_range(*limits)
    options = options | {"epsabs": 1e-290, "limit": options["limit"] + 4 * len(mesh)}
    options |= {"norm": "max", "points": [*mesh, *[0.0] * bool(place)], "full_output": True}
    in_t = function if place is None else lambda t: function(place(t)) / (t * t)
    values, errors, report = scipy.integrate.quad_vec(in_t, start, end, **options)
    scales = 1e12 * options["epsrel"] * np.max(np.abs(values))
    return values, errors, scales, inner_points(report.intervals[:, 0].tolist(), start, end)


def integral_of_derivative(
    derivative: Function,
    guide: Function,
    size: int,
    limits: tuple[float, float],
    settings: Array,
    points: Array,
    weight: tuple[str, Array] | None,
    label: Function | None,
    jumps: tuple[Function, Function] | None,
) -> tuple[Array, int]:
    """The integral of each component to the tolerances, and the number of a doubt, or 0.

    `guide` is integrated as the value was, to learn where that looked. The range is split where
    `label` changes. `jumps` has the label of the pieces whose ends move with a parameter, and the
    function that must not jump there.
    """
    (low, high), (absolute, relative, limit) = sorted(map(float, limits)), settings.tolist()
    if not low < high or not size:
        return np.full(size, 0.0 if limits[0] == limits[1] else np.nan), 0
    (start, end, place), span = finite_range(low, high), (low, high)

    def flat(x: float) -> Array:
        return derivative(x).ravel() if size > 1 else np.ravel(derivative(x))

    given = [position(x, low, high) for x in points.tolist() if low < x < high]
    switches, jumps_move = switches_in(low, high, given, label, jumps) if label else ([], False)
    stated, breaks = (
        [] if weight else inner_points([*each, 0.0] if each and place else each, start, end)
        for each in (given, given + switches)
    )
    # No absolute tolerance stops it early, since a derivative may have any scale.
    options: Options = {"epsabs": 0.0, "epsrel": max(min(relative, 1e-2), 1e-13)}
    options["limit"] = max(int(limit), 200)
    if weight is not None:
        fourier = absolute or 1e-300  # an infinite range then takes only an absolute tolerance
        options |= {"weight": weight[0], "wvar": weight[1], "epsabs": fourier if place else 0.0}
    as_value = options | {"epsabs": min(absolute, 1.49e-8), "limit": min(max(int(limit), 50), 200)}
    if breaks != stated:  # the value's slow search for the switches need not be followed far
        as_value["epsrel"] = max(options["epsrel"], 1e-4)
    if weight and place:  # a Fourier integral has no mesh
        value: Estimate = 0.0, 0.0, 0.0, []
    else:
        value = estimate(guide, low, high, stated, as_value)
    mesh = inner_points(breaks + away_from(switches, value[3], start, end), start, end)

    if weight is not None or size <= _MOST_COMPONENTS:
        values, errors, scales, mesh = each_component(flat, size, span, breaks, mesh, options)
    else:
        values, errors, scales, mesh = all_components(flat, span, mesh, options)
    allowed = np.maximum(max(relative, 1e-9) * np.abs(values), np.maximum(absolute, 1e-12 * scales))
    doubt = MOVING_JUMP if jumps_move else INACCURATE * (not np.all(errors <= 10 * allowed))
    if not doubt:
        truer = confirmed(value, guide, span, mesh, as_value, 1e-3)
        doubt = VALUE_MISSED * differ(value, truer, 1e-3, absolute)
    return values if limits[0] < limits[1] else -values, doubt
