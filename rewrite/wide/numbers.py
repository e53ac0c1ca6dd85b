"""Elementwise ops on single wide numbers, from the formulas in the ops' records."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import mpmath

from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ops.elementwise import Elementwise

Wide: TypeAlias = Any  # an mpf or mpc of some context, or an int or a bool
WideFunction: TypeAlias = Callable[..., Wide]

FAILURES = (ArithmeticError, ValueError, TypeError, RecursionError, mpmath.libmp.NoConvergence)
# The exponential of a number with more bits than this before its point would never finish.
_ASTRONOMIC = 5000
_ARITHMETIC = ("memory", "maximum", "divide", "reciprocal", "sign", "where", "sqrt")
_TAME = (*_ARITHMETIC, "log")
_PLAIN: dict[str, WideFunction] = {
    "add": operator.add,
    "accumulate": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "masked_multiply": lambda x, y, masks: (
        0 if (masks[0] and not x) or (masks[1] and not y) else x * y
    ),
    "masked_divide": lambda x, y: x / y if x else 0,
}


class _Spelling:
    """SymPy's names for mpmath's functions, so that most formulas run without importing SymPy."""

    def __init__(self, mp: Any) -> None:
        self._mp = mp
        self.Abs, self.ceiling, self.conjugate, self.I = abs, mp.ceil, mp.conj, mp.j
        self.Lt, self.Le, self.Gt, self.Ge = operator.lt, operator.le, operator.gt, operator.ge
        self.Eq, self.Ne, self.Integer = operator.eq, operator.ne, mp.mpf
        self.Rational = lambda top, bottom=1: mp.mpf(top) / bottom
        self.Max = lambda x, y: x if x >= y else y if x < y else mp.nan
        self.Min = lambda x, y: x if x <= y else y if x > y else mp.nan
        self.Piecewise = lambda *arms: next((x for x, holds in arms if holds), mp.nan)

    _SAME = frozenset(
        "exp log sqrt cbrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sign "  # noqa: SIM905
        "floor re im pi sinc erf erfc erfi erfinv gamma loggamma digamma polygamma zeta binomial "
        "besselj bessely besseli besselk".split()
    )

    def __getattr__(self, name: str) -> Any:
        if name not in self._SAME:
            raise AttributeError(name)
        return getattr(self._mp, name)


class Numbers:
    """One thread's mpmath context, which leaves the user's `mpmath.mp` alone."""

    _local = threading.local()

    def __init__(self) -> None:
        self.mp = mpmath.MPContext()
        self._spelling = _Spelling(self.mp)
        self._function = functools.lru_cache(maxsize=512)(self._new_function)

    @classmethod
    def with_precision(cls, bits: int) -> Numbers:
        if not hasattr(cls._local, "numbers"):
            cls._local.numbers = cls()
        cls._local.numbers.mp.prec = bits
        return cls._local.numbers

    def function_of(self, node: Node) -> WideFunction | None:
        """The op of `node`: NaN where it is undefined, or not real as it should be."""
        if not isinstance(node.op, Elementwise) or node.op.formula is None:
            return None
        return self._function(node.op, node.attrs, node.type.dtype.kind)

    def _new_function(self, op: Any, attrs: Attrs, kind: str) -> WideFunction:
        mp, keywords = self.mp, dict(attrs)
        plain = _PLAIN.get(op.name) or functools.partial(op.formula, self._spelling)
        forms = [functools.partial(plain, **keywords)]
        is_tame = op.cost in _TAME or op.name == "constant_power"

        def function(*numbers: Wide) -> Wide:
            if not is_tame:
                numbers = tuple(
                    mp.sign(x) * mp.inf if _ASTRONOMIC < mp.mag(x) < math.inf else x
                    for x in numbers
                )
            try:
                try:
                    result = forms[-1](*numbers)
                except AttributeError:
                    forms.append(self._by_sympy(op, keywords, len(numbers)))
                    result = forms[-1](*numbers)
                if kind == "b":
                    return bool(result)
                result = mp.convert(result)
            except FAILURES:
                return False if kind == "b" else mp.nan
            if kind == "f" and type(result) is mp.mpc:
                return mp.nan if result.imag else result.real
            return result

        return function

    def _by_sympy(self, op: Any, attrs: dict[str, object], count: int) -> WideFunction:
        import sympy

        mp, symbols = self.mp, sympy.symbols(f"x:{count}", real=True)
        formula = sympy.sympify(op.formula(sympy, *symbols, **attrs))
        own = {name: getattr(mp, name) for name in dir(mpmath) if hasattr(mp, name)}
        translated = sympy.lambdify(symbols, formula, [own, "mpmath"])

        def function(*numbers: Wide) -> Wide:
            try:
                return translated(*numbers)
            except NameError:  # a function that SymPy can evaluate and mpmath cannot
                exact = [sympy.Float(mp.convert(x)._mpf_, precision=mp.prec) for x in numbers]
                return formula.xreplace(dict(zip(symbols, exact, strict=True))).evalf(mp.dps)

        return function

    def rounded(self, x: Wide) -> complex | bool:
        """The nearest Python number, which is infinite or 0 out of range."""
        if type(x) is self.mp.mpc:
            return complex(self.rounded(x.real), self.rounded(x.imag))
        if type(x) is self.mp.mpf and 1100 < abs(size := self.mp.mag(x)) < math.inf:
            return math.copysign(math.inf if size > 0 else 0.0, 1 if x > 0 else -1)
        return x if type(x) is bool else float(x)


def work_of(node: Node) -> int:
    """What one element of an elementwise op counts in the budget, where a product counts 1."""
    if node.op.cost in _ARITHMETIC:
        return 1
    is_special = node.op.cost == "special" and node.op.kernel is not None
    return 500 if is_special else 20
