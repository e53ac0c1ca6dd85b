"""What the overloads of `scipy.optimize` share: reading arguments, and building results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.solvers.callbacks import Arguments, in_double, numeric_callback
from gradsmith.solvers.results import TEXT, RunTimeText
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import BOOL, INT, TensorType
from gradsmith.symbolic.ops.callbacks import Path
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

Fields = dict[str, TensorType]
OUTCOME: Fields = {"success": BOOL, "status": INT, "message": TEXT, "nfev": INT}


def trace_helpers(
    given: Arguments, names: Sequence[str], kinds: Sequence[TensorType], *args: Any, **options: Any
) -> None:
    """Make callbacks of the derivatives that the user gave. They only steer the search."""
    for name in names:
        if callable(given.get(name)):
            given[name] = numeric_callback(given[name], kinds, *args, **options)
        elif isinstance(given.get(name), str) and given[name] == "cs":
            given[name] = "3-point"  # a compiled callback takes no complex steps


def refuse_options(name: str, given: Arguments, *options: str) -> None:
    for option in options:
        if given.pop(option, None) is not None:
            raise TraceError(f"{name} cannot take `{option}` in a traced function; leave it out")


def stated_tolerance(given: Arguments) -> Tensor | float:
    """The sum of the tolerances that the user set, which say how rough a solution may be."""
    options = {**given, **(given.get("options") or {})}
    return sum(x for name, x in options.items() if name.endswith("tol") and x is not None)


def relative_to(x: Tensor, precision: Operand) -> Tensor:
    """An error that is this small beside the largest unknown, or beside a floor for those at 0."""
    return precision * ((np.max(np.abs(x), initial=0) if x.ndim else np.abs(x)) + 0.1)


def under(fields: Fields, *prefix: int) -> dict[Path, TensorType]:
    """The fields of a result object, as paths into a solver's answer."""
    return {(*prefix, name): kind for name, kind in fields.items()}


def named(found: Mapping[Path, Tensor]) -> dict[str, Any]:
    """Those parts of a solver's answer that have names."""
    parts: dict[str, Any] = {p[-1]: x for p, x in found.items() if p and isinstance(p[-1], str)}
    texts = [name for name, x in parts.items() if x._type == TEXT]
    if texts:
        succeeded = parts["success" if "success" in parts else "converged"]
        status = parts["status"] if "status" in parts else cast_to(~succeeded, np.int64)
        parts |= {name: RunTimeText(parts[name], status) for name in texts}
    return parts


def result_object(parts: Mapping[str, object], kind: str = "OptimizeResult") -> Any:
    import scipy.optimize

    result = dict.__new__(getattr(scipy.optimize, kind))
    result.update(parts)
    return result


@overloads("scipy.optimize.Bounds")
def traced_bounds(lb: Operand = -np.inf, ub: Operand = np.inf) -> object:
    import scipy.optimize

    bounds = object.__new__(scipy.optimize.Bounds)
    bounds.lb, bounds.ub = (x.copy() for x in np.broadcast_arrays(*map(_limits, (lb, ub))))
    bounds.keep_feasible = False
    return bounds


def _limits(value: Operand) -> Tensor:
    return np.atleast_1d(in_double(value))
