"""`gs.implicit`, and the warnings of the implicit function theorem."""

import dataclasses

import numpy as np
import pytest
from scipy import optimize

import gradsmith as gs

pytestmark = pytest.mark.filterwarnings("error")


def bisected(f, low, high):
    width = high - low
    for _ in range(60):
        width = width / 2
        low = np.where(f(low + width) > 0, low, low + width)
    return low


def cube_root(a):
    residual = lambda x: x**3 - a
    return gs.implicit(residual, bisected(residual, np.zeros_like(a), 9.0))


@pytest.mark.native
def test_bisection_gets_its_derivatives():
    def slopes(a):
        each = gs.grad(lambda a: np.sum(gs.vmap(cube_root)(a)))(a)
        return each, gs.elementwise_grad(gs.elementwise_grad(cube_root))(a)

    a = np.array([2.0, 8.0, 27.0])
    expected = a ** (-2 / 3) / 3, -2 / 9 * a ** (-5 / 3)
    np.testing.assert_allclose(gs.jit(slopes, backend="native")(a), expected)
    np.testing.assert_allclose(cube_root(a), np.cbrt(a))


def test_the_warning_of_a_bare_bisection_names_the_way_out():
    with pytest.warns(gs.AccuracyWarning, match=r"gs\.implicit"):
        gs.grad(lambda a: bisected(lambda x: x**3 - a, 0.0, 9.0))(2.0)


@dataclasses.dataclass
class State:
    matrix: np.ndarray
    scale: float


def test_a_nest_of_unknowns():
    def f(a):
        def residual(x):
            state, z = x["state"], x["z"]
            matrix = state.matrix @ state.matrix - a * np.eye(2)
            return {"z": z * z + a, "state": State(matrix, state.scale * state.matrix[0, 0] - 1)}

        x = gs.implicit(residual, {"state": State(2 * np.eye(2), 0.5), "z": 2j})
        return np.stack([x["state"].matrix[1, 1], x["state"].scale, x["z"].imag])

    np.testing.assert_allclose(gs.jacobian(f)(4.0), [1 / 4, -1 / 16, 1 / 4])


def test_many_independent_equations_make_no_matrix():
    def rates(flows):
        residual = lambda r: 1 - np.sum(flows / (1 + r[:, None]) ** np.arange(1, 3), axis=1)
        return np.sum(gs.implicit(residual, np.ones(len(flows))))

    flows = np.tile([1.0, 2.0], (100_000, 1))  # the dense Jacobian would take 80 GB
    np.testing.assert_allclose(gs.grad(rates)(flows), np.tile([2 / 3, 1 / 3], (100_000, 1)))


def test_a_large_sparse_system():
    def total(rate, leak):
        def residual(u):
            return np.roll(u, 1) + np.roll(u, -1) - 2 * u - leak * (u**3 - rate)

        return np.mean(gs.implicit(residual, np.full(50_000, 2.0)))

    both = gs.jit(lambda *args: (gs.grad(total)(*args), gs.hessian(total)(*args)))
    np.testing.assert_allclose(both(8.0, 1.0), [1 / 12, -1 / 144])
    with pytest.warns(gs.AccuracyWarning, match="singular"):
        assert np.isnan(both(8.0, 0.0)[0])


def test_a_solution_that_is_no_root_warns_on_that_call():
    slope = gs.grad(lambda a: gs.implicit(lambda x: x * x - a, np.float32(2)))
    assert slope(np.float32(4)) == 0.25
    with pytest.warns(gs.AccuracyWarning, match=r"is not a root.*test_implicit\.py"):
        slope(np.float32(5))


def test_bad_arguments():
    with pytest.raises(TypeError, match="residual first"):
        gs.implicit(1.0, np.sin)
    with pytest.raises(gs.ShapeError, match="one equation for each"):
        gs.grad(lambda a: gs.implicit(lambda x: np.sum(x) - a, np.ones(2))[0])(2.0)
    with pytest.raises(TypeError, match="must be a float"):
        gs.grad(lambda a: gs.implicit(lambda x: x - a, 2))(2.0)


def dependent_equations(a):
    return gs.implicit(lambda x: np.array([1, 3]) * (0.1 * x[0] + 0.7 * x[1] - a), [20.0, 0.0])[0]


DOUBTFUL = {
    "dependent equations": dependent_equations,
    "no root": lambda a: optimize.root(lambda x: x * x + a, 1.0).x[0],
    "out of iterations": lambda a: optimize.brentq(
        lambda x: np.exp(x) - a, 0, 9, maxiter=3, disp=False
    ),
    "a jump": lambda a: optimize.brentq(lambda x: x - a + 5 * (x > 1), 0, 9),
    "a kink": lambda a: optimize.minimize_scalar(lambda x: abs(x - a)).x,
    "stopped early": lambda a: optimize.minimize(
        lambda x: optimize.rosen(a * x), [-1, 1], options={"maxiter": 2}
    ).x[0],
    "a minimum at a jump": lambda a: (
        optimize.minimize_scalar(lambda x: x * x + 9 * (x < a), bounds=(1.8, 3)).x
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_failure_gives_no_plausible_gradient(name):
    with pytest.warns(gs.AccuracyWarning, match="NaN"):
        assert np.isnan(gs.grad(DOUBTFUL[name])(2.0))


def test_a_jacobian_that_is_all_but_singular_warns():
    redundant = lambda a: optimize.least_squares(lambda x: x[0] * x[1] * np.arange(3) - a, [1, 2])
    with pytest.warns(gs.AccuracyWarning):
        gs.grad(lambda a: redundant(a).x[0])(2.0)
    with pytest.warns(gs.AccuracyWarning, match="singular"):
        gs.grad(lambda a: optimize.newton(lambda x: x * x - a, 1.0, lambda x: 2 * x))(0.0)


def test_a_failure_that_the_function_handles_is_quiet():
    def f(a):
        found = optimize.root(lambda x: x * x + a, [1.0, 1.0])
        return found.x[0] if found.success else 3 * a

    np.testing.assert_allclose(gs.vmap(gs.grad(f))(np.array([-4.0, 4.0])), [-0.25, 3])


def test_a_solution_below_the_absolute_tolerance_warns():
    def place(scale, weight, xatol):
        cost = lambda x: weight * (x - scale) ** 2
        return optimize.minimize_scalar(cost, bounds=(0, 1e-5), options={"xatol": xatol}).x

    slope = gs.grad(place, 1)
    assert abs(slope(1e-6, 2.0, 1e-14)) < 1e-12
    with pytest.warns(gs.AccuracyWarning, match="mostly the solver's error"):
        slope(1e-6, 2.0, 1e-5)


def test_noise_round_a_root_of_0_does_not_warn():
    slope = gs.grad(lambda a, x: gs.implicit(lambda x: np.exp(x) - a, x))
    for x in np.geomspace(1e-18, 1e-8, 200):
        np.testing.assert_allclose([slope(1.0, x), slope(1.0, -x)], 1)


@pytest.mark.parametrize("count", [1, 20])
def test_a_tiny_unknown_is_judged_beside_large_ones(count):
    def tiny(a, found):
        def residual(x):
            return np.append(x[:-1] - 1e3 * a, a * x[-1] * (1 + 1e3 * x[-1]) - 1e-9 * x[0] / 2e3)

        return gs.implicit(residual, np.append(np.full(count, 2e3), found))[-1]

    slope = gs.grad(tiny)
    assert abs(slope(2.0, 5e-10)) < 1e-15
    for found in (0.0, 1e-9, 1e-6):
        with pytest.warns(gs.AccuracyWarning, match="mostly the solver's error"):
            slope(2.0, found)


def test_an_unknown_far_from_its_root_of_0_warns_beside_large_ones():
    residual = lambda x, a: np.array([x[0] - 1e6 * a, a * x[1]])
    slope = gs.grad(lambda a, y: gs.implicit(lambda x: residual(x, a), np.array([2e6, y]))[1])
    assert abs(slope(2.0, 1e-9)) < 1e-9
    with pytest.warns(gs.AccuracyWarning, match="mostly the solver's error"):
        slope(2.0, 50.0)


def test_tails_and_tiny_bounds_do_not_warn():
    data = np.exp(-np.arange(30.0))

    def f(a):
        field = optimize.minimize(lambda x: np.sum((x - a * data) ** 2) + x[0] ** 2, np.ones(30)).x
        held = optimize.minimize_scalar(lambda x: (x + a) ** 2, bounds=(1e-8, 9)).x
        return np.sum(field) + held

    assert gs.grad(f)(2.0) == pytest.approx(np.sum(data) - 0.5)
