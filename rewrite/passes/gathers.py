"""Gathering early: where only a few rows of a result are read, only those are computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.rewrite.passes.axis_sources import axes_behind, has_static_shapes
from gradsmith.rewrite.passes.building import (
    discarding,
    reshaped,
)
from gradsmith.rewrite.passes.indices import has_static_key, indices_of
from gradsmith.symbolic.ir.graph import rebuild, topological_order
from gradsmith.symbolic.ir.leaves import fill_value, filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.indexing import OPERAND, index, whole

_LEAST_RATIO = 8  # of the rows that there are to those that are read
_SMALLEST = 2048  # elements of the array that is read
_MOST_COPIES = 4  # of one op, for different gathers


class _Rows(NamedTuple):
    positions: Node
    axis: int


def _rows_read(node: Node) -> _Rows | None:
    """What a gather along one axis reads of its operand."""
    if node.op is not index or node.label or len(indices_of(node)) != 1 or not has_static_key(node):
        return None
    array, positions = node.operands
    axis = node.attrs.key.index(OPERAND)
    is_plain = node.attrs.key == ops.replaced(whole(array.type.shape), axis, OPERAND)
    is_worth = array.type.size >= _SMALLEST and positions.type.size > 0
    return _Rows(positions, axis) if is_plain and is_worth else None


class _Gathering:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.order = topological_order(outputs)
        self.needed_whole = set(outputs)
        self.wanted: dict[Node, dict[_Rows, None]] = defaultdict(dict)
        self.partial: set[Node] = set()  # computed only in the rows that are wanted
        for node in reversed(self.order):
            if self._can_be_partial(node):
                self.partial.add(node)
                for rows in self.wanted[node]:
                    for operand, part in self._operands(node, rows):
                        self._want(operand, part)
            elif rows_read := _rows_read(node):
                self._want(node.operands[0], rows_read)
                self._want(node.operands[1], None)
            else:
                self.needed_whole.update(node.inputs)
        self.complete = set(self.order) - self.partial
        self.moved: dict[Node, Node] = {}
        self.parts: dict[tuple[Node, _Rows], Node] = {}
        self.checked: set[tuple[Node, _Rows | None]] = set()  # parts that still check positions

    def _want(self, node: Node, rows: _Rows | None) -> None:
        if rows is None:
            self.needed_whole.add(node)
        else:
            self.wanted[node][rows] = None

    def _can_be_partial(self, node: Node) -> bool:
        wanted = self.wanted.get(node, {})
        if node in self.needed_whole or not 0 < len(wanted) <= _MOST_COPIES:
            return False
        if node.op.name == "power" and node.type.dtype.kind in "iu":  # it may raise in any row
            return False
        if not has_static_shapes(node):
            return False
        share = sum(
            rows.positions.type.size / max(node.type.shape[rows.axis], 1) for rows in wanted
        )
        return share <= 1 / _LEAST_RATIO and all(axes_behind(node, rows.axis) for rows in wanted)

    def _operands(self, node: Node, rows: _Rows) -> list[tuple[Node, _Rows | None]]:
        axes = zip(node.operands, axes_behind(node, rows.axis) or (), strict=True)
        return [(x, None if axis is None else rows._replace(axis=axis)) for x, axis in axes]

    def _part(self, node: Node, rows: _Rows | None) -> Node:
        """These rows of a node, along one axis whatever the shape of their positions."""
        if rows is None:
            return self.moved[node]
        if node in self.partial:
            return self.parts[node, rows]
        count = rows.positions.type.size
        if (value := fill_value(node)) is not None:
            return filled_node(
                value, ops.replaced(node.type.shape, rows.axis, count), node.type.dtype
            )
        self.checked.add((node, rows))
        key = ops.replaced(whole(node.type.shape), rows.axis, OPERAND)
        return index.node(self.moved[node], reshaped(self.moved[rows.positions], [count]), key=key)

    def _compute_rows(self, node: Node, rows: _Rows) -> None:
        attrs, operands = node.attrs, self._operands(node, rows)
        if node.op in (ops.reshape, ops.broadcast):
            count = rows.positions.type.size
            attrs = attrs.replace(shape=ops.replaced(attrs.shape, rows.axis, count))
        part = node.op.node(*[self._part(*x) for x in operands], **dict(attrs))
        self.parts[node, rows] = part
        part.origin = part.origin or node.origin
        if not self.checked.isdisjoint(operands):
            self.checked.add((node, rows))

    def _compute_all_rows(self, array: Node, read: _Rows) -> None:
        for node in topological_order([array], stop=self.complete):
            for rows in self.wanted[node] if node in self.partial else ():
                if rows.positions is read.positions and (node, rows) not in self.parts:
                    self._compute_rows(node, rows)

    def run(self, outputs: Sequence[Node]) -> list[Node]:
        for node in self.order:
            self.moved[node] = rebuild(node, self.moved)
            rows = _rows_read(node)
            if rows and (array := node.operands[0]) in self.partial:
                self._compute_all_rows(array, rows)
                if (array, rows) in self.checked:
                    self.moved[node] = discarding(
                        reshaped(self.parts[array, rows], node.type.shape)
                    )
        return [self.moved[node] for node in outputs]


def gather_early(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with gathers of a few rows moved ahead of the work that only they need."""
    if not any(map(_rows_read, topological_order(outputs))):
        return list(outputs)
    return _Gathering(outputs).run(outputs)
