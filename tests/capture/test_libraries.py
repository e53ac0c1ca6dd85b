"""Python functions of NumPy, SciPy and scikit-learn are traced through their source."""

import traceback
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, linalg, optimize, signal, stats
from scipy.spatial import distance
from sklearn import metrics, preprocessing, utils
from sklearn.metrics import pairwise

import gradsmith as gs
from tests.capture.agreeing import assert_agrees

X = np.array([0.7, 1.3, 0.4, 2.1, 0.9, 1.7])
OTHER = np.array([1.6, 1.2, 0.9, 0.8, 0.35, 2.2])
GRID = np.linspace(0.1, 1.0, 6)
CALLS = {
    "plain function": lambda x: optimize.rosen(x),
    "decorated statistic": lambda x: stats.skew(x),
    "validated metric": lambda x: metrics.mean_squared_error(GRID, x),
    "statistic by columns": lambda x: stats.kurtosis(x.reshape(3, 2)),
    "helper object that writes": lambda x: stats.zscore(x),
    "result object": lambda x: stats.linregress(GRID, x).intercept_stderr,
    "distribution": lambda x: stats.weibull_min.logpdf(x, 1.5),
    "frozen distribution": lambda x: stats.gennorm(1.5).logpdf(x),
    "subscript of a helper": lambda x: stats.yeojohnson(x - 1, 0.5),
    "property": lambda x: interpolate.CubicSpline(GRID, x).c,
    "quadrature": lambda x: integrate.simpson(x, x=GRID),
    "callback": lambda x: integrate.fixed_quad(lambda t: np.sin(x[0] * t), 0, 1)[0],
    "distance": lambda x: distance.cosine(x, GRID),
    "signal": lambda x: signal.detrend(x),
    "batched helper": lambda x: linalg.khatri_rao(x.reshape(3, 2), x.reshape(3, 2)),
    "kernel": lambda x: pairwise.rbf_kernel(x.reshape(3, 2)),
    "callable object": lambda x: interpolate.interp1d(GRID, x)(0.5),
    "NumPy's own": lambda x: np.polynomial.Polynomial(x)(0.3),
}


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("name", CALLS)
def test_a_library_function_is_differentiated(name, backend):
    call = CALLS[name]
    with warnings.catch_warnings(action="error"):  # none from branches that are not taken
        assert_agrees(lambda x: np.sum(np.sin(call(x))), (X,), (OTHER,), backend=backend)


def test_an_outside_array_stays_an_input():
    target = GRID.copy()
    slope = gs.grad(lambda x: metrics.mean_squared_error(target, x))
    slope(X)
    target += 1
    assert_allclose(slope(X), (X - target) / 3)
    assert slope.cache_info().misses == 1


def test_an_estimator_that_is_fitted_again_is_noticed():
    scaler = preprocessing.MaxAbsScaler()
    slope = gs.grad(lambda x: np.sum(scaler.transform(x[:, None])))
    for largest in (2.0, 4.0):
        scaler.fit([[largest], [1.0]])
        assert_allclose(slope(X), np.full(6, 1 / largest))


def test_validators_act_on_every_call():
    error = gs.jit(lambda x: metrics.mean_squared_error(GRID, x))
    skew = gs.jit(lambda x: stats.skew(x, nan_policy="omit"))
    assert_allclose([error(X), skew(X)], [np.mean((X - GRID) ** 2), stats.skew(X)])
    with_nan = np.append(np.nan, X[1:])
    with pytest.raises(ValueError, match="contains NaN"):
        error(with_nan)
    assert_allclose(skew(with_nan), stats.skew(X[1:]))


def test_a_validated_metric_can_be_batched():
    slopes = gs.vmap(gs.grad(lambda x: metrics.mean_squared_error(GRID, x)))
    points = np.stack([X, OTHER])
    assert_allclose(slopes(points), (points - GRID) / 3)
    points[1, 2] = np.inf
    with pytest.raises(ValueError, match="contains infinity"):
        slopes(points)


def test_a_library_draws_on_every_call():
    def sequence(f):
        np.random.seed(0)
        return [f(X) for _ in range(3)]

    assert_allclose(sequence(gs.jit(lambda x: utils.resample(x))), sequence(utils.resample))


def test_a_refusal_names_the_compiled_routine_and_the_users_call():
    def smoothed(x):
        return np.sum(signal.medfilt2d(x.reshape(2, 3), 1))

    words = (
        r"medfilt2d is not supported.*reached from scipy\.signal\.medfilt2d \(at .*test_libraries"
    )
    with pytest.raises(gs.TraceError, match=words) as caught:
        gs.grad(smoothed)(X)
    assert "_sigtools" in traceback.extract_tb(caught.tb)[-1].line


def test_a_search_is_not_differentiated_step_by_step():
    def best(a):
        return optimize.fmin(lambda t: (t[0] - a) ** 2, [0.0], disp=False)[0]

    with pytest.raises(gs.TraceError, match=r"scipy\.optimize\.fmin is not supported"):
        gs.grad(best)(1.0)
