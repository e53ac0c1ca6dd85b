"""Following an axis of an op's result back to its operands."""

from __future__ import annotations

from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.reductions import Reduction


def has_static_shapes(node: Node) -> bool:
    kinds = [x.type for x in (node, *node.operands)]
    return all(isinstance(kind, TensorType) and is_static(kind.shape) for kind in kinds)


def axes_behind(node: Node, axis: int) -> list[int | None] | None:
    """For each operand, its axis that this one runs along; None if the op mixes the positions."""
    op = node.op
    if node.label or not (op.built_in and node.operands and has_static_shapes(node)):
        return None
    if op.is_elementwise or op is ops.stop_gradient:
        return [axis] * len(node.operands)
    if op is contract:
        *inputs, out = node.attrs.subscripts
        return [own.index(out[axis]) if out[axis] in own else None for own in inputs]
    if op is ops.transpose:
        return [node.attrs.axes[axis]]
    if op is ops.broadcast:
        old = ops.without(range(node.type.ndim), node.attrs.axes)
        return [old.index(axis) if axis in old else None]
    if isinstance(op, Reduction):
        return [ops.without(range(node.operands[0].type.ndim), node.attrs.axes)[axis]]
    if op is ops.reshape and node.type.shape[axis] != 1 and node.type.size:
        shape, before = node.type.shape, node.operands[0].type.shape
        place = shape[axis], ops.product(shape[:axis])
        return [a for a, n in enumerate(before) if (n, ops.product(before[:a])) == place] or None
    return None
