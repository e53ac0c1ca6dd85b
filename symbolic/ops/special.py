"""SciPy's special functions. SciPy itself is imported when one of them is first applied."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from types import ModuleType

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.op import CostClass
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.elementwise import (
    Elementwise,
    Expr,
    OperandDType,
    Resolver,
    ufunc_op,
)
from gradsmith.symbolic.ops.numeric_formulas import Formula, inverse, numeric

_F8 = np.dtype(float)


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
        ufunc = _scipy(name)
        resolved = ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))[: len(dtypes) + 1]
        is_count = [isinstance(dtype, np.dtype) and dtype == np.int64 for dtype in dtypes[:orders]]
        return (
            *[dtypes[i] if is_count[i] else resolved[i] for i in range(orders)],
            *resolved[orders:],
        )

    return resolve


def _special(
    name: str,
    formula: Formula,
    checked_at: Callable[..., bool] = lambda *_: True,
    *,
    cost: CostClass = "special",
    takes_complex: bool = False,
    orders: int = 0,
) -> Elementwise:
    resolve = like_ufunc(name, takes_complex=takes_complex, orders=orders)
    kernel = f"scipy.special.{name}"
    return ufunc_op(kernel, formula, cost=cost, resolve=resolve, checked_at=checked_at)


def one_result(*operands: Array, of: str, part: int) -> Array:
    import scipy.special

    return getattr(scipy.special, of)(*operands)[part]


def _with_parts(
    name: str,
    formulas: Callable[..., tuple[Expr, ...]],
    checked_at: Callable[..., bool],
    *,
    takes_complex: bool = True,
) -> Elementwise:
    """A ufunc with several results. The attribute `part` picks one, and `of` is its name."""
    formula = lambda s, *operands, of, part: formulas(s, *operands)[part]
    resolve = like_ufunc(name, takes_complex=takes_complex)
    return Elementwise(name, one_result, formula, resolve=resolve, checked_at=checked_at)


def _complex_or_double(dtype: OperandDType) -> np.dtype:
    return np.dtype(dtype) if np.dtype(dtype).kind == "c" else _F8


def _spherical(kind: str, cylindrical: str) -> Elementwise:
    def formula(s: ModuleType, n: Expr, x: Expr, derivative: bool = False) -> Expr:
        u = s.Dummy(positive=True)
        value = s.sqrt(s.pi / 2) * getattr(s, cylindrical)(n + s.S.Half, u) / s.sqrt(u)
        return (value.diff(u) if derivative else value).subs(u, x)

    name = f"spherical_{kind}n"
    resolve = lambda n, x: (np.dtype(np.int64), *[_complex_or_double(x)] * 2)
    checked_at = lambda n, x: _moderate(x)
    return Elementwise(
        name, f"scipy.special.{name}", formula, resolve=resolve, checked_at=checked_at
    )


def _positive(*numbers: float) -> bool:
    """To the right of the poles of gamma, and within the range that SciPy computes accurately."""
    return all(1e-30 < x < 1e30 for x in numbers)


def _moderate(*numbers: float) -> bool:
    """For functions that mpmath needs seconds for at other points."""
    return all(1e-10 < x < 8 for x in numbers)


def _few(*numbers: float) -> bool:
    """For functions whose formulas are slow in mpmath everywhere."""
    return all(0.4 < x < 2.5 for x in numbers)


def _modest(*numbers: float) -> bool:
    """Where rounding an operand does not lose the phase of an oscillation."""
    return all(abs(x) < 50 for x in numbers)


def _beta(s: ModuleType, a: Expr, b: Expr) -> Expr:
    return s.gamma(a) * s.gamma(b) / s.gamma(a + b)


def _ndtr(s: ModuleType, x: Expr) -> Expr:
    return s.erfc(-x / s.sqrt(2)) / 2


def _log_ndtr(s: ModuleType, x: Expr) -> Expr:
    return s.log(_ndtr(s, x))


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
# Hurwitz's, which also gives the derivatives of psi.
zeta = Elementwise(
    "hurwitz_zeta",
    "scipy.special.zeta",
    lambda s, n, x: s.zeta(n, x),
    resolve=lambda n, x: (np.dtype(np.int64 if np.dtype(n).kind in "iu" else float), *[_F8] * 2),
    checked_at=lambda n, x: isinstance(n, np.integer) or _few(n, x),
)
riemann_zeta = Elementwise(
    "riemann_zeta",
    "scipy.special.zeta",
    lambda s, x: s.zeta(x),
    resolve=lambda x: (_F8, _F8),
    checked_at=lambda x: 1e-10 < abs(x) < 50,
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
log_ndtr = _special("log_ndtr", _log_ndtr)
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
spherical_jn = _spherical("j", "besselj")
spherical_yn = _spherical("y", "bessely")
spherical_in = _spherical("i", "besseli")
spherical_kn = _spherical("k", "besselk")


# ---- incomplete functions and their inverses


def _lower_gamma(s: ModuleType, a: Expr, x: Expr) -> Expr:
    return s.lowergamma(a, x) / s.gamma(a)


def _upper_gamma(s: ModuleType, a: Expr, x: Expr) -> Expr:
    return s.uppergamma(a, x) / s.gamma(a)


def _lower_beta(s: ModuleType, a: Expr, b: Expr, x: Expr) -> Expr:
    """SymPy's own `betainc_regularized` loses its divisor on the way to mpmath."""
    return s.betainc(a, b, 0, x) / _beta(s, a, b)


def _upper_beta(s: ModuleType, a: Expr, b: Expr, x: Expr) -> Expr:
    return _lower_beta(s, b, a, 1 - x)


def _student(s: ModuleType, df: Expr, t: Expr) -> Expr:
    tail = _lower_beta(s, df / 2, s.S.Half, df / (df + t**2)) / 2
    return s.Piecewise((tail, t < 0), (1 - tail, True))


def _inverse(name: str, formula: Formula) -> Elementwise:
    return _special(name, inverse(name, formula), lambda *x: _few(*x) and x[-1] < 0.6)


def _owens_t(mp: ModuleType, h: float, a: float) -> float:
    return mp.quad(lambda t: mp.exp(-h * h * (1 + t * t) / 2) / (1 + t * t), [0, a]) / (2 * mp.pi)


gammainc = _special("gammainc", _lower_gamma, _positive, orders=1)
gammaincc = _special("gammaincc", _upper_gamma, _positive, orders=1)
betainc = _special("betainc", _lower_beta, lambda *x: _positive(*x) and _modest(*x), orders=2)
betaincc = _special("betaincc", _upper_beta, _moderate)
stdtr = _special("stdtr", _student, lambda df, t: _moderate(df, abs(t)))
gammaincinv = _inverse("gammaincinv", _lower_gamma)
gammainccinv = _inverse("gammainccinv", _upper_gamma)
betaincinv = _inverse("betaincinv", _lower_beta)
betainccinv = _inverse("betainccinv", _upper_beta)
stdtrit = _special("stdtrit", inverse("stdtrit", _student), lambda df, p: _few(df) and p == 0.75)
ndtri_exp = _special("ndtri_exp", inverse("ndtri_exp", _log_ndtr), lambda y: y in (-0.5, -20))
owens_t = _special("owens_t", numeric("owens_t", _owens_t), lambda h, a: False)


# ---- relatives of the exponential and the error function


def _exprel_derivative(s: ModuleType, x: Expr, order: int) -> Expr:
    return s.hyper([order + 1], [order + 2], x) / (order + 1)


def _exprel(s: ModuleType, x: Expr) -> Expr:
    """Close to 0 the quotient cancels, even with hundreds of digits, so a series stands in."""
    series = sum(x**k / s.factorial(k + 1) for k in range(4))
    return s.Piecewise((series, s.Abs(x) < s.Rational(1, 10**12)), ((s.exp(x) - 1) / x, True))


def _voigt(mp: ModuleType, x: float, sigma: float, gamma: float) -> float:
    if sigma == 0:
        return gamma / (mp.pi * (x * x + gamma * gamma))
    sigma = abs(sigma)  # so that a difference about 0 sees the even function
    z = mp.mpc(gamma, -x) / (mp.sqrt(2) * sigma)
    return mp.re(mp.exp(z**2) * mp.erfc(z)) / (mp.sqrt(2 * mp.pi) * sigma)


exprel = _special("exprel", _exprel, cost="logaddexp")
# The integral of t**order * exp(x t) from 0 to 1.
exprel_derivative = Elementwise("exprel_derivative", None, _exprel_derivative)
exp1 = _special("exp1", lambda s, x: s.expint(1, x), _moderate, takes_complex=True)
expi = _special("expi", lambda s, x: s.Ei(x), takes_complex=True)
expn = _special("expn", lambda s, n, x: s.expint(n, x), lambda n, x: _few(x), orders=1)
sici = _with_parts("sici", lambda s, x: (s.Si(x), s.Ci(x)), _modest)
shichi = _with_parts("shichi", lambda s, x: (s.Shi(x), s.Chi(x)), _modest)
fresnel = _with_parts("fresnel", lambda s, x: (s.fresnels(x), s.fresnelc(x)), _moderate)
airy = _with_parts(
    "airy", lambda s, x: (s.airyai(x), s.airyaiprime(x), s.airybi(x), s.airybiprime(x)), _modest
)
dawsn = _special(
    "dawsn",
    lambda s, x: s.sqrt(s.pi) / 2 * s.exp(-(x**2)) * s.erfi(x),
    lambda x: abs(x) < 1e5,
    takes_complex=True,
)
voigt_profile = _special("voigt_profile", numeric("voigt_profile", _voigt), _few)
lambertw = Elementwise(
    "lambertw",
    "scipy.special.lambertw",
    lambda s, z, k, tol=None: s.LambertW(z, k),
    resolve=lambda z, k: (np.dtype(complex), np.dtype(np.int64), np.dtype(complex)),
)
wrightomega = _special(
    "wrightomega", lambda s, x: s.LambertW(s.exp(x)), _modest, takes_complex=True
)


# ---- elliptic integrals and functions


def _carlson(name: str) -> Elementwise:
    formula = numeric(name, lambda mp, *numbers: getattr(mp, name)(*numbers))
    return _special(name, formula, _few, takes_complex=True)


def _jacobi_functions(s: ModuleType, u: Expr, m: Expr) -> tuple[Expr, ...]:
    angle = _amplitude(s, u, m)
    return s.sin(angle), s.cos(angle), s.sqrt(1 - m * s.sin(angle) ** 2), angle


_amplitude = numeric(
    "jacobi_amplitude",
    lambda mp, u, m: mp.findroot(
        lambda angle: mp.ellipf(angle, m) - u, float(_scipy("ellipj")(float(u), float(m))[3])
    ),
)
ellipk = _special("ellipk", lambda s, m: s.elliptic_k(m), lambda m: m == 0 or abs(m) > 1e-30)
ellipkm1 = _special("ellipkm1", lambda s, p: s.elliptic_k(1 - p), _positive)
ellipe = _special("ellipe", lambda s, m: s.elliptic_e(m), ellipk.checked_at)
ellipkinc = _special("ellipkinc", lambda s, phi, m: s.elliptic_f(phi, m), _few)
ellipeinc = _special("ellipeinc", lambda s, phi, m: s.elliptic_e(phi, m), _few)
ellipj = _with_parts("ellipj", _jacobi_functions, lambda u, m: False, takes_complex=False)
elliprf, elliprd, elliprg, elliprj = (_carlson(f"ellipr{kind}") for kind in "fdgj")


# ---- orthogonal polynomials and hypergeometric functions


def _polynomial(name: str, in_sympy: str, *, takes_complex: bool = True) -> Elementwise:
    formula = lambda s, *operands: getattr(s, in_sympy)(*operands)
    checked_at = lambda n, *rest: _moderate(*rest)
    return _special(f"eval_{name}", formula, checked_at, takes_complex=takes_complex, orders=1)


def _hypergeometric(name: str, above: int) -> Elementwise:
    formula = lambda s, *operands: s.hyper(operands[:above], operands[above:-1], operands[-1])
    return _special(name, formula, _few, takes_complex=True, orders=above + 1)


eval_chebyt = _polynomial("chebyt", "chebyshevt")
eval_gegenbauer = _polynomial("gegenbauer", "gegenbauer")
eval_jacobi = _polynomial("jacobi", "jacobi")
eval_genlaguerre = _polynomial("genlaguerre", "assoc_laguerre")
eval_hermite = _polynomial("hermite", "hermite", takes_complex=False)
hyp0f1, hyp1f1, hyp2f1 = (_hypergeometric(f"hyp{above}f1", above) for above in range(3))
