"""Solves with sparse matrices: their VJP, and how they share a factorisation."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import Example, ExampleShape, tried_on_each
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.sparse_solving import (
    Settings,
    sparse_factored_solve,
    sparse_factorise,
    sparse_solve,
)
from gradsmith.symbolic.tracer.tensor import Tensor


def _solve_example(shape: ExampleShape, *, transposed: bool) -> Example:
    def function(data: Tensor, b: Tensor) -> Tensor:
        rows, columns = np.array([0, 1, 2, 0, 2, 0]), np.array([0, 1, 2, 2, 1, 2])
        data = np.tanh(data) + np.array([4, 4, 4, 0, 0, 0], data.dtype)
        return sparse_solve(
            data, rows, columns, b, transposed=transposed, routine="splu", settings=()
        )

    return Example(function, (6,), shape)


_SOLVES = [_solve_example((3,), transposed=False), _solve_example((3, 2), transposed=True)]


def outer_at(u: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The entries of `u @ v.T` at these places, for two vectors or two matrices."""
    return reduce_sum.over(u[rows] * v[columns], range(1, u.ndim))


@tried_on_each(_SOLVES)
@vjp_rule(sparse_solve)
def sparse_solve_vjp(
    g: Tensor, out: Tensor, *operands: Tensor, transposed: bool, request: Request, **attrs: object
) -> Cotangents:
    data, rows, columns, _ = operands
    if attrs["routine"] == "spilu" and request.wanted[0]:
        raise MissingGradientError(
            "an incomplete factorisation (spilu) has no gradient for its matrix; use it as the "
            "preconditioner of an iterative solver, or use splu"
        )
    back = sparse_solve(data, rows, columns, g, transposed=not transposed, **attrs)
    if request.masked[0]:  # a solve would spread NaN over the zeros of a discarded result
        is_finite = np.isfinite(data).all()
        back = ew.where(is_finite, back, g * ew.where(is_finite, 0, np.nan))
    by_row, by_column = (out, -back) if transposed else (-back, out)
    return outer_at(by_row, by_column, rows, columns), None, None, back


@tried_on_each(_SOLVES)
@decomposition(sparse_solve, keeps_derivatives=False)
def sparse_solve_by_factors(
    *operands: Tensor, transposed: bool, routine: str, settings: Settings
) -> Tensor:
    *matrix, b = operands
    size = b._type.shape[0]
    (factors,) = sparse_factorise(*matrix, size=size, routine=routine, settings=settings)
    return sparse_factored_solve(factors, b, transposed=transposed, warns=routine == "spsolve")
