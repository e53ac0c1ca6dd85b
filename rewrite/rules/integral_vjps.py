"""VJPs of exponential, trigonometric and elliptic integrals, and of their relatives."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.rule import Cotangents, Pair, VjpRule, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.partial_derivatives import slope
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.ops.ufuncs import cos, cosh, exp, sin, sinc, sqrt, trunc
from gradsmith.symbolic.tracer.tensor import Tensor


def _tried_on_parts(op: Elementwise, parts: int, operands: int = 1) -> Callable[[VjpRule], VjpRule]:
    return tried_on_each(
        Example(lambda *x, i=i: op(*x, of=op.name, part=i), *[(4,)] * operands, dtype=float)
        for i in range(parts)
    )


# ---- (exp(x) - 1) / x

_EXPREL_ORDERS = [
    Example(lambda x, n=n: sp.exprel_derivative(x, order=n), (12,), dtype=kind)
    for n, kind in ((1, float), (3, np.float32))
]


@vjp_rule(sp.exprel)
def exprel_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.exprel_derivative(x, order=1)


@tried_on_each(_EXPREL_ORDERS)
@vjp_rule(sp.exprel_derivative)
def exprel_derivative_vjp(g: Tensor, out: Tensor, x: Tensor, *, order: int) -> Tensor:
    return g * sp.exprel_derivative(x, order=order + 1)


@tried_on_each(_EXPREL_ORDERS)
@decomposition(sp.exprel_derivative, keeps_derivatives=False)
def exprel_derivative_by_series_or_parts(x: Tensor, *, order: int) -> Tensor:
    """Integration by parts gives a closed form, which cancels near 0."""
    x = cast_to(x, float)
    is_near = abs(x) < order / 4
    near, far = ew.where(is_near, x, 0), ew.where(is_near, 1, ew.minimum(x, 1e3))
    series: Tensor | float = 0.0
    for k in range(8 + 3 * order, -1, -1):
        series = series * near + 1 / (math.factorial(k) * (order + k + 1))
    inverse = 1 / far
    rising, rest = inverse, -inverse
    for k in range(1, order + 1):
        rising, rest = (1 - k * rising) * inverse, -k * rest * inverse
    half = exp(0.5 * far)  # the whole may overflow where the result does not
    return ew.where(is_near, series, half * rising * half + rest)


# ---- exponential and trigonometric integrals


@vjp_rule(sp.exp1)
def exp1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * (exp(-x) / x)


@vjp_rule(sp.expi)
def expi_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    half = exp(0.5 * x)
    return g * (half / x * half)


@tried_on(lambda x: sp.expn(np.arange(4), x), (4,), dtype=float)
@vjp_rule(sp.expn)
def expn_vjp(g: Tensor, out: Tensor, n: Tensor, x: Tensor) -> Cotangents:
    """SciPy truncates the order, so the result is constant in it between whole numbers."""
    is_first = (trunc(n) if n.dtype.kind == "f" else n) == 0
    first = out * (1 + 1 / ew.where(is_first, x, 1))
    return None, -g * ew.where(is_first, first, sp.expn(ew.where(is_first, 1, n) - 1, x))


@_tried_on_parts(sp.sici, 2)
@vjp_rule(sp.sici)
def sici_vjp(g: Tensor, out: Tensor, x: Tensor, *, of: str, part: int) -> Tensor:
    if part:
        return g * (cos(x) / x)
    return g * (sp.spherical_jn(0, x) if x.dtype.kind == "c" else sinc(x / math.pi))


@_tried_on_parts(sp.shichi, 2)
@vjp_rule(sp.shichi)
def shichi_vjp(g: Tensor, out: Tensor, x: Tensor, *, of: str, part: int) -> Tensor:
    if part:
        return g * (cosh(x) / x)
    return g * sp.spherical_in(0, ew.where(ew.real(x) < 0, -x, x))


@_tried_on_parts(sp.fresnel, 2)
@vjp_rule(sp.fresnel)
def fresnel_vjp(g: Tensor, out: Tensor, x: Tensor, *, of: str, part: int) -> Tensor:
    x = cast_to(x, np.result_type(x.dtype, float))
    return g * (cos if part else sin)(math.pi / 2 * x**2)


@_tried_on_parts(sp.airy, 4)
@vjp_rule(sp.airy)
def airy_vjp(g: Tensor, out: Tensor, x: Tensor, *, of: str, part: int) -> Tensor:
    """Each function is followed by its slope, and y'' = x y."""
    if part % 2:
        return g * x * sp.airy(x, of=of, part=part - 1)
    return g * sp.airy(x, of=of, part=part + 1)


@tried_on(lambda z: sp.lambertw(z, np.array([0, 0, 1, -1])), (4,), dtype=complex)
@vjp_rule(sp.lambertw)
def lambertw_vjp(g: Tensor, out: Tensor, z: Tensor, k: Tensor, **_: float) -> Cotangents:
    return g * (exp(-out) / (1 + out)), None


@vjp_rule(sp.wrightomega)
def wrightomega_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """out / (1 + out), in a form whose own slope does not cancel."""
    is_large = abs(out) > 1
    small = ew.where(is_large, 0, out)
    return g * ew.where(is_large, 1 - 1 / (1 + out), small / (1 + small))


# ---- elliptic integrals. Carlson's forms of the slopes have no division by m.


@vjp_rule(sp.ellipk)
def ellipk_vjp(g: Tensor, out: Tensor, m: Tensor) -> Tensor:
    return g / 6 * sp.elliprd(0, 1, 1 - m)


@vjp_rule(sp.ellipkm1)
def ellipkm1_vjp(g: Tensor, out: Tensor, p: Tensor) -> Tensor:
    return -g / 6 * sp.elliprd(0, 1, p)


@vjp_rule(sp.ellipe)
def ellipe_vjp(g: Tensor, out: Tensor, m: Tensor) -> Tensor:
    return -g / 6 * sp.elliprd(0, 1 - m, 1)


def _delta(sine: Tensor, cosine: Tensor, m: Tensor) -> Tensor:
    """sqrt(1 - m sine**2), which would cancel as written, and its slopes as written here."""
    plain = 1 - m * sine**2
    return sqrt(ew.where(plain > 0.5, plain, cosine**2 + (1 - m) * sine**2))


@tried_on(sp.ellipkinc, (4,), (4,), dtype=float)
@vjp_rule(sp.ellipkinc)
def ellipkinc_vjp(g: Tensor, out: Tensor, phi: Tensor, m: Tensor) -> Pair:
    return g / _delta(sin(phi), cos(phi), m), g * slope(sp.ellipkinc, 1, phi, m)


@tried_on(sp.ellipeinc, (4,), (4,), dtype=float)
@vjp_rule(sp.ellipeinc)
def ellipeinc_vjp(g: Tensor, out: Tensor, phi: Tensor, m: Tensor) -> Pair:
    return g * _delta(sin(phi), cos(phi), m), g * slope(sp.ellipeinc, 1, phi, m)


@_tried_on_parts(sp.ellipj, 4, operands=2)
@vjp_rule(sp.ellipj)
def ellipj_vjp(g: Tensor, out: Tensor, u: Tensor, m: Tensor, *, of: str, part: int) -> Pair:
    """All follow the amplitude, which inverts ellipkinc."""
    sn, cn, dn, amplitude = (sp.ellipj(u, m, of=of, part=i) for i in range(4))
    along_u = (cn * dn, -sn * dn, -m * sn * cn, dn)[part]
    along_m = -along_u * slope(sp.ellipkinc, 1, amplitude, m)
    return g * along_u, g * (along_m - 0.5 * sn**2 / dn if part == 2 else along_m)


def _carlson_rule(op: Elementwise, count: int) -> None:
    def carlson_vjp(g: Tensor, out: Tensor, *operands: Tensor) -> Cotangents:
        return [g * slope(op, i, *operands) for i in range(count)]

    tried_on(op, *[(4,)] * count, dtype=float)(vjp_rule(op)(carlson_vjp))


for _op, _count in ((sp.elliprf, 3), (sp.elliprd, 3), (sp.elliprg, 3), (sp.elliprj, 4)):
    _carlson_rule(_op, _count)
