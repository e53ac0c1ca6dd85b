"""Recognising functions of a matrix, `v @ diag(f(w)) @ v.T` or `u @ diag(f(s)) @ vh`, in any form.

Such a function is smooth where eigenvalues or singular values repeat, although the vectors are
not. A projector is one, with `f` 1 or 0. The value stays as written, and the derivatives become
those of an op whose VJP rule never divides by a gap that has closed. `f` is a graph of any depth,
which no pattern of fixed ops can match, so this is a pass and not a rule.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradsmith.rewrite.autodiff.sweep import Cotangent, apply_vjp_rules, sweep
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.session import in_bodies
from gradsmith.rewrite.stabilise.products import (
    Axis,
    Factor,
    NoMatchError,
    Picks,
    Product,
    bare,
    is_diagonal,
    is_on_diagonal,
    is_vectors,
    picked,
    picked_length,
    put_back,
)
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import all_nodes, substitute, transform
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import carries_gradient
from gradsmith.symbolic.ops import shape as layout
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.factorising import (
    eigh,
    eigvalsh,
    matrix_function,
    singular_function,
    svd,
    svdvals,
)
from gradsmith.symbolic.ops.indexing import assign_out_, index, whole
from gradsmith.symbolic.ops.library_kernels import anchored, with_value
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.solving import inv
from gradsmith.symbolic.ops.ufuncs import sign
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

_DEEPEST_FUNCTION = 100
_SMALL_MATRIX = 10**6  # elements of a `u @ u.T` that the program itself never forms


class _Vectors(NamedTuple):
    """A factor that is eigenvectors or singular vectors, as the columns of a matrix."""

    side: str  # "u" or "v"
    conjugated: bool
    source: Node
    batch: tuple[Axis, ...]
    row: Axis
    column: Axis

    @classmethod
    def of(cls, factor: Factor) -> _Vectors:
        source, (*batch, row, column) = factor.node.operands[0], factor.axes
        if factor.node.attrs.item != 2:
            return cls("u", factor.conjugated, source, tuple(batch), row, column)
        is_conjugated = factor.node.type.dtype.kind == "c" and not factor.conjugated
        return cls("v", is_conjugated, source, tuple(batch), column, row)


class _Function:
    """The factors along the vectors' index, as a function of one eigenvalue at a time."""

    def __init__(self, vectors: _Vectors) -> None:
        self.vectors = vectors
        self.spectrum = get.node(vectors.source, item=int(vectors.source.op is svd))
        self.stand_in = new_variable("w", self.spectrum.type)
        self.hidden = {self.stand_in: self.spectrum}
        self.lifted = functools.cache(self._lifted)

    def values(self, factors: Sequence[Factor]) -> Tensor:
        """One for each eigenvalue: 0 where its vector is left out."""
        picks, kind = self.vectors.column.picks, self.spectrum.type
        values = layout.filled(1, kind.with_shape(self._shape(picks)))
        for factor in factors:
            part = self.lifted(factor._replace(divides=False), picks, 0)
            values = values / Tensor(part) if factor.divides else values * Tensor(part)
        if values.real.dtype != kind.dtype:
            raise NoMatchError
        return put_back(values, kind.shape[-1], picks)

    def operands(self, values: Tensor) -> list[Tensor]:
        """The real `values` and their slopes."""
        ones = Cotangent(filled_node(1, *values._type))
        (found,) = sweep([(with_vjp_rules([values._node])[0], ones)], [self.stand_in])
        slopes = apply_vjp_rules([found.node])[0] if found else filled_node(0, *values._type)
        return list(map(Tensor, substitute([values._node, slopes], self.hidden)))

    def _shape(self, picks: Picks) -> Shape:
        *batch, length = self.spectrum.type.shape
        return (*batch, picked_length(length, picks))

    def _axes(self, picks: Picks = ()) -> tuple[Axis, ...]:
        return (*self.vectors.batch, Axis(self.vectors.column.name, picks))

    def _lifted(self, part: Factor, picks: Picks, depth: int) -> Node:
        """The part, each of whose elements may move with just the eigenvalue that `picks` gives."""
        part = bare(part)
        node = part.node
        if self._is_spectrum(node) and part.axes == self._axes(picks):
            return picked(Tensor(self.stand_in), len(part.axes) - 1, picks)._node
        if fill_value(node) is not None and not part.conjugated:
            return filled_node(fill_value(node), self._shape(picks), node.type.dtype)
        if self.vectors.column.name not in part.names or not _moves_with_a_spectrum(node):
            return self._held(self._spread(part, picks)._node)
        if depth > _DEEPEST_FUNCTION:
            raise NoMatchError

        def lifted(x: Node, axes: tuple[Axis, ...] = part.axes, picks: Picks = picks) -> Tensor:
            found = Tensor(self.lifted(Factor(x, axes), picks, depth + 1))
            return layout.cast_to(found, x.type.dtype)

        if node.op.is_elementwise:
            result = Tensor(
                node.op.node(*[lifted(x)._node for x in node.operands], **dict(node.attrs))
            )
        elif node.op is inv and is_on_diagonal(part.axes) and is_diagonal(node):
            result = 1 / lifted(node.operands[0])
        elif node.op is assign_out_:
            result = self._written(part, picks, lifted)
        else:
            raise NoMatchError
        return (result.conj() if part.conjugated else result)._node

    def _written(self, part: Factor, picks: Picks, lifted: Callable[..., Tensor]) -> Tensor:
        """A write to some eigenvalues' places, as in `f[s > 0] = 1 / s[s > 0]`."""
        (destination, source, *indices), key = part.node.operands, part.node.attrs.key
        later = part.axes[-1].picks
        earlier = picks[: len(picks) - len(later)]
        if part.axes != self._axes(later) or (*earlier, *later) != picks:
            raise NoMatchError
        if not _moves_with_a_spectrum(source):
            new = Tensor(self._held(source))
        elif source.type.ndim == len(key) and key[:-1] == whole(source.type.shape[:-1]):
            place = bare(
                Factor(
                    index.node(new_variable("old", destination.type), *indices, key=key),
                    self._axes(),
                )
            )
            new = lifted(source, self._axes(), (*earlier, *place.axes[-1].picks))
            new = layout.conform(new, source.type.shape)
        else:
            raise NoMatchError
        old = layout.conform(lifted(destination, self._axes(), earlier), destination.type.shape)
        return picked(assign_out_(old, new, *map(Tensor, indices), key=key), len(key) - 1, later)

    def _held(self, node: Node) -> Node:
        stand_in = new_variable("weights", node.type)
        self.hidden[stand_in] = node
        return stand_in

    def _is_spectrum(self, node: Node) -> bool:
        source = self.vectors.source
        if node.op is get:
            return node.operands[0] is source and node.attrs.item == self.spectrum.attrs.item
        if node.operands != source.operands:
            return False
        if source.op is svd:
            return node.op is svdvals
        return node.op is eigvalsh and node.attrs.lower == source.attrs.lower

    def _spread(self, part: Factor, picks: Picks) -> Tensor:
        names = [axis.name for axis in self._axes()]
        x, own = part.tensor(), part.names
        if is_on_diagonal(part.axes):
            x, own = layout.diagonal(x), own[:-1]
        if [name for name in names if name in own] != own:
            raise NoMatchError
        lengths = iter(x._type.shape)
        x = layout.reshape_to(x, [next(lengths) if name in own else 1 for name in names])
        return layout.broadcast_to(x, self._shape(picks))


def _moves_with_a_spectrum(node: Node) -> bool:
    """Whether the node may be eigenvalues in disguise, whose slope at a tie would be missed."""
    seen, stack = {node}, [node]
    while stack:
        node = stack.pop()
        if node.op in (eigh, eigvalsh, svd, svdvals):
            return True
        if carries_gradient(node.type) and (node.op is not sign or node.type.dtype.kind == "c"):
            below = {*(node.operands[1:2] if node.op is anchored else node.operands)} - seen
            seen |= below
            stack += below
    return False


def _pair_along(product: Product, name: int) -> tuple[_Vectors, _Vectors]:
    """The two factors of vectors whose columns the product sums along `name`."""
    found = [x for x in product.factors if name in x.names and is_vectors(x.node)]
    if len(found) != 2 or name in product.out:
        raise NoMatchError
    if any(x.divides or x.names.count(name) > 1 for x in found):
        raise NoMatchError
    left, right = sorted(map(_Vectors.of, found), key=lambda x: (x.side, x.conjugated))
    if (
        (left.source, left.batch, left.column) != (right.source, right.batch, right.column)
        or left.column.name != name
        or any(axis.picks for axis in left.batch)
        or (left.source.operands[0].type.dtype.kind == "c" and left.conjugated == right.conjugated)
    ):
        raise NoMatchError
    return left, right


def _sum_along(product: Product, name: int) -> None:
    """Make the factors along one summed index into one function of a matrix."""
    left, right = _pair_along(product, name)
    source, sides = left.source, left.side + right.side
    a = Tensor(source.operands[0])
    if sides != "uv":
        size = assumed_size([*a._type.shape[:-2], *[a._type.shape[-1 - (sides == "uu")]] * 2])
        if size > max(
            _SMALL_MATRIX, *(4 * assumed_size(x.type.shape) for x in (a._node, product.root))
        ):
            raise NoMatchError
    function = _Function(left)
    along = [x for x in product.factors if name in x.names]
    values = function.values([x for x in along if not is_vectors(x.node)])

    def matrix_with(values: Tensor) -> Tensor:
        operands = function.operands(values)
        if source.op is svd:
            matrix = singular_function(a, *operands, sides=sides)
            return matrix.conj() if left.conjugated else matrix
        operands = [layout.cast_to(x, a.dtype) for x in operands]
        return matrix_function(a, *operands, **dict(source.attrs))

    matrix = matrix_with(values.real)
    if values.dtype.kind == "c":
        matrix = matrix + 1j * matrix_with(values.imag)
    others = [x for x in product.factors if name not in x.names]
    product.factors = [Factor(matrix._node, (*left.batch, left.row, right.row)), *others]


def _recognised(root: Node, holding: set[Node]) -> Node:
    product = Product(root, holding.__contains__)
    written = product.factors
    for name in sorted({name for x in written if is_vectors(x.node) for name in x.names}):
        with contextlib.suppress(NoMatchError):
            _sum_along(product, name)
    if product.factors is written:
        return root
    return with_value(Tensor(root), product.tensor())._node


def with_matrix_functions(outputs: Sequence[Node]) -> list[Node]:
    if not any(node.op in (eigh, svd) for node in all_nodes(outputs)):
        return list(outputs)
    holding: set[Node] = set()

    def recognise(node: Node) -> Node:
        if not is_vectors(node) and holding.isdisjoint(node.operands):
            return node
        holding.add(node)
        if node.op in (contract, reduce_sum):
            with contextlib.suppress(NoMatchError), Scope(isolated=True):
                return _recognised(node, holding)
        return node

    return transform(in_bodies(outputs, with_matrix_functions), recognise)
