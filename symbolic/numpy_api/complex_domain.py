"""Calls whose result is real or complex according to the values, such as those of `np.emath`.

The dtype must be known while tracing, so they follow the present call, and guard its outcome.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.numpy_api.arguments import checked, inexact, refuse_unless, static
from gradsmith.symbolic.numpy_api.creation import asarray
from gradsmith.symbolic.numpy_api.eigenvalues import comes_out_real
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import factorising
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.tensor import Tensor


def _holds_now(test: Tensor, call: str) -> bool:
    answer = followed_value(test)
    if answer is None:
        raise TraceError(
            f"the dtype of {call} depends on values that differ within one call or are symbolic; "
            "cast to complex or take .real yourself, and use the plain NumPy function"
        )
    return bool(answer)


def _complex_if(x: Tensor, is_outside: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, made complex if any element lies outside a function's real domain."""
    if x.dtype.kind == "c" or not _holds_now(is_outside(x).any(), "an np.emath function"):
        return x
    is_narrow = x.dtype == np.float32 or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)
    return cast_to(x, np.complex64 if is_narrow else np.complex128)


def _negative(x: Tensor) -> Tensor:
    return x < 0


def _beyond_one(x: Tensor) -> Tensor:
    return abs(x) > 1


def _continue_into_plane(ufunc: np.ufunc, is_outside: Callable[[Tensor], Tensor]) -> None:
    @computes(f"lib.scimath.{ufunc.__name__}")
    def continued(x: Tensor) -> Tensor:
        return ufunc(_complex_if(x, is_outside))


for _ufunc in (np.sqrt, np.log, np.log2, np.log10):
    _continue_into_plane(_ufunc, _negative)
for _ufunc in (np.arccos, np.arcsin, np.arctanh):
    _continue_into_plane(_ufunc, _beyond_one)


@computes("lib.scimath.logn")
def logn(n: Tensor, x: Tensor) -> Tensor:
    return np.log(_complex_if(x, _negative)) / np.log(_complex_if(n, _negative))


@computes("lib.scimath.power")
def power(x: Tensor, p: Tensor) -> Tensor:
    if p.dtype.kind == "i" and _holds_now((p < 0).any(), "np.emath.power"):
        p = p * 1.0
    return np.power(_complex_if(x, _negative), p)


@may_alias("real_if_close")
def real_if_close(a: Tensor, tol: float = 100) -> Tensor:
    a = asarray(a)
    if a.dtype.kind != "c":
        return a
    limit = np.finfo(a.dtype).eps * tol if tol > 1 else tol
    return a.real if _holds_now((abs(a.imag) < limit).all(), "np.real_if_close") else a


@computes("roots")
def roots(p: Tensor) -> Tensor:
    if p.ndim > 1:
        raise ValueError("Input must be a rank-1 array.")
    refuse_unless(static(p._type.size, "np.roots") > 1, "np.roots of a constant")
    # NumPy drops zeros at both ends, which changes the result's length or dtype.
    has_zero_end = (p[0] == 0) | ~p[1:].any()
    answer, refused = followed_value(has_zero_end), "np.roots with zeros at an end"
    refuse_unless(not answer, refused)
    if answer is None:
        p = checked(p, ~has_zero_end, ValueError, f"{refused} is not supported on traced values")
    found = factorising.roots(inexact(p))
    return found.real if comes_out_real(p, found, "np.roots") else found
