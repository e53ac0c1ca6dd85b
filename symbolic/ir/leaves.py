"""The ops without operands: inputs, constants and sizes."""

from __future__ import annotations

import hashlib
import itertools
import operator

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, run_time_size
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, DTypeLike, Number, TensorType, Type

_SERIALS = itertools.count(1)


class Literal:
    """A read-only array that compares by dtype and bits, so 0.0 is not -0.0 and NaN is NaN."""

    __slots__ = ("_key", "array")

    def __init__(self, value: Array) -> None:
        self.array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        self.array.flags.writeable = False
        bits = self.array.tobytes()
        digest = bits if len(bits) <= 64 else hashlib.blake2b(bits).digest()
        self._key = (self.array.dtype.str, self.array.shape, digest)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __repr__(self) -> str:
        return np.array2string(self.array, threshold=6)


def _given_type(*, type: Type, **_: object) -> Type:
    return type


variable = Op("variable", _given_type, cost="free")
# A body's operand, known by position and type alone.
parameter = Op("parameter", _given_type, cost="free")
# `value` holds the whole array, or one number that fills `shape`.
constant = Op(
    "constant",
    lambda *, value, shape: TensorType(shape, value.array.dtype),
    lambda *, value, shape: np.broadcast_to(value.array, shape),
    cost="free",
)
# A cotangent known to be zero. Unlike a user's 0.0, products with it may be dropped.
known_zeros = Op("known_zeros", _given_type, lambda *, type: np.zeros(*type), cost="free")
size_value = Op("size_value", lambda *, size: INT, lambda *, size: np.int64(size), cost="statement")


def new_serial() -> int:
    """A number not given out before, for variables and labels."""
    return next(_SERIALS)


def new_variable(name: str, kind: Type, *, stopped: bool = False) -> Node:
    """An input that equals no other."""
    return variable.node(name=name, type=kind, stopped=stopped, serial=new_serial())


def numeric_array(value: object, dtype: DTypeLike | None = None) -> np.ndarray:
    """`value` as a plain array of a dtype that graphs can hold."""
    if type(value).__name__ in ("MaskedArray", "matrix"):
        raise TraceError(
            f"a {type(value).__name__} has arithmetic of its own; pass a plain array (np.asarray)"
        )
    array = np.asarray(value, dtype)
    if array.dtype.kind not in "biufc":
        raise TraceError(f"a value of type {type(value).__name__} is not an array of numbers")
    return array


def constant_node(value: object, dtype: DTypeLike | None = None) -> Node:
    """A constant that holds a copy of `value`."""
    array = numeric_array(value, dtype)
    shape = array.shape
    if array.size == 0:
        array = np.zeros((), array.dtype)
    elif shape and array.tobytes() == array.flat[:1].tobytes() * array.size:
        array = array.flat[:1].reshape(())
    return constant.node(value=Literal(array), shape=shape)


def filled_node(value: Number, shape: Shape, dtype: DTypeLike) -> Node:
    """A constant with one number everywhere."""
    return constant.node(value=Literal(np.asarray(value, dtype)), shape=tuple(shape))


def fill_value(node: Node) -> np.generic | None:
    """The NumPy scalar that fills `node`, or None if it is not such a constant."""
    if node.op is constant and node.attrs.value.array.ndim == 0:
        return node.attrs.value.array[()]
    return None


_SIZE_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def _as_expression(node: Node, depth: int) -> Dim | None:
    """The node as short arithmetic on sizes, if that is all it is."""
    if node.op is constant:
        return int(node.attrs.value.array)
    if node.op is size_value:
        return node.attrs.size
    if depth and node.op.name in _SIZE_ARITHMETIC:
        operands = [_as_expression(operand, depth - 1) for operand in node.operands]
        if None not in operands:
            return canonical(_SIZE_ARITHMETIC[node.op.name](*operands))
    return None


def dim_of(node: Node) -> Dim:
    """The dimension that an int64 scalar node, never negative, stands for."""
    expression = _as_expression(node, depth=4)
    return run_time_size(node) if expression is None else expression


def node_of(dim: Dim) -> Node:
    """The int64 scalar node that holds a dimension."""
    dim = canonical(dim)
    return constant_node(dim, np.int64) if type(dim) is int else size_value.node(size=dim)
