"""Which statements of a group share their loops."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.backends.native import host
from gradsmith.backends.native.planning.native_ops import is_matrix_product, volume
from gradsmith.backends.native.planning.plan import Plan
from gradsmith.backends.native.planning.terms import (
    Axis,
    Statement,
    Term,
)
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.shape import replaced

_LONGEST_NEST = 150  # terms


class Scratch(NamedTuple):
    """A tile of a value, or an array or running total with its axes in a better order."""

    node: Node
    row: int | None  # the dimension of which it holds one tile
    order: tuple[int, ...]  # the dimensions, from slowest to fastest

    def shape(self, tile: int) -> Shape:
        shape = self.node.type.shape
        return shape if self.row is None else replaced(shape, self.row, tile)

    def size_in_bytes(self, tile: int) -> int:
        return volume(self.shape(tile)) * self.node.type.dtype.itemsize


class Block(NamedTuple):
    """Sums that stay in registers: `vectors` of them for each of `rows` iterations along an axis.

    The summed loops then go inside the vector loop, as in the kernel of a matrix product.
    """

    axis: Axis
    rows: int
    vectors: int


class Order(NamedTuple):
    cycles: float
    inner: Axis | None = None  # the loop to vectorise
    unrolled: Axis | None = None  # a short loop inside that
    copies: tuple[tuple[Term, Scratch], ...] = ()  # loads that read a reordered copy
    block: Block | None = None
    folded: Axis | None = None  # the loop next outside `inner`, if the two are one run of memory


@dataclasses.dataclass(eq=False)
class Nest:
    """Statements that share all their loops."""

    statements: list[Statement]
    unstored: set[Node] = dataclasses.field(default_factory=set)  # read only in here
    order: Order = dataclasses.field(default=Order(0))

    @property
    def axes(self) -> list[Axis]:
        return self.statements[0].loops

    @functools.cached_property
    def terms(self) -> dict[Term, None]:
        return {term: None for statement in self.statements for term in statement.terms}

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self.terms.update(dict.fromkeys(statement.terms))

    @property
    def loops(self) -> list[Axis]:
        """The axes from the outermost in. Sums come late, so that registers can hold them."""
        order = self.order
        last = [axis for axis in (order.folded, order.inner, order.unrolled) if axis]
        summed = {axis for statement in self.statements for axis in statement.reduced}
        if order.block:
            last += [order.block.axis, *(axis for axis in self.axes if axis in summed)]
        return (
            sorted((axis for axis in self.axes if axis not in last), key=summed.__contains__) + last
        )

    @functools.cached_property
    def arithmetic(self) -> float:
        cycles = sum(term.formula.cycles for term in self.terms if term.kind == "op")
        return cycles + sum(1.5 * (s.combine in ("maximum", "minimum")) for s in self.statements)

    @functools.cached_property
    def lanes(self) -> int:
        return host.VECTOR_BYTES // max(4, *(term.dtype.itemsize for term in self.terms))

    def may_vectorise(self, axis: Axis) -> bool:
        """Whether no iteration along the axis writes what another one writes or reads."""
        for statement in self.statements:
            if statement.updates:
                along = [d for d, index in enumerate(statement.target) if index.factor(axis) != 0]
                own = [x.position for x in statement.loads if x.detail is statement.node]
                if not along or any(x[along[0]] != statement.target[along[0]] for x in own):
                    return False
        return True

    def vectors(self, extent: int) -> int:
        """How many vectors to work on at once: enough to hide latency, and to leave little over."""
        count = -(-extent // self.lanes)
        work = self.arithmetic * (self.order.unrolled.extent if self.order.unrolled else 1)
        most = 4 if work < 6 else 2 if work < 200 else 1
        return next(n for n in (4, 2, 1) if n == 1 or (n <= most and -count % n * 8 <= count >= n))


def merged(plan: Plan, statements: Sequence[Statement], row: Axis | None) -> list[Nest]:
    nests: list[Nest] = []
    home: dict[Node, int] = {}
    for statement in statements:
        first = max((home.get(x, 0) for x in plan.needs[statement.node]), default=0)
        for number in range(max(first, len(nests) - 8), len(nests)) if statement.loops else ():
            if joined := _on_loops_of(nests[number], statement, plan, row):
                nests[number].add(joined)
                break
        else:
            number = len(nests)
            nests.append(Nest([statement]))
        home[statement.node] = number
    for nest in nests:
        members = {statement.node for statement in nest.statements}
        nest.unstored = {node for node in members if plan.is_local(node, members)}
    return nests


def _on_loops_of(
    nest: Nest, statement: Statement, plan: Plan, row: Axis | None
) -> Statement | None:
    """The statement on the nest's loop variables, if it shares data with the nest and can join."""
    if len(nest.axes) != len(statement.loops) or len(nest.terms) > _LONGEST_NEST:
        return None
    members = {member.node: member for member in nest.statements}
    if any(map(is_matrix_product, [statement.node, *members])):  # it needs all the registers
        return None
    accesses = [(member.node, member.target) for member in nest.statements]
    accesses += [(term.detail, term.position) for term in nest.terms if term.kind == "load"]
    matches = [
        [(mine.axis, theirs.axis) for mine, theirs in zip(load.position, position, strict=True)]
        for node, position in accesses
        for load in statement.loads
        if load.detail is node and load.kind == "load"
    ]
    shared = [pair for match in matches for pair in match]
    names: dict[Axis, Axis] = {row: row} if row else {}
    for mine, theirs in [*shared, *itertools.product(statement.loops, nest.axes)] if shared else ():
        is_free = mine not in names and theirs not in names.values()
        if mine and theirs and is_free and mine.extent == theirs.extent:
            names[mine] = theirs
    if not shared or len(names) != len(nest.axes):
        return None
    # Extents that happen to fit must not make the statement read the shared array transposed.
    whole = [match for match in matches if len(match) == len(names) and all(map(all, match))]
    if whole and all(any(a and names.get(a, b) != b for a, b in match) for match in whole):
        return None
    joined = plan.terms.statement(
        statement.node, [names.get(axis, axis) for axis in statement.axes]
    )
    for node in plan.needs[statement.node]:
        if member := members.get(node):
            own = plan.terms.load(node, member.target)
            if member.combine or any(x.detail is node and x is not own for x in joined.loads):
                return None
    return joined
