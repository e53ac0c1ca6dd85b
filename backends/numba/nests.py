"""From a group of statements to loop nests: which share loops, in what order, on what layout."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsmith.backends.numba.steps import Group, Plan
from gradsmith.backends.numba.support import VECTOR_BYTES, nominal, volume
from gradsmith.backends.numba.terms import (
    Axis,
    Position,
    Statement,
    Term,
    axes_in,
    flat_index,
    strides_of,
    terms_in,
)
from gradsmith.symbolic.ir.dims import Dim, Shape, dim_max, dim_min, is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.shape import replaced, without

_TILE_BYTES = 32_000  # what a tile touches should fit the first cache
_TILE_WORK = 16_000  # elements; threads share out whole tiles
_MOST_SCRATCH_BYTES = 300_000  # and must fit the second
_REGISTERS = 16
_LONGEST_NEST = 150  # terms
# Waking a thread pays from about 100 microseconds of work: see benchmarks/native.py.
_THREAD_CYCLES = 250_000
_CHUNK_CYCLES = 60_000
_MOST_CHUNKS = 32


class Scratch(NamedTuple):
    """A tile of a value, or an array or running total with its axes in a better order."""

    node: Node
    row: int | None  # the dimension of which it holds one tile
    order: tuple[int, ...]  # the dimensions, from slowest to fastest

    def shape(self, tile: int) -> Shape:
        shape = self.node.type.shape
        return shape if self.row is None else replaced(shape, self.row, tile)

    def size_in_bytes(self, tile: int) -> int:
        return volume(self.shape(tile)) * self.node.type.dtype.itemsize


class Order(NamedTuple):
    cycles: float
    inner: Axis | None = None  # the loop to vectorise
    unrolled: Axis | None = None  # a short loop inside that
    copies: tuple[tuple[Term, Scratch], ...] = ()  # loads that read a reordered copy


@dataclasses.dataclass(eq=False)
class Nest:
    """Statements that share all their loops."""

    statements: list[Statement]
    unstored: set[Node] = dataclasses.field(default_factory=set)  # read only in here
    order: Order = dataclasses.field(default=Order(0))

    @property
    def axes(self) -> list[Axis]:
        return self.statements[0].loops

    @functools.cached_property
    def terms(self) -> dict[Term, None]:
        return {term: None for statement in self.statements for term in statement.terms}

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.terms.update(dict.fromkeys(statement.terms))

    @property
    def loops(self) -> list[Axis]:
        """The axes from the outermost in. Sums come late, so that registers can hold them."""
        last = [axis for axis in (self.order.inner, self.order.unrolled) if axis]
        summed = {axis for statement in self.statements for axis in statement.reduced}
        return (
            sorted((axis for axis in self.axes if axis not in last), key=summed.__contains__) + last
        )

    @functools.cached_property
    def arithmetic(self) -> float:
        cycles = sum(term.formula.cycles for term in self.terms if term.kind == "op")
        return cycles + sum(1.5 * (s.combine in ("maximum", "minimum")) for s in self.statements)

    @functools.cached_property
    def lanes(self) -> int:
        return VECTOR_BYTES // max(4, *(term.dtype.itemsize for term in self.terms))


def merged(plan: Plan, statements: Sequence[Statement], row: Axis | None) -> list[Nest]:
    nests: list[Nest] = []
    home: dict[Node, int] = {}
    for statement in statements:
        first = max((home.get(x, 0) for x in plan.needs[statement.node]), default=0)
        for number in range(max(first, len(nests) - 8), len(nests)) if statement.loops else ():
            if joined := _on_loops_of(nests[number], statement, plan, row):
                nests[number].add(joined)
                break
        else:
            number = len(nests)
            nests.append(Nest([statement]))
        home[statement.node] = number
    for nest in nests:
        members = {statement.node for statement in nest.statements}
        nest.unstored = {node for node in members if plan.is_local(node, members)}
    return nests


def _on_loops_of(
    nest: Nest, statement: Statement, plan: Plan, row: Axis | None
) -> Statement | None:
    """The statement on the nest's loop variables, if it shares data with the nest and can join."""
    if len(nest.axes) != len(statement.loops) or len(nest.terms) > _LONGEST_NEST:
        return None
    members = {member.node: member for member in nest.statements}
    accesses = [(member.node, member.target) for member in nest.statements]
    accesses += [(term.detail, term.position) for term in nest.terms if term.kind == "load"]
    matches = [
        [(mine.axis, theirs.axis) for mine, theirs in zip(load.position, position, strict=True)]
        for node, position in accesses
        for load in statement.loads
        if load.detail is node and load.kind == "load"
    ]
    shared = [pair for match in matches for pair in match]
    names: dict[Axis, Axis] = {row: row} if row else {}
    for mine, theirs in [*shared, *itertools.product(statement.loops, nest.axes)] if shared else ():
        is_free = mine not in names and theirs not in names.values()
        if mine and theirs and is_free and mine.extent == theirs.extent:
            names[mine] = theirs
    if not shared or len(names) != len(nest.axes):
        return None
    # Extents that happen to fit must not make the statement read the shared array transposed.
    whole = [match for match in matches if len(match) == len(names) and all(map(all, match))]
    if whole and all(any(a and names.get(a, b) != b for a, b in match) for match in whole):
        return None
    joined = plan.terms.statement(
        statement.node, [names.get(axis, axis) for axis in statement.axes]
    )
    for node in plan.needs[statement.node]:
        if member := members.get(node):
            own = plan.terms.load(node, member.target)
            if member.combine or any(x.detail is node and x is not own for x in joined.loads):
                return None
    return joined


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
                    if axis not in (inner, self.row) and self._may_unroll(nest, axis):
                        yield self._order(nest, inner, axis)
                    elif axis != self.row and _fits_registers(nest, inner, axis):
                        yield Order(_cycles_in_registers(nest), inner, axis)

    def _may_unroll(self, nest: Nest, axis: Axis) -> bool:
        if type(axis.extent) is not int or axis.extent * (1 + nest.arithmetic) > 80:
            return False
        # Sums kept side by side for each iteration of the short loop vectorise badly.
        if any(
            statement.reduced and axis not in statement.reduced for statement in nest.statements
        ):
            return False
        is_summed = all(axis in statement.reduced for statement in nest.statements)
        return 0 < axis.extent <= (32 if is_summed else 4)

    def _order(self, nest: Nest, inner: Axis, unrolled: Axis | None) -> Order:
        """A rough count of the cycles that this order takes."""
        lanes, work = nest.lanes, nest.statements[0].work
        members = {statement.node for statement in nest.statements}
        vector, once, overhead = nest.arithmetic + 0.1, 0.0, 4.0
        copies = []
        for term in nest.terms:
            if term.is_load and term.detail not in members:
                cycles = self._access(term.detail, term.position, inner, unrolled, lanes)
                copy = cycles > 0.5 and self._copy_for(term, inner, work)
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
        extent = max(1, self.tile if inner == self.row else nominal(inner.extent))
        iterations = extent // lanes + 0.8 * (extent % lanes)
        overhead /= unrolled.extent if unrolled else 1
        return Order(
            once + work / extent * (iterations * vector + overhead), inner, unrolled, tuple(copies)
        )

    def _access(
        self, node: Node, position: Position, inner: Axis, unrolled: Axis | None, lanes: int
    ) -> float:
        """The cycles that reading one vector takes."""
        strides: Sequence[Dim] = [1]
        if held := self.scratch.get(node):
            strides = strides_of(held.shape(self.tile), held.order)
        elif len(position) == node.type.ndim:
            strides = strides_of(node.type.shape)
        address = flat_index(position, strides)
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
        is_reused = work >= volume(node.type.shape) * (3 if rows else 2 * _MOST_CHUNKS)
        return (
            copy if is_reused and copy.size_in_bytes(self.tile) < 4 * _MOST_SCRATCH_BYTES else None
        )


def _fits_registers(nest: Nest, inner: Axis, short: Axis) -> bool:
    """Whether the nest is a few sums along `inner`, one for each iteration of a short loop."""
    count = short.extent * len(nest.statements)
    are_sums = all(inner in s.reduced and short not in s.reduced for s in nest.statements)
    return are_sums and type(count) is int and 0 < count <= _REGISTERS


def _cycles_in_registers(nest: Nest) -> float:
    return 0.6 * nest.statements[0].work * (nest.arithmetic + len(nest.terms) / 4)


def ordered(statement: Statement) -> Nest:
    """The nest for a statement that runs alone."""
    nest = Nest([statement])
    (nest.order,) = Layout([nest], None, {}, 0).orders
    return nest


class Tiling:
    """A group as loop nests inside one loop over tiles of rows. A small group has no `row`."""

    def __init__(self, plan: Plan, group: Group) -> None:
        self.row = row = Axis(-1, next(iter(group.rows.values())).extent) if group.rows else None
        statements = [
            plan.terms.statement(s.node, [row if x == group.rows[s.node] else x for x in s.axes])
            if row
            else s
            for s in group.statements
        ]
        self.nests = merged(plan, statements, row)
        self.statements = [statement for nest in self.nests for statement in nest.statements]
        self.totals = [statement for statement in self.statements if row in statement.reduced]
        members, unstored = set(group.nodes), {x for nest in self.nests for x in nest.unstored}
        local = {
            statement.node: dimension
            for statement in self.statements
            if statement.node not in unstored and plan.is_local(statement.node, members)
            if (dimension := statement.dimension_of(row)) is not None
        }
        self.layout = min(self._layouts(local), key=lambda layout: layout.cycles)
        for nest, order in zip(self.nests, self.layout.orders, strict=True):
            nest.order = order

    def _layouts(self, local: dict[Node, int]) -> Iterator[Layout]:
        """Tiles keep each row together, or lie across the rows so that vectors run along those."""
        if self.row is None:
            yield Layout(self.nests, None, {}, 0)
            return
        accesses = {term.detail: term.position for s in self.statements for term in s.loads}
        accesses |= {s.node: s.target for s in self.statements}
        unstored = {node for nest in self.nests for node in nest.unstored}
        touched = sum(
            volume(node.type.shape) * node.type.dtype.itemsize
            for node, position in accesses.items()
            if self.row in axes_in(position) and node not in unstored
        )
        fitting = min(1024, _TILE_BYTES * nominal(self.row.extent) // max(touched, 1))
        work = max(statement.work for nest in self.nests for statement in nest.statements)
        fitting = min(fitting, _TILE_WORK * nominal(self.row.extent) // max(work, 1))
        turned = dict(self._turned_totals())
        for is_across in (False, True):
            tile = self._tile(max(fitting, 48 if is_across else 1))
            scratch = {}
            for node, dimension in local.items():
                others = tuple(d for d in range(node.type.ndim) if d != dimension)
                order = (*others, dimension) if is_across else (dimension, *others)
                scratch[node] = Scratch(node, dimension, order)
            size = sum(held.size_in_bytes(tile) for held in scratch.values())
            if not is_across or size <= _MOST_SCRATCH_BYTES:
                yield Layout(self.nests, self.row, scratch, tile)
                if turned:
                    yield Layout(self.nests, self.row, scratch | turned, tile)

    def _turned_totals(self) -> Iterator[tuple[Node, Scratch]]:
        """Totals that are added to often enough to be kept with their longest axis last."""
        for statement in self.totals:
            node, shape = statement.node, statement.node.type.shape
            is_busy = statement.work >= 2 * _MOST_CHUNKS * volume(shape)
            if shape and is_static(shape) and max(shape) > shape[-1] and is_busy:
                longest = shape.index(max(shape))
                total = Scratch(node, None, (*without(range(len(shape)), [longest]), longest))
                if total.size_in_bytes(0) <= 4 * _MOST_SCRATCH_BYTES:
                    yield node, total

    def _tile(self, wish: int) -> int:
        """About that many rows: whole vectors, and a divisor of the extent if one is near."""
        assert self.row is not None
        extent = self.row.extent
        if type(extent) is int:
            wish = min(wish, max(extent // 8, min(extent, 32)))
            step = 8 if wish >= 16 else 1
            near = [n for n in range(step, 2 * wish, step) if extent % n == 0 and 3 * n > 2 * wish]
            if near:
                return min(near, key=lambda n: abs(math.log(n / wish)))
        return wish // 16 * 16 or wish

    @functools.cached_property
    def chunks(self) -> Dim:
        """How many parts threads share the rows in. It follows from the shapes alone."""
        if self.row is None:
            return 1
        work = max(statement.work for statement in self.statements)
        held = sum(volume(statement.node.type.shape) for statement in self.totals)
        most = max(1, min(_MOST_CHUNKS, work // (16 * held + 1)))
        tiles = (self.row.extent + self.layout.tile - 1) // self.layout.tile
        largest = max(self.statements, key=lambda statement: statement.work)
        extents = [axis.extent for axis in largest.axes]
        if is_static(extents):
            wish = int(2 * math.sqrt(self.layout.cycles / _CHUNK_CYCLES))
            count = min(most, wish, tiles) if self.layout.cycles >= _THREAD_CYCLES else 1
            return 2 ** int(math.log2(count))
        elements = max(1, int(_THREAD_CYCLES * work / self.layout.cycles))
        return dim_max(1, dim_min(dim_min(most, tiles), 4 * (math.prod(extents) // elements)))
