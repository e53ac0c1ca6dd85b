"""VJPs of orthogonal polynomials and hypergeometric functions: a slope shifts the parameters."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, VjpRule, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.partial_derivatives import slope
from gradsmith.symbolic.tracer.tensor import Tensor


def _tried_on_degrees(op: Elementwise, count: int) -> Callable[[VjpRule], VjpRule]:
    return tried_on(lambda *x: op(np.array([0, 1, 2, 5]), *x), *[(4,)] * count, dtype=float)


def _lowered(op: Elementwise, n: Tensor, *operands: Tensor | float) -> Tensor:
    """The polynomial of degree n - 1, which is 0 below a constant."""
    return ew.where(n == 0, 0, op(ew.where(n == 0, 1, n) - 1, *operands))


def _for_parameters(op: Elementwise, g: Tensor, request: Request, *operands: Tensor) -> Cotangents:
    """The cotangents of all operands but the last."""
    if request.wanted[0]:
        raise MissingGradientError(
            "an orthogonal polynomial has no gradient for its degree; pass an int, or put it "
            "behind gs.stop_gradient"
        )
    return [
        g * slope(op, i, *operands) if wanted else None
        for i, wanted in enumerate(request.wanted[:-1])
    ]


@_tried_on_degrees(sp.eval_chebyt, 1)
@vjp_rule(sp.eval_chebyt)
def eval_chebyt_vjp(
    g: Tensor, out: Tensor, n: Tensor, x: Tensor, *, request: Request
) -> Cotangents:
    for_x = g * abs(n) * _lowered(sp.eval_gegenbauer, abs(n), 1.0, x)
    return [*_for_parameters(sp.eval_chebyt, g, request, n, x), for_x]


@_tried_on_degrees(sp.eval_hermite, 1)
@vjp_rule(sp.eval_hermite)
def eval_hermite_vjp(g: Tensor, out: Tensor, n: Tensor, x: Tensor) -> Cotangents:
    return None, 2 * n * g * _lowered(sp.eval_hermite, n, x)


@_tried_on_degrees(sp.eval_gegenbauer, 2)
@vjp_rule(sp.eval_gegenbauer)
def eval_gegenbauer_vjp(
    g: Tensor, out: Tensor, n: Tensor, alpha: Tensor, x: Tensor, *, request: Request
) -> Cotangents:
    for_x = 2 * alpha * g * _lowered(sp.eval_gegenbauer, n, alpha + 1, x)
    return [*_for_parameters(sp.eval_gegenbauer, g, request, n, alpha, x), for_x]


@_tried_on_degrees(sp.eval_genlaguerre, 2)
@vjp_rule(sp.eval_genlaguerre)
def eval_genlaguerre_vjp(
    g: Tensor, out: Tensor, n: Tensor, alpha: Tensor, x: Tensor, *, request: Request
) -> Cotangents:
    for_x = -g * _lowered(sp.eval_genlaguerre, n, alpha + 1, x)
    return [*_for_parameters(sp.eval_genlaguerre, g, request, n, alpha, x), for_x]


@_tried_on_degrees(sp.eval_jacobi, 3)
@vjp_rule(sp.eval_jacobi)
def eval_jacobi_vjp(
    g: Tensor, out: Tensor, n: Tensor, a: Tensor, b: Tensor, x: Tensor, *, request: Request
) -> Cotangents:
    for_x = 0.5 * (n + a + b + 1) * g * _lowered(sp.eval_jacobi, n, a + 1, b + 1, x)
    return [*_for_parameters(sp.eval_jacobi, g, request, n, a, b, x), for_x]


def _hypergeometric_rule(op: Elementwise, *parameters: int) -> None:
    def hypergeometric_vjp(
        g: Tensor, out: Tensor, *operands: Tensor, request: Request
    ) -> Cotangents:
        if any(request.wanted[:-1]):
            raise MissingGradientError(
                f"scipy.special.{op.name} has a gradient only for its last argument; put the "
                "others behind gs.stop_gradient, or use gs.custom_vjp"
            )
        *above, below, x = operands
        factor = math.prod(above) / below
        shifted = op(*[a + 1 for a in above], below + 1, x)
        # Where the series ends with its first term, the shifted one may have a pole.
        return [*[None] * len(parameters), g * ew.where(factor == 0, 0, factor * shifted)]

    example = lambda x: op(*map(np.int64, parameters), x)
    tried_on(example, (4,), dtype=float)(vjp_rule(op)(hypergeometric_vjp))


_hypergeometric_rule(sp.hyp0f1, 2)
_hypergeometric_rule(sp.hyp1f1, 2, 3)
_hypergeometric_rule(sp.hyp2f1, 1, 2, 4)
