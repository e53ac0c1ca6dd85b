"""VJPs of SciPy's special functions."""

from __future__ import annotations

import math

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.activations import gelu
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.ops.ufuncs import cos, exp, log, log1p, sign, sin
from gradsmith.symbolic.tracer.tensor import Tensor

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _of_order(op: Op, *orders: int) -> list[Example]:
    return [Example(lambda x: op(*map(np.int64, orders), x), "i")]


def _for_argument(cotangent: Tensor, request: Request) -> Cotangents:
    """The cotangents of a function whose last operand alone has a derivative in closed form."""
    if any(request.wanted[:-1]):
        raise MissingGradientError(
            "Bessel functions, gammainc, gammaincc and betainc have a gradient only for their last "
            "argument; put the others behind gs.stop_gradient, or use gs.custom_vjp"
        )
    return [*[None for _ in request.wanted[:-1]], cotangent]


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


@tried_on_each(_of_order(sp.zeta, 2))
@vjp_rule(sp.zeta)
def hurwitz_zeta_vjp(g: Tensor, out: Tensor, n: Tensor, x: Tensor) -> tuple[None, Tensor]:
    return None, -n * g * sp.zeta(n + 1, x)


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


def _power_and_log(x: Tensor, exponent: Tensor) -> Pair:
    """x**exponent as a factor and a logarithm. At 0, only the power has the right slopes."""
    is_zero = x == 0
    return ew.where(is_zero, x, 1) ** exponent, sp.xlogy(exponent, ew.where(is_zero, 1, x))


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    a = cast_to(a, x.dtype)
    factor, logarithm = _power_and_log(x, a - 1)
    return factor * exp(logarithm - x - sp.gammaln(a))


@tried_on_each(_of_order(sp.gammainc, 3))
@vjp_rule(sp.gammainc)
def gammainc_vjp(g: Tensor, out: Tensor, a: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(g * _gamma_density(a, x), request)


@tried_on_each(_of_order(sp.gammaincc, 3))
@vjp_rule(sp.gammaincc)
def gammaincc_vjp(g: Tensor, out: Tensor, a: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(-g * _gamma_density(a, x), request)


@tried_on_each(_of_order(sp.betainc, 2, 3))
@vjp_rule(sp.betainc)
def betainc_vjp(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, x: Tensor, *, request: Request
) -> Cotangents:
    (low, rise), is_one = _power_and_log(x, a - 1), x == 1
    high, fall = ew.where(is_one, 1 - x, 1) ** (b - 1), sp.xlog1py(b - 1, ew.where(is_one, 0, -x))
    density = low * high * exp(rise + fall - sp.betaln(a, b))
    return _for_argument(g * density, request)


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


def _erfcx_slope(x: Tensor) -> Tensor:
    """2 x erfcx(x) - 2 / sqrt(pi), which cancels for large x."""
    x = cast_to(x, np.result_type(x.dtype, float))
    # Where the asymptotic series is exact to rounding.
    is_far = (abs(x) > 50) & (ew.real(x) >= 0) if x.dtype.kind == "c" else x > 50
    near, small = ew.where(is_far, 0, x), 0.5 * (1 / ew.where(is_far, x, 1)) ** 2
    series: Tensor | int = 1
    for factor in (13, 11, 9, 7, 5, 3):
        series = 1 - factor * small * series
    return ew.where(is_far, -_ERF_SLOPE * small * series, 2 * near * sp.erfcx(near) - _ERF_SLOPE)


@vjp_rule(sp.erfcx)
def erfcx_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _erfcx_slope(x)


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


# ---- Bessel functions. Neighbouring orders give slopes that need no division by x.


@tried_on_each(_of_order(sp.jv, 2))
@vjp_rule(sp.jv)
def jv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(0.5 * g * (sp.jv(v - 1, x) - sp.jv(v + 1, x)), request)


@tried_on_each(_of_order(sp.yv, 2))
@vjp_rule(sp.yv)
def yv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(0.5 * g * (sp.yv(v - 1, x) - sp.yv(v + 1, x)), request)


@tried_on_each(_of_order(sp.iv, 2))
@vjp_rule(sp.iv)
def iv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(0.5 * g * (sp.iv(v - 1, x) + sp.iv(v + 1, x)), request)


@tried_on_each(_of_order(sp.kv, 2))
@vjp_rule(sp.kv)
def kv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(-0.5 * g * (sp.kv(v - 1, x) + sp.kv(v + 1, x)), request)


def _scaled_slope(v: Tensor | int, x: Tensor, out: Tensor, *, growing: bool) -> Tensor:
    """The slope of ive or kve. Its terms cancel for large x, where Hankel's series takes over."""
    v, x, out = (cast_to(value, float) for value in (v, x, out))
    is_far = abs(x) > 1e4 * (1 + v**2)
    near, far = ew.where(is_far, 1, x), ew.where(is_far, x, 1)
    op = sp.ive if growing else sp.kve
    mean = 0.5 * (op(v - 1, near) + op(v + 1, near))
    direct = mean - sign(near) * op(v, near) if growing else op(v, near) - mean
    small, weight = 1 / (abs(far) if growing else -far), (4 * v**2 - 1) / 8
    series = out / far * (-0.5 + weight * small * (1 + small * (1 - (weight - 3) / 2 * small)))
    return ew.where(is_far, series, direct)


@tried_on_each(_of_order(sp.ive, 2))
@vjp_rule(sp.ive)
def ive_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(g * _scaled_slope(v, x, out, growing=True), request)


@tried_on_each(_of_order(sp.kve, 2))
@vjp_rule(sp.kve)
def kve_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_argument(g * _scaled_slope(v, x, out, growing=False), request)


@vjp_rule(sp.j0)
def j0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.j1(x)


@vjp_rule(sp.j1)
def j1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return 0.5 * g * (sp.j0(x) - sp.jv(2, x))


@vjp_rule(sp.y0)
def y0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.y1(x)


@vjp_rule(sp.y1)
def y1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (sp.y0(x) - out / x)


@vjp_rule(sp.i0)
def i0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.i1(x)


@vjp_rule(sp.i1)
def i1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (0.5 * sp.i0(x) + 0.5 * sp.iv(2, x))


@vjp_rule(sp.k0)
def k0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.k1(x)


@vjp_rule(sp.k1)
def k1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * (sp.k0(x) + out / x)


@vjp_rule(sp.i0e)
def i0e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(0, x, out, growing=True)


@vjp_rule(sp.i1e)
def i1e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(1, x, out, growing=True)


@vjp_rule(sp.k0e)
def k0e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(0, x, out, growing=False)


@vjp_rule(sp.k1e)
def k1e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(1, x, out, growing=False)
