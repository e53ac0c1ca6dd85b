"""The ops that SymPy can apply to a matrix expression as a whole. A vector is a column."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import sympy

from gradsmith.symbolic.ir.leaves import fill_value, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function, TensorType
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import Subscripts
from gradsmith.symbolic.sympy_bridge import matrices
from gradsmith.symbolic.sympy_bridge.plain_forms import IDENTITY, band_of

# A node's value: an array of numbers or expressions, a matrix expression, or a list of values.
Written: TypeAlias = "np.ndarray | sympy.Expr | list[Written] | None"

_ON_MATRICES: dict[str, Function] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "negative": lambda a: -a,
    "transpose": lambda a: a.T,
}
# These have no form entry by entry, so they take written-out matrices too.
_ON_SQUARES: dict[str, Function] = {
    "inv": lambda a, checked: sympy.Inverse(a),
    "solve": lambda a, b, transposed: sympy.Inverse(a.T if transposed else a) * b,
    "det": sympy.Determinant,
    "slogdet": lambda a: [
        sympy.sign(sympy.Determinant(a), evaluate=False),
        sympy.log(sympy.Abs(sympy.Determinant(a), evaluate=False), evaluate=False),
    ],
    "cofactor": lambda a, *more: None if more else sympy.Determinant(a) * sympy.Inverse(a.T),
}
_OF_SQUARES = (*_ON_SQUARES, "solve_triangular", "cholesky")


def _triangle(a: sympy.MatrixExpr, *, lower: bool, unit: bool) -> sympy.MatrixExpr:
    """The part of a matrix that a triangular solve reads."""
    i, j = sympy.Dummy("i"), sympy.Dummy("j")
    entry = sympy.Piecewise((1, (i - j if lower else j - i) >= int(unit)), (0, True))
    part = sympy.HadamardProduct(matrices.FunctionMatrix(*a.shape, sympy.Lambda((i, j), entry)), a)
    return sympy.MatAdd(part, matrices.Identity(a.rows)) if unit else part


def linear_algebra(
    node: Node, matrix: Callable[[Node], sympy.MatrixExpr], opaque: Function = lambda a: a
) -> Written:
    """The value of a sum, transpose, solve or the like, given each operand's; else None."""
    name, attrs = node.op.name, dict(node.attrs)
    if name in _ON_MATRICES:
        return _ON_MATRICES[name](*map(matrix, node.operands))
    if name not in _OF_SQUARES or node.operands[0].type.ndim != 2:
        return None
    a, *others = map(matrix, node.operands)
    if name == "cholesky":
        return None if node.type.dtype.kind == "c" else opaque(matrices.Cholesky(a))
    if name == "solve_triangular":
        lower, unit = bool(attrs.pop("lower")), bool(attrs.pop("unit"))
        is_triangle = lower and not unit and node.operands[0].op.name == "cholesky"
        name, a = "solve", a if is_triangle else opaque(_triangle(a, lower=lower, unit=unit))
    return _ON_SQUARES[name](a, *others, **attrs)


def is_matrix_algebra(nodes: Sequence[Node]) -> bool:
    """Whether a tidied graph has products or solves, and does nothing to single entries."""

    def is_scalar(x: Node) -> bool:
        source = x.operands[0] if x.op is ops.broadcast else x
        return not source.type.shape or fill_value(source) is not None

    def is_algebra(x: Node) -> bool:
        if x.op is variable or x.op.name in _OF_SQUARES or band_of(x) == IDENTITY:
            return len(getattr(x.type, "shape", ())) <= 2
        if x.op.name in (*_ON_MATRICES, "contract"):
            return not x.type.shape or not any(map(is_scalar, x.operands))
        if x.op.name == "multiply":
            return any(map(is_scalar, x.operands))
        return isinstance(x.type, TensorType) and is_scalar(x) and x.op.name != "index"

    has_product = any(x.op.name == "contract" or x.op.name in _OF_SQUARES for x in nodes)
    return has_product and all(map(is_algebra, nodes))


def matrix_product(a: sympy.Expr, b: sympy.Expr, subscripts: Subscripts) -> sympy.Expr:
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
    if name in ("multiply", "divide") and sum(whole) == 1:
        scale = scalar_in(node.operands[whole.index(False)])
        if scale is None or (name == "divide" and whole[1]):
            return None
        return operands[whole.index(True)] * (1 / scale if name == "divide" else scale)
    if name not in _OF_SQUARES and not all(whole):
        return None
    if name == "contract":
        return matrix_product(operands[0], operands[1], node.attrs.subscripts)
    return linear_algebra(node, lambda x: as_matrix(values[x], number))


def as_matrix(value: Written, number: Callable[[object], sympy.Expr]) -> sympy.Expr:
    if not isinstance(value, np.ndarray):
        return value
    rows, columns = (*value.shape, 1)[:2]
    return sympy.ImmutableMatrix(rows, columns, [number(x) for x in value.ravel().tolist()])
