"""Time one structured workload, and pickle the figures. `benchmarks.structured` runs this.

It is a script, so that an interpreter of another checkout imports its own gradsmith.
"""

import pickle
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from structured_workloads import WORKLOADS

import gradsmith as gs


def flattened(result):
    if isinstance(result, tuple | list):
        return np.concatenate([flattened(part) for part in result])
    return np.ravel(result.toarray() if hasattr(result, "toarray") else result)


def measure(name, backend):
    """Seconds for the first call and for a later one, and the result."""
    gs.grad(lambda x: np.sum(np.sin(x)), backend=backend)(np.ones(3))  # leaves imports out
    make_derivative, make_args = WORKLOADS[name]
    derivative, args = make_derivative(gs, backend=backend), make_args()
    start = time.perf_counter()
    result = flattened(derivative(*args))
    first = time.perf_counter() - start
    timer = timeit.Timer(lambda: derivative(*args))
    number = max(int(0.02 / timer.timeit(1)), 1)
    return first, min(timer.repeat(9, number)) / number, result


if __name__ == "__main__":
    name, backend, file = sys.argv[1:]
    Path(file).write_bytes(pickle.dumps(measure(name, backend)))
