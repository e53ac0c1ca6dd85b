"""Checking that a compiled function follows changes to what it reads from outside."""

import numpy as np
from numpy.testing import assert_allclose

import gradsmith as gs

X = np.array([1.0, -2.0, 3.0])


def assert_sees(f, *changes, compilations=None):
    """Compiled, `f(X)` follows each change to what it reads from outside."""
    compiled = gs.jit(f)
    compiled.cache_clear()
    assert_allclose(compiled(X), f(X))
    for change in changes:
        before = f(X)
        change()
        assert not np.array_equal(f(X), before)
        assert_allclose(compiled(X), f(X))
    assert compilations in (None, compiled.cache_info().misses)
