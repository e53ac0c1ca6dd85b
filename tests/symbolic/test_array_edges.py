"""Array functions where formulas divide by zero, data is missing or tied, or arguments are bad."""

import itertools
import re

import numpy as np
import pytest

import gradsmith as gs

NAN = np.nan


def derivative(function, x, order=1):
    for _ in range(order - 1):
        function = (lambda f: lambda x: np.sum(gs.grad(f)(x) * np.arange(1, 1 + x.size)))(function)
    with np.errstate(all="ignore"):
        return gs.grad(function)(np.array(x, float))


GRADIENTS = {
    "prod, one zero": (np.prod, [2, 0, 5], [0, 10, 0]),
    "prod, two zeros": (np.prod, [0, 0, 7], [0, 0, 0]),
    "prod that underflows": (np.prod, [1e-200, 1e-200], [1e-200, 1e-200]),
    "prod of nothing": (lambda x: np.prod(x[:0]) * np.sum(x), [2, 3], [1, 1]),
    "cumprod, a zero": (lambda x: np.sum(np.cumprod(x)), [3, 0, 2, 5], [1, 39, 0, 0]),
    "cumprod, NaN unused": (lambda x: np.cumprod(x)[1], [3, 2, NAN, 5], [2, 3, 0, 0]),
    "cumsum, NaN unused": (lambda x: np.cumsum(np.sqrt(x))[0], [4, -1], [0.25, 0]),
    "std at 0": (np.std, [2, 2, 2], [0, 0, 0]),
    "nanstd at 0": (np.nanstd, [2, NAN, 2], [0, 0, 0]),
    "median, ties": (np.median, [2, 9, 2, 2, 1], [1 / 3, 0, 1 / 3, 1 / 3, 0]),
    "median, even": (np.median, [1, 4, 1, 7], [0.25, 0.5, 0.25, 0]),
    "median, NaN shows": (np.median, [1, NAN, 2], [NAN] * 3),
    "median, infinite outlier": (lambda x: np.median(1 / x), [0, 1, 2], [0, -1, 0]),
    "running max, ties": (lambda x: np.maximum.accumulate(x).sum(), [1, 0, 1], [2.5, 0, 0.5]),
    "max, tie with initial": (lambda x: np.max(x, initial=1), [1, 0], [0.5, 0]),
    "nansum": (lambda x: np.nansum(np.sqrt(x)), [4, -1, NAN], [0.25, 0, 0]),
    "nanprod": (np.nanprod, [2, NAN, 3], [3, 0, 2]),
    "nanmean": (lambda x: np.nanmean(x**2), [1, NAN, 3], [1, 0, 3]),
    "nanvar": (np.nanvar, [1, NAN, 3], [-1, 0, 1]),
    "nanmax": (np.nanmax, [3, NAN, 3], [0.5, 0, 0.5]),
    "nanmedian": (np.nanmedian, [3, NAN, 1], [0.5, 0, 0.5]),
    "a row of NaN": (lambda x: np.nansum(np.nanmean(x, 1)), [[1], [NAN]], [[1], [0]]),
    "tril": (lambda x: np.tril(np.sqrt(x)).sum(), [[1, -1], [4, 1]], [[0.5, 0], [0.25, 0.5]]),
    "trace": (lambda x: np.trace(np.sqrt(x)), [[1, -1], [0, 4]], [[0.5, 0], [0, 0.25]]),
    "interp, outside": (lambda x: np.interp(x, [0, 1], [0, 2]).sum(), [-1, 0.5, np.inf], [0, 2, 0]),
    "convolve, NaN unused": (
        lambda w: np.convolve([NAN, 1, 2, 3, 4, 5], w, "valid")[1],
        [1] * 5,
        [5, 4, 3, 2, 1],
    ),
    "logaddexp.accumulate": (
        lambda x: np.logaddexp.accumulate(x)[-1],
        [-np.inf, 900, 900],
        [0, 0.5, 0.5],
    ),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient_at_an_awkward_point(case):
    function, x, expected = GRADIENTS[case]
    np.testing.assert_allclose(derivative(function, x), expected, rtol=1e-12)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_products_with_zeros_at_higher_orders(order):
    x, direction = np.array([2.0, 0.0, 3.0, 0.0, 5.0]), np.arange(1, 6)

    def of_product(length):
        """A product's mixed derivative is the product of the factors that it leaves alone."""
        result = np.zeros(5)
        for chosen in itertools.permutations(range(length), order):
            others = np.prod(np.delete(x[:length], chosen))
            result[chosen[0]] += others * np.prod(direction[list(chosen[1:])])
        return result

    got = derivative(lambda x: np.prod(x) + np.sum(np.cumprod(x)), x, order)
    np.testing.assert_allclose(got, of_product(5) + sum(map(of_product, range(1, 6))), rtol=1e-12)


def test_the_square_of_std_keeps_its_curvature_at_zero():
    got = derivative(lambda x: np.std(x) ** 2, [2, 2, 2], order=2)
    np.testing.assert_allclose(got, [-2 / 3, 0, 2 / 3], atol=1e-15)


def test_correlations_stay_within_one():
    x = np.random.default_rng(0).normal(size=(40, 5))
    assert np.abs(gs.jit(np.corrcoef)(x)).max() == 1


def test_each_op_to_third_order():
    def function(x):
        running = np.maximum.accumulate(x) * np.logaddexp.accumulate(x) * np.cumsum(x)
        return np.sum(running) + np.sum(np.convolve(x, x) ** 2) * np.median(x) * np.std(x)

    gs.check_grads(function, (np.array([0.3, -0.8, 1.1, 0.5, 0.9, -0.2]),), order=3)


VALUES = """
    np.median(x[:0]); np.mean(x[:0]); np.var(x[:1], ddof=1); np.nanvar(x[:1], ddof=1); np.median(x)
    np.nanmax(x[1:2]); np.nanmedian(x[1:2]); np.quantile(x, 0.1)
    np.sort(x); np.unique(np.tile(x, 2))
    np.isin(x, x); np.argmax(x); np.maximum.accumulate(x); np.histogram(x, 2, (0, 2))[0]; np.tril(x)
    np.interp(x, [0, 1, 1], [1, 2, 3]); np.nanquantile(x, 0); np.nanmedian(x); np.roll(x[:0], 1)
    np.median(np.nan_to_num(x)); np.digitize(x, [0, 1]); np.array_equal(x, x, equal_nan=True)
"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_with_nan_infinity_and_no_data():
    calls = VALUES.strip().replace("\n", ";").split(";")
    x, symbol = np.array([1.0, NAN, np.inf, -2.0, 1.0]), gs.tensor("x", (5,))
    got = gs.function([symbol], [eval(call, {"np": np, "x": symbol}) for call in calls])(x)
    for call, value in zip(calls, got, strict=True):
        np.testing.assert_array_equal(value, eval(call), strict=True, err_msg=call)


MISTAKES = """
    x.sum(2); x.sum((0, 0)); x[:0].max(); x[:0].argmin(); x.max(where=x > 0); x.sum(where=x)
    x.reshape(4, -1); x.reshape(-1, -1); x.squeeze(0); x.transpose(0); np.broadcast_to(x, (3, 3))
    x @ x; x @ 2.0; np.dot(x, x); np.tensordot(x, x, 1); np.einsum("ij,jk", x, x); np.einsum("i", x)
    np.einsum("ii", x); np.einsum("ij->k", x); np.einsum("...->", x); np.cross(x.ravel(), x)
    np.concatenate([x, x.T]); np.concatenate([x, x[0]]); np.stack([x, x.T]); np.split(x, 2, 1)
    np.concatenate([x], dtype=int); x.astype(int, casting="safe"); x.item(); np.take(x, 6)
    np.take(x, x); np.pad(x, -1); np.repeat(x, -1); np.quantile(x, 2); np.partition(x, 3)
    np.average(x, weights=x[0]); np.gradient(x[:1]); np.diff(x, -1); np.delete(x, 6)
    np.diag(x[None])
    np.bincount(x[0]); np.convolve(x[0], x[0], "most"); np.diagonal(x).__setitem__(0, 1.0)
    np.subtract.reduce(x, None); np.convolve(x[0], []); np.insert(x, 9, 0); np.searchsorted(x, 1)
"""


@pytest.mark.parametrize("call", re.split(r"\s*[;\n]\s*", MISTAKES.strip()))
def test_a_mistake_raises_as_in_numpy(call):
    with pytest.raises(Exception) as numpys:
        eval(call, {"np": np, "x": np.ones((2, 3))})
    with pytest.raises(numpys.type):
        eval(call, {"np": np, "x": gs.tensor("x", (2, 3))})


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: np.bincount(x.astype(int) - 2), ValueError),
        (lambda x: np.average(x, weights=x - x.mean()), ZeroDivisionError),
        (lambda x: np.quantile(x, x[1]), ValueError),
        (lambda x: np.nanargmax(x * NAN), ValueError),
        (lambda x: np.choose(x.astype(int), [x, x]), ValueError),
        (lambda x: np.digitize(x, x[[0, 2, 1]]), ValueError),
    ],
)
def test_bad_data_raises_at_run_time(function, error):
    symbol = gs.tensor("x", (3,))
    for form in (function, gs.jit(function), gs.function([symbol], function(symbol))):
        with pytest.raises(error):
            form(np.array([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    "function",
    [lambda n: np.eye(n), lambda n: np.linspace(0, 1, n), lambda n: np.ones((2, n)).sum()],
)
def test_a_negative_traced_size_raises(function):
    compiled = gs.jit(function)
    np.testing.assert_array_equal(compiled(np.int64(2)), function(2))
    with pytest.raises(ValueError, match="negative"):
        compiled(np.int64(-2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.pad(x, 1, "reflect", reflect_type="odd"),
        lambda x: np.histogram(x, "auto")[0],
        lambda x: np.quantile(x, 0.5, method="closest_observation"),
        lambda x: np.unique(x, axis=0),
        lambda x: x.ravel("K"),
    ],
)
def test_an_unsupported_argument_is_refused_unless_all_is_constant(function):
    x = np.arange(6.0).reshape(2, 3)
    with pytest.raises(gs.TraceError):
        gs.jit(function)(x)
    got = gs.jit(lambda x: function(np.ones_like(x)))(x)
    np.testing.assert_array_equal(got, function(np.ones_like(x)))
