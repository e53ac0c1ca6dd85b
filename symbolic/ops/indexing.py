"""Reading, overwriting and adding to the part of an array that a key selects.

A key has one entry an axis: a `Span`, a fixed position, or `OPERAND` for the next of the op's
index operands. Those are int64, share one shape, may be negative and are checked at run time.
A key selects what NumPy's indexing selects with the same entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.op import FIRST_TWO, Moves, Op
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.shape import replaced
from gradsmith.symbolic.tracer.tensor import Tensor


class Span(NamedTuple):
    """`length` positions from `start`, which is not negative, all within the axis."""

    start: Dim
    length: Dim
    step: int = 1


OPERAND = None
Key: TypeAlias = tuple[Span | int | None, ...]


def whole(shape: Shape) -> Key:
    """The key that selects everything."""
    return tuple(Span(0, dim) for dim in shape)


def index_axes_start(key: Key) -> int:
    """Where the index arrays' axes stand in the selection: in place if adjacent, else first."""
    picked = [axis for axis, entry in enumerate(key) if not isinstance(entry, Span)]
    return picked[0] if picked and picked[-1] - picked[0] == len(picked) - 1 else 0


def selected(x: TensorType, *indices: TensorType, key: Key) -> TensorType:
    lengths = [entry.length for entry in key if isinstance(entry, Span)]
    at = index_axes_start(key)
    return x.with_shape([*lengths[:at], *(indices[0].shape if indices else ()), *lengths[at:]])


def numpy_key(key: Key, indices: Sequence[Array]) -> tuple[slice | int | Array, ...]:
    """A key whose sizes are all ints, as NumPy takes it."""
    remaining = iter(indices)
    return tuple(
        as_slice(entry) if isinstance(entry, Span) else next(remaining) if entry is None else entry
        for entry in key
    )


def as_slice(span: Span) -> slice:
    stop = span.start + span.length * span.step
    return slice(span.start, stop if stop >= 0 else None, span.step)


def _written(
    destination: TensorType, source: TensorType, *indices: TensorType, key: Key
) -> TensorType:
    if selected(destination, *indices, key=key) != source:
        raise ShapeError(f"cannot write {source} into {selected(destination, *indices, key=key)}")
    return destination


def _assign(destination: Array, source: Array, *indices: Array, key: Key) -> Array:
    result = np.array(destination)
    result[numpy_key(key, indices)] = source
    return result[()]


def _add_at(destination: Array, source: Array, *indices: Array, key: Key) -> Array:
    result = np.array(destination)
    np.add.at(result, numpy_key(key, indices), source)
    return result[()]


index = Op(
    "index",
    selected,
    lambda x, *indices, key: x[numpy_key(key, indices)],
    moves=Moves.VIEW,
    raises=IndexError,
)
# Both take (destination, source, *indices) and give the destination's new contents.
assign_out_ = Op("assign_out_", _written, _assign, linear_in=FIRST_TWO, raises=IndexError)
add_at = Op("add_at", _written, _add_at, linear_in=FIRST_TWO, raises=IndexError)


def along(x: Tensor, axis: int, entry: Span | int) -> Tensor:
    """The part of `x` that `entry` selects on one axis, as a value and not a view."""
    key = replaced(whole(x._type.shape), axis, entry)
    return x if key == whole(x._type.shape) else index(x, key=key)
