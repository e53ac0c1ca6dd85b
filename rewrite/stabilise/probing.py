"""What an elementwise op does at 0 and at infinity, found by trying it on numbers."""

from __future__ import annotations

import functools
import math

import numpy as np

from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import FLOAT

Point = tuple[float, ...]
# These stand for any ordinary number. As exponents they are a root, a power and a pole.
ORDINARY = (0.4, 1.6, -1.3)
_HUGE = 1e30


@functools.lru_cache(maxsize=1 << 14)
def value_at(op: Op, attrs: Attrs, point: Point) -> float:
    with np.errstate(all="ignore"):
        if function := op.function or op.reference:
            return float(function(*map(np.float64, point), **dict(attrs)))
        operands = [pattern_variable(i, FLOAT) for i in range(len(point))]
        graph = _decomposed(op.node(*operands, **dict(attrs)))
        return float(evaluate([graph], dict(zip(operands, np.array(point), strict=True)))[0])


@functools.lru_cache(maxsize=256)
def _decomposed(node: Node) -> Node:
    if node.op.kernel or not node.op.decompositions:
        return node
    inside = {x: x for x in node.operands}
    return transform([node.op.decompositions[0].expand(node)], _decomposed, inside)[0]


def _with_infinity_as(size: float, point: Point) -> Point:
    return tuple(math.copysign(size, x) if math.isinf(x) else x for x in point)


def is_steep(op: Op, attrs: Attrs, point: Point, operand: int) -> bool:
    """Whether the slope for this operand grows without bound towards the point."""
    near = _with_infinity_as(_HUGE, point)

    def slope(step: float) -> float:
        moved = (*near[:operand], near[operand] + step, *near[operand + 1 :])
        return abs((value_at(op, attrs, moved) - value_at(op, attrs, near)) / step)

    if near != point:
        return not slope(1e-3 * max(abs(near[operand]), 1)) < 1e6
    slopes = [(slope(side * 1e-12), slope(side * 1e-6)) for side in (1, -1)]
    known = [(close, far) for close, far in slopes if not math.isnan(close + far)]
    return not known or any(close > 1.05 * far + 1e-3 or far == math.inf for close, far in known)


def forgives_overflow(op: Op, attrs: Attrs, point: Point) -> bool:
    """Whether infinity gives what a number just out of range would. For a logarithm it does not."""
    limit, near = (value_at(op, attrs, x) for x in (point, _with_infinity_as(1e300, point)))
    return abs(near) > _HUGE if math.isinf(limit) else abs(near - limit) < 1 / _HUGE
