"""Runs of a derivative's graph a tiny step away from its point."""

from __future__ import annotations

import enum
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.recheck.regions import Region, unmarked_inputs, walk
from gradsmith.rewrite.wide.machine import Frame, Machine
from gradsmith.rewrite.wide.numbers import Numbers, Wide
from gradsmith.rewrite.wide.values import Budget, Places, Plan, Unavailable, Value
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.ops.library_kernels import anchored
from gradsmith.symbolic.ops.recheck_marks import varied
from gradsmith.symbolic.tracer.paths import PathChanged

COARSE, FINE = 100, 132  # the steps are 2 to minus these, relative to the point
# Rules hold these as floats, whose rounding a singular formula would magnify.
_CONSTANTS: dict[float, Callable[[Any], Wide]] = {
    math.log(2): lambda mp: mp.log(2),
    math.log(10): lambda mp: mp.log(10),
    2 / math.sqrt(math.pi): lambda mp: 2 / mp.sqrt(mp.pi),
    -2 / math.sqrt(math.pi): lambda mp: -2 / mp.sqrt(mp.pi),
    math.sqrt(2 * math.pi): lambda mp: mp.sqrt(2 * mp.pi),
    1 / math.sqrt(2 * math.pi): lambda mp: 1 / mp.sqrt(2 * mp.pi),
}
# By these the function refuses a point: a failed check, a singular matrix or a bad index.
_OUTSIDE = (ArithmeticError, IndexError, ValueError)

# For a side that leaves the traced path at these guards: the region there, and its entries.
OtherPath = Callable[[Region, list[PathChanged]], tuple[Region, Frame]]


class PathLeft(Unavailable):
    """A side leaves the path that was traced, and no other graph can be had."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, "the path that it takes beside the point cannot be traced")


class SolverFailed(ArithmeticError):
    """A solver does not trust its result, and compiled code has warned of that."""


class Signs(enum.Enum):
    """Which way the elements move, for a positive number of steps."""

    SAME = enum.auto()
    MIXED = enum.auto()
    INWARD = enum.auto()  # towards 0, and up from it: into [0, 1] from both of its ends


class Direction(NamedTuple):
    seed: int
    steps: int  # with a sign; 0 stays at the point
    bits: int | None  # of one step; None for one that is large beside the dtype's rounding
    signs: Signs = Signs.SAME


def as_exact(value: Any) -> Any:
    """The floats of a value, a tape or several results, as numbers that are given."""
    if isinstance(value, list):
        return list(map(as_exact, value))
    return Value(value.node, value.floats)


class AtThePoint(Machine):
    """Computes what compiled code does, and notes whether that met anything singular."""

    def order(self, outputs: Sequence[Node], frame: Frame) -> list[Node]:
        return walk(outputs, lambda node: () if node in frame else self.inputs_of(node))

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return unmarked_inputs(node)

    def value_of(self, node: Node, frame: Frame) -> Any:
        if node.op is varied:
            return self.moved(node, frame[node.operands[0]])
        if node.op is anchored:  # its value is a stopped one, but it moves as its formula does
            value, formula = (frame[x] for x in node.operands[:2])
            return Value(node, value.floats, moves=formula.moves)
        if node.op.built_in and node.op.name == "doubted":  # a solver's verdict on its own result
            cotangent, doubt = (frame[x] for x in node.operands)
            if np.any((cotangent.floats != 0) & (doubt.floats != 0)):
                raise SolverFailed
            return cotangent
        return super().value_of(node, frame)

    def moved(self, node: Node, point: Value) -> Value:
        return Value(node, point.floats, moves=True)

    def entered(self, region: Region, entries: Frame) -> Frame:
        return entries | {x: self.moved(x, entries[x]) for x in region.points}


class Beside(AtThePoint):
    """Moves every point at which a derivative is taken."""

    def __init__(
        self, budget: Budget, sizes: Mapping[Any, int], level: int, direction: Direction
    ) -> None:
        numbers = Numbers.with_precision(FINE * (5 + level))
        super().__init__(budget, sizes, numbers)
        self.direction, self.mp = direction, numbers.mp
        if direction.steps:
            self.near_zero = self.mp.ldexp(1, -16 * (direction.bits or 64))
        self.has_jittered = False
        self._random = random.Random(repr(direction))

    def jittered(self, dtype: np.dtype) -> Wide:
        self.has_jittered = True
        return self.mp.convert(self._random.uniform(-1, 1) * float(np.finfo(dtype).eps))

    def inputs_of(self, node: Node) -> Sequence[Node]:
        return node.operands[1:2] if node.op is anchored else super().inputs_of(node)

    def value_of(self, node: Node, frame: Frame) -> Any:
        if node.op is anchored:  # the formula has a wide form, and the library's kernel has none
            return frame[node.operands[1]]
        is_refused = node.op is check and not frame[node.operands[1]]
        if is_refused and node.attrs.failure.error is not PathChanged:
            raise ValueError("the function refuses this point")
        value, fill = super().value_of(node, frame), fill_value(node)
        if fill is not None and fill.dtype == np.float64 and float(fill) in _CONSTANTS:
            exact = _CONSTANTS[float(fill)](self.mp)
            value.planner = lambda places: Plan([], lambda: [exact] * len(places))
        return value

    def moved(self, node: Node, point: Value) -> Value:
        mp, (seed, steps, bits, signs) = self.mp, self.direction
        step = steps * mp.ldexp(1, -(bits or np.finfo(point.dtype).nmant - 9))

        def shift(place: int, x: Wide) -> Wide:
            draw = random.Random(hash((seed, node.attrs.level, node.attrs.number, place))).random
            is_down = draw() < 0.5 if signs is Signs.MIXED else signs is Signs.INWARD and x.real > 0
            parts = [(1 + draw()) * (-1 if is_down else 1) for _ in range(2)]
            along = mp.mpc(*parts) if point.dtype.kind == "c" else parts[0]
            return x + step * along * (abs(x) or 1) if mp.isfinite(x) else x

        def plan(places: Places) -> Plan:
            compute = lambda numbers: list(map(shift, places.tolist(), numbers))
            return Plan([(point, places)], compute, 5 * len(places))

        result = Value(node, point.floats, plan, moves=True)
        result.hot = point.hot
        return result


class Sides:
    """Gives a region's value and slopes beside its point, as floats; NaN outside the domain.

    `plain` has the same at the point. The flags that begin with `has_` tell what the runs met.
    """

    def __init__(
        self,
        owner: Machine,
        region: Region,
        entries: Frame,
        plain: Sequence[np.ndarray],
        other_path: OtherPath | None,
    ) -> None:
        self.owner, self.region, self.entries = owner, region, entries
        self.plain, self.other_path = plain, other_path
        self.is_all_wide = False
        self.may_jitter = True
        self.is_careful = False  # the point is singular only as floats round
        self.drops_poles = False
        self.has_jittered = self.has_rounded_ties = False

    def along(self, direction: Direction) -> list[np.ndarray]:
        try:
            if self.drops_poles:
                return self._finite_parts(direction)
            machine, found = self._run(direction)
            for value in found[1:] if self.is_all_wide else ():
                machine.refine(value, np.ones(value.floats.shape, bool))
            return [x.floats for x in found]
        except _OUTSIDE:
            return [np.full_like(x, np.nan) for x in self.plain]

    def _run(self, direction: Direction) -> tuple[Beside, list[Value]]:
        region, entries = self.region, self.entries
        departures: list[PathChanged] = []
        while True:
            machine = Beside(self.owner.budget, self.owner.sizes, region.level, direction)
            machine.jitter = machine.jittered if self.may_jitter else None
            machine.extreme = 8 if self.is_careful else machine.extreme
            value, *guards = region.values
            try:
                found = machine.run(
                    [*guards, value, *region.slopes], machine.entered(region, entries)
                )[len(guards) :]
            except PathChanged as departure:
                if self.other_path is None:
                    raise PathLeft(region.marks[0]) from None
                departures.append(departure)
                region, entries = self.other_path(self.region, departures)
                entries = {node: as_exact(x) for node, x in entries.items()}
                continue
            finally:
                self.has_jittered |= machine.has_jittered
                self.has_rounded_ties |= machine.off_by_rounding
            if [x.floats.shape for x in found] != [x.shape for x in self.plain]:
                raise ValueError("the shapes change beside the point")
            return machine, found

    def _finite_parts(self, direction: Direction) -> list[np.ndarray]:
        """The constant terms of Laurent series in the step, if the others are rounding errors.

        A constant that was rounded leaves such a pole, as `np.sqrt(2)` does in
        `(np.sqrt(2 + x) - np.sqrt(2)) / x`.
        """
        multiples, samples = range(1, 5 + self.region.level), []
        for multiple in multiples:
            machine, found = self._run(direction._replace(steps=multiple * direction.steps))
            samples.append([np.array(machine.wide(x, x.places()), object) for x in found])
        mp, numbers = machine.mp, machine.numbers
        assert numbers is not None
        assert direction.bits is not None
        powers = mp.matrix([[mp.mpf(t) ** (1 - k) for k in multiples] for t in multiples])
        fit = np.array(mp.inverse(powers).tolist(), object)
        fit *= np.array([[mp.ldexp(1, direction.bits * (1 - k))] for k in multiples], object)
        parts = []
        for plain, sampled in zip(self.plain, zip(*samples, strict=True), strict=True):
            self.owner.budget.spend(fit.size * plain.size, self.region.marks[0])
            terms = np.vectorize(numbers.rounded, [plain.dtype])(fit @ np.stack(sampled))
            rounding = np.finfo(plain.dtype).eps ** 0.75 * np.maximum(abs(terms[0]), 1)
            part = np.where((abs(terms[1:]) <= rounding).all(0), terms[0], np.inf)
            parts.append(np.where(np.isnan(terms[0]), np.nan, part).reshape(plain.shape))
        return parts
