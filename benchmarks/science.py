"""Time the objectives that call SciPy: their cost in plain calls, and a race on two ODEs.

Every gradient is checked, a peer's loosely. The exit status is 1 if a check or run fails.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

import gradsmith as gs
from benchmarks.report import describe_machine, digits, duration, print_table
from benchmarks.science_race import FORMS, timed
from benchmarks.science_workloads import SCALABLE, WORKLOADS, arguments, slope_along

BACKENDS = ("numpy", "native")
FAILED = "failed"


def require_right(result, direction, expected, rtol=1e-5):
    value, gradient = result
    np.testing.assert_allclose((value, np.sum(gradient * direction)), expected, rtol=rtol)


def costs(names, scale):
    """A row for each workload, and each back end's costs in plain calls."""
    rows, ratios = [], {backend: [] for backend in BACKENDS}
    for name in names:
        objective = WORKLOADS[name][0]
        (x, *rest), direction = arguments(name, **({"scale": scale} if scale > 1 else {}))
        _, plain, value = timed(objective, x, *rest)
        # Four more plain calls would take minutes where SciPy factors a large dense matrix.
        differenced = objective if plain < 2 else gs.jit(objective)
        expected = value, slope_along(differenced, x, direction, *rest)
        rows.append([name, duration(plain)])
        for backend in BACKENDS:
            try:
                first, call, result = timed(gs.value_and_grad(objective, backend=backend), x, *rest)
                require_right(result, direction, expected)
                ratios[backend].append(call / plain)
                rows[-1] += [f"{duration(call)} ({digits(call / plain)})", duration(first)]
            except (gs.GradsmithError, AssertionError) as error:
                print(f"\nFAILED {name} on {backend}: {error}")
                rows[-1] += [FAILED, FAILED]
    return rows, ratios


def print_costs(names, scale):
    for backend in BACKENDS:  # leaves imports out
        gs.grad(lambda x: np.sum(np.sin(x)), backend=backend)(np.ones(3))
    rows, ratios = costs(names, scale)
    means = [digits(statistics.geometric_mean(x)) if x else FAILED for x in ratios.values()]
    rows.append(["geometric mean", "", *[cell for x in means for cell in (f"({x})", "")]])
    heads = [cell for x in BACKENDS for cell in (f"{x}: call (in plain calls)", "first call")]
    title = "Value and gradient" + f", at {scale} times the size" * (scale > 1)
    print_table(title, ["Workload", "Plain call", *heads], rows)
    return rows


def raced(name, form):
    """First call, later call and result, from a fresh process with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "timing")
        command = [sys.executable, "-m", "benchmarks.science_race", name, form, file]
        subprocess.run(command, env=os.environ | {"GRADSMITH_CACHE_DIR": folder}, check=True)
        return pickle.loads(file.read_bytes())


def print_race(names):
    rows = []
    for name in names:
        objective, ((x, *rest), direction) = WORKLOADS[name][0], arguments(name)
        expected = objective(x, *rest), slope_along(objective, x, direction, *rest)
        ours = np.nan
        for form in FORMS[name]:
            try:
                first, call, result = raced(name, form)
                is_ours = form.startswith("gradsmith")
                require_right(result, direction, expected, 1e-5 if is_ours else 1e-3)
                ours = call if is_ours else ours
                rows.append([name, form, duration(call), digits(call / ours), duration(first)])
            except (subprocess.SubprocessError, AssertionError) as error:
                print(f"\nFAILED {name} by {form}: {error}")
                rows.append([name, form, FAILED, FAILED, FAILED])
    peers = " and ".join(f"{x} {metadata.version(x)}" for x in ("diffrax", "casadi"))
    heads = ["Workload", "Tool", "Call", "Times as long", "First call"]
    print_table(f"Value and gradient at equal tolerances, beside {peers}", heads, rows)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=int, default=1, help=f"only {' and '.join(SCALABLE)}")
    parser.add_argument("--only", choices=["costs", "race"], help="one of the two tables")
    options = parser.parse_args()
    names = [x for x in options.workloads if options.scale == 1 or x in SCALABLE]
    print(describe_machine())
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADSMITH_CACHE_DIR"] = folder
        if options.only != "race":
            rows += print_costs(names, options.scale)
    if options.only != "costs" and (racing := [x for x in names if x in FORMS]):
        rows += print_race(racing)
    return int(any(FAILED in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
