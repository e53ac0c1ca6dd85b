"""Solves with a sparse matrix: a composite that lowers to one shared factorisation.

A matrix is three vectors (data, rows, columns), and entries at the same place add up. A right-hand
side is a vector or a matrix of the data's dtype.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, TensorType, TupleType
from gradsmith.symbolic.ops.solving import Lowered, like_last

# The keywords of `splu` or `spilu` as pairs; "options" is pairs too.
Settings = tuple[tuple[str, Any], ...]


def superlu_factors(
    data: Array, rows: Array, columns: Array, *, size: Dim, routine: str, settings: Settings
) -> tuple[Array]:
    """SciPy's `SuperLU` object as the only element of an array; None for a singular matrix."""
    import scipy.sparse.linalg

    matrix = scipy.sparse.csc_array((data, (rows, columns)), (size, size))
    matrix.eliminate_zeros()
    keywords = {key: dict(value) if key == "options" else value for key, value in settings}
    factorise = scipy.sparse.linalg.spilu if routine == "spilu" else scipy.sparse.linalg.splu
    try:
        return (np.array([factorise(matrix, **keywords)], object),)
    except RuntimeError as error:
        if "singular" not in str(error) and "failed to factorize" not in str(error):
            raise
    return (np.array([None], object),)


def superlu_solution(factors: Array, b: Array, *, transposed: bool, warns: bool) -> Array:
    """NaN for a singular matrix."""
    if factors[0] is not None:
        return factors[0].solve(b, "T" if transposed else "N") if b.size else b.copy()
    if warns:
        import warnings

        import scipy.sparse.linalg

        warnings.warn("Matrix is exactly singular", scipy.sparse.linalg.MatrixRankWarning, 2)
    return np.full(b.shape, np.nan, b.dtype)


def _solution(*operands: Array, transposed: bool, routine: str, settings: Settings) -> Array:
    *matrix, b = operands
    (factors,) = superlu_factors(*matrix, size=len(b), routine=routine, settings=settings)
    return superlu_solution(factors, b, transposed=transposed, warns=False)


def _factors_type(*_: TensorType, **__: object) -> TupleType:
    return TupleType((TensorType((1,), np.dtype(object)),))  # no pass takes a tuple for a literal


# Takes (data, rows, columns, b). `routine` names the SciPy call that it stands for: "spsolve",
# which warns of a singular matrix, "splu" or "spilu".
sparse_solve = Op("sparse_solve", like_last, reference=_solution)
sparse_factorise = Lowered("sparse_factorise", _factors_type, superlu_factors)
sparse_factored_solve = Lowered("sparse_factored_solve", like_last, superlu_solution)
