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
from gradsmith.rewrite.wide.machine import Machine
from gradsmith.rewrite.wide.numbers import FAILURES, Numbers
from gradsmith.rewrite.wide.values import Budget, Plan, Unavailable, Value
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ops.elementwise import Elementwise

Real: TypeAlias = float | np.floating | np.integer | np.bool_
Symbols = tuple[sympy.Symbol, ...]
MpFunction = Callable[..., mpmath.mpf]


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
        except FAILURES:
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

    `nudge` is about the relative change to make in the inputs. `only`
    marks the elements wanted, and the others are NaN.
    """
    (root,) = opened([root], has_formula)
    order = topological_order([root])
    if any(not hasattr(x.type, "dtype") or x.type.dtype.kind == "c" for x in order):
        return None
    numbers = Numbers.with_precision(mpmath.libmp.dps_to_prec(digits))
    machine, factor = Machine(Budget(math.inf), {}, numbers), 1 + float(nudge) / numbers.mp.e
    machine.is_lazy = True

    def nudged(node: Node) -> Value:
        given = Value(node, np.broadcast_to(values[node], node.type.shape))
        plan = lambda at: Plan([(given, at)], lambda found: [x * factor for x in found])
        return Value(node, given.floats, plan if node.type.dtype.kind == "f" else None, moves=True)

    result = np.full(root.type.shape, np.nan)
    is_wanted = only if only is not None and only.shape == result.shape else np.isnan(result)
    try:
        with np.errstate(all="ignore"):
            (value,) = machine.run([root], {x: nudged(x) for x in order if x in values})
            result[is_wanted] = [
                *map(numbers.rounded, machine.wide(value, value.places()[is_wanted]))
            ]
    except (*FAILURES, Unavailable):
        return None
    return result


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
