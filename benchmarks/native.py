"""Measure the native back end's start-up time, its memory on 8,000 atoms, and when threads pay.

Each figure comes from a fresh process that has compiled one other function, so imports are left
out. The exit status is 1 if a result was wrong.
"""

import argparse
import os
import sys
import tempfile
import timeit
from unittest import mock

import numpy as np

from benchmarks.compare import MAIN
from benchmarks.reference import Reference
from benchmarks.report import describe_machine, digits, duration, megabytes, print_table
from benchmarks.worker import ToolError, worker
from benchmarks.workloads import WORKLOADS, lattice, lennard_jones

TOOL = "gradsmith-native"


def start_up():
    rows = []
    for name in MAIN:
        objective, make_args = WORKLOADS[name]
        args = make_args(np.random.default_rng(0))
        reference, row = Reference(objective, args), [name]
        with tempfile.TemporaryDirectory() as cache:
            for _ in ("empty", "filled"):
                with worker(TOOL, cache) as ask:
                    first = ask("first_call", objective, args)
                reference.check(first)
                row.append(duration(first.seconds))
        rows.append(row)
    print_table("First call", ["Workload", "Empty cache", "From the disk cache"], rows)


def energy_and_gradient_by_atom(r):
    """`lennard_jones` derived by hand, one row at a time, since the original needs gigabytes."""
    energy, gradient = 0.0, np.empty_like(r)
    for i, atom in enumerate(r):
        offsets = atom - np.delete(r, i, axis=0)
        d2 = np.sum(offsets**2, axis=1)
        energy += 2 * np.sum(d2**-6 - d2**-3)
        gradient[i] = (24 * d2**-4 - 48 * d2**-7) @ offsets
    return energy, gradient


def atoms():
    r = lattice(np.random.default_rng(0), 20)
    with worker(TOOL) as ask:
        first = ask("first_call", lennard_jones, (r,))
        running = ask("median_seconds", 1.0)
    energy, gradient = energy_and_gradient_by_atom(r)
    if not (np.isclose(first.value, energy) and np.allclose(first.gradients[0], gradient)):
        raise ToolError("the value or the gradient is wrong")
    row = [f"{len(r):,}", megabytes(first.peak_bytes), duration(first.seconds), duration(running)]
    print_table("`lennard_jones`", ["Atoms", "Memory added", "First call", "Later calls"], [row])


def threads():
    """The same chunks on one thread and on all, to place the size at which threads start."""
    import gradsmith as gs
    from gradsmith.backends.native.planning import tiles

    def seconds(x, count):
        settings = mock.patch.dict(os.environ, GRADSMITH_NUM_THREADS=str(count))
        with settings, mock.patch.multiple(tiles, _THREAD_CYCLES=0, _CHUNK_CYCLES=5000):
            run = gs.jit(lambda x: np.sum(np.exp(x)), backend="native")
            run.cache_clear()
            run(x)
            return np.median(timeit.repeat(lambda: run(x), number=1, repeat=500))

    rows = []
    for length in (10_000, 30_000, 60_000, 120_000, 500_000):
        alone, together = (seconds(np.linspace(0, 1, length), n) for n in (1, os.cpu_count()))
        rows.append([f"{length:,}", duration(alone), duration(together), digits(alone / together)])
    print_table("`sum(exp(x))`", ["Length", "One thread", "All threads", "Gain"], rows)


STUDIES = {"start-up": start_up, "atoms": atoms, "threads": threads}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    options = parser.parse_args()
    print(describe_machine())
    status = 0
    for name in options.studies:
        try:
            STUDIES[name]()
        except ToolError as error:
            print(f"\nFAILED {name}: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
