"""VJPs of Fourier transforms and sparse products: each is the transposed map."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.rule import Cotangents, vjp_rule
from gradsmith.rewrite.rules.examples import Example, ExampleShape, tried_on, tried_on_each
from gradsmith.symbolic.ir.dims import Dim, Shape
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.fourier import OPPOSITE_NORM, fft, ifft, irfft, rfft
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import arange, cast_to, spread, without
from gradsmith.symbolic.ops.sparse import entry_rows, sparse_matmul
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def _transforms(function: Function) -> list[Example]:
    return [
        Example(lambda x, axis=axis, norm=norm: function(x, axis=axis, norm=norm), "ij")
        for axis, norm in ((0, "backward"), (1, "ortho"), (1, "forward"))
    ]


@tried_on_each(_transforms(np.fft.fft))
@vjp_rule(fft)
def fft_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int, norm: str) -> Tensor:
    return fft(g, axis=axis, norm=norm)  # its matrix is symmetric


@tried_on_each(_transforms(np.fft.ifft))
@vjp_rule(ifft)
def ifft_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int, norm: str) -> Tensor:
    return ifft(g, axis=axis, norm=norm)


def _multiplicity(half: Tensor, n: Dim, axis: int) -> Tensor:
    """How many of the `n` frequencies each term of a half spectrum stands for."""
    shape = half._type.shape
    k = arange(length=shape[axis])
    counts = cast_to(ew.where(ew.equal(k, 0) | ew.equal(2 * k, n), 1, 2), half.dtype)
    return spread(counts, without(range(half.ndim), [axis]), shape)


@tried_on_each(_transforms(np.fft.rfft))
@vjp_rule(rfft)
def rfft_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int, norm: str) -> Tensor:
    n = x._type.shape[axis]
    return irfft(g.conj() / _multiplicity(g, n, axis), n=n, axis=axis, norm=OPPOSITE_NORM[norm])


@tried_on_each(_transforms(np.fft.irfft))
@tried_on(lambda x: np.fft.irfft(x, 5), "i")
@vjp_rule(irfft)
def irfft_vjp(g: Tensor, out: Tensor, x: Tensor, *, n: Dim, axis: int, norm: str) -> Tensor:
    return rfft(g, axis=axis, norm=OPPOSITE_NORM[norm]).conj() * _multiplicity(x, n, axis)


def _sparse_example(shape: ExampleShape, *, transposed: bool) -> Example:
    def function(data: Tensor, x: Tensor) -> Tensor:
        indices, indptr = as_tensor(np.array([0, 3, 1, 1])), as_tensor(np.array([0, 2, 2, 4]))
        return sparse_matmul(data, indices, indptr, x, shape=(3, 4), transposed=transposed)

    return Example(function, (4,), shape)


@tried_on_each([_sparse_example((4,), transposed=False), _sparse_example((3, 2), transposed=True)])
@vjp_rule(sparse_matmul, discards=True)
def sparse_matmul_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, shape: Shape, transposed: bool
) -> Cotangents:
    data, indices, indptr, x = operands
    by_row, by_column = (x, g) if transposed else (g, x)
    products = by_row[entry_rows(indices, indptr)] * by_column[indices]
    back = sparse_matmul(data, indices, indptr, g, shape=shape, transposed=not transposed)
    return reduce_sum.over(products, range(1, x.ndim)), None, None, back
