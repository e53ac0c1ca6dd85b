"""VJPs of arithmetic, selection and products."""

from __future__ import annotations

from gradsmith.rewrite.rule import Cotangents, Pair, vjp_rule
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.contraction import Subscripts, contract, contract_by
from gradsmith.symbolic.ops.shape import cast_to, zero_cotangent
from gradsmith.symbolic.tracer.tensor import Operand, Tensor

Masks = tuple[bool, bool]


def gated(g: Tensor, share: Tensor) -> Tensor:
    """`g * share`, where a share of zero discards even an infinite or NaN cotangent."""
    return ew.masked_multiply(g, share, masks=(False, True))


def masked_by_first(x: Operand, y: Operand) -> Tensor:
    return ew.masked_multiply(x, y, masks=(True, False))


@vjp_rule(ew.add, ew.accumulate)
def add_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g, g


@vjp_rule(ew.subtract)
def subtract_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g, -g


@vjp_rule(ew.negative)
def negative_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return -g


@vjp_rule(ew.multiply)
def multiply_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g * y, g * x


@vjp_rule(ew.square)
def square_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return 2 * g * x


@vjp_rule(ew.divide)
def divide_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g / y, -(g / y * out)  # x / y**2 would leave the range long before the result does


@vjp_rule(ew.conjugate)
def conjugate_vjp(g: Tensor, out: Tensor, z: Tensor) -> Tensor:
    return ew.conjugate(g)


@vjp_rule(ew.real)
def real_vjp(g: Tensor, out: Tensor, z: Tensor) -> Tensor:
    return cast_to(g, z.dtype)


@vjp_rule(ew.where, discards=True)
def where_vjp(g: Tensor, out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Cotangents:
    zero = zero_cotangent(g._type)
    return None, ew.where(condition, g, zero), ew.where(condition, zero, g)


@tried_on_each(
    [
        Example(lambda x, y, masks=masks: ew.masked_multiply(x, y, masks=masks), "i", "i")
        for masks in ((True, False), (False, True), (True, True))
    ]
)
@vjp_rule(ew.masked_multiply, discards=True)
def masked_multiply_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, masks: Masks) -> Pair:
    return gated(g, y) if masks[1] else g * y, gated(g, x) if masks[0] else g * x


@vjp_rule(ew.masked_divide, discards=True)
def masked_divide_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g / y, -gated(g, ew.masked_divide(out, y))


@tried_on(lambda a, b: contract_by(a, "ij", b, "jk", "ik"), "ij", "jk")
@tried_on(lambda a, b: contract_by(a, "bji", b, "kbj", "kib", (True, False)), "bji", "kbj")
@tried_on(lambda a, b: contract_by(a, "i", b, "j", "ji"), "i", "j")
@tried_on(lambda a, b: contract_by(a, "i", b, "i", ""), "i", "i")
@vjp_rule(contract, discards=lambda node: any(node.attrs.masks))
def contract_vjp(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, *, subscripts: Subscripts, masks: Masks
) -> Pair:
    left, right, result = subscripts
    return (
        contract_by(g, result, b, right, left, (False, masks[1])),
        contract_by(a, left, g, result, right, (masks[0], False)),
    )
