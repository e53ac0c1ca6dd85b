"""The order of each nest's loops, chosen by a rough count of cycles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradsmith.backends.native import host
from gradsmith.backends.native.planning.native_ops import nominal, volume
from gradsmith.backends.native.planning.nests import Block, Nest, Order, Scratch
from gradsmith.backends.native.planning.terms import (
    Axis,
    Index,
    Position,
    Statement,
    Term,
    axes_in,
    flat_index,
    strides_of,
    terms_in,
)
from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ir.node import Node

MOST_SCRATCH_BYTES = 600_000  # what a tile holds must fit the second cache
_LEAST_BLOCKED_WORK = 2048  # elements


class Layout:
    """One way to lay out a group's tiles, and the best order of each nest's loops under it."""

    def __init__(
        self, nests: Sequence[Nest], row: Axis | None, scratch: dict[Node, Scratch], tile: int
    ) -> None:
        self.row, self.scratch, self.tile = row, scratch, tile
        self._computed = {statement.node for nest in nests for statement in nest.statements}
        self.orders = [min(self._orders(nest), key=lambda order: order.cycles) for nest in nests]
        self.cycles = sum(order.cycles for order in self.orders)

    def _orders(self, nest: Nest) -> Iterator[Order]:
        if not nest.axes:
            yield Order(nest.arithmetic)
        elif any(terms_in(statement.target) for statement in nest.statements):
            # Of writes to one place the last must win, so a scatter keeps its order.
            yield Order(4 * nest.statements[0].work, nest.axes[-1])
        else:
            for inner in reversed(nest.axes):
                yield self._order(nest, inner, None)
                for axis in nest.axes:
                    if axis != inner and self._may_fold(nest, inner, axis):
                        yield self._order(nest, inner, None, folded=axis)
                    if axis != inner and (block := self._block(nest, inner, axis)):
                        yield self._blocked_order(nest, inner, block)
                    if axis not in (inner, self.row) and self._may_unroll(nest, axis):
                        yield self._order(nest, inner, axis)
                    elif axis != self.row and _fits_registers(nest, inner, axis):
                        yield Order(_cycles_in_registers(nest), inner, axis)

    def _may_unroll(self, nest: Nest, axis: Axis) -> bool:
        if not isinstance(axis.extent, int) or axis.extent * (1 + nest.arithmetic) > 80:
            return False
        # Sums kept side by side for each iteration of the short loop vectorise badly.
        if any(
            statement.reduced and axis not in statement.reduced for statement in nest.statements
        ):
            return False
        is_summed = all(axis in statement.reduced for statement in nest.statements)
        return 0 < axis.extent <= (32 if is_summed else 4)

    def _may_fold(self, nest: Nest, inner: Axis, outer: Axis) -> bool:
        """Whether each array sees the two loops only as `outer * extent + inner`."""
        if inner == self.row or not (nest.may_vectorise(inner) and nest.may_vectorise(outer)):
            return False
        if any(term.kind not in ("load", "flat", "number", "op") for term in nest.terms):
            return False
        accesses = [(term.detail, term.position) for term in nest.terms if term.is_load]
        accesses += [(statement.node, statement.target) for statement in nest.statements]
        addresses = [self._address(*access) for access in accesses]
        return not any(terms_in(position) for _, position in accesses) and all(
            canonical(x.factor(inner) * inner.extent) == x.factor(outer) for x in addresses
        )

    def _extent(self, axis: Axis) -> int:
        return max(1, self.tile if axis == self.row else nominal(axis.extent))

    def _block(self, nest: Nest, inner: Axis, axis: Axis) -> Block | None:
        """The block of sums that loads least for its arithmetic, and leaves few rows over."""
        first = nest.statements[0]
        if first.work < _LEAST_BLOCKED_WORK or not first.reduced or nest.arithmetic > 4:
            return None
        if any(s.updates or set(s.reduced) != set(first.reduced) for s in nest.statements):
            return None
        if inner in first.reduced or axis in first.reduced:
            return None
        count, length = -(-self._extent(inner) // nest.lanes), self._extent(axis)
        room = (host.REGISTERS - 4) // len(nest.statements)
        blocks = [
            Block(axis, rows, vectors)
            for vectors in (1, 2, 4)
            for rows in range(2, min(length, 12) + 1)
            if vectors <= count and (rows + 1) * vectors <= room
        ]

        def cycles(block: Block) -> float:
            _, rows, vectors = block
            left = 0 if axis != self.row and not isinstance(axis.extent, int) else length % rows
            steps = length // rows * _step_cycles(rows, vectors) + left * _step_cycles(1, vectors)
            return -(-count // vectors) * steps

        return min(blocks, key=cycles, default=None)

    def _blocked_order(self, nest: Nest, inner: Axis, block: Block) -> Order:
        lanes, first = nest.lanes, nest.statements[0]
        step = max(nest.arithmetic, 0.5, 4 / (block.rows * block.vectors))
        once, copies = 0.0, []
        for term in nest.terms:
            if term.is_load:
                axes = axes_in(term.position)
                cycles = self._access(term.detail, term.position, inner, None, lanes)
                if copy := cycles > 0.5 and self._copy_for(term, inner, first.work):
                    copies.append((term, copy))
                    cycles, once = 0.5, once + volume(term.detail.type.shape)
                cycles = cycles if inner in axes else 0.5 / block.vectors
                step += cycles / (1 if block.axis in axes else block.rows)
        terms = math.prod(map(self._extent, first.reduced))
        for statement in nest.statements:
            step += 5 * self._access(statement.node, statement.target, inner, None, lanes) / terms
        extent = self._extent(inner)
        vectors = -(-extent // (lanes * block.vectors)) * block.vectors
        cycles = once + first.work / extent * vectors * step
        return Order(cycles, inner, copies=tuple(copies), block=block)

    def _address(self, node: Node, position: Position) -> Index:
        strides: Sequence[Dim] = [1]
        if (held := self.scratch.get(node)) and len(position) == node.type.ndim:
            strides = strides_of(held.shape(self.tile), held.order)
        elif len(position) == node.type.ndim:
            strides = strides_of(node.type.shape)
        return flat_index(position, strides)

    def _order(
        self, nest: Nest, inner: Axis, unrolled: Axis | None, folded: Axis | None = None
    ) -> Order:
        """A rough count of the cycles that this order takes."""
        lanes, work = nest.lanes, nest.statements[0].work
        members = {statement.node for statement in nest.statements}
        vector, once, overhead = nest.arithmetic + 0.1, 0.0, 4.0
        copies = []
        for term in nest.terms:
            if term.is_load and term.detail not in members:
                cycles = self._access(term.detail, term.position, inner, unrolled, lanes)
                copy = cycles > 0.5 and not folded and self._copy_for(term, inner, work)
                if copy:
                    copies.append((term, copy))
                    cycles, once = 0.5, once + volume(term.detail.type.shape)
                vector += cycles
        for statement in nest.statements:
            if statement.node not in nest.unstored:
                cycles = self._access(statement.node, statement.target, inner, unrolled, lanes)
                is_whole = not statement.combine or statement.reduced == [unrolled]
                vector += cycles * (2 if is_whole else 3) + 0.3 * bool(statement.combine)
                overhead += 8 * (inner in statement.reduced)
        extent = self._extent(inner) * (self._extent(folded) if folded else 1)
        vectors = -(-extent // lanes) if nest.may_vectorise(inner) else extent
        overhead /= unrolled.extent if unrolled else 1
        return Order(
            once + work / extent * (vectors * vector + overhead),
            inner,
            unrolled,
            tuple(copies),
            folded=folded,
        )

    def _access(
        self, node: Node, position: Position, inner: Axis, unrolled: Axis | None, lanes: int
    ) -> float:
        """The cycles that reading one vector takes."""
        address = self._address(node, position)
        stride, axes = address.factor(inner), axes_in(position)
        share = 1 / unrolled.extent if unrolled and unrolled not in axes else 1
        if inner not in axes:
            return 0.3 if unrolled in axes else 0
        if stride in (1, -1):
            return 0.5 * share
        if unrolled and address.factor(unrolled) == 1 and stride == unrolled.extent <= 8:
            return 1.5  # whole vectors are read, and shuffled
        return (0.8 if abs(nominal(stride)) in range(2, 9) else 1.6) * lanes * share

    def _copy_for(self, load: Term, inner: Axis, work: int) -> Scratch | None:
        """A copy of the array in which the load has unit stride, if it is read often enough."""
        node = load.detail
        along = [d for d, index in enumerate(load.position) if index.factor(inner) != 0]
        if self.row is None or load.kind != "load" or node in self._computed or len(along) != 1:
            return None
        rows = [d for d, index in enumerate(load.position) if index.axis == self.row]
        order = (*(d for d in range(node.type.ndim) if d != along[0]), along[0])
        if load.position[along[0]].factor(inner) != 1 or terms_in(load.position):
            return None
        if rows and node.type.shape[rows[0]] != self.row.extent:
            return None
        copy = Scratch(node, rows[0] if rows else None, order)
        is_reused = work >= volume(node.type.shape) * (3 if rows else 8)
        return (
            copy if is_reused and copy.size_in_bytes(self.tile) < 2 * MOST_SCRATCH_BYTES else None
        )


def _step_cycles(rows: int, vectors: int) -> float:
    """For one term of each sum in a block: the arithmetic or its latency, and part of the loads."""
    return max(rows * vectors / 2, 4) + (rows + vectors) / 4


def _fits_registers(nest: Nest, inner: Axis, short: Axis) -> bool:
    """Whether the nest is a few sums along `inner`, one for each iteration of a short loop."""
    count = short.extent * len(nest.statements)
    are_sums = all(inner in s.reduced and short not in s.reduced for s in nest.statements)
    return are_sums and isinstance(count, int) and 0 < count <= host.REGISTERS - 8


def _cycles_in_registers(nest: Nest) -> float:
    return 0.6 * nest.statements[0].work * (nest.arithmetic + len(nest.terms) / 4)


def ordered(statement: Statement) -> Nest:
    """The nest for a statement that runs alone."""
    nest = Nest([statement])
    (nest.order,) = Layout([nest], None, {}, 0).orders
    return nest
