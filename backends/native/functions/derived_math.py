"""More functions that vectorise, built on the parts of `vector_math` and fitted in the same way."""

from __future__ import annotations

import math

from gradsmith.backends.native.functions.primitives import (
    by_width,
    copysign,
    exponent_and_rest,
    fma,
    muladd,
    polynomial,
    rint,
    two_to,
)
from gradsmith.backends.native.functions.vector_math import EXP_64, exp, exp_parts
from gradsmith.backends.native.ir import FLOAT, Expr, Operand, as_expr, cast, where

FINE_LOG = (
    0.13094416666525344,
    0.1326802614042874,
    0.15386267672882226,
    0.18181795124476754,
    0.22222222396552982,
    0.2857142857078221,
    0.4000000000000091,
    0.6666666666666666,
)
ARCTAN_64 = (
    -0.019174543572021332,
    0.03922974453661223,
    -0.05085383488842831,
    0.058581362519061465,
    -0.06664509989818045,
    0.07692183087342026,
    -0.0909090457366906,
    0.11111111015146714,
    -0.1428571428466518,
    0.19999999999995513,
    -0.3333333333333333,
)
ARCTAN_32 = (-0.06451597, 0.107436314, -0.14263946, 0.1999954, -0.3333333)
ERF_64 = (
    -7.795898827002142e-10,
    1.3720064546777686e-08,
    -1.6208483801871705e-07,
    1.6447424703317362e-06,
    -1.492473690741966e-05,
    0.00012055294904839707,
    -0.0008548325975389692,
    0.0052239776071164225,
    -0.02686617064323777,
    0.11283791670945006,
    -0.37612638903183543,
    0.12837916709551256,
)
ERF_32 = (
    7.875875e-05,
    -0.00080168643,
    0.0051890872,
    -0.026854211,
    0.11283594,
    -0.37612626,
    0.12837917,
)
ERFC_64 = (
    -8.906208663934622e-09,
    -9.456271524915692e-09,
    1.0181247475149971e-07,
    5.883230632914435e-08,
    -8.187662562915786e-07,
    3.0994402010831546e-07,
    5.706827475068264e-06,
    -1.1232086023404734e-05,
    -2.4398609353512906e-05,
    0.00015062567141369432,
    -0.00019925669640425623,
    -0.0007577743061693371,
    0.005031969952329153,
    -0.016197733895959854,
    0.03716751554242076,
    -0.06633036582729279,
    0.09373283499798463,
    -0.10103906603558063,
    0.06809705425470212,
    0.015379652102606133,
    -0.13962111684056255,
    0.23299511862555256,
)
ERFC_32 = (
    0.0047107944,
    -0.017445693,
    0.036951084,
    -0.06584056,
    0.09385651,
    -0.10111357,
    0.068081565,
    0.015383899,
    -0.13962069,
    0.23299508,
)


def log_times(x: Expr, y: Operand, y_rest: float) -> tuple[Expr, Expr]:
    """log(x) * (y + y_rest) in float64, as a rounded product and what it lacks."""
    is_tiny = x < 1e-30
    k, m = exponent_and_rest(where(is_tiny, x * 2.0**54, x))
    k = where(is_tiny, k - 54.0, k)
    f = m - 1.0
    d = 2.0 + f
    s = f / d
    z = s * s
    lost = (fma(-s, d, f) - s * (f - (d - 2.0))) / (1.0 + s)  # of 2 s, and of the series with it
    whole = k * 0.6931471803691238
    first = whole + 2.0 * s
    rest = muladd(s * z, polynomial(z, FINE_LOG, FINE_LOG), muladd(k, 1.9082149292705877e-10, lost))
    rest = rest + ((whole - first) + 2.0 * s)
    high = first + rest
    low = rest - (high - first)
    is_plain = (x > 0.0) & (x < math.inf)
    product = y * where(
        is_plain, high, where(x.equals(0.0), -math.inf, where(x > 0.0, x, math.nan))
    )
    error = fma(y, high, -product) + muladd(y, low, y_rest * high)
    return product, where(abs(product) < 2000.0, error, 0.0)


def log2(x: Expr) -> Expr:
    product, error = log_times(cast(x, FLOAT), 1.4426950408889634, 2.0355273740931033e-17)
    return cast(product + error, x.dtype)


def log10(x: Expr) -> Expr:
    product, error = log_times(cast(x, FLOAT), 0.4342944819032518, 1.098319650216765e-17)
    return cast(product + error, x.dtype)


def exp_of_sum(x: Expr, error: Expr) -> Expr:
    """exp(x + error) in float64, so closely that a result which a float holds is exact."""
    x = where(x < -746.0, -746.0, where(x > 710.0, 710.0, x))
    k = rint(x * 1.4426950408889634)
    high, low = muladd(k, -0.6931471803691238, x), muladd(k, -1.9082149292705877e-10, error)
    r = high + low
    first = 1.0 + r
    rest = muladd(r * r, polynomial(r, EXP_64, EXP_64), ((1.0 - first) + high) + low)
    half = rint(0.5 * k)
    return (first + rest) * two_to(half) * two_to(k - half)


def power(x: Expr, y: Expr) -> Expr:
    n = cast(y, FLOAT)
    product, error = log_times(cast(abs(x), FLOAT), n, 0.0)
    size = cast(exp_of_sum(product, error), x.dtype)
    size = where(n.equals(0.0) | abs(x).equals(1.0), 1.0, size)
    is_whole = rint(n).equals(n)
    size = where(is_whole & (2.0 * rint(0.5 * n)).differs(n), copysign(size, x), size)
    return where(is_whole | (x >= 0.0) | x.equals(-math.inf), size, math.nan)


def quarter_exp(x: Expr) -> tuple[Expr, Expr]:
    """exp(|x|) / 4 and expm1(|x|) / 4, which are finite wherever cosh(x) is."""
    high = by_width(x, 711.0, 90.0)
    k, q = exp_parts(where(abs(x) > high, high, abs(x)))
    scale = two_to(k - 2.0)
    return (q + 1.0) * scale, muladd(q, scale, scale - 0.25)


def cosh(x: Expr) -> Expr:
    quarter, _ = quarter_exp(x)
    return (quarter + quarter) + 0.125 / quarter


def sinh(x: Expr) -> Expr:
    quarter, less = quarter_exp(x)
    size = where(abs(x) > 40.0, quarter + quarter, (less + less) + 0.5 * less / quarter)
    return where(abs(x) < 1e-9, x, copysign(size, x))


def arctan(x: Expr) -> Expr:
    size, one = abs(x), as_expr(1.0, x.dtype)
    is_far, is_near = size > 2.414213562373095, size < 0.414213562373095
    above = where(is_far, -one, where(is_near, size, size - one))
    t = above / where(is_far, size, where(is_near, one, size + one))
    eighths = where(is_far, 2.0, where(is_near, 0.0, one))
    rest = muladd(t * (t * t), polynomial(t * t, ARCTAN_64, ARCTAN_32), t)
    rest = muladd(eighths, by_width(x, 3.061616997868383e-17, -2.1855695e-8), rest)
    return copysign(muladd(eighths, 0.7853981633974483, rest), x)


def erf_near_zero(x: Expr) -> Expr:
    return muladd(x, polynomial(x * x, ERF_64, ERF_32), x)


def erfc_of_size(x: Expr) -> Expr:
    """For a = |x|, exp(a * a) * erfc(a) * (1 + 2 a) is smooth in (a - 4) / (a + 4)."""
    high = by_width(x, 28.0, 11.0)
    a = where(abs(x) > high, high, abs(x))
    t = 2.0 * a / (a + 4.0) - 1.0
    square = a * a
    scaled = (1.0 + polynomial(t, ERFC_64, ERFC_32)) / muladd(a, 2.0, 1.0)
    return fma(scaled, fma(-a, a, square), scaled) * exp(-square)


def erfc(x: Expr) -> Expr:
    tail = erfc_of_size(x)
    far = where(x < 0.0, 2.0 - tail, tail)
    return where(abs(x) < 0.7, 1.0 - erf_near_zero(x), far)


def erf(x: Expr) -> Expr:
    far = copysign(1.0 - erfc_of_size(x), x)
    return where(abs(x) < 1.0, erf_near_zero(x), far)
