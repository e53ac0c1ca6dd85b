"""Random graphs against the plain interpreter, with every optimisation made to apply.

Each is both simulated and compiled.
"""

import functools
import os

import pytest

from gradsmith.backends.native import fusing, host
from gradsmith.backends.native.loops import kernel_builder, loop_writer, nest_writer
from gradsmith.backends.native.planning import native_ops, orders, plan, tiles
from tests.backends.native.simulating import build
from tests.backends.numpy.test_random_graphs import check as check_graph

SEEDS = range(*map(int, os.environ.get("GRADSMITH_GRAPH_SEEDS", "25").split(":")))


@pytest.fixture
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(native_ops, "_SHORTEST_GATHERED", 2)
    monkeypatch.setattr(plan, "_SMALL", 6)
    monkeypatch.setattr(plan, "_LARGE", 60)
    monkeypatch.setattr(tiles, "_TILE_BYTES", 200)
    monkeypatch.setattr(tiles, "_THREAD_CYCLES", 100)
    monkeypatch.setattr(tiles, "_CHUNK_CYCLES", 20)
    monkeypatch.setattr(tiles, "_MOST_CHUNKS", 2)
    monkeypatch.setattr(orders, "_LEAST_BLOCKED_WORK", 0)
    monkeypatch.setattr(nest_writer, "_LEAST_PEELED_WORK", 100)
    monkeypatch.setattr(nest_writer, "_LEAST_SPLIT_VECTORS", 0)
    monkeypatch.setattr(kernel_builder, "_STACK_BYTES", 500)
    monkeypatch.setattr(loop_writer, "_LARGEST_COPIED", 1)


@pytest.fixture(params=["simulated", "compiled", "narrow"])
def check(request, monkeypatch):
    if request.param == "narrow":  # planned for a processor with short vectors and no masks
        monkeypatch.setattr(host, "VECTOR_BYTES", 16)
        monkeypatch.setattr(host, "REGISTERS", 16)
        monkeypatch.setattr(host, "HAS_MASKS", False)
    simulate = request.param == "simulated"
    return functools.partial(check_graph, build=functools.partial(build, simulate=simulate))


@pytest.mark.parametrize("seed", SEEDS)
def test_small_arrays(check, seed):
    check(seed, [1, 2, 3, 5], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_loops_that_swap_memory(check, seed, every_array_is_large):
    check(10_000 + seed, [1, 2, 3, 3], steps=14)


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_inside_python_loops(check, seed, monkeypatch):
    monkeypatch.setattr(fusing, "_LARGEST_NATIVE_BODY", 8)
    monkeypatch.setattr(fusing, "_LONGEST_KERNEL", 10)
    check(20_000 + seed, [1, 2, 3, 5], steps=14)


def test_tiles_and_chunks(check, every_array_is_large):
    seeds = {*SEEDS, *range(25)}
    sources = [check(30_000 + seed, [1, 2, 5, 16 + seed % 3], 16, flow=False) for seed in seeds]
    for sign in (" in shared(", "_tile", "_parts", "if 0 <= "):
        assert any(sign in text for text in sources), sign
