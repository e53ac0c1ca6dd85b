"""Direct solves with a traced sparse matrix, and the stand-in for SciPy's `SuperLU`."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.numpy_api.arguments import in_common
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.ops.sparse_solving import Settings, sparse_solve
from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.scipy_api.sparse_layouts import Triplets
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

# With these, SuperLU takes a triangular matrix as it is.
TRIANGULAR: Settings = (("diag_pivot_thresh", 0.0), ("permc_spec", "NATURAL"))


def solution(
    matrix: Triplets, b: Tensor, routine: str, settings: Settings, *, transposed: bool = False
) -> Tensor:
    """For a square matrix, in the dtype of `b`."""
    if b.ndim not in (1, 2) or not may_equal(b._type.shape[0], matrix.dims[0]):
        raise ValueError(f"matrix - rhs dimension mismatch ({matrix.shape} - {b.shape})")
    b = conform(b, (matrix.dims[0], *b._type.shape[1:]))
    attrs = {"routine": routine, "settings": settings, "transposed": transposed}
    return sparse_solve(cast_to(matrix.data, b.dtype), *matrix.places, b, **attrs)


@dataclasses.dataclass(frozen=True, eq=False)
class Factors(StandIn):
    """The factorisation of a product of matrices, whose rows and columns may be reordered."""

    matrices: tuple[Triplets, ...]
    routine: str
    settings: Settings

    @classmethod
    def of(cls, superlu: Any) -> Factors:
        """A real `SuperLU`, which never changes, as its two triangles."""
        both = tuple(SparseMatrix.of(x.tocoo()).layout.triplets() for x in (superlu.L, superlu.U))
        return _Reordered(both, "splu", TRIANGULAR, superlu.perm_r, superlu.perm_c)

    @property
    def real_type(self) -> type:
        from scipy.sparse.linalg import SuperLU

        return SuperLU

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.matrices[0].shape

    def _solved(self, x: Tensor, *, transposed: bool) -> Tensor:
        for matrix in self.matrices[:: -1 if transposed else 1]:
            x = solution(matrix, x, self.routine, self.settings, transposed=transposed)
        return x

    def solve(self, rhs: Operand, trans: str = "N") -> Tensor:
        if trans not in ("N", "T", "H"):
            raise ValueError("trans must be N, T, or H")
        (b,) = in_common([dense_operand(rhs)], self.matrices[0].dtype, "safe")
        if trans == "H":
            return conjugated(self._solved(conjugated(b), transposed=True))
        return self._solved(b, transposed=trans == "T")

    def __getattr__(self, name: str) -> Any:
        if name not in ("L", "U", "perm_r", "perm_c", "nnz"):
            raise AttributeError(name)
        raise TraceError(
            f"`.{name}` of the factors of a traced sparse matrix is not supported, since the "
            "values decide where their entries lie; only .solve is"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Reordered(Factors):
    row_order: np.ndarray
    column_order: np.ndarray

    def _solved(self, x: Tensor, *, transposed: bool) -> Tensor:
        before, after = (self.row_order, self.column_order)[:: -1 if transposed else 1]
        x = conform(x, (len(before), *x._type.shape[1:]))[as_tensor(np.argsort(before))]
        return super()._solved(x, transposed=transposed)[as_tensor(after)]
