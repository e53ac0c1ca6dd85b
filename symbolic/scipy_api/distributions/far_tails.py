"""Logarithms of incomplete gamma and beta functions where the functions themselves underflow.

That is over 30 standard deviations out, so a few terms of their continued fractions (DLMF 8.9 and
8.17) are exact to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.tensor import Tensor

TINY = 1e-250
_TERMS = 8


def _from_the_bottom(level: Callable[[Tensor, Tensor], Tensor], like: Tensor) -> Tensor:
    """A continued fraction, where `level(n, below)` gives the part from term `n` on."""
    step = lambda i, below: (level(_TERMS - 1.0 - i, below), True)
    return repeat(step, np.ones_like(like), iterations=_TERMS)


def _log_upper_gamma(a: Tensor, x: Tensor) -> Tensor:
    is_zero = x == np.inf
    x = where(is_zero, np.nan, x)
    fraction = _from_the_bottom(lambda n, f: 1 + (n + 1 - a) / (x + (n + 1) / f), x)
    return where(is_zero, -np.inf, (a - 1) * np.log(x) - x - sp.gammaln(a) - np.log(fraction))


def _log_lower_gamma(a: Tensor, x: Tensor) -> Tensor:
    def level(n: Tensor, below: Tensor) -> Tensor:
        m = a + 2 * n
        return 1 - (a + n) * x / (m * (m + 1 + (n + 1) * x / ((m + 2) * below)))

    return sp.xlogy(a, x) - x - sp.gammaln(a + 1) - np.log(_from_the_bottom(level, x))


def _log_beta(a: Tensor, b: Tensor, x: Tensor, log_of_rest: Tensor) -> Tensor:
    def level(n: Tensor, below: Tensor) -> Tensor:
        m = a + 2 * n
        even = (n + 1) * (b - n - 1) * x / ((m + 2) * below)
        return 1 - (a + n) * (a + b + n) * x / (m * (m + 1 + even))

    front = sp.xlogy(a, x) + b * log_of_rest - np.log(a) - sp.betaln(a, b)
    return front - np.log(_from_the_bottom(level, x))


def _log_student(df: Tensor, t: Tensor) -> Tensor:
    ratio = df / t / t
    return _log_beta(df / 2, 0.5 + 0 * df, ratio / (1 + ratio), -np.log1p(ratio)) - math.log(2)


# By the name of the op.
FAR_TAILS: dict[str, Callable[..., Tensor]] = {
    "gammainc": _log_lower_gamma,
    "gammaincc": _log_upper_gamma,
    "betainc": lambda a, b, x: _log_beta(a, b, x, np.log1p(-x)),
    "betaincc": lambda a, b, x: _log_beta(b, a, 1 - x, np.log(x)),
    "stdtr": _log_student,
}
