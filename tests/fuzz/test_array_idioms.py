"""Chains of the small things that libraries do to arrays, under every transformation."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, ndimage, special

import gradsmith as gs


def scattered(x):
    y = np.cos(x)
    np.maximum.at(y, [0, 0, 2], x[1:])
    np.multiply.at(y, np.argsort(x)[[0, 0, 1]], x[:3])
    return y


def locked(x):
    y = np.array(2 * np.require(x, float, "C"), copy=np._CopyMode.IF_NEEDED)
    y.setflags(write=False)
    return y if y.base is None and not y.flags.writeable and not np.ma.isMaskedArray(y) else -y


def reshaped_in_place(x):
    y = x.copy()
    y.shape = (2, 2)
    return y.T.ravel() * (2 if np.may_share_memory(x, y) else 3)


STEPS = [
    scattered,
    locked,
    reshaped_in_place,
    lambda x: pd.Series(x).shift().fillna(x[0]).cumsum().to_numpy(),
    lambda x: pd.DataFrame({"a": x, "b": x**2}).clip(upper=0.5).mean(axis=1).values,
    lambda x: special.wofz(x + 0.5j).imag,
    lambda x: linalg.toeplitz(x) @ ndimage.uniform_filter1d(x, 2),
]
# The values choose a dtype. For a batch `emath` is refused, and roots are complex.
FOLLOWED = [
    lambda x: np.emath.sqrt(x - 0.3).real + np.emath.arcsin(1.5 * x).imag,
    lambda x: x * np.abs(np.roots([1, x[0] + 2, 3 * x[1] + 0.1])).max(),
]


def chain(steps):
    def f(x):
        for step in steps:
            x = np.sin(step(x) + np.arange(4))
        return x

    return f


def slopes(f, x):
    return np.array([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(4)])


def check(steps, seed, backend):
    f = chain(steps)

    def loss(x):
        for _ in range(3):
            x = f(x) if x[0] > 0 else x + 0.7
        return np.sum(x * f(x))

    total = lambda x: np.sum(f(x) ** 2)
    points = np.random.default_rng(seed).uniform(-1, 1, (3, 4))
    step, gradient = gs.value_and_grad(loss, backend=backend), gs.grad(total)
    for x in points:
        assert_allclose(np.hstack(step(x)), [loss(x), *slopes(loss, x)], rtol=1e-5, atol=1e-6)
    assert_allclose(gs.jvp(f, (x,), (x,))[1], x @ slopes(f, x), rtol=1e-5, atol=1e-6)
    assert_allclose(gs.hessian(total)(x), slopes(gradient, x), rtol=1e-5, atol=1e-6)
    assert_allclose(gs.grad(gs.checkpoint(total))(x), slopes(total, x), rtol=1e-5, atol=1e-6)
    return f, points


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.seeds(quick=1, long=12)
def test_chains_agree_with_the_plain_function(seed, backend):
    f, points = check(random.Random(seed).sample(STEPS, 3), seed, backend)
    assert_allclose(gs.vmap(f)(points), [f(x) for x in points])


@pytest.mark.seeds(quick=1, long=8)
def test_chains_whose_dtypes_depend_on_values(seed):
    f, points = check([random.Random(seed).choice(STEPS), FOLLOWED[seed % 2]], seed, "numpy")
    if seed % 2:
        assert_allclose(gs.vmap(f)(points), [f(x) for x in points])
    else:
        with pytest.raises(gs.TraceError, match="depends on values"):
            gs.vmap(f)(points)
