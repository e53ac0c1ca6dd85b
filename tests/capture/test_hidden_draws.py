"""What a library draws by itself is drawn on every call, or refused; it is never compiled in."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import cluster, stats
from sklearn import linear_model, model_selection, utils

import gradsmith as gs

X = np.array([1.0, 2.0, 3.5])
DATA = np.arange(12.0) ** 1.5
TABLE = np.sin(np.arange(36.0) ** 2).reshape(12, 3)
BITS = np.random.PCG64(0)


def sequence(f):
    np.random.seed(0)
    return [*(f(X) for _ in range(3)), np.random.random(3)]


def test_a_library_on_constants_draws_from_the_global_generator_on_every_call():
    density = stats.gaussian_kde(DATA)

    def noisy(x):
        shuffled = utils.shuffle(DATA) + np.apply_along_axis(np.random.permutation, 0, DATA)
        return x * shuffled[:3] + density.resample(3)[0]

    assert_allclose(sequence(gs.jit(noisy)), sequence(noisy))


@pytest.mark.skipif(not hasattr(stats, "Normal"), reason="needs SciPy 1.15")
def test_a_librarys_unseeded_generator_gives_new_numbers():
    noisy = gs.jit(lambda x: x * stats.Normal().sample(3))
    assert np.all(noisy(X) != noisy(X)) and noisy.cache_info().misses == 1


def test_the_generator_of_a_librarys_object_moves_on():
    def draws(transform):
        folds = model_selection.KFold(shuffle=True, random_state=np.random.RandomState(1))
        noisy = transform(lambda x: x * folds.random_state.rand(3))
        return [noisy(X) for _ in range(3)]

    assert_allclose(draws(gs.jit), draws(lambda f: f))


OWN = model_selection.KFold(shuffle=True, random_state=np.random.RandomState(1))
METHOD = stats.PermutationMethod(n_resamples=30, random_state=np.random.default_rng(1))
REFUSED = {
    "from its argument's generator": lambda: stats.pearsonr(DATA, TABLE[:, 0], method=METHOD)[1],
    "as it is iterated": lambda: next(model_selection.KFold(shuffle=True).split(DATA))[1],
    "from its object's generator": lambda: next(OWN.split(DATA))[1],
    "for compiled code": lambda: cluster.vq.kmeans2(TABLE, 4, iter=1, minit="points")[0],
    "a counter is no seed": lambda: np.random.Generator(np.random.Philox(counter=1)).random(),
    "an outside bit generator": lambda: np.random.Generator(BITS).random(),
    "mpmath": lambda: float(mpmath.rand()),
}


@pytest.mark.parametrize("draw", REFUSED.values(), ids=REFUSED)
def test_other_draws_are_refused_and_taken_back(draw):
    np.random.seed(0)
    with pytest.raises(gs.TraceError, match="draws random numbers"):
        gs.jit(lambda x: x * np.sum(draw()))(X)
    assert np.random.random() == np.random.RandomState(0).random()


def test_seeded_draws_and_draws_that_change_nothing_are_compiled_in():
    def fitted(x):
        folds = model_selection.KFold(4, shuffle=True, random_state=0)
        weights = linear_model.Lasso(0.1).fit(TABLE, DATA).coef_  # it draws a seed, and needs none
        return x * weights * next(folds.split(DATA))[1]

    assert_allclose(gs.jit(fitted)(X), fitted(X))


def test_the_present_time_by_name_is_refused():
    with pytest.raises(gs.TraceError, match="reads the clock"):
        gs.jit(lambda x: x * pd.Timestamp("now").second)(X)
