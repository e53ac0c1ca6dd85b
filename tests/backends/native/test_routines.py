"""Linear algebra, sorting and searching inside native loops, against NumPy and SciPy."""

import re

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import gradsmith as gs

pytestmark = pytest.mark.native


def left_to_python(lowered):
    return re.search("between the kernels.*(scan|while_loop|cond)", str(lowered.explain()))


def in_a_loop(f):
    """`f` on each item of its arguments' first axis, as one native loop."""

    def step(state, items):  # the state keeps the loop from becoming array code
        return np.sin(state), f(*[np.where(state < 1, x, 0) for x in items])

    run = gs.jit(lambda *xs: gs.scan(step, 0.5, xs)[1], backend="native")
    run.cache_clear()

    def checked(*xs):
        lowered = run.lower(*xs)
        assert "for step" in lowered.source and not left_to_python(lowered)
        return run(*xs)

    return checked


def assert_like_numpy(f, *xs, tolerance=1e-9):
    expected = zip(*[f(*items) for items in zip(*xs)])
    for number, (found, truth) in enumerate(zip(in_a_loop(f)(*xs), expected, strict=True)):
        np.testing.assert_allclose(found, truth, tolerance, tolerance, err_msg=str(number))
        assert found.dtype == truth[0].dtype


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1), "d"), ((3, 3), "d"), ((11, 11), "d"), ((2, 35, 35), "d"), ((2, 4, 4), "f")],
)
def test_solves_and_factorisations(shape, dtype):
    def results(a, b):
        positive = a @ a.mT + np.eye(shape[-1], dtype=dtype)
        return (
            np.linalg.solve(a, b),
            np.linalg.solve(a.mT, b[..., :1]),
            np.linalg.inv(a),
            *np.linalg.slogdet(a),
            np.linalg.det(a),
            np.linalg.cholesky(positive),
        )

    a, b = np.random.default_rng(0).normal(size=(2, 40, *shape)).astype(dtype)
    assert_like_numpy(results, a, b, tolerance=1e-7 if dtype == "d" else 5e-3)


@pytest.mark.parametrize(("n", "columns"), [(5, ()), (40, ()), (40, (3,))])
def test_triangular_solves(n, columns):
    def results(a, b):
        return [
            scipy.linalg.solve_triangular(a, b, trans, lower, unit, check_finite=False)
            for trans in (0, 1)
            for lower in (False, True)
            for unit in (False, True)
        ]

    rng = np.random.default_rng(0)
    assert_like_numpy(
        results, rng.normal(size=(40, n, n)) / n + np.eye(n), rng.random((40, n, *columns))
    )


@pytest.mark.parametrize(
    "f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0])]
)
def test_a_singular_matrix_raises_and_nan_does_not(f):
    run, a = in_a_loop(f), np.tile(np.eye(2), (40, 1, 1))
    a[7] = np.nan
    assert np.isnan(run(a)[7]).any()
    a[30] = [[1, 2], [2, 4]]
    with pytest.raises(np.linalg.LinAlgError):
        run(a)


def test_the_gradient_of_a_determinant_at_every_rank():
    rng = np.random.default_rng(0)
    a = np.array(
        [rng.integers(-3, 4, (3, r % 4)) @ rng.integers(-3, 4, (r % 4, 3)) for r in range(40)]
    )
    cofactors = np.cross(a[:, [1, 2, 0]], a[:, [2, 0, 1]])
    np.testing.assert_allclose(in_a_loop(gs.grad(np.linalg.det))(a * 1.0), cofactors, atol=1e-9)


def test_sorting_and_searching_with_ties_and_nan():
    def results(x, y):
        few, many = np.sort(x[0, :5]), np.sort(x, None)
        return (
            np.argsort(x, 0, stable=True),
            np.sort(x, 1),
            np.median(np.nan_to_num(x), axis=1),
            *[np.searchsorted(e, y, side) for e in (few, many) for side in ("left", "right")],
            np.searchsorted(many, y[0]),
            np.sum(np.flatnonzero(y > 0) ** 2),
            np.sum(np.sort(y[y > 0])[:2]),
        )

    rng = np.random.default_rng(0)
    x, y = (rng.choice([-1, 0, 1, 2.5, 7, np.nan], shape) for shape in [(40, 3, 13), (40, 9)])
    assert_like_numpy(results, x, y)


def kalman(noise):
    move, x, covariance, total = np.eye(3) + np.eye(3, k=1), np.zeros(3), np.eye(3), 0.0
    for reading in np.cos(np.arange(80.0)).reshape(40, 2):
        x, covariance = move @ x, move @ covariance @ move.T + np.diag(noise[:3])
        spread, surprise = covariance[:2, :2] + np.diag(noise[3:]), reading - x[:2]
        gain = covariance[:, :2] @ np.linalg.inv(spread)
        x, covariance = x + gain @ surprise, covariance - gain @ covariance[:2]
        total += surprise @ np.linalg.solve(spread, surprise) + np.linalg.slogdet(spread)[1]
    return total


def reservoirs(leak):
    level, total = np.zeros(5), 0.0
    for fall in np.cos(np.arange(200.0)).reshape(40, 5) ** 2:
        level += fall - leak * np.interp(level, [0.0, 1.0, 3.0], [0.0, 0.2, 1.0])
        full = level > 2.0
        level[full] = 2.0 + 0.1 * (level[full] - 2.0)
        total += np.sort(level)[1] + np.prod(level) + np.sum(scipy.special.gammaln(level + 1))
    return total


def driven_spin(drive):
    state, coupling = np.array([1, 0, 0], complex), 1j * (np.eye(3, k=1) - np.eye(3, k=-1))
    for step in range(40):
        state = state - 0.1j * (np.diag(drive[:3]) + drive[step % 5] * coupling) @ state
        if state[0].real > 0.5:
            state = state * np.exp(0.1j * drive[4])
        state = state / np.sqrt(np.sum(abs(state) ** 2))
    return abs(state[1]) ** 2 + state[0].imag


@pytest.mark.parametrize("f", [kalman, reservoirs, driven_spin])
def test_gradients_run_in_kernels(f):
    x, run = np.array([0.3, 1.1, 0.9, 0.5, 0.7]), gs.grad(f, backend="native")
    differences = [(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(run(x), differences, rtol=1e-5)
    assert not left_to_python(run.lower(x))


def test_interpolation_at_and_beyond_the_knots():
    def results(x, values):
        knots = np.array([-1.0, 0.0, 0.0, 2.0, 5.0])
        return np.interp(x, knots, values), np.interp(x, knots[:1], values[:1])

    rng = np.random.default_rng(0)
    x = rng.choice([-3, -1, -0.5, 0, 0.7, 2, 4, 5, 9, np.inf, np.nan], (40, 12))
    assert_like_numpy(results, x, rng.choice([1, -2, 3.5, np.inf], (40, 5)), tolerance=0)


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
def test_complex_arithmetic(dtype):
    def results(z, w):
        written = z.copy()
        written[1:] += np.cumsum(w[:-1])
        products = z * w, z / w, np.reciprocal(w), np.square(z), z @ w, np.outer(z, w).sum(0)
        functions = np.exp(z), np.sin(z), np.cos(z), np.sign(z), abs(z), z.conj(), z.imag
        return *products, *functions, written, np.where(z == w, 2j, z.real), z.astype(bool)

    rng = np.random.default_rng(0)
    z, w = (rng.choice([0, 1, -0.5, 3], (2, 40, 6, 2)) @ [1, 1j]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_like_numpy(results, z, w, tolerance=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_a_large_matrix_that_is_factorised_before_the_loop(is_symmetric):
    def implicit_steps(a, x):
        for _ in range(40):
            x = np.tanh(np.linalg.solve(a, x)) + 0.5
        return np.sum(x * x)

    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(60, 60)) / 20, rng.normal(size=60)
    a, run = (
        np.eye(60) + (a @ a.T if is_symmetric else a),
        gs.grad(implicit_steps, 1, backend="native"),
    )
    step = 1e-6 * rng.normal(size=60)
    value = gs.jit(implicit_steps, backend="native")
    np.testing.assert_allclose(value(a, x), implicit_steps(a, x))
    difference = (implicit_steps(a, x + step) - implicit_steps(a, x - step)) / 2
    np.testing.assert_allclose(run(a, x) @ step, difference, atol=1e-12)
    assert not left_to_python(value.lower(a, x))


def test_large_products_in_every_layout():
    def results(a, b):
        return a @ b, b.T @ a.T, a.T @ a, b @ b.T, np.einsum("ij,jk->ki", a, b)

    rng = np.random.default_rng(0)
    assert_like_numpy(results, rng.normal(size=(33, 170, 180)), rng.normal(size=(33, 180, 190)))


def test_a_discarded_nan_stays_out_of_a_large_product():
    def gradient(a, b):
        return gs.grad(lambda a: np.sum(np.where(b[0] == b[0], np.tanh(a @ b), 0)))(a)

    a, b = np.random.default_rng(0).normal(size=(2, 33, 170, 170)) / 13
    b[:, :, 5] = np.nan
    kept = np.delete(b, 5, axis=2)
    expected = (1 - np.tanh(a @ kept) ** 2) @ kept.mT
    np.testing.assert_allclose(in_a_loop(gradient)(a, b), expected, atol=1e-12)
