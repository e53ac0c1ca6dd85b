"""Branches, loops and tapes inside kernels, against plain NumPy and finite differences."""

import re
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import gradsmith as gs


def stencil(x):
    def step(u, _):
        u = u.copy()
        u[1:-1, 1:-1] += 0.2 * np.tanh(u[2:, 1:-1] + u[1:-1, :-2] - u[1:-1, 1:-1])
        return u, None

    return np.sum(gs.scan(step, np.outer(np.tile(x, 2), np.tile(x, 2)), np.arange(5))[0] ** 2)


def newton_in_a_branching_loop(x):
    def root(a):
        return gs.while_loop(lambda r: abs(r * r - a) > 1e-13, lambda r: 0.5 * (r + a / r), a + 1)

    def step(state, value):
        state = gs.cond(value > 1.0, lambda: state * root(value), lambda: np.sin(state[::-1]))
        return state, state[0]

    state, firsts = gs.scan(step, x, x)
    return np.sum(state) + np.sum(firsts**2)


def triangular_solve(x):
    matrix = np.outer(x, x) + np.eye(len(x))
    solution = x.copy()
    for i in range(40):
        row = i % len(x)
        pivot = matrix[row, row + np.argmax(matrix[row, row:])]
        solution[row] = (x[row] - np.tanh(matrix[row, :row] @ solution[:row])) / pivot
    return np.sum(solution**2)


def early_exit(x):
    total, i = 0.0, 0
    while i < 100:
        total = total + np.sum(np.exp(-x[i % 3 : 3 + i % 2] * (1 + total)))
        if total > 2.0:
            break
        i += 1
    return total


def differences(f, x):
    return np.array([(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))])


@pytest.mark.native
@pytest.mark.parametrize("f", [stencil, newton_in_a_branching_loop, triangular_solve, early_exit])
def test_gradient_runs_in_kernels(f):
    x = np.array([0.3, 1.7, 0.9, 2.2, 1.2, 0.6])
    run = gs.value_and_grad(f, backend="native")
    value, gradient = run(x)
    np.testing.assert_allclose(value, f(x))
    np.testing.assert_allclose(gradient, differences(f, x), rtol=1e-6, atol=1e-8)
    assert not re.search(
        r"between the kernels.*(scan|while_loop|cond)", str(run.lower(x).explain())
    )


@pytest.mark.native
def test_an_assertion_in_a_loop_raises_its_message():
    def halved(x):
        while np.sum(x) > 1.0:
            if x[0] < 0.1:
                raise ArithmeticError(f"too small: {x[0]}")
            x = x / 2
        return x

    run = gs.jit(halved, backend="native")
    np.testing.assert_array_equal(run(np.array([4.0, 4.0])), [0.5, 0.5])
    with pytest.raises(ArithmeticError, match="too small"):
        run(np.array([0.125, 8.0]))


@pytest.mark.native
def test_ctrl_c_ends_a_long_loop():
    run = gs.jit(lambda x: gs.while_loop(lambda y: y < 1e10, lambda y: y + x, x), backend="native")
    assert run(1e9) == 1e10
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(1.0)


@pytest.mark.native
def test_tapes_inside_a_loop_use_the_same_memory_again():
    def drift(x):
        x = gs.scan(lambda y, _: (np.sin(y), None), x, np.arange(100))[0]
        return np.sum(gs.while_loop(lambda y: y[0] > 0.1, np.sin, x))

    def descend(x):
        return gs.scan(lambda y, _: (y - 1e-3 * gs.grad(drift)(y), None), x, np.arange(200))[0]

    x, run = np.linspace(1, 1.5, 100), gs.jit(descend, backend="native")
    run(np.full(100, 0.05))  # compiles, and leaves little memory to use again
    tracemalloc.start()
    run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # the tapes of all 200 gradients take over 30 MB


def root(a, start):
    if a < 0:
        raise ArithmeticError(f"{a} has no root")
    while abs(start * start - a) > 1e-13 * a:
        start = 0.5 * (start + a / start)
    return start


@pytest.mark.native
@pytest.mark.parametrize("count", [512, 601])
def test_vmap_of_a_while_loop_runs_in_blocks(count):
    a = np.geomspace(1e-3, 1e6, count)
    mapped = gs.vmap(lambda a, s: (*gs.value_and_grad(root)(a, s), 2 * s), (0, None), (0, 0, None))
    run = gs.jit(mapped, backend="native")
    roots, slopes, shared = run(a, 1.5)
    np.testing.assert_allclose([roots, slopes], [np.sqrt(a), 0.5 / np.sqrt(a)], rtol=1e-6)
    assert shared == 3 and "in range(64)" in run.lower(a, 1.5).source
    with pytest.raises(ArithmeticError, match=r"-2\.0 has no root"):
        run(np.where(np.arange(count) == count - 1, -2.0, a), 1.5)

    def total(a, scale):
        return np.sum(gs.vmap(lambda x: root(scale * x, 1.5))(a))

    by_a, by_scale = gs.grad(total, (0, 1), backend="native")(a, 4.0)
    np.testing.assert_allclose(by_a, 1 / np.sqrt(a), rtol=1e-6)
    np.testing.assert_allclose(by_scale, np.sum(np.sqrt(a)) / 4, rtol=1e-6)
