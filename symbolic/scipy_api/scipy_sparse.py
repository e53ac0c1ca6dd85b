"""SciPy's sparse matrices times traced arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import may_equal, product
from gradsmith.symbolic.numpy_api.arguments import in_common, refuse_unless
from gradsmith.symbolic.ops.shape import conform, reshape_to
from gradsmith.symbolic.ops.sparse import sparse_matmul
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

if TYPE_CHECKING:
    import scipy.sparse


def compressed_arrays(matrix: scipy.sparse.sparray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The data, indices and indptr of a SciPy matrix: its own, unless it must be converted."""
    matrix = matrix if matrix.format == "csc" else matrix.tocsr()
    return matrix.data, matrix.indices, matrix.indptr


class SparseOperator:
    """A sparse matrix, or a sum or product of them, which is applied to arrays term by term."""

    shape: tuple[int, int]
    star_is_matmul: bool  # as it is for SciPy's older `*_matrix` classes

    ndim = 2
    __array_ufunc__ = None  # so arrays and tensors leave their operators to this class

    def times(self, dense: Tensor) -> Tensor:
        raise NotImplementedError

    def scaled(self, factor: Operand) -> SparseOperator:
        raise NotImplementedError

    def transpose(self) -> SparseOperator:
        raise NotImplementedError

    @property
    def T(self) -> SparseOperator:
        return self.transpose()

    def tocsr(self) -> SparseOperator:
        return self

    tocsc = tocsr

    def empty_like(self) -> scipy.sparse.sparray:
        """A SciPy matrix without entries, of the class that this one stands for."""
        from scipy import sparse

        layout = "csc" if isinstance(self, SparseMatrix) and self.by_columns else "csr"
        return getattr(sparse, f"{layout}_{'matrix' if self.star_is_matmul else 'array'}")((1, 1))

    def toarray(self) -> Tensor:
        return self.times(as_tensor(np.eye(self.shape[1], dtype=bool)))

    def __matmul__(self, other: Operand | SparseOperator) -> Tensor | SparseOperator:
        return matmul(self, other)

    dot = __matmul__

    def __rmatmul__(self, other: Operand | SparseOperator) -> Tensor | SparseOperator:
        return matmul(other, self)

    def _starred(
        self,
        other: Operand | SparseOperator,
        left: Operand | SparseOperator,
        right: Operand | SparseOperator,
    ) -> Tensor | SparseOperator:
        if not _is_sparse(other) and np.ndim(other) == 0:
            return self.scaled(other)
        refuse_unless(self.star_is_matmul, "an elementwise product with a sparse matrix")
        return matmul(left, right)

    def __mul__(self, other: Operand | SparseOperator) -> Tensor | SparseOperator:
        return self._starred(other, self, other)

    def __rmul__(self, other: Operand | SparseOperator) -> Tensor | SparseOperator:
        return self._starred(other, other, self)

    def __truediv__(self, other: Tensor | float) -> SparseOperator:
        refuse_unless(np.ndim(other) == 0, "an elementwise quotient of a sparse matrix")
        return self.scaled(1 / other)

    def __neg__(self) -> SparseOperator:
        return self.scaled(-1)

    def __add__(self, other: SparseOperator | scipy.sparse.sparray) -> SparseOperator:
        refuse_unless(_is_sparse(other), "the sum of a sparse matrix and a dense one")
        if other.shape != self.shape:
            raise ShapeError(f"cannot add sparse matrices of shapes {self.shape} and {other.shape}")
        return _Sum(self, SparseMatrix.of(other))

    def __radd__(self, other: SparseOperator | scipy.sparse.sparray) -> SparseOperator:
        return SparseMatrix.of(other) + self if _is_sparse(other) else self + other

    def __sub__(self, other: SparseOperator | scipy.sparse.sparray) -> SparseOperator:
        return self + -other

    def __rsub__(self, other: SparseOperator | scipy.sparse.sparray) -> SparseOperator:
        return (-self).__radd__(other)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TraceError(
            f"`.{name}` of a sparse matrix is not supported in a traced function, where it can "
            "only be scaled, transposed, added and multiplied; compute that outside"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix(SparseOperator):
    """Stands for a SciPy sparse matrix whose arrays are traced."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, int]
    by_columns: bool
    star_is_matmul: bool

    @classmethod
    def of(
        cls, matrix: scipy.sparse.sparray, read: Callable[[np.ndarray], Tensor] = as_tensor
    ) -> SparseOperator:
        """`read` turns each of the matrix's `compressed_arrays` into a tensor."""
        if isinstance(matrix, SparseOperator):
            return matrix
        refuse_unless(matrix.ndim == 2, "a sparse array without two axes")
        data, indices, indptr = map(read, compressed_arrays(matrix))
        is_legacy = type(matrix).__name__.endswith("_matrix")
        return cls(data, indices, indptr, matrix.shape, matrix.format == "csc", is_legacy)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def times(self, dense: Tensor) -> Tensor:
        data, x = in_common([self.data, dense])
        (rows, columns), have = self.shape, x._type.shape
        if not have or not may_equal(have[0], columns):
            raise ShapeError(f"a sparse matrix of shape {self.shape} is not aligned with {have}")
        x = conform(x, (columns, *have[1:]))
        x = reshape_to(x, (columns, product(have[1:]))) if x.ndim > 2 else x
        stored = self.shape[::-1] if self.by_columns else self.shape
        result = sparse_matmul(
            data, self.indices, self.indptr, x, shape=stored, transposed=self.by_columns
        )
        return reshape_to(result, (rows, *have[1:]))

    def scaled(self, factor: Operand) -> SparseMatrix:
        return dataclasses.replace(self, data=self.data * factor)

    def transpose(self) -> SparseMatrix:
        return dataclasses.replace(self, shape=self.shape[::-1], by_columns=not self.by_columns)


class _Sum(SparseOperator):
    def __init__(self, left: SparseOperator, right: SparseOperator) -> None:
        self.left, self.right = left, right
        self.shape, self.star_is_matmul = left.shape, left.star_is_matmul

    def times(self, dense: Tensor) -> Tensor:
        return self.left.times(dense) + self.right.times(dense)

    def scaled(self, factor: Operand) -> SparseOperator:
        return _Sum(self.left.scaled(factor), self.right.scaled(factor))

    def transpose(self) -> SparseOperator:
        return _Sum(self.left.T, self.right.T)


class _Product(SparseOperator):
    def __init__(self, left: SparseOperator, right: SparseOperator) -> None:
        if left.shape[1] != right.shape[0]:
            raise ShapeError(f"shapes {left.shape} and {right.shape} are not aligned")
        self.left, self.right = left, right
        self.shape, self.star_is_matmul = (left.shape[0], right.shape[1]), left.star_is_matmul

    def times(self, dense: Tensor) -> Tensor:
        return self.left.times(self.right.times(dense))

    def scaled(self, factor: Operand) -> SparseOperator:
        return _Product(self.left.scaled(factor), self.right)

    def transpose(self) -> SparseOperator:
        return _Product(self.right.T, self.left.T)


def _is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr")


def matmul(a: Operand | SparseOperator, b: Operand | SparseOperator) -> Tensor | SparseOperator:
    if _is_sparse(a) and _is_sparse(b):
        return _Product(SparseMatrix.of(a), SparseMatrix.of(b))
    if _is_sparse(b):
        return SparseMatrix.of(b).T.times(as_tensor(a).T).T
    refuse_unless(np.ndim(b) <= 2, "a sparse matrix times a stack of matrices")
    return SparseMatrix.of(a).times(as_tensor(b))


OVERLOADS["scipy.sparse.matmul"] = matmul
