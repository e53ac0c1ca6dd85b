"""Loops that write an element at a time stay linear at higher orders and in batches."""

import tracemalloc

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.symbolic.ir.graph import all_nodes
from gradsmith.symbolic.ir.types import TapeType, TensorType
from gradsmith.symbolic.ops.control import LOOPS

N = 1200
X, V = np.random.default_rng(0).normal(size=(2, N))


def recurrence(x):
    y = np.zeros(len(x))
    for i in range(1, len(x)):
        y[i] = np.sin(y[i - 1]) * x[i] + x[i - 1]
    return y.sum()


def adding(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] += 0.3 * np.sin(y[i - 1]) * y[i]
    return y @ y


def two_arrays(x):
    y, z = np.zeros(len(x)), np.ones(len(x))
    for i in range(1, len(x)):
        y[i] = np.sin(z[i - 1]) * x[i]
        z[i] = np.cos(y[i] * y[i - 1]) + 0.1 * z[i - 1]
    return y @ z


def rows(x):
    a = x.reshape(-1, 3).copy()
    for i in range(1, len(a)):
        a[i] = np.sin(a[i - 1]) * a[i]
    return np.sum(a**2)


def grid(x):
    a = x.reshape(-1, 20).copy()
    for i in range(1, len(a)):
        for j in range(1, 20):
            a[i, j] = 0.5 * np.sin(a[i - 1, j] * a[i, j - 1]) + 0.5 * a[i, j]
    return np.sum(a**2)


def window(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = 0.3 * x[i] * np.sum(np.cos(y[max(i - 3, 0) : i]))
    return y @ y


def inner_sum(x):
    y = x.copy()
    for i in range(len(x)):
        total = 0.0
        for j in range(max(i - 2, 0), i):
            total = total + y[j] * x[j]
        y[i] = np.tanh(total + y[i])
    return y @ y


def searching(x):
    y, i = x.copy(), 1
    while i < len(x) and y[i - 1] < 1e6:
        y[i] = np.cos(y[i - 1] * y[i])
        i += 1
    return y @ y


def branching(x):
    y = np.zeros(len(x))
    for i in range(1, len(x)):
        if x[i] > 0.1:
            y[i] = np.sin(y[i - 1]) * x[i]
        else:
            y[i] = np.cos(y[i - 1]) + x[i]
    return y @ y


def branch_in_inner_loop(x):
    y = x.copy()
    for i in range(3, len(x)):
        for j in range(i - 3, i):
            if x[j] > 0:
                y[i] = np.sin(y[i] + 0.3 * y[j] ** 2)
    return y @ y


def scattering(x):
    y, places = np.zeros(len(x)), np.arange(len(x)) * 7 % len(x)
    for i in range(len(x)):
        y[places[i]] += np.sin(y[i]) * x[i] + x[places[i]]
    return y @ y


def equal_cotangents(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = np.sin(0.3 * (y[i] + x[i]) + 0.2 * (y[i - 1] + x[i - 1]))
    return y @ y


def through_views(x):
    a, y = x.reshape(-1, 4, 3), np.zeros(len(x))
    for i in range(1, len(a)):
        y[i] = np.sin(y[i - 1] + a.transpose(1, 2, 0)[2, 1, i] * x.reshape(-1, 2).T[1, i])
    return y @ y


def leaving_early(x):
    y = x.copy()
    for i in range(len(x) - 1, 0, -1):
        if y[i] > 50:
            break
        if x[i] < -1:
            continue
        y[i - 1] *= np.cos(y[i])
    return y @ y


sine = gs.custom_vjp(np.sin, lambda g, out, x: (g * np.cos(x),))


def customised(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = sine(y[i - 1]) * y[i]
    return y @ y


def quietly(x):
    y = x.copy()
    for i in range(1, len(x)):
        with np.errstate(all="ignore"):
            y[i] = np.sin(y[i - 1]) * x[i]
    return y @ y


LOOPING = [
    recurrence, adding, two_arrays, rows, grid, window, inner_sum, searching, branching,
    branch_in_inner_loop, scattering, equal_cotangents, through_views, leaving_early,
    customised, quietly,
]  # fmt: skip


def is_whole(kind):
    while isinstance(kind, TapeType):
        kind = kind.element
    return isinstance(kind, TensorType) and type(kind.size) is int and kind.size >= N


def whole_array_work(lowered, depth=0):
    """The ops and tapes that touch every element, in loops inside `depth` other loops."""
    nodes = list(all_nodes(lowered.graph._outputs))
    for _ in range(depth + 1):
        loops = [node for node in nodes if node.op in LOOPS]
        nodes = [node for loop in loops for node in all_nodes(loop.attrs.body.outputs)]
    assert loops
    tapes = [kind for loop in loops for kind in loop.type.items if isinstance(kind, TapeType)]
    in_place = ("parameter", "get", "add_at", "assign_out_", "reshape", "transpose")
    ops = [node for node in nodes if node.op.name not in in_place and is_whole(node.type)]
    return [*filter(is_whole, tapes), *ops]


def lines_in_loops(lowered):
    body = lowered.source.split("\n\n\n")[1].splitlines()
    assert body[0].startswith(f"def {lowered.name}(")
    lines = [line for line in body if line.startswith(" " * 8) and line.lstrip()[0] != "#"]
    assert lines
    return lines


def peak_bytes(f, *args):
    f(*args)
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def slope(f):
    return (f(X + 1e-6 * V) - f(X - 1e-6 * V)) / 2e-6


SECOND_ORDERS = {
    "hvp": lambda f, **keywords: gs.hvp(f, **keywords),
    "grad of grad": lambda f: gs.grad(lambda x, v: gs.grad(f)(x) @ v),
    "jvp of grad": lambda f: gs.jit(lambda x, v: gs.jvp(gs.grad(f), (x,), (v,))[1]),
    "grad of jvp": lambda f: gs.grad(lambda x, v: gs.jvp(f, (x,), (v,))[1]),
}


@pytest.mark.parametrize(
    ("f", "way"),
    [(f, "hvp") for f in LOOPING]
    + [(f, way) for f in (two_arrays, branch_in_inner_loop) for way in list(SECOND_ORDERS)[1:]],
)
def test_second_order_touches_no_whole_array(f, way):
    product = SECOND_ORDERS[way](f)
    assert whole_array_work(product.lower(X, V)) == []
    np.testing.assert_allclose(product(X, V), slope(gs.grad(f)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("f", [recurrence, window, inner_sum, branching])
def test_third_order_touches_no_whole_array(f):
    product = gs.hvp(f)
    third = gs.grad(lambda x, v: product(x, v) @ v)
    assert whole_array_work(third.lower(X, V)) == []
    np.testing.assert_allclose(third(X, V), slope(lambda x: product(x, V)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("f", [scattering, equal_cotangents, through_views])
def test_a_shared_or_reshaped_cotangent_is_no_whole_array(f):
    gradient = gs.grad(f)
    assert whole_array_work(gradient.lower(X)) == []
    np.testing.assert_allclose(gradient(X) @ V, slope(f), rtol=1e-5)


def test_hessian_for_a_few_parameters_takes_linear_memory():
    hessian = gs.hessian(lambda p, x: recurrence(p[0] * x + p[1]))
    x = np.ones(4000)
    assert peak_bytes(hessian, np.ones(2), x) < 2000 * len(x)


def test_a_constant_array_is_not_computed_in_a_loop():
    def f(x):
        total, weights = 0.0, np.cos(np.arange(len(x)))
        for i in range(len(x)):
            if x[i] > 0:
                total += weights[i] * x[i]
        return total

    compiled = gs.jit(f)
    assert not any("cos" in line for line in lines_in_loops(compiled.lower(X)))
    np.testing.assert_allclose(compiled(X), f(X))


def test_second_order_of_a_fill_loop_takes_linear_memory():
    x = np.ones(4000)
    assert peak_bytes(gs.hvp(recurrence), x, x) < 1000 * len(x)


@pytest.mark.parametrize("f", [two_arrays, through_views])
def test_second_order_copies_no_array_in_a_loop(f):
    assert not any("copy" in line for line in lines_in_loops(gs.hvp(f).lower(X, V)))


@pytest.mark.native
@pytest.mark.parametrize("f", [window, through_views])
def test_native_second_order(f):
    product = gs.hvp(f, backend="native")
    assert whole_array_work(product.lower(X, V)) == []
    np.testing.assert_allclose(product(X, V), slope(gs.grad(f)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("f", [branching, searching, branch_in_inner_loop])
def test_examples_that_part_ways_touch_no_whole_array(f):
    batch, gradient = np.random.default_rng(1).normal(size=(20, N)), gs.grad(f)
    expected = [gradient(x) for x in batch]
    for batched in (gs.vmap(gradient), gs.grad(lambda xs: gs.vmap(f)(xs).sum())):
        # The outermost loop is over the examples.
        assert whole_array_work(batched.lower(batch), depth=1) == []
        np.testing.assert_allclose(batched(batch), expected, rtol=1e-9, atol=1e-12)


def test_examples_with_short_arrays_stay_one_batch():
    batch = X.reshape(-1, 12)
    assert gs.vmap(gs.grad(branching)).lower(batch).graph.op_counts()["scan"] == 2
