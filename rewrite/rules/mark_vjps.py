"""VJPs of the marks that the recheck reads: gradients pass them unchanged."""

from __future__ import annotations

from gradsmith.rewrite.rule import Cotangents, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.ops.recheck_marks import derivative, rounding_level, varied
from gradsmith.symbolic.tracer.tensor import Tensor


@tried_on(lambda x: varied(x, level=1, number=0), "i")
@vjp_rule(varied)
def varied_vjp(g: Tensor, out: Tensor, x: Tensor, *, level: int, number: int) -> Tensor:
    return g


@tried_on(lambda slope, value: derivative(slope, value, level=1, axis=0), "i", "i")
@vjp_rule(derivative)
def derivative_vjp(
    g: Tensor, out: Tensor, slope: Tensor, *values: Tensor, level: int, axis: int
) -> Cotangents:
    return [g, *[None for _ in values]]


@tried_on(rounding_level, "i")
@vjp_rule(rounding_level)
def rounding_level_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g
