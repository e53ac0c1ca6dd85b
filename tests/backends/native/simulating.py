"""Runs generated kernels as plain Python, on pointers that check every access.

That needs no compiling, so the planner can be tried on many graphs, and it shows reads out of
bounds that machine code would get away with.
"""

import re

import numpy as np
from scipy import special

from gradsmith.backends.native import emit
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

    def flat(*arrays):
        assert all(array.flags.c_contiguous for array in arrays)
        pointers = [Pointer(array.reshape(-1)) for array in arrays]
        return pointers if len(pointers) > 1 else pointers[0]

    def allocate(heap, size):
        blocks.append(np.full(size, 255, np.uint8))  # NaN, until it is written
        return BLOCK * (len(blocks) - 1)

    def pointer(address, dtype):
        rest = blocks[address // BLOCK][address % BLOCK :]
        return Pointer(rest[: len(rest) - len(rest) % np.dtype(dtype).itemsize].view(dtype))

    def copy(target, source, length):
        assert length <= min(len(target.array), len(source.array)), "copy out of bounds"
        target.array[:length] = source.array[:length]

    def masked(function, x, y, *masks):
        return function(x, y) if all(masks) else type(x)(0)

    return {
        **{f.__name__: f for f in (flat, allocate, pointer, copy)},
        "np": np,
        "ShapeError": ShapeError,
        "LinAlgError": np.linalg.LinAlgError,
        "special": special,
        "stack": lambda n, dtype: pointer(allocate(None, n * np.dtype(dtype).itemsize), dtype),
        "offset": lambda start, elements: Pointer(start.array[elements:]),
        "checked": lambda index, length: range(length)[index],
        "masked_multiply": lambda x, y: masked(np.multiply, x, y, x),
        "both_masked_multiply": lambda x, y: masked(np.multiply, x, y, x, y),
        "masked_divide": lambda x, y: masked(np.divide, x, y, x),
        "shared": lambda count, threads: [(chunk, chunk % 2) for chunk in reversed(range(count))],
        "heed_signals": lambda: None,
    }


def build(inputs, outputs, simulate):
    """The generated function, with no rewriting before it, and its module's text as `source`."""
    names = [f"x{i}" for i in range(len(inputs))]
    routine = emit(dict(zip(names, inputs)), [("y", node) for node in outputs], ["run"])
    lines = [*routine.imports, *routine.definitions, f"def run({', '.join(names)}):"]
    lines += [f"    {line.text}" for line in routine.body]
    source = "\n".join([*lines, f"    return [{', '.join(routine.results)}]"])
    namespace = {"ShapeError": ShapeError, **routine.arrays, **routine.functions}
    if simulate:
        # Kernels have a vocabulary of their own, so they get their own globals.
        kernel = r"(?m)^@compiled.*\n(def .*(?:\n .*)*)"
        exec("\n".join(re.findall(kernel, source)), kernels := simulated_runtime())
        namespace |= {name: value for name, value in kernels.items() if name.startswith("kernel")}
        exec(re.sub(rf"{kernel}|^compiled = .*(\n .*)*\n\)", "", source), namespace)
    else:
        exec(source, namespace)
    namespace["run"].source = source
    return namespace["run"]
