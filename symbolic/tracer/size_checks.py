"""Checks on sizes, which run even where only a shape or a gradient is used."""

from __future__ import annotations

from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.leaves import node_of
from gradsmith.symbolic.ops.control import Failure, check
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import Tensor


def require_equal_sizes(have: Shape, wanted: Shape, message: str, error: type[Exception]) -> None:
    """Raise `error(message.format(have, wanted))` at run time unless the two are equal.

    The rest of the trace takes them for equal, so the check joins the chain that is never dropped.
    """
    if (scope := _checking_scope()) is None:
        return
    failure = Failure(error, message.format(_template(have), _template(wanted)))
    shown = [_as_tensor(dim) for dim in (*have, *wanted) if type(dim) is not int]
    for one, other in zip(have, wanted, strict=True):
        if one != other:
            _chain(scope, _as_tensor(one) == _as_tensor(other), failure, shown)


def require_in_bounds(position: Tensor, axis: int, size: Dim) -> None:
    """Raise NumPy's `IndexError` at run time unless `position` is on an axis of this size."""
    if (scope := _checking_scope()) is None:
        return
    length = _as_tensor(size)
    failure = Failure(IndexError, f"index {{}} is out of bounds for axis {axis} with size {{}}")
    _chain(scope, (-length <= position) & (position < length), failure, [position, length])


def _checking_scope() -> Scope | None:
    scope = current_scope()
    return scope if scope is not None and scope.checks_sizes else None


def _chain(scope: Scope, holds: Tensor, failure: Failure, shown: list[Tensor]) -> None:
    effects = check(Tensor(scope.effects.read()), holds, *shown, failure=failure)
    scope.effects.write(effects._node)


def _as_tensor(dim: Dim) -> Tensor:
    return Tensor(node_of(dim))


def _template(shape: Shape) -> str:
    dims = [str(dim) if type(dim) is int else "{}" for dim in shape]
    return f"({', '.join(dims)}{',' * (len(dims) == 1)})"
