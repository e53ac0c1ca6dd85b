"""The univariate distributions of scipy.stats, against SciPy, finite differences and mpmath."""

import pickle

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import gradsmith as gs
from tests.symbolic.distribution_cases import DENSITY_ONLY, REFUSED, TRACED, Case, differences
from tests.symbolic.test_scipy_functions import X, check


@pytest.mark.filterwarnings(
    "ignore:The shape parameter of the erlang", "ignore:.*compiled 10 times"
)
@pytest.mark.parametrize("name", TRACED)
def test_every_distribution(name):
    case = Case(name)
    x = case.points()

    def weighted(theta, weights):
        table = case.table(theta, x)
        return np.sum(weights * table), table

    # That halves the time. `make fuzz` goes through them all with the optimiser.
    compiled = gs.value_and_grad(weighted, has_aux=True, optimize="none")
    expected = differences(lambda theta: case.table(theta, x), case.start).sum(axis=1)
    for method, row, slopes in zip(case.methods, np.eye(len(expected)), expected, strict=True):
        (_, table), found = compiled(case.start, row[:, None])
        assert_allclose(found, slopes, rtol=1e-5, atol=1e-7, err_msg=method)
    assert_allclose(table, case.table(case.start, x), rtol=1e-9)


def test_enough_distributions_have_gradients_for_all_six_methods():
    cases = [Case(name) for name in set(TRACED) - DENSITY_ONLY]
    assert sum(not case.is_discrete for case in cases) >= 90
    assert sum(case.is_discrete and bool(case.real) for case in cases) >= 12


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_others_are_refused_by_name(name):
    case = Case(name)
    density = getattr(case.distribution, case.methods[1])

    def f(theta):
        shapes, placing = case.arguments(theta)
        return density(3 if case.is_discrete else 0.5, *shapes, **placing)

    with pytest.raises(gs.TraceError, match=rf"scipy\.stats\.{name}\.logp"):
        gs.grad(f)(case.start)


def test_a_refused_distribution_still_gives_values():
    f = lambda x: x * stats.kstwobign.sf(gs.stop_gradient(x))
    assert_allclose(gs.grad(f)(0.7), stats.kstwobign.sf(0.7))


def test_a_truncated_normal_far_from_its_window():
    f = lambda p: stats.truncnorm.logpdf(0.9, -p[0] / p[1], (1 - p[0]) / p[1], p[0], p[1])
    slopes = gs.grad(f)(np.array([3, 0.05]))
    assert_allclose(slopes, [-39.50062305585471, 3240.0249222341877], rtol=1e-9)


FAR_TAILS = [
    (stats.gamma.logsf, lambda x, a: mp.gammainc(a, x, mp.inf, regularized=True), 900, 2.5),
    (stats.poisson.logsf, lambda k, mu: mp.gammainc(k + 1, 0, mu, regularized=True), 400, 3.0),
    (stats.laplace.logcdf, lambda x, loc: mp.exp(x - loc) / 2, -900, 0.5),
    (stats.weibull_min.logcdf, lambda x, c: -mp.expm1(-(x**c)), 1e-9, 50.0),
]


@pytest.mark.parametrize(("method", "exact", "x", "shape"), FAR_TAILS)
def test_tails_beyond_the_range_of_floats(method, exact, x, shape):
    with mp.workdps(40):
        expected = mp.taylor(lambda s: mp.log(exact(mp.mpf(x), s)), shape, 1)
    found = gs.value_and_grad(lambda s: method(x, s))(shape)
    assert_allclose(found, np.array(expected, float), rtol=1e-10)


@pytest.mark.filterwarnings("error")
def test_points_outside_the_support_neither_warn_nor_reach_the_gradient():
    x = np.array([-np.inf, -1.0, 0.0, 0.5, 2.0, np.inf])

    def f(p):
        frozen = stats.lognorm(p[0], scale=p[1])
        logs = frozen.logpdf(x), stats.pareto.logsf(x, p[2]), stats.geom.logpmf(x[:-1], p[0])
        return [frozen.cdf(x), *[np.where(np.isfinite(y), y, -7) for y in logs]]

    check(f, X)


def test_shapes_of_zero_have_their_slopes():
    def f(p):
        shapes = stats.genextreme, stats.genpareto, stats.skewnorm
        return [stats.genlogistic.logpdf(p[1], 3), *[d.logpdf(X, p[0]) for d in shapes]]

    check(f, np.zeros(2))


def test_quantiles_and_moments():
    def f(p):
        frozen = stats.weibull_min(1 + p[0], scale=p[1])
        return [
            *(frozen.ppf(p), frozen.median(), frozen.std(), *frozen.interval(0.9)),
            *(stats.gamma.mean(p, p[1]), stats.norm(p, p[0]).entropy(), stats.poisson.var(p)),
            *(*stats.uniform(p[0], p[1]).support(), stats.binom.ppf(0.6, 9, p)),
            *(stats.exponnorm.ppf(p, p[0]), stats.cauchy.isf(p), stats.norm.var(p, p[0])),
        ]

    check(f, X)


def test_a_cdf_that_is_an_integral():
    check(lambda p: [stats.geninvgauss.cdf(X, p[0], 2), stats.norminvgauss.sf(p[2], 2, p[1])], X)


class Kumaraswamy(stats.rv_continuous):
    tilt = 1.0

    def _pdf(self, x, a, b):
        return a * b * x ** (a - 1) * (1 - x**a) ** (b - 1) * self.tilt

    def _cdf(self, x, a, b):
        return 1 - (1 - x**a) ** b


class Counts(stats.rv_discrete):
    def _pmf(self, k, rate):
        return np.exp(-rate) * rate**k / special.factorial(k)


def test_distributions_of_your_own():
    own, counts = Kumaraswamy(a=0, b=1), Counts()
    frozen = own(2, 3)

    def f(p):
        return [
            *(own.logpdf([-1, 0.3], p[0], b=p[1]), own(p, 2, scale=2).logsf(p[1]), frozen.pdf(p)),
            *(counts.logpmf([0, 3], p[0]), counts.cdf([0, 3, 1], p)),
        ]

    check(f, X)


def test_a_change_to_your_distribution_is_seen():
    own = Kumaraswamy(a=0, b=1)
    frozen = own(2, 3)
    f = lambda x: own.pdf(x, 2, 2) + frozen.pdf(x)
    compiled = gs.jit(f)
    for changed, name, value in ((own, "tilt", 1.0), (own, "tilt", 2.0), (frozen.dist, "b", 0.5)):
        setattr(changed, name, value)
        assert_allclose(compiled(X), f(X))


def likelihood(p):
    total = stats.nbinom.logcdf(3, 2 + p[0], p[1])
    for i in range(12):
        total += stats.gumbel_r(p[0], p[1]).logpdf(0.1 * i) if p[2] > 0.05 * i else 0.0
    return total


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_in_loops_and_batches_and_pickles(backend):
    batch = np.array([X, [0.9, 0.55, 0.22]])
    slopes = pickle.loads(pickle.dumps(gs.vmap(gs.grad(likelihood), backend=backend)))(batch)
    assert_allclose(slopes, [differences(likelihood, p) for p in batch], rtol=1e-6)
