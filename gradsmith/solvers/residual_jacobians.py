"""The Jacobian of a residual in its unknowns, held as its pattern allows: to solve with and test.

`relative_to(point)` compares the Jacobian at another point with this one, and is all ones if they
are equal. `product(point, v)` applies the one at that point. `throughout` widens a finding about
one unknown to all that are coupled with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import Derivative
from gradsmith.rewrite.sparsity.jacobian_matrices import sparse_jacobians
from gradsmith.solvers.body_derivatives import applied, gradient_of_sum, jacobian, opened
from gradsmith.symbolic.errors import GradsmithError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.shape import reshape_to
from gradsmith.symbolic.ops.solving import inv
from gradsmith.symbolic.ops.sparse import sparse_matmul
from gradsmith.symbolic.ops.sparse_solving import sparse_solve
from gradsmith.symbolic.tracer.tensor import Tensor

_ROUNDING_ALLOWED = 1e-3  # of the derivative, from solving with the Jacobian
_SMALL = 16  # unknowns, for which the pattern is not worth finding
_LARGE, _SPARSE = 300, 0.05  # the unknowns, and the share of nonzeros, that pay for a sparse solve


def jacobian_at(
    residual: Body, closed: Sequence[Tensor], x: Tensor, *, is_diagonal: bool
) -> Jacobian:
    size = x._type.size
    if not is_diagonal and is_static([size]) and size > _SMALL:
        from gradsmith.rewrite.sparsity.dependence import dependence

        result, point = opened(residual)
        with contextlib.suppress(GradsmithError):  # as for a pattern that is too large to hold
            derivative = Derivative([result], [point], masked=True)
            derivative.require_linear("a pattern")
            rows, columns = dependence(derivative.pullback).nonzero()
            is_diagonal = bool(np.all(rows == columns))
            if not is_diagonal and size > _LARGE and len(rows) < _SPARSE * size**2:
                return _Sparse(residual, closed, x)
    return (_Slopes if is_diagonal else _Matrix)(residual, closed, x)


class _Slopes:
    """A diagonal Jacobian. Each unknown is judged by itself."""

    def __init__(self, residual: Body, closed: Sequence[Tensor], x: Tensor) -> None:
        body = gradient_of_sum(residual)
        self._at = lambda point: applied(body, [*closed, point], [x._type])[0]
        slopes = self._at(x)
        self.is_regular = np.isfinite(slopes) & (slopes != 0)
        self._slopes = np.where(self.is_regular, slopes, 1)

    def solve(self, b: Tensor) -> Tensor:
        return b / self._slopes

    solve_transposed = solve

    def product(self, point: Tensor, v: Tensor) -> Tensor:
        return self._at(point) * v

    def relative_to(self, point: Tensor) -> Tensor:
        return self._at(point) / self._slopes

    def throughout(self, holds: Tensor) -> Tensor:
        return holds


class _Matrix:
    """A dense Jacobian. Its tests read diagonals of products with its inverse.

    Those do not depend on the units of the unknowns, or of the equations.
    """

    def __init__(self, residual: Body, closed: Sequence[Tensor], x: Tensor) -> None:
        body, (shape, dtype), size = jacobian(residual), x._type, x._type.size
        types = [TensorType(shape + shape, dtype)]
        self._at = lambda at: reshape_to(applied(body, [*closed, at], types)[0], (size, size))
        matrix = self._at(x)
        self._inverse = inv(matrix, checked=False)
        condition = np.sum(np.abs(self._inverse * matrix.T), axis=1)
        self.is_regular = np.all(condition < _ROUNDING_ALLOWED / np.finfo(dtype).eps)

    def solve(self, b: Tensor) -> Tensor:
        return reshape_to(self._inverse @ b.ravel(), b._type.shape)

    def solve_transposed(self, b: Tensor) -> Tensor:
        return reshape_to(b.ravel() @ self._inverse, b._type.shape)

    def product(self, point: Tensor, v: Tensor) -> Tensor:
        return reshape_to(self._at(point) @ v.ravel(), v._type.shape)

    def relative_to(self, point: Tensor) -> Tensor:
        return np.sum(self._inverse * self._at(point).T, axis=1)

    def throughout(self, holds: Tensor) -> Tensor:
        return np.all(holds)


class _Sparse:
    """A sparse Jacobian, factorised once. Its tests use a probe, a solution for a fixed right side.

    Solving stretches the probe along the directions in which the matrix is nearly singular.
    """

    def __init__(self, residual: Body, closed: Sequence[Tensor], x: Tensor) -> None:
        result, point = opened(residual)
        ((block,),) = sparse_jacobians([result], [point])
        body = Body.of([*residual.parameters[:-1], point], [block.data])
        self._at = lambda at: applied(body, [*closed, at], [block.data.tensor_type])[0]
        self._block, self._data = block, self._at(x)
        self._probe = self._solved(np.cos(np.arange(block.shape[0]) ** 2.0).astype(x.dtype))
        self.is_regular = np.all(np.abs(self.relative_to(x) - 1) < _ROUNDING_ALLOWED)

    def _solved(self, b: Tensor | np.ndarray, *, transposed: bool = False) -> Tensor:
        _, columns, indptr, (size, _) = self._block
        places = np.repeat(np.arange(size), np.diff(indptr)), columns.astype(np.int64)
        attrs = {"routine": "splu", "settings": (), "transposed": transposed}
        return sparse_solve(self._data, *places, b.ravel(), **attrs).reshape(b.shape)

    def solve(self, b: Tensor) -> Tensor:
        return self._solved(b)

    def solve_transposed(self, b: Tensor) -> Tensor:
        return self._solved(b, transposed=True)

    def product(self, point: Tensor, v: Tensor) -> Tensor:
        _, columns, indptr, shape = self._block
        matrix = self._at(point), columns, indptr
        return sparse_matmul(*matrix, v.ravel(), shape=shape, transposed=False).reshape(v.shape)

    def relative_to(self, point: Tensor) -> Tensor:
        image = self.product(point, self._probe)
        return 1 + (self._solved(image) - self._probe) / np.max(np.abs(self._probe))

    def throughout(self, holds: Tensor) -> Tensor:
        return np.all(holds)


Jacobian = _Slopes | _Matrix | _Sparse
