"""Writing a group: its tiles, their scratch memory, and the chunks that threads share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.backends.numba.nest_writer import CHUNK, START, NestWriter, Place, Rows, identity_of
from gradsmith.backends.numba.nests import Nest, Order, Scratch, Tiling
from gradsmith.backends.numba.source import Scope, Value, tidy
from gradsmith.backends.numba.support import is_array
from gradsmith.backends.numba.terms import Index, Statement, Terms, axes_for, strides_of
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.shape import replaced

_PADDING = 16  # elements between the chunks' memory, so that two threads share no cache line


class GroupWriter:
    def __init__(self, scope: Scope, terms: Terms, tiling: Tiling, chunks: Dim) -> None:
        self.scope, self.source, self.terms = scope, scope.source, terms
        self.tiling, self.chunks, self.tile = tiling, chunks, tiling.layout.tile
        self.places: dict[Any, Place] = {}
        self.copies: dict[Scratch, Place] = {}
        self.partials: dict[Statement, Place] = {}
        self.homes: dict[Node, Place] = {}  # where totals that are kept in another order end up
        self.chunk = self.source.fresh("chunk") if chunks != 1 else ""

    def write(self) -> None:
        self._find_places()
        is_one_pass = len(self.tiling.nests) == 1 and not (self.tiling.totals or self.copies)
        if self.tiling.row is None or (is_one_pass and self.chunks == 1):
            for nest in self.tiling.nests:
                self._refuse_empty(nest.statements)
                self._nest(nest, None)
            return
        with self._chunk() as (first, last):
            self._refuse_empty(self.tiling.statements)
            for statement in self.tiling.totals:
                self._start_total(statement)
            for scratch in self.copies:
                if scratch.row is None:
                    self._copy(scratch, None)
            with self._tiles(first, last) as rows:
                for scratch in self.copies:
                    if scratch.row is not None:
                        self._copy(scratch, rows)
                for nest in self.tiling.nests:
                    self._nest(nest, rows)
            for statement in self.tiling.totals:
                self._end_total(statement)

    def _find_places(self) -> None:
        unstored = {node for nest in self.tiling.nests for node in nest.unstored}
        for statement in self.tiling.statements:
            node = statement.node
            if node in self.tiling.layout.scratch and statement not in self.tiling.totals:
                self.places[node] = self._scratch(self.tiling.layout.scratch[node])
            elif node not in unstored:
                value = self.scope.new_value(node)
                self.scope.values[node] = value
                self.places[node] = Place.whole(value.name, node)
        for statement in self.tiling.totals:
            node = statement.node
            if self.chunks != 1:
                name = self.source.fresh("parts", numbered=True)
                partial = self._for_each_chunk(name, node.type)
                self.partials[statement] = Place(name, strides_of(node.type.shape), partial)
            if not is_array(node):
                is_widened = statement.combine == "add" and node.type.dtype == np.float32
                self.places[node] = self.places[node]._replace(is_widened=is_widened)
            elif self.chunks != 1:
                self.places[node] = self.partials[statement]
            if node in self.tiling.layout.scratch:
                self.homes[node] = self.places[node]
                self.places[node] = self._scratch(self.tiling.layout.scratch[node])
        for nest in self.tiling.nests:
            for _, scratch in nest.order.copies:
                if scratch not in self.copies:
                    self.copies[scratch] = self._scratch(scratch)

    def _for_each_chunk(self, name: str, kind: Any) -> Index:
        """A buffer with a part for each chunk; gives the offset of the current one."""
        self.source.buffer(name, kind.with_shape([self.chunks, kind.size + _PADDING]))
        return Index.of(CHUNK) * (kind.size + _PADDING)

    def _scratch(self, scratch: Scratch) -> Place:
        kind = scratch.node.type.with_shape(scratch.shape(self.tile))
        name = self.source.fresh("copy" if scratch.row is None else "tile", numbered=True)
        strides, offset = strides_of(kind.shape, scratch.order), Index()
        if self.chunks == 1:
            self.scope.room(name, kind)
        elif not self.source.on_stack(name, kind):
            offset = self._for_each_chunk(name, kind)
        if scratch.row is not None:
            offset += Index.of(START) * -strides[scratch.row]
        return Place(name, strides, offset)

    def _refuse_empty(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            for axis in statement.reduced if statement.combine in ("maximum", "minimum") else ():
                if type(axis.extent) is not int:
                    message = f"zero-size array to reduction operation {statement.combine}"
                    with self.source.block(f"if {self.scope.dim(axis.extent)} == 0"):
                        error = self.source.helper("ValueError")
                        self.source.line(f'raise {error}("{message} which has no identity")')

    @contextlib.contextmanager
    def _chunk(self) -> Iterator[tuple[str, str]]:
        """Gives the range of tiles to work on."""
        assert self.tiling.row is not None
        source, chunk, count = self.source, self.chunk, self.scope.dim(self.chunks)
        tiles = self.scope.dim((self.tiling.row.extent + self.tile - 1) // self.tile)
        if self.chunks == 1:
            yield "0", tiles
            return
        claim = source.call("fetch_add", "ticket", 0, 1)
        source.assign(chunk, claim)
        with source.block(f"while {chunk} < {count}"):
            yield f"{chunk} * {tiles} // {count}", f"({chunk} + 1) * {tiles} // {count}"
            with source.block(f"if {source.call('fetch_add', 'ticket', 1, 1)} + 1 == {count}"):
                for statement in self.partials:
                    self._add_up(statement)
                source.line(source.call("fetch_add", "ticket", 2, 1))
            source.assign(chunk, claim)
        source.line(source.call("await_chunks", "ticket", "is_caller"))

    @contextlib.contextmanager
    def _tiles(self, first: str, last: str) -> Iterator[Rows]:
        source, row = self.source, self.tiling.row
        assert row is not None
        number, start, stop = map(source.fresh, ("block", "start", "stop"))
        with source.loop(number, first, last):
            source.assign(start, f"{self.tile} * {number}")
            end = f"{start} + {self.tile}"
            is_even = type(row.extent) is int and row.extent % self.tile == 0
            source.assign(
                stop, end if is_even else source.call("min", end, self.scope.dim(row.extent))
            )
            yield Rows(row, self.tile, start, stop, self.chunk)

    def _nest(self, nest: Nest, rows: Rows | None) -> None:
        if nest.axes:
            names = ", ".join(statement.node.op.name for statement in nest.statements[:8])
            shape = " x ".join(self.scope.dim(axis.extent) for axis in nest.loops)
            self.source.line(f"# {names} over {shape}")
        copies = {load: self.copies[scratch] for load, scratch in nest.order.copies}
        NestWriter(self.scope, nest, self.places | copies, rows).write()

    def _copy(self, scratch: Scratch, rows: Rows | None) -> None:
        whole = Place.whole(self.scope[scratch.node].name, scratch.node)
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
        nest = Nest([statement], order=Order(0, axes[scratch.order[-1]]))
        writer = NestWriter(self.scope, nest, {node: new, load: old}, rows)
        writer.names[CHUNK] = self.chunk
        writer.write()

    def _part(self, place: Place, chunk: str, element: str) -> str:
        stride = self.scope.dim(place.offset.factor(CHUNK))
        return f"{place.name}[{tidy(f'{stride} * {chunk}' + f' + {element}' * bool(element))}]"

    def _start_total(self, statement: Statement) -> None:
        source, node = self.source, statement.node
        place, start = self.places[node], identity_of(statement)
        if not is_array(node):
            source.assign(place.name, "0.0" if place.is_widened else source.number(start))
            return
        i = source.variable(0)
        with source.loop(i, 0, self.scope.dim(node.type.size)):
            is_split = place.offset.factor(CHUNK) != 0
            target = self._part(place, self.chunk, i) if is_split else f"{place.name}[{i}]"
            source.assign(target, source.number(start))

    def _end_total(self, statement: Statement) -> None:
        node, place = statement.node, self.places[statement.node]
        if node in self.homes:
            self._move(self.tiling.layout.scratch[node], place, self.homes[node])
        elif self.chunk and not is_array(node):
            self.source.assign(self._part(self.partials[statement], self.chunk, ""), place.name)
            self.scope.values[node] = Value(f"{self.partials[statement].name}[0, 0]")
        elif place.is_widened:
            name = self.source.name_for(node)
            self.source.assign(name, f"{self.source.element_type(node.type.dtype)}({place.name})")
            self.scope.values[node] = Value(name)

    def _add_up(self, statement: Statement) -> None:
        """Combine the chunks' totals in order. A scalar's goes in the first chunk's place."""
        source, node, dtype = self.source, statement.node, statement.node.type.dtype
        part, i = source.variable(0), source.variable(1) if is_array(node) else ""
        partials = self.partials[statement]
        total = f"{self.scope[node].name}[{i}]" if i else f"{partials.name}[0]"
        with contextlib.ExitStack() as loops:
            if i:
                self.scope.copy(self.scope[node].name, partials.name, node.tensor_type)
            loops.enter_context(source.loop(part, 1, self.scope.dim(self.chunks)))
            if i:
                loops.enter_context(source.loop(i, 0, self.scope.dim(node.type.size)))
            operands = [source.read(x, dtype) for x in (total, self._part(partials, part, i))]
            combine = str(statement.combine)
            source.assign(total, source.apply(combine, operands, [dtype] * 2, dtype, alone=True))
            source.line(source.call("vectorise", 1))
