"""The loop IR: typed scalar expressions, and structured statements over flat pointers.

A program in it means what its Python rendering does, apart from the order in which `Accumulate`
combines its terms. Loops say how they may run (in vectors, unrolled, on threads), and whoever
builds one answers for its iterations being independent enough for that.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = "np.dtype[Any]"
Operand: TypeAlias = "Expr | int | float"
BOOL, BYTE, INT32, INT, FLOAT = map(np.dtype, (bool, np.uint8, np.int32, np.int64, np.float64))

_FOLDED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda x, y: x // y if y else 0,
    "maximum": max,
    "minimum": min,
}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "within")


class Failure(NamedTuple):
    """The exception `error(message.format(*values))`."""

    error: type[BaseException]
    message: str


@dataclasses.dataclass(eq=False, slots=True)
class Expr:
    """A number or a pointer. `op` names an elementwise op of the graph, or is one of:

    variable  `detail` is its name
    number    `detail` is a NumPy scalar
    element   `args[0][args[1]]`; `detail` says that nothing in the enclosing `Nest` writes it
    within    whether `0 <= args[0] < args[1]`
    every     whether the `within`s that `args[0]` joins hold, for all lanes of a vector loop
    checked   `args[0]`, counted from the end if negative; the Failure `detail` outside `args[1]`
    stack     a pointer to room for `detail` elements
    offset    the pointer `args[0]`, moved on by `args[1]` elements
    pointer   a pointer to the address `args[0]`
    allocate  the address of `args[1]` new bytes in the heap `args[0]`

    `functions/primitives.py` has a few more, which only formulas use.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    detail: Any = None
    is_pointer: bool = False

    @property
    def whole(self) -> int | None:
        """The value of an int64 constant."""
        return int(self.detail) if self.op == "number" and self.dtype == INT else None

    def __getitem__(self, index: Operand) -> Expr:
        return Expr("element", self.dtype, (self, as_expr(index)))

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("divide", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Operand) -> Expr:
        return apply("floor_divide", other, self)

    def __mod__(self, other: Operand) -> Expr:
        return apply("remainder", self, other)

    def __rmod__(self, other: Operand) -> Expr:
        return apply("remainder", other, self)

    def __pow__(self, exponent: int) -> Expr:
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("greater", self, other)

    def __ge__(self, other: Operand) -> Expr:
        return apply("greater_equal", self, other)

    def __and__(self, other: Expr) -> Expr:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return apply("bitwise_or", self, other)

    def __invert__(self) -> Expr:
        return apply("invert", self)

    def equals(self, other: Operand) -> Expr:
        return apply("equal", self, other)

    def differs(self, other: Operand) -> Expr:
        return apply("not_equal", self, other)


def as_expr(value: Any, dtype: DType = INT) -> Expr:
    return value if isinstance(value, Expr) else Expr("number", dtype, (), dtype.type(value))


def variable(name: str, dtype: DType, *, is_pointer: bool = False) -> Expr:
    return Expr("variable", dtype, (), name, is_pointer)


def apply(op: str, *operands: Operand) -> Expr:
    """An op on operands of one dtype, which plain numbers take on."""
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), INT)
    args = tuple(as_expr(x, dtype) for x in operands)
    if dtype == INT and len(args) == 2:
        left, right = args[0].whole, args[1].whole
        if op in _FOLDED and left is not None and right is not None:
            return as_expr(_FOLDED[op](left, right))
        if (op, right) in (("add", 0), ("subtract", 0), ("multiply", 1), ("floor_divide", 1)):
            return args[0]
        if (op, left) in (("add", 0), ("multiply", 1)):
            return args[1]
    return Expr(op, BOOL if op in _COMPARISONS else dtype, args)


def where(condition: Expr, x: Operand, y: Operand) -> Expr:
    dtype = next((side.dtype for side in (x, y) if isinstance(side, Expr)), INT)
    return Expr("where", dtype, (condition, as_expr(x, dtype), as_expr(y, dtype)))


def cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else Expr("cast", dtype, (x,))


def pointer(address: Operand, dtype: DType) -> Expr:
    return Expr("pointer", dtype, (as_expr(address),), is_pointer=True)


def offset(array: Expr, elements: Operand) -> Expr:
    return Expr("offset", array.dtype, (array, as_expr(elements)), is_pointer=True)


def identity(combine: str, dtype: DType) -> Any:
    """What a reduction starts from."""
    is_least = combine == "maximum"
    if combine not in ("maximum", "minimum"):
        return dtype.type(combine in ("multiply", "logical_and"))
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if is_least else np.iinfo(dtype).max)
    return dtype.type(not is_least if dtype.kind == "b" else -np.inf if is_least else np.inf)


@dataclasses.dataclass(eq=False)
class Assign:
    """All values are computed before any target, a variable or an element, is changed."""

    targets: Sequence[Expr]
    values: Sequence[Expr]


@dataclasses.dataclass(eq=False)
class Accumulate:
    """One term of a reduction, whose terms may be combined in any order.

    Nothing else reads the target until the loops that leave it fixed have ended.
    """

    target: Expr
    combine: str
    factors: Sequence[Expr]  # the term; or, in a sum, two whose product need not be rounded
    unless: Expr | None = None  # where this holds, there is no term


@dataclasses.dataclass(eq=False)
class Copy:
    """The two pointers may be equal."""

    target: Expr
    source: Expr
    count: Expr


@dataclasses.dataclass(eq=False)
class Call:
    """Of a function that a Cython module exports, which takes pointers and returns nothing."""

    symbol: str
    args: Sequence[Expr]


@dataclasses.dataclass(eq=False)
class Fail:
    failure: Failure
    values: Sequence[Expr] = ()


@dataclasses.dataclass(eq=False)
class HeedSignals:
    """Run Python's signal handlers, and leave the kernel if one of them raises."""


@dataclasses.dataclass(eq=False)
class Comment:
    text: str


@dataclasses.dataclass(eq=False)
class Block:
    body: list[Statement] = dataclasses.field(default_factory=list, kw_only=True)


@dataclasses.dataclass(eq=False)
class Nest(Block):
    """Loops that make one pass over some arrays. Invariant code moves out as far as here."""

    title: str
    work: int  # about how many elements it passes over


@dataclasses.dataclass(eq=False)
class If(Block):
    condition: Expr
    otherwise: list[Statement] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class While(Block):
    condition: Expr


@dataclasses.dataclass(eq=False)
class Loop(Block):
    """Over `range(start, stop)`."""

    counter: Expr
    start: Expr
    stop: Expr
    is_reversed: bool = False
    is_unrolled: bool = False
    is_entered: bool = False  # it is sure to run at least once
    lanes: int = 1  # iterations in one vector
    vectors: int = 1  # vectors to work on at once
    is_peeled: bool = False  # whole vectors have a loop of their own, which needs no mask


@dataclasses.dataclass(eq=False)
class Shared(Block):
    """A loop over `range(count)` whose iterations up to `threads` threads share."""

    counter: Expr
    count: Expr
    threads: Expr
    thread: Expr  # the number of the one that runs an iteration, which is below `count`


Statement: TypeAlias = Assign | Accumulate | Copy | Call | Fail | HeedSignals | Comment | Block


@dataclasses.dataclass
class Kernel:
    """A function of its inputs and buffers that returns the buffers, then the results."""

    inputs: Sequence[Expr]
    buffers: Sequence[Expr]
    body: Sequence[Statement]
    results: Sequence[Expr]
    is_brief: bool  # too quick to be worth giving up the interpreter's lock for
    has_fine_loops: bool  # of the user's, whose steps are too small to hide any overhead


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Block):
            yield from statements_in(statement.body)
        if isinstance(statement, If):
            yield from statements_in(statement.otherwise)


def assigned_in(body: Sequence[Statement]) -> Iterator[str]:
    """The name of the variable that each assignment changes."""
    for statement in statements_in(body):
        if isinstance(statement, Assign):
            yield from (x.detail for x in statement.targets if x.op == "variable")
        elif isinstance(statement, Accumulate) and statement.target.op == "variable":
            yield statement.target.detail
