"""`spsolve`, `splu` and their kin, and `norm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.numpy_api.arguments import checked, refuse_unless
from gradsmith.symbolic.ops.shape import arange, cast_to, filled, stop_gradient
from gradsmith.symbolic.ops.sparse_solving import Settings
from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.scipy_sparse import (
    SparseMatrix,
    is_sparse_matrix,
    require_same_sizes,
)
from gradsmith.symbolic.scipy_api.sparse_constructors import as_sparse
from gradsmith.symbolic.scipy_api.sparse_factors import TRIANGULAR, Factors, solution
from gradsmith.symbolic.scipy_api.sparse_layouts import Triplets
from gradsmith.symbolic.tracer.registry import Overload, overloads
from gradsmith.symbolic.tracer.tensor import Tensor


def _overload(function: Overload) -> Overload:
    return overloads(f"scipy.sparse.linalg.{function.__name__}")(function)


def square_entries(matrix: Any) -> Triplets:
    """The entries that it has now, as floats."""
    entries = as_sparse(matrix).layout.triplets()
    if not may_equal(*entries.dims):
        raise ValueError(f"matrix must be square (has shape {entries.shape})")
    require_same_sizes(entries.dims[:1], entries.dims[1:])
    return entries.mapped(lambda data: cast_to(data, np.result_type(data.dtype, np.float32)))


def _settings(keywords: Mapping[str, Any]) -> Settings:
    def fixed(value: Any) -> object:
        if isinstance(value, Tensor):
            return value._concrete("an option of SuperLU", "write it in the function").item()
        return _settings(value) if isinstance(value, Mapping) else value

    return tuple((key, fixed(x)) for key, x in sorted(keywords.items()) if x is not None)


def _in_wider_dtype(b: Any, entries: Triplets) -> Tensor:
    b = SparseMatrix.of(b).toarray() if is_sparse_matrix(b) else dense_operand(b)
    return cast_to(b, np.result_type(entries.dtype, b.dtype))


@_overload
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    entries = square_entries(A)
    settings = _settings({"permc_spec": permc_spec})
    x = solution(entries, _in_wider_dtype(b, entries), "spsolve", settings)
    if x._type.shape[1:] == (1,):
        return x[:, 0].copy()
    if not is_sparse_matrix(b):
        return x
    family = SparseMatrix.of(b).kind[3:]
    format = "csr" if getattr(A, "format", None) == "csr" else "csc"
    return SparseMatrix(Triplets.of_dense(x), format + family, "nonzero")


@_overload
def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Tensor:
    entries = square_entries(A)
    rows, columns = entries.places
    depth = rows - columns if lower else columns - rows
    # What SciPy makes of entries in the other triangle differs between its versions.
    outside = entries.kept(depth < 0).data
    data = checked(entries.data, outside == 0, np.linalg.LinAlgError, "A is not triangular")
    entries = Triplets(data, rows, columns, entries.shape).kept(depth >= int(unit_diagonal))
    if unit_diagonal:
        at = arange(length=entries.dims[0])
        ones = Triplets(filled(1, at._type.with_dtype(entries.dtype)), at, at, entries.shape)
        entries = Triplets.joined([entries, ones], entries.shape)
    entries = _regular(entries, "splu", TRIANGULAR, np.linalg.LinAlgError, "A is singular")
    return solution(entries, _in_wider_dtype(b, entries), "splu", TRIANGULAR)


def _regular(
    entries: Triplets, routine: str, settings: Settings, error: type[Exception], message: str
) -> Triplets:
    """The same entries, or the error. Later solves share the factors that this test makes."""
    zeros = filled(0, entries.data._type.with_shape(entries.dims[:1]))
    probe = solution(entries.mapped(stop_gradient), zeros, routine, settings)
    return entries.mapped(lambda data: checked(data, probe == 0, error, message))


def _factors(routine: str, matrix: Any, keywords: Mapping[str, Any]) -> Factors:
    settings, message = _settings(keywords), "Factor is exactly singular"
    entries = _regular(square_entries(matrix), routine, settings, RuntimeError, message)
    return Factors((entries,), routine, settings)


@_overload
def splu(A: Any, permc_spec: str | None = None, **options: Any) -> Factors:
    return _factors("splu", A, {"permc_spec": permc_spec, **options})


@_overload
def spilu(
    A: Any, drop_tol: float | None = None, fill_factor: float | None = None, **options: Any
) -> Factors:
    return _factors("spilu", A, {"drop_tol": drop_tol, "fill_factor": fill_factor, **options})


@_overload
def factorized(A: Any) -> Callable[..., Tensor]:
    return splu(A).solve


@_overload
def norm(x: Any, ord: Any = None, axis: int | None = None) -> Tensor:
    matrix = SparseMatrix.of(x)
    if axis is None and ord in (None, "fro", "f"):
        return np.linalg.norm(matrix.layout.triplets().coalesced().data)
    refuse_unless(axis is None and ord in (1, -1, np.inf, -np.inf), "this norm of a sparse matrix")
    sums = dense_operand(abs(matrix).sum(0 if abs(ord) == 1 else 1))
    return sums.max() if ord > 0 else sums.min()
