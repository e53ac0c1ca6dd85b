"""The scaled form of a node, from those of its operands."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.stabilise import scaled_sums as sums
from gradsmith.rewrite.stabilise.building import filled, is_real, make, number
from gradsmith.rewrite.stabilise.demand import (
    GROWING,
    HYPERBOLIC,
    JOINING,
    POWERS,
    Demand,
    carries_scale,
    exponent_of,
)
from gradsmith.rewrite.stabilise.scaled_sums import Sum, Term
from gradsmith.rewrite.stabilise.signs import is_shifted, sign_of
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import rebuild
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.reductions import reduce_prod, reduce_sum
from gradsmith.symbolic.ops.sequences import cumsum
from gradsmith.symbolic.ops.shape import broadcast, cast, permute, spread, without
from gradsmith.symbolic.tracer.tensor import Tensor


class Forms:
    """`known` has the forms of the nodes of a graph, made of the nodes that they `moved` to."""

    def __init__(self, demand: Demand, moved: Mapping[Node, Node], known: dict[Node, Sum]) -> None:
        self.demand, self.moved, self.known = demand, moved, known
        self.repeated: Collection[Node] = ()  # the same in each iteration of a loop

    def plain(self, node: Node) -> Term:
        return Term(self.moved[node])

    def of(self, node: Node) -> Sum:
        return self.known.get(node) or (self.plain(node),)

    def strong(self, node: Node) -> Sum:
        """The form of a node as a part of a sum."""
        terms = self.factor(node)
        return (self.plain(node),) if terms[0].weak else terms

    def factor(self, node: Node) -> Sum:
        """The form of a node as a part of a product or a power."""
        terms = self.of(node)
        is_needless = (terms[1:] and terms[0].weak) or not self.repays_a_shift(node, terms)
        return (self.plain(node),) if is_needless else terms

    def is_suspect(self, node: Node) -> bool:
        return any(term.is_suspect for term in self.strong(node))

    def repays_a_shift(self, node: Node, terms: Sum) -> bool:
        """A sum with an offset cannot underflow. Its overflow may be impossible, or show anyway."""
        is_safe = node in self.demand.raw or all(term.is_bounded for term in terms)
        return not (_has_offset(terms) and is_safe)

    def find(self, node: Node) -> None:
        found: Term | Sum | None
        if self.known.keys().isdisjoint(
            node.operands[:1] if node.op is uf.power else node.operands
        ):
            found = self._source(self.moved[node])
            if found and node in self.repeated:
                found = found._replace(exps=found.exps / 2)
        else:
            found = self._combined(node) if carries_scale(node) else self._source(self.moved[node])
        if found:
            self.known[node] = (found,) if isinstance(found, Term) else found

    def _source(self, node: Node) -> Term | None:
        op, size = node.op, max(assumed_size(node.type.shape), 1)
        if op not in GROWING or node.is_constant or is_shifted(node.operands[-1]):
            return None
        x, one = node.operands[-1], filled(1, node)
        if op is act.sigmoid:
            return sums.logistic(one, x)
        if op in HYPERBOLIC:
            return sums.hyperbolic(node, size)
        if op is uf.exp:
            return Term(one, x, size, bounded=sign_of(x) < 0)
        base = 2 if op is uf.exp2 else number(node.operands[0])
        if base is None or not 1 < base < math.inf:
            return None
        return Term(one, make(ew.multiply, math.log(base), x), size, bounded=sign_of(x) < 0)

    def _on(self, node: Node, *parts: Node) -> Node:
        """The node's op on these parts in place of its first real operands."""
        new, rest = rebuild(node, self.moved), list(parts)
        operands = [rest.pop(0) if rest and is_real(x) else x for x in new.operands]
        if node.op.is_elementwise:
            return make(new.op, *operands, **dict(new.attrs))
        if (fill := number(parts[0])) is not None and node.op.moves and not parts[1:]:
            return filled(fill, new)
        return fold(new.op.node(*operands, **dict(new.attrs)))

    def _combined(self, node: Node) -> Term | Sum | None:
        op, first = node.op, node.operands[0]
        if op in (ew.add, ew.subtract):
            return self._added(node)
        if op is ew.negative:
            return _negated(self.of(first))
        if op in (ew.multiply, ew.divide):
            return self._multiplied(node)
        if op in POWERS:
            return self._raised(node)
        if op in JOINING:
            return self._joined(node)
        if op is contract:
            return self._contracted(node)
        if op not in (reduce_sum, reduce_prod, cumsum):
            return self._viewed(node)
        if not self.is_suspect(first):
            return self._weighted_sum(node) if op is reduce_sum else None
        term = sums.as_one(self.strong(first))
        if op is reduce_sum:
            return sums.added_along(term, node.attrs.axes)
        if op is reduce_prod:
            exponent = reduce_sum.node(term.power, axes=node.attrs.axes)
            return sums.summed(self._on(node, term.weight), exponent, term)
        if node in self.demand.raw:
            return None
        axes = (node.attrs.axis,)
        scaled, shift = sums.with_common_shift(term, axes, share=node in self.demand.running)
        return sums.summed(self._on(node, scaled), sums.spread(shift, axes, scaled), term)

    def _weighted_sum(self, node: Node) -> Term | None:
        """Several sums of the same exponentials, each with its own weights: a matrix product."""
        term, *others = self.strong(node.operands[0])
        if others or term.power.op is not broadcast or node in self.demand.raw:
            return None
        (exponent,), axes = term.power.operands, node.attrs.axes
        everything = range(len(term.weight.type.shape))
        names = without(everything, term.power.attrs.axes)
        own_axes = tuple(axis for axis, name in enumerate(names) if name in axes)
        if not own_axes:
            return None
        part, shift = sums.with_common_shift(Term(filled(1, exponent), exponent), own_axes, share=1)
        total = self._on(node, sums.times(term.weight, term.power.with_operands([part])))
        shift = _aligned(shift, without(names, own_axes), without(everything, axes), total)
        return sums.summed(total, shift, term)

    def _viewed(self, node: Node) -> Sum | None:
        (before, *_), terms = node.operands, self.known[node.operands[0]]
        if node.op is cast and node.type.dtype.itemsize < before.type.dtype.itemsize:
            return None  # a rounded exponent would lose more than the rounded value does
        size = max(assumed_size(node.type.shape), 1)
        # A sum stays suspect wherever it is repeated, and so does a selection of unknown length.
        is_selection = node.op is index and not is_static(node.type.shape)
        stays = bool(terms[1:]) or terms[0].summed or (is_selection and terms[0].is_suspect)
        return tuple(
            term.mapped(lambda part: self._on(node, part))._replace(
                exps=max(size, term.exps) if stays and term.exponent else term.exps
            )
            for term in terms
        )

    def _added(self, node: Node) -> Sum | None:
        left, right = map(self.strong, node.operands)
        is_pair = sums.is_constant_pair((*left, *right)) and (left[0].exponent or right[0].exponent)
        if not (is_pair or any(map(self.is_suspect, node.operands))):
            return None
        right = _negated(right) if node.op is ew.subtract else right
        if left[1:] and right[1:]:
            right = (sums.as_one(right),)
        terms = (*right, *left) if right[1:] else (*left, *right)
        # A difference from data is a residual, which is meant to be small.
        is_residual = node.op is ew.subtract and any(
            not (x[1:] or x[0].exponent or x[0].weight.is_constant) for x in (left, right)
        )
        terms = tuple(x for x in terms if x.exponent or number(x.weight) != 0)
        return tuple(x._replace(weak=True) for x in terms) if is_residual else terms

    def _multiplied(self, node: Node) -> Term | Sum | None:
        combine = sums.product if node.op is ew.multiply else sums.ratio
        left, right = map(self.factor, node.operands)
        if any((x[0].exponent and not x[0].weak) or x[1:] for x in (left, right)):
            left, right = map(self.strong, node.operands)
        if not any(term.exponent for term in (*left, *right)):
            return None
        for terms, other in [(left, right), (right, left)][: 1 + (node.op is ew.multiply)]:
            factor = number(other[0].weight)
            if len(other) == 1 and not other[0].exponent and factor and math.isfinite(factor):
                weights = [make(node.op, term.weight, factor) for term in terms]
                return tuple(x._replace(weight=y) for x, y in zip(terms, weights, strict=True))
        return combine(sums.as_factor(left), sums.as_factor(right))

    def _raised(self, node: Node) -> Term | None:
        term = sums.as_factor(self.factor(node.operands[0]))
        if term.exponent is None:
            return None
        power = exponent_of(node)
        exponent = self.moved[node.operands[1]] if power is None else power
        weight = term.weight if number(term.weight) == 1 else self._on(node, term.weight)
        bounded = term.bounded and (power or 0) > 0
        return term._replace(
            weight=weight, exponent=make(ew.multiply, exponent, term.power), bounded=bounded
        )

    def _joined(self, node: Node) -> Term | None:
        operands = list(filter(is_real, node.operands))
        if not any(map(self.is_suspect, operands)):
            return None
        terms = [sums.as_one(self.strong(x)) for x in operands]
        weight = self._on(node, *[term.weight for term in terms])
        exponent = self._on(node, *[term.power for term in terms])
        return sums.summed(weight, exponent, *terms)._replace(
            summed=any(term.summed for term in terms)
        )

    def _contracted(self, node: Node) -> Term | None:
        suspect = list(map(self.is_suspect, node.operands))
        if any(node.attrs.masks) or not any(suspect):
            return None
        *letters, out = node.attrs.subscripts
        terms = [
            sums.as_one(self.strong(x)) if is_suspect else self.plain(x)
            for x, is_suspect in zip(node.operands, suspect, strict=True)
        ]
        for own, other in ((0, 1), (1, 0)):
            if suspect[own] and {*letters[other]} <= {*letters[own]}:
                # No matrix product is spread out here, and each sum gets its own shift.
                like, names = terms[own].weight, letters[own]
                aligned = terms[other].mapped(lambda x: _aligned(x, letters[other], names, like))  # noqa: B023
                term = sums.product(terms[own], aligned)
                axes = tuple(axis for axis, name in enumerate(names) if name not in out)
                term = sums.added_along(term, axes) if axes else term
                kept = [name for name in names if name in out]
                return term.mapped(lambda x: _aligned(x, kept, out, self.moved[node]))  # noqa: B023
        if node in self.demand.raw:
            return None
        parts, shifts = [], []
        for term, names in zip(terms, letters, strict=True):
            axes = tuple(axis for axis, name in enumerate(names) if name not in out)
            part, shift = term.weight, term.exponent
            if term.exponent and axes:
                part, shift = sums.with_common_shift(term, axes, share=1 / sum(suspect))
            parts.append(part)
            if shift:
                kept = [name for name in names if name in out]
                shifts.append(_aligned(shift, kept, out, self.moved[node]))
        exponent = make(ew.add, *shifts) if shifts[1:] else shifts[0]
        return sums.summed(self._on(node, *parts), exponent, *terms)


def _has_offset(terms: Sum) -> bool:
    """Whether a plain number is among the terms. `0 * x` is only a way to begin a total."""
    plain = [term.weight for term in terms if term.exponent is None]
    offsets = [x for x in plain if x.op is not ew.multiply or 0 not in map(number, x.operands)]
    return bool(terms[1:] and offsets)


def _negated(terms: Sum) -> Sum:
    return tuple(term._replace(weight=sums.negated(term.weight)) for term in terms)


def _aligned(x: Node, letters: Sequence[int], wanted: Sequence[int], like: Node) -> Node:
    """`x`, whose axes have these letters, with the `wanted` axes, which are those of `like`."""
    ordered = permute(Tensor(x), [letters.index(name) for name in wanted if name in letters])
    added = [axis for axis, name in enumerate(wanted) if name not in letters]
    return fold(spread(ordered, added, like.type.shape)._node)
