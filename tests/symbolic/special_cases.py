"""Calls of scipy.special, each with its definition in mpmath and the points where it is hard.

A definition is needed only up to a constant, so a distribution function is its nearer tail.
"""

import functools
import itertools
import math
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special

import gradsmith as gs


class Case(NamedTuple):
    function: object
    precise: object
    points: list


CASES = {}


def case(name, precise, *points, function=None):
    points = [point if isinstance(point, tuple) else (point,) for point in points]
    CASES[name] = Case(function or getattr(special, name), precise, points)


def negated(f):
    return lambda *args: -f(*args)


def gamma_tail(a, x):
    if x < 0.937 * a + 0.0123:
        return mp.gammainc(a, 0, x, regularized=True)
    return -mp.gammainc(a, x, regularized=True)


def beta_tail(a, b, x):
    if x < 0.99913 * (a + 1) / (a + b + 2):
        return mp.betainc(a, b, 0, x, regularized=True)
    return -mp.betainc(b, a, 0, 1 - x, regularized=True)


def student(df, t):
    """Less a half near 0, and the nearer tail beyond."""
    if abs(t) < 0.9:
        peak = mp.rf(df / 2, 0.5) / mp.sqrt(mp.pi * df)
        return t * peak * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df)
    return -mp.sign(t) * mp.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True) / 2


def inverse(name, forward):
    def root(*args):
        *shapes, level = args
        start = getattr(special, name)(*map(float, args))
        residual = lambda u: forward(*shapes, start * (1 + u)) / level - 1
        return start * (1 + mp.findroot(residual, (0, -1e-15)))

    return root


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def upper_gamma(a, x):
    return mp.gammainc(a, x, regularized=True)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def upper_beta(a, b, x):
    return lower_beta(b, a, 1 - x)


def f_distribution(d1, d2, x):
    return lower_beta(d1 / 2, d2 / 2, d1 * x / (d1 * x + d2))


def boxcox(x, power):
    return mp.powm1(x, power) / power if power else mp.log(x)


def inv_boxcox(y, power):
    return mp.exp(mp.log1p(power * y) / power if power else y)


def voigt(x, sigma, gamma):
    if not sigma:
        return gamma / mp.pi / (x * x + gamma * gamma)
    z = mp.mpc(gamma, -x) / (mp.sqrt(2) * abs(sigma))
    with mp.extradps(2 * int(mp.log10(1 + abs(z)))):
        return (mp.exp(z * z) * mp.erfc(z)).real / (mp.sqrt(2 * mp.pi) * abs(sigma))


def spherical(kind, n, x):
    if kind in "ji" and abs(x) < 1:
        return x**n / mp.fac2(2 * n + 1) * mp.hyp0f1(n + 1.5, x * x / (4 if kind == "i" else -4))
    return mp.sqrt(mp.pi / (2 * x)) * getattr(mp, f"bessel{kind}")(n + 0.5, x)


def scaled_airy(part, x):
    rise = 2 * mp.sqrt(max(x, 0)) ** 3 / 3
    return (mp.airybi if part > 1 else mp.airyai)(x, part % 2) * mp.exp(-rise if part > 1 else rise)


def jacobi(n, a, b, x):
    terms = [mp.binomial(n + a, n - k) * mp.binomial(n + b, k) for k in range(n + 1)]
    return sum(c * (x - 1) ** k * (x + 1) ** (n - k) for k, c in enumerate(terms)) / 2**n


def gegenbauer(n, a, x):
    term = lambda k: mp.rf(a, n - k) * (2 * x) ** (n - 2 * k) / mp.fac(k) / mp.fac(n - 2 * k)
    return sum((-1) ** k * term(k) for k in range(n // 2 + 1))


def ferrers(m, v, x):
    """DLMF 14.3.4 and 14.9.3."""
    size, v = abs(m), max(v, -v - 1)
    factor = (-1) ** m * mp.rf(v - m + 1, 2 * m) if m > 0 else 1
    series = mp.hyp2f1(v + size + 1, size - v, size + 1, (1 - x) / 2) / mp.fac(size)
    return factor * (mp.sqrt(1 - x * x) / 2) ** size * series


def with_first(name, precise, *points, fixed, **keywords):
    """The function with its leading arguments fixed."""
    function = lambda *args: getattr(special, name)(*fixed, *args, **keywords)
    label = "-".join(map(str, [name, *fixed, *keywords]))
    case(label, functools.partial(precise, *fixed), *points, function=function)


def by_parts(name, definitions, *points):
    for part, precise in enumerate(definitions):
        function = lambda *args, part=part: getattr(special, name)(*args)[part]
        case(f"{name}-{part}", precise, *points, function=function)


GAMMA = [(2.5, 1.2), (1e-8, 1e-30), (1e-8, 0.6), (1.1, 600), (300.5, 100), (20000.5, 20300)]
case("gammainc", gamma_tail, *GAMMA)
case("gammaincc", negated(gamma_tail), *GAMMA[:4])
BETA = [(2, 3.5, 0.3), (1e-8, 3, 0.1), (1e-6, 1e-7, 0.3), (0.5, 1e7, 3e-6), (2, 3, 1e-80)]
case("betainc", beta_tail, *BETA, (2.5, 3.5, 1 - 1e-12), (300.5, 500, 0.9), (900.5, 1300, 0.39))
case("betaincc", negated(beta_tail), *BETA)
case("stdtr", student, (3.5, 0), (3.5, 2e-4), (3.5, -7e-4), (0.3, 2), (4.5, -1e9), (900.5, -2.5))
case("gammaincinv", inverse("gammaincinv", lower_gamma), (2.5, 0.3), (0.3, 1e-20), (400.5, 0.9))
case("gammainccinv", inverse("gammainccinv", upper_gamma), (2.5, 0.3), (0.3, 1e-100))
case("betaincinv", inverse("betaincinv", lower_beta), (2, 3.5, 0.3), (3.5, 0.5, 1 - 1e-5))
case("betainccinv", inverse("betainccinv", upper_beta), (2, 3.5, 0.3), (3.5, 0.5, 1e-5))
case("stdtrit", inverse("stdtrit", student), (3.5, 1e-12), (30.5, 0.02))
case("ndtri_exp", inverse("ndtri_exp", lambda x: mp.log(mp.ncdf(x))), -0.3, -2000, -1e-12)
case("chdtr", lambda df, x: gamma_tail(df / 2, x / 2), (3, 1.2), (5, 200))
case("chdtrc", lambda df, x: upper_gamma(df / 2, x / 2), (3, 1.2), (5, 200))
case("chdtri", inverse("chdtri", lambda df, x: upper_gamma(df / 2, x / 2)), (3, 0.05))
case("gdtr", lambda rate, a, x: lower_gamma(a, rate * x), (2, 3.5, 0.7))
case("gdtrc", lambda rate, a, x: upper_gamma(a, rate * x), (2, 3.5, 0.7))
case("fdtr", f_distribution, (3, 5, 0.7), (3, 5, 1e9), (3, 5, 1e-9))
case("fdtrc", negated(f_distribution), (3, 5, 0.7), (3, 5, 1e9))
case("fdtri", inverse("fdtri", f_distribution), (3, 5, 0.7))
with_first("pdtr", lambda k, m: upper_gamma(3, m), 1.7, 90, fixed=[2.6])
with_first("pdtrc", lambda k, m: -mp.expm1(-m), 1.7, 0, fixed=[0])
with_first("pdtri", inverse("pdtri", lambda k, m: upper_gamma(k + 1, m)), 0.3, fixed=[2])
with_first("bdtr", lambda k, n, p: (1 - p) ** 4 * (1 + 4 * p), 0.3, 0, 1, fixed=[1, 5])
with_first("bdtrc", lambda k, n, p: 0 * p, 0.3, fixed=[5, 5])
with_first("bdtrc", lambda k, n, p: p**5, 0.3, fixed=[4, 5])
with_first("nbdtr", lambda k, n, p: p**3 * (4 - 3 * p), 0.3, 1, fixed=[1, 3])
with_first("nbdtrc", lambda k, n, p: -(p**3) * (4 - 3 * p), 0.3, fixed=[1, 3])
case(
    "owens_t",
    lambda h, a: mp.quad(lambda t: mp.npdf(h * t) / (1 + t * t), [0, a]) * mp.npdf(h),
    *[(0.7, 0.4), (0, 0.9)],
)

BESSEL = [(1.5, 0.8), (0, 1.3), (3, 1e-9), (3, 3), (-2, 0.5), (-2.3, 7), (100.5, 101), (0.3, 400)]
case("jv", mp.besselj, *BESSEL, (100.5, 20), (5.5, 2e4))
case("yv", mp.bessely, *BESSEL)
case("iv", mp.besseli, *BESSEL, (1e-3, 20))
case("kv", mp.besselk, *BESSEL, (1e-4, 2), (0.01, 1e-40))
case(
    "ive",
    lambda v, x: mp.besseli(v, x) * mp.exp(-x),
    *BESSEL,
    (5.5, 1e7),
    (0.3, 301),
    (0.3, 303),
    (20.5, 8800),
)
case(
    "kve",
    lambda v, x: mp.besselk(v, x) * mp.exp(x),
    *BESSEL,
    (5.5, 1e7),
    (0.3, 301),
    (0.3, 303),
    (20.5, 8800),
)
for kind, n in itertools.product("jyik", (0, 1, 4)):
    points = [0.7, 30, 1e-6, *[0] * (kind in "ji")]
    with_first(f"spherical_{kind}n", functools.partial(spherical, kind), *points, fixed=[n])
with_first(
    "spherical_jn",
    lambda n, x: (2 * spherical("j", 1, x) - 3 * spherical("j", 3, x)) / 5,
    *(0, 2.5),
    fixed=[2],
    derivative=True,
)
AIRY = [functools.partial(f, derivative=n) for f in (mp.airyai, mp.airybi) for n in (0, 1)]
by_parts("airy", AIRY, 0, -30.5, 0.7, 50)
by_parts("airye", [functools.partial(scaled_airy, part) for part in range(4)], 0.7, 3, 1e4)

case("exprel", lambda x: mp.expm1(x) / x if x else 1, 0, 1e-9, 0.24, -0.26, 0.51, -800, 700)
POWERS = [(2.5, 0), (2.5, 1e-9), (1, 0.5), (1e-30, 2), (1e20, -1.5), (0.2, 0.7)]
case("boxcox", boxcox, *POWERS)
case("boxcox1p", lambda x, power: boxcox(1 + x, power), (1e-12, 0.3), (0, 0), (-0.9, 2), (3, 0))
case("inv_boxcox", inv_boxcox, (0.7, 0), (0.7, 1e-9), (0, 0.5), (30, 2), (-0.45, 2), (0.4, -1))
case("inv_boxcox1p", inv_boxcox, (1e-12, 0.3), (3, 0))
case("powm1", mp.powm1, (1, 1e-9), (2.5, 0), (0.3, 40))
case("cosm1", mp.cos, 0, 1e-9, 2)
case("dawsn", lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), 0, 0.5, 11.9, -12.1, 1e6)
LINES = [
    (0.3, 1, 0.5),
    (0, 1, 0),
    (8, 1, 0),
    (12, 1, 0),
    (9.2, 1, 1e-3),
    (1e4, 1, 0.5),
    (0.4, 0, 2),
]
case("voigt_profile", voigt, *LINES, (1, 1e-4, 2), (5, 1, 6), (8, 1, 1e-3), (9.95, 1, 0.1))
case(
    "wofz",
    lambda x, y: (mp.exp(mp.mpc(y, -x) ** 2) * mp.erfc(mp.mpc(y, -x))).real,
    *[(0.3, 0.5), (11, 2), (40, 0.1), (2, -1)],
    function=lambda x, y: special.wofz(x + 1j * y).real,
)
for branch, points in {2: (1.5,), -1: (-0.2, -1e-30), 0: (0, 1e-9, -0.36, 1e30, -5)}.items():
    case(
        f"lambertw-{branch}",
        lambda x, k=branch: mp.lambertw(x, k).real,
        *points,
        function=lambda x, k=branch: special.lambertw(x, k).real,
    )
case("wrightomega", lambda x: mp.lambertw(mp.exp(x)), 0, -50, 1e8)
case("exp1", mp.e1, 1e-20, 0.7, 600)
case("expi", mp.ei, -3, 1e-20, 700)
for n in (0, 1, 5):
    with_first("expn", mp.expint, 1e-6, 0.7, 60, fixed=[n])
by_parts("sici", [mp.si], 0, 1e-9, -2.5, 1e3)
by_parts("shichi", [mp.shi], 0, 1e-9, -2.5, 300)
case("sici-1", mp.ci, 1e-9, 2.5, function=lambda x: special.sici(x)[1])
case("shichi-1", mp.chi, 1e-9, 2.5, function=lambda x: special.shichi(x)[1])
by_parts("fresnel", [mp.fresnels, mp.fresnelc], 0, 1e-4, -2.5, 30.1)
case("zeta", mp.zeta, (2.5, 0.7), (1 + 1e-6, 3), (40, 1.5), (2, 1e6), (30, 1e-3))
case("zeta-riemann", mp.zeta, 2, 0.999, 0, -0.49, -0.51, -2, -30.5, 60, function=special.zeta)
case("zetac", mp.zeta, 3, 40)

case("ellipk", mp.ellipk, 0, 1e-9, 0.7, 1 - 1e-12, -1e9)
case("ellipe", mp.ellipe, 0, 1e-9, 0.7, 1 - 1e-12, -1e9)
case("ellipkm1", lambda p: mp.ellipk(1 - p), 1, 1e-20)
AMPLITUDES = [(0.7, 0), (0, 0.5), (math.pi / 2, 0.3), (-8, 0.9), (1.5, 1 - 1e-9), (2, -50)]
case("ellipkinc", mp.ellipf, *AMPLITUDES)
case("ellipeinc", mp.ellipe, *AMPLITUDES)
by_parts(
    "ellipj",
    [lambda u, m, kind=kind: mp.ellipfun(kind, u, m).real for kind in ("sn", "cn", "dn")],
    *[(0.7, 0.3), (0, 0.3), (-9, 0.95), (1.2, 1e-6)],
)
CARLSON = [(1, 2, 3), (2, 2, 2), (1e-9, 1, 1e6)]
case("elliprf", mp.elliprf, *CARLSON)
case("elliprd", mp.elliprd, *CARLSON)
case("elliprg", mp.elliprg, *CARLSON)
case("elliprj", mp.elliprj, (1, 2, 3, 4), (2, 2, 2, 2), (1e-6, 1, 3, 50))
case("elliprc", mp.elliprc, (1, 2), (2, 2), (2, -0.5))

ENDS = (0.3, 0, 1, -1, 2.5)
for n in (0, 1, 12):
    with_first("eval_legendre", lambda n, x: gegenbauer(n, 0.5, x), *ENDS, fixed=[n])
    with_first("eval_gegenbauer", gegenbauer, (1.5, 0.3), (0.2, 1), (1e-6, -0.7), fixed=[n])
    with_first("eval_jacobi", jacobi, (1.5, 0.2, 0.3), (-0.5, -0.5, 1), (0, 0, -0.4), fixed=[n])
    with_first("eval_genlaguerre", mp.laguerre, (0, 0.3), (2.5, 0), (-0.5, 30), fixed=[n])
for n in (7, -4, 2.5):
    with_first("eval_legendre", mp.legendre, 0.3, 1, fixed=[n])
    with_first("eval_chebyt", mp.chebyt, 0.3, 1, fixed=[n])
    with_first("eval_chebyu", mp.chebyu, 0.3, 1, fixed=[n])
for name, precise in {
    "hermite": mp.hermite,
    "hermitenorm": lambda n, x: mp.hermite(n, x / mp.sqrt(2)) / mp.sqrt(2) ** n,
    "laguerre": lambda n, x: mp.laguerre(n, 0, x),
    "chebyc": lambda n, x: 2 * mp.chebyt(n, x / 2),
    "chebys": lambda n, x: mp.chebyu(n, x / 2),
    "sh_legendre": lambda n, x: mp.legendre(n, 2 * x - 1),
    "sh_chebyt": lambda n, x: mp.chebyt(n, 2 * x - 1),
    "sh_chebyu": lambda n, x: mp.chebyu(n, 2 * x - 1),
}.items():
    with_first(f"eval_{name}", precise, 0.3, 1.1, fixed=[6])
with_first(
    "eval_sh_jacobi",
    lambda n, p, q, x: jacobi(n, p - q, q - 1, 2 * x - 1) / mp.binomial(2 * n + p - 1, n),
    (3.5, 1.2, 0.3),
    fixed=[4],
)
for m, v in [(1, 3), (-2, 5), (3, 40), (1, 2.5), (2, -4)]:
    with_first("lpmv", ferrers, 0.3, -0.99, fixed=[m, v])
with_first("lpmv", lambda m, v, x: 0 * x, 0.3, fixed=[4, 2])
with_first("lpmv", lambda m, v, x: 15 * x * (1 - x * x), 1, -1, 0, fixed=[2, 3])
with_first("hyp0f1", mp.hyp0f1, 0, -7, 30, fixed=[1.5])
with_first("hyp1f1", mp.hyp1f1, 0, -7, 30, fixed=[0.7, 1.5])
with_first("hyp2f1", mp.hyp2f1, 0, -7, 0.95, fixed=[0.7, 1.2, 2.5])


def true_derivative(precise, point, positions):
    """By central differences, with more digits if they cancel. What stays below noise is 0."""
    for digits in (35 + 20 * len(positions), 200):
        with mp.workdps(digits):
            steps = [mp.mpf(10) ** -20 * min(abs(x) or 1, 1) for x in point]
            terms = []
            for signs in itertools.product((1, -1), repeat=len(positions)):
                moved = list(map(mp.mpf, point))
                for sign, i in zip(signs, positions):
                    moved[i] += sign * steps[i]
                terms.append(math.prod(signs) * mp.re(precise(*moved)))
            if abs(sum(terms)) > abs(terms[0]) * mp.mpf(10) ** (16 - digits):
                return float(sum(terms) / math.prod(2 * steps[i] for i in positions))
    return 0.0


def positions_to(order, count):
    choices = [itertools.combinations_with_replacement(range(count), n + 1) for n in range(order)]
    return list(itertools.chain(*choices))


def faults(cases, order, backend="numpy", rtol=1e-10):
    """The values that are not SciPy's, and the derivatives that are not mpmath's."""
    given = [tuple(np.array(case.points, float).T) for case in cases.values()]
    functions = [case.function for case in cases.values()]

    def values(given):
        return [f(*columns) for f, columns in zip(functions, given)]

    def slopes(given, positions):
        """For all cases in one sweep: each case's slope for each operand, after `positions`."""

        def total(given):
            if not positions:
                return sum(np.sum(value) for value in values(given))
            earlier = slopes(given, positions[:-1])
            return sum(np.sum(x[positions[-1]]) for x in earlier if len(x) > positions[-1])

        return gs.grad(total)(given)

    earlier = [(), *positions_to(order - 1, max(map(len, given)))]
    compiled = gs.jit(lambda x: (values(x), [slopes(x, p) for p in earlier]), backend=backend)
    (found_values, found_slopes), found = compiled(given), []
    for k, (name, case) in enumerate(cases.items()):
        if not np.allclose(found_values[k], case.function(*given[k]), 1e-14, 0):
            found.append(f"{name}: the value {found_values[k]}")
        for positions in positions_to(order, len(given[k])):
            # The two orders of a mixed derivative take different rules.
            ways = {positions, positions[::-1]} if len(positions) == 2 else [positions]
            rows = [found_slopes[earlier.index(way[:-1])][k][way[-1]] for way in ways]
            for point, row in zip(case.points, np.transpose(rows)):
                truth = true_derivative(case.precise, point, positions)
                is_zero = abs(truth) < 1e-35 and {0, 1} & set(point) and all(abs(row) < 1e-15)
                if not (is_zero or np.allclose(row, truth, rtol, 0)):
                    found.append(f"{name}{point} for {positions}: {row}, not {truth}")
    return found
