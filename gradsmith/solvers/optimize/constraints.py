"""The constraints of `minimize`. A minimum under them is a stationary point of the Lagrangian."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.solvers.body_derivatives import derived_callback, gradient_of_sum, jacobian
from gradsmith.solvers.callbacks import (
    Arguments,
    Callback,
    call_solver,
    in_double,
    numeric_callback,
    overloads_solver,
)
from gradsmith.solvers.optimize.arguments import relative_to, trace_helpers
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Tensor

_NEAR = 1e-3  # a constraint that is further away is taken not to hold the solution


@overloads_solver("scipy.optimize.LinearConstraint", "scipy.optimize.NonlinearConstraint")
def stated_constraint(name: str, given: Arguments) -> object:
    import scipy.optimize

    kind = getattr(scipy.optimize, name.rpartition(".")[2])
    constraint, parameters = object.__new__(kind), inspect.signature(kind).parameters
    vars(constraint).update({key: given.get(key, x.default) for key, x in parameters.items()})
    return constraint


def as_dicts(constraints: Any, unknowns: TensorType) -> list[Arguments]:
    """The constraints in the form that every method takes, with callbacks for their functions."""
    found: list[Arguments] = []
    for constraint in constraints if isinstance(constraints, list | tuple) else [constraints]:
        if isinstance(constraint, dict):
            given = {**constraint, "type": constraint["type"].lower()}
            trace_helpers(given, ["fun", "jac"], [unknowns], tuple(given.pop("args", ())))
            found.append(given)
        else:
            found += _between_limits(constraint, unknowns)
    return found


def _between_limits(constraint: Any, unknowns: TensorType) -> Iterator[Arguments]:
    if np.any(constraint.keep_feasible):
        raise TraceError("a constraint cannot have `keep_feasible` in a traced function")
    if hasattr(constraint, "A"):
        function = Callback.traced(lambda x: np.atleast_2d(in_double(constraint.A)) @ x, unknowns)
    else:
        function = numeric_callback(constraint.fun, [unknowns], ())
    limits = [in_double(x) for x in (constraint.lb, constraint.ub)]
    low, high = (np.broadcast_to(x, (function.result_type.size,)) for x in limits)
    # A traced limit may be anything. If it meets the other one, two inequalities still hold it.
    least, most = _known(low), _known(high)
    is_equal = (least == most) | (low._node is high._node)
    for kind, rows, limit, sign in (
        ("eq", is_equal, low, 1),
        ("ineq", ~is_equal & ~np.isinf(least), low, 1),
        ("ineq", ~is_equal & ~np.isinf(most), high, -1),
    ):
        if rows.any():
            yield _restriction(kind, function, np.flatnonzero(rows), limit, sign)


def _known(limit: Tensor) -> np.ndarray:
    value = known_value(limit._node)
    return np.full(len(limit), np.nan) if value is None else np.asarray(value)


def _excess(value: Tensor, limit: Tensor, sign: int) -> Tensor:
    """How far inside the limit the value is; 1 if that is infinite."""
    is_finite = np.isfinite(limit)
    return np.where(is_finite, sign * (value - np.where(is_finite, limit, 0)), 1)


def _restriction(kind: str, f: Callback, rows: np.ndarray, limit: Tensor, sign: int) -> Arguments:
    def excess(x: Tensor) -> Tensor:
        return _excess(f(x).ravel()[rows], limit[rows], sign)

    return {"type": kind, "fun": Callback.traced(excess, f.arguments[0].tensor_type)}


def _only(chosen: Tensor, rows: Tensor) -> Tensor:
    return np.where(chosen[:, None], np.nan_to_num(rows), 0)


def _pushes(normals: Tensor, equalities: Tensor, slopes: Tensor) -> Tensor:
    """How hard each inequality pushes, along the equalities, to balance the objective's slopes.

    Where more of them meet than are needed, as at a simplex's corner, independent ones are chosen.
    """
    across = np.linalg.pinv(equalities) @ equalities
    along = normals - normals @ across
    along = _only(np.sum(along**2, axis=1) > 1e-16, along)
    arguments, kind = (along.T, np.nan_to_num(slopes - slopes @ across)), along[:, 0]._type
    return call_solver("scipy.optimize.nnls", arguments, {}, {(0,): kind})[0,]


def lagrangian(
    objective: Callback,
    constraints: Sequence[Arguments],
    limits: tuple[Tensor, Tensor] | None,
    x: Tensor,
) -> tuple[Callback, Tensor]:
    """A function of the unknowns and then the multipliers, and the point where it is stationary."""

    def slacks(x: Tensor) -> list[Tensor]:
        found = [constraint["fun"](x).ravel() for constraint in constraints]
        return found + ([_excess(x, limits[0], 1), _excess(x, limits[1], -1)] if limits else [])

    slack = Callback.traced(lambda x: np.concatenate(slacks(x)), x._type)
    kinds = [constraint["type"] == "eq" for constraint in constraints] + [False, False]
    pairs = zip(slacks(x), kinds, strict=False)
    is_equality = np.concatenate([np.full_like(part, kind, bool) for part, kind in pairs])
    gradient = derived_callback(objective, gradient_of_sum)
    functions = [slack, gradient, *[derived_callback(f, jacobian) for f in (slack, gradient)]]
    values, slopes, normals, hessian = (stop_gradient(function(x)) for function in functions)
    lengths = np.sqrt(np.sum(normals**2, axis=1))
    is_flat = lengths == 0
    lengths = np.where(is_flat, 1, lengths)
    normals, distances = normals / lengths[:, None], np.abs(values) / lengths

    # As for a bound: a constraint holds the solution if a Newton step along its normal crosses it.
    is_near = ~is_flat & (distances <= relative_to(x, _NEAR))
    pushes = _pushes(_only(is_near, normals), _only(is_equality, normals), slopes)
    curvatures = np.maximum(np.sum(normals @ hessian * normals, axis=1), 0)
    is_active = is_equality | (pushes > curvatures * distances)
    multipliers = slopes @ np.linalg.pinv(_only(is_active, normals)) / lengths
    point = stop_gradient(np.concatenate([x, multipliers]))

    def function(point: Tensor) -> Tensor:
        unknowns, multipliers = point[: x.shape[0]], point[x.shape[0] :]
        terms = np.where(is_active, multipliers * slack(unknowns), multipliers**2)
        return objective(unknowns) - np.sum(terms)

    return Callback.traced(function, point._type), point
