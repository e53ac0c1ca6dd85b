"""Small steps from which the passes build graphs."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import carries_gradient
from gradsmith.symbolic.ops.indexing import index, whole
from gradsmith.symbolic.ops.sequences import cumsum
from gradsmith.symbolic.ops.shape import join, replaced, reshape, transpose
from gradsmith.symbolic.ops.stacking import pick
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor


def reshaped(node: Node, shape: Sequence[Dim]) -> Node:
    return node if node.type.shape == tuple(shape) else reshape.node(node, shape=tuple(shape))


def permuted(node: Node, axes: Sequence[int]) -> Node:
    return node if list(axes) == sorted(axes) else transpose.node(node, axes=tuple(axes))


def side_by_side(stack: Node, axis: int) -> Node:
    """The rows of a stack, concatenated along one of their own axes."""
    count, *shape = stack.type.shape
    axes = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
    return reshaped(permuted(stack, axes), replaced(shape, axis, count * shape[axis]))


def discarding(node: Node) -> Node:
    """`node`, with its cotangent marked as that of any part of an array is."""
    return index.node(node, key=whole(node.type.shape)) if carries_gradient(node.type) else node


def in_order_total(terms: Node) -> Node:
    """The sum along the first axis, term after term, as a user's chain of additions has it."""
    count, *shape = terms.type.shape
    return pick.node(cumsum.node(terms, axis=0), key=(count - 1, *whole(tuple(shape))))


def joined(parts: Sequence[Node], axis: int = 0) -> Node:
    with Scope(isolated=True):
        return join([Tensor(part) for part in parts], axis)._node
