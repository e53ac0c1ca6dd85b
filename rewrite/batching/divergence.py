"""Whether lanes that part ways inside a loop are better computed in turn.

A batch merges what its lanes did by selecting between whole arrays, or by joining them. In a loop
that writes one element at a time that takes quadratic time, and a loop over the lanes does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.rewrite.loops.parts import guessed_size
from gradsmith.symbolic.ir.graph import bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import LOOPS, scan
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.shape import concatenate
from gradsmith.symbolic.tracer.tensor import get

_ASSUMED_ITERATIONS = 10
# What Python takes to run an op, in units of the time to select one element.
_SCALAR_OP, _ARRAY_OP = 40, 400


def _total(
    outputs: Sequence[Node], cost: Callable[[Node, bool], int], in_loop: bool = False
) -> int:
    total = 0
    for node in topological_order(outputs):
        count = fill_value(node.operands[0]) if node.op is scan else None
        iterations = _ASSUMED_ITERATIONS if count is None else max(int(count), 0)
        repeats = node.op in LOOPS
        inside = sum(_total(x.outputs, cost, in_loop or repeats) for x in bodies_of(node).values())
        total += cost(node, in_loop) + (iterations if repeats else 1) * inside
    return total


def _overhead(node: Node, in_loop: bool) -> int:
    if not node.operands or node.op is get:
        return 0
    is_scalar = not all(getattr(x.type, "shape", ()) for x in (node, *node.operands[:2]))
    return _SCALAR_OP if is_scalar else _ARRAY_OP


def _merged(outputs: Sequence[Node], first_axis: int) -> int:
    """How many elements the loops select or join in all, counting the axes from `first_axis` on."""

    def elements(node: Node, in_loop: bool) -> int:
        is_counted = in_loop and node.op in (where, concatenate)
        return guessed_size(node.type.shape[first_axis:]) if is_counted else 0

    return _total(outputs, elements)


def is_better_in_turn(example: Sequence[Node], batched: Sequence[Node]) -> bool:
    """`example` is the graph for one lane, and `batched` the array code for all of them."""
    merging = _merged(batched, 1) - _merged(example, 0)
    return merging > 0 and merging > _total(example, _overhead)
