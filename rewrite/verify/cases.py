"""The expressions that a rule is tried on: from its examples, or else from its signature."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.patterns import op_signature, pattern_variable
from gradsmith.rewrite.rule import Decomposition, Equation, Identity, VjpRule
from gradsmith.rewrite.rules.examples import EXAMPLES, Example, examples_by_pattern
from gradsmith.rewrite.verify.trials import REFUSALS, Sampler, draw
from gradsmith.symbolic.ir.graph import all_nodes, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import broadcast, reshape
from gradsmith.symbolic.tracer.scope import Scope

_DTYPES = (np.float64, np.float32, np.complex128)
_ELEMENTWISE_SHAPES = [(), (0,), (1,), (2, 12)]
_ARRAY_SHAPES = [(), (3,), (3, 3), (2, 3), (3, 2), (1,), (0,), (1, 1), (2, 3, 3), (2,), (2, 2)]
_MOST_SHAPES_TRIED = 400
_MOST_CASES = 16


class Case(NamedTuple):
    """`left` is an expression on pattern variables, which `sources` computes from `inputs`."""

    left: Node
    sources: dict[Node, Node]
    inputs: Sequence[Node]

    def sample(self, rng: np.random.Generator, sampler: Sampler) -> dict[Node, Array]:
        drawn = {x: draw(rng, x.tensor_type, sampler) for x in self.inputs}
        values = evaluate(list(self.sources.values()), drawn, by_reference=True)
        return dict(zip(self.sources, values, strict=True))


class Rewrite(NamedTuple):
    """A case of an identity, with what the rule makes of it."""

    case: Case
    right: Node
    form: int  # cases of one form differ only in shapes and dtypes


def mixes_elements(node: Node) -> bool:
    return any(
        x.operands and not x.op.is_elementwise and x.op not in (broadcast, reshape)
        for x in topological_order([node])
    )


def _on_own_variables(left: Node, variables: Sequence[Node]) -> Case:
    return Case(left, {x: x for x in variables}, variables)


def _traces(example: Example) -> Iterator[tuple[list[Node], list[Node]]]:
    """The example's variables and results, for each of the sizes and dtypes that it takes."""
    letters = example.letters
    usual = {letter: (3, 4, 2)[i % 3] for i, letter in enumerate(letters)}
    others = [{**usual, letter: length} for letter in letters for length in (0, 1)]
    others += [dict.fromkeys(letters, 3)] if letters[1:] else [dict.fromkeys(letters, 12)]
    choices = [(usual, dtype) for dtype in _DTYPES] + [(sizes, float) for sizes in others]
    for variables in dict.fromkeys(tuple(example.variables(*choice)) for choice in choices):
        try:
            results = example.trace(variables)
        except REFUSALS:
            if variables == tuple(example.variables(usual)):
                raise
            continue
        yield list(variables), results


def _guessed_variables(count: int, *, elementwise: bool) -> Iterator[list[Node]]:
    """Holes of all sorts, for a rule that says nothing of what it applies to."""
    shapes: list[tuple[tuple[int, ...], ...]] = [(shape,) * count for shape in _ELEMENTWISE_SHAPES]
    if elementwise:
        shapes.append((((2, 1), (3,), ()) * count)[:count])
    else:
        shapes += [(shape,) * count for shape in _ARRAY_SHAPES]
        mixed = list(itertools.product(_ARRAY_SHAPES[: 5 if count < 4 else 3], repeat=count))
        shapes += [mixed[i] for i in np.random.default_rng(0).permutation(len(mixed))]
    for chosen in list(dict.fromkeys(shapes))[:_MOST_SHAPES_TRIED]:
        is_main = chosen[0] in ((2, 12), (3, 3), (2, 3))
        for dtype in _DTYPES if is_main else _DTYPES[:1]:
            yield [
                pattern_variable(i, TensorType(s, np.dtype(dtype))) for i, s in enumerate(chosen)
            ]


def _limited(cases: Iterator[Case]) -> Iterator[Case]:
    """At most so many cases with operands of one shape, and as many with mixed shapes."""
    counts = [0, 0]
    for case in cases:
        mixed = len({x.type.shape for x in case.inputs}) > 1
        counts[mixed] += 1
        if counts[mixed] <= _MOST_CASES:
            yield case
        elif mixed:
            return


def _operand_count(rule: VjpRule | Decomposition) -> int:
    kinds = [p.kind for p in inspect.signature(rule._function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds and isinstance(rule._op.function, np.ufunc):
        return rule._op.function.nin
    return max(len(rule._parameters(skip=2 if isinstance(rule, VjpRule) else 0)), 1)


def _guessed_op_cases(rule: VjpRule | Decomposition) -> Iterator[Case]:
    op = rule._op
    for variables in _guessed_variables(
        _operand_count(rule), elementwise=isinstance(op, Elementwise)
    ):
        if variables[0].type.dtype.kind == "c" and not op.built_in:
            continue  # most functions accept complex numbers that their rule was never meant for
        # An operand such as the exponent of `ldexp` must be an integer.
        for integer in (None, *range(len(variables))):
            kinds = [
                x.type.with_dtype(int) if i == integer else x.type for i, x in enumerate(variables)
            ]
            operands = [pattern_variable(i, kind) for i, kind in enumerate(kinds)]
            try:
                results = Example(op).trace(operands)
            except Exception:  # a user's `infer` may refuse in any way
                continue
            for node in _applications(rule, results):
                yield _on_own_variables(op_signature(node), op_signature(node).operands)
            break


def _applications(rule: VjpRule | Decomposition, results: Sequence[Node]) -> list[Node]:
    return [node for node in topological_order(results) if node.op is rule._op]


def op_cases(rule: VjpRule | Decomposition) -> Iterator[Case]:
    """The rule's op on pattern variables, with operands of the kinds that its examples give it."""
    if rule not in EXAMPLES:
        yield from _limited(_guessed_op_cases(rule))
    for example in EXAMPLES.get(rule, ()):
        for variables, results in _traces(example):
            for node in _applications(rule, results)[-1:]:
                left = op_signature(node)
                yield Case(left, dict(zip(left.operands, node.operands, strict=True)), variables)


def _equation_cases(rule: Equation, number: int) -> Iterator[Case]:
    is_elementwise = not mixes_elements(rule._left_sides[number])
    for variables in _guessed_variables(rule._arity, elementwise=is_elementwise):
        try:
            with Scope(isolated=True):
                left = rule._sides(variables)[0][number]
        except REFUSALS:
            continue
        yield _on_own_variables(left, [x for x in variables if x in set(all_nodes([left]))])


def rewrites(rule: Identity) -> Iterator[Rewrite]:
    """The cases that the rule applies to."""
    forms: list[tuple[int, Iterable[Case]]] = []
    if isinstance(rule, Equation):
        forms += [(i, _limited(_equation_cases(rule, i))) for i in range(len(rule._patterns))]
    else:
        for number, example in examples_by_pattern(rule):
            forms.append((number, [_on_own_variables(x, on) for on, (x,) in _traces(example)]))
    for form, (number, cases) in enumerate(forms):
        for case in cases:
            right = rule._right_side(case.left, number)
            if right is not None:
                yield Rewrite(case, right, form)
