"""Eigenproblems without symmetry and matrix equations, against SciPy and central differences."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.solvers import dense_objectives
from tests.solvers.dense_objectives import SPIRAL, STEPS
from tests.solvers.objective_checks import assert_slope, check_first_order


@pytest.mark.parametrize("objective", dense_objectives.OBJECTIVES)
def test_values_and_gradients(objective):
    check_first_order(objective)


def radius(a):
    return np.max(np.abs(np.linalg.eigvals(a)))


def dominant(a):
    w, v = np.linalg.eig(a + 0j)
    first = np.argmax(w.real)
    return np.real(w[first] + v[1, first] / v[0, first])


def test_each_call_has_numpys_dtype():
    spectrum = gs.jit(lambda a: np.linalg.eigvals(a))
    for a in (STEPS, 1.0 * SPIRAL, 2 * STEPS):
        assert_allclose(spectrum(a), np.linalg.eigvals(a), strict=True)


def test_a_batch_may_mix_real_and_complex_spectra():
    both = np.stack([STEPS + 0.1, SPIRAL * [1, 2, 0.1]])
    for a, *found in zip(both, *gs.vmap(gs.value_and_grad(radius))(both)):
        assert_slope(found, radius, a)


def test_a_batch_of_real_matrices_needs_real_roots():
    roots = gs.vmap(lambda a: scipy.linalg.sqrtm(a))
    assert_allclose(roots(np.stack([STEPS, STEPS])), [np.sqrt(STEPS)] * 2, strict=True)
    with pytest.raises(ValueError, match="astype"):
        roots(np.stack([STEPS, -STEPS]))


@pytest.mark.parametrize(
    "a",
    [
        np.array([[2.0, 1, 1, 1], [0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1]]),
        np.array([[1.0, 2, 0, 0], [0.5, 0, 0, 0], [0, 0.4, 0, 0], [0, 0, 0.3, 0]]),  # Leslie's
    ],
)
def test_a_simple_eigenvalue_has_a_gradient_beside_defective_ones(a):
    assert_slope(gs.value_and_grad(dominant)(a), dominant, a)


def test_defective_eigenvalues_and_repeated_ones_vectors_have_no_gradient():
    assert np.isnan(gs.grad(radius)(np.array([[1.0, 1], [0, 1]]))).any()
    with np.errstate(all="ignore"):
        turning = gs.grad(lambda a: np.linalg.eig(a)[1][0, 1].real)(np.eye(2))
    assert not np.isfinite(turning).all()


def test_roots_and_logarithms_are_smooth_at_repeated_eigenvalues():
    def corners(a):
        return scipy.linalg.sqrtm(a)[0, 1].real + scipy.linalg.logm(a)[1, 0].real

    for a in (4 * np.eye(2), np.array([[4.0, 1], [0, 4]])):
        assert_slope(gs.value_and_grad(corners)(a), corners, a)


def test_a_negative_eigenvalue_makes_roots_and_logarithms_complex():
    def both(x):
        a = STEPS - 3 * np.eye(3) + x[:9].reshape(3, 3) / 2
        return dense_objectives.flat(scipy.linalg.sqrtm(a), scipy.linalg.logm(a))

    check_first_order(both)


def test_a_riccati_equation_raises_scipys_errors():
    def cost(q, b):
        return np.trace(scipy.linalg.solve_continuous_are(STEPS, b, q, 1))

    with pytest.raises(ValueError, match="q should be symmetric"):
        gs.grad(cost)(1.0 * SPIRAL, np.ones((3, 1)))
    with pytest.raises(np.linalg.LinAlgError):
        gs.grad(cost)(STEPS, np.zeros((3, 1)))
