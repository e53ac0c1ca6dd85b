"""SciPy's special functions. SciPy itself is imported when one of them is first applied."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from types import ModuleType

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.op import CostClass
from gradsmith.symbolic.ops.elementwise import (
    Elementwise,
    Expr,
    OperandDType,
    Resolver,
    ufunc_op,
)


def _scipy(name: str) -> np.ufunc:
    return pkgutil.resolve_name(f"scipy.special:{name}")


def like_ufunc(name: str, *, takes_complex: bool = False, orders: int = 0) -> Resolver:
    """The dtypes of a ufunc of scipy.special. Its first `orders` operands may stay integers."""

    def resolve(*dtypes: OperandDType) -> tuple[np.dtype, ...]:
        if all(isinstance(dtype, type) for dtype in dtypes):
            dtypes = tuple(map(np.dtype, dtypes))
        if not takes_complex and any(np.dtype(dtype).kind == "c" for dtype in dtypes):
            raise TraceError(
                f"scipy.special.{name} is not supported on traced complex values; wrap it with "
                "gs.define_op"
            )
        if all(isinstance(dtype, np.dtype) and dtype == np.float64 for dtype in dtypes):
            return (*dtypes, dtypes[0])  # so that a rule's pattern does not import SciPy
        resolved = _scipy(name).resolve_dtypes((*dtypes, None))
        is_count = [isinstance(dtype, np.dtype) and dtype == np.int64 for dtype in dtypes[:orders]]
        return (
            *[dtypes[i] if is_count[i] else resolved[i] for i in range(orders)],
            *resolved[orders:],
        )

    return resolve


def _special(
    name: str,
    formula: Callable[..., Expr],
    checked_at: Callable[..., bool] = lambda *_: True,
    *,
    cost: CostClass = "special",
    takes_complex: bool = False,
    orders: int = 0,
) -> Elementwise:
    resolve = like_ufunc(name, takes_complex=takes_complex, orders=orders)
    kernel = f"scipy.special.{name}"
    return ufunc_op(kernel, formula, cost=cost, resolve=resolve, checked_at=checked_at)


def _positive(*numbers: float) -> bool:
    """To the right of the poles of gamma, and within the range that SciPy computes accurately."""
    return all(1e-30 < x < 1e30 for x in numbers)


def _moderate(*numbers: float) -> bool:
    """For functions that mpmath needs seconds for at other points."""
    return all(1e-10 < x < 8 for x in numbers)


def _beta(s: ModuleType, a: Expr, b: Expr) -> Expr:
    return s.gamma(a) * s.gamma(b) / s.gamma(a + b)


def _ndtr(s: ModuleType, x: Expr) -> Expr:
    return s.erfc(-x / s.sqrt(2)) / 2


def _times_log(s: ModuleType, x: Expr, y: Expr) -> Expr:
    return s.Piecewise((0, s.Eq(x, 0)), (x * s.log(y), True))


gamma = _special("gamma", lambda s, x: s.gamma(x))
rgamma = _special("rgamma", lambda s, x: 1 / s.gamma(x))
gammaln = _special("gammaln", lambda s, x: s.re(s.loggamma(x)))
loggamma = _special("loggamma", lambda s, x: s.loggamma(x))
gammasgn = _special("gammasgn", lambda s, x: s.sign(s.gamma(x)))
psi = _special("psi", lambda s, x: s.polygamma(0, x))
poch = _special("poch", lambda s, x, m: s.gamma(x + m) / s.gamma(x), _positive)
beta = _special("beta", _beta, _positive)
betaln = _special("betaln", lambda s, a, b: s.log(s.Abs(_beta(s, a, b))), _positive)
binom = _special("binom", lambda s, n, k: s.binomial(n, k), lambda n, k: _moderate(n, k, n - k))
gammainc = _special(
    "gammainc", lambda s, a, x: s.lowergamma(a, x) / s.gamma(a), _positive, orders=1
)
gammaincc = _special(
    "gammaincc", lambda s, a, x: s.uppergamma(a, x) / s.gamma(a), _positive, orders=1
)
betainc = _special(
    "betainc", lambda s, a, b, x: s.betainc_regularized(a, b, 0, x), _positive, orders=2
)
# Hurwitz's, which gives the derivatives of psi.
zeta = Elementwise(
    "hurwitz_zeta",
    "scipy.special.zeta",
    lambda s, n, x: s.zeta(n, x),
    resolve=lambda n, x: (np.dtype(np.int64), np.dtype(float), np.dtype(float)),
)
# psi(x + step) - psi(x), without the cancellation where x is much the larger.
psi_difference = Elementwise(
    "psi_difference",
    None,
    lambda s, x, step: s.digamma(x + step) - s.digamma(x),
    resolve=like_ufunc("poch"),
    reference=lambda x, step: _scipy("psi")(x + step) - _scipy("psi")(x),
    checked_at=_positive,
)

erf = _special("erf", lambda s, x: s.erf(x), takes_complex=True, cost="logaddexp")
erfc = _special("erfc", lambda s, x: s.erfc(x), takes_complex=True, cost="logaddexp")
erfi = _special("erfi", lambda s, x: s.erfi(x), takes_complex=True)
erfcx = _special("erfcx", lambda s, x: s.exp(x**2) * s.erfc(x), takes_complex=True)
erfinv = _special("erfinv", lambda s, x: s.erfinv(x))
erfcinv = _special("erfcinv", lambda s, x: s.erfinv(1 - x))
ndtr = _special("ndtr", _ndtr, cost="logaddexp")
log_ndtr = _special("log_ndtr", lambda s, x: s.log(_ndtr(s, x)))
ndtri = _special("ndtri", lambda s, x: s.sqrt(2) * s.erfinv(2 * x - 1))
log_ndtr_grad = Elementwise(
    "log_ndtr_grad", None, lambda s, x: s.exp(-(x**2) / 2) / s.sqrt(2 * s.pi) / _ndtr(s, x)
)

logit = _special("logit", lambda s, x: s.log(x / (1 - x)), cost="log1p")
xlogy = _special("xlogy", _times_log)
xlog1py = _special("xlog1py", lambda s, x, y: _times_log(s, x, 1 + y))
entr = _special("entr", lambda s, x: -_times_log(s, x, x))
rel_entr = _special("rel_entr", lambda s, x, y: _times_log(s, x, x / y))

jv = _special("jv", lambda s, v, x: s.besselj(v, x), orders=1, takes_complex=True)
yv = _special("yv", lambda s, v, x: s.bessely(v, x), _moderate, orders=1, takes_complex=True)
iv = _special("iv", lambda s, v, x: s.besseli(v, x), _positive, orders=1, takes_complex=True)
kv = _special("kv", lambda s, v, x: s.besselk(v, x), _moderate, orders=1, takes_complex=True)
ive = _special("ive", lambda s, v, x: s.besseli(v, x) * s.exp(-s.Abs(x)), _positive, orders=1)
kve = _special("kve", lambda s, v, x: s.besselk(v, x) * s.exp(x), _moderate, orders=1)
j0 = _special("j0", lambda s, x: s.besselj(0, x))
j1 = _special("j1", lambda s, x: s.besselj(1, x))
y0 = _special("y0", lambda s, x: s.bessely(0, x), _moderate)
y1 = _special("y1", lambda s, x: s.bessely(1, x), _moderate)
i0 = _special("i0", lambda s, x: s.besseli(0, x))
i1 = _special("i1", lambda s, x: s.besseli(1, x))
k0 = _special("k0", lambda s, x: s.besselk(0, x), _moderate)
k1 = _special("k1", lambda s, x: s.besselk(1, x), _moderate)
i0e = _special("i0e", lambda s, x: s.besseli(0, x) * s.exp(-s.Abs(x)))
i1e = _special("i1e", lambda s, x: s.besseli(1, x) * s.exp(-s.Abs(x)))
k0e = _special("k0e", lambda s, x: s.besselk(0, x) * s.exp(x), _moderate)
k1e = _special("k1e", lambda s, x: s.besselk(1, x) * s.exp(x), _moderate)
