"""Roots of products with a fixed factor of 0, such as sqrt(D * t) or (t / tau) ** k at t = 0.

The root's slope is infinite there, but the product does not move, so the gradient is 0.
"""

from __future__ import annotations

from gradsmith.rewrite.rule import Example, Found, decomposition, stability, vjp_rule
from gradsmith.rewrite.templates import Request
from gradsmith.symbolic.node import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.activations import radicand_product, radicand_quotient
from gradsmith.symbolic.tensor import Tensor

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
