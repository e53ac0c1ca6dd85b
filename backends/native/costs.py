"""The modelled time of each op, in nanoseconds, on the assumption that it fuses."""

from __future__ import annotations

from gradsmith.backends import numpy as numpy_backend
from gradsmith.backends.common.expansion import computed_parts
from gradsmith.backends.native import host
from gradsmith.backends.native.planning.native_ops import (
    COMBINERS,
    CONTROL,
    ROUTINES,
    UPDATES,
    domain_of,
    is_generated,
    is_native,
    name_of,
    needs_library,
    volume,
)
from gradsmith.backends.native.planning.storing import cycles_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import is_view
from gradsmith.symbolic.ir.types import TensorType

_CYCLE = 0.3
_MEMORY = 2.0  # cycles to pass one vector through memory, which a call of NumPy forces
_ROUTINE = 10.0  # cycles for each element of an operand or a result
_CALL = 1000.0  # to leave one kernel and enter another


def cost(node: Node) -> float:
    return sum(map(_cost, computed_parts(node, is_native)))


def _cost(node: Node) -> float:
    name = name_of(node)
    if not node.operands or is_generated(node) or name in (*CONTROL, "get", "check"):
        return 1.0
    kinds = [x.type for x in (node, *node.operands) if isinstance(x.type, TensorType)]
    if name in ("argmax", "argmin"):  # two reductions, once expanded
        return 4.0 + _CYCLE * 1.5 * volume(node.operands[0].type.shape)
    is_inline = is_native(node) and not needs_library(node)
    if name in ROUTINES and is_inline:
        return _CYCLE * _ROUTINE * sum(volume(kind.shape) for kind in kinds)
    if not is_inline:
        size = sum(volume(kind.shape) * kind.dtype.itemsize for kind in kinds)
        return numpy_backend.cost(node) + _CALL + _CYCLE * _MEMORY * size / host.VECTOR_BYTES
    if is_view(node):
        return 1.0
    shape, cycles = domain_of(node)[0], cycles_of(node)
    if name in UPDATES:
        shape = node.operands[1].type.shape
    if name in (*UPDATES, "index") and any(x.shape for x in kinds[2 + (name in UPDATES) :]):
        cycles = 12.0  # one element at a time, each with its bounds check
    width = max(4, *(kind.dtype.itemsize for kind in kinds)) / host.VECTOR_BYTES
    stored = volume(node.type.shape) if name in COMBINERS else 0
    cycles += 0.25 * (name in COMBINERS)
    return 2.0 + _CYCLE * (cycles + width * (cycles * volume(shape) + _MEMORY * stored))
