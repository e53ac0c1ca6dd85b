"""Errors around traced branches and loops: refusals, limits, and the program's own."""

import contextlib
import itertools
import math
import traceback
import warnings

import numpy as np
import pytest

import gradsmith as gs
from tests.capture.agreeing import X, assert_agrees


def test_jit_refuses_a_write_that_may_or_may_not_reach_an_argument():
    def f(x):
        y = x if x[0] > 0 else x * 2
        y += 1

    with pytest.raises(gs.TraceError, match="may share memory"):
        gs.jit(f)(X.copy())


def aliased_by_a_branch(x):
    a, b = x.copy(), x * 2
    c = a if x[0] > 0 else b
    c += 1
    return np.sum(a)


def aliased_by_a_loop(x):
    first = current = x.copy()
    other = x * 2
    while current[0] < 9:
        current += 1
        current, other = other, current
    return np.sum(first)


def a_dict_aliased_by_a_branch(x):
    first, second = {"w": x[0]}, {"w": x[1]}
    chosen = first if x[2] > 0 else second
    chosen["w"] = 0.0
    return first["w"]


def swallows_a_refusal(x):
    try:
        return len(globals())
    except Exception:
        return 0.0


def counts_inside_a_scan(x):
    count = 0

    def body(total, value):
        nonlocal count
        count += 1
        return total + count * value, None

    return gs.scan(body, 0.0, x)[0]


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (aliased_by_a_branch, gs.TraceError, "may share memory"),
        (aliased_by_a_loop, gs.TraceError, "may share memory"),
        (counts_inside_a_scan, gs.TraceError, "changes `count`"),
        (a_dict_aliased_by_a_branch, gs.TraceError, "may be the one that was changed"),
        (swallows_a_refusal, gs.TraceError, "globals"),
    ],
)
def test_what_cannot_be_traced_is_refused_on_the_users_line(f, error, words):
    with pytest.raises(error, match=words) as caught:
        gs.jit(f)(X)
    assert caught.value.location.file == __file__


def spins(x):
    while True:
        x = x * 2


def forgets_to_count(x):
    i = 0
    while i < 10:
        x = x + 1
    return x


def counts_the_wrong_way(x):
    i = 0
    while i < 10:
        x = x + 1
        i -= 1
    return x


def lists_for_ever(x):
    return [k for k in itertools.count()]


def yields_for_ever(x):
    def ones():
        while True:
            yield 1

    return list(ones())


@pytest.mark.parametrize(
    "f", [spins, forgets_to_count, counts_the_wrong_way, lists_for_ever, yields_for_ever]
)
def test_a_loop_that_never_ends_meets_a_limit(f):
    with pytest.raises(gs.LimitError):
        gs.jit(f)(1.0)


def test_an_int_that_outgrows_64_bits_at_run_time_is_an_error():
    def f(x):
        n = 1
        while n < x:
            n *= 10
        return x / n

    assert gs.jit(f)(500.0) == 0.5
    with pytest.raises(OverflowError):
        gs.jit(f)(1e30)


def grows_in_a_list(x):
    counts = [1, 1]
    for _ in range(100):
        counts.append(counts[-1] + counts[-2])
        x = np.sin(x)
    return x * counts[-1]


def grows_in_an_inner_loop(x):
    count = 1
    for _ in range(16):
        step = count
        for _ in range(20):
            count += step
    return x * count


def grows_under_errstate(x):
    count = 1
    for _ in range(50):
        with np.errstate(all="ignore"):
            count *= 3
    return x * count


def grows_by_cubing(x):
    count = 2
    for i in range(12):
        if i % 3 == 0:
            count = count**3
    return x * count


def grows_after_the_loop(x):
    counts = []
    for i in range(40):
        counts.append(i + 1)
        x = np.sin(x)
    return x * math.prod(counts)


def grows_by_a_product_of_items(x):
    counts = []
    for i in range(70):
        counts.append(i * 10**8)
        x = np.sin(x)
    return x * (counts[-1] * counts[-2])


def grows_by_large_steps(x):
    count = 0
    for i in range(40):
        for _ in range(20):
            if i % 2:
                count -= 10**7
        x = np.sin(x)
    return x * (count * count)


def grows_from_a_table(x):
    table = [10**10 + i for i in range(40)]
    for i in range(40):
        x = np.sin(x) + table[i] * table[i]
    return x


GROWING = [
    grows_in_a_list, grows_in_an_inner_loop, grows_under_errstate, grows_by_cubing,
    grows_after_the_loop, grows_by_a_product_of_items, grows_by_large_steps, grows_from_a_table,
]  # fmt: skip


@pytest.mark.parametrize("f", GROWING)
def test_an_int_may_outgrow_64_bits_in_a_short_loop(f):
    assert gs.jit(f, optimize="none")(0.5) == pytest.approx(f(0.5))


def test_a_running_sum_that_overflows_in_or_after_a_long_loop_is_an_error():
    def after(x):
        total = 0
        for i in range(100_000):
            total += i
            x = 0.5 * x + 1
        return x * (total * total)

    def inside(x):
        total = 0
        while x < 40:
            total += 10**18
            x += 1
        return x * total

    def listed(x):
        items = []
        while x < 40:
            items.append(10**18)
            x += 1
        return x * sum(items)

    assert gs.jit(inside)(35.0) == inside(35.0)
    for f in (after, inside, listed, lambda x: int(1e10 * x) * round(2e10 * x)):
        with pytest.raises(OverflowError, match="64 bits"):
            gs.jit(f)(0.5)


def test_assert_and_raise_act_at_run_time():
    def f(x):
        for i in range(12):
            assert x[i] < 5, f"too large at {i}: {x[i]:.1f}"
        if x[0] > 0:
            y = x[0] ** 2
        elif x[0] > -1:
            y = x[1]
        else:
            raise ValueError("too small: %g {}" % x[0])  # noqa: UP031
        return y

    assert_agrees(f, (X,), (-X,))
    with pytest.raises(AssertionError, match=r"too large at 2: 6\.3"):
        gs.grad(f)(3 * X)
    with pytest.raises(ValueError, match=r"too small: -2\.0 {}"):
        gs.grad(f)(np.full(12, -2.0))


def test_a_variable_that_the_path_did_not_set_raises_at_run_time():
    def f(x):
        if x > 0:
            y = x
        return y

    assert gs.jit(f)(2.0) == 2
    with pytest.raises(UnboundLocalError):
        gs.jit(f)(-2.0)


def test_errstate_acts_at_run_time():
    def quiet(x):
        with np.errstate(divide="ignore"):
            y = 1 / x
            head = y[:1]
        head *= 2
        return y

    @np.errstate(divide="raise")
    def strict(x):
        return 1 / x

    with warnings.catch_warnings(action="error"):
        assert list(gs.jit(quiet)(np.array([1.0, 0.0]))) == [2, np.inf]
    assert gs.jit(strict)(np.array([2.0])) == 0.5
    with pytest.raises(FloatingPointError):
        gs.jit(strict)(np.array([0.0]))


def test_a_try_that_cannot_be_fooled_works():
    def f(x, options):
        try:
            y = x * options["scale"]
        except KeyError:
            y = x * 3
        finally:
            x = x + 1
        with contextlib.suppress(AttributeError):
            y = y * options.missing
        return np.sum(x * y)

    assert_agrees(f, (X, {}), (X, {"scale": 2.0}), compilations=2)


def test_a_traceback_names_the_users_function_and_line():
    def f(x):
        for _ in range(20):
            if x[0] > 0:
                x = x + x[1:]
        return x

    with pytest.raises(gs.ShapeError) as caught:
        gs.jit(f)(X)
    last = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__][-1]
    assert (last.name, last.line) == ("f", "x = x + x[1:]")
