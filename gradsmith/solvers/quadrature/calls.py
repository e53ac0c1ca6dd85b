"""`quad` and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.capture import call_traced
from gradsmith.capture.runtime.failures import require_or_raise
from gradsmith.rewrite.loops.parts import depending_on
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
from gradsmith.solvers.quadrature.integral import Scheme, integral_of
from gradsmith.solvers.quadrature.switches import piece_label
from gradsmith.solvers.results import TEXT, RunTimeText
from gradsmith.solvers.samples import with_sample
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, INT, Function, TensorType
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import cast_to, stop_gradient
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor

_QUAD = "scipy.integrate.quad"
_MAY_BE_SINGULAR = ("sqrt", "cbrt", "power", "constant_power", "log", "divide", "reciprocal")


def _scheme(given: Arguments, *defaults: float) -> Scheme:
    names = "epsabs", "epsrel", "limit"
    settings = [in_double(given.get(name, x)) for name, x in zip(names, defaults, strict=True)]
    points = np.zeros(0) if given.get("points") is None else given["points"]
    wvar = in_double(given["wvar"] if given.get("weight") else 0.0)
    low, high = given["a"], given["b"] = [in_double(given[end]).reshape(()) for end in "ab"]
    return Scheme(low, high, wvar, np.stack(settings), in_double(points).ravel())


def _is_scalar(node: Node) -> bool:
    return isinstance(node.type, TensorType) and not node.type.shape


def _shared_scalars(f: Callback, limits: Sequence[Node]) -> list[Node]:
    """The nearest scalars from which both a limit and the integrand are computed."""
    others = {node for node in topological_order(limits) if _is_scalar(node) and not node.stopped}
    shared = [node for node in topological_order(f.closed, stop=others) if node in others]
    between = topological_order([*f.closed, *limits], stop=shared)
    is_cheap = all(map(_is_scalar, depending_on(between, shared)))
    return shared if is_cheap else []


def _on_fixed_range(f: Callback, scheme: Scheme) -> tuple[Callback, Scheme]:
    """The same integral from 0 to 1, if a singularity may move along with a limit.

    At a pendulum's turning point, each term of Leibniz's rule is infinite but their sum is not.
    """
    (x,), (low, high) = f.arguments, scheme[:2]
    inside = depending_on(topological_order(f.results, stop=f.closed), [x])
    if scheme.points._type.size != 0 or not any(n.op.name in _MAY_BE_SINGULAR for n in inside):
        return f, scheme
    shared = _shared_scalars(f, [low._node, high._node])
    if not shared or piece_label(f.body().outputs, f.body().parameters[-1:]):
        return f, scheme
    has_low, has_high = np.isfinite(low), np.isfinite(high)  # an infinite range is only shifted
    start = np.where(has_low, low, np.where(has_high, high, 0))
    width = np.where(has_low & has_high, high - start, 1)
    scaled = Callback.traced(lambda t: f(start + width * t) * width, FLOAT)
    closed = Callback.of([*scaled.arguments, *shared], scaled.results).closed
    limits = {
        "low": stop_gradient(np.where(has_low, 0, low)),
        "high": stop_gradient(np.where(has_high, has_low * 1.0, high)),
    }
    closed = list(dict.fromkeys([*closed, *shared]))
    return Callback(scaled.arguments, scaled.results, closed), scheme._replace(**limits)


def _algebraic_weight(x: Tensor, scheme: Scheme, weight: str) -> Tensor:
    left, right = x - scheme.low, scheme.high - x
    product = left ** scheme.wvar[0] * right ** scheme.wvar[1]
    product = product * np.log(left) if weight in ("alg-loga", "alg-log") else product
    return product * np.log(right) if weight in ("alg-logb", "alg-log") else product


def _differentiable(value: Tensor, f: Callback, scheme: Scheme, weight: str | None) -> Tensor:
    """The integral, in a form whose weight stays where it is when the parameters change."""
    given, old = f, scheme
    if weight == "cauchy":
        f = Callback.traced(lambda u: given(u + old.wvar), FLOAT)
        limits = {"low": old.low - old.wvar, "high": old.high - old.wvar}
        scheme = old._replace(**limits, wvar=as_tensor(0.0))
    elif weight and weight.startswith("alg") and not all(x.stop_gradient for x in old[:3]):
        name, weight = weight, None
        f = Callback.traced(lambda x: given(x) * _algebraic_weight(x, old, name), FLOAT)
    if weight is None:
        f, scheme = _on_fixed_range(f, scheme)
    result = integral_of(value, f, scheme, weight)
    return with_sample(result, f.body(), lambda: f(_somewhere_inside(scheme, result)))


def _somewhere_inside(scheme: Scheme, result: Tensor) -> Tensor:
    """An ordinary place in the range. Like the result, it has no wide form."""
    low, high = (np.where(scheme.low < scheme.high, *x) for x in (scheme[:2], scheme[1::-1]))
    start = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 1) - 1)
    length = np.where(np.isfinite(high), high, start + 1) - start
    x = start + length / np.e
    return with_value(x, x + 0 * np.sum(np.where(np.isfinite(result), result, 0)).real)


def _quad(f: Callback, given: Arguments) -> tuple[Any, ...]:
    scheme, is_complex = _scheme(given, 1.49e-8, 1.49e-8, 50), given.get("complex_func")
    if f.result_type.dtype.kind == "c" and not is_complex:
        raise TypeError("the integrand is complex; pass complex_func=True")
    kind = FLOAT.with_dtype(complex if is_complex else float)
    fields: dict[Path, TensorType] = {(0,): kind, (1,): kind}
    if given.get("full_output"):
        if is_complex:
            raise TraceError("quad cannot give the full output of a complex integral when traced")
        fields |= {(2, "neval"): INT, (2, "last"): INT, (3,): TEXT}
    found = call_solver(_QUAD, (f, given.pop("a"), given.pop("b")), given, fields)
    value = _differentiable(found[0,], f, scheme, given.get("weight"))
    results: list[object] = [Tensor(x._node, Form.PYTHON) for x in (value, found[1,])]
    if given.get("full_output"):
        results.append({name: found[2, name] for name in ("neval", "last")})
        if found[3,][0] != 0:  # the tuple is longer after a failure, so this is a path to follow
            results.append(RunTimeText(found[3,], as_tensor(1)))
    return tuple(results)


@overloads_solver(_QUAD)
def quad(name: str, given: Arguments) -> tuple[Any, ...]:
    args = extra_arguments(given)
    return _quad(numeric_callback(given.pop("func"), [FLOAT], args, as_scalars=True), given)


@overloads_solver("scipy.integrate.quad_vec")
def quad_vec(name: str, given: Arguments) -> tuple[Tensor, Tensor]:
    if given.get("full_output") or given.get("workers", 1) != 1:
        raise TraceError(f"{name} takes neither `full_output` nor `workers` in a traced function")
    f = numeric_callback(given.pop("f"), [FLOAT], extra_arguments(given))
    scheme = _scheme(given, 1e-200, 1e-8, 10_000)
    fields: dict[Path, TensorType] = {(0,): f.result_type, (1,): FLOAT}
    found = call_solver(name, (f, given.pop("a"), given.pop("b")), given, fields)
    return _differentiable(found[0,], f, scheme, None), found[1,]


def _nested(
    function: object,
    ranges: Sequence[Function],
    options: Sequence[Function],
    rest: tuple[object, ...],
) -> tuple[Any, ...]:
    """Integrals inside each other, the last range outermost. Each may depend on those outside."""

    def inner(x: Tensor) -> Tensor:
        if len(ranges) == 1:
            return in_double(call_user(function, x, *rest)).reshape(())
        return _nested(function, ranges[:-1], options[:-1], (x, *rest))[0]

    low, high = ranges[-1](*rest)
    return _quad(Callback.traced(inner, FLOAT), {"a": low, "b": high, **options[-1](*rest)})


def _evaluated(value: object, *args: object) -> Any:
    return call_user(value, *args) if callable(value) else value


@overloads_solver("scipy.integrate.dblquad", "scipy.integrate.tplquad")
def iterated_quad(name: str, given: Arguments) -> tuple[Any, ...]:
    def between(low: object, high: object, outside: int) -> Function:
        return lambda *rest: [_evaluated(end, *rest[:outside][::-1]) for end in (low, high)]

    ends = [pair for pair in (("a", "b"), ("gfun", "hfun"), ("qfun", "rfun")) if pair[0] in given]
    ranges = [between(given.pop(low), given.pop(high), i) for i, (low, high) in enumerate(ends)]
    function, args = given.pop("func"), extra_arguments(given, any_sequence=True)
    return _nested(function, ranges[::-1], [lambda *_: given] * len(ranges), args)


@overloads_solver("scipy.integrate.nquad")
def nquad(name: str, given: Arguments) -> tuple[Any, ...]:
    if given.get("full_output"):
        raise TraceError(f"{name} cannot take `full_output` in a traced function")
    ranges, options = list(given["ranges"]), given.get("opts") or {}
    options = [options] * len(ranges) if isinstance(options, dict) else options

    def functions(values: Sequence[object]) -> list[Function]:
        return [lambda *rest, value=value: _evaluated(value, *rest) for value in values]

    args = tuple(given.get("args") or ())
    return _nested(given["func"], functions(ranges), functions(options), args)


@overloads_solver("scipy.integrate.fixed_quad")
def fixed_quad(name: str, given: Arguments) -> tuple[Tensor, None]:
    import scipy.special

    nodes, weights = map(as_tensor, scipy.special.roots_legendre(int(given.get("n", 5))))
    low, high = (cast_to(given[end], np.float64) for end in "ab")
    error = ValueError("Gaussian quadrature is only available for finite limits.")
    require_or_raise(~np.any(np.isinf(low) | np.isinf(high)), error)
    radius = (high - low) / 2
    heights = call_traced(given["func"], (low + radius * (nodes + 1), *given.get("args", ())), {})
    return radius * np.sum(weights * heights, axis=-1), None
