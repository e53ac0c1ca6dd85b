"""The benchmark's objectives that call SciPy, unchanged, against SciPy and central differences."""

import functools

import numpy as np
import pytest

import gradsmith as gs
from benchmarks.science_workloads import WORKLOADS, arguments, slope_along

NAMES = [
    # ODEs
    "lotka_volterra",
    "robertson",
    "reaction_diffusion",
    "starts_at_rest",
    "projectile_range",
    # roots
    "diode",
    "market",
    "yield_curve",
    # sparse systems
    "conduction",
    # distributions
    "hierarchical_counts",
    # splines, filters and dense linear algebra
    "registration",
    "arma",
    "regulator",
]


@functools.cache
def expected(name):
    objective, ((x, *rest), direction) = WORKLOADS[name][0], arguments(name)
    return objective(x, *rest), slope_along(objective, x, direction, *rest)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("name", NAMES)
def test_value_and_slope(name, backend):
    args, direction = arguments(name)
    value, gradient = gs.value_and_grad(WORKLOADS[name][0], backend=backend)(*args)
    np.testing.assert_allclose((value, np.sum(gradient * direction)), expected(name), rtol=1e-5)
