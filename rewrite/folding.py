"""Simplifications that need no search: folding constants and zeros, and erasing annotations."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import rebuild, topological_order, transform
from gradsmith.symbolic.ir.interpreter import quiet_value
from gradsmith.symbolic.ir.leaves import (
    constant,
    constant_node,
    fill_value,
    filled_node,
    known_zeros,
)
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import pack, unpacked
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import custom_vjp
from gradsmith.symbolic.ops.indexing import add_at
from gradsmith.symbolic.ops.recheck_marks import MARKS
from gradsmith.symbolic.ops.shape import arange, stop_gradient
from gradsmith.symbolic.tracer.tensor import identity

# A larger constant stays as the code that makes it, which reads better than its digits.
_LARGEST_LITERAL = 32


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
    if any(all(zero[part]) for part in op.linear_in):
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
    if node.op in MARKS:
        return node
    if any(operand.op not in (constant, arange) for operand in node.operands):
        return node
    fills = [fill_value(operand) for operand in node.operands]
    uniform = all(fill is not None for fill in fills)
    if uniform and Moves.VIEW <= node.op.moves < Moves.IDENTITY and len(fills) == 1:
        return filled_node(fills[0], *node.type)
    if uniform and node.op.is_elementwise:
        scalar = node.op.node(*map(constant_node, fills), **dict(node.attrs))
        value = quiet_value(scalar) if scalar.is_constant else None
        return node if value is None else filled_node(value, *node.type)
    if node.is_constant and node.type.size <= _LARGEST_LITERAL:
        value = quiet_value(node)
        return node if value is None else constant_node(value)
    return node


def fold_constants(outputs: Sequence[Node]) -> list[Node]:
    return transform(outputs, fold)


def erase(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` without labels, marks, `stop_gradient` and custom VJPs, which serve derivatives."""
    outputs = in_bodies(outputs, erase)
    moved: dict[Node, Node] = {}
    for node in topological_order(outputs):
        plain = rebuild(node, moved, label=0)
        if plain.op in (identity, stop_gradient, *MARKS):
            plain = plain.operands[0]
        elif plain.op is custom_vjp:
            plain = pack.node(*plain.attrs.body.inline(plain.operands))
        moved[node] = fold(plain)
    return [moved[node] for node in outputs]
