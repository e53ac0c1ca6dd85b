"""True values and slopes, from the ops' formulas in mpmath."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import mpmath
import numpy as np
import sympy

from gradsmith.rewrite.verify.trials import Values, opened
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops.elementwise import Elementwise

Real: TypeAlias = float | np.floating | np.integer | np.bool_
Symbols = tuple[sympy.Symbol, ...]
MpFunction = Callable[..., mpmath.mpf]

_FAILURES = (ArithmeticError, ValueError, TypeError, RecursionError, mpmath.libmp.NoConvergence)
# Beside the ops that give views, these have kernels that work on arrays of objects.
_GENERIC = ("sum", "prod", "max", "min", "contract", "concatenate")


def symbol_for(node: Node, name: str) -> sympy.Symbol:
    return sympy.Symbol(name) if node.type.dtype.kind == "b" else sympy.Symbol(name, real=True)


def has_formula(node: Node) -> bool:
    """Whether `node` is an elementwise op on real numbers whose mathematics is known."""
    real = all(x.type.dtype.kind != "c" for x in (node, *node.operands) if hasattr(x.type, "dtype"))
    return isinstance(node.op, Elementwise) and node.op.formula is not None and real


def _formula(node: Node) -> tuple[sympy.Expr, Symbols]:
    symbols = tuple(symbol_for(x, f"x{i}") for i, x in enumerate(node.operands))
    return _expression(node.op, node.attrs, symbols), symbols


@functools.lru_cache(maxsize=512)
def _expression(op: Any, attrs: Attrs, symbols: Symbols) -> sympy.Expr:
    return sympy.sympify(op.formula(sympy, *symbols, **dict(attrs)))


def is_elementary(node: Node) -> bool:
    """Whether the formula is quick to evaluate with many hundreds of digits."""
    return all(
        "special" not in str(type(f).__module__) for f in _formula(node)[0].atoms(sympy.Function)
    )


@functools.lru_cache(maxsize=512)
def _compiled(formula: sympy.Expr, symbols: Symbols) -> MpFunction:
    function = sympy.lambdify(symbols, formula, "mpmath")
    functions = formula.atoms(sympy.Function)
    is_tame = all(isinstance(f, sympy.log | sympy.Piecewise | sympy.Abs) for f in functions)

    def value(*numbers: mpmath.mpf) -> mpmath.mpf:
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


def formula_of(node: Node) -> MpFunction:
    """The op of `node` on mpmath's numbers; NaN where it is undefined or not real."""
    return _compiled(*_formula(node))


def derivative_of(node: Node, position: int) -> MpFunction:
    """SymPy's derivative of the formula, which may cancel, and is NaN where SymPy has none."""
    formula, symbols = _formula(node)
    slope = formula.diff(symbols[position])
    is_known = not slope.has(sympy.Derivative, sympy.DiracDelta, sympy.meijerg)
    return _compiled(slope if is_known else sympy.nan, symbols)


def _exact(value: Real) -> mpmath.mpf:
    return bool(value) if isinstance(value, bool | np.bool_) else mpmath.mpf(float(value))


def true_value(
    root: Node, values: Values, digits: int, nudge: Real = 0, only: np.ndarray | None = None
) -> Any:
    """The value of `root` with so many digits and no overflow; None if it cannot be had.

    `nudge` is about the relative change to make in the inputs. For an expression that works
    number by number, `only` marks the elements wanted, and the others are NaN.
    """
    exact = np.vectorize(_exact, otypes=[object])
    (root,) = opened([root], has_formula)
    known: dict[Node, Any] = {}
    with mpmath.workdps(digits):
        for node in topological_order([root]):
            if not hasattr(node.type, "dtype") or node.type.dtype.kind == "c":
                return None
            operands = [known[x] for x in node.operands]
            if node in values or node.op is constant:
                given = node.attrs.value.array if node.op is constant else values[node]
                result = np.broadcast_to(exact(given), node.type.shape)
                if node in values and node.type.dtype.kind == "f":
                    result = result * (1 + float(nudge) / mpmath.e)
            elif has_formula(node):
                result = np.full(node.type.shape, mpmath.nan, object)
                wanted = only if np.shape(only) == result.shape and only is not None else ...
                result[wanted] = np.vectorize(formula_of(node), otypes=[object])(
                    *[x[wanted] for x in operands]
                )
            elif node.op.name == "cast" and node.type.dtype.kind == "f":
                result = operands[0]
            elif (node.op.moves >= Moves.VIEW or node.op.name in _GENERIC) and node.op.function:
                try:
                    if node.op.name == "index":
                        operands[1:] = [x.astype(int) for x in operands[1:]]
                    result = node.op.function(*operands, **dict(node.attrs))
                except _FAILURES:
                    return None
            else:
                return None
            known[node] = np.asarray(result, object)
        return np.vectorize(float, otypes=[float])(known[root])


def _span(point: Sequence[Real]) -> int:
    """The digits that it takes to add the smallest of these numbers, or 1, to the largest."""
    sizes = [math.log10(abs(float(x))) for x in point if x] or [0]
    return int(max(*sizes, 0) - (min(*sizes, 0) if len(point) > 1 else 0))


def one_sided_slopes(
    function: MpFunction, point: Sequence[Real], position: int, digits: int
) -> list[float]:
    """The slopes to the left and right, by differences; NaN where one does not settle."""
    size = abs(float(point[position]))
    with mpmath.workdps(digits + _span(point)):
        numbers = [_exact(x) for x in point]
        step = mpmath.mpf(10) ** -(digits * 2 // 5) * min(size or 1, 1)
        centre = function(*numbers)

        def slope(h: mpmath.mpf) -> float:
            moved = [x + h if i == position else x for i, x in enumerate(numbers)]
            return float((function(*moved) - centre) / h)

        left, right = slope(-step), slope(step)
        if math.isclose(left, right, rel_tol=1e-13):
            return [right, right]
        return [
            coarse if math.isclose(coarse, slope(h / 1024), rel_tol=1e-13) else math.nan
            for coarse, h in ((left, -step), (right, step))
        ]


def value_at(function: MpFunction, point: Sequence[Real], digits: int) -> mpmath.mpf:
    with mpmath.workdps(digits + _span(point) if len(point) > 1 else digits):
        return function(*map(_exact, point))
