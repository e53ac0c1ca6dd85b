"""Where the code can afford to read better."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TapeType, TensorType
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.control import LOOPS

# The everyday form of a call takes some 0.3 µs more: 3% of a pass over this many elements.
LARGE = 20_000


def hides_calls(outputs: Sequence[Node]) -> bool:
    """Whether the graph's large arrays take so long that its calls on small ones do not count."""
    sizes = [
        assumed_size(node.type.shape)
        for node in topological_order(outputs)
        if isinstance(node.type, TensorType) and node.type.shape and not node.is_constant
        if node.operands and node.op.moves < Moves.VIEW
    ]
    return sum(sizes) > LARGE * sum(size < LARGE for size in sizes)


def tapes_that_only_loops_read(
    order: Sequence[Node], outputs: Sequence[Node]
) -> set[tuple[Node, int]]:
    """Each as its loop and its position among the results. These may share one list."""
    tapes = {x for x in order if x.op is get and isinstance(x.type, TapeType)} - set(outputs)
    for node in order if tapes else ():
        first = 1 + node.attrs.carries if node.op in LOOPS else 0
        end = first + node.attrs.tapes if node.op in LOOPS else 0
        tapes.difference_update(node.operands[:first], node.operands[end:])
    return {(tape.operands[0], tape.attrs.item) for tape in tapes}
