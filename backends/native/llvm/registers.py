"""What an expression stands for in LLVM IR: a register or constant, or a sum not yet computed."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.backends.native.ir import BOOL, INT, DType

POINTER = np.dtype(object)


@functools.cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"<{lanes} x {type_of(dtype)}>"
    return {"?": "i1", "f": "float", "d": "double", "O": "ptr"}.get(
        dtype.char, f"i{8 * dtype.itemsize}"
    )


@functools.cache
def suffix_of(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    scalar = {"f": "f32", "d": "f64", "O": "p0"}.get(dtype.char) or type_of(dtype)
    return f"v{lanes}{scalar}" if lanes > 1 else scalar


class Value(NamedTuple):
    """With one lane inside a vector loop, the value is the same in all lanes."""

    text: str
    dtype: DType
    lanes: int = 1
    depth: int = 0  # of the region that defines it

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def is_constant(self) -> bool:
        return self.text[0] != "%"

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.text}"


def constant(number: Any, dtype: DType = INT) -> Value:
    if dtype.kind == "f":
        return Value("0x" + struct.pack(">d", dtype.type(number)).hex(), dtype)
    return Value(str(bool(number)).lower() if dtype == BOOL else str(int(number)), dtype)


def constants(numbers: Iterable[int], dtype: DType = INT) -> Value:
    items = [f"{type_of(dtype)} {number}" for number in numbers]
    return Value(f"<{', '.join(items)}>", dtype, len(items))


def wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class Affine(NamedTuple):
    """The int64 `sum(value * factor) + offset + step * lane`, on scalar values.

    Indices stay in this form, which shows how the lanes of an access lie in memory, and which
    parts of its address each loop changes.
    """

    terms: tuple[tuple[Value, int], ...] = ()
    offset: int = 0
    step: int = 0

    @property
    def whole(self) -> int | None:
        return None if self.terms or self.step else self.offset

    def plus(self, other: Affine) -> Affine:
        factors = dict(self.terms)
        for value, factor in other.terms:
            factors[value] = wrapped(factors.get(value, 0) + factor)
        terms = sorted((term for term in factors.items() if term[1]), key=lambda t: t[0].depth)
        offset, step = self.offset + other.offset, self.step + other.step
        return Affine(tuple(terms), wrapped(offset), wrapped(step))

    def times(self, scale: int) -> Affine:
        terms = tuple((value, wrapped(factor * scale)) for value, factor in self.terms if scale)
        return Affine(terms, wrapped(self.offset * scale), wrapped(self.step * scale))


Lazy: TypeAlias = Value | Affine


def as_affine(x: Lazy) -> Affine | None:
    """None for a vector whose lanes follow no known pattern."""
    if isinstance(x, Affine):
        return x
    if x.lanes > 1:
        return None
    return Affine((), int(x.text)) if x.is_constant else Affine(((x, 1),))
