"""The linear systems that tell how each eigenpair of `a @ v = w * b @ v` moves.

That of one pair has the matrix `[[a - w b, -b v], [v.H, 0]]`. It is regular if the eigenvalue is
simple, whatever the others are.
"""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.lapack import each_matrix, stack_inverse
from gradsmith.symbolic.ops.solving import like_last


def _in_eigenbasis(left: Array, gaps: Array, v: Array, sides: Array, transposed: bool) -> Array:
    """All the solutions at once. `left` is the inverse of `b @ v`."""
    top, last, lengths = sides[:-1], sides[-1], (v.conj() * v).sum(0)
    if transposed:
        end = (v * top).sum(0) / lengths
        parts = v.T @ (top - v.conj() * end)
    else:
        parts = left @ top
        end = -parts.diagonal()
    parts = np.where(parts == 0, 0, parts / gaps)
    np.fill_diagonal(parts, -last if transposed else 0)
    if transposed:
        return np.vstack([left.T @ parts, end])
    x = v @ parts
    return np.vstack([x + v * (last - (v.conj() * x).sum(0)) / lengths, end])


def _are_solved(
    a: Array, b: Array, w: Array, v: Array, sides: Array, found: Array, transposed: bool
) -> Array:
    """For each pair, whether the residual of its solution is small."""
    x, end = found[:-1], found[-1]
    if transposed:
        top, last = a.T @ x - b.T @ x * w + v.conj() * end, -(b @ v * x).sum(0)
    else:
        top, last = a @ x - b @ x * w - b @ v * end, (v.conj() * x).sum(0)
    length, allowed = abs(x).sum(0), np.finfo(a.dtype).eps ** 0.7
    size = (abs(a).max() + abs(w) * abs(b).max()) * length + abs(sides[:-1]).max(0)
    holds = abs(last - sides[-1]) <= allowed * length * (abs(b).max() if transposed else 1)
    return holds & (abs(top - sides[:-1]).max(0) <= allowed * size)


def bordered_solutions(
    a: Array, b: Array, w: Array, v: Array, sides: Array, *, transposed: bool
) -> Array:
    """Each column of `sides` solved with the matrix of its pair; not finite without a solution."""
    if a.ndim > 2 or not a.size:
        results = (np.empty(sides.shape, sides.dtype),)
        return each_matrix(bordered_solutions, results, a, b, w, v, sides, transposed=transposed)
    with np.errstate(all="ignore"):
        rounding, gaps = np.finfo(a.dtype).eps, w[:, None] - w
        np.fill_diagonal(gaps, np.inf)
        gaps[abs(gaps) <= 16 * rounding * abs(w[np.isfinite(w)]).max(initial=0)] = 0  # mere noise
        repeats, left = (gaps == 0).any(0), stack_inverse(b @ v, checked=False)
        found = _in_eigenbasis(left, gaps, v, sides, transposed)
        if repeats.any():  # such an eigenvalue has a slope only if it has a left vector of its own
            lengths = abs(left @ b).max(1)
            misfits = abs(left @ a - w[:, None] * left @ b).max(1)
            has_left = misfits <= rounding**0.7 * abs(a).max() * abs(left).sum(1)
            found[:, repeats & ~(has_left & (lengths < rounding**-0.5))] = np.nan
        # Near a defective eigenvalue the basis is too poor to solve in, also for the other pairs.
        is_wanted = sides.any(0)
        is_left = is_wanted & ~repeats & ~_are_solved(a, b, w, v, sides, found, transposed)
        for j in np.flatnonzero(is_left):
            border = v[:, j, None]
            matrix = np.block([[a - w[j] * b, -b @ border], [border.conj().T, np.zeros((1, 1))]])
            inverse = stack_inverse(matrix.T if transposed else matrix, checked=False)
            found[:, j] = inverse @ sides[:, j]
    return np.where(is_wanted, found, 0)


# Takes complex (a, b, w, v, sides). `sides` has a column for each pair, and one row more than `a`.
eigenpair_solve = Op("eigenpair_solve", like_last, bordered_solutions, batches=True, cubic=40)
