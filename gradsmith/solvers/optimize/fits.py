"""`least_squares`, `leastsq` and `curve_fit`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from gradsmith.solvers.body_derivatives import derived_callback, jacobian
from gradsmith.solvers.callbacks import (
    Arguments,
    Callback,
    call_solver,
    call_user,
    extra_arguments,
    in_double,
    numeric_callback,
    overloads_solver,
)
from gradsmith.solvers.optimize.arguments import (
    OUTCOME,
    named,
    refuse_options,
    result_object,
    trace_helpers,
    under,
)
from gradsmith.solvers.optimize.stationary import Limits, best_fit
from gradsmith.solvers.results import TEXT, RunTimeText
from gradsmith.symbolic.errors import MissingGradientError, TraceError
from gradsmith.symbolic.ir.types import FLOAT, INT, Array, Function, TensorType
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast_to, filled
from gradsmith.symbolic.ops.solving import inv
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Tensor, contains_tensor

Loss = Callable[[Tensor], Tensor]

# Each as a function of a squared residual.
_LOSSES: dict[str, Loss] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * z / (np.sqrt(1 + z) + 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _loss(given: Arguments, residuals: Callback) -> Loss:
    """The loss that the arguments ask for. One of the user's becomes a callback among them."""
    chosen, scale = given.get("loss", "linear"), given.get("f_scale", 1.0) ** 2
    if callable(chosen):
        squares = FLOAT.with_shape([residuals.result_type.size])
        given["loss"] = with_derivatives = numeric_callback(chosen, [squares], ())
        return lambda z: scale * with_derivatives(z / scale)[0]
    if chosen not in _LOSSES:
        raise ValueError(f"`loss` must be one of {', '.join(_LOSSES)}, or a callable")
    return lambda z: z if chosen == "linear" else scale * _LOSSES[chosen](z / scale)


def _limits(given: Arguments, unknowns: TensorType) -> Limits | None:
    """The bounds, if any may be finite. They become a plain pair among the arguments."""
    if "bounds" not in given:
        return None
    bounds = given["bounds"]
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    low, high = given["bounds"] = tuple(broadcast_to(in_double(x), unknowns.shape) for x in pair)
    is_free = all(x._node.is_constant and np.isinf(known_value(x._node)).all() for x in (low, high))
    return None if is_free else (low, high)


def _by_jacobian(
    value: Tensor, formula: Callable[[Tensor], Tensor], residuals: Callback, x: Tensor
) -> Tensor:
    """A part of the result, with the derivatives of its formula in the residuals' Jacobian."""
    with contextlib.suppress(MissingGradientError):
        matrix = derived_callback(residuals, jacobian)(x).reshape(-1, x.shape[0])
        return with_value(value, formula(matrix).reshape(value.shape))
    return value


def _covariance(matrix: Tensor) -> Tensor:
    return inv(matrix.T @ matrix, checked=False)


@overloads_solver("scipy.optimize.least_squares")
def least_squares(name: str, given: Arguments) -> object:
    refuse_options(name, given, "callback", "workers", "jac_sparsity")
    args, kwargs = extra_arguments(given, any_sequence=True), given.pop("kwargs", None)
    start = np.atleast_1d(in_double(given.pop("x0")))
    kind = start._type
    f = numeric_callback(given.pop("fun"), [kind], args, kwargs)
    trace_helpers(given, ["jac"], [kind], args, kwargs)
    limits, loss = _limits(given, kind), _loss(given, f)
    fields = {"x": kind, "jac": kind.with_shape((f.result_type.size, kind.size)), "grad": kind}
    fields |= {"optimality": FLOAT, "active_mask": kind.with_dtype(np.int64), "njev": INT}
    parts = named(call_solver(name, (f, start), given, under(fields | OUTCOME)))
    x = best_fit(name, f, parts, given, limits, loss)
    if given.get("loss", "linear") == "linear":  # any other loss rescales it
        parts["jac"] = _by_jacobian(parts["jac"], lambda matrix: matrix, f, x)
    residuals = f(x).ravel()
    return result_object(parts | {"x": x, "cost": np.sum(loss(residuals**2)) / 2, "fun": residuals})


def _minpack_fields(unknowns: TensorType, *, in_full: bool) -> dict[Path, TensorType]:
    """Those of `leastsq` with its full output, and of `curve_fit`."""
    fields: dict[Path, TensorType] = {(0,): unknowns, (1,): FLOAT.with_shape(unknowns.shape * 2)}
    return fields | {(2, "nfev"): INT, (3,): TEXT, (4,): INT} if in_full else fields


def _report(found: dict[Path, Tensor], residuals: Tensor) -> tuple[object, ...]:
    return named(found) | {"fvec": residuals}, RunTimeText(found[3,], found[4,]), found[4,]


@overloads_solver("scipy.optimize.leastsq")
def leastsq(name: str, given: Arguments) -> tuple[object, ...]:
    args, start = extra_arguments(given), in_double(given.pop("x0")).ravel()
    kind, in_full = start._type, bool(given.get("full_output"))
    f = numeric_callback(given.pop("func"), [kind], args)
    trace_helpers(given, ["Dfun"], [kind], args)
    in_brief: dict[Path, TensorType] = {(0,): kind, (1,): INT}
    fields = _minpack_fields(kind, in_full=True) if in_full else in_brief
    found = call_solver(name, (f, start), given, fields)
    status = found[4 if in_full else 1,]
    x = best_fit(name, f, {"x": found[0,], "success": (status >= 1) & (status <= 4)}, given)
    if not in_full:
        return x, status
    return x, _by_jacobian(found[1,], _covariance, f, x), *_report(found, f(x).ravel())


def _curve_fit(
    model: Function, xdata: Array, ydata: Array, count: int, jac: Any = None, **options: Any
) -> tuple[Any, ...]:
    """`curve_fit` for callbacks that hold `xdata` already, and take one array of parameters."""

    def spread_out(function: Function) -> Function:
        def call(_: Array, *parameters: float) -> Array:
            return function(np.array(parameters, float))

        # SciPy counts the parameters there, if it is given no start.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        listed = [inspect.Parameter(f"p{i}", kind) for i in range(1 + count)]
        vars(call)["__signature__"] = inspect.Signature(listed)
        return call

    jac = spread_out(jac) if callable(jac) else jac
    return scipy.optimize.curve_fit(spread_out(model), xdata, ydata, jac=jac, **options)


def _parameter_count(model: Function) -> int:
    parameters = inspect.signature(model).parameters.values()
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 1
    if count < 1:
        raise TraceError("curve_fit cannot count the parameters of this model; give it `p0`")
    return count


def _whitened(errors: Tensor, sigma: Tensor | None) -> Tensor:
    if sigma is None:
        return errors
    if sigma.ndim < 2 or sigma._type.size == 1:
        return errors / sigma.ravel()
    lower = np.linalg.cholesky(sigma)
    return OVERLOADS["scipy.linalg.solve_triangular"](lower, errors, lower=True)


@overloads_solver("scipy.optimize.curve_fit")
def curve_fit(name: str, given: Arguments) -> tuple[object, ...]:
    refuse_options(name, given, "callback", "workers", "jac_sparsity")
    if given.get("nan_policy") == "omit":
        raise TraceError(f"{name} cannot omit NaN in a traced function; select the data first")
    function, xdata, ydata = given.pop("f"), given.pop("xdata"), in_double(given.pop("ydata"))
    is_array = isinstance(xdata, list | tuple | np.ndarray) or contains_tensor(xdata)
    xdata = in_double(xdata) if is_array else xdata
    if given.get("p0") is None:
        count = _parameter_count(function)
    else:
        given["p0"] = np.atleast_1d(in_double(given["p0"]))
        count = len(given["p0"])
    kind = FLOAT.with_shape([count])

    def on_data(f: object) -> Callback:
        return Callback.traced(lambda p: in_double(call_user(f, xdata, *p)), kind)

    model, sigma = on_data(function), None
    if given.get("sigma") is not None:
        given["sigma"] = sigma = in_double(given["sigma"])
    if callable(given.get("jac")):
        given["jac"] = on_data(given["jac"])
    else:
        trace_helpers(given, ["jac"], [kind], ())
    residuals = Callback.traced(lambda p: _whitened((model(p) - ydata).ravel(), sigma), kind)
    limits, loss = _limits(given, kind), _loss(given, residuals)
    in_full = bool(given.get("full_output"))
    arguments = model, xdata if is_array else filled(0, ydata._type), ydata, count
    found = call_solver(_curve_fit, arguments, given, _minpack_fields(kind, in_full=in_full))
    p = best_fit(name, residuals, {"x": found[0,], "success": True}, given, limits, loss)
    errors, covariance = residuals(p), found[1,]
    if given.get("loss", "linear") == "linear":
        freedom = np.maximum(errors.shape[0] - count, 1)
        variance = 1.0 if given.get("absolute_sigma") else np.sum(errors**2) / freedom
        covariance = _by_jacobian(covariance, lambda j: variance * _covariance(j), residuals, p)
    return p, covariance, *(_report(found, errors) if in_full else ())
