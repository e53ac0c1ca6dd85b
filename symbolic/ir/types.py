"""The types of graph nodes, and names for the Python values that pass through a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, Shape, product

Array: TypeAlias = np.ndarray | np.generic  # what a tensor is at run time
Number: TypeAlias = complex | np.generic  # to a type checker, `complex` covers int and float
DTypeLike: TypeAlias = np.dtype | type | str
Function: TypeAlias = Callable[..., Any]  # a user's function, a library's or a kernel


class TensorType(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> TensorType:
        return TensorType(self.shape, np.dtype(dtype))

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


class TapeType(NamedTuple):
    """One value for each iteration of a loop. `element` is None where their shapes differ."""

    element: TensorType | None

    def __getattr__(self, name: str) -> NoReturn:
        # With this, a type checker takes `node.type.shape` to be the shape of a `TensorType`.
        raise AttributeError(f"a tape has no {name}")

    def __str__(self) -> str:
        return f"tape of {self.element or 'ragged values'}"


class TupleType(NamedTuple):
    """The results of an op that has several; `get` picks one."""

    items: tuple[Type, ...]
    is_tuple: bool = True  # else, as plain tuples, one result would equal a tape of tapes of it

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a tuple of results has no {name}")

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


Type: TypeAlias = TensorType | TapeType | TupleType

BOOL = TensorType((), np.dtype(bool))
INT = TensorType((), np.dtype(np.int64))
FLOAT = TensorType((), np.dtype(np.float64))


def carries_gradient(kind: Type) -> bool:
    """Whether a value of this type holds floating-point or complex numbers."""
    if isinstance(kind, TupleType):
        return any(map(carries_gradient, kind.items))
    if isinstance(kind, TapeType):
        return kind.element is None or carries_gradient(kind.element)  # a ragged one may
    return kind.dtype.kind in "fc"
