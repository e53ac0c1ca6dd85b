"""Arrays that are never taken apart into entries, so that their sizes may be large or named.

An op becomes matrix algebra where it can, and else a formula for its entry at any index.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from sympy.matrices.expressions.matexpr import MatrixElement

from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.leaves import fill_value, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import Span, add_at, index
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.sequences import cumsum
from gradsmith.symbolic.sympy_bridge import matrices
from gradsmith.symbolic.sympy_bridge.matrix_expressions import (
    Written,
    as_matrix,
    linear_algebra,
    matrix_product,
)
from gradsmith.symbolic.sympy_bridge.plain_forms import IDENTITY, band_of, is_zero

Position = Sequence[sympy.Expr]


class Entrywise(NamedTuple):
    """An array of truth values, or of over two axes, as its entry at some indices."""

    indices: Position
    entry: sympy.Expr

    def at(self, position: Position) -> sympy.Expr:
        return self.entry.xreplace(dict(zip(self.indices, map(sympy.S, position), strict=True)))


class _NoFormError(Exception):
    """An operand is known only entry by entry."""


def _total(term: sympy.Expr, ranges: Sequence[tuple[sympy.Expr, sympy.Expr]]) -> sympy.Expr:
    limits = [(i, 0, size - 1) for i, size in ranges]
    return sympy.Sum(matrices.sealed(term), *limits) if limits else term


def _indices(count: int, letters: str = "ij") -> list[sympy.Dummy]:
    return [sympy.Dummy(letters[min(i, len(letters) - 1)], integer=True) for i in range(count)]


class AnySize(NamedTuple):
    values: Mapping[Node, Written]
    number: Callable[[object], sympy.Expr]
    on_numbers: Callable[[Node], Function | None]  # what an elementwise node does to one entry
    opaque: matrices.Opaque

    def of(self, node: Node) -> Written:
        """The node's value, or None if it has no such form."""
        if not node.op.built_in:
            return None
        try:
            found = self._as_algebra(node)
            return self._by_index(node) if found is None else found
        except _NoFormError:
            return None

    def _ones(self, rows: sympy.Expr, columns: sympy.Expr = 1) -> sympy.MatrixExpr:
        return self.opaque(matrices.OneMatrix(rows, columns))

    def _identity(self, size: sympy.Expr) -> sympy.MatrixExpr:
        return self.opaque(matrices.Identity(size))

    def _hadamard(self, a: sympy.MatrixExpr, b: sympy.MatrixExpr) -> sympy.MatrixExpr:
        return self.opaque(sympy.HadamardProduct(a, b))

    def _applied(
        self, x: sympy.Dummy, formula: sympy.Expr, a: sympy.MatrixExpr
    ) -> sympy.MatrixExpr:
        scale, rest = formula.as_independent(x, as_Add=False)
        if rest == x:
            return scale * a
        return self.opaque(matrices.ElementwiseApplyFunction(sympy.Lambda(x, formula), a))

    def _scalar(self, node: Node) -> sympy.Expr | None:
        """The one value in all entries."""
        while node.op is ops.broadcast:
            node = node.operands[0]
        if not node.type.shape:
            value = self.values[node]
            return self.number(value.item() if isinstance(value, np.ndarray) else value)
        fill = node.type.dtype.type(0) if node.op is known_zeros else fill_value(node)
        return None if fill is None else self.number(fill.item())

    def matrix(self, node: Node) -> sympy.MatrixExpr:
        shape = (*node.type.shape, 1, 1)[:2]
        if node.type.ndim > 2 or node.type.dtype == bool:
            raise _NoFormError
        if band_of(node) == IDENTITY:
            return self._identity(shape[0])
        if (scalar := self._scalar(node)) is not None:
            return scalar * self._ones(*shape) if scalar else sympy.ZeroMatrix(*shape)
        return as_matrix(self.values[node], self.number)

    def _entry(self, node: Node, position: Position) -> sympy.Expr:
        if (scalar := self._scalar(node)) is not None:
            return scalar
        if node.op is ops.broadcast:
            return self._entry(node.operands[0], ops.without(position, node.attrs.axes))
        if band := band_of(node):
            sides = (sympy.Gt, sympy.Eq, sympy.Lt)
            inside = sympy.Or(*[test(*position) for test, x in zip(sides, band, strict=True) if x])
            return inside if node.type.dtype == bool else sympy.Piecewise((1, inside), (0, True))
        value = self.values[node]
        if isinstance(value, Entrywise):
            return value.at(position)
        if isinstance(value, sympy.IndexedBase):
            return value[tuple(position)]
        return MatrixElement(self.matrix(node), *(*position, 0)[:2])

    def _as_algebra(self, node: Node) -> Written:
        op, operands = node.op, node.operands
        shapes: list[Shape] = [getattr(x.type, "shape", ()) for x in (node, *operands)]
        if max(map(len, shapes)) > 2 or getattr(node.type, "dtype", None) == np.dtype(bool):
            return None
        if band_of(node) == IDENTITY or (op is ops.broadcast and self._scalar(node) is not None):
            return self.matrix(node)
        if op.is_elementwise:
            return self._elementwise(node)
        if op is contract and all(shapes[1:]):
            return self._contraction(node, *map(self.matrix, operands))
        if op is reduce_sum:
            return self._sum(node)
        if op is ops.broadcast:
            vector, (rows, columns) = self.matrix(operands[0]), shapes[0]
            return (
                self._ones(rows) * vector.T
                if node.attrs.axes == (0,)
                else vector * self._ones(columns).T
            )
        if op is ops.diagonal:
            size = shapes[0][0]
            return self._hadamard(self.matrix(*operands), self._identity(size)) * self._ones(size)
        if op is ops.embed_diagonal:
            scalar = self._scalar(*operands)
            if scalar is None:
                return self.opaque(matrices.DiagMatrix(self.matrix(*operands)))
            return scalar * self._identity(shapes[0][0])
        return linear_algebra(node, self.matrix, self.opaque)

    def _sum(self, node: Node) -> Written:
        (source,) = node.operands
        if not node.type.shape and source.op is ops.diagonal:
            return sympy.Trace(self.matrix(*source.operands))
        a = self.matrix(source)
        if node.type.shape:
            return a.T * self._ones(a.rows) if node.attrs.axes == (0,) else a * self._ones(a.cols)
        total = self._ones(a.rows).T * a
        return MatrixElement(total * self._ones(a.cols) if source.type.ndim == 2 else total, 0, 0)

    def _contraction(self, node: Node, a: sympy.MatrixExpr, b: sympy.MatrixExpr) -> Written:
        left, right, out = node.attrs.subscripts
        if not out and len(left) == 1:
            return MatrixElement(a.T * b, 0, 0)
        if not set(left) & set(right) & set(out):
            return matrix_product(a, b, node.attrs.subscripts)
        if len(left) < len(right):
            a, left, b, right = b, right, a, left
        if len(left) == len(right):
            if set(left) != set(right):
                return None
            product = self._hadamard(a, b if left == right else b.T)
            product = product if out[0] == left[0] else product.T
            return product if len(out) == len(left) else product * self._ones(product.cols)
        a = a if left == out else a.T
        return (
            self.opaque(matrices.DiagMatrix(b)) * a
            if right[0] == out[0]
            else a * self.opaque(matrices.DiagMatrix(b))
        )

    def _elementwise(self, node: Node) -> Written:
        op, operands = node.op, node.operands
        if not node.type.shape:
            return None
        if op is ew.where and (band := band_of(operands[0])) and is_zero(operands[2]):
            mask = self._by_index(ops.cast.node(operands[0], dtype=node.type.dtype))
            mask = self._identity(node.type.shape[0]) if band == IDENTITY else mask
            return self._hadamard(mask, self.matrix(operands[1]))
        if any(x.type.dtype == bool for x in operands):
            return None
        scalars = list(map(self._scalar, operands))
        arrays = [x for x, scalar in zip(operands, scalars, strict=True) if scalar is None]
        if op in (ew.add, ew.subtract, ew.negative):
            return linear_algebra(node, self.matrix, self.opaque)
        if op is ew.multiply and len(arrays) == 1:
            return next(x for x in scalars if x is not None) * self.matrix(arrays[0])
        x, function = sympy.Dummy("x"), self.on_numbers(node)
        if op in (ew.multiply, ew.divide) and len(arrays) == 2:
            a, b = map(self.matrix, operands)
            return self._hadamard(a, b if op is ew.multiply else self._applied(x, 1 / x, b))
        if function is None or len(set(arrays)) != 1:
            return None
        formula = function(*[x if scalar is None else scalar for scalar in scalars])
        return self._applied(x, formula, self.matrix(arrays[0]))

    def _by_index(self, node: Node) -> Written:
        if not hasattr(node.type, "shape") or (node.op.is_elementwise and not node.type.shape):
            return None
        position = _indices(node.type.ndim)
        entry = self._entry_from_operands(node, position)
        if entry is None or not position:
            return entry
        if len(position) > 2 or node.type.dtype == bool:
            return Entrywise(position, entry)
        both = (*position, sympy.Dummy("j"))[:2]
        shape = (*node.type.shape, 1)[:2]
        return self.opaque(matrices.FunctionMatrix(*shape, sympy.Lambda(both, entry)))

    def _entry_from_operands(self, node: Node, position: Position) -> sympy.Expr | None:
        op, operands = node.op, node.operands
        if op is ops.arange:
            return position[0]
        if op is ops.broadcast:
            return self._entry(node, position)
        if op.is_elementwise and (function := self.on_numbers(node)):
            return function(*[self._entry(x, position) for x in operands])
        if op is contract:
            left, right, out = node.attrs.subscripts
            sizes = dict(zip(left, operands[0].type.shape, strict=True))
            over = [letter for letter in left if letter not in out]
            at = dict(zip((*out, *over), (*position, *_indices(len(over), "k")), strict=True))
            a, b = map(self._entry, operands, ([at[i] for i in side] for side in (left, right)))
            return _total(a * b, [(at[letter], sizes[letter]) for letter in over])
        if op in (index, add_at):
            return self._keyed(node, position)
        if len(operands) != 1:
            return None
        shape, entry = operands[0].type.shape, functools.partial(self._entry, operands[0])
        if op is ops.transpose:
            return entry([position[axis] for axis in ops.inverse(node.attrs.axes)])
        if op is cumsum:
            axis, (k,) = node.attrs.axis, _indices(1, "k")
            return _total(entry(ops.replaced(position, axis, k)), [(k, position[axis] + 1)])
        if op is ops.diagonal:
            return entry([*position, position[-1]])
        if op is ops.reshape and [n for n in shape if n != 1] == [
            n for n in node.type.shape if n != 1
        ]:
            long = (i for i, n in zip(position, node.type.shape, strict=True) if n != 1)
            return entry([sympy.S.Zero if n == 1 else next(long) for n in shape])
        if op is reduce_sum:
            kept = iter(position)
            summed = dict(zip(node.attrs.axes, _indices(len(node.attrs.axes), "k"), strict=True))
            term = entry(
                [summed[axis] if axis in summed else next(kept) for axis in range(len(shape))]
            )
            return _total(term, [(i, shape[axis]) for axis, i in summed.items()])
        return None

    def _keyed(self, node: Node, position: Position) -> sympy.Expr | None:
        """An entry of a slice, or of an array that was added to on a slice."""
        key, (array, *rest) = node.attrs.key, node.operands
        indices = rest[node.op is add_at :]
        if any(x.type.shape for x in indices) or len(key) != array.type.ndim:
            return None
        given = iter(map(self._scalar, indices))
        key = [next(given) if x is None else x for x in key]
        key = [
            x if isinstance(x, Span) else sympy.Piecewise((x + n, x < 0), (x, True))
            for x, n in zip(key, array.type.shape, strict=True)
        ]
        if node.op is index:
            kept = iter(position)
            at = [x.start + x.step * next(kept) if isinstance(x, Span) else x for x in key]
            return self._entry(array, at)
        spans = [x if isinstance(x, Span) else Span(x, 1) for x in key]
        if any(abs(span.step) != 1 for span in spans) or all(
            type(n) is int for n in array.type.shape
        ):
            return None
        offsets = [(i - span.start) * span.step for i, span in zip(position, spans, strict=True)]
        inside = sympy.And(
            *[(i >= 0) & (i < x.length) for i, x in zip(offsets, spans, strict=True)]
        )
        # SymPy looks an entry up even where its piece is not chosen, so it must be one that exists.
        at = [
            sympy.Max(0, sympy.Min(i, x.length - 1))
            for i, x in zip(offsets, key, strict=True)
            if isinstance(x, Span)
        ]
        added = sympy.Piecewise((self._entry(rest[0], at), inside), (0, True))
        return self._entry(array, position) + added
