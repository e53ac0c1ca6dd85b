"""`eigsh`: ARPACK finds a few eigenpairs, and their derivatives need only those pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Pair, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.rewrite.rules.matrix_equation_vjps import without_fixed_phases
from gradsmith.rewrite.rules.sparse_rules import outer_at
from gradsmith.solvers.sparse.direct import square_entries
from gradsmith.solvers.sparse.operators import is_operator
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, TensorType, TupleType
from gradsmith.symbolic.numpy_api.arguments import refuse_unless, static
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.shape import cast_to, conform, filled, stop_gradient
from gradsmith.symbolic.ops.solving import conjugated, real_type
from gradsmith.symbolic.scipy_api.scipy_sparse import require_same_sizes
from gradsmith.symbolic.scipy_api.sparse_factors import solution
from gradsmith.symbolic.scipy_api.sparse_layouts import Triplets, sums_at
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_LEAST_GAP = 1e3  # between eigenvalues that count as distinct, in roundings of the largest entry
_BORDER = 1e-3  # of the largest entry, so that pivoting leaves the dense border until last


def arpack_eigenpairs(
    start: Array, sigma: Array, *entries: Array, k: int, options: tuple, keeps_signs: bool
) -> tuple[Array, Array]:
    import scipy.sparse.linalg

    def hermitian_part(data: Array, rows: Array, columns: Array) -> Any:
        matrix = scipy.sparse.csc_array((data, (rows, columns)), (len(start),) * 2)
        return (matrix + matrix.conj().T) / 2

    a, *metric = [hermitian_part(*entries[i : i + 3]) for i in range(0, len(entries), 3)]
    shift = sigma[0] if len(sigma) else None
    w, v = scipy.sparse.linalg.eigsh(a, k, *metric, sigma=shift, v0=start.copy(), **dict(options))
    if v.dtype.kind == "c":
        largest = v[abs(v).argmax(0), np.arange(k)]
        lengths = np.sqrt((v.conj() * (metric[0] @ v if metric else v)).sum(0).real)
        return w, v * abs(largest) / (largest * lengths)
    return w, v if keeps_signs else v * np.copysign(1, start @ v)


def _pairs_type(start: TensorType, *_: TensorType, k: int, **__: object) -> TupleType:
    return TupleType((real_type(start).with_shape([k]), start.with_shape([*start.shape, k])))


# Takes (start vector, sigma or nothing in a vector, *entries of A, *entries of M if there is one),
# and reads the Hermitian parts of A and M.
sparse_eigh = Op("sparse_eigh", _pairs_type, arpack_eigenpairs, raises=RuntimeError)


def _scattered(size: int) -> np.ndarray:
    """A fixed vector that no eigenvector is likely to be orthogonal to."""
    return np.random.default_rng(0).uniform(-1, 1, size)


def _hermitian_part(entries: Sequence[Tensor], size: int) -> Triplets:
    data, rows, columns = entries
    half = Triplets(data / 2, rows, columns, (size, size))
    return Triplets.joined([half, half.transposed().mapped(conjugated)], half.shape)


def _bordered(a: Triplets, m: Triplets, w: Tensor, v: Tensor) -> tuple[Triplets, Tensor]:
    """Blocks `[[a - w m, m v], [(m v).H, 0]]` along a diagonal, and the size of their entries."""
    (n, k), rounding = v.shape, np.finfo(w.dtype).eps
    largest_a, largest_m = (abs(stop_gradient(x.data)).max(initial=0) for x in (a, m))
    sizes = largest_a + abs(stop_gradient(w)) * largest_m
    shifts = w + rounding * sizes / largest_m  # so that a repeated eigenvalue spoils only its block
    border = sums_at(m.data[:, None] * v[m.columns], m.rows, n)
    border = border * (_BORDER * sizes / abs(stop_gradient(border)).max(0))
    inside, last = as_tensor(np.arange(n)), as_tensor(np.full(n, n))
    parts = [
        (a.data[:, None] * np.ones(k, w.dtype), a.rows, a.columns),
        (-m.data[:, None] * shifts, m.rows, m.columns),
        (border, inside, last),
        (conjugated(border), last, inside),
    ]
    data, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    rows, columns = ((x[:, None] + (n + 1) * np.arange(k)).reshape(-1) for x in (rows, columns))
    return Triplets(data.reshape(-1), rows, columns, (k * (n + 1),) * 2), sizes


def _turns(a: Triplets, m: Triplets, w: Tensor, v: Tensor, ascent: Tensor) -> Tensor:
    """`a - w m` solved for each ascent, away from its eigenvector; NaN where `w` repeats."""
    (n, k), (system, sizes) = v.shape, _bordered(a, m, w, v)

    def solved(sides: Tensor) -> Tensor:
        padded = np.concatenate([sides, np.zeros((1, k), v.dtype)]).T.reshape(-1)
        return solution(system, padded, "splu", ()).reshape(k, n + 1).T[:n]

    probe = as_tensor(np.repeat(_scattered(n)[::-1, None], k, 1).astype(v.dtype))
    nearness = np.linalg.norm(stop_gradient(solved(probe)), axis=0)  # about 1 / gap
    is_simple = nearness * sizes * (_LEAST_GAP * np.finfo(w.dtype).eps) < 1
    return solved(ascent) * ew.where(is_simple, np.ones((), w.dtype), np.nan)


def _example(*, is_generalised: bool) -> Example:
    def function(a: Tensor, m: Tensor) -> Pair:
        rows, columns = np.array([0, 1, 2, 3, 4, 0, 2, 1]), np.array([0, 1, 2, 3, 4, 1, 0, 4])
        centres = np.array([[1, 3, 6, 10, 15, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0]], np.float32)
        a, m = centres[0] + a / (4 + 4 * abs(a)), centres[1] + m / (9 + 9 * abs(m))
        entries = [a, rows, columns, m, rows, columns][: 6 if is_generalised else 3]
        start, sigma = _scattered(5).astype(a.dtype), np.zeros(1, a.real.dtype)
        return sparse_eigh(start, sigma, *entries, k=2, options=(), keeps_signs=False)

    return Example(function, (8,), (8,), dtype=complex if is_generalised else float)


@tried_on_each([_example(is_generalised=False), _example(is_generalised=True)])
@vjp_rule(sparse_eigh)
def sparse_eigh_vjp(
    g: Pair,
    out: Pair,
    start: Tensor,
    sigma: Tensor,
    *entries: Tensor,
    request: Request,
    **_: object,
) -> Cotangents:
    """With `u = g_w v - turns`, the result changes by `Re(u.H (dA - w dM) v)`, less a stretch."""
    (w, v), n = out, len(start)
    u = v * g[0]
    if request.given[1]:
        at = as_tensor(np.arange(n))
        metric = entries[3:] or (filled(1, start._type), at, at)
        a, m = (_hermitian_part(x, n) for x in (entries[:3], metric))
        phased = without_fixed_phases(g[1], v) if v.dtype.kind == "c" else g[1]
        u = u - _turns(a, m, w, v, conjugated(phased))

    def cotangent(x: Tensor, rows: Tensor, columns: Tensor) -> Cotangents:
        there, back = (
            outer_at(conjugated(x), v, rows, columns),
            outer_at(x, conjugated(v), columns, rows),
        )
        return (there + back) / 2, None, None

    found = [None, None, *cotangent(u, *entries[1:3])]
    if entries[3:]:
        found += cotangent(-u * w - v * ew.real((g[1] * v).sum(0)) / 2, *entries[4:])
    return found


@overloads("scipy.sparse.linalg.eigsh")
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: object = None,
    OPinv: object = None,
    mode: str = "normal",
    rng: object = None,
) -> Tensor | Pair:
    """`Minv`, `OPinv` and `rng` only serve the search, which does without them."""
    refuse_unless(not (is_operator(A) or is_operator(M)), "eigsh of a LinearOperator")
    refuse_unless(mode == "normal", f"eigsh with mode={mode!r}")
    matrices = [square_entries(x) for x in (A, M) if x is not None]
    require_same_sizes(matrices[0].dims, matrices[-1].dims)
    n, dtype = static(matrices[0].dims[0], "eigsh"), np.result_type(*[x.dtype for x in matrices])
    if int(k) <= 0:
        raise ValueError("k must be greater than 0.")
    refuse_unless(int(k) < n - (dtype.kind == "c"), "eigsh for all eigenvalues (use eigh)")
    given = {"ncv": ncv, "maxiter": maxiter, "tol": tol}
    options = [(name, np.asarray(x).item()) for name, x in given.items() if x is not None]
    w, v = sparse_eigh(
        conform(cast_to(_scattered(n) if v0 is None else v0, dtype), [n]),
        cast_to([] if sigma is None else [sigma], np.finfo(dtype).dtype),
        *[part for x in matrices for part in (cast_to(x.data, dtype), *x.places)],
        k=int(k),
        options=(("which", which), *options),
        keeps_signs=v0 is not None,
    )
    if return_eigenvectors:
        return w, v
    if dtype.kind == "c" or sigma is not None:
        return w
    # Without vectors, ARPACK leaves the values from the least wanted to the most.
    wanted = abs(w) if which.endswith("M") else w
    return w[np.argsort(-wanted if which.startswith("S") else wanted, kind="stable")]
