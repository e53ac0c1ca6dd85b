"""`x[key]`, `x[key] = value` and `np.add.at`: NumPy's index expressions as keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical, dim_max, dim_min
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    Span,
    add_at,
    index,
    index_axes_start,
    selected,
    whole,
)
from gradsmith.symbolic.ops.shape import (
    broadcast_shapes,
    broadcast_to,
    cast_to,
    conform,
    inverse,
    permute,
    reshape_to,
)
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.size_checks import require_in_bounds
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_dim, as_tensor, snapshot
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in
from gradsmith.symbolic.tracer.views import IndexView, ReshapeView, fit, view_of, write

Entry: TypeAlias = int | slice | Tensor | EllipsisType | None  # of an index expression


class Selection(NamedTuple):
    """An index expression: a key, then a transpose and new axes that make NumPy's `shape`."""

    key: Key
    indices: tuple[Tensor, ...]
    order: tuple[int, ...]
    shape: Shape
    copies: bool  # advanced indexing
    is_element: bool

    def fit(self, x: Tensor, value: Operand) -> Tensor:
        """`value` as the source of a write through the key."""
        slot = selected(x._type, *[i._type for i in self.indices], key=self.key)
        value = fit(value, TensorType(self.shape, x.dtype))
        return permute(reshape_to(value, [slot.shape[a] for a in self.order]), inverse(self.order))


def _items(expression: object) -> tuple[object, ...]:
    return expression if isinstance(expression, tuple) else (expression,)


def _as_entry(item: object) -> Entry:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, list | tuple) and not item:
        item = np.zeros(0, np.int64)
    entry = as_tensor(item)
    if entry.dtype.kind not in "biu":
        raise IndexError("only integers, slices, `...`, None and integer or boolean arrays index")
    if entry.dtype == bool and not entry.ndim:
        raise TraceError(
            "a single boolean beside other indices is not supported; use `if` or np.where"
        )
    return int(entry) if not entry.ndim and entry._node.is_constant else entry


def _is_mask(entry: object) -> TypeGuard[Tensor]:
    return isinstance(entry, Tensor) and entry.dtype == bool


def _entries(shape: Shape, expression: object) -> Iterator[Any]:
    """The expression with one entry an axis, besides None and an `...` left to separate them."""
    items = [_as_entry(item) for item in _items(expression)]
    picking = [item for item in items if item is not None and item is not Ellipsis]
    used = sum([item.ndim if _is_mask(item) else 1 for item in picking])
    ellipses = sum(item is Ellipsis for item in items)
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {used} were indexed"
        )
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    axis = 0
    for item in items:
        if item is Ellipsis:
            yield from [*[slice(None)] * (len(shape) - used), item]
            axis += len(shape) - used
        elif _is_mask(item):
            try:
                mask = conform(item, shape[axis : axis + item.ndim], IndexError)
            except ValueError as error:
                raise IndexError(f"boolean index did not match indexed array: {error}") from None
            yield from np.nonzero(mask)
            axis += item.ndim
        else:
            yield item
            axis += item is not None
    yield from [slice(None)] * (len(shape) - axis)


def _known(bound: Dim | Tensor | None) -> Dim | Tensor | None:
    """A slice bound as None, an int, a SymPy expression or, if it depends on data, a tensor."""
    if bound is None or (isinstance(bound, Tensor) and not bound._node.is_constant):
        return bound
    dim = as_dim(bound)
    return as_tensor(dim) if not isinstance(dim, int) and not dim.is_nonnegative else dim


def _span(part: slice, size: Dim) -> Span:
    compile_ints_in([part.step])
    start, stop, step = map(_known, (part.start, part.stop, 1 if part.step is None else part.step))
    if type(step) is not int:
        raise TraceError("a slice's step must be known while tracing; index with np.arange instead")
    if step == 0:
        raise ValueError("slice step cannot be zero")
    if all(value is None or type(value) is int for value in (start, stop, size)):
        positions = range(size)[slice(start, stop, step)]
        length = len(positions)
        return Span(positions[0] if length else 0, length, step if length > 1 else 1)
    if step < 0:
        # The same positions as a forward slice of the reversed axis.
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
        forward = _span(slice(start, stop, -step), size)
        return Span(dim_max(size - 1 - forward.start, 0), forward.length, step)
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        return _run_time_span(start, stop, step, as_tensor(size))
    first = 0 if start is None else dim_max(size + start, 0) if _negative(start) else start
    end = size if stop is None else size + stop if _negative(stop) else dim_min(stop, size)
    return Span(first, canonical((dim_max(end - first, 0) + step - 1) // step), step)


def _negative(bound: Dim) -> bool:
    return type(bound) is int and bound < 0


def _run_time_span(start: Operand, stop: Operand, step: int, size: Tensor) -> Span:
    def position(bound: Operand) -> Operand:
        if isinstance(bound, Tensor):
            if bound.ndim or bound.dtype.kind not in "iu":
                raise TypeError("slice indices must be integers or None")
            bound = cast_to(bound, np.int64)
            return np.where(bound < 0, np.maximum(bound + size, 0), bound)
        return np.maximum(size + bound, 0) if _negative(bound) else bound

    end = size if stop is None else np.minimum(position(stop), size)
    first = 0 if start is None else position(start)
    length = end if start is None else np.maximum(end - first, 0)
    return Span(as_dim(first), as_dim(length if step == 1 else (length + step - 1) // step), step)


def _check_single_positions(key: Sequence[object], indices: list[Tensor], shape: Shape) -> None:
    """NumPy checks a single position even beside an empty index array, which broadcasts it away."""
    axes = [axis for axis, entry in enumerate(key) if entry is OPERAND]
    for axis, position in zip(axes, indices, strict=True):
        if not position.ndim:
            require_in_bounds(position, axis, shape[axis])


def select(x: Tensor, expression: object) -> Selection:
    """What an index expression selects from `x`."""
    entries = list(_entries(x._type.shape, expression))
    key: list[Any] = []
    indices: list[Tensor] = []
    lengths: list[Dim] = []  # of the result's axes, those of the index arrays left out
    first_pick = None
    for entry in entries:
        if entry is None:
            lengths.append(1)
        elif entry is not Ellipsis:
            size = x._type.shape[len(key)]
            if isinstance(entry, slice):
                key.append(_span(entry, size))
                lengths.append(key[-1].length)
                continue
            first_pick = len(lengths) if first_pick is None else first_pick
            if type(entry) is int and type(size) is int:
                if not -size <= entry < size:
                    raise IndexError(
                        f"index {entry} is out of bounds for axis {len(key)} with size {size}"
                    )
                key.append(entry % size)
            else:
                key.append(OPERAND)
                indices.append(snapshot(cast_to(entry, np.int64)))
    try:
        common = broadcast_shapes((), *[i._type.shape for i in indices])
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing arrays: {error}") from None
    if any(type(dim) is not int or dim == 0 for dim in common):
        _check_single_positions(key, indices, x._type.shape)
    picks = [n for n, entry in enumerate(entries) if isinstance(entry, int | Tensor)]
    adjacent = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    at = (first_pick or 0) if adjacent else 0
    order = list(range(sum(isinstance(entry, Span) for entry in key) + len(common)))
    if not adjacent:  # None and `...` separate index arrays although the key does not hold them
        start = index_axes_start(tuple(key))
        order.sort(key=lambda axis: not start <= axis < start + len(common))
    return Selection(
        tuple(key),
        tuple(broadcast_to(i, common) for i in indices),
        tuple(order),
        (*lengths[:at], *common, *lengths[at:]),
        copies=bool(common),
        is_element=len(picks) == len(entries) and not common,
    )


def _holds_scalar_array(expression: object) -> bool:
    """Whether an index is a 0-d array, for which NumPy copies; in a symbolic graph none is."""
    scope = current_scope()
    return bool(scope and scope.root.isolated) and any(
        isinstance(item, np.ndarray) or (isinstance(item, Tensor) and item._form is Form.ARRAY)
        for item in _items(expression)
    )


def _is_single_boolean(expression: object) -> bool:
    """Such an index is a mask for a new axis of length 1."""
    return isinstance(expression, bool | np.bool) or (_is_mask(expression) and not expression.ndim)


@overloads("operator.getitem")
def getitem(x: Tensor, expression: object) -> Tensor:
    if _is_single_boolean(expression):
        return x[None][as_tensor(expression)[None]]
    part = select(x, expression)
    if part.is_element:
        return index(x, *part.indices, key=part.key) if part.key else snapshot(x, Form.SCALAR)
    if part.copies:
        result = reshape_to(permute(index(x, *part.indices, key=part.key), part.order), part.shape)
        result._storage.row_major = x._row_major and index_axes_start(part.key) == 0
        return result
    if _holds_scalar_array(expression):
        return snapshot(reshape_to(index(x, *part.indices, key=part.key), part.shape), Form.ARRAY)
    if part.key != whole(x._type.shape):
        x = view_of(x, IndexView(part.key, part.indices))
        if x._type.shape == part.shape:
            return x
    return view_of(x, ReshapeView(part.shape))


@overloads("operator.setitem")
def setitem(x: Tensor, expression: object, value: Operand) -> None:
    if x._form is not Form.ARRAY:
        raise TypeError(f"a {x.dtype} scalar does not support item assignment")
    if type(value) not in (bool, int, float):
        value = as_tensor(value)
    mask = expression if _is_mask(expression) and not expression._node.is_constant else None
    if mask is not None and mask._type.shape == x._type.shape and not np.ndim(value):
        write(x, np.where(mask, cast_to(value, x.dtype), x))  # no size depends on data
    elif _is_single_boolean(expression):
        x[None][as_tensor(expression)[None]] = value
    else:
        part = select(x, expression)
        write(x, part.fit(x, value), part.key, *part.indices)


def add_into(x: Tensor, expression: object, value: Operand) -> None:
    """`np.add.at`: repeated indices add up."""
    part = select(x, expression)
    x._store(add_at(x, part.fit(x, value), *part.indices, key=part.key))
