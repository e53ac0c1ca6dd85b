"""Functions of a matrix's eigenvalues or singular values, by the Daleckii-Krein formula.

It turns the cotangent into the basis of the vectors and weights it by divided differences of f.
Their diagonal is left to the cotangent of f's values, which also serves f's own parameters.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.rewrite.rules.factorisation_vjps import eigen_examples, to_triangle_read
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops.recheck_marks import rounding_level
from gradsmith.symbolic.ops.shape import diagonal, stop_gradient
from gradsmith.symbolic.ops.solving import adjoint, conjugated, identity_like
from gradsmith.symbolic.tracer.tensor import Tensor


class _Points(NamedTuple):
    """Points on the graph of f."""

    at: Tensor
    values: Tensor
    slopes: Tensor

    def as_row(self) -> _Points:
        return _Points(*(x[..., None, :] for x in self))

    def as_column(self) -> _Points:
        return _Points(*(x[..., None] for x in self))


def _secants(p: _Points, q: _Points, spectrum: Tensor) -> Tensor:
    """The divided differences of f, which become its slope where the points meet."""
    eps = np.finfo(spectrum.dtype).eps
    top = abs(stop_gradient(spectrum)).max(-1, initial=0)[..., None, None]
    gaps, rises, mean_slope = p.at - q.at, p.values - q.values, (p.slopes + q.slopes) / 2
    small = rounding_level(np.ones_like(top) * eps ** (1 / 3))
    rounding = rounding_level(np.ones_like(top) * 16 * eps)
    # The mean slope serves if it explains the rise up to rounding, so never across a jump or a
    # kink. Where the slopes agree, f may also have lost digits to cancellation.
    size = abs(p.values) + abs(q.values)
    is_level = abs(p.slopes - q.slopes) <= small * abs(mean_slope)
    allowed = ew.where(is_level, small * small * (size + abs(mean_slope) * top), rounding * size)
    has_met = (abs(gaps) <= small * top) & (abs(rises - mean_slope * gaps) <= allowed)
    # A jump between values that only rounding tells apart is a pole, not a large number.
    is_jump = abs(rises) > small * abs(stop_gradient(p.values)).max(-1, initial=0, keepdims=True)
    gaps = ew.where(is_jump & (abs(gaps) <= rounding * top), 0, gaps)
    return ew.where(has_met, mean_slope, rises / ew.where(has_met, 1, gaps))


def _divided_differences(f: _Points) -> Tensor:
    return ew.where(identity_like(f.at, bool), 0, _secants(f.as_row(), f.as_column(), f.at))


def _matrix_sine(a: Tensor, **attrs: object) -> Tensor:
    w = ops.eigh(a, **attrs)[0]
    return ops.matrix_function(a, np.sin(w).astype(a.dtype), np.cos(w).astype(a.dtype), **attrs)


@tried_on_each(eigen_examples(_matrix_sine))
@vjp_rule(ops.matrix_function, discards=True)
def matrix_function_vjp(
    g: Tensor, out: Tensor, a: Tensor, values: Tensor, slopes: Tensor, *, lower: bool, driver: str
) -> Cotangents:
    w, v = ops.eigh(a, lower=lower, driver=driver)
    rotated = adjoint(v) @ conjugated(g) @ v
    weights = conjugated(_divided_differences(_Points(w, values, slopes)))
    ascent = v @ (weights * rotated) @ adjoint(v)
    return to_triangle_read(ascent, lower=lower), conjugated(diagonal(rotated)), None


@tried_on_each(eigen_examples(_matrix_sine))
@decomposition(ops.matrix_function, keeps_derivatives=False)
def matrix_function_by_eigh(a: Tensor, values: Tensor, slopes: Tensor, **attrs: object) -> Tensor:
    v = ops.eigh(a, **attrs)[1]
    return (v * values[..., None, :]) @ adjoint(v)


def _singular_sine(a: Tensor, sides: str) -> Tensor:
    s = ops.svd(a)[1]
    return ops.singular_function(a, np.sin(s), np.cos(s), sides=sides)


_SINGULAR_SINES = [
    Example(functools.partial(_singular_sine, sides=sides), shape)
    for sides, shape in [("uv", (2, 3, 2)), ("uv", (2, 3)), ("uu", (3, 2)), ("vv", (2, 3))]
]


def _beyond_span(u: Tensor, pulled: Tensor, f: _Points) -> Tensor:
    """The ascent, times v, from turning `u` out of its own span: towards singular values of 0."""
    row = f.as_row()
    origin = _Points(np.zeros_like(row.at), np.zeros_like(row.values), row.slopes)
    return (pulled - u @ (adjoint(u) @ pulled)) * _secants(row, origin, f.at)


def _is_tall(u: Tensor) -> bool:
    return u._type.shape[-2] != u._type.shape[-1]


@tried_on_each(_SINGULAR_SINES)
@vjp_rule(ops.singular_function, discards=True)
def singular_function_vjp(
    g: Tensor, out: Tensor, a: Tensor, values: Tensor, slopes: Tensor, *, sides: str
) -> Cotangents:
    (u, s, vh), ascent = ops.svd(a), conjugated(g)
    u, v = (adjoint(vh), u) if sides == "vv" else (u, adjoint(vh))
    f = _Points(s, values, slopes)
    if sides == "uv":
        pulled = ascent @ v
        rotated = adjoint(u) @ pulled
        # The skew part meets f's odd extension, at the negated singular values.
        mirrored = _Points(-s, -values, slopes).as_column()
        if a.dtype.kind != "c":  # its diagonal is 0, so one singular value of 0 is no pole
            mirrored = mirrored._replace(at=ew.where(identity_like(s, bool), -1, mirrored.at))
        inner = (rotated + adjoint(rotated)) / 2 * _divided_differences(f)
        inner = inner + (rotated - adjoint(rotated)) / 2 * _secants(f.as_row(), mirrored, s)
        for_values = diagonal(rotated).real
    else:
        pulled = (ascent + adjoint(ascent)) @ u
        rotated = adjoint(u) @ pulled
        sums = s[..., None, :] + s[..., None]
        inner = rotated * _divided_differences(f) * (s[..., None, :] / ew.where(sums == 0, 1, sums))
        for_values = diagonal(rotated).real / 2
    total = u @ inner + _beyond_span(u, pulled, f) if _is_tall(u) else u @ inner
    total = total @ adjoint(v)
    if sides == "uv" and _is_tall(v):
        total = total + u @ adjoint(_beyond_span(v, adjoint(ascent) @ u, f))
    return conjugated(adjoint(total) if sides == "vv" else total), for_values, None


@tried_on_each(_SINGULAR_SINES)
@decomposition(ops.singular_function, keeps_derivatives=False)
def singular_function_by_svd(a: Tensor, values: Tensor, slopes: Tensor, *, sides: str) -> Tensor:
    u, _, vh = ops.svd(a)
    left, right = (u if side == "u" else adjoint(vh) for side in sides)
    return (left * values[..., None, :]) @ adjoint(right)


@tried_on(ops.polar_factor, (3, 2))
@decomposition(ops.polar_factor)
def polar_factor_by_singular_values(a: Tensor) -> Tensor:
    s = ops.svd(a)[1]
    return ops.singular_function(a, np.ones_like(s), np.zeros_like(s), sides="uv")
