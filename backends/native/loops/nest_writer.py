"""Writing one loop nest: its loops, its expressions and its running sums."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr
from gradsmith.backends.native.loops.kernel_builder import Scope
from gradsmith.backends.native.planning.native_ops import nominal
from gradsmith.backends.native.planning.nests import Block, Nest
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
    walk,
)
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.node import Node

# The first row of the current tile, and the numbers of its chunk and thread, in an Index.
START, CHUNK, THREAD = Axis(-2, 0), Axis(-3, 0), Axis(-4, 0)
_LEAST_PEELED_WORK = 1024  # elements; for fewer, one masked loop is nearly as quick, and shorter
_LEAST_SPLIT_VECTORS = 8
_LONGEST_EXPRESSION = 7  # terms on one line


class Place(NamedTuple):
    """Where a value's elements are. A scalar's variable has no strides."""

    variable: Expr
    strides: Sequence[Dim]
    offset: Index = Index()

    @classmethod
    def whole(cls, variable: Expr, node: Node) -> Place:
        return cls(variable, strides_of(node.type.shape))


class Rows(NamedTuple):
    """The tile that a nest is inside."""

    axis: Axis
    tile: int
    start: Expr
    stop: Expr


def identity_of(statement: Statement) -> Any:
    return ir.identity(str(statement.combine), statement.node.type.dtype)


class NestWriter:
    def __init__(
        self,
        scope: Scope,
        nest: Nest,
        places: dict[Any, Place],
        rows: Rows | None = None,
        sharing: dict[Axis, Expr] | None = None,
    ) -> None:
        """`places` holds those of the nodes being computed, and of loads that read a copy."""
        self.scope, self.code, self.nest = scope, scope.code, nest
        self.places, self.rows = places, rows
        self.loops = nest.loops
        self.counters = {axis: self.code.counter(n) for n, axis in enumerate(self.loops)}
        self.counters |= {nest.order.folded: ir.as_expr(0)} if nest.order.folded else {}
        self.counters |= {START: rows.start} if rows else {}
        self.counters |= sharing or {}
        self.written = {places[s.node].variable for s in nest.statements if s.node in places}
        self.uses = Counter(child for term in nest.terms for child in term.children())
        self.uses.update(statement.term for statement in nest.statements)
        self.known: dict[Term, Expr] = {}
        self.lengths: dict[Term, int] = {}
        self.sums: dict[Statement, Expr] = {}
        self.assumed: Container[Term] = ()  # the guards that are known to hold

    def write(self) -> None:
        self.code.mention(self.scope.names[self.nest.statements[0].node].place)
        if not self.loops:
            self._level(0)
            return
        names = ", ".join(self.scope.name(statement.node) for statement in self.nest.statements[:8])
        with self.code.block(ir.Nest(names, self.nest.statements[0].work)):
            for statement in self.nest.statements:
                is_total = self.rows is not None and self.rows.axis in statement.reduced
                if statement.is_reduction and not (is_total or self._is_complete(statement)):
                    self._clear(statement)
            self._level(0)

    def _depth(self, statement: Statement) -> int:
        """How many loops it takes to fix the element that a statement writes."""
        kept = axes_in(statement.target)
        return max((n + 1 for n, axis in enumerate(self.loops) if axis in kept), default=0)

    def _is_complete(self, statement: Statement) -> bool:
        """Whether a register gathers all of an element's terms, so memory needs no clearing."""
        if self.nest.order.block:
            return False
        outer = self.loops[: self._depth(statement)] + ([self.rows.axis] if self.rows else [])
        return not any(axis in outer for axis in statement.reduced)

    def _clear(self, statement: Statement) -> None:
        address = flat_index(statement.target, self.places[statement.node].strides)
        axes = [axis for axis, _ in sorted(address.parts, key=lambda part: -nominal(part[1]))]
        with contextlib.ExitStack() as loops:
            for axis in axes:
                if axis == self.nest.order.folded:
                    continue
                lanes = self.nest.lanes if axis == axes[-1] else 1
                loop = self.code.loop(self.counters[axis], *self._bounds(axis), lanes=lanes)
                loops.enter_context(loop)
            self.code.assign(self._target(statement), identity_of(statement))

    def _bounds(self, axis: Axis) -> tuple[Expr, Expr]:
        if axis == self.nest.order.inner and self.nest.order.folded:
            start, stop = self._bounds(self.nest.order.folded)
            return self.scope.dim(axis.extent) * start, self.scope.dim(axis.extent) * stop
        if self.rows and axis == self.rows.axis:
            return self.rows.start, self.rows.stop
        return ir.as_expr(0), self.scope.dim(axis.extent)

    def _level(self, depth: int) -> None:
        if depth == len(self.loops):
            self._innermost()
            return
        axis, order = self.loops[depth], self.nest.order
        if order.block and axis == order.block.axis:
            self._in_blocks(order.block, self.loops[depth + 1 :])
            return
        held = [s for s in self.nest.statements if s.is_reduction and self._depth(s) == depth]
        for statement in held:
            start = ir.as_expr(identity_of(statement), statement.node.type.dtype)
            self.sums[statement] = self.code.let(f"{self.scope.name(statement.node)}_total", start)
        with self._loop(axis):
            self._level(depth + 1)
        for statement in held:
            self.known = {}
            total, target = self.sums.pop(statement), self._target(statement)
            if self._is_complete(statement):
                self.code.assign(target, total)
            else:
                total = ir.cast(total, target.dtype)
                self.code.add(ir.Accumulate(target, str(statement.combine), [total]))

    def _loop(self, axis: Axis) -> contextlib.AbstractContextManager[None]:
        if axis == self.nest.order.folded:
            return contextlib.nullcontext()
        return self.code.loop(self.counters[axis], *self._bounds(axis), **self._manner(axis))

    def _in_blocks(self, block: Block, summed: Sequence[Axis]) -> None:
        """Whole blocks of rows, then the rows that are left one by one."""
        counter, row = self.counters[block.axis], self.code.counter(len(self.loops))
        start, stop = self._bounds(block.axis)
        length, is_even = stop - start, False
        if isinstance(block.axis.extent, int):
            is_tile = self.rows is not None and block.axis == self.rows.axis
            tile = self.rows.tile if self.rows and is_tile else block.axis.extent
            length = length if block.axis.extent % tile else ir.as_expr(tile)
            is_even = tile % block.rows == 0 and block.axis.extent % block.rows == 0
        count = length // block.rows
        with self.code.loop(counter, 0, count, is_entered=is_even), contextlib.ExitStack() as loops:
            for axis in summed:
                loops.enter_context(self._loop(axis))
            self.counters[block.axis] = start + block.rows * counter + row
            with self.code.loop(row, 0, block.rows, is_unrolled=True):
                self._statements()
        self.counters[block.axis] = counter
        if not is_even:
            with (
                self.code.loop(counter, start + block.rows * count, stop),
                contextlib.ExitStack() as loops,
            ):
                for axis in summed:
                    loops.enter_context(self._loop(axis))
                self._statements()

    def _usual_guards(self) -> list[Term]:
        """Most vectors of a long loop lie clear of the edges of slices, and need none of these."""
        nest, inner = self.nest, self.nest.order.inner
        guards = [term for term in nest.terms if term.kind == "inside" and _is_usual(term)]
        is_split = (
            inner is not None
            and any(inner in axes_in(guard.position) for guard in guards)
            and nominal(inner.extent) >= _LEAST_SPLIT_VECTORS * nest.lanes
            and not any(statement.is_reduction for statement in nest.statements)
        )
        return guards if is_split else []

    def _innermost(self) -> None:
        guards = self._usual_guards()
        tests = [test for guard in guards for test in self._tests(guard) or ()]
        if not tests:
            self._statements()
            return
        self.code.add(branch := ir.If(Expr("every", ir.BOOL, (self._all_hold(_tightest(tests)),))))
        for self.assumed, body in ((guards, branch.body), ((), branch.otherwise)):
            with self.code.into(body):
                self._statements()

    def _manner(self, axis: Axis) -> dict[str, Any]:
        nest = self.nest
        is_tile = self.rows is not None and axis == self.rows.axis
        if axis != nest.order.inner or not nest.may_vectorise(axis):
            return {"is_unrolled": axis == nest.order.unrolled, "is_entered": is_tile}
        axes = [axis, nest.order.folded] if nest.order.folded else [axis]
        rows = self.rows
        extent = math.prod(
            rows.tile if rows and x == rows.axis else nominal(x.extent) for x in axes
        )
        is_strided = self._is_strided(axis)
        vectors = 1 if is_strided else nest.vectors(extent)
        while vectors > 1 and extent < 8 * vectors * nest.lanes and self._usual_guards():
            vectors //= 2
        is_long = extent > vectors * nest.lanes and nest.statements[0].work >= _LEAST_PEELED_WORK
        return {
            "lanes": nest.lanes,
            "vectors": nest.order.block.vectors if nest.order.block else vectors,
            "is_entered": is_tile,
            "is_peeled": is_strided or (is_long and not nest.order.block),
        }

    def _is_strided(self, axis: Axis) -> bool:
        """Whether some array's elements are not side by side along the axis."""
        accesses = [
            (self._place_of(x), x.position)
            for x in self.nest.terms
            if x.is_load
            if x.detail not in self.nest.unstored
        ]
        accesses += [
            (self.places[s.node], s.target)
            for s in self.nest.statements
            if s.node not in self.nest.unstored
        ]
        return any(
            flat_index(position, place.strides).factor(axis) not in (0, 1)
            or any(axis in term.axes for term in terms_in(position))
            for place, position in accesses
            if place.strides
        )

    def _place_of(self, load: Term) -> Place:
        place = self.places.get(load) or self.places.get(load.detail)
        place = place or Place.whole(self.scope[load.detail], load.detail)
        return place._replace(strides=[1]) if load.kind == "flat" and place.strides else place

    def _statements(self) -> None:
        self.known = {}
        loads = {(x.detail, x.position): x for x in self.nest.terms if x.kind == "load"}
        for statement in self.nest.statements:
            node, term = statement.node, statement.term
            if statement.is_reduction:
                self._accumulate(statement)
            elif statement.combine:
                target = self._target(statement)
                self.code.assign(target, ir.apply(statement.combine, target, self.expr(term)))
            else:
                load = None if statement.updates else loads.get((node, statement.target))
                value = self._named(term) if load else self.expr(term)
                if load:
                    self.known[load] = value
                if node not in self.nest.unstored:
                    self.code.assign(self._target(statement), value)

    def _accumulate(self, statement: Statement) -> None:
        term, combine = statement.term, str(statement.combine)
        is_sum = combine == "add" and term.dtype.kind == "f"
        op = term.detail if is_sum and term.kind == "op" and self.uses[term] == 1 else None
        unless = None
        if op == "square":
            factors = [self._named(term.args[0])] * 2
        elif op in ("masked_multiply", "both_masked_multiply") and self.loops:
            factors = [self._named(x) for x in term.args]
            masks = factors[: 1 if op == "masked_multiply" else 2]
            unless = functools.reduce(operator.or_, [x.equals(0) for x in masks])
        else:
            factors = [self.expr(x) for x in (term.args if op == "multiply" else [term])]
        if self.loops:
            target = self.sums.get(statement) or self._target(statement)
            self.code.add(ir.Accumulate(target, combine, factors, unless))
        else:
            self.code.assign(self._target(statement), functools.reduce(operator.mul, factors))

    def _target(self, statement: Statement) -> Expr:
        return self._element(self.places[statement.node], statement.target)

    def _element(self, place: Place, position: Position) -> Expr:
        if not place.strides:
            return place.variable
        index = self._index(flat_index(position, place.strides) + place.offset)
        is_unchanged = bool(self.loops) and place.variable not in self.written
        return Expr("element", place.variable.dtype, (place.variable, index), is_unchanged)

    def _index(self, index: Index) -> Expr:
        parts = [
            (factor, self._named(atom) if isinstance(atom, Term) else self.counters[atom])
            for atom, factor in sorted(index.parts, key=lambda part: -abs(nominal(part[1])))
        ]
        total = ir.as_expr(0)
        for factor, atom in [*parts, (index.offset, ir.as_expr(1))]:
            if isinstance(factor, int) and factor < 0 and total.whole is None:
                total -= -factor * atom
            else:
                total += self.scope.dim(factor) * atom
        return total

    def _name(self, term: Term) -> str:
        """That of its node, with the loop's counter for an element of an array."""
        node = term.detail if term.is_load else term.node
        if node is None:
            part = term.detail if term.kind == "op" else "index"
            return f"{part}_in_{self.scope.name(self.nest.statements[0].node)}"
        counters = "".join("ijkl"[min(n, 3)] for n, x in enumerate(self.loops) if x in term.axes)
        is_stored = any(node is statement.node for statement in self.nest.statements)
        return f"{self.scope.name(node)}_{counters or 'value' * is_stored}".rstrip("_")

    def _named(self, term: Term) -> Expr:
        """A variable, or a number, that holds the term."""
        found = self.expr(term)
        if found.args:
            found = self.known[term] = self.code.let(self._name(term), found)
            self.lengths[term] = 1
        return found

    def expr(self, term: Term) -> Expr:
        if term in self.known:
            return self.known[term]
        if term.kind == "number":
            return Expr("number", term.dtype, (), term.detail.array[()])
        found = self._written(term)
        self.lengths[term] = 1 + sum(self.lengths.get(arg, 1) for arg in term.args)
        if found.args and (self.uses[term] > 1 or self.lengths[term] > _LONGEST_EXPRESSION):
            found = self.code.let(self._name(term), found)
        if not found.args:
            self.known[term], self.lengths[term] = found, 1
        return found

    def _written(self, term: Term) -> Expr:
        if term.is_load:
            return self._element(self._place_of(term), term.position)
        if term.kind == "index":
            return self._index(term.position[0])
        if term.kind == "checked":
            axis, length = term.detail
            message = f"an index is out of bounds for axis {axis}"
            failure = ir.Failure(
                IndexError, message + f" with size {length}" * (isinstance(length, int))
            )
            args = self.expr(term.args[0]), self.scope.dim(length)
            return Expr("checked", ir.INT, args, failure)
        if term.kind == "inside":
            return self._guarded(term)
        return Expr(term.detail, term.dtype, tuple(map(self.expr, term.args)))

    def _tests(self, guard: Term) -> list[tuple[Index, int]] | None:
        """The indices that may leave their ranges; None if one never enters it."""
        tests = []
        for index, length in zip(guard.position, guard.detail, strict=True):
            least, most = _range_of(index) or (-1, length)
            if most < 0 or least >= length:
                return None
            if least < 0 or most >= length:
                tests.append((index, length))
        return tests

    def _all_hold(self, tests: Iterable[tuple[Index, int]]) -> Expr:
        each = [ir.apply("within", self._index(index), length) for index, length in tests]
        return functools.reduce(operator.and_, each)

    def _guarded(self, term: Term) -> Expr:
        (inside, outside), tests = term.args, self._tests(term)
        if tests is None:
            return self.expr(outside)
        if not tests or term in self.assumed:
            return self.expr(inside)
        for part in walk([inside]):
            if part.is_load and _is_fixed_element(part):
                self._named(part)  # outside the guard it is read once for the whole nest
        result, known = self.code.let(self._name(term), self.expr(outside)), dict(self.known)
        with self.code.block(ir.If(self._all_hold(tests))):
            self.code.assign(result, self.expr(inside))
        self.known = known
        return result


def _is_usual(guard: Term) -> bool:
    """Whether a guard holds for most of the elements along each axis."""
    ranges = [_range_of(index) for index in guard.position]
    return all(
        ends and 2 * (min(ends[1] + 1, length) - max(ends[0], 0)) > ends[1] - ends[0]
        for ends, length in zip(ranges, guard.detail, strict=True)
    )


def _tightest(tests: Iterable[tuple[Index, int]]) -> list[tuple[Index, int]]:
    """One test for all those whose indices differ by a number."""
    ranges: dict[Index, tuple[int, int]] = {}
    for index, length in tests:
        shift = index.offset if isinstance(index.offset, int) else 0
        low, high = ranges.get(index + -shift, (-shift, length - shift))
        ranges[index + -shift] = max(low, -shift), min(high, length - shift)
    return [(index + -low, max(high - low, 0)) for index, (low, high) in ranges.items()]


def _range_of(index: Index) -> tuple[int, int] | None:
    """The least and the greatest value of an index, if those are known numbers."""
    if not isinstance(index.offset, int):
        return None
    least = most = index.offset
    for atom, factor in index.parts:
        if (
            isinstance(atom, Term)
            or not isinstance(factor, int)
            or not isinstance(atom.extent, int)
        ):
            return None
        reach = factor * (atom.extent - 1)
        least, most = least + min(reach, 0), most + max(reach, 0)
    return least, most


def _is_fixed_element(load: Term) -> bool:
    """Whether a load reads one element, which is sure to exist."""
    shape = load.detail.type.shape if load.kind == "load" else [load.detail.type.size]
    return all(
        not index.parts and type(index.offset) is type(dim) is int and 0 <= index.offset < dim
        for index, dim in zip(load.position, shape, strict=True)
    )
