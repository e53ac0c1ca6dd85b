"""How large a traced Python int may be, in bits: the base-2 logarithm of its largest value.

An int of which nothing is known is taken for a counter. `count_bits` says how large those get.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.symbolic.ir.graph import bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.ops.control import cond, region
from gradsmith.symbolic.tracer.traced_ints import COUNT_BITS

MOST_UNROLLED = 1000  # iterations; a longer loop checks its ints as it runs instead
SHORT_COUNT_BITS = math.log2(MOST_UNROLLED)

_ARITHMETIC = (
    "add", "subtract", "multiply", "power", "left_shift", "square", "remainder", "floor_divide",
)  # fmt: skip
_CHOOSING = ("where", "maximum", "minimum", "negative", "absolute", "cast")
_DEPTH = 8
_MORE_IN_DATA = 2  # bits in `int(x)` or an array's item, so that a product of two is checked
# What loops carry and leave, which the graph does not show. By `count_bits`.
_FROM_LOOPS: weakref.WeakKeyDictionary[Node, dict[float, float]] = weakref.WeakKeyDictionary()


def bits_of(node: Node, count_bits: float) -> float:
    return _bits(node, count_bits, {}, _DEPTH)


def result_bits(op: str, operands: Sequence[Node], count_bits: float) -> float:
    return _combined(op, [bits_of(x, count_bits) for x in operands])


def note_carried(steps: Mapping[Node, Node], initial: Mapping[Node, Node]) -> None:
    """Estimate a loop's carried ints from their first values, and those after an iteration."""
    orders = {x: [y for y in topological_order([steps[x]]) if y.type == INT] for x in steps}

    def after(carried: Node, bits: float, count_bits: float) -> float:
        given = {carried: bits}
        for node in orders[carried]:  # in order, so that no chain is too deep
            given[node] = _bits(node, count_bits, given, _DEPTH)
        return given[steps[carried]]

    for carried in [*steps] * min(len(steps), 3):  # one may add up another
        found = {}
        for count_bits in (COUNT_BITS, SHORT_COUNT_BITS):
            step = after(carried, -math.inf, count_bits)
            adds_up = after(carried, step, count_bits) > step + 0.5
            first = bits_of(initial[carried], count_bits) if carried in initial else 0
            found[count_bits] = max(count_bits, first, step + count_bits * adds_up)
        _FROM_LOOPS[carried] = found


def note_as_large_as(result: Node, inner: Node) -> None:
    """`result` holds what `inner`, a value in a loop, came to."""
    counts = (COUNT_BITS, SHORT_COUNT_BITS)
    _FROM_LOOPS[result] = {x: max(x, bits_of(inner, x)) for x in counts}


def _combined(op: str, bits: Sequence[float]) -> float:
    first, last = bits[0], bits[-1]
    exponent = 2 ** min(last, 8)
    found = {
        "power": max(first, 0) * exponent, "left_shift": first + exponent, "multiply": first + last,
        "square": first + last, "remainder": last, "floor_divide": first,
    }  # fmt: skip
    return found.get(op, float(np.logaddexp2(first, last)))


def _bits(node: Node, count_bits: float, given: Mapping[Node, float], depth: int) -> float:
    def below(operand: Node) -> float:
        return _bits(operand, count_bits, given, depth - 1)

    if node in given:
        return given[node]
    if node.op is constant:
        return math.log2(np.max(np.abs(node.attrs.value.array.astype(float)), initial=1))
    if node in _FROM_LOOPS:
        return _FROM_LOOPS[node][count_bits]
    kind, name, operands = node.type.dtype.kind, node.op.name, node.operands
    if kind == "b":
        return 0
    if kind not in "iu":
        return count_bits + _MORE_IN_DATA
    if not depth:
        return count_bits
    if name == "constant_power":
        return abs(node.attrs.exponent) * max(below(operands[0]), 0)
    if name in _ARITHMETIC:
        return _combined(name, list(map(below, operands)))
    if name == "index":
        return below(operands[0])
    if name in _CHOOSING or (node.op.moves and operands):
        return max(map(below, operands))
    if name == "get" and (holder := operands[0]).op in (cond, region):
        outer = {i: below(x) for i, x in enumerate(holder.operands) if x.type == INT}
        return max(
            _bits(
                body.outputs[node.attrs.item],
                count_bits,
                {body.parameters[i]: bits for i, bits in outer.items()},
                depth - 1,
            )
            for body in bodies_of(holder).values()
        )
    return count_bits + _MORE_IN_DATA * bool(node.type.shape)
