"""How the ops on whole arrays take a batch axis.

Each function gives the batched result, or None where it has no better way than the general one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.rewrite.batching.lanes import Lanes, Value, batch_first
from gradsmith.symbolic.ir.dims import Shape, product
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import Subscripts, contract, contract_by
from gradsmith.symbolic.ops.factorising import solve_banded, solve_triangular
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    Span,
    add_at,
    assign_out_,
    index,
    index_axes_start,
)
from gradsmith.symbolic.ops.ordering import searchsorted
from gradsmith.symbolic.ops.shape import Axes, inverse, permute, spread
from gradsmith.symbolic.ops.solving import solve
from gradsmith.symbolic.ops.sparse import sparse_matmul
from gradsmith.symbolic.ops.sparse_solving import sparse_solve
from gradsmith.symbolic.ops.stacking import pick
from gradsmith.symbolic.tracer.tensor import Tensor


def moved_along(axes: Any) -> Any:
    """An axis or a tuple of them, once there is a new first axis."""
    if isinstance(axes, tuple):
        return tuple(map(moved_along, axes))
    return axes + 1 if axes >= 0 else axes


def _reshape(lanes: Lanes, x: Value, *, shape: Shape) -> Tensor:
    return ops.reshape_to(Tensor(x.node), (lanes.size, *shape))


def _require_shape(lanes: Lanes, x: Value, *, shape: Shape) -> Tensor:
    return ops.conform(Tensor(x.node), (lanes.size, *shape))


def _transpose(lanes: Lanes, x: Value, *, axes: Axes) -> Tensor:
    return permute(Tensor(x.node), (0, *moved_along(axes)))


def _broadcast(lanes: Lanes, x: Value, *, axes: Axes, shape: Shape) -> Tensor:
    return spread(Tensor(x.node), moved_along(axes), (lanes.size, *shape))


def _contract(
    lanes: Lanes, a: Value, b: Value, *, subscripts: Subscripts, masks: tuple[bool, bool]
) -> Tensor:
    left, right, out = (
        ("lane", *letters) if batched else letters
        for letters, batched in zip(subscripts, (a.batched, b.batched, True), strict=True)
    )
    return contract_by(Tensor(a.node), left, Tensor(b.node), right, out, masks)


def _selection(
    lanes: Lanes, indices: Sequence[Value], key: Key
) -> tuple[list[Tensor], Key, Sequence[int]]:
    """The indices and key that select from each lane of an array what `key` selects from one.

    Last comes the order of the selection's axes that puts the batch axis before the usual ones.
    """
    spans = sum(isinstance(entry, Span) for entry in key)
    count = indices[0].node.type.ndim - indices[0].batched if indices else 0
    if any(i.batched for i in indices):
        arrays = [lanes.full(i) for i in indices]
        own_lane = spread(lanes.numbers(), range(1, 1 + count), arrays[0]._type.shape)
        rest = range(1 + count, 1 + count + spans)
        at = index_axes_start(key)
        order = [0, *rest[:at], *range(1, 1 + count), *rest[at:]]
        return [own_lane, *arrays], (OPERAND, *key), order
    key = (Span(0, lanes.size), *key)
    axis = 0 if index_axes_start(key) else count
    order = [axis, *ops.without(range(1 + count + spans), [axis])]
    return [Tensor(i.node) for i in indices], key, order


def _reading(op: Op) -> Callable[..., Tensor]:
    def read(lanes: Lanes, x: Value, *indices: Value, key: Key) -> Tensor:
        if not x.batched:
            picked = op(Tensor(x.node), *map(lanes.full, indices), key=key)
            return permute(picked, batch_first(picked, index_axes_start(key)))
        arrays, key, order = _selection(lanes, indices, key)
        return permute(op(Tensor(x.node), *arrays, key=key), order)

    return read


def _writing(op: Op) -> Callable[..., Tensor]:
    def write(lanes: Lanes, destination: Value, source: Value, *indices: Value, key: Key) -> Tensor:
        arrays, key, order = _selection(lanes, indices, key)
        written = permute(lanes.full(source), inverse(order))
        return op(lanes.full(destination), written, *arrays, key=key)

    return write


def _on_columns(op: Op) -> Callable[..., Tensor | None]:
    """For an op that applies one matrix to each column of its last operand: lanes are columns."""

    def apply(lanes: Lanes, *operands: Value, **attrs: object) -> Tensor | None:
        if any(value.batched for value in operands[:-1]):
            return None
        *shared, x = (Tensor(value.node) for value in operands)
        is_vector = x.ndim <= max(shared[0].ndim, 2)
        x = permute(x, (*range(1, x.ndim), 0))
        first_column = -1 if is_vector else -2
        stack, columns = x._type.shape[:first_column], x._type.shape[first_column:]
        y = op(*shared, ops.reshape_to(x, (*stack, product(columns))), **attrs)
        y = ops.reshape_to(y, (*y._type.shape[:-1], *columns))
        return permute(y, batch_first(y, y.ndim - 1))

    return apply


def _searchsorted(lanes: Lanes, edges: Value, x: Value, *, side: str) -> Tensor | None:
    return None if edges.batched else searchsorted(Tensor(edges.node), Tensor(x.node), side=side)


ARRAY_RULES: dict[Op, Callable[..., Tensor | None]] = {
    **{op: _on_columns(op) for op in (solve, solve_triangular, solve_banded, sparse_matmul)},
    sparse_solve: _on_columns(sparse_solve),
    searchsorted: _searchsorted,
    ops.reshape: _reshape,
    ops.require_shape: _require_shape,
    ops.transpose: _transpose,
    ops.broadcast: _broadcast,
    contract: _contract,
    index: _reading(index),
    pick: _reading(pick),
    assign_out_: _writing(assign_out_),
    add_at: _writing(add_at),
}
