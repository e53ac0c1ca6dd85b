"""Trials of an identity's first and second derivatives, which equal values do not ensure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.rule import Identity
from gradsmith.rewrite.verify import trials
from gradsmith.rewrite.verify.cases import Case, rewrites
from gradsmith.rewrite.verify.derivative_trials import against_differences, cotangents_of
from gradsmith.rewrite.verify.trials import REFUSALS, Trial, Values, described, draw, is_float
from gradsmith.rewrite.verify.value_trials import respect_domains
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT

_ORDERS = ("first", "second")


class _Side(NamedTuple):
    """Some results, and each operand's cotangent for the sum of their products with the seeds."""

    results: list[Node]
    cotangents: list[Node]


def _differentiated(results: list[Node], seeds: Sequence[Node], operands: Sequence[Node]) -> _Side:
    found = zip(cotangents_of(results, seeds, operands), operands, strict=True)
    return _Side(results, trials.opened([g or known_zeros.node(type=x.type) for g, x in found]))


class _Comparison:
    """The derivatives of one order, of both sides of a rule."""

    def __init__(
        self, order: str, left: _Side, right: _Side, seeds: list[Node], operands: list[Node]
    ) -> None:
        self.order, self.left, self.right = order, left, right
        self.seeds, self.operands = seeds, operands

    def _differing(self, values: Values) -> tuple[list[Any], list[Any], list[Any]]:
        """For each operand: where the two sides differ, the right one's, and the left one's."""
        old, new = (evaluate(side.cotangents, values) for side in (self.left, self.right))
        allowed = trials.resolution(*[x.type for x in self.operands]) ** 0.4
        scale = max(np.max(abs(x), where=np.isfinite(x), initial=1) for x in old)
        differ = [
            np.isfinite(y) & ~trials.agree(x, y, allowed, allowed**1.5 * scale)
            for x, y in zip(new, old, strict=True)
        ]
        return differ, new, old

    def between_sides(self, values: Values) -> Iterator[Trial]:
        for operand, differ, new, old in zip(self.operands, *self._differing(values), strict=True):
            if differ.any():
                at = tuple(np.argwhere(differ)[0].tolist())
                yield Trial(
                    True,
                    f"at {described(values)}: the rule changes the {self.order} derivative for "
                    f"{operand.attrs.name} from {np.asarray(old)[at]} to {np.asarray(new)[at]}",
                )
        yield Trial(True)

    def settled_by_differences(self, values: Values, rng: np.random.Generator) -> Iterator[Trial]:
        """Where the left side may cancel or have a false kink, a change must be for the better."""
        differ = dict(zip(self.operands, self._differing(values)[0], strict=True))
        if any(flags.any() for flags in differ.values()):
            cotangents = dict(zip(self.operands, self.right.cotangents, strict=True))
            results = dict(zip(self.seeds, self.right.results, strict=True))
            for trial in against_differences(results, cotangents, values, rng, only=differ):
                failure = trial.failure and f"the {self.order} derivative is wrong {trial.failure}"
                yield trial._replace(failure=failure)


def _comparisons(rule: Identity, case: Case, right: Node) -> Iterator[_Comparison]:
    operands = [x for x in case.inputs if is_float(x.type)]
    lefts, rights = [case.left], [right]
    for order in _ORDERS:
        seeds = [new_variable(f"g_{order}", result.type) for result in lefts]
        try:
            old = _differentiated(lefts, seeds, operands)
        except REFUSALS:
            return  # there is no derivative to keep
        try:
            new = _differentiated(rights, seeds, operands)
        except REFUSALS:
            if rule.kind == "stability":
                raise
            return  # other rules apply after differentiation
        yield _Comparison(order, old, new, seeds, operands)
        lefts, rights = old.cotangents, new.cotangents


def _case_trials(rule: Identity, case: Case, right: Node) -> Iterator[Trial]:
    rng = np.random.default_rng(0)
    weights: dict[Node, Any] = {}
    delicate = [*trials.WIDE] if rule.kind == "stability" or not rule._built_in else []
    if rule.kind == "stability":
        delicate += [trials.TIES, trials.at_thresholds([case.left, right])]
    (plain_left,) = trials.opened([case.left], trials.has_reference)
    for comparison in _comparisons(rule, case, right):
        weights |= {seed: draw(rng, seed.type) for seed in comparison.seeds}
        for sampler in [*trials.ORDINARY, *trials.general_for(case.inputs), *delicate]:
            try:
                values = case.sample(rng, sampler) | weights
                respect_domains(case.left, values)
                (value,) = evaluate([plain_left], values, by_reference=True)
                evaluate(comparison.left.cotangents, values)
            except REFUSALS:
                continue
            if sampler in delicate:
                yield from comparison.settled_by_differences(values, rng)
            elif np.isfinite(value).all():
                yield from comparison.between_sides(values)


def identity_derivative_trials(rule: Identity) -> Iterator[Trial]:
    # Each case costs runs of the engine, so keep the largest of each kind.
    chosen: dict[object, tuple[Case, Node]] = {}
    by_size = sorted(rewrites(rule), key=lambda found: -sum(x.type.size for x in found.case.inputs))
    for case, right, form in by_size:
        kinds = [x.type for x in case.inputs]
        dtypes = {kind.dtype for kind in kinds if is_float(kind)}
        if dtypes == {FLOAT.dtype} and is_float(case.left.type) and case.left.type.size:
            ranks = () if rule._built_in else tuple(kind.ndim for kind in kinds)
            chosen.setdefault((form, ranks), (case, right))
    for case, right in chosen.values():
        yield from _case_trials(rule, case, right)
