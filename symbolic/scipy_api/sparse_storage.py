"""The state of a traced sparse matrix: its class, the arrays that it shows, and changes to it."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np

from gradsmith.symbolic.errors import TraceError, user_location
from gradsmith.symbolic.numpy_api.arguments import refuse_unless
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.scipy_api.sparse_layouts import Compressed, Layout, Sum, Triplets
from gradsmith.symbolic.tracer.registry import not_supported
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree

# What SciPy would store: the layout's own arrays; one entry for each of its places; only those
# that are not zero; or the first term of a `Sum`, whose second has the zeros.
Listing = Literal["stored", "summed", "nonzero", "split"]
_WITH_ARRAYS = ("csr", "csc", "coo")
_MAY_CHANGE_IT = ("resize", "set_shape", "rows", "update", "pop", "popitem", "clear", "setdefault")
_ELSEWHERE = object()


def stored_arrays(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The data and the two index arrays of a SciPy matrix: its own, unless it must be converted."""
    if matrix.format == "coo":
        return matrix.data, matrix.row, matrix.col
    matrix = matrix if matrix.format == "csc" else matrix.tocsr()
    return matrix.data, matrix.indices, matrix.indptr


def untraced_attribute(owner: StandIn, name: str) -> Any:
    """An attribute that has no traced form: that of SciPy's own matrix, if the values are known."""
    if name.startswith("_") or not hasattr(owner.real_type((1, 1)), name):
        raise AttributeError(f"{owner.real_type.__name__!r} object has no attribute {name!r}")
    known = None if name in _MAY_CHANGE_IT else owner.known()
    if known is None:
        raise TraceError(f"`.{name}` of a sparse matrix is not supported on traced values")
    return getattr(known, name)


def _values_in(layout: Layout) -> list[Tensor]:
    leaves = flatten_tree(layout)[0]
    return [x for x in leaves if isinstance(x, Tensor) and x.dtype.kind in "fc"]


class _Abstract(abc.ABC):  # noqa: B024
    pass


@functools.cache
def _on_abstract_base(kind: type) -> type:
    """Python changes an object's class only to one with the same root, and SciPy has two roots."""
    return type(kind.__name__, (_Abstract, kind), {"__module__": kind.__module__})


def _array(name: str, *formats: str) -> property:
    """One of the arrays that SciPy stores in these formats."""

    def read(self: StoredMatrix) -> Tensor:
        if self.format not in formats:
            raise AttributeError(name)
        return getattr(self._listed(), name)

    return property(read)


@dataclasses.dataclass(eq=False)
class StoredMatrix(StandIn):
    """`kind` names SciPy's class. `by_columns` is the order of entries yet to be listed."""

    layout: Layout
    kind: str
    listing: Listing
    by_columns: bool = False

    def __post_init__(self) -> None:
        self.by_columns = self.format == "csc" or (self.format == "coo" and self.by_columns)
        self._home = current_scope()

    @functools.cached_property
    def _home(self) -> object:
        """The scope that made it. Inputs have none, nor have the copies that are made of a tree.

        A change to those would not reach the object that they stand for.
        """
        return _ELSEWHERE

    @classmethod
    def of(cls, matrix: Any, read: Callable[[np.ndarray], Any] | None = None) -> Self:
        """A SciPy matrix. If it is an input, `read` takes each of its `stored_arrays`."""
        if isinstance(matrix, cls):
            return matrix
        refuse_unless(matrix.ndim == 2, "a sparse array without two axes")
        data, first, second = map(read or as_tensor, stored_arrays(matrix))
        layout: Layout = Triplets(data, first, second, matrix.shape)
        if matrix.format != "coo":
            layout = Compressed(data, first, second, matrix.shape, matrix.format == "csc")
        family = "matrix" if any(x.__name__ == "spmatrix" for x in type(matrix).mro()) else "array"
        listing: Listing = "stored" if matrix.format in _WITH_ARRAYS else "nonzero"
        result = cls(layout, f"{matrix.format}_{family}", listing)
        if read:
            del result._home
        return result

    @classmethod
    def take_over(cls, matrix: Any) -> Self:
        """Let a SciPy matrix that the trace made become a traced one, under all its names."""
        scope = current_scope()
        if scope and not all(each.runs_once for each in scope.outwards()):
            raise TraceError(_IN_A_BODY)
        refuse_unless(matrix.format != "dok", "a write into a DOK matrix that was converted")
        state = vars(cls.of(matrix))
        own: type = cls
        for kind in (own, _on_abstract_base(own)):
            with contextlib.suppress(TypeError):
                matrix.__class__, matrix.__dict__ = kind, state
                return matrix
        raise TraceError(not_supported(f"a write into a constant {type(matrix).__name__}"))

    @property
    def real_type(self) -> type:
        from scipy import sparse

        return getattr(sparse, self.kind)

    def example(self) -> Any:
        """A 2 by 2 matrix of SciPy's, to ask which class an operation on this one gives."""
        return self.real_type(np.eye(2, dtype=self.dtype))

    def in_library(self) -> Any:
        matrix = self.layout.in_scipy()
        if self.listing != "stored":
            matrix = matrix.tocsc(copy=True) if self.by_columns else matrix.tocsr(copy=True)
            matrix.sum_duplicates()
            if self.listing != "summed":
                matrix.eliminate_zeros()
        return self.real_type(matrix)

    @property
    def format(self) -> str:
        return self.kind[:3]

    @property
    def star_is_matmul(self) -> bool:  # type: ignore[override]
        return self.kind.endswith("_matrix")

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def zeros_kept(self) -> Listing:
        """The listing of a matrix with the same entries in another order."""
        return "summed" if self.listing in ("stored", "summed") else "nonzero"

    def _listed(self) -> Any:
        """The layout whose arrays are SciPy's."""
        if self.listing in ("stored", "split"):
            return self.layout.terms[0] if isinstance(self.layout, Sum) else self.layout
        entries = self.layout.triplets()
        entries = (entries.transposed() if self.by_columns else entries).coalesced()
        parts: list[Any] = [entries]
        if self.listing == "nonzero":
            is_zero = entries.data == 0
            parts = [entries.picked(np.flatnonzero(mask)) for mask in (~is_zero, is_zero)]
        data, index = parts[0].data, entries.index_dtype
        rows, columns = (cast_to(x, index) for x in parts[0].places)
        parts[0] = Triplets(data, rows, columns, entries.shape)
        if self.format != "coo":
            parts[0] = parts[0].compressed()
        parts = [part.transposed() if self.by_columns else part for part in parts]
        for source in _values_in(self.layout):  # a transpose must not miss a write to the data
            data._storage.link(source._storage)
        if self._home is current_scope() and self.format in _WITH_ARRAYS:
            self.layout = Sum(tuple(parts), self.shape) if parts[1:] else parts[0]
            self.listing = "split" if parts[1:] else "stored"
        return parts[0]

    indices, indptr = (_array(name, "csr", "csc") for name in ("indices", "indptr"))
    row, col = (_array(name, "coo") for name in ("rows", "columns"))

    @property
    def coords(self) -> tuple[Tensor, Tensor]:
        return self.row, self.col

    @property
    def data(self) -> Tensor:
        refuse_unless(self.format in _WITH_ARRAYS, f"`.data` of a {self.format.upper()} matrix")
        return self._listed().data

    @data.setter
    def data(self, value: Operand) -> None:
        if value is not self.data:  # as it is after `matrix.data *= 2`
            self._require_changeable()
            data = conform(as_tensor(value), self.data._type.shape)
            self.layout, self.listing = dataclasses.replace(self._listed(), data=data), "stored"

    @property
    def nnz(self) -> Any:
        return self._listed().data.shape[0]

    size = nnz

    def _require_changeable(self) -> None:
        if self._home is _ELSEWHERE:
            raise TraceError(
                "a sparse matrix cannot be changed in place if it is an argument, is from outside "
                "the function, or has come out of a branch or loop; change a .copy() of it"
            )
        scope = current_scope()
        while scope is not None and scope is not self._home:
            if not scope.runs_once:
                raise TraceError(_IN_A_BODY)
            scope = scope.parent

    def _change(self, change: Callable[[Layout], Layout], listing: Listing = "nonzero") -> None:
        """Change the entries in place. Whatever may share the old values cannot be read again."""
        self._require_changeable()
        is_shared = self.format in ("csr", "csc")
        shared = _values_in(self.layout) if is_shared and self._is_original() else []
        self.layout = change(self.layout.copy() if shared else self.layout)
        self.listing = listing
        for values in shared:
            values._storage.invalidate(user_location() or "another line")

    def _is_original(self) -> bool:
        return not hasattr(self.layout, "edits")  # which only this matrix holds


_IN_A_BODY = (
    "a sparse matrix cannot be changed in place inside a branch or loop that depends on traced "
    "values; collect the entries in arrays, and pass those to coo_array afterwards"
)
