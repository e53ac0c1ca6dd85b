"""The incomplete gamma and beta functions, differentiated under the integral sign.

The integral runs from x into the nearer tail, so nothing cancels and the tails keep their relative
accuracy. One integration by parts first keeps small shapes from the poles of gamma.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.symbolic.ops.partials.quadrature import falling_integrals
from gradsmith.symbolic.ops.partials.taylor import (
    Orders,
    Series,
    derivative_from,
    exponents_to,
    factorials,
    series_exp,
    series_product,
    series_sum,
)


def _stirling_error(a: np.ndarray) -> np.ndarray:
    """log(gamma(a + 1)) - (a log(a) - a), for a > 0."""
    import scipy.special

    large, small = np.maximum(a, 20), np.minimum(a, 20)
    r = (1 / large) ** 2
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / large
    direct = scipy.special.gammaln(small + 1) - small * (np.log(small) - 1)
    return np.where(a >= 20, 0.5 * np.log(2 * np.pi * large) + series, direct)


def _log_poisson(a: np.ndarray, x: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """log(x**a exp(-x) / gamma(a + 1)), where `excess` is x - a. No large terms cancel."""
    is_near = np.abs(excess) < 0.5 * a
    near = np.log1p(np.where(is_near, excess, 0) / a)
    return a * np.where(is_near, near, np.log(x) - np.log(a)) - excess - _stirling_error(a)


def log_gamma_term(a: np.ndarray, x: np.ndarray) -> np.ndarray:
    """log(x**a exp(-x) / gamma(a + 1)), for positive operands, which may be traced."""
    return _log_poisson(a, x, x - a)


def log_beta_term(a: np.ndarray, b: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """log(x**a y**b gamma(a + b + 1) / (gamma(a + 1) gamma(b + 1))), where y is 1 - x."""
    total, excess = a + b, x * b - y * a
    both = _log_poisson(a, x * total, excess) + _log_poisson(b, y * total, -excess)
    return both + _stirling_error(total)


def log_gamma_coefficient(power: int, a: np.ndarray) -> np.ndarray:
    """That of h**power in log(gamma(a + h))."""
    import scipy.special

    if power == 1:
        return scipy.special.psi(a)
    return (-1) ** power / power * scipy.special.zeta(power, a)


def _coefficient_change(power: int, a: np.ndarray, step: np.ndarray) -> np.ndarray:
    """How that changes from a to a + step. Over a short step, Gauss quadrature of its slope."""
    change = log_gamma_coefficient(power, a + step) - log_gamma_coefficient(power, a)
    is_short = step < 0.02 * a
    if is_short.any():
        inner, outer = np.sqrt(3 / 7 + np.array([-2, 2]) / 7 * np.sqrt(1.2))
        weights = 0.25 + np.array([-1, 1, 1, -1]) * np.sqrt(30) / 72
        nodes = 0.5 + 0.5 * np.array([-outer, -inner, inner, outer])
        slopes = log_gamma_coefficient(power + 1, a[is_short, None] + step[is_short, None] * nodes)
        change[is_short] = (power + 1) * step[is_short] * (slopes @ weights)
    return change


def _at_an_end(shape: np.ndarray, order: int) -> np.ndarray:
    """A derivative for a shape, of this order in x, where the function starts as x**shape."""
    return np.where(shape > order, 0.0, np.nan)


def gammainc_derivative(a: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    """Of gammainc(a, x), at least once for `a`."""
    in_a, in_x = orders
    a = np.where(a < 0, np.nan, np.maximum(a, 1e-300))
    score = np.log(x) - log_gamma_coefficient(1, a + 1)
    logarithm: Series = {(k, 0): -log_gamma_coefficient(k, a + 1) for k in range(2, in_a + 1)}
    size = log_gamma_term(a, x)
    if in_x:  # the density, at x (1 + h)
        orders, size = (in_a, in_x - 1), size - in_x * np.log(x)
        logarithm[1, 0] = score
        for k in range(1, in_x):
            logarithm[0, k] = a - x - 1 if k == 1 else (1 - a) * (-1) ** k / k
            logarithm[1, k] = -((-1) ** k) / k
        rest: Series = {(0, 0): a, (1, 0): 1.0}
    else:
        rest = _gamma_tail(a, x, score, in_a)
    series = series_product(series_exp(logarithm, orders), rest, orders)
    result = np.exp(size) * derivative_from(series, orders)
    is_flat = ((x == np.inf) & (a < np.inf)) | (np.exp(size) == 0)
    return np.where(x == 0, _at_an_end(a, in_x), np.where(is_flat, 0.0, result))


def _gamma_tail(a: np.ndarray, x: np.ndarray, score: np.ndarray, order: int) -> Series:
    """gammainc, or gammainc - 1, over the term: as a series in the change of `a`."""

    def integrand(
        s: np.ndarray, side: np.ndarray, shape: np.ndarray, x: np.ndarray, score: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | float]]:
        s = side * s  # the variable of integration is x exp(s)
        moved = score + s
        return shape * s - x * np.expm1(s), [moved**k if k else 1.0 for k in range(order + 1)]

    is_lower = x < a + 0.55
    side, shape = np.where(is_lower, -1.0, 1.0), a + is_lower
    scale = 1 / (np.abs(shape - x) + np.sqrt(x))
    moments = falling_integrals(integrand, (side, shape, x, score), scale)
    tail: Series = {}
    for k, moment in enumerate(moments):
        upper = -a * moment - k * moments[k - 1]
        tail[k, 0] = np.where(is_lower, score**k + x * moment, upper) / math.factorial(k)
    return tail


def betainc_derivative(a: np.ndarray, b: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    """Of betainc(a, b, x), at least once for a shape."""
    in_a, in_b, in_x = orders
    result = np.full(x.shape, np.nan)
    is_valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1)
    is_lower = x * (b + 1) <= (1 - x) * (a + 1)
    for at, p, q, t, rest, own, sign in (
        (is_valid & is_lower, a, b, x, 1 - x, orders, 1),
        (is_valid & ~is_lower, b, a, 1 - x, x, (in_b, in_a, in_x), -((-1) ** in_x)),
    ):
        if at.any():
            # For the other shape alone, it is proportional to a tiny one, whose tail is too long.
            shape = p[at] if own[0] else np.maximum(p[at], 1e-17 * np.minimum(q[at], 1))
            part = _lower_beta_derivative(shape, q[at], t[at], rest[at], own)
            result[at] = sign * (p[at] / shape) * part
    return result


def _lower_beta_derivative(
    a: np.ndarray, b: np.ndarray, x: np.ndarray, y: np.ndarray, orders: Orders
) -> np.ndarray:
    in_a, in_b, in_x = orders
    log_x, log_y = (np.where(t < 0.5, np.log(t), np.log1p(-u)) for t, u in ((x, y), (y, x)))
    logarithm: Series = {}
    for i, j in exponents_to((in_a, in_b))[1:]:
        if i and j:
            logarithm[i, j, 0] = math.comb(i + j, i) * log_gamma_coefficient(i + j, a + b + 1)
        else:
            own, other = (a, b) if i else (b, a)
            logarithm[i, j, 0] = _coefficient_change(i + j, own + 1, other)
    offsets = logarithm.pop((1, 0, 0), 0 * x), logarithm.pop((0, 1, 0), 0 * x)
    scores = log_x + offsets[0], log_y + offsets[1]
    size = log_beta_term(a, b, x, y)
    if in_x:  # the density, at x (1 + h)
        orders, size = (in_a, in_b, in_x - 1), size - in_x * log_x - log_y
        logarithm[1, 0, 0], logarithm[0, 1, 0] = scores
        for k in range(1, in_x):
            rise, fall = -((-1) ** k) / k, -((x / y) ** k) / k
            logarithm[0, 0, k] = (a - 1) * rise + (b - 1) * fall
            logarithm[1, 0, k], logarithm[0, 1, k] = rise, fall
        rest = _beta_ratio(a, b, orders, times_a=True)
    else:
        rest = _beta_tail(a, b, x, y, scores, offsets[1], orders)
    series = series_product(series_exp(logarithm, orders), rest, orders)
    return np.where(x == 0, _at_an_end(a, in_x), np.exp(size) * derivative_from(series, orders))


def _beta_ratio(a: np.ndarray, b: np.ndarray, orders: Orders, *, times_a: bool) -> Series:
    """b / (a + b), or a times that, with coefficients that do not cancel for unequal shapes."""
    total = a + b
    p, q = a / total, b / total
    ratio: Series = {}
    for i, j in exponents_to(orders[:2]):
        n = i + j
        if times_a and n > 1:
            terms = ((q * q, i - 2), (-2 * p * q, i - 1), (p * p, i))
            weight = sum(term * math.comb(n - 2, k) for term, k in terms if k >= 0)
            ratio[i, j, 0] = weight / (-total) ** (n - 1)
        elif times_a:
            ratio[i, j, 0] = q * q if i else p * p if j else a * q
        elif n:
            weight = q * math.comb(n - 1, j) - p * math.comb(n - 1, i)
            ratio[i, j, 0] = weight / (-total) ** n
        else:
            ratio[i, j, 0] = q
    return ratio


def _beta_tail(
    a: np.ndarray,
    b: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    scores: tuple[np.ndarray, np.ndarray],
    offset_b: np.ndarray,
    orders: Orders,
) -> Series:
    """betainc over the term, as a series in the changes of the shapes."""
    keys = exponents_to(orders)

    def integrand(
        s: np.ndarray, *columns: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray | float]]:
        """The logit of the variable of integration t lies s below that of x."""
        shape, b, side, nearer, odds, score_a, offset_b = columns
        common = np.log1p(nearer * np.expm1(side * s))
        fall = (side < 0) * -s - common  # log(t / x)
        rise = (side > 0) * s - common  # log((1 - t) / y)
        for_a = score_a + fall if orders[0] else 0.0
        for_b = offset_b - np.log1p(odds * np.exp(-s)) if orders[1] else 0.0
        factors = [for_a**i * for_b**j if i + j else 1.0 for i, j, _ in keys]
        return shape * fall + b * rise, factors

    # By parts, a derivative for b alone would be a difference of terms far larger than a small a.
    by_parts = orders[0] > 0
    shape = a + by_parts
    side, nearer = np.where(x < 0.9, -1.0, 1.0), np.where(x < 0.9, x, y)
    scale = 1 / (np.abs(shape * y - b * x) + np.sqrt((shape + b) * x * y))
    columns = shape, b, side, nearer, x / y, scores[0], offset_b
    moments = falling_integrals(integrand, columns, scale)
    tail: Series = {k: moment / factorials(k) for k, moment in zip(keys, moments, strict=True)}
    if not by_parts:
        return series_product(_beta_ratio(a, b, orders, times_a=True), tail, orders)
    term = series_exp({(1, 0, 0): scores[0], (0, 1, 0): scores[1]}, orders)
    return series_sum(
        series_product(_beta_ratio(a, b, orders, times_a=False), term, orders),
        series_product({(0, 0, 0): b * x, (0, 1, 0): x}, tail, orders),
    )
