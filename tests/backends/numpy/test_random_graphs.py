"""Generated code against the plain interpreter, with every optimisation made to apply."""

import itertools
import os

import numpy as np
import pytest

from gradsmith.backends.numpy import (
    blocking,
    emit_elementwise,
    emit_indexing,
    emit_products,
    memory_plan,
)
from gradsmith.symbolic.ir.interpreter import evaluate
from tests.backends.numpy.emitting import build, trace
from tests.backends.numpy.random_graphs import RandomProgram

SEEDS = range(*map(int, os.environ.get("GRADSMITH_GRAPH_SEEDS", "40").split(":")))


@pytest.fixture
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(memory_plan, "SMALLEST_REUSED", 1)
    monkeypatch.setattr(emit_elementwise, "SMALL", 8)
    monkeypatch.setattr(emit_elementwise, "_MANY_ROWS", 100)
    monkeypatch.setattr(emit_elementwise, "_LONG_ROW", 8)
    monkeypatch.setattr(emit_products, "SMALL", 8)
    monkeypatch.setattr(emit_indexing, "_MANY_INDICES", 1)
    monkeypatch.setattr(emit_indexing, "_LARGE_GATHER", 1)


def check(seed, lengths, steps, flow=True, build=build):
    rng = np.random.default_rng(seed)
    a, b, c = lengths[-3:]
    shapes = [(c, b), (c,), (), (a, c, b)]

    def program(*inputs):
        drawn = RandomProgram(seed, lengths, flow=flow)
        return [*drawn.run(inputs, steps)[-3:], drawn.recent(), drawn.recent()]

    inputs, outputs = trace(program, *map(np.zeros, shapes))
    run = build(inputs, outputs)
    calls = [[rng.normal(size=shape).copy(order) for shape in shapes] for order in "CF"]
    for argument in itertools.chain(*calls):
        argument.flags.writeable = False
    # Both calls come first, so that a result that is a view of the workspace shows.
    results = [run(*arguments) for arguments in calls]
    for arguments, found in zip(calls, results):
        expected = evaluate(outputs, dict(zip(inputs, arguments)))
        for value, truth in zip(found, expected):
            assert isinstance(value, np.ndarray if truth.shape else np.generic), run.source
            np.testing.assert_allclose(value, truth, 1e-8, 1e-9, err_msg=run.source, strict=True)
            assert not value.shape or value.flags.writeable
        for value, other in itertools.combinations([*found, *arguments], 2):
            assert not np.shares_memory(value, other), run.source
    return run.source


@pytest.mark.parametrize("seed", SEEDS)
def test_small_arrays(seed):
    check(seed, [1, 2, 3, 4], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_reused_memory(seed, every_array_is_large):
    check(10_000 + seed, [1, 2, 3, 3], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_axis_orders(seed, every_array_is_large):
    check(20_000 + seed, [1, 2, 8, 35], steps=20, flow=False)


def test_blocks(every_array_is_large, monkeypatch):
    monkeypatch.setattr(blocking, "HUGE", 256)
    monkeypatch.setattr(blocking, "BLOCK", 8)
    sources = [check(30_000 + seed, [2, 3, 67 + seed % 3], steps=20, flow=False) for seed in SEEDS]
    assert sum(" in range(" in source for source in sources) > len(sources) / 4
