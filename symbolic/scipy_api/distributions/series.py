"""Distributions whose probabilities are sums with a number of terms that depends on the data."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to, stop_gradient
from gradsmith.symbolic.scipy_api.distributions.logarithms import exp_of
from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, replaces
from gradsmith.symbolic.tracer.registry import call_function
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

Term = Callable[..., Tensor]


def _offsets(steps: Tensor) -> Tensor:
    """From 0 to the most steps, along a first axis."""
    count = cast_to(np.max(where(np.isfinite(steps), steps, 0), initial=0), np.int64) + 1
    return call_function(np.arange, [count], {})[(..., *[None] * steps.ndim)]


def sum_between(first: Operand, last: Operand, term: Term, *operands: Operand) -> Tensor:
    """The sum of `term(j, *operands)` over `j`, between bounds that differ by element."""
    shape = broadcast_shapes(*[as_tensor(x)._type.shape for x in (first, last, *operands)])
    first, last = (stop_gradient(cast_to(bound, float)) for bound in (first, last))
    steps = broadcast_to(last - first, shape)
    offsets = _offsets(steps)
    is_term = ~(offsets > steps)
    return where(is_term, term(first + where(is_term, offsets, 0), *operands), 0).sum(axis=0)


def _poisson_mixture(mean: Tensor, peak: Tensor, part: Term, *operands: Operand) -> Tensor:
    """The mean of `part(j, *operands)` for a Poisson `j`. Its largest term is near `peak`."""

    def term(j: Tensor, mean: Tensor, *operands: Tensor) -> Tensor:
        return exp_of(sp.xlogy(j, mean) - mean - sp.gammaln(j + 1)) * part(j, *operands)

    peak = stop_gradient(peak)
    reach = 9 * np.sqrt(peak) + 20
    return sum_between(np.floor(np.maximum(peak - reach, 0)), peak + reach, term, mean, *operands)


def _positive_root(linear: Tensor, constant: Tensor) -> Tensor:
    """Of j**2 + linear * j = constant, which is where one term equals the one before."""
    return 0.5 * (np.sqrt(linear**2 + 4 * constant) - linear)


def _gamma_mixture(x: Tensor, a: Operand, mean: Tensor, is_upper: bool) -> Tensor:
    peak = (np.maximum if is_upper else np.minimum)(_positive_root(as_tensor(a), mean * x), mean)
    tail = sp.gammaincc if is_upper else sp.gammainc
    return _poisson_mixture(mean, peak, lambda j, a, x: tail(a + j, x), a, x)


def _beta_mixture(method: str, x: Tensor, dfn: Tensor, dfd: Tensor, nc: Tensor) -> Tensor:
    def part(j: Tensor, a: Tensor, b: Tensor, odds: Tensor) -> Tensor:
        if method == "pdf":
            power = sp.xlogy(a + j - 1, odds) - (a + b + j) * np.log1p(odds)
            return a / b * exp_of(power - sp.betaln(a + j, b))
        if method == "cdf":
            return sp.betainc(a + j, b, odds / (1 + odds))
        return sp.betainc(b, a + j, 1 / (1 + odds))

    a, b, mean, odds = dfn / 2, dfd / 2, nc / 2, dfn / dfd * x
    share = mean * (1 - 1 / (1 + odds))
    peak = _positive_root(a - share, share * (a + b))
    if method != "pdf":
        peak = (np.maximum if method == "sf" else np.minimum)(peak, mean)
    return _poisson_mixture(mean, peak, part, a, b, odds)


def _noncentral_tails(method: str, is_upper: bool) -> None:
    @replaces(f"ncx2._{method}")
    def ncx2(form: StandardForm, x: Tensor, df: Tensor, nc: Tensor) -> Tensor:
        return _gamma_mixture(x / 2, df / 2, nc / 2, is_upper)

    @replaces(f"rice._{method}")
    def rice(form: StandardForm, x: Tensor, b: Tensor) -> Tensor:
        return _gamma_mixture(x**2 / 2, 1.0, b**2 / 2, is_upper)

    @replaces(f"skellam._{method}")
    def skellam(form: StandardForm, x: Tensor, mu1: Tensor, mu2: Tensor) -> Tensor:
        k = np.floor(x)
        below = _gamma_mixture(mu2, np.maximum(-k, 1), mu1, is_upper)
        return where(k < 0, below, _gamma_mixture(mu1, np.maximum(k + 1, 1), mu2, not is_upper))


_noncentral_tails("cdf", is_upper=False)
_noncentral_tails("sf", is_upper=True)
replaces("ncf._pdf")(lambda form, *operands: _beta_mixture("pdf", *operands))
replaces("ncf._cdf")(lambda form, *operands: _beta_mixture("cdf", *operands))
replaces("ncf._sf")(lambda form, *operands: _beta_mixture("sf", *operands))


@replaces("gausshyper._pdf")
def gausshyper_pdf(
    form: StandardForm, x: Tensor, a: Tensor, b: Tensor, c: Tensor, z: Tensor
) -> Tensor:
    """Its constant is Gauss's series, at an argument that Pfaff's transformation makes positive."""
    a, b, c, z = np.broadcast_arrays(a, b, c, z)
    w, first = where(z > 0, z / (1 + z), -z), where(z > 0, b, a)
    j = _offsets((60 + 4 * abs(c)) / (1 - w))
    terms = np.cumprod((c + j) * (first + j) / ((a + b + j) * (j + 1)) * w, axis=0)
    constant = sp.beta(a, b) * (1 + terms.sum(axis=0)) * where(z > 0, 1 + z, 1) ** -c
    return x ** (a - 1) * (1 - x) ** (b - 1) * (1 + z * x) ** -c / constant


@replaces("vonmises._cdf")
def vonmises_cdf(form: StandardForm, x: Tensor, kappa: Tensor) -> Tensor:
    def wave(j: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
        return special.ive(j, kappa) * np.sin(j * x) / j

    waves = sum_between(1, 9 * np.sqrt(kappa) + 20, wave, x, kappa)
    return 0.5 + (0.5 * x + waves / sp.i0e(kappa)) / math.pi
