"""The rules of the ops that keep a cotangent out of fixed elements."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.rule import Cotangents, Pair, decomposition, vjp_rule
from gradsmith.rewrite.rules.arithmetic import contract_vjp, gated
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.contraction import UNMASKED, Subscripts, contract
from gradsmith.symbolic.ops.holding import (
    Extreme,
    Gates,
    gated_contract,
    gated_divide,
    gated_multiply,
    pin,
    pin_grad,
)
from gradsmith.symbolic.ops.shape import zero_cotangent
from gradsmith.symbolic.ops.ufuncs import isinf
from gradsmith.symbolic.tracer.tensor import Tensor

_PRODUCTS = [Example(lambda x, y: gated_multiply(x, y, gates=(False, True)), "i", "i")]
_MATRIX_TIMES_VECTOR = Subscripts((0, 1), (1,), (0,))
_CONTRACTIONS = [
    Example(
        lambda a, b: gated_contract(a, b, subscripts=_MATRIX_TIMES_VECTOR, gates=(True, False)),
        "ij",
        "j",
    )
]


def _at_each_extreme(op: Op) -> list[Example]:
    return [Example(lambda x, y, at=at: op(x, y, at=at), "i", "i") for at in ("zero", "infinity")]


@tried_on_each(_PRODUCTS)
@vjp_rule(gated_multiply)
def gated_multiply_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, gates: Gates) -> Pair:
    return gated(g, y) if gates[1] else g * y, gated(g, x) if gates[0] else g * x


@tried_on_each(_PRODUCTS)
@decomposition(gated_multiply)
def gated_multiply_is_product(x: Tensor, y: Tensor, *, gates: Gates) -> Tensor:
    return x * y


@vjp_rule(gated_divide)
def gated_divide_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    return g / y, -gated(g / y, out)


@decomposition(gated_divide)
def gated_divide_is_quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y


@tried_on_each(_CONTRACTIONS)
@vjp_rule(gated_contract)
def gated_contract_vjp(
    g: Tensor, out: Tensor, a: Tensor, b: Tensor, *, subscripts: Subscripts, gates: Gates
) -> Pair:
    return contract_vjp._function(g, out, a, b, subscripts=subscripts, masks=gates)


@tried_on_each(_CONTRACTIONS)
@decomposition(gated_contract)
def gated_contract_is_contraction(
    a: Tensor, b: Tensor, *, subscripts: Subscripts, gates: Gates
) -> Tensor:
    return contract(a, b, subscripts=subscripts, masks=UNMASKED)


@tried_on_each(_at_each_extreme(pin))
@vjp_rule(pin)
def pin_vjp(g: Tensor, out: Tensor, x: Tensor, holder: Tensor, *, at: Extreme) -> Cotangents:
    return pin_grad(g, holder, at=at), zero_cotangent(holder._type)


@tried_on_each(_at_each_extreme(pin))
@decomposition(pin, keeps_derivatives=False)
def pin_is_its_operand(x: Tensor, holder: Tensor, *, at: Extreme) -> Tensor:
    return x


def _holds(holder: Tensor, at: Extreme) -> Tensor:
    return ew.equal(holder, 0) if at == "zero" else isinf(holder)


@tried_on_each(_at_each_extreme(pin_grad))
@vjp_rule(pin_grad, discards=True)
def pin_grad_vjp(g: Tensor, out: Tensor, x: Tensor, holder: Tensor, *, at: Extreme) -> Pair:
    """If the holder moves, so does the element, and nothing here says how fast."""
    unknown = ew.where(_holds(holder, at), g.dtype.type(np.nan), 0)
    return pin_grad(g, holder, at=at), gated(g, unknown)


@tried_on_each(_at_each_extreme(pin_grad))
@decomposition(pin_grad, keeps_derivatives=False)
def pin_grad_is_selection(g: Tensor, holder: Tensor, *, at: Extreme) -> Tensor:
    return ew.where(ew.logical_not(_holds(holder, at)), g, 0)
