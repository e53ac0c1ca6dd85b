"""Adaptive integrals that tell where they looked. Back ends copy the source of these functions.

An *estimate* is (integral, error, size, mesh). The size is the integral without the cancelling of
its pieces, and the mesh has the ends of those pieces, in the `t` of `finite_range`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from gradsmith.symbolic.ir.types import Array, Function

Estimate = tuple[float, float, float, list[float]]
Options = dict[str, Any]

_COARSER = 6  # a feature that hides between the nodes of a piece takes three halvings to resolve
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(7)


def finite_range(low: float, high: float) -> tuple[float, float, Callable[[float], float] | None]:
    """A finite range of `t`, and `x(t)` if that is not `t`. Then `|dx/dt|` is `1 / t**2`."""
    if math.isfinite(low) and math.isfinite(high):
        return low, high, None
    centre = low if math.isfinite(low) else high if math.isfinite(high) else 0.0
    ends = -1.0 if math.isinf(low) else 0.0, 1.0 if math.isinf(high) else 0.0
    return *ends, lambda t: centre + (1 - abs(t)) / (t or 1e-300)


def position(x: float, low: float, high: float) -> float:
    """The `t` of `finite_range` that gives `x`."""
    if math.isfinite(low) and math.isfinite(high):
        return x
    offset = x - (low if math.isfinite(low) else high if math.isfinite(high) else 0.0)
    return np.copysign(1 / (1 + abs(offset)), offset)


def inner_points(points: Iterable[float], start: float, end: float) -> list[float]:
    """In order, without those that only rounding tells from the one before."""
    pairs = itertools.pairwise([start, *sorted(t for t in points if start < t < end)])
    return [t for before, t in pairs if t - before > 1e-13 * abs(t)]


def _by_quad(function: Function, low: float, high: float, options: Options) -> Estimate:
    value, error, report, *message = scipy.integrate.quad(function, low, high, (), 1, **options)
    error = np.inf if message and "divergent" in message[0] else error
    if "alist" not in report:  # a Fourier integral is a series of others
        return value, error, abs(value), []
    mesh, pieces = (report[name][: report["last"]].tolist() for name in ("alist", "rlist"))
    if high - low == np.inf:  # `quad` has used `|t|`
        mesh = [-t for t in mesh if low == -np.inf] + [t for t in mesh if high == np.inf]
    return value, error, sum(map(abs, pieces)), mesh


def _weighted_pieces(function: Function, edges: Sequence[float], options: Options) -> Estimate:
    """`quad` takes no points beside a weight."""
    name, powers, integrand = options["weight"], options["wvar"], function
    if name == "cauchy":
        edges = [t for t in edges if t != powers]
    elif name.startswith("alg"):  # this weight would move with the limits
        options = options | {"weight": None, "wvar": None}
        logs = np.array([name in ("alg-loga", "alg-log"), name in ("alg-logb", "alg-log")])

        def integrand(x: float) -> float:
            gaps = np.array([x - edges[0], edges[-1] - x])
            return function(x) * np.prod(gaps**powers * np.log(gaps) ** logs)

    pieces = [_by_quad(integrand, *ends, options)[:3] for ends in itertools.pairwise(edges)]
    value, error, size = np.sum(pieces, axis=0)
    return value, error, size, list(edges)


def estimate(
    function: Function, low: float, high: float, points: Sequence[float], options: Options
) -> Estimate:
    """The integral, from a mesh of these points. With none it starts as a plain `quad` does."""
    if not points:
        return _by_quad(function, low, high, options)
    start, end, place = finite_range(low, high)
    if "weight" in options:
        return _weighted_pieces(function, [start, *points, end], options)
    in_t = function if place is None else lambda t: function(place(t)) / (t * t)
    options = options | {"points": points, "limit": options["limit"] + 4 * len(points)}
    return _by_quad(in_t, start, end, options)


def away_from(
    places: Sequence[float], mesh: Sequence[float], start: float, end: float
) -> list[float]:
    """The points of a mesh, but for those that bisection towards one of these places has made."""
    if not places or len(mesh) < 2:
        return list(mesh)
    edges = sorted({start, *mesh, end})
    return [
        t
        for before, t, after in zip(edges, edges[1:], edges[2:], strict=False)
        if min(abs(t - place) for place in places) > 2 * min(t - before, after - t)
    ]


def _glance(function: Function, limits: tuple[float, float], edges: Array) -> float:
    """The integral by a few nodes in each piece."""
    radii, place = np.diff(edges) / 2, finite_range(*limits)[2]
    ts = (edges[:-1, None] + radii[:, None] * (1 + _NODES)).ravel().tolist()
    heights = [function(place(t)) / (t * t) if place else function(t) for t in ts]
    return radii @ np.reshape(heights, (len(radii), -1)) @ _WEIGHTS


def confirmed(
    found: Estimate,
    function: Function,
    limits: tuple[float, float],
    mesh: Sequence[float],
    options: Options,
    relative: float,
) -> Estimate:
    """`found`, unless it has stridden over so large a share, which the finer `mesh` shows."""
    if set(mesh) <= set(found[3]):
        return found
    start, end, _ = finite_range(*limits)
    own, finer = np.unique([start, *found[3], end]), np.array([start, *mesh, end])
    around = np.diff(own)[np.searchsorted(own, finer[:-1], "right") - 1]
    if np.all(around < _COARSER * np.diff(finer)):
        return found
    with np.errstate(all="ignore"):
        rough = np.nan if "weight" in options else _glance(function, limits, finer)
        if abs(rough - found[0]) <= relative * found[2]:
            return found
        again = estimate(function, *limits, mesh, options)
    # The first stands if it may, since it extrapolates better towards a singularity.
    return again if differ(found, again, relative) else found


def differ(one: Estimate, other: Estimate, relative: float, absolute: float = 0.0) -> bool:
    allowed = 10 * (one[1] + other[1] + absolute) + relative * max(one[2], other[2])
    return abs(one[0] - other[0]) > allowed
