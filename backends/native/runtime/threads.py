"""How many threads a function's kernels may use. The threads themselves are in `support.ll`."""

from __future__ import annotations

import os


def thread_count() -> tuple[int]:
    kept = vars(thread_count)  # each generated module has its own copy of this function
    if not kept:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        asked = os.environ.get("GRADSMITH_NUM_THREADS", str(cores or 1))
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"GRADSMITH_NUM_THREADS must be a positive integer, not {asked!r}")
        kept["count"] = min(int(asked), 1024)
    return (kept["count"],)
