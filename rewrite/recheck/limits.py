"""Running a graph with each derivative at a singular point replaced by its limit."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.recheck.agreement import are_close, limits_of
from gradsmith.rewrite.recheck.regions import Region, outermost
from gradsmith.rewrite.recheck.sides import (
    FINE,
    AtThePoint,
    Beside,
    Direction,
    OtherPath,
    Sides,
    as_exact,
)
from gradsmith.rewrite.wide.machine import Frame, Machine
from gradsmith.rewrite.wide.values import Budget, OverBudget, Unavailable, Value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.recheck_marks import derivative

BUDGET = 2_000_000  # operations, for one call
_FOR_VALUES = 100_000  # of those, to learn whether the function itself is finite
# Overflow fills a region, in which an optimiser may stay for many calls.
_AFTER_OVERFLOW = 200_000


class NothingToMend(Exception):
    """The only derivative of a graph stays as it is."""


class Recheck(Machine):
    """Runs in floats, but for the derivatives.

    With `always`, each of their elements is computed in wide numbers. `failure` is why one was
    left unchecked.
    """

    def __init__(self, budget: Budget, sizes: Mapping[Any, int], *, always: bool = False) -> None:
        super().__init__(budget, sizes)
        self.always = always
        self.has_changed = False
        self.has_met_nans = False  # compiled code gave results that are not finite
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
        found = self._derivatives(region, {x: as_exact(frame[x]) for x in region.entries})
        frame.update({x: Value(x, y) for x, y in zip(region.marks, found, strict=True)})
        return frame[node]

    def _derivatives(self, region: Region, entries: Frame) -> list[np.ndarray]:
        at_point = AtThePoint(self.budget, self.sizes)
        frame = at_point.entered(region, entries)
        is_only = self.only is not None and region.marks == self.only.marks
        plain = functools.cache(lambda: [x.floats for x in at_point.run(region.slopes, frame)])
        limits = None
        try:
            value = self._value(region, entries, at_point, frame)
            # An inner derivative may yet be mended, and a function may not.
            if region.level > 1 or np.isfinite(value).any():
                slopes = plain()
                is_due = self.always or at_point.singular
                limits = self._limits(region, entries, value, slopes) if is_due else slopes
        except Unavailable as failure:
            if isinstance(failure, OverBudget) and at_point.singular:
                failure.line = at_point.singular.origin or failure.line
            failure.line = failure.line or region.marks[0].origin
            if is_only or self._is_strict or isinstance(failure, OverBudget):
                raise
            self.failure = self.failure or failure
        if limits is None and is_only:
            raise NothingToMend
        limits = limits or [np.full_like(x, np.nan) for x in plain()]
        if self._is_strict:
            return limits
        differs = [
            ~np.isnan(new) & ((new != old) if self.always else ~are_close(new, old, 0.85))
            for new, old in zip(limits, plain(), strict=True)
        ]
        self.has_changed |= any(map(np.any, differs))
        return list(map(np.where, differs, limits, plain()))

    def _value(self, region: Region, entries: Frame, plain: Machine, frame: Frame) -> np.ndarray:
        """The function at the point. If floats overflow on the way, wide numbers may not."""
        budget, whole = self.budget, self.budget.limit
        left_range: set[str] = set()
        if self.has_met_nans:
            budget.limit = min(whole, budget.spent + _FOR_VALUES * region.level**2)
        try:
            with np.errstate(over="call", under="call", call=lambda kind, _: left_range.add(kind)):
                value = plain.run(region.values, frame)[0].floats
            if region.level == 1 and left_range and not np.isfinite(value).all():
                exact = Beside(budget, self.sizes, 0, Direction(0, 0, FINE))
                exact.jitter = exact.jittered
                value = exact.run(region.values[:1], dict(entries))[0].floats
        finally:
            is_lasting = "overflow" in left_range and not self.always
            budget.limit = min(whole, budget.spent + _AFTER_OVERFLOW) if is_lasting else whole
        return value

    def _limits(
        self, region: Region, entries: Frame, value: np.ndarray, plain: list[np.ndarray]
    ) -> list[np.ndarray] | None:
        if region.level > 1:
            inner = Recheck(self.budget, self.sizes, always=self.always)
            inner._is_strict, inner.other_path = True, self.other_path
            value = inner.run(region.values[:1], dict(entries))[0].floats
        if not np.isfinite(value).any():
            return None
        sides = Sides(self, region, entries, [value, *plain], self.other_path)
        sides.is_all_wide, sides.may_jitter = self.always, not self.always
        return limits_of(sides)
