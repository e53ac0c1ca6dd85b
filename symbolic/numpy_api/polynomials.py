"""Polynomials, given by their coefficients."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.numpy_api.arguments import in_common, inexact, refuse_unless, static
from gradsmith.symbolic.numpy_api.axes import with_rank
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.ops.sequences import padded
from gradsmith.symbolic.ops.shape import cast_to, filled, reshape_to
from gradsmith.symbolic.tracer.paths import ask_for_a_path, followed_value
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor


@computes("polyval")
def polyval(p: Tensor, x: Tensor) -> Tensor:
    result = filled(0, x._type)
    for coefficient in p:
        result = result * x + coefficient
    return result


def _rows(c: Tensor, x: Tensor, tensor: bool) -> list[Tensor]:
    """The coefficients of a series, lowest first, each ready to broadcast against `x`."""
    c = inexact(with_rank(c, 1))
    added = x.ndim if tensor and c.ndim > 1 else 0
    return list(reshape_to(c, c._type.shape + (1,) * added))


@computes("polynomial.polynomial.polyval")
def power_series(x: Operand, c: Tensor, tensor: bool = True) -> Tensor:
    x = as_tensor(x)
    *lower, highest = _rows(c, x, tensor)
    result = highest + x * 0
    for coefficient in reversed(lower):
        result = coefficient + result * x
    return result


def _orthogonal_series(name: str, recurrence: Callable[[int], tuple[float, float]]) -> None:
    """`recurrence(k)` gives the a and b of `P[k + 1] = a * x * P[k] - b * P[k - 1]`."""

    @computes(f"polynomial.{name}")
    def series(x: Operand, c: Tensor, tensor: bool = True) -> Tensor:
        x = as_tensor(x)
        *lower, highest = _rows(c, x, tensor)
        current, later = highest + x * 0, 0  # Clenshaw's sums, from the highest degree down
        for k in reversed(range(len(lower))):
            step = recurrence(k)[0] * x * current - recurrence(k + 1)[1] * later
            current, later = lower[k] + step, current
        return current


_orthogonal_series("chebyshev.chebval", lambda k: (2 if k else 1, 1))
_orthogonal_series("legendre.legval", lambda k: ((2 * k + 1) / (k + 1), k / (k + 1)))
_orthogonal_series("hermite.hermval", lambda k: (2, 2 * k))
_orthogonal_series("hermite_e.hermeval", lambda k: (1, k))


@computes("vander")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if x.ndim != 1:
        raise ShapeError("x must be a one-dimensional array or sequence.")
    x = cast_to(x, np.promote_types(x.dtype, int))
    count = static(x._type.size, "vander") if N is None else operator.index(N)
    powers = [filled(1, x._type)]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], 1)[:, :count]


def _same_degree(first: Tensor, second: Tensor) -> list[Tensor]:
    parts = in_common([with_rank(first, 1), with_rank(second, 1)])
    length = max(map(len, parts))
    return [padded(part, 0, length - len(part), 0) for part in parts]


@computes("polyadd")
def polyadd(a1: Tensor, a2: Tensor) -> Tensor:
    return operator.add(*_same_degree(a1, a2))


@computes("polysub")
def polysub(a1: Tensor, a2: Tensor) -> Tensor:
    return operator.sub(*_same_degree(a1, a2))


@computes("poly")
def poly(seq_of_zeros: Tensor) -> Tensor:
    refuse_unless(seq_of_zeros.ndim == 1, "poly of a matrix")
    if seq_of_zeros._type.size == 0:
        return as_tensor(1.0)
    roots = cast_to(seq_of_zeros, np.mintypecode(seq_of_zeros.dtype.char))
    coefficients = filled(1, roots._type.with_shape([1]))
    for root in roots:
        coefficients = padded(coefficients, 0, 0, 1) - padded(root * coefficients, 0, 1, 0)
    return coefficients.real.copy() if _come_in_pairs(roots) else coefficients


def _come_in_pairs(roots: Tensor) -> bool:
    """Whether complex roots are each other's conjugates; False if no one answer serves."""
    if roots.dtype.kind != "c":
        return False
    equals, conjugates = (np.sum(roots[:, None] == x, axis=1) for x in (roots, roots.conj()))
    answer = followed_value(np.all(equals == conjugates))
    if answer is None:
        ask_for_a_path("whether poly is real depends on values that differ within one call")
    return bool(answer)


@computes("polyder")
def polyder(p: Tensor, m: int = 1) -> Tensor:
    if m < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@computes("polyint")
def polyint(p: Tensor) -> Tensor:
    return padded(p / np.arange(len(p), 0, -1), 0, 0, 1)


@computes("polyfit")
def polyfit(x: Tensor, y: Tensor, deg: int, *, w: Tensor | None = None) -> Tensor:
    if x._type.size == 0:
        raise TypeError("expected non-empty vector for x")
    design, target = vander(inexact(x), operator.index(deg) + 1), inexact(y)
    columns = (slice(None), *[None] * (y.ndim - 1))
    if w is not None:
        design, target = design * w[:, None], target * w[columns]
    scale = np.sqrt((design * design).sum(0))  # columns of one size keep the problem well posed
    cutoff = len(x) * float(np.finfo(inexact(x).dtype).eps)
    return np.linalg.lstsq(design / scale, target, cutoff)[0] / scale[columns]
