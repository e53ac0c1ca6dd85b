"""Keeping a VJP rule from being differentiated beyond the order to which it holds.

Its cotangents are multiplied by a 1 that depends on the op's operands, and whose derivative is
refused. Forward mode differentiates a backward pass only for its cotangents, so it never meets
that. Lowering puts the plain number in its place.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gradsmith.capture.tracing import is_float
from gradsmith.rewrite.rule import VjpRule, decomposition
from gradsmith.symbolic.errors import MissingGradientError
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor


class _Limit(Elementwise):
    """The constant that is the 1, or one of its derivatives, in a derivative of order `reached`."""

    def __init__(self, of: str, order: int, reached: int) -> None:
        super().__init__("order_limit", built_in=False)
        self._definition = of, order, reached

        def order_limit_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
            if reached == order:
                raise MissingGradientError(
                    f"the VJP rule of {of} was declared with order={order}, so there is no "
                    f"derivative of order {order + 1} through it"
                )
            return g * _limit(of, order, reached + 1)(x)

        @decomposition(self, keeps_derivatives=False)
        def order_limit_is_constant(x: Tensor) -> int:
            return int(reached == 1)

        self.vjp_rule = VjpRule(order_limit_vjp, self)

    def _reduce_in_payload(self) -> tuple[object, ...]:
        return _Limit, self._definition


_limit = functools.cache(_Limit)


def limited(cotangent: Operand, operands: Sequence[Tensor], name: str, order: int) -> Tensor:
    """`cotangent`, which the rule of the op `name` gave, good for derivatives up to `order`."""
    result = as_tensor(cotangent)
    point = sum(np.real(np.sum(x)) for x in operands if is_float(x))
    return result * cast_to(_limit(name, order, 1)(point), result.dtype)
