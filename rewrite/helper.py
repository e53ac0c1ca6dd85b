"""Talking to the helper process that runs egglog and HiGHS.

In our own process an e-graph could not move between threads, would hang after a fork, and could
not be interrupted.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from gradsmith.symbolic.errors import GradsmithError


class Helper:
    """Hold `lock` for as long as the process keeps state of yours."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._process: Any = None

    def call(self, name: str, *arguments: Any) -> Any:
        with self.lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                self._send((name, arguments))
                succeeded, result = pickle.load(self._replies)
            except (EOFError, OSError, pickle.UnpicklingError) as error:
                self.stop()
                raise GradsmithError(
                    f"the process that runs egglog ended unexpectedly ({error!r}); it may have run "
                    "out of memory. The next compilation starts a new one"
                ) from error
            except BaseException:  # Ctrl-C: the reply would come out of turn
                self.stop()
                raise
        if not succeeded:
            raise GradsmithError(f"internal error in the rewrite engine: {result}")
        return result

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", str(Path(__file__).with_name("helper_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # a buffer's lock or contents must not be copied into a fork
            env={**os.environ, "RAYON_NUM_THREADS": "1"},  # the same e-graph on every run
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self._replies = _Replies(self._process.stdout)
        self._send([os.fspath(path) for path in sys.path])

    def _send(self, message: Any) -> None:
        data = memoryview(pickle.dumps(message))
        while data:
            data = data[self._process.stdin.write(data) :]

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.terminate()

    def _forget_after_fork(self) -> None:
        process, self._process, self.lock = self._process, None, threading.RLock()
        if process is not None:
            process.stdin.close()
            process.stdout.close()
            process.returncode = 0  # the parent's child, not ours to wait for


class _Replies:
    """An unbuffered pipe whose reads come back whole, as `pickle.load` needs."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self.readline = pipe.readline

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._pipe.read(size - len(data))):
            data += more
        return data


HELPER = Helper()
atexit.register(HELPER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=HELPER._forget_after_fork)
