"""scipy.special and scipy.stats: SciPy's own values, and gradients by finite differences."""

import numpy as np
import pytest
from scipy import interpolate, ndimage, special, stats

import gradsmith as gs

X = np.array([0.2, 0.55, 0.9])
COUNTS = np.array([0, 2, 5])


def check(f, x):
    """`f` gives a list of arrays, so that one compilation serves many calls."""
    for found, expected in zip(gs.jit(f)(x), f(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, strict=True)

    def total(x):
        return sum(np.sum(np.cos(np.arctan(y) + i)) for i, y in enumerate(f(x)))

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(total(x + h) - total(x - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(gs.grad(total)(x).ravel(), slopes, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "names",
    [
        "gamma rgamma gammaln loggamma gammasgn digamma factorial",
        "erf erfc erfi erfcx erfinv erfcinv ndtr ndtri log_ndtr",
        "expit logit log_expit entr expm1 log1p exp2 cbrt",
        "j0 j1 y0 y1 i0 i1 k0 k1 i0e i1e k0e k1e",
    ],
)
def test_functions_of_one_argument(names):
    functions = [getattr(special, name) for name in names.split()]
    check(lambda x: [f(x) for f in functions], X)


def test_functions_of_two_arguments():
    names = "beta betaln poch binom xlogy xlog1py rel_entr kl_div huber".split()
    functions = [getattr(special, name) for name in names]
    check(lambda x: [f(x, 0.7 * x[::-1]) for f in functions], X)


def test_functions_with_an_order():
    functions = [
        getattr(special, name) for name in "jv yv iv kv ive kve gammainc gammaincc".split()
    ]

    def f(x):
        whole = [special.jn(2, x), special.yn(2, x), special.kn(2, x), special.polygamma(COUNTS, x)]
        others = [
            special.betainc(1.5, 2.5, x),
            special.multigammaln(x + 2, 3),
            special.comb(x + 3, 2),
        ]
        return [function(1.3, x) for function in functions] + whole + others

    check(f, X)


def test_float32_stays_float32():
    def f(x):
        return special.expit(x) + special.erf(x) + special.xlogy(2, x) + special.jv(1, x)

    x = X.astype(np.float32)
    np.testing.assert_allclose(gs.jit(f)(x), f(x), rtol=1e-5, strict=True)


def test_softmax_family():
    def f(x):
        return [
            *(special.logsumexp(x), special.logsumexp(x, axis=(0, -1), keepdims=True)),
            *(special.logsumexp(x, axis=1, b=x[0] ** 2), special.logsumexp(x[0, 0])),
            *special.logsumexp(x, axis=0, b=np.array([[1], [-2]]), return_sign=True),
            *(special.softmax(x), special.softmax(x, axis=0), special.log_softmax(x, axis=-1)),
        ]

    check(f, np.random.default_rng(0).normal(size=(2, 3)))


def test_continuous_distributions():
    def f(p):
        return [
            *(stats.norm.logpdf(X, p[0], p[1]), stats.norm.pdf(p), stats.norm.cdf(X, scale=p[0])),
            *(
                stats.norm.logsf(p, 1, 2),
                stats.norm.ppf(p),
                stats.t.logpdf(X, 5 * p[0], p[1], p[2]),
            ),
            *(stats.gamma.logpdf(p, a=p[0], scale=p[1]), stats.expon.logpdf(X, scale=p[2])),
            stats.beta.logpdf(p, p[0], 2 * p[1]),
        ]

    check(f, X)


def test_discrete_distributions():
    check(lambda p: [stats.poisson.logpmf(COUNTS, p), stats.binom.pmf(COUNTS, 6, p)], X)


def test_frozen_distributions():
    prior, cloud = stats.gamma(2.0, scale=3.0), stats.multivariate_normal(X, np.eye(3) + 0.5)

    def f(p):
        inside = stats.norm(p[0], scale=p[1]).logpdf(X), stats.poisson(p[2]).logpmf(COUNTS)
        return [prior.logpdf(p), cloud.logpdf(p), stats.t(4).pdf(p), *inside]

    check(f, X)


def test_multivariate_normal():
    points = np.random.default_rng(0).normal(size=(4, 3))

    def f(p):
        density = stats.multivariate_normal.logpdf
        cov = np.outer(p, p) + np.eye(3)
        return [density(points, p, cov), density(points[:1], p, p), density(p, cov=p[0])]

    check(f, X)


def test_outside_the_support_and_with_invalid_parameters():
    x = np.array([-1.0, 0.0, 0.5, 1.0, 7.0, np.nan])

    def f(a):
        return [
            *(stats.gamma.logpdf(x, a), stats.beta.logpdf(x, a, 1), stats.expon.logpdf(x, 0, a)),
            *(stats.poisson.logpmf(x, a), stats.binom.logpmf(x, 3, a), stats.norm.logpdf(x, 0, a)),
            *(stats.t.logpdf(x, a), stats.t.logpdf(x, np.inf, a)),
        ]

    compiled = gs.jit(f)
    for a in (1.0, 2.0, 0.0, -1.0):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(compiled(a), f(a), rtol=1e-12, atol=1e-15)
    assert np.isnan(gs.grad(lambda scale: stats.norm.logpdf(1.0, 0, scale))(-1.0))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: stats.dirichlet(x).entropy(), "dirichlet.entropy"),
        (lambda x: special.gammaln(x * 1j), "complex"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(gs.TraceError, match=message):
        gs.jit(f)(X)


def test_a_missing_row_has_a_density_of_nan():
    rows = np.array([[1.0, 2.0], [np.nan, 1.0]])
    f = lambda mean: stats.multivariate_normal.logpdf(rows, mean, np.eye(2))
    np.testing.assert_allclose(gs.jit(f)(np.zeros(2)), f(np.zeros(2)))


@pytest.mark.parametrize("scale", [1, -1, 30, 1e4])
def test_the_faddeeva_function(scale):
    check(lambda x: [special.wofz(scale * (x + 0.3j)).real, special.wofz(scale * x).imag], X)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
def test_filters(mode):
    def f(x):
        image = np.outer(x, x**2)
        ndimage.uniform_filter1d(image, 4, 0, image, mode, origin=-1)
        return [image, ndimage.correlate1d(x[:2], np.tile(x, 2), mode=mode, cval=1.5)]

    check(f, X)


def test_splines_through_traced_points():
    knots, at = np.arange(6.0), np.array([-0.5, 0.0, 1.0, 2.4, 5.0, 5.5])

    def f(x):
        y = np.sin(np.outer(x, [1, 4]).ravel())
        spline = interpolate.CubicSpline(knots, y)
        falling = interpolate.PPoly(y.reshape(3, 2), [2.0, 1.0, 0.0], extrapolate=False)
        moved = interpolate.CubicSpline(knots + y / 4, y, bc_type="natural")
        return [spline(at), spline(5 * x, 2), moved(at), np.nan_to_num(falling(at))]

    check(f, X)
