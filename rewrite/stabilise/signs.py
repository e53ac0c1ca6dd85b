"""What the form of an expression says about its sign."""

from __future__ import annotations

from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import relu, shifted, sigmoid, softplus
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_sum
from gradsmith.symbolic.ops.solving import norm_root

_NEVER_NEGATIVE = (
    *(ew.square, uf.absolute, uf.sqrt, uf.exp, uf.hypot),
    *(norm_root, sigmoid, softplus, relu),
)
_DEEPEST = 6


def sign_of(node: Node, depth: int = _DEEPEST) -> int:
    """1 if no element can be negative, -1 if none can be positive, and 0 if that is not plain."""
    op, operands = node.op, node.operands
    if (fill := fill_value(node)) is not None:
        return 0 if node.type.dtype.kind == "c" else 1 if fill >= 0 else -1
    if op in _NEVER_NEGATIVE or (op is ew.multiply and operands[0] is operands[1]):
        return 1
    if not depth:
        return 0
    if op.moves >= Moves.VIEW or op in (reduce_sum, uf.reciprocal, ew.negative):
        return sign_of(operands[0], depth - 1) * (-1 if op is ew.negative else 1)
    if op is ew.minimum and any(fill_value(x) == 0 for x in operands):
        return -1
    if op not in (ew.multiply, ew.divide, ew.add):
        return 0
    first, second = (sign_of(x, depth - 1) for x in operands)
    return first * (first == second) if op is ew.add else first * second


def _viewed(node: Node) -> Node:
    while node.op.moves >= Moves.VIEW:
        node = node.operands[0]
    return node


def is_shifted(exponent: Node) -> bool:
    """Whether the exponent was brought into range, by the user or by an analysis."""
    if exponent.op is ew.subtract:
        top = _viewed(exponent.operands[1])
        return top.op is reduce_max and _viewed(top.operands[0]) is _viewed(exponent.operands[0])
    if exponent.op is ew.where:  # the choice of x or -x, as in the decomposition of `tail`
        _, first, second = exponent.operands
        return first.op is ew.negative and first.operands[0] is second
    return exponent.op is shifted


def may_overflow(exponent: Node) -> bool:
    return not is_shifted(exponent) and sign_of(exponent) >= 0
