"""Ops that kernels compute by way of others."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.backends.common.expansion import expansion_of
from gradsmith.backends.native.planning.native_ops import (
    holds_native,
    is_gather,
    is_native,
    is_small_matrix,
    name_of,
)
from gradsmith.symbolic.ir.graph import map_bodies, rebuild, topological_order, transform, users_of
from gradsmith.symbolic.ir.leaves import filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import solving
from gradsmith.symbolic.ops.indexing import add_at
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.symbolic.ops.shape import arange, broadcast, cast, without

_EXTREMES = {"argmax": reduce_max, "argmin": reduce_min}
_ON_STACKS = ("stack_solve", "stack_inverse", "stack_slogdet")
_FEW_EDGES = 16


def expanded(outputs: Sequence[Node]) -> list[Node]:
    def change(node: Node) -> Node:
        name = name_of(node)
        if name in _EXTREMES and holds_native(node.operands[0].type):
            return _first_extreme(node)
        if name in _ON_STACKS and is_small_matrix(node.operands[0].tensor_type):
            return _by_factors(node)
        if name == "searchsorted" and holds_native(node.operands[0].type):
            (length,) = node.operands[0].type.shape
            return (
                _edges_passed(node)
                if isinstance(length, int) and 0 < length <= _FEW_EDGES
                else node
            )
        node = map_bodies(node, lambda body: body.with_outputs(expanded(body.outputs)))
        return expansion_of(node, is_native)

    return _with_wide_sums_first(transform(outputs, change))


def _with_wide_sums_first(outputs: Sequence[Node]) -> list[Node]:
    """In a chain of additions to slices, those to most of the array fuse if no other is between."""
    order = topological_order(outputs)
    users = users_of(order)
    moved: dict[Node, Node] = {}
    is_link = {x: len(users[x]) == 1 and x not in outputs for x in order if x.op is add_at}
    for node in order:
        moved[node] = rebuilt = rebuild(node, moved)
        if node.op is add_at and is_gather(node):
            narrow, base = [], rebuilt.operands[0]
            while base.op is add_at and is_link.get(base) and not is_gather(base):
                narrow.append(base)
                base = base.operands[0]
            for link in [rebuilt, *reversed(narrow)] if narrow else ():
                base = add_at.node(base, *link.operands[1:], **dict(link.attrs))
                base.origin, is_link[base] = base.origin or link.origin, True
                moved[node] = base
        if node.op is add_at:
            is_link[moved[node]] = is_link[node]
    return [moved[node] for node in outputs]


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


def _by_factors(node: Node) -> Node:
    """A kernel's loop over a stack has no overhead, so it can share one factorisation."""
    both = solving.factorise.node(node.operands[0], may_use_cholesky=True)
    factors, pivots = (get.node(both, item=item) for item in range(2))
    if node.op is solving.stack_slogdet:
        return solving.factored_slogdet.node(factors, pivots)
    if node.op is solving.stack_inverse:
        inverse = solving.factored_inverse.node(factors, pivots)
        return solving.unless_singular.node(inverse, factors) if node.attrs.checked else inverse
    operands = solving.unless_singular.node(factors), pivots, node.operands[1]
    return solving.factored_solve.node(*operands, transposed=node.attrs.transposed)


def _edges_passed(node: Node) -> Node:
    """A search as a count of comparisons, which vectorises. NaN comes after all numbers."""
    edges, x = node.operands
    shape = (*edges.type.shape, *x.type.shape)
    edges = (
        broadcast.node(edges, axes=tuple(range(1, len(shape))), shape=shape)
        if x.type.shape
        else edges
    )
    x = broadcast.node(x, axes=(0,), shape=shape)
    first, second = (edges, x) if node.attrs.side == "left" else (x, edges)
    only_second_is_nan = ew.logical_and.node(
        ew.not_equal.node(second, second), ew.equal.node(first, first)
    )
    precedes = ew.logical_or.node(ew.less.node(first, second), only_second_is_nan)
    passed = precedes if node.attrs.side == "left" else ew.logical_not.node(precedes)
    return reduce_sum.node(cast.node(passed, dtype=node.type.dtype), axes=(0,))
