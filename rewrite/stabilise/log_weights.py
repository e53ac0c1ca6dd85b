"""Mixtures on the log scale. `logsumexp(log(w) + x)` is smooth at w = 0, and `log(w)` is not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from gradsmith.rewrite.autodiff.activity import active_nodes
from gradsmith.rewrite.stabilise import scaled_sums as sums
from gradsmith.rewrite.stabilise.building import (
    CONTROL,
    filled,
    in_place_of,
    is_real,
    make,
    unless_negative,
)
from gradsmith.rewrite.stabilise.scaled_sums import Term
from gradsmith.symbolic.ir.graph import rebuild, topological_order, users_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.tracer.scope import Scope

_SUMS = (act.logsumexp, uf.logaddexp)
# After these a sum of no weight, whose logarithm is -inf, may still give a finite result.
_LEVELLING = (*_SUMS, uf.exp, act.softmax, act.log_softmax, act.sigmoid, act.softplus, *CONTROL)
_NEVER_ZERO = (uf.exp, act.sigmoid, act.softmax, act.softplus)
_DEEPEST = 4


def _term(
    node: Node, moved: dict[Node, Node], active: Collection[Node], depth: int = _DEEPEST
) -> Term | None:
    """exp(node), if the logarithm of a weight that moves is among the terms of `node`."""
    if node not in active or not depth:
        return None
    new = moved[node]
    if node.op in (uf.log, uf.log1p) and node.operands[0].op not in _NEVER_ZERO:
        return Term(unless_negative(sums.plus(new.operands[0], node.op is uf.log1p)))
    if node.op.moves >= Moves.VIEW:
        term = _term(node.operands[0], moved, active, depth)
        return term and term.mapped(lambda x: new.op.node(x, *new.operands[1:], **dict(new.attrs)))
    for i in (0, 1) if node.op is ew.add else (0,) if node.op is ew.subtract else ():
        if term := _term(node.operands[i], moved, active, depth - 1):
            other = new.operands[1 - i]
            if term.exponent:
                return term._replace(exponent=make(node.op, term.exponent, other))
            return term._replace(exponent=other if node.op is ew.add else sums.negated(other))
    return None


def take_weights_out(outputs: Sequence[Node], is_source: Callable[[Node], bool]) -> list[Node]:
    """`outputs`, with each mixture as the logarithm of `w * exp(x)`, summed."""
    order = topological_order(outputs)
    if not any(x.op in _SUMS for x in order) or not any(x.op in (uf.log, uf.log1p) for x in order):
        return list(outputs)
    active, users = active_nodes(order, set(filter(is_source, order))), users_of(order)
    levelled = set(topological_order(y for x in order if x.op in _LEVELLING for y in x.operands))
    moved: dict[Node, Node] = {}
    for node in order:
        moved[node] = rebuild(node, moved)
        if node.op not in _SUMS or node in levelled or not is_real(node):
            continue
        found = [None if users[x][1:] else _term(x, moved, active) for x in node.operands]
        if any(term and term.exponent for term in found):
            pairs = zip(found, moved[node].operands, strict=True)
            terms = tuple(term or Term(filled(1, x), x) for term, x in pairs)
            with Scope(isolated=True):
                if node.op is act.logsumexp:
                    terms = (sums.added_along(terms[0], node.attrs.axes),)
                moved[node] = in_place_of(node, sums.logarithm(terms))
    return [moved[node] for node in outputs]
