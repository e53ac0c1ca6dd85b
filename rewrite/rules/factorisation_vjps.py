"""VJPs of factorisations, triangular and banded solves, and functions of matrices.

Rules for maps that conjugate are written for the direction of steepest ascent, the conjugate of
a cotangent, as the literature gives them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, ExampleShape, tried_on, tried_on_each
from gradsmith.rewrite.rules.solve_rules import outer_sum, regular
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import factorising as ops
from gradsmith.symbolic.ops.recheck_marks import rounding_level
from gradsmith.symbolic.ops.shape import (
    diagonal,
    embed_diagonal,
    filled,
    stop_gradient,
    zero_cotangent,
)
from gradsmith.symbolic.ops.solving import (
    adjoint,
    conjugated,
    each_transposed,
    identity_like,
    triangle,
)
from gradsmith.symbolic.tracer.tensor import Tensor

Tensors = tuple[Tensor, ...]


def _over_stacks(function: Function, *shapes: ExampleShape) -> list[Example]:
    return [Example(function, shape) for shape in shapes or ("ii", (2, 3, 3))]


def _positive(a: Tensor) -> Tensor:
    return np.tanh(a) + (a.shape[-1] + 1) * identity_like(a)


def _divided(a: Tensor, b: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """`inv(a).T @ b` for a triangular `a`."""
    return ops.solve_triangular(a, b, lower=lower, transposed=True, unit=unit)


def _row(x: Tensor) -> Tensor:
    return x[..., None, :]


def _column(x: Tensor) -> Tensor:
    return x[..., None]


def _imaginary(z: Tensor) -> Tensor:
    """The imaginary part, in a form that keeps a known zero known."""
    return ew.real(-1j * z)


def to_triangle_read(s: Tensor, *, lower: bool) -> Tensor:
    """The cotangent of the triangle that defines a Hermitian matrix with the ascent `s`."""
    both = triangle(s + adjoint(s), lower=lower, strict=True)
    return conjugated(both + embed_diagonal(diagonal(s).real))


def _triangular_example(a_shape: ExampleShape, b_shape: ExampleShape, *flags: bool) -> Example:
    attrs = dict(zip(("lower", "transposed", "unit"), flags, strict=True))
    return Example(lambda a, b: ops.solve_triangular(_positive(a), b, **attrs), a_shape, b_shape)


@tried_on_each(
    [
        _triangular_example("ii", "i", True, False, False),
        _triangular_example("ii", "ij", False, True, True),
        _triangular_example("bii", "bi", True, True, False),
        _triangular_example((2, 3, 3), (2, 3, 2), False, False, True),
    ]
)
@vjp_rule(ops.solve_triangular, discards=True)
def solve_triangular_vjp(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, *, lower: bool, transposed: bool, unit: bool
) -> Tensors:
    back = ops.solve_triangular(a, g, lower=lower, transposed=not transposed, unit=unit)
    full = outer_sum(out, -back, a) if transposed else outer_sum(-back, out, a)
    return triangle(full, lower=lower, strict=unit), back


def _shifted(x: Tensor, by: int) -> Tensor:
    """`x[i + by]` for each i, and zero beyond the ends."""
    places = np.arange(len(x)) + by
    inside = ((places >= 0) & (places < len(x))).reshape(-1, *[1] * (x.ndim - 1))
    return ew.where(inside, np.roll(x, -by, 0), zero_cotangent(x._type))


def _banded_example(shape: tuple[int, ...]) -> Example:
    dominant = np.array([[0], [5], [0], [0]], np.float32)
    return Example(lambda bands, b: ops.solve_banded(bands + dominant, b, below=2), (4, 5), shape)


@tried_on_each(map(_banded_example, [(5,), (5, 2)]))
@vjp_rule(ops.solve_banded, discards=True)
def solve_banded_vjp(g: Tensor, out: Tensor, bands: Tensor, b: Tensor, *, below: int) -> Cotangents:
    above = len(bands) - below - 1
    offsets = range(-above, below + 1)  # row minus column, for each band
    mirrored: Any = [_shifted(bands[above + k], -k) for k in reversed(offsets)]
    back = ops.solve_banded(np.stack(mirrored), g, below=above)
    products: Any = [(_shifted(back, k) * out).sum(tuple(range(1, b.ndim))) for k in offsets]
    return -np.stack(products), back


@tried_on_each(_over_stacks(lambda a: ops.lu(regular(a))))
@vjp_rule(ops.lu)
def lu_vjp(g: Tensors, out: Tensors, a: Tensor) -> Tensor:
    both, pivots = out
    lower = triangle(both, lower=True, strict=True) + identity_like(a)
    from_lower = each_transposed(lower) @ triangle(g[0], lower=True, strict=True)
    from_upper = triangle(g[0], lower=False) @ each_transposed(triangle(both, lower=False))
    inner = triangle(from_lower, lower=True, strict=True) + triangle(from_upper, lower=False)
    left = _divided(both, inner, lower=True, unit=True)
    right = ops.solve_triangular(
        both, each_transposed(left), lower=False, transposed=False, unit=False
    )
    return each_transposed(right @ ops.permutation(pivots, dtype=a.dtype))


@tried_on_each(_over_stacks(lambda a: ops.cholesky(_positive(a))))
@vjp_rule(ops.cholesky, discards=True)
def cholesky_vjp(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    inner = each_transposed(out) @ triangle(g, lower=True)
    inner = triangle(inner, lower=True, strict=True) + embed_diagonal(diagonal(inner).real / 2)
    half = _divided(out, inner, lower=True)
    return to_triangle_read(conjugated(_divided(out, adjoint(half), lower=True)), lower=True)


def _gaps(values: Tensor) -> Tensor:
    """Each column's value minus each row's; infinite on the diagonal, so quotients vanish there."""
    return ew.where(identity_like(values, bool), np.inf, _row(values) - _column(values))


def _resolved_gaps(values: Tensor) -> Tensor:
    """Gaps, with 0 for one that is mere rounding: a quotient by it would be finite and wrong."""
    gaps, top = _gaps(values), abs(stop_gradient(values)).max(-1, initial=0)[..., None, None]
    return ew.where(abs(gaps) <= rounding_level(16 * np.finfo(values.dtype).eps * top), 0, gaps)


def _with_fixed_phases(ascent: Tensor, vectors: Tensor, turn: Tensor, row: int) -> Tensor:
    """LAPACK makes one row of complex vectors real, and turns their phases to keep it so."""
    size = vectors[..., row, :].real
    is_fixed = abs(size) > np.finfo(size.dtype).eps ** 0.5
    pull = -1j * turn / ew.where(is_fixed, size, np.inf)
    return ascent + _column(identity_like(each_transposed(vectors))[row]) * _row(pull)


def eigen_examples(function: Function) -> list[Example]:
    return [
        Example(lambda a: function(a, lower=True, driver="evd"), "ii"),
        Example(lambda a: function(a, lower=False, driver="evr"), (2, 3, 3)),
    ]


@tried_on_each(eigen_examples(ops.eigh))
@vjp_rule(ops.eigh, discards=True)
def eigh_vjp(g: Tensors, out: Tensors, a: Tensor, *, lower: bool, driver: str) -> Tensor:
    (w, v), ascent = out, conjugated(g[1])
    if a.dtype.kind == "c":
        turn = _imaginary((conjugated(v) * ascent).sum(-2))
        ascent = _with_fixed_phases(ascent, v, turn, 0 if lower else -1)
    turned = v @ (adjoint(v) @ ascent / _resolved_gaps(w))
    return to_triangle_read((v * _row(g[0]) + turned) @ adjoint(v), lower=lower)


@tried_on_each(_over_stacks(lambda a: ops.eigvalsh(a, lower=False)))
@decomposition(ops.eigvalsh)
def eigvalsh_by_eigh(a: Tensor, *, lower: bool) -> Tensor:
    return ops.eigh(a, lower=lower, driver="evd")[0]


@tried_on_each(_over_stacks(ops.qr, "ii", (2, 4, 2)))
@vjp_rule(ops.qr)
def qr_vjp(g: Tensors, out: Tensors, a: Tensor) -> Tensor:
    (q, r), for_q, for_r = out, conjugated(g[0]), triangle(conjugated(g[1]), lower=False)
    inner = r @ adjoint(for_r) - adjoint(for_q) @ q
    below = triangle(inner, lower=True, strict=True)
    total = for_q + q @ (below + adjoint(below) + embed_diagonal(diagonal(inner).real))
    return each_transposed(
        ops.solve_triangular(r, adjoint(total), lower=False, transposed=False, unit=False)
    )


@tried_on_each(_over_stacks(ops.svd, "ii", (2, 4, 2)))
@tried_on(ops.svd, (2, 3), dtype=float)
@vjp_rule(ops.svd)
def svd_vjp(g: Tensors, out: Tensors, a: Tensor) -> Tensor:
    u, s, v = out[0], out[1], adjoint(out[2])
    for_u, for_v = conjugated(g[0]), each_transposed(g[2])
    if a.dtype.kind == "c":
        turn = _imaginary((conjugated(u) * for_u).sum(-2) + (conjugated(v) * for_v).sum(-2))
        for_v = _with_fixed_phases(for_v, v, turn, 0)
    left, right = adjoint(u) @ for_u, adjoint(v) @ for_v
    gaps = ew.where(identity_like(s, bool), np.inf, _resolved_gaps(s) * (_row(s) + _column(s)))
    # Each is divided before it meets its adjoint, so that only a discarded zero hides a tie.
    from_u, from_v = left / gaps, right / gaps
    inner = (from_u + adjoint(from_u)) * _row(s) + _column(s) * (from_v + adjoint(from_v))
    if a.dtype.kind == "c":
        inner = inner + embed_diagonal(1j * _imaginary(diagonal(left)) / s)
    rows, columns = a._type.shape[-2:]
    first = u * _row(g[1]) + u @ inner
    if rows != s._type.shape[-1]:
        first = first + (for_u - u @ left) / _row(s)
    total = first @ adjoint(v)
    if columns != s._type.shape[-1]:
        total = total + u @ adjoint((for_v - v @ right) / _row(s))
    return conjugated(total)


@tried_on_each(_over_stacks(lambda a: ops.svdvals(np.tanh(a)), "ij", (2, 3, 3)))
@decomposition(ops.svdvals)
def svdvals_by_svd(a: Tensor) -> Tensor:
    return ops.svd(a)[1]


def _pinv(a: Tensor) -> Tensor:
    return ops.pinv(a, filled(1e-6, a.real._type.with_shape(a.shape[:-2])))


def _pinv_ascent(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    back, ascent = adjoint(out), conjugated(g)
    tall = each_transposed(g) @ (out @ back)
    wide = back @ (out @ each_transposed(g))
    return tall - a @ (out @ tall) + wide - (wide @ out) @ a - back @ (ascent @ back)


@tried_on_each(_over_stacks(_pinv, "ij", (2, 4, 2)))
@vjp_rule(ops.pinv)
def pinv_vjp(g: Tensor, out: Tensor, a: Tensor, cutoff: Tensor) -> Cotangents:
    """Right wherever the rank does not change."""
    return conjugated(_pinv_ascent(g, out, a)), None


def _truncated_pinv(a: Tensor) -> Tensor:
    return ops.truncated_pinv(a, filled(0.6, a.real._type.with_shape(a.shape[:-2])))


_TRUNCATIONS = _over_stacks(_truncated_pinv, (3, 4), (2, 4, 2))


@tried_on_each(_TRUNCATIONS)
@vjp_rule(ops.truncated_pinv)
def truncated_pinv_vjp(g: Tensor, out: Tensor, a: Tensor, cutoff: Tensor) -> Cotangents:
    """The singular vectors that are kept also turn towards those that are dropped."""
    total, sizes = _pinv_ascent(g, out, a), ops.svd(stop_gradient(a))[1]
    largest = sizes.max(-1, initial=0, keepdims=True)
    is_kept = sizes > cutoff[..., None] * largest
    is_dropped = ~is_kept & (sizes > np.finfo(sizes.dtype).eps ** 0.75 * largest)
    # Repeated singular values must not reach higher derivatives where nothing turns.
    u, s, vh = ops.svd(ew.where(is_dropped.any(-1)[..., None, None], a, stop_gradient(a)))
    turns = _row(is_kept) & _column(is_dropped)
    ratio = ew.where(turns, _column(s), 0) / ew.where(turns, _row(s), 1)
    ratio = ratio + each_transposed(ratio)
    inner = adjoint(u) @ total @ adjoint(vh)
    turned = ratio * (adjoint(inner) + ratio * inner) / (1 - ratio**2)
    return conjugated(total + u @ turned @ vh), None


@tried_on_each(_TRUNCATIONS)
@decomposition(ops.truncated_pinv, keeps_derivatives=False)
def truncated_pinv_is_pinv(a: Tensor, cutoff: Tensor) -> Tensor:
    return ops.pinv(a, cutoff)


@tried_on_each(_over_stacks(ops.expm))
@tried_on(ops.expm, (2, 2), (2, 2), (2, 2))
@vjp_rule(ops.expm)
def expm_vjp(g: Tensor, out: Tensor, a: Tensor, *directions: Tensor) -> list[Tensor]:
    """These are derivatives of trace(expm(a)), so they are symmetric in their directions."""
    others = [(*directions[:i], *directions[i + 1 :]) for i in range(len(directions))]
    return [
        each_transposed(ops.expm(a, *rest, each_transposed(g))) for rest in (directions, *others)
    ]


@tried_on(lambda p: ops.roots(np.tanh(p) / 10 + np.array([1, -1, 4, -9], p.dtype)), (4,))
@vjp_rule(ops.roots)
def roots_vjp(g: Tensor, out: Tensor, p: Tensor) -> Tensor:
    """A change dp of the polynomial moves a simple root r by -dp(r) / p'(r)."""
    slopes = np.polyval(np.polyder(p), out)
    total = -(g / slopes) @ np.vander(out, p.size)
    return total if p.dtype.kind == "c" else total.real
