"""Applying the stability rules, one way, to a graph that otherwise stays as written."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradsmith.rewrite.bodies import in_bodies
from gradsmith.rewrite.egraph.extraction import extract_as_written
from gradsmith.rewrite.egraph.saturation import Pattern, patterns_of, saturate
from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.rule import BUILT_IN_RULES, Identity, identities, pattern_nodes
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import topological_order, transform
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op


def stabilise(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with each form that a stability rule knows replaced by the accurate one."""
    session = current_session()
    if not session.optimises:
        return list(outputs)
    with session.stage("stabilise"):
        return _stabilise(outputs)


def _stabilise(outputs: Sequence[Node]) -> list[Node]:
    outputs = in_bodies(transform(outputs, fold), _stabilise)
    rules = identities("stability")
    outputs = _replace_forms(outputs, [rule for rule in rules if not rule._fallback])
    return _replace_forms(outputs, [rule for rule in rules if rule._fallback])


def _replace_forms(outputs: list[Node], rules: Sequence[Identity]) -> list[Node]:
    commuting = patterns_of([BUILT_IN_RULES["operands_commute"]])
    known = patterns_of(rules)
    tried: list[Pattern] = []
    while True:
        # Declaring a pattern costs more than this look at which ops feed which.
        present = _edges(topological_order(outputs))
        possible = [pattern for pattern in known if _pattern_edges(pattern) <= present]
        if set(possible) <= set(tried):
            return outputs
        tried = possible
        egraph = saturate("stabilise", outputs, patterns=[*commuting, *possible])
        outputs = extract_as_written(egraph, lambda _: True)


def _edges(nodes: Sequence[Node]) -> set[tuple[Op, Op | None]]:
    pairs = {(node.op, x.op) for node in nodes for x in node.operands if x.op is not variable}
    return {*pairs, *[(node.op, None) for node in nodes if node.op is not variable]}


@functools.cache
def _pattern_edges(pattern: Pattern) -> set[tuple[Op, Op | None]]:
    return _edges(pattern_nodes(pattern.rule._patterns[pattern.number]))
