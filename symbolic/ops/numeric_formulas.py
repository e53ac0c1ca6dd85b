"""Formulas for ops that SymPy has no function for: named functions that mpmath evaluates."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from types import ModuleType

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.elementwise import Expr

Formula = Callable[..., Expr]
_EVALUATORS: dict[str, Function] = {}


def numeric(name: str, evaluate: Function) -> Formula:
    """The formula whose value is `evaluate(mpmath, *numbers)`, at mpmath's working precision."""

    def value(call: Expr, bits: int) -> Expr | None:
        import mpmath
        import sympy

        if not all(x.is_number for x in call.args):
            return None
        with mpmath.workprec(bits + 20):
            numbers = [mpmath.mpmathify(x.evalf(mpmath.mp.dps)) for x in call.args]
            return sympy.sympify(evaluate(mpmath, *numbers))

    @functools.cache
    def function(s: ModuleType) -> Formula:
        return type(name, (s.Function,), {"_eval_evalf": value, "is_numeric_formula": True})

    _EVALUATORS[name] = evaluate
    return lambda s, *operands: function(s)(*operands)


@functools.cache
def _in_mpmath(formula: Formula, count: int) -> Function:
    import mpmath
    import sympy

    symbols = sympy.symbols(f"x:{count}", real=True)
    own = {name: functools.partial(evaluate, mpmath) for name, evaluate in _EVALUATORS.items()}
    return sympy.lambdify(symbols, formula(sympy, *symbols), [own, "mpmath"])


def inverse(name: str, formula: Formula) -> Formula:
    """That of `scipy.special`'s inverse of a function of its last operand, refined from SciPy's."""

    def evaluate(mp: ModuleType, *numbers: float) -> float:
        *parameters, level = numbers
        start = float(pkgutil.resolve_name(f"scipy.special:{name}")(*map(float, numbers)))
        if start == 0 or not mp.isfinite(start):
            return mp.mpf(start)
        forward = _in_mpmath(formula, len(numbers))
        residual = lambda u: mp.re(forward(*parameters, start * (1 + u))) / level - 1
        return start * (1 + mp.findroot(residual, (0, -1e-14)))

    return numeric(name, evaluate)


@functools.cache
def derivative(name: str, formula: Formula, orders: tuple[int, ...]) -> Formula:
    """A partial derivative: in closed form where SymPy has one, and else by mpmath."""
    by_mpmath = numeric(
        f"{name}_{'_'.join(map(str, orders))}",
        lambda mp, *numbers: mp.re(mp.diff(_in_mpmath(formula, len(orders)), numbers, orders)),
    )

    def written(s: ModuleType, *operands: Expr) -> Expr:
        symbols = [s.Dummy(real=True) for _ in orders]
        closed = formula(s, *symbols).diff(*zip(symbols, orders, strict=True))
        if closed.has(s.Derivative, s.meijerg, s.DiracDelta):
            return by_mpmath(s, *operands)
        return closed.subs(dict(zip(symbols, operands, strict=True)), simultaneous=True)

    return written
