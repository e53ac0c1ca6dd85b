"""Every distribution of scipy.stats on both back ends, to second order, far out and at the edges.

A seed takes one slice of the distributions.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

import gradsmith as gs
from tests.symbolic.distribution_cases import DENSITY_ONLY, TRACED, Case, differences

SLICES = 64
pytestmark = [
    pytest.mark.seeds(quick=1, long=SLICES),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*compiled 10 times"),
]


def cases(seed, left_out=()):
    return [Case(name) for name in TRACED[(seed + 1) % SLICES :: SLICES] if name not in left_out]


def second_differences(f, theta, step):
    ahead, behind = (differences(f, theta + x, step) for x in (step, -step))
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_second_derivatives_of_a_batch(seed, backend):
    for case in cases(seed):
        x = case.points((0.3, 0.8))
        weights = np.cos(np.arange(len(case.methods)))

        def total(theta, case=case, x=x, weights=weights):
            return weights @ case.table(theta, x).sum(axis=1)

        def along(theta, total=total):
            return gs.jvp(gs.grad(total), (theta,), (np.ones(len(theta)),))

        batch = case.start * [[1], [1.01]]
        slopes, bends = gs.vmap(along, backend=backend)(batch)
        name = case.distribution.name
        for theta, slope, bend in zip(batch, slopes, bends, strict=True):
            coarse, fine = (second_differences(total, theta, step) for step in (1e-4, 5e-5))
            expected = (4 * fine - coarse) / 3  # a point may lie close to the edge of the support
            assert_allclose(slope, differences(total, theta), 1e-5, 1e-6, err_msg=name)
            assert_allclose(bend, expected, 1e-3, 1e-4 * (1 + abs(expected).max()), err_msg=name)


def test_values_at_the_edges_and_for_invalid_shapes(seed):
    for case in cases(seed):

        def unused(theta, x, is_used, case=case):
            table = case.table(theta, x)
            return np.sum(np.where(is_used, table, 0)), table

        compiled = gs.value_and_grad(unused, has_aux=True, recheck="never")
        start = case.start.copy()
        if not case.is_discrete:
            start[-2:] = 0, 1
        changed = [
            np.where(np.arange(len(start)) == i, value, start)
            for i in range(len(case.real))
            for value in (0, 1, -1)
        ]
        for theta in (start, *changed):
            low, high = case.distribution.support(*case.arguments(theta)[0])
            x = np.array([-np.inf, low - 1, low, 0, 1, high, high + 1, np.inf, np.nan])
            (_, found), slopes = compiled(theta, x, False)
            message = f"{case.distribution.name} at {theta}"
            assert not slopes.any(), message
            if np.isnan(low):
                assert np.isnan(found).all(), message
                continue
            expected = case.table(theta, x)
            is_answer = ~np.isnan(expected) | np.isnan(x)  # and not an accident, such as inf - inf
            is_answer &= ~((expected == -np.inf) & (found < -30))
            is_answer[2:4] &= ~(expected[2:4] < 0)  # as SciPy's ncf.sf is at nc=0
            assert_allclose(found[is_answer], expected[is_answer], 1e-8, 1e-12, err_msg=message)


# The sf of these is a difference that cancels, a series that underflows, or periodic.
SHORT_TAILED = {"alpha", "dpareto_lognorm", "ncx2", "rel_breitwigner", "rice", "vonmises"}


@pytest.mark.parametrize("side", [-1, 1])
def test_far_tails_are_integrals_of_the_density(seed, side):
    for case in cases(seed, DENSITY_ONLY | SHORT_TAILED):
        shapes, _ = case.arguments(case.start)
        if case.is_discrete or np.isfinite(case.distribution.support(*shapes)[side > 0]):
            continue
        case.methods = ("logpdf", "logsf" if side > 0 else "logcdf")

        def tail(theta, x, case=case):
            density, tail = case.table(theta, x)
            return tail, density

        compiled = gs.value_and_grad(tail, has_aux=True, recheck="never")
        density = lambda x, case=case, compiled=compiled: compiled(case.start, x)[0][1]
        for x in side * 4.0 ** np.arange(1, 12):
            (value, peak), slopes = compiled(case.start, x)
            message = f"{case.distribution.name} at {x}"
            if peak < -1e4:
                break
            if value > -2:
                continue
            width = np.exp(value - peak)
            ratio = lambda t, x=x, w=width, p=peak, f=density: np.exp(f(x + side * w * t) - p)
            mass, _ = integrate.quad(lambda t, f=ratio: np.nan_to_num(f(t)), 0, np.inf)
            assert_allclose(mass, 1, 1e-6, err_msg=message)
            assert_allclose(slopes[-3], -side / width, 1e-7, err_msg=message)
            expected = differences(lambda t, x=x, f=compiled: f(t, x)[0][0], case.start, 1e-4)
            assert_allclose(slopes, expected, 1e-3, 1e-7 * (1 + abs(value)), err_msg=message)
