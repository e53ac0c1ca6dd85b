"""The op on each value that a custom VJP reads from outside, to catch a gradient that needs it."""

from gradsmith.rewrite.rule import VjpRule, decomposition
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.tracer.tensor import Tensor


def _refuse_closure(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    raise TraceError(
        "a custom VJP closes over a value that is being differentiated; pass it as an argument"
    )


CLOSED_OVER = Elementwise("closed_over", built_in=False)
CLOSED_OVER.vjp_rule = VjpRule(_refuse_closure, CLOSED_OVER)


@decomposition(CLOSED_OVER, keeps_derivatives=False)
def closed_over_is_its_value(x: Tensor) -> Tensor:
    return x
