"""Sums of terms `weight * exp(exponent)`, and arithmetic on them that never leaves the range.

To add terms, their largest exponent is taken out as a *shift*. Any shift cancels, so it gets no
gradient, and the derivatives of every order are as well in range as the value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.rules.log_sum_exp import largest
from gradsmith.rewrite.stabilise.building import filled, make, number
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import Axes, broadcast, stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor


class Term(NamedTuple):
    """`weight * exp(exponent)`, or the weight alone. Both have the shape of the value."""

    weight: Node
    exponent: Node | None = None
    exps: float = 0  # how many exponentials were computed for all its elements
    summed: bool = False  # whether the exponent is the shift of a sum
    weak: bool = False  # whether only a logarithm or a ratio gains by seeing the exponent
    bounded: bool = False  # whether no exponent was positive

    @property
    def is_suspect(self) -> bool:
        """One exponential that serves many elements is a scale, which nobody lets overflow."""
        return self.exps >= max(assumed_size(self.weight.type.shape), 1)

    @property
    def is_bounded(self) -> bool:
        return self.exponent is None or self.bounded

    @property
    def power(self) -> Node:
        return self.exponent or filled(0, self.weight)

    def mapped(self, move: Callable[[Node], Node]) -> Term:
        return self._replace(
            weight=move(self.weight), exponent=self.exponent and move(self.exponent)
        )


Sum = tuple[Term, ...]  # in the order in which they are added


def summed(weight: Node, shift: Node, *parts: Term) -> Term:
    """A term that is made of others, or of unknown ones."""
    bounded = bool(parts) and all(part.is_bounded for part in parts)
    return Term(weight, shift, max(assumed_size(weight.type.shape), 1), True, bounded=bounded)


def times(x: Node, y: Node) -> Node:
    return y if number(x) == 1 else x if number(y) == 1 else make(ew.multiply, x, y)


def over(x: Node, y: Node) -> Node:
    return x if number(y) == 1 else make(ew.divide, x, y)


def negated(x: Node) -> Node:
    return x.operands[0] if x.op is ew.negative else make(ew.negative, x)


def plus(x: Node, y: float) -> Node:
    return make(ew.add, x, y) if y else x


def difference(x: Node | None, y: Node | None) -> Node | None:
    return x if y is None else negated(y) if x is None else make(ew.subtract, x, y)


def less(exponent: Node | None, shift: Node | None = None) -> Node:
    """Their difference, marked as an exponent that needs no further shift."""
    result = difference(exponent, shift)
    assert result is not None
    return make(act.shifted, result)


def value_of(term: Term) -> Node:
    if term.exponent is None:
        return term.weight
    return times(term.weight, make(uf.exp, less(term.exponent)))


def _of_both(x: Term, y: Term, weight: Node, exponent: Node | None, bounded: bool) -> Term:
    exps = max(x.exps, y.exps)
    return Term(weight, exponent, exps, x.summed or y.summed, x.weak or y.weak, bounded)


def product(x: Term, y: Term) -> Term:
    exponents = [term.exponent for term in (x, y) if term.exponent]
    exponent = make(ew.add, *exponents) if exponents[1:] else exponents[0]
    return _of_both(x, y, times(x.weight, y.weight), exponent, x.is_bounded and y.is_bounded)


def ratio(x: Term, y: Term) -> Term:
    weight, exponent = over(x.weight, y.weight), difference(x.exponent, y.exponent)
    return _of_both(x, y, weight, exponent, x.is_bounded and y.exponent is None)


# ---- shifts


def _range_of(x: Node) -> float:
    return float(np.log(np.finfo(x.type.dtype).max))


def _clipped(x: Node, limit: float) -> Node:
    return make(ew.minimum, make(ew.maximum, x, -limit), limit)


def _whole_shift(top: Node) -> Node:
    return stop_gradient.node(_clipped(top, np.finfo(top.type.dtype).max))


def _excess(top: Node) -> Node:
    """A shift that is 0 in the usual range. What it leaves can be squared, and squared again."""
    finite = _clipped(top, np.finfo(top.type.dtype).max)
    return stop_gradient.node(make(ew.subtract, finite, _clipped(finite, _range_of(top) / 4)))


def _counted(term: Term) -> Node:
    """The exponent. A term of weight 0 has no say in the shift, unless it is NaN."""
    if number(term.weight):
        return term.power
    is_zero = make(ew.equal, term.weight, 0)
    penalty = make(ew.where, is_zero, filled(-np.inf, term.weight), 0)
    return make(ew.add, term.exponent, penalty) if term.exponent else penalty


def _scaled(term: Term, shift: Node) -> Node:
    """The term over exp(shift). That may overflow where the weight is 0, which then wins."""
    grown = make(uf.exp, less(term.exponent, shift))
    if number(term.weight):
        return times(term.weight, grown)
    return make(ew.masked_multiply, term.weight, grown, masks=(True, False))


def _total(nodes: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(make, ew.add), nodes)


def _top(terms: Sum) -> Node:
    return functools.reduce(functools.partial(make, ew.maximum), map(_counted, terms))


def _top_along(x: Node, axes: Axes) -> Node:
    return largest(Tensor(stop_gradient.node(x)), axes, -np.inf)._node


def spread(x: Node, axes: Axes, like: Node) -> Node:
    return broadcast.node(x, axes=axes, shape=like.type.shape) if axes else x


def _log_weights(terms: Sum) -> list[float] | None:
    """The logarithms of the weights, if all are positive constants."""
    weights = [number(term.weight) or 0 for term in terms]
    return list(map(math.log, weights)) if all(0 < x < math.inf for x in weights) else None


def as_one(terms: Sum) -> Term:
    """The sum as a single term."""
    if len(terms) == 1:
        return terms[0]
    # Beside a plain number, terms may cancel exactly, as in 1 - p + eps. They must still.
    is_delicate = any(x.exponent is None for x in terms) and not any(x.summed for x in terms)
    shift = (_excess if is_delicate and not _log_weights(terms) else _whole_shift)(_top(terms))
    return summed(_total([_scaled(term, shift) for term in terms]), shift, *terms)


def added_along(term: Term, axes: Axes) -> Term:
    shift = _whole_shift(_top_along(_counted(term), axes))
    scaled = _scaled(term, spread(shift, axes, term.weight))
    return summed(reduce_sum.node(scaled, axes=axes), shift, term)


def with_common_shift(term: Term, axes: Axes, *, share: float) -> tuple[Node, Node]:
    """(The term over exp(shift), that shift), for several different sums along `axes`.

    A sum that leaves out the largest terms may underflow by it. So there is none unless the largest
    would use up this `share` of the range.
    """
    top = _top_along(_counted(term), axes)
    if share and not term.summed:
        is_usual = make(ew.less, make(uf.absolute, top), 0.98 * share * _range_of(top))
        shift = make(ew.where, is_usual, 0, _excess(top) if share == 1 else _whole_shift(top))
    else:
        shift = _whole_shift(top)
    shift = make(ew.where, make(uf.isfinite, top), shift, 0)  # or one NaN would spoil every sum
    return _scaled(term, spread(shift, axes, term.weight)), shift


def hyperbolic(node: Node, exps: float) -> Term:
    """sinh, cosh or expm1. Far out, moving the operand only scales them."""
    (x,) = node.operands
    shift = _excess(make(ew.maximum, x, 0) if node.op is uf.expm1 else x)
    weight = make(node.op, less(x, shift))
    return Term(weight, make(uf.absolute, shift), exps, weak=node.op is uf.expm1)


def logistic(weight: Node, x: Node) -> Term:
    return Term(weight, negated(make(act.softplus, negated(x))), weak=True, bounded=True)


# ---- taking the scale out


def is_constant_pair(terms: Sum) -> bool:
    """Whether the sum is of two terms with positive constant weights, as in a sigmoid."""
    return len(terms) == 2 and _log_weights(terms) is not None


def plain_first(terms: Sum) -> Sum:
    return tuple(sorted(terms, key=lambda term: term.exponent is not None))


def logarithm(terms: Sum) -> Node:
    ordered = plain_first(terms)
    (first, *others), logs = ordered, _log_weights(ordered)
    if logs and len(terms) == 2:
        second = others[0].power
        if first.exponent is None and abs(logs[0]) < 3:  # or else the result would cancel
            return plus(make(act.softplus, plus(second, logs[1] - logs[0])), logs[0])
        return make(uf.logaddexp, plus(first.power, logs[0]), plus(second, logs[1]))
    if logs and others and first.exponent is None and not logs[0] and others[0].exponent:
        return logarithm_of_one_plus(tuple(others))
    term = as_one(terms)
    if number(term.weight) == 1:
        return term.power
    return make(ew.add, make(uf.log, term.weight), term.power)


def logarithm_of_one_plus(terms: Sum) -> Node:
    if len(terms) == 1 and (logs := _log_weights(terms)):
        return make(act.softplus, plus(terms[0].power, logs[0]))
    shift = _excess(make(ew.maximum, _top(terms), 0))
    one_less = make(uf.expm1, less(None, shift))
    total = _total([*[_scaled(term, shift) for term in terms], one_less])
    return make(ew.add, make(uf.log1p, total), shift)


def as_factor(terms: Sum) -> Term:
    """The sum as a single term, to be multiplied or raised. A pair needs no shift for that."""
    if is_constant_pair(terms):
        return summed(filled(1, terms[0].weight), logarithm(terms), *terms)
    return as_one(terms)


def share_of_pair(top: Term, terms: Sum) -> tuple[Node, Term | None] | None:
    """`top` over a sum of two, if that has no scale left; and as a term, if it is a sigmoid."""
    if len(terms) != 2 or any(term.summed for term in terms):
        return None
    first, second = plain_first(terms)
    is_second = top.exponent is second.exponent
    if not (is_second or top.exponent is first.exponent):
        return None
    gap, logs = difference(second.exponent, first.exponent), _log_weights((first, second))
    assert gap is not None
    if logs and abs(logs[1] - logs[0]) < 8:  # a larger term would take digits from the exponent
        odds = plus(gap, logs[1] - logs[0])
        odds, own = (odds, second) if is_second else (negated(odds), first)
        weight = over(top.weight, own.weight)
        return times(weight, make(act.sigmoid, odds)), logistic(weight, odds)
    if first.exponent is not None:
        return None
    if is_second:
        return times(top.weight, make(act.exp_share, gap, first.weight, second.weight)), None
    return make(act.over_exp_sum, top.weight, gap, first.weight, second.weight), None
