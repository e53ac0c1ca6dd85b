"""NumPy's elementwise mathematics, and the composites that its derivatives need."""

from __future__ import annotations

import math
from types import ModuleType

import numpy as np

from gradsmith.symbolic.ir.op import FIRST
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.elementwise import (
    Elementwise,
    Expr,
    square,
    to_common,
    to_real_part,
    ufunc_op,
)
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.tensor import Tensor


def _truncated(s: ModuleType, x: Expr) -> Expr:
    return s.sign(x) * s.floor(s.Abs(x))


def _nearest(s: ModuleType, x: Expr) -> Expr:
    """The nearest integer, the even one at a tie."""
    half = s.Rational(1, 2)
    is_tie = s.Eq(x - s.floor(x), half)
    return s.Piecewise((2 * s.floor(x / 2 + half), is_tie), (s.floor(x + half), True))


exp = ufunc_op("numpy.exp", lambda s, x: s.exp(x), cost="exp")
exp2 = ufunc_op("numpy.exp2", lambda s, x: 2**x, cost="cosh")
expm1 = ufunc_op("numpy.expm1", lambda s, x: s.exp(x) - 1, cost="log1p")
log = ufunc_op("numpy.log", lambda s, x: s.log(x), cost="log")
log2 = ufunc_op("numpy.log2", lambda s, x: s.log(x, 2), cost="cosh")
log10 = ufunc_op("numpy.log10", lambda s, x: s.log(x, 10), cost="cosh")
log1p = ufunc_op("numpy.log1p", lambda s, x: s.log(1 + x), cost="log1p")
logaddexp = ufunc_op(
    "numpy.logaddexp", lambda s, x, y: s.log(s.exp(x) + s.exp(y)), cost="logaddexp"
)
logaddexp2 = ufunc_op("numpy.logaddexp2", lambda s, x, y: s.log(2**x + 2**y, 2), cost="logaddexp")

sqrt = ufunc_op("numpy.sqrt", lambda s, x: s.sqrt(x), cost="sqrt")
cbrt = ufunc_op(
    "numpy.cbrt",
    lambda s, x: s.Piecewise((-s.cbrt(-x), x < 0), (s.cbrt(x), True)),
    cost="logaddexp",
)
reciprocal = ufunc_op("numpy.reciprocal", lambda s, x: 1 / x, cost="reciprocal")
hypot = ufunc_op("numpy.hypot", lambda s, x, y: s.sqrt(x**2 + y**2), cost="cosh")
power = Elementwise("power", "numpy.power", lambda s, x, y: x**y, cost="power")
constant_power = Elementwise(
    "constant_power", None, lambda s, x, exponent: x ** s.Rational(exponent), resolve=to_common
)

sin = ufunc_op("numpy.sin", lambda s, x: s.sin(x), cost="sin")
cos = ufunc_op("numpy.cos", lambda s, x: s.cos(x), cost="sin")
tan = ufunc_op("numpy.tan", lambda s, x: s.tan(x), cost="cosh")
arcsin = ufunc_op("numpy.arcsin", lambda s, x: s.asin(x), cost="cosh")
arccos = ufunc_op("numpy.arccos", lambda s, x: s.acos(x), cost="cosh")
arctan = ufunc_op("numpy.arctan", lambda s, x: s.atan(x), cost="cosh")
arctan2 = ufunc_op("numpy.arctan2", lambda s, y, x: s.atan2(y, x), cost="logaddexp")
sinh = ufunc_op("numpy.sinh", lambda s, x: s.sinh(x), cost="cosh")
cosh = ufunc_op("numpy.cosh", lambda s, x: s.cosh(x), cost="cosh")
tanh = ufunc_op("numpy.tanh", lambda s, x: s.tanh(x), cost="tanh")
arcsinh = ufunc_op("numpy.arcsinh", lambda s, x: s.asinh(x), cost="logaddexp")
arccosh = ufunc_op("numpy.arccosh", lambda s, x: s.acosh(x), cost="logaddexp")
arctanh = ufunc_op("numpy.arctanh", lambda s, x: s.atanh(x), cost="logaddexp")
deg2rad = ufunc_op("numpy.deg2rad", lambda s, x: x * s.pi / 180, cost="memory")
rad2deg = ufunc_op("numpy.rad2deg", lambda s, x: x * 180 / s.pi, cost="memory")

absolute = ufunc_op("numpy.absolute", lambda s, x: s.Abs(x), cost="memory")
sign = ufunc_op("numpy.sign", lambda s, x: s.sign(x), cost="sign")
copysign = ufunc_op(
    "numpy.copysign", lambda s, x, y: s.Piecewise((-s.Abs(x), y < 0), (s.Abs(x), True)), cost="sign"
)
heaviside = ufunc_op(
    "numpy.heaviside", lambda s, x, y: s.Piecewise((0, x < 0), (1, x > 0), (y, True)), cost="cosh"
)
fmax = ufunc_op("numpy.fmax", lambda s, x, y: s.Max(x, y), cost="maximum")
fmin = ufunc_op("numpy.fmin", lambda s, x, y: s.Min(x, y), cost="maximum")
floor = ufunc_op("numpy.floor", lambda s, x: s.floor(x), cost="memory")
ceil = ufunc_op("numpy.ceil", lambda s, x: s.ceiling(x), cost="memory")
trunc = ufunc_op("numpy.trunc", _truncated, cost="memory")
rint = ufunc_op("numpy.rint", _nearest, cost="memory")
remainder = ufunc_op("numpy.remainder", lambda s, x, y: x - y * s.floor(x / y), cost="cosh")
fmod = ufunc_op("numpy.fmod", lambda s, x, y: x - y * _truncated(s, x / y), cost="cosh")
ldexp = ufunc_op("numpy.ldexp", lambda s, x, n: x * 2**n, cost="cosh")
nextafter = ufunc_op("numpy.nextafter")
spacing = ufunc_op("numpy.spacing", differentiable=False)

# These give integers or booleans, so no gradient passes them.
isnan = ufunc_op("numpy.isnan")
isinf = ufunc_op("numpy.isinf")
isfinite = ufunc_op("numpy.isfinite")
signbit = ufunc_op("numpy.signbit")
logical_xor = ufunc_op("numpy.logical_xor", lambda s, x, y: s.Xor(x, y))
bitwise_and = ufunc_op("numpy.bitwise_and", cost="memory")
bitwise_or = ufunc_op("numpy.bitwise_or", cost="memory")
bitwise_xor = ufunc_op("numpy.bitwise_xor", cost="memory")
bitwise_count = ufunc_op("numpy.bitwise_count", cost="memory")
invert = ufunc_op("numpy.invert", cost="memory")
left_shift = ufunc_op("numpy.left_shift", cost="memory")
right_shift = ufunc_op("numpy.right_shift", cost="memory")
gcd = ufunc_op("numpy.gcd")
lcm = ufunc_op("numpy.lcm")


def modf_fraction(x: Array) -> Array:
    return np.modf(x)[0]


def _fraction(x: Tensor) -> Tensor:
    finite = np.where(np.isinf(x), 0, x)
    return np.copysign(finite - np.trunc(finite), x)


def _rounded(x: Tensor, decimals: int) -> Tensor:
    scale = math.prod([10.0] * abs(decimals))  # as NumPy forms it
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale


def frexp_exponent(x: Array) -> Array:
    return np.frexp(x)[1]


def complex_from_parts(real: Array, imag: Array) -> Array:
    result = np.array(real, np.result_type(real, 1j))
    result.imag = imag  # real + 1j * imag would make NaN of an infinite part
    return result[()]


fraction = Elementwise(
    "fraction", modf_fraction, lambda s, x: x - _truncated(s, x), cost="cosh", expansion=_fraction
)
binary_exponent = Elementwise(
    "binary_exponent",
    frexp_exponent,
    resolve=lambda x: (np.dtype(x), np.dtype(np.intc)),
    cost="cosh",
)
round_ = Elementwise(
    "round",
    "numpy.round",
    lambda s, x, decimals: _nearest(s, x * s.Integer(10) ** decimals) / s.Integer(10) ** decimals,
    resolve=to_common,
    cost="where",
    expansion=_rounded,
)
imag = Elementwise(
    "imag", "numpy.imag", lambda s, z: s.im(z), resolve=to_real_part, linear_in=FIRST
)
complex_ = Elementwise(
    "complex",
    complex_from_parts,
    lambda s, x, y: x + s.I * y,
    resolve=lambda x, y: (*to_common(x, y)[:2], to_common(x, y, complex)[-1]),
    cost="where",
)


def _sinc_derivative(s: ModuleType, x: Expr, order: int) -> Expr:
    """Close to 0 the closed form cancels, even with hundreds of digits, so a series stands in."""
    u = s.Dummy("u")
    series = sum((-((s.pi * u) ** 2)) ** k / s.factorial(2 * k + 1) for k in range(order // 2 + 4))
    near, far = (s.diff(f, u, order).subs(u, x) for f in (series, s.sin(s.pi * u) / (s.pi * u)))
    return s.Piecewise((near, s.Abs(x) < s.Rational(1, 10**12)), (far, True))


sinc = Elementwise("sinc", "numpy.sinc", lambda s, x: s.sinc(s.pi * x), cost="logaddexp")
sinc_derivative = Elementwise("sinc_derivative", None, _sinc_derivative)

# Computed without cancellation near 1, and differentiated without it near 0.
one_minus_square = Elementwise("one_minus_square", None, lambda s, x: 1 - x**2)
# The difference of two log weights, taken as 0 where both weights are zero.
log_odds = Elementwise("log_odds", None, lambda s, x, y: x - y)
# The part of the gradient of maximum(x, y) that goes to x; NaN where either is NaN.
share_of_larger = Elementwise(
    "share_of_larger",
    None,
    lambda s, x, y: s.Piecewise((1, x > y), (0, x < y), (s.Rational(1, 2), True)),
)


def is_complex(x: Tensor) -> bool:
    return x.dtype.kind == "c"


def raised(x: Tensor, exponent: float) -> Tensor:
    """`x` to a finite constant power, in its own dtype; `x` itself for the power 1."""
    if exponent == 1:
        return x
    if exponent == 2:
        return square(x)
    if exponent in (0.5, -1) and x.dtype.kind in "fc":
        return sqrt(x) if exponent == 0.5 else reciprocal(x)
    return constant_power(x, exponent=int(exponent) if exponent % 1 == 0 else exponent)


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    """1 where `condition` holds and 0 elsewhere, in the dtype of `like`."""
    return cast_to(condition, like.dtype)
