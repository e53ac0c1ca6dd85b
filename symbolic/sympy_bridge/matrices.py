"""Matrix expressions that `doit()` writes out once it can, so that a result evaluates to numbers.

SymPy's own of these names stay as they are, and so does any trace or inverse around them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy
from sympy.matrices.expressions import applyfunc
from sympy.matrices.expressions.matexpr import MatrixElement

_MOST_ENTRIES = 10**4


def _can_write_out(matrix: sympy.MatrixExpr) -> bool:
    size = sympy.S(matrix.rows * matrix.cols)
    return size.is_Integer and size <= _MOST_ENTRIES and not matrix.has(sympy.MatrixSymbol)


class Identity(sympy.Identity):
    def doit(self, **_: object) -> sympy.MatrixExpr:
        return self.as_explicit() if _can_write_out(self) else self


class OneMatrix(sympy.OneMatrix):
    def doit(self, **_: object) -> sympy.MatrixExpr:
        return self.as_explicit() if _can_write_out(self) else self


class DiagMatrix(sympy.DiagMatrix):
    def doit(self, **hints: object) -> sympy.MatrixExpr:
        vector = self.args[0].doit(**hints)
        if _can_write_out(self):
            return sympy.ImmutableMatrix(sympy.diag(*vector.as_explicit()))
        return DiagMatrix(vector)


class FunctionMatrix(sympy.FunctionMatrix):
    def doit(self, **hints: object) -> sympy.MatrixExpr:
        if not _can_write_out(self):
            return self
        # Each matrix that the entries read is computed once, and not for each of them.
        read = {x.parent: x.parent.doit(**hints) for x in _outermost_elements(self.lamda.expr)}
        entry = self.lamda.expr.xreplace(read)

        def at(*position: sympy.Integer) -> sympy.Expr:
            return entry.xreplace(dict(zip(self.lamda.variables, position, strict=True))).doit()

        return sympy.ImmutableMatrix(*self.shape, at)


class ElementwiseApplyFunction(applyfunc.ElementwiseApplyFunction):
    def doit(self, **hints: object) -> sympy.MatrixExpr:
        function = sympy.Lambda(self.function.variables, self.function.expr.doit(**hints))
        matrix = self.expr.doit(**hints)
        is_written_out = isinstance(matrix, sympy.MatrixBase)
        return matrix.applyfunc(function) if is_written_out else self.func(function, matrix)


def _outermost_elements(expression: sympy.Basic) -> set[MatrixElement]:
    if isinstance(expression, MatrixElement):
        return {expression}
    return {found for part in expression.args for found in _outermost_elements(part)}


class Cholesky(sympy.MatrixExpr):
    """The lower factor of the symmetric matrix that has its argument's lower triangle."""

    @property
    def shape(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.args[0].shape

    def doit(self, **hints: object) -> sympy.MatrixExpr:
        matrix = self.args[0].doit(**hints)
        return _factor(matrix) if _can_write_out(self) else Cholesky(matrix)

    def _entry(self, i: sympy.Expr, j: sympy.Expr, **_: object) -> sympy.Expr:
        is_sized = sympy.S(self.rows).is_Integer
        return _factor(self.args[0])[i, j] if is_sized else MatrixElement(self, i, j)


@sympy.cacheit
def _factor(matrix: sympy.MatrixExpr) -> sympy.ImmutableMatrix:
    entries = matrix.as_explicit().doit()
    full = sympy.ImmutableMatrix(*entries.shape, lambda i, j: entries[max(i, j), min(i, j)])
    return full.cholesky(hermitian=False)


class Where(sympy.Function):
    """`Where(condition, a, b)`: a `Piecewise` that stays where it is.

    In a condition or a sum, SymPy moves a `Piecewise` outwards, even past what binds its variable.
    """

    @classmethod
    def eval(cls, condition: sympy.Basic, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return {sympy.true: a, sympy.false: b}.get(condition)

    def _eval_is_commutative(self) -> bool:
        return True


def sealed(expression: sympy.Basic) -> sympy.Basic:
    """With a `Where` for each `Piecewise`."""

    def chosen(*pieces: sympy.Tuple) -> sympy.Expr:
        result = sympy.nan
        for value, condition in reversed(pieces):
            result = Where(condition, value, result)
        return result

    return expression.replace(sympy.Piecewise, chosen)


class Opaque:
    """Stand-ins for the parts that algebra cannot simplify. SymPy would walk them at each step."""

    def __init__(self) -> None:
        self.stand_ins: dict[sympy.MatrixExpr, sympy.MatrixSymbol] = {}

    def __call__(self, matrix: sympy.MatrixExpr) -> sympy.MatrixSymbol:
        name = f"opaque part {len(self.stand_ins)}"
        return self.stand_ins.setdefault(matrix, sympy.MatrixSymbol(name, *matrix.shape))

    @staticmethod
    def revealed(
        expressions: Sequence[sympy.Basic], parts: Mapping[sympy.MatrixSymbol, sympy.MatrixExpr]
    ) -> list[sympy.Basic]:
        """With the parts, of which later ones may hold earlier stand-ins, in place of those."""
        plain: dict[sympy.Basic, sympy.Basic] = {}
        safe: dict[sympy.Basic, sympy.Basic] = {}

        def filled(x: sympy.Basic) -> sympy.Basic:
            return x.xreplace(safe if x.has(sympy.Piecewise, sympy.Sum) else plain)

        for stand_in, part in parts.items():
            plain[stand_in], safe[stand_in] = filled(part), sealed(part).xreplace(safe)
        return list(map(filled, expressions))
