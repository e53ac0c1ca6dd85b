"""SciPy's sparse matrices with traced entries: their operators and methods."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import dim_max, dim_min, may_equal, product
from gradsmith.symbolic.ir.types import DTypeLike, Function
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, as_array, refuse_unless
from gradsmith.symbolic.numpy_api.axes import one_axis
from gradsmith.symbolic.ops.shape import arange, conform, reshape_to
from gradsmith.symbolic.ops.sparse import matches
from gradsmith.symbolic.scipy_api.numpy_matrix import DenseMatrix, as_matrix, dense_operand
from gradsmith.symbolic.scipy_api.sparse_layouts import (
    Change,
    Layout,
    Product,
    Sum,
    Triplets,
    sums_at,
)
from gradsmith.symbolic.scipy_api.sparse_storage import Listing, StoredMatrix, untraced_attribute
from gradsmith.symbolic.scipy_api.sparse_subscripts import Selection
from gradsmith.symbolic.scipy_api.sparse_vector import SparseVector
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.size_checks import require_equal_sizes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

_FORMATS = ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")
# SciPy has these as methods, since they keep a zero.
_ENTRYWISE = (
    "sqrt", "sin", "tan", "sinh", "tanh", "arcsin", "arctan", "arcsinh", "arctanh", "expm1",
    "log1p", "sign", "floor", "ceil", "rint", "trunc", "deg2rad", "rad2deg",
)  # fmt: skip


def is_sparse_matrix(value: object) -> bool:
    """Whether it is one of SciPy's matrices, traced or not."""
    return hasattr(type(value), "tocsr")


def require_same_sizes(have: tuple[Any, ...], wanted: tuple[Any, ...]) -> None:
    message = "inconsistent shapes of sparse matrices: {} and {}"
    if not all(map(may_equal, have, wanted)):
        raise ShapeError(message.format(have, wanted))
    require_equal_sizes(have, wanted, message, ShapeError)


def _of_class(example: object, layout: Layout, listing: Listing) -> SparseMatrix:
    return SparseMatrix(layout, type(example).__name__, listing)


@dataclasses.dataclass(eq=False)
class SparseMatrix(StoredMatrix):
    """Stands for a SciPy sparse matrix whose arrays are traced."""

    ndim = 2

    def _with(self, layout: Layout, listing: Listing | None = None) -> SparseMatrix:
        return SparseMatrix(layout, self.kind, listing or self.listing, self.by_columns)

    def _dense(self, x: Tensor) -> Any:
        return as_matrix(x) if self.star_is_matmul else x

    def __getattr__(self, name: str) -> Any:
        if name in _ENTRYWISE:
            return functools.partial(self._entrywise, getattr(np, name))
        return untraced_attribute(self, name)

    def __len__(self) -> int:
        raise TypeError("sparse array length is ambiguous; use getnnz() or shape[0]")

    def __bool__(self) -> bool:
        raise ValueError("The truth value of a sparse matrix is ambiguous.")

    # ---- conversions

    def copy(self) -> SparseMatrix:
        return self._with(self.layout.copy())

    def __deepcopy__(self, memo: object) -> SparseMatrix:
        return self.copy()

    def asformat(self, format: str | None, copy: bool = False) -> SparseMatrix:
        if format is None or format == self.format:
            return self.copy() if copy else self
        if format not in _FORMATS:
            raise ValueError(f"Format {format} is unknown.")
        kind = format + self.kind[3:]
        if format == "coo" and self.listing == "stored":
            return SparseMatrix(self.layout.triplets().copy(), kind, "stored")
        listing = self.zeros_kept if format in ("csr", "csc", "coo") else "nonzero"
        return SparseMatrix(self.layout.copy(), kind, listing, self.by_columns)

    tocsr, tocsc, tocoo, tolil, todok, todia = (
        functools.partialmethod(method, format)
        for method, format in zip([asformat] * 6, _FORMATS, strict=False)
    )

    def toarray(self, order: str | None = None) -> Tensor:
        return self.layout.triplets().dense()

    def todense(self, order: str | None = None) -> Any:
        return self._dense(self.toarray())

    def astype(self, dtype: DTypeLike, casting: str = "unsafe", copy: bool = True) -> SparseMatrix:
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        entries = self.layout.triplets()
        # SciPy casts the duplicates that it stores before it adds them up.
        entries = entries if self.listing == "stored" else entries.coalesced()
        layout = entries.mapped(lambda data: data.astype(dtype, casting=casting))
        return self._with(
            layout.coalesced() if self.listing == "stored" else layout, self.zeros_kept
        )

    def transpose(self, axes: object = None, copy: bool = False) -> SparseMatrix:
        refuse_unless(axes in (None, (1, 0)), "a sparse transpose with axes")
        is_shared = self.format in ("csr", "csc", "coo") and not copy
        layout = (self.layout if is_shared else self.layout.copy()).transposed()
        return SparseMatrix(
            layout, type(self.example().T).__name__, self.listing, not self.by_columns
        )

    T = property(transpose)

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> SparseMatrix:
        entries = self.layout.triplets().copy()
        new = np.broadcast_to(as_tensor(False), self.shape).reshape(*shape).shape
        refuse_unless(len(new) == 2 and order == "C", "this reshape of a sparse matrix")
        layout = Triplets(entries.data, entries.keys // new[1], entries.keys % new[1], new)
        return _of_class(self.example().reshape(1, 4), layout, self.zeros_kept)

    # ---- changes that leave the values as they are

    def _tidied(self, listing: Listing) -> None:
        if self.listing != listing and self.listing != "nonzero":
            self._require_changeable()
            self.layout, self.listing = self.layout.copy(), listing

    def sum_duplicates(self) -> None:
        self._tidied(self.zeros_kept)

    def eliminate_zeros(self) -> None:
        self._tidied("nonzero")

    sort_indices = sum_duplicates

    def getnnz(self) -> Any:
        return self.nnz

    def nonzero(self) -> tuple[Tensor, Tensor]:
        listed = self.tocoo()
        return listed.row[listed.data != 0], listed.col[listed.data != 0]

    def count_nonzero(self) -> Tensor:
        return np.count_nonzero(self.layout.triplets().coalesced().data)

    # ---- arithmetic

    def _entrywise(self, change: Change) -> SparseMatrix:
        """For a function that keeps zeros. It must see each place once."""
        layout = self.layout.triplets().coalesced().mapped(change)
        return self._with(layout, self.zeros_kept)

    def _scaled(self, scale: Change) -> SparseMatrix:
        return self._with(self.layout.scaled(scale))

    def __neg__(self) -> SparseMatrix:
        return self._scaled(operator.neg)

    def __abs__(self) -> SparseMatrix:
        return self._entrywise(abs)

    def _part(self, take: Change) -> SparseMatrix:
        """For a function that is linear over the reals."""
        if self.listing == "stored":
            return self._scaled(take)
        return self._with(self.layout.triplets().mapped(take), self.zeros_kept)

    def conjugate(self, copy: bool = True) -> SparseMatrix:
        return self._part(np.conjugate) if self.dtype.kind == "c" else self.asformat(None, copy)

    conj = conjugate
    real = property(lambda self: self._part(np.real))
    imag = property(lambda self: self._part(np.imag))

    def getH(self) -> SparseMatrix:
        return self.conjugate().T

    def power(self, n: Operand) -> SparseMatrix:
        n = as_tensor(n)
        if n.ndim or (n._node.is_constant and n == 0):
            raise NotImplementedError("the power of sparse entries must be a scalar other than 0")
        return self._entrywise(lambda data: _unless_zero(data, n))

    def __pow__(self, n: Any) -> SparseMatrix:
        if not self.star_is_matmul:
            return self.power(n)
        refuse_unless(operator.index(n) > 0, "a power of a sparse matrix that is not positive")
        return functools.reduce(operator.matmul, [self.copy()] * n)

    def __add__(self, other: Any) -> Any:
        if is_sparse_matrix(other):
            other = SparseMatrix.of(other)
            require_same_sizes(self.layout.dims, other.layout.dims)
            layout = Sum.of(self.layout.copy(), other.layout.copy())
            return _of_class(self.example() + other.example(), layout, "nonzero")
        x = dense_operand(other)
        if x.ndim:
            total = self.toarray() + np.broadcast_to(x, self.shape)
            return as_matrix(total) if isinstance(other, DenseMatrix) else self._dense(total)
        if not (x._node.is_constant and x == 0):
            raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
        return self.copy()

    def __radd__(self, other: Any) -> Any:
        return SparseMatrix.of(other) + self if is_sparse_matrix(other) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)

    def __iadd__(self, other: Any) -> Any:
        if self.format != "lil":
            return NotImplemented
        self[:, :] = self + other
        return self

    def __isub__(self, other: Any) -> Any:
        return self.__iadd__(-other)

    def multiply(self, other: Any) -> SparseMatrix:
        if not is_sparse_matrix(other):
            x = dense_operand(other)
            if not x.ndim:
                return self._scaled(lambda data: data * x)
            entries = self.layout.triplets()
            factors = np.broadcast_to(x, self.shape)[entries.places]
            if self.zeros_kept == "nonzero":  # SciPy has no entry there to meet an infinity
                factors = np.where((entries.data == 0) & ~np.isfinite(factors), 0, factors)
            layout = entries.mapped(lambda data: data * factors)
            return _of_class(self.example().multiply(np.eye(2)), layout, self.zeros_kept)
        other = SparseMatrix.of(other)
        refuse_unless(
            all(map(may_equal, self.layout.dims, other.layout.dims)),
            "broadcasting one sparse matrix against another",
        )
        require_same_sizes(self.layout.dims, other.layout.dims)
        left, right = self.layout.triplets(), other.layout.triplets().coalesced()
        i, j = matches(left.keys, right.keys, product(left.dims))
        layout = left.picked(i).mapped(lambda data: data * right.data[j])
        return _of_class(self.example().multiply(other.example()), layout, "nonzero")

    def _is_product(self, other: Any) -> bool:
        is_scalar = not is_sparse_matrix(other) and not dense_operand(other).ndim
        return self.star_is_matmul and not is_scalar

    def __mul__(self, other: Any) -> Any:
        return matmul(self, other) if self._is_product(other) else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if is_sparse_matrix(other):
            return SparseMatrix.of(other) * self
        return matmul(other, self) if self._is_product(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> SparseMatrix:
        refuse_unless(not is_sparse_matrix(other), "a quotient of two sparse matrices")
        x = dense_operand(other)
        dtype = self.dtype if x.ndim else (self.example() / 2).dtype  # SciPy widens for a scalar
        return self.astype(dtype, copy=False).multiply(1.0 / x)

    def _scaled_in_place(self, operate: Function, other: Any) -> Any:
        if is_sparse_matrix(other) or dense_operand(other).ndim:
            return NotImplemented

        def scale(data: Tensor) -> Tensor:
            return operate(data.astype(self.dtype), other)

        if self.listing == "stored":
            self._require_changeable()
            operate(self.data, other)
        else:
            self._change(lambda layout: layout.triplets().mapped(scale), self.zeros_kept)
        return self

    __imul__ = functools.partialmethod(_scaled_in_place, operator.imul)
    __itruediv__ = functools.partialmethod(_scaled_in_place, operator.itruediv)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def dot(self, other: Any) -> Any:
        is_scalar = not is_sparse_matrix(other) and not dense_operand(other).ndim
        return self.multiply(other) if is_scalar else matmul(self, other)

    def times(self, dense: Tensor) -> Tensor:
        (rows, columns), have = self.layout.dims, dense._type.shape
        if not have or not may_equal(have[0], columns):
            raise ShapeError(f"a sparse matrix of shape {self.shape} is not aligned with {have}")
        x = conform(as_array(dense), (columns, *have[1:]))
        x = reshape_to(x, (columns, product(have[1:]))) if x.ndim > 2 else x
        return reshape_to(self.layout.times(x), (rows, *have[1:]))

    def _compared(self, name: str, other: Any) -> Any:
        known = self.known()
        refuse_unless(known is not None, "a comparison of a sparse matrix")
        return getattr(operator, name)(known, other)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        functools.partialmethod(method, name)
        for method, name in zip([_compared] * 6, ("eq", "ne", "lt", "le", "gt", "ge"), strict=True)
    )
    __hash__ = object.__hash__

    # ---- reductions

    def sum(self, axis: int | None = None, dtype: DTypeArg = None) -> Any:
        entries = self.layout.triplets()
        data = entries.data.astype(dtype or np.zeros(0, self.dtype).sum().dtype)
        if axis is None:
            return data.sum()
        kept = 1 - one_axis(axis, 2)
        total = sums_at(data, entries.places[kept], entries.dims[kept])
        return self._dense(total[:, None] if self.star_is_matmul and not kept else total)

    def mean(self, axis: int | None = None, dtype: DTypeArg = None) -> Any:
        count = self.shape[0] * self.shape[1] if axis is None else self.shape[axis]
        mean = self.sum(axis) / count
        return mean if dtype is None else mean.astype(dtype)

    def _diagonal_length(self, k: int) -> Any:
        rows, columns = self.layout.dims
        return dim_max(dim_min(rows + min(k, 0), columns - max(k, 0)), 0)

    def diagonal(self, k: int = 0) -> Tensor:
        entries, length = self.layout.triplets(), self._diagonal_length(k)
        rows, columns = entries.places
        at = np.where(columns - rows == k, np.minimum(rows, columns), as_tensor(length))
        return sums_at(entries.data, at, length + 1)[:-1].copy()  # the last has all other entries

    def trace(self, offset: int = 0) -> Tensor:
        return self.diagonal(offset).sum()

    # ---- subscripts

    def __getitem__(self, key: object) -> Any:
        selection = Selection.of(self.layout, key)
        example = self.example()[selection.example_key()]
        if np.isscalar(example):
            return selection.element()
        if selection.is_block:
            entries = selection.block()
        elif is_sparse_matrix(example):
            entries = Triplets.of_dense(np.atleast_2d(selection.elements()))
        else:
            return self._dense(selection.elements())
        if example.ndim == 1:
            is_row = isinstance(selection.key[1], slice) or np.ndim(selection.key[1])
            return SparseVector(
                _of_class(example, entries if is_row else entries.transposed(), "nonzero")
            )
        return _of_class(example, entries, self.zeros_kept if selection.is_block else "nonzero")

    def __setitem__(self, key: object, value: Any) -> None:
        if not hasattr(self.real_type, "__setitem__"):
            raise TypeError(f"{self.kind!r} object does not support item assignment")
        self._write(key, value.row if isinstance(value, SparseVector) else value)

    def _write(self, key: object, value: Any) -> None:
        is_sparse = is_sparse_matrix(value)
        new = (
            SparseMatrix.of(value).layout.triplets().copy()
            if is_sparse
            else dense_operand(value).copy()
        )
        self._change(lambda layout: Selection.of(layout, key).written(new))

    def setdiag(self, values: Operand, k: int = 0) -> None:
        values, length = as_tensor(values), self._diagonal_length(k)
        if values.ndim:
            length = dim_min(length, values._type.shape[0])
            values = values[:length]
        at = arange(length=length)
        self._write((at - min(k, 0), at + max(k, 0)), values)

    def getrow(self, i: Any) -> SparseMatrix:
        return self.tocsr()[[i], :]

    def getcol(self, j: Any) -> SparseMatrix:
        return self.tocsr()[:, [j]]


def _unless_zero(data: Tensor, n: Tensor) -> Tensor:
    """`data ** n`. SciPy does not store most zeros, so a negative power leaves them."""
    if n._node.is_constant and n > 0:
        return data**n
    is_left = (data == 0) & (n < 0)
    return np.where(is_left, data, np.where(is_left, np.ones((), data.dtype), data) ** n)


def matmul(a: Any, b: Any) -> Any:
    if is_sparse_matrix(a) and is_sparse_matrix(b):
        a, b = SparseMatrix.of(a), SparseMatrix.of(b)
        require_same_sizes(a.layout.dims[1:], b.layout.dims[:1])
        layout = Product(a.layout.copy(), b.layout.copy(), (a.shape[0], b.shape[1]))
        return _of_class(a.example() @ b.example(), layout, "nonzero")
    if is_sparse_matrix(b):
        result = SparseMatrix.of(b).T.times(dense_operand(a).T).T
    else:
        refuse_unless(dense_operand(b).ndim <= 2, "a sparse matrix times a stack of matrices")
        result = SparseMatrix.of(a).times(dense_operand(b))
    has_matrix = any(isinstance(x, DenseMatrix | np.matrix) for x in (a, b))
    return as_matrix(result) if has_matrix else result


OVERLOADS["scipy.sparse.matmul"] = matmul
