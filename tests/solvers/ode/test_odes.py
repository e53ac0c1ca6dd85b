"""`solve_ivp` and `odeint` against SciPy itself. tests/fuzz/test_odes.py runs all the models."""

import pickle
import runpy

import numpy as np
import pytest
from scipy.integrate import ODEintWarning, odeint, solve_ivp
from scipy.interpolate import interp1d

import gradsmith as gs

from .models import TIGHT, TIMES, assert_close, check, pendulum, reaches_ground

NATIVE = pytest.param("native", marks=pytest.mark.native)


@pytest.mark.parametrize(
    "name",
    [
        "moving_times",
        "callable_object_and_options",
        "dense_output",
        "several_events",
        "complex_state",
        "odeint_with_options",
        "heat_by_BDF",
        "lockdown_at_fitted_times",
    ],
)
def test_gradient(name):
    check(name, "numpy")


@pytest.mark.parametrize("name", ["at_rest_to_second_order", "adjoint_with_moving_times"])
def test_hessian(name):
    check(name, "numpy", order=2)


@pytest.mark.native
def test_native_tangents_through_a_branch():
    check("kinks", "native")


def test_the_result_is_scipys_at_default_tolerances():
    def solve(k):
        results = [
            solve_ivp(pendulum, (0, 9), [1, 0], method, events=lambda t, y, *_: y[0], args=(k, 0.1))
            for method in ("RK23", "DOP853", "Radau", "BDF", "LSODA")
        ]
        return [dict(result) for result in results]

    for found, expected in zip(gs.jit(solve)(2.0), solve(2.0), strict=True):
        assert found.keys() == expected.keys()
        assert (found.pop("message"), found.pop("sol")) == (expected["message"], None)
        for key, value in found.items():
            np.testing.assert_allclose(value, expected[key], rtol=1e-6, atol=1e-9, err_msg=key)


def blows_up(a):
    return solve_ivp(lambda t, y: a * y**2, (0, 2), [1.0], t_eval=[0.5, 2])


@pytest.mark.parametrize("backend", ["numpy", NATIVE])
def test_a_failure_has_scipys_status_and_no_gradient(backend):
    def early(a):
        solution = blows_up(a)
        return solution.y[0, 0], (solution.success, solution.status, solution.message)

    both = gs.value_and_grad(early, has_aux=True, backend=backend)
    for a, slope in ((1.0, np.nan), (0.25, 0.5 / (1 - 0.125) ** 2)):
        (value, report), gradient = both(a)
        assert report == early(a)[1]
        np.testing.assert_allclose(value, early(a)[0], rtol=1e-9)
        np.testing.assert_allclose(gradient, slope, rtol=1e-3)


def test_a_failure_that_is_handled():
    def insisting(a):
        solution = blows_up(a)
        if not solution.success:
            raise RuntimeError(f"no luck: {solution.message}")
        return solution.y[0, -1]

    def forgiving(a):
        solution = blows_up(a)
        return solution.y[0, -1] if solution.success else 3 * a

    with pytest.raises(RuntimeError, match="no luck: Required step size"):
        gs.grad(insisting)(1.0)
    assert gs.grad(forgiving)(1.0) == 3


def test_a_failure_of_odeint_warns_and_has_no_gradient():
    both = gs.value_and_grad(lambda k: odeint(lambda y, t: np.cos(k * t), 0, [0, 1, 999])[1, 0])
    with pytest.warns(ODEintWarning, match="Excess work"):
        value, gradient = both(9.0)
    assert_close(value, np.sin(9) / 9)
    assert np.isnan(gradient)


def decay(k, times=TIMES):
    return solve_ivp(lambda t, y: -k * y, (0, 2), [1.0], t_eval=times, **TIGHT).y[0]


def test_transformations_saving_and_pickling(tmp_path):
    ks = np.array([0.5, 1.5])
    slopes = gs.vmap(lambda k: gs.jvp(decay, (k,), (3.0,))[1])
    expected = -3 * TIMES * np.exp(-ks[:, None] * TIMES)
    assert_close(slopes(ks), expected)
    jacobian = pickle.loads(pickle.dumps(gs.jacobian(decay)))
    jacobian.lower(0.5, TIMES).save(tmp_path / "saved.py")
    assert "import gradsmith" not in (tmp_path / "saved.py").read_text()
    saved = runpy.run_path(str(tmp_path / "saved.py"))["jacobian_decay"]
    assert_close(saved(1.5, TIMES), expected[1] / 3)


def test_times_are_checked_on_each_call():
    compiled = gs.jit(decay)
    compiled(1.0, TIMES)
    with pytest.raises(ValueError, match="not within `t_span`"):
        compiled(1.0, TIMES + 1)
    with pytest.raises(ValueError, match="not properly sorted"):
        compiled(1.0, TIMES[::-1])


def test_a_changed_attribute_of_an_event_is_noticed(monkeypatch):
    fall = lambda g: solve_ivp(lambda t, y: [y[1], -g], (0, 3), [2, 0], events=reaches_ground).t[-1]
    compiled = gs.jit(fall)
    assert compiled(1.0) == pytest.approx(2)
    monkeypatch.setattr(reaches_ground, "terminal", False)
    assert compiled(1.0) == 3


def test_sliding_along_a_jump_is_refused():
    def stuck(friction):
        rates = lambda t, y: 0.5 - friction * np.sign(y)
        return solve_ivp(rates, (0, 1.00001), [0.5], t_eval=[1.00001], rtol=1e-4).y[0, 0]

    with pytest.raises(RuntimeError, match="slides along a jump"):
        gs.grad(stuck)(1.0)


def test_a_choice_that_cannot_be_followed_warns():
    def winner(k):
        rates = lambda t, y: k * (np.arange(2) == np.argmin(y))
        return solve_ivp(rates, (0, 1), [0.0, 9.0], t_eval=[1]).y[0, 0]

    with pytest.warns(gs.AccuracyWarning, match="makes a choice"):
        assert gs.grad(winner)(2.0) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::gradsmith.AccuracyWarning")
def test_a_root_of_a_solution_that_starts_at_0():
    def total(k):
        return np.sum(np.sqrt(odeint(lambda y, t: k, 0.0, [0, 1, 4], **TIGHT)))  # 3 * sqrt(k)

    np.testing.assert_allclose(
        [gs.grad(total)(4.0), gs.hessian(total)(4.0)], [3 / 4, -3 / 32], 1e-6
    )


def test_a_lag_in_a_table_of_steps():
    """Its fill value is written through a mask, whose count is a size inside the rates."""
    table = interp1d([0, 1, 9], [2, 5, 5], "previous", bounds_error=False, fill_value=0.0)
    total = lambda lag: solve_ivp(lambda t, y: [table(t - lag)], (0, 3), [0.0], **TIGHT).y[0, -1]
    np.testing.assert_allclose(gs.grad(total)(0.4), -5, 1e-6)
