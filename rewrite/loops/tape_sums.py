"""Adding the cotangents of a tape that several loops read.

A tape does not know its length, so its sum is not computed where it arises. The loop that reads
the sum reads each term instead, and adds their elements.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.loops.parts import Input, Loop
from gradsmith.symbolic.ir.graph import all_nodes, map_bodies, substitute, transform
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import pack, results_of, unpacked
from gradsmith.symbolic.ir.types import TapeType, Type
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.ops.elementwise import accumulate

tape_sum = Op("tape_sum", lambda *tapes: tapes[0], foldable=False)


def sum_of_cotangents(terms: Sequence[Node], kind: Type) -> Node:
    if not terms:
        return known_zeros.node(type=kind)
    return functools.reduce((tape_sum if isinstance(kind, TapeType) else accumulate).node, terms)


def _is_tape_sum(node: Node) -> bool:
    return node.op is tape_sum or (is_known_zero(node) and isinstance(node.type, TapeType))


def _terms(node: Node) -> list[Node]:
    return [x for term in node.operands for x in _terms(term)] if _is_tape_sum(node) else [node]


def _without_sums(node: Node) -> Node:
    """A loop that reads and records the terms of sums, and not the sums."""
    loop, tapes, elements = Loop.of(node), [], {}
    for outer, inner in loop.tapes:
        if _is_tape_sum(outer):
            terms = [Input(term, new_variable("element", inner.type)) for term in _terms(outer)]
            elements[inner] = sum_of_cotangents([term.inner for term in terms], inner.type)
            tapes += terms
        else:
            tapes.append(Input(outer, inner))
    outputs = expand_tape_sums(substitute(node.attrs.body.outputs, elements))
    is_unchanged = not elements and tuple(outputs) == node.attrs.body.outputs
    if is_unchanged and not any(map(_is_tape_sum, outputs)):
        return node
    count = 1 + len(loop.carries)
    recorded = list(zip(outputs[count:], node.item_types[count:], strict=True))
    loop.go_on, loop.tapes = outputs[0], tapes
    loop.carries = [c._replace(next=x) for c, x in zip(loop.carries, outputs[1:], strict=False)]
    loop.records = {term: kind for value, kind in recorded for term in _terms(value)}
    expanded = loop.node()
    expanded.origin = expanded.origin or node.origin
    results = results_of(expanded)
    tape_of = dict(zip(loop.records, results[count:], strict=True))
    sums = [
        sum_of_cotangents([tape_of[x] for x in _terms(value)], kind) for value, kind in recorded
    ]
    return pack.node(*results[:count], *sums)


def expand_tape_sums(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, in which no loop reads or records a sum of tapes."""
    if not any(map(_is_tape_sum, all_nodes(outputs))):
        return list(outputs)

    def visit(node: Node) -> Node:
        if node.op in LOOPS:
            return _without_sums(node)
        node = unpacked(node)
        return map_bodies(node, lambda body: body.with_outputs(expand_tape_sums(body.outputs)))

    return transform(outputs, visit)
