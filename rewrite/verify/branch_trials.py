"""Trials of a stability rule's derivatives inside each of its branches, against mpmath.

Finite differences cannot see into a narrow branch, such as a series round 0, or a far tail.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradsmith.rewrite.verify import trials
from gradsmith.rewrite.verify.cases import Case, mixes_elements
from gradsmith.rewrite.verify.precise import true_value
from gradsmith.rewrite.verify.trials import REFUSALS, Trial, Values, agree, described
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node

_DIGITS = 400
# Loose, since a series that gives every digit of a value gives few of its second derivative.
_RELATIVE = 1e-2
_NEGLIGIBLE = 1e-6  # of the slope that the value's own size suggests


def _samples(case: Case, right: Node) -> Iterator[dict[Node, Any]]:
    """Each operand at each point in turn, beside ordinary values of the others."""
    rng, kind = np.random.default_rng(0), case.left.tensor_type
    points = trials.in_branches([case.left, right])
    for operand in filter(lambda x: trials.is_float(x.type), case.sources):
        for start in range(0, len(points), kind.size):
            chosen = np.resize(points[start : start + kind.size], kind.shape)
            yield case.sample(rng, trials.ORDINARY[1]) | {operand: chosen}


def _true_slope(slope: Node, values: Values, operands: list[Node], only: np.ndarray) -> Any:
    """Its limit from both sides, so a removable point has one and a kink has NaN."""
    sides = []
    for direction in (1, -1):
        steps = {x: direction * (1e-40 + 1e-14 * abs(values[x])) for x in operands}
        near = {**values, **{x: values[x] + step for x, step in steps.items()}}
        sides.append(true_value(slope, near, _DIGITS, only=only))
    above, below = sides
    if above is None or below is None:
        return np.nan
    return np.where(agree(above, below, _RELATIVE / 10, 1e-30), (above + below) / 2, np.nan)


def branch_trials(
    case: Case, right: Node, slopes: Mapping[Node, tuple[Node, Node]], seeds: Values, order: str
) -> Iterator[Trial]:
    """`slopes` has each operand's cotangent on the left side and on the right."""
    shape, operands = case.left.type.shape, list(slopes)
    is_plain = all(x is source and x.type.shape == shape for x, source in case.sources.items())
    if not is_plain or len(shape) != 2 or mixes_elements(case.left):
        return
    for sample in _samples(case, right):
        values = {**sample, **seeds}
        try:
            value = evaluate([right], values, by_reference=True)[0]
            found = {x: evaluate(list(pair), values) for x, pair in slopes.items()}
        except REFUSALS:
            continue
        least = np.min([abs(values[x]) for x in operands], axis=0)
        floor = _NEGLIGIBLE * abs(value) / np.maximum(least, 1) ** (1 if order == "first" else 2)
        floor += np.where(least == 0, 1e-30, 1e-290)  # the limit at 0 is taken a step away
        for operand, (old, new) in found.items():
            # A slope that is not finite is the recheck's to mend, and misleads nobody.
            differs = np.isfinite(value) & np.isfinite(new) & ~agree(new, old, _RELATIVE, floor)
            if not differs.any():
                continue
            left_slope, right_slope = slopes[operand]
            truth = _true_slope(left_slope, values, operands, differs)
            differs &= np.isfinite(truth) & ~agree(new, truth, _RELATIVE, floor)
            # Nor is a right formula to blame for its rounding.
            exact = (
                true_value(right_slope, values, _DIGITS, only=differs) if differs.any() else None
            )
            if exact is not None:
                differs &= np.isfinite(exact) & ~agree(exact, truth, _RELATIVE, floor)
            for at in map(tuple, np.argwhere(differs)[:1].tolist()):
                yield Trial(
                    True,
                    f"at {described(values, at, shape)}: the {order} derivative for "
                    f"{operand.attrs.name} is {new[at]}, and by mpmath {truth[at]}",
                )
        yield Trial(True)
