"""Memory whose size only a running kernel knows: tapes, and arrays of changing length."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import numpy as np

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
