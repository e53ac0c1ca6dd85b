"""`dynamic=`: one compilation for every length of an axis."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gradsmith as gs

BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.native)]
W = np.array([0.3, -0.2, 0.5])


def rows(n):
    return np.random.default_rng(n).normal(size=(n, 3))


def loss(w, X, y):
    z = X @ w
    return np.mean(np.log(1 + np.exp(z)) - y * z) + w @ w / len(X)


def assert_same(found, expected):
    assert (np.shape(found), found.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hundred_minibatch_sizes_compile_once(backend):
    gradient = gs.grad(loss, dynamic={"X": 0, "y": 0}, backend=backend)
    for n in range(1, 101):
        X, y = rows(n), np.arange(n) % 2.0
        assert_same(gradient(W, X, y), (X.T @ (1 / (1 + np.exp(-X @ W)) - y) + 2 * W) / n)
    assert gradient.cache_info().misses == 1


def over_rows(X):
    total = 0.0
    for i, row in enumerate(X):
        total = 0.5 * total + i * row[0]
    return total


def over_positions(X):
    out = np.zeros(len(X))
    for i in range(1, X.shape[0]):
        out[i] = out[i - 1] + X[i, 1]
    return out


def by_length(X):
    n, d = X.shape
    if n == 3 or len(X) > 6:
        return X.sum() * n**0.5
    return X.sum() + n // 2 + X.size % d + isinstance(n, int)


USES = [
    over_rows, over_positions, by_length,
    lambda X: X.astype(np.float32).sum() * 0 + len(X),
    lambda X: X[1:] - X[:-1],
    lambda X: X[::2, 0] * np.arange(len(X))[::2],
    lambda X: X[:4].sum(0) + X[-2:].sum(0) + X[len(X) // 2 :].sum(0),
    lambda X: np.concatenate([X, np.ones((X.shape[0], 1))], axis=1),
    lambda X: X @ X.T + np.eye(len(X)),
    lambda X: X.reshape(-1).cumsum(),
    lambda X: np.sort(X[X[:, 0] > 0, 1]),
    lambda X: np.linspace(0, 1, len(X)) @ X,
    lambda X: np.random.default_rng(0).normal(X, size=X.shape),
    lambda X: np.squeeze(X[:, :1]),
]  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("f", USES)
def test_a_length_acts_as_in_numpy(f, backend):
    compiled = gs.jit(f, dynamic={"X": 0}, backend=backend)
    for n in (5, 2, 3, 12):
        assert_same(compiled(rows(n)), f(rows(n)))
    assert compiled.cache_info().misses == 1
    for n in (1, 0, 4, 1, 0) if backend == "numpy" else (1,):
        assert_same(compiled(rows(n)), f(rows(n)))


def test_statistics_and_higher_derivatives():
    def f(w, X):
        z = X @ w
        return np.var(z, ddof=1) + np.max(z) * np.std(z) + over_rows(np.sin(X * w))

    for transform in (gs.jit, gs.grad, gs.hessian):
        compiled = transform(f, dynamic={"X": 0})
        for n in (4, 11):
            assert_same(compiled(W, rows(n)), transform(f)(W, rows(n)))
        assert compiled.cache_info().misses == 1
    for n in (1, 4):
        assert_same(gs.vjp(lambda X: X * rows(4), rows(n), dynamic={"X": 0})[1](np.ones((4, 3)))[0],
                    rows(4) if n == 4 else rows(4).sum(0, keepdims=True))  # fmt: skip


def test_lengths_may_differ_between_arguments():
    f = lambda a, b: np.sum((a[:, None] - b) ** 2) / len(b)
    gradient = gs.grad(f, dynamic={"a": 0, "b": -2})
    for n, m in [(4, 4), (2, 7), (5, 1)]:
        assert_same(gradient(rows(n), b=rows(m)), 2 * (rows(n) - rows(m).mean(0)))
    assert gradient.cache_info().misses == 1


def test_lengths_that_must_agree_broadcast_or_raise_as_in_numpy():
    gradient = gs.grad(lambda a, b: np.sum(a * b), dynamic={"a": 0, "b": 0})
    for _ in range(2):
        assert_same(gradient(rows(4), rows(4)), rows(4))
        assert_same(gradient(rows(1), rows(4)), rows(4).sum(0, keepdims=True))
        assert_same(gradient(rows(4), rows(1)), rows(1).repeat(4, 0))
        with pytest.raises(ValueError, match="shape"):
            gradient(rows(4), rows(3))


def test_a_declined_call_draws_once():
    f = lambda a, rng: rng.normal() + a * rows(2)
    compiled, ours, theirs = gs.jit(f, dynamic={"a": 0}), *map(np.random.default_rng, (0, 0))
    for n in (2, 1, 2, 1):
        assert_same(compiled(rows(n), ours), f(rows(n), theirs))


def test_nested_arguments_several_axes_and_nested_transformations():
    f = lambda batch: np.mean(batch["x"]) * batch["scale"]
    compiled = gs.jit(gs.grad(f, dynamic={"batch": (0, 1)}))
    for shape in [(2, 3), (5, 2)]:
        found = compiled({"x": np.ones(shape), "scale": 2.0})["x"]
        assert_same(found, np.full(shape, 2 / np.prod(shape)))
    mapped = gs.vmap(lambda x: x @ W, dynamic={"x": 0})
    for n in (2, 5):
        assert_same(mapped(rows(n)), rows(n) @ W)
    assert compiled.cache_info().misses == mapped.cache_info().misses == 1


def test_it_is_saved_and_pickled(tmp_path):
    compiled = pickle.loads(pickle.dumps(gs.jit(loss, dynamic={"X": 0, "y": 0})))
    lowered = compiled.lower(W, rows(4), np.ones(4))
    saved = runpy.run_path(str(lowered.save(tmp_path / "loss.py")))[lowered.name]
    for f in (compiled, saved):
        assert_same(f(W, rows(7), np.ones(7)), loss(W, rows(7), np.ones(7)))
    assert compiled.cache_info().misses == 1


def test_the_recompile_warning_says_what_to_pass():
    compiled = gs.jit(lambda w, X, y: np.sum(y @ X @ w))
    with pytest.warns(gs.RecompileWarning, match=r"dynamic=\{'X': 0, 'y': 0\}"):
        for n in range(2, 12):
            compiled(W, rows(n), np.ones(n))


@pytest.mark.parametrize(
    ("dynamic", "X", "error", "words"),
    [
        (["X"], rows(2), TypeError, "maps names"),
        ({"X": 0.5}, rows(2), TypeError, "maps names"),
        ({0: 0}, rows(2), TypeError, "maps names"),
        ({"Z": 0}, rows(2), TypeError, "names 'Z'"),
        ({"X": 2}, rows(2), gs.ShapeError, "axis 2 of X"),
        ({"X": 0}, pd.DataFrame(rows(2)), TypeError, "pandas"),
        ({"X": 0}, scipy.sparse.csr_array(rows(2)), TypeError, "sparse"),
    ],
)
def test_a_bad_value_is_refused(dynamic, X, error, words):
    with pytest.raises(error, match=words):
        gs.jit(lambda X: X @ W, dynamic=dynamic)(X)


def test_a_length_that_python_needs_compiles_for_each_value():
    compiled = gs.jit(lambda X: np.stack([2 * row for row in X[:3]]), dynamic={"X": 0})
    for n in (5, 2, 4, 2):
        assert_same(compiled(rows(n)), 2 * rows(n)[:3])
    assert compiled.cache_info().misses == 2


@pytest.mark.parametrize("lengths", [(1, 3, 5), (5, 3, 1)])
def test_a_try_does_not_catch_a_length_of_one_that_broadcasts(lengths):
    def f(x):
        try:
            return np.sum(x * W)
        except ValueError:
            return -np.sum(x)

    compiled = gs.jit(f, dynamic={"x": 0})
    for n in lengths:
        assert_same(compiled(rows(n)[:, 0]), f(rows(n)[:, 0]))
