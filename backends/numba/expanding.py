"""Ops that kernels compute by way of others."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.backends.common.expansion import expansion_of
from gradsmith.backends.numba.support import holds_native, is_native, name_of
from gradsmith.symbolic.ir.graph import map_bodies, transform
from gradsmith.symbolic.ir.leaves import filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min
from gradsmith.symbolic.ops.shape import arange, broadcast, without

_EXTREMES = {"argmax": reduce_max, "argmin": reduce_min}


def expanded(outputs: Sequence[Node]) -> list[Node]:
    def change(node: Node) -> Node:
        if name_of(node) in _EXTREMES and holds_native(node.operands[0].type):
            return _first_extreme(node)
        node = map_bodies(node, lambda body: body.with_outputs(expanded(body.outputs)))
        return expansion_of(node, is_native)

    return transform(outputs, change)


def _first_extreme(node: Node) -> Node:
    """The least position that holds the extreme, or a NaN. Unlike a search, this vectorises."""
    (x,), axis = node.operands, node.attrs.axis
    shape = x.type.shape
    extreme = _EXTREMES[node.op.name].node(x, axes=(axis,))
    is_extreme = ew.equal.node(x, broadcast.node(extreme, axes=(axis,), shape=shape))
    is_found = ew.logical_or.node(is_extreme, ew.not_equal.node(x, x))
    others = without(range(len(shape)), [axis])
    positions = broadcast.node(arange.node(length=shape[axis]), axes=others, shape=shape)
    beyond = filled_node(2**63 - 1, shape, node.type.dtype)
    return reduce_min.node(ew.where.node(is_found, positions, beyond), axes=(axis,))
