"""The modelled time of each op, in nanoseconds."""

from __future__ import annotations

import math
from typing import Any

from gradsmith.symbolic.node import Node
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.types import TensorType

_FREE = {"variable", "parameter", "constant", "known_zeros", "size_value", "get", "broadcast"}
_VIEWS = {"reshape", "transpose", "diagonal", "require_shape"}
_CHEAP = {"add", "subtract", "multiply", "negative", "square", "accumulate", "masked_multiply"}
_EACH = {"divide": 0.6, "masked_divide": 0.7, "sqrt": 1.2, "where": 1.5, "power": 15.0}


def _size(shape: Any) -> int:
    return math.prod(dim if type(dim) is int else 100 for dim in shape)


def cost(node: Node) -> float:
    name = node.op.name
    if name in _FREE:
        return 1.0
    kinds = [x.type for x in (node, *node.operands) if isinstance(x.type, TensorType)]
    if name in _VIEWS or (name == "index" and len(node.operands) == 1) or not kinds:
        return 150.0
    size = max(_size(kind.shape) for kind in kinds)
    if isinstance(node.op, Elementwise):
        each = 0.3 if name in _CHEAP or kinds[0].dtype == bool else _EACH.get(name, 4.0)
        return (400.0 if kinds[0].shape else 40.0) + each * size
    if name == "contract":
        letters = node.attrs.subscripts
        sizes = dict(
            zip(letters.left + letters.right, kinds[1].shape + kinds[2].shape, strict=True)
        )
        return 600.0 + 0.04 * _size(sizes.values()) + 0.15 * sum(_size(k.shape) for k in kinds)
    if name in ("add_at", "assign_out_"):
        return 600.0 + 0.4 * _size(kinds[2].shape)
    return 1500.0 + 0.4 * size
