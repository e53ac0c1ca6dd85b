"""Trials of derivatives: against finite differences on arrays, and against mpmath at extremes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.autodiff.differentiate import backpropagate, conjugated_node
from gradsmith.rewrite.egraph.rule_compiler import vjp_of
from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.rewrite.rule import Decomposition, VjpRule
from gradsmith.rewrite.verify import precise, trials
from gradsmith.rewrite.verify.cases import Case, mixes_elements, op_cases, op_cases_at
from gradsmith.rewrite.verify.points import Operands
from gradsmith.rewrite.verify.precise import Real
from gradsmith.rewrite.verify.trials import REFUSALS, Trial, Values, described, draw, is_float
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack, results_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise

# From a signature and its results' cotangents, to the cotangent of each operand or None.
Vjp = Callable[[Node, Sequence[Node]], Sequence[Node | None]]

# A slope that few digits confirm is settled; only the others pay for more.
_DIGITS = (50, 200, 900)


def _seeds(node: Node, only: int | None = None) -> list[Node]:
    return [
        new_variable("g", result.type)
        if is_float(result.type) and only in (None, i)
        else known_zeros.node(type=result.type)
        for i, result in enumerate(results_of(node))
    ]


def _evaluated(
    operands: Sequence[Node], cotangents: Sequence[Node | None], values: Values
) -> list[Any]:
    """The value of each operand's cotangent, zeros for None."""
    found = iter(evaluate([x for x in cotangents if x is not None], values))
    return [
        next(found) if x is not None else np.zeros(*operand.type) if is_float(operand.type) else 0
        for x, operand in zip(cotangents, operands, strict=True)
    ]


def _difference(function: Callable[[float], Any], rounding: float) -> tuple[Any, Any]:
    """The derivative at 0, and a bound on its error, which is large near a kink."""
    h = rounding**0.25 / 4
    far_left, left, centre, right, far_right = (function(k * h) for k in range(-2, 3))
    narrow, wide = (right - left) / (2 * h), (far_right - far_left) / (4 * h)
    bend = abs(far_right + far_left - 4 * (right + left) + 6 * centre) / h
    return (4 * narrow - wide) / 3, abs(narrow - wide) + bend


def against_differences(
    results: Mapping[Node, Node],
    cotangents: Mapping[Node, Node | None],
    values: Values,
    rng: np.random.Generator,
    only: Mapping[Node, Any] | None = None,
) -> Iterator[Trial]:
    """For each operand, its cotangent along a random direction against the change in value.

    `results` are by their seeds, which `values` holds too. `only` says how far each element moves.
    """
    outputs = trials.opened(list(results.values()), trials.has_reference)
    rounding = trials.resolution(*[x.type for x in (*cotangents, *results)])
    shapes = {x.type.shape for x in (*cotangents, *results) if isinstance(x.type, TensorType)}
    is_elementwise = len(shapes) == 1 and not any(map(mixes_elements, results.values()))
    total: Any = np.asarray if is_elementwise else np.sum

    def terms(inputs: Values) -> list[Any]:
        found = evaluate(outputs, inputs, by_reference=True)
        return [values[seed].astype(complex) * x for seed, x in zip(results, found, strict=True)]

    found = None
    for position, operand in enumerate(cotangents):
        if not is_float(operand.type):
            continue
        direction = draw(rng, operand.tensor_type) * (True if only is None else only[operand])

        def moved(step: float, operand: Node = operand, direction: Any = direction) -> Any:
            shifted = terms({**values, operand: values[operand] + step * direction})
            return sum(total(term.real) for term in shifted)

        try:
            expected, error = _difference(moved, rounding)
            size = sum(total(abs(term)) for term in terms(values))
        except REFUSALS:
            continue
        found = found or _evaluated(list(cotangents), list(cotangents.values()), values)
        if np.shape(found[position]) != operand.type.shape:
            yield Trial(True, f"at {described(values)}: a cotangent of the wrong shape")
        slope = total(np.where(direction == 0, 0, found[position] * direction).real)
        noise = 100 * rounding**0.75 * (size + abs(expected))
        is_sound = error + noise <= max(1e-4, 200 * rounding**0.5) * (size + abs(expected))
        is_sound &= size < rounding**-2  # well clear of overflow
        wrong = is_sound & np.isfinite(size) & ~(abs(slope - expected) <= 4 * error + 4 * noise)
        if np.any(wrong):
            at = tuple(np.argwhere(wrong)[0].tolist())
            yield Trial(
                True,
                f"at {described(values, at or None, np.shape(wrong))}: along a "
                f"random direction of operand {position} the rule gives the slope "
                f"{np.asarray(slope)[at]}, and finite differences {np.asarray(expected)[at]}",
            )
        yield Trial(bool(np.any(is_sound & np.isfinite(size)) and np.any(direction)))


def _samples(
    case: Case, samplers: Sequence[trials.Sampler], rng: np.random.Generator
) -> Iterator[Values]:
    for sampler in samplers:
        try:
            values = case.sample(rng, sampler)
            results = evaluate(results_of(case.left), values, by_reference=True)
        except Exception:  # a user's function may refuse in any way
            continue
        # A user's `infer` may be right only for the shapes that the op is meant for.
        shapes = [getattr(result.type, "shape", None) for result in results_of(case.left)]
        if case.left.op.built_in or shapes == list(map(np.shape, results)):
            yield values


def _array_trials(case: Case, pullback: Vjp) -> Iterator[Trial]:
    rng = np.random.default_rng(0)
    # A user's op has no formula to try at extremes, so differences go further out.
    samplers = case.samplers(trials.ORDINARY + ([] if case.left.op.built_in else trials.WIDE))
    floats = [i for i, result in enumerate(results_of(case.left)) if is_float(result.type)]
    if not floats:
        return
    for only in [None, *floats] if len(floats) > 1 else [None]:  # all results, then each alone
        samples = list(_samples(case, samplers if only is None else samplers[:1], rng))
        if not samples:
            continue
        seeds = _seeds(case.left, only)
        try:
            cotangents = [x and trials.opened([x])[0] for x in pullback(case.left, seeds)]
        except REFUSALS as error:
            # To refuse complex numbers, or shapes that were only guessed, is not to be wrong.
            if case.left.op.built_in and all(x.type.dtype.kind != "c" for x in case.inputs):
                raise
            yield Trial(False, refusal=f"{type(error).__name__}: {error}")
            continue
        pairs = zip(seeds, results_of(case.left), strict=True)
        results = {seed: result for seed, result in pairs if seed.op is not known_zeros}
        by_operand = dict(zip(case.left.operands, cotangents, strict=True))
        for values in samples:
            weights = {seed: draw(rng, seed.tensor_type) for seed in results}
            for steps in case.point.steps() if case.point else [None]:
                yield from against_differences(
                    results, by_operand, {**values, **weights}, rng, steps
                )


def _singular_operands(node: Node) -> list[np.ndarray]:
    """Columns of operands: each at every singular point in turn, and then all together."""
    kinds = [x.type.dtype for x in node.operands]
    points = trials.singular_points(node.type.dtype)
    rows = [[x] * len(kinds) for x in points]
    for position in range(len(kinds)) if kinds[1:] else ():
        for other in (0.0, 0.75, 2.0)[: 3 if len(kinds) == 2 else 2]:
            rows += [[x if i == position else other for i in range(len(kinds))] for x in points]
    if kinds[1:] and not precise.is_elementary(node):  # these are slow in mpmath
        rows = [row for row in rows[::3] if all(x == 0 or 1e-21 < abs(x) < 1e3 for x in row)]
    columns = np.array(rows).T
    typed = [
        (column if dtype.kind == "f" else np.clip(column, 0, 4)).astype(dtype)
        for column, dtype in zip(columns, kinds, strict=True)
    ]
    assert isinstance(node.op, Elementwise)
    wanted = [bool(node.op.checked_at(*row)) for row in zip(*typed, strict=True)]
    return [column[wanted] for column in typed]


class _Slope:
    """The true slope of an op with a formula, in one operand."""

    def __init__(self, node: Node, position: int) -> None:
        self.node, self.position = node, position
        self.function = precise.formula_of(node)
        self.derivative = precise.derivative_of(node, position)
        self.limits, self.relative = np.finfo(node.type.dtype), trials.tolerance(node.type)
        self.ladder = _DIGITS if precise.is_elementary(node) else _DIGITS[:2]

    def _near(self, a: float, b: float, slack: float = 0) -> bool:
        floor = float(self.limits.tiny) / float(self.limits.eps)
        return abs(a - b) <= self.relative * abs(b) + floor + slack

    def fault(
        self, point: Sequence[Real], value: float, found: float
    ) -> float | list[float] | None:
        """The true slope if `found` is not that; else None."""
        quick = precise.value_at(self.derivative, point, 25)
        overflows = math.isinf(found) and abs(quick) > float(self.limits.max)
        if overflows or (quick != 0 and self._near(found, float(quick))):
            return None
        slopes = [math.nan] * 2
        for digits in self.ladder:
            coarser = slopes
            slopes = precise.one_sided_slopes(self.function, point, self.position, digits)
            if slopes[0] == slopes[1] != 0 and self._near(found, slopes[0]):
                return None
        if digits < _DIGITS[-1] and slopes == [0, 0] and quick != 0:
            slopes = [float(quick)] * 2  # too slight for differences with so few digits
        elif point[self.position] == 0 and abs(coarser[0]) > 1e3 * abs(slopes[0]):
            slopes = [0.0] * 2  # it shrinks with the step
        low, high = sorted(slopes)
        if not max(-low, high) < float(self.limits.max) or math.isnan(low + high):
            return None  # out of range, a jump, or the edge of the domain
        if 0 < 1e3 * abs(coarser[0]) < abs(slopes[0]):  # it grows without bound
            return None
        if low != high:  # a kink, where any slope between the two sides will do
            return None if self._near(found, min(max(found, low), high)) else slopes
        # No more can be asked than the op's own accuracy, or than rounding the operands changes.
        if not self._near(value, float(precise.value_at(self.function, point, digits))):
            return None
        return None if self._near(found, low, self._slack(point, low, digits)) else low

    def _slack(self, point: Sequence[Real], slope: float, digits: int) -> float:
        slack = 0.0
        if self.node.op.vjp_rule is None and 0 < abs(point[self.position]) < 1e-3:
            slack = 4 * float(self.limits.eps)  # a slope through zero sums those of the parts
        for i, x in enumerate(point):
            if isinstance(x, np.floating) and x:
                nudged = [*point[:i], np.nextafter(x, x.dtype.type(0)), *point[i + 1 :]]
                moved = precise.one_sided_slopes(self.function, nudged, self.position, digits)[0]
                slack += 0 if math.isnan(moved) else 16 * abs(moved - slope)
        return slack


def _singular_trials(like: Node, pullback: Vjp) -> Iterator[Trial]:
    """Relative errors at singular points and in the tails, for an op with a formula."""
    columns = _singular_operands(like)
    variables = [
        pattern_variable(i, x.type.with_shape(columns[0].shape))
        for i, x in enumerate(like.operands)
    ]
    node = like.op.node(*variables, **dict(like.attrs))
    values = dict(zip(variables, columns, strict=True))
    (seed,) = _seeds(node)
    (results,) = evaluate([node], values, by_reference=True)
    found = _evaluated(variables, pullback(node, [seed]), {**values, seed: np.ones_like(results)})
    slopes = [_Slope(node, i) for i, operand in enumerate(variables) if is_float(operand.type)]
    for row, slope in itertools.product(np.flatnonzero(np.isfinite(results)), slopes):
        given = float(found[slope.position][row])
        truth = slope.fault([column[row] for column in columns], float(results[row]), given)
        if truth is not None:
            at = described(values, row, results.shape)
            problem = f"the slope {given} for operand {slope.position}, and mpmath {truth}"
            yield Trial(True, f"at {at}: the rule gives {problem}")
        yield Trial(True)


def _trials(cases: Sequence[Case], pullback: Vjp) -> Iterator[Trial]:
    for case in cases:
        yield from _array_trials(case, pullback)
    lefts = [case.left for case in cases if case.point is None]
    scalar = [left for left in lefts if precise.has_formula(left) and is_float(left.type)]
    for like in {(node.attrs, node.type.dtype): node for node in scalar}.values():
        yield from _singular_trials(like, pullback)


def vjp_trials(rule: VjpRule, at: Sequence[Operands] | None = None) -> Iterator[Trial]:
    def pullback(node: Node, seeds: Sequence[Node]) -> list[Node | None]:
        return vjp_of(node, seeds, rule=rule if node.op is rule._op else None)

    yield from _trials(list(op_cases(rule) if at is None else op_cases_at(rule, at)), pullback)


def cotangents_of(
    results: Sequence[Node], seeds: Sequence[Node], operands: Sequence[Node]
) -> list[Node | None]:
    """What the engine gives for each operand, as plain transposes."""
    given = [pair for pair in zip(results, seeds, strict=True) if pair[1].op is not known_zeros]
    targets, weights = [x for x, _ in given], [conjugated_node(seed) for _, seed in given]
    return [g and conjugated_node(g) for g in backpropagate(targets, weights, operands)[1]]


def _kinks_agree(case: Case, pullback: Vjp) -> Iterator[Trial]:
    """Where calculus gives no answer, the decomposition must give that of the op's own VJP."""
    left, rng = case.left, np.random.default_rng(0)
    seeds = _seeds(left)
    both = pullback(left, seeds), vjp_of(left, seeds)
    for values in _samples(case, [trials.TIES] * 3, rng):
        weights = {
            seed: draw(rng, seed.tensor_type) for seed in seeds if seed.op is not known_zeros
        }
        new, old = (
            _evaluated(left.operands, cotangents, {**values, **weights}) for cotangents in both
        )
        allowed = trials.tolerance(*[x.type for x in left.operands]) * 100
        for position, (found, own) in enumerate(zip(new, old, strict=True)):
            if not np.all(trials.agree(found, own, allowed, allowed) | ~np.isfinite(own)):
                yield Trial(
                    True,
                    f"at {described({**values, **weights})}: the decomposition gives operand "
                    f"{position} the gradient {found}, and the op's own VJP {own}",
                )


def kept_derivative_trials(rule: Decomposition) -> Iterator[Trial]:
    """Differentiating the decomposition must give the derivatives of the op."""

    def pullback(left: Node, seeds: Sequence[Node]) -> list[Node | None]:
        right = rule._right_side(left)
        assert right is not None
        results = right.operands if right.op is pack else [right]
        return cotangents_of(results, seeds, left.operands)

    # Each case costs a run of the engine, so keep the largest of each kind.
    cases: dict[object, Case] = {}
    for case in sorted(op_cases(rule), key=lambda c: sum(x.type.size for x in c.inputs)):
        first = case.inputs[0].type
        if first.dtype.kind != "c" and first.size > 1 and rule._right_side(case.left) is not None:
            kinds = [(x.type.dtype, x.type.ndim) for x in case.inputs]
            cases[case.left.attrs.replace(shape=None), *kinds] = case
    if rule._op.vjp_rule is None:
        yield from _trials(list(cases.values()), pullback)
        return
    for case in cases.values():
        yield from _array_trials(case, pullback)
        yield from _kinks_agree(case, pullback)
