"""Whether a backward pass is linear in its cotangents, as transposing it needs.

Built-in rules are. A user's backward may clip, normalise or shift its cotangent.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.egraph.rule_compiler import vjp_of
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.patterns import op_signature
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TupleType, carries_gradient
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.library_kernels import anchored
from gradsmith.symbolic.ops.shape import stop_gradient


class Kind(enum.Flag):
    """How a value depends on the cotangents. `|` gives the kind of a sum or a choice."""

    ZERO = 0
    LINEAR = 1
    FIXED = 2
    NONLINEAR = LINEAR | FIXED


def is_linear(outputs: Sequence[Node], inputs: Sequence[Node]) -> bool:
    return not any(
        kind & Kind.FIXED for kind in _kinds(outputs, dict.fromkeys(inputs, Kind.LINEAR))
    )


def _kinds(outputs: Sequence[Node], given: Mapping[Node, Kind]) -> list[Kind]:
    outputs = with_vjp_rules(outputs)
    kinds: dict[Node, Any] = dict(given)  # a list for a node with several results
    for node in topological_order(outputs, stop=given):
        if node not in given:
            kinds[node] = _kind_of(node, [kinds[operand] for operand in node.operands])
    return [kinds[node] for node in outputs]


def _body_kinds(body: Body, operands: Sequence[Kind]) -> list[Kind]:
    return _kinds(body.outputs, dict(zip(body.parameters, operands, strict=True)))


def _kind_of(node: Node, operands: list[Any]) -> Any:
    if not operands:
        return Kind.ZERO if is_known_zero(node) or fill_value(node) == 0 else Kind.FIXED
    if node.op is get:
        return operands[0][node.attrs.item]
    if node.op is anchored:
        return operands[1]
    if node.op in (cond, region):
        arms = [_body_kinds(body, operands) for body in bodies_of(node).values()]
        steered = node.op is cond and operands[0] & Kind.LINEAR
        pairs = zip(arms[0], arms[-1], strict=True)
        return [Kind.NONLINEAR if steered else one | other for one, other in pairs]
    if node.op in LOOPS:
        return _loop_kinds(node, operands)
    kind = _result_kind(node, operands)
    return [kind] * len(node.item_types) if isinstance(node.type, TupleType) else kind


def _loop_kinds(node: Node, operands: list[Kind]) -> list[Kind]:
    end = 1 + node.attrs.carries
    state = [operands[0] | Kind.FIXED, *operands[1:end]]
    while True:
        results = _body_kinds(node.attrs.body, [*state, *operands[end:]])
        wider = [before | after for before, after in zip(state, results, strict=False)]
        if wider[0] & Kind.LINEAR:
            return [Kind.NONLINEAR] * len(results)
        if wider == state:
            return [*state, *results[end:]]
        state = wider


def _result_kind(node: Node, operands: list[Kind]) -> Kind:
    if Kind.NONLINEAR in operands:
        return Kind.NONLINEAR
    kind = Kind.LINEAR if Kind.LINEAR in operands else Kind.ZERO
    if kind is Kind.ZERO and node.op.vjp_rule is None:
        return Kind.FIXED
    signature, key = op_signature(node), (kind, *operands)
    passes = kind in operands and current_session().remember(
        (_passes_linearly, signature, key), lambda: _passes_linearly(signature, kind, operands)
    )
    return kind if passes else kind | Kind.FIXED


def _passes_linearly(node: Node, kind: Kind, operands: Sequence[Kind]) -> bool:
    """Whether the op is linear in its operands of this kind, judged by its VJP rule.

    It is if their cotangents exist and do not read them, and every other operand is either zero or
    a coefficient, which those cotangents read.
    """
    if node.op is stop_gradient or not (node.op.differentiable and carries_gradient(node.type)):
        return False
    if node.op.vjp_rule is None:
        return True  # differentiation will name the op that lacks a rule
    types = node.item_types if isinstance(node.type, TupleType) else [node.type]
    try:
        found = vjp_of(node, [new_variable("g", result) for result in types])
    except MissingGradientError:  # such as for the order of a Bessel function
        return False
    cotangents = [g for g, given in zip(found, operands, strict=True) if given is kind]
    if any(g is None or is_known_zero(g) for g in cotangents):
        return False
    read = set(topological_order([g for g in cotangents if g is not None]))
    return all(
        x not in read if given is kind else x in read or not (given and carries_gradient(x.type))
        for x, given in zip(node.operands, operands, strict=True)
    )
