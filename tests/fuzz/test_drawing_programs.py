"""Random programs that draw, against the plain function, over sequences of calls."""

import copy
import random
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

STATEMENTS = [
    "rng.random(2)",
    "x = x + rng.normal(size=len(x)) - rng.normal(size=len(x))",
    "x = np.sin(rng.normal(x, 0.2 + x[0] ** 2))",
    "x = x * rng.uniform(0.5, 1.5) + 0 * rng.poisson(3.0)",
    "x = np.tanh(x) + rng.exponential(0.1 + np.cos(x) ** 2)",
    "x = rng.permutation(x) * 0.9",
    "x = x + np.sum(rng.random(1 + rng.choice(3))) * x[0] / 4",
    "x = gs.checkpoint(lambda y: np.sin(y * rng.normal()))(x)",
    "x = x + np.sum([rng.normal() * np.cos(x[0]) for _ in range(3)])",
]
HEADS = [
    "if x[0] > 0.2:",
    "if rng.random() < 0.5:",
    "for _ in range(10):",
    "for _ in range(rng.choice(3)):",
    "while rng.random() < 0.5:",
]


def block(choose, depth):
    for _ in range(choose.randint(1, 2) if depth < 2 else 3):
        if depth and choose.random() < 0.5:
            yield choose.choice(HEADS)
            yield from (f"    {line}" for line in block(choose, depth - 1))
        else:
            yield choose.choice(STATEMENTS)


def program(seed, folder):
    lines = [*block(random.Random(seed), 2), "return np.sum(np.sin(x) * np.arange(1, len(x) + 1))"]
    path = folder / "drawing.py"
    path.write_text("\n    ".join(["def f(x, rng):", *lines]) + "\n")
    return runpy.run_path(str(path), {"np": np, "gs": gs})["f"]


def slopes(f, x, rng):
    steps = 1e-7 * np.eye(len(x))
    return (
        np.array([f(x + h, copy.deepcopy(rng)) - f(x - h, copy.deepcopy(rng)) for h in steps])
        / 2e-7
    )


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
@pytest.mark.parametrize("seed", range(6))
def test_values_gradients_and_states(seed, backend, tmp_path):
    f, make = program(seed, tmp_path), [np.random.default_rng, np.random.RandomState][seed % 2]
    dynamic = {"x": 0} if seed % 3 == 0 else None
    step = gs.value_and_grad(f, backend=backend, dynamic=dynamic)
    ours, theirs = make(seed), make(seed)
    for length in (3, 2, 1, 4) if dynamic else (3, 3, 3):
        x = np.random.default_rng(length).normal(size=length)
        expected = slopes(f, x, theirs)
        value, gradient = step(x, ours)
        assert_allclose(gradient, expected, rtol=1e-3, atol=1e-5)
        assert_allclose(value, f(x, theirs), rtol=1e-7)
        assert ours.standard_normal() == theirs.standard_normal()


@pytest.mark.parametrize("seed", range(6, 9))
def test_forward_mode_hessians_and_batches(seed, tmp_path):
    f, x = program(seed, tmp_path), np.array([0.3, -0.4, 0.8])
    ours, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
    _, tangent = gs.jvp(lambda x: f(x, ours), (x,), (x,))
    assert_allclose(tangent, slopes(f, x, theirs) @ x, rtol=1e-3, atol=1e-5)
    f(x, theirs)
    assert_allclose(gs.hessian(f)(x, ours), slopes(gs.grad(f), x, theirs), rtol=1e-3, atol=1e-5)
    f(x, theirs)
    assert ours.random() == theirs.random()
    seeded = lambda x, seed: f(x, np.random.default_rng(seed))
    found = gs.vmap(seeded)(np.outer([1, -1, 2], x), np.arange(3))
    assert_allclose(found, [seeded(k * x, i) for i, k in enumerate([1, -1, 2])], rtol=1e-7)
