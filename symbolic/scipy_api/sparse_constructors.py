"""The classes of `scipy.sparse` and its functions that build matrices, on traced values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, dim_max, dim_min, may_equal
from gradsmith.symbolic.numpy_api.arguments import (
    DTypeArg,
    checked,
    in_common,
    inexact,
    refuse_unless,
)
from gradsmith.symbolic.ops.shape import arange, cast_to, conform, filled
from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.scipy_sparse import (
    SparseMatrix,
    is_sparse_matrix,
    require_same_sizes,
)
from gradsmith.symbolic.scipy_api.sparse_layouts import Compressed, Layout, Triplets, length_of
from gradsmith.symbolic.scipy_api.sparse_storage import Listing
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_dim, as_shape, as_tensor, snapshot

_DEFAULT: Any = object()


def _made(name: str, layout: Layout, listing: Listing, *examples: object, **options: Any) -> Any:
    """A matrix of the class that SciPy's function of this name gives for like arguments."""
    from scipy import sparse

    example = getattr(sparse, name)(*examples, **options)
    return SparseMatrix(layout, type(example).__name__, listing)


def as_sparse(value: Any) -> SparseMatrix:
    """A sparse matrix, from that or from a dense one."""
    if is_sparse_matrix(value):
        return SparseMatrix.of(value)
    x = np.atleast_2d(dense_operand(value))
    refuse_unless(x.ndim == 2, "a sparse array without two axes")
    return SparseMatrix(Triplets.of_dense(x), "coo_array", "nonzero")


def _example(value: Any) -> object:
    from scipy import sparse

    if is_sparse_matrix(value):
        return SparseMatrix.of(value).example()
    return sparse.coo_matrix(np.eye(2))  # like a dense block, it makes no result an array


def _shown(dim: Dim) -> Any:
    return dim if type(dim) is int else snapshot(as_tensor(dim), Form.PYTHON)


def _shape(shape: Any) -> tuple[Any, Any]:
    dims = as_shape(shape)
    refuse_unless(len(dims) == 2, "a sparse array without two axes")
    if any(type(dim) is int and dim < 0 for dim in dims):
        raise ValueError("'shape' elements cannot be negative")
    return _shown(dims[0]), _shown(dims[1])


def _enough_for(indices: Tensor) -> Any:
    """The length that SciPy infers: compiled in and guarded, where the call has only one."""
    if length_of(indices) == 0:
        raise ValueError("cannot infer dimensions from zero sized index arrays")
    length = cast_to(indices.max(), np.int64) + 1
    return followed_value(length) or np.maximum(length, 0)


def _vector(value: Any, *, of_indices: bool = False) -> Tensor:
    x = as_tensor(value)
    if x.ndim != 1:
        raise ValueError("the data and the index arrays of a sparse matrix must be 1-D")
    return cast_to(x, np.int64) if of_indices and x.dtype.kind != "i" else x


def _within(indices: Tensor, data: Tensor, length: Any) -> Tensor:
    if not may_equal(length_of(indices), length_of(data)):
        raise ValueError("all index and data arrays must have the same length")
    indices = conform(snapshot(indices), data._type.shape, ValueError)
    inside = (indices.min(initial=0) >= 0) & (indices.max(initial=-1) < length)
    return checked(indices, inside, ValueError, "an index is negative or exceeds the shape")


def _from_triplets(data: Any, places: Sequence[Any], shape: Any) -> Triplets:
    data, indices = _vector(data), [_vector(x, of_indices=True) for x in places]
    shape = _shape([*map(_enough_for, indices)] if shape is None else shape)
    rows, columns = (_within(x, data, n) for x, n in zip(indices, shape, strict=True))
    return Triplets(data, rows, columns, shape)


def _from_compressed(arrays: Sequence[Any], shape: Any, *, by_columns: bool) -> Compressed:
    data, order = _vector(arrays[0]), -1 if by_columns else 1
    indices, indptr = (_vector(x, of_indices=True) for x in arrays[1:])
    if shape is None:
        shape = (length_of(indptr) - 1, _enough_for(indices))[::order]
    major, minor = _shape(shape)[::order]
    indptr = conform(snapshot(indptr), (as_dim(major) + 1,), ValueError)
    is_valid = (indptr[0] == 0) & (np.diff(indptr) >= 0).all() & (indptr[-1] == data.shape[0])
    indptr = checked(indptr, is_valid, ValueError, "indptr must rise from 0 to the data's length")
    return Compressed(data, _within(indices, data, minor), indptr, _shape(shape), by_columns)


def _from_diagonals(diagonals: Sequence[Tensor], offsets: Sequence[int], shape: Any) -> Triplets:
    """Each diagonal starts at its first place inside the matrix."""
    if len(set(offsets)) < len(offsets):
        raise ValueError("offset array contains duplicates")
    parts = []
    for values, k in zip(diagonals, offsets, strict=True):
        at = arange(length=length_of(values))
        parts.append(Triplets(values, at - min(k, 0), at + max(k, 0), shape))
    return Triplets.joined(parts, _shape(shape))


def _offsets(offsets: Any) -> list[int]:
    return [int(k) for k in np.atleast_1d(np.asarray(offsets))]


def _from_bands(data: Any, offsets: Any, shape: Any) -> Triplets:
    """As the DIA format has them: each value stands in its column."""
    bands, offsets = np.atleast_2d(as_tensor(data)), _offsets(offsets)
    if len(bands) != len(offsets):
        raise ValueError("number of diagonals does not match the number of offsets")
    height, width = as_shape(shape)
    ends = [dim_max(dim_min(width, height + k), 0) for k in offsets]
    diagonals = [band[max(k, 0) : end] for band, k, end in zip(bands, offsets, ends, strict=True)]
    return _from_diagonals(diagonals, offsets, shape)


def _construct(
    kind: str, arg1: Any, shape: Any = None, dtype: DTypeArg = None, copy: bool = False
) -> SparseMatrix:
    format, family = kind[:3], kind[3:]
    if not isinstance(arg1, tuple):
        source = as_sparse(arg1)
        if not is_sparse_matrix(arg1):
            refuse_unless(dense_operand(arg1).ndim == 2 or family == "_matrix", f"a 1-D {kind}")
        matrix = SparseMatrix(
            source.layout, source.format + family, source.listing, source.by_columns
        )
        if shape is not None:
            require_same_sizes(matrix.layout.dims, as_shape(shape))
        copy |= format not in ("csr", "csc", "coo")  # only those three share their arrays
    elif all(not isinstance(x, list | tuple) and not np.ndim(x) for x in arg1):
        matrix = SparseMatrix(Triplets.empty(_shape(arg1), dtype or float), kind, "nonzero")
    elif format == "dia":
        matrix = SparseMatrix(_from_bands(arg1[0], arg1[1], shape), kind, "nonzero")
    elif format in ("csr", "csc") and len(arg1) == 3:
        layout = _from_compressed(arg1, shape, by_columns=format == "csc")
        matrix = SparseMatrix(layout, kind, "stored")
    elif format in ("csr", "csc", "coo") and len(arg1) == 2:
        matrix = SparseMatrix(_from_triplets(*arg1, shape), "coo" + family, "stored")
    else:
        raise TypeError(f"unrecognized {kind} constructor input")
    if dtype is not None and np.dtype(dtype) != matrix.dtype:
        cast = operator.methodcaller("astype", dtype)
        matrix = matrix._scaled(cast) if matrix.listing == "stored" else matrix.astype(dtype)
    return matrix.asformat(format, copy)


for _format, _family in itertools.product(
    ("coo", "csr", "csc", "lil", "dok", "dia"), ("matrix", "array")
):
    _kind = f"{_format}_{_family}"
    overloads(f"scipy.sparse.{_kind}")(functools.partial(_construct, _kind))


def _diags(
    name: str,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: DTypeArg = _DEFAULT,
) -> SparseMatrix:
    from scipy import sparse

    if not np.ndim(offsets):
        diagonals = [dense_operand(diagonals)]
        if diagonals[0].ndim > 1:
            raise ValueError("Different number of diagonals and offsets.")
    diagonals, offsets = [np.atleast_1d(dense_operand(x)) for x in diagonals], _offsets(offsets)
    if len(diagonals) != len(offsets):
        raise ValueError("Different number of diagonals and offsets.")
    if dtype is _DEFAULT:  # SciPy's default makes floats of integers
        dtype = np.result_type(*[inexact(x).dtype for x in diagonals])
    height, width = as_shape(shape or [length_of(diagonals[0]) + abs(offsets[0])] * 2)
    fitted = []
    for values, k in zip(in_common(diagonals, dtype), offsets, strict=True):
        length = dim_min(height + min(k, 0), width - max(k, 0))
        if type(length) is int and length < 0:
            raise ValueError(f"Offset {k} out of bounds")
        fitted.append(np.broadcast_to(values[:length], (length,)))
    kind = type(getattr(sparse, name)([1.0], format=format)).__name__
    return SparseMatrix(_from_diagonals(fitted, offsets, (height, width)), kind, "nonzero")


@overloads("scipy.sparse.spdiags")
def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: str | None = None) -> Any:
    if n is None:
        m, n = [as_tensor(data).shape[-1]] * 2 if m is None else m
    return _made("spdiags", _from_bands(data, diags, (m, n)), "nonzero", [1.0], 0, 1, 1, format)


def _eye(
    name: str, m: Any, n: Any = None, k: int = 0, dtype: DTypeArg = float, format: str | None = None
) -> SparseMatrix:
    shape = m, m if n is None else n
    ones = filled(1, as_tensor(np.zeros((), dtype))._type.with_shape([1, as_dim(shape[1])]))
    return _made(name, _from_bands(ones, k, shape), "nonzero", 1, format=format)


@overloads("scipy.sparse.identity")
def identity(n: Any, dtype: DTypeArg = float, format: str | None = None) -> SparseMatrix:
    return _eye("identity", n, dtype=dtype, format=format)


@overloads("scipy.sparse.kron")
def kron(A: Any, B: Any, format: str | None = None) -> SparseMatrix:
    a, b = as_sparse(A).layout.triplets(), as_sparse(B).layout.triplets()
    rows, columns = (
        (outer[:, None] * length + inner).reshape(-1)
        for outer, inner, length in zip(a.places, b.places, b.shape, strict=True)
    )
    shape = _shape([x * y for x, y in zip(a.dims, b.dims, strict=True)])
    layout = Triplets(np.outer(a.data, b.data).reshape(-1), rows, columns, shape)
    return _made("kron", layout, "nonzero", _example(A), _example(B), format=format or "coo")


@overloads("scipy.sparse.kronsum")
def kronsum(A: Any, B: Any, format: str | None = None) -> SparseMatrix:
    a, b = as_sparse(A), as_sparse(B)
    dtype = np.result_type(a.dtype, b.dtype)
    total = kron(identity(b.shape[0], dtype), a) + kron(b, identity(a.shape[0], dtype))
    return _made("kronsum", total.layout, "nonzero", _example(A), _example(B), format=format)


def _assembled(blocks: Sequence[Sequence[Any]], dtype: DTypeArg) -> tuple[Layout, Listing]:
    if not all(isinstance(row, list | tuple) and len(row) == len(blocks[0]) for row in blocks):
        raise ValueError("blocks must be 2-D")
    given = {
        (i, j): as_sparse(block)
        for i, row in enumerate(blocks)
        for j, block in enumerate(row)
        if block is not None
    }
    starts = []
    for axis, count in enumerate((len(blocks), len(blocks[0]))):
        lengths: dict[int, Dim] = {}
        for place, block in given.items():
            own = block.layout.dims[axis]
            require_same_sizes((own,), (lengths.setdefault(place[axis], own),))
        starts.append([0, *itertools.accumulate(lengths.get(i, 0) for i in range(count))])
    parts = [
        block.layout.triplets().shifted(starts[0][i], starts[1][j])
        for (i, j), block in given.items()
    ]
    layout = Triplets.joined(parts, _shape([starts[0][-1], starts[1][-1]]))
    if dtype is not None and np.dtype(dtype) != layout.dtype:
        layout = layout.coalesced().mapped(operator.methodcaller("astype", dtype))
    keeps_zeros = all(block.zeros_kept == "summed" for block in given.values())
    return layout, "summed" if keeps_zeros else "nonzero"


def _bmat(name: str, blocks: Any, format: str | None = None, dtype: DTypeArg = None) -> Any:
    layout, listing = _assembled(blocks, dtype)
    examples = [[x if x is None else _example(x) for x in row] for row in blocks]
    return _made(name, layout, listing, examples, format=format)


def _stack(name: str, blocks: Any, format: str | None = None, dtype: DTypeArg = None) -> Any:
    blocks = list(blocks)
    grid = [blocks] if name == "hstack" else [[block] for block in blocks]
    if name == "block_diag":
        grid = [[x if i == j else None for j in range(len(blocks))] for i, x in enumerate(blocks)]
    return _made(name, *_assembled(grid, dtype), list(map(_example, blocks)), format=format)


def _block_diag(mats: Any, format: str | None = None, dtype: DTypeArg = None) -> Any:
    return _stack("block_diag", mats, format, dtype)


def _triangle(name: str, A: Any, k: int = 0, format: str | None = None) -> SparseMatrix:
    entries = as_sparse(A).layout.triplets()
    above = entries.places[1] - entries.places[0]
    layout = entries.kept(above <= k if name == "tril" else above >= k)
    return _made(name, layout, "nonzero", _example(A), format=format)


@overloads("scipy.sparse.find")
def find(A: Any) -> tuple[Tensor, Tensor, Tensor]:
    listed = SparseMatrix(as_sparse(A).layout, "coo_array", "nonzero")
    return listed.row, listed.col, listed.data.copy()


overloads("scipy.sparse.block_diag")(_block_diag)
for _function, _names in (
    (_diags, "diags diags_array"),
    (_eye, "eye eye_array"),
    (_bmat, "bmat block_array"),
    (_stack, "hstack vstack"),
    (_triangle, "tril triu"),
):
    for _name in _names.split():
        overloads(f"scipy.sparse.{_name}")(functools.partial(_function, _name))
