"""VJPs of Bessel functions. Neighbouring orders give slopes that need no division by x."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Maybe, VjpRule, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.partial_derivatives import slope
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.ops.ufuncs import sign
from gradsmith.symbolic.tracer.tensor import Tensor

_Trying = Callable[[VjpRule], VjpRule]


def _tried_with_orders(op: Elementwise) -> _Trying:
    """Any real order, and then a whole one, which is also taken to the extremes of x."""
    real = Example(lambda v, x: op(v, abs(x)), (4,), (4,), dtype=float)
    return tried_on_each([real, Example(lambda x: op(np.int64(2), x), "i")])


def _for_order(op: Elementwise, g: Tensor, v: Tensor, x: Tensor, request: Request) -> Maybe:
    return g * slope(op, 0, v, x) if request.wanted[0] else None


@_tried_with_orders(sp.jv)
@vjp_rule(sp.jv)
def jv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.jv, g, v, x, request), 0.5 * g * (sp.jv(v - 1, x) - sp.jv(v + 1, x))


@_tried_with_orders(sp.yv)
@vjp_rule(sp.yv)
def yv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.yv, g, v, x, request), 0.5 * g * (sp.yv(v - 1, x) - sp.yv(v + 1, x))


@_tried_with_orders(sp.iv)
@vjp_rule(sp.iv)
def iv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.iv, g, v, x, request), 0.5 * g * (sp.iv(v - 1, x) + sp.iv(v + 1, x))


@_tried_with_orders(sp.kv)
@vjp_rule(sp.kv)
def kv_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.kv, g, v, x, request), -0.5 * g * (sp.kv(v - 1, x) + sp.kv(v + 1, x))


def _scaled_slope(v: Tensor | int, x: Tensor, out: Tensor, *, growing: bool) -> Tensor:
    """The slope of ive or kve. Its terms cancel for large x, where Hankel's series takes over."""
    v, x, out = (cast_to(value, float) for value in (v, x, out))
    is_far = abs(x) > 300 + 20 * v**2
    near, far = ew.where(is_far, 1, x), ew.where(is_far, x, 1)
    op = sp.ive if growing else sp.kve
    mean = 0.5 * (op(v - 1, near) + op(v + 1, near))
    direct = mean - sign(near) * op(v, near) if growing else op(v, near) - mean
    small = ew.where(is_far, 1 / (-abs(far) if growing else far), 0)
    series: Tensor | int = 0
    weighted: Tensor | int = 0  # the same, with each term times its power
    for k in range(6, 0, -1):
        ratio = (v**2 - (k - 0.5) ** 2) / (2 * k) * small
        series, weighted = ratio * (1 + series), ratio * (k + weighted)
    return ew.where(is_far, -out / far * (0.5 + weighted / (1 + series)), direct)


@_tried_with_orders(sp.ive)
@vjp_rule(sp.ive)
def ive_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.ive, g, v, x, request), g * _scaled_slope(v, x, out, growing=True)


@_tried_with_orders(sp.kve)
@vjp_rule(sp.kve)
def kve_vjp(g: Tensor, out: Tensor, v: Tensor, x: Tensor, *, request: Request) -> Cotangents:
    return _for_order(sp.kve, g, v, x, request), g * _scaled_slope(v, x, out, growing=False)


@vjp_rule(sp.j0)
def j0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.j1(x)


@vjp_rule(sp.j1)
def j1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return 0.5 * g * (sp.j0(x) - sp.jv(2, x))


@vjp_rule(sp.y0)
def y0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.y1(x)


@vjp_rule(sp.y1)
def y1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (sp.y0(x) - out / x)


@vjp_rule(sp.i0)
def i0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * sp.i1(x)


@vjp_rule(sp.i1)
def i1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * (0.5 * sp.i0(x) + 0.5 * sp.iv(2, x))


@vjp_rule(sp.k0)
def k0_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * sp.k1(x)


@vjp_rule(sp.k1)
def k1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * (sp.k0(x) + out / x)


@vjp_rule(sp.i0e)
def i0e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(0, x, out, growing=True)


@vjp_rule(sp.i1e)
def i1e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(1, x, out, growing=True)


@vjp_rule(sp.k0e)
def k0e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(0, x, out, growing=False)


@vjp_rule(sp.k1e)
def k1e_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _scaled_slope(1, x, out, growing=False)


# ---- spherical Bessel functions


def _tried_with_slopes(op: Elementwise) -> _Trying:
    orders = np.arange(4)
    plain = Example(lambda x: op(orders, x), (4,), dtype=float)
    slopes = Example(lambda x: op(orders, x, derivative=True), (4,), dtype=complex)
    return tried_on_each([plain, slopes])


def _spherical_slope(
    op: Elementwise, signs: tuple[int, int], n: Tensor, x: Tensor, *, times: int
) -> Tensor:
    """DLMF 10.51.2 and 10.51.5, whose `signs` are those of the lower and the higher neighbour."""
    if not times:
        return op(n, x)
    earlier = functools.partial(_spherical_slope, op, signs, x=x, times=times - 1)
    lower, higher = n * earlier(ew.maximum(n - 1, 0)), (n + 1) * earlier(n + 1)
    return ew.where(n < 0, np.nan, (signs[0] * lower + signs[1] * higher) / (2 * n + 1))


@_tried_with_slopes(sp.spherical_jn)
@vjp_rule(sp.spherical_jn)
def spherical_jn_vjp(
    g: Tensor, out: Tensor, n: Tensor, x: Tensor, *, derivative: bool = False
) -> Cotangents:
    return None, g * _spherical_slope(sp.spherical_jn, (1, -1), n, x, times=1 + derivative)


@_tried_with_slopes(sp.spherical_yn)
@vjp_rule(sp.spherical_yn)
def spherical_yn_vjp(
    g: Tensor, out: Tensor, n: Tensor, x: Tensor, *, derivative: bool = False
) -> Cotangents:
    return None, g * _spherical_slope(sp.spherical_yn, (1, -1), n, x, times=1 + derivative)


@_tried_with_slopes(sp.spherical_in)
@vjp_rule(sp.spherical_in)
def spherical_in_vjp(
    g: Tensor, out: Tensor, n: Tensor, x: Tensor, *, derivative: bool = False
) -> Cotangents:
    return None, g * _spherical_slope(sp.spherical_in, (1, 1), n, x, times=1 + derivative)


@_tried_with_slopes(sp.spherical_kn)
@vjp_rule(sp.spherical_kn)
def spherical_kn_vjp(
    g: Tensor, out: Tensor, n: Tensor, x: Tensor, *, derivative: bool = False
) -> Cotangents:
    return None, g * _spherical_slope(sp.spherical_kn, (-1, -1), n, x, times=1 + derivative)
