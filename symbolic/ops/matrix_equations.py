"""Eigenproblems without symmetry, matrix equations, and the square root and logarithm.

Operands are stacks of matrices with one batch shape and one dtype. Results that may be complex for
a real matrix always are.
"""

from __future__ import annotations

import functools

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, Function, TensorType, TupleType
from gradsmith.symbolic.ops.lapack import each_matrix, on_one_thread
from gradsmith.symbolic.ops.solving import like_first, like_last


def _over_stack(function: Function, like: Array, *operands: Array, **options: object) -> Array:
    """A function of SciPy's on each matrix, with results of the shape and dtype of `like`."""
    results, work = (np.empty(like.shape, like.dtype),), 10 * like.size * like.shape[-1]
    return on_one_thread(work, each_matrix, function, results, *operands, **options)


def _as_complex(a: Array) -> Array:
    return a.astype(np.result_type(a.dtype, np.complex64))


def eigenpairs(a: Array, *metric: Array, library: str) -> tuple[Array, ...]:
    """Vectors have length 1, and a real largest element.

    With the library "scipy.left" they are found as the left vectors of the adjoint problem.
    """
    if library == "numpy":
        return tuple(map(_as_complex, np.linalg.eig(a)))
    import scipy.linalg

    results = _as_complex(np.empty(a.shape[:-1], a.dtype)), _as_complex(a)
    work, left = 10 * a.size * a.shape[-1], library == "scipy.left"
    pencil = [x.conj().mT if left else x for x in (a, *metric)]
    sides = {"left": left, "right": not left}
    w, v = on_one_thread(work, each_matrix, scipy.linalg.eig, results, *pencil, **sides)
    if metric and a.size:  # LAPACK leaves these with scales and phases that are not smooth
        v = v / np.linalg.norm(v, axis=-2, keepdims=True)
        largest = np.take_along_axis(v, abs(v).argmax(-2)[..., None, :], -2)
        v = v * np.where(largest.imag == 0, 1, largest.conj() / abs(largest))
    return w.conj() if left else w, v


def eigenvalues(a: Array, *metric: Array, library: str) -> Array:
    if library == "numpy":
        return _as_complex(np.linalg.eigvals(a))
    import scipy.linalg

    like = _as_complex(np.empty(a.shape[:-1], a.dtype))
    return _over_stack(scipy.linalg.eigvals, like, a, *metric)


def sylvester_solution(a: Array, b: Array, q: Array) -> Array:
    import scipy.linalg

    if not (q.size and all(np.isfinite(x).all() for x in (a, b, q))):
        return np.full(q.shape, np.nan, q.dtype)
    if np.array_equal(a.conj().mT, b):  # one Schur form then serves both sides
        return _over_stack(scipy.linalg.solve_continuous_lyapunov, q, a, q)
    return _over_stack(scipy.linalg.solve_sylvester, q, a, b, q)


def stein_solution(a: Array, q: Array, *, method: str | None) -> Array:
    import scipy.linalg

    if not (np.isfinite(a).all() and np.isfinite(q).all()):
        return np.full(q.shape, np.nan, q.dtype)
    return _over_stack(scipy.linalg.solve_discrete_lyapunov, q, a, q, method=method)


def riccati_solution(*operands: Array, discrete: bool, balanced: bool) -> Array:
    import scipy.linalg

    solver = scipy.linalg.solve_discrete_are if discrete else scipy.linalg.solve_continuous_are

    def solution(a: Array, b: Array, q: Array, r: Array, s: Array) -> Array:
        q, r = (q + q.conj().T) / 2, (r + r.conj().T) / 2
        return solver(a, b, q, r, s=s if s.any() else None, balanced=balanced)

    return _over_stack(solution, operands[0], *operands)


def principal_root(a: Array) -> Array:
    import scipy.linalg

    return _over_stack(scipy.linalg.sqrtm, _as_complex(a), a)


def logarithm_derivative(a: Array, *directions: Array) -> Array:
    """The matrix logarithm, differentiated once along each complex direction."""
    import scipy.linalg

    def derivative(a: Array, *steps: Array) -> Array:
        if not all(np.isfinite(x).all() for x in (a, *steps)):
            return np.full(a.shape, np.nan)
        if not steps:
            return scipy.linalg.logm(a)
        # In the Schur basis the blocks are triangular, so that no rounding can move an eigenvalue
        # across the branch cut.
        t, z = scipy.linalg.schur(a)
        t, z = (t, z) if a.dtype.kind == "c" else scipy.linalg.rsf2csf(t, z)
        n, scale = len(a), 1
        for step in steps:
            size = n * abs(step).max() / abs(t.diagonal()).min() or 1
            corner = np.kron(np.eye(len(t) // n), z.conj().T @ step @ z / size)
            t, scale = np.block([[t, corner], [0 * t, t]]), scale * size
        return z @ scipy.linalg.logm(np.triu(t))[:n, -n:] @ z.conj().T * scale

    return _over_stack(derivative, _as_complex(a), a, *directions)


def definite_banded_solution(bands: Array, b: Array, *, lower: bool) -> Array:
    import scipy.linalg

    return scipy.linalg.solveh_banded(bands, b, lower=lower, check_finite=False)


def _complex_type(a: TensorType, *_: TensorType) -> TensorType:
    return a.with_dtype(np.result_type(a.dtype, np.complex64))


def _eigenvalues_type(a: TensorType, *_: TensorType, library: str) -> TensorType:
    return _complex_type(a).with_shape(a.shape[:-1])


def _eigenpairs_type(a: TensorType, *_: TensorType, library: str) -> TupleType:
    return TupleType((_eigenvalues_type(a, library=library), _complex_type(a)))


_stacked = functools.partial(Op, batches=True)
# These take (a), or (a, b) for `a @ v = w * b @ v`.
eig = _stacked("eig", _eigenpairs_type, eigenpairs, cubic=150)
eigvals = _stacked("eigvals", _eigenvalues_type, eigenvalues, cubic=80)
# Takes (a, b, q), and solves `a @ x + x @ b = q`.
sylvester = _stacked("sylvester", like_last, sylvester_solution, cubic=250)
# Takes (a, q), and solves the discrete Lyapunov equation `x - a @ x @ a.H = q`.
stein = _stacked("stein", like_last, stein_solution, cubic=150)
# Takes (a, b, q, r, s) as SciPy names them, and reads the Hermitian parts of q and r.
riccati = _stacked("riccati", like_first, riccati_solution, cubic=3000)
sqrtm = _stacked("sqrtm", _complex_type, principal_root, cubic=150)
# Further operands are directions to differentiate it along.
logm = _stacked("logm", _complex_type, logarithm_derivative, cubic=400)
solveh_banded = Op(
    "solveh_banded",
    like_last,
    definite_banded_solution,
    differentiable=False,
    raises=np.linalg.LinAlgError,
)
