"""The elementary functions: powers, roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Pair, algebra, decomposition, vjp_rule
from gradsmith.rewrite.rules.arithmetic import masked_by_first
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import sigmoid
from gradsmith.symbolic.ops.shape import zero_cotangent
from gradsmith.symbolic.ops.ufuncs import constant_power, raised
from gradsmith.symbolic.tracer.tensor import Tensor

# Each product adds a rounding error, which later squares double.
_LARGEST_PRODUCT = 16


def _powers(*exponents: float) -> list[Example]:
    return [Example(lambda x, p=p: constant_power(x, exponent=p), "i") for p in exponents]


@vjp_rule(uf.sqrt)
def sqrt_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return 0.5 * g / out


@vjp_rule(uf.cbrt)
def cbrt_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / (3 * out**2)


@vjp_rule(uf.reciprocal)
def reciprocal_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * out * out  # out**2 would leave the range before the result does


@vjp_rule(uf.hypot)
def hypot_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    length = ew.where(out == 0, np.inf, out)  # a norm has gradient 0 at 0
    return g * (x / length), g * (y / length)


@vjp_rule(uf.power)
def power_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    """x**0 is constant in x, and 0**y in y, although the formulas give 0 * inf there."""
    lower = uf.power(ew.where((x == 0) & (y == 0), 1, x), y - 1)
    logarithm = uf.log(ew.where(x == 0, 1, x))
    return g * masked_by_first(y, lower), g * masked_by_first(out, logarithm)


@tried_on_each(_powers(0, 3, -2, 1.5, -0.25))
@vjp_rule(constant_power)
def constant_power_vjp(g: Tensor, out: Tensor, x: Tensor, *, exponent: float) -> Tensor:
    if exponent < 0:  # the next power would overflow before the result does
        return exponent * g * out * uf.reciprocal(x)
    return exponent * g * raised(x, exponent - 1) if exponent else zero_cotangent(x._type)


@tried_on_each(_powers(0, 3, -2, 1.5))
@decomposition(constant_power)
def constant_power_is_power(x: Tensor, *, exponent: float) -> Tensor:
    return uf.power(x, exponent)


def _small_exponent(match: Match, x: Tensor, step: float) -> int | None:
    """The exponent in units of `step`, if it is a small whole number of them."""
    count = match.root.attrs.exponent / step
    is_small = count % 1 == 0 and 0 < abs(count) <= _LARGEST_PRODUCT
    return int(count) if is_small and x.dtype.kind != "c" and x.dtype != np.float16 else None


@tried_on_each(_powers(3, 6, 7, -2, -7))
@algebra("constant_power(x)", reorders=True)
def power_by_squaring(match: Match, x: Tensor) -> Maybe:
    n = _small_exponent(match, x, 1)
    if n is None:
        return None
    base, n = (x, n) if n > 0 else (uf.reciprocal(x), -n)
    result = base
    for bit in f"{n:b}"[1:]:
        result = result**2 * base if bit == "1" else result**2
    return result


@tried_on_each(_powers(1.5, -0.5, -2.5))
@algebra("constant_power(x)", reorders=True)
def half_power_is_power_of_root(match: Match, x: Tensor) -> Maybe:
    n = _small_exponent(match, x, 0.5)
    if n is None or n % 2 == 0:
        return None
    # Unlike a root, these powers treat -inf as inf and -0.0 as 0.0.
    return raised(abs(uf.sqrt(ew.where(x == -np.inf, np.inf, x))), n)


# ---- exponentials, logarithms and the trigonometric functions


_LOG_2 = math.log(2)


@vjp_rule(uf.exp)
def exp_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * out


@vjp_rule(uf.exp2)
def exp2_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * _LOG_2 * out


@vjp_rule(uf.expm1)
def expm1_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.exp(x)  # out + 1 cancels for negative x


@vjp_rule(uf.log)
def log_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / x


@vjp_rule(uf.log2)
def log2_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / _LOG_2 / x


@vjp_rule(uf.log10)
def log10_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / math.log(10) / x


@vjp_rule(uf.log1p)
def log1p_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / (1 + x)


@vjp_rule(uf.logaddexp)
def logaddexp_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    odds = uf.log_odds(x, y)  # exp(x - out) loses the digits that a large x takes from out
    return g * sigmoid(odds), g * sigmoid(-odds)


@vjp_rule(uf.logaddexp2)
def logaddexp2_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    odds = _LOG_2 * uf.log_odds(x, y)
    return g * sigmoid(odds), g * sigmoid(-odds)


@vjp_rule(uf.log_odds)
def log_odds_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g, -g


@decomposition(uf.log_odds, keeps_derivatives=False)
def log_odds_is_difference(x: Tensor, y: Tensor) -> Tensor:
    lowest = np.finfo(x.dtype).min
    return ew.maximum(x, lowest) - ew.maximum(y, lowest)


@vjp_rule(uf.sin)
def sin_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.cos(x)


@vjp_rule(uf.cos)
def cos_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g * uf.sin(x)


@vjp_rule(uf.tan)
def tan_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / uf.cos(x) ** 2 if uf.is_complex(x) else g * (1 + out**2)


@vjp_rule(uf.sinh)
def sinh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.cosh(x)


@vjp_rule(uf.cosh)
def cosh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.sinh(x)


@vjp_rule(uf.one_minus_square)
def one_minus_square_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -2 * g * x


@decomposition(uf.one_minus_square)
def one_minus_square_factors(x: Tensor) -> Tensor:
    return (1 - x) * (1 + x)


def _on_side_of(out: Tensor, function: Callable[[Tensor], Tensor], root: Tensor) -> Tensor:
    """A square root that equals `function(out)`, but is more accurate.

    On a branch cut its sign would hang on that of a zero, which the arithmetic does not keep.
    """
    if not uf.is_complex(root):
        return root
    return ew.where(ew.real(root / function(out)) < 0, -root, root)


@vjp_rule(uf.arcsin)
def arcsin_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / _on_side_of(out, uf.cos, uf.sqrt(uf.one_minus_square(x)))


@vjp_rule(uf.arccos)
def arccos_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g / _on_side_of(out, uf.sin, uf.sqrt(uf.one_minus_square(x)))


@vjp_rule(uf.arctanh)
def arctanh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / uf.one_minus_square(x)


@vjp_rule(uf.arctan)
def arctan_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    if uf.is_complex(x):
        return g / (1 + x**2)
    length = uf.hypot(x, 1)  # x**2 overflows
    return g / length / length


@vjp_rule(uf.arctan2)
def arctan2_vjp(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> Pair:
    length = uf.hypot(x, y)
    return g * (x / length) / length, -g * (y / length) / length


@vjp_rule(uf.arcsinh)
def arcsinh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / (
        _on_side_of(out, uf.cosh, uf.sqrt(1 + x**2)) if uf.is_complex(x) else uf.hypot(x, 1)
    )


@vjp_rule(uf.arccosh)
def arccosh_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g / _on_side_of(out, uf.sinh, uf.sqrt(x - 1) * uf.sqrt(x + 1))


@vjp_rule(uf.deg2rad)
def deg2rad_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return uf.deg2rad(g)


@vjp_rule(uf.rad2deg)
def rad2deg_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return uf.rad2deg(g)


_SINC_ORDERS = [Example(lambda x, n=n: uf.sinc_derivative(x, order=n), "i") for n in (1, 2, 5)]


@vjp_rule(uf.sinc)
def sinc_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g * uf.sinc_derivative(x, order=1)


@tried_on_each(_SINC_ORDERS)
@vjp_rule(uf.sinc_derivative)
def sinc_derivative_vjp(g: Tensor, out: Tensor, x: Tensor, *, order: int) -> Tensor:
    return g * uf.sinc_derivative(x, order=order + 1)


@tried_on_each(_SINC_ORDERS)
@decomposition(uf.sinc_derivative)
def sinc_derivative_by_series_or_recurrence(x: Tensor, *, order: int) -> Tensor:
    """The recurrence for derivatives of sin(u) / u cancels near 0, where the series is short."""
    angle, radius = math.pi * x, max(1, order / 2)
    is_near = abs(angle) < radius
    near, far = ew.where(is_near, angle, 0), ew.where(is_near, radius, angle)

    negligible = float(np.finfo(x.dtype).eps) / 4
    degrees = itertools.count(order % 2, 2)
    needed = itertools.takewhile(lambda n: radius**n / math.factorial(n) > negligible, degrees)
    series: Tensor | float = 0.0
    for n in reversed(list(needed)):
        series = series * near**2 + (-1) ** ((n + order) // 2) / (n + order + 1) / math.factorial(n)

    waves = [uf.sin(far), uf.cos(far), -uf.sin(far), -uf.cos(far)]
    quotient = waves[0] / far
    for n in range(1, order + 1):
        quotient = (waves[n % 4] - n * quotient) / far
    return math.pi**order * ew.where(is_near, series * near if order % 2 else series, quotient)
