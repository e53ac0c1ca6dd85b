"""How each elementwise op is written for one number, and roughly what it costs."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Formula(NamedTuple):
    """Operands are {0}, {1}, ...; the `NUMBERS` take their type; other fields name helpers."""

    text: str
    cycles: float = 0.5  # for one vector
    alone: str | None = None  # outside loops, where the C library is quicker to compile


NUMBERS = {"zero": 0, "half": 0.5, "one": 1}
_LIBRARY = 120.0  # a call for each number of a vector
_VECTOR_CYCLES = {"exp": 14, "expm1": 15, "log": 20, "log1p": 26, "tanh": 18, "sin": 40, "cos": 40}
_VECTOR_CYCLES |= {
    "log2": 36,
    "log10": 36,
    "sinh": 22,
    "cosh": 20,
    "arctan": 18,
    "erf": 50,
    "erfc": 50,
}
_IN_MATH = {"arctan": "atan"}
_FROM_MATH = {
    "tan": "tan",
    "arcsin": "asin",
    "arccos": "acos",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
}
_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}


def _ufuncs(operands: int, cycles: float, *names: str) -> dict[str, Formula]:
    fields = ", ".join(f"{{{position}}}" for position in range(operands))
    return {name: Formula(f"{{np}}.{name}({fields})", cycles) for name in names}


_ANY = {
    **{name: Formula(f"{{0}} {sign} {{1}}") for name, sign in _COMPARISONS.items()},
    "where": Formula("{where}({0}, {1}, {2})"),
    "conjugate": Formula("{0}", 0),
    "real": Formula("{0}", 0),
}
_NUMBERS = {
    **_ANY,
    "add": Formula("{0} + {1}"),
    "accumulate": Formula("{0} + {1}"),
    "subtract": Formula("{0} - {1}"),
    "multiply": Formula("{0} * {1}"),
    "negative": Formula("-{0}"),
    "square": Formula("{0} * {0}"),
    "absolute": Formula("{abs}({0})"),
    "logical_not": Formula("{0} == {zero}"),
    "logical_and": Formula("({0} != {zero}) & ({1} != {zero})"),
    "logical_or": Formula("({0} != {zero}) | ({1} != {zero})"),
}
_BITS = {
    "bitwise_and": Formula("{0} & {1}"),
    "bitwise_or": Formula("{0} | {1}"),
    "bitwise_xor": Formula("{0} ^ {1}"),
}
_INTEGERS = {
    **_NUMBERS,
    **_BITS,
    "invert": Formula("~{0}"),
    "sign": Formula("{where}({0} < {zero}, -1, {where}({0} > {zero}, 1, 0))"),
    # The processor traps on the least integer over -1.
    "floor_divide": Formula(
        "{where}({1} == -1, -{0}, {np}.floor_divide({0}, {where}({1} == -1, {one}, {1})))", 40
    ),
    "remainder": Formula("{np}.remainder({0}, {where}({1} == -1, {one}, {1}))", 40),
    "maximum": Formula("{where}({0} > {1}, {0}, {1})"),
    "minimum": Formula("{where}({0} < {1}, {0}, {1})"),
    "left_shift": Formula("{where}(({1} >= 0) & ({1} < 64), {0} << {1}, {zero} << {zero})"),
    "right_shift": Formula("{where}(({1} >= 0) & ({1} < 64), {0} >> {1}, {0} >> 63 >> 1)"),
}
_BOOLEANS = {
    **_ANY,
    **_BITS,
    **dict.fromkeys(["logical_and", "multiply", "minimum"], _BITS["bitwise_and"]),
    **dict.fromkeys(["logical_or", "add", "maximum"], _BITS["bitwise_or"]),
    **dict.fromkeys(["logical_not", "invert"], Formula("not {0}")),
    "logical_xor": _BITS["bitwise_xor"],
}
_FLOATS = {
    **_NUMBERS,
    **{
        name: Formula(f"{{{name}}}({{0}})", cycles, f"{{math}}.{_IN_MATH.get(name, name)}({{0}})")
        for name, cycles in _VECTOR_CYCLES.items()
    },
    **{name: Formula(f"{{math}}.{c}({{0}})", _LIBRARY) for name, c in _FROM_MATH.items()},
    **_ufuncs(1, 1, "floor", "ceil", "trunc", "deg2rad", "rad2deg", "signbit"),
    **_ufuncs(1, _LIBRARY, "exp2"),
    **_ufuncs(2, _LIBRARY, "hypot", "arctan2", "fmod", "logaddexp2"),
    "power": Formula("{power}({0}, {1})", 56, "{np}.power({0}, {1})"),
    "logaddexp": Formula(
        "{maximum}({0}, {1}) + {log1p}({exp}({where}({0} == {1}, {zero}, -{abs}({0} - {1}))))",
        44,
        "{np}.logaddexp({0}, {1})",
    ),
    "divide": Formula("{0} / {1}", 4),
    "remainder": Formula("{np}.remainder({0}, {1})", _LIBRARY),
    "floor_divide": Formula("{floor_divide}({0}, {1})", _LIBRARY),
    "reciprocal": Formula("{one} / {0}", 4),
    "sqrt": Formula("{math}.sqrt({0})", 8),
    "rint": Formula("{rint}({0})"),
    "copysign": Formula("{math}.copysign({0}, {1})"),
    "maximum": Formula("{maximum}({0}, {1})", 2),
    "minimum": Formula("{minimum}({0}, {1})", 2),
    "fmax": Formula("{where}(({0} >= {1}) | ({1} != {1}), {0}, {1})", 2),
    "fmin": Formula("{where}(({0} <= {1}) | ({1} != {1}), {0}, {1})", 2),
    "sign": Formula("{where}({0} > {zero}, {one}, {where}({0} < {zero}, -{one}, {abs}({0})))", 2),
    "heaviside": Formula(
        "{where}({0} == {zero}, {1}, {where}({0} > {zero}, {one}, {maximum}({0}, {zero})))", 3
    ),
    "ndtr": Formula("{half} * {erfc}({type}({0})(-(0.5**0.5)) * {0})", 52),
    "xlogy": Formula("{where}(({0} == {zero}) & ({1} == {1}), {zero}, {0} * {log}({1}))", 22),
    "xlog1py": Formula("{where}(({0} == {zero}) & ({1} == {1}), {zero}, {0} * {log1p}({1}))", 28),
    "isnan": Formula("{0} != {0}"),
    "isinf": Formula("{abs}({0}) == {math}.inf"),
    "isfinite": Formula("{abs}({0}) < {math}.inf"),
    "masked_multiply": Formula("{where}({0} == {zero}, {zero}, {0} * {1})", 1.2),
    "both_masked_multiply": Formula(
        "{where}(({0} == {zero}) | ({1} == {zero}), {zero}, {0} * {1})", 2
    ),
    "masked_divide": Formula("{where}({0} == {zero}, {zero}, {0} / {1})", 4.5),
}
_BY_KIND = {"b": _BOOLEANS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS}


def is_native_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype.char in "fd"


def formula_for(name: str, operands: list[np.dtype[Any]], result: np.dtype[Any]) -> Formula | None:
    """None where kernels cannot compute the op on these dtypes."""
    dtype = operands[-1]
    if name == "cast":
        return _cast(dtype, result)
    if len(set(operands[name == "where" :])) > 1:
        return None
    return _BY_KIND[dtype.kind].get(name)


def _cast(source: np.dtype[Any], result: np.dtype[Any]) -> Formula | None:
    if result.kind == "b":
        return Formula("{0} != {zero}")
    if source.kind != "f" or result.kind == "f":
        return Formula(f"{{np}}.{result.name}({{0}})")
    if result == np.uint64:
        return None
    # To LLVM a conversion out of range is undefined, and might void a bounds check.
    return Formula("{where}({abs}({0}) < 2.0**63, {np}.int64({0}), -(2**63 - 1) - 1)", 6)
