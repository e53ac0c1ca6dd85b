"""Whether the sides of a point agree on a derivative, and on which.

There are two sides along one direction and its opposite, and two along another with a far
smaller step. Where the function is continuous and the sides inside its domain agree, their common
value is the derivative. Arrays here have the sides along their first axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.recheck.sides import COARSE, FINE, Direction, Sides, Signs


class Verdict(NamedTuple):
    limits: list[np.ndarray]  # for each slope; NaN where it has none
    has_poles_or_jumps: bool  # which, unlike a kink, a rounding error can cause


def limits_of(sides: Sides) -> list[np.ndarray]:
    """Each slope's limit, and NaN where it has none. The cheapest runs that decide are taken."""
    verdict = _judge(sides)
    if sides.has_rounded_ties:
        sides.is_careful = True
        verdict = _judge(sides)
    if verdict.has_poles_or_jumps and sides.has_jittered:
        sides.may_jitter = False
        verdict = _judge(sides)
    if verdict.has_poles_or_jumps and sides.has_rounded_ties:
        sides.drops_poles, sides.may_jitter = True, False
        pairs = zip(verdict.limits, _judge(sides).limits, strict=True)
        return [np.where(np.isnan(first), second, first) for first, second in pairs]
    return verdict.limits


def are_close(x: np.ndarray, y: np.ndarray, digits: float, floor: Any = 0) -> np.ndarray:
    """Whether two finite numbers agree in that share of their digits, or to within `floor`."""
    tolerance = np.finfo(x.dtype).eps ** digits * np.minimum(abs(x), abs(y))
    return np.isfinite(x) & np.isfinite(y) & (abs(x - y) <= tolerance + floor)


def _judge(sides: Sides) -> Verdict:
    (value, *plain), shared = sides.plain, sides.region.marks[0].attrs.axis
    for signs in (Signs.SAME, Signs.INWARD):
        with sides.owner.budget.share(1 / 3):  # three more follow, so an expensive one fails early
            runs = [sides.along(Direction(1, 1, COARSE, signs))]
        runs.append(sides.along(Direction(1, -1, COARSE, signs)))
        stays_inside = [~np.isnan(run[0]) | ~np.isfinite(value) for run in runs]
        if any(_per_slice(np.all, x, shared).any() for x in stays_inside):
            break
    # At the edge of the domain, mixed signs would leave it.
    others = Signs.MIXED if np.all(stays_inside) else signs
    runs += [sides.along(Direction(2, sign, FINE, others)) for sign in (1, -1)]
    if sides.is_careful and not sides.drops_poles:
        runs += [sides.along(Direction(3, sign, None, signs)) for sign in (1, -1)]
    values, *slopes = map(np.stack, zip(*runs, strict=True))
    inside = _per_slice(np.all, ~np.isnan(values), 1 + shared)

    def agreed(scale: np.ndarray) -> list[np.ndarray]:
        return [_common(*pair, inside, scale) for pair in zip(slopes, plain, strict=True)]

    limits = agreed(_largest(agreed(np.zeros(value.shape[:shared])), shared))
    eps = np.finfo(value.dtype).eps
    floor = 64 * eps * _spread(_largest([value, *limits], shared), value)
    # A slope so steep that rounding moves the value far is a pole, as for tied eigenvectors.
    floor = np.fmin(floor, eps**0.25 * np.maximum(_spread(_largest([value], shared), value), 1))
    is_near = are_close(values[:4], value, 0.75, floor) | np.isnan(values[:4])
    is_continuous = is_near.all(0) | _shrinks(abs(values - value))
    is_defined = _per_slice(np.all, np.isfinite(value), shared)
    is_defined = is_defined & inside[:2].any(0) & inside[2:4].any(0)
    exists = is_defined & _per_slice(np.all, is_continuous, shared)
    has_poles = any(
        (np.isnan(limit) & _shrinks(1 / abs(found)) & _spread(is_defined, limit)).any()
        for limit, found in zip(limits, slopes, strict=True)
    )
    limits = [np.where(_spread(exists, x), x, np.nan).astype(x.dtype) for x in limits]
    return Verdict(limits, has_poles or bool((is_defined & ~exists).any()))


def _common(
    found: np.ndarray, plain: np.ndarray, inside: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """For each element, the common value of the sides inside the domain, or NaN.

    `scale` is the size of its neighbours, by whose rounding errors the sides may differ.
    """
    eps, outside = np.finfo(found.dtype).eps, ~_spread(inside, found)
    found = np.where(outside, np.nan, found)
    fine, floor = np.where(outside[2], found[3], found[2]), 16 * eps * _spread(scale, plain)
    is_zero = _shrinks(abs(found)) & (np.isfinite(found) | outside)[:4].all(0)
    is_same = (are_close(found, fine, 0.6) | outside)[:4].all(0)
    is_lost = (are_close(found, fine, 0.6, floor) | outside)[:4].all(0)
    lost = np.where(abs(fine) <= floor, 0, fine)
    lost = np.where(are_close(plain, fine, 0.6, floor), plain, lost)  # it may be a small kink
    limit = np.select([is_zero, is_same, is_lost], [0, fine, lost], np.nan).astype(found.dtype)
    far_floor = eps**0.25 * np.maximum(_spread(scale, plain), 1)
    holds_afar = (are_close(found[4:], limit, 0.25, far_floor) | outside[4:]).all(0)
    return np.where(holds_afar, limit, np.nan).astype(found.dtype)


def _shrinks(sizes: np.ndarray) -> np.ndarray:
    """Whether what the sides inside the domain give vanishes with the step."""
    coarse, fine = np.fmax.reduce(sizes[:2]), np.fmax.reduce(sizes[2:4])
    return np.isfinite(coarse) & (fine <= coarse / 64)


def _per_slice(reduce: Any, x: np.ndarray, leading: int, **keywords: object) -> np.ndarray:
    return np.asarray(reduce(x, tuple(range(leading, np.ndim(x))), **keywords))


def _largest(arrays: Sequence[np.ndarray], leading: int) -> np.ndarray:
    found = [_per_slice(np.max, abs(x), leading, initial=0, where=np.isfinite(x)) for x in arrays]
    return np.asarray(np.max(found, 0))


def _spread(slices: np.ndarray, like: np.ndarray) -> np.ndarray:
    """An array on the leading axes of `like`, in its shape."""
    shape = np.shape(slices) + (1,) * (like.ndim - np.ndim(slices))
    return np.broadcast_to(np.reshape(slices, shape), like.shape)
