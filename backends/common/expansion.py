"""Elementwise ops in terms of others, for a back end that has no code of its own for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import map_bodies, topological_order, transform
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

HasCode = Callable[[Node], bool]


def expansion_of(node: Node, has_code: HasCode) -> Node:
    """`node` by its op's expansion, and so on down; itself if it has code or no expansion."""
    op = node.op
    if not isinstance(op, Elementwise) or op.expansion is None or has_code(node):
        return node
    is_on_floats = all(x.type.dtype.char in "fd" for x in node.operands)
    if op.kernel is not op.expansion and not is_on_floats:  # only there must the two agree
        return node
    with Scope(isolated=True):
        value = op.expansion(*map(Tensor, node.operands), **dict(node.attrs))
        result = broadcast_to(cast_to(value, node.type.dtype), node.type.shape)._node

    def expand(part: Node) -> Node:
        part.origin = part.origin or node.origin
        return expansion_of(part, has_code)

    return transform([result], expand, _given(node))[0]


def _given(node: Node) -> dict[Node, Node]:
    return {x: x for x in (*node.operands, *definers_in(node.type))}


def computed_parts(node: Node, has_code: HasCode) -> list[Node]:
    """The nodes that the back end computes for `node`, whose costs add up to its own."""
    result = expansion_of(node, has_code)
    if result is node:
        return [node]
    given = _given(node)
    return [part for part in topological_order([result], given) if part not in given]


def with_expansions(outputs: Sequence[Node], has_code: HasCode) -> list[Node]:
    """`outputs` with `expansion_of` each node, in the bodies of branches and loops too."""

    def change(node: Node) -> Node:
        node = map_bodies(node, lambda x: x.with_outputs(with_expansions(x.outputs, has_code)))
        return expansion_of(node, has_code)

    return transform(outputs, change)
