"""Powers and roots."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.rule import Example, Found, algebra, decomposition, vjp_rule
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.shape import zero_cotangent
from gradsmith.symbolic.ops.ufuncs import constant_power, raised
from gradsmith.symbolic.tracer.tensor import Tensor

Pair = tuple[Tensor, Tensor]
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
    return (
        g * ew.masked_multiply(y, lower, masks=(True, False)),
        g * ew.masked_multiply(out, logarithm, masks=(True, False)),
    )


@vjp_rule(constant_power, examples=_powers(0, 3, -2, 1.5, -0.25))
def constant_power_vjp(g: Tensor, out: Tensor, x: Tensor, *, exponent: float) -> Tensor:
    if exponent < 0:  # the next power would overflow before the result does
        return exponent * g * out * uf.reciprocal(x)
    return exponent * g * raised(x, exponent - 1) if exponent else zero_cotangent(x._type)


@decomposition(constant_power, examples=_powers(0, 3, -2, 1.5))
def constant_power_is_power(x: Tensor, *, exponent: float) -> Tensor:
    return uf.power(x, exponent)


def _small_exponent(found: Found, x: Tensor, step: float) -> int | None:
    """The exponent in units of `step`, if it is a small whole number of them."""
    count = found.root.attrs.exponent / step
    is_small = count % 1 == 0 and 0 < abs(count) <= _LARGEST_PRODUCT
    return int(count) if is_small and x.dtype.kind != "c" and x.dtype != np.float16 else None


@algebra(*_powers(3, 6, 7, -2, -7), reorders=True)
def power_by_squaring(found: Found, x: Tensor) -> Tensor | None:
    n = _small_exponent(found, x, 1)
    if n is None:
        return None
    base, n = (x, n) if n > 0 else (uf.reciprocal(x), -n)
    result = base
    for bit in f"{n:b}"[1:]:
        result = result**2 * base if bit == "1" else result**2
    return result


@algebra(*_powers(1.5, -0.5, -2.5), reorders=True)
def half_power_is_power_of_root(found: Found, x: Tensor) -> Tensor | None:
    n = _small_exponent(found, x, 0.5)
    if n is None or n % 2 == 0:
        return None
    # Unlike a root, these powers treat -inf as inf and -0.0 as 0.0.
    return raised(abs(uf.sqrt(ew.where(x == -np.inf, np.inf, x))), n)
