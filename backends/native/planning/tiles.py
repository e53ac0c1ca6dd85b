"""How a group is cut into tiles that fit the cache, and chunks that threads share."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradsmith.backends.native.planning.native_ops import is_matrix_product, nominal, volume
from gradsmith.backends.native.planning.nests import Nest, Scratch, merged
from gradsmith.backends.native.planning.orders import MOST_SCRATCH_BYTES, Layout
from gradsmith.backends.native.planning.plan import Group, Plan
from gradsmith.backends.native.planning.terms import (
    Axis,
    Statement,
    axes_in,
)
from gradsmith.symbolic.ir.dims import Dim, dim_max, dim_min, is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.shape import without

_TILE_BYTES = 32_000  # what a tile touches should fit the first cache
_TILE_WORK = 16_000  # elements; threads share out whole tiles
_PRODUCT_ROWS = 64  # over which a matrix product spreads the cost of reading its other operand
# Waking a thread pays from about 100 microseconds of work: see benchmarks/native.py.
_THREAD_CYCLES = 250_000
_CHUNK_CYCLES = 60_000
_AWAKE_GAIN = 5  # in a loop, helpers are still awake from the last pass, so less work pays
_MOST_CHUNKS = 32  # as in support.ll


def _other_rows(product: Statement, row: Axis) -> int:
    """How many rows of a matrix product each step along `row` stands for."""

    def readers(axis: Axis) -> list[bool]:
        return [axis in product.reduced, *(axis in load.axes for load in product.loads)]

    return volume(x.extent for x in product.loops if x != row and readers(x) == readers(row))


def _chunk_count(cycles: float, most: int) -> int:
    wish = int(2 * math.sqrt(cycles / _CHUNK_CYCLES)) if cycles >= _THREAD_CYCLES else 1
    return 2 ** int(math.log2(min(wish, most, _MOST_CHUNKS)))


def chunks_of_update(nest: Nest, *, repeats: bool) -> int:
    """How many parts threads share the outermost loop of a lone write in."""
    if not nest.loops or not is_static([axis.extent for axis in nest.loops]):
        return 1
    rows = nest.loops[0]
    most = max(nominal(rows.extent) // 2, 1) if nest.may_vectorise(rows) else 1
    # A write mostly waits on memory, so it gains less from threads than a group does.
    return _chunk_count(nest.order.cycles * (_AWAKE_GAIN if repeats else 1) / 2, most)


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
        products = [s for s in self.statements if is_matrix_product(s.node)]
        # Along a batch axis, each row is a whole product.
        if any(not all(self.row in x.axes for x in s.loads) or s in self.totals for s in products):
            rows = max(_other_rows(s, self.row) for s in products)
            cached = MOST_SCRATCH_BYTES * nominal(self.row.extent) // max(touched, 1)
            fitting = max(fitting, _PRODUCT_ROWS // rows // 4, min(cached, _PRODUCT_ROWS // rows))
        turned = dict(self._turned_totals())
        for is_across in (False, True):
            tile = self._tile(max(fitting, 48 if is_across else 1))
            scratch = {}
            for node, dimension in local.items():
                others = tuple(d for d in range(node.type.ndim) if d != dimension)
                order = (*others, dimension) if is_across else (dimension, *others)
                scratch[node] = Scratch(node, dimension, order)
            size = sum(held.size_in_bytes(tile) for held in scratch.values())
            if not is_across or size <= MOST_SCRATCH_BYTES:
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
                if total.size_in_bytes(0) <= 2 * MOST_SCRATCH_BYTES:
                    yield node, total

    def _tile(self, wish: int) -> int:
        """About that many rows: whole vectors, and a divisor of the extent if one is near."""
        assert self.row is not None
        extent = self.row.extent
        if isinstance(extent, int):
            wish = min(wish, max(extent // 8, min(extent, 32)))
            step = 8 if wish >= 16 else 1
            near = [n for n in range(step, 2 * wish, step) if extent % n == 0 and 3 * n > 2 * wish]
            if near:
                return min(near, key=lambda n: abs(math.log(n / wish)))
        return wish // 16 * 16 or wish

    @property
    def is_static(self) -> bool:
        return all(is_static([axis.extent for axis in s.axes]) for s in self.statements)

    def chunks(self, *, repeats: bool) -> Dim:
        """How many parts threads share the rows in. It follows from the shapes alone."""
        if self.row is None:
            return 1
        cycles = self.layout.cycles * (_AWAKE_GAIN if repeats else 1)
        work = max(statement.work for statement in self.statements)
        held = sum(volume(statement.node.type.shape) for statement in self.totals)
        most = max(1, min(_MOST_CHUNKS, work // (16 * held + 1)))
        tiles = (self.row.extent + self.layout.tile - 1) // self.layout.tile
        largest = max(self.statements, key=lambda statement: statement.work)
        extents = [axis.extent for axis in largest.axes]
        if is_static(extents):
            return _chunk_count(cycles, min(most, tiles))
        elements = max(1, int(_THREAD_CYCLES * work / cycles))
        return dim_max(1, dim_min(dim_min(most, tiles), 4 * (math.prod(extents) // elements)))
