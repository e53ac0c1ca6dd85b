"""Folding constant index arithmetic: gathers become slices, and elements are read at their source.

Every read stays an `index`, so a derivative discards the same values before and after.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.passes.building import (
    permuted,
    reshaped,
    side_by_side,
)
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.interpreter import quiet_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    Span,
    add_at,
    assign_out_,
    index,
    index_axes_start,
    whole,
)
from gradsmith.symbolic.ops.shape import (
    broadcast,
    concatenate,
    inverse,
    reshape,
    transpose,
    without,
)
from gradsmith.symbolic.ops.stacking import pick

Positions: TypeAlias = NDArray[np.int64]
READS, WRITES = (index, pick), (assign_out_, add_at)
_MOST_POSITIONS = 1 << 21
_FEWEST_ROWS = 4


def indices_of(node: Node) -> tuple[Node, ...]:
    """The index operands of a read or a write."""
    return node.operands[1 if node.op in READS else 2 :]


def has_static_key(node: Node) -> bool:
    """Whether a read or write depends on no size that is unknown now."""
    spans = [dim for entry in node.attrs.key if isinstance(entry, Span) for dim in entry]
    fixed = [entry for entry in node.attrs.key if entry is not OPERAND and type(entry) is not Span]
    return is_static([*spans, *fixed, *[dim for x in node.operands for dim in x.type.shape]])


def known_positions(node: Node, length: int) -> Positions | None:
    """The value of an index operand, counted from the front, if it is constant and in range."""
    if not (node.is_constant and 0 < node.type.size <= _MOST_POSITIONS):
        return None
    value = current_session().remember((known_positions, node), lambda: quiet_value(node))
    if value is None or not -length <= np.min(value) <= np.max(value) < length:
        return None
    return np.asarray(value) % length


class _Entry(NamedTuple):
    """An index array as a plain entry of a key, which stands for these axes of the array."""

    entry: Span | int | Node
    axes: tuple[int, ...] = ()


def _as_entry(operand: Node, length: int) -> _Entry | None:
    if not operand.is_constant:
        while operand.op is broadcast:
            operand = operand.operands[0]
        return None if operand.type.shape else _Entry(operand)
    positions = known_positions(operand, length)
    if positions is None:
        return None
    axes = tuple(a for a in range(positions.ndim) if np.diff(positions, axis=a).any())
    flat = positions[tuple(slice(None) if a in axes else 0 for a in range(positions.ndim))].ravel()
    if not axes:
        return _Entry(int(flat[0]))
    step = int(flat[1] - flat[0])
    return _Entry(Span(int(flat[0]), len(flat), step), axes) if all(np.diff(flat) == step) else None


def _with_slices(node: Node) -> Node:
    """A read or write whose index arrays step evenly, each along its own axes, by slices."""
    key, arrays = node.attrs.key, indices_of(node)
    shape, at = arrays[0].type.shape, index_axes_start(key)
    remaining = iter(arrays)
    new_key: list[Any] = []
    scalars: list[Node] = []
    order: list[int] = []  # the old selection's axes, as the new one runs through them
    spans = iter(without(range(len(key) + len(shape)), range(at, at + len(shape))))
    for entry, length in zip(key, node.operands[0].type.shape, strict=True):
        if isinstance(entry, Span):
            order.append(next(spans))
        elif entry is OPERAND:
            found = _as_entry(next(remaining), length)
            if found is None:
                return node
            entry = found.entry
            order += [at + axis for axis in found.axes]
            if isinstance(entry, Node):
                scalars.append(entry)
                entry = OPERAND
        new_key.append(entry)
    order += [at + axis for axis, dim in enumerate(shape) if dim == 1]
    selection = (node if node.op in READS else node.operands[1]).type.shape
    if sorted(order) != list(range(len(selection))):
        return node
    if node.op in READS:
        part = node.op.node(node.operands[0], *scalars, key=tuple(new_key))
        return permuted(reshaped(part, [selection[axis] for axis in order]), inverse(order))
    lengths = [entry.length for entry in new_key if isinstance(entry, Span)]
    source = reshaped(permuted(node.operands[1], order), lengths)
    return node.op.node(node.operands[0], source, *scalars, key=tuple(new_key))


def _before_read(node: Node, position: Sequence[int]) -> Key | None:
    """Where an element of a read's result lies in its operand."""
    key, arrays = node.attrs.key, list(indices_of(node))
    at, rank = index_axes_start(key), arrays[0].type.ndim if arrays else 0
    along_spans = iter(without(position, range(at, at + rank)))
    found = []
    for entry, length in zip(key, node.operands[0].type.shape, strict=True):
        if isinstance(entry, Span):
            entry = entry.start + entry.step * next(along_spans)
        elif entry is OPERAND:
            positions = known_positions(arrays.pop(0), length)
            if positions is None:
                return None
            entry = int(positions[tuple(position[at : at + rank])])
        found.append(entry)
    return tuple(found)


def _before(node: Node, position: Any) -> Key | None:
    """Where an element of `node` lies in its operand, if the op only moves elements."""
    if node.op not in (index, reshape, transpose) or node.label:
        return None
    shape = node.operands[0].type.shape
    if not (shape and is_static(shape)):
        return None
    if node.op is index:
        return _before_read(node, position) if has_static_key(node) else None
    if node.op is transpose:
        return tuple(position[axis] for axis in inverse(node.attrs.axes))
    flat = sum(p * math.prod(node.type.shape[axis + 1 :]) for axis, p in enumerate(position))
    return tuple(map(int, np.unravel_index(flat, shape)))


def _at_source(element: Node) -> Node:
    array, position = element.operands[0], element.attrs.key
    while (earlier := _before(array, position)) is not None:
        array, position = array.operands[0], earlier
    return index.node(array, key=position)


def _as_row(node: Node) -> tuple[Node, int] | None:
    """The array of which `node` is a whole row, perhaps reshaped, and that row's number."""
    read = node.operands[0] if node.op is reshape and not node.label else node
    if read.op is not index or read.label or not read.attrs.key or not has_static_key(read):
        return None
    number, *rest = read.attrs.key
    is_row = type(number) is int and tuple(rest) == whole(read.operands[0].type.shape[1:])
    return (read.operands[0], number) if is_row else None


def _with_rows_merged(node: Node) -> Node:
    """A concatenation in which each run of an array's consecutive rows is one slice."""
    axis = node.attrs.axis
    parts: list[Node] = []

    def run_of(numbered: tuple[int, Node]) -> Any:
        position, part = numbered
        row = _as_row(part)
        return row and (row[0], row[1] - position, part.type)

    for key, numbered in itertools.groupby(enumerate(node.operands), run_of):
        positions, run = zip(*numbered, strict=True)
        if key is None or len(run) < _FEWEST_ROWS:
            parts += run
            continue
        array, offset, (shape, _) = key
        span = Span(positions[0] + offset, len(run))
        rows = index.node(array, key=(span, *whole(array.type.shape[1:])))
        parts.append(side_by_side(reshaped(rows, (len(run), *shape)), axis))
    if len(parts) == len(node.operands):
        return node
    return concatenate.node(*parts, axis=axis) if parts[1:] else parts[0]


def _folded(node: Node) -> Node:
    if node.op is concatenate and not node.label and is_static(node.type.shape):
        return _with_rows_merged(node)
    if node.op not in (*READS, *WRITES) or node.label or not has_static_key(node):
        return node
    if indices_of(node) and not node.is_constant:
        node = _with_slices(node)
    is_element = node.op is index and not (node.type.shape or indices_of(node))
    return _at_source(node) if is_element and node.attrs.key else node


def fold_indices(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with constant index arithmetic done, in bodies too."""
    return transform(in_bodies(outputs, fold_indices), _folded)


def _without_whole_key(node: Node) -> Node:
    if node.op not in (index, *WRITES) or indices_of(node):
        return node
    if node.attrs.key != whole(node.operands[0].type.shape):
        return node
    if node.op is index:
        return node.operands[0]
    return node.operands[1] if node.op is assign_out_ or is_known_zero(node.operands[0]) else node


def _as_index(node: Node) -> Node:
    return index.node(*node.operands, key=node.attrs.key) if node.op is pick else node


def erase_picks(outputs: Sequence[Node]) -> list[Node]:
    return transform(in_bodies(outputs, erase_picks), _as_index)


def erase_markers(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` without picks, nor reads and writes of everything, which matter only to sweeps."""
    return transform(in_bodies(outputs, erase_markers), lambda x: _without_whole_key(_as_index(x)))
