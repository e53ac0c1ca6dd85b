"""Elementwise ops on single wide numbers, from the formulas in the ops' records."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import mpmath

from gradsmith.symbolic.ir.node import Attrs, Node

Wide: TypeAlias = Any  # an mpf or mpc of some context, or an int or a bool
WideFunction: TypeAlias = Callable[..., Wide]

FAILURES = (ArithmeticError, ValueError, TypeError, RecursionError, mpmath.libmp.NoConvergence)
# The exponential of a number with more bits than this before its point would never finish.
_ASTRONOMIC = 5000
# What one element counts in the budget, where a product counts 1.
_ELEMENTARY, _SPECIAL, _RARE = 20, 500, 10_000
_UNBOUNDED = 10**9  # a search or a numerical derivative, which no budget could follow
_ARITHMETIC = ("memory", "maximum", "divide", "reciprocal", "sign", "where", "sqrt")
_TAME = {
    "log",
    "sqrt",
    "cbrt",
    "sign",
    "floor",
    "re",
    "im",
    "pi",
    "atan",
    "atan2",
    "asinh",
    "acosh",
}
_EXPONENT_LAST = ("power", "exp2", "ldexp", "logaddexp2")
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

    ELEMENTARY = frozenset(
        {"exp", "log", "sqrt", "cbrt", "sign", "floor", "re", "im", "pi", "sinc", "atan2"}
        | {a + f + h for a in ("", "a") for f in ("sin", "cos", "tan") for h in ("", "h")}
    )
    SPECIAL = frozenset(
        {"erf", "erfc", "erfi", "gamma", "loggamma", "digamma", "binomial", "besselj", "besseli"}
    )

    def __init__(self, mp: Any) -> None:
        self.used: set[str] = set()
        self._mp = mp
        self.Abs, self.ceiling, self.conjugate, self.I = abs, mp.ceil, mp.conj, mp.j
        self.Lt, self.Le, self.Gt, self.Ge = operator.lt, operator.le, operator.gt, operator.ge
        self.Eq, self.Ne, self.Integer = operator.eq, operator.ne, mp.mpf
        self.Rational = lambda top, bottom=1: mp.mpf(top) / bottom
        self.Max = lambda x, y: x if x >= y else y if x < y else mp.nan
        self.Min = lambda x, y: x if x <= y else y if x > y else mp.nan
        self.Piecewise = lambda *arms: next((x for x, holds in arms if holds), mp.nan)

    def __getattr__(self, name: str) -> Any:
        if name not in self.ELEMENTARY and name not in self.SPECIAL:
            raise AttributeError(name)
        self.used.add(name)
        return getattr(self._mp, name)


class _Context(mpmath.MPContext):
    """Pays as it sums a special function's series, whose length cannot be told beforehand."""

    pay: Callable[[float], None] | None = None

    def mag(self, x: Wide) -> Wide:  # each of mpmath's loops asks this of its last term
        if self.pay:
            self.pay(_ELEMENTARY)
        return super().mag(x)

    def hypsum(self, *args: object, **keywords: object) -> Wide:
        if self.pay:
            self.pay(_SPECIAL)
        return super().hypsum(*args, **keywords)


class Numbers:
    """One thread's mpmath context, which leaves the user's `mpmath.mp` alone."""

    _local = threading.local()

    def __init__(self) -> None:
        self.mp = _Context()
        self._spelling = _Spelling(self.mp)
        self._form = functools.lru_cache(maxsize=512)(self._new_form)

    @classmethod
    def with_precision(cls, bits: int) -> Numbers:
        if not hasattr(cls._local, "numbers"):
            cls._local.numbers = cls()
        cls._local.numbers.mp.prec = bits
        return cls._local.numbers

    def form_of(self, node: Node) -> tuple[WideFunction, int]:
        """An op that has a formula, and what one element of it counts in the budget.

        The function gives NaN where the op is undefined, or not real as it should be.
        """
        return self._form(node.op, node.attrs, len(node.operands), node.type.dtype.kind)

    def _new_form(self, op: Any, attrs: Attrs, count: int, kind: str) -> tuple[WideFunction, int]:
        mp, keywords = self.mp, dict(attrs)
        plain = _PLAIN.get(op.name) or functools.partial(op.formula, self._spelling)
        formula: WideFunction = functools.partial(plain, **keywords)
        work = 1 if op.cost in _ARITHMETIC else _ELEMENTARY
        self._spelling.used.clear()
        try:  # to learn which functions it needs
            with mp.workprec(20), contextlib.suppress(*FAILURES):
                formula(*[mp.mpf(0.25 + i / 8) for i in range(count)])
            work = _SPECIAL if self._spelling.used & _Spelling.SPECIAL else work
            is_tame = self._spelling.used <= _TAME and op.name not in _EXPONENT_LAST
        except AttributeError:
            formula, work = self._by_sympy(op, keywords, count)
            is_tame = False
        first = int(op.name == "power")  # any base will do

        def is_astronomic(x: Wide) -> bool:
            return _ASTRONOMIC < mpmath.mag(x) < math.inf

        def function(*numbers: Wide) -> Wide:
            if not is_tame and any(map(is_astronomic, numbers[first:])):
                limit = function(*[mp.sign(x) * mp.inf if is_astronomic(x) else x for x in numbers])
                return limit if mp.isfinite(limit) else mp.nan
            try:
                result = bool(formula(*numbers)) if kind == "b" else mp.convert(formula(*numbers))
            except FAILURES:
                return False if kind == "b" else mp.nan
            if kind == "f" and type(result) is mp.mpc:
                return mp.nan if result.imag else result.real
            return result

        return function, work

    def _by_sympy(self, op: Any, attrs: dict[str, Any], count: int) -> tuple[WideFunction, int]:
        """The formula through SymPy, and its work."""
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

        modules = [str(type(f).__module__) for f in formula.atoms(sympy.Function)]
        if not set(translated.__code__.co_names) <= {*translated.__globals__, *dir(builtins)}:
            return function, _UNBOUNDED
        is_elementary = all("elementary" in module for module in modules)
        return function, 5 * _ELEMENTARY if is_elementary else _RARE

    @contextlib.contextmanager
    def paying(self, pay: Callable[[float], None]) -> Iterator[None]:
        self.mp.pay = pay
        try:
            yield
        finally:
            self.mp.pay = None

    def rounded(self, x: Wide) -> complex | bool:
        """The nearest Python number, which is infinite or 0 out of range."""
        if type(x) is self.mp.mpc:
            return complex(self.rounded(x.real), self.rounded(x.imag))
        if type(x) is self.mp.mpf and 1100 < abs(size := self.mp.mag(x)) < math.inf:
            return math.copysign(math.inf if size > 0 else 0.0, 1 if x > 0 else -1)
        return x if type(x) is bool else float(x)
