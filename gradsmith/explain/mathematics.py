"""Nodes as LaTeX, through SymPy. This is notation for reading; `to_sympy` is for computing."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import sympy

from gradsmith.symbolic.ir.graph import Graph
from gradsmith.symbolic.ir.leaves import constant, known_zeros, size_value, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.indexing import Span, index
from gradsmith.symbolic.ops.reductions import Reduction, reduce_sum
from gradsmith.symbolic.ops.shape import broadcast, cast, require_shape, reshape, transpose
from gradsmith.symbolic.tracer.tensor import identity

_MOST_TERMS = 120  # in one formula, with shared parts counted at each use
_UNSEEN = (identity, broadcast, cast, reshape, require_shape)
_MATRIX_PRODUCTS = ("ij,jk->ik", "ij,j->i", "i,ij->j", "i,i->")
_PLAIN_NAME = re.compile(r"[A-Za-z]+[0-9]*(_[A-Za-z0-9]+)?")
_latex = functools.partial(sympy.latex, mul_symbol=r"\,")


def text(words: object) -> str:
    """Any text as LaTeX that shows it, and can be nothing else to MathJax or a browser."""
    shown = re.sub(r"[^\w .,:()\[\]+*/=-]", "?", str(words)[:200])
    return r"\_".join(rf"\text{{{part}}}" for part in shown.split("_"))


def name_latex(name: str) -> str:
    return _latex(sympy.Symbol(name)) if _PLAIN_NAME.fullmatch(name) else text(name)


class _Verbatim(sympy.Symbol):
    """A part that SymPy has no notation for, already written."""

    def _latex(self, printer: object) -> str:
        return self.name


def _grouped(expression: sympy.Basic) -> str:
    latex = _latex(expression)
    return latex if expression.is_Atom or expression.is_Function else rf"\left({latex}\right)"


def _number(node: Node) -> sympy.Basic:
    array = node.attrs.value.array
    if array.size > 9 or array.ndim > 2:
        return _Verbatim(text(f"constant {node.type}"))
    if array.dtype == bool and not array.ndim:
        return sympy.true if array else sympy.false
    numbers = [
        sympy.Integer(int(x.real))
        if np.isreal(x) and abs(x) < 1e6 and x == int(x.real)
        else sympy.N(x, 6)
        for x in array.ravel().tolist()
    ]
    if not array.ndim:
        return numbers[0]
    return _Verbatim(_latex(sympy.Matrix(numbers).reshape(len(array), array.size // len(array))))


def _subscript(node: Node, indices: Sequence[sympy.Basic]) -> str:
    remaining = iter(indices)
    parts = []
    for entry, size in zip(node.attrs.key, node.operands[0].type.shape, strict=True):
        if not isinstance(entry, Span):
            parts.append(_latex(next(remaining)) if entry is None else str(entry))
        elif entry == Span(0, size):
            parts.append(":")
        else:
            stop = entry.start + entry.length * entry.step
            parts.append(text(f"{entry.start}:{stop}" + f":{entry.step}" * (entry.step != 1)))
    return ", ".join(parts)


def _expression(node: Node, operands: Sequence[sympy.Basic]) -> sympy.Basic:
    op = node.op
    if op is variable:
        return _Verbatim(name_latex(node.attrs.name))
    if op is constant:
        return _number(node)
    if op is known_zeros:
        return sympy.Integer(0)
    if op is size_value:
        return _Verbatim(text(node.attrs.size))
    if op in _UNSEEN:
        return operands[0]
    if isinstance(op, Elementwise) and op.formula and (op.kernel or not op.decompositions):
        try:
            with sympy.evaluate(op.name not in ("add", "subtract", "divide", "accumulate")):
                formula = op.formula(sympy, *operands, **dict(node.attrs))
            if sympy.count_ops(formula) <= 4 + sum(map(sympy.count_ops, operands)):
                return formula
        except (TypeError, ValueError):  # SymPy refuses, say, a number where it wants a truth value
            pass
    return _Verbatim(_notation(node, operands))


def _notation(node: Node, operands: Sequence[sympy.Basic]) -> str:
    op, grouped = node.op, [_grouped(operand) for operand in operands]
    if op is contract and str(node.attrs.subscripts) in _MATRIX_PRODUCTS:
        return rf"\left({grouped[0]} \cdot {grouped[1]}\right)"
    if op is transpose and node.type.ndim == 2:
        return rf"{{{grouped[0]}}}^{{\top}}"
    if op is index:
        return rf"{grouped[0]}\left[{_subscript(node, operands[1:])}\right]"
    if op is get:
        return rf"{{{grouped[0]}}}_{{{node.attrs.item}}}"
    detail = ""
    if op is contract:
        detail = text(str(node.attrs.subscripts).replace("->", " to "))
    elif isinstance(op, Reduction) and node.type.ndim:
        detail = text("axis " + ", ".join(map(str, node.attrs.axes)))
    name = r"\sum\nolimits" if op is reduce_sum else text(op.name)
    arguments = ", ".join(map(_latex, operands))
    subscript = f"_{{{detail}}}" if detail else ""
    return rf"{{{name}}}{subscript}\left({arguments}\right)"


def latex_of(root: Node, names: Mapping[Node, str] | None = None) -> str:
    """The node as a formula, or a summary if that would be too long to read."""
    budget = _MOST_TERMS

    def write(node: Node) -> sympy.Basic:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise OverflowError
        if names and node in names:
            return _Verbatim(names[node])
        return _expression(node, [write(operand) for operand in node.operands])

    try:
        return _latex(write(root))
    except OverflowError:
        return text(f"an expression of {sum(Graph([root]).op_counts().values())} ops")


def tensor_latex(node: Node) -> str:
    return rf"$\displaystyle {latex_of(node)} \quad : \quad {text(node.type)}$"
