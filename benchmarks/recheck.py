"""What `recheck="auto"` costs where nothing is singular: time relative to `recheck="never"`.

Both run in one process, in turns. A ratio is the median over the turns.
"""

import statistics
import timeit

import numpy as np

import gradsmith as gs
from benchmarks.compare import MAIN
from benchmarks.report import describe_machine, print_table
from benchmarks.workloads import WORKLOADS

BACKENDS = ("numpy", "native")
TURNS, TURN_SECONDS = 40, 0.01


def ratio(name, backend):
    objective, make_args = WORKLOADS[name]
    args = make_args(np.random.default_rng(0))
    timers = []
    for recheck in ("auto", "never"):
        step = gs.value_and_grad(objective, backend=backend, recheck=recheck)
        step(*args)
        timers.append(timeit.Timer(lambda step=step: step(*args)))
    checked, plain = timers
    count = max(1, round(TURN_SECONDS / min(plain.repeat(3, 1))))
    return statistics.median(checked.timeit(count) / plain.timeit(count) for _ in range(TURNS))


def main():
    print(describe_machine())
    found = {name: [ratio(name, backend) for backend in BACKENDS] for name in MAIN}
    found["**geometric mean**"] = [
        statistics.geometric_mean(x) for x in zip(*found.values(), strict=True)
    ]
    rows = [[name, *(f"{x:.3f}" for x in ratios)] for name, ratios in found.items()]
    print_table("Time with the recheck's test, relative to without", ["Workload", *BACKENDS], rows)


if __name__ == "__main__":
    main()
