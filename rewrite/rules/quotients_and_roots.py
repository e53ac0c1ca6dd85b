"""Quotients and roots whose chain rule would multiply zero by infinity."""

from __future__ import annotations

from collections.abc import Callable

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import (
    Cotangents,
    Maybe,
    Pair,
    Sides,
    decomposition,
    on_reals,
    stability,
    vjp_rule,
)
from gradsmith.rewrite.rules.arithmetic import gated, masked_by_first
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import (
    exp_share,
    over_exp_sum,
    over_growth,
    radicand_product,
    radicand_quotient,
    radicand_square,
    tail_quotient,
)
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor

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


@stability("y / exp(x)", "y / expm1(x)", "y / cosh(x)", "y / sinh(x)", when=[on_reals])
def quotient_by_growth(match: Match, y: Tensor, x: Tensor) -> Tensor:
    return over_growth(y, x, of=match.root.operands[1].op.name)


@stability()
def over_one_minus_exp(y: Tensor, x: Tensor) -> Sides:
    return y / (0 - uf.expm1(x)), over_growth(y, x, of="one_minus_exp")


@tried_on_each(_EXAMPLES)
@vjp_rule(over_growth)
def over_growth_vjp(g: Tensor, out: Tensor, y: Tensor, x: Tensor, *, of: str) -> Cotangents:
    return over_growth(g, x, of=of), -_LOG_SLOPES[of](g * out, x)


@tried_on_each(_EXAMPLES)
@decomposition(over_growth)
def over_growth_is_quotient(y: Tensor, x: Tensor, *, of: str) -> Tensor:
    return y / (0 - uf.expm1(x) if of == "one_minus_exp" else BUILT_IN_OPS[of](x))


# ---- y / (c + k * exp(x)), as in logistic growth and the Fermi and Bose distributions


@stability(fallback=True)
def over_offset_exp(y: Tensor, x: Tensor, c: Tensor) -> Sides:
    return y / (c + uf.exp(x)), over_exp_sum(y, x, c, 1)


@stability(fallback=True)
def over_exp_less_offset(y: Tensor, x: Tensor, c: Tensor) -> Sides:
    return y / (uf.exp(x) - c), over_exp_sum(y, x, -c, 1)


@stability(fallback=True)
def over_offset_scaled_exp(y: Tensor, x: Tensor, c: Tensor, k: Tensor) -> Sides:
    return y / (c + k * uf.exp(x)), over_exp_sum(y, x, c, k)


@stability(fallback=True)
def over_squared_offset_exp(y: Tensor, x: Tensor, c: Tensor) -> Sides:
    return y / (c + uf.exp(x)) ** 2, over_exp_sum(over_exp_sum(y, x, c, 1), x, c, 1)


@stability(fallback=True)
def over_squared_offset_scaled_exp(y: Tensor, x: Tensor, c: Tensor, k: Tensor) -> Sides:
    return y / (c + k * uf.exp(x)) ** 2, over_exp_sum(over_exp_sum(y, x, c, k), x, c, k)


@stability(fallback=True)
def exp_over_offset_exp(x: Tensor, c: Tensor, k: Tensor) -> Sides:
    return over_exp_sum(uf.exp(x), x, c, k), exp_share(x, c, k)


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


# ---- roots of products with a fixed factor of 0, such as sqrt(D * t) or (t / tau) ** k at t = 0
#
# The root's slope is infinite there, but the product does not move, so the gradient is 0. The same
# holds for a distance of 0, and for a quotient that a fixed 0 or infinity holds at infinity.

_UNDER_A_ROOT: dict[Op, Op] = {ew.multiply: radicand_product, ew.divide: radicand_quotient}
_ROOTS = ["sqrt({})", "constant_power({})", "power({}, z)"]
_ROOTS += ["radicand_product({}, z)", "radicand_quotient({}, z)"]


@tried_on(lambda x, y: uf.constant_power(x * y, exponent=0.25), "i", "i")
@tried_on(lambda x, y: uf.constant_power(x / y, exponent=0.25), "i", "i")
@stability(
    *[root.format(inner) for inner in ("x * y", "x / y") for root in _ROOTS],
    "radicand_product(z, x * y)",
    when=[on_reals],
    fallback=True,
)
def product_under_a_root(match: Match, x: Tensor, y: Tensor, *_: Tensor) -> Maybe:
    root = match.root
    if not 0 < getattr(root.attrs, "exponent", 0.5) < 1:
        return None
    operands = [
        _UNDER_A_ROOT[node.op](x, y) if node.operands else Tensor(node) for node in root.operands
    ]
    return root.op(*operands, **dict(root.attrs))


def _distances(square: str) -> list[str]:
    x, y, z = map(square.format, "xyz")
    totals = [f"sum({x})", f"reshape(sum({x}))", f"{x} + {y}", f"{x} + {y} + {z}"]
    return [f"sqrt({total})" for total in totals]


@stability(*_distances("square({0})"), *_distances("{0} * {0}"), when=[on_reals], fallback=True)
def squares_under_a_root(match: Match, *_: Tensor) -> Tensor:
    def marked(node: Node) -> Node:
        is_square = node.op in (ew.square, ew.multiply)
        return radicand_square.node(node.operands[0]) if is_square else node

    return Tensor(transform([match.root], marked)[0])


@stability(
    "erf(x / y)", "erfc(x / y)", "ndtr(x / y)", "log_ndtr(x / y)", when=[on_reals], fallback=True
)
def quotient_under_a_flat_tail(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return match.root.op(tail_quotient(x, y))


@tried_on(lambda x, y, top, c: top / (c + uf.constant_power(x / y, exponent=3)), *"iiii")
@stability("top / (c + constant_power(x / y))", "top / (c + power(x / y, n))", when=[on_reals])
def hill_curve_at_zero_dose(
    match: Match, x: Tensor, y: Tensor, top: Tensor, c: Tensor, *n: Tensor
) -> Maybe:
    """Where the divisor is 0, the power does not move with the dividend or the exponent."""
    (power,) = match[uf.power] or match[uf.constant_power]
    x, *exponent = (ew.where(y == 0, stop_gradient(z), z) for z in (x, *n))
    return top / (c + power.op(radicand_quotient(x, y), *exponent, **dict(power.attrs)))


@vjp_rule(radicand_product)
def radicand_product_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request) -> Pair:
    x_moves, y_moves = request.wanted
    return g * y if y_moves else gated(g, y), g * x if x_moves else gated(g, x)


@vjp_rule(radicand_quotient)
def radicand_quotient_vjp(
    g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request
) -> Pair:
    return g / y, -(g / y * out if request.wanted[0] else gated(g / y, out))


@decomposition(radicand_product)
def radicand_product_is_product(x: Tensor, y: Tensor) -> Tensor:
    return x * y


@decomposition(radicand_quotient)
def radicand_quotient_is_quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y


@vjp_rule(radicand_square)
def radicand_square_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return gated(2 * g, x)


@decomposition(radicand_square)
def radicand_square_is_square(x: Tensor) -> Tensor:
    return ew.square(x)


@vjp_rule(tail_quotient)
def tail_quotient_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    pull = ew.masked_divide(g, y)
    return pull, -masked_by_first(pull, out)


@decomposition(tail_quotient)
def tail_quotient_is_quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y
