"""Ops that run along one axis, and the shifts that their rules and overloads are written with."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical, dim_max, product
from gradsmith.symbolic.ir.op import EITHER, FIRST, Op
from gradsmith.symbolic.ir.types import Array, Function, Number, TensorType
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.shape import filled, join, permute, replaced, reshape_to, without
from gradsmith.symbolic.tracer.tensor import Tensor


def running_sum(x: Array, *, axis: int) -> Array:
    return np.add.accumulate(x, axis, x.dtype)


def running_product(x: Array, *, axis: int) -> Array:
    return np.multiply.accumulate(x, axis, x.dtype)


class Accumulation(Op):
    """A ufunc's `accumulate` along `axis`, in the operand's own dtype."""

    def __init__(self, name: str, ufunc: np.ufunc, kernel: str | Function | None = None) -> None:
        kernel = kernel or f"numpy.{ufunc.__name__}.accumulate"
        linear_in = FIRST if ufunc is np.add else ()
        super().__init__(name, lambda x, *, axis: x, kernel, linear_in=linear_in, batches=True)
        self.ufunc = ufunc


cumsum = Accumulation("cumsum", np.add, running_sum)
cumprod = Accumulation("cumprod", np.multiply, running_product)
cummax = Accumulation("cummax", np.maximum)
cummin = Accumulation("cummin", np.minimum)
cumlogaddexp = Accumulation("cumlogaddexp", np.logaddexp)


def solve_recurrence(factors: Array, terms: Array, *, axis: int) -> Array:
    """`y[i] = factors[i] * y[i - 1] + terms[i]`, where a zero times anything is zero."""
    factors, terms = np.swapaxes(factors, axis, 0).copy("K"), np.swapaxes(terms, axis, 0)
    factors[:1] = 1
    try:  # the closed form, as long as nothing in it leaves the range of the dtype
        with np.errstate(all="raise"):
            growth = np.cumprod(factors, 0)
            y = growth * np.cumsum(terms / growth, 0)
        if np.isfinite(y).all():
            return np.swapaxes(y, 0, axis)
    except FloatingPointError:
        pass

    def times(a: Array, b: Array) -> Array:
        return np.multiply(a, b, out=np.zeros_like(a), where=(a != 0) & (b != 0))

    y, reach = terms.copy("K"), 1
    while reach < len(y):  # each pass doubles how far back the sums reach
        y[reach:] += times(factors[reach:], y[:-reach])
        factors[2 * reach :] = times(factors[2 * reach :], factors[reach:-reach])
        reach *= 2
    return np.swapaxes(y, 0, axis)


def products_of_others(x: Array) -> Array:
    """For each element, the product of the others along the last axis."""
    with np.errstate(all="ignore"):
        total = np.prod(x, -1, keepdims=True)
    if np.all(np.isfinite(total) & (abs(total) >= np.finfo(x.dtype).tiny)):
        return total / x
    before, after = np.ones_like(x), np.ones_like(x)
    np.cumprod(x[..., :-1], -1, out=before[..., 1:])
    np.cumprod(x[..., :0:-1], -1, out=after[..., -2::-1])
    return before * after


others_product = Op("others_product", lambda x: x, products_of_others, batches=True)
# The VJPs of the accumulations are such recurrences, and so is its own.
recurrence = Op("recurrence", lambda factors, terms, *, axis: terms, solve_recurrence, batches=True)


def sliding_products(signal: Array, weights: Array, *, masks: tuple[bool, bool]) -> Array:
    """`y[..., i] = sum(signal[..., i + j] * weights[..., j] for each j)`."""
    width = weights.shape[-1]
    y = np.zeros((*signal.shape[:-1], signal.shape[-1] - width + 1), signal.dtype)
    for row in np.ndindex(y.shape[:-1] if y.size and width else (0,)):
        y[row] = np.convolve(signal[row], weights[row][::-1], "valid")
    if any(masks):  # as for `masked_multiply`
        for *batch, i in np.argwhere(np.isnan(y)):
            a, b = signal[tuple(batch)][i : i + width], weights[tuple(batch)]
            live = ~((masks[0] & (a == 0)) | (masks[1] & (b == 0)))
            y[(*batch, i)] = a[live] @ b[live]
    return y


def _correlated(signal: TensorType, weights: TensorType, *, masks: tuple[bool, bool]) -> TensorType:
    length = canonical(signal.shape[-1] - weights.shape[-1] + 1)
    return signal.with_shape((*signal.shape[:-1], length))


correlate = Op("correlate", _correlated, sliding_products, batches=True, linear_in=EITHER)


def flipped(x: Tensor, axis: int) -> Tensor:
    length = x._type.shape[axis]
    return x if length in (0, 1) else along(x, axis, Span(dim_max(length - 1, 0), length, -1))


def padded(x: Tensor, axis: int, before: Dim, after: Dim, value: Number = 0) -> Tensor:
    def border(length: Dim) -> list[Tensor]:
        shape = replaced(x._type.shape, axis, canonical(length))
        return [filled(value, x._type.with_shape(shape))] if length != 0 else []

    return join([*border(before), x, *border(after)], axis)


def previous(x: Tensor, axis: int, first: Number) -> Tensor:
    """For each element the one before it, and the number `first` where there is none."""
    return along(padded(x, axis, 1, 0, first), axis, Span(0, x._type.shape[axis]))


def merged_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with `axes` moved to the end and merged into one."""
    shape = x._type.shape
    moved = permute(x, (*without(range(x.ndim), axes), *axes))
    return reshape_to(moved, (*without(shape, axes), product(shape[axis] for axis in axes)))
