"""Check derivatives and fits against NIST's certified results for nonlinear regression.

    python -m benchmarks.nist FOLDER

FOLDER holds `nist_problems.py` and NIST's data files, which are not part of this project. Its
`problems()` yields objects with `name`, `model(b, x)`, `x`, `y`, `starts`, `certified`,
`deviations` and `rss`.
"""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize

import gradsmith as gs

TOLERANCES = {"gradient": 1e-9, "deviations": 1e-6, "parameters": 1e-6}


def relative_error(found: Any, expected: Any) -> float:
    return float(np.max(np.abs(np.subtract(found, expected)) / np.abs(expected)))


def errors_of(problem: Any, backend: str) -> dict[str, float]:
    """The worst relative error in any component, for each of the checks."""

    def residuals(b: Any) -> Any:
        return problem.model(b, problem.x) - problem.y

    def squares(b: Any) -> Any:
        return np.sum(residuals(b) ** 2)

    gradient, jacobian = gs.grad(squares, backend=backend), gs.jacobian(residuals, backend=backend)
    gradient.cache_clear()  # every problem is new, so its compilation is no cause for a warning
    jacobian.cache_clear()
    steps = 1e-100j * np.eye(len(problem.certified))
    by_complex_step = [[squares(b + step).imag / 1e-100 for step in steps] for b in problem.starts]
    # Through QR, since forming J.T @ J would square a condition number that is already large.
    inverse = np.linalg.inv(np.linalg.qr(jacobian(problem.certified), "r"))
    variance = problem.rss / (len(problem.y) - len(problem.certified))
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10_000}
    fit = scipy.optimize.least_squares(residuals, problem.starts[1], jacobian, method="lm", **tight)
    return {
        "gradient": relative_error([gradient(b) for b in problem.starts], by_complex_step),
        "deviations": relative_error(np.sqrt((inverse**2).sum(1) * variance), problem.deviations),
        "parameters": relative_error(fit.x, problem.certified),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder of nist_problems.py")
    parser.add_argument("--backend", default="numpy", choices=["numpy", "native"])
    options = parser.parse_args()
    problems = list(runpy.run_path(str(options.folder / "nist_problems.py"))["problems"]())
    print(f"{'':10}", *[f"{name:>11}" for name in TOLERANCES])
    failed = 0
    for problem in problems:
        errors = errors_of(problem, options.backend)
        passed = all(errors[name] <= limit for name, limit in TOLERANCES.items())
        failed += not passed
        cells = [f"{errors[name]:11.1e}" for name in TOLERANCES]
        print(f"{problem.name:10}", *cells, "" if passed else "FAILED", flush=True)
    print(f"{len(problems) - failed} of {len(problems)} passed")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
