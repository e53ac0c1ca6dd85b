"""Showing the recheck one call of a solver's function, since it cannot look inside a solver.

A guard that holds all along a solution or a range, as for an ODE at rest, holds at any one place.
"""

from __future__ import annotations

from collections.abc import Callable

from gradsmith.rewrite.rule import decomposition, vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.rewrite.wide.suspects import tie_test
from gradsmith.symbolic.ir.graph import Body, all_nodes
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.ops.solving import like_first
from gradsmith.symbolic.tracer.tensor import Tensor


def _first(result: Array, sample: Array) -> Array:
    return result


# Takes (result, sample) and gives the result. Only the tests inside the sample are ever computed.
sampled = Op("sampled", like_first, reference=_first)


def with_sample(result: Tensor, function: Body, call: Callable[[], Tensor]) -> Tensor:
    """A solver's result, beside `call()` of its function if that has a guard or a kink."""
    if not any(map(tie_test, all_nodes(function.outputs))):
        return result
    return sampled(result, stop_gradient(call()))


@tried_on(sampled, "i", "i")
@vjp_rule(sampled)
def sampled_vjp(g: Tensor, out: Tensor, result: Tensor, sample: Tensor) -> tuple[Tensor, None]:
    return g, None


@tried_on(sampled, "i", "i")
@decomposition(sampled, keeps_derivatives=False)
def sampled_is_the_result(result: Tensor, sample: Tensor) -> Tensor:
    return result
