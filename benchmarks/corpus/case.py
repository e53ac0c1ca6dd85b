"""One function of a package, and how its gradient is judged."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RIGHT, REFUSED, WRONG = "right", "refused", "WRONG"
STEP = 1e-5  # of each parameter's own size
TOLERANCE = 1e-4


class Case(NamedTuple):
    """`call` hands a vector of nonzero parameters to the named function, and gives its result."""

    name: str
    call: Callable[[np.ndarray], object]
    start: list[float] | np.ndarray

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    def points(self) -> list[np.ndarray]:
        first = np.array(self.start, float).ravel()
        return [first, first * np.random.default_rng(0).uniform(0.93, 1.07, first.size)]


def loss_of(call: Callable[[np.ndarray], object]) -> Callable[[np.ndarray], float]:
    """A sum of all the results, with unequal weights so that errors do not cancel."""

    def loss(x):
        result = call(x)
        parts = result if isinstance(result, tuple) else (result,)
        flat = np.concatenate([np.ravel(part) for part in parts])
        return np.sum(flat * (1.5 + np.cos(np.arange(flat.size))))

    return loss


def log_slopes(loss: Callable[[np.ndarray], float], x: np.ndarray, step: float) -> np.ndarray:
    """Central differences of `x * gradient`, which compares parameters of any size."""
    return np.array([(loss(x + h) - loss(x - h)) / (2 * step) for h in np.diag(step * x)])


def agree(slopes: np.ndarray, expected: np.ndarray, value: float) -> bool:
    rounding = 1e-9 * abs(value) + 1e-7 * np.abs(expected).max()
    return np.allclose(slopes, expected, rtol=TOLERANCE, atol=rounding)


def reference(case: Case) -> list[tuple[np.ndarray, float, np.ndarray]]:
    """Each point with the plain value and slopes there. Raises if they cannot be trusted."""
    loss, rows = loss_of(case.call), []
    for x in case.points():
        value, slopes = loss(x.copy()), log_slopes(loss, x, STEP)
        if not (slopes.any() and agree(log_slopes(loss, x, 3 * STEP), slopes, value)):
            raise ValueError(f"central differences of {case.name} are zero or do not settle at {x}")
        rows.append((x, value, slopes))
    return rows


def judge(case: Case) -> tuple[str, str]:
    """The verdict and its cause. One compiled function serves both points."""
    import gradsmith

    with warnings.catch_warnings(action="ignore"):
        rows = reference(case)
        compiled = gradsmith.value_and_grad(loss_of(case.call))
        for x, expected, slopes in rows:
            try:
                value, gradient = compiled(x.copy())
            except Exception as error:
                return REFUSED, f"{type(error).__name__}: {' '.join(str(error).split())}"
            if not np.isclose(value, expected, rtol=1e-7, atol=0):
                return WRONG, f"value {value}, not {expected}"
            if not agree(x * gradient, slopes, expected):
                return WRONG, f"gradient {gradient}, not {slopes / x}"
    return RIGHT, ""
