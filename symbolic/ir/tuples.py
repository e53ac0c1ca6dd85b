"""Nodes with several results: `get` picks one, and a composite decomposes into a `pack`."""

from __future__ import annotations

from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import TupleType

get = Op("get", lambda kind, *, item: kind.items[item], lambda xs, *, item: xs[item], cost="free")
pack = Op("pack", lambda *items: TupleType(items), lambda *items: items, cost="free")


def results_of(node: Node) -> list[Node]:
    """A node for each result of `node`, which is itself if its type is not a tuple."""
    if isinstance(node.type, TupleType):
        return [get.node(node, item=i) for i in range(len(node.type.items))]
    return [node]


def unpacked(node: Node) -> Node:
    """The item itself where `node` picks one from a `pack`; else `node`."""
    if node.op is get and node.operands[0].op is pack:
        return node.operands[0].operands[node.attrs.item]
    return node
