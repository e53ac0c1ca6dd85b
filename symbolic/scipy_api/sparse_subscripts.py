"""Reading and writing the part of a traced sparse matrix that a key selects."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.types import BOOL
from gradsmith.symbolic.ops.shape import arange, cast_to, filled
from gradsmith.symbolic.ops.sparse import matches
from gradsmith.symbolic.scipy_api.sparse_layouts import (
    Edited,
    Layout,
    Triplets,
    length_of,
    overwritten,
    sums_at,
)
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot

_ALL = slice(None)


def _is_all(entry: object) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None


def _pair(key: Any) -> tuple[Any, Any]:
    entries = list(key) if isinstance(key, tuple) else [key]
    if any(x is Ellipsis for x in entries):
        at = next(i for i, x in enumerate(entries) if x is Ellipsis)
        entries[at : at + 1] = [_ALL] * (3 - len(entries))
    if len(entries) > 2 or any(x is None for x in entries):
        raise IndexError("a traced sparse matrix takes at most two indices, and no new axis")
    entries = [x if isinstance(x, slice) or type(x) is int else _as_index(x) for x in entries]
    if len(entries) == 1 and getattr(entries[0], "ndim", 0) == 2 and entries[0].dtype == bool:
        return np.nonzero(entries[0])
    first, second = [*entries, _ALL][:2]
    return first, second


def _as_index(entry: Any) -> Tensor | int:
    x = as_tensor(np.zeros(0, int) if isinstance(entry, list) and not entry else entry)
    return int(x) if x._node.is_constant and not x.ndim and x.dtype.kind in "iu" else x


@dataclasses.dataclass
class Selection:
    """What a key selects from a layout."""

    layout: Layout
    key: tuple[Any, Any]

    @classmethod
    def of(cls, layout: Layout, key: object) -> Selection:
        return cls(layout, _pair(key))

    def example_key(self) -> tuple[object, ...]:
        """A key of the same sort for a 2 by 2 matrix, to ask SciPy for the result's class."""

        def example(entry: Any) -> object:
            if isinstance(entry, slice):
                return _ALL
            shape = [1 if dim == 1 else 2 for dim in as_tensor(entry)._type.shape]
            return np.zeros(shape, int) if shape else 0

        return tuple(map(example, self.key))

    @property
    def place(self) -> tuple[int, int] | None:
        """The one place that is selected, if that is known."""
        dims = self.layout.dims
        if not is_static((*self.key, *dims)):
            return None
        for at, dim in zip(self.key, dims, strict=True):
            if not -dim <= at < dim:
                raise IndexError(f"index ({at}) out of range")
        return self.key[0] % dims[0], self.key[1] % dims[1]

    @property
    def is_block(self) -> bool:
        """Whether each selected row is paired with each selected column."""
        if any(isinstance(x, slice) or not np.ndim(x) for x in self.key):
            return True
        rows, columns = (x._type.shape for x in self.key)
        return rows[1:] == (1,) and columns[:-1] in ((), (1,))

    def positions(self) -> list[Tensor]:
        """The rows and the columns: two vectors for a block, else two arrays of one shape."""
        pairs = zip(self.layout.dims, self.key, strict=True)
        found = [arange(length=dim)[entry] for dim, entry in pairs]
        return [x.reshape(-1) for x in found] if self.is_block else np.broadcast_arrays(*found)

    def block(self) -> Triplets:
        entries = self.layout.triplets().copy()
        for entry, wanted in zip(self.key, self.positions(), strict=True):
            if not _is_all(entry):
                at, rows = matches(entries.places[0], wanted, entries.dims[0])
                shape = wanted.shape[0], entries.shape[1]
                entries = Triplets(entries.data[at], rows, entries.columns[at], shape)
            entries = entries.transposed()
        return entries

    def element(self) -> Tensor:
        layout, place = self.layout, self.place
        if place is not None and isinstance(layout, Edited):
            if place in layout.edits:
                return layout.edits[place]
            layout = layout.base
        entries = layout.triplets()
        if place is not None and length_of(entries.data) == 0:
            return as_tensor(layout.dtype.type(0))
        row, column = place or [x[0] for x in self.positions()]
        is_there = (entries.rows == row) & (entries.columns == column)
        return entries.kept(is_there).data.sum(dtype=layout.dtype)

    def elements(self) -> Tensor:
        """The values at pairs of rows and columns."""
        rows, columns = self.positions()
        entries, (height, width) = self.layout.triplets(), self.layout.dims
        wanted = (rows * as_tensor(width) + columns).reshape(-1)
        to, at = matches(wanted, entries.keys, height * width)
        return sums_at(entries.data[at], to, length_of(wanted)).reshape(rows.shape)

    def _cleared(self) -> Triplets:
        """The matrix with zeros in the block."""
        entries, inside = self.layout.triplets(), []
        for dim, wanted, at in zip(entries.dims, self.positions(), entries.places, strict=True):
            is_wanted = filled(False, BOOL.with_shape([dim]))
            is_wanted[wanted] = True
            inside.append(is_wanted[at])
        return entries.kept(~(inside[0] & inside[1]))

    def written(self, value: Operand | Triplets) -> Layout:
        """The matrix with `value` in the selection."""
        layout, place = self.layout, self.place
        if isinstance(value, Triplets):
            rows, columns = self.positions()
            are_distinct = all(isinstance(x, slice) or not np.ndim(x) for x in self.key)
            if are_distinct and value.dims == (length_of(rows), length_of(columns)):
                data = cast_to(value.data, layout.dtype)
                new = Triplets(data, rows[value.rows], columns[value.columns], layout.shape)
                return Triplets.joined([self._cleared(), new], layout.shape)
            value = value.dense()
        value = snapshot(cast_to(value, layout.dtype))
        if place is not None:
            edited = layout if isinstance(layout, Edited) else Edited(layout, {}, layout.shape)
            edited.edits[place] = value.reshape(())[()]
            return edited
        if self.is_block and value._node.is_constant and not np.asarray(value).any():
            return self._cleared()
        rows, columns = self.positions()
        if self.is_block:
            rows, columns = np.broadcast_arrays(rows[:, None], columns)
        if value.ndim and value._type.size == rows._type.size and _is_a_line(rows):
            value = value.reshape(rows.shape)  # a row fits a column
        data = np.broadcast_to(value, rows.shape)
        new = Triplets(data.reshape(-1), rows.reshape(-1), columns.reshape(-1), layout.shape)
        return overwritten(layout.triplets(), new)


def _is_a_line(x: Tensor) -> bool:
    return sum(dim != 1 for dim in x._type.shape) <= 1
