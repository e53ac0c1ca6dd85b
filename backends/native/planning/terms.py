"""One element of an array as an expression in loop variables.

Views only change the position at which their operand is read, and an op that is not stored is
written out where it is used. That is all that fusing a producer into its consumer takes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.backends.native.functions.formulas import Formula, formula_for
from gradsmith.backends.native.planning.native_ops import (
    COMBINERS,
    RUNNING,
    UPDATES,
    domain_of,
    is_reduction,
    letters_of,
    name_of,
    volume,
)
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, definers_in, dim_max, product
from gradsmith.symbolic.ir.leaves import Literal, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops.indexing import Span, index_axes_start
from gradsmith.symbolic.ops.shape import inverse, replaced, without

_INT, _BOOL = np.dtype(np.int64), np.dtype(bool)


class Axis(NamedTuple):
    """A loop variable."""

    number: int
    extent: Dim


@dataclasses.dataclass(frozen=True)
class Index:
    """A sum of multiples of loop variables and of integer terms, plus an offset."""

    parts: tuple[tuple[Any, Dim], ...] = ()
    offset: Dim = 0

    @classmethod
    def of(cls, atom: Axis | Term) -> Index:
        return cls() if isinstance(atom, Axis) and atom.extent == 1 else cls(((atom, 1),))

    def __add__(self, other: Index | Dim) -> Index:
        if not isinstance(other, Index):
            return Index(self.parts, canonical(self.offset + other))
        return flat_index((self, other), (1, 1))

    def __mul__(self, scale: Dim) -> Index:
        return flat_index((self,), (scale,))

    @property
    def axis(self) -> Axis | None:
        """The loop variable, if that is all there is."""
        is_plain = len(self.parts) == 1 and self.parts[0][1] == 1 and self.offset == 0
        return self.parts[0][0] if is_plain and isinstance(self.parts[0][0], Axis) else None

    def factor(self, axis: Axis | None) -> Dim:
        return dict(self.parts).get(axis, 0)


Position = tuple[Index, ...]


def strides_of(shape: Shape, order: Sequence[int] | None = None) -> list[Dim]:
    """The strides in elements, where `order` lists the axes from slowest to fastest."""
    order = list(range(len(shape)) if order is None else order)
    return [product(shape[i] for i in order[order.index(axis) + 1 :]) for axis in range(len(shape))]


def flat_index(position: Position, strides: Sequence[Dim]) -> Index:
    factors: dict[Axis | Term, Dim] = {}
    offset: Dim = 0
    for index, stride in zip(position, strides, strict=True):
        offset = canonical(offset + index.offset * stride)
        for atom, factor in index.parts:
            factors[atom] = canonical(factors.get(atom, 0) + factor * stride)
    parts = sorted(factors.items(), key=lambda part: (isinstance(part[0], Term), part[0].number))
    return Index(tuple(part for part in parts if part[1] != 0), offset)


@dataclasses.dataclass(eq=False)
class Term:
    """A scalar expression. Equal terms are one object. `kind` says what `detail` is:

    load     the stored node, read at `position`
    flat     the same, read at one index into its elements in C order
    number   a Literal
    index    nothing; the value is `position[0]`
    op       the op's name, applied to `args`
    checked  (axis, length): `args[0]` counted from the end if negative; IndexError if outside
    inside   lengths: `args[0]` where each of `position` is in range(length), else `args[1]`
    """

    number: int
    kind: str
    dtype: np.dtype[Any]
    detail: Any
    args: tuple[Term, ...]
    position: Position
    node: Node | None = None  # the first that it was found to be an element of

    @property
    def is_load(self) -> bool:
        return self.kind in ("load", "flat")

    @property
    def formula(self) -> Formula:
        formula = formula_for(self.detail, [arg.dtype for arg in self.args], self.dtype)
        assert formula is not None
        return formula

    def children(self) -> Iterator[Term]:
        yield from self.args
        yield from terms_in(self.position)

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        """The loop variables that it depends on."""
        return axes_in(self.position).union(*[arg.axes for arg in self.args])


def terms_in(position: Position) -> list[Term]:
    return [atom for index in position for atom, _ in index.parts if isinstance(atom, Term)]


def axes_in(position: Position) -> frozenset[Axis]:
    atoms = [atom for index in position for atom, _ in index.parts]
    return frozenset().union(*[atom.axes if isinstance(atom, Term) else [atom] for atom in atoms])


def walk(roots: Iterable[Term]) -> list[Term]:
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for term in found:
        for child in term.children():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


@dataclasses.dataclass(eq=False)
class Statement:
    """For all values of `axes`: `node[target] = term`, or the two combined by an op.

    A reduction starts from the op's identity, and an update from what the array holds.
    """

    node: Node
    axes: tuple[Axis, ...]
    target: Position
    term: Term
    combine: str | None = None
    updates: bool = False

    @functools.cached_property
    def terms(self) -> list[Term]:
        return walk([self.term, *terms_in(self.target)])

    @functools.cached_property
    def loads(self) -> list[Term]:
        return [term for term in self.terms if term.is_load]

    @property
    def is_reduction(self) -> bool:
        return self.combine is not None and not self.updates

    @property
    def work(self) -> int:
        return volume(axis.extent for axis in self.axes)

    @property
    def loops(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.extent != 1]

    @property
    def reduced(self) -> list[Axis]:
        kept = axes_in(self.target)
        return [axis for axis in self.loops if axis not in kept]

    def dimension_of(self, axis: Axis | None) -> int | None:
        """Which of the node's dimensions a loop variable runs along."""
        return next((d for d, index in enumerate(self.target) if axis and index.axis == axis), None)


def axes_for(shape: Shape) -> tuple[Axis, ...]:
    return tuple(itertools.starmap(Axis, enumerate(shape)))


def split_axes(node: Node) -> list[range] | None:
    """For each axis of a reshape's operand, the axes that it splits into; None if some merge."""
    new, at, groups = node.type.shape, 0, []
    for dim in node.operands[0].type.shape:
        ends = [end for end in range(at, len(new) + 1) if product(new[at:end]) == dim]
        if not ends:
            return None
        groups.append(range(at, ends[0]))
        at = ends[0]
    return groups


class Terms:
    """Builds the statements of one graph, given the nodes whose values are in memory."""

    def __init__(self, stored: Container[Node]) -> None:
        self.stored = stored
        self._terms: dict[Any, Term] = {}
        self._elements: dict[tuple[Node, Position], Term] = {}

    def make(
        self, kind: str, dtype: Any, detail: Any, args: Sequence[Term] = (), position: Position = ()
    ) -> Term:
        key = (kind, dtype, detail, tuple(args), position)
        if key not in self._terms:
            self._terms[key] = Term(len(self._terms), *key)
        return self._terms[key]

    def number(self, value: Any, dtype: np.dtype[Any]) -> Term:
        return self.make("number", dtype, Literal(np.asarray(value, dtype)))

    def load(self, node: Node, position: Position) -> Term:
        return self.make("load", node.type.dtype, node, (), position)

    def op(self, name: str, *args: Term, dtype: Any = None) -> Term:
        return self.make("op", args[-1].dtype if dtype is None else dtype, name, args)

    def statement(self, node: Node, axes: Sequence[Axis] | None = None) -> Statement:
        """The statement that computes a stored node, on the given loop variables or its own."""
        shape, kept = domain_of(node)
        if not is_reduction(node):
            shape, kept = node.type.shape, range(node.type.ndim)
        axes = axes_for(shape) if axes is None else tuple(axes)
        position = tuple(map(Index.of, axes))
        target = tuple(position[axis] for axis in kept)
        if is_reduction(node):
            return Statement(
                node, axes, target, self._summand(node, position), COMBINERS[node.op.name]
            )
        term = self._computed(node, position)
        term.node = term.node or node
        return Statement(node, axes, target, term)

    def writes(self, node: Node) -> list[Statement]:
        """For a join, one statement a part; for an update, the destination and then the change."""
        if name_of(node) in RUNNING:
            return self._running(node)
        statements: list[Statement] = []
        start = 0
        for part in node.operands[: 2 if name_of(node) in UPDATES else None]:
            axes = axes_for(part.type.shape)
            position = target = tuple(map(Index.of, axes))
            combine = None
            if name_of(node) == "concatenate":
                target = replaced(position, node.attrs.axis, position[node.attrs.axis] + start)
                start += part.type.shape[node.attrs.axis]
            elif statements:
                target = self._selected(node, node.operands[2:], position)
                combine = "add" if name_of(node) == "add_at" else None
            statements.append(Statement(node, axes, target, self.at(part, position), combine, True))
        return statements

    def _running(self, node: Node) -> list[Statement]:
        """A copy of the terms, and then a pass along the axis that takes in each one before."""
        shape, axis = node.type.shape, node.attrs.axis
        whole = axes_for(shape)
        position = tuple(map(Index.of, whole))
        start = Statement(node, whole, position, self.at(node.operands[-1], position), None, True)
        axes = axes_for(replaced(shape, axis, dim_max(shape[axis] - 1, 0)))
        before = tuple(map(Index.of, axes))
        target = replaced(before, axis, before[axis] + 1)
        term = self.load(node, before)
        if name_of(node) == "recurrence":
            term = self._product(self.at(node.operands[0], target), term, (True, True))
        return [start, Statement(node, axes, target, term, RUNNING[node.op.name], True)]

    def at(self, node: Node, position: Position) -> Term:
        """The node's element at a position."""
        key = (node, position)
        if key not in self._elements:
            is_stored = node in self.stored and fill_value(node) is None
            make = self.load if is_stored else self._computed
            term = self._elements[key] = make(node, position)
            term.node = term.node or node
        return self._elements[key]

    def _computed(self, node: Node, position: Position) -> Term:
        name, attrs, dtype = name_of(node), node.attrs, node.type.dtype
        if name in ("constant", "known_zeros"):
            return self.number(0 if name == "known_zeros" else fill_value(node), dtype)
        if name in ("arange", "size_value"):
            return self._value(position[0] if position else Index() + attrs.size)
        x = node.operands[0]
        if name == "transpose":
            return self.at(x, tuple(position[axis] for axis in inverse(attrs.axes)))
        if name == "broadcast":
            return self.at(x, without(position, attrs.axes))
        if name == "diagonal":
            return self.at(x, position + position[-1:])
        if node.op.moves is Moves.IDENTITY:
            return self.at(x, position)
        if name == "reshape":
            return self._reshaped(node, position)
        if name == "index":
            return self.at(x, self._selected(node, node.operands[1:], position))
        if name == "embed_diagonal":
            is_on = self.op("equal", *map(self._value, position[-2:]), dtype=_BOOL)
            return self.op("where", is_on, self.at(x, position[:-1]), self.number(0, dtype))
        if name in UPDATES:
            return self._gathered(node, position)
        if name == "concatenate":
            return self._joined(node, position)
        if name in COMBINERS:
            return self._short_sum(node, position)
        args = [self.at(operand, position) for operand in node.operands]
        if name == "masked_multiply":
            return self._product(args[0], args[1], attrs.masks)
        return self.op(name, *args, dtype=dtype)

    def _value(self, index: Index) -> Term:
        return self.make("index", _INT, None, (), (index,))

    def _product(self, x: Term, y: Term, masks: Any) -> Term:
        if x.dtype.kind != "f" or not any(masks):
            return self.op("multiply", x, y)
        if all(masks):
            return self.op("both_masked_multiply", x, y)
        mask, other = (x, y) if masks[0] else (y, x)
        if other.kind == "number" and np.isfinite(other.detail.array):
            return self.op("multiply", x, y)
        return self.op("masked_multiply", mask, other)

    def _summand(self, node: Node, position: Position) -> Term:
        if name_of(node) == "correlate":
            *batch, start, step = position
            signal, weights = node.operands
            factors = self.at(signal, (*batch, start + step)), self.at(weights, (*batch, step))
            return self._product(*factors, node.attrs.masks)
        if name_of(node) != "contract":
            return self.at(node.operands[0], position)
        indices = dict(zip(letters_of(node), position, strict=True))
        x, y = (
            self.at(operand, tuple(indices[letter] for letter in letters))
            for operand, letters in zip(node.operands, node.attrs.subscripts, strict=False)
        )
        return self._product(x, y, node.attrs.masks)

    def _short_sum(self, node: Node, position: Position) -> Term:
        shape, kept = domain_of(node)
        given = dict(zip(kept, position, strict=True))
        choices = [
            [given[axis]] if axis in given else [Index((), i) for i in range(dim)]
            for axis, dim in enumerate(shape)
        ]
        summands = [self._summand(node, choice) for choice in itertools.product(*choices)]
        return functools.reduce(functools.partial(self.op, COMBINERS[node.op.name]), summands)

    def _reshaped(self, node: Node, position: Position) -> Term:
        (x,), shape, groups = node.operands, node.type.shape, split_axes(node)
        if groups is None:
            flat = flat_index(position, strides_of(shape))
            return self.make("flat", x.type.dtype, x, (), (flat,))
        spans = [slice(group.start, group.stop) for group in groups]
        return self.at(x, tuple(flat_index(position[s], strides_of(shape[s])) for s in spans))

    def _selected(self, node: Node, indices: Sequence[Node], position: Position) -> Position:
        """Where an element of a key's selection lies in the whole array."""
        key = node.attrs.key
        first = index_axes_start(key)
        last = first + (indices[0].type.ndim if indices else 0)
        along = iter(position[:first] + position[last:])
        picks = iter([self.at(index, position[first:last]) for index in indices])
        result = []
        for axis, (entry, dim) in enumerate(zip(key, node.operands[0].type.shape, strict=True)):
            if isinstance(entry, Span):
                result.append(next(along) * entry.step + entry.start)
            elif isinstance(entry, int) and isinstance(dim, int) and -dim <= entry < dim:
                result.append(Index((), entry % dim))
            else:
                pick = next(picks) if entry is None else self._value(Index() + entry)
                counter = pick.position[0].axis if pick.kind == "index" else None
                if counter and counter.extent == dim:  # as in `x[np.arange(len(x)), labels]`
                    result.append(pick.position[0])
                else:
                    result.append(Index.of(self.make("checked", _INT, (axis, dim), [pick])))
        return tuple(result)

    def _joined(self, node: Node, position: Position) -> Term:
        """The longest part is tried first, so that most elements need not look at the others."""
        axis, dtype = node.attrs.axis, node.type.dtype
        lengths = [part.type.shape[axis] for part in node.operands]
        term = self.number(0, dtype)
        for number in sorted(
            filter(lengths.__getitem__, range(len(lengths))), key=lengths.__getitem__
        ):
            index = position[axis] + -sum(lengths[:number])
            element = self.at(node.operands[number], replaced(position, axis, index))
            term = self.make("inside", dtype, (lengths[number],), [element, term], (index,))
        return term

    def _gathered(self, node: Node, position: Position) -> Term:
        destination, source = node.operands
        pairs = list(zip(position, node.attrs.key, node.type.shape, strict=True))
        old = self.at(destination, position)
        new = self.at(source, tuple(index + -span.start for index, span, _ in pairs))
        if name_of(node) == "add_at" and name_of(destination) != "known_zeros":
            new = self.op("add", old, new)
        cut = [(index + -s.start, s.length) for index, s, dim in pairs if s.length != dim]
        if not cut:
            return new
        indices, lengths = zip(*cut, strict=True)
        return self.make("inside", old.dtype, lengths, [new, old], indices)


def sizes_needed(node: Node) -> tuple[Node, ...]:
    """The nodes behind the run-time integers in a node's attributes and type."""
    return (*node.inputs[len(node.operands) :], *definers_in(node.type))
