"""An axis of length 1 has no memory of its own, yet a slice of it may be empty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs


def test_an_empty_write_changes_nothing():
    def first_column(A):
        B = A.copy()
        for i in range(len(B)):
            B[i, 1:] = 0.0
        return np.sum(B**2)

    value, gradient = gs.value_and_grad(first_column)(np.ones((12, 1)))
    assert value == 12
    assert_array_equal(gradient, 2)


@pytest.mark.parametrize(("start", "slope"), [(0, 2), (1, 0), (-1, 2), (5, 0)])
def test_a_read_that_may_be_empty(start, slope):
    gradient = gs.grad(lambda x, k: np.sum(x[:, k:] ** 2))(np.ones((3, 1)), np.int64(start))
    assert_array_equal(gradient, slope)


def test_product_over_a_run_time_slice():
    gradient = gs.grad(lambda x, k: np.prod(np.cos(x[:k])))(np.ones((1, 2)), np.int64(1))
    assert_allclose(gradient, -np.sin(1) * np.cos(1))
