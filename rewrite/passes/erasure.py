"""Erasing labels, `stop_gradient` and custom VJPs, once no derivative remains to be taken."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import rebuild, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ops.control import custom_vjp
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import identity


def erase(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` without all that only matters to derivatives."""
    outputs = in_bodies(outputs, erase)
    moved: dict[Node, Node] = {}
    for node in topological_order(outputs):
        plain = rebuild(node, moved, label=0)
        if plain.op in (identity, stop_gradient):
            plain = plain.operands[0]
        elif plain.op is custom_vjp:
            plain = pack.node(*plain.attrs.body.inline(plain.operands))
        moved[node] = fold(plain)
    return [moved[node] for node in outputs]
