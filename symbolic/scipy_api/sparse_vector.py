"""One row or column of a traced sparse array."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.sparse_storage import untraced_attribute
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

if TYPE_CHECKING:
    from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix


@dataclasses.dataclass(frozen=True, eq=False)
class SparseVector(StandIn):
    """A sparse array of one axis."""

    row: SparseMatrix
    ndim = 1

    @property
    def real_type(self) -> type:
        return self.row.real_type

    def in_library(self) -> Any:
        return self.row.in_library().reshape(-1)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.row.shape[1:]

    def toarray(self) -> Tensor:
        return self.row.toarray()[0]

    todense = toarray

    def sum(self) -> Tensor:
        return self.row.sum()

    def __matmul__(self, other: Operand) -> Tensor:
        return self.row.times(dense_operand(other))[0]

    dot = __matmul__

    def __mul__(self, other: Operand) -> SparseVector:
        return SparseVector(self.row.multiply(other))

    __rmul__ = __mul__

    def __getattr__(self, name: str) -> Any:
        return untraced_attribute(self, name)
