"""Elementwise ops on scalars, with plain operators.

Inside loops, float64 arithmetic runs on Python floats, which give the same results in less than
half the time but do not warn of overflow. Under `np.errstate` it stays on NumPy's scalars.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from gradsmith.backends.numpy.builder import Builder
from gradsmith.backends.numpy.steps import INT64, Value, is_weakable

ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_LOGIC = {
    "logical_and": "{} and {}",
    "bitwise_and": "{} and {}",
    "logical_or": "{} or {}",
    "bitwise_or": "{} or {}",
    "logical_not": "not {}",
    "invert": "not {}",
}
_MONOTONE = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
}
_BOOL = np.dtype(bool)


def uses_python_floats(b: Builder, dtype: np.dtype) -> bool:
    return b.in_loop and not b.in_errstate and dtype == np.float64


def _numpys(b: Builder, values: Sequence[Value]) -> list[Value]:
    """Operands of which one at least is NumPy's own, so that NumPy's arithmetic applies."""
    if not all(value.weak for value in values):
        return list(values)
    chosen = next((value for value in values if value.literal is None), values[0])
    return [b.strong(value) if value is chosen else value for value in values]


def _operands(b: Builder, values: Sequence[Value]) -> list[Value]:
    if uses_python_floats(b, values[0].dtype):
        return [b.plain(value) for value in values]
    return _numpys(b, values)


def _result(b: Builder, text: str, values: Sequence[Value], dtype: np.dtype | None = None) -> Value:
    weak = all(value.weak for value in values)
    return b.compute(text, values[0].dtype if dtype is None else dtype, weak=weak)


def hull(values: Sequence[Value]) -> tuple[int, int]:
    return min(value.bounds[0] for value in values), max(value.bounds[1] for value in values)


def select(b: Builder, condition: Value | str, x: Value, y: Value) -> Value:
    if isinstance(condition, Value) and condition.literal is not None:
        return x if condition.literal else y
    if not is_weakable(x.dtype):
        x, y = b.strong(x), b.strong(y)
    text = f"{x} if {condition} else {y}"
    return b.compute(text, x.dtype, weak=x.weak or y.weak, bounds=hull([x, y]))


def _settled(name: str, x: Value, y: Value) -> bool | None:
    """The outcome of an ordering test, where the bounds of two integers decide it."""
    if x.dtype != np.int64 or name in ("equal", "not_equal"):
        return None
    outcomes = {bool(getattr(np, name)(p, q)) for p in x.bounds for q in y.bounds}
    return outcomes.pop() if len(outcomes) == 1 else None


def extreme(b: Builder, name: str, x: Value, y: Value) -> Value:
    comparison, pick = ("greater_equal", max) if name == "maximum" else ("less_equal", min)
    if _settled(comparison, x, y):
        return x
    if _settled(comparison, y, x):
        return y
    if not is_weakable(x.dtype):
        x, y = b.strong(x), b.strong(y)
    test = f"{x} {COMPARISONS[comparison]} {y}"
    result = select(b, test if x.dtype.kind != "f" or x.finite else f"{test} or {x} != {x}", x, y)
    result.bounds = pick(x.bounds[0], y.bounds[0]), pick(x.bounds[1], y.bounds[1])
    return result


def _small_integer(b: Builder, name: str, values: Sequence[Value]) -> Value | None:
    """Python's own arithmetic on counters and sizes, where it cannot outgrow int64."""
    x, y = values[0], values[-1]
    if name == "negative":
        text, ends = f"-{x}", [-end for end in x.bounds]
    elif name == "remainder" and y.bounds[0] > 0:
        text, ends = f"{x} % {y}", [0, y.bounds[1] - 1]
    elif name in _MONOTONE and (name != "floor_divide" or y.bounds[0] > 0):
        text = f"{x} {ARITHMETIC.get(name, '//')} {y}"
        ends = [_MONOTONE[name](p, q) for p in x.bounds for q in y.bounds]
    else:
        return None
    if min(ends) < INT64[0] or max(ends) > INT64[1]:
        return None
    return b.compute(text, x.dtype, weak=True, bounds=(min(ends), max(ends)))


def _quotient(b: Builder, x: Value, y: Value) -> str:
    if y.literal or not (x.weak and y.weak):
        return f"{x} / {y}"
    return f"{x} / {y} if {y} else {b.np}.divide({x}, {y})"


def apply(b: Builder, name: str, values: Sequence[Value]) -> Value | None:
    """The named ufunc on scalars of one dtype; None if it has no better form than a call."""
    dtype = values[0].dtype
    if any(value.dtype != dtype for value in values):
        return None
    if dtype.kind == "b":
        form = _LOGIC.get(name)
        return b.compute(form.format(*values), dtype, weak=True) if form else None
    if name in COMPARISONS and dtype.kind != "c":
        x, y = values if is_weakable(dtype) else _numpys(b, values)
        if (outcome := _settled(name, x, y)) is not None:
            return b.literal(np.bool_(outcome))
        return _result(b, f"{x} {COMPARISONS[name]} {y}", [x, y], _BOOL)
    if name in ("maximum", "minimum") and dtype.kind != "c":
        return extreme(b, name, *values)
    is_counter = dtype == np.int64 and all(value.weak for value in values)
    if is_counter and (small := _small_integer(b, name, values)):
        return small
    if name in ("floor_divide", "remainder", "power") and dtype.kind != "c":
        x, y = _numpys(b, values)
        symbol = {"floor_divide": "//", "remainder": "%", "power": "**"}[name]
        return b.compute(f"{x} {symbol} {y}", dtype)
    if name in ARITHMETIC and (name != "divide" or dtype.kind in "fc"):
        x, y = _operands(b, values)
        text = _quotient(b, x, y) if name == "divide" else f"{x} {ARITHMETIC[name]} {y}"
        return _result(b, text, [x, y])
    if name in ("negative", "square", "absolute") and dtype.kind in "fi":
        (x,) = _operands(b, values)
        forms = {"negative": f"-{x}", "square": f"{x} * {x}"}
        return _result(b, forms.get(name) or f"{b.module.builtin('abs')}({x})", [x])
    if name == "sqrt" and uses_python_floats(b, dtype):
        x = b.plain(values[0])
        return _result(
            b, f"{b.module.library('math')}.sqrt({x}) if {x} >= 0.0 else {b.np}.sqrt({x})", [x]
        )
    return None


def masked(b: Builder, name: str, values: Sequence[Value], masks: Sequence[bool]) -> Value:
    """A product or quotient that is zero wherever a masked operand is."""
    x, y = _operands(b, values)
    text = f"{x} * {y}" if name == "multiply" else f"({_quotient(b, x, y)})"
    test = " and ".join(str(value) for value, mask in zip((x, y), masks, strict=True) if mask)
    zero = b.literal(x.dtype.type(0))
    zero = zero if x.weak and y.weak else b.strong(zero)
    return _result(b, f"{text} if {test} else {zero}", [x, y])


def cast(b: Builder, x: Value, dtype: np.dtype) -> Value:
    finite = x.dtype.kind in "biu" and dtype.itemsize > 2
    if dtype.kind == "b":
        return b.compute(f"{x} != 0", dtype, weak=True)
    if x.dtype.kind == "b" and dtype == np.int64:
        return b.compute(f"1 if {x} else 0", dtype, weak=True, bounds=(0, 1))
    if not np.can_cast(x.dtype, dtype):
        return b.compute(f"{b.strong(x)}.astype({b.module.dtype(dtype)})", dtype, finite=finite)
    weak = uses_python_floats(b, dtype)
    convert = b.module.builtin("float") if weak else b.module.dtype(dtype)
    source = x if is_weakable(x.dtype) else b.strong(x)
    return b.compute(f"{convert}({source})", dtype, weak=weak, finite=finite)
