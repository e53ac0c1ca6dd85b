"""What libraries ask of an array gets NumPy's answer, or is refused."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees

X = np.array([[0.7, 1.3, 0.4], [2.1, 0.2, 0.9]])


def made_read_only(x):
    weights = 2 * x
    before = weights[0]
    weights.setflags(write=False)
    before *= 3
    weights.setflags(write=True)
    weights[1] += x[0]
    return np.sum(weights * x)


def asks_for_the_base(x):
    row = (2 * x)[1]
    row.base[1, 0] = 5
    return np.sum(row.base * x)


def labels_if_it_can(x):
    y, total = np.sin(x), x.sum()
    with contextlib.suppress(AttributeError):
        y.label = "sine"
    with contextlib.suppress(AttributeError):
        total.shape = ()
    return y.sum() * getattr(y, "label", 2) * getattr(float(total), "ndim", 3)


def sets_shape_and_parts(x):
    z = x * (1 + 1j)
    z.shape = (3, 2)
    z.imag = x.T**2
    return np.sum(abs(z) * [1, 2])


@pytest.mark.parametrize(
    "f", [made_read_only, asks_for_the_base, labels_if_it_can, sets_shape_and_parts]
)
def test_gradients(f):
    assert_agrees(f, (X,), (X * 0.5,))


def test_errors_are_numpys():
    def writes_a_later_view(x):
        y = 2 * x
        y.setflags(write=False)
        y[0][1] = 0

    def sets_size(x):
        x.size = 3

    for f in (writes_a_later_view, sets_size, lambda x: x.units, lambda x: x.sum().units):
        with pytest.raises((AttributeError, ValueError)) as expected:
            f(X)
        with pytest.raises(expected.type, match=str(expected.value)):
            gs.jit(f)(X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.base,
        lambda x: x.flags.writeable,
        lambda x: x.setflags(write=False),
        lambda x: getattr(x, "strides", None),
    ],
)
def test_the_memory_of_an_argument_is_not_guessed(f):
    with pytest.raises(gs.TraceError):
        gs.jit(f)(X)


def test_a_flag_set_in_a_branch_holds_only_on_that_path():
    def f(x):
        y = 2 * x
        if x[0, 0] > 1:
            y.setflags(write=False)
        return y.sum() * (2 if y.flags.writeable else 3)

    assert_agrees(f, (X,), (2 * X,), (X,), compilations=2)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: [np.emath.sqrt(x), np.emath.log(x), np.emath.log2(x), np.emath.log10(x[1, 0])],
        lambda x: [np.emath.arcsin(x), np.emath.arccos(x), np.emath.arctanh(x)],
        lambda x: [np.emath.logn(x[0, 0], x), np.emath.power(x, 0.3), np.emath.power(x, -2)],
        lambda x: [np.real_if_close(x + 1j * np.maximum(x, 0) ** 2), np.real_if_close(x + 1j, 1)],
    ],
)
def test_the_values_choose_between_real_and_complex(f):
    compiled = gs.jit(f)
    for x in (X / 3, -X, X, X / 3, -X.astype("f4")):
        for found, expected in zip(compiled(x), f(x), strict=True):
            assert found.dtype == expected.dtype
            assert_allclose(found, expected, rtol=1e-5)
    loss = lambda x: sum(np.sum(np.real(y) + 2 * np.imag(y)) for y in f(x))
    assert_agrees(loss, (X / 3,), (-X,), compilations=2)
    with pytest.raises(gs.TraceError, match="depends on values"):
        gs.vmap(f)(np.stack([X, -X]))


@pytest.mark.parametrize("conjugated", [False, True])
@pytest.mark.parametrize(
    "f", [np.arcsin, np.arccos, np.arccosh, np.arctanh, lambda z: np.arcsinh(z * 1j), np.sqrt]
)
def test_a_gradient_along_a_branch_cut_stays_on_its_side(f, conjugated):
    def loss(x):
        y = f(np.conj(x + 0j) if conjugated else x + 0j)
        return np.sum(y.real + 2 * y.imag)

    assert_agrees(loss, (X,), (-X,))
