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
from gradsmith.rewrite.user_identity import UserIdentity
from gradsmith.rewrite.verify.points import AROUND_POINT, Operands, Point
from gradsmith.rewrite.verify.trials import REFUSALS, Sampler, draw
from gradsmith.symbolic.ir.graph import all_nodes, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import broadcast, reshape
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree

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
    point: Point | None = None  # if it is tried only at and near these values

    def samplers(self, usual: Sequence[Sampler]) -> Sequence[Sampler]:
        return usual if self.point is None else AROUND_POINT

    def sample(self, rng: np.random.Generator, sampler: Sampler) -> dict[Node, Array]:
        if self.point is not None:
            return self.point.sample(rng, sampler)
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
    is_elementwise = isinstance(op, Elementwise) and getattr(rule, "_is_elementwise", True)
    for variables in _guessed_variables(_operand_count(rule), elementwise=is_elementwise):
        if variables[0].type.dtype.kind == "c" and not op.built_in:
            continue  # most functions accept complex numbers that their rule was never meant for
        # An operand such as the exponent of `ldexp` must be an integer.
        for integer in (None, *range(len(variables))):
            kinds = [
                x.type.with_dtype(int) if i == integer else x.type for i, x in enumerate(variables)
            ]
            operands = [pattern_variable(i, kind) for i, kind in enumerate(kinds)]
            try:
                results = Example(rule._apply if isinstance(rule, VjpRule) else op).trace(operands)
            except Exception:  # a user's `infer` may refuse in any way
                continue
            for node in _applications(rule, results):
                yield _on_own_variables(op_signature(node), op_signature(node).operands)
            break


def _applications(rule: VjpRule | Decomposition, results: Sequence[Node]) -> list[Node]:
    order = topological_order(results)
    if isinstance(rule, VjpRule):
        return [node for node in order if rule._governs(node.op)]
    return [node for node in order if node.op is rule._op]


def op_cases_at(rule: VjpRule | Decomposition, at: Sequence[Operands]) -> Iterator[Case]:
    """The rule's op at each of these operands, of which the integers do not move."""
    for operands in at:
        variables = {
            i: new_variable("operand", TensorType(x.shape, x.dtype))
            for i, x in enumerate(operands)
            if isinstance(x, np.ndarray)
        }
        values = {x: operands[i] for i, x in variables.items()}
        apply = rule._apply if isinstance(rule, VjpRule) else rule._op
        with Scope(isolated=True):
            given = [Tensor(variables[i]) if i in variables else x for i, x in enumerate(operands)]
            results = [as_tensor(x)._node for x in flatten_tree(apply(*given))[0]]
        for node in _applications(rule, results)[-1:]:
            left = op_signature(node)
            found = dict(zip(left.operands, evaluate(node.operands, values), strict=True))
            pairs = zip(left.operands, node.operands, strict=True)
            fixed = {x for x, source in pairs if source.is_constant or source.stopped}
            yield _on_own_variables(left, left.operands)._replace(point=Point(found, fixed))


def op_cases(rule: VjpRule | Decomposition) -> Iterator[Case]:
    """The rule's op on pattern variables, with operands of the kinds that its examples give it."""
    if rule not in EXAMPLES:
        yield from _limited(_guessed_op_cases(rule))
    for example in EXAMPLES.get(rule, ()):
        for variables, results in _traces(example):
            for node in _applications(rule, results)[-1:]:
                left = op_signature(node)
                yield Case(left, dict(zip(left.operands, node.operands, strict=True)), variables)


def _on_arguments(rule: Equation, place: int, variables: Sequence[Node]) -> Iterator[Case]:
    """One of the function's left sides on these, if the rule applies to it."""
    try:
        with Scope(isolated=True):
            left = rule._sides(variables)[0][place]
    except REFUSALS:
        return
    if _right_side(rule, left, place) is not None:
        used = set(all_nodes([left]))
        yield _on_own_variables(left, [x for x in variables if x in used and not x.is_constant])


def _right_side(rule: Equation, left: Node, place: int) -> Node | None:
    numbers = [number for number, form in enumerate(rule._forms) if form.place == place]
    return next(filter(None, (rule._right_side(left, number) for number in numbers)), None)


def _guessed_cases(rule: Equation, place: int, constants: Sequence[float]) -> Iterator[Case]:
    forms = [form for form in rule._forms if form.place == place]
    is_elementwise = not any(mixes_elements(form.left) for form in forms)
    guessed = list(_guessed_variables(rule._arity, elementwise=is_elementwise))
    if isinstance(rule, UserIdentity):
        guessed += [form.arguments for form in forms]  # which meet a condition on shapes
        guessed = [rule._with_numbers(variables, constants) for variables in guessed]
    for variables in dict.fromkeys(map(tuple, guessed)):
        yield from _on_arguments(rule, place, variables)


def _case_at(rule: Equation, place: int, operands: Operands) -> Iterator[Case]:
    constants = rule._constants if isinstance(rule, UserIdentity) else ()
    arrays = [np.asarray(x, float if type(x) is int else None) for x in operands]
    variables = [
        constant_node(x) if i in constants else pattern_variable(i, TensorType(x.shape, x.dtype))
        for i, x in enumerate(arrays)
    ]
    values = dict(zip(variables, arrays, strict=True))
    for case in _on_arguments(rule, place, variables):
        yield case._replace(point=Point({x: values[x] for x in case.inputs}, set()))


def _equation_rewrites(rule: Equation, at: Sequence[Operands] | None) -> Iterator[Rewrite]:
    choices = rule._trial_numbers() if isinstance(rule, UserIdentity) else [()]
    forms: list[tuple[int, Iterable[Case]]] = []
    for place in dict.fromkeys(form.place for form in rule._forms):
        if at is None:
            forms += [(place, _limited(_guessed_cases(rule, place, x))) for x in choices]
        else:
            forms += [(place, _case_at(rule, place, operands)) for operands in at]
    for form, (place, cases) in enumerate(forms):
        for case in cases:
            if right := _right_side(rule, case.left, place):
                yield Rewrite(case, right, form)


def rewrites(rule: Identity, at: Sequence[Operands] | None = None) -> Iterator[Rewrite]:
    """The cases that the rule applies to."""
    if isinstance(rule, Equation):
        yield from _equation_rewrites(rule, at)
        return
    if at is not None:
        raise TypeError(f"the built-in rule {rule.name} is a pattern, which takes no operands")
    for form, (number, example) in enumerate(examples_by_pattern(rule)):
        for variables, (left,) in _traces(example):
            if right := rule._right_side(left, number):
                yield Rewrite(_on_own_variables(left, variables), right, form)
