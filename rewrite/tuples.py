"""The tuple that a composite with several results decomposes into."""

from __future__ import annotations

from gradsmith.symbolic.node import Node, Op
from gradsmith.symbolic.tensor import get
from gradsmith.symbolic.types import TupleType

pack = Op("pack", lambda *items: TupleType(items), lambda *items: items)


def unpacked(node: Node) -> Node:
    """The item itself where `node` picks one from a `pack`; else `node`."""
    if node.op is get and node.operands[0].op is pack:
        return node.operands[0].operands[node.attrs.item]
    return node
