"""Talking to the helper process that runs egglog and HiGHS.

In our own process an e-graph could not move between threads, would hang after a fork, and could
not be interrupted.
"""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import pickle
import signal
import subprocess
import sys
import threading
from types import CodeType, ModuleType
from typing import IO, TYPE_CHECKING, Any, cast

from gradsmith.rewrite.egraph import helper_process
from gradsmith.symbolic.errors import GradsmithError

if TYPE_CHECKING:
    from importlib.abc import InspectLoader

_RUN_CODE_FROM_INPUT = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"


def _has_interpreter() -> bool:
    """In a frozen application, `sys.executable` is the application itself."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _code_of(module: ModuleType) -> CodeType | None:
    loader = cast("InspectLoader", module.__spec__ and module.__spec__.loader)
    return loader.get_code(module.__name__)


class Helper:
    """Hold `lock` for as long as the process keeps state of yours."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._process: Any = None

    def call(self, name: str, *arguments: object) -> Any:
        with self.lock:
            if _has_interpreter():
                succeeded, result = self._ask_process(name, arguments)
            else:
                from gradsmith.rewrite.egraph import helper_thread

                succeeded, result = helper_thread.ask(name, arguments)
        if not succeeded:
            raise GradsmithError(f"internal error in the rewrite engine: {result}")
        return result

    @property
    def is_running(self) -> bool:
        return self._process is not None or not _has_interpreter()

    def _ask_process(self, name: str, arguments: tuple[object, ...]) -> helper_process.Reply:
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._send((name, arguments))
            return pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise GradsmithError(
                f"the process that runs egglog {self._how_it_ended()}. The next compilation starts "
                "a new one"
            ) from error
        except BaseException:  # Ctrl-C: the reply would come out of turn
            self.stop()
            raise

    def _start(self) -> None:
        self.stop()
        failure = f"the process that runs egglog could not start: {sys.executable}"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", "-c", _RUN_CODE_FROM_INPUT, "gradsmith-egglog"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,  # a buffer's lock or contents must not be copied into a fork
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        except OSError as error:
            raise GradsmithError(f"{failure}: {error.strerror}") from error
        self._replies = _Replies(self._process.stdout)
        try:
            # Its code is sent, since in a zip archive it has no file that Python could run.
            self._write(marshal.dumps(_code_of(helper_process)))
            self._send([os.fspath(path) for path in sys.path])
            self._send(("start", ()))
            succeeded, reason = pickle.load(self._replies)
        except Exception as error:  # another program than Python may reply with anything
            raise GradsmithError(f"{failure} {self._how_it_ended()}") from error
        if not succeeded:
            self.stop()
            raise GradsmithError(f"{failure}: {reason}")

    def _how_it_ended(self) -> str:
        try:
            status = self._process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "gave a reply that could not be read"
        finally:
            self.stop()
        if status >= 0:
            return f"exited with status {status}; see standard error for any message"
        # The system kills the largest process, and Rust aborts when it cannot allocate.
        may_lack_memory = -status in (signal.SIGKILL, signal.SIGABRT)
        hint = "; it may have run out of memory" if may_lack_memory else ""
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    def _send(self, message: object) -> None:
        self._write(pickle.dumps(message))

    def _write(self, content: bytes) -> None:
        data = memoryview(content)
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

    def __init__(self, pipe: IO[bytes]) -> None:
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
