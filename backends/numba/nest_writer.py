"""Writing one loop nest: its loops, its expressions and its running sums."""

from __future__ import annotations

import contextlib
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.backends.numba.nests import Nest
from gradsmith.backends.numba.source import Scope, tidy
from gradsmith.backends.numba.support import nominal
from gradsmith.backends.numba.terms import (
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
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.node import Node

# The first row of the current tile and the current chunk's number, as they stand in an Index.
START, CHUNK = Axis(-2, 0), Axis(-3, 0)
_LONGEST_EXPRESSION = 70
_WORTH_GATHERING = 8  # cycles of arithmetic, from which vectors pay for their slow gathers
Ranges = dict[Axis, tuple[int, int]]


class Place(NamedTuple):
    """Where a value's elements are. A scalar's variable has no strides."""

    name: str
    strides: Sequence[Dim]
    offset: Index = Index()
    is_widened: bool = False  # a float32 total that is kept in float64

    @classmethod
    def whole(cls, name: str, node: Node) -> Place:
        return cls(name, strides_of(node.type.shape))


class Rows(NamedTuple):
    """The tile that a nest is inside."""

    axis: Axis
    tile: int
    start: str
    stop: str
    chunk: str


def identity_of(statement: Statement) -> Any:
    """What a reduction starts from."""
    dtype, is_least = statement.node.type.dtype, statement.combine == "maximum"
    if statement.combine not in ("maximum", "minimum"):
        return dtype.type(statement.combine in ("multiply", "logical_and"))
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if is_least else np.iinfo(dtype).max)
    return dtype.type(not is_least if dtype.kind == "b" else -np.inf if is_least else np.inf)


class NestWriter:
    def __init__(
        self, scope: Scope, nest: Nest, places: dict[Any, Place], rows: Rows | None = None
    ) -> None:
        """`places` holds those of the nodes being computed, and of loads that read a copy."""
        self.scope, self.source, self.nest = scope, scope.source, nest
        self.places, self.rows = places, rows
        self.loops = nest.loops
        self.names = {axis: self.source.variable(n) for n, axis in enumerate(self.loops)}
        if rows:
            self.names |= {START: rows.start, CHUNK: rows.chunk}
        self.uses = Counter(child for term in nest.terms for child in term.children())
        self.uses.update(statement.term for statement in nest.statements)
        self.known: dict[Term, str] = {}
        self.ranges: Ranges = {x: (0, x.extent) for x in self.loops if type(x.extent) is int}
        self.sums: dict[Statement, str] = {}
        self.faults: dict[Term, str] = {}  # flags, for the checks that wait until the loops end

    def write(self) -> None:
        for statement in self.nest.statements:
            is_total = self.rows is not None and self.rows.axis in statement.reduced
            if self._is_reduction(statement) and not (is_total or self._is_complete(statement)):
                self._clear(statement)
        for term in filter(self._may_wait, self.nest.terms):
            self.faults[term] = self.source.fresh("is_outside", numbered=True)
            self.source.assign(self.faults[term], "False")
        self._level(0)
        for term, flag in self.faults.items():
            self._refuse_index(term, flag)

    def _may_wait(self, term: Term) -> bool:
        """Whether to check an index after the loops, since one that can raise stays scalar."""
        if term.kind != "checked" or self.nest.order.inner not in term.axes:
            return False
        has_first = type(term.detail[1]) is int and term.detail[1] > 0
        only_reads = not any(terms_in(statement.target) for statement in self.nest.statements)
        return has_first and only_reads and self.nest.arithmetic >= _WORTH_GATHERING

    def _is_reduction(self, statement: Statement) -> bool:
        return statement.combine is not None and not statement.updates

    def _depth(self, statement: Statement) -> int:
        """How many loops it takes to fix the element that a statement writes."""
        kept = axes_in(statement.target)
        return max((n + 1 for n, axis in enumerate(self.loops) if axis in kept), default=0)

    def _is_complete(self, statement: Statement) -> bool:
        """Whether a register gathers all of an element's terms, so memory needs no clearing."""
        outer = self.loops[: self._depth(statement)] + ([self.rows.axis] if self.rows else [])
        return not any(axis in outer for axis in statement.reduced)

    def _clear(self, statement: Statement) -> None:
        place = self.places[statement.node]
        address = flat_index(statement.target, place.strides)
        with contextlib.ExitStack() as loops:
            for axis, _ in sorted(address.parts, key=lambda part: -nominal(part[1])):
                loops.enter_context(self.source.loop(self.names[axis], *self._bounds(axis)))
            self.source.assign(self._target(statement), self.source.number(identity_of(statement)))
            if address.parts:
                self.source.line(self.source.call("vectorise", 1))

    def _bounds(self, axis: Axis) -> tuple[str, str]:
        if self.rows and axis == self.rows.axis:
            return self.rows.start, self.rows.stop
        return "0", self.scope.dim(axis.extent)

    def _level(self, depth: int) -> None:
        held = [
            statement
            for statement in self.nest.statements
            if self._is_reduction(statement) and self._depth(statement) == depth < len(self.loops)
        ]
        for statement in held:
            self.sums[statement] = name = self.source.fresh("total", numbered=True)
            self.source.assign(name, self.source.number(identity_of(statement)))
        if depth == len(self.loops):
            self._statements()
        elif self.loops[depth] == self.nest.order.inner and (interior := self._interior()):
            self._split(depth, interior)
        else:
            with self.source.loop(self.names[self.loops[depth]], *self._bounds(self.loops[depth])):
                self._inside(depth)
        for statement in held:
            self.known = {}
            total, target = self.sums.pop(statement), self._target(statement)
            if self.places[statement.node].is_widened:
                total = f"{target} + {total}"
            elif not self._is_complete(statement):
                total = self._combined(statement, target, total)
            self.source.assign(target, total)

    def _inside(self, depth: int, *, hint: bool = True) -> None:
        self._level(depth + 1)
        order, axis = self.nest.order, self.loops[depth]
        if axis == order.unrolled:
            self.source.line(self.source.call("unroll"))
        elif axis == order.inner and (vectors := self._vectors(axis)):
            self.source.line(self.source.call("vectorise", vectors if hint else 1))

    def _vectors(self, axis: Axis) -> int:
        """How many vectors to work on at once: enough to hide latency, and to leave little over."""
        nest = self.nest
        extent = self.rows.tile if self.rows and axis == self.rows.axis else nominal(axis.extent)
        count = extent // nest.lanes
        work = nest.arithmetic * (nest.order.unrolled.extent if nest.order.unrolled else 1)
        most = 4 if work < 6 or (nest.order.unrolled and work < 20) else 2 if work < 80 else 1
        return next((n for n in (4, 2, 1) if n <= min(most, count) and count % n * 16 <= count), 0)

    def _interior(self) -> Ranges:
        """The ranges of the loops in which no element lies at the edge of a slice."""
        ranges: Ranges = {}
        for term in self.nest.terms:
            for index, length in (
                zip(term.position, term.detail, strict=True) if term.kind == "inside" else ()
            ):
                if line := self._as_line(index):
                    axis, low, high = line[0], *_solved(line[1], index.offset, length)
                    old = ranges.get(axis, (0, axis.extent))
                    ranges[axis] = max(old[0], low), min(old[1], high)
        return {
            axis: (low, high)
            for axis, (low, high) in ranges.items()
            if axis != self.nest.order.unrolled and axis.extent / 2 <= high - low < axis.extent
        }

    def _as_line(self, index: Index) -> tuple[Axis, int] | None:
        """The loop variable and its sign, if the index only adds a number to those."""
        is_line = len(index.parts) == 1 and type(index.offset) is int
        axis, factor = index.parts[0] if is_line else (None, 0)
        return (axis, factor) if axis in self.ranges and factor in (1, -1) else None

    def _split(self, depth: int, interior: Ranges) -> None:
        """One loop without tests over the interior, and one with them over the two edges."""
        source, axis = self.source, self.loops[depth]
        name, (first, last) = self.names[axis], self._bounds(axis)
        low, high = source.fresh("low", numbered=True), source.fresh("high", numbered=True)
        begin, end = interior.get(axis, (first, last))
        if first != "0" and axis in interior:
            begin = source.call("min", source.call("max", first, begin), last)
            end = source.call("max", source.call("min", last, end), low)
        tests = [f"{a} <= {self.names[x]} < {b}" for x, (a, b) in interior.items() if x != axis]
        source.assign(low, str(begin))
        source.assign(high, f"{end} if {' and '.join(tests)} else {low}" if tests else str(end))
        whole, self.ranges = self.ranges, self.ranges | interior
        with source.loop(name, low, high):
            self._inside(depth)
        self.ranges = whole
        edge = source.fresh("edge", numbered=True)
        with source.loop(edge, first, f"{last} - ({high} - {low})"):
            source.assign(
                name, source.call("where", f"{edge} < {low}", edge, f"{edge} + {high} - {low}")
            )
            self._inside(depth, hint=False)

    def _statements(self) -> None:
        self.known = {}
        loads = {(x.detail, x.position): x for x in self.nest.terms if x.kind == "load"}
        for statement in self.nest.statements:
            node, term = statement.node, statement.term
            if statement.combine:
                target = self.sums.get(statement) or self._target(statement)
                self.source.assign(target, self._gathering(statement, target))
                continue
            load = None if statement.updates else loads.get((node, statement.target))
            value = self._named(term) if load else self.text(term)
            if load:
                self.known[load] = value
            if node not in self.nest.unstored:
                self.source.assign(self._target(statement), value)

    def _gathering(self, statement: Statement, total: str) -> str:
        """The total with one more term."""
        term = statement.term
        if statement.combine == "add" and term.dtype.kind == "f" and not statement.updates:
            is_product = term.kind == "op" and term.detail in ("multiply", "square")
            if is_product and self.uses[term] == 1:
                texts = [self._named(term.args[0])] * 2 if term.detail == "square" else []
                return self.source.call("add_product", total, *(texts or map(self.text, term.args)))
            return self.source.call("add_term", total, self.text(term))
        return self._combined(statement, total, self._named(term))

    def _combined(self, statement: Statement, total: str, value: str) -> str:
        dtype = statement.node.type.dtype
        operands = [self.source.read(total, dtype), value]
        return self.source.apply(str(statement.combine), operands, [dtype] * 2, dtype, alone=True)

    def _target(self, statement: Statement) -> str:
        return self._element(self.places[statement.node], statement.target)

    def _element(self, place: Place, position: Position) -> str:
        if not place.strides:
            return place.name
        return (
            f"{place.name}[{tidy(self._index(flat_index(position, place.strides) + place.offset))}]"
        )

    def _index(self, index: Index) -> str:
        parts = []
        for atom, factor in sorted(index.parts, key=lambda part: -abs(nominal(part[1]))):
            text = self._named(atom) if isinstance(atom, Term) else self.names[atom]
            parts.append((factor, text))
        parts += [(index.offset, "")] * (index.offset != 0 or not parts)
        total = ""
        for factor, text in parts:
            is_negative = type(factor) is int and factor < 0
            scale = self.scope.dim(-factor if is_negative else factor)
            total += " - " if is_negative else " + "
            total += scale if not text else text if scale == "1" else f"{scale} * {text}"
        return f"({total.removeprefix(' + ')})"

    def _named(self, term: Term) -> str:
        """A variable, or a number, that holds the term."""
        text = self.text(term)
        if term.kind != "number" and not text.isidentifier():
            self.known[term] = self._kept(text)
        return self.known.get(term, text)

    def _kept(self, text: str) -> str:
        name = self.source.fresh("t", numbered=True)
        self.source.assign(name, text)
        return name

    def text(self, term: Term) -> str:
        if term in self.known:
            return self.known[term]
        if term.kind == "number":
            return self.source.number(term.detail.array[()])
        text = self._written(term)
        if not text.isidentifier() and (self.uses[term] > 1 or len(text) > _LONGEST_EXPRESSION):
            text = self._kept(text)
        if text.isidentifier():
            self.known[term] = text
        return text

    def _written(self, term: Term) -> str:
        if term.is_load:
            place = self.places.get(term) or self.places.get(term.detail)
            place = place or Place.whole(self.scope[term.detail].name, term.detail)
            if not place.strides:
                return place.name
            place = place._replace(strides=[1]) if term.kind == "flat" else place
            return self.source.read(self._element(place, term.position), term.dtype)
        if term.kind == "index":
            return self._index(term.position[0])
        if term.kind == "checked":
            return self._checked(term)
        if term.kind == "inside":
            return self._guarded(term)
        fields = [field for _, field, _, _ in string.Formatter().parse(term.formula.text)]
        operands = [
            self._named(arg) if fields.count(str(number)) > 1 else self.text(arg)
            for number, arg in enumerate(term.args)
        ]
        dtypes = [arg.dtype for arg in term.args]
        return self.source.apply(term.detail, operands, dtypes, term.dtype, alone=not self.loops)

    def _checked(self, term: Term) -> str:
        source = self.source
        given, length = self._named(term.args[0]), self.scope.dim(term.detail[1])
        test = tidy(f"({given} < -{length}) | ({given} >= {length})")
        position = source.call("where", f"{given} < 0", f"{given} + {length}", given)
        if term not in self.faults:
            self._refuse_index(term, test)
            return self._kept(position)
        test = self._kept(test)
        source.assign(self.faults[term], f"{self.faults[term]} | {test}")
        return self._kept(source.call("where", test, 0, position))

    def _refuse_index(self, term: Term, test: str) -> None:
        axis, dim = term.detail
        message = f"an index is out of bounds for axis {axis}"
        message += f" with size {dim}" * (type(dim) is int)
        with self.source.block(f"if {test}"):
            self.source.line(f"raise {self.source.helper('IndexError')}({message!r})")

    def _guarded(self, term: Term) -> str:
        tests = []
        for index, length in zip(term.position, term.detail, strict=True):
            least, most = -1, length
            if line := self._as_line(index):
                low, high = self.ranges[line[0]]
                least, most = sorted(line[1] * end + index.offset for end in (low, high - 1))
            elif not index.parts and type(index.offset) is int:
                least = most = index.offset
            if most < 0 or least >= length:
                return self.text(term.args[1])
            tests += [f"({self._index(index)} >= 0)"] if least < 0 else []
            tests += [f"({self._index(index)} < {length})"] if most >= length else []
        if not tests:
            return self.text(term.args[0])
        name = self._kept(self.text(term.args[1]))
        known = dict(self.known)
        with self.source.block(f"if {tidy(' & '.join(tests))}"):
            self.source.assign(name, self.text(term.args[0]))
        self.known = known
        return name


def _solved(sign: int, offset: int, length: int) -> tuple[int, int]:
    """The range of i for which `sign * i + offset` is in range(length)."""
    return (-offset, length - offset) if sign > 0 else (offset - length + 1, offset + 1)
