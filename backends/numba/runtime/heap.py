"""Memory whose size only a running kernel knows: tapes, and arrays of changing length."""

# Numba, not the caller, gives an intrinsic its first argument.
# mypy: disable-error-code="call-arg"

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import numpy as np

from gradsmith.backends.numba.runtime.intrinsics import copy, malloc, pointer

HANDLE = 16  # elements; the NumPy emitter may take a shorter array apart, and let it go
LARGEST_SPARE = 1 << 28  # bytes
# The memory of heaps that have ended, with its address. Fresh pages cost more than most loops do.
SPARES: list[tuple[Any, int]] = []


def new_heap() -> Any:
    """An array that holds the address of a heap's state. The heap is freed when the array is."""
    try:
        spare, start = SPARES.pop()
    except IndexError:
        spare, start = (), 0
    # The newest block, the two ends of the free memory, and the total size.
    state = (ctypes.c_int64 * 4)(0, (start + 63) & -64, start + len(spare), len(spare))
    heap = np.full(HANDLE, ctypes.addressof(state))
    weakref.finalize(heap, release, state, spare, start).atexit = False
    return (heap,)


def release(state: Any, spare: Any, start: int) -> None:
    """Free a heap's blocks, and keep one piece of memory that would have held them all."""
    if len(spare) < state[3] <= LARGEST_SPARE:
        spare = np.empty(state[3], np.uint8)
        start = spare.ctypes.data
    SPARES.append((spare, start))
    block = state[0]
    while block:
        older = ctypes.c_int64.from_address(block).value
        ctypes.pythonapi.PyMem_RawFree(ctypes.c_void_p(block))
        block = older


def allocate(heap: Any, size: int) -> int:
    """The address of `size` new bytes."""
    state = pointer(heap[0], np.int64)
    size = (size + 15) & -16
    if state[1] + size > state[2]:
        length = size + 4096 + state[3] // 4
        block = malloc(length)
        if block == 0:
            raise MemoryError("no memory is left for a loop's tape")
        pointer(block, np.int64)[0] = state[0]
        state[0], state[1], state[2] = block, (block + 71) & -64, block + length
        state[3] += length
    state[1] += size
    return state[1] - size


def moved(heap: Any, address: int, used: int, size: int) -> int:
    """The address of `size` new bytes that start with the `used` bytes at `address`."""
    larger = allocate(heap, size)
    copy(pointer(larger, np.uint8), pointer(address, np.uint8), used)
    return larger
