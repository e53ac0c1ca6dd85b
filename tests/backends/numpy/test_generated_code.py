"""What the NumPy back end promises of its code, beyond the right numbers."""

import concurrent.futures
import re
import tracemalloc
import warnings

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.backends.numpy import cost
from gradsmith.symbolic.ir.dims import named_size
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import new_variable, node_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.contraction import contract_by
from gradsmith.symbolic.ops.elementwise import masked_divide, masked_multiply
from gradsmith.symbolic.ops.indexing import OPERAND, add_at
from gradsmith.symbolic.tracer.bodies import branch, repeat, run_apart
from gradsmith.symbolic.tracer.tensor import Tensor
from tests.backends.numpy.emitting import build, compiled, trace

RNG = np.random.default_rng(0)
AWKWARD = np.array([0.0, -0.0, 1.5, -2.0, 1e308, 5e-324, np.inf, -np.inf, np.nan])


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def body_of(run):
    return run.source.partition("def run")[2]


def chain(x):
    y = np.exp(-x * x)
    return [np.sum(np.sin(y) * y + x), np.cos(y) * x]


def test_arguments_may_shadow_anything():
    def function(a, b, c, d, e, f, g):
        total = repeat(lambda i, s: (s + abs(b) * a[i] / c, True), 0.0, iterations=3)
        return [total, masked_multiply(np.exp(a), a * d + e + f + g, masks=(True, False))]

    arguments = [RNG.normal(size=5000), *RNG.normal(size=6)]
    names = ["np", "range", "float", "t1", "w1", "IndexError", "math"]
    found = compiled(function, *arguments, names=names)(*arguments)
    a, b, c, *rest = arguments
    np.testing.assert_allclose(found[0], abs(b) * a[:3].sum() / c)
    np.testing.assert_allclose(found[1], np.exp(a) * (a * rest[0] + sum(rest[1:])))


def test_the_text_is_the_same_each_time():
    x = np.ones(5000)
    assert compiled(chain, x).source == compiled(chain, x).source


def test_a_deep_graph_has_short_lines():
    def function(x):
        for _ in range(2500):
            x = np.sin(x) + 0.1
        return [x]

    run = compiled(function, np.ones(3))
    np.testing.assert_allclose(run(np.ones(3)), function(np.ones(3)))
    assert max(map(len, run.source.splitlines())) <= 100


def test_later_calls_allocate_only_their_results():
    x = RNG.normal(size=50_000)
    run = compiled(chain, x)
    run(x)
    assert peak_bytes(lambda: run(x)) < 1.1 * x.nbytes


def test_threads_do_not_share_a_workspace():
    inputs = RNG.normal(size=(32, 50_000))
    run = compiled(chain, inputs[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, list(pool.map(run, inputs))):
            np.testing.assert_allclose(found[0], chain(x)[0])
            np.testing.assert_allclose(found[1], chain(x)[1])


def test_a_call_may_start_inside_another():
    x, pending = RNG.normal(size=5000), [np.zeros(5000)]

    def reenter(y):
        if pending:
            run(pending.pop())
        return y

    op = gs.define_op("reenter", reenter, elementwise=True)
    run = compiled(lambda x: [np.sum(np.exp(x) * op(np.sin(x)))], x)
    np.testing.assert_allclose(run(x)[0], np.sum(np.exp(x) * np.sin(x)))


def test_a_users_op_may_keep_and_change_its_arrays():
    kept = []

    def careless(y):
        kept.append(y)
        y *= 2
        return y

    op, x = gs.define_op("careless", careless, elementwise=True), np.ones(5000)
    (found,) = compiled(lambda x: [np.exp(op(x)) + x], x)(x)
    np.testing.assert_allclose(found, np.exp(2) + 1)
    assert (x == 1).all() and (kept[-1] == 2).all()


def test_a_users_op_must_give_the_declared_shape():
    op = gs.define_op("shrinks", np.sum, elementwise=True)
    with pytest.raises(gs.ShapeError, match="shrinks"):
        compiled(lambda x: [op(x) + x], np.ones(3))(np.ones(3))


def test_huge_temporaries_are_never_whole():
    def function(r):
        d2 = np.sum((r[:, None] - r) ** 2, axis=2)
        return [np.sum(np.exp(-d2)), np.max(d2, axis=1)]

    r = RNG.normal(size=(1201, 3))
    run, found = compiled(function, r), []
    assert peak_bytes(lambda: found.extend(run(r))) < 1201 * 1201 * 8
    for value, expected in zip(found, function(r)):
        np.testing.assert_allclose(value, expected)


def test_a_loop_writes_elements_in_place_through_branches_and_inner_loops():
    def function(x):
        y = x.copy()

        def inner(i, j):
            old = y[i].copy()

            def write():
                y.T[j, i] = y[i, j] + 1

            branch(y[i, j] > 0, write, lambda: None)
            y[i, :2] += 0.5 * old[1:3]
            return (), True

        repeat(
            lambda i, _: (repeat(lambda j, _: inner(i, j), (), iterations=3), True),
            (),
            iterations=4,
        )
        return [y]

    x = RNG.normal(size=(300, 300))
    inputs, outputs = trace(function, x)
    run = build(inputs, outputs)
    np.testing.assert_allclose(run(x), evaluate(outputs, {inputs[0]: x}))
    assert peak_bytes(lambda: run(x)) < 1.1 * x.nbytes


def test_constants_are_computed_at_import():
    def function(x):
        return [x * np.exp(np.sin(Tensor(table)))]

    table = trace(lambda: [np.linspace(0, 1, 5000)])[1][0]
    run = compiled(function, np.ones(5000))
    assert "exp" not in body_of(run)
    np.testing.assert_allclose(run(np.ones(5000))[0], np.exp(np.sin(np.linspace(0, 1, 5000))))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.int8, bool])
@pytest.mark.parametrize("in_loop", [False, True])
def test_scalar_code_gives_numpys_results(dtype, in_loop):
    ufuncs = [np.add, np.multiply, np.divide, np.maximum, np.minimum, np.less, np.logical_and]
    ufuncs += [] if dtype is bool else [np.subtract, np.floor_divide, np.remainder]
    ufuncs += [np.power, lambda x, y: np.sqrt(x)] if np.dtype(dtype).kind == "f" else []

    def results(x, y):
        return [f(x, y) for f in ufuncs] + [np.square(x), np.abs(x), np.where(x > y, x, 1)]

    def function(x, y):
        if not in_loop:
            return results(x, y)
        return repeat(
            lambda i, s: ((y, x, results(*s[:2])), True), (x, y, results(x, x)), iterations=1
        )[2]

    run = compiled(function, dtype(1), dtype(1))
    with np.errstate(all="ignore"):
        is_float = np.dtype(dtype).kind == "f"
        values = (AWKWARD if is_float else np.array([0, 1, -3, 2**62 + 100])).astype(dtype)
        for x in values:
            for y in values:
                for found, expected in zip(run(x, y), results(x, y), strict=True):
                    assert isinstance(found, np.generic)
                    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("values", [AWKWARD[:4], AWKWARD])
def test_large_selects_keep_infinities_and_nan(dtype, values):
    def function(x, y):
        selects = [
            np.where(y > 0, *pair) for pair in [(x, 0), (0, x), (x, y), (2, x), (1, -0.0 * y)]
        ]
        return [*selects, np.sign(x), np.maximum(x, 1), np.minimum(-1, x)]

    with np.errstate(all="ignore"):
        x, y = RNG.choice(values, (2, 10_000)).astype(dtype)
        for found, expected in zip(compiled(function, x, y)(x, y), function(x, y), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_counters_are_clamped_and_wrap_as_in_numpy():
    def iteration(i, x):
        huge = i * 2**61 * 2
        return (
            np.sum(x[: i - 2]) + np.sum(x[i + 3 :]) + np.maximum(i, 2) % 3 - (-i) // 2 + (huge < 0)
        )

    def function(x):
        return [repeat(lambda i, total: (total + iteration(i, x), True), 0.0, iterations=8)]

    x = RNG.normal(size=6)
    with np.errstate(over="ignore"):
        expected = sum(iteration(i, x) for i in np.arange(8))
        np.testing.assert_allclose(compiled(function, x)(x), expected)


def test_errstate_holds_for_scalars_in_loops():
    def function(x):
        squared = lambda: repeat(lambda i, s: (s * s, True), x, iterations=20)
        return [run_apart(squared, (("over", "raise"),))]

    with pytest.raises(FloatingPointError):
        compiled(function, np.float64(2))(2.0)


@pytest.mark.parametrize("shape", [(), (4,), (5000,)])
@pytest.mark.parametrize("x", [0.0, np.inf, np.nan])
def test_masked_zeros_win_without_a_warning(shape, x):
    def function(g, x):
        dotted = contract_by(g, range(g.ndim), x, range(g.ndim), [], (True, False))
        products = [masked_multiply(g, x, masks=(True, both)) for both in (False, True)]
        return [*products, masked_divide(g, x), dotted]

    g, x = np.zeros(shape), np.full(shape, x)
    with warnings.catch_warnings(action="error"):
        assert not any(result.any() for result in compiled(function, g, x)(g, x))


def test_masked_products_keep_a_nan_that_counts():
    g, x = np.array([0.0, 2, 2, 2]), np.array([np.nan, np.nan, np.inf, 3])
    (found,) = compiled(lambda g, x: [masked_multiply(g, x, masks=(True, False))], g, x)(g, x)
    np.testing.assert_array_equal(found, [0, np.nan, np.inf, 6])


@pytest.mark.parametrize("position", [40, -41])
def test_a_large_scatter_checks_its_positions(position):
    def function(x, rows, columns):
        return [add_at(x, np.ones(1000), rows, columns, key=(OPERAND, OPERAND))]

    x, rows = np.zeros((40, 40)), RNG.integers(40, size=1000)
    run = compiled(function, x, rows, rows)
    for columns in (rows, rows - 40):
        np.testing.assert_array_equal(run(x, rows, columns)[0], np.diag(np.bincount(rows)))
    with pytest.raises(IndexError):
        run(x, rows * 0, np.full(1000, position))


def test_named_sizes_are_solved_for_and_checked():
    n = named_size("n")
    shapes = [(2 * n + 1,), (n + 1, 2)]
    x, y = (new_variable("x", TensorType(shape, np.dtype(float))) for shape in shapes)
    run = build([x, y], [(Tensor(x)[::2] * Tensor(y)[:, 0])._node])
    np.testing.assert_array_equal(run(np.arange(5.0), np.ones((3, 2)))[0], [0, 2, 4])
    for lengths in [(4, 2), (5, 4)]:
        with pytest.raises(gs.ShapeError, match=re.escape("must have shape")):
            run(np.ones(lengths[0]), np.ones((lengths[1], 2)))


def test_arithmetic_on_a_named_size_may_be_negative():
    n = named_size("n")
    x = new_variable("x", TensorType((n,), np.dtype(float)))
    run = build([x], [(Tensor(node_of(n - 3)) < 0)._node])
    assert [run(np.ones(length))[0] for length in (2, 3)] == [True, False]


@pytest.mark.parametrize("shape", [(), (3, 3), (300, 300)])
def test_costs_rank_ops_as_numpy_runs_them(shape):
    _, nodes = trace(lambda x, y: [x * y, np.exp(x), np.power(x, y)], *np.ones((2, *shape)))
    product, exp, power = map(cost, nodes)
    assert 0 < product < exp < power


def test_slices_and_reshapes_cost_the_same_at_any_size():
    small, large = (trace(lambda x: [x.reshape(-1), x[1:]], np.ones((n, n)))[1] for n in (3, 300))
    assert list(map(cost, small)) == list(map(cost, large))


@pytest.mark.parametrize("lowest", [0, -50])
def test_many_indices_into_a_vector_add_up(lowest):
    rng = np.random.default_rng(0)
    x, picks = rng.normal(size=50), rng.integers(lowest, 50, 20_000)
    expected = 2 * x * np.bincount(picks % 50, minlength=50)
    np.testing.assert_allclose(gs.grad(lambda x, i: np.sum(x[i] ** 2))(x, picks), expected)
