"""Factorisations and solves, with the results of `symbolic.ops.lapack`: small ones written out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsmith.backends.native import host, ir
from gradsmith.backends.native.ir import Expr, Operand
from gradsmith.backends.native.loops.kernel_builder import Builder, Scope
from gradsmith.backends.native.planning.native_ops import LARGEST_INLINE
from gradsmith.backends.native.routines import blas
from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType

_INDEFINITE = "Matrix is not positive definite"
_LONGEST_UNROLLED = 3
_SHORTEST_VECTORISED = 8


class Matrix(NamedTuple):
    data: Expr
    width: Expr
    is_transposed: bool = False

    def at(self, row: Operand, column: Operand) -> Expr:
        row, column = (column, row) if self.is_transposed else (row, column)
        return self.data[self.width * row + column]


class Stack:
    """The loops of a routine on a stack of `n` by `n` matrices."""

    def __init__(self, scope: Scope, kind: TensorType) -> None:
        self.scope, self.code = scope, scope.code
        self.batch, self.n = kind.shape[:-2], int(kind.shape[-1])
        self.number: Expr = ir.as_expr(0)

    @contextlib.contextmanager
    def each(self) -> Iterator[None]:
        if not self.batch:
            yield
            return
        self.number = self.code.fresh("matrix")
        with self.code.loop(self.number, 0, self.scope.dim(product(self.batch))):
            yield

    def part(self, array: Expr, size: Operand) -> Expr:
        """What belongs to the current matrix."""
        return self.code.let("part", ir.offset(array, self.number * size)) if self.batch else array

    def matrix(self, array: Expr, width: Operand | None = None) -> Matrix:
        width = ir.as_expr(self.n if width is None else width)
        return Matrix(self.part(array, self.n * width), width)

    def right_side(self, array: Expr, kind: TensorType) -> Matrix:
        is_vector = kind.ndim == len(self.batch) + 1
        return self.matrix(array, 1 if is_vector else self.scope.dim(kind.shape[-1]))


@contextlib.contextmanager
def _over(
    code: Builder, n: int, start: Operand, stop: Operand, *, back: bool = False
) -> Iterator[Expr]:
    """A loop over some of the `n` rows or columns."""
    counter, is_unrolled = code.fresh("i"), n <= _LONGEST_UNROLLED
    with code.loop(counter, start, stop, is_unrolled=is_unrolled, is_reversed=back):
        yield counter


@contextlib.contextmanager
def _along(code: Builder, x: Matrix, start: Operand = 0) -> Iterator[Expr]:
    """A loop along a row, whose iterations are independent."""
    counter, width = code.fresh("j"), x.width.whole
    is_long = width is None or width >= _SHORTEST_VECTORISED
    lanes = host.VECTOR_BYTES // x.data.dtype.itemsize if is_long else 1
    with code.loop(counter, start, x.width, lanes=lanes, is_unrolled=(width or 0) <= 4):
        yield counter


def _swap_rows(code: Builder, x: Matrix, first: Expr, second: Expr) -> None:
    with _along(code, x) as j:
        places = [x.at(first, j), x.at(second, j)]
        code.add(ir.Assign(places, places[::-1]))


def _subtract_row(
    code: Builder, x: Matrix, row: Expr, factor: Expr, other: Expr, start: Operand = 0
) -> None:
    factor = code.let("factor", factor)
    with _along(code, x, start) as j:
        code.assign(x.at(row, j), x.at(row, j) - factor * x.at(other, j))


def _transpose(code: Builder, target: Matrix, source: Matrix, n: int) -> None:
    with _over(code, n, 0, n) as i, _along(code, target) as j:
        code.assign(target.at(i, j), source.at(j, i))


def _eliminate(scope: Scope, a: Matrix, pivots: Expr, n: int) -> None:
    """LU with partial pivoting, in place."""
    code = scope.code
    if n > LARGEST_INLINE:
        columns = Matrix(scope.scratch("columns", a.data.dtype, n * n), a.width)
        _transpose(code, columns, a, n)
        status = scope.scratch("status", ir.INT32, 1)
        blas.call(scope, "lapack.getrf", n, n, columns.data, n, pivots, status)
        _transpose(code, a, columns, n)
        with _over(code, n, 0, n) as i:
            code.assign(pivots[i], pivots[i] - 1)
        return
    with _over(code, n, 0, n) as k:
        best, largest = code.let("best", k), code.let("largest", abs(a.at(k, k)))
        with _over(code, n, k + 1, n) as i:
            size = code.let("size", abs(a.at(i, k)))
            choices = [ir.where(size > largest, x, y) for x, y in ((i, best), (size, largest))]
            code.add(ir.Assign([best, largest], choices))
        code.assign(pivots[k], ir.cast(best, pivots.dtype))
        with code.block(ir.If(best.differs(k))):
            _swap_rows(code, a, k, best)
        pivot = code.let("pivot", a.at(k, k))
        with code.block(ir.If(pivot.differs(0))), _over(code, n, k + 1, n) as i:
            code.assign(a.at(i, k), a.at(i, k) / pivot)
            _subtract_row(code, a, i, a.at(i, k), k, k + 1)


def _substitute(scope: Scope, a: Matrix, x: Matrix, n: int, *, lower: bool, unit: bool) -> None:
    """Solve with one triangle of `a`, in place."""
    code = scope.code
    if n > LARGEST_INLINE:
        side, diagonal = "U" if lower != a.is_transposed else "L", "U" if unit else "N"
        if x.width.whole == 1:
            flags = side, "N" if a.is_transposed else "T", diagonal
            blas.call(scope, "blas.trsv", *flags, n, a.data, n, x.data, 1)
            return
        flags, width = (side, "T" if a.is_transposed else "N", diagonal), ir.cast(x.width, ir.INT32)
        with code.block(ir.If(x.width > 0)):
            blas.call(scope, "blas.trsm", "R", *flags, width, n, 1.0, a.data, n, x.data, width)
        return
    with _over(code, n, 0, n, back=not lower) as i:
        with _over(code, n, *((0, i) if lower else (i + 1, n))) as k:
            _subtract_row(code, x, i, a.at(i, k), k)
        if not unit:
            pivot = code.let("pivot", a.at(i, i))
            with _along(code, x) as j:
                code.assign(x.at(i, j), x.at(i, j) / pivot)


def _solve(scope: Scope, factors: Matrix, pivots: Expr, x: Matrix, n: int) -> None:
    """Solve in place with the factorised matrix, or with its transpose."""
    if n <= LARGEST_INLINE:
        _solve_by_lu(scope, factors, pivots, x, n)
        return
    # Outside the kernel, `factorise` may have chosen the upper Cholesky factor.
    with scope.code.block(branch := ir.If(pivots[0] < 0)):
        for lower in (True, False):
            _substitute(scope, factors._replace(is_transposed=lower), x, n, lower=lower, unit=False)
    with scope.code.into(branch.otherwise):
        _solve_by_lu(scope, factors, pivots, x, n)


def _solve_by_lu(scope: Scope, factors: Matrix, pivots: Expr, x: Matrix, n: int) -> None:
    code, is_transposed = scope.code, factors.is_transposed

    def permute() -> None:
        with _over(code, n, 0, n, back=is_transposed) as k:
            other = code.let("other", ir.cast(pivots[k], ir.INT))
            with code.block(ir.If(other.differs(k))):
                _swap_rows(code, x, k, other)

    if not is_transposed:
        permute()
    _substitute(scope, factors, x, n, lower=True, unit=not is_transposed)
    _substitute(scope, factors, x, n, lower=False, unit=is_transposed)
    if is_transposed:
        permute()


def _has_zero_on_diagonal(code: Builder, a: Matrix, n: int) -> Expr:
    found = code.let("is_singular", ir.as_expr(False, ir.BOOL))
    with _over(code, n, 0, n) as i:
        code.assign(found, found | a.at(i, i).equals(0))
    return found


def factorise(scope: Scope, node: Node, a: Expr, factors: Expr, pivots: Expr) -> None:
    stack = Stack(scope, node.operands[0].tensor_type)
    scope.copy(factors, a, node.operands[0].tensor_type)
    with stack.each():
        _eliminate(scope, stack.matrix(factors), stack.part(pivots, stack.n), stack.n)


def unless_singular(scope: Scope, node: Node, *arrays: Expr) -> None:
    code, stack = scope.code, Stack(scope, node.operands[-1].tensor_type)
    with stack.each():
        factors = stack.matrix(arrays[-2])
        is_refused = _has_zero_on_diagonal(code, factors, stack.n)
        with code.block(ir.If(is_refused)):
            with code.loop(i := code.fresh("i"), 0, stack.n**2):  # NaN is not an error
                code.assign(is_refused, is_refused & factors.data[i].equals(factors.data[i]))
            code.fail_if(is_refused, np.linalg.LinAlgError, "Singular matrix")
    scope.copy(arrays[-1], arrays[0], node.tensor_type)


def factored_solve(scope: Scope, node: Node, factors: Expr, pivots: Expr, b: Expr, x: Expr) -> None:
    stack = Stack(scope, node.operands[0].tensor_type)
    scope.copy(x, b, node.tensor_type)
    with stack.each():
        matrix = stack.matrix(factors)._replace(is_transposed=node.attrs.transposed)
        _solve(
            scope,
            matrix,
            stack.part(pivots, stack.n),
            stack.right_side(x, node.tensor_type),
            stack.n,
        )


def factored_inverse(scope: Scope, node: Node, factors: Expr, pivots: Expr, inverse: Expr) -> None:
    code, stack = scope.code, Stack(scope, node.tensor_type)
    with stack.each():
        matrix, x, n = stack.matrix(factors), stack.matrix(inverse), stack.n
        is_singular = _has_zero_on_diagonal(code, matrix, n)
        with _over(code, n, 0, n) as i, _along(code, x) as j:
            code.assign(
                x.at(i, j), ir.where(is_singular, math.nan, ir.cast(i.equals(j), inverse.dtype))
            )
        _solve(scope, matrix, stack.part(pivots, n), x, n)


def factored_slogdet(
    scope: Scope, node: Node, factors: Expr, pivots: Expr, signs: Expr, logs: Expr
) -> None:
    code, stack = scope.code, Stack(scope, node.operands[0].tensor_type)
    with stack.each():
        matrix, swaps = stack.matrix(factors), stack.part(pivots, stack.n)
        sign, total = (
            code.let(*x)
            for x in [("sign", ir.as_expr(1, logs.dtype)), ("total", ir.as_expr(0, logs.dtype))]
        )
        with _over(code, stack.n, 0, stack.n) as i:
            pivot = code.let("pivot", matrix.at(i, i))
            is_flipped = (pivot < 0).differs(ir.cast(swaps[i], ir.INT) > i)
            code.assign(
                sign, ir.where(is_flipped, -sign, sign) * ir.cast(pivot.differs(0), logs.dtype)
            )
            code.assign(total, total + ir.apply("log", abs(pivot)))
        code.assign(signs[stack.number], sign + 0)
        code.assign(logs[stack.number], ir.where(swaps[0] < 0, 2 * total, total))


def cofactor_from_inverse(
    scope: Scope, node: Node, a: Expr, dets: Expr, inverse: Expr, result: Expr
) -> None:
    """`det * inverse.T`, or the minors where that fails."""
    code, stack = scope.code, Stack(scope, node.tensor_type)
    with stack.each():
        n, det = stack.n, code.let("det", dets[stack.number])
        source, target = stack.matrix(inverse), stack.matrix(result)
        is_sound = code.let("is_sound", abs(det) >= np.finfo(a.dtype).tiny)
        with _over(code, n, 0, n) as i, _over(code, n, 0, n) as j:
            code.assign(target.at(i, j), det * source.at(j, i))
            code.assign(is_sound, is_sound & ir.apply("isfinite", target.at(i, j)))
        with code.block(ir.If(~is_sound)):
            matrix, i, j = stack.matrix(a), code.fresh("row"), code.fresh("column")
            with code.loop(i, 0, n), code.loop(j, 0, n):
                minor = _minor(scope, matrix, i, j, n - 1)
                code.assign(target.at(i, j), ir.where(((i + j) % 2).equals(0), minor, -minor) + 0)


def _minor(scope: Scope, a: Matrix, row: Expr, column: Expr, n: int) -> Expr:
    code, dtype = scope.code, a.data.dtype
    rest = Matrix(scope.scratch("minor", dtype, n * n), ir.as_expr(n))
    pivots = scope.scratch("pivots", ir.INT, n)
    with _over(code, n, 0, n) as i, _over(code, n, 0, n) as j:
        code.assign(
            rest.at(i, j), a.at(i + ir.cast(i >= row, ir.INT), j + ir.cast(j >= column, ir.INT))
        )
    _eliminate(scope, rest, pivots, n)
    det = code.let("det", ir.as_expr(1, dtype))
    with _over(code, n, 0, n) as i:
        code.assign(det, ir.where(pivots[i].equals(i), det, -det) * rest.at(i, i))
    return det


def cholesky(scope: Scope, node: Node, a: Expr, result: Expr) -> None:
    code, stack = scope.code, Stack(scope, node.tensor_type)
    with stack.each():
        n, matrix, lower = stack.n, stack.matrix(a), stack.matrix(result)

        if n > LARGEST_INLINE:
            with _over(code, n, 0, n) as i, _along(code, lower) as j:
                code.assign(lower.at(i, j), ir.where(j <= i, matrix.at(i, j), 0))
            status = scope.scratch("status", ir.INT32, 1)
            blas.call(scope, "lapack.potrf", "U", n, lower.data, n, status)
            code.fail_if(status[0].differs(0), np.linalg.LinAlgError, _INDEFINITE)
            return

        def remainder(i: Expr, j: Expr) -> Expr:
            rest = code.let("rest", matrix.at(i, j))
            with _over(code, n, 0, j) as k:
                code.assign(rest, rest - lower.at(i, k) * lower.at(j, k))
            return rest

        with _over(code, n, 0, n) as j:
            square = remainder(j, j)
            code.fail_if(square <= 0, np.linalg.LinAlgError, _INDEFINITE)
            code.assign(lower.at(j, j), root := code.let("root", ir.apply("sqrt", square)))
            with _over(code, n, j + 1, n) as i:
                code.assign(lower.at(i, j), remainder(i, j) / root)
                code.assign(lower.at(j, i), 0)


def solve_triangular(scope: Scope, node: Node, a: Expr, b: Expr, x: Expr) -> None:
    code, stack, attrs = scope.code, Stack(scope, node.operands[0].tensor_type), node.attrs
    scope.copy(x, b, node.tensor_type)
    with stack.each():
        matrix = stack.matrix(a)._replace(is_transposed=attrs.transposed)
        if not attrs.unit:
            is_singular = _has_zero_on_diagonal(code, matrix, stack.n)
            code.fail_if(is_singular, np.linalg.LinAlgError, "singular matrix")
        right, lower = stack.right_side(x, node.tensor_type), attrs.lower != attrs.transposed
        _substitute(scope, matrix, right, stack.n, lower=lower, unit=attrs.unit)
