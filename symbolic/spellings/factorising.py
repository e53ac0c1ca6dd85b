"""The factorisations of `numpy.linalg`, and what is built on them."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.dims import canonical, dim_max, is_static
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, filled, join, stop_gradient
from gradsmith.symbolic.ops.solving import adjoint, flipped, identity_like
from gradsmith.symbolic.registry import SPELLINGS, spells
from gradsmith.symbolic.spellings.arguments import as_array, refuse_unless
from gradsmith.symbolic.spellings.solving import float_dtype, in_double, inv, matrices, narrowed
from gradsmith.symbolic.tensor import Tensor, as_tensor, snapshot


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


@spells("numpy.linalg.cholesky")
def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    return cholesky_factor(matrices(a), lower=not upper)


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@spells("numpy.linalg.eigh")
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    return EighResult(*ops.eigh(matrices(a), lower=_is_lower(UPLO), driver="evd"))


@spells("numpy.linalg.eigvalsh")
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


@spells("numpy.linalg.qr")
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


@spells("numpy.linalg.svdvals")
def svdvals(x: Any) -> Tensor:
    return ops.svdvals(matrices(x, square=False))


@spells("numpy.linalg.svd")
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


@spells("numpy.linalg.pinv")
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


def least_squares(a: Tensor, b: Any, cutoff: Any, *, is_usual: bool) -> tuple[Any, ...]:
    b = cast_to(b, a.dtype)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise np.linalg.LinAlgError("lstsq takes one matrix, and a vector or a matrix")
    try:
        x = _pseudoinverse(a, cutoff, is_usual) @ b
    except ShapeError:
        raise np.linalg.LinAlgError("Incompatible dimensions") from None
    s = ops.svdvals(a)
    rank = (s > cutoff * s.max(initial=0)).sum()
    rows, columns = map(as_tensor, a._type.shape)
    misfit = b - a @ x
    squares = (misfit * misfit.conj()).real.sum(0).reshape(-1)
    # There are residuals only at full rank, so their number depends on the data.
    residuals = squares[broadcast_to((rank == columns) & (rows > columns), squares._type.shape)]
    return x, residuals, rank, s


@spells("numpy.linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    double = in_double(a, b, square=False)
    is_usual = rcond is None
    if is_usual:
        rcond = usual_cutoff(double)
    cutoff = np.where(rcond < 0, np.finfo(float).eps / 2, rcond)
    x, residuals, rank, s = least_squares(double, b, cutoff, is_usual=is_usual)
    x, residuals, s = (narrowed(part, float_dtype(a, b)) for part in (x, residuals, s))
    return x, residuals, cast_to(rank, np.int32), s


@spells("numpy.linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Tensor:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    a = matrices(A, square=False)
    s = ops.svdvals(a)
    if tol is None:
        tol = s.max(-1, initial=0) * (usual_cutoff(a) if rtol is None else rtol)
    return (s > as_array(tol)[..., None]).sum(-1)


@spells("numpy.linalg.cond")
def cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        s = svdvals(x)
        return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    norm = functools.partial(SPELLINGS["numpy.linalg.matrix_norm"], ord=p)
    return norm(x) * norm(inv(x))


@spells("numpy.linalg.matrix_power")
def matrix_power(a: Any, n: Any) -> Tensor:
    a, n = matrices(a, as_tensor(a).dtype), operator.index(n)
    if n == 0:
        return snapshot(broadcast_to(identity_like(a), a._type.shape))
    base = result = a if n > 0 else inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@spells("numpy.linalg.multi_dot")
def multi_dot(arrays: Any) -> Any:
    """The optimiser picks the order of the products."""
    arrays = [as_array(array) for array in arrays]
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if arrays[2:] and any(x.ndim != 2 for x in arrays[1:-1]):
        raise np.linalg.LinAlgError("the inner arrays of multi_dot must be two-dimensional")
    return functools.reduce(SPELLINGS["numpy.dot"], arrays)


def _same_as(name: str, **fixed: Any) -> None:
    """`numpy.linalg` repeats some of NumPy's names, with the matrices on the last two axes."""
    spells(f"numpy.linalg.{name}")(
        lambda *arrays, **options: SPELLINGS[f"numpy.{name}"](*arrays, **fixed, **options)
    )


for _name in ("matmul", "outer", "cross", "tensordot", "vecdot", "matrix_transpose"):
    _same_as(_name)
for _name in ("trace", "diagonal"):
    _same_as(_name, axis1=-2, axis2=-1)
