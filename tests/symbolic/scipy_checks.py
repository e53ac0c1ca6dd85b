"""Comparing functions that call SciPy with SciPy itself, and with central differences."""

import numpy as np

import gradsmith as gs


def joined(*arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


def slope(f, args, position, direction, h=1e-6):
    def moved(step):
        return f(*args[:position], args[position] + step * direction, *args[position + 1 :])

    return (moved(h) - moved(-h)) / (2 * h)


def check(f, *args):
    """`f` gives a list of arrays, so that one compilation serves many calls. NaNs are left out."""
    rng, expected = np.random.default_rng(0), f(*args)
    weights = rng.normal(size=joined(*expected).shape)

    def total(*args):
        results = f(*args)
        y = joined(*results)
        return np.where(np.isnan(y), 0, y.real + y.imag) @ weights, results

    (_, found), gradients = gs.value_and_grad(total, tuple(range(len(args))), has_aux=True)(*args)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, np.asarray(other), 1e-9, 1e-9, strict=True)
    for position, gradient in enumerate(gradients):
        direction = rng.normal(size=np.shape(gradient))
        difference = slope(lambda *args: total(*args)[0], args, position, direction)
        np.testing.assert_allclose(np.sum(gradient * direction), difference, 1e-5, 1e-6)
