"""The modelled cost of each workload as written, as extracted by default, and at the optimum."""

import numpy as np

import gradsmith as gs
from benchmarks.report import duration, print_table
from benchmarks.workloads import WORKLOADS


def main():
    rows = []
    for name, (objective, make_args) in WORKLOADS.items():
        args = make_args(np.random.default_rng(0))
        written, default, exact = (
            gs.value_and_grad(objective, optimize=level).lower(*args)
            for level in ("none", "default", "optimal")
        )
        gap = f"{default.cost / exact.cost - 1:.2%}" if exact.optimal else "not proved"
        rows.append([name, *(duration(x.cost / 1e9) for x in (written, default, exact)), gap])
    print_table("Modelled cost", ["Workload", "none", "default", "optimal", "Gap"], rows)


if __name__ == "__main__":
    main()
