"""Roots of products with a fixed factor of 0, such as sqrt(D * t) or (t / tau) ** k at t = 0.

The root's slope is infinite there, but the product does not move, so the gradient is 0. The same
holds for a distance of 0, and for a quotient that a fixed 0 or infinity holds at infinity.
"""

from __future__ import annotations

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Pair, decomposition, on_reals, stability, vjp_rule
from gradsmith.rewrite.rules.arithmetic import gated, masked_by_first
from gradsmith.rewrite.rules.examples import column, row_sums, tried_on
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import (
    radicand_product,
    radicand_quotient,
    radicand_square,
    tail_quotient,
)
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor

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


@tried_on(lambda x: uf.sqrt(row_sums(x**2)), "ij")
@tried_on(lambda x: uf.sqrt(row_sums(x * x)), "ij")
@tried_on(lambda x: uf.sqrt(column(row_sums(x**2))), "ij")
@tried_on(lambda x: uf.sqrt(column(row_sums(x * x))), "ij")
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
@tried_on(lambda x, y, top, c, n: top / (c + uf.power(x / y, n)), *"iiiii")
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
