"""What a compilation assumes about a call's arguments."""

from __future__ import annotations

import array
import enum
import sys
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradsmith.capture import code_key
from gradsmith.frames import Labelled, Labels, is_pandas
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.leaves import fill_value, numeric_array
from gradsmith.symbolic.node import Node
from gradsmith.symbolic.spellings.sparse import SparseMatrix
from gradsmith.symbolic.tensor import Form
from gradsmith.symbolic.trees import Structure, flatten_tree
from gradsmith.symbolic.types import INT, TensorType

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
    value: Any

    def __str__(self) -> str:
        return repr(self.value)


class Opaque(NamedTuple):
    """Any other object. What the function reads from it is found while tracing."""

    key: Hashable

    def __str__(self) -> str:
        return "an object"


Leaf = Traced | Static | Opaque


class Signature(NamedTuple):
    """The structure of `(args, kwargs)`, and what each leaf is."""

    structure: Structure
    leaves: tuple[Leaf, ...]

    def ints(self) -> dict[int, int]:
        """The Python ints that could be traced, by position."""
        fixed = set(_sparse_leaves(self.structure, 0))
        return {
            i: leaf.value
            for i, leaf in enumerate(self.leaves)
            if isinstance(leaf, Static)
            and leaf.kind is int
            and abs(leaf.value) < 2**63
            and i not in fixed
        }

    def with_traced_ints(self, positions: Collection[int]) -> Signature:
        leaves = [TRACED_INT if i in positions else x for i, x in enumerate(self.leaves)]
        return self._replace(leaves=tuple(leaves))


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
_WEAK = {float: _python_number(np.float64), complex: _python_number(np.complex128)}


def may_differ_from_python(node: Node) -> bool:
    """Whether this is arithmetic on an int64 that can wrap or go on where Python's would not."""
    if not node.operands or node.operands[0].type != INT:
        return False
    values = [fill_value(operand) for operand in node.operands]
    match node.op.name:
        case "cast":
            return node.type.dtype.kind in "iu"
        case "multiply":
            return all(factor is None or abs(factor) > 2**20 for factor in values)
        case "power" | "constant_power" | "square":
            return True
        case "left_shift":
            return values[1] is None or values[1] > 2
        case "floor_divide" | "remainder":
            return not values[1]
    return False


def is_static_value(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, np.generic) or value in (bool, int, float, complex)
    return isinstance(value, _STATIC)


def take_apart(args: Any, kwargs: Any) -> tuple[Signature, list[Any], list[Any]]:
    """A call's signature, its leaves in the forms that compiled code takes, and as given."""
    leaves, structure = flatten_tree((args, kwargs))
    sparse = sys.modules.get("scipy.sparse")
    if sparse and any(map(sparse.issparse, leaves)):
        opened = (SparseMatrix.of(x, np.asarray) if sparse.issparse(x) else x for x in leaves)
        leaves, structure = flatten_tree(structure.build(opened))
    indexes: list[Any] = []
    values = [Labelled(x, indexes) if is_pandas(x) else _plain(x) for x in leaves]
    return Signature(structure, tuple(map(describe, values))), values, leaves


def _plain(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "US" else value
    if isinstance(value, float):
        return float(value)
    if not hasattr(kind, "__array__") and kind not in (array.array, memoryview):
        return value
    if not isinstance(value, np.ndarray) or kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        is_dask = kind.__module__.startswith("dask")
        raise TraceError(
            f"an argument of type {kind.__module__}.{kind.__name__} cannot be traced; "
            + ("use gs.data_parallel" if is_dask else "pass np.asarray() of it")
        )
    value = numeric_array(value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def describe(value: Any) -> Leaf:
    """What a compilation may assume about a leaf that has been through `_plain`."""
    if type(value) in _WEAK:
        return _WEAK[type(value)]
    if isinstance(value, Labelled):
        return describe(value.array)._replace(labels=value.labels)  # type: ignore[call-arg]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        form = Form.ARRAY if isinstance(value, np.ndarray) else Form.SCALAR
        row_major = value.ndim < 2 or value.flags.c_contiguous
        return Traced(TensorType(value.shape, value.dtype), form, row_major)
    return Static(type(value), value) if is_static_value(value) else Opaque(code_key(value))
