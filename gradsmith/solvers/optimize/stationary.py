"""A minimum as a root: of the gradient, or of the distance to a bound that holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.solvers.body_derivatives import derived_callback, gradient_of_sum, jacobian
from gradsmith.solvers.callbacks import Arguments, Callback
from gradsmith.solvers.implicit import Wording, root_of
from gradsmith.solvers.optimize.arguments import relative_to, stated_tolerance
from gradsmith.solvers.optimize.constraints import lagrangian
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor

Limits = tuple[Tensor, Tensor]

# A minimum is found only to about the square root of the precision of its value.
_SOLVED, _ALL_BUT_SOLVED = 1e-2, 1e-4  # the errors allowed if a solver reports success, or not
_UNSOLVED = (
    "is not a stationary point, so its derivative is NaN: the solver stopped early, or at a kink; "
    "test whether it succeeded, tighten its tolerances or allow more iterations"
)


def minimum_of(
    name: str,
    objective: Callback,
    parts: Mapping[str, Any],
    given: Arguments,
    limits: Limits | None = None,
    constraints: Sequence[Arguments] = (),
) -> Tensor:
    """The `x` among the parts of a solver's result, with the derivatives of a minimum."""
    point = x = stop_gradient(parts["x"])
    try:
        if constraints:
            objective, point = lagrangian(objective, constraints, limits, x)
        gradient = derived_callback(objective, gradient_of_sum)
        residual = _within(limits, gradient, x) if limits and not constraints else gradient
    except MissingGradientError:
        return parts["x"]  # enough for a value; a derivative that needs it is refused
    # The objective may jump at a place that moves with a value which its gradient does not read.
    closed = list(dict.fromkeys([*residual.closed, *objective.closed]))
    residual = Callback(residual.arguments, residual.results, closed)
    rough = _SOLVED + 10 * stated_tolerance(given) ** 0.5
    tolerance = relative_to(x, np.where(parts["success"], rough, _ALL_BUT_SOLVED))
    matrix = "KKT matrix" if constraints else "Hessian"
    wording = Wording(matrix, f"the result of {name}", _UNSOLVED, is_minimum=True)
    # A bound such as 1e-8 stands for 0, and several methods stop a little short of it.
    floor = 1.01 * np.maximum(np.maximum(limits[0], -limits[1]), 0) if limits else 0.0
    if not constraints:
        return root_of(residual, x, tolerance, wording, floor)
    count = x.shape[0]
    for_multipliers = np.full_like(point[count:], np.inf)
    tolerance, floor = (
        np.concatenate([np.full_like(x, limit), for_multipliers]) for limit in (tolerance, floor)
    )
    return root_of(residual, point, tolerance, wording, floor)[:count].copy()


def _within(limits: Limits, gradient: Callback, x: Tensor) -> Callback:
    """The residual, where a bound holds each unknown whose own Newton step would cross it.

    Nearness could not tell, since several methods stop a little short of their bounds.
    """
    hessian = derived_callback(gradient, jacobian)(x)
    low, high, slopes, hessian = map(stop_gradient, (*limits, gradient(x), hessian))
    curvatures = np.maximum(np.diagonal(hessian) if x.ndim else hessian, 0)

    def is_held(bound: Tensor, push: Tensor) -> Tensor:
        is_finite = np.isfinite(bound)
        distance = np.abs(x - np.where(is_finite, bound, x))
        return is_finite & (push > np.where(distance > 0, curvatures, 0) * distance)

    at_low, at_high = is_held(low, slopes) | (low == high), is_held(high, -slopes)
    held, bounds = at_low | at_high, np.where(at_low, limits[0], np.where(at_high, limits[1], 0))
    return Callback.traced(lambda x: np.where(held, x - bounds, gradient(x)), x._type)


def best_fit(
    name: str,
    residuals: Callback,
    parts: Mapping[str, Any],
    given: Arguments,
    limits: Limits | None = None,
    loss: Callable[[Tensor], Tensor] = lambda squares: squares,
) -> Tensor:
    """As `minimum_of`, for the sum of the loss of each squared residual."""
    cost = Callback.traced(lambda x: np.sum(loss(residuals(x).ravel() ** 2)) / 2, parts["x"]._type)
    return minimum_of(name, cost, parts, given, limits)
