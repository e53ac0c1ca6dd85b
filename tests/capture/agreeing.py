"""Comparing a compiled function with the same function run by Python."""

import copy

import numpy as np
from numpy.testing import assert_allclose

import gradsmith as gs

X = np.array([0.3, -1.2, 2.1, 0.7, -0.4, 1.6, 0.9, -2.2, 0.1, 1.1, -0.8, 0.5])


def assert_agrees(f, *calls, compilations=1, **options):
    """For each tuple of arguments, `f`'s value is NumPy's and its gradient that of differences."""
    compiled = gs.value_and_grad(f, **options)
    compiled.cache_clear()
    for x, *rest in calls:
        value, gradient = compiled(x, *rest)
        run = lambda at, rest=rest: f(copy.copy(at), *copy.deepcopy(rest))
        assert_allclose(value, run(x), rtol=1e-10, atol=1e-12)
        step = 1e-6 * np.random.default_rng(0).normal(size=np.shape(x))
        difference = (run(x + step) - run(x - step)) / 2
        assert_allclose(np.sum(gradient * step), difference, rtol=1e-5, atol=1e-12)
    assert compiled.cache_info().misses == compilations


def ops_of(f, *args):
    return gs.jit(f, optimize="none").lower(*args).graph.op_counts()
