"""Letting an import finish before Ctrl-C takes effect.

Much is imported only by the first compilation. Python runs an interrupted module again from the
top, which neither our registries of ops and rules nor libraries such as llvmlite survive.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


def _import_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames of Python's import machinery on a stack, outermost first."""
    found: list[FrameType] = []
    while frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


@contextlib.contextmanager
def finishing_imports() -> Iterator[None]:
    """Put off a Ctrl-C until the end of an import that the block began. A second one is not."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    already_running = len(_import_frames(sys._getframe()))

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        imports = _import_frames(frame)[already_running:]
        is_second = sys.getprofile() in waiting
        if is_second:
            sys.setprofile(None)
        if is_second or not imports:
            usual(number, frame)
            return

        def on_return(returning: FrameType, event: str, _: object) -> None:
            if event == "return" and returning is imports[0]:
                sys.setprofile(None)
                usual(number, returning)

        waiting.append(on_return)
        sys.setprofile(on_return)

    waiting: list[object] = []
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is on_interrupt:
            signal.signal(signal.SIGINT, usual)
