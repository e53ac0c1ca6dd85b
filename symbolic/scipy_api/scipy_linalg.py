"""`scipy.linalg`. Its `overwrite_*` arguments only permit a write, so none is made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import is_static, may_equal
from gradsmith.symbolic.numpy_api import linalg as in_numpy
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    checked_finite,
    in_common,
    inexact,
    refuse_unless,
    scipy_is_at_least,
)
from gradsmith.symbolic.numpy_api.axes import AxisLike
from gradsmith.symbolic.numpy_api.linalg import NormOrder, matrices, solved, sum_of_squares
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops import solving
from gradsmith.symbolic.ops.shape import cast_to, embed_diagonal, filled, join
from gradsmith.symbolic.ops.solving import (
    adjoint,
    conjugated,
    each_transposed,
    identity_like,
    norm_root,
    triangle,
)
from gradsmith.symbolic.scipy_api.eigen_subsets import index_range, selected_pairs
from gradsmith.symbolic.tracer.registry import Overload, overloads
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, snapshot


def _overload(function: Overload) -> Overload:
    return overloads(f"scipy.linalg.{function.__name__}")(function)


def _operands(check_finite: bool, *arrays: Operand, square: bool = True) -> list[Tensor]:
    """The arrays in LAPACK's dtype; the first is a stack of matrices."""
    tensors = [as_array(array) for array in arrays]
    dtype = np.result_type(np.float32, *[x.dtype for x in tensors])
    if check_finite:
        tensors = [checked_finite(x) for x in tensors]
    return [matrices(tensors[0], dtype, square=square), *[cast_to(x, dtype) for x in tensors[1:]]]


def _scaled_norm(x: Tensor) -> Tensor:
    """The length of a vector whose squares may leave the range. Powers of 2 scale it exactly."""
    limits, largest = np.finfo(x.dtype), abs(x).max(initial=0)
    one, step = limits.dtype.type(1), limits.dtype.type(2.0 ** (limits.maxexp * 5 // 8))
    is_huge, is_tiny = largest > step**0.5, (largest < step**-0.5) & (largest > 0)
    scale = ew.where(is_huge, step, ew.where(is_tiny, 1 / step, one))
    return scale * norm_root(sum_of_squares(x / scale, (0,)))


def _substituted(
    a: Tensor, b: Operand, *, lower: bool, trans: int | str = 0, unit: bool = False
) -> Tensor:
    trans = "NTC".index(str(trans)) if trans in ("N", "T", "C") else trans
    if trans not in (0, 1, 2):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    attrs = {"lower": bool(lower), "transposed": trans > 0, "unit": bool(unit)}
    solver = functools.partial(ops.solve_triangular, **attrs)
    return solved(solver, conjugated(a) if trans == 2 else a, b)


def _as_factor(a: Tensor) -> Tensor:
    """NaN in place of a zero pivot: SciPy's solves with factors give no error for one."""
    return ew.where(identity_like(a, bool) & (a == 0), np.nan, a)


def _in_turn(
    first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], b: Tensor
) -> Tensor:
    """Two solves. A vector goes as a column, since a stack of them would pass for a matrix."""
    return second(first(b[:, None]))[..., 0] if b.ndim == 1 else second(first(b))


@_overload
def solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    check_finite: bool = True,
) -> Tensor:
    a, b = _operands(check_finite, a, b)
    return _substituted(a, b, lower=lower, trans=trans, unit=unit_diagonal)


@_overload
def cholesky(a: Operand, lower: bool = False, *, check_finite: bool = True) -> Tensor:
    return in_numpy.cholesky_factor(*_operands(check_finite, a), lower=lower)


@_overload
def cho_factor(
    a: Operand, lower: bool = False, *, check_finite: bool = True
) -> tuple[Tensor, bool | np.ndarray]:
    (a,) = _operands(check_finite, a)
    factor = in_numpy.cholesky_factor(a, lower=lower)
    if not scipy_is_at_least("1.18.0"):  # until then the other triangle keeps what it held
        factor = ew.where(solving.in_triangle(a, lower=lower), factor, a)
    batch = a._type.shape[:-2]
    return factor, np.full(batch, lower) if batch and is_static(batch) else lower


def _solved_by_cholesky(factor: Tensor, b: Tensor, *, lower: bool) -> Tensor:
    first, second = (
        functools.partial(_substituted, factor, lower=lower, trans=trans)
        for trans in ((0, 2) if lower else (2, 0))
    )
    return _in_turn(first, second, b)


@_overload
def cho_solve(
    c_and_lower: tuple[Operand, Operand], b: Operand, *, check_finite: bool = True
) -> Tensor:
    factor, b = _operands(check_finite, c_and_lower[0], b)
    sides = np.asarray(c_and_lower[1], bool)
    refuse_unless(sides.all() or not sides.any(), "cho_solve with both lower and upper factors")
    return _solved_by_cholesky(_as_factor(factor), b, lower=bool(sides.all()))


@_overload
def lu_factor(a: Operand, *, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    return ops.lu(*_operands(check_finite, a))


@_overload
def lu_solve(
    lu_and_piv: tuple[Operand, Operand], b: Operand, trans: int = 0, *, check_finite: bool = True
) -> Tensor:
    both, b = _operands(check_finite, lu_and_piv[0], b)
    swaps = ops.permutation(lu_and_piv[1], dtype=both.dtype)
    by_lower = functools.partial(_substituted, both, lower=True, trans=trans, unit=True)
    by_upper = functools.partial(_substituted, _as_factor(both), lower=False, trans=trans)
    if trans:
        return _in_turn(by_upper, lambda y: each_transposed(swaps) @ by_lower(y), b)
    return _in_turn(lambda y: by_lower(swaps @ y), by_upper, b)


@_overload
def lu(a: Operand, permute_l: bool = False, *, check_finite: bool = True) -> tuple[Tensor, ...]:
    refuse_unless(may_equal(*as_array(a)._type.shape[-2:]), "lu of a matrix that is not square")
    both, pivots = lu_factor(a, check_finite=check_finite)
    swaps = each_transposed(ops.permutation(pivots, dtype=np.finfo(both.dtype).dtype))
    lower = triangle(both, lower=True, strict=True) + identity_like(both)
    upper = triangle(both, lower=False)
    return (swaps @ lower, upper) if permute_l else (swaps, lower, upper)


def _as_assumed(a: Tensor, assume_a: str | None, *, lower: bool) -> Tensor:
    """The matrix that SciPy takes `a` for, when it reads only a part."""
    short_names = {"symmetric": "sym", "hermitian": "her", "positive definite": "pos"}
    kind = "gen" if assume_a is None else short_names.get(assume_a, assume_a)
    if kind in ("gen", "general"):
        return a
    if kind in ("upper triangular", "lower triangular"):
        return triangle(a, lower=kind.startswith("lower"))
    refuse_unless(kind in ("sym", "her", "pos"), f"assume_a={assume_a!r}")
    diagonal = a.diagonal(0, -2, -1)
    half = triangle(a, lower=lower, strict=True)
    if kind == "sym":
        return half + each_transposed(half) + embed_diagonal(diagonal)
    return half + adjoint(half) + embed_diagonal(diagonal.real)


def _divided_by_diagonal(a: Tensor, b: Tensor) -> Tensor:
    diagonal = a.diagonal(0, -2, -1)
    diagonal = checked(diagonal, diagonal != 0, np.linalg.LinAlgError, "Singular matrix")
    return b / (diagonal[..., None] if b.ndim == a.ndim else diagonal)


def _for_solver(name: str, *arrays: Operand, leading: tuple[object, ...] = ()) -> list[Tensor]:
    """The matrix and the right-hand side. Short integers widen as the installed solver has it."""
    import scipy.linalg

    a, b = map(as_array, arrays)
    if a.dtype.kind in "fc" and b.dtype.kind in "fc":
        return [a, b]
    matrix = np.array([[1, 1], [0, 1]], a.dtype)[:: -1 if leading else 1]
    answer = getattr(scipy.linalg, name)(*leading, matrix, np.ones(2, b.dtype))
    return in_common([a, b], answer[0].dtype)


@_overload
def solve(
    a: Operand,
    b: Operand,
    lower: bool = False,
    *,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tensor:
    a, b = _operands(check_finite, *_for_solver("solve", a, b))
    if assume_a in ("pos", "positive definite"):
        factor = in_numpy.cholesky_factor(conjugated(a) if transposed else a, lower=lower)
        return _solved_by_cholesky(factor, b, lower=lower)
    if assume_a == "diagonal":
        return solved(_divided_by_diagonal, a, b)
    solver = functools.partial(solving.solve, transposed=bool(transposed))
    return solved(solver, _as_assumed(a, assume_a, lower=lower), b)


@_overload
def solve_banded(
    l_and_u: Sequence[int], ab: Operand, b: Operand, *, check_finite: bool = True
) -> Tensor:
    ab, b = _for_solver("solve_banded", ab, b, leading=((0, 1),))
    bands, b = _operands(check_finite, ab, b, square=False)
    refuse_unless(bands.ndim == 2 and b.ndim <= 2, "solve_banded on a stack")
    below, above = map(int, l_and_u)
    if bands.shape != (below + above + 1, len(b)):
        raise ShapeError(f"{l_and_u} bands of shape {bands.shape} do not fit shape {b.shape}")
    return ops.solve_banded(bands, b, below=below)


@_overload
def inv(a: Operand, *, check_finite: bool = True) -> Tensor:
    return solving.inv(*_operands(check_finite, a), checked=True)


@_overload
def det(a: Operand, *, check_finite: bool = True) -> Tensor:
    (a,) = _operands(check_finite, a)
    return solving.det(cast_to(a, np.result_type(a.dtype, float)))


@_overload
def norm(
    a: Operand,
    ord: NormOrder = None,
    axis: AxisLike = None,
    keepdims: bool = False,
    check_finite: bool = True,
) -> Tensor:
    a = as_array(a)
    if check_finite:
        a = checked_finite(a)
    # SciPy gives these to BLAS or LAPACK, which return a Python float.
    is_native = a.dtype.char in "fdFD" and axis is None and not keepdims and a._type.size != 0
    if is_native and a.ndim == 1 and ord in (None, 2):
        return snapshot(cast_to(_scaled_norm(a), float), Form.PYTHON)
    result = in_numpy.norm(a, ord, axis, keepdims)
    if is_native and a.ndim == 2 and ord in (1, np.inf) and 1 not in a._type.shape:
        return snapshot(cast_to(result, float), Form.PYTHON)
    return result


@_overload
def eigh(
    a: Operand,
    b: Operand | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    subset_by_index: Sequence[int] | None = None,
    driver: str | None = None,
    check_finite: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    lower = bool(lower)
    a, *metric = _operands(check_finite, a, *[] if b is None else [b])
    given, subset = [a, *metric], None
    drivers = ["gvd"] if metric else ["evd", "evr"]
    if subset_by_index is not None:
        subset, drivers = index_range(subset_by_index, a), ["gvx"] if metric else ["evr", "evx"]
    refuse_unless(driver in (None, *drivers), f"driver={driver!r}")
    if metric:  # reduce the generalised problem to a standard one
        factor = in_numpy.cholesky_factor(matrices(metric[0]), lower=lower)
        divide = functools.partial(_substituted, factor, lower=lower, trans=0 if lower else 2)
        a = divide(adjoint(divide(_as_assumed(a, "her", lower=lower))))
    if eigvals_only:
        w = ops.eigvalsh(a, lower=lower)
        return w[..., subset[0] : subset[1] + 1] if subset else w
    w, v = ops.eigh(a, lower=lower, driver="evd" if metric or subset else driver or "evr")
    v = _substituted(factor, v, lower=lower, trans=2 if lower else 0) if metric else v
    if subset is None:
        return w, v
    options = {"lower": lower, "subset_by_index": subset, "driver": driver}
    return selected_pairs(w, v, subset, "eigh", given, options)


overloads("scipy.linalg.eigvalsh")(functools.partial(eigh, eigvals_only=True))


@_overload
def qr(
    a: Operand, *, lwork: int | None = None, mode: str = "full", check_finite: bool = True
) -> Tensor | tuple[Tensor, ...]:
    refuse_unless(mode in ("full", "r", "economic"), f"qr with mode={mode!r}")
    (a,) = _operands(check_finite, a, square=False)
    q, r = in_numpy.qr(a, "reduced" if mode == "economic" else "complete")
    if mode == "r" and a.ndim > 2 and not scipy_is_at_least("1.18.0"):
        return r  # SciPy unpacks the tuple for a stack
    return (r,) if mode == "r" else (q, r)


@_overload
def svd(
    a: Operand, full_matrices: bool = True, compute_uv: bool = True, *, check_finite: bool = True
) -> Tensor | tuple[Tensor, ...]:
    result = in_numpy.svd(_operands(check_finite, a, square=False)[0], full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


@_overload
def svdvals(a: Operand, *, check_finite: bool = True) -> Tensor:
    return in_numpy.svdvals(*_operands(check_finite, a, square=False))


@_overload
def pinv(a: Operand, *, rtol: Operand | None = None, check_finite: bool = True) -> Tensor:
    (a,) = _operands(check_finite, a, square=False)
    if rtol is not None:
        a = checked(a, ~(as_array(rtol) < 0), ValueError, "rtol must not be negative")
    return in_numpy.pinv(a, rtol=rtol)


@_overload
def lstsq(
    a: Operand, b: Operand, cond: Operand | None = None, *, check_finite: bool = True
) -> tuple[Tensor, ...]:
    a, b = _operands(check_finite, *_for_solver("lstsq", a, b), square=False)
    refuse_unless(a.ndim == 2 and b.ndim <= 2, "lstsq on a stack")
    cutoff = np.finfo(a.dtype).eps if cond is None else cond
    fit = in_numpy.least_squares(a, b, cutoff, is_usual=cond is None, by="scipy")
    is_tall = a.shape[0] > a.shape[1]
    if scipy_is_at_least("1.18.0") and is_tall:
        residues = cast_to(fit.squares.reshape(b.shape[1:]), a.dtype)
    elif not is_tall:
        residues = filled(0, a._type.with_shape([0]))
    elif b.ndim == 1:
        # A scalar cannot turn into an empty array at run time, as SciPy's does below full rank.
        misfit = (abs(b - a @ fit.solution) ** 2).sum()
        residues = ew.where(fit.is_determined, fit.squares[0], misfit)
    else:
        residues = fit.residuals
    return fit.solution, residues, fit.rank, fit.singular_values


@_overload
def expm(A: Operand) -> Tensor:
    return ops.expm(*_operands(False, inexact(as_array(A))))


@_overload
def block_diag(*arrs: Operand) -> Tensor:
    blocks = in_common(np.atleast_2d(as_array(block)) for block in arrs)
    refuse_unless(all(block.ndim == 2 for block in blocks), "block_diag on stacks")

    def part(row: Tensor, column: Tensor) -> Tensor:
        return filled(0, row._type.with_shape((row._type.shape[0], column._type.shape[1])))

    rows = [
        join([row if i == j else part(row, column) for j, column in enumerate(blocks)], 1)
        for i, row in enumerate(blocks)
    ]
    return join(rows, 0).copy()
