"""The Cholesky factor as a matrix expression, which SymPy lacks."""

from __future__ import annotations

import sympy


class Cholesky(sympy.MatrixExpr):  # type: ignore[misc]
    """The lower factor of the symmetric matrix that has its argument's lower triangle."""

    @property
    def shape(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.args[0].shape

    def doit(self, **hints: object) -> sympy.MatrixExpr:
        matrix = self.args[0].doit(**hints)
        if matrix.has(sympy.MatrixSymbol) or not sympy.sympify(self.rows).is_Integer:
            return Cholesky(matrix)
        return _factor(matrix)

    def _entry(self, i: sympy.Expr, j: sympy.Expr, **_: object) -> sympy.Expr:
        if sympy.sympify(self.rows).is_Integer:
            return _factor(self.args[0])[i, j]
        return sympy.matrices.expressions.matexpr.MatrixElement(self, i, j)


@sympy.cacheit  # type: ignore[misc]
def _factor(matrix: sympy.MatrixExpr) -> sympy.ImmutableMatrix:
    entries = matrix.as_explicit().doit()
    full = sympy.ImmutableMatrix(*entries.shape, lambda i, j: entries[max(i, j), min(i, j)])
    return full.cholesky(hermitian=False)
