"""Ops that are small algorithms rather than loop nests, written straight in the loop IR.

Each takes the scope, the node, and pointers to the C-ordered operands and then to the results.
`planning.native_ops.is_native` says for which nodes they serve.
"""

from collections.abc import Callable

from gradsmith.backends.native.routines import blas, linear_algebra, searching

ROUTINES: dict[str, Callable[..., None]] = {
    "contract": blas.product,
    "factorise": linear_algebra.factorise,
    "lu": linear_algebra.factorise,
    "unless_singular": linear_algebra.unless_singular,
    "factored_solve": linear_algebra.factored_solve,
    "factored_inverse": linear_algebra.factored_inverse,
    "factored_slogdet": linear_algebra.factored_slogdet,
    "cofactor_from_inverse": linear_algebra.cofactor_from_inverse,
    "cholesky": linear_algebra.cholesky,
    "solve_triangular": linear_algebra.solve_triangular,
    "argsort": searching.argsort,
    "order_statistic": searching.order_statistic,
    "searchsorted": searching.searchsorted,
    "interp": searching.interp,
    "flatnonzero": searching.flatnonzero,
    "others_product": searching.others_product,
}
