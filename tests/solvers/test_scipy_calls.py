"""How calls of SciPy's root finders, minimisers and quadratures behave, their derivatives apart."""

import importlib.util
import pickle

import numpy as np
import pytest
from scipy import integrate, optimize

import gradsmith as gs
from tests.solvers.objectives import POINT, energy, equilibrium, kepler

pytestmark = pytest.mark.filterwarnings("error")


def square_root(a):
    return optimize.brentq(lambda x: x * x - a, 0, 9)


def test_result_objects_are_scipys():
    def solve(p):
        return (
            optimize.root(equilibrium, [1, 1], (p,)),
            optimize.minimize(energy, [0, 0], (p,), "Powell"),
            optimize.root_scalar(kepler, (p[0], p[1]), bracket=(0, 4)),
        )

    for found, expected in zip(gs.jit(solve)(POINT), solve(POINT), strict=True):
        assert type(found) is type(expected)
        assert expected.keys() - found.keys() <= {"direc"}
        for name in found.keys() & expected.keys():
            if isinstance(expected[name], str):
                assert found[name] == expected[name]
            else:
                np.testing.assert_allclose(found[name], expected[name], 1e-6, 1e-9)


def test_a_minimum_where_more_constraints_meet_than_are_needed():
    def least_cost(returns):
        budget = {"type": "eq", "fun": lambda w: np.sum(w) - 1}
        cost = lambda w: 0.1 * w @ w - returns @ w
        return optimize.minimize(cost, np.ones(3) / 3, bounds=[(0, 1)] * 3, constraints=budget).fun

    np.testing.assert_allclose(gs.grad(least_cost)(POINT), [0, -1, 0], atol=1e-8)


def test_errors_are_raised_by_the_call_that_meets_them():
    def checked(a):
        def residual(x):
            if x > a:
                raise OverflowError(f"{x} is too large")
            return x * x - a

        return optimize.brentq(residual, 0, 2)

    def or_else(a):
        try:
            return square_root(a)
        except ValueError:
            return 3 * a

    slope = gs.grad(checked)
    assert slope(2.25) == pytest.approx(1 / 3)
    with pytest.raises(OverflowError, match=r"2\.0 is too large"):
        slope(1.0)
    with pytest.raises(ValueError, match="different signs"):
        slope(9.0)
    assert [gs.grad(or_else)(a) for a in (4.0, -4.0)] == [pytest.approx(0.25), 3]


def test_a_comprehension_is_one_loop_that_solves_once():
    slopes = gs.grad(lambda a: sum([square_root(x) for x in a]))
    a = np.linspace(1, 9, 100)
    np.testing.assert_allclose(slopes(a), 0.5 / np.sqrt(a))
    code = [line.partition("#")[0] for line in slopes.lower(a).source.splitlines()]
    assert "".join(code).count("brentq(") == 2  # the first item, and the loop


def test_a_comprehension_that_no_loop_can_serve_is_unrolled():
    def f(a):
        names, shared = "abcde", np.zeros(1)
        named = [(names[i], square_root(a + i)) for i in range(5)]
        aliased = [(shared, square_root(a + i)) for i in range(5)]
        shared += a
        return dict(named)["e"] + aliased[3][0][0]

    assert gs.grad(f)(5.0) == pytest.approx(1 / 6 + 1)


def test_a_callback_with_effects_runs_only_on_constants():
    def counted(a):
        seen = []
        root = optimize.brentq(lambda x: seen.append(x) or x * x - a, 0, 9)
        return root, len(seen)

    assert gs.jit(lambda b: b * counted(4.0)[1])(1.0) == counted(4.0)[1]
    with pytest.raises(gs.TraceError, match="list"):
        gs.jit(counted)(4.0)


REFUSED = {
    "callback": lambda a: optimize.minimize(lambda x: (x - a) @ x, [0.0], callback=print).fun,
    "writes into an array": lambda a, out=np.zeros: (
        lambda kept: optimize.brentq(lambda x: np.add(x, a, out=kept)[0], -9, 9)
    )(out(1)),
    "omit": lambda a: optimize.curve_fit(np.add, [1.0], [a], 1, nan_policy="omit")[0][0],
    "only at run time": lambda a: a * ("x" in optimize.root(lambda x: x - a, 0).message),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause):
    with pytest.raises(gs.TraceError, match=cause):
        gs.grad(REFUSED[cause])(2.0)


def test_no_gradient_passes_a_diagnostic():
    with pytest.raises(gs.MissingGradientError, match="solver_call"):
        gs.grad(lambda a: integrate.quad(np.exp, 0, a)[1])(2.0)


def stepping(x, p):
    total = 0.0
    for k in range(40):
        if x > p + k:
            total = total + 1.0
    return total


@pytest.mark.parametrize(
    "integrand",
    [
        lambda x, p: np.where(x < p, 1.0, 0.0) * np.exp(-x),
        lambda x, p: np.exp(-x) * stepping(x, p),
        lambda x, p: (x % p) * (x < 2),
    ],
)
def test_a_jump_that_moves_warns(integrand):
    def f(p):
        return integrate.quad(integrand, 0, 3, (p,), points=[p, p + 1, p + 2, 2])[0]

    with pytest.warns(gs.AccuracyWarning, match="jumps at a place that moves"):
        gs.grad(f)(0.9)


def test_a_narrow_window_that_quad_sees_is_seen():
    with pytest.warns(gs.AccuracyWarning, match="jumps at a place that moves"):
        gs.grad(lambda p: integrate.quad(lambda x: 1.0 * ((x - 1) ** 2 < p), 0, np.inf)[0])(1e-4)


def test_a_kink_that_moves_has_a_right_gradient():
    def payoff(p):
        return integrate.quad(lambda x: np.maximum(x - p, 0) * np.exp(-x), 0, np.inf)[0]

    assert gs.grad(payoff)(0.9) == pytest.approx(-np.exp(-0.9), rel=1e-10)
    with pytest.warns(gs.AccuracyWarning, match="jumps at a place that moves"):
        gs.hessian(payoff)(0.9)


def test_derivatives_of_any_scale_meet_the_relative_tolerance():
    def f(p):
        return integrate.quad(lambda x: p[0] + 1e-20 * p[1] * np.sqrt(x) * (x < p[2]), 0, p[2])[0]

    expected = [4, 1e-20 * 16 / 3, 1]
    np.testing.assert_allclose(gs.grad(f)(np.array([1.0, 1.0, 4.0])), expected, rtol=1e-8)


def test_a_derivative_that_diverges_warns():
    with pytest.warns(gs.AccuracyWarning, match="may not exist"):
        gs.grad(lambda p: integrate.quad(lambda x: np.sqrt(x * x + p), 0, 1)[0])(0.0)


def distance(a):
    return integrate.quad(np.cos, 0, square_root(a))[0] + integrate.quad(lambda x: x**a, 0, 1)[0]


def test_saving_and_pickling(tmp_path):
    slope, expected = gs.grad(distance), np.cos(2) / 4 - 1 / 25
    assert pickle.loads(pickle.dumps(slope))(4.0) == pytest.approx(expected)
    path = tmp_path / "saved.py"
    slope.lower(4.0).save(path)
    spec = importlib.util.spec_from_file_location("saved", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.grad_distance(4.0) == pytest.approx(expected)
    a = gs.tensor("a", ())
    built = gs.function([a], gs.gradients(distance_in_graph(a), [a]))
    assert pickle.loads(pickle.dumps(built))(4.0)[0] == pytest.approx(expected)


distance_in_graph = gs.jit(distance)
