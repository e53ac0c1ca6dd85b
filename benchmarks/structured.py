"""Time the structured workloads on each back end, as ratios to a baseline's NumPy back end.

The baseline is this checkout, or the one whose interpreter `--against` names. Each figure comes
from a fresh process with an empty cache. The exit status is 1 if a run failed or results differ.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.report import describe_machine, digits, duration, print_table
from benchmarks.structured_workloads import WORKLOADS

WORKER = Path(__file__).with_name("structured_worker.py")
BACKENDS = ("numpy", "native")


class Timing(NamedTuple):
    first_call: float
    call: float
    result: np.ndarray


def measure(python, name, backend, limit):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "timing")
        subprocess.run(
            [python, WORKER, name, backend, file],
            env=os.environ | {"GRADSMITH_CACHE_DIR": folder},
            timeout=limit,
            check=True,
        )
        return Timing(*pickle.loads(file.read_bytes()))


def compared(timing, baseline):
    """The cells for one back end."""
    scale = np.max(np.abs(baseline.result))
    np.testing.assert_allclose(timing.result, baseline.result, rtol=1e-7, atol=1e-10 * scale)
    speed, wait = baseline.call / timing.call, timing.first_call / baseline.first_call
    return [
        f"{duration(timing.call)} ({digits(speed)})",
        f"{duration(timing.first_call)} ({digits(wait)})",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-b", "--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--against", metavar="PYTHON", help="another checkout's interpreter")
    parser.add_argument("--limit", type=float, default=120, help="seconds for one process")
    options = parser.parse_args()
    backends = [x for x in options.backends if options.against or x != "numpy"]
    print(describe_machine())
    rows, status = [], 0
    for name in options.workloads:
        baseline = measure(options.against or sys.executable, name, "numpy", options.limit)
        rows.append([name, duration(baseline.call), duration(baseline.first_call)])
        for backend in backends:
            try:
                timing = measure(sys.executable, name, backend, options.limit)
                rows[-1] += compared(timing, baseline)
            except (subprocess.SubprocessError, AssertionError) as error:
                print(f"\nFAILED {name} on {backend}: {error}")
                rows[-1] += ["failed", "failed"]
                status = 1
    heads = ["Workload", "Baseline: call", "first call"]
    for backend in backends:
        heads += [f"{backend}: call (times as fast)", "first call (times as long)"]
    print_table("Structured workloads", heads, rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
