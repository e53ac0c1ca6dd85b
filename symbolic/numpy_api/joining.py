"""Joining arrays, and splitting them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, canonical, dim_min, exact_quotient, may_equal
from gradsmith.symbolic.numpy_api import creation
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, as_array, in_common, refuse_unless
from gradsmith.symbolic.numpy_api.axes import flattened, laid_along, on_axis, one_axis, with_rank
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops.shape import conform, join, replaced, reshape_to
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor
from gradsmith.symbolic.tracer.views import ReadOnlyView, view_of


def _parts(arrays: Iterable[Operand]) -> list[Tensor]:
    parts = [as_array(part) for part in arrays]
    if not parts:
        raise ValueError("need at least one array to concatenate")
    return parts


@computes("concatenate")
def concatenate(
    arrays: Iterable[Operand],
    axis: int | None = 0,
    *,
    dtype: DTypeArg = None,
    casting: str = "same_kind",
) -> Tensor:
    if axis is None:  # only here do Python numbers stay weak
        dtype = dtype or np.result_type(*map(as_tensor, arrays))
        return join(in_common(map(flattened, _parts(arrays)), dtype, casting), 0)
    parts = in_common(_parts(arrays), dtype, casting)
    if not all(part.ndim for part in parts):
        raise ShapeError("zero-dimensional arrays cannot be concatenated")
    return join(parts, one_axis(axis, parts[0].ndim))


@computes("stack")
def stack(
    arrays: Iterable[Operand], axis: int = 0, *, dtype: DTypeArg = None, casting: str = "same_kind"
) -> Tensor:
    parts = in_common(_parts(arrays), dtype, casting)
    at = one_axis(axis, parts[0].ndim + 1)
    return join([reshape_to(x, (*x._type.shape[:at], 1, *x._type.shape[at:])) for x in parts], at)


@computes("hstack")
def hstack(tup: Iterable[Operand], *, dtype: DTypeArg = None, casting: str = "same_kind") -> Tensor:
    parts = [with_rank(part, 1) for part in _parts(tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


@computes("vstack row_stack")
def vstack(tup: Iterable[Operand], *, dtype: DTypeArg = None, casting: str = "same_kind") -> Tensor:
    return concatenate([with_rank(part, 2) for part in _parts(tup)], dtype=dtype, casting=casting)


@computes("dstack")
def dstack(tup: Iterable[Operand]) -> Tensor:
    return concatenate([np.atleast_3d(part) for part in _parts(tup)], 2)


def _as_columns(x: Tensor) -> Tensor:
    return x if x.ndim > 1 else laid_along(x, 0, 2)


@computes("column_stack")
def column_stack(tup: Iterable[Operand]) -> Tensor:
    return concatenate(map(_as_columns, _parts(tup)), 1)


@computes("append")
def append(arr: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    return concatenate([arr, values], axis)


@computes("block", form=Form.ARRAY)
def block(arrays: object) -> Tensor:
    def assembled(item: object) -> tuple[Tensor, int]:
        """The item as one array, and how deeply its lists nest."""
        if isinstance(item, tuple):
            raise TypeError("only lists can be used to arrange blocks, not tuples")
        if not isinstance(item, list):
            return as_array(item), 0
        rows = [assembled(row) for row in item]
        if len({depth for _, depth in rows}) != 1:
            raise ValueError("the lists of blocks are empty, or their depths are mismatched")
        depth = rows[0][1] + 1
        ndim = max(depth, *(x.ndim for x, _ in rows))
        return concatenate([with_rank(x, ndim) for x, _ in rows], -depth), depth

    return assembled(arrays)[0]


def _listed(key: object) -> list[Tensor]:
    """The entries of `np.r_[key]`, in their common dtype."""

    def entry(item: object) -> Tensor:
        refuse_unless(not isinstance(item, str), f"the directive {item!r} of np.r_ or np.c_")
        if not isinstance(item, slice):
            return as_tensor(item)
        start = 0 if item.start is None else item.start
        if isinstance(item.step, complex):
            return as_tensor(creation.linspace(start, item.stop, int(abs(item.step))))
        return creation.arange(start, item.stop, item.step)

    entries = [entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    return in_common(entries, np.result_type(*entries))


@computes("r_")
def r_(key: object) -> Tensor:
    return join([with_rank(x, 1) for x in _listed(key)], 0)


@computes("c_")
def c_(key: object) -> Tensor:
    return concatenate(map(_as_columns, _listed(key)), -1)


def _pieces(ary: Tensor, bounds: Sequence[Dim | Tensor | None], axis: int) -> list[Tensor]:
    return [ary[on_axis(axis, slice(*pair))] for pair in itertools.pairwise(bounds)]


def _count(sections: Any) -> int | None:
    """The number of sections, or None if the argument lists positions."""
    if isinstance(sections, list | tuple) or np.ndim(sections):
        return None
    if int(sections) <= 0:
        raise ValueError("number sections must be larger than 0.")
    return int(sections)


@may_alias("array_split")
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis, count = one_axis(axis, ary.ndim), _count(indices_or_sections)
    if count is None:
        return _pieces(ary, [0, *indices_or_sections, None], axis)
    length = ary._type.shape[axis]
    each = exact_quotient(length, count)
    extra = canonical(length - each * count)
    return _pieces(ary, [canonical(i * each + dim_min(i, extra)) for i in range(count + 1)], axis)


@may_alias("split")
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis, count = one_axis(axis, ary.ndim), _count(indices_or_sections)
    if count is not None:
        length = ary._type.shape[axis]
        even = canonical(exact_quotient(length, count) * count)
        if not may_equal(even, length):
            raise ShapeError("array split does not result in an equal division")
        if even != length:  # known only at run time
            shape = replaced(ary._type.shape, axis, even)
            ary = view_of(ary, ReadOnlyView(lambda base: conform(base, shape)))
    return array_split(ary, indices_or_sections, axis)


def _split_along(name: str, axis: int, ndim: int) -> None:
    @may_alias(name)
    def split_along(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
        if ary.ndim < ndim:
            raise ShapeError(f"{name} only works on arrays of {ndim} or more dimensions")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


_split_along("vsplit", axis=0, ndim=2)
_split_along("hsplit", axis=1, ndim=1)
_split_along("dsplit", axis=2, ndim=3)


@may_alias("unstack")
def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(np.moveaxis(x, axis, 0))
