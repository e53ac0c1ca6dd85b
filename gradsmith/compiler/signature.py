"""What a compilation assumes about a call's arguments."""

from __future__ import annotations

import array
import enum
import sys
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradsmith.capture import code_key
from gradsmith.capture.pandas_objects import Labelled, Labels, is_pandas
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import numeric_array
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.tracer.tensor import Form
from gradsmith.symbolic.trees import Structure, Tree, flatten_tree

_STATIC = (type(None), type(...), bool, int, str, bytes, enum.Enum, np.dtype, range)


class Traced(NamedTuple):
    """A leaf whose value is read at every call."""

    type: TensorType
    form: Form
    row_major: bool = True
    labels: Labels | None = None  # of a pandas object

    def __str__(self) -> str:
        if self.form is Form.PYTHON:
            return f"a Python {type(self.type.dtype.type().item()).__name__}"
        if self.labels is not None:
            return f"a pandas {self.type}"
        return f"{self.type}{'' if self.row_major else ' (not C-contiguous)'}"


class Static(NamedTuple):
    """A leaf that is compiled in."""

    kind: type
    value: object
    text: str = ""  # tells apart values that are equal, as ranges can be

    def __str__(self) -> str:
        return repr(self.value)


class Opaque(NamedTuple):
    """Any other object. What the function reads from it is found while tracing."""

    key: Hashable

    def __str__(self) -> str:
        return "an object"


class Unread(NamedTuple):
    """A leaf of which only the type matters."""

    kind: type
    is_read: bool = False  # as a tuple, it must not equal an `Opaque` of that type

    def __str__(self) -> str:
        return f"any {self.kind.__name__}"


Leaf = Traced | Static | Opaque | Unread


class Signature(NamedTuple):
    """The structure of `(args, kwargs)`, and what each leaf is."""

    structure: Structure
    leaves: tuple[Leaf, ...]

    def ints(self) -> set[int]:
        """The positions of the Python ints that could be traced."""
        ints = {i for i, x in enumerate(self.leaves) if isinstance(x, Static) and x.kind is int}
        return ints - self.sparse_positions()

    def sparse_positions(self) -> set[int]:
        return set(_sparse_leaves(self.structure, 0))

    def traced_positions(self) -> list[int]:
        return [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Traced)]

    def with_leaf(self, leaf: Leaf, positions: Collection[object]) -> Signature:
        leaves = [leaf if i in positions else x for i, x in enumerate(self.leaves)]
        return self._replace(leaves=tuple(leaves))


class Arguments(NamedTuple):
    """A call, taken apart."""

    signature: Signature
    values: list[Any]  # its leaves, in the forms that compiled code takes
    given: list[Any]  # and as they were passed

    def traced_values(self) -> list[object]:
        values = (self.values[i] for i in self.signature.traced_positions())
        return [x.array if isinstance(x, Labelled) else x for x in values]

    def subject(self, function: object) -> object:
        """All that the call can read outside values from."""
        pairs = zip(self.values, self.signature.leaves, strict=True)
        objects = [value for value, leaf in pairs if isinstance(leaf, Opaque)]
        return (function, *objects) if objects else function


def _sparse_leaves(structure: Structure, start: int) -> Iterator[int]:
    """The positions of the leaves inside sparse matrices, whose shapes must stay static."""
    if structure.kind is SparseMatrix:
        yield from range(start, start + len(structure.paths()))
        return
    for child in structure.children:
        yield from _sparse_leaves(child, start)
        start += len(child.paths())


def _python_number(dtype: type) -> Traced:
    return Traced(TensorType((), np.dtype(dtype)), Form.PYTHON)


TRACED_INT = _python_number(np.int64)
UNREAD_INT = Unread(int)
_WEAK = {float: _python_number(np.float64), complex: _python_number(np.complex128)}


def is_static_value(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, np.generic) or value in (bool, int, float, complex)
    return isinstance(value, _STATIC)


def take_apart(args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Arguments:
    leaves, structure = flatten_tree((args, kwargs))
    sparse = sys.modules.get("scipy.sparse")
    if sparse and any(map(sparse.issparse, leaves)):
        opened = (SparseMatrix.of(x, np.asarray) if sparse.issparse(x) else x for x in leaves)
        leaves, structure = flatten_tree(structure.build(opened))
    indexes: list[Any] = []
    values = [Labelled(x, indexes) if is_pandas(x) else _plain(x) for x in leaves]
    return Arguments(Signature(structure, tuple(map(_describe, values))), values, leaves)


def _plain(value: object) -> object:
    kind = type(value)
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "US" else value
    if isinstance(value, float):
        return float(value)
    if not hasattr(kind, "__array__") and kind not in (array.array, memoryview):
        return value
    if getattr(kind, "__array_ufunc__", None) is not np.ndarray.__array_ufunc__:
        is_dask = kind.__module__.startswith("dask")
        raise TraceError(
            f"an argument of type {kind.__module__}.{kind.__name__} cannot be traced; "
            + ("use gs.data_parallel" if is_dask else "pass np.asarray() of it")
        )
    plain = numeric_array(value)
    return plain if plain.dtype.isnative else plain.astype(plain.dtype.newbyteorder("="))


def _describe(value: object) -> Leaf:
    """What a compilation may assume about a leaf that has been through `_plain`."""
    if type(value) in _WEAK:
        return _WEAK[type(value)]
    if isinstance(value, Labelled):
        return _describe_array(value.array, value.labels)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return _describe_array(value)
    if isinstance(value, range):
        return Static(range, value, repr(value))
    return Static(type(value), value) if is_static_value(value) else Opaque(code_key(value))


def _describe_array(value: Array, labels: Labels | None = None) -> Traced:
    form = Form.ARRAY if isinstance(value, np.ndarray) else Form.SCALAR
    row_major = value.ndim < 2 or value.flags.c_contiguous
    return Traced(TensorType(value.shape, value.dtype), form, row_major, labels)
