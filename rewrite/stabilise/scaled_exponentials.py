"""Scaled exponentials: sums, products and powers of `exp`s are carried as `m * exp(s)`.

A logarithm or a quotient takes the scale out again, and is all that this analysis replaces. Any
other reader gets the value as it was written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.loops.counters import fold_counters
from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.parts import Carry, assumed_iterations
from gradsmith.rewrite.loops.vectorise import vectorise_loops
from gradsmith.rewrite.session import in_own_bodies
from gradsmith.rewrite.stabilise import scaled_sums as sums
from gradsmith.rewrite.stabilise.building import (
    CONTROL,
    Widening,
    filled,
    in_place_of,
    is_real,
    is_real_tape,
    make,
    number,
    repeated_in,
    steady_inputs,
)
from gradsmith.rewrite.stabilise.demand import GROWING, LOGARITHMS, Demand, demand_in
from gradsmith.rewrite.stabilise.scaled_forms import Forms
from gradsmith.rewrite.stabilise.scaled_quotients import Quotients
from gradsmith.rewrite.stabilise.scaled_sums import Sum, Term
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, rebuild, topological_order
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get, results_of, unpacked
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.tracer.scope import Scope


def scale_exponentials(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, with each logarithm of exponentials, and each quotient by them, kept in range."""
    if not any(node.op in GROWING for node in all_nodes(outputs)):
        return list(outputs)
    with Scope(isolated=True):
        walk = _Walk(Demand(outputs), {})
        if walk.has_replaced and walk.has_carried:
            # A scale that passes from one iteration to the next would keep a loop from this.
            outputs = vectorise_loops(fold_counters(outputs))
            walk = _Walk(Demand(outputs), {})
    if not walk.has_replaced:
        return list(outputs)
    results = [walk.moved[node] for node in outputs]
    return prune(results) if walk.has_widened else results


class _Walk:
    """One pass over a graph, whose parameters may be `given` in scaled form."""

    def __init__(
        self, demand: Demand, given: Mapping[Node, Sum], holder: Node | None = None
    ) -> None:
        self.demand = demand
        self.moved: dict[Node, Node] = {}
        self.forms = Forms(demand, self.moved, dict(given))
        if holder:
            self.forms.repeated = repeated_in(holder, demand.order)
        self.has_replaced = self.has_widened = self.has_carried = False
        # The weights and exponents of the results of branches and loops, and of tapes.
        self._results: dict[tuple[Node, int], tuple[Node, Node]] = {}
        self._tapes: dict[Node, tuple[Node, Node]] = {}
        quotients = Quotients(self.forms)
        for node in demand.order:
            new = self.moved[node] = unpacked(rebuild(node, self.moved))
            if node.op in CONTROL:
                self.moved[node] = self._enter(node, new)
            elif bodies_of(node):
                self.moved[node] = in_own_bodies(new, scale_exponentials)
                self.has_replaced |= self.moved[node] is not new
            elif node.op is get:
                parts = self._results.get((node.operands[0], node.attrs.item))
                if parts and is_real(node):
                    self.forms.known[node] = (sums.summed(*parts),)
                elif parts:
                    self._tapes[node] = parts
            elif demand.takes_scale_out(node) and (
                better := self._logarithm(node) if node.op in LOGARITHMS else quotients.of(node)
            ):
                self.moved[node], self.has_replaced = in_place_of(node, better), True
            elif node in demand.wanted and is_real(node):
                self.forms.find(node)

    def _logarithm(self, node: Node) -> Node | None:
        (operand,) = node.operands
        terms = self.forms.known.get(operand)
        if terms is None:
            return None
        if node.op is uf.log1p:
            whole = (Term(filled(1, terms[0].weight)), *terms)
            is_needed = any(x.is_suspect and not x.weak for x in terms)
            is_cheap = sums.is_constant_pair(whole) and not terms[0].is_bounded
            if is_needed and (is_cheap or self.forms.repays_a_shift(operand, whole)):
                return sums.logarithm_of_one_plus(terms)
            return None
        if len(terms) == 1:
            while operand.op.moves >= Moves.VIEW:
                operand = operand.operands[0]
            # log(exp(x)) is not cancelled, any more than x - x is.
            is_needed = operand.op not in (uf.exp, uf.exp2, uf.power) or terms[0].summed
            is_needed &= terms[0].is_suspect or terms[0].weak
        else:
            is_cheap = sums.is_constant_pair(terms) and not all(x.is_bounded for x in terms)
            is_needed = is_cheap or self.forms.repays_a_shift(operand, terms)
        if not is_needed:
            return None
        result = sums.logarithm(terms)
        base = 2 if node.op is uf.log2 else 10 if node.op is uf.log10 else None
        return make(ew.divide, result, math.log(base)) if base else result

    # ---- branches and loops

    def _enter(self, old: Node, new: Node) -> Node:
        widening, demanded = Widening(new), self.demand.asked[old]
        asked = [i for i in sorted(demanded) if not definers_in(new.item_types[i])]
        given: dict[Node, Sum] = {}
        for i in steady_inputs(old):
            inside = functools.partial(widening.inside, position=i)
            if terms := self.forms.known.get(old.operands[i]):
                runs = max(assumed_iterations(old), 1)
                terms = tuple(x.mapped(inside)._replace(exps=x.exps / runs) for x in terms)
                given[widening.parameters[i]] = terms
        for i in range(steady_inputs(old).start):
            if tapes := self._tapes.get(old.operands[i]):
                weight, exponent = (widening.read(x, i) for x in tapes)
                given[widening.parameters[i]] = (sums.summed(weight, exponent),)
        bodies = bodies_of(old)
        walks = {n: _Walk(demand_in(x, demanded), given, old) for n, x in bodies.items()}
        carries: list[Carry] = []
        scaled: list[int] = []
        if old.op in LOOPS:
            gathering = _gathering(old, asked, walks["body"].demand, given)
            if gathering and (found := self._carried(old, gathering, walks["body"].demand, given)):
                (walks["body"], carries), scaled = found, gathering
            asked = [i for i in asked if is_real_tape(results_of(old)[i])]
        outputs = {n: [walks[n].moved[y] for y in x.outputs] for n, x in bodies.items()}
        for i in asked:
            if any(walks[n].forms.is_suspect(x.outputs[i]) for n, x in bodies.items()):
                scaled.append(i)
                for name, body in bodies.items():
                    term = sums.as_one(walks[name].forms.strong(body.outputs[i]))
                    outputs[name] += [term.weight, term.power]
        result, parts = widening.rebuilt(outputs, carries)
        for i, weight, exponent in zip(scaled, parts[::2], parts[1::2], strict=True):
            self._results[old, i] = weight, exponent
        self.has_replaced |= any(x.has_replaced for x in walks.values())
        self.has_carried |= bool(carries) or any(x.has_carried for x in walks.values())
        self.has_widened |= result is not new
        return result

    def _carried(
        self, loop: Node, positions: Sequence[int], demand: Demand, given: Mapping[Node, Sum]
    ) -> tuple[_Walk, list[Carry]] | None:
        """Carries for the weights and exponents of others, if those are then needed no more."""
        body = loop.attrs.body
        plain = [body.parameters[i] for i in positions]
        inner = [sums.summed(new_variable("m", x.type), new_variable("s", x.type)) for x in plain]
        walk = _Walk(
            demand, {**given, **{x: (y,) for x, y in zip(plain, inner, strict=True)}}, loop
        )
        carries = []
        for i, before in zip(positions, inner, strict=True):
            start = sums.as_one(self.forms.strong(loop.operands[i]))
            after = sums.as_one(walk.forms.strong(body.outputs[i]))
            is_empty = number(fold(start.weight)) == 0
            lowest = filled(np.finfo(start.weight.type.dtype).min, start.weight)
            carries.append(Carry(start.weight, before.weight, after.weight))
            carries.append(Carry(lowest if is_empty else start.power, before.power, after.power))
        others = [walk.moved[x] for i, x in enumerate(body.outputs) if i not in positions]
        read = topological_order([*others, *[carry.next for carry in carries]])
        return (walk, carries) if set(plain).isdisjoint(read) else None


def _gathering(
    loop: Node, asked: Sequence[int], demand: Demand, given: Mapping[Node, Sum]
) -> list[int]:
    """Those of the asked results that are carries, and gather exponentials if they start at 0."""
    body = loop.attrs.body
    positions = [i for i in asked if i <= loop.attrs.carries]
    if not positions:
        return []
    empty = {body.parameters[i]: (Term(filled(0, body.parameters[i])),) for i in positions}
    forms = _Walk(demand, {**given, **empty}, loop).forms
    return [i for i in positions if forms.is_suspect(body.outputs[i])]
