"""A sum of products as one einsum, opened as far as it holds eigenvectors or singular vectors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as layout
from gradsmith.symbolic.ops import ufuncs
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.factorising import eigh, svd
from gradsmith.symbolic.ops.indexing import (
    Span,
    add_at,
    assign_out_,
    index,
    index_axes_start,
    whole,
)
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.solving import inv, solve
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Tensor, identity

_DEEPEST_PRODUCT = 7  # products nested between the vectors and the sum over them
_MOST_NAMES = 52  # einsum's

Picks = tuple[Span | Node, ...]  # the slices and index arrays taken of an axis, in order


class NoMatchError(Exception):
    pass


class Axis(NamedTuple):
    """An axis under its einsum name, which is None where one position is left."""

    name: int | None = None
    picks: Picks = ()


class Factor(NamedTuple):
    node: Node
    axes: tuple[Axis, ...]
    conjugated: bool = False
    divides: bool = False

    @property
    def names(self) -> list[int]:
        return [axis.name for axis in self.axes if axis.name is not None]

    def tensor(self) -> Tensor:
        """Its picked elements, with one axis for each of `names`. They do not divide yet."""
        x = Tensor(self.node)
        for position, axis in enumerate(self.axes):
            x = picked(x, position, axis.picks)
        unnamed = [i for i, axis in enumerate(self.axes) if axis.name is None]
        x = layout.reshape_to(x, layout.without(x._type.shape, unnamed))
        return ew.conjugate(x) if self.conjugated else x


def _key(x: Tensor, axis: int, pick: Span | Node) -> tuple[list[Tensor], tuple[Span | None, ...]]:
    entry, indices = (pick, []) if isinstance(pick, Span) else (None, [Tensor(pick).reshape(-1)])
    return indices, layout.replaced(whole(x._type.shape), axis, entry)  # type: ignore[arg-type]


def picked(x: Tensor, axis: int, picks: Picks) -> Tensor:
    for pick in picks:
        indices, key = _key(x, axis, pick)
        x = index(x, *indices, key=key)
    return x


def picked_length(length: Dim, picks: Picks) -> Dim:
    if not picks:
        return length
    return picks[-1].length if isinstance(picks[-1], Span) else picks[-1].type.size


def put_back(x: Tensor, length: Dim, picks: Picks) -> Tensor:
    """The transpose of picking from a last axis of that length."""
    for count in reversed(range(len(picks))):
        shape = (*x._type.shape[:-1], picked_length(length, picks[:count]))
        zeros = layout.filled(0, x._type.with_shape(shape))
        indices, key = _key(zeros, x.ndim - 1, picks[count])
        x = add_at(zeros, x, *indices, key=key)
    return x


def is_vectors(node: Node) -> bool:
    source = node.operands[0].op if node.op is get else None
    return (source is eigh and node.attrs.item == 1) or (source is svd and node.attrs.item != 1)


def bare(factor: Factor) -> Factor:
    """The same factor from the node beneath any moves, repeats, selections and conjugates."""
    while (axes := _axes_below(factor.node, factor.axes)) is not None:
        flips = factor.node.op in (ew.conjugate, inv)
        factor = Factor(factor.node.operands[0], axes, factor.conjugated ^ flips, factor.divides)
    return factor._replace(conjugated=factor.conjugated and factor.node.type.dtype.kind == "c")


def _axes_below(node: Node, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    """The axes of the first operand, if the node does no more than move its elements."""
    if node.op in (identity, layout.require_shape, ew.conjugate):
        return axes
    if node.op is layout.cast:
        return axes if np.can_cast(node.operands[0].type.dtype, node.type.dtype) else None
    if node.op is layout.transpose:
        return tuple(axes[axis] for axis in layout.inverse(node.attrs.axes))
    if node.op is layout.broadcast:
        return layout.without(axes, node.attrs.axes)
    if node.op is layout.diagonal:
        return (*axes, axes[-1])
    if node.op is layout.embed_diagonal and is_on_diagonal(axes):
        return axes[:-1]
    if node.op is layout.reshape:
        below = node.operands[0].type.shape
        if [n for n in below if n != 1] != [n for n in node.type.shape if n != 1]:
            return None
        kept = (axis for axis, n in zip(axes, node.type.shape, strict=True) if n != 1)
        return tuple(Axis() if n == 1 else next(kept) for n in below)
    if node.op is inv and _is_unitary(node.operands[0]):
        return (*axes[:-2], axes[-1], axes[-2])
    if node.op is index:
        return _axes_before_indexing(node, axes)
    return _axes_of_first_part(node, axes) if node.op is layout.concatenate else None


def is_on_diagonal(axes: Sequence[Axis]) -> bool:
    return len(axes) > 1 and axes[-1] == axes[-2] and axes[-1].name is not None


def _is_unitary(square: Node) -> bool:
    axes = tuple(map(Axis, range(square.type.ndim)))
    below = bare(Factor(square, axes))
    return is_vectors(below.node) and set(below.axes[-2:]) == set(axes[-2:])


def _axes_before_indexing(node: Node, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    x, *indices = node.operands
    rest, indexed = list(axes), Axis()
    if indices and indices[0].type.ndim:
        if len(indices) > 1 or indices[0].type.ndim > 1:
            return None
        indexed = rest.pop(index_axes_start(node.attrs.key))
    below = []
    pick: Span | Node
    for entry, length in zip(node.attrs.key, x.type.shape, strict=True):
        if isinstance(entry, Span):
            axis, pick = rest.pop(0), entry
        elif entry is None:
            axis, pick = indexed, indices.pop(0)
            while pick.op is identity:
                pick = pick.operands[0]
        else:
            axis, pick = Axis(), Span(entry if entry >= 0 else length + entry, 1)
        below.append(axis if pick == Span(0, length) else Axis(axis.name, (pick, *axis.picks)))
    return tuple(below)


def _axes_of_first_part(node: Node, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    """A full `svd` joins spare vectors to the thin ones, which a slice may cut off again."""
    at = node.attrs.axis
    (name, picks), length = axes[at], node.operands[0].type.shape[at]
    span = picks[0] if picks else None
    if span == Span(0, length):
        return layout.replaced(axes, at, Axis(name, picks[1:]))
    if not isinstance(span, Span) or not is_static((span.start, span.length, length)):
        return None
    return axes if max(span.start, span.start + (span.length - 1) * span.step) < length else None


class Product:
    """The `factors` whose einsum is the root. A node that cannot hold vectors stays closed."""

    def __init__(self, root: Node, may_hold_vectors: Callable[[Node], bool]) -> None:
        self.root = root
        self._may_hold_vectors = may_hold_vectors
        self._count = 0
        axes = tuple(map(self._new_axis, root.type.shape))
        self.out = Factor(root, axes).names
        self.factors = self._opened(Factor(root, axes), _DEEPEST_PRODUCT)
        # An axis that is only a broadcast is on no factor, although a sum along it would count.
        if len({name for factor in self.factors for name in factor.names}) < self._count:
            raise NoMatchError
        for position in range(len(self.factors)):
            self._merge_diagonal(position)

    def tensor(self) -> Tensor:
        if self._count > _MOST_NAMES:
            raise NoMatchError
        kind = self.root.type
        dtype = np.result_type(kind.dtype, *[factor.node.type.dtype for factor in self.factors])
        arguments: list[object] = []
        for factor in self.factors:
            x = layout.cast_to(factor.tensor(), dtype)
            arguments += [1 / x if factor.divides else x, factor.names]
        total = OVERLOADS["numpy.einsum"](*arguments, self.out)
        total = layout.cast_to(total if kind.dtype.kind == "c" else total.real, kind.dtype)
        return layout.reshape_to(total, kind.shape)

    def _new_axis(self, length: Dim) -> Axis:
        if length == 1:
            return Axis()
        self._count += 1
        return Axis(self._count - 1)

    def _opened(self, factor: Factor, depth: int) -> list[Factor]:
        factor, count = bare(factor), self._count
        if not depth or factor.divides or not self._may_hold_vectors(factor.node):
            return [factor]
        parts = [part for x in self._operands(factor) for part in self._opened(x, depth - 1)]
        if any(is_vectors(part.node) for part in parts):
            return parts
        self._count = count
        return [factor]

    def _operands(self, factor: Factor) -> list[Factor]:
        """The factors of one product or sum; none for any other op."""
        node, axes, conjugated, _ = factor
        op, operands = node.op, node.operands
        if op is ew.square and operands[0].op is ufuncs.absolute:
            return [Factor(operands[0].operands[0], axes, flag) for flag in (False, True)]
        if op is ew.real and _is_times_its_conjugate(operands[0]):
            return self._operands(factor._replace(node=operands[0]))
        if op in (ew.multiply, ew.square, ew.divide):
            first, last = operands[0], operands[-1]
            return [
                Factor(first, axes, conjugated),
                Factor(last, axes, conjugated, op is ew.divide),
            ]
        if op is reduce_sum:
            kept = iter(axes)
            lengths = enumerate(operands[0].type.shape)
            axes = tuple(
                self._new_axis(n) if i in node.attrs.axes else next(kept) for i, n in lengths
            )
            return [Factor(operands[0], axes, conjugated)]
        if op is solve and _is_unitary(operands[0]):
            at, inner = operands[0].type.ndim - 2, self._new_axis(operands[0].type.shape[-1])
            sides = (axes[at], inner) if node.attrs.transposed else (inner, axes[at])
            return [
                Factor(operands[0], (*axes[:at], *sides), not conjugated),
                Factor(operands[1], layout.replaced(axes, at, inner), conjugated),
            ]
        if op is not contract or any(node.attrs.masks):
            return []
        left, right, out = node.attrs.subscripts
        named: dict[Hashable, Axis] = dict(zip(out, axes, strict=True))
        for letter, length in zip(left, operands[0].type.shape, strict=True):
            if letter not in named:
                named[letter] = self._new_axis(length)
        return [
            Factor(x, tuple(named[letter] for letter in letters), conjugated)
            for x, letters in zip(operands, (left, right), strict=True)
        ]

    def _merge_diagonal(self, position: int) -> None:
        factor = self.factors[position]
        if factor.divides or not is_diagonal(factor.node):
            return
        kept, gone = factor.axes[-2:]
        if kept.picks != gone.picks or {kept.name, gone.name} & {None, *self.out}:
            return
        if all(isinstance(pick, Span) for pick in kept.picks):  # an index array may repeat
            self.factors = [bare(_renamed(x, gone.name, kept.name)) for x in self.factors]


def _is_times_its_conjugate(node: Node) -> bool:
    pairs = (node.operands, node.operands[::-1]) if node.op is ew.multiply else ()
    return any(y.op is ew.conjugate and y.operands[0] is x for x, y in pairs)


def is_diagonal(node: Node) -> bool:
    if node.type.ndim < 2 or node.type.shape[-1] != node.type.shape[-2]:
        return False
    while node.op is assign_out_ and type(node.attrs.key[-1]) is int:
        if node.attrs.key[-1] != node.attrs.key[-2]:
            return False
        node = node.operands[0]
    if node.op in (inv, ufuncs.sqrt, ew.square) or _is_positive_power(node):
        return is_diagonal(node.operands[0])
    if node.op is layout.embed_diagonal:
        return True
    value = known_value(node) if node.is_constant else None
    return value is not None and not (np.tril(value, -1).any() or np.triu(value, 1).any())


def _is_positive_power(node: Node) -> bool:
    exponent = fill_value(node.operands[1]) if node.op is ufuncs.power else None
    return exponent is not None and np.real(exponent) > 0


def _renamed(factor: Factor, old: int | None, new: int | None) -> Factor:
    axes = tuple(Axis(new, axis.picks) if axis.name == old else axis for axis in factor.axes)
    return factor._replace(axes=axes)
