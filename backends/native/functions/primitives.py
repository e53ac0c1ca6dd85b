"""Operations of the processor that the graph has no op for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.backends.native.ir import FLOAT, Expr, Operand, apply, as_expr, cast


def fma(x: Operand, y: Operand, z: Operand) -> Expr:
    """`x * y + z`, always rounded once."""
    return apply("fma", x, y, z)


def muladd(x: Operand, y: Operand, z: Operand) -> Expr:
    """`x * y + z`, rounded once if the processor has that instruction."""
    return apply("muladd", x, y, z)


def rint(x: Expr) -> Expr:
    return apply("rint", x)


def copysign(x: Operand, y: Expr) -> Expr:
    return apply("copysign", x, y)


def external(symbol: str, *args: Expr) -> Expr:
    """A float64 function of C, of `scipy.special.cython_special` or, with `$`, of `support.ll`."""
    return cast(Expr("external", FLOAT, tuple(cast(x, FLOAT) for x in args), symbol), args[0].dtype)


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    """Like `where`, but `rare` is computed only if some lane needs it."""
    return Expr("rarely", usual.dtype, (condition, rare, usual))


def bits_of(x: Expr) -> Expr:
    return Expr("reinterpret", np.dtype(f"u{x.dtype.itemsize}"), (x,))


def from_bits(x: Expr) -> Expr:
    return Expr("reinterpret", np.dtype(f"f{x.dtype.itemsize}"), (x,))


def by_width(x: Expr, double: float, single: float) -> Expr:
    """One of two constants, in the type of `x`."""
    return as_expr(double if x.dtype == FLOAT else single, x.dtype)


def polynomial(x: Expr, double: Sequence[float], single: Sequence[float]) -> Expr:
    """Horner's rule, on the coefficients for the width of `x`; the highest power comes first."""
    first, *rest = double if x.dtype == FLOAT else single
    total = as_expr(first, x.dtype)
    for coefficient in rest:
        total = muladd(total, x, coefficient)
    return total


def _digits_and_bias(x: Expr) -> tuple[int, int]:
    return (52, 1023) if x.dtype == FLOAT else (23, 127)


def two_to(k: Expr) -> Expr:
    """2**k, for a float that holds a whole number in the range of normal exponents."""
    digits, bias = _digits_and_bias(k)
    return from_bits(apply("shift_left", bits_of(k + (2.0**digits + bias)), digits))


def exponent_and_rest(x: Expr) -> tuple[Expr, Expr]:
    """Floats k and m with x == m * 2**k and m in [0.7, 1.42), for a positive, normal x."""
    digits, bias = _digits_and_bias(x)
    gap = int((2 - 2**0.5) * 2**digits)  # from the bits of sqrt(1/2) to those of 1
    moved = bits_of(x) + gap
    field = apply("shift_right", moved, digits)
    shifted = from_bits(apply("bitwise_or", field, (bias + digits) << digits))
    rest = from_bits(apply("bitwise_and", moved, 2**digits - 1) + ((bias << digits) - gap))
    return shifted - (2.0**digits + bias), rest
