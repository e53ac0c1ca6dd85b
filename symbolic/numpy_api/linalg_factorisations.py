"""The factorisations of `numpy.linalg`, and what is built on them."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import canonical, dim_max, is_static, may_equal
from gradsmith.symbolic.numpy_api.arguments import as_array, refuse_unless
from gradsmith.symbolic.numpy_api.linalg_solves import (
    float_dtype,
    in_double,
    inv,
    matrices,
    narrowed,
)
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops import library_kernels, solving
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, conform, filled, join, stop_gradient
from gradsmith.symbolic.ops.solving import adjoint, flipped, identity_like
from gradsmith.symbolic.tracer.registry import OVERLOADS, overloads
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, snapshot


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky_factor(a: Tensor, *, lower: bool) -> Tensor:
    return ops.cholesky(a) if lower else flipped(ops.cholesky(flipped(a)))


@overloads("numpy.linalg.cholesky")
def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    return cholesky_factor(matrices(a), lower=not upper)


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@overloads("numpy.linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*ops.eigh(matrices(a), lower=_is_lower(UPLO), driver="evd"))


@overloads("numpy.linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return ops.eigvalsh(matrices(a), lower=_is_lower(UPLO))


def _completed(thin: Tensor, square: Tensor) -> Tensor:
    """Orthonormal columns, then NumPy's choice of further ones, turning to stay orthogonal."""
    rows, columns = thin._type.shape[-2:]
    spare = along(stop_gradient(square), thin.ndim - 1, Span(columns, canonical(rows - columns)))
    spare = spare - thin @ (adjoint(thin) @ spare)
    lengths = ops.cholesky(adjoint(spare) @ spare)
    spare = ops.solve_triangular(lengths, adjoint(spare), lower=True, transposed=False, unit=False)
    return join([thin, adjoint(spare)], thin.ndim - 1)


def _is_wide(a: Tensor) -> bool:
    return is_static(a._type.shape[-2:]) and a.shape[-2] < a.shape[-1]


@overloads("numpy.linalg.qr")
def qr(a: Any, mode: str = "reduced") -> Any:
    refuse_unless(mode in ("reduced", "complete", "r"), f"qr with mode={mode!r}")
    a = matrices(a, square=False)
    *batch, rows, columns = a._type.shape
    if _is_wide(a):
        q, r = ops.qr(a[..., :rows])
        r = join([r, adjoint(q) @ a[..., rows:]], a.ndim - 1)
    else:
        q, r = ops.qr(a)
        if mode == "complete" and rows != columns:
            zeros = filled(0, a._type.with_shape((*batch, canonical(rows - columns), columns)))
            q, r = _completed(q, ops.basis(a, part="q")), join([r, zeros], a.ndim - 2)
    return r if mode == "r" else QRResult(q, r)


@overloads("numpy.linalg.svdvals")
def svdvals(x: Any) -> Tensor:
    return ops.svdvals(matrices(x, square=False))


@overloads("numpy.linalg.svd")
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    refuse_unless(not hermitian, "svd with hermitian=True")
    a = matrices(a, square=False)
    if not compute_uv:
        return ops.svdvals(a)
    if _is_wide(a) and a.dtype.kind == "c":  # the VJP knows the phases chosen for tall matrices
        u, s, vh = svd(flipped(a), full_matrices)
        return SVDResult(flipped(vh), s, flipped(u))
    u, s, vh = ops.svd(a)
    if full_matrices and u._type.shape[-2] != s._type.shape[-1]:
        u = _completed(u, ops.basis(a, part="u"))
    if full_matrices and vh._type.shape[-1] != s._type.shape[-1]:
        vh = adjoint(_completed(adjoint(vh), adjoint(ops.basis(a, part="vh"))))
    return SVDResult(u, s, vh)


def usual_cutoff(a: Tensor) -> Tensor:
    """The share of the largest singular value below which one counts as zero."""
    return as_tensor(dim_max(*a._type.shape[-2:])) * float(np.finfo(a.dtype).eps)


_NOT_GIVEN: Any = object()


@overloads("numpy.linalg.pinv")
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Tensor:
    refuse_unless(not hermitian, "pinv with hermitian=True")
    a = matrices(a, square=False)
    is_usual = rcond is None and (rtol is _NOT_GIVEN or rtol is None)
    if rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else usual_cutoff(a) if rtol is None else rtol
    elif rtol is not _NOT_GIVEN:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    return _pseudoinverse(a, rcond, is_usual)


def _pseudoinverse(a: Tensor, cutoff: Any, is_usual: bool) -> Tensor:
    op = ops.pinv if is_usual else ops.truncated_pinv
    return op(a, broadcast_to(cast_to(cutoff, float), a._type.shape[:-2]))


class Fit(NamedTuple):
    solution: Tensor
    squares: Tensor  # of the residuals, for each right-hand side; NaN unless `is_determined`
    rank: Tensor
    singular_values: Tensor
    is_determined: Tensor  # whether there are more rows than columns, at full rank

    @property
    def residuals(self) -> Tensor:
        """Their number depends on the data."""
        return self.squares[broadcast_to(self.is_determined, self.squares._type.shape)]


def least_squares(a: Tensor, b: Any, cutoff: Any, *, is_usual: bool, by: str) -> Fit:
    """The values are LAPACK's: a product with the pseudoinverse leaves larger residuals."""
    b, cutoff = cast_to(b, a.dtype), cast_to(cutoff, float)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise np.linalg.LinAlgError("lstsq takes one matrix, and a vector or a matrix")
    rows, columns = a._type.shape
    if not may_equal(rows, b._type.shape[0]):
        raise np.linalg.LinAlgError("Incompatible dimensions")
    targets = conform(b, (rows, *b._type.shape[1:]))
    targets = targets if b.ndim == 2 else targets[:, None]
    x, squares, rank, s = library_kernels.lstsq(a, targets, cutoff, library=by)
    # LAPACK takes any cutoff that is no proper fraction for the rounding error.
    cutoff = where((cutoff <= 0) | (cutoff >= 1), float(np.finfo(a.dtype).eps / 2), cutoff)
    x = library_kernels.with_value(x, _pseudoinverse(a, cutoff, is_usual) @ targets)
    misfit = targets - a @ x
    return Fit(
        solution=x if b.ndim == 2 else x[:, 0].copy(),
        squares=library_kernels.with_value(squares, (misfit * misfit.conj()).real.sum(0)),
        rank=rank,
        singular_values=library_kernels.with_value(s, ops.svdvals(a)),
        is_determined=(rank == columns) & (as_tensor(rows) > columns),
    )


@overloads("numpy.linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    double = in_double(a, b, square=False)
    cutoff = usual_cutoff(double) if rcond is None else rcond
    fit = least_squares(double, b, cutoff, is_usual=rcond is None, by="numpy")
    parts = fit.solution, fit.residuals, fit.singular_values
    x, residuals, s = (narrowed(part, float_dtype(a, b)) for part in parts)
    return x, residuals, cast_to(fit.rank, np.int32), s


@overloads("numpy.linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Tensor:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if as_tensor(A).ndim < 2:
        return snapshot(cast_to((as_tensor(A) != 0).any(), int), Form.PYTHON)
    a = matrices(A, square=False)
    s = ops.svdvals(a)
    if tol is None:
        tol = s.max(-1, initial=0) * (usual_cutoff(a) if rtol is None else rtol)
    return (s > as_array(tol)[..., None]).sum(-1)


@overloads("numpy.linalg.cond")
def cond(x: Any, p: Any = None) -> Any:
    a = matrices(x, square=p not in (None, 2, -2))
    if 0 in a._type.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = svdvals(a)
        top, bottom = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        ratio = top / (bottom * where(bottom == 0, np.nan, np.ones((), s.dtype)))
    else:
        norm = functools.partial(OVERLOADS["numpy.linalg.matrix_norm"], ord=p)
        ratio = narrowed(norm(a) * norm(solving.inv(in_double(a), checked=False)), a.dtype)
    is_singular = np.isnan(ratio) & ~np.isnan(a).any((-2, -1))
    return library_kernels.with_value(where(is_singular, np.inf, ratio), ratio)


@overloads("numpy.linalg.matrix_power")
def matrix_power(a: Any, n: Any) -> Tensor:
    a, n = matrices(a, as_tensor(a).dtype), operator.index(n)
    if n == 0:
        return snapshot(broadcast_to(identity_like(a), a._type.shape))
    base = result = a if n > 0 else inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@overloads("numpy.linalg.multi_dot")
def multi_dot(arrays: Any) -> Any:
    """The optimiser picks the order of the products."""
    arrays = [as_array(array) for array in arrays]
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if arrays[2:] and any(x.ndim != 2 for x in arrays[1:-1]):
        raise np.linalg.LinAlgError("the inner arrays of multi_dot must be two-dimensional")
    return functools.reduce(OVERLOADS["numpy.dot"], arrays)


@overloads("numpy.linalg.outer")
def outer(x1: Any, x2: Any) -> Tensor:
    if as_tensor(x1).ndim != 1 or as_tensor(x2).ndim != 1:
        raise ShapeError("Input arrays must be one-dimensional")
    return OVERLOADS["numpy.outer"](x1, x2)


@overloads("numpy.linalg.cross")
def cross(x1: Any, x2: Any, *, axis: int = -1) -> Tensor:
    if not all(may_equal(as_tensor(x)._type.shape[axis], 3) for x in (x1, x2)):
        raise ShapeError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return OVERLOADS["numpy.cross"](x1, x2, axis=axis)


def _same_as(name: str, **fixed: Any) -> None:
    """`numpy.linalg` repeats some of NumPy's names, with the matrices on the last two axes."""
    overloads(f"numpy.linalg.{name}")(
        lambda *arrays, **options: OVERLOADS[f"numpy.{name}"](*arrays, **fixed, **options)
    )


for _name in ("matmul", "tensordot", "vecdot", "matrix_transpose"):
    _same_as(_name)
for _name in ("trace", "diagonal"):
    _same_as(_name, axis1=-2, axis2=-1)
