"""Ints that keep changing are traced where that cannot show, and compiled in elsewhere."""

import collections
import dataclasses
import math
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

X = np.array([0.7, 1.3, 0.4, 2.1])
ROWS = np.arange(120.0).reshape(40, 3)


def test_a_traced_int_does_not_wrap():
    scaled = gs.grad(lambda x, ms: x * (ms * 1000 * 1000))
    assert [scaled(1.0, ms) for ms in (1, 2, 3, 10**13, 4)] == [1e6, 2e6, 3e6, 1e19, 4e6]
    assert scaled.cache_info().misses == 4


def test_a_traced_int_still_squeezes():
    total = gs.jit(lambda x, k: np.sum(x[:k].squeeze(), axis=0))
    assert [np.shape(total(np.ones((6, 4)), k)) for k in (2, 3, 4, 1)] == [(4,), (4,), (4,), ()]


@dataclasses.dataclass
class Settings:
    power: int
    iteration: int


def ignores(x, iteration):
    return x


@pytest.mark.parametrize(
    ("f", "wrap"),
    [
        (lambda x, iteration: np.sum(x**4), int),
        (lambda x, iteration: np.sum(ignores(x, iteration) ** 4), lambda i: 10**30 * i),
        (lambda x, s: np.sum(x**s.power), lambda i: Settings(4, i)),
        (lambda x, s: np.sum(x**4), lambda i: {"epoch": i // 2, "iteration": i}),
    ],
)
def test_an_unread_int_never_recompiles(f, wrap):
    step = gs.grad(f)
    for iteration in range(5):
        assert_allclose(step(X, wrap(iteration)), 4 * X**3)
    assert step.cache_info()[:2] == (4, 1)


def test_an_int_that_is_read_only_on_another_path_is_not_taken_for_unread():
    f = gs.jit(lambda x, n, use: x * n if use else x)
    calls = [(1, False), (2, False), (3, True), (4, True), (5, False)]
    assert [f(1.0, *call) for call in calls] == [1, 1, 3, 4, 1]


def counted(x, n):
    total = 0.0
    for i in range(n):
        total = total + x * i
    return total.sum() if n else np.sum(0 * x)


def until(x, n):
    i = 0
    while i < n:
        x, i = np.sin(x), i + 1
    return x.sum()


@pytest.mark.parametrize(
    ("f", "most"),
    [
        (lambda x, n: np.sum(x) * n**2 / (n + 1) / math.sqrt(n + 1), 3),
        (lambda x, n: np.sum(x) / (1 - 0.9 ** (n + 1)), 3),
        (lambda x, n: np.sum(np.asarray(ROWS)[n : n + 1] @ x[:3]), 3),
        (lambda x, n: np.sum(x) * [0.1, 0.2, 0.4][n % 3] * int(n / 2), 3),
        (lambda x, n: np.sum(x) * (0.1 if n < 10 else 0.01) * n, 4),
        (lambda x, n: np.sum(x) * min(1.0, n / 10), 4),
        (counted, 3),
        (until, 4),
    ],
)
def test_ordinary_uses_stay_traced(f, most):
    compiled = gs.value_and_grad(f)
    for n in range(25):
        value, gradient = compiled(X, n)
        assert_allclose(value, f(X, n))
        differences = [(f(X + h, n) - f(X - h, n)) / 2e-6 for h in 1e-6 * np.eye(4)]
        assert_allclose(gradient, differences, rtol=1e-6, atol=1e-8)
    assert compiled.cache_info().misses <= most


def test_only_the_int_that_is_needed_is_compiled_in():
    f = gs.jit(lambda x, step, stride: x[::stride] * step)
    for step in range(20):
        assert_allclose(f(X, step, 1 + step % 3), X[:: 1 + step % 3] * step)
    assert f.cache_info().misses <= 5


@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives_of_a_traced_power_at_zero(order):
    f = lambda x, n: x**n
    for _ in range(order):
        f = gs.grad(f)
    for n in (5, 6, 7, 0, 1, 2, 3):
        assert f(0.0, n) == (math.factorial(n) if n == order else 0)


def test_an_error_holds_the_real_int():
    class TooLate(Exception):
        pass

    @gs.jit
    def f(x, step):
        if step > 5:
            raise TooLate(step)
        return x * step

    assert [f(1.0, step) for step in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(TooLate) as caught:
        f(1.0, 6)
    assert caught.value.args == (6,)


def test_a_fault_of_the_compiler_is_not_hidden_by_compiling_again(monkeypatch):
    def broken(*args):
        attempts.append(args)
        raise KeyError("a fault")

    attempts = []
    f = gs.jit(lambda x, n: x * n)
    f(1.0, 1), f(1.0, 2)
    monkeypatch.setattr("gradsmith.compiler.pipeline._emit", broken)
    with pytest.raises(KeyError, match="a fault"):
        f(1.0, 3)
    assert len(attempts) == 1


def test_a_function_without_source_gets_a_real_int():
    namespace = {}
    exec("f = lambda x, n: x * {3: 2.0}.get(n, 1.0) * isinstance(n, int)", namespace)
    f = gs.jit(namespace["f"])
    assert [f(1.0, n) for n in range(5)] == [1, 1, 1, 2, 1]


def test_a_saved_module_refuses_an_int_that_it_would_get_wrong(tmp_path):
    f = gs.jit(lambda x, n: x * (n * n))
    for n in range(3):
        f(1.0, n)
    lowered = f.lower(1.0, 3)
    saved = runpy.run_path(str(lowered.save(tmp_path / "saved.py")))[lowered.name]
    assert saved(1.0, 7) == 49
    with pytest.raises(ValueError, match="other values of n"):
        saved(1.0, 10**10)


def test_arguments_that_are_equal_but_not_the_same_are_told_apart():
    key = gs.jit(lambda d: sum(len(repr(k)) * v for k, v in d.items()))
    keys = [1, True, 1.0, 0.0, -0.0, (1,), (True,)]
    assert [key({k: 1.0}) for k in keys] == [len(repr(k)) for k in keys]
    stop = gs.jit(lambda x, r: x * r.stop)
    assert [stop(1.0, r) for r in (range(0, 3, 5), range(1))] == [3, 1]


@pytest.mark.parametrize(
    "count", [lambda n: len(collections.deque([1, 2, 3], maxlen=n)), lambda n: pow(n, 2, 5)]
)
def test_a_library_that_refuses_a_traced_int_with_its_own_error_gets_a_real_one(count):
    f = gs.jit(lambda x, n: x * count(n))
    f.cache_clear()
    assert [f(1.0, n) for n in range(1, 6)] == [count(n) for n in range(1, 6)]


def squares_a_running_sum(x, n):
    total = 0
    for _ in range(n):
        total += 10**8
        x = np.sin(x)
    return x * (total * total)


def multiplies_listed_ints(x, n):
    counts = []
    for i in range(n):
        counts.append(i * 10**8)
        x = np.sin(x)
    return x * (counts[-1] * counts[-2])


def broadcasts_a_listed_length(x, n):
    sizes = []
    for i in range(n):
        sizes.append(i % 3 + 1)
        x = np.sin(x)
    return x * np.ones(sizes[0])


def counts_and_lists(x, n):
    count, steps = 0, []
    for i in range(n):
        x = 1.2 * np.sin(x)
        steps.append(i)
        if x[0] > 0.5:
            count += 1
    return x * (100 * count / n + count * count) + np.sum(np.array(steps))


@pytest.mark.parametrize(
    ("f", "compilations"),
    [
        (squares_a_running_sum, 4),
        (multiplies_listed_ints, 4),
        (broadcasts_a_listed_length, 4),
        (counts_and_lists, 3),
    ],
)
def test_the_ints_that_a_loop_leaves_do_not_show_that_its_length_is_traced(f, compilations):
    compiled, x = gs.jit(f, optimize="none"), np.array([0.3, 0.8])
    for n in range(40, 44):
        np.testing.assert_allclose(compiled(x, n), f(x, n))
    assert compiled.cache_info().misses == compilations
