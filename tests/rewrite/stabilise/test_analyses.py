"""The analyses against mpmath, and what they must leave alone. The recheck is off throughout."""

import functools
import pickle

import numpy as np
import pytest
import scipy.integrate
import scipy.special

import gradsmith as gs
from tests.rewrite.stabilise import models
from tests.rewrite.stabilise.models import TIMES
from tests.rewrite.stabilise.reference import BACKENDS, PLAIN, check

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning",
    "ignore::gradsmith.RecompileWarning",
    "error::gradsmith.AccuracyWarning",
)
grad = functools.partial(gs.grad, recheck="never")
ANALYSES = ("power normalisation", "exponential scaling", "fixed-element guarding")


@pytest.mark.parametrize("name", list(models.ALL)[::2])
def test_two_orders_and_forward_mode(name):
    """`make fuzz` tries every model, on both back ends."""
    check(*models.ALL[name])


@pytest.mark.parametrize(
    ("name", "points", "data"),
    [("fixed: hill", [[2, 1.25]], [TIMES]), ("scaled: share", [[99, 100], [-120, -119]], [])],
)
def test_single_precision(name, points, data):
    check(models.ALL[name][0], points, *data, dtype=np.float32, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_fixed_elements(backend):
    def loss(k, t):
        return np.sum(np.exp(-k / t) + np.cbrt(k * t) + 1 / (1 + k / t))

    t = np.arange(100_000) % 7 / 2
    u = t[t > 0]
    expected = np.sum(-np.exp(-2 / u) / u + np.cbrt(2 * u) / 6 - u / (u + 2) ** 2)
    assert grad(loss, backend=backend)(2.0, t) == pytest.approx(expected, rel=1e-11)


def test_batches_and_jacobians_of_fixed_elements():
    def response(p, t):
        return p[1] / (1 + p[0] / t)

    p = np.array([2.0, 3.0])
    expected = np.stack([-3 * TIMES / (TIMES + 2) ** 2, TIMES / (TIMES + 2)], axis=1)
    batched = gs.vmap(gs.grad(response), (None, 0), recheck="never")
    np.testing.assert_allclose(batched(p, TIMES), expected)
    np.testing.assert_allclose(gs.jacobian(response, recheck="never")(p, TIMES), expected)
    sparse = gs.jacobian(response, sparse=True, recheck="never")
    np.testing.assert_allclose(sparse(p, TIMES).toarray(), expected)


def test_saved_and_pickled_code_has_the_analyses(tmp_path):
    def loss(k, t):
        return np.sum(np.exp(-k / t)) + np.log(np.exp(900 * k) + np.exp(k) + 2)

    expected = 900 - np.exp(-1) - np.exp(-1 / 4) / 4
    grad(loss).lower(1.0, TIMES).save(tmp_path / "saved.py")
    namespace = {}
    exec((tmp_path / "saved.py").read_text(), namespace)
    assert namespace["grad_loss"](1.0, TIMES) == pytest.approx(expected)
    k, t = gs.tensor("k", ()), gs.tensor("t", (3,))
    function = gs.function([k, t], gs.gradients(loss(k, t), [k]))
    assert pickle.loads(pickle.dumps(function))(1.0, TIMES)[0] == pytest.approx(expected)


def test_data_that_is_differentiated_too_holds_nothing_still():
    def mixed(f):
        return grad(lambda t: gs.grad(f)(2.0, t))(0.0)

    assert mixed(lambda k, t: np.sqrt(k * t + t**2 + np.maximum(k, 0))) == pytest.approx(2**-2.5)
    assert mixed(lambda k, t: np.sqrt(k * t)) != 0
    assert np.isnan(mixed(lambda k, t: 1 / (1 + k / t)))  # it is -1/4, and must not pass for 0
    assert grad(lambda t: gs.value_and_grad(lambda k: np.sqrt(k * t))(2.0)[0])(0.0) == np.inf


@pytest.mark.parametrize(
    "f",
    [
        lambda x, t: 1 / (1 + t / x),
        lambda x, t: np.cos(np.sqrt(x) * t),
        lambda x, t: 1 / (1 + np.cos(x) / (x * t)),
        lambda x, t: np.exp(np.log(x * t) * np.cos(x)),
    ],
)
def test_a_zero_that_moves_is_not_hidden(f):
    """Each has a slope other than 0 at 0, which only the recheck can find."""
    assert not np.isfinite(grad(f)(0.0, 2.0))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_impossible_row_in_nested_logsumexps(backend):
    def nested(x):
        return scipy.special.logsumexp(scipy.special.logsumexp(x, axis=1))

    x = np.array([[-np.inf, -np.inf], [0.0, 1.0], [-np.inf, 2.0]])
    shares = scipy.special.softmax(x)
    np.testing.assert_allclose(grad(nested, backend=backend)(x), shares, rtol=1e-12)
    curvature = gs.hessian(nested, backend=backend, recheck="never")(x).reshape(6, 6)
    expected = np.diag(shares.ravel()) - np.outer(shares, shares)
    np.testing.assert_allclose(curvature, expected, atol=1e-15)


@pytest.mark.parametrize(
    "mixture",
    [
        lambda w, x: scipy.special.logsumexp(np.log(w) + x, axis=1),
        lambda w, x: np.log(np.sum(np.exp(x.T - 1 + np.log(w)[:, None] + 1), axis=0)),
        lambda w, x: np.logaddexp(np.log(w[0]) + x[:, 0], x[:, 1] + np.log1p(w[1] - 1)),
    ],
)
def test_a_mixture_with_a_weight_of_zero(mixture):
    w, x = np.array([0.0, 0.75]), np.log([[3.0, 1], [1, 2]])
    step = gs.value_and_grad(lambda w, x: np.sum(mixture(w, x)), (0, 1), recheck="never")
    value, (for_w, for_x) = step(w, x + 900)
    np.testing.assert_allclose(value, 1800 + np.log(0.75 * 1.5))
    np.testing.assert_allclose(for_w, [3 / 0.75 + 1 / 1.5, 2 / 0.75])
    np.testing.assert_allclose(for_x, [[0, 1], [0, 1]])
    assert np.isnan(step(w - 0.1, x)[0])


@pytest.mark.parametrize(
    ("f", "series"),
    [
        (lambda x: np.where(x == 0, 1.0, np.sin(x) / x), [1, 0, -1 / 6, 0]),
        (lambda x: np.where(2 * x != 0, (np.exp(2 * x) - 1) / (2 * x), 1), [1, 1, 2 / 3, 1 / 3]),
        (
            lambda x: np.where(x == 0, 1, (1 - np.exp(-x)) / np.where(x == 0, 1, x)),
            [1, -1 / 2, 1 / 6, -1 / 24],
        ),
    ],
)
def test_a_filled_hole_is_smooth(f, series):
    x, truth = np.array([0.0, 1e-9, -1e-7]), np.polynomial.Polynomial(series)
    for order in (1, 2):
        f = gs.elementwise_grad(f, recheck="never")
        np.testing.assert_allclose(f(x), truth.deriv(order)(x), rtol=1e-11)


def test_the_analyses_reach_the_function_of_a_solver():
    def area(k, t):
        def integrand(x):
            return x * (np.exp(-k / t) + np.log(np.exp(900 * k) + np.exp(k) + 2))

        return scipy.integrate.quad(integrand, 0, 2)[0]

    assert grad(area)(1.0, 0.0) == pytest.approx(1800)


@pytest.mark.parametrize("last", [np.nan, np.inf, 800.0])
def test_a_running_sum_keeps_its_earlier_values(last):
    x = np.array([-np.inf, 0.5, -2.0, last])
    found = gs.jit(lambda x: np.log(np.cumsum(np.exp(x))))(x)
    np.testing.assert_allclose(found, np.logaddexp.accumulate(x), rtol=1e-12)


def test_terms_that_cancel_exactly_still_do():
    def f(x, w):
        p = w * np.exp(x)
        return np.log(1 - p + 1e-20), 1 / (1e-20 + (1 - p))

    x = np.array([0.5, 3.0, -2.0])
    w = np.nextafter(np.exp(-x), 0)
    np.testing.assert_allclose(gs.jit(f)(x, w), f(x, w), rtol=1e-14)


def test_a_long_total_is_still_vectorised():
    lowered = grad(lambda x: models.total_in_a_loop(PLAIN, x)).lower(np.ones(500))
    assert "scan" not in lowered.graph.op_counts()


def variance_in_a_loop(p, t):
    variance, loss = 1.0, 0.0
    for shock in t:
        variance = np.exp(p[0]) + 0.5 * variance + shock**2
        loss += np.log(variance) + shock / variance
    return loss


def changes(f, *args):
    report = str(gs.value_and_grad(f).lower(*args).explain())
    return [name for name in ANALYSES if f"{name}: changed the graph in 0 " not in report]


@pytest.mark.parametrize(
    "f",
    [
        lambda p, t: np.sum((p[0] * np.exp(-p[1] * t) - t) ** 2),
        lambda p, t: np.sum(np.log(1 + (p[0] * np.exp(p[1] * t) - t) ** 2)),
        lambda p, t: np.sum((t - p[0]) ** 2 / (np.exp(p[1]) + t) + np.log(np.exp(p[1]) + t)),
        lambda p, t: np.sum(np.log(p[0] + p[1] * np.exp(-((t - p[1]) ** 2)))),
        lambda p, t: np.sum((rate := p[0] * np.exp(p[1] * t) + p[1]) - t * np.log(rate)),
        lambda p, t: np.sum(np.tanh(p[0] * t + p[1]) / t),
        lambda p, t: np.sum(np.sqrt((p[0] * t) ** 2 + 1e-4)),
        variance_in_a_loop,
    ],
)
def test_ordinary_code_is_left_alone(f):
    assert changes(f, np.ones(2), np.ones(50)) == []


def test_the_report_names_the_analyses():
    def f(p, t):
        return (
            (np.linalg.norm(p) / 2) ** 2 + np.log(t @ np.exp(p[0] * t)) + np.sum(np.sqrt(p[1] * t))
        )

    assert changes(f, np.ones(2), TIMES) == list(ANALYSES)


def test_the_stability_rules_are_few():
    assert sum(rule.kind == "stability" for rule in gs.rules()) <= 50
