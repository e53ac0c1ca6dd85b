"""One tool in a process of its own, and the measurements made there.

Idle BLAS and OpenMP threads spin, and would slow whichever tool is timed next. So a worker is
suspended whenever it is not its turn.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.tools import TOOLS, leaves
from benchmarks.workloads import warm_up

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "GRADSMITH_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
)


class ToolError(Exception):
    """A tool raised, died or gave a wrong answer."""


class FirstCall(NamedTuple):
    value: float
    gradients: list[np.ndarray] | None
    seconds: float
    peak_bytes: int | None


def process_tree():
    this = psutil.Process()
    return [Path(f"/proc/{process.pid}") for process in [this, *this.children(recursive=True)]]


def resident_bytes(field):
    """A figure of /proc/<pid>/status, summed over this process and its children."""
    total = 0
    for process in process_tree():
        with contextlib.suppress(OSError):  # it has ended since it was listed
            found = re.search(rf"{field}:\s+(\d+) kB", (process / "status").read_text())
            total += 1024 * int(found[1]) if found else 0
    return total


def reset_peak_memory():
    """Restart the kernel's high-water marks and give the resident size; None off Linux."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide growth
        for process in process_tree():
            (process / "clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return resident_bytes("VmRSS")


class Runner:
    """The part of a worker that lives in the child process."""

    def __init__(self, tool):
        self.prepare = TOOLS[tool]
        self.call = None

    def warm_up(self):
        # glibc maps large blocks afresh until it has freed one. Doing so now, as any long program
        # has, keeps a workload's time from depending on those that ran before it.
        np.empty(30 << 20, np.uint8)
        self.prepare(warm_up, (np.ones(3), np.ones((4, 3))))()

    def first_call(self, objective, args):
        self.call = self.prepare(objective, args)
        baseline = reset_peak_memory()
        start = time.perf_counter()
        value, gradient = self.call()
        seconds = time.perf_counter() - start
        peak = None if baseline is None else max(0, resident_bytes("VmHWM") - baseline)
        gradients = None if gradient is None else [np.asarray(leaf) for leaf in leaves(gradient)]
        return FirstCall(float(value), gradients, seconds, peak)

    def total_peak_bytes(self):
        """The peak since `first_call` began, with the interpreter and its imports."""
        return resident_bytes("VmHWM") or None

    def median_seconds(self, duration):
        """The median time of the calls that fit in `duration`, after one that warms the caches."""
        call, clock = self.call, time.perf_counter
        call()
        times = []
        end = clock() + duration
        while not times or clock() < end:
            start = clock()
            call()
            times.append(clock() - start)
        return statistics.median(times)


def serve(connection, tool, cache):
    os.setpgid(0, 0)  # so that one signal reaches the tool's helper processes too
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the tables
    for variable in CACHE_VARIABLES:
        os.environ[variable] = os.path.join(cache, variable.lower())
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}/pytensor"
    runner = Runner(tool)
    connection.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            method, args = connection.recv()
            try:
                answer = getattr(runner, method)(*args)
            except Exception as error:
                traceback.print_exc(limit=-3)
                answer = ToolError(f"{type(error).__name__}: {error}".splitlines()[0])
            connection.send(answer)


@contextlib.contextmanager
def worker(tool, cache=None):
    """Yield `ask(method, *args)`, which runs a method of the tool's `Runner` in its process.

    The tool's disk caches go in the folder `cache`, or start empty if there is none.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def send_signal(number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    def ask(method, *args):
        send_signal(signal.SIGCONT)
        try:
            ours.send((method, args))
            answer = ours.recv()
        except (EOFError, OSError):
            raise ToolError("its process died") from None
        send_signal(signal.SIGSTOP)
        if isinstance(answer, ToolError):
            raise answer
        return answer

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        process = context.Process(target=serve, args=(theirs, tool, cache or empty))
        process.start()
        theirs.close()
        # Unwind on `kill` too, so that no suspended process is left behind.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        try:
            ours.recv()
            ask("warm_up")
            yield ask
        finally:
            send_signal(signal.SIGKILL)
            process.kill()
            process.join()
