"""Applying a user's stability rule, once to each place where its left side stands.

Its right side often holds its left side, as `np.where(small, series, formula)` does. In an e-graph
that would be a cycle, which extraction cannot take, so this matches on the graph itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradsmith.rewrite.folding import fold_constants
from gradsmith.rewrite.patterns import Pattern, pattern_variable
from gradsmith.rewrite.rule import Identity
from gradsmith.rewrite.session import PassChange, current_session, in_bodies
from gradsmith.symbolic.ir.graph import rebuild, substitute, topological_order
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ops.elementwise import COMMUTATIVE

Binding = dict[int, Node]  # what each wire of a pattern stands for


def apply_user_rule(outputs: Sequence[Node], rule: Identity) -> list[Node]:
    """`outputs`, bodies included, with the rule's right side in place of its left."""

    def run(nodes: Sequence[Node]) -> list[Node]:
        nodes = in_bodies(fold_constants(nodes), run)
        moved: dict[Node, Node] = {}
        for node in topological_order(nodes):
            moved[node] = _replacement(rule, node, moved) or rebuild(node, moved)
        return [moved[node] for node in nodes]

    return run(outputs)


def _replacement(rule: Identity, node: Node, moved: dict[Node, Node]) -> Node | None:
    for number, pattern in enumerate(rule._patterns):
        for binding in _bindings(pattern, [(pattern.root, node)], {}):
            left, variables = _on_variables(pattern, binding)
            right = rule._right_side(left, number)
            if right is None:
                continue
            current_session().rules_fired[rule.name] += 1
            (placed,) = substitute([right], variables)
            for made in topological_order([placed], stop=moved):
                made.origin = made.origin or node.origin
            (after,) = substitute([placed], moved)
            current_session().note(PassChange(rule.name, [rebuild(node, moved)], [after]))
            return after
    return None


def _bindings(pattern: Pattern, todo: list[tuple[int, Node]], bound: Binding) -> Iterator[Binding]:
    """Each way to extend `bound` so that the wires in `todo` stand for their nodes."""
    if not todo:
        yield bound
        return
    (wire, node), *rest = todo
    if wire in bound or wire < 0:
        if bound.get(wire, node) is node:
            yield from _bindings(pattern, rest, {**bound, wire: node})
        return
    op, wires = pattern.terms[wire]
    if node.op is op and len(node.operands) == len(wires):
        for order in (wires, wires[::-1]) if op in COMMUTATIVE else (wires,):
            below = list(zip(order, node.operands, strict=True))
            yield from _bindings(pattern, below + rest, {**bound, wire: node})


def _on_variables(pattern: Pattern, binding: Binding) -> tuple[Node, dict[Node, Node]]:
    """The matched nodes on pattern variables, and the node that each of those stands for."""
    built = {wire: pattern_variable(-1 - wire, x.type) for wire, x in binding.items() if wire < 0}
    variables = {variable: binding[wire] for wire, variable in built.items()}
    for wire, (op, wires) in enumerate(pattern.terms):
        operands = tuple(built[operand] for operand in wires)
        built[wire] = make_node(op, operands, binding[wire].attrs, binding[wire].type)
    return built[pattern.root], variables
