"""What the e-graph must find, and what it must leave alone."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.session import Session
from gradsmith.symbolic.ir.graph import all_nodes

rng = np.random.default_rng(0)
A, B, C = rng.normal(size=(3, 90, 90))
u, v = rng.normal(size=(2, 90))
INF, NAN = np.inf, np.nan


def matrix_products(lowered):
    nodes = all_nodes(lowered.graph._outputs)
    return sum(
        node.op.name == "contract" and len({*sum(node.attrs.subscripts, ())}) > 2 for node in nodes
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda w: u @ (A @ w @ B) @ v,
        lambda w: np.sum(np.tanh(A @ B @ w.T @ C @ v)),
        lambda w: np.trace(A @ w),
        lambda w: np.sum(np.diag(w @ B) ** 2),
        lambda w: np.sum(w @ A),
        lambda w: np.sum(np.sin((A @ w)[3])),
        lambda w: np.sum(np.cos(np.outer(u, w[0]) @ w @ v)),
        lambda w: np.sum((2.5 * (A @ w).T @ v) ** 2),
    ],
)
def test_no_matrix_product_is_left_where_vectors_will_do(function):
    plain, tuned = (gs.value_and_grad(function, optimize=level) for level in ("none", "default"))
    w = C / 30
    assert matrix_products(plain.lower(w)) > 0
    assert matrix_products(tuned.lower(w)) == 0
    (value, gradient), direction = tuned(w), B / 1e8
    assert value == pytest.approx(function(w))
    change = (function(w + direction) - function(w - direction)) / 2
    assert np.sum(gradient * direction) == pytest.approx(change, rel=1e-4)


def test_the_gain_goes_with_the_rule():
    with Session(without=frozenset({"contractions_regroup"})):
        assert matrix_products(gs.grad(lambda w: np.sum(np.sin(A @ w @ v))).lower(C)) > 0


def test_a_factor_leaves_the_sum_along_which_it_is_constant():
    def function(x, scale):
        return np.sum(x * scale[:, None], axis=1)

    x = rng.normal(size=(200, 300))
    nodes = list(all_nodes(gs.jit(function).lower(x, x[:, 0]).graph._outputs))
    assert [node.op.name for node in nodes if node.type.shape == x.shape] == ["variable"]
    np.testing.assert_allclose(gs.jit(function)(x, x[:, 0]), function(x, x[:, 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a - a,
        lambda a, b: a / a,
        lambda a, b: 0 * a,
        lambda a, b: a + 0.0,
        lambda a, b: (a + b) - a,
        lambda a, b: 1 - a + 1e-20,
        lambda a, b: a / (b / a),
        lambda a, b: np.floor(a / 49),
        lambda a, b: a * b + a * 3,
        lambda a, b: np.sum(a[:, None] * np.eye(a.size), axis=0),
        lambda a, b: np.sum(a[:, None] * np.ones((a.size, 0)), axis=1),
        lambda a, b: 1e-300 * (1e300 * a),
    ],
)
def test_what_the_user_wrote_is_not_regrouped_or_cancelled(function):
    a = np.array([1e16, 1.0, 49.0, 0.0, -0.0, INF, NAN, 0.1])
    b = np.array([1.0, 1e-17, 3.0, 0.0, 1.0, 2.0, 1.0, 0.7])
    with np.errstate(all="ignore"):
        got, expected = gs.jit(function)(a, b), function(a, b)
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


def test_exact_extraction_is_proved_and_no_more_expensive():
    def function(w):
        return np.sum((A @ w @ v) ** 2) + np.trace(w @ A)

    default, optimal = (gs.grad(function, optimize=level) for level in ("default", "optimal"))
    assert optimal.lower(C).optimal
    assert not default.lower(C).optimal
    assert optimal.lower(C).cost <= default.lower(C).cost * 1.0001
    np.testing.assert_allclose(optimal(C), 2 * np.outer(A.T @ (A @ C @ v), v) + A.T)


def test_saturation_stops_at_a_budget_and_says_so():
    matrices = [rng.normal(size=(4, 4)) / 2 for _ in range(40)]

    def function(x, matrices):
        return np.sum(x @ product(matrices, x))

    def product(matrices, x):
        return x if not matrices else matrices[0] @ product(matrices[1:], x)

    x = np.eye(4) + 0.1
    assert "budget" in str(gs.jit(function).lower(x, matrices).explain())
    assert gs.jit(function)(x, matrices) == pytest.approx(function(x, matrices))


def test_a_rule_that_equates_two_constants_is_fatal():
    @gs.rule
    def sine_is_one(x):
        return np.sin(x), 1.0

    @gs.rule
    def sine_is_two(x):
        return np.sin(x), 2.0

    with pytest.raises(gs.GradsmithError, match="different values equal"):
        gs.jit(np.sin, rules=[sine_is_one, sine_is_two])(1.0)


def test_a_form_that_replaces_itself_is_still_extracted():
    def function(x):
        return np.negative(np.negative(-x)) * np.negative(-x)

    assert gs.value_and_grad(function)(3.0) == (-9, -6)


def test_a_gradient_survives_the_rewriting_of_its_arguments_length():
    def function(x):
        return gs.grad(lambda y: np.sum(y * y))(x[np.log(1 + np.exp(x)) > 1])

    assert gs.jit(function)(np.array([1.0, -2.0, 3.0])).tolist() == [2, 6]


def test_a_pullback_takes_a_cotangent_whose_length_depends_on_data():
    def function(x):
        y, pullback = gs.vjp(lambda x: x[np.log(1 + np.exp(x)) > 1] ** 2, x)
        return pullback(y)[0]

    assert gs.jit(function)(np.array([1.0, -2.0, 3.0])).tolist() == [2, 0, 54]
