"""What the graph passes make of typical programs, and what they must leave as it is."""

import tracemalloc

import numpy as np
import pytest

import gradsmith as gs
from benchmarks import structured_workloads as structured
from gradsmith.rewrite.loops import checkpoint
from gradsmith.symbolic.ir.graph import all_nodes
from gradsmith.symbolic.ops.control import LOOPS

RNG = np.random.default_rng(0)


def ops_of(compiled, *args):
    return compiled.lower(*args).graph.op_counts()


def nodes_of(compiled, *args):
    return list(all_nodes(compiled.lower(*args).graph._outputs))


def trajectory(rate, steps):
    states = [np.array([1.0, 0.5])]
    for step in range(steps):
        # With `append`, this would be traced as a loop and leave nothing to reroll.
        states = [*states, states[-1] + 0.01 * np.sin(rate * states[-1][::-1] + 0.1 * step)]
    return np.sum(np.array(states) ** 2)


def sweeps(x, count):
    y = x.copy()
    for k in range(count):
        for i in range(1, len(y)):
            y[i] = np.tanh(y[i] + y[i - 1] / (k + 2))
    return y @ y


def polynomial(c, degree):
    return np.sum(np.polyval(c[: degree + 1], np.linspace(-1, 1, 20)) ** 2)


def like_terms(x, count):
    return sum([np.sum(np.sin(x[k : k + 3] * x[k + 3]) ** 2) for k in range(count)])


@pytest.mark.parametrize(
    ("function", "size", "few", "many"),
    [
        (trajectory, 2, 64, 96),
        (sweeps, 20, 4, 8),
        (polynomial, 300, 120, 240),
        (like_terms, 99, 16, 30),
    ],
)
def test_code_does_not_grow_with_the_repeats(function, size, few, many):
    x = RNG.random(size)
    short, long = (gs.grad(lambda x, n=n: function(x, n)) for n in (few, many))
    assert sum(ops_of(long, x).values()) <= sum(ops_of(short, x).values()) + 5
    gs.check_grads(lambda x: function(x, many), (x,), order=1)


def piecewise(x):
    r = np.zeros(len(x) - 1)
    for i in range(len(r)):
        step = x[i + 1] - x[i]
        if step > 0:
            r[i] = np.sqrt(step) * x[i]
        else:
            r[i] = step * step
    return r


def stencil(x):
    u, r = x.reshape(10, 20), np.zeros((9, 19))
    for i in range(9):
        for j in range(19):
            r[i, j] = u[i + 1, j] * u[i, j + 1] - np.exp(u[i, j])
    return r.ravel()


def windows(x):
    r = np.zeros(160)
    for i in range(40):
        r[4 * i : 4 * i + 4] = x[i : i + 4] * x[i + 4]
    return r


@pytest.mark.parametrize("function", [piecewise, stencil, windows, structured.defects_in_a_loop])
def test_independent_iterations_have_a_sparse_jacobian_without_loops(function):
    x = RNG.random(200)
    jacobian = gs.jacobian(function, sparse=True)
    assert "scan" not in ops_of(jacobian, x)
    steps = 1e-7 * np.eye(200)
    expected = np.transpose([function(x + step) - function(x - step) for step in steps]) / 2e-7
    np.testing.assert_allclose(jacobian(x).toarray(), expected, rtol=1e-4, atol=1e-6)
    assert jacobian(x).nnz <= 8 * len(expected)


def total_in_a_loop(x):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * 2.0
    return total


def total_of_a_list(x):
    return sum([np.sqrt(abs(x[i])) * x[i] * 2.0 for i in range(len(x))])


def totals_in_bins(x):
    bins = np.zeros(3)
    for i in range(len(x)):
        bins[i % 3] += x[i]
    return bins


@pytest.mark.parametrize("function", [total_in_a_loop, total_of_a_list, totals_in_bins])
def test_a_total_is_added_in_the_order_written(function):
    x = RNG.normal(size=120) * 10.0 ** RNG.integers(0, 17, 120)
    compiled = gs.jit(function)
    assert "scan" not in ops_of(compiled, x) and sum(ops_of(compiled, x).values()) < 30
    np.testing.assert_array_equal(compiled(x), function(x))


def test_an_index_that_leaves_its_array_still_raises():
    def past_the_end(x):
        y = np.zeros(64)
        for i in range(64):
            y[i] = x[i + 1]
        return y

    def few_rows(A, rows):
        return np.tanh(A @ A.T)[rows]

    with pytest.raises(IndexError):
        gs.jit(past_the_end)(np.ones(64))
    with pytest.raises(IndexError):
        gs.jit(few_rows)(np.ones((64, 3)), np.array([1, 64]))


@pytest.mark.filterwarnings("error")
def test_what_a_branch_guards_neither_raises_nor_warns():
    def guarded(x):
        y = np.zeros(64)
        for i in range(64):
            if x[i] > 0:
                y[i] = np.log(x[i])
            if i < 63:
                y[i] += x[i + 1]
        return y

    x = RNG.normal(size=64)
    assert "scan" not in ops_of(gs.jit(guarded), x)
    np.testing.assert_allclose(gs.jit(guarded)(x), guarded(x), rtol=1e-14)


def test_a_check_that_can_fail_is_kept():
    def checked(x):
        y = np.zeros(64)
        for i in range(40):
            assert i < 39, "too far"
            y[i] = x[i]
        return y

    with pytest.raises(AssertionError, match="too far"):
        gs.jit(checked)(np.ones(64))


@pytest.mark.filterwarnings("error")
def test_small_integer_arrays_wrap_around_in_silence():
    def hashed(seed, x):
        for _ in range(30):
            seed = seed * 6364136223846793005 + 1
            x = 0.5 * x + (seed > 0) * x[::-1]
        return x

    args = np.array([3, 4]), np.ones(2)
    np.testing.assert_allclose(gs.jit(hashed)(*args), hashed(*args))


def test_a_pack_gives_no_slope_to_terms_that_have_none():
    def partly_floored(x):
        roots = [np.sqrt(x[k]) * x[k + 1] * x[k + 2] for k in range(80)]
        return sum([np.floor(root) for root in roots[:40]]) + sum(roots[40:])

    x = np.r_[np.zeros(40), np.ones(42)]
    assert sum(ops_of(gs.grad(partly_floored), x).values()) < 60
    assert gs.grad(partly_floored)(x)[:40].tolist() == [0.0] * 40


def test_only_the_rows_that_are_read_are_computed():
    def few_rows(W, X, rows):
        return np.sum(np.tanh(X @ W)[rows] ** 2)

    args = RNG.random((4, 5)), RNG.random((1000, 4)), np.array([3, -1, 3])
    made = [node for node in nodes_of(gs.grad(few_rows), *args) if node.operands]
    assert max(node.type.size for node in made) <= 20


def test_equal_minors_are_shared():
    A = RNG.random((5, 5))
    gradient = gs.grad(structured.det)
    assert sum(ops_of(gradient, A).values()) < 500
    np.testing.assert_allclose(gradient(A), np.linalg.det(A) * np.linalg.inv(A).T, atol=1e-12)


def test_the_gradient_of_a_minimum_scatters_and_ties_share_it():
    def inertia(centres, points):
        return np.sum(np.min(np.sum((points[:, None] - centres) ** 2, axis=2), axis=1))

    centres, points = RNG.random((40, 3)), RNG.random((500, 3))
    centres[1] = centres[0]
    offsets = centres - points[:, None]
    distances = np.sum(offsets**2, axis=2)
    nearest = distances == distances.min(axis=1, keepdims=True)
    expected = np.einsum("nk,nkd->kd", nearest / nearest.sum(axis=1, keepdims=True), 2 * offsets)
    assert "flatnonzero" in ops_of(gs.grad(inertia), centres, points)
    np.testing.assert_allclose(gs.grad(inertia)(centres, points), expected, atol=1e-12)
    points[7, 0] = np.nan
    assert np.isnan(gs.grad(inertia)(centres, points)).all()


def test_a_product_with_a_finite_factor_needs_no_guard():
    def signed(x):
        return np.sum((x * np.where(x > 0, 2.0, -1.0))[1:] ** 2)

    assert "masked_multiply" in ops_of(gs.grad(signed, optimize="none"), np.ones(9))
    assert "masked_multiply" not in ops_of(gs.grad(signed), np.ones(9))


def test_small_arrays_in_a_loop_are_scalars():
    make_derivative, make_args = structured.WORKLOADS["probe"]
    loops = [node for node in nodes_of(make_derivative(gs), *make_args()) if node.op in LOOPS]
    inside = [node for loop in loops for node in all_nodes(loop.attrs.body.outputs)]
    assert inside and not any(node.type.shape for node in inside)


def test_an_array_swept_along_its_last_axis_gets_that_axis_first():
    args = structured.uniform((48, 48, 16), (48, 48, 16))
    loops = [x for x in nodes_of(gs.grad(structured.column_sweep), *args) if x.op in LOOPS]
    shapes = {getattr(x.type, "shape", ()) for loop in loops for x in loop.operands}
    assert (16, 48, 48) in shapes and (48, 48, 16) not in shapes


def test_a_long_simulation_keeps_to_the_budget(monkeypatch):
    monkeypatch.setattr(checkpoint, "TAPE_BUDGET", 1 << 20)
    u, peaks, results = RNG.random((32, 32)), [], []
    for optimize in ("default", "none"):
        gradient = gs.grad(lambda u: structured.allen_cahn(u, 2000), optimize=optimize)
        gradient.lower(u)
        tracemalloc.start()
        results.append(gradient(u))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 1 << 20 and peaks[1] > 10 << 20
    np.testing.assert_allclose(*results, rtol=1e-10)


def test_a_result_of_a_vectorised_loop_is_still_a_tensor_to_differentiate_for():
    x = gs.tensor("x", (40,))
    total, _ = gs.scan(lambda total, item: (total + item**2, None), 0.0, x)
    (slopes,) = gs.gradients(total**3, [x])
    (second,) = gs.gradients(slopes.sum(), [total])
    values = RNG.random(40)
    expected = 12 * np.sum(values**2) * values.sum()
    np.testing.assert_allclose(gs.function([x], second)(values), expected)


def test_a_segment_that_is_computed_again_draws_the_same_numbers(monkeypatch):
    def noisy(x, rng):
        y = x
        for _ in range(600):
            y = np.sin(y) * x + 0.1 * rng.normal(size=3)
        return y @ y

    monkeypatch.setattr(checkpoint, "TAPE_BUDGET", 4000)
    x, step = np.array([0.3, 0.5, 0.7]), np.array([1e-6, 2e-6, 3e-6])
    rng, *others = (np.random.default_rng(0) for _ in range(3))
    gradient = gs.grad(noisy)
    change = (noisy(x + step, others[0]) - noisy(x - step, others[1])) / 2
    assert gradient(x, rng) @ step == pytest.approx(change, rel=1e-6)
    assert rng.random() == others[0].random()
    assert ops_of(gradient, x, rng)["scan"] > 2


@pytest.mark.parametrize("is_independent", [True, False])
def test_appended_items_that_are_independent_become_array_code(is_independent):
    def f(x):
        items, last, total = [], x[0], 0.0
        for i in range(len(x) - 1):
            last = np.sin(x[i + 1] if is_independent else last) * x[i]
            items.append(last if x[i] > 0 else last**2)
            total += x[i]
        return np.array(items) @ np.arange(len(items)) + total * last

    x = RNG.normal(size=60)
    value, gradient = gs.value_and_grad(f)(x)
    differences = [(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(60)]
    np.testing.assert_allclose([value, *gradient], [f(x), *differences], rtol=1e-5, atol=1e-6)

    def products(x):
        items = [x[0]]
        for i in range(len(x) - 1):
            items.append(x[i] * (x[i + 1] if is_independent else items[-1]))
        return np.sum(np.sin(items))

    assert any(x.op in LOOPS for x in nodes_of(gs.grad(products), x)) != is_independent


def test_a_mask_in_a_branch_of_a_loop_on_small_arrays():
    def f(x, count):
        v = x.copy()
        for i in range(count[0]):
            if np.sum(v) > -0.4 + 0.07 * i:
                v = np.sin(v + np.sum(x[:, x.sum(0) > -0.62 + 0.07 * i] ** 2))
        return np.sum(np.sin(v + 0.5))

    x, count = np.array([[0.7], [0.1]]), np.array([3])
    steps = 1e-6 * np.eye(2).reshape(2, 2, 1)
    differences = [[(f(x + h, count) - f(x - h, count)) / 2e-6] for h in steps]
    np.testing.assert_allclose(gs.grad(f)(x, count), differences, rtol=1e-6)
