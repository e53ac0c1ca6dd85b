"""Functions of scipy.special that are others in disguise, or that have several results.

Each of the first kind keeps SciPy's value, and takes its derivatives from a formula of ops.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import refuse_unless
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.elementwise import (
    Elementwise,
    maximum,
    overloads_ufunc,
    promotion_dtype,
    where,
)
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, stop_gradient
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

VALUES: dict[str, Elementwise] = {}  # SciPy's kernels, which have no derivatives of their own


def _in_double(x: Operand) -> Tensor:
    x = as_tensor(x)
    return cast_to(x, complex if x.dtype.kind == "c" else float)


def _valued(value: Tensor, formula: Tensor) -> Tensor:
    return with_value(value, broadcast_to(cast_to(formula, value.dtype), value._type.shape))


def _follows(name: str, formula: Function, *, degree: bool = False, **options: bool) -> None:
    """Register a ufunc with the derivatives of `formula`. `degree` keeps a first int an int."""
    resolve = sp.like_ufunc(name, **options)
    kernel = Elementwise(name, f"scipy.special.{name}", resolve=resolve, differentiable=False)
    VALUES[name] = kernel

    @overloads_ufunc(f"scipy.special.{name}")
    def call(first: Operand, *rest: Operand) -> Tensor:
        is_whole = degree and as_tensor(first).dtype.kind in "iub"
        leading = cast_to(first, np.int64) if is_whole else _in_double(first)
        return _valued(kernel(first, *rest), formula(leading, *map(_in_double, rest)))


# ---- power transforms, which are smooth where the power is 0


def _boxcox(logarithm: Function, base: Function, x: Tensor, power: Tensor) -> Tensor:
    is_zero = base(x) == 0
    scale = logarithm(where(is_zero, 1, x))
    is_near = (abs(power * scale) < 1) & ~is_zero
    near, far = where(is_near, scale, 0), where(is_near, 1, power)
    return where(is_near, near * sp.exprel(power * near), (base(x) ** far - 1) / far)


def _inverse_boxcox(y: Tensor, power: Tensor) -> Tensor:
    """(1 + power y) ** (1 / power), in which log1p(u) / u is 1 / exprel(log1p(u))."""
    is_near = abs(power * y) < 0.5
    near, far = where(is_near, y, 0), where(is_near, 1, power)
    smooth = uf.exp(near / sp.exprel(uf.log1p(power * near)))
    return where(is_near, smooth, (1 + far * where(is_near, 0, y)) ** (1 / far))


_follows("boxcox", functools.partial(_boxcox, uf.log, lambda x: x))
_follows("boxcox1p", functools.partial(_boxcox, uf.log1p, lambda x: 1 + x))
_follows("inv_boxcox", _inverse_boxcox)
_follows("inv_boxcox1p", lambda y, power: _inverse_boxcox(y, power) - 1)
_follows("powm1", lambda x, y: x**y - 1)
_follows("cosm1", lambda x: uf.cos(x) - 1)
_follows("zetac", lambda x: sp.riemann_zeta(x) - 1)


# ---- distribution functions. SciPy rounds their counts down.


def _f_distribution(d1: Tensor, d2: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    """betainc at d1 x / (d1 x + d2), or mirrored, so that its argument is not near 1."""
    is_high = d1 * x > d2
    a, b = where(is_high, d2, d1), where(is_high, d1, d2)
    ratio = a / b * where(is_high, 1 / where(is_high, x, 1), x)
    tail = sp.betainc(a / 2, b / 2, ratio / (1 + ratio))
    return where(is_high == upper, tail, 1 - tail)


def _f_quantile(d1: Tensor, d2: Tensor, p: Tensor) -> Tensor:
    return d2 / d1 * sp.betaincinv(d1 / 2, d2 / 2, p) / sp.betainccinv(d2 / 2, d1 / 2, p)


def _binomial(k: Tensor, n: Tensor, p: Tensor, *, upper: bool) -> Tensor:
    k, n = uf.floor(k), uf.trunc(n)
    tail = (sp.betainc if upper else sp.betaincc)(k + 1, maximum(n - k, 1), p)
    return where(k == n, float(not upper), tail)


_follows("chdtr", lambda df, x: sp.gammainc(df / 2, x / 2))
_follows("chdtrc", lambda df, x: sp.gammaincc(df / 2, x / 2))
_follows("chdtri", lambda df, q: 2 * sp.gammainccinv(df / 2, q))
_follows("gdtr", lambda rate, a, x: sp.gammainc(a, rate * x))
_follows("gdtrc", lambda rate, a, x: sp.gammaincc(a, rate * x))
_follows("pdtr", lambda k, mean: sp.gammaincc(uf.floor(k) + 1, mean))
_follows("pdtrc", lambda k, mean: sp.gammainc(uf.floor(k) + 1, mean))
_follows("pdtri", lambda k, p: sp.gammainccinv(uf.trunc(k) + 1, p))
_follows("fdtr", functools.partial(_f_distribution, upper=False))
_follows("fdtrc", functools.partial(_f_distribution, upper=True))
_follows("fdtri", _f_quantile)
_follows("bdtr", functools.partial(_binomial, upper=False))
_follows("bdtrc", functools.partial(_binomial, upper=True))
_follows("nbdtr", lambda k, n, p: sp.betainc(uf.trunc(n), uf.trunc(k) + 1, p))
_follows("nbdtrc", lambda k, n, p: sp.betaincc(uf.trunc(n), uf.trunc(k) + 1, p))


# ---- orthogonal polynomials


def _legendre(n: Tensor, x: Tensor) -> Tensor:
    return sp.eval_gegenbauer(maximum(n, -n - 1), 0.5, x)


def _chebyshev_u(n: Tensor, x: Tensor) -> Tensor:
    return uf.sign(n + 1) * sp.eval_gegenbauer(maximum(n, -n - 2), 1.0, x)


def _shifted_jacobi(n: Tensor, p: Tensor, q: Tensor, x: Tensor) -> Tensor:
    return sp.eval_jacobi(n, p - q, q - 1, 2 * x - 1) / sp.binom(2 * n + p - 1, n)


def associated_legendre(m: Tensor, v: Tensor, x: Tensor) -> Tensor:
    """DLMF 14.3.21. Unlike the recurrences, it gives slopes that hold at x = ±1."""
    m, v = uf.trunc(m), maximum(v, -v - 1)
    size = abs(m)
    is_whole = stop_gradient(v) % 1 == 0
    is_zero = is_whole & (size > v)
    degree = where(is_zero, 0, v - size)
    # On floats SciPy sums a hypergeometric series, which cancels; on ints it uses a recurrence.
    whole = sp.eval_gegenbauer(cast_to(where(is_whole, degree, 0), np.int64), size + 0.5, x)
    polynomial = where(
        is_whole, whole, sp.eval_gegenbauer(where(is_whole, 0, degree), size + 0.5, x)
    )
    double_factorial = sp.poch(0.5, size) * 2**size
    factor = where(m < 0, 1 / sp.poch(degree + 1, 2 * size), 1 - 2 * (size % 2))
    return where(
        is_zero, 0, factor * double_factorial * ((1 - x) * (1 + x)) ** (size / 2) * polynomial
    )


_POLYNOMIALS: dict[str, Function] = {
    "legendre": _legendre,
    "chebyu": _chebyshev_u,
    "chebyc": lambda n, x: 2 * sp.eval_chebyt(n, x / 2),
    "chebys": lambda n, x: _chebyshev_u(n, x / 2),
    "laguerre": lambda n, x: sp.eval_genlaguerre(n, 0.0, x),
    "sh_legendre": lambda n, x: _legendre(n, 2 * x - 1),
    "sh_chebyt": lambda n, x: sp.eval_chebyt(n, 2 * x - 1),
    "sh_chebyu": lambda n, x: _chebyshev_u(n, 2 * x - 1),
    "sh_jacobi": _shifted_jacobi,
}
for _name, _formula in _POLYNOMIALS.items():
    _follows(f"eval_{_name}", _formula, degree=True, takes_complex=True)
_follows(
    "eval_hermitenorm",
    lambda n, x: 2 ** (-n / 2) * sp.eval_hermite(n, x * math.sqrt(0.5)),
    degree=True,
)
_follows("lpmv", associated_legendre)


# ---- elliptic integrals, and Airy's functions with their growth taken out


def _degenerate_carlson(x: Tensor, y: Tensor) -> Tensor:
    """For negative y, the principal value (DLMF 19.2.20)."""
    has_pole = np.real(y) < 0
    shifted, y = where(has_pole, x - y, x), where(has_pole, -y, y)
    return uf.sqrt(where(has_pole, x, 1) / where(has_pole, shifted, 1)) * sp.elliprf(shifted, y, y)


_follows("elliprc", _degenerate_carlson)
VALUES["airye"] = Elementwise(
    "airye", sp.one_result, resolve=sp.like_ufunc("airye"), differentiable=False
)


def _scaled_airy(x: Tensor, part: int) -> Tensor:
    """For large x the factors' slopes would cancel, so scaled Bessel functions stand in."""
    is_far, is_rising = x > 1, x > 0
    near, far = where(is_far, 0, x), where(is_far, x, 1)
    rise = 2 / 3 * where(is_rising, near, 0) ** 1.5
    plain = sp.airy(near, of="airy", part=part) * uf.exp(rise if part < 2 else -rise)
    order, rise = (1 + part % 2) / 3, 2 / 3 * far**1.5
    if part < 2:
        bessel = (-1) ** part / math.pi * sp.kve(order, rise)
    else:
        bessel = sp.ive(order, rise) + sp.ive(-order, rise)
    return where(is_far, (far if part % 2 else uf.sqrt(far)) / math.sqrt(3) * bessel, plain)


@overloads_ufunc("scipy.special.airye")
def airye(x: Operand) -> tuple[Tensor, ...]:
    values = [VALUES["airye"](x, of="airye", part=part) for part in range(4)]
    return tuple(_valued(y, _scaled_airy(_in_double(x), part)) for part, y in enumerate(values))


# ---- ops that take attributes, or that work in double precision alone


def _all_parts(op: Elementwise, count: int, *operands: Operand) -> tuple[Tensor, ...]:
    return tuple(op(*operands, of=op.name, part=part) for part in range(count))


def _spherical(op: Elementwise) -> Callable[..., Tensor]:
    def call(n: Operand, z: Operand, derivative: bool = False) -> Tensor:
        assert op.function is not None
        dtype = op.function(0, np.ones(1, as_tensor(z).dtype)).dtype  # it differs among the four
        return cast_to(op(n, z, derivative=True) if derivative else op(n, z), dtype)

    return call


for _op, _count in ((sp.sici, 2), (sp.shichi, 2), (sp.fresnel, 2), (sp.airy, 4), (sp.ellipj, 4)):
    overloads_ufunc(f"scipy.special.{_op.name}")(functools.partial(_all_parts, _op, _count))
for _op in (sp.spherical_jn, sp.spherical_yn, sp.spherical_in, sp.spherical_kn):
    overloads(f"scipy.special.{_op.name}")(_spherical(_op))


@overloads("scipy.special.lambertw")
def lambertw(z: Operand, k: Operand = 0, tol: float = 1e-8) -> Tensor:
    return sp.lambertw(z, k) if tol == 1e-8 else sp.lambertw(z, k, tol=float(tol))


@overloads("scipy.special.zeta")
def zeta(x: Operand, q: Operand | None = None) -> Tensor:
    operands = [as_tensor(value) for value in (x, q) if value is not None]
    refuse_unless(
        all(y.dtype.kind != "c" for y in operands), "scipy.special.zeta of complex numbers"
    )
    resolve = sp.like_ufunc("zetac" if q is None else "poch")  # public ufuncs with the same loops
    dtype = resolve(*map(promotion_dtype, operands))[-1]
    return cast_to(sp.riemann_zeta(x) if q is None else sp.zeta(x, q), dtype)
