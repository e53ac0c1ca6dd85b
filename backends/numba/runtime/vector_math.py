"""Elementary functions without branches or calls, so that loops over them vectorise.

All but `floor_divide` are within 4 ulp for every float32 and float64 argument. The polynomials are
Chebyshev fits (`mpmath.chebyfit`) to what each series leaves after its first terms.
"""

# Numba, not the caller, gives an intrinsic its first argument.
# mypy: disable-error-code="call-arg"

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradsmith.backends.numba.runtime.intrinsics import (
    by_width,
    exponent_and_rest,
    fma,
    integer_and_digits,
    muladd,
    polynomial,
    rint,
    two_to,
    where,
)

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


def exp_parts(x: Any) -> Any:
    """k and q with exp(x) == 2**k * (1 + q)."""
    k = rint(x * type(x)(1.4426950408889634))
    r = muladd(k, by_width(x, -0.6931471803691238, -0.693359375), x)
    r = muladd(k, by_width(x, -1.9082149292705877e-10, 2.12194440e-4), r)
    return k, muladd(r * r, polynomial(r, EXP_64, EXP_32), r)


def exp(x: Any) -> Any:
    low, high = by_width(x, -746.0, -104.0), by_width(x, 710.0, 89.0)
    x = where(x < low, low, x)
    k, q = exp_parts(where(x > high, high, x))
    half = rint(k * type(x)(0.5))  # two factors reach the subnormals and infinity
    scale = two_to(half)
    return muladd(q, scale, scale) * two_to(k - half)


def expm1(x: Any) -> Any:
    real = type(x)
    low, high = real(-40.0), by_width(x, 710.0, 89.0)
    x = where(x < low, low, x)
    k, q = exp_parts(where(x > high, high, x))
    scale = two_to(k - real(1.0))
    half = muladd(q, scale, scale - real(0.5))
    return where(abs(x) < real(1e-17), x, half + half)


def tanh(x: Any) -> Any:
    real = type(x)
    size = abs(x + x)
    k, q = exp_parts(where(size > real(40.0), real(40.0), size))
    scale = two_to(k)
    grown = muladd(q, scale, scale - real(1.0))
    return math.copysign(grown / (grown + real(2.0)), x)


def log(x: Any) -> Any:
    real = type(x)
    is_tiny = x < real(1e-30)
    k, m = exponent_and_rest(where(is_tiny, x * real(2.0**54), x))
    k = where(is_tiny, k - real(54.0), k)
    f = m - real(1.0)
    s = f / (real(2.0) + f)
    z = s * s
    rest = muladd(s, muladd(z, polynomial(z, LOG_64, LOG_32), -f), f)
    rest = muladd(k, by_width(x, 1.9082149292705877e-10, -2.12194440e-4), rest)
    result = muladd(k, by_width(x, 0.6931471803691238, 0.693359375), rest)
    result = where(x < real(math.inf), result, x)
    return where(x <= real(0.0), where(x == real(0.0), real(-math.inf), real(math.nan)), result)


def log1p(x: Any) -> Any:
    real = type(x)
    u = real(1.0) + x
    lost = where((u > real(0.0)) & (u < real(1e30)), (x - (u - real(1.0))) / u, real(0.0))
    return where(u == real(1.0), x, log(u) + lost)


def shifted_sin(x: Any, quarters: Any) -> Any:
    """sin(x + quarters * pi/2) in float64. Multiples of pi/2 leave x exactly, however large."""
    m, first, second, third, fourth = integer_and_digits(x)
    product = m * first
    lost = fma(m, first, -product)
    turns = product - 4.0 * rint(0.25 * product)
    n = rint(turns + fma(m, second, lost))
    y = fma(m, fourth, fma(m, third, fma(m, second, (turns - n) + lost)))
    z = y * y
    sine = fma(y, 1.5707963267948966, y * z * polynomial(z, SIN_64, SIN_64))
    cosine = fma(z, polynomial(z, COS_64, COS_64), 1.0)
    n = n + quarters
    n = n - 4.0 * rint(0.25 * n)
    result = where(abs(n) == 1.0, cosine, sine)
    return where((n == 0.0) | (n == 1.0), result, -result) + (x - x)  # NaN unless x is finite


def sin(x: Any) -> Any:
    return where(abs(x) < 1e-9, x, type(x)(shifted_sin(x, 0.0)))


def cos(x: Any) -> Any:
    return type(x)(shifted_sin(x, 1.0))


def floor_divide(x: Any, y: Any) -> Any:
    """As NumPy's, where 1 // 0.1 is 9. Numba's own rounds the quotient first, and gives 10."""
    real = type(x)
    rest = np.fmod(x, y)
    is_over = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = rint((x - rest) / y - real(is_over))
    return where(y == 0, x / y, math.copysign(quotient, x / y))
