"""Kernels that factorise a matrix once and use the factors. Back ends copy their source."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.ir.types import Array, Function


def on_one_thread(work: int, function: Function, *args: object, **kwargs: object) -> Any:
    """Call a function that uses SciPy's BLAS, on one thread unless it has much work.

    NumPy's and SciPy's wheels each bring an OpenBLAS whose idle threads spin, so a threaded call
    to one soon after a call to the other waits milliseconds for a core.
    """
    if not 2_000 < work < 10**9:
        return function(*args, **kwargs)
    kept = vars(on_one_thread)
    if "pools" not in kept:
        kept["pools"] = scipy_thread_pools()
    counts = [(pool, count) for pool in kept["pools"] if (count := pool.num_threads) > 1]
    for pool, _ in counts:
        pool.set_num_threads(1)
    try:
        return function(*args, **kwargs)
    finally:
        for pool, count in counts:
            pool.set_num_threads(count)


def scipy_thread_pools() -> list[Any]:
    """The BLAS that came in SciPy's wheel; none if NumPy and SciPy share one."""
    import os

    import scipy.linalg

    try:
        import threadpoolctl
    except ImportError:  # a saved module needs only NumPy and SciPy
        return []
    home = os.path.realpath(os.path.dirname(scipy.__file__))  # also begins "scipy.libs"
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return [pool for pool in pools if os.path.realpath(pool.filepath).startswith(home)]


def lapack(name: str, *arrays: Array, **options: object) -> tuple[Array, ...]:
    import scipy.linalg.lapack

    prefix = {"f": "s", "d": "d", "F": "c", "D": "z"}[arrays[0].dtype.char]
    work = len(arrays[0]) * (arrays[0].size + arrays[-1].size)
    return on_one_thread(work, getattr(scipy.linalg.lapack, prefix + name), *arrays, **options)


def each_matrix(
    function: Function, results: tuple[Array, ...], a: Array, *others: Array, **options: object
) -> Any:
    """Fill the arrays in `results` from `function` on each matrix of the stack `a`."""
    for at in np.ndindex(a.shape[:-2]) if a.size else ():
        found = function(a[at], *[other[at] for other in others], **options)
        for result, value in zip(results, found if results[1:] else [found], strict=True):
            result[at] = value
    return results if results[1:] else results[0]


def factorise(a: Array, *, may_use_cholesky: bool) -> tuple[Array, ...]:
    """LU factors and pivots; or, with pivots of -1, the upper Cholesky factor at half the work."""
    if a.ndim > 2 or not a.size:
        results = np.empty(a.shape, a.dtype), np.empty(a.shape[:-1], np.int32)
        return each_matrix(factorise, results, a, may_use_cholesky=may_use_cholesky)
    is_worth_trying = may_use_cholesky and len(a) >= 48 and a.dtype.kind == "f"
    if is_worth_trying and a[0, -1] == 0 and a.diagonal().all() and not np.triu(a, 1).any():
        # A lower triangle, such as a Cholesky factor, needs no elimination.
        factors = np.divide(a, a.diagonal(), order="F")
        np.fill_diagonal(factors, a.diagonal())
        return factors, np.arange(len(a), dtype=np.int32)
    if is_worth_trying and a[0, -1] == a[-1, 0] and (a == a.T).all():
        upper, failed = lapack("potrf", a.T)
        # A matrix that may be singular is left to LU, which then fails where NumPy does.
        if not failed and (upper.diagonal() ** 2 > 1e4 * np.spacing(a.diagonal())).all():
            return upper, np.full(len(a), -1, np.int32)
    return lapack("getrf", a)[:2]


def unless_singular(*values: Array) -> Array:
    """The first value, if the last holds the factors of matrices that are not singular."""
    if not values[-1].diagonal(0, -2, -1).all() and not np.isnan(values[-1]).any():
        raise np.linalg.LinAlgError("Singular matrix")
    return values[0]


def factored_solve(factors: Array, pivots: Array, b: Array, *, transposed: bool) -> Array:
    if factors.ndim > 2 or not b.size:
        results = (np.empty(b.shape, b.dtype),)
        if not b.size:
            return results[0]
        return each_matrix(factored_solve, results, factors, pivots, b, transposed=transposed)
    if pivots[0] < 0:
        return lapack("potrs", factors, b)[0]
    # SciPy shifts the pivots in place during the call, and they may be shared or read-only.
    return lapack("getrs", factors, pivots.copy(), b, trans=int(transposed))[0]


def factored_inverse(factors: Array, pivots: Array) -> Array:
    """The inverse; NaN for a singular matrix."""
    if factors.ndim > 2 or not factors.size:
        results = (np.empty(factors.shape, factors.dtype),)
        return each_matrix(factored_inverse, results, factors, pivots)
    if pivots[0] < 0:
        upper = lapack("potri", factors)[0]  # zero below the diagonal, as the factor is
        inverse = upper.T + upper
        np.fill_diagonal(inverse, upper.diagonal())
        return inverse
    if not factors.diagonal().all():
        return np.full(factors.shape, np.nan, factors.dtype)
    identity = np.eye(len(factors), dtype=factors.dtype, order="F")
    return lapack("getrs", factors, pivots.copy(), identity, overwrite_b=True)[0]


def factored_slogdet(factors: Array, pivots: Array) -> tuple[Array, Array]:
    diagonal = factors.diagonal(0, -2, -1)
    sizes = np.abs(diagonal)
    swaps = pivots > np.arange(pivots.shape[-1])
    phases = (
        np.sign(diagonal) if factors.dtype.kind == "c" else np.where(diagonal < 0, -1, sizes != 0)
    )
    sign = np.where(swaps, -phases, phases).prod(-1).astype(factors.dtype)
    with np.errstate(divide="ignore"):
        logs = np.log(sizes)
    return sign, np.where(pivots < 0, 2 * logs, logs).sum(-1)


def stack_solve(a: Array, b: Array, *, transposed: bool) -> Array:
    a = a.mT if transposed else a
    return np.linalg.solve(a, b[..., None])[..., 0] if b.ndim < a.ndim else np.linalg.solve(a, b)


def stack_inverse(a: Array, *, checked: bool) -> Array:
    """The inverses. A singular matrix raises if `checked`, and otherwise gives NaN."""
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        if checked:
            raise
    singular = (np.linalg.slogdet(a)[0] == 0)[..., None, None]
    regular = np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a)
    return np.where(singular, np.nan, np.linalg.inv(regular))


def cofactor_derivative(a: Array, *directions: Array) -> Array:
    """The cofactor matrix, differentiated once along each direction, at any rank.

    It is a polynomial in the singular values, so it equals its mean over a circle about the
    smallest of them. On that circle the formulas with an inverse hold and do not cancel.
    """
    n, order = a.shape[-1], len(directions)
    if order >= n:
        return np.zeros(a.shape, a.dtype)
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    steps = [u.conj().mT @ direction @ vh.conj().mT for direction in directions]
    kept = n - order - 1
    radius = 2 * s[..., max(kept - 1, 0), None]
    vanishes = (radius == 0) & (kept > 0)
    radius = np.where(radius == 0, 1, radius)
    total = np.zeros(a.shape, complex)
    for root in np.exp(2j * np.pi * np.arange(order + 2) / (order + 2)):
        shifted = np.where(vanishes, 1, s + root * radius * (np.arange(n) >= kept))
        # Differentiate `a @ adjugate == det * identity` along each subset of the directions.
        adjugates: list[Any] = []
        for subset in range(2**order):
            terms = [steps[i] @ adjugates[subset ^ 1 << i] for i in range(order) if subset >> i & 1]
            det = np.trace(terms[0], 0, -2, -1) if terms else shifted.prod(-1)
            adjugates.append((det[..., None, None] * np.eye(n) - sum(terms)) / shifted[..., None])
        total += np.where(vanishes[..., None], 0, adjugates[-1]) / (order + 2)
    phase = np.linalg.det(u @ vh)[..., None, None]
    result = np.where(finite, phase * (u.conj() @ total.mT @ vh.conj()), np.nan)
    return (result if a.dtype.kind == "c" else result.real).astype(a.dtype)


def cofactor_from_inverse(a: Array, det: Array, inverse: Array) -> Array:
    """`det * inverse.T`, which is accurate however near to singular `a` is, unless it fails."""
    with np.errstate(all="ignore"):
        result = det[..., None, None] * inverse.mT
    failed = ~np.isfinite(result).all((-2, -1)) | (np.abs(det) < np.finfo(a.dtype).tiny)
    if failed.any():
        n = a.shape[-1]
        if n <= 8:  # minors keep exact zeros
            rest = np.arange(n - 1) + (np.arange(n - 1) >= np.arange(n)[:, None])
            minors = a[failed][:, rest[:, None, :, None], rest[None, :, None, :]]
            result[failed] = np.linalg.det(minors) * (-1) ** np.indices((n, n)).sum(0) + 0
        else:
            result[failed] = cofactor_derivative(a[failed])
    return result
