"""True values and slopes, from the ops' formulas in mpmath."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np
import sympy

from gradsmith.rewrite.verify.trials import Values
from gradsmith.symbolic.graph import topological_order
from gradsmith.symbolic.leaves import constant
from gradsmith.symbolic.node import Node
from gradsmith.symbolic.ops.elementwise import Elementwise

_DIGITS = 1000  # enough for a formula to cancel the fifth power of 1e-170
_FAILURES = (ArithmeticError, ValueError, TypeError, mpmath.libmp.NoConvergence)
# Ops whose kernels only add, multiply, compare and move numbers, so they work on objects.
_GENERIC = (
    "sum prod max min broadcast reshape transpose index concatenate diagonal contract identity "
    "require_shape stop_gradient"
).split()


def symbol_for(node: Node, name: str) -> Any:
    return sympy.Symbol(name) if node.type.dtype.kind == "b" else sympy.Symbol(name, real=True)


def has_formula(node: Node) -> bool:
    """Whether `node` is an elementwise op on real numbers whose mathematics is known."""
    real = all(x.type.dtype.kind != "c" for x in (node, *node.operands) if hasattr(x.type, "dtype"))
    return isinstance(node.op, Elementwise) and node.op.formula is not None and real


@functools.lru_cache(maxsize=512)
def _compiled(op: Any, attrs: Any, symbols: tuple[Any, ...]) -> Callable[..., Any]:
    formula = sympy.sympify(op.formula(sympy, *symbols, **dict(attrs)))
    function = sympy.lambdify(symbols, formula, "mpmath")
    functions = formula.atoms(sympy.Function)
    is_tame = all(isinstance(f, sympy.log | sympy.Piecewise | sympy.Abs) for f in functions)

    def value(*numbers: Any) -> Any:
        # The exponential of a number with an astronomic exponent would never finish.
        if not is_tame and any(mpmath.isfinite(x) and mpmath.mag(x) > 2000 for x in numbers):
            return mpmath.nan
        try:
            try:
                result = function(*numbers)
            except NameError:  # a function that SymPy can evaluate and mpmath cannot
                exact = dict(zip(symbols, map(sympy.sympify, numbers), strict=True))
                result = formula.xreplace(exact).evalf(mpmath.mp.dps)
            result = result if isinstance(result, bool) else mpmath.mpmathify(result)
        except _FAILURES:
            return mpmath.nan
        return mpmath.nan if result.imag else result if isinstance(result, bool) else result.real

    return value


def formula_of(node: Node) -> Callable[..., Any]:
    """The op of `node` on mpmath's numbers; NaN where it is undefined or not real."""
    symbols = tuple(symbol_for(x, f"x{i}") for i, x in enumerate(node.operands))
    return _compiled(node.op, node.attrs, symbols)


def _exact(value: Any) -> Any:
    return bool(value) if isinstance(value, bool | np.bool_) else mpmath.mpf(float(value))


def true_value(root: Node, values: Values, nudge: Any = 0) -> Any:
    """The value of `root` without rounding or overflow on the way; None if it cannot be had.

    `nudge` is a relative change to make in the inputs, or about that.
    """
    exact = np.vectorize(_exact, otypes=[object])
    known: dict[Node, Any] = {}
    with mpmath.workdps(_DIGITS):
        for node in topological_order([root]):
            if not hasattr(node.type, "dtype") or node.type.dtype.kind == "c":
                return None
            operands = [known[x] for x in node.operands]
            if node in values or node.op is constant:
                given = values[node] if node in values else node.attrs.value.array
                result = np.broadcast_to(exact(given), node.type.shape)
                if node in values and node.type.dtype.kind == "f":
                    result = result * (1 + float(nudge) / mpmath.e)
            elif has_formula(node):
                result = np.vectorize(formula_of(node), otypes=[object])(*operands)
            elif node.op.name == "cast" and node.type.dtype.kind == "f":
                result = operands[0]
            elif node.op.name in _GENERIC and node.op.function is not None:
                try:
                    result = node.op.function(*operands, **dict(node.attrs))
                except _FAILURES:
                    return None
            else:
                return None
            known[node] = np.asarray(result, object)
        return np.vectorize(float, otypes=[float])(known[root])


def one_sided_slopes(
    function: Callable[..., Any], point: Sequence[Any], position: int, digits: int
) -> list[float]:
    """The slopes to the left and right, by differences; NaN where one does not settle."""
    size = abs(float(point[position]))
    with mpmath.workdps(digits + int(math.log10(max(size, 1)))):
        numbers = [_exact(x) for x in point]
        step = mpmath.mpf(10) ** -(digits * 2 // 5) * min(size or 1, 1)
        centre = function(*numbers)

        def slope(h: Any) -> float:
            moved = [x + h if i == position else x for i, x in enumerate(numbers)]
            return float((function(*moved) - centre) / h)

        left, right = slope(-step), slope(step)
        if math.isclose(left, right, rel_tol=1e-13):
            return [right, right]
        return [
            coarse if math.isclose(coarse, slope(h / 1024), rel_tol=1e-13) else math.nan
            for coarse, h in ((left, -step), (right, step))
        ]


def rounded_value(function: Callable[..., Any], point: Sequence[Any], digits: int) -> float:
    with mpmath.workdps(digits):
        return float(function(*map(_exact, point)))
