"""The rules by which a value comes from the library and its derivatives from a formula."""

from __future__ import annotations

from gradsmith.rewrite.rule import Example, decomposition, vjp_rule
from gradsmith.symbolic.ops.library_kernels import anchored, with_value
from gradsmith.symbolic.tracer.tensor import Tensor

_EXAMPLES = [Example(with_value, "ij", "ij")]


@vjp_rule(anchored, examples=_EXAMPLES)
def anchored_vjp(
    g: Tensor, out: Tensor, value: Tensor, formula: Tensor, anchor: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return g, g, -g


@decomposition(anchored, keeps_derivatives=False, examples=_EXAMPLES)
def anchored_is_the_value(value: Tensor, formula: Tensor, anchor: Tensor) -> Tensor:
    return value
