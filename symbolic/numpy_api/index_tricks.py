"""Index arrays, `np.r_` and `np.c_`, and running a function along an axis."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import product
from gradsmith.symbolic.numpy_api import creation
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    computes,
    for_each,
    in_common,
    one_axis,
    positions,
    refuse_unless,
    with_rank,
)
from gradsmith.symbolic.numpy_api.calculus import linspace
from gradsmith.symbolic.ops.shape import arange, join, replaced, reshape_to, without
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor


@computes("diag_indices")
def diag_indices(n: Any, ndim: int = 2) -> tuple[Tensor, ...]:
    return tuple(creation.arange(n) for _ in range(ndim))


@computes("diag_indices_from")
def diag_indices_from(arr: Tensor) -> tuple[Tensor, ...]:
    if arr.ndim < 2 or len(set(arr._type.shape)) > 1:
        raise ShapeError("the array must have two or more dimensions, all of equal length")
    return tuple(arange(length=length) for length in arr._type.shape)


def _triangle_indices(name: str, *, upper: bool) -> None:
    @computes(f"{name}_indices")
    def indices(n: Any, k: Any = 0, m: Any = None) -> tuple[Tensor, ...]:
        return (
            ~creation.tri(n, m, k - 1, bool) if upper else creation.tri(n, m, k, bool)
        ).nonzero()

    @computes(f"{name}_indices_from")
    def indices_from(arr: Tensor, k: Any = 0) -> tuple[Tensor, ...]:
        if arr.ndim != 2:
            raise ShapeError("input array must be 2-d")
        return indices(arr.shape[0], k, arr.shape[1])


_triangle_indices("tril", upper=False)
_triangle_indices("triu", upper=True)


@computes("ix_")
def ix_(*args: Any) -> tuple[Tensor, ...]:
    def along(axis: int, item: Any) -> Tensor:
        x = as_array(item)
        if x.ndim != 1:
            raise ShapeError("Cross index must be 1 dimensional")
        x = x.nonzero()[0] if x.dtype == bool else positions(item) if x.size == 0 else x
        return reshape_to(x, replaced([1] * len(args), axis, x._type.size))

    return tuple(itertools.starmap(along, enumerate(args)))


def _listed(key: Any) -> list[Tensor]:
    """The entries of `np.r_[key]`, in their common dtype."""

    def entry(item: Any) -> Tensor:
        refuse_unless(not isinstance(item, str), f"the directive {item!r} of np.r_ or np.c_")
        if not isinstance(item, slice):
            return as_tensor(item)
        start = 0 if item.start is None else item.start
        if isinstance(item.step, complex):
            return linspace(start, item.stop, int(abs(item.step)))
        return creation.arange(start, item.stop, item.step)

    entries = [entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    return in_common(entries, np.result_type(*entries))


@computes("r_")
def r_(key: Any) -> Tensor:
    return join([with_rank(x, 1) for x in _listed(key)], 0)


@computes("c_")
def c_(key: Any) -> Any:
    columns = [x if x.ndim > 1 else reshape_to(x, (x._type.size, 1)) for x in _listed(key)]
    return np.concatenate(columns, -1)


@computes("apply_along_axis", form=Form.ARRAY)
def apply_along_axis(func1d: Any, axis: Any, arr: Tensor, *args: Any, **kwargs: Any) -> Any:
    axis = one_axis(axis, arr.ndim)
    outer = without(arr._type.shape, [axis])
    if 0 in outer:
        raise ShapeError("Cannot apply_along_axis when any iteration dimensions are 0")
    rows = np.moveaxis(arr, axis, -1).reshape(product(outer), arr._type.shape[axis])
    first = as_array(func1d(rows[0], *args, **kwargs))
    inner = first._type.shape
    results = creation.full((product(outer), *inner), first)

    def step(i: Any) -> None:
        results[i + 1] = func1d(rows[i + 1], *args, **kwargs)

    for_each(product(outer) - 1, step)
    added = range(-len(inner), 0)
    return np.moveaxis(results.reshape((*outer, *inner)), added, range(axis, axis + len(inner)))
