"""What lowering does to loops: it keeps the numbers, and leaves little to store or repeat."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.types import TapeType, TensorType
from gradsmith.symbolic.ops.control import LOOPS

N = 300


def recurrence(x):
    y = np.zeros(N)
    for i in range(1, N):
        y[i] = np.sin(y[i - 1]) * x[i] + x[i - 1]
    return np.sum(y * y)


def guarded_recurrence(x):
    y = np.ones(N)
    for i in range(1, N):
        if x[i] > 0.5:
            y[i] = np.sin(y[i - 1]) * x[i]
        elif x[i] > 0:
            y[i] = y[i - 1] * y[i // 2] * x[i]
    return np.sum(y * y)


def relaxation(x):
    y = x.copy()
    for i in range(N):
        total = 0.0
        for j in range(max(i - 2, 0), i):
            total = total + y[j] * x[j]
        y[i] = np.tanh(total + y[i])
    return np.sum(y * y)


def in_blocks(x):
    y = x.copy()
    for i in range(1, N):
        for j in range(max(i - 3, 0), i):
            y[i] = np.sin(y[i] * y[j])
    return np.sum(y * y)


def searching(x):
    y, i = x.copy(), 1
    while i < N and y[i - 1] < 1e6:
        y[i] = np.cos(y[i - 1] * y[i])
        i += 1
    return np.sum(y * y)


def loops_of(function, *args):
    graph = gs.value_and_grad(function).lower(*args).graph
    return [node for node in all_nodes(graph._outputs) if node.op in LOOPS]


def tapes_of(loops):
    return [kind for loop in loops for kind in loop.type.items if isinstance(kind, TapeType)]


def whole_array_work(outputs):
    """The ops, in these bodies and those inside them, that touch every element."""
    return [
        node.op.name
        for node in all_nodes(outputs)
        if isinstance(node.type, TensorType)
        and node.type.shape == (N,)
        and node.op.name not in ("parameter", "get", "add_at", "assign_out_")
    ]


ONE_ELEMENT_A_ITERATION = [recurrence, guarded_recurrence, relaxation, in_blocks, searching]


@pytest.mark.parametrize("function", ONE_ELEMENT_A_ITERATION)
def test_a_iteration_that_writes_one_element_stores_and_touches_no_whole_array(function):
    x, direction = np.random.default_rng(0).normal(size=(2, N))
    loops = loops_of(function, x)
    assert loops
    for kind in tapes_of(loops):
        element = kind.element
        while isinstance(element, TapeType):
            element = element.element
        assert element.shape == ()
    assert [op for loop in loops for op in whole_array_work(loop.attrs.body.outputs)] == []
    slope = (function(x + 1e-7 * direction) - function(x - 1e-7 * direction)) / 2e-7
    assert gs.grad(function)(x) @ direction == pytest.approx(slope, rel=1e-5)


def test_a_linear_step_needs_no_tape():
    def diffuse(u):
        u = u.copy()
        for _ in range(200):
            u[1:-1] += 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return np.sum(u * u)

    loops = loops_of(diffuse, np.ones(20))
    assert len(loops) == 2
    assert tapes_of(loops) == []


def test_the_forward_loop_runs_once_at_any_order():
    def root(a):
        return gs.while_loop(lambda r: abs(r * r - a) > 1e-13, lambda r: (r + a / r) / 2, a)

    third = gs.grad(gs.grad(gs.grad(root)))
    assert third.lower(9.0).graph.op_counts()["while_loop"] == 1
    assert third(9.0) == pytest.approx(3 / 8 * 9.0**-2.5)


def test_invariant_work_leaves_the_loop():
    def repeat(a, x):
        for _ in range(100):
            x = np.sin(x * np.exp(a))
        return np.sum(x)

    inside = [
        node.op.name
        for loop in loops_of(repeat, np.ones(5), np.ones(5))
        for body in bodies_of(loop).values()
        for node in topological_order(body.outputs)
    ]
    assert "sin" in inside
    assert "exp" not in inside


def test_a_loop_that_does_not_run_neither_raises_nor_warns():
    def careful(x, scale, k):
        while x < 1:
            x = x + np.log(scale[k])
        return x

    with np.errstate(all="raise"):
        assert gs.grad(careful)(2.0, np.array([-1.0]), np.int64(5)) == 1
        assert gs.grad(careful)(2.0, np.array([-1.0]), np.int64(0)) == 1
    assert gs.jit(careful)(0.0, np.array([2.0]), np.int64(0)) == pytest.approx(2 * np.log(2))


def assert_slope(f, x, *rest):
    step = np.random.default_rng(1).normal(size=x.shape)
    difference = (f(x + 1e-6 * step, *rest) - f(x - 1e-6 * step, *rest)) / 2e-6
    np.testing.assert_allclose(np.sum(gs.grad(f)(x, *rest) * step), difference, rtol=1e-6)
    return gs.value_and_grad(f).lower(x, *rest)


def test_an_inner_loop_with_a_branch_runs_once():
    def implicit_steps(a):
        y = np.ones(len(a))
        for t in range(1, len(a)):
            y[t] = y[t - 1]
            for _ in range(20):
                residual = y[t] - y[t - 1] + 0.1 * (a[t] * y[t] ** 3 - 1)
                if abs(residual) < 1e-13:
                    break
                y[t] -= residual / (1 + 0.3 * a[t] * y[t] ** 2)
        return y @ y

    lowered = assert_slope(implicit_steps, np.linspace(0.5, 1, 30))
    assert lowered.graph.op_counts()["while_loop"] == 1


def test_a_write_at_a_few_indices_needs_no_array_of_the_whole_size():
    def assembled(k, elements):
        matrix = np.zeros((60, 60))
        for e in range(len(elements)):
            matrix[np.ix_(elements[e], elements[e])] += k[e] * np.arange(9.0).reshape(3, 3)
            matrix[elements[e], 2:4] = k[e] * np.arange(6.0).reshape(3, 2)
        return np.sum(matrix**2)

    elements = np.random.default_rng(0).integers(0, 4, (20, 3)) - [0, 60, 0]  # many repeat
    lowered = assert_slope(assembled, np.linspace(0.5, 1, 20), elements)
    assert "(60, 60), np.int64" not in lowered.source


def test_outer_products_are_added_up_after_the_loop():
    def iterated(matrix, x):
        for _ in range(12):
            x = np.tanh(matrix @ x) - 0.5 * (x @ matrix)
        return x @ x

    rng = np.random.default_rng(0)
    lowered = assert_slope(iterated, rng.normal(size=(50, 50)) / 7, rng.normal(size=50))
    assert "(12, 50)" in lowered.source
