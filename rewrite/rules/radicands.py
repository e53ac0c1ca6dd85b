"""Roots of products with a fixed factor of 0, such as sqrt(D * t) or (t / tau) ** k at t = 0.

The root's slope is infinite there, but the product does not move, so the gradient is 0. The same
holds for a distance of 0, and for a quotient that a fixed 0 or infinity holds at infinity.
"""

from __future__ import annotations

from collections.abc import Callable

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Example, Found, decomposition, stability, vjp_rule
from gradsmith.rewrite.rules.algebra_layout import column
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import (
    radicand_product,
    radicand_quotient,
    radicand_square,
    tail_quotient,
)
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor

Pair = tuple[Tensor, Tensor]
_UNDER_A_ROOT: dict[Op, Op] = {ew.multiply: radicand_product, ew.divide: radicand_quotient}


@stability(
    *[
        example
        for op in _UNDER_A_ROOT
        for example in (
            Example(lambda x, y, op=op: uf.sqrt(op(x, y)), "i", "i"),
            Example(lambda x, y, op=op: uf.constant_power(op(x, y), exponent=0.25), "i", "i"),
            Example(lambda x, y, z, op=op: uf.power(op(x, y), z), "i", "i", "i"),
            Example(lambda x, y, z, op=op: radicand_product(op(x, y), z), "i", "i", "i"),
            Example(lambda x, y, z, op=op: radicand_quotient(op(x, y), z), "i", "i", "i"),
        )
    ],
    Example(lambda x, y, z: radicand_product(z, x * y), "i", "i", "i"),
    fallback=True,
)
def product_under_a_root(found: Found, x: Tensor, y: Tensor, *_: Tensor) -> Tensor | None:
    root = found.root
    if x.dtype.kind != "f" or not 0 < getattr(root.attrs, "exponent", 0.5) < 1:
        return None
    operands = [
        _UNDER_A_ROOT[node.op](x, y) if node.operands else Tensor(node) for node in root.operands
    ]
    return root.op(*operands, **dict(root.attrs))


def _distances(square: Callable[[Tensor], Tensor]) -> list[Example]:
    return [
        Example(lambda x: uf.sqrt(reduce_sum(square(x), axes=(1,))), "ij"),
        Example(lambda x: uf.sqrt(column(reduce_sum(square(x), axes=(1,)))), "ij"),
        Example(lambda x, y: uf.sqrt(square(x) + square(y)), "i", "i"),
        Example(lambda x, y, z: uf.sqrt(square(x) + square(y) + square(z)), "i", "i", "i"),
    ]


@stability(*_distances(ew.square), *_distances(lambda x: x * x), fallback=True)
def squares_under_a_root(found: Found, x: Tensor, *_: Tensor) -> Tensor | None:
    def marked(node: Node) -> Node:
        is_square = node.op in (ew.square, ew.multiply)
        return radicand_square.node(node.operands[0]) if is_square else node

    return Tensor(transform([found.root], marked)[0]) if x.dtype.kind == "f" else None


@stability(
    *[
        Example(lambda x, y, op=op: op(x / y), "i", "i")
        for op in (sp.erf, sp.erfc, sp.ndtr, sp.log_ndtr)
    ],
    fallback=True,
)
def quotient_under_a_flat_tail(found: Found, x: Tensor, y: Tensor) -> Tensor | None:
    return found.root.op(tail_quotient(x, y)) if x.dtype.kind == "f" else None


@stability(
    Example(lambda x, y, top, c: top / (c + uf.constant_power(x / y, exponent=3)), *"iiii"),
    Example(lambda x, y, top, c, n: top / (c + uf.power(x / y, n)), *"iiiii"),
)
def hill_curve_at_zero_dose(
    found: Found, x: Tensor, y: Tensor, top: Tensor, c: Tensor, *n: Tensor
) -> Tensor | None:
    """Where the divisor is 0, the power does not move with the dividend or the exponent."""
    if x.dtype.kind != "f":
        return None
    (power,) = found[uf.power] or found[uf.constant_power]
    x, *exponent = (ew.where(y == 0, stop_gradient(z), z) for z in (x, *n))
    return top / (c + power.op(radicand_quotient(x, y), *exponent, **dict(power.attrs)))


def _times(g: Tensor, factor: Tensor, *, moves: bool) -> Tensor:
    return g * factor if moves else ew.masked_multiply(g, factor, masks=(False, True))


@vjp_rule(radicand_product)
def radicand_product_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request) -> Pair:
    return _times(g, y, moves=request.wanted[1]), _times(g, x, moves=request.wanted[0])


@vjp_rule(radicand_quotient)
def radicand_quotient_vjp(
    g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, request: Request
) -> Pair:
    return g / y, -_times(g / y, out, moves=request.wanted[0])


@decomposition(radicand_product)
def radicand_product_is_product(x: Tensor, y: Tensor) -> Tensor:
    return x * y


@decomposition(radicand_quotient)
def radicand_quotient_is_quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y


@vjp_rule(radicand_square)
def radicand_square_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return _times(2 * g, x, moves=False)


@decomposition(radicand_square)
def radicand_square_is_square(x: Tensor) -> Tensor:
    return ew.square(x)


@vjp_rule(tail_quotient)
def tail_quotient_vjp(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Pair:
    pull = ew.masked_divide(g, y)
    return pull, -ew.masked_multiply(pull, out, masks=(True, False))


@decomposition(tail_quotient)
def tail_quotient_is_quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y
