"""Checks of a function from a vector to a vector, against itself and central differences."""

import numpy as np
from numpy.testing import assert_allclose

import gradsmith as gs

X = 0.2 + np.random.default_rng(0).random(12)


def slope_of(f, x, direction, h=1e-4):
    at = lambda step: f(x + step * direction)
    return (8 * (at(h) - at(-h)) - at(2 * h) + at(-2 * h)) / (12 * h)


def direction_like(x):
    return np.cos(np.arange(1, 1 + x.size) ** 2).reshape(x.shape)


def assert_slope(value_and_gradient, f, x=X):
    (value, gradient), direction = value_and_gradient, direction_like(x)
    expected = f(x), slope_of(f, x, direction)
    assert_allclose((value, np.sum(gradient * direction)), expected, rtol=1e-6, atol=1e-9)


def weighed(f):
    """A scalar function that shows `f` as well."""

    def total(x):
        y = f(x)
        return np.sum(np.sin(y + 1) * np.cos(np.arange(len(y)))), y

    return total


def check_first_order(f, x=X, backend="numpy"):
    (value, y), gradient = gs.value_and_grad(weighed(f), has_aux=True, backend=backend)(x)
    assert_allclose(y, f(x), rtol=1e-8, atol=1e-10, strict=True)
    assert_slope((value, gradient), lambda x: weighed(f)(x)[0], x)


def check_transformations(f, x, backend):
    def total(x):
        return weighed(f)(x)[0]

    direction, gradient = direction_like(x), gs.grad(total, backend=backend)
    slopes = slope_of(f, x, direction)
    close = {"rtol": 1e-5, "atol": 1e-6}
    assert_allclose(gs.jvp(f, (x,), (direction,), backend=backend)[1], slopes, **close)
    assert_allclose(gs.jacobian(f, backend=backend)(x) @ direction, slopes, **close)
    curvature = gs.hessian(total, backend=backend)(x)
    assert_allclose(curvature @ direction, slope_of(gradient, x, direction), **close)
    both = np.stack([x, x + direction / 100])
    assert_allclose(gs.vmap(gradient, backend=backend)(both), list(map(gradient, both)), **close)
