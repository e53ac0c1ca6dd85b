"""`scipy.linalg`: general eigenproblems, matrix equations, `sqrtm`, `logm` and `solveh_banded`."""

from __future__ import annotations

import functools

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    checked_finite,
    in_common,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.eigenvalues import comes_out_real
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import matrix_equations as ops
from gradsmith.symbolic.ops.factorising import solve_banded
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast_shapes, broadcast_to, cast_to, conform, filled
from gradsmith.symbolic.ops.solving import adjoint, conjugated, inv
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor


def _operands(name: str, *arrays: Operand, check_finite: bool = True) -> list[Tensor]:
    """Stacks of one batch shape, in the precision that the installed SciPy gives this call."""
    import scipy.linalg

    tensors = [np.atleast_2d(as_array(array)) for array in arrays]
    dtype = np.result_type(np.int8, *[x.dtype for x in tensors])
    answer = getattr(scipy.linalg, name)(*[(2 * np.eye(2)).astype(dtype)] * min(len(tensors), 4))
    precision = np.float64 if answer.real.itemsize > 4 else np.float32  # LAPACK has no wider one
    dtype = np.result_type(precision, np.complex64 if dtype.kind == "c" else np.float32)
    batch = broadcast_shapes(*[x._type.shape[:-2] for x in tensors])
    tensors = [checked_finite(x) if check_finite else x for x in in_common(tensors, dtype)]
    return [broadcast_to(x, (*batch, *x._type.shape[-2:])) for x in tensors]


def _sized(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    return conform(x, (*x._type.shape[:-2], rows, columns))


def _square(*matrices: Tensor) -> list[Tensor]:
    """All as large as the first."""
    size = matrices[0]._type.shape[-1]
    return [_sized(x, size, size) for x in matrices]


def _pencil(a: Operand, b: Operand | None, check_finite: bool) -> list[Tensor]:
    return _square(*_operands("eigvals", a, *[] if b is None else [b], check_finite=check_finite))


@overloads("scipy.linalg.eigvals")
def eigvals(a: Operand, b: Operand | None = None, *, check_finite: bool = True) -> Tensor:
    return ops.eigvals(*_pencil(a, b, check_finite), library="scipy")


@overloads("scipy.linalg.eig")
def eig(
    a: Operand,
    b: Operand | None = None,
    left: bool = False,
    right: bool = True,
    *,
    check_finite: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    if not (left or right):
        return eigvals(a, b, check_finite=check_finite)
    pencil, vectors = _pencil(a, b, check_finite), []
    if left:
        w, v = ops.eig(*map(adjoint, pencil), library="scipy.left")
        w, vectors = conjugated(w), [v]
    if right:
        w, v = ops.eig(*pencil, library="scipy")
        vectors.append(v)
    return w, *(map(ew.real, vectors) if comes_out_real(pencil[0], w, "eig") else vectors)


def _matrix_function(op: Op, A: Operand) -> Tensor:
    (a,) = _square(*_operands(op.name, A, check_finite=False))
    result = op(a)
    is_real = comes_out_real(a, result, op.name)
    if is_real is None:
        message = f"{op.name} of a real matrix must be real here; pass a.astype(complex)"
        result = checked(result, ~(abs(result.imag) > 0), ValueError, message)
    return result if is_real is False else ew.real(result)


overloads("scipy.linalg.sqrtm")(functools.partial(_matrix_function, ops.sqrtm))
overloads("scipy.linalg.logm")(functools.partial(_matrix_function, ops.logm))


@overloads("scipy.linalg.solve_sylvester")
def solve_sylvester(a: Operand, b: Operand, q: Operand) -> Tensor:
    a, b, q = _operands("solve_sylvester", a, b, q)
    q = _sized(q, a._type.shape[-1], b._type.shape[-1])
    return ops.sylvester(*_square(a), *_square(b), q)


@overloads("scipy.linalg.solve_continuous_lyapunov")
def solve_continuous_lyapunov(a: Operand, q: Operand) -> Tensor:
    a, q = _square(*_operands("solve_continuous_lyapunov", a, q))
    return ops.sylvester(a, adjoint(a), q)


@overloads("scipy.linalg.solve_discrete_lyapunov")
def solve_discrete_lyapunov(a: Operand, q: Operand, method: str | None = None) -> Tensor:
    if method is not None and method.lower() not in ("direct", "bilinear"):
        raise ValueError(f"Unknown solver {method}")
    return ops.stein(*_square(*_operands("solve_discrete_lyapunov", a, q)), method=method)


def _checked_hermitian(x: Tensor, name: str) -> Tensor:
    def size(y: Tensor) -> Tensor:
        return abs(y).sum(-2).max(-1)

    is_hermitian = size(x - adjoint(x)) <= 100 * np.spacing(size(x))
    return checked(x, is_hermitian, ValueError, f"Matrix {name} should be symmetric/hermitian.")


def _riccati(
    name: str,
    a: Operand,
    b: Operand,
    q: Operand,
    r: Operand,
    e: Operand | None = None,
    s: Operand | None = None,
    balanced: bool = True,
) -> Tensor:
    given = {key: x for key, x in zip("abqres", (a, b, q, r, e, s), strict=True) if x is not None}
    found = dict(zip(given, _operands(name, *given.values()), strict=True))
    a, q = _square(found["a"], found["q"])
    (r,) = _square(found["r"])
    b = _sized(found["b"], a._type.shape[-1], r._type.shape[-1])
    s = filled(0, b._type) if s is None else conform(found["s"], b._type.shape)
    q, r = _checked_hermitian(q, "q"), _checked_hermitian(r, "r")
    attrs = {"discrete": "discrete" in name, "balanced": bool(balanced)}
    if e is None:
        return ops.riccati(a, b, q, r, s, **attrs)
    undo = inv(_square(a, found["e"])[1], checked=True)  # `e.H @ x @ e` solves a standard equation
    return adjoint(undo) @ ops.riccati(undo @ a, undo @ b, q, r, s, **attrs) @ undo


for _name in ("solve_continuous_are", "solve_discrete_are"):
    overloads(f"scipy.linalg.{_name}")(functools.partial(_riccati, _name))


@overloads("scipy.linalg.solveh_banded")
def solveh_banded(
    ab: Operand, b: Operand, *, lower: bool = False, check_finite: bool = True
) -> Tensor:
    ab, b = as_array(ab), as_array(b)
    refuse_unless(ab.ndim == 2 and b.ndim <= 2, "solveh_banded on a stack")
    dtype = np.result_type(np.float32, ab.dtype, b.dtype)
    ab, b = (checked_finite(x) if check_finite else x for x in in_common([ab, b], dtype))
    b = conform(b, (ab._type.shape[1], *b._type.shape[1:]))
    middle, *given = ab if lower else ab[::-1]
    mirrored = [conjugated(np.roll(x, k if lower else -k)) for k, x in enumerate(given, 1)]
    above, below = (mirrored, given) if lower else (given, mirrored)
    bands = np.stack([*above[::-1], cast_to(middle.real, dtype), *below])
    value = ops.solveh_banded(ab, b, lower=bool(lower))
    return with_value(value, solve_banded(bands, b, below=len(given)))
