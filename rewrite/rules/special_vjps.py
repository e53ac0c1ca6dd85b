"""VJPs of the gamma, zeta and error functions, and of logarithms of probabilities."""

from __future__ import annotations

import math

import numpy as np

from gradsmith.rewrite.rule import Cotangents, Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.activations import gelu
from gradsmith.symbolic.ops.partial_derivatives import slope
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.ops.ufuncs import cos, exp, log, log1p, sin
from gradsmith.symbolic.tracer.tensor import Tensor

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


# ---- gamma and beta


@vjp_rule(sp.gamma)
def gamma_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * out * sp.psi(x)


@vjp_rule(sp.rgamma)
def rgamma_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """It is smooth at the poles of psi, so the left half goes through the reflection formula."""
    is_right = x > 0.5
    right, left = ew.where(is_right, x, 1), ew.where(is_right, 0, x)
    angle = math.pi * (left - 2 * np.rint(left / 2))
    reflected = sp.gamma(1 - left) * (cos(angle) - sin(angle) / math.pi * sp.psi(1 - left))
    return g * ew.where(is_right, -out * sp.psi(right), reflected)


@vjp_rule(sp.gammaln, sp.loggamma)
def gammaln_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.psi(x)


@vjp_rule(sp.psi)
def psi_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.zeta(2, x)


@tried_on(lambda x: sp.zeta(2, x), "i")
@tried_on(sp.zeta, (4,), (4,), dtype=float)
@vjp_rule(sp.zeta)
def hurwitz_zeta_vjp(g: Tensor, out: Tensor, s: Tensor, x: Tensor) -> Pair:
    return g * slope(sp.zeta, 0, s, x), -s * g * sp.zeta(s + 1, x)


@tried_on(sp.riemann_zeta, (6,), dtype=float)
@vjp_rule(sp.riemann_zeta)
def riemann_zeta_vjp(g: Tensor, out: Tensor, s: Tensor) -> Tensor:
    return g * slope(sp.riemann_zeta, 0, s)


@decomposition(sp.psi_difference)
def psi_difference_by_cases(x: Tensor, step: Tensor) -> Tensor:
    """Over a short step, two-point Gauss quadrature of the slope of psi."""
    x, step = cast_to(x, float), cast_to(step, float)
    is_short = (abs(step) < 2e-3 * x) & (x > 1e-100)
    start, half = ew.where(is_short, x, 1), 0.5 * ew.where(is_short, step, 0)
    left, right = (sp.zeta(2, start + half * (1 + side / math.sqrt(3))) for side in (-1, 1))
    return ew.where(is_short, half * (left + right), sp.psi(x + step) - sp.psi(x))


@vjp_rule(sp.poch)
def poch_vjp(g: Tensor, out: Tensor, x: Tensor, m: Tensor) -> Pair:
    return g * out * sp.psi_difference(x, m), g * out * sp.psi(x + m)


@vjp_rule(sp.betaln)
def betaln_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Pair:
    return -g * sp.psi_difference(a, b), -g * sp.psi_difference(b, a)


@vjp_rule(sp.beta)
def beta_vjp(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Pair:
    return -g * out * sp.psi_difference(a, b), -g * out * sp.psi_difference(b, a)


@vjp_rule(sp.binom)
def binom_vjp(g: Tensor, out: Tensor, n: Tensor, k: Tensor) -> Pair:
    rest = n - k + 1
    return g * out * sp.psi_difference(rest, k), g * out * (sp.psi(rest) - sp.psi(k + 1))


# ---- the error function and the normal distribution


@vjp_rule(sp.erf)
def erf_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return _ERF_SLOPE * g * exp(-(x**2))


@vjp_rule(sp.erfc)
def erfc_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -_ERF_SLOPE * g * exp(-(x**2))


@vjp_rule(sp.erfi)
def erfi_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return _ERF_SLOPE * g * exp(x**2)


def _asymptotic_slope(small: Tensor, terms: int) -> Tensor:
    """small - 3 small**2 + 15 small**3 - ..."""
    series: Tensor | int = 1
    for factor in range(2 * terms - 1, 1, -2):
        series = 1 - factor * small * series
    return small * series


def _erfcx_slope(x: Tensor) -> Tensor:
    """2 x erfcx(x) - 2 / sqrt(pi), which cancels for large x."""
    x = cast_to(x, np.result_type(x.dtype, float))
    # Where the asymptotic series is exact to rounding. A complex erfcx has fewer digits to lose.
    is_far, terms = ((abs(x) > 12) & (ew.real(x) >= 0), 12) if x.dtype.kind == "c" else (x > 50, 7)
    near, small = ew.where(is_far, 0, x), 0.5 * (1 / ew.where(is_far, x, 1)) ** 2
    far = -_ERF_SLOPE * _asymptotic_slope(small, terms)
    return ew.where(is_far, far, 2 * near * sp.erfcx(near) - _ERF_SLOPE)


@vjp_rule(sp.erfcx)
def erfcx_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _erfcx_slope(x)


@vjp_rule(sp.dawsn)
def dawsn_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """1 - 2 x out cancels far along the real axis."""
    x = cast_to(x, np.result_type(x.dtype, float))
    is_far = ew.real(x * x) > 144 if x.dtype.kind == "c" else abs(x) > 12
    near, small = ew.where(is_far, 0, x), -0.5 * (1 / ew.where(is_far, x, 1)) ** 2
    return g * ew.where(is_far, _asymptotic_slope(small, 12), 1 - 2 * near * sp.dawsn(near))


@tried_on(lambda x, s, y: sp.voigt_profile(5 * x, abs(s), abs(y)), (6,), (6,), (6,), dtype=float)
@vjp_rule(sp.voigt_profile)
def voigt_profile_vjp(g: Tensor, out: Tensor, *operands: Tensor) -> Cotangents:
    return [g * slope(sp.voigt_profile, i, *operands) for i in range(3)]


@tried_on(sp.owens_t, (6,), (6,), dtype=float)
@vjp_rule(sp.owens_t)
def owens_t_vjp(g: Tensor, out: Tensor, h: Tensor, a: Tensor) -> Pair:
    density, product = _NORMAL_PEAK * exp(-0.5 * h**2), h * a * math.sqrt(0.5)
    return (
        -0.5 * g * density * sp.erf(product),
        _NORMAL_PEAK * g * density * exp(-(product**2)) / (1 + a**2),
    )


@vjp_rule(sp.erfinv)
def erfinv_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / _ERF_SLOPE * exp(out**2)


@vjp_rule(sp.erfcinv)
def erfcinv_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g / _ERF_SLOPE * exp(out**2)


@vjp_rule(sp.ndtr)
def ndtr_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return _NORMAL_PEAK * g * exp(-0.5 * x**2)


@vjp_rule(sp.ndtri)
def ndtri_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / _NORMAL_PEAK * exp(0.5 * out**2)


@vjp_rule(sp.ndtri_exp)
def ndtri_exp_vjp(g: Tensor, out: Tensor, y: Tensor) -> Tensor:
    return g / sp.log_ndtr_grad(out)


@vjp_rule(sp.log_ndtr)
def log_ndtr_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.log_ndtr_grad(x)


@vjp_rule(sp.log_ndtr_grad)
def log_ndtr_grad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """x + out cancels in the lower tail, where it equals a multiple of the slope of erfcx."""
    is_low = x < 0
    low = _erfcx_slope(ew.where(is_low, x, 0) * -math.sqrt(0.5)) * (-1 / _ERF_SLOPE) * out
    return -g * out * ew.where(is_low, low, x + out)


@decomposition(sp.log_ndtr_grad, keeps_derivatives=False)
def log_ndtr_grad_by_erfcx(x: Tensor) -> Tensor:
    return 2 * _NORMAL_PEAK / sp.erfcx(-math.sqrt(0.5) * x)


@decomposition(gelu)
def gelu_is_gated(x: Tensor) -> Tensor:
    return x * sp.ndtr(x)


# ---- logarithms of probabilities, in which a weight of zero discards its term


@vjp_rule(sp.logit)
def logit_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / (x * (1 - x))


@vjp_rule(sp.xlogy, discards=True)
def xlogy_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g * log(y), g * ew.masked_divide(x, y)


@vjp_rule(sp.xlog1py, discards=True)
def xlog1py_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g * log1p(y), g * ew.masked_divide(x, 1 + y)


@vjp_rule(sp.entr)
def entr_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * (log(x) + 1)


@vjp_rule(sp.rel_entr, discards=True)
def rel_entr_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g * (log(x) - log(y) + 1), -g * ew.masked_divide(x, y)
