"""Recognising functions of a symmetric matrix, `v @ diag(f(w)) @ v.T` however it is written.

Such a function is smooth where eigenvalues repeat, although the eigenvectors are not. Here it
becomes a `matrix_function` op, whose VJP rule never divides by a gap that has closed. `f` is a
graph of any depth, which no pattern of fixed ops can match, so this is a pass and not a rule.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.sweep import Cotangent, apply_vjp_rules, sweep
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import all_nodes, substitute, transform
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as layout
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.factorising import eigh, matrix_function
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, identity

_LONGEST_PRODUCT = 4  # products nested between the eigenvectors and the sum over them
_DEEPEST_FUNCTION = 100


class _Factor(NamedTuple):
    node: Node
    names: tuple[int | None, ...]  # one an axis, as in einsum; None on an axis of length 1
    conjugated: bool = False
    divides: bool = False


class _NoMatchError(Exception):
    pass


def _bare(factor: _Factor) -> _Factor:
    """The same factor from the node beneath any moves, repeats and conjugates."""
    while True:
        node, names = factor.node, factor.names
        below = node.operands[0].type.shape if node.op is layout.reshape else ()
        if node.op is layout.transpose:
            names = tuple(names[axis] for axis in layout.inverse(node.attrs.axes))
        elif node.op is layout.broadcast:
            names = layout.without(names, node.attrs.axes)
        elif node.op is layout.reshape and _long(below) == _long(node.type.shape):
            kept = (name for name, n in zip(names, node.type.shape, strict=True) if n != 1)
            names = tuple(None if n == 1 else next(kept) for n in below)
        elif node.op not in (identity, ew.conjugate) and not _widens(node):
            return factor
        flips = node.op is ew.conjugate and node.type.dtype.kind == "c"
        factor = _Factor(node.operands[0], names, factor.conjugated ^ flips, factor.divides)


def _widens(node: Node) -> bool:
    return node.op is layout.cast and np.can_cast(node.operands[0].type.dtype, node.type.dtype)


def _long(shape: Sequence[object]) -> list[object]:
    return [n for n in shape if n != 1]


def _is_eigen(node: Node, item: int) -> bool:
    return node.op is get and node.operands[0].op is eigh and node.attrs.item == item


class _Product:
    """A contraction, opened into its factors as far as they hold eigenvectors."""

    def __init__(self, root: Node) -> None:
        self.fresh = itertools.count(root.type.ndim)
        self.dtype = root.type.dtype
        self.out = tuple(range(root.type.ndim))
        self.factors = self._opened(_Factor(root, self.out), _LONGEST_PRODUCT)
        for position, factor in enumerate(tuple(self.factors)):
            if factor.node.op is layout.embed_diagonal:
                self._merge_diagonal(position)

    def _opened(self, factor: _Factor, depth: int) -> list[_Factor]:
        factor = _bare(factor)
        node = factor.node
        if not depth or factor.divides or None in factor.names:
            return [factor]
        if node.op is contract and not any(node.attrs.masks):
            left, right, out = node.attrs.subscripts
            names: dict[Hashable, int | None] = {x: next(self.fresh) for x in (*left, *right)}
            names.update(zip(out, factor.names, strict=True))
            axes = [tuple(names[letter] for letter in side) for side in (left, right)]
        elif node.op in (ew.multiply, ew.divide):
            axes = [factor.names] * 2
        else:
            return [factor]
        parts = [
            part
            for i, operand in enumerate(node.operands)
            for part in self._opened(
                _Factor(operand, axes[i], factor.conjugated, i == 1 and node.op is ew.divide),
                depth - 1,
            )
        ]
        return parts if any(_is_eigen(part.node, 1) for part in parts) else [factor]

    def _merge_diagonal(self, position: int) -> None:
        factor = self.factors[position]
        kept, gone = factor.names[-2:]
        if not (factor.divides or kept in self.out or gone in self.out or kept is None):
            self.factors[position] = factor._replace(
                node=factor.node.operands[0], names=factor.names[:-1]
            )
            self.factors = [
                f._replace(names=tuple(kept if name == gone else name for name in f.names))
                for f in self.factors
            ]


def _as_function(factor: _Factor, w: _Factor, stand_in: Node) -> Node:
    """The factor as a function of one eigenvalue at a time, with `stand_in` for them."""

    @functools.cache
    def lifted(part: _Factor, depth: int = 0) -> Node:
        part = _bare(part)
        node, names = part.node, part.names
        if (part.conjugated and node.type.dtype.kind == "c") or depth > _DEEPEST_FUNCTION:
            raise _NoMatchError
        if _is_eigen(node, 0) and node.operands[0] is w.node.operands[0] and names == w.names:
            return stand_in
        if fill_value(node) is not None:
            return filled_node(fill_value(node), stand_in.type.shape, node.type.dtype)
        if tuple(name for name in names if name is not None) in ((), w.names[:-1]):
            shape = _long(node.type.shape) and stand_in.type.shape[:-1]
            shared = layout.reshape_to(Tensor(node), (*shape, 1))
            return layout.broadcast_to(shared, stand_in.type.shape)._node
        if not node.op.is_elementwise:
            raise _NoMatchError
        operands = [
            layout.cast_to(Tensor(lifted(_Factor(x, names), depth + 1)), x.type.dtype)._node
            for x in node.operands
        ]
        return node.op.node(*operands, **dict(node.attrs))

    return lifted(_Factor(factor.node, factor.names, factor.conjugated))


def _with_matrix_function(product: _Product, index: int | None) -> Node:
    """The product, with all its factors along one summed index made into a matrix function."""
    along = [f for f in product.factors if index in f.names]
    vectors = sorted((f for f in along if _is_eigen(f.node, 1)), key=lambda f: f.conjugated)
    if len(vectors) != 2 or index in (None, *product.out) or any(f.divides for f in vectors):
        raise _NoMatchError
    left, right = vectors
    source, kind = left.node.operands[0], left.node.type
    if (
        right.node.operands[0] is not source
        or [left.conjugated, right.conjugated] != [False, kind.dtype.kind == "c"]
        or any(f.names[-1] != index or index in f.names[:-1] for f in vectors)
        or left.names[:-2] != right.names[:-2]
    ):
        raise _NoMatchError
    w = _Factor(get.node(source, item=0), (*left.names[:-2], index))
    stand_in = new_variable("w", w.node.type)
    values = layout.filled(1, stand_in.type.with_dtype(kind.dtype))
    for factor in along:
        if factor not in vectors:
            part = Tensor(_as_function(factor, w, stand_in))
            values = values / part if factor.divides else values * part
    if values.real.dtype != w.node.type.dtype:
        raise _NoMatchError

    def function_with(values: Tensor) -> Tensor:
        slopes = _slope(values.real._node, stand_in)
        if values.dtype.kind == "c":
            slopes = slopes + 1j * _slope(values.imag._node, stand_in)
        operands = substitute([values._node, slopes._node], {stand_in: w.node})
        return Tensor(matrix_function.node(source.operands[0], *operands, **dict(source.attrs)))

    if values.dtype == kind.dtype:
        whole = function_with(values)
    else:  # a complex function of a real matrix
        whole = function_with(values.real) + 1j * function_with(values.imag)
    factors = [_Factor(whole._node, (*left.names[:-1], right.names[-2]))]
    arguments: list[object] = []
    for factor in factors + [f for f in product.factors if f not in along]:
        axes = [axis for axis, name in enumerate(factor.names) if name is not None]
        x = layout.reshape_to(Tensor(factor.node), [factor.node.type.shape[i] for i in axes])
        x = layout.cast_to(ew.conjugate(x) if factor.conjugated else x, product.dtype)
        arguments += [1 / x if factor.divides else x, [factor.names[i] for i in axes]]
    named = {name for names in arguments[1::2] for name in names}  # type: ignore[attr-defined]
    if not named >= set(product.out) or max(named, default=0) >= 52:
        raise _NoMatchError
    return OVERLOADS["numpy.einsum"](*arguments, list(product.out))._node


def _slope(values: Node, w: Node) -> Tensor:
    ones = Cotangent(filled_node(1, *values.type))
    (found,) = sweep([(with_vjp_rules([values])[0], ones)], [w])
    return Tensor(apply_vjp_rules([found.node])[0]) if found else layout.filled(0, w.tensor_type)


def _recognised(node: Node) -> Node:
    if node.op is not contract:
        return node
    product = _Product(node)
    for factor in product.factors:
        if _is_eigen(factor.node, 1):
            try:
                with Scope(isolated=True):
                    return _with_matrix_function(product, factor.names[-1])
            except _NoMatchError:
                continue
    return node


def with_matrix_functions(outputs: Sequence[Node]) -> list[Node]:
    if not any(node.op is eigh for node in all_nodes(outputs)):
        return list(outputs)
    return transform(in_bodies(outputs, with_matrix_functions), _recognised)
