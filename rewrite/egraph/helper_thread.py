"""The helper as a thread, for a frozen or embedded program, which has no Python to start."""

from __future__ import annotations

import functools
import os
from concurrent.futures import ThreadPoolExecutor

from gradsmith.rewrite.egraph import helper_process
from gradsmith.symbolic.errors import GradsmithError


def ask(name: str, arguments: tuple[object, ...]) -> helper_process.Reply:
    """Ctrl-C ends the wait; the request itself finishes in the background."""
    process_id, executor = _started()
    if process_id != os.getpid():  # egglog would hang
        raise GradsmithError(
            "a frozen application cannot compile in a fork of a process that has compiled; use "
            'the "spawn" start method, or compile before the fork'
        )
    return executor.submit(helper_process.answer, name, arguments).result()


@functools.cache
def _started() -> tuple[int, ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(1, "gradsmith-egglog")  # an e-graph cannot change threads
    succeeded, reason = executor.submit(helper_process.answer, "start", ()).result()
    if not succeeded:
        raise GradsmithError(f"egglog could not be loaded in this application: {reason}")
    return os.getpid(), executor
