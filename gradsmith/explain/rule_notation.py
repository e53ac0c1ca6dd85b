"""Rules as mathematics, from the same traces that the engine runs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np

from gradsmith.explain.mathematics import latex_of, name_latex, text
from gradsmith.rewrite.egraph.rule_compiler import vjp_of
from gradsmith.rewrite.rule import (
    Decomposition,
    Identity,
    Rule,
    VjpRule,
    hole,
    hole_position,
    op_signature,
    pattern_nodes,
)
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, TupleType, carries_gradient


def _names(rule: Rule, skip: int, nodes: Sequence[Node]) -> dict[Node, str]:
    """The holes among `nodes`, named as the rule's function names them."""
    parameters = list(inspect.signature(rule._function).parameters.values())[skip:]
    given = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    holes = {node: position for node in nodes if (position := hole_position(node)) is not None}
    return {node: name_latex(given[i]) for node, i in holes.items() if i < len(given)}


def _instance(rule: VjpRule | Decomposition, skip: int) -> Node:
    """The rule's op on holes: as in its first example, or else on scalars."""
    for example in rule._examples[:1]:
        traced = example.trace(example.holes())
        nodes = topological_order(traced if isinstance(traced, tuple) else [traced])
        return op_signature(next(node for node in reversed(nodes) if node.op is rule._op))
    parameters = list(inspect.signature(rule._function).parameters.values())[skip:]
    holes = [
        hole(i, FLOAT.with_dtype(np.bool_ if p.name == "condition" else float))
        for i, p in enumerate(parameters)
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    return rule._op.node(*holes)


def _lines(rule: Rule) -> list[str]:
    if isinstance(rule, Identity):
        left = rule._patterns[0]
        right = rule._right_side(left)
        names = _names(rule, bool(rule._examples), pattern_nodes(left))
        return [] if right is None else [rf"{latex_of(left, names)} &\to {latex_of(right, names)}"]
    if isinstance(rule, Decomposition):
        left = _instance(rule, 0)
        names = _names(rule, 0, left.operands)
        return [rf"{latex_of(left, names)} &\to {latex_of(rule.expand(left), names)}"]
    assert isinstance(rule, VjpRule)
    node = _instance(rule, 2)
    names = _names(rule, 2, node.operands)
    several = isinstance(node.type, TupleType)
    kinds = node.type.items if several else [node.type]
    seeds = [new_variable(f"g_{i}" if several else "g", kind) for i, kind in enumerate(kinds)]
    given = [g if carries_gradient(g.type) else known_zeros.node(type=g.type) for g in seeds]
    cotangents = vjp_of(node, given, rule=rule)
    definition = rf"\text{{out}} &= {latex_of(node, names)}"
    names[node] = text("out")
    return [definition] + [
        rf"\overline{{{latex_of(operand, names)}}} &= {latex_of(cotangent, names)}"
        for operand, cotangent in zip(node.operands, cotangents, strict=True)
        if cotangent is not None
    ]


def rule_latex(rule: Rule) -> str:
    """The rule on one instance. One that needs arguments we cannot guess shows its name alone."""
    try:
        lines = _lines(rule)
    except (TypeError, ValueError, IndexError):
        lines = []
    aligned = r" \\ ".join(lines)
    return (
        rf"$\displaystyle {text(f'{rule.name}: ')} \quad \begin{{aligned}}{aligned}\end{{aligned}}$"
    )
