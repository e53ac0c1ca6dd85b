"""NumPy's aliasing: which results share memory with their operand, and writes through them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Dim, Shape, is_static, is_symbolic
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    assign_out_,
    index,
    numpy_key,
    selected,
    whole,
)
from gradsmith.symbolic.ops.shape import Axes, broadcast_to, cast_to, inverse, permute, reshape_to
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, View, as_tensor, snapshot


class IndexView(NamedTuple):
    key: Key
    indices: tuple[Tensor, ...]  # scalars

    def read(self, base: Tensor) -> Tensor:
        return index(base, *self.indices, key=self.key)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        return assign_out_(base, value, *self.indices, key=self.key)

    def lay_out(self, base: np.ndarray) -> np.ndarray | None:
        if is_symbolic(self.key) or not base.size:
            return None
        return base[(*numpy_key(self.key, [0] * len(self.indices)), ...)]


class TransposeView(NamedTuple):
    axes: Axes
    permutes: bool = True

    def read(self, base: Tensor) -> Tensor:
        return permute(base, self.axes)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        return permute(value, inverse(self.axes))

    def lay_out(self, base: np.ndarray) -> np.ndarray | None:
        return base.transpose(self.axes)


class ReshapeView(NamedTuple):
    shape: Shape

    def read(self, base: Tensor) -> Tensor:
        return reshape_to(base, self.shape)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        return reshape_to(value, base._type.shape)

    def lay_out(self, base: np.ndarray) -> np.ndarray | None:
        return _reshaped_layout(base, self.shape) if is_static(self.shape) else None


def _reshaped_layout(base: np.ndarray, shape: Shape) -> np.ndarray:
    """`base.reshape(shape, copy=False)`, which NumPy 2.0 lacks. A copy would read `base`."""
    if base.flags.c_contiguous:
        return base.reshape(shape)
    runs: list[tuple[int, int]] = []  # the length and stride of evenly spaced elements
    for length, stride in zip(base.shape, base.strides, strict=True):
        if length > 1:
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
    strides: list[int] = []
    left, stride = runs.pop()
    for length in reversed(shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % length:
            raise ValueError("this reshape needs a copy")
        strides.append(stride)
        left, stride = left // length, stride * length
    return np.lib.stride_tricks.as_strided(base, shape, strides[::-1])


class ReadOnlyView(NamedTuple):
    """Any function of the base that NumPy gives as a read-only view, such as `broadcast_to`."""

    read: Any
    permutes: bool = True

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        raise ValueError("assignment destination is read-only")

    def lay_out(self, base: np.ndarray) -> np.ndarray | None:
        return None


def view_of(x: Tensor, view: View) -> Tensor:
    """A view of an array; of a scalar, which has no memory to share, a new array."""
    return (x if x._form is Form.ARRAY else snapshot(x, Form.ARRAY))._view(view)


def transposed(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(axes)
    return view_of(x, TransposeView(axes, permutes=axes != tuple(range(len(axes)))))


def reshaped(x: Tensor, shape: Sequence[Dim], *, only_if_contiguous: bool = False) -> Tensor:
    """`x` in C order with a new shape: a view where NumPy gives one, else a copy.

    `only_if_contiguous` is the stricter test that `ravel` makes.
    """
    view = ReshapeView(tuple(shape))
    same_axes = [d for d in x._type.shape if d != 1] == [d for d in view.shape if d != 1]
    contiguous = _has_dense_base(x) and all(isinstance(step, ReshapeView) for step in x._views)
    if contiguous or (same_axes and not only_if_contiguous):
        return view_of(x, view)
    result = snapshot(view.read(x), Form.ARRAY)
    layout = layout_of(x)
    if layout is None or not is_static(view.shape):
        result._storage.share_with(x._storage)
        return result
    try:
        view.lay_out(layout)
    except ValueError:
        return result
    return result if only_if_contiguous and not layout.flags.c_contiguous else view_of(x, view)


def _has_dense_base(x: Tensor) -> bool:
    return x._storage.row_major or x._storage.node.type.ndim < 2


def layout_of(x: Tensor) -> np.ndarray | None:
    """An array with the strides that `x` has, and no memory behind it: it must never be read."""
    shape = x._storage.node.type.shape
    if not _has_dense_base(x) or not is_static(shape):
        return None
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    layout: np.ndarray | None = np.lib.stride_tricks.as_strided(
        np.empty(1, np.int8), shape, strides
    )
    for view in x._views:
        layout = None if layout is None else view.lay_out(layout)
    return layout


def fit(value: Operand, slot: TensorType) -> Tensor:
    """`value` cast and broadcast as an assignment to a slot of this type does."""
    value = cast_to(value, slot.dtype)
    shape = value._type.shape
    extra = max(len(shape) - slot.ndim, 0)
    if all(dim == 1 for dim in shape[:extra]):
        value = reshape_to(value, shape[extra:])
    return broadcast_to(value, slot.shape)


def write(destination: Tensor, value: Operand, key: Key | None = None, *indices: Tensor) -> None:
    """Overwrite the part of `destination` that `key` selects, by default all of it."""
    key = whole(destination._type.shape) if key is None else key
    value = fit(value, selected(destination._type, *[i._type for i in indices], key=key))
    if value.ndim == 1 and value._storage is destination._storage and not indices:
        value = _as_copied_in_place(destination._view(IndexView(key, ())), value)
    node = value._node
    # `a[i] += v` ends by assigning the view `a[i]` to itself.
    target = (destination._node, *[i._node for i in indices])
    is_own_part = node.op is index and node.operands == target and node.attrs.key == key
    if not (is_own_part and all(i.ndim == 0 for i in indices)):
        destination._store(assign_out_(destination, value, *indices, key=key))


def _as_copied_in_place(destination: Tensor, source: Tensor) -> Tensor:
    """What one vector gets from another on the same memory.

    NumPy buffers overlapping copies, except between vectors. Where their strides differ it may
    then read an element that it has already written, so we ask it which ones end up where.
    """
    vectors = (destination, source)
    if any(getattr(view, "indices", ()) for x in vectors for view in x._views):
        return source
    into, out_of = map(layout_of, vectors)
    if into is None or out_of is None or into.strides == out_of.strides:
        return source
    base = Tensor(source._storage.read())
    positions = np.arange(base._type.size).reshape(base._type.shape)
    into, out_of = (
        functools.reduce(lambda a, v: v.lay_out(a), x._views, positions) for x in vectors
    )
    buffered = out_of.copy()
    into[...] = out_of
    if np.array_equal(into, buffered):
        return source
    return index(reshape_to(base, [positions.size]), into, key=(OPERAND,))


def write_out(result: Any, out: Any) -> Any:
    """Store a call's result in its `out=` argument, with NumPy's checks."""
    if isinstance(result, tuple):
        return tuple(r if o is None else write_out(r, o) for r, o in zip(result, out, strict=True))
    out = out[0] if isinstance(out, tuple) else out
    result = as_tensor(result)
    if not isinstance(out, Tensor):
        raise TraceError(
            "a traced value cannot be written into a plain NumPy array; make the array inside "
            "the traced function, for example with np.zeros_like"
        )
    if out._form is not Form.ARRAY:
        raise TypeError("return arrays must be of ArrayType")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"Cannot cast output from {result.dtype!r} to {out.dtype!r} with casting rule "
            "'same_kind'"
        )
    if result.ndim > out.ndim:
        raise ShapeError(f"an output of shape {out._type.shape} cannot hold {result._type.shape}")
    write(out, result)
    return out
