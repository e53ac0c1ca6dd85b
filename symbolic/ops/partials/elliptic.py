"""Elliptic integrals. Each derivative is one integral of a product of powers (DLMF 19.16.9).

Its integrand is positive, so equal arguments and m = 0 are points like any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ops.partials.quadrature import NEGLIGIBLE, trapezoid_sums
from gradsmith.symbolic.ops.partials.taylor import Orders, jets, rising


def _carlson_integral(
    shifts: Sequence[np.ndarray], powers: Sequence[float], ray: complex = 1
) -> np.ndarray:
    """The integral of the product of (t + shift)**-power, for t from 0 along a ray: 1 or 1j."""
    import scipy.special

    if sorted(powers) == [0.5, 0.5, 1.5]:
        return 2 / 3 * scipy.special.elliprd(*[shifts[i] for i in np.argsort(powers)])
    step = 0.4 if ray == 1 else 0.18  # in log(t), where the poles lie pi or pi / 2 from the path

    def integrand(k: np.ndarray, start: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        t = ray * np.exp(start + step * k)
        logarithm = sum(power * np.log(t + z) for z, power in zip(columns, powers, strict=True))
        return np.exp(np.log(t) - logarithm).real

    sizes = np.abs(shifts)
    rise, fall = 1 - np.array(powers) @ (sizes == 0), sum(powers) - 1
    start = np.log(np.where(sizes == 0, np.inf, sizes).min(axis=0)) - NEGLIGIBLE / rise
    counts = (np.log(sizes.max(axis=0)) + NEGLIGIBLE / fall - start) / step
    return np.where(rise > 0, step * trapezoid_sums(integrand, (start, *shifts), counts), np.inf)


def _differentiated(
    shifts: Sequence[np.ndarray], powers: Sequence[float], orders: Orders, ray: complex = 1
) -> np.ndarray:
    scale = (-1) ** sum(orders) * math.prod(map(rising, powers, orders))
    raised = [power + order for power, order in zip(powers, orders, strict=True)]
    return scale * _carlson_integral(shifts, raised, ray)


def elliprf_derivative(x: np.ndarray, y: np.ndarray, z: np.ndarray, orders: Orders) -> np.ndarray:
    return 0.5 * _differentiated((x, y, z), (0.5, 0.5, 0.5), orders)


def elliprd_derivative(x: np.ndarray, y: np.ndarray, z: np.ndarray, orders: Orders) -> np.ndarray:
    return 1.5 * _differentiated((x, y, z), (0.5, 0.5, 1.5), orders)


def elliprg_derivative(x: np.ndarray, y: np.ndarray, z: np.ndarray, orders: Orders) -> np.ndarray:
    return -0.25 * _differentiated((x, y, z, 0 * x), (0.5, 0.5, 0.5, -1), (*orders, 0))


def elliprj_derivative(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, p: np.ndarray, orders: Orders
) -> np.ndarray:
    result, powers = np.empty(p.shape), (0.5, 0.5, 0.5, 1)
    # With a pole on the path, the principal value is the real part of an integral that passes it.
    for at, ray in ((~(p < 0), 1), (p < 0, 1j)):
        result[at] = 1.5 * _differentiated((x[at], y[at], z[at], p[at]), powers, orders, ray)
    return np.where(np.min([x, y, z], axis=0) >= 0, result, np.nan)


def _legendre_derivative(phi: np.ndarray, m: np.ndarray, orders: Orders, p: float) -> np.ndarray:
    """Of the integral of (1 - m sin(t)**2)**-p from 0 to phi, at least once for m."""
    in_phi, n = orders
    sine, flat = np.sin(phi), np.cos(phi) ** 2
    radicand = flat + (1 - m) * sine**2
    if in_phi:
        angle, parameter = jets((phi, m), (in_phi - 1, n))
        base = parameter * angle.sin() * angle.sin() * -1.0
        base.series[base.origin] = radicand
        return (base**-p).derivative()
    powers, one = (0.5, p + n, 1 - p), np.ones_like(m)
    turns = np.rint(phi / np.pi)
    total = ((1 - 2 * (turns % 2)) * sine) ** (2 * n + 1)
    total *= _carlson_integral((flat, radicand, one), powers)
    at = turns != 0
    total[at] += 2 * turns[at] * _carlson_integral((0 * one[at], 1 - m[at], one[at]), powers)
    return 0.5 * rising(p, n) * total


def ellipkinc_derivative(phi: np.ndarray, m: np.ndarray, orders: Orders) -> np.ndarray:
    return _legendre_derivative(phi, m, orders, 0.5)


def ellipeinc_derivative(phi: np.ndarray, m: np.ndarray, orders: Orders) -> np.ndarray:
    return _legendre_derivative(phi, m, orders, -0.5)
