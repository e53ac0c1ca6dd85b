"""Copies of objects, made inside a traced function."""

import copy

import numpy as np
from numpy.testing import assert_allclose

import gradsmith as gs

X = np.array([0.3, -1.2, 2.1])


class Model:
    def __init__(self):
        self.weights, self.rate = np.arange(3.0), 2.0
        self.parts = {"same": [self.weights], "owner": self}

    def __call__(self):
        return self.rate * self.weights @ self.parts["same"][0]


def test_a_deep_copy_of_an_outside_object_takes_traced_values():
    template = Model()

    def f(x):
        model = copy.deepcopy(template)
        model.weights[0] = x[0]
        return model.parts["owner"]()

    step = gs.value_and_grad(f)
    for rate in (2.0, 5.0):
        template.rate = template.weights[1] = rate
        value, gradient = step(X)
        assert_allclose(value, f(X))
        assert_allclose(gradient, [2 * rate * X[0], 0, 0])
    assert template.weights[0] == 0 and step.cache_info().misses == 1


def test_a_shallow_copy_shares_arrays_but_not_attributes():
    template = Model()

    def f(x):
        model = copy.copy(template)
        model.rate = x[1]
        model.weights[0] = x[2]
        return model()

    assert_allclose(gs.jit(f)(X), X[1] * (X[2] ** 2 + 5))
    assert (template.rate, template.weights[0]) == (2.0, X[2])
