"""VJPs of the ops that move, select, overwrite and reduce, and of other linear maps."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, ExampleShape, tried_on, tried_on_each
from gradsmith.symbolic.ir.dims import Dim, Shape, canonical
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.subscripts import add_into
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.fourier import OPPOSITE_NORM, fft, ifft, irfft, rfft
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    Span,
    add_at,
    along,
    assign_out_,
    index,
    index_axes_start,
)
from gradsmith.symbolic.ops.library_kernels import anchored, with_value
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.symbolic.ops.shape import Axes, arange, cast_to, spread, without, zero_cotangent
from gradsmith.symbolic.ops.sparse import entry_rows, sparse_matmul
from gradsmith.symbolic.ops.stacking import pick
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor, identity, snapshot


@tried_on(identity, "i")
@vjp_rule(identity)
def identity_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g


@tried_on(lambda x: ops.boundary(x, number=0, stops=False), "i")
@vjp_rule(ops.boundary)
def boundary_vjp(g: Tensor, out: Tensor, x: Tensor, *, number: int, stops: bool) -> Tensor:
    return g


@tried_on(lambda x: ops.cast(x, dtype=np.dtype(float)), "i", dtype="f4")
@vjp_rule(ops.cast)
def cast_vjp(g: Tensor, out: Tensor, x: Tensor, *, dtype: np.dtype) -> Tensor:
    return cast_to(ew.real(g) if g.dtype.kind == "c" and x.dtype.kind != "c" else g, x.dtype)


@tried_on(lambda x: ops.reshape(x, shape=(x._type.size,)), "ij")
@vjp_rule(ops.reshape)
def reshape_vjp(g: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return ops.reshape_to(g, x._type.shape)


@tried_on(lambda x: ops.require_shape(x, shape=x.shape), "i")
@vjp_rule(ops.require_shape)
def require_shape_vjp(g: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Tensor:
    return ops.conform(g, x._type.shape)


@tried_on(lambda x: ops.permute(x, (1, 2, 0)), "ijk")
@vjp_rule(ops.transpose)
def transpose_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return ops.permute(g, ops.inverse(axes))


@tried_on(lambda x: spread(x, (0, 2), (2, *x.shape, 3)), "i")
@vjp_rule(ops.broadcast)
def broadcast_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes, shape: Shape) -> Tensor:
    return reduce_sum.over(g, axes)


@tried_on(lambda x: reduce_sum.over(x, (0, 2)), "ijk")
@vjp_rule(reduce_sum)
def sum_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return spread(g, axes, x._type.shape)


def _shared_among_ties(g: Tensor, out: Tensor, x: Tensor, axes: Axes, beaten: Op) -> Tensor:
    shape = x._type.shape
    # Nothing beats a NaN result, so every element shares in it and the NaN shows.
    chosen = ew.logical_not(beaten(x, spread(out, axes, shape)))
    ties = reduce_sum.over(cast_to(chosen, x.dtype), axes)
    share = g / ew.where(ew.equal(out, out), ties, np.nan)
    return ew.where(chosen, spread(share, axes, shape), zero_cotangent(x._type))


@tried_on(lambda x: reduce_max.over(x, (1,)), "ij")
@vjp_rule(reduce_max, discards=True)
def max_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return _shared_among_ties(g, out, x, axes, ew.less)


@tried_on(lambda x: reduce_min.over(x, (0, 1)), "ij")
@vjp_rule(reduce_min, discards=True)
def min_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return _shared_among_ties(g, out, x, axes, ew.greater)


@tried_on(ops.diagonal, "bii")
@vjp_rule(ops.diagonal, discards=True)
def diagonal_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return ops.embed_diagonal(g)


@tried_on(ops.embed_diagonal, "bi")
@vjp_rule(ops.embed_diagonal)
def embed_diagonal_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return ops.diagonal(g)


@tried_on(lambda x, y: ops.join([x, y, x], 1), "ij", "ik")
@vjp_rule(ops.concatenate)
def concatenate_vjp(g: Tensor, out: Tensor, *parts: Tensor, axis: int) -> list[Tensor]:
    cotangents = []
    start: Dim = 0
    for part in parts:
        cotangents.append(along(g, axis, Span(start, part._type.shape[axis])))
        start = canonical(start + part._type.shape[axis])
    return cotangents


_FEW_INDICES = 64
_KEYS = [np.s_[1:, ::-2], np.s_[-1, 0], np.s_[[2, 0, 2, -1], 1:3], np.s_[[0, 0], [1, -3]]]


def _write_example(write: Function, key: tuple) -> Example:
    def function(destination: Tensor, source: Tensor) -> Tensor:
        destination = snapshot(destination)
        write(destination, key, source)
        return destination

    return Example(function, (3, 4), np.empty((3, 4))[key].shape)


@tried_on_each([Example(lambda x, k=key: x[k], (3, 4)) for key in _KEYS])
@vjp_rule(index, discards=True)
def index_vjp(g: Tensor, out: Tensor, x: Tensor, *indices: Tensor, key: Key) -> Cotangents:
    return [add_at(zero_cotangent(x._type), g, *indices, key=key), *[None for _ in indices]]


@tried_on(lambda x: pick(x, key=(1, Span(0, 4))), (3, 4))
@vjp_rule(pick)
def pick_vjp(g: Tensor, out: Tensor, x: Tensor, *indices: Tensor, key: Key) -> Cotangents:
    return [add_at(zero_cotangent(x._type), g, *indices, key=key), *[None for _ in indices]]


@tried_on_each([_write_example(add_into, key) for key in _KEYS])
@vjp_rule(add_at)
def add_at_vjp(
    g: Tensor, out: Tensor, destination: Tensor, source: Tensor, *indices: Tensor, key: Key
) -> Cotangents:
    return [g, index(g, *indices, key=key), *[None for _ in indices]]


@tried_on_each([_write_example(Tensor.__setitem__, key) for key in _KEYS])
@vjp_rule(assign_out_, discards=True)
def assign_out__vjp(
    g: Tensor, out: Tensor, destination: Tensor, source: Tensor, *indices: Tensor, key: Key
) -> Cotangents:
    """The source gets the destination's cotangent, and what it overwrote gets zero."""
    zero = zero_cotangent(source._type)
    written = index(g, *indices, key=key)
    if indices and indices[0].ndim:
        written = ew.where(_is_kept(destination, source, indices, key), written, zero)
    overwrites_all = not indices and source._type == destination._type
    rest = zero_cotangent(g._type) if overwrites_all else assign_out_(g, zero, *indices, key=key)
    return [rest, written, *[None for _ in indices]]


def _comes_last(destination: Tensor, indices: tuple[Tensor, ...], key: Key) -> Tensor:
    """By comparing all pairs of places, so that a few indices never cost a whole array."""
    lengths = [n for entry, n in zip(key, destination.shape, strict=True) if entry is OPERAND]
    place: Any = None
    for positions, length in zip(indices, lengths, strict=True):
        place = positions % length if place is None else place * length + positions % length
    flat, count = place.ravel(), place.size
    is_repeated = ((flat[:, None] == flat) & ~np.tri(count, dtype=bool)).any(axis=1)
    return ops.reshape_to(~is_repeated, place.shape)


def _is_kept(destination: Tensor, source: Tensor, indices: tuple[Tensor, ...], key: Key) -> Tensor:
    """Which of a write's elements last: of those with the same index, the one that NumPy keeps."""
    sizes = destination._type.size, indices[0]._type.size
    is_small = type(sizes[0]) is int and sizes[0] <= _FEW_INDICES**2 // 2
    if type(sizes[1]) is int and sizes[1] <= _FEW_INDICES and not is_small:
        at, rank = index_axes_start(key), indices[0].ndim
        spans = [axis for axis in range(source.ndim) if not at <= axis < at + rank]
        return spread(_comes_last(destination, indices, key), spans, source._type.shape)
    order = ops.reshape_to(ops.arange(length=source._type.size), source._type.shape)
    blank = ops.filled(0, destination._type.with_dtype(np.int64))
    return ew.equal(index(assign_out_(blank, order, *indices, key=key), *indices, key=key), order)


# ---- a value from the library, with the derivatives of a formula


_EXAMPLES = [Example(with_value, "ij", "ij")]


@tried_on_each(_EXAMPLES)
@vjp_rule(anchored)
def anchored_vjp(
    g: Tensor, out: Tensor, value: Tensor, formula: Tensor, anchor: Tensor
) -> Cotangents:
    return g, g, -g


@tried_on_each(_EXAMPLES)
@decomposition(anchored, keeps_derivatives=False)
def anchored_is_the_value(value: Tensor, formula: Tensor, anchor: Tensor) -> Tensor:
    return value


# ---- Fourier transforms and sparse products: each VJP is the transposed map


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
