"""Measure how gradsmith's compile time, run time and memory grow with the size of a program.

Each row comes from a fresh process that has compiled one other function, with empty disk caches,
and its gradient is checked first. Memory is resident size, helper processes included: "added" is
the growth during the first call, and "total" counts the interpreter and its imports too. Growth
is relative to the table's first row. Compile time is the first call less a later one, so it is
only as exact as the run time is steady.
"""

import argparse
import functools
import sys

import numpy as np

from benchmarks import workloads
from benchmarks.reference import Reference
from benchmarks.report import describe_machine, digits, duration, megabytes, print_table
from benchmarks.tools import OURS
from benchmarks.worker import ToolError, worker

OPS_PER_LINK = 5


def link(pair, weight):
    """Five ops. Each result is read twice, so as a tree the chain grows exponentially."""
    position, velocity = pair
    velocity = velocity - weight * np.sin(position)
    return position + weight * velocity, velocity


def chain(x, links):
    weights = [(1 + i / links) / links for i in range(links)]
    # Unlike a `for`, `reduce` cannot be kept as a loop, so the graph holds every op.
    position, _ = functools.reduce(link, weights, (x, x))
    return np.sum(position)


def recurrence(x):
    y = np.zeros(x.shape[0])
    for i in range(1, x.shape[0]):
        y[i] = 0.5 * y[i - 1] + x[i] * x[i]
    return np.sum(y * y)


def trajectory(rates, steps):
    y = np.array([0.9, 0.1])
    history = [y]
    for _ in range(steps):
        y = y + 0.01 * np.sin(rates * y[::-1] + 1)
        history.append(y)
    return np.mean(np.array(history) ** 2)


def chain_args(rng, ops):
    return 0.5 * rng.normal(size=16), ops // OPS_PER_LINK


def heat_args(rng, iterations):
    # A small grid, since 100,000 iterations of the workload's own would take minutes to check.
    return rng.normal(size=(16, 16)), rng.normal(size=(16, 16)), iterations


def predator_prey_args(rng, iterations):
    rates, _ = workloads.WORKLOADS["predator_prey"][1](rng)
    return rates, 2.0 + rng.normal(size=iterations)


# name: (title, what the size counts, objective, make_args, sizes)
STUDIES = {
    "chain": ("A chain with shared subexpressions", "Ops", chain, chain_args, (1000, 10_000)),
    "heat": ("`heat` on a 16 by 16 grid", "Iterations", workloads.heat, heat_args, (100, 100_000)),
    "predator_prey": (
        "`predator_prey`",
        "Iterations",
        workloads.predator_prey,
        predator_prey_args,
        (100, 100_000),
    ),
    "writes": (
        "A loop that writes one element an iteration",
        "Length",
        recurrence,
        lambda rng, length: (rng.normal(size=length),),
        (1000, 10_000, 100_000),
    ),
    "appends": (
        "A loop that appends each state to a list",
        "Iterations",
        trajectory,
        lambda rng, steps: (rng.uniform(size=2), steps),
        (50, 5000),
    ),
}


def measure(tool, objective, args):
    reference = Reference(objective, args)
    with worker(tool) as ask:
        first = ask("first_call", objective, args)
        total = ask("total_peak_bytes")
        reference.check(first)
        running = ask("median_seconds", 0.2)
    return first.seconds - running, running, first.peak_bytes, total


def run_study(name, tool):
    title, unit, objective, make_args, sizes = STUDIES[name]
    figures = [measure(tool, objective, make_args(np.random.default_rng(0), n)) for n in sizes]
    first_compile, first_run, *_ = figures[0]
    rows = [
        [
            f"{size:,}",
            duration(compiling),
            digits(compiling / first_compile),
            duration(running),
            digits(running / first_run),
            *map(megabytes, memory),
        ]
        for size, (compiling, running, *memory) in zip(sizes, figures, strict=True)
    ]
    header = [unit, "Compile", "Growth", "Run", "Growth", "Memory added", "Memory total"]
    print_table(title, header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("-t", "--tool", choices=OURS, default="gradsmith")
    options = parser.parse_args()
    print(f"{describe_machine()} Tool: {options.tool}.")
    status = 0
    for name in options.studies:
        try:
            run_study(name, options.tool)
        except ToolError as error:
            print(f"\nFAILED {name}: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
