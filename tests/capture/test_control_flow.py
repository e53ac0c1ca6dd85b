"""Branches and loops written as ordinary Python give Python's values, and their gradients."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import X, assert_agrees, ops_of

CASES = []


def case(f):
    CASES.append(f)
    return f


def overwritten(x, y, t):
    t[...] = x
    return 3 * t


def read_first(x, y, t):
    u = t**2
    t[...] = x
    return 3 * t + u


def overwritten_twice(x, y, t):
    t[...] = x
    t[...] = y
    return 3 * t


def written_if_less(x, y, t):
    if x < y:
        t[...] = x**2
    return 3 * t


def written_if_greater(x, y, t):
    if x > y:
        t[...] = x**2
    return 3 * t


def doubled_if_less(x, y, t):
    if x < y:
        t *= 2
    return 3 * t


def three_iterations(x, y, t):
    a, iterations = np.ones(()), 0
    while iterations < y - 2.5:
        a *= x
        iterations += 1
    return a


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (overwritten, (6, 3, 0)),
        (read_first, (31, 3, 10)),
        (overwritten_twice, (15, 0, 3)),
        (written_if_less, (12, 12, 0)),
        (written_if_greater, (15, 0, 3)),
        (doubled_if_less, (30, 0, 6)),
        (three_iterations, (8, 12, 0)),
    ],
)
def test_a_write_replaces_the_cotangent(program, expected):
    z, (dx, dy) = gs.value_and_grad(lambda x, y: program(x, y, np.array(1 * y)), (0, 1))(2.0, 5.0)
    assert (z, dx, dy) == expected


@case
def elif_chain(x):
    if x[0] > 1:
        y = x[1] ** 2
    elif x[0] > 0 and not x[1] > 0:
        y = np.sin(x[2])
    elif -1 < x[0] < 0 or x[3] > 5:
        y = 2
    else:
        y = x[4]
    return y * (x[5] if x[6] > 0 else -x[7]) + (x[0] > 0 and x[1])


@case
def early_returns(x):
    if x[0] < 0:
        if x[1] > 0:
            return x[1] ** 3
        x = x * 2
    for value in x:
        if value > 2:
            return value * x[0]
    return np.sum(x)


@case
def break_continue_else(x):
    total = 0
    for i, value in enumerate(x, 1):
        if value < 0:
            continue
        total += i * value**2
        if total > 30:
            break
    else:
        total = -total
    return total * i


@case
def newton_in_place_with_return(x):
    root = np.abs(x) + 1
    while True:
        step = (root**2 - np.abs(x)) / (2 * root)
        if np.max(np.abs(step)) < 1e-13:
            return np.sum(root)
        root -= step


@case
def returns_the_array_that_it_goes_on_writing(x):
    def halve(y):
        for _ in range(20):
            if np.max(np.abs(y)) < 0.3:
                return y
            y *= 0.5
        return y

    return np.sum(halve(x.copy()) ** 2)


@case
def swapped_buffers(x):
    old, new = x.copy(), np.zeros(12)
    for _ in range(25):
        new[1:-1] = 0.5 * (old[2:] + old[:-2]) + 0.1 * np.sin(old[1:-1])
        if new[5] > 9:
            break
        old, new = new, old
    old[0] += 1
    return np.sum(old * new)


@case
def first_iteration_changes_types(x):
    total, best = 0.0, None
    for a, b in zip(x, reversed(x)):
        total = total + a * x
        if best is None or a * b > best:
            best = a * b
    return np.sum(total) * best


@case
def builds_lists_and_names(x):
    weights = {f"w{i}": 1.0 + i for i in range(0, 12, 2)}
    terms = []
    for i in range(12):
        terms.append(weights.get(f"w{i}", 0.5) * x[i] ** 2)
    return sum(terms)


@case
def ints_beyond_64_bits(x):
    total, factorial, a, b = 0.0, 1, 1, 1
    for k in range(1, 25):
        factorial *= k
        total += (9 * x[2]) ** k / factorial * 1e-8
    for _ in range(100):
        a, b = b, a + b
    for k in range(60, 70):
        total += x[0] * b / 2**k + (-1) ** k * x[1] * k
    return total


@case
def counts_with_while(x):
    i, total = 0, 0.0
    while i < 40:
        total += np.sin(x[i % 12] * i)
        i += 3
    return total * np.sum([x[:2], x[2:]][i % 2]) + {42: x[0]}[i]


@case
def counts_for_ever_until_small(x):
    y = x[2]
    for k in itertools.count(1):  # noqa: B007
        y = y / 1.5
        if (size := abs(y)) < 0.01:
            break
    while (size := size * 2) < 1:
        k += 1
    return size * k


@case
def state_in_closures_dicts_and_objects(x):
    @dataclasses.dataclass
    class Tally:
        low: float = 0.0

    count, sums, tally = 0, {"high": 0.0}, Tally()

    def note(value):
        nonlocal count
        count += 1
        sums["high"] += value**2

    for value in x:
        if value > 0:
            note(value)
        else:
            tally.low = tally.low + value**3
    return sums["high"] / count + tally.low


@case
def set_on_one_side_only(x):
    if x[0] > 0:
        y = x[1] ** 2
    z = x[2]
    if x[0] > 0:
        z = z * y
    return z


@case
def changing_lengths(x):
    ends = np.array([0, 2, 2, 5, 6, 6, 7, 9, 10, 11, 12])
    total = 0.0
    for i in range(10):
        part = x[ends[i] : ends[i + 1]]
        total += np.sum(part**2) * (x[:i] @ x[:i])
        for k in range(ends[i], ends[i + 1]):
            total += x[k] * i
    return total


@case
def comprehensions_and_generators(x):
    def squares(values):
        for value in values:
            yield value**2 if value > 0 else -value

    picked = {i: x[i] for i in range(4) if i != 2}
    return sum(squares(x)) + math.prod([v + 2 for v in picked.values()]) + any(v > 2 for v in x)


@case
def traced_iteration_count(x):
    total = 0.0
    for k in range(int(abs(x[2]) * 3), -2, -2):
        total = total + k * x
    return np.sum(total**2)


@case
def first_iteration_of_a_traced_loop_changes_types(x):
    total, y = 0.0, abs(x[0]) + 1
    while y > 0.1:
        total, y = total + y * x, y / 2
    return np.sum(total**2)


@case
def lists_as_buffers(x):
    old, new = [x[0], x[1]], [0.0, 0.0]
    for _ in range(12):
        new[0], new[1] = np.sin(old[1]), old[0] * new[1] + 1
        old, new = new, old
    return old[0] * new[1]


@case
def best_so_far(x):
    best, lowest = None, -1.0
    for k in range(12):
        if x[k] * k < lowest * 9:
            best, lowest = x * k, x[k]
    return x[0] if best is None else np.sum(best**2)


@case
def returns_known_values_from_a_loop(x):
    def shrink(y):
        for i in range(20):
            y, rate = y * 0.9, 0.9
            if y[2] < 0.1:
                return y, i * rate, True
        return y, rate, False

    y, amount, found = shrink(x)
    return np.sum(y) * amount if found else y[0]


@case
def recursion_and_match(x):
    def power(base, n):
        match n:
            case 0:
                return 1.0
            case _:
                return base * power(base, n - 1)

    return power(x[0], 5)


@pytest.mark.parametrize("f", CASES)
def test_one_compilation_agrees_with_python_on_every_path(f):
    assert_agrees(f, (X,), (-X,), (X[::-1] * 2.5,))


def oscillator(k, steps):
    position, speed = 1.0, 0.0
    for _ in range(steps):
        speed -= 0.01 * k * position
        position += 0.01 * speed
    return position


def test_a_long_loop_stays_one_loop():
    assert ops_of(oscillator, 1.0, 100) == ops_of(oscillator, 1.0, 100_000)
    assert ops_of(oscillator, 1.0, 100)["scan"] == 1
    assert ops_of(changing_lengths, X)["scan"] == 2


def test_a_named_size_works_in_range_and_len():
    def f(x):
        total = 0.0
        for i in range(1, len(x)):
            total += x[i] * x[i - 1]
        return total / x.shape[0] + (1.0 / len(x) if len(x) > 3 else 0.0)

    x = gs.tensor("x", ("n",))
    compiled = gs.function([x], gs.jit(f)(x))
    for n in (1, 3, 12):
        assert_allclose(compiled(X[:n]), f(X[:n]))


@pytest.mark.parametrize("iterations", [10, 11])
def test_jit_writes_into_swapped_arguments_as_numpy_does(iterations):
    def relax(old, new):
        for _ in range(iterations):
            new[1:-1] = 0.5 * (old[2:] + old[:-2])
            old, new = new, old
        old[0] = 9.0

    ours, numpys = (X.copy(), -X), (X.copy(), -X)
    gs.jit(relax)(*ours)
    relax(*numpys)
    assert_allclose(ours, numpys)


def test_jit_writes_into_an_argument_on_the_first_iteration_only():
    def march(u):
        for _ in range(20):
            u[0] = 1.0
            u = 0.5 * (u + u[::-1])
        return u

    ours, numpys = X.copy(), X.copy()
    assert_allclose(gs.jit(march)(ours), march(numpys))
    assert_allclose(ours, numpys)
