"""Simplifications that need no search: constants are computed and known zeros are dropped."""

from __future__ import annotations

from gradsmith.symbolic.ir.interpreter import quiet_value
from gradsmith.symbolic.ir.leaves import (
    constant,
    constant_node,
    fill_value,
    filled_node,
    known_zeros,
)
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import unpacked
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import (
    broadcast,
    cast,
    concatenate,
    diagonal,
    embed_diagonal,
    reshape,
    transpose,
)

# A larger constant stays as the code that makes it, which reads better than its digits.
_LARGEST_LITERAL = 32

_MOVES = (broadcast, reshape, transpose, diagonal, index)
_LINEAR_IN_FIRST = (*_MOVES, embed_diagonal, reduce_sum, cast, ew.negative, ew.real, ew.conjugate)
_PRODUCTS = (ew.multiply, ew.masked_multiply, contract)


def is_known_zero(node: Node) -> bool:
    return node.op is known_zeros


def drop_zeros(node: Node) -> Node:
    """`node` without the arithmetic that a known zero among its operands makes needless."""
    # A masked operand's zeros win too, however they came about.
    masks = (True, False) if node.op is ew.masked_divide else getattr(node.attrs, "masks", ())
    zero = [
        operand.op is known_zeros or (any(masks[i : i + 1]) and fill_value(operand) == 0)
        for i, operand in enumerate(node.operands)
    ]
    if not any(zero):
        return node
    op = node.op
    if (
        op in _PRODUCTS
        or (zero[0] and op in (*_LINEAR_IN_FIRST, ew.divide, ew.masked_divide))
        or (all(zero) and op is concatenate)
        or (op is ew.where and all(zero[1:]))
        or (op is assign_out_ and all(zero[:2]))
    ):
        return known_zeros.node(type=node.type)
    if op in (ew.add, ew.accumulate, ew.subtract, add_at) and zero[1]:
        return node.operands[0]
    if op in (ew.add, ew.accumulate):
        return node.operands[1]
    return ew.negative.node(node.operands[1]) if op is ew.subtract else node


def fold(node: Node) -> Node:
    """`node`, simplified if its operands are constants or known zeros."""
    node = drop_zeros(unpacked(node))
    if not (node.op.foldable and node.operands and isinstance(node.type, TensorType)):
        return node
    if any(operand.op is not constant for operand in node.operands):
        return node
    fills = [fill_value(operand) for operand in node.operands]
    uniform = all(fill is not None for fill in fills)
    if uniform and node.op in _MOVES and len(fills) == 1:
        return filled_node(fills[0], *node.type)
    if uniform and (isinstance(node.op, ew.Elementwise) or node.op is cast):
        scalar = node.op.node(*map(constant_node, fills), **dict(node.attrs))
        value = quiet_value(scalar) if scalar.is_constant else None
        return node if value is None else filled_node(value, *node.type)
    if node.is_constant and node.type.size <= _LARGEST_LITERAL:
        value = quiet_value(node)
        return node if value is None else constant_node(value)
    return node
