"""Telling from floats which elements of an elementwise op they may have got wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.wide.arrays import Step
from gradsmith.rewrite.wide.numbers import Wide
from gradsmith.rewrite.wide.values import Places, Value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_BETWEEN_TWO = (*COMPARISONS, "share_of_larger", "maximum", "minimum", "fmax", "fmin")
_AT_ZERO = ("absolute", "sign", "heaviside", "relu", "relu_grad", "leaky_relu", "elu")
_ROOTS = ("norm_root", "sqrt")
# For each op with a kink or a step, where its operands, arrays or tensors, are on it.
_TIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_BETWEEN_TWO, lambda x, y: x == y),
    **dict.fromkeys((*_AT_ZERO, *_ROOTS, "softsign"), lambda x, *_: x == 0),
    **dict.fromkeys(("floor", "ceil", "trunc", "fraction"), lambda x: x == np.floor(x)),
    **dict.fromkeys(("remainder", "fmod", "floor_divide"), lambda x, y: x % y == 0),
    "rint": lambda x: x - np.floor(x) == 0.5,
    "copysign": lambda x, y: (x == 0) | (y == 0),
    **dict.fromkeys(("hypot", "arctan2"), lambda x, y: (x == 0) & (y == 0)),
}
_CONTINUOUS = (
    *("absolute", "maximum", "minimum", "fmax", "fmin"),
    *("relu", "leaky_relu", "elu", "softsign", "hypot", *_ROOTS),
)
# Where the domain ends although the value is finite.
_EDGES = dict.fromkeys((*_ROOTS, "power", "constant_power", "entr"), 0)
_EDGES |= dict.fromkeys(("arcsin", "arccos", "arccosh"), 1)
_DIFFERENCES = ("add", "subtract", "accumulate", "log", "one_minus_square", "sin", "cos", "tan")
_MOST_KNOTS = 1000
_FAR_BEYOND_A_STEP = -85  # a binary exponent


def _is_extreme_of_many(node: Node) -> bool:
    while node.op.moves >= Moves.VIEW:
        node = node.operands[0]
    return node.op.built_in and node.op.name in ("max", "min")


def tie_test(node: Node) -> Callable[..., Any] | None:
    """From the operands of a kink or a step to where they are on it; None for any other node.

    Comparisons with an array's own maximum always tie, and `x != x` only looks for NaN.
    """
    if not (node.op.built_in and node.operands and node.op.is_elementwise):
        return None
    if not any(x.type.dtype.kind in "fc" for x in node.operands):
        return None
    if node.op.name == "cast":
        return _TIES["sign"] if node.type.dtype == bool else None
    is_trivial = node.operands[0] is node.operands[-1] or any(
        map(_is_extreme_of_many, node.operands)
    )
    return None if node.op.name in COMPARISONS and is_trivial else _TIES.get(node.op.name)


def is_step(node: Node) -> bool:
    """Whether an op that has a `tie_test` jumps there."""
    return node.op.name not in _CONTINUOUS


def _any(masks: Sequence[np.ndarray]) -> Any:
    return functools.reduce(np.logical_or, masks, np.False_)


def suspect_elements(node: Node, operands: Sequence[Value], floats: np.ndarray) -> np.ndarray:
    arrays = [x.floats for x in operands]
    suspect = _any([x.hot for x in operands if x.hot is not None])
    test = tie_test(node)
    if test and is_step(node) and any(x.moves and not x.is_stopped for x in operands):
        ties = test(*arrays) & np.isfinite(arrays[0])
        # A whole grid on its knots, as in interpolation, keeps the slopes of one side.
        if node.op.name != "floor" or np.count_nonzero(ties) <= _MOST_KNOTS:
            suspect = suspect | ties
    if node.op.name in _EDGES and operands[0].moves and getattr(node.attrs, "exponent", 0.5) % 1:
        suspect = suspect | (abs(arrays[0]) == _EDGES[node.op.name])
    if node.op.name == "masked_divide":
        # Its zero may be no discarded value, but one that vanishes as fast as the divisor.
        suspect = suspect | ((arrays[1] == 0) & (operands[0].moves and operands[1].moves))
    if floats.dtype.kind in "fc" and not np.isfinite(floats).all():
        # A NaN from finite numbers other than 0 is an operand outside the domain, and real.
        may_mend = ~np.isnan(floats) | _any([x == 0 for x in arrays]) | (floats.dtype.kind == "c")
        is_new = ~np.isfinite(floats) & ~_any([~np.isfinite(x) for x in arrays])
        suspect = suspect | (is_new & may_mend)
    return np.broadcast_to(suspect, floats.shape)


def is_off_by_rounding(
    step: Step,
    places: Places,
    floats: np.ndarray,
    operands: Sequence[list[Wide]],
    found: Sequence[Wide],
) -> bool:
    """Whether a difference is lost in floats, and in wide numbers more than the step explains."""
    name, mag = step.node.op.name, step.mp.mag
    if name in _BETWEEN_TWO:
        x, y = (value.at(places) for value in step.operands)
        pairs = [(operands[0][i] - operands[1][i], x[i]) for i in np.flatnonzero(x == y).tolist()]
    elif name in _DIFFERENCES:
        x = step.operands[0].at(places)
        is_lost = (abs(floats) <= 4 * np.finfo(floats.dtype).eps * abs(x)) & np.isfinite(x)
        pairs = [(found[i], x[i]) for i in np.flatnonzero(is_lost).tolist()]
    else:
        return False
    return any(mag(gap) - mag(abs(size.item()) or 1) > _FAR_BEYOND_A_STEP for gap, size in pairs)
