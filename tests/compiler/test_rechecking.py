"""`recheck=`. Expected values are from Taylor series, unless a test says otherwise."""

import pickle
import runpy
import types
import warnings

import mpmath
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.special

import gradsmith as gs
from gradsmith.compiler.rechecking import Rechecker
from gradsmith.rewrite.recheck import limits
from gradsmith.rewrite.wide import values

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "error::gradsmith.AccuracyWarning"
)
both = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("native", marks=pytest.mark.native)]
)


def exprel(x):
    """1 + x / 2 + x**2 / 6 + x**3 / 24 + ..., in a spelling that no stability rule knows."""
    return np.where(x == 0, 1.0, (np.sinh(x) + np.cosh(x) - 1) / x)


def exprel_slope(x):
    return (x * np.exp(x) - np.expm1(x)) / x**2


def total(x):
    return np.sum(exprel(x))


X, SLOPES = np.array([0.0, 1.0]), np.array([0.5, 1.0])


def assert_close(found, expected, rtol=1e-12):
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-14)


@pytest.fixture
def work(monkeypatch):
    """How many calls reached the interpreter, and how many operations those took."""
    seen = types.SimpleNamespace(calls=0, alarms=0, operations=0)

    def counting(owner, name, counter, amount=lambda *_: 1):
        original = getattr(owner, name)

        def counted(*args):
            result = original(*args)
            setattr(seen, counter, getattr(seen, counter) + amount(*args))
            return result

        monkeypatch.setattr(owner, name, counted)

    counting(Rechecker, "__call__", "alarms")
    counting(Rechecker, "_rechecked", "calls")
    counting(values.Budget, "spend", "operations", lambda budget, amount, node: amount)
    return seen


# ---- the keyword


def test_the_keyword_and_its_default():
    slope = gs.grad(total)
    assert_close(slope(X), SLOPES)
    assert_close(gs.grad(total, recheck="never")(X), [0, 1])
    assert_close(gs.jit(lambda x: gs.grad(total, recheck="never")(x))(X), [0, 1])
    with gs.set_defaults(recheck="never"):
        assert_close(slope(X), [0, 1])
        assert_close(gs.grad(total, recheck="auto")(X), SLOPES)
    assert_close(slope(X), SLOPES)
    assert_close(pickle.loads(pickle.dumps(gs.grad(total, recheck="never")))(X), [0, 1])
    for call in (lambda: gs.grad(total, recheck=True), lambda: gs.set_defaults(recheck="yes")):
        with pytest.raises(ValueError, match="recheck must be one of"):
            call()


def test_always_cures_cancellation_and_keeps_conventions():
    x = np.array([1e-9, 0.0, 2.0])
    slope = gs.grad(lambda x: np.sum(exprel(x) + np.abs(x - 2)), recheck="always")
    assert_close(slope(x), [1e-9 / 3 - 0.5, -0.5, exprel_slope(2.0)])


def saved(compiled, folder, *args):
    lowered = compiled.lower(*args)
    return runpy.run_path(str(lowered.save(folder / "saved.py")))[lowered.name]


@pytest.mark.parametrize(
    "keywords",
    [{}, {"recheck": "always"}, pytest.param({"backend": "native"}, marks=pytest.mark.native)],
)
def test_a_saved_module_warns_at_a_singular_point(keywords, tmp_path):
    slope = saved(gs.grad(total, **keywords), tmp_path, X)
    assert_close(slope(X + 1), exprel_slope(X + 1))
    with pytest.warns(gs.AccuracyWarning, match="saved module") as caught:
        assert_close(slope(X), [0, 1])
    assert [x.filename for x in caught if x.category is gs.AccuracyWarning] == [__file__]


def test_a_saved_module_is_quiet_on_request_and_at_ties_that_never_part(tmp_path):
    assert_close(saved(gs.grad(total, recheck="never"), tmp_path, X)(X), [0, 1])

    def pairs(x):
        return np.sum(exprel(x[:, None] - x))

    slope = saved(gs.grad(pairs), tmp_path, X)
    assert_close(slope(X), (exprel_slope(-1.0) - exprel_slope(1.0)) * np.array([1, -1]))
    with pytest.warns(gs.AccuracyWarning, match="saved module"):
        slope(np.ones(2))


# ---- every order and transformation


@both
def test_transformations(backend):
    with gs.set_defaults(backend=backend):
        assert_close(gs.value_and_grad(total)(X)[1], SLOPES)
        assert_close(gs.jacobian(exprel)(X), np.diag(SLOPES))
        assert_close(gs.jvp(exprel, (X,), (X + 2,))[1], SLOPES * (X + 2))
        assert_close(gs.vjp(exprel, X)[1](X + 2)[0], SLOPES * (X + 2))
        assert_close(gs.vmap(gs.grad(exprel))(X), SLOPES)
        assert_close(gs.hessian(total)(X), np.diag([1 / 3, np.e - 2]))


def test_more_transformations():
    assert_close(gs.grad(gs.grad(gs.grad(exprel)))(0.0), 1 / 4)
    assert_close(gs.hvp(total)(X, X + 3), [1, 4 * (np.e - 2)])
    assert_close(gs.jacobian(exprel, sparse=True)(X).diagonal(), SLOPES)
    assert_close(gs.grad(lambda x: np.sum(gs.vmap(exprel)(x)))(X), SLOPES)
    assert_close(gs.grad(total, dynamic={"x": 0})(np.zeros(3)), [0.5] * 3)
    assert_close(gs.grad(total, optimize="none")(X), SLOPES)
    found = gs.grad(lambda p: exprel(p["a"] - p["b"]))({"a": 3.0, "b": 3.0})
    assert_close([found["a"], found["b"]], [0.5, -0.5])
    narrow = gs.grad(total)(X.astype(np.float32))
    assert narrow.dtype == np.float32
    assert_close(narrow, SLOPES, rtol=1e-6)


@both
def test_a_derivative_inside_a_compiled_function(backend):
    def descend(x):
        for _ in range(20):
            x = x - 0.1 * gs.grad(exprel)(x)
        return x, np.nan_to_num(gs.grad(lambda y: np.cos(np.sqrt(y)))(0.0))

    expected = -0.05
    for _ in range(19):
        expected -= 0.1 * exprel_slope(expected)
    assert_close(gs.jit(descend, backend=backend)(0.0), [expected, -0.5], rtol=1e-10)


def test_a_symbolic_graph():
    x, unused = gs.tensor("x", ("n",)), gs.tensor("unused")
    (slope,) = gs.gradients(total(2 * x), [x])
    (curvature,) = gs.gradients(slope, [x])
    found = pickle.loads(pickle.dumps(gs.function([x], [slope + 1, curvature])))(X / 2)
    assert_close(found, [2 * SLOPES + 1, [4 / 3, 4 * (np.e - 2)]])
    assert_close(gs.function([x], slope, recheck="never")(X / 2), [0, 2])
    assert_close(gs.function([x], gs.gradients(x @ x + unused, [x]))(X), [2 * X])


def test_each_example_of_a_batch_is_judged_alone():
    slope = gs.vmap(gs.grad(lambda x, fill: np.where(x == 0, fill, exprel(x))))
    assert_close(slope(np.zeros(3), np.array([1.0, 5.0, np.nan])), [0.5, 0, 0])


# ---- control flow, and other kinds of op


@both
def test_a_guard_in_a_branch_in_a_loop(backend):
    def f(x):
        result = 1.0
        for item in x:
            if item == 0:
                result = result * 1.0
            else:
                result = result * np.tanh(item / 2) * (np.exp(item) + 1) / item
        return result

    assert_close(gs.grad(f, backend=backend)(X), [0.5 * (np.e - 1), 1])


def three_ways(x):
    if x > 0:
        return np.expm1(x)
    if x < 0:
        return x
    return 0.0


def test_guards_and_kinks_in_other_spellings():
    def f(x):
        growth = np.exp(x[8] + 800)
        parts = [
            three_ways(x[0]),
            gs.nn.relu(x[1]) - gs.nn.relu(-x[1]),
            np.maximum(np.minimum(x[2], 0), x[2]),
            np.nan_to_num(np.tan(x[3] + x[3] ** 2) / x[3], nan=1.0),
            np.hypot(x[4], x[5]) * np.cos(np.arctan2(x[5], x[4]) - np.pi / 4) * np.sqrt(2),
            np.where(np.abs(x[6]) > 0, np.sin(x[6]) ** 2 / x[6], 0.0),
            np.sign(x[7]) * np.sqrt(x[7] * x[7]),
            np.arcsinh(growth) if x[8] > -30 else growth,
        ]
        return sum(parts)

    assert_close(gs.grad(f)(np.zeros(9)), np.ones(9))
    assert_close(gs.grad(three_ways)(0.0), 1)
    assert_close(gs.grad(lambda x: np.nan_to_num(1 / np.tanh(x) - 1 / x))(0.0), 1 / 3)
    on_both_edges = gs.grad(lambda x: np.cos(np.sqrt(x[0])) + np.arccos(x[1]) ** 2)
    assert_close(on_both_edges(X), [-0.5, -2])


def test_a_followed_path():
    def f(power, y):
        kind = "log" if power == 0 else "power"
        return np.sum(np.log(y) if kind == "log" else (y**power - 1) / power)

    y, slope = np.array([2.0, 5.0]), gs.grad(f)
    for _ in range(2):
        assert_close(slope(0.0, y), np.sum(np.log(y) ** 2) / 2)
        assert_close(slope(1.0, y), np.sum(y * np.log(y) - y + 1))
        y = y + 1


def test_complex_numbers():
    assert_close(gs.grad(lambda z: np.real((2 + 1j) * exprel(z)))(0j), 1 - 0.5j)
    assert_close(gs.grad(lambda x: np.imag(exprel(1j * x)))(0.0), 0.5)


A = np.array([[2.0, 0.5], [0.5, 1.0]])
THROUGH = {
    "solve": lambda x: np.linalg.solve(A + x, A[0])[1],
    "det": lambda x: np.linalg.det(A + x * A**2) + np.linalg.slogdet(A + x)[1],
    "cholesky": lambda x: np.linalg.cholesky(A + x)[1, 1] + np.linalg.qr(A + x)[1][0, 1],
    "spectra": lambda x: np.linalg.eigvalsh(A + x)[0] + np.linalg.svd(A[:1] + x)[2][0, 1],
    "expm": lambda x: scipy.linalg.expm(A * x)[0, 1],
    "sequences": lambda x: np.prod(np.cumsum(np.cumprod(A[0] + x))) + np.max(A * (1 + x)),
    "fft": lambda x: np.fft.irfft(np.fft.rfft(np.convolve(A[0] + x, A[1] - x)) ** 2, 3)[1],
    "special": lambda x: scipy.special.gammaln(2 + x) + scipy.special.erf(x) + 2**x + np.exp2(x),
    "softmax": lambda x: scipy.special.softmax(A[0] * x)[0] + np.sinc(x + 0.25),
}


@pytest.mark.parametrize("g", THROUGH.values(), ids=THROUGH)
def test_a_difference_quotient_through(g):
    """Its slope at 0 is half the curvature of g, for which plain differences are the reference."""
    h = 1e-3
    near, far = (np.array([g(k * h), g(-k * h)]) for k in (1, 2))
    slope = gs.grad(g)(0.0)
    curvature = (16 * near.sum() - far.sum() - 30 * g(0.0)) / (12 * h * h)
    quotient = lambda x, zero: np.where(x == 0, slope, (g(x) - g(zero)) / x)
    assert_close(gs.grad(quotient)(0.0, 0.0), curvature / 2, rtol=1e-6)


@pytest.mark.parametrize("spectrum", [(1, 1 + 1e-13, 3), (0, 1e-13, 1)])
def test_eigenvalues_that_almost_repeat(spectrum):
    """The projector on the pair is 1 minus that on the last eigenvector, which is regular."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    a, probe = (turn * spectrum) @ turn.T, np.arange(9.0).reshape(3, 3) ** 2

    def pair(a):
        v = np.linalg.eigh(a)[1]
        return np.sum(probe * (np.outer(v[:, 0], v[:, 0]) + np.outer(v[:, 1], v[:, 1])))

    def rest(a):
        v = np.linalg.eigh(a)[1][:, 2]
        return -v @ probe @ v

    assert_close(gs.grad(pair)(a), gs.grad(rest, recheck="never")(a), rtol=1e-10)


def test_points_that_are_singular_only_as_floats_round():
    def f(x):
        root = np.where(x[0] == 0, 0.25 * np.sqrt(2), (np.sqrt(2 + x[0]) - np.sqrt(2)) / x[0])
        wave = np.where(x[1] == 1, -np.pi * np.e, np.exp(x[1]) * np.sin(np.pi * x[1]) / (x[1] - 1))
        return root + wave + exprel(x[2] * 3 - 0.30000000000000004)

    expected = [-(2**-1.5) / 8, -np.pi * np.e, 1.5]
    assert_close(gs.grad(f)(np.array([0.0, 1.0, 0.1])), expected)


def test_the_users_mpmath_is_left_alone():
    with mpmath.workdps(5):
        assert_close(gs.grad(total)(X), SLOPES)
        assert mpmath.mp.dps == 5


# ---- what stays


def test_poles_nans_kinks_and_jumps_stay():
    def f(x):
        return np.stack(
            [
                np.sqrt(x[0]),
                np.log(x[1]),
                np.sin(x[2]) / x[2],
                np.where(x[3] == 0, 0.0, np.abs(x[3]) * 1e-30),
                np.where(x[4] == 0, 1e-30, x[4] * 1e-30),
                np.sign(x[5]) * np.abs(x[5] + 1),
                np.where(x[6] == 0, 0.0, x[6] * np.log(x[6])),
                np.sqrt(x[7] - 1),
                np.exp(x[8] + 800),
                np.sqrt((x[9] + 0.1) + 0.2 - 0.30000000000000004),
                exprel(x[10]),
            ]
        )

    plain = gs.elementwise_grad(f, recheck="never")(np.zeros(11))
    np.testing.assert_array_equal(gs.elementwise_grad(f)(np.zeros(11)), [*plain[:-1], 0.5])


def test_draws_and_writes_happen_once():
    rng, twin, log = np.random.default_rng(3), np.random.default_rng(3), []

    def f(x, calls):
        calls += 1
        log.append(x * 2)
        return rng.normal() * exprel(x)

    calls = np.zeros(1)
    step = gs.jit(lambda x, calls: (gs.grad(f)(x, calls), np.add(calls, 1, out=calls))[0])
    for _ in range(2):
        assert_close(step(0.0, calls), twin.normal() / 2)
    assert (rng.random(), calls[0], log) == (twin.random(), 2, [0, 0])


# ---- warnings, and work


def line_of(caught):
    warning = caught.pop(gs.AccuracyWarning)
    return warning.filename, warning.lineno


def test_an_op_without_a_wide_form_warns_of_its_line():
    sine = gs.define_op("sine", lambda x: np.sin(x), elementwise=True)
    gs.vjp_rule(sine)(lambda g, out, x: g * np.cos(x))

    def f(x):
        top = sine(x)
        return np.where(x == 0, 1.0, top / x)

    with pytest.warns(gs.AccuracyWarning, match="sine has no form in wide") as caught:
        assert gs.grad(f)(0.0) == 0
    assert line_of(caught) == (__file__, f.__code__.co_firstlineno + 1)


def test_past_the_budget_the_plain_result_comes_at_once_with_a_warning(work):
    with pytest.warns(gs.AccuracyWarning, match="more than its budget") as caught:
        assert not gs.grad(total)(np.zeros(1_000_000)).any()
    assert line_of(caught) == (__file__, exprel.__code__.co_firstlineno + 2)
    assert work.operations <= limits.BUDGET


@both
def test_only_what_follows_a_singular_element_is_wide(backend, work):
    t = np.linspace(0, 1, 100_000) + 1
    loss = lambda k, t: np.log(np.sum(exprel(k - t) ** 2))
    u = 1.0 - t[1:]
    ratios = np.expm1(u) / u
    expected = (1 + 2 * np.sum(ratios * exprel_slope(u))) / (1 + np.sum(ratios**2))
    assert_close(gs.grad(loss, backend=backend)(1.0, t), expected, rtol=1e-9)
    assert work.operations < 5 * len(t)  # one wide exponential of each would count 20


def relu_network(weights, X):
    for W in weights:
        z = np.maximum(X @ W, 0) @ W
        X = gs.nn.relu(np.where(z > 0, z, 0.1 * z) @ W)
    return np.mean((X - 1) ** 2)


def lasso(w, X):
    penalty = np.sum(np.abs(w)) + np.sum(np.abs(np.diff(w))) + np.linalg.norm(w)
    return np.sum((X @ w - 1) ** 2) + penalty + np.sum(np.maximum(w, 0))


@both
def test_true_kinks_and_fixed_elements_set_off_nothing(backend, work):
    X, t = np.arange(12.0).reshape(4, 3), np.arange(100_000.0)
    with gs.set_defaults(backend=backend):
        gs.grad(lasso)(np.zeros(3), X)
        gs.hessian(lambda w, X: np.sum((X @ w) ** 2) + np.sum(np.abs(w)))(np.zeros(3), X)
        gs.grad(relu_network)([-np.ones((3, 3))] * 3, X)
        fixed = lambda k, t: np.sum(np.exp(-k / t) + np.cbrt(k * t) + 1 / (1 + k / t))
        assert np.isfinite(gs.grad(fixed)(1.0, t))
    assert work.alarms == 0


def test_ties_that_never_part_are_not_interpreted(work):
    def energy(x):
        r = np.sqrt(np.sum((x[:, None] - x) ** 2, axis=-1))
        return np.sum(np.where(r == 0, 0.0, 1 / r))

    assert_close(gs.grad(energy)(np.array([[0.0, 0.0], [2.0, 0.0]])), [[0.5, 0], [-0.5, 0]])
    assert work.calls == 0


def test_a_solver_that_fails_has_the_last_word(work):
    slope = gs.grad(lambda a: scipy.optimize.fsolve(lambda x: x * x + a, 1.0)[0])
    with pytest.warns(gs.AccuracyWarning) as caught:
        assert np.isnan(slope(1.0))
    assert [x.category for x in caught].count(gs.AccuracyWarning) == 1
    assert work.operations < 10_000


def test_real_nans_and_overflow_take_little_work(work):
    def decay(k):
        y = 1.0
        for _ in range(100_000):
            y = y - 1e-3 * np.sqrt(k * y)
        return y

    fails = gs.define_op("fails", lambda x: x * np.nan, elementwise=True)
    gs.vjp_rule(fails)(lambda g, out, x: fails(g))
    x = np.linspace(1, 2, 100_000)
    assert np.isnan(gs.grad(lambda x: np.sum(np.sqrt(-x)))(x)).all()
    assert np.isnan(gs.grad(lambda x: np.sum(fails(x)))(x)).all()
    assert np.isnan(gs.value_and_grad(decay)(-1.0)[1])
    with warnings.catch_warnings(action="ignore", category=gs.AccuracyWarning):
        assert np.isnan(gs.grad(decay)(-1.0))
        assert np.isinf(gs.grad(lambda x: np.sum(np.exp(800 * x)))(x)).all()
    assert work.operations < 50_000


def test_a_guard_inside_a_solver_warns():
    def inverse_box_cox(power):
        transform = lambda x: np.log(x) if power == 0 else (x**power - 1) / power
        return scipy.optimize.brentq(lambda x: transform(x) - 0.7, 1, 9)

    slope = gs.grad(inverse_box_cox)
    assert_close(slope(1.0), 0.7 - 1.7 * np.log(1.7), 1e-9)  # of (1 + 0.7 * power) ** (1 / power)
    with pytest.warns(gs.AccuracyWarning, match="singular point"):
        slope(0.0)


@pytest.mark.parametrize(
    "change", [[[0, 1, 0], [2, 0, 1], [1, 1, 0]], np.eye(3, k=1) - np.eye(3, k=-1)]
)
def test_a_matrix_function_by_eig_at_a_repeated_eigenvalue(change):
    """The second change makes a complex pair of it."""
    a, change = np.diag([1.0, 1.0, 2.0]), np.array(change, float)

    def element(x):
        w, v = np.linalg.eig(a + x * change)
        return (v * np.exp(w) @ np.linalg.inv(v))[0, 1].real

    assert_close(gs.grad(element)(0.0), scipy.linalg.expm_frechet(a, change)[1][0, 1], 1e-9)


def test_a_steady_state_beside_repeated_eigenvalues_is_not_rechecked(monkeypatch):
    def share(rate):
        w, v = np.linalg.eig(np.outer([rate, 1, 1], np.ones(3)) - (rate + 2) * np.eye(3))
        steady = v[:, np.argmax(w.real)].real
        return steady[0] / steady.sum()

    monkeypatch.setattr(Rechecker, "_rechecked", lambda *_: pytest.fail("rechecked"))
    assert_close(gs.grad(share)(2.0), 2 / 4**2)


def test_a_guard_that_holds_all_along_an_integral_or_an_ode_warns():
    def integral(a):
        return scipy.integrate.quad(lambda x: np.where(a * x == 0, 0, np.sin(a * x)), 1, 2)[0]

    def at_rest(push):
        rates = lambda y, t: push - np.sign(y) * np.log1p(abs(y))
        return scipy.integrate.odeint(rates, 0.0, [0, 1], rtol=1e-11, atol=1e-11)[-1, 0]

    for f in (integral, at_rest):
        slope = gs.grad(f)
        assert_close(slope(0.5), (f(0.501) - f(0.499)) / 0.002, 1e-5)
        with pytest.warns(gs.AccuracyWarning, match="singular point"):
            slope(0.0)
