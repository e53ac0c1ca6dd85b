"""Proving a rule's scalar identity over the reals with SymPy.

`simplify` may take any time, so only fixed steps are used, on expressions of bounded size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import sympy

from gradsmith.rewrite.egraph.rule_compiler import vjp_of
from gradsmith.rewrite.patterns import variable_position
from gradsmith.rewrite.rule import Decomposition, Identity, Rule, VjpRule
from gradsmith.rewrite.verify.cases import Case, op_cases, rewrites
from gradsmith.rewrite.verify.precise import has_formula, symbol_for
from gradsmith.rewrite.verify.trials import is_float
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, known_zeros
from gradsmith.symbolic.ir.node import Attrs, Node
from gradsmith.symbolic.ops.elementwise import Elementwise

_MOST_OPS = 120
_MOST_TERMS = 2000


class _NotScalarError(Exception):
    """An expression has an op whose mathematics is not known number by number."""


@functools.cache
def _named_constants() -> list[tuple[float, sympy.Expr]]:
    pi = sympy.pi
    bases = [pi, pi**2, *map(sympy.sqrt, (2, pi, 2 * pi)), sympy.log(2), sympy.log(10)]
    return [(float(x), x) for x in (sympy.S.One, *bases, *[1 / base for base in bases])]


def _number(value: Any) -> sympy.Expr:
    """The number that a float constant stands for, such as 1/3 or 2/sqrt(pi)."""
    if value.dtype.kind == "b" or not math.isfinite(value):
        return sympy.sympify(value.item())
    for rounded, exact in _named_constants():
        ratio = sympy.Rational(float(value) / rounded).limit_denominator(360)
        if abs(ratio) <= 360 and math.isclose(float(ratio) * rounded, value, rel_tol=1e-15):
            return ratio * exact
    return sympy.Rational(repr(float(value)))


def _expression(root: Node) -> sympy.Expr:
    known: dict[Node, sympy.Expr] = {}
    for node in topological_order([root]):
        operands = [known[x] for x in node.operands]
        if variable_position(node) is not None:
            result = symbol_for(node, node.attrs.name)
        elif node.op is known_zeros:
            result = 0
        elif fill_value(node) is not None and node.type.dtype.kind != "c":
            result = _number(fill_value(node))
        elif has_formula(node):
            result = node.op.formula(sympy, *operands, **dict(node.attrs))  # type: ignore[attr-defined]
        elif isinstance(node.op, Elementwise) and not node.op.built_in:
            name = getattr(node.op.function, "__name__", node.op.name)
            result = sympy.Function(f"{name}_{id(node.op)}", real=True)(*operands)
        elif node.op.name == "cast" and is_float(node.type):
            is_flag = node.operands[0].type.dtype.kind == "b"
            result = sympy.Piecewise((1, operands[0]), (0, True)) if is_flag else operands[0]
        else:
            raise _NotScalarError
        known[node] = sympy.sympify(result)
        if sympy.count_ops(known[node]) > _MOST_OPS:
            raise _NotScalarError
    return known[root]


def _terms(expression: sympy.Expr) -> float:
    """A bound on the number of terms that expanding makes."""
    counts = [_terms(argument) for argument in expression.args]
    if expression.is_Pow and expression.exp.is_Rational:
        return counts[0] ** min(max(abs(float(expression.exp)), 1), 20)
    return sum(counts) if expression.is_Add else math.prod(counts)


def _is_zero(difference: sympy.Expr) -> bool:
    if difference == 0:
        return True
    if sympy.count_ops(difference) > _MOST_OPS:
        return False
    if difference.has(sympy.Piecewise):
        if len(difference.atoms(sympy.Piecewise)) > 4:
            return False
        folded = sympy.piecewise_fold(difference)
        pieces = [piece for piece, _ in folded.args] if folded.is_Piecewise else [folded]
        return not any(p.has(sympy.Piecewise) for p in pieces) and all(map(_is_zero, pieces))
    steps = (
        lambda e: e,
        lambda e: sympy.expand_func(e).rewrite([sympy.erfc], sympy.erf),
        lambda e: e.rewrite([sympy.functions.elementary.hyperbolic.HyperbolicFunction], sympy.exp),
        lambda e: e.rewrite([sympy.sin, sympy.cos, sympy.tan], sympy.exp),
    )
    for step in steps:
        difference = step(difference)
        numerator = difference.as_numer_denom()[0]
        if _terms(numerator) > _MOST_TERMS:
            return False
        if sympy.powsimp(sympy.expand(numerator)) == 0:
            return True
    return False


def _is_in_float64(case: Case) -> bool:
    return all(x.type.dtype.kind in "bi" or x.type.dtype == float for x in case.inputs)


def _differences(rule: Rule) -> Iterator[sympy.Expr]:
    """Expressions that are all zero if the rule is right."""
    if isinstance(rule, Identity):
        sides: dict[int, tuple[Node, Node]] = {}
        for case, right, form in rewrites(rule):
            if _is_in_float64(case):
                sides.setdefault(form, (case.left, right))
        yield from (_expression(left) - _expression(right) for left, right in sides.values())
        return
    assert isinstance(rule, VjpRule | Decomposition)
    if not isinstance(rule._op, Elementwise):
        return
    lefts: dict[Attrs, Node] = {}
    for case in filter(_is_in_float64, op_cases(rule)):
        lefts.setdefault(case.left.attrs, case.left)
    for left in lefts.values():
        if isinstance(rule, Decomposition):
            parts = rule._right_side(left)
            if parts is not None:
                yield _expression(left) - _expression(parts)
            continue
        # A VJP is linear in its cotangent, which the numeric trials have checked.
        cotangents = vjp_of(left, [filled_node(1, *left.type)], rule=rule)
        for operand, cotangent in zip(left.operands, cotangents, strict=True):
            if is_float(operand.type):
                slope = _expression(left).diff(_expression(operand))
                yield slope - (0 if cotangent is None else _expression(cotangent))


def prove(rule: Rule) -> bool:
    try:
        differences = list(_differences(rule))
        return bool(differences) and all(map(_is_zero, differences))
    except (_NotScalarError, TypeError, ValueError, NotImplementedError):
        return False
