"""Diagonals and triangles of matrices, and the arrays and indices that mark them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, dim_max, dim_min
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api import creation
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, writable
from gradsmith.symbolic.numpy_api.axes import flattened, some_axes
from gradsmith.symbolic.numpy_api.creation import holds_numbers, laid_out, sizes
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.indexing import OPERAND, Span, along, assign_out_, whole
from gradsmith.symbolic.ops.sequences import padded
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.tracer.views import ReadOnlyView, view_of


class DiagonalView(NamedTuple):
    """The diagonal of the last two axes, open to writes as the one that `einsum` gives."""

    permutes: bool = True

    def read(self, base: Tensor) -> Tensor:
        return ops.diagonal(base)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        steps = ops.arange(length=base._type.shape[-1])
        key = (*whole(base._type.shape[:-2]), OPERAND, OPERAND)
        return assign_out_(base, value, steps, steps, key=key)

    def lay_out(self, base: np.ndarray) -> np.ndarray:
        return np.diagonal(base, 0, -2, -1)


def _diagonal_of(a: Tensor, offset: int, axes: tuple[int, ...]) -> Tensor:
    a = ops.permute(a, (*ops.without(range(a.ndim), axes), *axes))
    starts = max(-offset, 0), max(offset, 0)
    rows, columns = a._type.shape[-2:]
    length = dim_max(dim_min(rows - starts[0], columns - starts[1]), 0)
    for axis, start in enumerate(starts, a.ndim - 2):
        a = along(a, axis, Span(start if length != 0 else 0, length))
    return ops.diagonal(a)


@may_alias("diagonal", method="diagonal")
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    if a.ndim < 2:
        raise ShapeError("diag requires an array of at least two dimensions")
    offset, axes = operator.index(offset), some_axes((axis1, axis2), a.ndim)
    return view_of(a, ReadOnlyView(lambda base: _diagonal_of(base, offset, axes)))


@computes("trace", method="trace")
def trace(
    a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeArg = None
) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@computes("diagflat")
def diagflat(v: Tensor, k: int = 0) -> Tensor:
    k = operator.index(k)
    above, below = max(k, 0), max(-k, 0)
    return padded(padded(ops.embed_diagonal(flattened(v)), 0, below, above), 1, above, below)


@may_alias("diag")
def diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim not in (1, 2):
        raise ShapeError("Input must be 1- or 2-d.")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@may_alias("fill_diagonal")
def fill_diagonal(a: Tensor | np.ndarray, val: Tensor) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError("array must be 2-d, or have more dimensions of equal length")
    a = writable(a)
    length = dim_min(*a._type.shape[:2])
    values = flattened(val) if val.ndim else val
    if values._type.shape not in ((), (1,), (length,)):
        values = np.resize(values, length)
    a[(ops.arange(length=length),) * a.ndim] = values


def band(compare: Callable[..., Tensor], rows: Dim, columns: Dim, k: int | Tensor) -> Tensor:
    """Whether `compare(row + k, column)` holds, for each element of a matrix."""
    row = ops.arange(length=rows)
    row = row if type(k) is int and k == 0 else row + k
    return compare(ops.reshape_to(row, (rows, 1)), ops.arange(length=columns))


def _triangle(compare: Callable[..., Tensor], m: Tensor, k: int | Tensor) -> Tensor:
    if not m.ndim:
        raise ShapeError("a triangle needs an array of at least one dimension")
    rows, columns = (m._type.shape * 2)[-2:]
    return elementwise.where(band(compare, rows, columns, k), m, np.zeros((), m.dtype))


@computes("tril")
def tril(m: Tensor, k: int | Tensor = 0) -> Tensor:
    return _triangle(elementwise.greater_equal, m, k)


@computes("triu")
def triu(m: Tensor, k: int | Tensor = 0) -> Tensor:
    return _triangle(elementwise.less_equal, m, k)


def _banded(
    compare: Callable[..., Tensor],
    rows: Dim | Tensor,
    columns: Dim | Tensor,
    k: int | Tensor,
    dtype: DTypeLike,
) -> Tensor:
    rows, columns = sizes((rows, rows if columns is None else columns))
    return ops.cast_to(band(compare, rows, columns, k), np.dtype(dtype))


@may_alias("eye")
def eye(
    N: Dim | Tensor,
    M: Dim | Tensor | None = None,
    k: int | Tensor = 0,
    dtype: DTypeLike = float,
    order: str = "C",
) -> Tensor | np.ndarray:
    if not holds_numbers(dtype):
        return np.eye(N, M, k, dtype)
    return laid_out(_banded(elementwise.equal, N, M, k, dtype), order)


@may_alias("identity")
def identity(n: Dim | Tensor, dtype: DTypeArg = None) -> Tensor | np.ndarray:
    return eye(n, dtype=dtype)


@may_alias("tri")
def tri(
    N: Dim | Tensor, M: Dim | Tensor | None = None, k: int | Tensor = 0, dtype: DTypeLike = float
) -> Tensor | np.ndarray:
    if not holds_numbers(dtype):
        return np.tri(N, M, k, dtype)
    return _banded(elementwise.greater_equal, N, M, k, dtype)


@computes("diag_indices")
def diag_indices(n: Dim | Tensor, ndim: int = 2) -> tuple[Tensor, ...]:
    return tuple(creation.arange(n) for _ in range(ndim))


@computes("diag_indices_from")
def diag_indices_from(arr: Tensor) -> tuple[Tensor, ...]:
    if arr.ndim < 2 or len(set(arr._type.shape)) > 1:
        raise ShapeError("the array must have two or more dimensions, all of equal length")
    return tuple(ops.arange(length=length) for length in arr._type.shape)


def _triangle_indices(name: str, *, upper: bool) -> None:
    @computes(f"{name}_indices")
    def indices(
        n: Dim | Tensor, k: int | Tensor = 0, m: Dim | Tensor | None = None
    ) -> tuple[Tensor, ...]:
        mask = ~tri(n, m, k - 1, bool) if upper else tri(n, m, k, bool)
        return mask.nonzero()

    @computes(f"{name}_indices_from")
    def indices_from(arr: Tensor, k: int | Tensor = 0) -> tuple[Tensor, ...]:
        if arr.ndim != 2:
            raise ShapeError("input array must be 2-d")
        return indices(arr.shape[0], k, arr.shape[1])


_triangle_indices("tril", upper=False)
_triangle_indices("triu", upper=True)
