"""Elementwise calls give NumPy's values and dtypes, and take or refuse its keywords."""

import numpy as np
import pytest

import gradsmith as gs

UFUNCS = [
    f
    for f in dict.fromkeys(
        vars(np).get(name)
        for name in sorted(np.__all__)
        if name[0] != "_"
        if isinstance(vars(np).get(name), np.ufunc)
    )
    if f.signature is None and f is not np.isnat
]


def assert_same(found, expected):
    assert len(found) == len(expected)
    for new, old in zip(found, expected):
        if isinstance(old, tuple):
            assert_same(new, old)
        else:
            rtol = 8 * np.finfo(old.dtype).eps if old.dtype.kind in "fc" else 0
            np.testing.assert_allclose(new, old, rtol=rtol, strict=True)


def agrees(f, *args):
    with np.errstate(all="ignore"):
        assert_same(gs.jit(f)(*args), f(*args))


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32, np.float64, complex])
def test_every_ufunc(dtype):
    x = np.array([[0.0], [0.5], [3.25], [-2.0]]).astype(dtype)
    y = np.array([2, 1, 3]).astype(dtype)

    def takes(ufunc):
        try:
            with np.errstate(all="ignore"):
                ufunc(*(x, y)[: ufunc.nin])
        except TypeError:
            return False
        return True

    chosen = list(filter(takes, UFUNCS))
    assert len(chosen) > 50
    agrees(lambda x, y: [ufunc(*(x, y)[: ufunc.nin]) for ufunc in chosen], x, y)


def test_powers_promote_as_in_numpy():
    def f(x, n):
        floats = [x**p for p in (0, 1, 2, 0.5, -1, 3, -2, 0.3, np.float64(3), np.full((2, 1), 3))]
        return [*floats, n**2, n**5, n**0, n**0.5, n**-1.0, 2**n, 2.0**x, np.float_power(x, 2)]

    agrees(f, np.array([0.5, 2, 3], np.float32), np.array([1, 2, 3], np.int8))
    # NumPy 2.0's own `**` takes a short cut here, and forgets to promote.
    assert gs.jit(lambda x: x ** np.float64(2))(np.ones(2, np.float32)).dtype == np.float64
    with pytest.raises(ValueError, match="negative integer powers"):
        gs.jit(lambda n: n**-1)(np.arange(3))


def test_results_do_not_share_memory_with_operands():
    def f(x):
        for result in (x**1, +x, np.clip(x, None, 5), np.nan_to_num(x), x.round()):
            result += 1
        return [x]

    assert_same(gs.jit(f)(np.arange(3)), [np.arange(3)])


def test_clip_with_bounds_that_cannot_apply():
    """NumPy takes these from 2.1 on."""

    def f(x):
        unbounded = np.clip(x, None, None)
        unbounded += 1
        return x, unbounded, np.clip(x, -1, 300)

    x = np.array([0, 7, 200], np.uint8)
    assert_same(gs.jit(f)(x.copy()), (x, x + 1, x))


def test_other_elementwise_functions():
    def f(x, y):
        return [
            *(np.clip(x, -1, y), x.clip(max=1)),
            *(np.round(x), x.round(1), np.around(y, -1), np.fix(x), np.sinc(y), np.angle(x)),
            *(np.nan_to_num(x), np.nan_to_num(x, nan=2, posinf=3), np.isposinf(x), np.isneginf(x)),
            *(np.isclose(x, x + 1e-9), np.isclose(x, x, equal_nan=True), np.isclose(y, x)),
            *(
                x.real,
                x.imag,
                x.conj(),
                np.isreal(x),
                y.astype(np.uint8) > -1,
                y == 2**70,
                np.i0(y),
            ),
        ]

    agrees(f, np.array([-2.5, 0.25, 15.0, np.inf, -np.inf, np.nan]), np.array([0, 1, 15, 25, 4, 5]))


def test_parts_of_a_complex_array_are_views():
    def f(z):
        z = z.copy()
        imaginary = z.imag
        z.real[0] = np.inf
        z *= 1
        imaginary[1:] += 2
        return [z[1:], imaginary[1:], np.angle(z[1:], deg=True)]

    agrees(f, np.array([1 + 2j, 3 - 1j]))


def test_gradients_through_complex_numbers_are_steepest_ascent():
    def f(z):
        return np.sum(np.abs(z) + np.angle(z) + (z**3).imag + (np.sign(z) * np.tanh(z)).real)

    z, h = np.array([1 + 2j, -0.5 - 0.3j]), 1e-6
    expected = [sum(u * (f(z + h * u * e) - f(z - h * u * e)) for u in (1, 1j)) for e in np.eye(2)]
    np.testing.assert_allclose(gs.grad(f)(z), np.array(expected) / (2 * h), rtol=1e-7)


@pytest.mark.filterwarnings("error")
def test_dtype_and_where():
    def f(x, n):
        out = np.full_like(x, 7.0)
        np.log(x, out=out, where=x > 0)
        return [out, np.add(n, n, dtype=np.int64), np.exp(x, dtype="f4"), np.less(x, n, dtype=bool)]

    args = np.array([-1.0, 0.0, 2.0]), np.array([100, 1, 2], np.int8)
    assert_same(gs.jit(f)(*args), f(*args))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: np.exp(x, where=x > 0), gs.TraceError, "out="),
        (lambda x: np.exp(x, casting="no"), gs.TraceError, "casting"),
        (lambda x: np.add(x, x, dtype=int), TypeError, "cast"),
        (lambda x: np.bitwise_and(x, x), TypeError, "bitwise_and"),
    ],
)
def test_refusals(f, error, message):
    with pytest.raises(error, match=message):
        gs.jit(f)(np.ones(2))
