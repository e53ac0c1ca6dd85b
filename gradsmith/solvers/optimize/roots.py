"""Roots of equations, and fixed points."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from gradsmith.solvers.callbacks import (
    Arguments,
    Callback,
    call_solver,
    extra_arguments,
    in_double,
    numeric_callback,
    overloads_solver,
)
from gradsmith.solvers.implicit import Wording, root_of
from gradsmith.solvers.optimize.arguments import (
    OUTCOME,
    Fields,
    named,
    refuse_options,
    relative_to,
    result_object,
    stated_tolerance,
    trace_helpers,
    under,
)
from gradsmith.solvers.optimize.stationary import best_fit
from gradsmith.solvers.results import TEXT, RunTimeText
from gradsmith.symbolic.ir.types import BOOL, FLOAT, INT, TensorType
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor

_SOLVED, _ALL_BUT_SOLVED = 1e-4, 1e-7  # the errors allowed if a solver reports success, or not
_UNSOLVED = (
    "is not a root, so its derivative is NaN: the solver did not converge, or stopped at a jump; "
    "test whether it succeeded, start nearer or allow more iterations"
)
_ROOT_RESULTS: Fields = {
    "iterations": INT, "function_calls": INT, "converged": BOOL, "flag": TEXT, "method": TEXT,
}  # fmt: skip
ArrayRoots = collections.namedtuple("ArrayRoots", ["root", "converged", "zero_der"])


def _root(
    name: str, residual: Callback, x: Tensor, given: Arguments, succeeded: Operand = True
) -> Tensor:
    rough = _SOLVED + 100 * stated_tolerance(given)
    tolerance = relative_to(x, np.where(succeeded, rough, _ALL_BUT_SOLVED))
    wording = Wording("Jacobian", f"the result of {name}", _UNSOLVED)
    return root_of(residual.first(), x, tolerance, wording)


def _root_results(root: Tensor, found: dict[Path, Tensor]) -> object:
    return result_object({"root": root} | named(found) | {"root": root}, "RootResults")


def _in_python(x: Tensor) -> Tensor:
    return Tensor(x._node, Form.PYTHON)


@overloads_solver(
    *[f"scipy.optimize.{name}" for name in ("brentq", "brenth", "ridder", "bisect", "toms748")]
)
def bracketed_root(name: str, given: Arguments) -> object:
    f = numeric_callback(given.pop("f"), [FLOAT], extra_arguments(given), as_scalars=True)
    arguments = f, given.pop("a"), given.pop("b")
    wants_all = given.get("full_output", False)
    if not wants_all and given.get("disp", True):  # then it raises unless it converges
        root = _root(name, f, call_solver(name, arguments, given, {(): FLOAT})[()], given)
        return _in_python(root)
    fields = {(0,): FLOAT, **under(_ROOT_RESULTS, 1)}
    found = call_solver(name, arguments, given | {"full_output": True}, fields)
    root = _in_python(_root(name, f, found[0,], given, found[1, "converged"]))
    return (root, _root_results(root, found)) if wants_all else root


def _from_start(
    function: object, start: Tensor, args: tuple[object, ...], **options: Any
) -> tuple[Callback, Tensor]:
    """The callback and the start, in the type and shape that the iteration soon takes."""
    f = numeric_callback(function, [start._type], args, **options)
    shape, dtype = f.result_type
    if dtype.kind == "c" and start.dtype.kind != "c":
        return _from_start(function, cast_to(start, dtype), args, **options)
    if len(shape) > start.ndim:
        return _from_start(function, broadcast_to(start, shape), args, **options)
    return f, start


@overloads_solver("scipy.optimize.newton")
def newton(name: str, given: Arguments) -> object:
    args = extra_arguments(given, any_sequence=True)
    f, start = _from_start(given.pop("func"), in_double(given.pop("x0")), args)
    trace_helpers(given, ["fprime", "fprime2"], [start._type], args)
    is_one = start._type.size == 1
    flags = start._type.with_dtype(bool)
    for_each: dict[Path, TensorType] = {(1,): flags, (2,): flags}
    fields = under(_ROOT_RESULTS, 1) if is_one else for_each
    options = given | {"full_output": True}
    found = call_solver(name, (f, start), options, {(0,): start._type, **fields})
    converged = found[(1, "converged") if is_one else (1,)]
    root = _root(name, f, found[0,], given, converged)
    if not given.get("full_output"):
        return root
    return (root, _root_results(root, found)) if is_one else ArrayRoots(root, converged, found[2,])


@overloads_solver("scipy.optimize.root_scalar")
def root_scalar(name: str, given: Arguments) -> object:
    args = extra_arguments(given)
    has_slope = any(given.get(x) and not callable(given[x]) for x in ("fprime", "fprime2"))
    start = in_double(0.0 if given.get("x0") is None else given["x0"]).reshape(())
    f, start = _from_start(given.pop("f"), start, args, gives_several=has_slope, as_scalars=True)
    if given.get("x0") is not None:
        given["x0"] = start
    trace_helpers(given, ["fprime", "fprime2"], [start._type], args, as_scalars=True)
    found = call_solver(name, (f,), given, under({"root": start._type, **_ROOT_RESULTS}))
    return _root_results(_root(name, f, found["root",], given, found["converged",]), found)


@overloads_solver("scipy.optimize.fixed_point")
def fixed_point(name: str, given: Arguments) -> Tensor:
    args = extra_arguments(given, any_sequence=True)
    f, start = _from_start(given.pop("func"), in_double(given.pop("x0")), args)
    x = call_solver(name, (f, start), given, {(): start._type})[()]
    return _root(name, Callback.traced(lambda x: f(x) - x, start._type), x, given)


def _hybrid_fields(unknowns: TensorType) -> Fields:
    n = unknowns.size
    square, triangle = unknowns.with_shape((n, n)), unknowns.with_shape((n * (n + 1) // 2,))
    return {"fjac": square, "r": triangle, "qtf": unknowns}


@overloads_solver("scipy.optimize.fsolve")
def fsolve(name: str, given: Arguments) -> object:
    args, start = extra_arguments(given), in_double(given.pop("x0")).ravel()
    kind = start._type
    f = numeric_callback(given.pop("func"), [kind], args)
    trace_helpers(given, ["fprime"], [kind], args)
    if not given.get("full_output"):  # then SciPy itself warns of a failure
        return _root(name, f, call_solver(name, (f, start), given, {(): kind})[()], given)
    counts = {"nfev": INT, "njev": INT} if given.get("fprime") else {"nfev": INT}
    fields = {(0,): kind, **under(counts | _hybrid_fields(kind), 1), (2,): INT, (3,): TEXT}
    found = call_solver(name, (f, start), given, fields)
    x, status = _root(name, f, found[0,], given, found[2,] == 1), found[2,]
    return x, named(found) | {"fvec": f(x).ravel()}, status, RunTimeText(found[3,], status)


@overloads_solver("scipy.optimize.root")
def root(name: str, given: Arguments) -> object:
    refuse_options(name, given, "callback")
    args, method = extra_arguments(given), given.get("method", "hybr").lower()
    is_minpack = method in ("hybr", "lm")
    start = in_double(given.pop("x0"))
    start = start.ravel() if is_minpack else start
    kind = start._type
    has_jacobian = bool(given.get("jac")) and not callable(given["jac"])
    f = numeric_callback(given.pop("fun"), [kind], args, gives_several=has_jacobian)
    trace_helpers(given, ["jac"], [kind], args)
    fields = {"x": kind, **OUTCOME}
    if method == "hybr":
        fields |= _hybrid_fields(kind)
    elif method == "lm":
        fields["cov_x"] = kind.with_shape((kind.size, kind.size))
    else:
        fields["nit"] = INT
    if is_minpack and given.get("jac"):
        fields["njev"] = INT
    parts = named(call_solver(name, (f, start), given, under(fields)))
    f = f.first()
    if method == "lm" and f.result_type.size != kind.size:
        x = best_fit(name, f, parts, given)
    else:
        x = _root(name, f, parts["x"], given, parts["success"])
    return result_object(parts | {"x": x, "fun": f(x).ravel(), "method": method})
