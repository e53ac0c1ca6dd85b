"""Trials of rules that replace one expression by another: do the value and the slopes stay?"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.rule import Decomposition, Identity, Rule
from gradsmith.rewrite.verify import trials
from gradsmith.rewrite.verify.branch_trials import branch_trials
from gradsmith.rewrite.verify.cases import Case, mixes_elements, op_cases, op_cases_at, rewrites
from gradsmith.rewrite.verify.derivative_trials import against_differences, cotangents_of
from gradsmith.rewrite.verify.points import Operands
from gradsmith.rewrite.verify.precise import has_formula, true_value
from gradsmith.rewrite.verify.trials import (
    REFUSALS,
    Trial,
    Values,
    agree,
    described,
    draw,
    is_float,
    tolerance,
)
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import FLOAT, Function, TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise

# Enough to tell 1 + exp(-800) from 1, and for a formula to cancel the eighth power of 1e-170.
_DIGITS = (400, 1500)


class Latitude(enum.Enum):
    """How far a rule may depart from NumPy's result."""

    EXACT = "by rounding alone"
    STABILISES = "towards the true value"
    REORDERS = "at extremes, and where that result is not finite"


def respect_domains(root: Node, values: dict[Node, Any]) -> None:
    """Move inputs to where the ops that read them are ever used."""
    for node in topological_order([root]):
        if getattr(node.op, "nonnegative", False):
            for operand in node.operands:
                if operand in values:
                    values[operand] = np.abs(values[operand].real).astype(operand.type.dtype)


def _acceptable(
    left: Node, found: Any, expected: Any, values: Values, latitude: Latitude, *, ordinary: bool
) -> Any:
    """Which elements of the right side's value are as good as the left side's."""
    expected = np.asarray(expected)
    if expected.dtype.kind not in "fc":
        return agree(found, expected, 0)
    relative = tolerance(TensorType((), expected.dtype), *[x.type for x in values])
    floor: Any = np.finfo(expected.dtype).tiny / relative
    finite = np.isfinite(expected)
    if ordinary or mixes_elements(left):  # a sum may cancel, to zero even
        floor += relative * np.max(abs(expected), where=finite, initial=float(ordinary))
    good = agree(found, expected, relative, floor)
    if good.all() or latitude is Latitude.EXACT:
        return good
    if latitude is Latitude.REORDERS:
        has_finite_inputs = all(np.isfinite(x).all() for x in values.values())
        if not (has_finite_inputs and ordinary):
            return good | ~finite
        # Outside the domain there is no value, though order decides how a sum fails.
        return good | (~finite & ~np.isfinite(found) & mixes_elements(left))
    # At an infinite input the true value is a limit, which mpmath does not take.
    at_limit = _has_input(np.isinf, left, values)
    beyond_digits = _has_input(lambda x: np.isfinite(x) & (abs(x) > 1000), left, values)
    if _has_only_formula(left):
        good = good | _has_input(np.isnan, left, values) | (at_limit & ~np.isnan(found))
    for digits in _DIGITS:
        if good.all():
            break
        only = None if mixes_elements(left) else ~good
        truth = true_value(left, values, digits, only=only)
        if truth is None:
            return good | (~finite & (not ordinary))
        # No more can be asked than what rounding the inputs changes.
        nudged = true_value(left, values, digits, np.finfo(expected.dtype).eps, only)
        slack = np.nan_to_num(16 * abs(nudged - truth), nan=0, posinf=0)
        is_true = agree(found, truth.astype(expected.dtype), relative, floor + slack)
        good = good | (is_true & (np.isfinite(found) | ~finite))
        if not _has_only_formula(left):  # or else `expected` is only a rougher truth
            good |= finite & (abs(found - truth) <= abs(expected - truth))
        good |= np.isnan(truth) & (_has_only_formula(left) | (~finite & at_limit))
        good |= ~finite & np.isfinite(found) & beyond_digits
    return good


def _is_limit(left: Node, found: np.ndarray, expected: np.ndarray, values: Values) -> Any:
    """Where the left side has no value, and the right side gives its limit, as for sin(x) / x."""
    agreed, differed = np.False_, np.False_
    for direction in (1, -1):
        near = {
            x: _beside(value, direction) if is_float(x.type) else value
            for x, value in values.items()
        }
        truth = true_value(left, near, _DIGITS[0])
        if truth is not None:
            allowed = tolerance(left.type)
            is_close = agree(found, truth.astype(found.dtype), allowed, allowed)
            agreed, differed = agreed | is_close, differed | ~(is_close | np.isnan(truth))
    return np.isnan(expected) & agreed & ~differed


def _beside(value: Any, direction: int) -> Any:
    """A few roundings away, or from 0 a very small step."""
    step = np.finfo(value.dtype).eps
    return (value + direction * np.where(value == 0, step**3, 4 * step * abs(value))).astype(
        value.dtype
    )


def _has_input(test: Function, left: Node, values: Values) -> np.ndarray:
    """Which elements of `left` may depend on an input that passes the test."""
    apart = not mixes_elements(left)
    flags = [
        test(x) if apart and np.shape(x) == left.type.shape else test(x).any()
        for x in values.values()
    ]
    return np.any(np.broadcast_arrays(*flags), 0)


def _has_only_formula(left: Node) -> bool:
    is_one_op = not any(operand.operands for operand in left.operands)
    return is_one_op and has_formula(left) and left.op.reference is None and left.op.kernel is None


def _by_formula(left: Node, values: Values) -> np.ndarray:
    value = true_value(left, values, 40)
    # A zero may be a formula that cancelled, just as a wrong rule does.
    finer = true_value(left, values, _DIGITS[0], only=value == 0)
    return np.where(value == 0, finer, value).astype(left.type.dtype)


def _has_value(node: Node, values: Values) -> bool:
    try:
        return bool(np.isfinite(evaluate([node], values, by_reference=True)[0]).any())
    except REFUSALS:
        return False


def _compare(rule: Rule, case: Case, right: Node, latitude: Latitude) -> Iterator[Trial]:
    left, rng = case.left, np.random.default_rng(0)
    is_identity = isinstance(rule, Identity)
    is_users = is_identity and not rule._built_in
    plain_left, right = trials.opened([left, right], trials.has_reference)
    samplers = [(sampler, True) for sampler in (*trials.ORDINARY, trials.TIES)]
    is_users_stability = is_users and rule.kind == "stability"
    general = trials.general_for(case.inputs) if is_identity else []
    general += trials.singular_for(case.inputs) if is_users_stability else []
    samplers += [(sampler, True) for sampler in general]
    at_thresholds = trials.at_thresholds([left, right])
    if not any(x.type.dtype.kind == "c" for x in case.inputs):
        if is_users:
            samplers += [(at_thresholds, True)] * 2
        else:
            samplers += [(sampler, False) for sampler in trials.NOT_FINITE]
        if latitude is not Latitude.REORDERS:
            repeats = 2 if max([x.type.size for x in case.inputs], default=0) > 9 else 1
            samplers += [(sampler, False) for sampler in trials.EXTREME * repeats]
    if case.point is not None:
        samplers = [(sampler, False) for sampler in case.samplers(())]
    for sampler, ordinary in samplers:
        try:
            values = case.sample(rng, sampler)
            respect_domains(left, values)
            if _has_only_formula(left) and latitude is Latitude.STABILISES:
                expected = _by_formula(left, values)
            else:
                (expected,) = evaluate([plain_left], values, by_reference=True)
        except REFUSALS as error:
            # These matrices are far from singular or exactly so, and no rounding decided this.
            is_outside_domain = sampler in general and isinstance(error, np.linalg.LinAlgError)
            if is_outside_domain and _has_value(right, values):
                yield Trial(True, f"at {described(values)}: the rule gives a value, not {error!r}")
            continue
        (found,) = evaluate([right], values, by_reference=True)
        several = not isinstance(left.type, TensorType)
        for new, old in zip(found, expected, strict=True) if several else [(found, expected)]:
            new, old = np.asarray(new), np.asarray(old)
            if new.shape != old.shape:
                yield Trial(True, f"at {described(values)}: shape {new.shape}, not {old.shape}")
            # These inputs are exact, so no jump is excused, unless the left side is what is wrong.
            if sampler is at_thresholds and not is_users_stability:
                good = _acceptable(left, new, old, values, Latitude.EXACT, ordinary=True)
                good = good | ~np.isfinite(old)
            else:
                good = _acceptable(left, new, old, values, latitude, ordinary=ordinary)
            if is_users_stability and not good.all():
                good = good | _is_limit(left, new, old, values)
            if not good.all():
                at = tuple(np.argwhere(~good)[0].tolist())
                inputs = described(values, None if mixes_elements(left) else at, old.shape)
                yield Trial(True, f"at {inputs}: the rule gives {new[at]}, not {old[at]}")
            yield Trial(bool(np.isfinite(new if is_users_stability else old).any()))


def decomposition_trials(
    rule: Decomposition, at: Sequence[Operands] | None = None
) -> Iterator[Trial]:
    op = rule._op
    is_own_definition = op.kernel is None and op.reference is None and rule is op.decompositions[0]
    for case in op_cases(rule) if at is None else op_cases_at(rule, at):
        if is_own_definition and not has_formula(case.left):
            if getattr(op, "formula", None) is None:
                yield Trial(False, f"{op.name} has no reference or formula to be checked against")
            continue
        try:
            right = rule._right_side(case.left)
        except REFUSALS:
            if any(x.type.dtype.kind == "c" for x in case.inputs):
                continue
            raise
        if right is not None:
            latitude = Latitude.STABILISES if isinstance(op, Elementwise) else Latitude.REORDERS
            yield from _compare(rule, case, right, latitude)


def identity_trials(rule: Identity, at: Sequence[Operands] | None = None) -> Iterator[Trial]:
    for case, right, _ in rewrites(rule, at):
        if rule._reorders or (not rule._built_in and mixes_elements(case.left)):
            latitude = Latitude.REORDERS
        elif rule.kind == "stability" or not rule._built_in:
            latitude = Latitude.STABILISES
        else:
            latitude = Latitude.EXACT
        yield from _compare(rule, case, right, latitude)


# ---- an identity's first and second derivatives, which equal values do not ensure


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
    samplers = case.samplers([*trials.ORDINARY, *trials.general_for(case.inputs), *delicate])
    if case.point is not None and rule.kind == "stability":
        delicate = list(samplers)
    (plain_left,) = trials.opened([case.left], trials.has_reference)
    for comparison in _comparisons(rule, case, right):
        weights |= {seed: draw(rng, seed.tensor_type) for seed in comparison.seeds}
        for sampler in samplers:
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
        if rule.kind == "stability" and not rule._built_in and case.point is None:
            sides = comparison.left.cotangents, comparison.right.cotangents
            slopes = dict(zip(comparison.operands, zip(*sides, strict=True), strict=True))
            yield from branch_trials(case, right, slopes, weights, comparison.order)


def identity_derivative_trials(
    rule: Identity, at: Sequence[Operands] | None = None
) -> Iterator[Trial]:
    # Each case costs runs of the engine, so keep the largest of each kind.
    chosen: dict[object, tuple[Case, Node]] = {}
    by_size = sorted(
        rewrites(rule, at), key=lambda found: -sum(x.type.size for x in found.case.inputs)
    )
    for case, right, form in by_size:
        kinds = [x.type for x in case.inputs]
        dtypes = {kind.dtype for kind in kinds if is_float(kind)}
        if dtypes == {FLOAT.dtype} and is_float(case.left.type) and case.left.type.size:
            ranks = () if rule._built_in else tuple(kind.ndim for kind in kinds)
            chosen.setdefault((form, ranks), (case, right))
    for case, right in chosen.values():
        yield from _case_trials(rule, case, right)
