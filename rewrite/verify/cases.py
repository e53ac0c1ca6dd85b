"""The expressions that a rule is tried on: from its examples, or else from its signature."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.rule import Decomposition, Example, Identity, VjpRule, hole, op_signature
from gradsmith.rewrite.verify.trials import REFUSALS, Sampler, draw
from gradsmith.symbolic.ir.graph import all_nodes, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.tracer.scope import Scope

_DTYPES = (np.float64, np.float32, np.complex128)
_ELEMENTWISE_SHAPES = [(), (0,), (1,), (2, 12)]
_ARRAY_SHAPES = [(), (3,), (3, 3), (2, 3), (3, 2), (1,), (0,), (1, 1), (2, 3, 3), (2,), (2, 2)]
_MOST_SHAPES_TRIED = 400
_MOST_CASES = 16


class Case(NamedTuple):
    """`left` is an expression on holes. `sources` computes each hole's value from `inputs`."""

    left: Node
    sources: dict[Node, Node]
    inputs: Sequence[Node]
    pattern: int = 0

    def sample(self, rng: np.random.Generator, sampler: Sampler) -> dict[Node, Any]:
        drawn = {x: draw(rng, x.type, sampler) for x in self.inputs}
        values = evaluate(list(self.sources.values()), drawn, by_reference=True)
        return dict(zip(self.sources, values, strict=True))


def mixes_elements(node: Node) -> bool:
    moves = ("broadcast", "reshape", "cast")
    return any(
        x.operands and not isinstance(x.op, Elementwise) and x.op.name not in moves
        for x in topological_order([node])
    )


def _on_own_holes(left: Node, holes: Sequence[Node], pattern: int = 0) -> Case:
    return Case(left, dict(zip(holes, holes, strict=True)), holes, pattern)


def _traces(example: Example) -> Iterator[tuple[list[Node], list[Node]]]:
    """The example's holes and results, for each of the sizes and dtypes that it takes."""
    letters = example.letters
    usual = {letter: (3, 4, 2)[i % 3] for i, letter in enumerate(letters)}
    others = [{**usual, letter: length} for letter in letters for length in (0, 1)]
    others += [dict.fromkeys(letters, 3)] if letters[1:] else [dict.fromkeys(letters, 12)]
    choices = [(usual, dtype) for dtype in _DTYPES] + [(sizes, float) for sizes in others]
    for holes in dict.fromkeys(tuple(example.holes(*choice)) for choice in choices):
        try:
            result = example.trace(holes)
        except REFUSALS:
            if holes == tuple(example.holes(usual)):
                raise
            continue
        yield list(holes), list(result) if isinstance(result, tuple) else [result]


def _guessed_holes(count: int, *, elementwise: bool) -> Iterator[list[Node]]:
    """Holes of all sorts, for a rule that says nothing of what it applies to."""
    shapes: list[Any] = [(shape,) * count for shape in _ELEMENTWISE_SHAPES]
    if elementwise:
        shapes.append((((2, 1), (3,), ()) * count)[:count])
    else:
        shapes += [(shape,) * count for shape in _ARRAY_SHAPES]
        mixed = list(itertools.product(_ARRAY_SHAPES[: 5 if count < 4 else 3], repeat=count))
        shapes += [mixed[i] for i in np.random.default_rng(0).permutation(len(mixed))]
    for chosen in list(dict.fromkeys(shapes))[:_MOST_SHAPES_TRIED]:
        is_main = chosen[0] in ((2, 12), (3, 3), (2, 3))
        for dtype in _DTYPES if is_main else _DTYPES[:1]:
            yield [hole(i, TensorType(s, np.dtype(dtype))) for i, s in enumerate(chosen)]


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
    named = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return max(named - (2 if isinstance(rule, VjpRule) else 0), 1)


def _guessed_op_cases(rule: VjpRule | Decomposition) -> Iterator[Case]:
    op = rule._op
    for holes in _guessed_holes(_operand_count(rule), elementwise=isinstance(op, Elementwise)):
        if holes[0].type.dtype.kind == "c" and not op.built_in:
            continue  # most functions accept complex numbers that their rule was never meant for
        # An operand such as the exponent of `ldexp` must be an integer.
        for integer in (None, *range(len(holes))):
            kinds = [
                x.type.with_dtype(int) if i == integer else x.type for i, x in enumerate(holes)
            ]
            operands = [hole(i, kind) for i, kind in enumerate(kinds)]
            try:
                results = Example(op).trace(operands)
            except Exception:  # a user's `infer` may refuse in any way
                continue
            for node in _applications(rule, results if isinstance(results, tuple) else [results]):
                yield _on_own_holes(op_signature(node), op_signature(node).operands)
            break


def _applications(rule: VjpRule | Decomposition, results: Sequence[Node]) -> list[Node]:
    return [node for node in topological_order(results) if node.op is rule._op]


def op_cases(rule: VjpRule | Decomposition) -> Iterator[Case]:
    """The rule's op on holes, with operands of the kinds that its examples give it."""
    if not rule._examples:
        yield from _limited(_guessed_op_cases(rule))
    for example in rule._examples:
        for holes, results in _traces(example):
            for node in _applications(rule, results)[-1:]:
                left = op_signature(node)
                yield Case(left, dict(zip(left.operands, node.operands, strict=True)), holes)


def _guessed_identity_cases(rule: Identity, pattern: int) -> Iterator[Case]:
    count = len(inspect.signature(rule._function).parameters)
    for holes in _guessed_holes(count, elementwise=not mixes_elements(rule._patterns[pattern])):
        try:
            with Scope(isolated=True):
                left = rule._sides(holes)[0][pattern]
        except REFUSALS:
            continue
        used = [x for x in holes if x in set(all_nodes([left]))]
        yield _on_own_holes(left, used, pattern)


def identity_cases(rule: Identity) -> Iterator[Case]:
    """Each left side of the rule, on holes."""
    for pattern in range(len(rule._patterns)):
        if rule._examples:
            for holes, (left,) in _traces(rule._examples[pattern]):
                yield _on_own_holes(left, holes, pattern)
        else:
            yield from _limited(_guessed_identity_cases(rule, pattern))
