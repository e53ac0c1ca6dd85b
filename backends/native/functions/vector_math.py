"""Elementary functions without branches or calls, so that loops over them vectorise.

All are within 4 ulp for every float32 and float64 argument. The polynomials are
Chebyshev fits (`mpmath.chebyfit`) to what each series leaves after its first terms.
"""

from __future__ import annotations

import math

from gradsmith.backends.native.functions.primitives import (
    by_width,
    copysign,
    exponent_and_rest,
    external,
    fma,
    muladd,
    polynomial,
    rarely,
    rint,
    two_to,
)
from gradsmith.backends.native.ir import FLOAT, Expr, as_expr, cast, where

EXP_64 = (
    2.5100472505694996e-08,
    2.7620201591031547e-07,
    2.7557268276905696e-06,
    2.4801521057868204e-05,
    0.00019841269863171557,
    0.0013888888917367081,
    0.008333333333330039,
    0.041666666666623824,
    0.16666666666666669,
    0.5000000000000001,
)
EXP_32 = (0.00139262508, 0.00836323288, 0.0416665542, 0.166665767, 0.5)
LOG_64 = (
    0.14616576421644387,
    0.15331711346672997,
    0.18182889433757515,
    0.22222211130560726,
    0.28571428626001427,
    0.3999999999989945,
    0.666666666666667,
)
LOG_32 = (0.295800462, 0.399887784, 0.66666685)
SIN_64 = (
    5.6422054750288415e-08,
    -3.598702839039564e-06,
    0.00016044116659232323,
    -0.0046817541342525065,
    0.07969262624614419,
    -0.6459640975062462,
)
COS_64 = (
    -6.329373560219462e-09,
    4.71067824882157e-07,
    -2.5202039024022038e-05,
    0.000919260274546377,
    -0.02086348076334075,
    0.2536695079010478,
    -1.2337005501361697,
)
# Four floats that add up to 2/pi, to 207 bits.
TWO_OVER_PI = (
    0.6366197723675815,
    -1.503796558128806e-16,
    -3.9122142188813524e-32,
    -4.628523081953331e-48,
)


def exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """k and q with exp(x) == 2**k * (1 + q)."""
    k = rint(x * 1.4426950408889634)
    r = muladd(k, by_width(x, -0.6931471803691238, -0.693359375), x)
    r = muladd(k, by_width(x, -1.9082149292705877e-10, 2.12194440e-4), r)
    return k, muladd(r * r, polynomial(r, EXP_64, EXP_32), r)


def exp(x: Expr) -> Expr:
    low, high = by_width(x, -746.0, -104.0), by_width(x, 710.0, 89.0)
    x = where(x < low, low, x)
    k, q = exp_parts(where(x > high, high, x))
    half = rint(k * 0.5)  # two factors reach the subnormals and infinity
    scale = two_to(half)
    return muladd(q, scale, scale) * two_to(k - half)


def expm1(x: Expr) -> Expr:
    low, high = -40.0, by_width(x, 710.0, 89.0)
    x = where(x < low, low, x)
    k, q = exp_parts(where(x > high, high, x))
    scale = two_to(k - 1.0)
    half = muladd(q, scale, scale - 0.5)
    return where(abs(x) < 1e-17, x, half + half)


def tanh(x: Expr) -> Expr:
    size = abs(x + x)
    k, q = exp_parts(where(size > 40.0, 40.0, size))
    scale = two_to(k)
    grown = muladd(q, scale, scale - 1.0)
    return copysign(grown / (grown + 2.0), x)


def log(x: Expr) -> Expr:
    is_tiny = x < 1e-30
    k, m = exponent_and_rest(where(is_tiny, x * 2.0**54, x))
    k = where(is_tiny, k - 54.0, k)
    f = m - 1.0
    s = f / (2.0 + f)
    z = s * s
    rest = muladd(s, muladd(z, polynomial(z, LOG_64, LOG_32), -f), f)
    rest = muladd(k, by_width(x, 1.9082149292705877e-10, -2.12194440e-4), rest)
    result = muladd(k, by_width(x, 0.6931471803691238, 0.693359375), rest)
    result = where(x < math.inf, result, x)
    return where(x <= 0.0, where(x.equals(0.0), as_expr(-math.inf, x.dtype), math.nan), result)


def log1p(x: Expr) -> Expr:
    u = 1.0 + x
    lost = where((u > 0.0) & (u < 1e30), (x - (u - 1.0)) / u, 0.0)
    return where(u.equals(1.0), x, log(u) + lost)


def shifted_sin(x: Expr, quarters: float) -> Expr:
    """sin(x + quarters * pi/2) in float64, for |x| < 2**53. Multiples of pi/2 leave x exactly."""
    first, second, third, fourth = TWO_OVER_PI
    product = x * first
    lost = fma(x, first, -product)
    turns = product - 4.0 * rint(0.25 * product)
    n = rint(turns + fma(x, second, lost))
    y = fma(x, fourth, fma(x, third, fma(x, second, (turns - n) + lost)))
    z = y * y
    sine = fma(y, 1.5707963267948966, y * z * polynomial(z, SIN_64, SIN_64))
    cosine = fma(z, polynomial(z, COS_64, COS_64), 1.0)
    n = n + quarters
    n = n - 4.0 * rint(0.25 * n)
    result = where(abs(n).equals(1.0), cosine, sine)
    return where(n.equals(0.0) | n.equals(1.0), result, -result)


def sin(x: Expr) -> Expr:
    usual = where(abs(x) < 1e-9, x, cast(shifted_sin(cast(x, FLOAT), 0.0), x.dtype))
    return rarely(abs(x) >= 2.0**53, external("$far_sin", x, as_expr(0, FLOAT)), usual)


def cos(x: Expr) -> Expr:
    usual = cast(shifted_sin(cast(x, FLOAT), 1.0), x.dtype)
    return rarely(abs(x) >= 2.0**53, external("$far_sin", x, as_expr(1, FLOAT)), usual)
