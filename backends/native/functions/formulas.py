"""How each elementwise op is computed for one number, and roughly what it costs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.backends.native.functions import derived_math, vector_math
from gradsmith.backends.native.functions.primitives import bits_of, copysign, external, rint
from gradsmith.backends.native.ir import INT, DType, Expr, apply, as_expr, cast, where
from gradsmith.backends.native.runtime.linking import external_address
from gradsmith.symbolic.ir.op import BUILT_IN_OPS


class Formula(NamedTuple):
    expand: Callable[..., Expr] | None = None  # in terms of other ops; None if it is an instruction
    cycles: float = 0.5  # for one vector
    alone: Callable[..., Expr] | None = None  # of a long formula: a library's, for outside nests


_INSTRUCTION = Formula()
_SAME = Formula(lambda x: x, 0)
_LIBRARY = 120.0  # cycles for a call for each number of a vector


def _library(symbol: str) -> Callable[..., Expr]:
    return functools.partial(external, symbol)


def _is_nan(x: Expr) -> Expr:
    return x.differs(x)


def _is_true(x: Expr) -> Expr:
    return x.differs(0)


def _like(x: Expr, number: float) -> Expr:
    return as_expr(number, x.dtype)


def _integer_parts(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """NumPy's quotient and remainder. Processors trap on 0, and on the least integer over -1."""
    is_zero = y.equals(0)
    if x.dtype.kind == "u":
        quotient = apply("quotient", x, where(is_zero, 1, y))
        return where(is_zero, 0, quotient), where(is_zero, 0, x - quotient * y)
    quotient = where(y.equals(-1), -x, apply("quotient", x, where(is_zero | y.equals(-1), 1, y)))
    rest = x - quotient * y
    is_over = rest.differs(0) & (rest < 0).differs(y < 0)
    quotient, rest = where(is_over, quotient - 1, quotient), where(is_over, rest + y, rest)
    return where(is_zero, 0, quotient), where(is_zero, 0, rest)


def _float_parts(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """NumPy's quotient and remainder, by which 1 // 0.1 is 9."""
    rest = external("fmod", x, y)
    is_over = rest.differs(0) & (rest < 0).differs(y < 0)
    quotient = copysign(rint((x - rest) / y - cast(is_over, x.dtype)), x / y)
    return where(y.equals(0), x / y, quotient), copysign(where(is_over, rest + y, rest), y)


def _shifted(x: Expr, places: Expr, op: str, beyond: Expr | int) -> Expr:
    return where((places >= 0) & (places < 8 * x.dtype.itemsize), apply(op, x, places), beyond)


def _log_of_sum(x: Expr, y: Expr, exp: str, scale: float) -> Expr:
    gap = where(x.equals(y), 0, -abs(x - y))
    return apply("maximum", x, y) + apply("log1p", apply(exp, gap)) * scale


def _zero_wins(x: Expr, y: Expr, log: str) -> Expr:
    return where(x.equals(0) & ~_is_nan(y), 0, x * apply(log, y))


_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_BITS = dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], _INSTRUCTION)
_ANY = {
    **dict.fromkeys([*_COMPARISONS, "where"], _INSTRUCTION),
    "conjugate": _SAME,
    "real": _SAME,
}
_NUMBERS = {
    **_ANY,
    **dict.fromkeys(["add", "subtract", "multiply"], _INSTRUCTION),
    "accumulate": Formula(operator.add),
    "square": Formula(lambda x: x * x),
    "logical_not": Formula(lambda x: x.equals(0)),
    "logical_and": Formula(lambda x, y: _is_true(x) & _is_true(y)),
    "logical_or": Formula(lambda x, y: _is_true(x) | _is_true(y)),
    "logical_xor": Formula(lambda x, y: _is_true(x).differs(_is_true(y))),
}
_INTEGERS = {
    **_NUMBERS,
    **_BITS,
    "negative": Formula(lambda x: 0 - x),
    "absolute": Formula(lambda x: where(x < 0, -x, x)),
    "invert": Formula(lambda x: apply("bitwise_xor", x, _like(x, ~x.dtype.type(0)))),
    "sign": Formula(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype)),
    "floor_divide": Formula(lambda x, y: _integer_parts(x, y)[0], 40),
    "remainder": Formula(lambda x, y: _integer_parts(x, y)[1], 40),
    "maximum": Formula(lambda x, y: where(x > y, x, y)),
    "minimum": Formula(lambda x, y: where(x < y, x, y)),
    "left_shift": Formula(lambda x, y: _shifted(x, y, "shift_left", 0)),
    "right_shift": Formula(lambda x, y: _shifted(x, y, "shift_right", -cast(x < 0, x.dtype))),
}
_BOOLEANS = {
    **_ANY,
    **_BITS,
    **dict.fromkeys(["logical_and", "multiply", "minimum"], Formula(operator.and_)),
    **dict.fromkeys(["logical_or", "add", "maximum"], Formula(operator.or_)),
    **dict.fromkeys(["logical_not", "invert"], Formula(lambda x: x.equals(False))),
    "logical_xor": Formula(Expr.differs),
}
_IN_VECTORS = {
    "exp": Formula(vector_math.exp, 14, _library("exp")),
    "expm1": Formula(vector_math.expm1, 15, _library("expm1")),
    "log": Formula(vector_math.log, 20, _library("log")),
    "log1p": Formula(vector_math.log1p, 26, _library("log1p")),
    "tanh": Formula(vector_math.tanh, 18, _library("tanh")),
    "sin": Formula(vector_math.sin, 20, _library("sin")),
    "cos": Formula(vector_math.cos, 20, _library("cos")),
    "log2": Formula(derived_math.log2, 36, _library("log2")),
    "log10": Formula(derived_math.log10, 36, _library("log10")),
    "sinh": Formula(derived_math.sinh, 22, _library("sinh")),
    "cosh": Formula(derived_math.cosh, 20, _library("cosh")),
    "arctan": Formula(derived_math.arctan, 18, _library("atan")),
    "erf": Formula(derived_math.erf, 50, _library("erf")),
    "erfc": Formula(derived_math.erfc, 50, _library("erfc")),
    "power": Formula(derived_math.power, 56, _library("pow")),
}
_FROM_C = {
    **{name: name for name in ("tan", "exp2", "cbrt", "hypot", "fmod")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan2", "sinh", "cosh", "tanh")},
}
_FLOATS = {
    **_NUMBERS,
    **_IN_VECTORS,
    **{name: Formula(_library(symbol), _LIBRARY) for name, symbol in _FROM_C.items()},
    **dict.fromkeys(["negative", "absolute", "copysign", "rint"], _INSTRUCTION),
    **dict.fromkeys(["floor", "ceil", "trunc"], Formula(cycles=1)),
    "divide": Formula(cycles=4),
    "sqrt": Formula(cycles=8),
    "reciprocal": Formula(lambda x: 1 / x, 4),
    "deg2rad": Formula(lambda x: x * (math.pi / 180)),
    "rad2deg": Formula(lambda x: x * (180 / math.pi)),
    "signbit": Formula(lambda x: bits_of(x) >= 1 << 8 * x.dtype.itemsize - 1),
    "logaddexp": Formula(lambda x, y: _log_of_sum(x, y, "exp", 1), 44),
    "logaddexp2": Formula(lambda x, y: _log_of_sum(x, y, "exp2", 1 / math.log(2)), _LIBRARY),
    "floor_divide": Formula(lambda x, y: _float_parts(x, y)[0], _LIBRARY),
    "remainder": Formula(lambda x, y: _float_parts(x, y)[1], _LIBRARY),
    "maximum": Formula(lambda x, y: where(_is_nan(x), x, where(x > y, x, y)), 1.5),
    "minimum": Formula(lambda x, y: where(_is_nan(x), x, where(x < y, x, y)), 1.5),
    "fmax": Formula(lambda x, y: where((x >= y) | _is_nan(y), x, y), 2),
    "fmin": Formula(lambda x, y: where((x <= y) | _is_nan(y), x, y), 2),
    "sign": Formula(lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))), 2),
    "heaviside": Formula(
        lambda x, y: where(x.equals(0), y, where(x > 0, 1, where(x < 0, 0, x))), 3
    ),
    "sinc": Formula(lambda x: where(x.equals(0), 1, apply("sin", x * math.pi) / (x * math.pi)), 26),
    "ndtr": Formula(lambda x: 0.5 * apply("erfc", -(0.5**0.5) * x), 52),
    "xlogy": Formula(lambda x, y: _zero_wins(x, y, "log"), 22),
    "xlog1py": Formula(lambda x, y: _zero_wins(x, y, "log1p"), 28),
    "isnan": Formula(_is_nan),
    "isinf": Formula(lambda x: abs(x).equals(math.inf)),
    "isfinite": Formula(lambda x: abs(x) < math.inf),
    "masked_multiply": Formula(lambda x, y: where(x.equals(0), 0, x * y), 1.2),
    "both_masked_multiply": Formula(lambda x, y: where(x.equals(0) | y.equals(0), 0, x * y), 2),
    "masked_divide": Formula(lambda x, y: where(x.equals(0), 0, x / y), 4.5),
}
_BY_KIND = {"b": _BOOLEANS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS}


def is_native_dtype(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype.char in "fd"


def formula_for(name: str, operands: Sequence[DType], result: DType) -> Formula | None:
    """None where kernels cannot compute the op on these dtypes."""
    dtype = operands[-1]
    if name == "cast":
        return _cast(dtype, result)
    if len(set(operands[name == "where" :])) > 1:
        return None
    return _BY_KIND[dtype.kind].get(name) or (_from_scipy(name) if dtype.kind == "f" else None)


@functools.cache
def _from_scipy(name: str) -> Formula | None:
    """A call for each number, if the op is a ufunc that SciPy also exports to Cython."""
    op = BUILT_IN_OPS.get(name)
    if op is None or not str(op.kernel).startswith("scipy.special."):
        return None
    symbol = str(op.kernel).replace(".special.", ".special.cython_special.")
    is_exported = isinstance(op.function, np.ufunc) and external_address(symbol)
    return Formula(_library(symbol), 4 * _LIBRARY) if is_exported else None


def _cast(source: DType, result: DType) -> Formula | None:
    if result.kind == "b":
        return Formula(_is_true)
    if source.kind != "f" or result.kind == "f":
        return Formula(lambda x: Expr("convert", result, (x,)))
    if result == np.uint64:
        return None

    def truncated(x: Expr) -> Expr:
        # To LLVM a conversion out of range is undefined, and might void a bounds check.
        return cast(where(abs(x) < 2.0**63, Expr("convert", INT, (x,)), -(2**63)), result)

    return Formula(truncated, 2)
