"""The zeta functions, differentiated through the Euler-Maclaurin formula (DLMF 25.11.5)."""

from __future__ import annotations

import math

import numpy as np

from gradsmith.symbolic.ops.partials.incomplete import log_gamma_coefficient
from gradsmith.symbolic.ops.partials.taylor import Jet, Orders, jets

_SUMMED, _CORRECTIONS = 12, 9


def _hurwitz(s: Jet, q: np.ndarray) -> Jet:
    import scipy.special

    def power(base: np.ndarray) -> Jet:
        return (s * -np.log(base)).exp()

    end, bernoulli = q + _SUMMED, scipy.special.bernoulli(2 * _CORRECTIONS)
    tail, term = (s - 1) ** -1.0 * end + 0.5, s / end
    for k in range(2, 2 * _CORRECTIONS + 1, 2):
        tail += term * (bernoulli[k] / math.factorial(k))
        term = term * (s + (k - 1)) * (s + k) / end**2
    total = tail * power(end)
    for k in range(_SUMMED):
        total += power(q + k)
    return total


def hurwitz_zeta_derivative(s: np.ndarray, q: np.ndarray, orders: Orders) -> np.ndarray:
    in_s, in_q = orders
    (exponent,) = jets((s,), (in_s,))
    total = _hurwitz(exponent + in_q, q)
    for k in range(in_q):
        total *= (exponent + k) * -1.0
    return np.where(s > 1, total.derivative(), np.nan)


def riemann_zeta_derivative(s: np.ndarray, orders: Orders) -> np.ndarray:
    """Left of -1/2, where the formula's terms would cancel, by reflection."""
    import scipy.special

    def log_gamma(k: int, a: np.ndarray | float) -> np.ndarray:
        return log_gamma_coefficient(k, np.asarray(a)) if k else scipy.special.gammaln(a)

    is_left = s < -0.5
    (exponent,) = jets((s,), orders)
    mirror = exponent * -1.0 + 1
    total = _hurwitz(exponent * np.where(is_left, -1.0, 1.0) + 1.0 * is_left, np.ones_like(s))
    if not is_left.any():
        return total.derivative()
    size = (mirror.through(log_gamma) - mirror * np.log(2 * np.pi)).exp()
    sine = ((exponent - 4 * np.rint(s / 4)) * (np.pi / 2)).sin()
    return np.where(is_left, (size * sine * total * 2).derivative(), total.derivative())
