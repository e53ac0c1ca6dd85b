"""The ops that tell the recheck where derivatives are. Each gives its first operand.

Lowering erases them. A derivative's `level` is 1 more than that of any taken inside its function.
"""

from __future__ import annotations

from gradsmith.symbolic.ir.op import FIRST, Moves, Op
from gradsmith.symbolic.ops.shape import Item


def _first(x: Item, *_: object, **__: object) -> Item:
    return x


# The point at which a derivative is taken. `number` tells apart the leaves of one point.
varied = Op(
    "varied", _first, _first, moves=Moves.IDENTITY, batches=True, cost="free", foldable=False
)
# Takes (a derivative, the values that were differentiated, and perhaps the guards on their path).
# Along the axes before `axis`, each slice of the derivative belongs to one slice of the values.
derivative = Op("derivative", _first, _first, linear_in=FIRST, batches=True, cost="free")
# A threshold that allows for the dtype's rounding, and so shrinks in wide arithmetic.
rounding_level = Op(
    "rounding_level", _first, _first, moves=Moves.IDENTITY, batches=True, cost="free"
)

MARKS = (varied, derivative, rounding_level)
