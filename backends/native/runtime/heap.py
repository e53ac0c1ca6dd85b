"""Memory whose size only a running kernel knows: tapes, and arrays of changing length.

Kernels take from it through `allocate` in `support.ll`.
"""

from __future__ import annotations

import ctypes
import weakref

import numpy as np
from numpy.typing import NDArray

HANDLE = 16  # elements; the NumPy emitter may take a shorter array apart, and let it go
LARGEST_SPARE = 1 << 28  # bytes


class Heap:
    """It serves one call after another, since fresh pages cost more than most loops do."""

    def __init__(self, idle: list[Heap], busy: set[Heap]) -> None:
        self.idle, self.busy = idle, busy
        # The newest block, the two ends of the free memory, and the total size.
        self.state = (ctypes.c_int64 * 4)()
        self.handle = np.full(HANDLE, ctypes.addressof(self.state))
        self.spare, self.start = np.empty(0, np.uint8), 0

    def lend(self) -> NDArray[np.int64]:
        """An array that holds the address of the state. The heap is emptied when that is freed."""
        handle = self.handle.copy()
        self.watcher = weakref.ref(handle, self.empty)
        self.busy.add(self)
        return handle

    def empty(self, _: object) -> None:
        """Free the blocks, and keep one piece of memory that would have held them all."""
        block, total = self.state[0], self.state[3]
        while block:
            older = ctypes.c_int64.from_address(block).value
            ctypes.pythonapi.PyMem_RawFree(ctypes.c_void_p(block))
            block = older
        if len(self.spare) < total <= LARGEST_SPARE:
            self.spare = np.empty(total, np.uint8)
            self.start = self.spare.ctypes.data
        size = len(self.spare)
        self.state[:] = [0, (self.start + 63) & -64, self.start + size, size]
        self.busy.remove(self)
        self.idle.append(self)


def new_heap() -> tuple[NDArray[np.int64]]:
    kept = vars(new_heap)  # each generated module has its own copy of this function
    idle, busy = kept.get("heaps") or kept.setdefault("heaps", ([], set()))
    try:
        heap = idle.pop()
    except IndexError:
        heap = Heap(idle, busy)
    return (heap.lend(),)
