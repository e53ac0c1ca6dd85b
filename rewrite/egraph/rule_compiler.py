"""The rule compiler: from a rule's traced right side to the structure that egglog builds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.rewrite.folding import drop_zeros, fold
from gradsmith.rewrite.patterns import Pattern, op_signature, pattern_nodes, pattern_variable
from gradsmith.rewrite.rule import VjpRule
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.leaves import known_zeros, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import OpVjp
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TupleType, carries_gradient
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.contraction import UNMASKED, contract
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor


class Template(NamedTuple):
    """The right side of a rule. Templates of equal `pattern` share an egglog rule."""

    pattern: Pattern
    signatures: tuple[Node, ...]  # one a term

    @classmethod
    def of(cls, traced: Node) -> Template:
        """Its constant parts are computed."""
        moved: dict[Node, Node] = {}
        for node in pattern_nodes(traced):
            moved[node] = fold(node.with_operands([moved[x] for x in node.operands]))
        terms = [node for node in pattern_nodes(moved[traced]) if node.op is not variable]
        return cls(Pattern.of(moved[traced]), tuple(map(op_signature, terms)))


class Request(NamedTuple):
    """What the sweep asks of a VJP rule."""

    wanted: tuple[bool, ...]  # for each operand, whether its cotangent is needed
    given: tuple[bool, ...]  # for each result, whether it has a cotangent
    masked: tuple[bool, ...]  # for each result, whether that cotangent marks discarded values


def traced_vjp(signature: Node, request: Request) -> list[Node | None]:
    """Each operand's cotangent, on variables for (*operands, result, *given cotangents)."""
    key = (signature.op.vjp_rule, signature, request)
    return current_session().remember(key, lambda: _trace_vjp(*key))


def _trace_vjp(rule: OpVjp | None, signature: Node, request: Request) -> list[Node | None]:
    assert isinstance(rule, VjpRule)
    operands = signature.operands
    several = isinstance(signature.type, TupleType)
    out = pattern_variable(len(operands), signature.type)
    results = [get.node(out, item=i) for i in range(len(request.given))] if several else [out]
    positions = iter(range(len(operands) + 1, len(operands) + 1 + len(results)))
    seeds = [
        pattern_variable(next(positions), result.type)
        if given
        else known_zeros.node(type=result.type)
        for result, given in zip(results, request.given, strict=True)
    ]
    extra = {"request": request} if rule._takes_request else {}
    with Scope(isolated=True):
        g, outs = (tuple(map(Tensor, nodes)) for nodes in (seeds, results))
        leading = (g, outs) if several else (g[0], outs[0])
        found = rule._run(*leading, *map(Tensor, operands), **dict(signature.attrs), **extra)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(operands):
            raise TraceError(
                f"the rule {rule.name} gave {len(found)} cotangents for {len(operands)} operands; "
                "return a tuple with one entry an operand, None for no gradient"
            )
        cotangents = [
            rule._fitted(value, operand.type, "an operand")
            if wanted and value is not None
            else None
            for value, operand, wanted in zip(found, operands, request.wanted, strict=True)
        ]
    masking = _Masking([seed for seed, masked in zip(seeds, request.masked, strict=True) if masked])
    return [None if node is None else masking.apply(node) for node in cotangents]


class _Masking:
    """Makes the zeros of marked cotangents win in the products that they enter."""

    def __init__(self, marked: Sequence[Node]) -> None:
        self.marked = set(marked)
        self.moved: dict[Node, Node] = {}

    def apply(self, root: Node) -> Node:
        for node in pattern_nodes(root):
            if node not in self.moved:
                rebuilt = drop_zeros(node.with_operands([self.moved[x] for x in node.operands]))
                marks = [operand in self.marked for operand in rebuilt.operands]
                if any(marks):
                    rebuilt = self._masked(rebuilt, marks)
                    self.marked.add(rebuilt)
                self.moved[node] = rebuilt
                self.moved.setdefault(rebuilt, rebuilt)
        return self.moved[root]

    def _masked(self, node: Node, marks: Sequence[bool]) -> Node:
        op = node.op
        if op in (ew.multiply, ew.masked_multiply, contract):
            masks = tuple(map(max, marks, getattr(node.attrs, "masks", UNMASKED)))
            attrs = dict(node.attrs.replace(masks=masks))
            return (op if op is contract else ew.masked_multiply).node(*node.operands, **attrs)
        if op is ew.divide and marks[0]:
            return ew.masked_divide.node(*node.operands)
        if isinstance(op, ew.Elementwise) and op.kernel is None:
            # The product with the cotangent is inside the composite.
            for rule in op.decompositions[:1]:
                if rule._keeps_derivatives:
                    return self.apply(rule.expand(node))
        return node


def vjp_of(
    node: Node, cotangents: Sequence[Node], masked: bool = False, rule: VjpRule | None = None
) -> list[Node | None]:
    """What the VJP rule of `node` gives for each operand, without the engine: for the verifier."""
    wanted = tuple(carries_gradient(operand.type) for operand in node.operands)
    given = tuple(g is not None and g.op is not known_zeros for g in cotangents)
    request = Request(wanted, given, tuple(masked and flag for flag in given))
    actual = [*node.operands, node, *[g for g, flag in zip(cotangents, given, strict=True) if flag]]
    filling = {pattern_variable(i, value.type): value for i, value in enumerate(actual)}
    traced = _trace_vjp(rule or node.op.vjp_rule, op_signature(node), request)
    return [x and substitute([x], filling)[0] for x in traced]
