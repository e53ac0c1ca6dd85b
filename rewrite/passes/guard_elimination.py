"""Dropping the guards for discarded values that cannot matter.

A masked product makes zero times NaN or infinity zero. It is a plain product if the masked operand
is never zero, or if the other one is always finite.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.leaves import constant, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import assign_out_


def _sources(node: Node) -> Sequence[Node]:
    """The operands among whose elements are all those of `node`, but for sign; else none."""
    if node.op.moves >= Moves.VIEW or node.op is ew.negative:
        return node.operands[:1]
    if node.op is ew.where:
        return node.operands[1:]
    if node.op is assign_out_:
        return node.operands[:2]
    return node.operands if node.op in (ops.concatenate, ew.maximum, ew.minimum) else ()


class _Facts:
    """Which nodes have only finite elements, and which of those have no zero."""

    def __init__(self) -> None:
        self.finite: set[Node] = set()
        self.nonzero: set[Node] = set()

    def _note_value(self, node: Node) -> None:
        value = node.attrs.value.array
        if np.isfinite(value).all():
            self.finite.add(node)
            if np.all(value):
                self.nonzero.add(node)

    def note(self, node: Node) -> None:
        if not isinstance(node.type, TensorType):
            return
        if sources := _sources(node):
            for facts in (self.finite, self.nonzero):
                if facts.issuperset(sources):
                    facts.add(node)
        elif node.op is ops.cast and np.can_cast(node.operands[0].type.dtype, node.type.dtype):
            if node.operands[0] in self.finite or node.operands[0].type.dtype.kind in "biu":
                self.finite.add(node)
        elif node.op is constant:
            self._note_value(node)
        elif node.op is known_zeros:
            self.finite.add(node)

    def unguarded(self, node: Node) -> Node:
        if node.op is ew.masked_divide:
            is_plain = not self.nonzero.isdisjoint(node.operands)
            return ew.divide.node(*node.operands) if is_plain else node
        if node.op not in (ew.masked_multiply, contract) or not any(node.attrs.masks):
            return node
        masks = tuple(
            is_masked and x not in self.nonzero and other not in self.finite
            for is_masked, x, other in zip(
                node.attrs.masks, node.operands, node.operands[::-1], strict=True
            )
        )
        if node.op is ew.masked_multiply and not any(masks):
            return ew.multiply.node(*node.operands)
        return node.op.node(*node.operands, **dict(node.attrs.replace(masks=masks)))


def drop_needless_guards(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, of which no derivative will be taken, with plain products where those will do."""
    facts = _Facts()

    def visit(node: Node) -> Node:
        facts.note(node)
        return facts.unguarded(node)

    return transform(in_bodies(outputs, drop_needless_guards), visit)
