"""`vmap` as one loop over small blocks of examples, for code whose loops cost no overhead.

As array code, a `while` runs as long for all examples as for the slowest, and tapes them all. A
block is still vectorised, but waits only for its own examples, and its tapes stay in the cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.rewrite.batching.batch_graph import batch, run_in_turn
from gradsmith.rewrite.batching.lanes import Lanes, Value
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.control import LOOPS, check, cond, while_loop
from gradsmith.symbolic.ops.indexing import OPERAND, Span, index, whole
from gradsmith.symbolic.ops.recheck_marks import varied
from gradsmith.symbolic.ops.shape import reshape
from gradsmith.symbolic.tracer.scope import Scope

BLOCK = 64  # examples
_FEWEST_BLOCKS = 8
_LARGEST = 256  # elements of one example's arrays


def _diverges(node: Node) -> bool:
    """Whether some examples can take far longer than others."""
    inside = (x for body in bodies_of(node).values() for x in all_nodes(body.outputs))
    return node.op is while_loop or (node.op is cond and any(x.op in LOOPS for x in inside))


def _suits_blocks(outputs: Sequence[Node], variables: Sequence[Node]) -> bool:
    order = topological_order(outputs)
    varying = depending_on(order, variables)
    bodies = [body for node in varying for body in bodies_of(node).values()]
    nodes = [*varying, *(node for body in bodies for node in all_nodes(body.outputs))]
    kinds = [node.type for node in nodes if isinstance(node.type, TensorType)]
    # The last block repeats an example, which an op with effects would show.
    is_pure = all(
        node.op.foldable or node.op in (check, varied) or bodies_of(node) for node in nodes
    )
    is_small = all(is_static(kind.shape) and kind.size <= _LARGEST for kind in kinds)
    return is_pure and is_small and any(map(_diverges, nodes))


def batch_in_blocks(
    outputs: Sequence[Node], batches: Mapping[Node, Node], size: Dim
) -> list[Value]:
    """As `batch`, which it leaves the work to unless blocks gain."""
    is_long = isinstance(size, int) and size >= _FEWEST_BLOCKS * BLOCK
    if not (is_long and _suits_blocks(outputs, list(batches))):
        return batch(outputs, batches, size)
    count = -(-int(size) // BLOCK)
    blocks = {x: new_variable("block", Lanes(BLOCK).type_of(x.type)) for x in batches}
    values = batch(outputs, blocks, BLOCK)
    given = {blocks[x]: Value(_cut(node, count), True) for x, node in batches.items()}
    with Scope(isolated=True):
        lanes = Lanes(count)
        stacks = run_in_turn(lanes, [value.node for value in values], given)
        return [
            Value(_joined(lanes.full(stack)._node, int(size)), True) if value.batched else stack
            for value, stack in zip(values, stacks, strict=True)
        ]


def _cut(examples: Node, count: int) -> Node:
    size, *rest = examples.type.shape
    if size != count * BLOCK:
        picks = constant_node(np.minimum(np.arange(count * BLOCK), int(size) - 1))
        examples = index.node(examples, picks, key=(OPERAND, *whole(tuple(rest))))
    return reshape.node(examples, shape=(count, BLOCK, *rest))


def _joined(blocks: Node, size: int) -> Node:
    count, _, *rest = blocks.type.shape
    examples = reshape.node(blocks, shape=(count * BLOCK, *rest))
    if size == count * BLOCK:
        return examples
    return index.node(examples, key=(Span(0, size), *whole(tuple(rest))))
