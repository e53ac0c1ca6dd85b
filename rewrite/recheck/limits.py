"""A derivative at a singular point, as its limit from several sides.

The derivative's own graph runs a tiny step away from the point: along one direction and its
opposite, and then along another pair with a far smaller step. Where the function is continuous
and the sides inside its domain agree, their common value is the derivative.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradsmith.rewrite.recheck.regions import Region, outermost, unmarked_inputs, walk
from gradsmith.rewrite.wide.machine import Frame, Machine
from gradsmith.rewrite.wide.numbers import Numbers, Wide
from gradsmith.rewrite.wide.values import Budget, OverBudget, Places, Plan, Unavailable, Value
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.tracer.paths import PathChanged

BUDGET = 2_000_000  # operations, for one call
_SHARE_FOR_VALUES = 1 / 20  # of it, to learn whether the function itself is finite
_COARSE, _FINE = 100, 132  # the steps are 2 to minus these, relative to the point
# Rules hold these as floats, whose rounding a singular formula would magnify.
_CONSTANTS: dict[float, Callable[[Any], Wide]] = {
    math.log(2): lambda mp: mp.log(2),
    math.log(10): lambda mp: mp.log(10),
    2 / math.sqrt(math.pi): lambda mp: 2 / mp.sqrt(mp.pi),
    -2 / math.sqrt(math.pi): lambda mp: -2 / mp.sqrt(mp.pi),
    math.sqrt(2 * math.pi): lambda mp: mp.sqrt(2 * mp.pi),
    1 / math.sqrt(2 * math.pi): lambda mp: 1 / mp.sqrt(2 * mp.pi),
}


class Direction(NamedTuple):
    seed: int
    sign: int  # 0 stays at the point
    bits: int | None  # of the step; None for one that is large beside the dtype's rounding
    is_mixed: bool = False  # elements move either way


class Side(NamedTuple):
    """What a run beside the point gave."""

    values: np.ndarray
    slopes: list[np.ndarray]


# For a side that leaves the traced path at a guard: the region on that path, with its entries.
OtherPath = Callable[[Region, list[PathChanged]], tuple[Region, Frame]]


class PathLeft(Unavailable):
    """A side leaves the path that was traced, and no other graph can be had."""


class _Graphs(Machine):
    """Leaves out the values that inner marks keep."""

    def order(self, outputs: Sequence[Node], frame: Frame) -> list[Node]:
        return walk(outputs, lambda node: () if node in frame else unmarked_inputs(node))


class _Beside(_Graphs):
    """Moves every point at which a derivative is taken."""

    def __init__(self, owner: Recheck, level: int, direction: Direction) -> None:
        super().__init__(owner.budget, owner.sizes, Numbers.with_precision(_FINE * (5 + level)))
        assert self.numbers is not None
        self.direction, self.mp = direction, self.numbers.mp
        if direction.sign:
            self.near_zero = self.mp.ldexp(1, -16 * (direction.bits or 64))
        self.has_jittered = False
        self._random = random.Random(repr(direction))

    def jittered(self, dtype: np.dtype) -> Wide:
        self.has_jittered = True
        return self.mp.convert(self._random.uniform(-1, 1) * float(np.finfo(dtype).eps))

    def value_of(self, node: Node, frame: Frame) -> Any:
        if node.op is varied:
            return self.moved(node, frame[node.operands[0]])
        if node.op is check and not frame[node.operands[1]]:
            is_guard = node.attrs.failure.error is PathChanged
            return super().value_of(node, frame) if is_guard else _refuse()
        value = super().value_of(node, frame)
        fill = fill_value(node)
        if fill is not None and fill.dtype == np.float64 and float(fill) in _CONSTANTS:
            exact = _CONSTANTS[float(fill)](self.mp)
            value.planner = lambda places: Plan([], lambda: [exact] * len(places))
        return value

    def moved(self, node: Node, point: Value) -> Value:
        mp, (seed, sign, bits, is_mixed) = self.mp, self.direction
        step = sign * mp.ldexp(1, -(bits or np.finfo(point.dtype).nmant - 9))

        def shift(place: int, x: Wide) -> Wide:
            draw = random.Random(hash((seed, node.attrs.level, node.attrs.number, place))).random
            parts = [(1 + draw()) * (-1 if is_mixed and draw() < 0.5 else 1) for _ in "ri"]
            along = mp.mpc(*parts) if point.dtype.kind == "c" else parts[0]
            return x + step * along * (abs(x) or 1) if mp.isfinite(x) else x

        def plan(places: Places) -> Plan:
            compute = lambda numbers: list(map(shift, places.tolist(), numbers))
            return Plan([(point, places)], compute, 5 * len(places))

        result = Value(node, point.floats, plan, moves=True)
        result.hot = point.hot
        return result


def _refuse() -> NoReturn:
    raise ValueError("the function refuses this point")


class _AtThePoint(_Graphs):
    def value_of(self, node: Node, frame: Frame) -> Any:
        if node.op is varied:
            return Value(node, frame[node.operands[0]].floats, moves=True)
        return super().value_of(node, frame)


class NothingToMend(Exception):
    """The only derivative of a graph stays as it is."""


class Recheck(Machine):
    """Runs a graph in floats, with each derivative replaced by its limit where that differs.

    With `always`, every element is computed in wide numbers. `failure` is why a derivative was
    left unchecked.
    """

    def __init__(self, budget: Budget, sizes: Mapping[Any, int], *, always: bool = False) -> None:
        super().__init__(budget, sizes)
        self.always = always
        self.has_changed = False
        self.failure: Unavailable | None = None
        self.other_path: OtherPath | None = None
        self.only: Region | None = None  # the one derivative that the run is for
        # For the values of an outer derivative: NaN where an inner one does not exist.
        self._is_strict = False
        self._regions: dict[Node, Region] = {}

    def order(self, outputs: Sequence[Node], frame: Frame) -> list[Node]:
        order, regions = outermost(outputs, frame)
        self._regions |= regions
        return order

    def value_of(self, node: Node, frame: Frame) -> Any:
        if node.op is not derivative:
            return super().value_of(node, frame)
        region = self._regions[node]
        found = self._derivatives(region, {x: _exact(frame[x]) for x in region.entries})
        frame.update({x: Value(x, y) for x, y in zip(region.marks, found, strict=True)})
        return frame[node]

    def _derivatives(self, region: Region, entries: Frame) -> list[np.ndarray]:
        at_point = _AtThePoint(self.budget, self.sizes)
        frame = entries | {x: Value(x, entries[x].floats, moves=True) for x in region.points}
        is_only = self.only is not None and region.marks == self.only.marks
        plain = functools.cache(lambda: [x.floats for x in at_point.run(region.slopes, frame)])
        limits = None
        try:
            if region.level == 1:
                values = self._values(region, entries, at_point, frame)
            if region.level > 1 or np.isfinite(values).any():
                plain()
                at_point.run(region.values, frame)
                if not (self.always or at_point.singular):
                    limits = plain()
                else:
                    if region.level > 1:
                        values = self._inner_limits(region, entries)
                    if np.isfinite(values).any():
                        limits = self._limits(region, entries, values, plain())
        except Unavailable as failure:
            if isinstance(failure, OverBudget) and at_point.singular:
                failure.line = at_point.singular.origin or failure.line
            if is_only or self._is_strict or isinstance(failure, OverBudget):
                raise
            self.failure = self.failure or failure
        if limits is None and is_only:
            raise NothingToMend
        limits = limits or [np.full_like(x, np.nan) for x in plain()]
        if self._is_strict:
            return limits
        differs = [
            ~np.isnan(new) & ((new != old) if self.always else ~_close(new, old, 0, 0.85))
            for new, old in zip(limits, plain(), strict=True)
        ]
        self.has_changed |= any(map(np.any, differs))
        return list(map(np.where, differs, limits, plain()))

    def _values(self, region: Region, entries: Frame, plain: Machine, frame: Frame) -> np.ndarray:
        """The function at the point. If floats overflow on the way, wide numbers may not."""
        held = max(self.budget.left - BUDGET * _SHARE_FOR_VALUES, 0)
        self.budget.left -= held
        try:
            left_range: list[object] = []
            with np.errstate(over="call", under="call", call=lambda *x: left_range.append(x)):
                values = plain.run(region.values, frame)[0].floats
            if left_range and not np.isfinite(values).all():
                exact = _Beside(self, 0, Direction(0, 0, _FINE))
                exact.jitter = exact.jittered
                return exact.run(region.values[:1], dict(entries))[0].floats
            return values
        finally:
            self.budget.left += held

    def _inner_limits(self, region: Region, entries: Frame) -> np.ndarray:
        inner = Recheck(self.budget, self.sizes, always=self.always)
        inner._is_strict, inner.other_path = True, self.other_path
        return inner.run(region.values[:1], dict(entries))[0].floats

    def _limits(
        self, region: Region, entries: Frame, values: np.ndarray, plain: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Each slope's limit, and NaN where it has none."""
        sides = _Sides(self, region, entries, values, plain)
        limits = sides.limits()
        if sides.is_off_by_rounding:
            sides.is_careful = True
            limits = sides.limits()
        if sides.has_jittered and any(np.isnan(x).any() for x in limits) and sides.is_in_doubt:
            sides.may_jitter = False
            limits = sides.limits()
        return limits


def _exact(value: Any) -> Any:
    return list(map(_exact, value)) if isinstance(value, list) else Value(value.node, value.floats)


def _close(x: np.ndarray, y: np.ndarray, floor: Any, digits: float) -> np.ndarray:
    """Whether two finite numbers agree in that share of their digits, or to within `floor`."""
    tolerance = np.finfo(x.dtype).eps ** digits * np.minimum(abs(x), abs(y))
    return np.isfinite(x) & np.isfinite(y) & (abs(x - y) <= tolerance + floor)


def _largest(arrays: Sequence[np.ndarray]) -> float:
    return max(float(np.max(abs(x), initial=0, where=np.isfinite(x))) for x in arrays)


def _shrinks(sizes: np.ndarray) -> np.ndarray:
    """Whether what the two coarse sides give, if inside the domain, vanishes with the step."""
    coarse, fine = np.fmax.reduce(sizes[:2]), np.fmax.reduce(sizes[2:4])
    return np.isfinite(coarse) & (fine <= coarse / 64)


class _Sides:
    """The runs beside one point, and the verdict on them."""

    def __init__(
        self, owner: Recheck, region: Region, entries: Frame, values: np.ndarray, plain: list[Any]
    ) -> None:
        self.owner, self.region, self.entries = owner, region, entries
        self.values, self.plain = values, plain
        self.may_jitter = not owner.always
        self.is_careful = False  # the point is singular only as floats round
        self.has_jittered = self.is_off_by_rounding = self.is_in_doubt = False

    def limits(self) -> list[np.ndarray]:
        sides = [self._side(Direction(1, sign, _COARSE)) for sign in (1, -1)]
        is_inside = [np.isfinite(side.values) for side in sides]
        # At the edge of the domain, mixed signs would leave it.
        is_mixed = all((inside | ~np.isfinite(self.values)).all() for inside in is_inside)
        sides += [self._side(Direction(2, sign, _FINE, is_mixed)) for sign in (1, -1)]
        if self.is_careful:
            sides += [self._side(Direction(3, sign, None)) for sign in (1, -1)]
        values = np.stack([side.values for side in sides])
        inside = self._per_slice(~np.isnan(values), 1)
        slopes = [np.stack(found) for found in zip(*[side.slopes for side in sides], strict=True)]
        limits = self._agreed(slopes, inside)
        floor = 64 * np.finfo(values.dtype).eps * _largest([self.values, *limits])
        is_near = _close(values[:4], self.values, floor, 0.75) | np.isnan(values[:4])
        is_continuous = is_near.all(0) | _shrinks(abs(values - self.values))
        exists = self._per_slice(is_continuous & np.isfinite(self.values), 0)
        exists = exists & inside[:2].any(0) & inside[2:4].any(0)
        # A kink's sides differ by more than a rounded sum could explain, and less than a pole's.
        self.is_in_doubt = not exists.all() or any(
            (np.isnan(limit) & _shrinks(1 / abs(found))).any()
            for limit, found in zip(limits, slopes, strict=True)
        )
        return [np.where(_spread(exists, x), x, np.nan).astype(x.dtype) for x in limits]

    def _per_slice(self, holds: np.ndarray, leading: int) -> np.ndarray:
        return holds.all(tuple(range(leading + self.region.marks[0].attrs.axis, holds.ndim)))

    def _agreed(self, slopes: list[np.ndarray], inside: np.ndarray) -> list[np.ndarray]:
        """For each element, the common value of the sides inside the domain, or NaN."""
        masks = [_spread(inside, found) for found in slopes]
        slopes = [np.where(mask, x, np.nan) for mask, x in zip(masks, slopes, strict=True)]
        finest = [np.where(mask[2], x[2], x[3]) for mask, x in zip(masks, slopes, strict=True)]

        def agree(floor: float) -> list[np.ndarray]:
            limits = []
            for found, fine, mask in zip(slopes, finest, masks, strict=True):
                eps = np.finfo(found.dtype).eps
                is_zero = _shrinks(abs(found)) & (np.isfinite(found) | ~mask)[:4].all(0)
                is_same = (_close(found, fine, 16 * eps * floor, 0.6) | ~mask)[:4].all(0)
                limit = np.where(is_zero, 0, np.where(is_same, fine, np.nan)).astype(found.dtype)
                far = _close(found[4:], limit, eps**0.25 * max(floor, 1), 0.25) | ~mask[4:]
                limits.append(np.where(far.all(0), limit, np.nan).astype(found.dtype))
            return limits

        return agree(_largest(agree(0)))

    def _side(self, direction: Direction) -> Side:
        region, entries = self.region, self.entries
        departures: list[PathChanged] = []
        while True:
            machine = _Beside(self.owner, self.region.level, direction)
            machine.jitter = machine.jittered if self.may_jitter else None
            machine.extreme = 8 if self.is_careful else machine.extreme
            frame = entries | {x: machine.moved(x, entries[x]) for x in region.points}
            try:
                with contextlib.suppress(*_OUTSIDE):
                    try:
                        return self._run(machine, region, frame)
                    except PathChanged as departure:
                        departures.append(departure)
                    if self.owner.other_path is None:
                        raise PathLeft(region.marks[0])
                    region, entries = self.owner.other_path(self.region, departures)
                    continue
                nans = [np.full_like(x, np.nan) for x in (self.values, *self.plain)]
                return Side(nans[0], nans[1:])
            finally:
                self.has_jittered |= machine.has_jittered
                self.is_off_by_rounding |= machine.off_by_rounding

    def _run(self, machine: Machine, region: Region, frame: Frame) -> Side:
        values = machine.run(region.values[::-1], frame)[-1]  # the guards first
        slopes = machine.run(region.slopes, frame)
        for value in slopes if self.owner.always else ():
            machine.refine(value, np.ones(value.floats.shape, bool))
        found = [x.floats for x in (values, *slopes)]
        if [x.shape for x in found] != [x.shape for x in (self.values, *self.plain)]:
            raise ValueError("the shapes change beside the point")
        return Side(found[0], found[1:])


# By these the function refuses a point: a failed check, a singular matrix or a bad index.
_OUTSIDE = (ArithmeticError, IndexError, ValueError)


def _spread(mask: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A mask on the leading axes of `like`, in its shape."""
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim)), like.shape)
