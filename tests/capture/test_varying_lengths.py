"""Lengths that depend on data, where paths through a branch or loop meet."""

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.agreeing import assert_agrees, ops_of

X = np.array([0.7, 1.3, 0.4, 2.1])
POINTS = [X, np.array([-0.7, 1.3, 0.4, 2.1]), X + 1, np.array([0.2, 0.1, 1.5, 0.3])]


def mean_after_a_branch(x):
    kept = x[x > 1] if x[0] > 0 else x
    return x.sum() / len(kept)


def squares_after_a_loop(x):
    kept = x
    for i in range(10):
        kept = kept[kept > 0.09 * i]
    return kept @ kept


def two_masks(x):
    kept = x[x > 1] if x[0] > 0 else x[x < 1]
    return np.sum(np.sin(kept)) * kept.shape[0]


def early_return(x):
    def chosen():
        if x[0] > 0:
            return x[x > 1]
        return np.zeros(1)

    return np.mean(chosen() ** 2) + x[0]


def one_longer(x):
    kept = x[x > 1]
    if x[0] > 0:
        kept = np.append(kept, x[0])
    return np.prod(kept)


def clipping(x):
    kept, weights = x, np.cos(x)
    while len(kept) > 1 and kept.max() > 1.2 * kept.mean():
        inside = kept < kept.max()
        kept, weights = kept[inside], weights[inside]
    return kept @ weights + kept.size


def growing(x):
    found = np.zeros(0)
    for i in range(12):
        found = np.concatenate([found, np.sin(i * x[x > 0.19 * i])])
    return np.sum(found * np.arange(len(found)))


def growing_by_its_contents(x):
    found = x[:1]
    while np.sum(found**2) < 40:
        found = np.concatenate([found[found > 0.35], x])
    return np.sum(found**3)


def rows_and_columns(x):
    table = np.outer(x, x)
    for i in range(9):
        if table.size > 1:
            table = table[table.sum(1) > 0.33 * i][:, table.sum(0) > 0.21 * i]
        table = table + 0.01
    return np.sum(table**2) + table.shape[0] * x[0] + table.shape[1] * x[1]


def nested(x):
    kept, total = x, 0.0
    for i in range(9):
        inner = kept
        for j in range(9):
            inner = 1.01 * inner[inner > 0.051 * j]
        total += inner.sum()
        kept = inner[inner > 0.11 * i]
    return total


def broadcast_after_a_branch(x):
    shift = x[x > 0] if x[0] > 0 else np.ones(1)
    return np.sum(np.sin(x - shift**2))


def broadcast_in_a_loop(x):
    table = np.outer(np.arange(12), x)
    previous, total = table[:1], 0.0
    for i in range(12):
        total += np.sum(np.sin(previous - table))
        previous = table[i : i + 1]
    return total + np.sum(table * previous)


JOINS = [
    broadcast_after_a_branch,
    broadcast_in_a_loop,
    mean_after_a_branch,
    squares_after_a_loop,
    two_masks,
    early_return,
    one_longer,
    clipping,
    growing,
    growing_by_its_contents,
    rows_and_columns,
    nested,
]


@pytest.mark.parametrize("f", JOINS)
def test_a_join_has_the_length_of_the_path_taken(f):
    assert_agrees(f, *[(x + 0.003,) for x in POINTS])


@pytest.mark.parametrize(
    ("f", "expected"),
    [(mean_after_a_branch, [0.5] * 4), (squares_after_a_loop, [0, 2.6, 0, 4.2])],
)
@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_the_gradient_alone(f, expected, backend):
    assert_allclose(gs.grad(f, backend=backend)(X), expected)


@pytest.mark.parametrize("f", [two_masks, clipping, growing])
def test_joins_under_other_transformations(f):
    gradient, v = gs.grad(f), np.array([1.0, -2.0, 0.5, 3.0])
    differences = (gradient(X + 1e-6 * v) - gradient(X - 1e-6 * v)) / 2e-6
    assert_allclose(gs.hvp(f)(X, v), differences, rtol=1e-5, atol=1e-6)
    assert_allclose(gs.vmap(f)(np.array(POINTS)), [f(x) for x in POINTS])


def test_a_loop_with_a_changing_length_is_not_unrolled():
    assert ops_of(growing, X)["sin"] == 1


def test_a_joined_array_can_be_returned():
    kept = gs.jit(lambda x: x[x > 1] if x[0] > 0 else x)
    assert [kept(x).tolist() for x in POINTS[:2]] == [[1.3, 2.1], POINTS[1].tolist()]


def test_an_assertion_still_ends_a_loop():
    def endless(x):
        found, count = x, 0
        while x[0] > 0:
            found, count = found[found > 1], count + 1
            assert count < 5, "too long"
        return found.sum()

    with pytest.raises(AssertionError, match="too long"):
        gs.grad(endless)(X)


def test_code_that_needs_a_fixed_length_checks_it():
    def unpacked(x, k):
        a, _ = x[k : k + 2] if x[0] > 0 else np.ones(2)
        return 3 * a

    slope = gs.grad(unpacked)
    assert_allclose(slope(X, np.int64(1)), [0, 3, 0, 0])
    with pytest.raises(gs.ShapeError, match=r"\(1,\).*\(2,\)"):
        slope(X, np.int64(3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: len(y[y > 1] + x) * x[0],
        lambda x, y: np.sum(y[y > 1] + x),
        lambda x, y: np.stack([x, y[y > 1]]).shape[1] * x[0],
        lambda x, y: y[y > 1].reshape(2, 2).size * x[0],
        lambda x, y: len(np.outer(x, x) @ y[y > 1]) * x[0],
    ],
)
def test_a_check_of_sizes_outlives_the_value(f):
    slope = gs.grad(f)
    assert slope(X, X + 1)[0] > 0
    with pytest.raises(ValueError, match="shape"):
        slope(X, X)


def test_a_mask_of_the_wrong_length_raises_as_in_numpy():
    with pytest.raises(IndexError, match=r"\(2,\).*\(4,\)"):
        gs.jit(lambda x: len(x[x[x > 1] > 2]))(X)


def test_a_position_is_checked_beside_an_empty_mask():
    total = gs.grad(lambda x, k: np.sum(np.outer(x, x)[x > 5, k]) + x[0])
    assert_allclose(total(X, np.int64(-4)), [1, 0, 0, 0])
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 1 with size 4"):
        total(X, np.int64(4))


def test_a_position_out_of_range_raises_only_if_its_loop_starts():
    def f(x, count):
        total = x[0]
        for _ in range(count):
            total += x[4]
        return total

    slope = gs.grad(f)
    assert_allclose(slope(X, np.int64(0)), [1, 0, 0, 0])
    with pytest.raises(IndexError, match="index 4"):
        slope(X, np.int64(1))


@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_formula_checks_the_length_of_its_argument(as_matrix):
    given = sympy.MatrixSymbol("v", 2, 1) if as_matrix else sympy.symbols("a b")
    product = gs.lambdify([given], given[0] * given[1])
    slope = gs.grad(lambda x: product(x[x > 1]))
    assert_allclose(slope(X), [0, 2.1, 0, 1.3])
    with pytest.raises(gs.ShapeError, match=r"\(4,.*\(2,"):
        slope(X + 1)


def test_a_step_of_zero_gives_no_length():
    count = gs.jit(lambda step: len(np.arange(0, 4, step)))
    assert count(np.int64(3)) == 2
    with pytest.raises(ValueError, match="step"):
        count(np.int64(0))
