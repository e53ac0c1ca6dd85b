"""Checks that sizes agree, which run even where only a shape or a gradient is used."""

from __future__ import annotations

from gradsmith.symbolic.dims import Dim, Shape
from gradsmith.symbolic.leaves import node_of
from gradsmith.symbolic.ops.control import Failure, check
from gradsmith.symbolic.scope import current_scope
from gradsmith.symbolic.tensor import Tensor


def require_equal_sizes(have: Shape, wanted: Shape, message: str, error: type[Exception]) -> None:
    """Raise `error(message.format(have, wanted))` at run time unless the two are equal.

    The rest of the trace takes them for equal, so the check joins the chain that is never dropped.
    """
    scope = current_scope()
    if scope is None or not scope.checks_sizes:
        return
    failure = Failure(error, message.format(_template(have), _template(wanted)))
    shown = [_as_tensor(dim) for dim in (*have, *wanted) if type(dim) is not int]
    for one, other in zip(have, wanted, strict=True):
        if one != other:
            holds = _as_tensor(one) == _as_tensor(other)
            effects = check(Tensor(scope.effects.read()), holds, *shown, failure=failure)
            scope.effects.write(effects._node)


def _as_tensor(dim: Dim) -> Tensor:
    return Tensor(node_of(dim))


def _template(shape: Shape) -> str:
    dims = [str(dim) if type(dim) is int else "{}" for dim in shape]
    return f"({', '.join(dims)}{',' * (len(dims) == 1)})"
