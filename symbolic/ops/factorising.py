"""Factorisations, triangular and banded solves, and functions of matrices.

Operands are stacks of matrices, as for the ops of `solving.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, dim_min
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, Function, TensorType, TupleType, Type
from gradsmith.symbolic.ops.lapack import each_matrix, factorise, lapack, on_one_thread
from gradsmith.symbolic.ops.solving import factor_types, like_first, like_last, real_type


def triangular_solve(a: Array, b: Array, *, lower: bool, transposed: bool, unit: bool) -> Array:
    if not b.size:
        return np.empty(b.shape, b.dtype)
    if a.ndim == 2:
        if a.flags.c_contiguous:  # LAPACK can then take the transpose without a copy
            a, lower, transposed = a.T, not lower, not transposed
        x, failed = lapack("trtrs", a, b, lower=lower, trans=int(transposed), unitdiag=unit)
        if failed:
            raise np.linalg.LinAlgError(
                f"singular matrix: resolution failed at diagonal {failed - 1}"
            )
        return x
    n = a.shape[-1]
    if n > 16:
        options = {"lower": lower, "transposed": transposed, "unit": unit}
        return each_matrix(triangular_solve, (np.empty(b.shape, b.dtype),), a, b, **options)
    # Small matrices are substituted all at once, a row at a time.
    if not unit and not a.diagonal(0, -2, -1).all():
        raise np.linalg.LinAlgError("singular matrix")
    a, lower = (a.mT, not lower) if transposed else (a, lower)
    result = np.array(b)
    x = result[..., None] if b.ndim < a.ndim else result
    for i in range(n) if lower else reversed(range(n)):
        done = slice(i) if lower else slice(i + 1, n)
        x[..., i, :] -= (a[..., i, None, done] @ x[..., done, :])[..., 0, :]
        x[..., i, :] /= 1 if unit else a[..., i, i, None]
    return result


def banded_solve(bands: Array, b: Array, *, below: int) -> Array:
    import scipy.linalg

    widths = below, len(bands) - below - 1
    return scipy.linalg.solve_banded(widths, bands, b, check_finite=False)


def lu_factors(a: Array) -> tuple[Array, ...]:
    return factorise(a, may_use_cholesky=False)


def pivot_matrix(pivots: Array, *, dtype: np.dtype) -> Array:
    """The permutation matrix that makes LAPACK's row swaps."""
    n = pivots.shape[-1]
    order = np.broadcast_to(np.arange(n), pivots.shape).copy()
    for at in np.ndindex(pivots.shape[:-1]):
        rows = order[at]
        for i, j in enumerate(pivots[at].tolist()):
            rows[i], rows[j] = rows[j], rows[i]
    return np.eye(n, dtype=dtype)[order]


def hermitian_eigen(a: Array, *, lower: bool, driver: str) -> tuple[Array, ...]:
    """Each of LAPACK's drivers has its own signs for the eigenvectors. NumPy's is "evd"."""
    if driver == "evd" or not a.size or not np.isfinite(a).all():  # "evr" may then never return
        return tuple(np.linalg.eigh(a, "L" if lower else "U"))
    import scipy.linalg

    results = np.empty(a.shape[:-1], a.real.dtype), np.empty(a.shape, a.dtype)
    options = {"lower": lower, "driver": driver, "check_finite": False}
    return on_one_thread(
        10 * a.size * a.shape[-1], each_matrix, scipy.linalg.eigh, results, a, **options
    )


def hermitian_eigenvalues(a: Array, *, lower: bool) -> Array:
    return np.linalg.eigvalsh(a, "L" if lower else "U")


def with_eigenvalues(a: Array, values: Array, slopes: Array, *, lower: bool, driver: str) -> Array:
    vectors = hermitian_eigen(a, lower=lower, driver=driver)[1]
    return (vectors * values[..., None, :]) @ vectors.conj().mT


def tall_qr(a: Array) -> tuple[Array, ...]:
    if a.shape[-2] < a.shape[-1]:
        raise np.linalg.LinAlgError("qr of a wide matrix needs its shape to be known while tracing")
    return tuple(np.linalg.qr(a))


def singular_values(a: Array) -> Array:
    return np.linalg.svd(a, compute_uv=False)


def thin_svd(a: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.svd(a, full_matrices=False))


def completed_basis(a: Array, *, part: str) -> Array:
    """The square `q` of `a`, or its square `u` or `vh`."""
    if part == "q":
        return np.linalg.qr(a, "complete")[0]
    return getattr(np.linalg.svd(a), part.title())


def with_singular_values(a: Array, values: Array, slopes: Array, *, sides: str) -> Array:
    u, _, vh = thin_svd(a)
    left, right = (u if side == "u" else vh.conj().mT for side in sides)
    return (left * values[..., None, :]) @ right.conj().mT


def _polar_factor(a: Array) -> Array:
    u, _, vh = thin_svd(a)
    return u @ vh


def pseudoinverse(a: Array, cutoff: Array) -> Array:
    return np.linalg.pinv(a, cutoff)


def exponential_derivative(a: Array, *directions: Array) -> Array:
    """The matrix exponential, differentiated once along each direction."""
    import scipy.linalg

    n, scale = a.shape[-1], 1
    for direction in directions:
        # A derivative is a corner of the exponential of [[a, direction], [0, a]].
        size = n * np.abs(direction).max((-2, -1), keepdims=True, initial=0)
        size = np.where(size > 0, size, 1)
        corner = np.kron(np.eye(a.shape[-1] // max(n, 1), dtype=a.dtype), direction / size)
        a, scale = np.block([[a, corner], [np.zeros_like(a), a]]), scale * size
    if not np.isfinite(a).all():
        return np.full((*a.shape[:-2], n, n), np.nan, a.dtype)
    whole = on_one_thread(10 * a.size * a.shape[-1], scipy.linalg.expm, a)
    return whole[..., :n, a.shape[-1] - n :] * scale


def complex_roots(p: Array) -> Array:
    return np.roots(p).astype(np.result_type(p.dtype, np.complex64))


def _roots_type(p: TensorType) -> TensorType:
    return TensorType((p.shape[0] - 1,), np.result_type(p.dtype, np.complex64))


def _rank_bound(a: TensorType) -> Dim:
    return dim_min(*a.shape[-2:])


def _spectrum(a: TensorType, **_: object) -> TensorType:
    return real_type(a).with_shape((*a.shape[:-2], _rank_bound(a)))


def _with_matrices(a: TensorType, rows: Dim, columns: Dim) -> TensorType:
    return a.with_shape((*a.shape[:-2], rows, columns))


def _svd_types(a: TensorType) -> TupleType:
    m, n, k = *a.shape[-2:], _rank_bound(a)
    return TupleType((_with_matrices(a, m, k), _spectrum(a), _with_matrices(a, k, n)))


def _between_sides(a: TensorType, *_: TensorType, sides: str) -> TensorType:
    return _with_matrices(a, *(a.shape[-2 if side == "u" else -1] for side in sides))


def _basis_type(a: TensorType, *, part: str) -> TensorType:
    return _with_matrices(a, *[a.shape[-1 if part == "vh" else -2]] * 2)


def _stacked(
    name: str, infer: Callable[..., Type], kernel: str | Function | None, **options: Any
) -> Op:
    return Op(name, infer, kernel, batches=True, **options)


solve_triangular = _stacked("solve_triangular", like_last, triangular_solve, cost="substitution")
solve_banded = Op("solve_banded", like_last, banded_solve, raises=np.linalg.LinAlgError)
lu = _stacked("lu", factor_types, lu_factors, cubic=1.5)
permutation = _stacked(
    "permutation", lambda p, *, dtype: TensorType((*p.shape, p.shape[-1]), dtype), pivot_matrix
)
cholesky = _stacked("cholesky", like_first, "numpy.linalg.cholesky", cubic=1)
eigh = _stacked("eigh", lambda a, **_: TupleType((_spectrum(a), a)), hermitian_eigen, cubic=35)
eigvalsh = _stacked("eigvalsh", _spectrum, hermitian_eigenvalues, cubic=12)
# Takes (a, f(w), f'(w)) for the eigenvalues w of `a`, and gives f(a). The slopes serve its VJP.
matrix_function = _stacked("matrix_function", like_first, None, reference=with_eigenvalues)
qr = _stacked(
    "qr", lambda a: TupleType((a, _with_matrices(a, a.shape[-1], a.shape[-1]))), tall_qr, cubic=6
)
svd = _stacked("svd", _svd_types, thin_svd, cubic=70)
svdvals = _stacked("svdvals", _spectrum, singular_values, cubic=25)
# Its spare vectors are an arbitrary choice, which serves only as a fixed frame to project.
basis = _stacked("basis", _basis_type, completed_basis, differentiable=False, cubic=6)
pinv = _stacked(
    "pinv", lambda a, cutoff: _with_matrices(a, *a.shape[:-3:-1]), pseudoinverse, cubic=75
)
# The same, for a cutoff that may drop more than rounding errors. Its VJP costs a further SVD.
truncated_pinv = Op(
    "truncated_pinv",
    pinv.infer,
    reference=pseudoinverse,
    batches=True,
    raises=np.linalg.LinAlgError,
)
# Further operands are directions to differentiate it along.
expm = _stacked("expm", like_first, exponential_derivative, cubic=20)
# As `matrix_function`, for a real f of the singular values. With `sides` "uv" it is u @ f(s) @ vh,
# with "uu" it is u @ f(s) @ uh, and with "vv" it is v @ f(s) @ vh.
singular_function = _stacked(
    "singular_function", _between_sides, None, reference=with_singular_values
)
# u @ vh, as the graphs in format 1 pickles name it.
polar_factor = _stacked("polar_factor", like_first, None, reference=_polar_factor)
# The eigenvalues of a polynomial's companion matrix. Its leading coefficient must not be zero.
roots = Op("roots", _roots_type, complex_roots, raises=np.linalg.LinAlgError)
