"""The rules of the ops that the analysis of scaled exponentials writes."""

from __future__ import annotations

from collections.abc import Callable

from gradsmith.rewrite.rule import (
    Cotangents,
    decomposition,
    vjp_rule,
)
from gradsmith.rewrite.rules.examples import Example, tried_on_each
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import exp_share, over_exp_sum, over_growth, shifted
from gradsmith.symbolic.tracer.tensor import Tensor


@vjp_rule(shifted)
def shifted_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return g


@decomposition(shifted)
def shifted_is_its_operand(x: Tensor) -> Tensor:
    return x


# ---- division by a function that grows exponentially, as in Planck's law or a soliton
#
# The chain rule passes through the square of the quotient, which underflows, and then multiplies by
# a slope that overflows. The slope of the denominator's logarithm does neither.

# Each takes (g, x) and gives g times the slope of the logarithm of the named function.
_LOG_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exp": lambda g, x: g,
    **dict.fromkeys(("expm1", "one_minus_exp"), lambda g, x: -over_growth(g, -x, of="expm1")),
    "cosh": lambda g, x: g * uf.tanh(x),
    "sinh": lambda g, x: g / uf.tanh(x),
}
_EXAMPLES = [Example(lambda y, x, of=of: over_growth(y, x, of=of), "i", "i") for of in _LOG_SLOPES]


@tried_on_each(_EXAMPLES)
@vjp_rule(over_growth)
def over_growth_vjp(g: Tensor, out: Tensor, y: Tensor, x: Tensor, *, of: str) -> Cotangents:
    return over_growth(g, x, of=of), -_LOG_SLOPES[of](g * out, x)


@tried_on_each(_EXAMPLES)
@decomposition(over_growth)
def over_growth_is_quotient(y: Tensor, x: Tensor, *, of: str) -> Tensor:
    return y / (0 - uf.expm1(x) if of == "one_minus_exp" else BUILT_IN_OPS[of](x))


# ---- y / (c + k * exp(x)), as in logistic growth and the Fermi and Bose distributions


@vjp_rule(over_exp_sum)
def over_exp_sum_vjp(
    g: Tensor, out: Tensor, y: Tensor, x: Tensor, c: Tensor, k: Tensor
) -> Cotangents:
    pull, share = -(g * out), exp_share(x, c, k)
    return over_exp_sum(g, x, c, k), pull * (k * share), over_exp_sum(pull, x, c, k), pull * share


@decomposition(over_exp_sum)
def over_exp_sum_is_quotient(y: Tensor, x: Tensor, c: Tensor, k: Tensor) -> Tensor:
    return y / (c + k * uf.exp(x))


@vjp_rule(exp_share)
def exp_share_vjp(g: Tensor, out: Tensor, x: Tensor, c: Tensor, k: Tensor) -> Cotangents:
    pull = g * out
    return pull * over_exp_sum(c, x, c, k), -over_exp_sum(pull, x, c, k), -pull * out


@decomposition(exp_share, keeps_derivatives=False)
def exp_share_in_range(x: Tensor, c: Tensor, k: Tensor) -> Tensor:
    """exp(x) / (c + k * exp(x)), with both parts divided by exp(x) where that is large."""
    low, high = ew.minimum(uf.exp(x), 1), ew.maximum(uf.exp(x), 1)
    return low / (c / high - (0 - k) * low)  # adding k = 0 would lose the sign of a zero
