"""Random graphs against the plain interpreter, with every optimisation made to apply.

The kernels are simulated. GRADSMITH_COMPILE_ALL=1 compiles them too.
"""

import functools
import os

import pytest

from gradsmith.backends.numba import fusing, nests, source, step_writer, steps
from tests.backends.numba.simulating import build
from tests.backends.numpy.test_random_graphs import check as check_graph

SEEDS = range(*map(int, os.environ.get("GRADSMITH_GRAPH_SEEDS", "25").split(":")))
SIMULATE = not os.environ.get("GRADSMITH_COMPILE_ALL")


@pytest.fixture
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(steps, "_SMALL", 6)
    monkeypatch.setattr(steps, "_LARGE", 60)
    monkeypatch.setattr(nests, "_TILE_BYTES", 200)
    monkeypatch.setattr(nests, "_THREAD_CYCLES", 100)
    monkeypatch.setattr(nests, "_CHUNK_CYCLES", 20)
    monkeypatch.setattr(nests, "_MOST_CHUNKS", 2)
    monkeypatch.setattr(source, "_STACK_BYTES", 500)
    monkeypatch.setattr(step_writer, "_LARGEST_COPIED", 1)


check = functools.partial(check_graph, build=functools.partial(build, simulate=SIMULATE))


@pytest.mark.parametrize("seed", SEEDS)
def test_small_arrays(seed):
    check(seed, [1, 2, 3, 5], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_loops_that_swap_memory(seed, every_array_is_large):
    check(10_000 + seed, [1, 2, 3, 3], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_inside_python_loops(seed, monkeypatch):
    monkeypatch.setattr(fusing, "_LARGEST_NATIVE_BODY", 8)
    monkeypatch.setattr(fusing, "_LONGEST_KERNEL", 10)
    check(20_000 + seed, [1, 2, 3, 5], steps=14)


def test_tiles_and_chunks(every_array_is_large):
    seeds = {*SEEDS, *range(25)}
    sources = [check(30_000 + seed, [1, 2, 5, 16 + seed % 3], 16, flow=False) for seed in seeds]
    for sign in ("run_chunks(kernel", "tile1", "parts1", "edge1"):
        assert any(sign in text for text in sources), sign
