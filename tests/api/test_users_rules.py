"""Users' stability rules, conditions, rules for functions, limits on order, and their reports."""

import math
import pickle
import subprocess
import sys

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import gradsmith as gs
from gradsmith.compiler.cache import forget_all
from gradsmith.symbolic.tracer.registry import USERS_RULES

X = np.array([0.3, 0.7, 1.1])


@pytest.fixture(autouse=True)
def no_rule_outlives_its_test():
    yield
    if USERS_RULES:
        USERS_RULES.clear()
        forget_all()


@gs.rule(stability=True)
def series_near_zero(x):
    small = np.abs(x) < 1e-3
    safe = np.where(small, 1.0, x)
    series = 1 + x / 2 + x * x / 6 + x**3 / 24 + x**4 / 120
    return np.expm1(x) / x, np.where(small, series, np.expm1(safe) / safe)


@gs.rule(constants="c", when=lambda x, c: c > 0)
def scale_leaves_abs(x, c):
    return np.abs(c * x), c * np.abs(x)


@pytest.mark.parametrize("optimize", ["default", "none"])
def test_a_stability_rule_may_hold_its_left_side_and_reaches_into_loops(optimize):
    def f(x):
        total = 0.0
        while total < 1.5:
            total = total + np.expm1(x) / x
        return total

    options = {"rules": [series_near_zero], "recheck": "never", "optimize": optimize}
    step = pickle.loads(pickle.dumps(gs.value_and_grad(f, **options)))
    assert step(0.0) == (2, 1)
    assert np.isclose(step(1e-12)[1], 1, rtol=1e-11)
    assert np.isclose(step(2.0)[1], float(mpmath.diff(lambda x: mpmath.expm1(x) / x, 2)))
    assert np.isclose(gs.hessian(lambda x: np.expm1(x) / x, **options)(0.0), 1 / 3)


def test_a_stability_rule_cures_what_no_built_in_rule_does():
    def f(x):
        return (x - np.sin(x)) / x**3

    series = gs.rule(stability=True)(lambda x: (f(x), np.where(x < 1e-3, 1 / 6 - x**2 / 120, f(x))))
    plain, stable = (gs.grad(f, rules=rules)(6e-6) for rules in ([], [series]))
    assert np.isclose(stable, -1e-7, atol=0) and not np.isclose(plain, -1e-7)


def test_a_stability_rule_matches_commuted_operands_and_any_length():
    marked = gs.rule(lambda x: (np.sin(x) + 2, np.cos(x)), stability=True)  # false, so it shows
    f = gs.grad(
        lambda x: np.sum(2 + np.sin(x)) + np.sum(np.sin(x) + 3), rules=[marked], dynamic={"x": 0}
    )
    assert np.allclose(f(X), np.cos(X) - np.sin(X))


def test_a_stability_rule_may_fill_in_a_limit_but_no_other_value():
    assert gs.verify(series_near_zero, at=[0.0, 1e-9, 5e-4, np.array([-2.0, 3.0])]).ok
    wrong = gs.rule(lambda x: (np.sin(x) / x, np.where(x == 0, 2, np.sin(x) / x)), stability=True)
    assert "gives 2.0" in gs.verify(wrong, at=[0.0]).counterexample


def test_conditions_on_constants_and_shapes():
    def only_matrices(x):
        return (np.tan(x), x) if x.ndim == 2 else None

    rules = [  # false, so it shows where they apply
        gs.rule(lambda x, c: (np.sin(c * x), c + x), constants="c", when=lambda x, c: c > 0),
        gs.rule(lambda x: (np.cosh(x), x), when=lambda x: x.shape[0] == 3, stability=True),
        gs.rule(only_matrices),
    ]

    def f(x):
        matrix = np.outer(x, x)
        return np.sin(3 * x), np.sin(-3 * x), np.cosh(x), np.cosh(x[1:]), np.tan(matrix), np.tan(x)

    expected = 3 + X, f(X)[1], X, f(X)[3], np.outer(X, X), f(X)[5]
    found = pickle.loads(pickle.dumps(gs.jit(f, rules=rules)))(X)
    assert all(map(np.allclose, found, expected))


def test_a_left_side_with_a_reduction_matches_arrays_of_any_size():
    marked = gs.rule(
        lambda x: (np.mean(np.log(x)), np.max(x)), stability=True
    )  # false, so it shows
    assert gs.jit(lambda x: np.mean(np.log(x)), rules=[marked])(np.arange(1.0, 8)) == 7


def test_constants_are_varied_in_verification():
    assert gs.verify(scale_leaves_abs, at=[(X, 2.5)]).ok
    assert not gs.verify(gs.rule(scale_leaves_abs._function, constants="c")).ok


def test_conditions_that_cannot_be_decided_are_refused():
    with pytest.raises(gs.TraceError, match="no array's values"):
        gs.jit(np.abs, rules=[gs.rule(lambda x: (np.abs(x), x), when=lambda x: x > 0)])(X)
    with pytest.raises(gs.TraceError, match="when="):
        gs.jit(np.abs, rules=[gs.rule(lambda x: None)])(X)
    with pytest.raises(TypeError, match="no parameter"):
        gs.rule(lambda x: (x, x), constants="c")


def test_the_report_says_what_became_of_each_rule():
    cheaper = gs.rule(lambda x: (np.arcsinh(np.sinh(x)), x))
    dearer = gs.rule(lambda x: (np.tan(x), np.sin(x) / np.cos(x)))
    absent = gs.rule(lambda x: (np.cos(-x), np.cos(x)))
    rules = [cheaper, dearer, absent, scale_leaves_abs, series_near_zero]

    def f(x):
        return np.arcsinh(np.sinh(x)), np.tan(x), np.abs(-3 * x), np.expm1(x) / x

    report = gs.jit(f, rules=rules).lower(X).explain()
    lines = str(report).partition("Your rules\n")[2].splitlines()
    words = ["saves", "lost on cost", "never matched", "condition did not hold", ": applied"]
    assert all(word in line for word, line in zip(words, lines[:5], strict=True))
    assert "lost on cost" in report._repr_html_()


def test_a_failed_verification_shows_its_counterexample():
    root = gs.rule(lambda length: (np.sqrt(length * length), length))
    assert gs.verify(root, at=[(X,), 1e-9]).ok
    verdict = gs.verify(root, at=[(-2.0,)])
    for shown in (str(verdict), repr(verdict), verdict._repr_html_()):
        assert "length = float64(-2.)" in shown


def test_a_ufunc_gets_a_rule_and_compiled_code_follows():
    def f(x):
        return np.sum(scipy.special.itstruve0(2 * x))

    slope = gs.grad(f)
    with pytest.raises(gs.GradsmithError):
        slope(X)
    gs.vjp_rule(scipy.special.itstruve0)(lambda g, out, x: g)
    assert np.allclose(slope(X), 2)
    rule = gs.vjp_rule(scipy.special.itstruve0)(lambda g, out, x: g * scipy.special.struve(0, x))
    assert np.allclose(slope(X), 2 * scipy.special.struve(0, 2 * X))
    assert gs.verify(rule, at=[X]).ok
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(0.5))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(gs.grad(lambda x: scipy.special.itstruve0(x))),
        capture_output=True,
        check=True,
    )
    assert np.isclose(float(done.stdout), scipy.special.struve(0, 0.5))


def test_a_function_that_traces_does_not_keep_its_old_gradient():
    def rounded(x):
        return np.round(x)

    slope = gs.grad(lambda x: np.sum(rounded(x) * x))
    assert np.allclose(slope(X), np.round(X))
    gs.vjp_rule(rounded)(lambda g, out, x: g)
    assert np.allclose(slope(X), np.round(X) + X)
    assert np.allclose(pickle.loads(pickle.dumps(slope))(X), np.round(X) + X)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_a_plain_function_with_keywords_several_results_and_broadcasting(backend):
    def wave(x, a, kind="sin"):
        values = np.vectorize(getattr(math, kind), otypes=[float])(np.asarray(a * x).tolist())
        return values, {"twice": 2 * values}

    @gs.vjp_rule(wave)
    def wave_vjp(g, out, x, a, kind):
        other = wave(x, a, "cos")[0] if kind == "sin" else -wave(x, a, "sin")[0]
        total = (g[0] + 2 * g[1]["twice"]) * other
        return total * a, total * x, None

    def f(a, x):
        total = 0.0
        for _ in range(40):
            total += np.sum(wave(x, a=a)[1]["twice"]) / 40
        return total

    assert np.isclose(gs.grad(f, backend=backend)(2.0, X), np.sum(2 * X * np.cos(2 * X)))
    if backend == "numpy":
        curvature = gs.vmap(gs.hessian(lambda a: np.sum(wave(X, a)[0])))(X)
        assert np.allclose(curvature, [-np.sum(X**2 * np.sin(a * X)) for a in X])
        assert gs.verify(wave_vjp, at=[(X, 2.0, "cos")]).ok


def test_a_function_of_lists_and_of_lengths_that_vary():
    def reciprocal(x):
        return np.array([1 / float(item) for item in x])

    gs.vjp_rule(reciprocal)(lambda g, out, x: -g * out**2)
    slope = gs.grad(lambda x: np.sum(reciprocal(x[x > 0.5])) + reciprocal([x[0], 2.0])[0])
    assert np.allclose(slope(X), -1 / X**2)


def test_a_library_function_of_matrices():
    lyapunov = scipy.linalg.solve_continuous_lyapunov

    @gs.vjp_rule(lyapunov)
    def lyapunov_vjp(g, out, a, q):
        back = lyapunov(a.T, g)
        return -(back @ out.T + back.T @ out), back

    a, q = np.array([[-2.0, 0.5], [0.1, -1.0]]), np.eye(2)
    assert gs.verify(lyapunov_vjp, at=[(a, q)]).ok
    gs.check_grads(lambda a: np.sum(scipy.linalg.solve_continuous_lyapunov(a, q) ** 2), (a,))


def test_verification_at_given_operands_only():
    power = gs.define_op("my_power", np.power)
    right_above_zero = gs.vjp_rule(power)(lambda g, out, x, n: (g * n * np.abs(out / x), None))
    assert gs.verify(right_above_zero, at=[(1e-7, 3), (X, 2), (1e6, 3)]).ok
    assert not gs.verify(right_above_zero, at=[(X, 2), (-X, 2)]).ok
    assert not gs.verify(right_above_zero, at=[(X, 2.0)]).ok  # a float is varied too


@pytest.mark.parametrize("order", [1, 2])
def test_a_rule_holds_to_its_order_only(order):
    sine = gs.define_op("sine", np.sin)

    @gs.vjp_rule(sine, order=order)
    def sine_vjp(g, out, x):
        return g * (gs.stop_gradient(np.cos(x)) if order == 1 else np.cos(x))

    def f(x):
        return gs.scan(lambda y, _: (sine(y), None), x, None, length=2)[0]

    slope = np.cos(np.sin(X)) * np.cos(X)
    assert np.allclose(gs.jvp(f, (X,), (X,))[1], slope * X)
    assert np.allclose(gs.jacobian(f)(X), np.diag(slope))
    assert "order_limit" not in gs.grad(sine).lower(0.5).source
    highest = pickle.loads(pickle.dumps(sine))
    for _ in range(order):
        highest = gs.grad(highest)
    assert np.isclose(highest(0.5), np.sin(0.5 + order * np.pi / 2))
    with pytest.raises(gs.MissingGradientError, match=f"sine was declared with order={order}"):
        gs.grad(highest)(0.5)
    if order == 1:
        assert gs.verify(sine_vjp, at=[X]).ok
        with pytest.raises(gs.MissingGradientError, match="order=1"):
            gs.hessian(lambda x: np.sum(f(x)))(X)
        mixed = gs.grad(lambda a: gs.grad(lambda x: a * sine(x))(0.5))
        assert np.isclose(mixed(2.0), np.cos(0.5))
