"""Formulas for private methods of continuous distributions, where SciPy's own will not serve.

Its code may be compiled, pick out elements, or have the right value and the wrong slope at a
point that it treats apart, such as a shape of 0.
"""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.scipy_api.distributions.logarithms import (
    exp_of,
    log_difference,
    quiet_log,
)
from gradsmith.symbolic.scipy_api.distributions.methods import is_always, logarithm_of, open_support
from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, replaces
from gradsmith.symbolic.tracer.registry import not_supported
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _normal_logpdf(x: Tensor) -> Tensor:
    return -0.5 * x**2 - _LOG_ROOT_TWO_PI


def _exponential_of(method: str) -> Function:
    return lambda form, *operands: np.exp(getattr(form, method)(*operands))


def _complement_of(method: str) -> Function:
    return lambda form, *operands: -np.expm1(getattr(form, method)(*operands))


replaces("norm._pdf", "t._pdf", "vonmises._pdf")(_exponential_of("logpdf"))
replaces("skewnorm._pdf", "pearson3._pdf", "ncx2._pdf")(_exponential_of("logpdf"))
replaces("genpareto._sf")(_exponential_of("logsf"))
replaces("genpareto._cdf")(_complement_of("logsf"))
replaces("burr._sf", "kappa4._sf", "dpareto_lognorm._sf")(_complement_of("logcdf"))
replaces("burr._logsf", "dpareto_lognorm._logsf")(logarithm_of("sf"))
replaces("burr12._logcdf", "truncweibull_min._logcdf")(logarithm_of("cdf"))
replaces("truncweibull_min._logsf")(logarithm_of("sf"))


# ---- compiled, or slow as SciPy has them


@replaces("beta._pdf")
def beta_pdf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return exp_of(form.logpdf(x, a, b), form.by_scipy("pdf", x, a, b))


@replaces("beta._cdf")
def beta_cdf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return sp.betainc(a, b, x)


@replaces("beta._sf")
def beta_sf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return special.betaincc(a, b, x)


@replaces("beta._ppf")
def beta_ppf(form: StandardForm, q: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return special.betaincinv(a, b, q)


@replaces("t._logpdf")
def t_logpdf(form: StandardForm, x: Tensor, df: Tensor) -> Tensor:
    is_normal = df == np.inf
    df = where(is_normal, 1, df)
    peak = np.log(sp.poch(0.5 * df, 0.5)) - 0.5 * np.log(math.pi * df)
    density = peak - 0.5 * (df + 1) * np.log1p(x**2 / df)
    return density if is_always(is_normal, False) else where(is_normal, _normal_logpdf(x), density)


@replaces("cauchy._ppf")
def cauchy_ppf(form: StandardForm, q: Tensor) -> Tensor:
    is_central = abs(q - 0.5) < 0.25
    outer = -1 / np.tan(math.pi * where(q < 0.5, q, q - 1))
    return where(is_central, np.tan(math.pi * (q - 0.5)), outer)


replaces("cauchy._isf")(lambda form, q: -form.ppf(q))


@replaces("cosine._cdf")
def cosine_cdf(form: StandardForm, x: Tensor) -> Tensor:
    return with_value(form.by_scipy("cdf", x), (math.pi + x + np.sin(x)) / (2 * math.pi))


@replaces("cosine._sf", "semicircular._sf")
def mirrored_cdf(form: StandardForm, x: Tensor) -> Tensor:
    return form.cdf(-x)


@replaces("skewcauchy._cdf")
def skewcauchy_cdf(form: StandardForm, x: Tensor, a: Tensor) -> Tensor:
    width = where(x <= 0, 1 - a, 1 + a)
    tail = width / math.pi * np.arctan2(width, where(x <= 0, -x, x))
    return where(x <= 0, tail, 1 - tail)


@replaces("kappa3._sf")
def kappa3_sf(form: StandardForm, x: Tensor, a: Tensor) -> Tensor:
    return -np.expm1(-np.log1p(a * x**-a) / a)


@replaces("mielke._sf")
def mielke_sf(form: StandardForm, x: Tensor, k: Tensor, s: Tensor) -> Tensor:
    return -np.expm1(-k / s * np.log1p(x**-s))


@replaces("ncx2._logpdf")
def ncx2_logpdf(form: StandardForm, x: Tensor, df: Tensor, nc: Tensor) -> Tensor:
    """The central density times 0F1, whose series takes over from Bessel's function near 0."""
    half, u = 0.5 * df, 0.25 * nc * x
    is_small = u < 1e-2
    small, root = where(is_small, u, 0), np.sqrt(where(is_small, 1, u))
    series: Tensor | float = 0
    for n in range(6, 0, -1):
        series = small / (n * (half + n - 1)) * (1 + series)
    large = quiet_log(sp.ive(half - 1, 2 * root)) + 2 * root - (half - 1) * np.log(root)
    growth = where(is_small, np.log1p(series) - sp.gammaln(half), large)
    return sp.xlogy(half - 1, x) - 0.5 * (x + nc) - half * math.log(2) + growth


@replaces("ncx2._support_mask")
def ncx2_support(form: StandardForm, x: Tensor, df: Tensor, nc: Tensor) -> Tensor:
    return (x < np.inf) & ((x > 0) | ((x == 0) & (nc == 0)))


replaces("geninvgauss._cdf")(lambda form, *operands: form.cdfvec(*operands))
replaces("norminvgauss._sf")(lambda form, x, a, b: form.cdf(-x, a, -b))
replaces("norminvgauss._isf")(lambda form, q, a, b: -form.ppf(q, a, -b))
replaces("ncf._support_mask")(open_support)


@replaces("geninvgauss._logpdf")
def geninvgauss_logpdf(form: StandardForm, x: Tensor, p: Tensor, b: Tensor) -> Tensor:
    is_zero = x == 0
    x = where(is_zero, 1, x)
    density = (p - 1) * np.log(x) - 0.5 * b * (x - 1) ** 2 / x - np.log(2 * sp.kve(p, b))
    return where(is_zero, -np.inf, density)


@replaces("genhyperbolic._logpdf")
def genhyperbolic_logpdf(form: StandardForm, x: Tensor, p: Tensor, a: Tensor, b: Tensor) -> Tensor:
    rate, radius = np.sqrt((a - b) * (a + b)), np.hypot(1, x)
    peak = p * np.log(rate) + rate - np.log(sp.kve(p, rate)) - _LOG_ROOT_TWO_PI
    bessel = np.log(sp.kve(p - 0.5, a * radius)) - a * radius
    return peak + bessel + (p - 0.5) * np.log(radius / a) + b * x


replaces("genhyperbolic._pdf")(_exponential_of("logpdf"))


# ---- smooth at 0, where SciPy's `abs` or `sign` has a kink


@replaces("cauchy._logpdf")
def cauchy_logpdf(form: StandardForm, x: Tensor) -> Tensor:
    return -math.log(math.pi) - 2 * np.log(np.hypot(1, x))


@replaces("logistic._logpdf")
def logistic_logpdf(form: StandardForm, x: Tensor) -> Tensor:
    return -act.softplus(x) - act.softplus(-x)


@replaces("genlogistic._logpdf")
def genlogistic_logpdf(form: StandardForm, x: Tensor, c: Tensor) -> Tensor:
    return np.log(c) - act.softplus(x) - c * act.softplus(-x)


def _scaled_i0(x: Tensor) -> Tensor:
    """`i0e` of what is not negative, with the slope from the right at 0."""
    small = where(x < 1, x, 0)
    return where(x < 1, sp.i0(small) * np.exp(-small), sp.i0e(x))


@replaces("rice._pdf")
def rice_pdf(form: StandardForm, x: Tensor, b: Tensor) -> Tensor:
    return x * np.exp(-0.5 * (x - b) ** 2) * _scaled_i0(x * b)


@replaces("vonmises._logpdf")
def vonmises_logpdf(form: StandardForm, x: Tensor, kappa: Tensor) -> Tensor:
    return -2 * kappa * np.sin(0.5 * x) ** 2 - np.log(2 * math.pi * _scaled_i0(kappa))


@replaces("laplace._cdf")
def laplace_cdf(form: StandardForm, x: Tensor) -> Tensor:
    tail = 0.5 * np.exp(where(x > 0, -x, x))
    return where(x > 0, 1 - tail, tail)


def _symmetric(family: str, two_tails: Function) -> None:
    """`two_tails(size, shape)` is the probability of being farther than `size` from 0."""

    @replaces(f"{family}._cdf")
    def cdf(form: StandardForm, x: Tensor, shape: Tensor) -> Tensor:
        tail = 0.5 * two_tails(where(x == 0, 1, abs(x)), shape)
        peak = form.pdf(where(x == 0, 0.0, 1.0), shape)
        middle = 0.5 + where(x == 0, x, 0) * where(np.isinf(peak), np.finfo(float).max, peak)
        return where(x < 0, tail, where(x == 0, middle, 1 - tail))

    replaces(f"{family}._sf")(lambda form, x, shape: form.cdf(-x, shape))


_symmetric("gennorm", lambda size, beta: sp.gammaincc(1 / beta, size**beta))
_symmetric("dgamma", lambda size, a: sp.gammaincc(a, size))
_symmetric("dweibull", lambda size, c: np.exp(-(size**c)))


# ---- smooth in a shape at 0, where SciPy changes to the limit


def _log1p_over(c: Tensor, x: Tensor) -> Tensor:
    """log1p(c * x) / c. Its slope in `c` cancels near 0, where the series takes over."""
    u = where((c == 0) & np.isinf(x), 0, x) * c
    is_small = abs(u) < 1e-2
    small = where(is_small, u, 0)
    series: Tensor | float = 0
    for n in range(10, 0, -1):
        series = 1 / n - small * series
    large = sp.xlog1py(1, where(is_small, 1, u)) / where(is_small, 1, c)
    return where(is_small, x * series, large)


def _expm1_over(c: Tensor, x: Tensor) -> Tensor:
    return x * special.exprel(c * x)


def _times(weight: Tensor, logarithm: Tensor) -> Tensor:
    """The logarithm of a power, which is 0 for the power 0 at the end of a support too."""
    return weight * where((weight == 0) & np.isinf(logarithm), 0, logarithm)


@replaces("genpareto._logsf")
def genpareto_logsf(form: StandardForm, x: Tensor, c: Tensor) -> Tensor:
    return -_log1p_over(c, x)


@replaces("genpareto._logpdf")
def genpareto_logpdf(form: StandardForm, x: Tensor, c: Tensor) -> Tensor:
    return -_times(1 + c, _log1p_over(c, x))


@replaces("genextreme._loglogcdf")
def genextreme_loglogcdf(form: StandardForm, x: Tensor, c: Tensor) -> Tensor:
    return _log1p_over(c, -x)


@replaces("genextreme._logpdf")
def genextreme_logpdf(form: StandardForm, x: Tensor, c: Tensor) -> Tensor:
    y = _log1p_over(c, -x)
    is_zero = np.isinf(y) & ~((c == 1) & (y < 0))
    y = where(is_zero, 0, y)
    return where(is_zero, -np.inf, _times(1 - c, y) - np.exp(y))


@replaces("genextreme._ppf")
def genextreme_ppf(form: StandardForm, q: Tensor, c: Tensor) -> Tensor:
    return -_expm1_over(c, np.log(-np.log(q)))


@replaces("genextreme._isf")
def genextreme_isf(form: StandardForm, q: Tensor, c: Tensor) -> Tensor:
    return -_expm1_over(c, np.log(-np.log1p(-q)))


@replaces("kappa4._get_support")
def kappa4_support(form: StandardForm, h: Operand, k: Operand) -> tuple[Tensor, Tensor]:
    h, k = cast_to(h, float), cast_to(k, float)
    pole = 1 / where(k == 0, 1, k)
    bounded = -_expm1_over(k, -np.log(where(h > 0, h, 1)))
    return where(h > 0, bounded, where(k < 0, pole, -np.inf)), where(k > 0, pole, np.inf)


@replaces("kappa4._logcdf")
def kappa4_logcdf(form: StandardForm, x: Tensor, h: Tensor, k: Tensor) -> Tensor:
    return _log1p_over(h, -np.exp(_log1p_over(k, -x)))


@replaces("kappa4._logpdf")
def kappa4_logpdf(form: StandardForm, x: Tensor, h: Tensor, k: Tensor) -> Tensor:
    return _times(1 - k, _log1p_over(k, -x)) + _times(1 - h, kappa4_logcdf(form, x, h, k))


@replaces("kappa4._ppf")
def kappa4_ppf(form: StandardForm, q: Tensor, h: Tensor, k: Tensor) -> Tensor:
    return -_expm1_over(k, np.log(-_expm1_over(h, np.log(q))))


@replaces("skewnorm._logpdf")
def skewnorm_logpdf(form: StandardForm, x: Tensor, a: Tensor) -> Tensor:
    return math.log(2) + _normal_logpdf(x) + sp.log_ndtr(a * where((a == 0) & np.isinf(x), 0, x))


@replaces("skewnorm._cdf")
def skewnorm_cdf(form: StandardForm, x: Tensor, a: Tensor) -> Tensor:
    """Where Owen's T would cancel, the rest of its integral is taken by Gauss-Laguerre."""
    is_far = (x < 0) & (abs(a * x) > 2)
    far, slant = where(is_far, x, -2), where(is_far, a, 1)
    nodes, weights = np.polynomial.laguerre.laggauss(40)
    squares = slant[..., None] ** 2 + 2 * nodes / far[..., None] ** 2
    integral = (weights / ((1 + squares) * np.sqrt(squares))).sum(axis=-1) / (math.pi * far**2)
    thin = np.exp(np.log(integral) - 0.5 * far**2 * (1 + slant**2))
    near = sp.ndtr(x) - 2 * special.owens_t(x, a)
    return where(is_far, where(a > 0, thin, 2 * sp.ndtr(far) - thin), near)


@replaces("pearson3._logpdf")
def pearson3_logpdf(form: StandardForm, x: Tensor, skew: Tensor) -> Tensor:
    """A gamma density with Stirling's formula taken out, so that it is smooth at no skew."""
    c = 0.5 * skew
    is_outside = np.isinf(x) | (c * where(np.isinf(x), 0, x) < -1)
    x = where(is_outside, 0, x)
    is_small = abs(c * x) < 0.02
    small, u, wide = where(is_small, c * x, 0), where(is_small, 1, c * x), where(is_small, 1, c)
    series: Tensor | float = 0
    for n in range(12, 1, -1):
        series = 1 / n - small * series
    direct = sp.xlog1py(wide**-2 - 1, u) - u / wide**2
    kernel = where(is_small, -(x**2) * series - np.log1p(small), direct)
    is_mild = abs(c) < 0.2
    mild, shape = where(is_mild, c, 0) ** 2, where(is_mild, 1, c) ** -2
    stirling = mild * np.polyval([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], mild**2)
    exact = sp.gammaln(shape) - (shape - 0.5) * np.log(shape) + shape - _LOG_ROOT_TWO_PI
    return where(is_outside, -np.inf, kernel - where(is_mild, stirling, exact) - _LOG_ROOT_TWO_PI)


@replaces("pearson3._cdf")
def pearson3_cdf(form: StandardForm, x: Tensor, skew: Tensor) -> Tensor:
    """Near no skew it is Edgeworth's series, which SciPy cuts to its first term."""
    is_mild = abs(skew) < 1e-4
    s, c = where(is_mild, skew, 0), 0.5 * where(is_mild, 1, skew)
    bend = s / 6 * (x**2 - 1) + s**2 * x * ((x**2 - 3) / 16 + (x**4 - 10 * x**2 + 15) / 72)
    mild = sp.ndtr(x) - np.exp(_normal_logpdf(x)) * bend
    is_outside = c * x <= -1
    shape, y = c**-2, where(is_outside, 1, (1 + c * x) / c**2)
    skewed = where(c > 0, sp.gammainc(shape, y), sp.gammaincc(shape, y))
    return where(is_mild, mild, where(is_outside, 1.0 * (c < 0), skewed))


@replaces("pearson3._sf", "skewcauchy._sf")
def sf_by_opposite_skew(form: StandardForm, x: Tensor, skew: Tensor) -> Tensor:
    return form.cdf(-x, -skew)


# ---- the truncated normal


def _log_normal_mass(a: Tensor, b: Tensor) -> Tensor:
    """Between `a` and `b`, mirrored into the lower tail, where `log_ndtr` is accurate."""
    is_high = a > -b
    low, high = where(is_high, -b, a), where(is_high, -a, b)
    is_open, is_whole = low == -np.inf, high == np.inf
    lower = where(is_open, -np.inf, sp.log_ndtr(where(is_open, 0, low)))
    return log_difference(where(is_whole, 0, sp.log_ndtr(where(is_whole, 0, high))), lower)


@replaces("truncnorm._logpdf")
def truncnorm_logpdf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _normal_logpdf(x) - _log_normal_mass(a, b)


@replaces("truncnorm._stats")
def truncnorm_stats(
    form: StandardForm, a: Tensor, b: Tensor, moments: str = "mv"
) -> tuple[Tensor | None, ...]:
    mass = _log_normal_mass(a, b)
    low, high = (where(np.isinf(end), 0, end) for end in (a, b))
    at_low = where(np.isinf(a), 0, np.exp(_normal_logpdf(low) - where(np.isinf(a), 0, mass)))
    at_high = where(np.isinf(b), 0, np.exp(_normal_logpdf(high) - where(np.isinf(b), 0, mass)))
    mean = at_low - at_high
    return mean, 1 + (low - mean) * at_low - (high - mean) * at_high, None, None


@replaces("truncnorm._logcdf")
def truncnorm_logcdf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """By the odds, which are accurate on both sides."""
    return -act.softplus(_log_normal_mass(x, b) - _log_normal_mass(a, x))


@replaces("truncnorm._logsf")
def truncnorm_logsf(form: StandardForm, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return -act.softplus(_log_normal_mass(a, x) - _log_normal_mass(x, b))


@replaces("kstwo._pdf", "kstwo._cdf", "kstwo._sf", "nct._pdf")
def refuse(form: StandardForm, *operands: Tensor) -> None:
    """Tracing these fails in a way that depends on SciPy's version, and says little."""
    raise TraceError(not_supported(f"scipy.stats.{form.distribution.name}"))
