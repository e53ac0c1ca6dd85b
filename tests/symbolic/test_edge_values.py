"""Calls at unusual but documented arguments give the library's value, and the right derivatives."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import gradsmith as gs

X = np.array([0.7, 1.3, 0.4, 2.1])
POINTS = np.random.default_rng(0).normal(size=(30, 5))
TALL = np.random.default_rng(1).normal(size=(4, 2))
SINGULAR = np.array([[1.0, 2], [2, 4]])
POSITIVE = np.array([[4.0, 1], [1, 3]])
MINUTE = np.timedelta64(1, "m")
OPEN_KNOTS = [-np.inf, 0, 1, np.inf]

VALUES = {
    "lstsq, rcond=0": (lambda a: np.linalg.lstsq(a, X[:3], rcond=0)[0], np.ones((3, 2))),
    "lstsq, rcond=1": (lambda a: np.linalg.lstsq(a, X, rcond=1)[0], TALL),
    "interp, infinite knots": (lambda x: np.interp(x, OPEN_KNOTS, [0, 0, 1, 1]), [-3.0, 0.5]),
    "cosine distance to itself": (lambda a: np.sqrt(cdist(a, a, "cosine")) >= 0, POINTS),
    "norm, huge": (lambda x: scipy.linalg.norm(x), [1e200, 1e200]),
    "norm, tiny": (lambda x: scipy.linalg.norm(x), [1e-200, 1e-200]),
    "geomspace, wide": (lambda x: np.geomspace(x[0], x[1], 5), [1e-200, 1e200]),
    "cond, singular": (lambda a: np.linalg.cond(a, 1), SINGULAR),
    "binom, many trials": (lambda p: scipy.stats.binom.pmf(5 * 10**11, 10**12, p), 0.5),
    "rank of a vector": (lambda x: np.linalg.matrix_rank(x), X),
    "a ratio of durations": (lambda x: x * (np.timedelta64(60, "s") / MINUTE), X),
    "cho_factor, other triangle": (lambda a: scipy.linalg.cho_factor(a)[0], POSITIVE),
    "a default by position": (lambda a: np.linalg.svd(a, True, False, False), TALL),
    "a default by keyword": (lambda a: np.linalg.pinv(a=a, hermitian=False), TALL),
    "out by position": (lambda x: np.cumsum(x, 0, None, x.copy()), X),
    "a flag after overwrite_a": (lambda a: scipy.linalg.cholesky(+a, True, True, False), POSITIVE),
    "workers by position": (lambda x: scipy.fft.fft(+x, 4, 0, None, True, 2), X),
}


@pytest.mark.parametrize("name", VALUES)
def test_the_value_is_the_librarys(name):
    function, x = VALUES[name]
    assert_allclose(gs.jit(function)(np.array(x)), function(np.array(x)), rtol=1e-7)


def test_an_unsupported_flag_is_named_when_given_by_position():
    with pytest.raises(gs.TraceError, match="hermitian"):
        gs.jit(lambda a: np.linalg.matrix_rank(a, None, True))(POSITIVE)


# The value of each comes from a kernel or a special case, and its derivatives from a formula.
SMOOTH = {
    "lstsq": (lambda a: np.linalg.lstsq(a, X * a[0, 0], rcond=0)[0], TALL),
    "lstsq, residuals": (lambda a: scipy.linalg.lstsq(a, X)[1], TALL),
    "lstsq, singular values": (lambda a: scipy.linalg.lstsq(a, X)[3], TALL),
    "interp": (lambda x: np.interp(x[:2] / 3, np.cumsum(x) - 0.6, x**2), X),
    "interp, infinite knots": (lambda x: np.interp(x - 0.5, OPEN_KNOTS, x), X),
    "cdist": (lambda a: cdist(a[:2], a, "cosine"), TALL),
    "corrcoef": (lambda a: np.corrcoef(a.T), TALL),
    "norm, huge": (lambda x: scipy.linalg.norm(x * 1e200) / 1e200, X),
    "geomspace": (lambda x: np.geomspace(-x[0], -x[1], 4), X),
    "cond": (lambda a: np.linalg.cond(a, "fro"), POSITIVE),
    "binom": (lambda p: scipy.stats.binom.pmf(np.arange(4), 5, p / 3), X),
    "beta": (lambda x: scipy.stats.beta.pdf(x / 3, x[0], x[1]), X),
    "convolve": (lambda x: np.convolve(np.tile(x, 2), np.append(x, 1.0), "same") / 9, X),
    "kl_div": (lambda x: scipy.special.kl_div(x, x[::-1]), X),
}


@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@pytest.mark.parametrize("name", SMOOTH)
def test_two_orders_of_derivatives_match_differences(name):
    function, x = SMOOTH[name]
    direction, step = np.cos(np.arange(x.size)).reshape(x.shape), 1e-6

    def loss(x):
        return np.sum(np.sin(function(x)))

    def slope_of(f):
        return (f(x + step * direction) - f(x - step * direction)) / (2 * step)

    gradient = gs.grad(loss)
    assert_allclose(np.vdot(gradient(x), direction), slope_of(loss), 1e-6, 1e-8)
    assert_allclose(gs.hvp(loss)(x, direction), slope_of(gradient), 1e-5, 1e-7)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_batch_gives_what_each_example_does(name):
    function, x = SMOOTH[name]
    batch = np.stack([x, 0.9 * x + 0.05])
    assert_allclose(gs.vmap(function)(batch), [function(x) for x in batch], 1e-9, 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x.reshape(n, -1),
        lambda x, n: x.reshape(-1, 2, n).sum(0),
        lambda x, n: x[: 2 * n].reshape(n, -1),
        lambda x, n: x[:n].sum() + x.reshape(n, -1).shape[1],
    ],
)
def test_a_free_length_beside_a_run_time_zero_is_numpys_error(call):
    compiled, x = gs.jit(call), np.arange(12.0)
    for n in np.array([2, 3]):
        assert_allclose(compiled(x, n), call(x, n), strict=True)
    for function in (call, compiled):
        with pytest.raises(ValueError, match="cannot reshape"):
            function(x, np.int64(0))


@pytest.mark.parametrize("width", [3, 6, 11])
@pytest.mark.parametrize("call", [np.convolve, np.correlate])
def test_a_weight_that_is_not_finite_affects_only_the_elements_it_meets(call, width):
    def in_each_mode(a, v):
        return [call(a, v, mode) for mode in ("full", "same", "valid")]

    compiled, signal = gs.jit(in_each_mode), np.arange(-3.0, 5.0)
    for position, value in [(0, np.inf), (-1, np.nan), (1, -np.inf), (0, 2.0)]:
        weights = np.arange(1.0, width + 1)
        weights[position] = value
        with np.errstate(invalid="ignore"):
            pairs = zip(compiled(signal, weights), in_each_mode(signal, weights), strict=True)
        for found, expected in pairs:
            assert_allclose(found, expected)
