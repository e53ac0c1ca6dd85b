"""Seeded random programs of views, writes, branches and loops, against plain NumPy."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.session import Session
from tests.fuzz.programs import check_a_program, define, may_alias_by_data, random_arguments

LINES = 14


def check_against_numpy(seed, backend):
    rng = np.random.default_rng(seed)
    check_a_program(lambda source: compare_with_numpy(source, rng, backend), rng, LINES)


def compare_with_numpy(source, rng, backend):
    program = define(source)
    compiled = gs.value_and_grad(program, (0, 1), backend=backend)
    for _ in range(2):
        (x, M), (dx, dM) = random_arguments(rng), random_arguments(rng)
        value, (grad_x, grad_M) = compiled(x, M)
        np.testing.assert_allclose(value, program(x, M), rtol=1e-9, atol=1e-9)
        slope = np.sum(grad_x * dx) + np.sum(grad_M * dM)
        # A step may cross a branch's threshold, so one of several must agree.
        differences = [
            (program(x + h * dx, M + h * dM) - program(x - h * dx, M - h * dM)) / (2 * h)
            for h in (1e-5, 1e-6, 1e-8)
        ]
        assert np.isclose(differences, slope, rtol=1e-5, atol=1e-6).any(), (slope, differences)
    assert compiled.cache_info().misses == 1 or may_alias_by_data(source)  # a path may be followed


@pytest.mark.seeds(quick=10, long=1000)
def test_values_and_gradients(seed):
    check_against_numpy(seed, "numpy")


@pytest.mark.native
@pytest.mark.seeds(quick=2, long=200)
def test_native_values_and_gradients(seed):
    check_against_numpy(seed, "native")


def check_optimiser_keeps_finite(seed, special):
    rng = np.random.default_rng(seed)
    check_a_program(lambda source: compare_levels(define(source), rng, special), rng, LINES)


def compare_levels(program, rng, special):
    """With a few special values in the arguments, what is finite as written must stay the same."""
    numbers = rng.normal(size=18)
    count = rng.integers(1, 5)
    numbers[rng.integers(18, size=count)] = rng.choice(special, count)
    x, M = numbers[:6], numbers[6:].reshape(3, 4)
    with np.errstate(all="ignore"):
        results = [
            gs.value_and_grad(program, (0, 1), optimize=level)(x, M)
            for level in ("none", "default")
        ]
    written, optimised = (np.hstack([v, dx, dM.ravel()]) for v, (dx, dM) in results)
    finite = np.isfinite(written)
    np.testing.assert_allclose(optimised[finite], written[finite], rtol=1e-7, atol=1e-9)


@pytest.mark.seeds(quick=4, long=50)
def test_optimising_never_invalidates_a_finite_result(seed):
    check_optimiser_keeps_finite(seed, [0.0, -0.0, np.inf, -np.inf, np.nan])


@pytest.mark.seeds(quick=4, long=50)
def test_only_rules_that_reorder_may_overflow_on_huge_values(seed):
    reordering = {rule.name for rule in gs.rules() if getattr(rule, "_reorders", False)}
    assert reordering
    with Session(without=frozenset(reordering)):
        check_optimiser_keeps_finite(seed, [1e308, -1e308, 1e200, -1e154, 1e-300])
