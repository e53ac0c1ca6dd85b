"""How the entries of a traced sparse matrix are held.

Where the entries lie never depends on their values: one that happens to be zero keeps its place,
since its gradient need not be zero. Layouts are trees, so branches and loops can pass them on.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.types import INT, TensorType
from gradsmith.symbolic.numpy_api.arguments import in_common
from gradsmith.symbolic.ops.indexing import OPERAND, add_at, assign_out_, whole
from gradsmith.symbolic.ops.shape import arange, cast_to, filled, join
from gradsmith.symbolic.ops.sparse import dense_rank, entry_rows, matches, sparse_matmul
from gradsmith.symbolic.tracer.tensor import Tensor, as_dim, as_shape, as_tensor, snapshot

Change = Callable[[Tensor], Tensor]


def length_of(x: Tensor) -> Dim:
    return x._type.shape[0]


def sums_at(values: Tensor, places: Tensor, count: Dim) -> Tensor:
    """`count` rows, each the sum of the rows of `values` that go to it."""
    rest = values._type.shape[1:]
    zeros = filled(0, values._type.with_shape((count, *rest)))
    return add_at(zeros, values, places, key=(OPERAND, *whole(rest)))


class Layout:
    shape: tuple[Any, Any]  # as the user sees it: a length that depends on data is a tensor

    @property
    def dims(self) -> Shape:
        return as_shape(self.shape)

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def triplets(self) -> Triplets:
        raise NotImplementedError

    def transposed(self) -> Layout:
        """On the same memory."""
        raise NotImplementedError

    def copy(self) -> Layout:
        raise NotImplementedError

    def in_scipy(self) -> Any:
        """SciPy's matrix, for a layout that holds real arrays in place of tensors."""
        raise NotImplementedError

    def times(self, x: Tensor) -> Tensor:
        """The product with a vector or matrix of the right length."""
        return self.triplets().times(x)

    def scaled(self, scale: Change) -> Layout:
        """With each entry multiplied by one number, as `scale` does it."""
        return self.triplets().mapped(scale)


@dataclasses.dataclass(frozen=True, eq=False)
class Triplets(Layout):
    """Entries in any order. Those at one place add up."""

    data: Tensor
    rows: Tensor
    columns: Tensor
    shape: tuple[Any, Any]

    @classmethod
    def empty(cls, shape: tuple[Any, Any], dtype: np.dtype) -> Self:
        nowhere = filled(0, INT.with_shape([0]))
        return cls(filled(0, TensorType((0,), np.dtype(dtype))), nowhere, nowhere, shape)

    @classmethod
    def of_dense(cls, x: Tensor) -> Self:
        """Every element, unless `x` is constant."""
        if x._node.is_constant:
            rows, columns = np.nonzero(array := np.asarray(x))
            data = as_tensor(array[rows, columns])
            return cls(data, as_tensor(rows), as_tensor(columns), array.shape)
        places, width = arange(length=x._type.size), x.shape[1]
        return cls(snapshot(x.reshape(-1)), places // width, places % width, x.shape)

    @classmethod
    def joined(cls, parts: Iterable[Triplets], shape: tuple[Any, Any]) -> Triplets:
        parts = list(parts)
        data = join(in_common(part.data for part in parts), 0)
        rows, columns = (join([part.places[axis] for part in parts], 0) for axis in (0, 1))
        return cls(data, rows, columns, shape).copy()

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def places(self) -> tuple[Tensor, Tensor]:
        return cast_to(self.rows, np.int64), cast_to(self.columns, np.int64)

    @property
    def keys(self) -> Tensor:
        """The position of each entry in the flattened matrix."""
        rows, columns = self.places
        return rows * as_tensor(self.dims[1]) + columns

    @property
    def index_dtype(self) -> type:
        """What SciPy stores indices in, and would otherwise convert them to for each product."""
        sizes = [dim for dim in (*self.dims, length_of(self.data)) if type(dim) is int]
        return np.int32 if max(sizes, default=0) < 2**31 else np.int64

    def triplets(self) -> Triplets:
        return self

    def transposed(self) -> Triplets:
        return Triplets(self.data, self.columns, self.rows, self.shape[::-1])

    def copy(self) -> Triplets:
        return self.mapped(snapshot)

    def in_scipy(self) -> Any:
        from scipy import sparse

        return sparse.coo_array((self.data, (self.rows, self.columns)), self.shape)

    def mapped(self, change: Change) -> Triplets:
        data = snapshot(change(self.data))
        return Triplets(data, snapshot(self.rows), snapshot(self.columns), self.shape)

    def picked(self, at: Tensor) -> Triplets:
        return Triplets(self.data[at], self.rows[at], self.columns[at], self.shape)

    def kept(self, mask: Tensor) -> Triplets:
        """With zeros where `mask` is false, so that no length depends on it."""
        return self.mapped(lambda data: np.where(mask, data, np.zeros((), data.dtype)))

    def shifted(self, down: Any, right: Any) -> Triplets:
        rows, columns = self.places
        return Triplets(self.data, rows + down, columns + right, self.shape)

    def coalesced(self) -> Triplets:
        """With one entry for each place, row by row."""
        ranks = dense_rank(self.keys)
        count = as_dim(ranks.max(initial=-1) + 1)
        blank = filled(0, INT.with_shape([count]))
        rows, columns = (assign_out_(blank, x, ranks, key=(OPERAND,)) for x in self.places)
        return Triplets(sums_at(self.data, ranks, count), rows, columns, self.shape)

    def compressed(self) -> Compressed:
        """The same entries, which must be in the order of their rows."""
        indptr = np.searchsorted(self.rows, arange(length=self.dims[0] + 1))
        indices, indptr = (cast_to(x, self.index_dtype) for x in (self.columns, indptr))
        return Compressed(self.data, indices, indptr, self.shape, False)

    def by_rows(self) -> Compressed:
        return self.picked(np.argsort(self.rows, kind="stable")).compressed()

    def times(self, x: Tensor) -> Tensor:
        if x.ndim > 1:  # SciPy's kernel needs no array of all the products
            return self.by_rows().times(x)
        rows, columns = self.places
        return sums_at(self.data * x[columns], rows, self.dims[0])

    def dense(self) -> Tensor:
        zeros = filled(0, self.data._type.with_shape(self.dims))
        return add_at(zeros, self.data, *self.places, key=(OPERAND, OPERAND))


@dataclasses.dataclass(frozen=True, eq=False)
class Compressed(Layout):
    """The three arrays of CSR, or of CSC if `by_columns`."""

    data: Tensor
    indices: Tensor
    indptr: Tensor
    shape: tuple[Any, Any]
    by_columns: bool

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def triplets(self) -> Triplets:
        major, minor = entry_rows(self.indices, self.indptr), self.indices
        rows, columns = (minor, major) if self.by_columns else (major, minor)
        return Triplets(self.data, rows, columns, self.shape)

    def transposed(self) -> Compressed:
        return dataclasses.replace(self, shape=self.shape[::-1], by_columns=not self.by_columns)

    def copy(self) -> Compressed:
        return self.scaled(snapshot)

    def in_scipy(self) -> Any:
        from scipy import sparse

        make = sparse.csc_array if self.by_columns else sparse.csr_array
        return make((self.data, self.indices, self.indptr), self.shape)

    def times(self, x: Tensor) -> Tensor:
        data, x = in_common([self.data, x])
        stored = self.dims[::-1] if self.by_columns else self.dims
        return sparse_matmul(
            data, self.indices, self.indptr, x, shape=stored, transposed=self.by_columns
        )

    def scaled(self, scale: Change) -> Compressed:
        data, indices, indptr = map(snapshot, (scale(self.data), self.indices, self.indptr))
        return Compressed(data, indices, indptr, self.shape, self.by_columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Sum(Layout):
    """Applied to an array term by term, and formed only when its entries are needed."""

    terms: tuple[Layout, ...]
    shape: tuple[Any, Any]

    @classmethod
    def of(cls, *parts: Layout) -> Self:
        """Triplets that follow one another are joined, so that a long sum is few ops."""
        terms: list[Layout] = []
        for term in (x for part in parts for x in getattr(part, "terms", [part])):
            if terms and isinstance(term, Triplets) and isinstance(terms[-1], Triplets):
                term = Triplets.joined([terms.pop().triplets(), term], term.shape)
            terms.append(term)
        return cls(tuple(terms), parts[0].shape)

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*{term.dtype for term in self.terms})

    def triplets(self) -> Triplets:
        return Triplets.joined([term.triplets() for term in self.terms], self.shape)

    def transposed(self) -> Sum:
        return Sum(tuple(term.transposed() for term in self.terms), self.shape[::-1])

    def copy(self) -> Sum:
        return Sum(tuple(term.copy() for term in self.terms), self.shape)

    def in_scipy(self) -> Any:
        return functools.reduce(operator.add, [term.in_scipy() for term in self.terms])

    def times(self, x: Tensor) -> Tensor:
        x = cast_to(x, np.result_type(self.dtype, x.dtype))
        return functools.reduce(operator.add, [term.times(x) for term in self.terms])

    def scaled(self, scale: Change) -> Sum:
        def widened(data: Tensor) -> Tensor:
            return scale(cast_to(data, np.result_type(data.dtype, self.dtype)))

        return Sum(tuple(term.scaled(widened) for term in self.terms), self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Layout):
    """Applied to an array factor by factor, and formed only when its entries are needed."""

    left: Layout
    right: Layout
    shape: tuple[Any, Any]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(self.left.dtype, self.right.dtype)

    def triplets(self) -> Triplets:
        # Entries at one place would multiply the work, factor after factor.
        left, right = (
            x.triplets() if isinstance(x, Compressed) else x.triplets().coalesced()
            for x in (self.left, self.right)
        )
        i, j = matches(left.places[1], right.places[0], right.dims[0])
        return Triplets(left.data[i] * right.data[j], left.rows[i], right.columns[j], self.shape)

    def transposed(self) -> Product:
        return Product(self.right.transposed(), self.left.transposed(), self.shape[::-1])

    def copy(self) -> Product:
        return Product(self.left.copy(), self.right.copy(), self.shape)

    def in_scipy(self) -> Any:
        return self.left.in_scipy() @ self.right.in_scipy()

    def times(self, x: Tensor) -> Tensor:
        return self.left.times(self.right.times(cast_to(x, np.result_type(self.dtype, x.dtype))))

    def scaled(self, scale: Change) -> Product:
        def widened(data: Tensor) -> Tensor:
            return scale(cast_to(data, np.result_type(data.dtype, self.dtype)))

        return Product(self.left.scaled(widened), self.right.copy(), self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Edited(Layout):
    """A matrix with single entries set at places known while tracing, which costs no op each."""

    base: Layout
    edits: dict[tuple[int, int], Tensor]
    shape: tuple[Any, Any]

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def triplets(self) -> Triplets:
        rows, columns = map(as_tensor, np.array(list(self.edits)).T)
        new = Triplets(np.stack(list(self.edits.values())), rows, columns, self.shape)
        return overwritten(self.base.triplets(), new)

    def transposed(self) -> Triplets:
        return self.triplets().transposed()

    def copy(self) -> Triplets:
        return self.triplets()

    def in_scipy(self) -> Any:
        matrix = self.base.in_scipy().tolil()
        for place, value in self.edits.items():
            matrix[place] = value
        return matrix


def overwritten(old: Triplets, new: Triplets) -> Triplets:
    """`old` with each place of `new` holding the last entry that `new` has there."""
    both = Triplets.joined([old, new], old.shape)
    ranks, start = dense_rank(both.keys), length_of(old.data)
    numbers = arange(length=length_of(both.data))
    last = filled(-1, numbers._type)
    last[ranks[start:]] = numbers[start:]
    return both.kept((last[ranks] < 0) | (last[ranks] == numbers))
