"""Calls of SciPy's BLAS and LAPACK by function pointer, which keep a loop on large matrices native.

Those read matrices by columns, so they see each of ours transposed.
"""

from __future__ import annotations

import functools
import operator

from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr
from gradsmith.backends.native.loops.kernel_builder import Scope
from gradsmith.symbolic.ir.node import Node


def call(scope: Scope, name: str, *args: Expr | str | int | float) -> None:
    """Call a routine such as "blas.gemm" in the dtype of the first array, with all by reference."""
    dtype = next(x.dtype for x in args if isinstance(x, Expr) and x.is_pointer)
    pointers = []
    for x in args:
        if isinstance(x, str | int | float):
            kind = ir.BYTE if isinstance(x, str) else ir.INT32 if isinstance(x, int) else dtype
            x = ir.as_expr(ord(x) if isinstance(x, str) else x, kind)
        if not x.is_pointer:
            value, x = x, scope.scratch("argument", x.dtype, 1)
            scope.code.assign(x[0], value)
        pointers.append(x)
    library, routine = name.split(".")
    prefix = "d" if dtype == ir.FLOAT else "s"
    scope.code.add(ir.Call(f"scipy.linalg.cython_{library}.{prefix}{routine}", pointers))


def product(scope: Scope, node: Node, left: Expr, right: Expr, result: Expr) -> None:
    code, (row, column) = scope.code, node.attrs.subscripts.out
    sides = list(zip((left, right), node.attrs.subscripts, node.attrs.masks, strict=False))
    (a, a_letters, a_masks), (b, b_letters, b_masks) = sides if row in sides[0][1] else sides[::-1]
    rows, columns = map(int, node.type.shape)
    terms = int(node.operands[0].type.size) // (rows if row in sides[0][1] else columns)
    a_is_plain, b_is_plain = a_letters[0] == row, b_letters[1] == column
    flags = ["N" if is_plain else "T" for is_plain in (b_is_plain, a_is_plain)]
    a_width, b_width = terms if a_is_plain else rows, columns if b_is_plain else terms
    call(
        scope,
        "blas.gemm",
        *flags,
        columns,
        rows,
        terms,
        1.0,
        b,
        b_width,
        a,
        a_width,
        0.0,
        result,
        columns,
    )
    if not (a_masks or b_masks):
        return
    # A mask's zero wins over NaN and infinity, so an element that came out as NaN is done again.
    i, j, k = (code.fresh(name) for name in "ijk")
    element = result[columns * i + j]
    with (
        code.loop(i, 0, rows),
        code.loop(j, 0, columns),
        code.block(ir.If(element.differs(element))),
    ):
        code.assign(element, 0)
        with code.loop(k, 0, terms):
            x = code.let("x", a[a_width * i + k] if a_is_plain else a[a_width * k + i])
            y = code.let("y", b[b_width * k + j] if b_is_plain else b[b_width * j + k])
            zeros = [z.equals(0) for z, is_mask in ((x, a_masks), (y, b_masks)) if is_mask]
            code.assign(
                element, element + ir.where(functools.reduce(operator.or_, zeros), 0, x * y)
            )
