"""Quotients by exponentials. The divisor is taken factor by factor, each in its cheapest safe way.

As written, the slope passes through the square of the quotient, which underflows, and then through
the slope of the divisor, which overflows.
"""

from __future__ import annotations

from gradsmith.rewrite.stabilise import scaled_sums as sums
from gradsmith.rewrite.stabilise.building import filled, make, number
from gradsmith.rewrite.stabilise.demand import HYPERBOLIC, exponent_of
from gradsmith.rewrite.stabilise.scaled_forms import Forms
from gradsmith.rewrite.stabilise.scaled_sums import Term
from gradsmith.rewrite.stabilise.signs import is_shifted
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf

_REPEATS = (1, 2, 3, 4)  # whole powers that are divided by again and again
_DEEPEST = 8
_MIRRORED = {"expm1": "one_minus_exp", "one_minus_exp": "expm1"}


def _growth(node: Node) -> tuple[str, Node] | None:
    """The name that `over_growth` has for a node's function, and its operand."""
    if node.op is ew.subtract and number(node.operands[0]) == 0:
        node, name = node.operands[1], "one_minus_exp"
        if node.op is not uf.expm1:
            return None
    elif node.op is uf.exp or node.op in HYPERBOLIC:
        name = node.op.name
    else:
        return None
    return None if node.is_constant or is_shifted(node.operands[0]) else (name, node.operands[0])


class Quotients:
    def __init__(self, forms: Forms) -> None:
        self.forms = forms

    def of(self, node: Node) -> Node | None:
        """What should stand for a quotient or a negative power, if anything. Notes its form."""
        forms, one = self.forms, Term(filled(1, self.forms.moved[node]))
        if node.op is ew.divide:
            dividend, factors = node.operands[0], self._factors(node.operands[1])
        elif -(exponent_of(node) or 0) in _REPEATS:
            dividend, factors = None, self._factors(node.operands[0]) * -int(exponent_of(node) or 0)
        else:
            forms.find(node)
            (term,) = forms.of(node)
            return sums.value_of(term) if term.summed else None
        top = one if dividend is None else self._dividend(dividend, factors)
        if not any(self._is_hard(top, factor) for factor in factors):
            if node in forms.demand.wanted:
                forms.find(node)
            return None
        form: Term | None = None
        for factor in sorted(factors, key=lambda x: not self._is_hard(top, x)):
            top, form = self._divided(top, factor)
        if form or top.exponent:
            forms.known[node] = (form or top,)
        return sums.value_of(top)

    def _factors(self, divisor: Node, depth: int = _DEEPEST) -> list[Node]:
        """Those of a divisor that has a sum or a growing function among them; else itself."""
        parts: tuple[Node, ...] = ()
        if divisor.op is ew.multiply:
            parts = divisor.operands
        elif exponent_of(divisor) in _REPEATS:
            parts = divisor.operands * int(exponent_of(divisor) or 0)
        factors = [x for part in parts for x in self._factors(part, depth - 1)] if depth else []
        is_split = any(_growth(x) or self.forms.known.get(x, ())[1:] for x in factors)
        return factors if is_split and len(factors) <= _DEEPEST else [divisor]

    def _dividend(self, node: Node, factors: list[Node]) -> Term:
        """The dividend, with its exponent if the divisor's may cancel that."""
        forms = self.forms
        terms = forms.of(node)
        below = [term for factor in factors for term in forms.of(factor)]
        if any(term.summed for term in below) or not any(x.exponent is None for x in below):
            # A divisor that may underflow needs the scale of a small dividend too.
            is_needed = any(x.exps for x in terms) and any(
                x.is_suspect and not x.weak for x in below
            )
        else:
            is_needed = False
        is_needed |= any(x.is_suspect and not x.is_bounded for x in terms)
        is_needed |= len(terms) == 1 and any(terms[0].exponent is x.exponent for x in below)
        return sums.as_factor(terms) if is_needed else forms.plain(node)

    def _is_hard(self, top: Term, factor: Node) -> bool:
        terms = self.forms.known.get(factor)
        if _growth(factor):
            return True
        if terms is None:
            return False
        if terms[1:]:
            is_cheap = sums.share_of_pair(top, terms) is not None
            return is_cheap or self.forms.repays_a_shift(factor, terms)
        return terms[0].summed or (top.exponent is not None and terms[0].exps > 0)

    def _divided(self, top: Term, factor: Node) -> tuple[Term, Term | None]:
        """`top / factor`; and where that has no exponent, a form that has one all the same."""
        terms, growth = self.forms.of(factor), _growth(factor)
        if growth:
            name, x = growth[0], self.forms.moved[growth[1]]
            if top.exponent is x and name in _MIRRORED:
                top, name, x = Term(top.weight), _MIRRORED[name], make(ew.subtract, 0, x)
            if top.exponent is None or name == "one_minus_exp":
                quotient = top._replace(weight=make(act.over_growth, top.weight, x, of=name))
                return quotient, sums.ratio(
                    top, terms[0]
                ) if name == factor.op.name == "exp" else None
        elif not self._is_hard(top, factor):
            return top._replace(weight=sums.over(top.weight, self.forms.moved[factor])), None
        elif share := sums.share_of_pair(top, terms):
            return Term(share[0]), share[1]
        return sums.ratio(top, sums.as_factor(terms))._replace(weak=False), None
