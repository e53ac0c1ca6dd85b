"""The trapezoid rule, which converges geometrically on analytic integrands that vanish at the ends.

An integrand gets a row of nodes for each element, and that element's parameters as columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

# Gives the logarithm of a weight, and the factors whose weighted integrals are wanted.
Integrand: TypeAlias = Callable[..., tuple[np.ndarray, Sequence[np.ndarray | float]]]

NEGLIGIBLE = 44.0  # a weight counts until its logarithm has fallen by so much
_BLOCK = 12_000  # nodes that are held at once, so that temporaries stay in the cache
_FEWEST_NODES, _MOST_NODES = 128, 2**15
_TOLERANCE = 1e-10  # between a sum and that of every other node, whose error is far the larger


def trapezoid_sums(
    integrand: Callable[..., np.ndarray],
    parameters: Sequence[np.ndarray],
    counts: np.ndarray,
) -> np.ndarray:
    """For each element, the sum of `integrand(k, *parameters)` for k below at least its count."""
    total = np.full(counts.shape, np.nan)
    counts = 8 * np.ceil(counts / 8)
    for count in np.unique(counts[(counts > 0) & (counts <= _MOST_NODES)]):
        chosen, rows = np.flatnonzero(counts == count), 1 + int(_BLOCK / count)
        for start in range(0, chosen.size, rows):
            at = chosen[start : start + rows]
            total[at] = integrand(np.arange(count), *[x[at, None] for x in parameters]).sum(axis=1)
    return total


def _tanh_sinh_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1). They crowd towards 0, where a falling weight is largest."""
    step = 8 / count
    t = step * np.arange(count) - 4.4
    odds = np.exp(2 * np.sinh(t) - 2.5)
    return odds / (1 + odds), 2 * step * np.cosh(t) * odds / (1 + odds) ** 2


def falling_integrals(
    integrand: Integrand,
    parameters: Sequence[np.ndarray],
    scale: np.ndarray,
    length: np.ndarray | float = np.inf,
    growth: int = 0,
) -> np.ndarray:
    """A row for each factor: its integral from 0 to `length`, under a weight that falls from 1.

    `scale` is a distance over which the weight does not yet become negligible, and the factors
    grow no faster than a power times `exp(growth * s)`. A sum that does not settle is NaN.
    """
    reach = np.minimum(8 * scale, length)
    while True:
        exponent, factors = integrand(reach, *parameters)
        is_short = (exponent.real + growth * reach > -NEGLIGIBLE) & (reach < length)
        if not is_short.any():
            break
        reach = np.where(is_short, np.minimum(1.6 * reach, length), reach)
    total = np.zeros((len(factors), reach.size), np.result_type(exponent, *factors))
    unsettled, count = np.flatnonzero(reach != 0), _FEWEST_NODES
    while unsettled.size and count <= _MOST_NODES:
        nodes, weights = _tanh_sinh_rule(count)
        alternating = weights * (1 - 2 * (np.arange(count) % 2))
        is_rough, rows = np.zeros(unsettled.size, bool), 1 + _BLOCK // count
        for start in range(0, unsettled.size, rows):
            at = unsettled[start : start + rows]
            columns = [x[at, None] for x in parameters]
            exponent, factors = integrand(reach[at, None] * nodes, *columns)
            weight = np.exp(exponent)
            for row, factor in zip(total, factors, strict=True):
                values = weight * factor
                row[at] = values @ weights
                size = np.abs(values) @ weights
                is_rough[start : start + rows] |= np.abs(values @ alternating) > _TOLERANCE * size
        unsettled, count = unsettled[is_rough], 2 * count
    total[:, unsettled] = np.nan
    return total * reach
