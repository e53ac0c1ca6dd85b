"""Scattering the gradient of `min` and `max`: only the elements that won are worked on.

A cotangent that comes through such a reduction is zero outside the mask of the winners, and stays
so through masked products. It is computed at the mask's positions alone, and scattered where an op
needs it whole. Ties only make more positions, so they share the gradient as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.loops.parts import replace_nodes
from gradsmith.rewrite.passes.axis_sources import axes_behind, has_static_shapes
from gradsmith.rewrite.passes.building import (
    permuted,
    reshaped,
)
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import topological_order, users_of
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract, contract_by
from gradsmith.symbolic.ops.indexing import OPERAND, Key, add_at, index, index_axes_start, whole
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

_FEWEST_CANDIDATES = 16  # for each winner
_SMALLEST = 1 << 14  # elements of the mask
_LEAST_WORK = 3  # passes over the mask's size that must be saved
_DEEPEST = 40  # ops that are computed again at the positions

Axes = tuple[int | None, ...]  # for each axis of a mask, the axis of a node that runs along it
_VIEWS = (ops.broadcast, ops.transpose, ops.reshape)


class _Support(NamedTuple):
    """A node is zero wherever this mask is false."""

    mask: Node
    axes: Axes


def _is_mask_of_winners(node: Node) -> bool:
    if node.op is not ew.logical_not or node.operands[0].op not in (ew.less, ew.greater):
        return False
    bound = node.operands[0].operands[1]
    if bound.op is not ops.broadcast or bound.operands[0].op not in (reduce_max, reduce_min):
        return False
    size, winners = node.type.size, bound.operands[0].type.size
    return is_static(node.type.shape) and size >= max(_SMALLEST, _FEWEST_CANDIDATES * winners)


def _operand_axes(node: Node, axes: Axes) -> list[Axes] | None:
    """The axes of each operand that run along the mask, if the op keeps its positions apart."""
    columns: list[Sequence[int | None]] = []
    for axis in axes:
        behind = [None] * len(node.operands) if axis is None else axes_behind(node, axis)
        if behind is None:
            return None
        columns.append(behind)
    return list(zip(*columns, strict=True))


def _keeping_zeros(node: Node) -> Sequence[int]:
    """The operands whose zeros make zeros of the result, whatever the others hold."""
    if node.op in (ew.masked_multiply, contract):
        return [i for i, is_masked in enumerate(node.attrs.masks) if is_masked]
    if node.op is ew.where:
        return [i for i in (1, 2) if is_known_zero(node.operands[3 - i])]
    return [0] if node.op in (*_VIEWS, reduce_sum, ops.cast, ew.negative, ew.masked_divide) else []


def _support(node: Node, known: dict[Node, _Support]) -> _Support | None:
    if _is_mask_of_winners(node):
        return _Support(node, tuple(range(node.type.ndim)))
    if known.keys().isdisjoint(node.operands) or not has_static_shapes(node):
        return None
    first, *others = map(known.get, node.operands)
    if node.op is ew.where and first and is_known_zero(node.operands[2]):
        return first
    if node.op is ew.accumulate and first and (second := others[0]):
        if first.axes != second.axes:
            return None
        masks = first.mask, second.mask
        return first if first == second else first._replace(mask=ew.logical_or.node(*masks))
    for i in _keeping_zeros(node):
        if found := known.get(node.operands[i]):
            behind = {own[i]: a for a in range(node.type.ndim) if (own := axes_behind(node, a))}
            if all(axis in behind for axis in found.axes):
                return found._replace(axes=tuple(behind[axis] for axis in found.axes))
    return None


def _real(axes: Axes) -> list[int]:
    return sorted(axis for axis in axes if axis is not None)


class _Positions:
    """Nodes at the true positions of one mask: an axis of positions, and then their other axes."""

    def __init__(self, mask: Node, supports: dict[Node, _Support]) -> None:
        self.mask, self.supports = mask, supports
        self.coordinates = [x._node for x in np.nonzero(Tensor(mask))]
        (self.count,) = self.coordinates[0].type.shape
        self.found: dict[tuple[Node, Axes], Node] = {}

    def _selection(self, shape: Sequence[int], axes: Axes) -> tuple[list[Node], Key, list[int]]:
        """The indices and key that select the positions, and the order that puts them first."""
        key = tuple(OPERAND if a in axes else entry for a, entry in enumerate(whole(tuple(shape))))
        at, rank = index_axes_start(key), 1 + len(shape) - len(_real(axes))
        indices = [self.coordinates[axes.index(axis)] for axis in _real(axes)]
        return indices, key, [at, *ops.without(range(rank), [at])]

    def of(self, node: Node, axes: Axes, depth: int = _DEEPEST) -> Node:
        if (node, axes) not in self.found:
            self.found[node, axes] = part = self._of(node, axes, depth)
            part.origin = part.origin or node.origin
        return self.found[node, axes]

    def _of(self, node: Node, axes: Axes, depth: int) -> Node:
        shape = (self.count, *ops.without(node.type.shape, _real(axes)))
        if is_known_zero(node):
            return known_zeros.node(type=node.type.with_shape(shape))
        if (value := fill_value(node)) is not None:
            return filled_node(value, shape, node.type.dtype)
        if node is self.mask and axes == tuple(range(len(axes))):
            return filled_node(True, shape, bool)
        if not _real(axes):
            return ops.broadcast.node(node, axes=(0,), shape=shape)
        # A sum or a comparison that is computed again might not agree with the first.
        is_exact = isinstance(node.op, ew.Elementwise) and node.type.dtype.kind == "f"
        is_wide = None not in axes and (is_exact or node in self.supports)
        inner = _operand_axes(node, axes) if node.op in _VIEWS or is_wide else None
        if inner is None or not depth or _is_mask_of_winners(node):
            indices, key, order = self._selection(node.type.shape, axes)
            return permuted(index.node(node, *indices, key=key), order)
        parts = [self.of(x, own, depth - 1) for x, own in zip(node.operands, inner, strict=True)]
        return _applied(node, axes, inner, parts, shape)

    def scattered(self, values: Node, like: Node, axes: Axes) -> Node:
        if not _real(axes):
            return reduce_sum.node(values, axes=(0,))
        indices, key, order = self._selection(like.type.shape, axes)
        blank = known_zeros.node(type=like.type)
        return add_at.node(blank, permuted(values, ops.inverse(order)), *indices, key=key)


def _renumbered(chosen: Sequence[int], rank: int, axes: Axes) -> tuple[int, ...]:
    """Where those of the `chosen` axes that do not run along the mask are, at its positions."""
    others = ops.without(range(rank), _real(axes))
    return tuple(1 + others.index(axis) for axis in chosen if axis in others)


def _applied(
    node: Node, axes: Axes, inner: Sequence[Axes], parts: Sequence[Node], shape: Sequence[int]
) -> Node:
    """The op of `node` on its operands at the positions."""
    op, attrs = node.op, node.attrs
    if op is ops.reshape:
        return reshaped(parts[0], shape)
    if op is ops.broadcast:
        new = _renumbered(attrs.axes, node.type.ndim, axes)
        return op.node(parts[0], axes=new, shape=shape) if new else parts[0]
    if op in (ops.transpose, reduce_sum):
        chosen = _renumbered(attrs.axes, node.operands[0].type.ndim, inner[0])
        if op is reduce_sum:
            return op.node(parts[0], axes=chosen)
        return permuted(parts[0], (0, *chosen))
    if op is contract:
        pairs = zip(attrs.subscripts, (*inner, axes), strict=True)
        left, right, out = (("position", *ops.without(x, _real(own))) for x, own in pairs)
        a, b = map(Tensor, parts)
        return contract_by(a, left, b, right, out, attrs.masks)._node
    return parts[1] if op is ew.where and fill_value(parts[0]) else op.node(*parts, **dict(attrs))


def _rebuilt(node: Node, supports: dict[Node, _Support], positions: _Positions) -> Node:
    """A node with a support, or the sum of one along its mask, as a scatter."""
    if node in supports:
        axes = supports[node].axes
        return positions.scattered(positions.of(node, axes), node, axes)
    (terms,), summed = node.operands, node.attrs.axes
    axes = supports[terms].axes
    values = positions.of(terms, axes)
    if others := _renumbered(summed, terms.type.ndim, axes):
        values = reduce_sum.node(values, axes=others)
    kept = ops.without(range(terms.type.ndim), summed)
    remaining = tuple(kept.index(axis) if axis in kept else None for axis in axes)
    return positions.scattered(values, node, remaining)


def scatter_extremes(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with the cotangents of large minima and maxima computed at their winners alone."""
    order = topological_order(outputs)
    supports: dict[Node, _Support] = {}
    for node in order:
        if found := _support(node, supports):
            supports[node] = found
    values = {node: found for node, found in supports.items() if node.type.dtype.kind == "f"}
    work = sum(x.type.size / values[x].mask.type.size for x in values if x.op not in _VIEWS)
    if not values or work < _LEAST_WORK * sum(map(_is_mask_of_winners, supports)):
        return list(outputs)
    users = users_of(order)
    ends = {node: values[node].mask for node in outputs if node in values}
    for node, (mask, _) in values.items():
        for user in users[node]:
            if user not in values:
                ends[user if user.op is reduce_sum else node] = mask
    with Scope(isolated=True):
        positions = {mask: _Positions(mask, values) for mask in dict.fromkeys(ends.values())}
        changes = {node: _rebuilt(node, values, positions[mask]) for node, mask in ends.items()}
    return replace_nodes(outputs, changes)
