"""Comparing functions that call SciPy with SciPy itself, and with central differences."""

import numpy as np

import gradsmith as gs


def joined(*arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


def slope(f, args, position, direction, h=1e-6):
    def moved(step):
        return f(*args[:position], args[position] + step * direction, *args[position + 1 :])

    return (moved(h) - moved(-h)) / (2 * h)


def check(f, *args, wrt=None, tolerance=1e-9, backend="numpy"):
    """`f` gives a list of arrays, so that one compilation serves many calls. NaNs are left out."""
    rng, expected = np.random.default_rng(0), f(*args)
    weights = rng.normal(size=joined(*expected).shape)
    wrt = tuple(range(len(args))) if wrt is None else wrt

    def total(*args):
        results = f(*args)
        y = joined(*results)
        return np.where(np.isnan(y), 0, y.real + y.imag) @ weights, results

    (_, found), gradients = gs.value_and_grad(total, wrt, has_aux=True, backend=backend)(*args)
    for one, other in zip(found, expected, strict=True):
        near = max(tolerance, 100 * np.finfo(np.result_type(other, 1.0)).eps)
        np.testing.assert_allclose(one, np.asarray(other), near, near, strict=True)
    for position, gradient in zip(wrt, gradients):
        direction = rng.normal(size=np.shape(gradient))
        difference = slope(lambda *args: total(*args)[0], args, position, direction)
        np.testing.assert_allclose(np.sum(gradient * direction), difference, 1e-5, 1e-6)
