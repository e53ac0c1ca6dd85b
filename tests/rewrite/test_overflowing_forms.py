"""Forms that overflow, cancel or truncate on the way, against mpmath, SciPy and differences."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial.distance
import scipy.special
import scipy.stats

import gradsmith as gs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FORMS = {
    "offset": lambda m, x: 3 / (2 + m.exp(x)),
    "logistic growth": lambda m, x: 5 / (1 + 3 * m.exp(-x)),
    "bose": lambda m, x: x / (m.exp(x) - 0.125),
    "squared": lambda m, x: 1 / (2 + 3 * m.exp(x)) ** 2,
    "two weights": lambda m, x: m.log(0.25 * m.exp(x) + 0.75 * m.exp(x + 1 / (1 + x * x))),
    "base ten": lambda m, x: m.log10(1 + m.exp(x)),
}


@pytest.mark.parametrize("name", FORMS)
def test_slopes_stay_in_range(name):
    form = FORMS[name]
    derivative = lambda x: form(np, x)
    for order in (1, 2):
        derivative = gs.grad(derivative)
        for x in (-800.0, -30.0, 0.5, 300.0, 800.0):
            with mpmath.workdps(500):
                expected = float(mpmath.diff(lambda t: form(mpmath, t), x, order))
            slack = 1e-13 if name == "two weights" else 0
            np.testing.assert_allclose(derivative(x), expected, rtol=1e-9, atol=slack)


@pytest.mark.parametrize("offset", [-900.0, 0.0, 900.0])
@pytest.mark.parametrize(
    "mixture",
    [
        lambda x, w: np.log(np.sum(w * np.exp(x), axis=1)),
        lambda x, w: np.log(np.sum(2 * w * np.exp(x) / 2, axis=1)),
        lambda x, w: np.log(np.exp(x) @ w),
        lambda x, w: np.log(w @ np.exp(x.T)),
    ],
)
def test_mixtures(mixture, offset):
    x, w = np.array([[0.0, 1, 2], [3, -1, 0]]) + offset, np.array([0.25, 0, 0.75])
    step = gs.value_and_grad(lambda x, w: np.sum(mixture(x, w)), (0, 1))
    value, (for_x, for_w) = step(x, w)
    logs = scipy.special.logsumexp(x, axis=1, b=w, keepdims=True)
    np.testing.assert_allclose(value, logs.sum())
    np.testing.assert_allclose(for_x, w * np.exp(x - logs))
    np.testing.assert_allclose(for_w, np.exp(x - logs).sum(0))


def test_a_weight_of_zero_neither_sets_the_shift_nor_hides_nan():
    mixture, w = gs.jit(lambda x, w: np.log(np.sum(w * np.exp(x)))), np.array([0.0, 1])
    assert mixture(np.array([700.0, -700]), w) == -700
    assert np.isnan(mixture(np.array([np.nan, 0]), w))


@pytest.mark.parametrize("x", [[800.0, 801], [-50.0, -51], [-np.inf, -np.inf]])
def test_a_reference_class(x):
    value, slopes = gs.value_and_grad(lambda x: np.log(1 + np.sum(np.exp(x))))(np.array(x))
    np.testing.assert_allclose(value, np.logaddexp.reduce([0, *x]))
    np.testing.assert_allclose(slopes, scipy.special.softmax([0, *x])[1:])


@pytest.mark.parametrize(
    "picked", [lambda z, i: np.exp(z[np.arange(2), i]), lambda z, i: np.exp(z)[np.arange(2), i]]
)
def test_cross_entropy_as_a_quotient(picked):
    def loss(z, labels):
        return -np.sum(np.log(picked(z, labels) / np.sum(np.exp(z), axis=1)))

    value, slopes = gs.value_and_grad(loss)(np.array([[0.0, 800], [0, 0]]), np.array([0, 1]))
    np.testing.assert_allclose(value, 800 + np.log(2))
    np.testing.assert_allclose(slopes, [[-1, 1], [0.5, -0.5]])


def test_curvature_at_the_joint_of_pieces():
    def log_cosh(x):
        return np.abs(x) + np.log1p(np.exp(-2 * np.abs(x))) - np.log(2)

    def soft_maximum(x):
        top = np.maximum(x, 1.0)
        return top + np.log1p(np.exp(np.minimum(x, 1.0) - top))

    assert gs.grad(gs.grad(log_cosh))(0.0) == pytest.approx(1)
    assert gs.grad(gs.grad(soft_maximum))(1.0) == pytest.approx(0.25)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a: np.linalg.pinv(a, rcond=0.5)[0],
        lambda a: np.linalg.lstsq(a, np.arange(4.0), rcond=0.5)[0],
        lambda a: scipy.linalg.lstsq(a, np.arange(4.0), cond=0.5)[0],
        lambda a: np.abs(np.linalg.pinv(a + 1j * a[::-1] ** 2, rtol=0.5)[0]),
    ],
)
def test_a_cutoff_that_drops_real_singular_values(solve):
    a = np.random.default_rng(0).normal(size=(4, 3)) * [3, 2, 0.3]
    gs.check_grads(lambda a: np.sum(solve(a) ** 2), (a,), order=2)


def test_a_cutoff_that_drops_nothing_allows_repeated_singular_values():
    second = gs.grad(gs.grad(lambda t: np.sum(np.linalg.pinv(t * np.eye(3), rcond=1e-3))))
    assert second(2.0) == pytest.approx(0.75)


def test_long_single_precision_sums_keep_their_digits():
    x = np.full(4_000_000, 0.1, np.float32)
    exact = len(x) * float(x[0]) ** 2
    np.testing.assert_allclose(gs.jit(lambda x: np.sum(x * x))(x), exact, rtol=1e-5)


def test_frozen_distributions_follow_scipy_after_writes_to_their_parameters():
    mean, cov, x = np.zeros(2), np.array([[2.0, 1], [1, 3]]), np.array([0.3, 0.5])
    single, joint = scipy.stats.norm(mean, 2), scipy.stats.multivariate_normal(mean, cov)

    def density(x):
        return np.sum(single.logpdf(x)) + joint.logpdf(x)

    compiled = gs.jit(density)
    for changed in (mean, cov, mean):
        changed += 1
        np.testing.assert_allclose(compiled(x), density(x))


def test_densities_keep_their_slope_at_the_edge_of_the_support():
    stats = scipy.stats
    assert gs.grad(lambda mu: stats.poisson.pmf(1, mu))(0.0) == pytest.approx(1)
    assert gs.grad(gs.grad(lambda mu: stats.poisson.pmf(2, mu)))(0.0) == pytest.approx(1)
    assert gs.grad(lambda p: stats.binom.pmf(4, 5, p))(1.0) == pytest.approx(-5)
    assert gs.grad(lambda x: stats.gamma.pdf(x, 2))(0.0) == pytest.approx(1)
    assert gs.grad(lambda x: stats.beta.pdf(x, 2, 2))(1.0) == pytest.approx(-6)


@pytest.mark.parametrize("a", [np.eye(3), 2 * np.eye(4, 3), np.eye(2, 3), np.eye(2) * (1 + 1j)])
def test_the_polar_factor_at_repeated_singular_values(a):
    weights, direction = np.random.default_rng(0).normal(size=(2, *a.shape))

    def aligned(t):
        u, _, vh = np.linalg.svd(a + t * direction, full_matrices=False)
        return np.sum(weights * (u @ vh).real)

    expected = (aligned(1e-6) - aligned(-1e-6)) / 2e-6
    assert gs.grad(aligned)(0.0) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda a, t: np.sqrt(a * t),
        lambda a, t: np.sqrt(a * t * np.pi / 3),
        lambda a, t: (2 * (a * t)) ** 0.25,
        lambda a, t: np.exp(-((t / a) ** (a / 4))),
    ],
)
def test_roots_of_products_at_time_zero(model):
    def loss(a):
        return np.sum((model(a, np.array([0.0, 1, 4])) - 0.5) ** 2)

    gs.check_grads(loss, (1.5,), order=2)


def test_a_root_keeps_an_infinite_or_undefined_slope():
    assert gs.grad(lambda a, t: np.sqrt(a * t))(0.0, 2.0) == np.inf
    assert np.isnan(gs.grad(lambda a: np.sqrt(a * np.sin(a)))(0.0))


@pytest.mark.parametrize(
    ("form", "points"),
    [
        (lambda m, x: m.log(1 - m.tanh(x) ** 2), (-30.0, 0.5, 18.0, 400.0)),
        (lambda m, x: x / (1 - m.exp(-x)), (-800.0, -30.0, 0.5, 800.0)),
        (lambda m, x: m.exp(x) / (m.exp(x) + 7), (-800.0, 0.5, 50.0, 800.0)),
        (lambda m, x: m.log(1 + m.exp(x) + m.exp(2 * x)), (-50.0, 0.5, 800.0)),
    ],
)
def test_value_and_slope_in_the_tails(form, points):
    for x in points:
        with mpmath.workdps(500):
            expected = mpmath.diffs(lambda t: form(mpmath, t), x, 1)
            expected = [*map(float, expected)]
        np.testing.assert_allclose(gs.value_and_grad(lambda x: form(np, x))(x), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("f", "curvature"),
    [
        (lambda x: (x + abs(x)) / 2 + np.log1p(np.exp(-abs(x))), 0.25),
        (lambda x: np.exp(-abs(x)) / (1 + np.exp(-abs(x))) ** 2, -0.125),
        (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 0),
        (lambda x: np.cos(abs(x)) + np.log(np.cosh(abs(3 * x))), 8),
        (lambda x: scipy.special.gammainc(2.0, x), 1),
        (lambda x: scipy.special.betainc(2.0, 1.0, x), 2),
        (lambda x: scipy.special.betainc(1.0, 2.0, 1 - x), -2),
        (lambda x: np.sum(scipy.spatial.distance.pdist(np.array([[x], [0.0]])) ** 2), 2),
    ],
)
def test_curvature_at_zero(f, curvature):
    np.testing.assert_allclose(gs.grad(gs.grad(f))(0.0), curvature, atol=1e-14)


DOSES, EDGES = np.array([0.0, 1.0, 2.5]), np.array([-np.inf, 1.0, 2.0, np.inf])


def matern(p):
    scaled = np.stack([DOSES, DOSES**2], axis=1) / p
    distance = np.sqrt(np.sum((scaled[:, None] - scaled) ** 2, axis=-1))
    return (1 + distance) * np.exp(-distance)


@pytest.mark.parametrize(
    "model",
    [
        lambda p: 1 / (1 + (p[0] / DOSES) ** p[1]),
        lambda p: p[1] / (1 + (p[0] / DOSES) ** 1.5),
        lambda p: scipy.special.erfc(p[0] / (2 * np.sqrt(p[1] * DOSES))),
        lambda p: np.log(
            scipy.stats.norm.cdf(EDGES[1:], *p) - scipy.stats.norm.cdf(EDGES[:-1], *p)
        ),
        lambda p: np.sqrt((p[0] * DOSES) ** 2 + (p[1] * DOSES) ** 2),
        matern,
    ],
)
def test_fixed_zeros_and_infinities_in_the_data(model):
    f, p = lambda p: np.sum(model(p)), np.array([2.0, 1.25])
    differences = [(f(p + step) - f(p - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(gs.grad(f)(p), differences, rtol=1e-6)


def test_a_distance_of_zero_hides_no_curvature():
    f = lambda x: np.cos(np.sqrt(np.sum(x**2)))
    assert gs.grad(f)(np.zeros(2)).tolist() == [0, 0]
    assert np.isnan(gs.hessian(f, recheck="never")(np.zeros(2)).diagonal()).all()


def test_a_form_is_mended_though_it_is_in_the_backward_pass_of_another_function():
    def earlier(x):
        return np.exp(x) * np.log(np.sinh(x)) if x > 1 else x

    def later(x, w):
        return np.exp(x) * 0.0 + w if x < 1 else w * np.exp(x) / np.sinh(x)

    kept = gs.grad(earlier, optimize="none")
    kept(2.0)
    assert gs.jit(later)(800.0, 3.0) == 6
