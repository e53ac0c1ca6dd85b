"""`numpy.linalg`: solves, norms, factorisations, and what is built on them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import canonical, dim_max, is_static, may_equal, product
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api import matrix_products
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, as_array, inexact, refuse_unless
from gradsmith.symbolic.numpy_api.axes import AxisLike, kept_shape, some_axes
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops import library_kernels, solving
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.symbolic.ops.shape import (
    Axes,
    broadcast_shapes,
    broadcast_to,
    cast_to,
    conform,
    filled,
    inverse,
    join,
    permute,
    reshape_to,
    stop_gradient,
    without,
)
from gradsmith.symbolic.ops.solving import adjoint, each_transposed, identity_like, norm_root
from gradsmith.symbolic.tracer.registry import OVERLOADS, overloads
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor, snapshot

NormOrder: TypeAlias = float | str | Tensor | None


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _float_dtype(*arrays: Operand) -> np.dtype:
    """The dtype of a `numpy.linalg` result."""
    dtypes = [as_tensor(array).dtype for array in arrays]
    for dtype in dtypes:
        if dtype.kind in "fc" and dtype.char not in "fdFD":
            raise TypeError(f"array type {dtype.name} is unsupported in linalg")
    return np.result_type(*[dtype if dtype.kind in "fc" else float for dtype in dtypes])


def matrices(a: Operand, dtype: DTypeArg = None, *, square: bool = True) -> Tensor:
    """`a` as a stack of matrices of a float dtype, with NumPy's errors."""
    a = as_tensor(a)
    shape = a._type.shape
    if a.ndim < 2:
        raise np.linalg.LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and not may_equal(*shape[-2:]):
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    a = cast_to(a, dtype or _float_dtype(a))
    return conform(a, (*shape[:-1], shape[-2])) if square else a


def _in_double(*arrays: Operand, square: bool = True) -> Tensor:
    """The first array, as matrices in the double precision that NumPy works in."""
    return matrices(arrays[0], np.result_type(_float_dtype(*arrays), float), square=square)


def _narrowed(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` at the precision of `dtype`, still real if it was."""
    return cast_to(x, dtype if x.dtype.kind == "c" else np.finfo(dtype).dtype)


def solved(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Operand) -> Tensor:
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
def solve(a: Operand, b: Operand) -> Tensor:
    x = solved(lambda a, b: solving.solve(a, b, transposed=False), _in_double(a, b), b)
    return cast_to(x, _float_dtype(a, b))


@overloads("numpy.linalg.inv")
def inv(a: Operand) -> Tensor:
    return cast_to(solving.inv(_in_double(a), checked=True), _float_dtype(a))


@overloads("numpy.linalg.slogdet")
def slogdet(a: Operand) -> SlogdetResult:
    return SlogdetResult(*[_narrowed(x, _float_dtype(a)) for x in solving.slogdet(_in_double(a))])


@overloads("numpy.linalg.det")
def det(a: Operand) -> Tensor:
    return cast_to(solving.det(_in_double(a)), _float_dtype(a))


def sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum.over(ew.real(x * ew.conjugate(x)) if x.dtype.kind == "c" else x * x, axes)


def _largest(sizes: Tensor, axes: Axes) -> Tensor:
    shape = sizes._type.shape
    if any(shape[axis] == 0 for axis in axes):
        return filled(0, sizes._type.with_shape(without(shape, axes)))
    return reduce_max.over(sizes, axes)


def _vector_norm(x: Tensor, order: Any, axes: Axes) -> Tensor:
    """Any norm but the Euclidean."""
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    sizes = abs(x)
    if order in (np.inf, -np.inf):
        return _largest(sizes, axes) if order > 0 else reduce_min.over(sizes, axes)
    if order in (0, 1):
        return reduce_sum.over(sizes if order else cast_to(sizes != 0, sizes.dtype), axes)
    total = reduce_sum.over(sizes ** float(order), axes)
    vanishes = ew.equal(total, 0) & (order > 0)
    return ew.where(vanishes, 0, ew.where(vanishes, 1, total) ** (1 / float(order)))


def _matrix_norm(x: Tensor, order: Any, axes: Axes) -> Tensor:
    """Any norm but Frobenius'."""
    x = permute(x, (*without(range(x.ndim), axes), *axes))
    last = (x.ndim - 2,)
    if order in (2, -2, "nuc"):
        parts = np.linalg.svd(x, compute_uv=False)
    elif order in (1, -1, np.inf, -np.inf):
        parts = reduce_sum.over(abs(x), last if abs(order) == 1 else (x.ndim - 1,))
    else:
        raise ValueError("Invalid norm order for matrices.")
    if order == "nuc":
        return reduce_sum.over(parts, last)
    return _largest(parts, last) if order > 0 else reduce_min.over(parts, last)


def _norm(x: Tensor, order: NormOrder, axes: Axes, keepdims: bool, *, of_matrices: bool) -> Tensor:
    if isinstance(order, Tensor):
        order = order._concrete("a norm's order", "pass a Python int").item()
    x = inexact(x)
    shape = kept_shape(x, axes) if keepdims else without(x._type.shape, axes)
    if order in ((None, "fro", "f") if of_matrices else (None, 2)):
        return norm_root(reshape_to(sum_of_squares(x, axes), shape))
    result = (_matrix_norm if of_matrices else _vector_norm)(x, order, axes)
    return snapshot(reshape_to(result, shape), Form.SCALAR)


@overloads("numpy.linalg.norm")
def norm(
    x: Operand, ord: NormOrder = None, axis: AxisLike = None, keepdims: bool = False
) -> Tensor:
    x = as_tensor(x)
    axes = some_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(x, ord, axes, keepdims, of_matrices=len(axes) == 2)


@overloads("numpy.linalg.vector_norm")
def vector_norm(
    x: Operand, *, axis: AxisLike = None, keepdims: bool = False, ord: NormOrder = 2
) -> Tensor:
    x = as_tensor(x)
    return _norm(x, ord, some_axes(axis, x.ndim), keepdims, of_matrices=False)


@overloads("numpy.linalg.matrix_norm")
def matrix_norm(x: Operand, *, keepdims: bool = False, ord: NormOrder = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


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
    return ops.cholesky(a) if lower else each_transposed(ops.cholesky(each_transposed(a)))


@overloads("numpy.linalg.cholesky")
def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    return cholesky_factor(matrices(a), lower=not upper)


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@overloads("numpy.linalg.eigh")
def eigh(a: Operand, UPLO: str = "L") -> EighResult:
    return EighResult(*ops.eigh(matrices(a), lower=_is_lower(UPLO), driver="evd"))


@overloads("numpy.linalg.eigvalsh")
def eigvalsh(a: Operand, UPLO: str = "L") -> Tensor:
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
def qr(a: Operand, mode: str = "reduced") -> Tensor | tuple[Tensor, ...]:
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
def svdvals(x: Operand) -> Tensor:
    return ops.svdvals(matrices(x, square=False))


@overloads("numpy.linalg.svd")
def svd(
    a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Tensor | tuple[Tensor, ...]:
    refuse_unless(not hermitian, "svd with hermitian=True")
    a = matrices(a, square=False)
    if not compute_uv:
        return ops.svdvals(a)
    if _is_wide(a) and a.dtype.kind == "c":  # the VJP knows the phases chosen for tall matrices
        u, s, vh = svd(each_transposed(a), full_matrices)
        return SVDResult(each_transposed(vh), s, each_transposed(u))
    u, s, vh = ops.svd(a)
    if full_matrices and u._type.shape[-2] != s._type.shape[-1]:
        u = _completed(u, ops.basis(a, part="u"))
    if full_matrices and vh._type.shape[-1] != s._type.shape[-1]:
        vh = adjoint(_completed(adjoint(vh), adjoint(ops.basis(a, part="vh"))))
    return SVDResult(u, s, vh)


def _usual_cutoff(a: Tensor) -> Tensor:
    """The share of the largest singular value below which one counts as zero."""
    return as_tensor(dim_max(*a._type.shape[-2:])) * float(np.finfo(a.dtype).eps)


_NOT_GIVEN: Any = object()


@overloads("numpy.linalg.pinv")
def pinv(
    a: Operand, rcond: Operand | None = None, hermitian: bool = False, *, rtol: Operand = _NOT_GIVEN
) -> Tensor:
    refuse_unless(not hermitian, "pinv with hermitian=True")
    a = matrices(a, square=False)
    is_usual = rcond is None and (rtol is _NOT_GIVEN or rtol is None)
    if rtol is not _NOT_GIVEN:
        if rcond is not None:
            raise ValueError("`rtol` and `rcond` can't be both set.")
        rcond = _usual_cutoff(a) if rtol is None else rtol
    return _pseudoinverse(a, 1e-15 if rcond is None else rcond, is_usual)


def _pseudoinverse(a: Tensor, cutoff: Operand, is_usual: bool) -> Tensor:
    op = ops.pinv if is_usual else ops.truncated_pinv
    return op(a, broadcast_to(cast_to(cutoff, float), a._type.shape[:-2]))


class LeastSquares(NamedTuple):
    solution: Tensor
    squares: Tensor  # of the residuals, for each right-hand side; NaN unless `is_determined`
    rank: Tensor
    singular_values: Tensor
    is_determined: Tensor  # whether there are more rows than columns, at full rank

    @property
    def residuals(self) -> Tensor:
        """Their number depends on the data."""
        return self.squares[broadcast_to(self.is_determined, self.squares._type.shape)]


def least_squares(
    a: Tensor, b: Operand, cutoff: Operand, *, is_usual: bool, by: str
) -> LeastSquares:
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
    cutoff = ew.where((cutoff <= 0) | (cutoff >= 1), float(np.finfo(a.dtype).eps / 2), cutoff)
    x = with_value(x, _pseudoinverse(a, cutoff, is_usual) @ targets)
    misfit = targets - a @ x
    return LeastSquares(
        solution=x if b.ndim == 2 else x[:, 0].copy(),
        squares=with_value(squares, (misfit * misfit.conj()).real.sum(0)),
        rank=rank,
        singular_values=with_value(s, ops.svdvals(a)),
        is_determined=(rank == columns) & (as_tensor(rows) > columns),
    )


@overloads("numpy.linalg.lstsq")
def lstsq(a: Operand, b: Operand, rcond: Operand | None = None) -> tuple[Tensor, ...]:
    double = _in_double(a, b, square=False)
    cutoff = _usual_cutoff(double) if rcond is None else rcond
    fit = least_squares(double, b, cutoff, is_usual=rcond is None, by="numpy")
    parts = fit.solution, fit.residuals, fit.singular_values
    x, residuals, s = (_narrowed(part, _float_dtype(a, b)) for part in parts)
    return x, residuals, cast_to(fit.rank, np.int32), s


@overloads("numpy.linalg.matrix_rank")
def matrix_rank(A: Operand, tol: Operand | None = None, *, rtol: Operand | None = None) -> Tensor:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if as_tensor(A).ndim < 2:
        return snapshot(cast_to((as_tensor(A) != 0).any(), int), Form.PYTHON)
    a = matrices(A, square=False)
    s = ops.svdvals(a)
    if tol is None:
        tol = s.max(-1, initial=0) * (_usual_cutoff(a) if rtol is None else rtol)
    return (s > as_array(tol)[..., None]).sum(-1)


@overloads("numpy.linalg.cond")
def cond(x: Operand, p: NormOrder = None) -> Tensor:
    a = matrices(x, square=p not in (None, 2, -2))
    if 0 in a._type.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = svdvals(a)
        top, bottom = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        ratio = top / (bottom * ew.where(bottom == 0, np.nan, np.ones((), s.dtype)))
    else:
        inverted = solving.inv(_in_double(a), checked=False)
        ratio = _narrowed(matrix_norm(a, ord=p) * matrix_norm(inverted, ord=p), a.dtype)
    is_singular = np.isnan(ratio) & ~np.isnan(a).any((-2, -1))
    return with_value(ew.where(is_singular, np.inf, ratio), ratio)


@overloads("numpy.linalg.matrix_power")
def matrix_power(a: Operand, n: int) -> Tensor:
    a, n = matrices(a, as_tensor(a).dtype), operator.index(n)
    if n == 0:
        return snapshot(broadcast_to(identity_like(a), a._type.shape))
    base = result = a if n > 0 else inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@overloads("numpy.linalg.multi_dot")
def multi_dot(arrays: Iterable[Operand]) -> Tensor:
    """The optimiser picks the order of the products."""
    arrays = [as_array(array) for array in arrays]
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if any(x.ndim != 2 for x in arrays[1:-1]):
        raise np.linalg.LinAlgError("the inner arrays of multi_dot must be two-dimensional")
    return functools.reduce(matrix_products.dot, arrays)


@overloads("numpy.linalg.outer")
def outer(x1: Operand, x2: Operand) -> Tensor:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ShapeError("Input arrays must be one-dimensional")
    return matrix_products.outer(x1, x2)


@overloads("numpy.linalg.cross")
def cross(x1: Operand, x2: Operand, *, axis: int = -1) -> Tensor:
    x1, x2 = as_array(x1), as_array(x2)
    if not all(may_equal(x._type.shape[axis], 3) for x in (x1, x2)):
        raise ShapeError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return matrix_products.cross(x1, x2, axis=axis)


def _same_as(name: str, **fixed: object) -> None:
    """`numpy.linalg` repeats some of NumPy's names, with the matrices on the last two axes."""
    overloads(f"numpy.linalg.{name}")(
        lambda *arrays, **options: OVERLOADS[f"numpy.{name}"](*arrays, **fixed, **options)
    )


for _name in ("matmul", "tensordot", "vecdot", "matrix_transpose"):
    _same_as(_name)
for _name in ("trace", "diagonal"):
    _same_as(_name, axis1=-2, axis2=-1)
