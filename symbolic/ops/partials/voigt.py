"""The Voigt profile: the real part of an analytic function of x + i gamma, which diffuses in sigma.

So every derivative is a sum of derivatives for x, and none cancels in the wings or at sigma = 0.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.symbolic.ops.partials.taylor import Orders, rising

_FAR = 6.4  # beyond it the asymptotic series of Faddeeva's function is the more accurate
_TERMS = 38


def _climbed(z: np.ndarray, value: np.ndarray, source: complex, order: int) -> np.ndarray:
    """A derivative of a solution of w' = source - 2 z w."""
    earlier = value
    for k in range(order):
        earlier, value = value, (-2 * k * earlier if k else source) - 2 * z * value
    return value


def _complex_profile(point: np.ndarray, sigma: np.ndarray, order: int) -> np.ndarray:
    import scipy.special

    width = np.sqrt(2) * sigma
    z, scale = point / width, width ** -(order + 1.0) / np.sqrt(np.pi)
    far = (np.abs(point) > _FAR * width) & (point.imag >= 0) & (sigma >= 0)
    result, near = np.empty(point.shape, complex), z[~far]
    result[~far] = scale[~far] * _climbed(
        near, scipy.special.wofz(near), 2j / np.sqrt(np.pi), order
    )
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
