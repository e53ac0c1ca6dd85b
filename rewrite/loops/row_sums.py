"""Summing after a loop: the small sums that it adds to an array's elements become one reduction.

They are the gradient of a coefficient that each iteration reads, as in a polynomial.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradsmith.rewrite.loops.counters import for_all_iterations
from gradsmith.rewrite.loops.groups import iterations_of
from gradsmith.rewrite.loops.in_place_sums import Sums
from gradsmith.rewrite.loops.outer_products import keep_rows, results_like
from gradsmith.rewrite.loops.parts import Carry, Loop
from gradsmith.rewrite.passes.indices import known_positions
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, pack, unpacked
from gradsmith.symbolic.ops.indexing import OPERAND, add_at
from gradsmith.symbolic.ops.reductions import reduce_sum

_FEWEST_ITERATIONS = 16
_MOST_KEPT = 1 << 16  # elements, which stay in the cache


def _summed_into(carry: Carry, sums: Sums) -> Node | None:
    """The `v` of a carry to which an iteration only does `carry[k] += sum(v)`."""
    update = carry.next
    if update.op is not add_at or update.attrs.key != (OPERAND,):
        return None
    array, total, _ = update.operands
    if array is not carry.inner or total.op is not reduce_sum or total.type.shape:
        return None
    is_private = all(map(sums.is_private, (array, total, update)))
    return total.operands[0] if is_private and is_static(total.operands[0].type.shape) else None


def _with_sums_after(node: Node, cost: Callable[[Node], float]) -> Node:
    count = iterations_of(node) or 0
    if count < _FEWEST_ITERATIONS:
        return unpacked(node)
    loop, sums = Loop.of(node), Sums(node.attrs.body.outputs)
    moved: list[tuple[int, int, Node]] = []
    for item, carry in enumerate(loop.carries[:], 1):
        terms = _summed_into(carry, sums)
        if terms is None or count * terms.type.size > _MOST_KEPT:
            continue
        _, total, position = carry.next.operands
        stack = for_all_iterations([position], loop.control.inner, count).get(position)
        positions = None if stack is None else known_positions(stack, carry.inner.type.size)
        if positions is None or len(np.unique(positions)) < count:  # their order would matter
            continue
        rows = keep_rows(loop, terms, count)
        if cost(loop.carries[-1].next) < cost(total):
            loop.carries[item - 1] = carry._replace(next=carry.inner)
            moved.append((item, rows, constant_node(positions)))
        else:
            loop.carries.pop()
    if not moved:
        return node
    new, results = results_like(loop, node)
    for item, rows, places in moved:
        kept = get.node(new, item=rows)
        totals = reduce_sum.node(kept, axes=tuple(range(1, kept.type.ndim)))
        results[item] = add_at.node(results[item], totals, places, key=(OPERAND,))
    return pack.node(*results)


def sum_after_loops(outputs: Sequence[Node], cost: Callable[[Node], float]) -> list[Node]:
    """`outputs` with such sums after their loops, where keeping the terms is the cheaper."""
    run = functools.partial(sum_after_loops, cost=cost)
    return transform(in_bodies(outputs, run), functools.partial(_with_sums_after, cost=cost))
