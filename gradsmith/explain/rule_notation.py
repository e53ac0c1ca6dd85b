"""Rules as mathematics, from the same traces that the engine runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradsmith.explain.formulas import Formula, symbol, words
from gradsmith.explain.mathematics import Writer, readable
from gradsmith.rewrite.egraph.rule_compiler import vjp_of
from gradsmith.rewrite.patterns import (
    op_signature,
    pattern_nodes,
    pattern_variable,
    variable_position,
)
from gradsmith.rewrite.rule import Decomposition, Equation, Identity, Rule, VjpRule
from gradsmith.rewrite.rules.examples import EXAMPLES, examples_by_pattern
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import BOOL, FLOAT, TupleType, carries_gradient


def _names(rule: Rule, skip: int, nodes: Sequence[Node]) -> dict[Node, Formula]:
    """The pattern variables among `nodes`, named as the rule's function names them."""
    given = rule._parameters(skip)
    variables = {
        node: position for node in nodes if (position := variable_position(node)) is not None
    }
    return {node: symbol(given[i]) for node, i in variables.items() if i < len(given)}


def latex_of(node: Node, names: Mapping[Node, Formula]) -> str:
    """One side of a rule, with the definitions of any terms that are too long to stand in it."""
    root, *named = readable([node, *names], keeps_lowering=True)
    writer = Writer(
        dict(zip(named[::-1], [*names.values()][::-1], strict=True)), shortest=20, is_literal=True
    )
    (formula,), definitions = writer.write([root])
    where = "".join(rf",\quad {name.latex} = {term.latex}" for name, term in definitions)
    return formula.latex + where


def _instance(rule: VjpRule | Decomposition, skip: int) -> Node:
    """The rule's op on pattern variables: as in its first example, or else on scalars."""
    for example in EXAMPLES.get(rule, [])[:1]:
        nodes = topological_order(example.trace(example.variables()))
        return op_signature(next(node for node in reversed(nodes) if node.op is rule._op))
    kinds = [BOOL if name == "condition" else FLOAT for name in rule._parameters(skip)]
    return rule._op.node(*[pattern_variable(i, kind) for i, kind in enumerate(kinds)])


def _lines(rule: Rule) -> list[str]:
    if isinstance(rule, Identity):
        if isinstance(rule, Equation):
            left, skip = rule._left_sides[0], 0
        else:
            _, example = next(examples_by_pattern(rule))
            left, skip = example.trace(example.variables())[0], 1
        right = rule._right_side(left, 0)
        names = _names(rule, skip, pattern_nodes(left))
        return [] if right is None else [rf"{latex_of(left, names)} &\to {latex_of(right, names)}"]
    if isinstance(rule, Decomposition):
        left = _instance(rule, 0)
        names = _names(rule, 0, left.operands)
        return [rf"{latex_of(left, names)} &\to {latex_of(rule.expand(left), names)}"]
    assert isinstance(rule, VjpRule)
    node = _instance(rule, 2)
    names = _names(rule, 2, node.operands)
    several = isinstance(node.type, TupleType)
    kinds = node.item_types if several else [node.type]
    seeds = [new_variable(f"g_{i}" if several else "g", kind) for i, kind in enumerate(kinds)]
    given = [g if carries_gradient(g.type) else known_zeros.node(type=g.type) for g in seeds]
    cotangents = vjp_of(node, given, rule=rule._as_written())
    definition = rf"\text{{out}} &= {latex_of(node, names)}"
    names[node] = words("out")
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
    name = words(f"{rule.name}: ").latex
    return rf"$\displaystyle {name} \quad \begin{{aligned}}{aligned}\end{{aligned}}$"
