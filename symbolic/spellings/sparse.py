"""SciPy's sparse matrices times traced arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.dims import may_equal, product
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ops.shape import conform, reshape_to
from gradsmith.symbolic.ops.sparse import entry_rows, sparse_matmul
from gradsmith.symbolic.registry import SPELLINGS
from gradsmith.symbolic.spellings.arguments import in_common, refuse_unless
from gradsmith.symbolic.tensor import Tensor, as_tensor


def compressed_arrays(matrix: Any) -> tuple[Any, Any, Any]:
    """The data, indices and indptr of a SciPy matrix: its own, unless it must be converted."""
    matrix = matrix if matrix.format == "csc" else matrix.tocsr()
    return matrix.data, matrix.indices, matrix.indptr


@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Stands for a SciPy sparse matrix whose arrays are traced."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, int]
    by_columns: bool
    star_is_matmul: bool  # as it is for SciPy's older `*_matrix` classes

    ndim = 2
    __array_priority__ = 10.1

    @classmethod
    def of(cls, matrix: Any, read: Callable[[Any], Any] = as_tensor) -> SparseMatrix:
        """`read` turns each of the matrix's `compressed_arrays` into a tensor."""
        if isinstance(matrix, SparseMatrix):
            return matrix
        refuse_unless(matrix.ndim == 2, "a sparse array without two axes")
        data, indices, indptr = map(read, compressed_arrays(matrix))
        is_legacy = type(matrix).__name__.endswith("_matrix")
        return cls(data, indices, indptr, matrix.shape, matrix.format == "csc", is_legacy)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    def transpose(self) -> SparseMatrix:
        return dataclasses.replace(self, shape=self.shape[::-1], by_columns=not self.by_columns)

    T = property(transpose)

    def tocsr(self) -> SparseMatrix:
        return self

    tocsc = tocsr

    def toarray(self) -> Any:
        dense = as_tensor(np.zeros(self.shape, self.dtype))
        place = entry_rows(self.indices, self.indptr), self.indices
        np.add.at(dense, place[::-1] if self.by_columns else place, self.data)
        return dense

    def __matmul__(self, other: Any) -> Tensor:
        return matmul(self, other)

    dot = __matmul__

    def __rmatmul__(self, other: Any) -> Tensor:
        return matmul(other, self)

    def _scaled(self, factor: Any) -> SparseMatrix:
        refuse_unless(np.ndim(factor) == 0, "an elementwise product with a sparse matrix")
        return dataclasses.replace(self, data=self.data * factor)

    def __mul__(self, other: Any) -> Any:
        return self @ other if self.star_is_matmul and np.ndim(other) else self._scaled(other)

    def __rmul__(self, other: Any) -> Any:
        return (
            matmul(other, self) if self.star_is_matmul and np.ndim(other) else self._scaled(other)
        )

    def __truediv__(self, other: Any) -> SparseMatrix:
        return self._scaled(1 / other)

    def __neg__(self) -> SparseMatrix:
        return self._scaled(-1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TraceError(
            f"`.{name}` of a sparse matrix is not supported in a traced function, where it can "
            "only be scaled, transposed and multiplied by an array; compute that outside"
        )


def _times(matrix: SparseMatrix, dense: Tensor) -> Tensor:
    data, x = in_common([matrix.data, dense])
    have = x._type.shape
    if not have or not may_equal(have[0], matrix.shape[1]):
        raise ShapeError(f"a sparse matrix of shape {matrix.shape} is not aligned with {have}")
    x = conform(x, (matrix.shape[1], *have[1:]))
    x = reshape_to(x, (matrix.shape[1], product(have[1:]))) if x.ndim > 2 else x
    stored = matrix.shape[::-1] if matrix.by_columns else matrix.shape
    result = sparse_matmul(
        data, matrix.indices, matrix.indptr, x, shape=stored, transposed=matrix.by_columns
    )
    return reshape_to(result, (matrix.shape[0], *have[1:]))


def matmul(a: Any, b: Any) -> Any:
    is_sparse = [hasattr(x, "tocsr") for x in (a, b)]
    refuse_unless(not all(is_sparse), "a product of two sparse matrices")
    if is_sparse[1]:
        return _times(SparseMatrix.of(b).T, as_tensor(a).T).T
    refuse_unless(np.ndim(b) <= 2, "a sparse matrix times a stack of matrices")
    return _times(SparseMatrix.of(a), as_tensor(b))


SPELLINGS["scipy.sparse.matmul"] = matmul
