"""The rewriting stages that keep a graph as written except where a rule must or should apply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gradsmith.rewrite.egraph.extraction import UnextractableError, extract_as_written
from gradsmith.rewrite.egraph.saturation import Pattern, patterns_of, saturate
from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.rule import BUILT_IN_RULES, Decomposition, Identity, Rule, pattern_nodes
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.graph import Body, map_bodies, topological_order, transform
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op

Pass = Callable[[Sequence[Node]], list[Node]]


def in_bodies(outputs: Sequence[Node], run: Pass) -> list[Node]:
    """`outputs` with `run` applied to the outputs of each body that its nodes hold."""

    def change(body: Body) -> Body:
        return current_session().remember((run, body), lambda: body.with_outputs(run(body.outputs)))

    return transform(outputs, lambda node: map_bodies(node, change))


def identities(kind: str) -> list[Identity]:
    return [r for r in BUILT_IN_RULES.values() if isinstance(r, Identity) and r.kind == kind]


def _edges(nodes: Sequence[Node]) -> set[tuple[Op, Op | None]]:
    pairs = {(node.op, x.op) for node in nodes for x in node.operands if x.op is not variable}
    return {*pairs, *[(node.op, None) for node in nodes if node.op is not variable]}


@functools.cache
def _pattern_edges(pattern: Pattern) -> set[tuple[Op, Op | None]]:
    return _edges(pattern_nodes(pattern.rule._patterns[pattern.number]))


def stabilise(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with each form that a stability rule knows replaced by the accurate one."""
    outputs = in_bodies(transform(outputs, fold), stabilise)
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


def decompositions_of(node: Node, rules: Sequence[Decomposition]) -> list[tuple[Rule, Node]]:
    """Those of the rules that apply to `node`, an op on holes, each with its right side."""
    session = current_session()
    found = [
        (r, session.remember((r, node), functools.partial(r._right_side, node))) for r in rules
    ]
    return [(rule, right) for rule, right in found if right is not None]


def no_decomposition(error: UnextractableError) -> TraceError:
    return TraceError(f"{error.signature.op.name} has no kernel, and no decomposition rule applies")


def decompose_where(outputs: Sequence[Node], chosen: Callable[[Op], bool]) -> list[Node]:
    """`outputs` with the chosen ops replaced, by rules that keep their derivatives."""

    def rule_for(op: Op) -> list[Decomposition]:
        keeping = [rule for rule in op.decompositions if rule._keeps_derivatives]
        return keeping[:1] if keeping and chosen(op) else []

    if not any(rule_for(node.op) for node in topological_order(outputs)):
        return list(outputs)
    egraph = saturate("decompose", outputs, lambda node: decompositions_of(node, rule_for(node.op)))
    try:
        return extract_as_written(egraph, lambda node: not rule_for(node.op))
    except UnextractableError as error:
        raise no_decomposition(error) from None


def with_vjp_rules(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with the composites that have no VJP of their own decomposed."""
    return decompose_where(outputs, lambda op: op.vjp_rule is None and op.differentiable)
