"""Values from the library's own kernels, with the derivatives of a formula.

Where a formula of ops is less accurate than the library, or differs from it at the edges, an
overload returns `with_value(kernel(...), formula)`. Derivatives of every order follow the formula.
Lowering keeps only the value, and so computes no more of the formula than they read.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.dims import dim_min
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import INT, Array, TensorType, TupleType, Type
from gradsmith.symbolic.ops.lapack import on_one_thread
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.ops.solving import like_first, real_type
from gradsmith.symbolic.tracer.tensor import Tensor


def _moved(value: Array, formula: Array, anchor: Array) -> Array:
    has_moved = (formula != anchor) & ~np.isnan(anchor)
    return value + np.subtract(formula, anchor, out=np.zeros_like(value), where=has_moved)


# `value + (formula - anchor)`, where the anchor is the formula held still. So it equals `value`.
anchored = Op("anchored", like_first, reference=_moved, batches=True)


def with_value(value: Tensor, formula: Tensor) -> Tensor:
    """`value`, with the derivatives of `formula`, which has the same type."""
    return anchored(stop_gradient(value), formula, stop_gradient(formula))


def interpolated(x: Array, knots: Array, values: Array) -> Array:
    """`np.interp`, for one table or for a stack of them."""
    if knots.ndim == 1:
        return np.interp(x, knots, values)
    result = np.empty(x.shape, values.dtype)
    for at in np.ndindex(knots.shape[:-1]):
        result[at] = np.interp(x[at], knots[at], values[at])
    return result


def row_distances(a: Array, b: Array, *, metric: str) -> Array:
    import scipy.spatial.distance

    result = np.empty((*a.shape[:-1], b.shape[-2]))
    for at in np.ndindex(a.shape[:-2]):
        result[at] = scipy.spatial.distance.cdist(a[at], b[at], metric)
    return result


def least_squares_fit(a: Array, b: Array, cutoff: Array, *, library: str) -> tuple[Array, ...]:
    """`lstsq` for stacks of matrices. The residuals are NaN where the library gives none."""
    *batch, rows, columns = a.shape
    x = np.empty((*batch, columns, b.shape[-1]), a.dtype)
    residuals = np.full((*batch, b.shape[-1]), np.nan, a.real.dtype)
    rank = np.empty(batch, np.int64)
    sizes = np.empty((*batch, min(rows, columns)), a.real.dtype)
    for at in np.ndindex(*batch):
        arguments = a[at], b[at], float(np.asarray(cutoff)[at])
        if library == "numpy":
            x[at], squares, rank[at], sizes[at] = np.linalg.lstsq(*arguments)
        else:
            import scipy.linalg

            x[at], squares, rank[at], sizes[at] = on_one_thread(
                10 * rows * columns**2, scipy.linalg.lstsq, *arguments, check_finite=False
            )
        if squares.size:
            residuals[at] = squares.real
    return x, residuals, rank, sizes


def selected_vectors(
    like: Array, *operands: Array, routine: str, options: tuple[tuple[str, object], ...]
) -> Array:
    """The eigenvectors that a routine of `scipy.linalg` finds for each problem of a stack."""
    import scipy.linalg

    result = np.full(like.shape, np.nan, like.dtype)
    for at in np.ndindex(like.shape[:-2]):
        given = [x[at] for x in operands]
        if all(np.isfinite(x).all() for x in given):
            solve, work = getattr(scipy.linalg, routine), 10 * like.shape[-2] ** 3
            result[at] = on_one_thread(work, solve, *given, **dict(options))[1]
    return result


def standard_density(*operands: Array, of: str) -> Array:
    """A method of a distribution of `scipy.stats`, such as "binom.pmf"."""
    import scipy.stats

    distribution, method = of.split(".")
    return getattr(getattr(scipy.stats, distribution), method)(*operands)


def _fit_types(a: TensorType, b: TensorType, cutoff: TensorType, *, library: str) -> TupleType:
    *batch, rows, columns = a.shape
    return TupleType(
        (
            a.with_shape((*batch, columns, b.shape[-1])),
            real_type(a).with_shape((*batch, b.shape[-1])),
            INT.with_shape(batch),
            real_type(a).with_shape((*batch, dim_min(rows, columns))),
        )
    )


def _kernel(name: str, infer: Callable[..., Type], kernel: Callable[..., object]) -> Op:
    return Op(name, infer, kernel, differentiable=False, batches=True)


interp = _kernel("interp", lambda x, knots, values: x.with_dtype(values.dtype), interpolated)
cdist = _kernel(
    "cdist", lambda a, b, *, metric: a.with_shape((*a.shape[:-1], b.shape[-2])), row_distances
)
lstsq = Op(
    "lstsq",
    _fit_types,
    least_squares_fit,
    differentiable=False,
    batches=True,
    raises=np.linalg.LinAlgError,
)
# Takes an array like its result, and then the routine's operands.
eigenvectors = _kernel("eigenvectors", like_first, selected_vectors)
density = _kernel("density", like_first, standard_density)
