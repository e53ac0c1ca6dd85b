"""The inputs that built-in rules are verified and displayed on. The engine never reads them.

An elementwise op without attributes needs none, nor does a pattern of such ops, sums and constants.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from gradsmith.rewrite.patterns import Pattern, pattern_variable
from gradsmith.rewrite.rule import Identity, Rule
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import DTypeLike, Function, TensorType
from gradsmith.symbolic.ops.elementwise import masked_multiply
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import broadcast, reshape
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

ExampleShape = str | tuple[int, ...]
AnyRule = TypeVar("AnyRule", bound=Rule)
EXAMPLES: dict[Rule, list[Example]] = {}


class Example:
    """An expression that a rule applies to: `function` of float arrays with the given shapes.

    A shape is a tuple of ints, or a string with a letter an axis, such as "ij". The verifier
    tries several lengths for each letter, 0 and 1 among them, and both float widths. `dtype`
    fixes another dtype for the arrays.
    """

    def __init__(
        self, function: Function, *shapes: ExampleShape, dtype: DTypeLike | None = None
    ) -> None:
        self.function = function
        self.shapes = shapes
        self.dtype = dtype
        self.letters = sorted({letter for s in shapes if isinstance(s, str) for letter in s})

    def variables(
        self, sizes: Mapping[str, int] | None = None, dtype: DTypeLike = float
    ) -> list[Node]:
        sizes = sizes or {letter: 2 + i for i, letter in enumerate(self.letters)}
        shapes = [tuple(sizes[a] for a in s) if isinstance(s, str) else s for s in self.shapes]
        dtype = np.dtype(self.dtype or dtype)
        return [pattern_variable(i, TensorType(shape, dtype)) for i, shape in enumerate(shapes)]

    def trace(self, variables: Sequence[Node]) -> list[Node]:
        """The function's results on these pattern variables."""
        with Scope(isolated=True):
            result = self.function(*map(Tensor, variables))
            return [x._node for x in result] if isinstance(result, tuple) else [result._node]


def tried_on_each(examples: Iterable[Example]) -> Callable[[AnyRule], AnyRule]:
    """Give examples to the rule that is declared below this decorator."""

    def attach(rule: AnyRule) -> AnyRule:
        EXAMPLES[rule] = [*examples, *EXAMPLES.get(rule, [])]
        return rule

    return attach


def tried_on(
    function: Function, *shapes: ExampleShape, dtype: DTypeLike | None = None
) -> Callable[[AnyRule], AnyRule]:
    return tried_on_each([Example(function, *shapes, dtype=dtype)])


# ---- parts of examples


def repeated(x: Tensor, axis: int = 0) -> Tensor:
    shape = x._type.shape
    return broadcast(x, axes=(axis,), shape=(*shape[:axis], 3, *shape[axis:]))


def flattened(x: Tensor) -> Tensor:
    return reshape(x, shape=(x._type.size,))


def column(x: Tensor) -> Tensor:
    return reshape(x, shape=(*x._type.shape, 1))


def row_sums(x: Tensor) -> Tensor:
    return reduce_sum(x, axes=(1,))


class _Picking(Example):
    def variables(
        self, sizes: Mapping[str, int] | None = None, dtype: DTypeLike = float
    ) -> list[Node]:
        return [super().variables(sizes, dtype)[0], *super().variables(sizes, np.int64)[1:]]


def picking(function: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]) -> list[Example]:
    """`function(x, pick)`, where `pick` selects from a matrix by 0, 1 or 2 index arrays."""

    def by(*key: int | None) -> Example:
        def picked(x: Tensor, *indices: Tensor) -> Tensor:
            return function(x, lambda y: index(y, *indices, key=key))

        return _Picking(picked, (9, 9), *[(9,)] * key.count(None))

    return [by(1, 2), by(1, None), by(None, None)]


# ---- the examples of each pattern

# How an example that is made from a pattern applies the ops that need attributes.
_WITH_ATTRIBUTES: dict[str, Function] = {
    "sum": row_sums,
    "reshape": column,
    "masked_multiply": lambda x, y: masked_multiply(x, y, masks=(True, False)),
}


def _plain_example(pattern: Pattern) -> Example:
    """The pattern itself, with 3, 4 and so on for its constants."""

    def function(*variables: Tensor) -> Operand:
        values: list[Operand] = []
        numbers = itertools.count(3)
        for op, wires in pattern.terms:
            operands = [values[i] if i >= 0 else variables[-1 - i] for i in wires]
            values.append(_WITH_ATTRIBUTES.get(op.name, op)(*operands) if wires else next(numbers))
        return values[-1]

    count = -min(wire for term in pattern.terms for wire in term.wires)
    has_axes = any(term.op is reduce_sum for term in pattern.terms)
    return Example(function, *["ij" if has_axes else "i"] * count)


def examples_by_pattern(rule: Identity) -> Iterator[tuple[int, Example]]:
    """Every pattern is tried, and no example is passed over."""
    examples = EXAMPLES.get(rule, [])
    lefts = [example.trace(example.variables())[0] for example in examples]
    for left in lefts:
        if not any(_fits(pattern, left) for pattern in rule._patterns):
            raise ValueError(f"an example of {rule.name} matches none of its patterns")
    for number, pattern in enumerate(rule._patterns):
        own = [x for x, left in zip(examples, lefts, strict=True) if _fits(pattern, left)]
        for example in own or [_plain_example(pattern)]:
            yield number, example


def _fits(pattern: Pattern, left: Node) -> bool:
    match = pattern.match(left)
    return match is not None and not any(x.inputs for x in match.variables)
