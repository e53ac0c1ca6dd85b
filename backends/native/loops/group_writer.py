"""Writing a group: its tiles, their scratch memory, and the chunks that threads share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.backends.native import host, ir
from gradsmith.backends.native.ir import Expr, Operand
from gradsmith.backends.native.loops.kernel_builder import Scope
from gradsmith.backends.native.loops.nest_writer import (
    CHUNK,
    START,
    THREAD,
    NestWriter,
    Place,
    Rows,
    identity_of,
)
from gradsmith.backends.native.planning.native_ops import is_array, volume
from gradsmith.backends.native.planning.nests import Nest, Order, Scratch
from gradsmith.backends.native.planning.terms import (
    Axis,
    Index,
    Statement,
    Terms,
    axes_for,
    strides_of,
)
from gradsmith.backends.native.planning.tiles import Tiling
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.shape import replaced

_PADDING = 16  # elements between the chunks' memory, so that two threads share no cache line


class GroupWriter:
    def __init__(self, scope: Scope, terms: Terms, tiling: Tiling, chunks: Dim) -> None:
        self.scope, self.code, self.terms = scope, scope.code, terms
        self.tiling, self.chunks, self.tile = tiling, chunks, tiling.layout.tile
        self.places: dict[Any, Place] = {}
        self.copies: dict[Scratch, Place] = {}
        self.homes: dict[Statement, Place] = {}  # of each total, or a chunk's part of it
        self.chunk = self.code.fresh("chunk") if chunks != 1 else None
        self.sharing = {CHUNK: self.chunk, THREAD: self.code.fresh("thread")} if self.chunk else {}

    def write(self) -> None:
        tiling = self.tiling
        self._place_results()
        if tiling.row is None:
            for nest in tiling.nests:
                self._refuse_empty(nest.statements)  # an earlier nest may compute the length
                self._nest(nest, None)
            return
        self._refuse_empty(tiling.statements)
        copies = dict.fromkeys(copy for nest in tiling.nests for _, copy in nest.order.copies)
        for scratch in copies:
            if scratch.row is None:
                self.copies[scratch] = self._scratch(scratch, is_private=False)
                self._copy(scratch, None)
        with self._chunk() as (first, last):
            self.places |= {x: self._scratch(held) for x, held in tiling.layout.scratch.items()}
            self.copies |= {x: self._scratch(x) for x in copies if x.row is not None}
            for statement in tiling.totals:
                self._start_total(statement)
            with self._tiles(first, last) as rows:
                for scratch in self.copies:
                    if scratch.row is not None:
                        self._copy(scratch, rows)
                for nest in tiling.nests:
                    self._nest(nest, rows)
            for statement in tiling.totals:
                self._end_total(statement)
        for statement in tiling.totals if self.chunk else ():
            self._add_up(statement)

    def _place_results(self) -> None:
        tiling = self.tiling
        unstored = {node for nest in tiling.nests for node in nest.unstored}
        for statement in tiling.statements:
            node = statement.node
            is_tile = node in tiling.layout.scratch and statement not in tiling.totals
            if not is_tile and node not in unstored:
                value = self.scope.values[node] = self.scope.new_value(node)
                self.places[node] = Place.whole(value.variable, node)
        for statement in tiling.totals:
            node = statement.node
            if self.chunk:
                kind = node.type.with_dtype(_total_dtype(statement))
                parts = self.code.fresh(
                    f"{self.scope.name(node)}_parts", kind.dtype, is_pointer=True
                )
                offset = self._for_each(CHUNK, parts, kind)
                self.places[node] = Place(parts, strides_of(kind.shape), offset)
            self.homes[statement] = self.places[node]

    def _for_each(self, owner: Axis, array: Expr, kind: TensorType) -> Index:
        """Memory with a part for each chunk or thread; gives the offset of the current one."""
        self.scope.room(array, kind.with_shape([self.chunks, kind.size + _PADDING]), 0)
        return Index.of(owner) * (kind.size + _PADDING)

    def _scratch(self, scratch: Scratch, *, is_private: bool = True) -> Place:
        kind = scratch.node.type.with_shape(scratch.shape(self.tile))
        hint = "copy" if scratch.row is None else "tile"
        array = self.code.fresh(
            f"{self.scope.name(scratch.node)}_{hint}", kind.dtype, is_pointer=True
        )
        strides, offset = strides_of(kind.shape, scratch.order), Index()
        if not (self.chunk and is_private):
            self.scope.room(array, kind)
        elif not self.code.on_stack(array, kind):
            offset = self._for_each(THREAD, array, kind)
        if scratch.row is not None:
            offset += Index.of(START) * -strides[scratch.row]
        return Place(array, strides, offset)

    def _refuse_empty(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            for axis in statement.reduced if statement.combine in ("maximum", "minimum") else ():
                if not isinstance(axis.extent, int):
                    message = f"zero-size array to reduction operation {statement.combine}"
                    is_empty = self.scope.dim(axis.extent).equals(0)
                    self.code.fail_if(is_empty, ValueError, f"{message} which has no identity")

    @contextlib.contextmanager
    def _chunk(self) -> Iterator[tuple[Operand, Operand]]:
        """Gives the range of tiles to work on."""
        assert self.tiling.row is not None
        count = self.scope.dim(self.chunks)
        tiles = self.scope.dim((self.tiling.row.extent + self.tile - 1) // self.tile)
        if self.chunk is None:
            yield 0, tiles
            return
        with self.code.on_threads(self.chunk, self.sharing[THREAD], count):
            yield self.chunk * tiles // count, (self.chunk + 1) * tiles // count

    @contextlib.contextmanager
    def _tiles(self, first: Operand, last: Operand) -> Iterator[Rows]:
        code, row = self.code, self.tiling.row
        assert row is not None
        with code.loop(number := code.fresh("block"), first, last):
            start = code.let("start", self.tile * number)
            stop = start + self.tile
            if not isinstance(row.extent, int) or row.extent % self.tile:
                stop = ir.apply("minimum", stop, self.scope.dim(row.extent))
            yield Rows(row, self.tile, start, code.let("stop", stop))

    def _nest(self, nest: Nest, rows: Rows | None) -> None:
        copies = {load: self.copies[scratch] for load, scratch in nest.order.copies}
        NestWriter(self.scope, nest, self.places | copies, rows, self.sharing).write()

    def _copy(self, scratch: Scratch, rows: Rows | None) -> None:
        whole = Place.whole(self.scope[scratch.node], scratch.node)
        self._move(scratch, whole, self.copies[scratch], rows)

    def _move(self, scratch: Scratch, old: Place, new: Place, rows: Rows | None = None) -> None:
        node = scratch.node
        axes = axes_for(node.type.shape)
        if rows and scratch.row is not None:
            axes = replaced(axes, scratch.row, rows.axis)
        position = tuple(map(Index.of, axes))
        load = self.terms.load(node, position)
        statement = Statement(
            node, tuple(axes[d] for d in scratch.order), position, load, None, True
        )
        nest = Nest([statement], order=Order(0, statement.loops[-1] if statement.loops else None))
        NestWriter(self.scope, nest, {node: new, load: old}, rows, self.sharing).write()

    def _part(self, place: Place, chunk: Operand | None, element: Operand) -> Expr:
        start = ir.as_expr(0)
        for owner, stride in place.offset.parts:
            is_given = owner == CHUNK and chunk is not None
            start += self.scope.dim(stride) * (
                ir.as_expr(chunk) if is_given else self.sharing[owner]
            )
        return place.variable[start + element]

    def _each_element(self, node: Node, i: Expr) -> contextlib.AbstractContextManager[None]:
        lanes = host.VECTOR_BYTES // max(4, node.type.dtype.itemsize)
        return self.code.loop(i, 0, self.scope.dim(node.type.size), lanes=lanes)

    def _start_total(self, statement: Statement) -> None:
        code, node = self.code, statement.node
        if is_array(node):
            with self._each_element(node, i := code.counter(0)):
                code.assign(self._part(self.places[node], self.chunk, i), identity_of(statement))
        else:
            start = ir.as_expr(identity_of(statement), _total_dtype(statement))
            self.places[node] = Place(code.let(f"{self.scope.name(node)}_total", start), ())

    def _end_total(self, statement: Statement) -> None:
        node, place, home = statement.node, self.places[statement.node], self.homes[statement]
        if node in self.tiling.layout.scratch:
            self._move(self.tiling.layout.scratch[node], place, home)
        elif not is_array(node):
            target = self._part(home, self.chunk, 0) if self.chunk else home.variable
            self.code.assign(target, ir.cast(place.variable, target.dtype))

    def _add_up(self, statement: Statement) -> None:
        """Combine the chunks' totals in order."""
        code, node, parts = self.code, statement.node, self.homes[statement]
        combine, count = str(statement.combine), self.scope.dim(self.chunks)
        i, chunk = code.counter(0), code.counter(1)
        with (
            code.block(
                ir.Nest(f"{self.scope.name(node)}, from its chunks", volume(node.type.shape))
            ),
            self._each_element(node, i) if is_array(node) else contextlib.nullcontext(),
        ):
            element = i if is_array(node) else 0
            total = code.let(f"{self.scope.name(node)}_total", self._part(parts, 0, element))
            with code.loop(chunk, 1, count):
                code.assign(total, ir.apply(combine, total, self._part(parts, chunk, element)))
            target = self.scope[node][i] if is_array(node) else self.scope[node]
            code.assign(target, ir.cast(total, target.dtype))


def _total_dtype(statement: Statement) -> ir.DType:
    """A long float32 sum to one number is kept in float64 between tiles."""
    node = statement.node
    is_widened = statement.combine == "add" and node.type.dtype == np.float32 and not is_array(node)
    return ir.FLOAT if is_widened else node.type.dtype
