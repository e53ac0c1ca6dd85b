"""Applying the stability rules and the analyses of values, one way."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradsmith.rewrite.egraph.extraction import extract_as_written
from gradsmith.rewrite.egraph.saturation import LeftSide, left_sides, saturate
from gradsmith.rewrite.folding import fold_constants
from gradsmith.rewrite.patterns import Pattern
from gradsmith.rewrite.rule import identities
from gradsmith.rewrite.rules.algebra_scales import operands_commute
from gradsmith.rewrite.session import PassChange, current_session, in_bodies
from gradsmith.rewrite.stabilise.power_products import normalise_powers
from gradsmith.rewrite.stabilise.scaled_exponentials import scale_exponentials
from gradsmith.rewrite.stabilise.user_rules import apply_user_rule
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op


def stabilise(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with each form that is known to overflow or cancel replaced by an accurate one."""
    session = current_session()
    for rule in session.rules:  # first, while the forms are still as the user wrote them
        if rule.kind == "stability":
            outputs = session.run_pass(f"your rule {rule.name}", apply_user_rule, outputs, rule)
    if not session.optimises:
        return list(outputs)
    with session.stage("stabilise"):
        recognised = _with_identities(outputs)
        outputs = session.run_pass("power normalisation", normalise_powers, recognised)
        outputs = session.run_pass("exponential scaling", scale_exponentials, outputs)
        return outputs if outputs == recognised else _with_identities(outputs)


def _with_identities(outputs: Sequence[Node]) -> list[Node]:
    folded = fold_constants(outputs)
    current_session().note(PassChange("constant folding", outputs, folded))
    outputs = in_bodies(folded, _with_identities)
    commuting = left_sides([operands_commute])
    known = left_sides(identities("stability"))
    tried: list[LeftSide] = []
    while True:
        # Declaring a pattern costs more than this look at which ops feed which.
        nodes = topological_order(outputs)
        present = {*[x.op for x in nodes], *[(x.op, y.op) for x in nodes for y in x.operands]}
        possible = [side for side in known if _needs(side.pattern) <= present]
        if set(possible) <= set(tried):
            return outputs
        tried = possible
        egraph = saturate("stabilise", outputs, sides=[*commuting, *possible])
        outputs = extract_as_written(egraph, lambda _: True)


@functools.cache
def _needs(pattern: Pattern) -> set[Op | tuple[Op, Op]]:
    """The pattern's ops, and each with the op of each of its operands."""
    ops = [term.op for term in pattern.terms]
    return {*ops, *[(op, ops[wire]) for op, wires in pattern.terms for wire in wires if wire >= 0]}
