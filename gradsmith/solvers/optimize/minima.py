"""`minimize` and `minimize_scalar`."""

from __future__ import annotations

from typing import Any

import numpy as np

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
from gradsmith.solvers.optimize.constraints import as_dicts
from gradsmith.solvers.optimize.stationary import Limits, minimum_of
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import FLOAT, INT
from gradsmith.symbolic.ops.shape import broadcast_to
from gradsmith.symbolic.tracer.tensor import Tensor

_HEED_CONSTRAINTS = ("slsqp", "cobyla", "cobyqa", "trust-constr")
_HEED_BOUNDS = ("nelder-mead", "powell", "l-bfgs-b", "tnc", *_HEED_CONSTRAINTS)
_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")


def _method(name: str, given: Arguments, default: str) -> str:
    method = given.get("method") or default
    if not isinstance(method, str):
        raise TraceError(f"{name} cannot take a method of your own in a traced function; name one")
    return method.lower()


def _limits(name: str, bounds: Any, start: Tensor) -> Limits:
    if hasattr(bounds, "lb"):
        if np.any(bounds.keep_feasible):
            raise TraceError(f"{name} cannot take `keep_feasible` in a traced function")
        low, high = bounds.lb, bounds.ub
    elif isinstance(bounds, Tensor | np.ndarray) and bounds.dtype != object:
        low, high = bounds[:, 0], bounds[:, 1]
    else:
        pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
        low, high = map(list, zip(*pairs, strict=True))
    shape = start._type.shape
    return broadcast_to(in_double(low), shape), broadcast_to(in_double(high), shape)


def _objective(
    function: object, start: Tensor, args: tuple[object, ...], *, pair: bool
) -> Callback:
    if not pair:
        return numeric_callback(function, [start._type], args, as_scalars=True)

    def value_and_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = call_user(function, x, *args)
        return in_double(value).reshape(()), in_double(gradient)

    return Callback.traced(value_and_gradient, start._type)


@overloads_solver("scipy.optimize.minimize")
def minimize(name: str, given: Arguments) -> object:
    refuse_options(name, given, "callback")
    args, start = extra_arguments(given), np.atleast_1d(in_double(given.pop("x0")))
    if start.ndim != 1:
        raise ValueError("'x0' must only have one dimension.")
    kind, limits = start._type, None
    given["constraints"] = constraints = as_dicts(given.get("constraints") or (), kind)
    default = "slsqp" if constraints else "bfgs" if given.get("bounds") is None else "l-bfgs-b"
    method = _method(name, given, default)
    if given.get("bounds") is not None:
        limits = _limits(name, given["bounds"], start)
        given["bounds"] = np.stack(limits, axis=1)
    f = _objective(given.pop("fun"), start, args, pair=given.get("jac") is True)
    trace_helpers(given, ["jac", "hess"], [kind], args)
    trace_helpers(given, ["hessp"], [kind, kind], args)
    fields = {"x": kind, **OUTCOME, "nit": INT}
    if method not in _WITHOUT_GRADIENT:
        fields |= {"grad" if method == "trust-constr" else "jac": kind, "njev": INT}
    if method == "bfgs":
        fields["hess_inv"] = kind.with_shape((kind.size, kind.size))
    parts = named(call_solver(name, (f, start), given, under(fields)))
    limits = limits if method in _HEED_BOUNDS else None  # the others warn, and ignore them
    heeded = constraints if method in _HEED_CONSTRAINTS else ()
    x = minimum_of(name, f.first(), parts, given, limits, heeded)
    return result_object(parts | {"x": x, "fun": f.first()(x)})


@overloads_solver("scipy.optimize.minimize_scalar")
def minimize_scalar(name: str, given: Arguments) -> object:
    f = numeric_callback(given.pop("fun"), [FLOAT], extra_arguments(given), as_scalars=True)
    fields, limits = {"x": FLOAT, **OUTCOME, "nit": INT}, None
    _method(name, given, "brent")
    if given.get("bounds") is None:
        del fields["status"]
    else:
        low, high = map(in_double, given["bounds"])
        limits = low, high
    parts = named(call_solver(name, (f,), given, under(fields)))
    x = minimum_of(name, f, parts, given, limits)
    return result_object(parts | {"x": x, "fun": f(x)})
