"""The product of a sparse matrix, held as its three CSR arrays, with a dense array."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, TensorType


def _multiplied(*operands: TensorType, shape: Shape, transposed: bool) -> TensorType:
    return operands[-1].with_shape((shape[transposed], *operands[-1].shape[1:]))


def sparse_product(
    data: Array, indices: Array, indptr: Array, x: Array, *, shape: Shape, transposed: bool
) -> Array:
    import scipy.sparse

    if transposed:
        return scipy.sparse.csc_array((data, indices, indptr), shape[::-1]) @ x
    return scipy.sparse.csr_array((data, indices, indptr), shape) @ x


def rows_of_entries(indices: Array, indptr: Array) -> Array:
    return np.searchsorted(indptr, np.arange(len(indices)), "right") - 1


# Takes (data, indices, indptr, x), where `x` is a vector or a matrix of the data's dtype.
sparse_matmul = Op("sparse_matmul", _multiplied, sparse_product)
entry_rows = Op("entry_rows", lambda indices, indptr: indices.with_dtype(np.int64), rows_of_entries)
