"""Checks on sizes, which run even where only a shape or a gradient is used."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.leaves import constant_node, node_of
from gradsmith.symbolic.ops.control import Failure, check
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def add_check(scope: Scope, holds: Tensor, failure: Failure, shown: Sequence[object]) -> None:
    """Fail at run time unless `holds`. The check joins a chain that is never dropped."""
    if scope.root.before_op is not None:  # first, since it may add to the chain
        operands = [as_tensor(x)._node for x in (holds, *shown)]
        scope.root.before_op(check.node(constant_node(True), *operands, failure=failure))
    effects = check(Tensor(scope.effects.read()), holds, *shown, failure=failure)
    scope.effects.write(effects._node)


def require_equal_sizes(have: Shape, wanted: Shape, message: str, error: type[Exception]) -> None:
    """Raise `error(message.format(have, wanted))` at run time unless the two are equal."""
    scope = current_scope()
    if scope is not None and scope.checks_sizes:
        failure = Failure(error, message.format(_template(have), _template(wanted)))
        shown = [Tensor(node_of(dim)) for dim in (*have, *wanted) if type(dim) is not int]
        for one, other in zip(have, wanted, strict=True):
            if one != other:
                add_check(scope, Tensor(node_of(one)) == Tensor(node_of(other)), failure, shown)


def require_in_bounds(position: Tensor, axis: int, size: Dim) -> None:
    """Raise NumPy's `IndexError` at run time unless `position` is on an axis of this size."""
    scope = current_scope()
    if scope is not None and scope.checks_sizes:
        length = Tensor(node_of(size))
        failure = Failure(IndexError, f"index {{}} is out of bounds for axis {axis} with size {{}}")
        add_check(scope, (-length <= position) & (position < length), failure, [position, length])


def _template(shape: Shape) -> str:
    dims = [str(dim) if type(dim) is int else "{}" for dim in shape]
    return f"({dims[0]},)" if len(dims) == 1 else f"({', '.join(dims)})"
