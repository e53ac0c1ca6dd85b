"""Some of a Hermitian matrix's eigenpairs, and those of a tridiagonal matrix.

The derivative of one vector needs all the others, so all are computed. SciPy's own search runs too,
since it picks its own signs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked_finite,
    in_common,
    inexact,
    refuse_unless,
)
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops.library_kernels import eigenvectors
from gradsmith.symbolic.ops.shape import filled, stop_gradient
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


def index_range(indices: Sequence[int], a: Tensor) -> tuple[int, int]:
    first, last = map(int, indices)
    if not 0 <= first <= last < a.shape[-1]:
        raise ValueError("Requested eigenvalue indices are not valid.")
    return first, last


def selected_pairs(
    w: Tensor,
    v: Tensor,
    subset: tuple[int, int],
    routine: str,
    operands: Sequence[Tensor],
    options: Mapping[str, object],
) -> tuple[Tensor, Tensor]:
    """The pairs in the range, with the signs that this call of `scipy.linalg` gives them."""
    w, v = (x[..., subset[0] : subset[1] + 1] for x in (w, v))
    given, like = map(stop_gradient, operands), filled(0, v._type)
    theirs = eigenvectors(like, *given, routine=routine, options=tuple(options.items()))
    is_opposite = np.sum(stop_gradient(v).conj() * theirs, axis=-2, keepdims=True).real < 0
    return w.copy(), np.where(is_opposite, -v, v)


@substitutes("scipy.linalg.eigh_tridiagonal")
def eigh_tridiagonal(
    d: Operand,
    e: Operand,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: Sequence[int] | None = None,
    check_finite: bool = True,
    tol: float = 0.0,
    lapack_driver: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    refuse_unless(select in ("a", "all", "i", "index"), f"eigh_tridiagonal with select={select!r}")
    d, e = in_common([inexact(as_array(d)), inexact(as_array(e))])
    refuse_unless(d.ndim == e.ndim == 1, "eigh_tridiagonal of a stack")
    if d.dtype.kind == "c":
        raise TypeError("Only real arrays currently supported")
    if len(d) != len(e) + 1:
        raise ValueError(f"d ({len(d)}) must have one more element than e ({len(e)})")
    if check_finite:
        d, e = checked_finite(d), checked_finite(e)
    a, is_whole = np.diag(d) + np.diag(e, -1), select in ("a", "all")
    subset = (0, len(d) - 1) if is_whole else index_range(select_range or (), a)
    if eigvals_only:
        return ops.eigvalsh(a, lower=True)[subset[0] : subset[1] + 1].copy()
    options = {"select": select, "select_range": subset, "tol": tol, "lapack_driver": lapack_driver}
    w, v = ops.eigh(a, lower=True, driver="evd")
    return selected_pairs(w, v, subset, "eigh_tridiagonal", [d, e], options)
