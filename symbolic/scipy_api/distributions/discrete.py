"""Formulas for the private methods of discrete distributions that SciPy computes in C++."""

from __future__ import annotations

import numpy as np
from scipy import special

from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.scipy_api.distributions.logarithms import exp_of
from gradsmith.symbolic.scipy_api.distributions.methods import logarithm_of
from gradsmith.symbolic.scipy_api.distributions.series import sum_between
from gradsmith.symbolic.scipy_api.distributions.standard_form import StandardForm, replaces
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


@replaces("rv_discrete._cdf")
def sum_of_masses(form: StandardForm, k: Tensor, *shapes: Tensor) -> Tensor:
    low, _ = form.get_support(*shapes)
    if form.is_scipys:
        return sum_between(low, np.floor(k), form.pmf, *shapes)

    def of_flat_arrays(*operands: Tensor) -> Tensor:
        arrays = np.broadcast_arrays(*operands)
        return np.reshape(form.pmf(*map(np.ravel, arrays)), arrays[0].shape)

    return sum_between(low, np.floor(k), of_flat_arrays, *shapes)


@replaces("betabinom._sf", "nhypergeom._sf", "boltzmann._sf", "zipfian._sf", "poisson_binom._sf")
def sum_of_later_masses(form: StandardForm, k: Tensor, *shapes: Tensor) -> Tensor:
    return sum_between(np.floor(k) + 1, form.get_support(*shapes)[1], form.pmf, *shapes)


@replaces("binom._pmf", "nbinom._pmf")
def mass_by_scipy(form: StandardForm, k: Tensor, n: Operand, p: Tensor) -> Tensor:
    return exp_of(form.logpmf(k, n, p), form.by_scipy("pmf", k, n, p))


@replaces("bernoulli._pmf")
def bernoulli_pmf(form: StandardForm, k: Tensor, p: Tensor) -> Tensor:
    return where(k == 1, p, 1 - p)


@replaces("bernoulli._logpmf")
def bernoulli_logpmf(form: StandardForm, k: Tensor, p: Tensor) -> Tensor:
    return sp.xlogy(k, p) + sp.xlog1py(1 - k, -p)


@replaces("bernoulli._cdf")
def bernoulli_cdf(form: StandardForm, k: Tensor, p: Tensor) -> Tensor:
    return 1 - p


@replaces("bernoulli._sf")
def bernoulli_sf(form: StandardForm, k: Tensor, p: Tensor) -> Tensor:
    return p


@replaces("binom._cdf")
def binom_cdf(form: StandardForm, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    return special.betaincc(np.floor(k) + 1, n - np.floor(k), p)


@replaces("binom._sf")
def binom_sf(form: StandardForm, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    return sp.betainc(np.floor(k) + 1, n - np.floor(k), p)


@replaces("nbinom._cdf")
def nbinom_cdf(form: StandardForm, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    return sp.betainc(n, np.floor(k) + 1, p)


@replaces("nbinom._sf")
def nbinom_sf(form: StandardForm, k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    return special.betaincc(n, np.floor(k) + 1, p)


@replaces("nbinom._stats")
def nbinom_stats(form: StandardForm, n: Tensor, p: Tensor) -> tuple[Tensor, ...]:
    failures = n * (1 - p)
    return failures / p, failures / p**2, (2 - p) / np.sqrt(failures), 6 / n + p**2 / failures


replaces("nbinom._logcdf")(logarithm_of("cdf"))


@replaces("dlaplace._sf")
def dlaplace_sf(form: StandardForm, k: Tensor, a: Tensor) -> Tensor:
    return form.cdf(-np.floor(k) - 1, a)


@replaces("skellam._pmf")
def skellam_pmf(form: StandardForm, k: Tensor, mu1: Tensor, mu2: Tensor) -> Tensor:
    first, second = np.sqrt(mu1), np.sqrt(mu2)
    tilt = np.exp(k * np.log(first / second) - (first - second) ** 2)
    return tilt * sp.ive(abs(k), 2 * first * second)


@replaces("zipfian._pmf")
def zipfian_pmf(form: StandardForm, k: Tensor, a: Tensor, n: Tensor) -> Tensor:
    return k**-a / sum_between(1.0, n, np.power, -a)


replaces("zipfian._cdf")(sum_of_masses)


def _by_scipy(*methods: str) -> None:
    """These are steps in every argument, so SciPy's value needs no derivative."""
    for method in methods:
        name = method.partition("._")[2]
        replaces(method)(lambda form, *operands, name=name: form.by_scipy(name, *operands))


_by_scipy(*[f"hypergeom._{name}" for name in ("pmf", "cdf", "sf", "logcdf", "logsf")])


@replaces("poisson_binom._pmf")
def poisson_binom_pmf(form: StandardForm, k: Tensor, *chances: Tensor) -> Tensor:
    """The trials' masses, convolved one after another along a last axis."""
    p = np.stack(np.broadcast_arrays(*chances))[..., None]
    counts = np.arange(len(chances) + 1)

    def add_trial(i: Tensor, masses: Tensor) -> tuple[Tensor, bool]:
        return (1 - p[i]) * masses + p[i] * np.roll(masses, 1, axis=-1), True

    masses = repeat(add_trial, np.zeros_like(p[0]) + (counts == 0), iterations=len(chances))
    return where(k[..., None] == counts, masses, 0).sum(axis=-1)


replaces("poisson_binom._cdf")(sum_of_masses)
