"""The kernel that finds where a right-hand side jumps along a solution."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradsmith.solvers.ode.integrating import Trajectory, forward_integrator
from gradsmith.symbolic.ir.types import Array, Function

MOST_PIECES = 1000
FIXED = -1  # in place of a switch's number, for a piece whose end no parameter moves


class Change(NamedTuple):
    time: float
    number: int  # of the switch behind it, or FIXED
    level: float  # that switch's level then, or else the time
    before: Array  # the modes
    after: Array
    jumps: bool


class Search:
    """`switches(t, y)` gives each switch's mode, which is piecewise constant, and its level."""

    def __init__(
        self, path: Trajectory, rates: Function, switches: Function, accuracy: Array
    ) -> None:
        self.path, self.rates, self.switches = path, rates, switches
        self.tolerances, self.length = np.exp(accuracy), path.mesh[-1] - path.mesh[0]
        self.times = np.append(path.times[:, :-1:3], path.mesh[-1])
        modes, levels = zip(*[switches(t, path(t)) for t in self.times], strict=True)
        self.modes, self.ranges = np.nan_to_num(modes), np.nanmax(np.abs(levels), axis=0)

    def modes_at(self, t: float) -> Array:
        return np.nan_to_num(self.switches(t, self.path(t))[0])

    def changes(self) -> Iterator[Change]:
        for i in np.flatnonzero((self.modes[1:] != self.modes[:-1]).any(axis=1)):
            early, before = self.times[i], self.modes[i]
            while (before != self.modes[i + 1]).any():
                late = self.times[i + 1]
                while abs(late - early) > 1e-14 * max(abs(self.length), abs(late)):
                    middle = (early + late) / 2
                    is_early = (self.modes_at(middle) == before).all()
                    early, late = (middle, late) if is_early else (early, middle)
                # Tests that differ only by rounding make one change.
                late = late + 1e-12 * self.length
                is_last = (late - self.times[i + 1]) * self.length >= 0
                after = self.modes[i + 1] if is_last else self.modes_at(late)
                if (after != before).any():
                    yield self._change(early, late, before, after)
                early, before = late, after

    def _change(self, t: float, late: float, before: Array, after: Array) -> Change:
        y, number = self.path(t), int(np.argmax(before != after))
        old, new = self.rates(t, y), self.rates(late, self.path(late))
        allowed = (self.tolerances[1:] + self.tolerances[0] * abs(y)) / abs(self.length)
        allowed += 1e-7 * abs(old) + 4 * abs(
            old - self.rates(2 * t - late, self.path(2 * t - late))
        )
        jumps = bool(np.any(abs(new - old) > allowed))
        level, back = self.switches(t, y)[1][number], -1e-8 * self.length
        arriving, leaving = (
            1e8 * (level - self.switches(t + back, y + back * slope)[1][number])
            for slope in (old, new)
        )
        is_first = abs(t - self.times[0]) < 1e-11 * abs(self.length)
        if jumps and not is_first and arriving * leaving < -1e-6 * arriving**2:
            raise RuntimeError(
                f"the ODE's solution has no derivative here: from t = {t:g} on, it slides along a "
                "jump of the right-hand side; smooth the jump, as np.tanh does np.sign"
            )
        grazes = abs(arriving) <= (0 if jumps else 1e-2 * self.ranges[number])
        if is_first or grazes:
            return Change(t, FIXED, t, before, after, jumps)
        return Change(t, number, level, before, after, jumps)


def ode_pieces(
    start: float, state: Array, *operands: Any, switches: Function, **problem: Any
) -> tuple[int, Array]:
    """See `ops.pieces`."""
    accuracy, *settings, times = operands
    integrator = forward_integrator(len(state), accuracy, *settings, **problem)
    rates = integrator.rates
    end = integrator.sign * np.nanmax(integrator.sign * np.append(times, start))
    with np.errstate(all="ignore"):
        table = np.zeros((MOST_PIECES, 3 + len(switches(start, state)[0])))
        path = Trajectory(integrator, start, state, end)
        is_empty = end == start or not path.is_finite
        changes = [] if is_empty else list(Search(path, rates, switches, accuracy).changes())
    is_held = np.zeros(table.shape[1] - 3, bool)
    for change in changes:
        is_held |= change.jumps & (change.before != change.after)
    changes = [x for x in changes if (x.before != x.after)[is_held].any()]
    if len(changes) >= MOST_PIECES:
        raise RuntimeError(
            f"the ODE's right-hand side jumps {len(changes)} times, and a derivative can follow "
            f"{MOST_PIECES - 1}; solve it in parts, or smooth the jumps"
        )
    rows = [(*x[:3], x.before) for x in changes] + [
        (end, FIXED, end, x.after) for x in changes[-1:]
    ]
    for row, (*ending, modes) in zip(table, rows, strict=False):
        row[:3], row[3:] = ending, np.where(is_held, modes, np.nan)
    return len(rows), table
