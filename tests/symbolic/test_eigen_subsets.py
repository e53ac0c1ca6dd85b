"""Subsets of eigenpairs, whose signs must be SciPy's too."""

import numpy as np
import pytest
from scipy import linalg

import gradsmith as gs
from tests.symbolic.scipy_checks import check

A, B = np.random.default_rng(2).normal(size=(2, 5, 5))


def test_subsets_of_dense_problems():
    def f(a, b):
        return [
            *linalg.eigh(a, subset_by_index=[1, 3]),
            *linalg.eigh(a, b @ b.T + np.eye(5), lower=False, subset_by_index=(0, 2)),
            *linalg.eigh(a + 1j * np.tril(b, -1), subset_by_index=[3, 4], driver="evx"),
        ]

    check(f, A, B)


def test_tridiagonal_problems():
    def f(d, e):
        return [
            *linalg.eigh_tridiagonal(d, e, lapack_driver="stev"),  # "stemr" flips signs at random
            *linalg.eigh_tridiagonal(d, e, select="i", select_range=(0, 2)),
            linalg.eigvalsh_tridiagonal(d, e, "i", (1, 1)),
        ]

    check(f, A[0], B[0, 1:])


def test_a_stack_and_a_bad_range():
    lowest = lambda a: linalg.eigh(a, subset_by_index=[0, 1])[1]
    np.testing.assert_allclose(gs.vmap(lowest)(np.stack([A, B])), [lowest(A), lowest(B)])
    with pytest.raises(ValueError, match="not valid"):
        gs.jit(lambda a: linalg.eigh(a, subset_by_index=[0, 5]))(A)
