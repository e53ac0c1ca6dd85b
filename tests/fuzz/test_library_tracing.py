"""Random mixes of traced-into and run-time library calls, against plain NumPy and differences."""

import bisect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, spatial, special, stats
from scipy.spatial import distance
from sklearn import metrics

import gradsmith as gs

SIZE = 5
GRID = np.linspace(0.2, 1.0, SIZE)
TERMS = [
    lambda x: optimize.rosen(x) / 100,
    lambda x: stats.skew(x),
    lambda x: stats.entropy(x**2, GRID),
    lambda x: integrate.simpson(x**2, x=GRID),
    lambda x: distance.cosine(x, GRID),
    lambda x: metrics.r2_score(GRID, x) / 10,
    lambda x: x[spatial.KDTree(x[:, None]).query([1.0])[1]] ** 2,
    lambda x: x[bisect.bisect([0.7, 1.0, 1.3], x[0])] ** 3,
    lambda x: x[np.argmin(special.itairy(-3 * x)[0])] ** 2,
]


def in_turn(one, other):
    return lambda x: np.sin(one(x)) * other(x)


def in_a_branch(one, other):
    return lambda x: one(x) if x[1] > x[2] else other(x)


def in_a_loop(one, other):
    def looped(x):
        for _ in range(10):
            x = x + 0.01 * GRID * np.sin(one(x))
        return other(x)

    return looped


def in_a_checkpoint(one, other):
    inner = gs.checkpoint(one)
    return lambda x: inner(x) + other(x)


def differences(f, x):
    return np.array([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(SIZE)])


@pytest.mark.parametrize("seed", range(len(TERMS)))
def test_derivatives_agree(seed):
    random = np.random.default_rng(seed)
    combine = (in_turn, in_a_branch, in_a_loop, in_a_checkpoint)[seed % 4]
    f = combine(TERMS[seed], TERMS[random.integers(len(TERMS))])
    points = random.uniform(0.5, 1.5, (4, SIZE))
    step = gs.value_and_grad(f)
    expected = [differences(f, x) for x in points]
    for x, slope in zip(points, expected, strict=True):
        value, gradient = step(x)
        assert_allclose([value, *gradient], [f(x), *slope], rtol=1e-5, atol=1e-7)
    x = points[0]
    if seed % 3 == 0:
        assert_allclose(gs.vmap(gs.grad(f))(points), expected, rtol=1e-5, atol=1e-7)
    elif seed % 3 == 1:
        assert_allclose(gs.jvp(f, (x,), (GRID,))[1], expected[0] @ GRID, rtol=1e-5, atol=1e-7)
    else:
        assert_allclose(gs.hessian(f)(x), differences(gs.grad(f), x), rtol=1e-5, atol=1e-6)
