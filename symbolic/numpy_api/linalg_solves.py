"""Solves, inverses and determinants from `numpy.linalg`, and helpers for all linear algebra."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import may_equal, product
from gradsmith.symbolic.ops import solving as ops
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
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def float_dtype(*arrays: Any) -> np.dtype[Any]:
    """The dtype of a `numpy.linalg` result."""
    dtypes = [as_tensor(array).dtype for array in arrays]
    for dtype in dtypes:
        if dtype.kind in "fc" and dtype.char not in "fdFD":
            raise TypeError(f"array type {dtype.name} is unsupported in linalg")
    return np.result_type(*[dtype if dtype.kind in "fc" else float for dtype in dtypes])


def matrices(a: Any, dtype: Any = None, *, square: bool = True) -> Tensor:
    """`a` as a stack of matrices of a float dtype, with NumPy's errors."""
    a = as_tensor(a)
    shape = a._type.shape
    if a.ndim < 2:
        raise np.linalg.LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and not may_equal(*shape[-2:]):
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    a = cast_to(a, dtype or float_dtype(a))
    return conform(a, (*shape[:-1], shape[-2])) if square else a


def in_double(*arrays: Any, square: bool = True) -> Tensor:
    """The first array, as matrices in the double precision that NumPy works in."""
    return matrices(arrays[0], np.result_type(float_dtype(*arrays), float), square=square)


def narrowed(x: Tensor, dtype: Any) -> Tensor:
    """`x` at the precision of `dtype`, still real if it was."""
    return cast_to(x, dtype if x.dtype.kind == "c" else np.finfo(dtype).dtype)


def solved(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Any) -> Tensor:
    """`solver(a, b)` with batch axes broadcast. Only a `b` of one axis is a vector."""
    b = cast_to(b, a.dtype)
    *batch, n, _ = a._type.shape
    core = b._type.shape[-2:]
    if not core or not may_equal(core[0], n):
        raise ShapeError(f"cannot solve with shapes {a._type.shape} and {b._type.shape}")
    b = conform(b, (*b._type.shape[:-2], n, *core[1:]))
    if not batch and b.ndim > 2:  # one factorisation serves the whole stack
        axes = (b.ndim - 2, *range(b.ndim - 2), b.ndim - 1)
        b = permute(b, axes)
        x = solver(a, reshape_to(b, (n, product(b._type.shape[1:]))))
        return permute(reshape_to(x, b._type.shape), inverse(axes))
    both = broadcast_shapes(tuple(batch), b._type.shape[:-2])
    return solver(broadcast_to(a, (*both, n, n)), broadcast_to(b, (*both, n, *core[1:])))


@overloads("numpy.linalg.solve")
def solve(a: Any, b: Any) -> Tensor:
    x = solved(lambda a, b: ops.solve(a, b, transposed=False), in_double(a, b), b)
    return cast_to(x, float_dtype(a, b))


@overloads("numpy.linalg.inv")
def inv(a: Any) -> Tensor:
    return cast_to(ops.inv(in_double(a), checked=True), float_dtype(a))


@overloads("numpy.linalg.slogdet")
def slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*[narrowed(x, float_dtype(a)) for x in ops.slogdet(in_double(a))])


@overloads("numpy.linalg.det")
def det(a: Any) -> Tensor:
    return cast_to(ops.det(in_double(a)), float_dtype(a))
