"""Runs generated kernels as plain Python, on pointers that check every access.

That needs no compiling, so the planner can be tried on many graphs, and it shows reads out of
bounds that machine code would get away with.
"""

import re

import numpy as np
from scipy import special

from gradsmith.backends.numba import emit
from gradsmith.backends.numba.formulas import _VECTOR_CYCLES
from gradsmith.symbolic.errors import ShapeError

BLOCK = 1 << 32  # each allocation has an address range of its own


class Pointer:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        assert 0 <= index < len(self.array), "read out of bounds"
        return self.array[index]

    def __setitem__(self, index, value):
        assert 0 <= index < len(self.array), "write out of bounds"
        self.array[index] = value


def simulated_runtime():
    blocks = [np.zeros(0, np.uint8)]

    def data(array):
        assert array.flags.c_contiguous
        return Pointer(array.reshape(-1).view(np.uint8 if array.dtype == bool else array.dtype))

    def allocate(heap, size):
        blocks.append(np.full(size, 255, np.uint8))  # NaN, until it is written
        return BLOCK * (len(blocks) - 1)

    def pointer(address, dtype):
        rest = blocks[address // BLOCK][address % BLOCK :]
        return Pointer(rest[: len(rest) - len(rest) % np.dtype(dtype).itemsize].view(dtype))

    def copy(target, source, length):
        assert length <= min(len(target.array), len(source.array)), "copy out of bounds"
        target.array[:length] = source.array[:length]

    def fetch_add(counters, position, amount):
        counters[position] += amount
        return int(counters[position]) - amount

    return {
        **{name: vars(np).get(name) or getattr(special, name) for name in _VECTOR_CYCLES},
        **{name: getattr(np, name) for name in ("power", "maximum", "minimum", "rint")},
        **{f.__name__: f for f in (data, allocate, pointer, copy, fetch_add)},
        "stack": lambda n, dtype: pointer(allocate(None, n * np.dtype(dtype).itemsize), dtype),
        "where": lambda condition, x, y: x if condition else y,
        "add_term": lambda total, x: total + x,
        "add_product": lambda total, x, y: total + x * y,
        "vectorise": lambda vectors: None,
        "heed_signals": lambda: None,
        "unroll": lambda: None,
        "run_chunks": lambda kernel, chunks, *args: kernel(np.array([0, 0, 0, 1]), False, *args),
    }


def build(inputs, outputs, simulate):
    """The generated function, with no rewriting before it, and its module's text as `source`."""
    names = [f"x{i}" for i in range(len(inputs))]
    routine = emit(dict(zip(names, inputs)), [("y", node) for node in outputs], ["run"])
    lines = [*routine.imports, *routine.definitions, f"def run({', '.join(names)}):"]
    lines += [f"    {line.text}" for line in routine.body]
    source = "\n".join([*lines, f"    return [{', '.join(routine.results)}]"])
    namespace = {"ShapeError": ShapeError, **routine.arrays, **routine.functions}
    exec(re.sub(r"(?m)^@kernel.*", "", source) if simulate else source, namespace)
    if simulate:
        namespace.update(simulated_runtime())
    namespace["run"].source = source
    return namespace["run"]
