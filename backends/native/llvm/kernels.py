"""Kernels as LLVM functions. Vector loops are written as such, and not left for LLVM to find.

A kernel's function takes an array of eight-byte slots: its arguments, then its scalar results or
the values for a failure's message. It returns 0, the number of a failure, or -1 if Python already
holds an exception.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradsmith.backends.native import host, ir
from gradsmith.backends.native.ir import BOOL, FLOAT, INT, DType, Expr
from gradsmith.backends.native.llvm import memory, support
from gradsmith.backends.native.llvm.function import Function, Unit
from gradsmith.backends.native.llvm.instructions import Expressions
from gradsmith.backends.native.llvm.registers import (
    POINTER,
    Affine,
    Lazy,
    Value,
    as_affine,
    constant,
    constants,
    type_of,
)

_SLOTS, _CHUNK, _THREAD = Value("%slots", POINTER), Value("%chunk", INT), Value("%thread", INT)
_LEAST_MASKED_WORK = 512  # elements


class Rendered(NamedTuple):
    symbol: str
    failures: list[tuple[ir.Failure, tuple[DType, ...]]]  # each with the dtypes of its values


def slot_dtype(x: Expr) -> DType:
    """The type in which a slot holds a value."""
    return POINTER if x.is_pointer else FLOAT if x.dtype.kind == "f" else INT


def render(kernel: ir.Kernel, unit: Unit) -> Rendered:
    parameters = [*kernel.inputs, *kernel.buffers]
    f = Function(unit, {})
    writer = _Writer(f, len(parameters))
    for position, x in enumerate(parameters):
        value = f.here(f"load {type_of(slot_dtype(x))}, {_slot(f, position)}", slot_dtype(x))
        f.write(x.detail, value if x.is_pointer else writer.converted(value, x.dtype))
    writer.run(kernel.body)
    writer.report(kernel.results)
    unit.repays_optimising |= kernel.has_fine_loops
    return Rendered(unit.define("kernel", str(_SLOTS), f.body(constant(0))), list(f.failures))


def _slot(f: Function, position: int, slots: Value = _SLOTS) -> Value:
    return f.moved(slots, INT, constant(position))


class _Writer:
    def __init__(self, f: Function, first_result: int) -> None:
        self.f, self._first_result = f, first_result
        self.x = Expressions(f, self._read)
        self._private: set[str] = set()  # the variables of which each lane has its own
        self._partial: dict[Hashable, list[tuple[int, Hashable]]] = {}  # lanes not yet combined

    def run(self, body: Sequence[ir.Statement]) -> None:
        for statement in body:
            self._statement(statement)

    def report(self, values: Sequence[Expr]) -> None:
        for position, x in enumerate(values, self._first_result):
            value = self.x.value(ir.cast(x, slot_dtype(x)))
            self.f.line(f"store {value}, {_slot(self.f, position)}")

    def converted(self, value: Value, dtype: DType) -> Value:
        return self.x.on_values(lambda x: ir.cast(x, dtype), [value])

    def _statement(self, statement: ir.Statement) -> None:
        f, x = self.f, self.x
        match statement:
            case ir.Assign(targets, values):
                for target, value in zip(targets, [x.lazy(v) for v in values], strict=True):
                    self._assign(target, value)
            case ir.Accumulate():
                self._accumulate(statement)
            case ir.Copy(target, source, count):
                args = [x.value(y) for y in (target, source, count * target.dtype.itemsize)]
                if args[0].text != args[1].text:
                    f.line(f.call("llvm.memmove.p0.p0.i64", "void", *args, constant(False, BOOL)))
            case ir.Call(symbol, pointers):
                f.line(f.call(symbol, "void", *map(x.value, pointers)))
            case ir.Fail(failure, values):
                self.report(values)
                f.leave(f.status_of(failure, tuple(value.dtype for value in values)))
            case ir.HeedSignals():
                f.leave_unless_zero(f.call(support.HEED_SIGNALS, "i64"))
            case ir.Nest():
                x.work = statement.work
                with f.nest():
                    self.run(statement.body)
                x.work = None
            case ir.If():
                self._if(statement)
            case ir.While():
                self._while(statement)
            case ir.Shared():
                self._on_threads(statement)
            case ir.Loop():
                self._loop(statement)

    def _read(self, name: Hashable) -> Lazy:
        for depth, key in self._partial.pop(name, ()):
            if depth == self.f.depth and (combine := self.f.regions[-1].endings.pop(key, None)):
                combine()
        return self.f.read(name)

    def _assign(self, target: Expr, value: Lazy) -> None:
        if target.op == "element":
            memory.store(self.f, self.x.access(target), self.f.plain(value))
            return
        self.f.write(target.detail, value)
        if self.f.lanes > 1:
            self._private.add(target.detail)

    # Reductions

    def _accumulate(self, statement: ir.Accumulate) -> None:
        """Terms gather in registers for as long as the target stays the same."""
        f, target, combine = self.f, statement.target, statement.combine
        terms = [self.x.value(x) for x in statement.factors]
        unless = self.x.value(statement.unless) if statement.unless else None
        access = self.x.access(target) if target.op == "element" else None
        if access is None:
            is_across = f.lanes > 1 and target.detail not in self._private
            home = max(f.home_of(), (f.region_of(target.detail) or f.regions[0]).depth)
        else:
            is_across = f.lanes > access.lanes
            home = f.home_of(
                access.pointer, *[access.mask] if isinstance(access.mask, Value) else ()
            )

        def combined(old: Value, terms: Sequence[Value], unless: Value | None) -> Value:
            is_product = len(terms) == 2
            new = (
                self.x.apply("muladd", *terms, old)
                if is_product
                else self.x.apply(combine, old, *terms)
            )
            return f.select(f.widened(unless, new.lanes), old, new) if unless else new

        def update(terms: Sequence[Value], unless: Value | None = None) -> None:
            old = memory.load(f, access) if access else f.plain(f.read(target.detail))
            new = combined(old, terms, unless)
            memory.store(f, access, new) if access else f.write(target.detail, new)

        is_direct = access is None or home == f.depth or access.step is None
        if is_direct and not is_across:
            update(terms, unless)
            return

        key, region = (access or target.detail, f.lanes), f.regions[home]

        def finish() -> None:
            total = f.plain(region.variables.pop(key))
            update([self._across_lanes(combine, total) if is_across else total])

        if key not in region.endings:
            start = constant(ir.identity(combine, target.dtype), target.dtype)
            region.variables[key], region.endings[key] = f.widened(start, f.lanes), finish
            self._partial.setdefault(key[0], []).append((home, key))
        old = f.plain(f.read(key))
        new = combined(old, terms, unless)
        f.write(key, f.select(self.x.mask, new, old) if self.x.mask and is_across else new)

    def _across_lanes(self, combine: str, vector: Value) -> Value:
        f = self.f
        while (half := vector.lanes // 2) > 0:
            halves = f.shuffled(range(half), vector), f.shuffled(range(half, 2 * half), vector)
            vector = self.x.apply(combine, *halves)
        return vector

    # Branches and loops

    def _if(self, statement: ir.If) -> None:
        f, condition = self.f, self.x.value(statement.condition)
        if condition.is_constant and condition.lanes == 1:
            self.run(statement.body if condition.text == "true" else statement.otherwise)
            return
        if condition.lanes == 1:
            otherwise = functools.partial(self.run, statement.otherwise)
            f.branch(
                condition,
                functools.partial(self.run, statement.body),
                otherwise if statement.otherwise else None,
                is_rare=any(isinstance(x, ir.Fail | ir.HeedSignals) for x in statement.body),
            )
            return
        # All lanes run the body, and a mask holds back its effects on some.
        assert not statement.otherwise
        names = dict.fromkeys(ir.assigned_in(statement.body))
        before = {name: f.read(name) for name in names if f.region_of(name)}
        outer = self.x.mask, self.x.may_be_idle
        self.x.mask = f.binary("and", condition, outer[0]) if outer[0] else condition
        self.x.may_be_idle = True
        self.run(statement.body)
        self.x.mask, self.x.may_be_idle = outer
        for name in names:
            new = f.regions[-1].variables.pop(name, None)
            if name in before and new:
                f.write(name, f.select(condition, f.plain(new), f.plain(before[name])))

    def _while(self, loop: ir.While) -> None:
        def iteration() -> Value:
            self.run(loop.body)
            return self.x.value(loop.condition)

        changed = set(ir.assigned_in(loop.body))
        condition = self.x.value(loop.condition)
        self.f.branch(condition, lambda: self.f.repeat(changed, iteration, hoists=False))

    def _loop(self, loop: ir.Loop) -> None:
        start, stop = (as_affine(self.x.lazy(bound)) for bound in (loop.start, loop.stop))
        assert start is not None and stop is not None and not (start.step or stop.step)
        count = stop.plus(start.times(-1))

        def iteration(number: Affine) -> None:
            last = stop.plus(Affine((), -1))
            self._body(
                loop, last.plus(number.times(-1)) if loop.is_reversed else start.plus(number)
            )

        if loop.lanes > 1:
            self._in_vectors(loop, start, count)
        elif loop.is_unrolled and count.whole is not None:
            for number in range(count.whole):
                iteration(Affine((), number))
        else:
            self._count(loop, count, 1, iteration, is_entered=loop.is_entered)

    def _body(self, loop: ir.Loop, counter: Affine) -> None:
        self.f.write(loop.counter.detail, counter)
        self.run(loop.body)
        self.f.regions[-1].variables.pop(loop.counter.detail)

    def _count(
        self,
        loop: ir.Loop,
        count: Affine,
        step: int,
        iteration: Callable[[Affine], None],
        *,
        is_entered: bool = False,
    ) -> None:
        """Iterations for `range(0, count, step)`."""
        f, name = self.f, self.f.name("count")
        if count.whole is not None and count.whole <= step:
            if count.whole > 0:
                iteration(Affine())
            return
        end = f.plain(count)

        def body() -> Value:
            number = f.plain(f.read((name,)))
            if count.whole is not None:
                f.largest[number.text] = (count.whole - 1) // step * step
            iteration(Affine(((number, 1),)))
            f.write((name,), number := f.binary("add nuw nsw", number, constant(step)))
            is_exact = step == 1 or (count.whole is not None and count.whole % step == 0)
            return f.binary("icmp ne" if is_exact else "icmp slt", number, end, BOOL)

        def repeat() -> None:
            f.write((name,), constant(0))
            f.repeat(set(ir.assigned_in(loop.body)), body, hoists=self.x.work is not None)
            del f.regions[-1].variables[name,]

        if count.whole is not None or is_entered:
            repeat()
        else:
            f.branch(f.binary("icmp sgt", end, constant(0), BOOL), repeat)

    def _in_vectors(self, loop: ir.Loop, start: Affine, count: Affine) -> None:
        f, width = self.f, loop.lanes * loop.vectors
        assert f.lanes == 1 and not loop.is_reversed
        if count.whole is None and not loop.is_entered:
            count = Affine(((f.intrinsic("smax", f.plain(count), constant(0)), 1),))

        def iteration(lanes: int, first: Affine, left: Affine | None, number: Affine) -> None:
            f.lanes = 1 << (lanes - 1).bit_length()
            if left is not None:
                self.x.mask = self._first_lanes(left.plus(number.times(-1)))
            elif lanes < f.lanes:
                self.x.mask, self.x.used = self._first_lanes(Affine((), lanes)), lanes
            self._body(loop, first.plus(number)._replace(step=int(lanes > 1)))
            for name in self._private:
                f.regions[-1].variables.pop(name, None)
            f.lanes, self.x.mask, self.x.used, self._private = 1, None, None, set()

        def run(lanes: int, first: Affine, length: Affine, *, is_masked: bool = False) -> None:
            each = functools.partial(iteration, lanes, first, length if is_masked else None)
            self._count(loop, length, lanes, each, is_entered=loop.is_entered and length is count)

        if count.whole is None:
            whole = Affine(((f.binary("and", f.plain(count), constant(-width)), 1),))
            needs_mask = True
        else:
            width = min(width, 1 << max(count.whole - 1, 0).bit_length())
            whole = Affine((), max(count.whole, 0) // width * width)
            # Without a mask, the last lanes are read in pieces. Those can be taken straight from
            # recent stores, which matters in a small nest.
            is_small = count.whole < width and (self.x.work or 0) < _LEAST_MASKED_WORK
            needs_mask = count.whole % width != 0 and not is_small
        if needs_mask and host.HAS_MASKS and not loop.is_peeled:
            run(width, start, count, is_masked=True)
            return
        run(width, start, whole)
        rest = count.plus(whole.times(-1))
        if rest.whole is not None:
            run(max(rest.whole, 1), start.plus(whole), rest)
        elif host.HAS_MASKS:
            run(loop.lanes, start.plus(whole), rest, is_masked=True)
        else:
            run(1, start.plus(whole), rest)

    def _first_lanes(self, left: Affine) -> Value:
        f = self.f
        if left.whole is not None:
            return constants([int(lane < left.whole) for lane in range(f.lanes)], BOOL)
        count = f.convert("trunc", f.intrinsic("smin", f.plain(left), constant(f.lanes)), ir.INT32)
        return f.binary("icmp slt", constants(range(f.lanes), ir.INT32), count, BOOL)

    def _on_threads(self, loop: ir.Shared) -> None:
        """The body becomes a function, with the variables that it reads in slots."""
        f, passed = self.f, []

        def captured(name: Hashable) -> Value:
            value = f.plain(self._read(name))
            if value.is_constant:
                return value
            passed.append(value)
            slot = inner.first(f"getelementptr i64, {_SLOTS}, i64 {len(passed) - 1}", POINTER)
            return inner.first(f"load {value.type}, {slot}", value.dtype)

        inner = Function(f.unit, f.failures, captured)
        inner.write(loop.counter.detail, _CHUNK)
        inner.write(loop.thread.detail, _THREAD)
        _Writer(inner, 0).run(loop.body)
        symbol = f.unit.define(
            "chunk", f"{_SLOTS}, {_CHUNK}, {_THREAD}", inner.body(constant(0)), "internal "
        )
        slots = f.first(f"alloca [{len(passed)} x i64]", POINTER)
        for position, value in enumerate(passed):
            f.line(f"store {value}, {_slot(f, position, slots)}")
        args = Value(f"@{symbol}", POINTER), slots, *map(self.x.value, (loop.count, loop.threads))
        f.leave_unless_zero(f.call(support.SHARE, "i64", *args))
