"""The Voigt profile: the real part of an analytic function of x + i gamma, which diffuses in sigma.

So every derivative is a sum of derivatives for x, and none cancels in the wings or at sigma = 0.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.symbolic.ops.partials.taylor import Orders, rising

_FAR = 7.0  # beyond it the asymptotic series of Faddeeva's function is the more accurate
_TERMS = 38
_STEP = 0.4


def _climbed(z: np.ndarray, value: np.ndarray, source: complex, order: int) -> np.ndarray:
    """A derivative of a solution of w' = source - 2 z w."""
    earlier = value
    for k in range(order):
        earlier, value = value, (-2 * k * earlier if k else source) - 2 * z * value
    return value


def _by_trapezoids(z: np.ndarray, order: int) -> np.ndarray:
    """A derivative of w, as the Hilbert transform of the Gaussian's. z lies between two nodes."""
    t = (z.real % _STEP)[:, None] + _STEP * np.arange(-18.5, 18)
    total = np.sum(_climbed(t, np.exp(-t * t), 0, order) / (z[:, None] - t), axis=1)
    residue = 2 * _climbed(z, np.exp(-z * z), 0, order) / (1 + np.exp(2 * np.pi / _STEP * z.imag))
    return 1j * _STEP / np.pi * total + residue


def _complex_profile(point: np.ndarray, sigma: np.ndarray, order: int) -> np.ndarray:
    """The recurrence loses a factor 2 |z|**2 an order, so it serves only near the centre."""
    import scipy.special

    width, result = np.sqrt(2) * sigma, np.empty(point.shape, complex)
    z, scale = point / width, width ** -(order + 1.0) / np.sqrt(np.pi)
    is_valid = (point.imag >= 0) & (sigma >= 0)
    far = is_valid & (np.abs(point) > _FAR * width)
    between = is_valid & ~far & (np.abs(z) > 2) & (order > 1)
    at = ~(far | between)
    result[at] = scale[at] * _climbed(z[at], scipy.special.wofz(z[at]), 2j / np.sqrt(np.pi), order)
    result[between] = scale[between] * _by_trapezoids(z[between], order)
    if far.any():
        terms = [2**k * rising(0.5, k) * rising(2 * k + 1, order) for k in range(_TERMS)]
        inverse = 1 / point[far]
        series = np.polyval(terms[::-1], (sigma[far] * inverse) ** 2)
        result[far] = -1j / np.pi * (-inverse) ** (order + 1) * series
        at = far & (z.imag < 1) & (np.abs(z) < 30)  # where the Gaussian core may still count
        result[at] += scale[at] * _climbed(z[at], np.exp(-(z[at] ** 2)), 0, order)
    return result


def voigt_profile_derivative(
    x: np.ndarray, sigma: np.ndarray, gamma: np.ndarray, orders: Orders
) -> np.ndarray:
    in_x, in_sigma, in_gamma = orders
    total = np.zeros(x.shape, complex)
    for pairs in range(in_sigma // 2 + 1):
        ways = math.comb(in_sigma, 2 * pairs) * 2**pairs * rising(0.5, pairs)
        part = _complex_profile(x + 1j * gamma, sigma, in_x + in_gamma + 2 * (in_sigma - pairs))
        total += ways * sigma ** (in_sigma - 2 * pairs) * part
    return np.where(np.isinf(x), 0.0, (1j**in_gamma * total).real)
