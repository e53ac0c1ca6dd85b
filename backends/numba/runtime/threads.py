"""Running one kernel on several threads, which claim its chunks one at a time.

A ticket counts the chunks claimed and the chunks finished, and flags that their sums have been
added up and that the caller is back in Python. The caller works too, so it never waits for a helper
that is slow to start, as when BLAS's threads hold the other cores.
"""

# Numba, not the caller, gives an intrinsic its first argument.
# mypy: disable-error-code="call-arg"

from __future__ import annotations

import os
import queue
import threading
import time
from typing import Any

import numpy as np

from gradsmith.backends.numba.runtime.intrinsics import fetch_add

CREWS: dict[int, Any] = {}  # by process id, since threads do not survive a fork


class Crew:
    """Helper threads. They start on demand and end after a second without work."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        asked = os.environ.get("GRADSMITH_NUM_THREADS", str(cores or 1))
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"GRADSMITH_NUM_THREADS must be a positive integer, not {asked!r}")
        self.jobs: Any = queue.SimpleQueue()
        self.helpers: list[Any] = [None] * (int(asked) - 1)

    def offer(self, job: Any, copies: int) -> None:
        for seat, helper in enumerate(self.helpers[:copies]):
            if helper is None:
                helper = threading.Thread(target=self.serve, args=(seat,), daemon=True)
                self.helpers[seat] = helper
                try:
                    helper.start()
                except RuntimeError:  # no more threads, or the interpreter is ending
                    self.helpers[seat] = None
                    return
            self.jobs.put(job)

    def serve(self, seat: int) -> None:
        try:
            while True:
                self.jobs.get(timeout=1.0)(False)
        except queue.Empty:
            self.helpers[seat] = None


def run_chunks(kernel: Any, chunks: int, *args: Any) -> None:
    ticket = np.zeros(4, np.int64)
    errors: list[Exception] = []
    held = [args]

    def work(is_caller: bool) -> None:
        for arguments in held[:]:
            while ticket[0] < chunks:
                try:
                    return kernel(ticket, is_caller, *arguments)
                except (IndexError, ValueError) as error:
                    # These are all that a chunk can raise, and they end only that one.
                    errors.append(error)
        return None

    try:
        if chunks > 1:
            crew = CREWS.get(os.getpid()) or CREWS.setdefault(os.getpid(), Crew())
            crew.offer(work, chunks - 1)
    finally:
        # Also after an interrupt, or a helper would go on writing to arrays that are used again.
        work(True)
        ticket[3] = 1
        while not (ticket[2] or (errors and ticket[1] + len(errors) == chunks)):
            time.sleep(2e-5)
        held.clear()
    if errors:
        raise errors[0]


def await_chunks(ticket: Any, is_caller: bool) -> None:
    """Spin briefly, since that is far quicker than to sleep and be woken.

    The caller waits for the last chunks. A helper that ends with it lets it take the interpreter's
    lock first.
    """
    if is_caller or fetch_add(ticket, 2, 0):
        for _ in range(100_000 if is_caller else 1000):
            if fetch_add(ticket, 2 if is_caller else 3, 0):
                break
