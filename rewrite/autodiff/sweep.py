"""The reverse sweep: it prunes, adds up cotangents, and leaves `vjp` terms for rules to remove."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradsmith.rewrite.autodiff.activity import active_nodes
from gradsmith.rewrite.autodiff.cotangent_names import CotangentNames
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.egraph.extraction import UnextractableError, extract_as_written
from gradsmith.rewrite.egraph.rule_compiler import Request, traced_vjp
from gradsmith.rewrite.egraph.saturation import saturate
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.loops.tape_sums import sum_of_cotangents
from gradsmith.rewrite.patterns import op_signature
from gradsmith.rewrite.rule import Rule
from gradsmith.rewrite.session import current_session
from gradsmith.rewrite.stabilise.fixed_elements import erase_guards, guard_fixed_elements
from gradsmith.symbolic.errors import BackwardLocation, Location, MissingGradientError
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TupleType, Type

# The cotangent of one operand of the signature `of`. It takes (*operands, result, *cotangents).
vjp = Op("vjp", lambda *types, of, operand, request: types[operand])


class Cotangent(NamedTuple):
    node: Node
    masked: bool = False  # its zeros mark discarded values


def sweep(
    seeds: Iterable[tuple[Node, Cotangent]], sources: Sequence[Node], body: Body | None = None
) -> list[Cotangent | None]:
    """The cotangent of each source, given those of some targets; None where nothing reaches it.

    `body` is the one that the targets are from, if any.
    """
    seeds = list(seeds)
    order = topological_order([target for target, _ in seeds])
    active = active_nodes(order, set(sources))
    naming = CotangentNames([target for target, _ in seeds], body)
    # An empty list says that only known zeros have come.
    arrived: dict[Node, list[Cotangent]] = {}
    totals: dict[Node, Cotangent] = {}
    items: dict[Node, dict[int, list[Cotangent]]] = {}

    def send(node: Node, cotangent: Cotangent | None) -> None:
        if node in active:
            terms = arrived.setdefault(node, [])
            if cotangent and not is_known_zero(cotangent.node):
                terms.append(cotangent)

    for target, seed in seeds:
        send(target, seed)
    for node in reversed(order):
        if node not in arrived:
            continue
        terms = arrived.pop(node)
        given: list[Cotangent | None]
        if isinstance(node.type, TupleType):
            parts = [items[node].get(i) for i in range(len(node.item_types))]
            given = [_total(part, part[0].node.type) if part else None for part in parts]
            for i, (part, total) in enumerate(zip(parts, given, strict=True)):
                if part and total:
                    naming.name(get.node(node, item=i), [term.node for term in part], total.node)
        elif node.op is get:
            items.setdefault(node.operands[0], {}).setdefault(node.attrs.item, []).extend(terms)
            send(node.operands[0], None)
            continue
        else:
            totals[node] = _total(terms, node.type)
            naming.name(node, [term.node for term in terms], totals[node].node)
            given = [totals[node] if terms else None]
        if not active.isdisjoint(node.operands) and node.op.differentiable:
            naming.enter(node)
            for operand, cotangent in _pull_through(node, given, active):
                if cotangent:
                    naming.place(cotangent.node, node)
                send(operand, cotangent)
    return [totals.get(source) for source in sources]


def _pull_through(
    node: Node, given: Sequence[Cotangent | None], active: set[Node]
) -> list[tuple[Node, Cotangent | None]]:
    if not any(given):
        return [(operand, None) for operand in node.operands]
    if node.op.vjp_rule is None:
        raise _missing_rule(node.op, node.origin)
    request = Request(
        wanted=tuple(operand in active for operand in node.operands),
        given=tuple(g is not None for g in given),
        masked=tuple(g is not None and g.masked for g in given),
    )
    masked = node.op.vjp_rule._discards(node) or all(g.masked for g in given if g)
    signature = op_signature(node)
    operands = (*node.operands, node, *[g.node for g in given if g])
    sent: list[tuple[Node, Cotangent | None]] = []
    # The traced rule says only where a gradient goes. What it is, is for egglog to fill in.
    for position, traced in enumerate(traced_vjp(signature, request)):
        if traced is not None:
            term = vjp.node(*operands, of=signature, operand=position, request=request)
            term.origin = _backward(node)
            cotangent = None if is_known_zero(traced) else Cotangent(term, masked)
            sent.append((node.operands[position], cotangent))
    return sent


def _backward(node: Node) -> Location | None:
    return node.origin and BackwardLocation(*node.origin)


def _missing_rule(op: Op, origin: Location | None) -> MissingGradientError:
    error = MissingGradientError(
        f"the gradient must pass through {op.name}, which has no VJP rule; give it one with "
        "@gs.vjp_rule, or put it behind gs.stop_gradient",
        origin,
    )
    error.op = op
    return error


def _total(terms: Sequence[Cotangent], kind: Type) -> Cotangent:
    total = sum_of_cotangents([term.node for term in terms], kind)
    if len(terms) > 1:
        total.origin = terms[-1].node.origin
    return Cotangent(total, all(term.masked for term in terms))


def _vjp_expansions(term: Node) -> list[tuple[Rule, Node]]:
    if term.op is not vjp:
        return []
    of = term.attrs.of
    right = traced_vjp(of, term.attrs.request)[term.attrs.operand]
    assert right is not None
    return [(of.op.vjp_rule, right)]


def apply_vjp_rules(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with each `vjp` term replaced by what egglog's rules make of it."""
    if not any(node.op is vjp for node in topological_order(outputs)):
        return list(outputs)
    try:
        return extract_as_written(
            saturate("vjp", outputs, _vjp_expansions), lambda node: node.op is not vjp
        )
    except UnextractableError as error:
        raise _missing_rule(error.signature.attrs.of.op, error.origin) from None


class Pullback:
    """The same sweep and the same rules, run on a body.

    `masked` has an entry for each output that gets a cotangent; `seeds` are those cotangents.
    `reached` maps each wanted parameter that a gradient reaches to whether its cotangent is masked.
    `is_guarded` says that the fixed elements were found with those of the graph around the body.
    """

    def __init__(
        self,
        body: Body,
        wanted: Sequence[bool],
        masked: Mapping[int, bool],
        *,
        is_guarded: bool = False,
    ) -> None:
        self._body = body
        outputs = current_session().remember((Pullback, body), lambda: with_vjp_rules(body.outputs))
        self.seeds = {i: new_variable("g", body.outputs[i].type) for i in sorted(masked)}
        positions = [i for i, flag in enumerate(wanted) if flag]
        sources = [body.parameters[i] for i in positions]
        self._has_guards = not is_guarded and current_session().optimises
        if self._has_guards:
            outputs = guard_fixed_elements(outputs, set(sources).__contains__)
        found = sweep(
            [(outputs[i], Cotangent(seed, masked[i])) for i, seed in self.seeds.items()],
            sources,
            body,
        )
        self._found = {i: g for i, g in zip(positions, found, strict=True) if g is not None}
        self.reached = {i: g.masked for i, g in self._found.items()}

    def cotangents(self, positions: Sequence[int]) -> list[Node]:
        """For these parameters, in terms of the body's parameters and the seeds."""
        nodes = {i: known_zeros.node(type=self._body.parameters[i].type) for i in positions}
        nodes |= {i: cotangent.node for i, cotangent in self._found.items()}
        found = apply_vjp_rules([nodes[i] for i in positions])
        return erase_guards(found) if self._has_guards else found
