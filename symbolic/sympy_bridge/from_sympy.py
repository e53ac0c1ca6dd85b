"""From SymPy expressions to a `CallList`, visiting each distinct subexpression once.

While a call list runs, a matrix has its two axes last, after any batch axes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.sympy_bridge import function_table, matrices
from gradsmith.symbolic.sympy_bridge.call_list import Call, CallList, Value, scaled_product, total
from gradsmith.symbolic.tracer.tensor import as_tensor

# A function, and the expressions that give its operands.
Plan = tuple[Function, Sequence[sympy.Expr]]


def is_matrix(expression: sympy.Expr) -> bool:
    return isinstance(expression, sympy.MatrixExpr | sympy.MatrixBase)


def _number(expression: sympy.Expr) -> complex | None:
    """The Python number that an atom stands for, or None."""
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    if expression.is_Pow and all(x.is_Number for x in expression.args) and expression.base < 0:
        return complex(expression)
    if not (expression.is_Atom and expression.is_number):
        return None
    if expression.is_Integer and abs(expression.p) < 2**53:
        return expression.p
    return complex(expression) if expression in (sympy.I, sympy.zoo) else float(expression)


def _power(base: sympy.Expr, exponent: sympy.Expr) -> Plan:
    if exponent is sympy.S.Half:
        return np.sqrt, [base]
    if exponent.is_Rational and exponent.p < 0:
        return operator.truediv, [sympy.S.One, _raised(base, -exponent)]
    if exponent.is_Integer:
        return function_table.integer_power(exponent.p), [base]
    return function_table.power, [base, exponent]


class _Intermediate:
    """A call that has no SymPy expression of its own."""

    def __init__(self, function: Function, operands: Sequence[sympy.Expr]) -> None:
        self.plan = function, operands


def _raised(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr | _Intermediate:
    return base if exponent is sympy.S.One else _Intermediate(*_power(base, exponent))


def _product(factors: Sequence[sympy.Expr]) -> Plan:
    coefficient, above, below = sympy.S.One, [], []
    for factor in factors:
        if factor.is_Pow and factor.exp.is_Rational and factor.exp.p < 0:
            below.append(_raised(factor.base, -factor.exp))
        elif factor.is_Number and coefficient is sympy.S.One:
            coefficient = factor
        else:
            above.append(factor)
    if not above:
        numerator = coefficient
    elif above[1:] or coefficient is not sympy.S.One:
        numerator = _Intermediate(scaled_product, [coefficient, *above])
    else:
        numerator = above[0]
    if not below:
        return numerator.plan if isinstance(numerator, _Intermediate) else (total, [numerator])
    denominator = _Intermediate(scaled_product, [sympy.S.One, *below]) if below[1:] else below[0]
    return operator.truediv, [numerator, denominator]


def _piecewise(expression: sympy.Expr) -> Plan:
    """The first piece whose condition holds, and NaN where none does."""
    choose = function_table.choose_matrix if is_matrix(expression.args[0].expr) else np.where
    rest = sympy.nan
    for value, condition in reversed(expression.args):
        rest = value if condition is sympy.true else _Intermediate(choose, [condition, value, rest])
    return total, [rest]


def _matrix_product(factors: Sequence[sympy.Expr]) -> Plan:
    scalars = [factor for factor in factors if not is_matrix(factor)]
    *earlier, result = [factor for factor in factors if is_matrix(factor)]
    for matrix in reversed(earlier):
        if isinstance(matrix, sympy.Inverse):
            result = _Intermediate(np.linalg.solve, [matrix.arg, result])
        else:
            result = _Intermediate(operator.matmul, [matrix, result])
    return function_table.scaled_matrix, [result, *scalars]


def _parts_without(expression: sympy.Basic, x: sympy.Dummy) -> set[sympy.Expr]:
    """The largest parts that depend on symbols, but not on `x`."""
    if isinstance(expression, sympy.Expr) and not expression.has(x):
        return {expression} if expression.free_symbols else set()
    return {part for arg in expression.args for part in _parts_without(arg, x)}


def _of_entries(calls: CallList, result: int, matrix: Value, *scalars: Value) -> Value:
    inputs = [matrix, *map(function_table.for_each_entry, scalars)]
    return calls.run(list(map(as_tensor, inputs)), [[result]])[0][0]


_PLANS: dict[str, Callable[[sympy.Expr], Plan]] = {
    "Add": lambda e: (total, e.args),
    "Mul": lambda e: _product(e.args),
    "Pow": lambda e: _power(*e.args),
    "Piecewise": _piecewise,
    "UnevaluatedExpr": lambda e: (total, e.args),
}
_ARRAY_PLANS: dict[str, Callable[[sympy.Expr], Plan]] = {
    "Indexed": lambda e: (function_table.element, [e.base, *e.indices]),
    "MatAdd": lambda e: (total, e.args),
    "MatMul": lambda e: _matrix_product(e.args),
    "HadamardProduct": lambda e: (scaled_product, [sympy.S.One, *e.args]),
    "MatrixSlice": lambda e: (function_table.matrix_slice, [e.parent, *e.rowslice, *e.colslice]),
    "BlockMatrix": lambda e: (function_table.blocks, [sympy.Integer(e.blockshape[1]), *e.blocks]),
    "ImmutableDenseMatrix": lambda e: (function_table.matrix, [*map(sympy.Integer, e.shape), *e]),
    "ImmutableSparseMatrix": lambda e: (function_table.matrix, [*map(sympy.Integer, e.shape), *e]),
}


class ExpressionReader:
    """Builds a call list whose inputs stand for `symbols`, which may be any expressions.

    `functions` gives, by name, Python functions to use in place of SymPy's.
    """

    def __init__(
        self, symbols: Sequence[sympy.Expr], functions: Mapping[str, Function] | None = None
    ) -> None:
        self._inputs = {symbol: i for i, symbol in enumerate(symbols)}
        if len(self._inputs) < len(symbols):
            twice = next(s for i, s in enumerate(symbols) if self._inputs[s] != i)
            raise TraceError(f"{twice} stands twice among the arguments")
        self._input_types = {type(symbol) for symbol in symbols}
        self._functions = functions or {}
        self._calls: dict[Any, tuple[int, Call]] = {}
        # By identity, since hashing or comparing a deep expression recurses.
        self._seen: dict[int, tuple[sympy.Expr, int]] = {}
        self._on_scalars = True

    def call_list(self) -> CallList:
        return CallList(tuple(call for _, call in self._calls.values()), self._on_scalars)

    def read(self, root: sympy.Expr) -> int:
        """The number of the value of an expression."""
        seen = self._seen
        stack: list[tuple[Any, Plan | None]] = [(root, None)]
        while stack:
            expression, plan = stack.pop()
            if plan is not None:
                call = Call(plan[0], tuple([seen[id(operand)][1] for operand in plan[1]]))
                seen[id(expression)] = expression, self._numbered(call, call)
            elif id(expression) not in seen:
                number = None if isinstance(expression, _Intermediate) else self._leaf(expression)
                if number is None:
                    plan = self._plan(expression)
                    stack.append((expression, plan))
                    stack.extend((operand, None) for operand in reversed(plan[1]))
                else:
                    seen[id(expression)] = expression, number
        return seen[id(root)][1]

    def _numbered(self, key: Hashable, call: Call) -> int:
        return self._calls.setdefault(key, (len(self._inputs) + len(self._calls), call))[0]

    def _leaf(self, expression: sympy.Expr) -> int | None:
        if type(expression) in self._input_types and expression in self._inputs:
            return self._inputs[expression]
        value = _number(expression)
        return None if value is None else self._numbered(repr(value), Call(None, (value,)))

    def _plan(self, expression: sympy.Expr) -> Plan:
        if isinstance(expression, _Intermediate):
            return expression.plan
        name, operands = type(expression).__name__, expression.args
        supplied = self._functions.get(name) or getattr(expression, "_imp_", None)
        if supplied is not None:
            self._on_scalars = False
            return supplied, operands
        if getattr(expression, "is_numeric_formula", False):
            return function_table.written_by_to_sympy(name), operands
        if (type(expression).__module__ or "").startswith(("sympy.", matrices.__name__)):
            found = None if isinstance(expression, AppliedUndef) else self._known(name, expression)
            if found is not None:
                return found
        return total, [self._rewritten(expression)]

    def _known(self, name: str, expression: sympy.Expr) -> Plan | None:
        if name in _PLANS:
            return _PLANS[name](expression)
        if name == "ElementwiseApplyFunction":
            return self._applied(expression.function, expression.expr)
        if name == "hyper":
            function = function_table.HYPERGEOMETRIC.get((len(expression.ap), len(expression.bq)))
            return function and (function, [*expression.ap, *expression.bq, expression.argument])
        if name in function_table.ON_NUMBERS and (name, len(expression.args)) != ("log", 2):
            return function_table.ON_NUMBERS[name], expression.args
        if name not in _ARRAY_PLANS and name not in function_table.ON_MATRICES:
            return None
        self._on_scalars = False
        if name in _ARRAY_PLANS:
            return _ARRAY_PLANS[name](expression)
        return function_table.ON_MATRICES[name], expression.args

    def _applied(self, function: sympy.Lambda, matrix: sympy.Expr) -> Plan:
        """A function of each entry, which may mention the other inputs too."""
        self._on_scalars = False
        (x,) = function.variables
        others = sorted(_parts_without(function.expr, x), key=sympy.default_sort_key)
        inner = ExpressionReader([x, *others], self._functions)
        result = inner.read(function.expr)
        return functools.partial(
            _of_entries, inner.call_list()._replace(on_scalars=False), result
        ), [matrix, *others]

    def _rewritten(self, expression: sympy.Expr) -> sympy.Expr | _Intermediate:
        """An equal expression that may be one we know."""
        for matrix in filter(is_matrix, self._inputs):
            if expression.is_Symbol and expression in matrix.shape:
                axis = sympy.Integer(matrix.shape.index(expression) - 2)
                return _Intermediate(np.size, [matrix, axis])
        if expression.is_symbol or isinstance(expression, AppliedUndef | sympy.MatrixSymbol):
            raise TraceError(
                f"the expression uses {expression}, which has no value; add it to the arguments "
                "(symbols of one name differ if their assumptions do)"
            )
        other = expression.doit(deep=False)
        is_unchanged_matrix = type(other) is type(expression) and is_matrix(other)
        if is_unchanged_matrix and all(sympy.sympify(size).is_Integer for size in other.shape):
            other = other.as_explicit()
        if other == expression:
            raise TraceError(
                f"SymPy's {type(expression).__name__} is not supported; rewrite it with "
                ".rewrite() or .doit(), or give lambdify a function for it in `modules`"
            )
        return sympy.sympify(other)
