"""What NumPy does not dispatch, and its calls that write."""

import functools
import math
import numbers
from math import exp as exponential

import numpy as np
import pytest
import scipy.linalg
from numpy import zeros
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees

X = np.array([0.3, -1.2, 2.1, 0.7])
TABLE = np.array([5.0, 6.0, 7.0, 8.0])
NUMBERS = [1.0, 2.0, 4.0, 8.0]


def twice(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return 2 * f(*args, **kwargs)

    return wrapper


@twice
def ramp(x, floor=0.5):
    return x if x > floor else floor


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.array([[x[0], 1], [2.0, x[1] ** 2]]) @ np.asarray(x)[:2]),
        lambda x: TABLE[np.argmax(x)] * NUMBERS[np.argmin(x)] * x[0],
        lambda x: exponential(x[0]) + math.log(abs(x[1]), 2) + math.hypot(*x) + math.erf(x[2]),
        lambda x: float(x[0]) * x[1].item() * int(x[2]) + round(x[3]) + math.floor(x[1]),
        lambda x: max(x) * min(x[0], x[1], 0.1) + max(x, key=abs) + sum(x) / len(x),
        lambda x: sorted(x)[1] + math.fsum(v * v for v in x) + pow(x[0], 2),
        lambda x: TABLE.dot(x) + np.linspace(0, 1, 4).dot(x**2) + np.sum([x[0], x[1]]),
        lambda x: np.sum(scipy.linalg.solve(np.eye(4) + np.outer(x, x), x)),
        lambda x: np.sum(np.r_[x[0], 1.0, x] ** 2) + np.float64(x[0]),
        lambda x: ramp(x[0]) + functools.partial(ramp, floor=0.0)(x[1]),
        lambda x: np.sum(np.vectorize(ramp)(np.outer(x, x))) + sum(map(math.sin, x)),
        lambda x: functools.reduce(lambda a, b: a * b if a > 0 else a + b, x),
        lambda x: x[0] * (np.argmax(x) in (1, 3)) + x[1] * all(x > -2),
        lambda x: x[0] * {4: 2.0}[np.arange(6)[4]] + np.polynomial.legendre.leggauss(4)[1] @ x,
    ],
)
def test_idioms(f):
    assert_agrees(f, (X,), (-X,))


def test_questions_about_types_get_the_real_answers():
    def f(x, rate):
        values = (x, x[0], rate, float(x[0]), x[0] > 0, np.zeros(2))
        kinds = (np.ndarray, float, np.floating, numbers.Real, int)
        answers = [[isinstance(value, kind) for kind in kinds] for value in values]
        more = [
            [np.isscalar(v), np.ndim(v), hasattr(v, "__len__"), type(v) is float] for v in values
        ]
        return np.array(answers), np.array(more)

    for got, expected in zip(gs.jit(f)(X, 2.0), f(X, 2.0)):
        assert_allclose(got, expected)


def fills_a_buffer(x):
    buffer = zeros((2, 4))
    row, grid = buffer[1], np.linspace(0, 1, 4)
    row[::2] = x[:2]
    buffer[0, 1], grid[2] = x[3], x[2]
    grid += x
    return np.sum(buffer * grid * row)


def copies_and_fills(x):
    y = x * 2
    np.copyto(y, x**2, where=x > 0)
    y[:2].fill(y[3])
    np.add.at(y, [0, 0, 3], x[1:])
    np.subtract.at(y, np.argmax(x), 1.0)
    return np.sum(y**2)


def masks_and_overlaps(x):
    y = x.copy()
    y[y < 0] *= x[0]
    y[1:] += y[:-1]
    np.multiply(y[::-1], x, out=y)
    y[x > 0] = np.sin(y[x > 0])
    return np.sum(y**2)


@pytest.mark.parametrize("f", [fills_a_buffer, copies_and_fills, masks_and_overlaps])
def test_writes(f):
    assert_agrees(f, (X,), (-X,))


def test_copyto_keeps_numpys_casting_rule():
    with pytest.raises(TypeError, match="same_kind"):
        gs.jit(lambda x: np.copyto(np.zeros(4, int), x))(X)


def test_print_runs_only_while_tracing(capsys):
    def f(x):
        print(f"sum {np.sum(x):.2f} of", len(x))
        return x

    gs.jit(f)(X)
    assert capsys.readouterr().out.startswith("sum <traced float64[]")
    gs.jit(f)(X)
    assert not capsys.readouterr().out


def sums_what_passes(x):
    roots = sum(math.sqrt(v) for v in x if v > 0)
    pairs = sum([a * b for i, a in enumerate(x) for b in x[:i] if i != 2 if a > b])
    return roots * pairs + sum(1 for v in x if v < 0)


def fills_a_list_by_position(x):
    totals = [0, 0.0, 1.0]
    for v in x:
        totals[int(v)] += v * v
    return totals[0] + 2 * totals[1] + totals[2] ** 2


def writes_into_what_a_scalar_array_picked(x):
    matrix = np.outer(x, x)
    for position in (np.array(0), np.asarray(np.argmax(x)), np.argmin(x)):
        row = matrix[position]
        row *= 2
    return np.sum(matrix**2)


def test_a_scalar_type_keeps_an_array_and_makes_a_scalar_of_a_0d_one():
    def f(x):
        y = x * 1
        same, first = np.float64(y), np.float64(y[0, ...])
        other = first
        y *= 2
        first += 1
        return np.sum(same) * first * other

    assert_agrees(f, (X,))


@pytest.mark.parametrize(
    "f", [sums_what_passes, fills_a_list_by_position, writes_into_what_a_scalar_array_picked]
)
def test_positions_and_filters_may_be_traced(f):
    assert_agrees(f, (X,), (-X,))


def test_a_traced_position_outside_a_list_raises():
    def f(i):
        items = [0.0, 0.0]
        items[i] = 1.0
        return items

    assert gs.jit(f)(np.int64(-1)) == [0, 1]
    with pytest.raises(IndexError):
        gs.jit(f)(np.int64(2))


@pytest.mark.parametrize(
    ("into", "out_of"),
    [np.s_[::2, :3], np.s_[1:4, ::2], np.s_[:3, 1::2], np.s_[::-2, :3], np.s_[1::2, 1:4]],
)
def test_overlapping_vectors_of_different_strides_copy_as_in_numpy(into, out_of):
    def shuffle(x):
        a = x * 1.0
        a[into] = a[out_of]
        return a

    x = np.arange(1.0, 7.0)
    assert gs.jit(shuffle)(x).tolist() == shuffle(x).tolist()
    assert gs.jacobian(shuffle)(x).T.tolist() == [shuffle(unit).tolist() for unit in np.eye(6)]
