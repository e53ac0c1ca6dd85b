"""VJPs of the incomplete gamma and beta functions, Student's distribution, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.rule import Cotangents, Pair, VjpRule, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.partial_derivatives import partial_derivative, slope
from gradsmith.symbolic.ops.partials.incomplete import log_beta_term, log_gamma_term
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.ops.ufuncs import exp, log, log1p, sign, sqrt
from gradsmith.symbolic.tracer.tensor import Tensor

_LARGE_SHAPE = 1000  # beyond it, the terms of a log density cancel to worse than 1e-12


def _tried(op: Elementwise, count: int) -> Callable[[VjpRule], VjpRule]:
    return tried_on_each([Example(op, *[(4,)] * count, dtype=kind) for kind in (float, np.float32)])


def _in_double(*operands: Tensor) -> list[Tensor]:
    return [cast_to(x, float) for x in operands]


def _power_and_log(x: Tensor, exponent: Tensor) -> Pair:
    """x**exponent as a factor and a logarithm. At 0, only the power has the right slopes."""
    is_zero = x == 0
    return ew.where(is_zero, x, 1) ** exponent, sp.xlogy(exponent, ew.where(is_zero, 1, x))


def _sharpened(plain: Tensor, applies: Tensor, accurate: Tensor) -> Tensor:
    """A log density with its value from Stirling's series. Its slopes do not cancel as it does."""
    return with_value(ew.where(applies, accurate, plain), plain)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    a, x = _in_double(a, x)
    is_infinite = x == np.inf
    x = ew.where(is_infinite, 1, x)
    factor, logarithm = _power_and_log(x, a - 1)
    large, inside = ew.maximum(a, _LARGE_SHAPE), ew.where(x > 0, x, 1)
    accurate = log_gamma_term(large, inside) + log(large) - log(inside)
    logarithm = _sharpened(logarithm - x - sp.gammaln(a), (a > _LARGE_SHAPE) & (x > 0), accurate)
    return ew.where(is_infinite, 0, factor * exp(logarithm))


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    a, b, x = _in_double(a, b, x)
    (low, rise), is_one = _power_and_log(x, a - 1), x == 1
    high, fall = ew.where(is_one, 1 - x, 1) ** (b - 1), sp.xlog1py(b - 1, ew.where(is_one, 0, -x))
    is_large, is_inside = a + b > _LARGE_SHAPE, (x > 0) & (x < 1)
    p, q, t = ew.where(is_large, a, 1), ew.where(is_large, b, 1), ew.where(is_inside, x, 0.5)
    accurate = log_beta_term(p, q, t, 1 - t) + log(p * q / (p + q)) - log(t * (1 - t))
    logarithm = _sharpened(rise + fall - sp.betaln(a, b), is_large & is_inside, accurate)
    return low * high * exp(logarithm)


@_tried(sp.gammainc, 2)
@vjp_rule(sp.gammainc)
def gammainc_vjp(g: Tensor, out: Tensor, a: Tensor, x: Tensor) -> Pair:
    return g * slope(sp.gammainc, 0, a, x), g * _gamma_density(a, x)


@_tried(sp.gammaincc, 2)
@vjp_rule(sp.gammaincc)
def gammaincc_vjp(g: Tensor, out: Tensor, a: Tensor, x: Tensor) -> Pair:
    return -g * slope(sp.gammainc, 0, a, x), -g * _gamma_density(a, x)


def _beta_slopes(a: Tensor, b: Tensor, x: Tensor) -> list[Tensor]:
    return [slope(sp.betainc, 0, a, b, x), slope(sp.betainc, 1, a, b, x), _beta_density(a, b, x)]


@_tried(sp.betainc, 3)
@vjp_rule(sp.betainc)
def betainc_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Cotangents:
    return [g * part for part in _beta_slopes(a, b, x)]


@_tried(sp.betaincc, 3)
@vjp_rule(sp.betaincc)
def betaincc_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Cotangents:
    return [-g * part for part in _beta_slopes(a, b, x)]


def _student_peak(df: Tensor) -> Pair:
    """The density at 0 and the slope of its logarithm, which for large df need a series."""
    is_large = df > 100
    small, r = ew.where(is_large, 1, df), 1 / ew.where(is_large, df, 100)
    logarithm = -r * (1 / 4 - r**2 * (1 / 24 - r**2 * (1 / 20 - r**2 * (17 / 112))))
    score = r**2 * (1 / 4 - r**2 * (1 / 8 - r**2 * (1 / 4 - r**2 * (17 / 16))))
    peak = ew.where(is_large, exp(logarithm), sp.poch(small / 2, 0.5) * sqrt(2 / small))
    plain = 0.5 * (sp.psi_difference(small / 2, 0.5) - 1 / small)
    return peak / math.sqrt(2 * math.pi), ew.where(is_large, score, plain)


def _student_slopes(df: Tensor, t: Tensor) -> Pair:
    """The distribution depends on df through t / sqrt(df), and as a shape of betainc."""
    df, t = _in_double(df, t)
    df, t = ew.minimum(df, 1e100), ew.where(abs(t) > 1e150, 1e150 * sign(t), t)
    ratio, (peak, score) = t * t / df, _student_peak(df)
    density = peak * exp(-0.5 * (df + 1) * log1p(ratio))
    # At t = 0 betainc has a square root, so a series stands in.
    is_central = ratio * (df + 1) < 1e-7
    central = t * peak * (score + ew.where(is_central, ratio, 0) / 6 * (1 / df - score * (df + 1)))
    # Of x and 1 - x, only the smaller can be given accurately.
    is_inner, ratio = ratio < 1, ew.where(is_central, 1, ratio)
    inner = slope(sp.betainc, 1, 0.5, df / 2, ew.where(is_inner, ratio / (1 + ratio), 0.5))
    outer = slope(sp.betainc, 0, df / 2, 0.5, ew.where(is_inner, 0.5, 1 / (1 + ratio)))
    others = sign(t) / 4 * ew.where(is_inner, inner, -outer) - t * density / (2 * df)
    return ew.where(is_central, central, others), density


@tried_on(sp.stdtr, (4,), (4,), dtype=float)
@vjp_rule(sp.stdtr)
def stdtr_vjp(g: Tensor, out: Tensor, df: Tensor, t: Tensor) -> Cotangents:
    return [g * part for part in _student_slopes(df, t)]


# ---- inverses, by the implicit function theorem


def _inverted(g: Tensor, *slopes: Tensor, direction: int = 1) -> Cotangents:
    """From those of the rising function at the root. At an end, the root does not move."""
    *for_shapes, density = slopes
    return [*[-g * ew.masked_divide(part, density) for part in for_shapes], direction * g / density]


@tried_on(sp.gammaincinv, (4,), (4,), dtype=float)
@vjp_rule(sp.gammaincinv)
def gammaincinv_vjp(g: Tensor, out: Tensor, a: Tensor, p: Tensor) -> Cotangents:
    return _inverted(g, slope(sp.gammainc, 0, a, out), _gamma_density(a, out))


@tried_on(sp.gammainccinv, (4,), (4,), dtype=float)
@vjp_rule(sp.gammainccinv)
def gammainccinv_vjp(g: Tensor, out: Tensor, a: Tensor, q: Tensor) -> Cotangents:
    return _inverted(g, slope(sp.gammainc, 0, a, out), _gamma_density(a, out), direction=-1)


def _beta_slopes_at_root(
    mirrored: Elementwise, a: Tensor, b: Tensor, p: Tensor, x: Tensor
) -> list[Tensor]:
    """Near 1 the root has lost the digits of 1 - x, which the `mirrored` inverse gives."""
    is_high = x > 0.99
    x = ew.where(is_high, mirrored(b, a, ew.where(is_high, p, 0.5)), x)
    first, second, density = _beta_slopes(ew.where(is_high, b, a), ew.where(is_high, a, b), x)
    return [ew.where(is_high, -second, first), ew.where(is_high, -first, second), density]


@tried_on(sp.betaincinv, (4,), (4,), (4,), dtype=float)
@vjp_rule(sp.betaincinv)
def betaincinv_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor, p: Tensor) -> Cotangents:
    return _inverted(g, *_beta_slopes_at_root(sp.betainccinv, a, b, p, out))


@tried_on(sp.betainccinv, (4,), (4,), (4,), dtype=float)
@vjp_rule(sp.betainccinv)
def betainccinv_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor, q: Tensor) -> Cotangents:
    return _inverted(g, *_beta_slopes_at_root(sp.betaincinv, a, b, q, out), direction=-1)


@tried_on(sp.stdtrit, (4,), (4,), dtype=float)
@vjp_rule(sp.stdtrit)
def stdtrit_vjp(g: Tensor, out: Tensor, df: Tensor, p: Tensor) -> Cotangents:
    return _inverted(g, *_student_slopes(df, out))


# ---- the derivatives that kernels compute


def _differentiated_once(op: Elementwise, count: int, position: int = 0) -> Example:
    return Example(lambda *x: slope(op, position, *x), *[(3,)] * count, dtype=float)


@tried_on_each(
    [
        _differentiated_once(sp.gammainc, 2),
        _differentiated_once(sp.betainc, 3, 1),
        *[_differentiated_once(op, 2) for op in (sp.yv, sp.ive, sp.kv, sp.zeta)],
        *[_differentiated_once(op, 3, 1) for op in (sp.voigt_profile, sp.elliprg)],
        _differentiated_once(sp.ellipeinc, 2, 1),
    ]
)
@vjp_rule(partial_derivative)
def partial_derivative_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, of: Function, orders: tuple[int, ...]
) -> Cotangents:
    raised = [(*orders[:i], order + 1, *orders[i + 1 :]) for i, order in enumerate(orders)]
    return [g * partial_derivative(*operands, of=of, orders=higher) for higher in raised]
