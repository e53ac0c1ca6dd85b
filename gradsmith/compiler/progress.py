"""A line that says what a long compilation is doing, where a person is watching."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN = 0.5


def _watched_stream() -> TextIO | None:
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout  # a notebook would keep a red bar for stderr, even once it is wiped
    with contextlib.suppress(AttributeError, ValueError):  # a closed or missing stream
        return sys.stderr if sys.stderr.isatty() else None
    return None


@contextlib.contextmanager
def shown(name: str, stage: Callable[[], str]) -> Iterator[None]:
    """Show `stage()` while the block runs, once that has taken a while, and then wipe the line."""
    stream = _watched_stream()
    if stream is None:
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        width = 0
        while not done.wait(_SECONDS_BETWEEN if width else _QUIET_SECONDS):
            line = (
                f"gradsmith: compiling {name[:30]!a}: {stage()}, {time.monotonic() - start:.0f} s"
            )
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
