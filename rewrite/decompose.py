"""Replacing composite ops by their decompositions, and keeping the rest as written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from gradsmith.rewrite.egraph.extraction import UnextractableError, extract_as_written
from gradsmith.rewrite.egraph.saturation import saturate
from gradsmith.rewrite.rule import Decomposition, Rule
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op, OpDecomposition


def decompositions_of(signature: Node, rules: Sequence[OpDecomposition]) -> list[tuple[Rule, Node]]:
    """Those of the rules that apply to a signature, each with its right side."""
    found: list[tuple[Rule, Node]] = []
    for rule in rules:
        assert isinstance(rule, Decomposition)
        trace = functools.partial(rule._right_side, signature)
        if right := current_session().remember((rule, signature), trace):
            found.append((rule, right))
    return found


def no_decomposition(error: UnextractableError) -> TraceError:
    return TraceError(f"{error.signature.op.name} has no kernel, and no decomposition rule applies")


def decompose_where(outputs: Sequence[Node], chosen: Callable[[Op], bool]) -> list[Node]:
    """`outputs` with the chosen ops replaced, by rules that keep their derivatives."""

    def rule_for(op: Op) -> list[OpDecomposition]:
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


def decompose(
    outputs: Sequence[Node], only: Collection[str] | None = None, keep: Collection[str] = ()
) -> list[Node]:
    """`outputs` with composites replaced by primitives, in bodies too."""

    def chosen(op: Op) -> bool:
        return op.kernel is None and op.name not in keep and (only is None or op.name in only)

    def run(nodes: Sequence[Node]) -> list[Node]:
        return in_bodies(decompose_where(nodes, chosen), run)

    with current_session():
        return run(outputs)
