"""The ops that SymPy can apply to a matrix expression as a whole. A vector is a column."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import sympy

from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import Subscripts

# A node's value: an array of numbers or expressions, a matrix expression, or a list of values.
Written: TypeAlias = "np.ndarray | sympy.Expr | list[Written] | None"

_ON_MATRICES: dict[str, Function] = {
    "add": lambda a, b: a + b,
    "accumulate": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "negative": lambda a: -a,
    "transpose": lambda a: a.T,
    "inv": sympy.Inverse,
    "solve": lambda a, b: sympy.Inverse(a) * b,
    "det": sympy.Determinant,
}


def _product(a: sympy.Expr, b: sympy.Expr, subscripts: Subscripts) -> sympy.Expr:
    left, right, out = subscripts
    summed = [letter for letter in left if letter in right]
    if any(letter in out for letter in summed):
        return None
    if len(summed) == 2:
        return sympy.Trace((a.T if left == right else a) * b)
    if not summed:
        product = a * b.T if len(out) == 2 else None
    else:
        product = (a.T if left[0] == summed[0] else a) * (b if right[0] == summed[0] else b.T)
    if product is None or not out:
        return product and product[0, 0]
    return product if out[0] in left else product.T


def as_matrix_expression(
    node: Node, values: Mapping[Node, Written], number: Callable[[object], sympy.Expr]
) -> sympy.Expr:
    """The node's value if it is matrix algebra on matrix expressions, else None."""
    if not node.op.built_in or not node.operands:
        return None
    name, operands = node.op.name, [values[x] for x in node.operands]
    whole = [isinstance(value, sympy.MatrixExpr) for value in operands]

    def scalar_in(x: Node) -> sympy.Expr:
        """The one value in all entries of `x`, or None."""
        if x.op is ops.broadcast and not x.operands[0].type.shape and x.operands[0] in values:
            return number(np.asarray(values[x.operands[0]]).item())
        fill = fill_value(x)
        return None if fill is None else number(fill.item())

    if name == "sum" and node.operands[0].op is ops.diagonal and not node.type.shape:
        square = values.get(node.operands[0].operands[0])
        return sympy.Trace(square) if isinstance(square, sympy.MatrixExpr) else None
    if name == "embed_diagonal" and node.type.ndim == 2:
        scale = scalar_in(node.operands[0])
        return None if scale is None else scale * sympy.Identity(node.type.shape[0])
    if name in ("multiply", "masked_multiply", "divide") and sum(whole) == 1:
        scale = scalar_in(node.operands[whole.index(False)])
        if scale is None or (name == "divide" and whole[1]):
            return None
        return operands[whole.index(True)] * (1 / scale if name == "divide" else scale)
    if name in ("inv", "solve", "det") and node.operands[0].type.ndim == 2:
        operands = [_as_matrix(value, number) for value in operands]
    elif not all(whole):
        return None
    if name == "contract":
        return _product(operands[0], operands[1], node.attrs.subscripts)
    if name in _ON_MATRICES:
        return _ON_MATRICES[name](*operands)
    # Where the entries can be written out, they read better than what follows.
    return None if is_static(node.operands[0].type.shape) else _on_any_size(node, *operands)


def _on_any_size(node: Node, a: sympy.Expr, *others: sympy.Expr) -> sympy.Expr:
    if node.op.name == "multiply":
        return sympy.HadamardProduct(a, *others)
    if node.op.name == "sum":
        axes = node.attrs.axes
        rows, columns = (sympy.OneMatrix(size, 1) for size in a.shape)
        if node.type.shape:
            return a.T * rows if axes == (0,) else a * columns
        return (rows.T * a * columns)[0, 0]
    formula = getattr(node.op, "formula", None)
    if formula is None or others:
        return None
    x = sympy.Dummy("x")
    return a.applyfunc(sympy.Lambda(x, formula(sympy, x, **dict(node.attrs))))


def _as_matrix(value: Written, number: Callable[[object], sympy.Expr]) -> sympy.Expr:
    if not isinstance(value, np.ndarray):
        return value
    rows, columns = (*value.shape, 1)[:2]
    return sympy.ImmutableMatrix(rows, columns, [number(x) for x in value.ravel().tolist()])
