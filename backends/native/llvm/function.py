"""The text of one LLVM function, in SSA form, with its instructions placed as they are written.

Control flow is structured, so the open regions form a stack. An instruction without effects goes in
the outermost region that has its operands, unless it is there already. That is loop-invariant code
motion and value numbering, and it leaves little for LLVM's own, slower, passes to do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

import numpy as np

from gradsmith.backends.native.ir import BOOL, INT, DType, Failure
from gradsmith.backends.native.llvm.registers import (
    POINTER,
    Lazy,
    Value,
    as_affine,
    constant,
    constants,
    suffix_of,
    type_of,
    wrapped,
)
from gradsmith.backends.native.runtime.compiling import OPTIMISE

_LONGEST_OPTIMISED = 8000  # instructions
_INDEX = np.dtype(np.int32)
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 10000}'


class Unit:
    """What the functions of one LLVM module share."""

    def __init__(self) -> None:
        self.globals: dict[str, str] = {}  # declarations and definitions, by symbol
        self.repays_optimising = False
        self._symbols: dict[tuple[str, str], str] = {}

    def define(self, stem: str, parameters: str, body: str, linkage: str = "") -> str:
        """The symbol of a function that returns a status. Equal functions share one."""
        if (parameters, body) not in self._symbols:
            symbol = self._symbols[parameters, body] = f"{stem}{len(self._symbols) + 1}"
            self.globals[symbol] = f"define {linkage}i64 @{symbol}({parameters}) #0 {body}"
        return self._symbols[parameters, body]

    def text(self) -> str:
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        text = "\n".join([*self.globals.values(), attributes, ""])
        is_optimised = self.repays_optimising and text.count("\n") < _LONGEST_OPTIMISED
        return OPTIMISE * is_optimised + text


@dataclasses.dataclass(eq=False)
class Region:
    """A function's body, a side of a branch, a loop's body or a nest."""

    depth: int
    floor: int  # the depth of the outermost region that its code may move to
    label: str  # of the block that is being written
    changed: Container[Hashable] | None = None  # in a loop, the variables that it assigns
    lanes: int = 1  # of the vector loop around it
    lines: list[str] = dataclasses.field(default_factory=list)
    known: dict[str, Value] = dataclasses.field(default_factory=dict)
    variables: dict[Hashable, Lazy] = dataclasses.field(default_factory=dict)
    phis: dict[Hashable, tuple[Value, Value]] = dataclasses.field(default_factory=dict)
    endings: dict[Hashable, Callable[[], None]] = dataclasses.field(default_factory=dict)


class Function:
    """A variable is named by a string, or by a tuple if all loops inside its region may change it.

    `failures` numbers the exceptions that the kernel can raise, each with the dtypes of its values.
    `outside` gives the variables that the function does not define.
    """

    def __init__(
        self,
        unit: Unit,
        failures: dict[tuple[Failure, tuple[DType, ...]], int],
        outside: Callable[[Hashable], Lazy] | None = None,
    ) -> None:
        self.unit, self.failures, self._outside = unit, failures, outside
        self.regions = [Region(0, 0, "start")]
        self.preamble: list[str] = []
        self.largest: dict[str, int] = {}  # the last value of each loop counter with a fixed range
        self.lanes = 1  # of the open vector loop: a power of two, as LLVM splits other vectors up
        self._exits: dict[str, str] = {}
        self._numbers = itertools.count()

    def body(self, result: object) -> str:
        self.end(self.regions[0])
        exits = [f"{label}:\n{text}" for text, label in self._exits.items()]
        lines = ["{", "start:", *self.preamble, *self.regions[0].lines, f"ret {result}", *exits]
        return "\n".join([*lines, "}"])

    # Instructions

    def name(self, stem: str = "%v") -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.regions[-1].lines.append(text)

    def first(self, text: str, dtype: DType) -> Value:
        """An instruction at the start of the function."""
        self.preamble.append(f"{(name := self.name())} = {text}")
        return Value(name, dtype)

    def here(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        """An instruction that must stay where it is."""
        region = self.regions[-1]
        region.lines.append(f"{(name := self.name())} = {text}")
        return Value(name, dtype, lanes, region.depth)

    def home_of(self, *operands: Value) -> int:
        return max([self.regions[-1].floor, *[x.depth for x in operands]])

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """An instruction whose result follows from its operands."""
        depth = max([x.depth for x in operands])
        for region in self.regions[depth:]:
            if text in region.known:
                return region.known[text]
        region = self.regions[max(depth, self.regions[-1].floor)]
        region.lines.append(f"{(name := self.name())} = {text}")
        value = region.known[text] = Value(name, dtype, lanes, region.depth)
        return value

    def binary(self, opcode: str, x: Value, y: Value, dtype: DType | None = None) -> Value:
        x, y = self.alike(x, y)
        dtype = x.dtype if dtype is None else dtype
        return self.pure(f"{opcode} {x}, {y.text}", dtype, x.lanes, x, y)

    def convert(self, opcode: str, x: Value, dtype: DType) -> Value:
        return self.pure(f"{opcode} {x} to {type_of(dtype, x.lanes)}", dtype, x.lanes, x)

    def select(self, condition: Value, x: Value, y: Value) -> Value:
        _, x, y = self.alike(condition, x, y)
        return self.pure(f"select {condition}, {x}, {y}", x.dtype, x.lanes, condition, x, y)

    def call(self, symbol: str, result: str, *args: Value) -> str:
        """The text of a call. A function that the module does not define is declared."""
        if symbol not in self.unit.globals:
            types = ", ".join(x.type for x in args)
            self.unit.globals[symbol] = f"declare {result} @{symbol}({types})"
        return f"call {result} @{symbol}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *args: Value) -> Value:
        x, *_ = args = self.alike(*args)
        text = self.call(f"llvm.{name}.{suffix_of(x.dtype, x.lanes)}", x.type, *args)
        return self.pure(text, x.dtype, x.lanes, *args)

    # Vectors

    def alike(self, *values: Value) -> tuple[Value, ...]:
        lanes = max([x.lanes for x in values])
        return values if lanes == 1 else tuple([self.widened(x, lanes) for x in values])

    def widened(self, x: Value, lanes: int) -> Value:
        if lanes in (1, x.lanes):
            return x
        assert x.lanes == 1
        if x.is_constant:
            return Value(f"splat ({x})", x.dtype, lanes)
        kind = type_of(x.dtype, lanes)
        one = self.pure(f"insertelement {kind} poison, {x}, i32 0", x.dtype, lanes, x)
        text = f"shufflevector {one}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(text, x.dtype, lanes, one)

    def shuffled(self, picks: Sequence[int], x: Value, y: Value | None = None) -> Value:
        """Those lanes of `x` followed by `y`."""
        if len(picks) == 1:
            return self.pure(f"extractelement {x}, i32 {picks[0]}", x.dtype, 1, x)
        y = y or Value("poison", x.dtype, x.lanes)
        text = f"shufflevector {x}, {y}, {constants(picks, _INDEX)}"
        return self.pure(text, x.dtype, len(picks), x, y)

    def any_of(self, flags: Value) -> Value:
        if flags.lanes == 1:
            return flags
        text = self.call(f"llvm.vector.reduce.or.v{flags.lanes}i1", "i1", flags)
        return self.pure(text, BOOL, 1, flags)

    def plain(self, x: Lazy) -> Value:
        """Compute a sum, from the terms that change least often on."""
        if isinstance(x, Value):
            return x
        parts = [v if k == 1 else self.binary("mul", v, constant(k)) for v, k in x.terms]
        if x.step:
            parts.append(constants(wrapped(x.offset + x.step * n) for n in range(self.lanes)))
        elif x.offset or not parts:
            parts.append(constant(x.offset))
        total = parts[0]
        for part in parts[1:]:
            total = self.binary("add", total, part)
        return total

    def is_within(self, x: Lazy, length: Lazy) -> bool:
        """Whether the ranges of the loops show that `0 <= x < length`, in every lane."""
        index, limit = as_affine(x), as_affine(length)
        if index is None or limit is None or limit.whole is None:
            return False
        if any(value.text not in self.largest for value, _ in index.terms):
            return False
        reaches = [factor * self.largest[value.text] for value, factor in index.terms]
        reaches.append(index.step * (self.lanes - 1))
        least, most = (index.offset + sum(end(r, 0) for r in reaches) for end in (min, max))
        return least >= 0 and most < limit.whole

    def moved(self, pointer: Value, dtype: DType, elements: Value) -> Value:
        text = f"getelementptr {type_of(dtype)}, {pointer}, {elements}"
        return self.pure(text, POINTER, elements.lanes, pointer, elements)

    # Variables

    @contextlib.contextmanager
    def back_at(self, depth: int) -> Iterator[None]:
        """Write into an outer region, ahead of those that are open inside it."""
        inner = self.regions[depth + 1 :]
        del self.regions[depth + 1 :]
        yield
        self.regions += inner

    def region_of(self, name: Hashable) -> Region | None:
        return next((r for r in reversed(self.regions) if name in r.variables), None)

    def read(self, name: Hashable) -> Lazy:
        home = self.region_of(name) or self.regions[0]
        if name not in home.variables:
            assert self._outside, f"{name} is read before it is assigned"
            home.variables[name] = self._outside(name)
        value = home.variables[name]
        for region in self.regions[home.depth + 1 :]:
            if region.changed is not None and (type(name) is tuple or name in region.changed):
                with self.back_at(region.depth - 1):
                    start = self.plain(value)
                    start = start if type(name) is tuple else self.widened(start, region.lanes)
                value = Value(self.name(), start.dtype, start.lanes, region.depth)
                region.phis[name], region.variables[name] = (value, start), value
        return value

    def write(self, name: Hashable, value: Lazy) -> None:
        self.regions[-1].variables[name] = value

    def _adopt(self, name: Hashable, value: Value) -> None:
        """Take over a value from a region that has ended."""
        self.write(name, value if value.is_constant else value._replace(depth=self.depth))

    # Control flow

    @property
    def depth(self) -> int:
        return len(self.regions) - 1

    def _start(self, label: str) -> None:
        self.line(f"{label}:")
        self.regions[-1].label = label

    def end(self, region: Region) -> None:
        while region.endings:
            region.endings.pop(next(iter(region.endings)))()

    @contextlib.contextmanager
    def _open(self, region: Region, *, keeps_all: bool = False) -> Iterator[None]:
        """Afterwards the region's variables are those that outlive it, each in a register."""
        self.regions.append(region)
        yield
        self.end(region)
        outer = self.regions[:-1]
        region.variables = {
            name: self.plain(value)
            for name, value in region.variables.items()
            if (keeps_all and type(name) is str) or any(name in x.variables for x in outer)
        }
        self.regions.pop()

    @contextlib.contextmanager
    def nest(self) -> Iterator[None]:
        outer = self.regions[-1]
        region = Region(outer.depth + 1, outer.depth + 1, outer.label)
        with self._open(region, keeps_all=True):
            yield
        outer.lines += region.lines
        outer.label = region.label
        for name, value in region.variables.items():
            self._adopt(name, self.plain(value))

    def repeat(
        self, changed: Container[Hashable], body: Callable[[], Value], *, hoists: bool
    ) -> None:
        """A loop that runs at least once. `body` writes it and gives whether to go on."""
        outer, head, after = self.regions[-1], self.name("loop"), self.name("done")
        depth = outer.depth + 1
        region = Region(depth, outer.floor if hoists else depth, head, changed, self.lanes)
        phis = []
        with self._open(region):
            again = body()
            self.end(region)
            for name, (phi, start) in region.phis.items():
                last = region.variables[name] = self.plain(region.variables[name])
                phis.append((phi, start, self.widened(last, phi.lanes)))
        outer.lines += [f"br label %{head}", f"{head}:"]
        for phi, start, last in phis:
            sources = f"[{start.text}, %{outer.label}], [{last.text}, %{region.label}]"
            self.line(f"{phi.text} = phi {phi.type} {sources}")
        outer.lines += [*region.lines, f"br {again}, label %{head}, label %{after}"]
        self._start(after)
        for name, value in region.variables.items():
            self._adopt(name, self.plain(value))

    def branch(
        self,
        condition: Value,
        if_true: Callable[[], None],
        if_false: Callable[[], None] | None = None,
        *,
        is_rare: bool = False,
    ) -> None:
        depth, after = self.depth + 1, self.name("joined")
        labels = [self.name("then"), self.name("else")]
        sides = [Region(depth, depth, label) for label in labels]
        for side, write in zip(sides, (if_true, if_false), strict=True):
            with self._open(side, keeps_all=if_false is not None):
                if write:
                    write()
        merged = {}
        for name in {**sides[0].variables, **sides[1].variables}:
            is_in_both = all(name in side.variables for side in sides)
            if is_in_both or self.region_of(name):
                ends = [self.plain(side.variables.get(name) or self.read(name)) for side in sides]
                lanes = max(end.lanes for end in ends)
                for position, side in enumerate(sides):
                    self.regions.append(side)
                    ends[position] = self.widened(ends[position], lanes)
                    self.regions.pop()
                merged[name] = ends
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}{_UNLIKELY * is_rare}")
        for label, side in zip(labels, sides, strict=True):
            self.regions[-1].lines += [f"{label}:", *side.lines, f"br label %{after}"]
        self._start(after)
        for name, (x, y) in merged.items():
            sources = f"[{x.text}, %{sides[0].label}], [{y.text}, %{sides[1].label}]"
            self.write(name, self.here(f"phi {x.type} {sources}", x.dtype, x.lanes))

    def status_of(self, failure: Failure, dtypes: tuple[DType, ...] = ()) -> Value:
        return constant(self.failures.setdefault((failure, dtypes), len(self.failures) + 1))

    def leave_if(self, condition: Value, status: Value) -> None:
        leave = self._exits.setdefault(f"ret {status}", self.name("leave"))
        after = self.name("stay")
        self.line(f"br {condition}, label %{leave}, label %{after}{_UNLIKELY}")
        self._start(after)

    def leave(self, status: Value) -> None:
        self.line(f"ret {status}")
        self._start(self.name("never"))

    def leave_unless_zero(self, call: str) -> None:
        """Make a call that gives a status, and pass a failure on."""
        status = self.here(call, INT)
        self.leave_if(self.binary("icmp ne", status, constant(0), BOOL), status)
