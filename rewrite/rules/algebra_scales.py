"""Signs, constant factors and like terms. The engine is told that operands commute, so each
pattern is written in one order.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradsmith.rewrite.rule import Example, Found, algebra
from gradsmith.rewrite.rules.algebra_layout import repeated
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.elementwise import accumulate
from gradsmith.symbolic.ops.shape import broadcast
from gradsmith.symbolic.tracer.tensor import Tensor

Maybe = Tensor | None


def scale_of(*nodes: Node) -> Any:
    """The product of constants that may move through products: real, and of a size that cannot
    turn an ordinary value into zero or infinity. Otherwise None.
    """
    values = [fill_value(node) for node in nodes]
    if any(value is None or value.dtype.kind != "f" for value in values):
        return None
    limit = float(np.finfo(values[0].dtype).max) ** 0.125
    sizes = [abs(float(value)) for value in values]
    if not all(1 / limit < size < limit for size in (*sizes, math.prod(sizes))):
        return None
    return math.prod(map(float, values))


def scaled(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else factor * x


def _masked(x: Any, y: Any, masks: tuple[bool, bool] = (True, False)) -> Tensor:
    return ew.masked_multiply(x, y, masks=masks)


def _same_op(node: Node, *operands: Any) -> Tensor:
    return node.op(*operands, **dict(node.attrs))


@algebra(*[Example(op, "i", "i") for op in ew.COMMUTATIVE])
def operands_commute(found: Found, x: Tensor, y: Tensor) -> Tensor:
    return found.root.op(y, x)


@algebra(Example(_masked, "i", "i"))
def masked_operands_commute(found: Found, x: Tensor, y: Tensor) -> Tensor:
    return _masked(y, x, found.root.attrs.masks[::-1])


@algebra(Example(lambda x: 1 * x, "i"), Example(lambda x: -1 * x, "i"))
def unit_factors_vanish(found: Found, x: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return x if factor == 1 else -x if factor == -1 else None


@algebra(Example(lambda x: -x, "i"))
def negation_is_a_factor(found: Found, x: Tensor) -> Maybe:
    return -1 * x if x.dtype.kind == "f" else None


@algebra(Example(lambda x: x / 8, "i"))
def halving_is_a_factor(found: Found, x: Tensor) -> Maybe:
    """Only a power of two has an exact reciprocal."""
    divisor = scale_of(*found[constant])
    return scaled(1 / divisor, x) if divisor and abs(math.frexp(divisor)[0]) == 0.5 else None


@algebra(Example(lambda x, y: x + -y, "i", "i"), Example(lambda x, y: accumulate(x, -y), "i", "i"))
def adding_a_negative_subtracts(found: Found, x: Tensor, y: Tensor) -> Tensor:
    return x - y


@algebra()
def subtracting_a_negative_adds(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x - -y, x + y


@algebra()
def product_with_itself_is_square(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * x, ew.square(x)


@algebra(Example(lambda x: 2 * (3 * x), "i"), reorders=True, one_way=True)
def factors_combine(found: Found, x: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return None if factor is None else scaled(factor, x)


@algebra(
    Example(lambda x, y: (3 * x) * y, "i", "i"),
    Example(lambda x, y: _masked(3 * x, y), "i", "i"),
    Example(lambda x, y: (3 * x) / y, "i", "i"),
    reorders=True,
    one_way=True,
)
def factor_leaves_product(found: Found, x: Tensor, y: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return None if factor is None else scaled(factor, _same_op(found.root, x, y))


@algebra(
    Example(lambda s, y: 3 * (repeated(s) * y), (2,), (3, 2)),
    Example(lambda s, y: 3 * _masked(repeated(s), y), (2,), (3, 2)),
    reorders=True,
)
def factor_joins_a_repeated_factor(found: Found, s: Tensor, y: Tensor) -> Maybe:
    """The only way back into a product: any other would multiply the forms of a long one."""
    factor = scale_of(*found[constant])
    if factor is None:
        return None
    return _same_op(found.root.operands[1], _same_op(found[broadcast][0], scaled(factor, s)), y)


@algebra(Example(lambda x: 2 * (3 / x), "i"), reorders=True)
def factor_joins_a_constant_dividend(found: Found, x: Tensor) -> Maybe:
    factor = scale_of(*found[constant])
    return None if factor is None else factor / x


@algebra(Example(lambda x: _masked(x, 3), "i"), Example(lambda x: ew.masked_divide(x, 3), "i"))
def ordinary_constants_need_no_mask(found: Found, x: Tensor) -> Maybe:
    """Zero times such a constant is zero already, and the constant itself discards nothing."""
    (node,) = found[constant]
    if not (np.isfinite(node.attrs.value.array).all() and node.attrs.value.array.all()):
        return None
    return x / Tensor(node) if found.root.op is ew.masked_divide else x * Tensor(node)


@algebra(Example(lambda y: ew.masked_divide(3, y), "i"))
def ordinary_dividends_need_no_mask(found: Found, y: Tensor) -> Maybe:
    (node,) = found[constant]
    return Tensor(node) / y if node.attrs.value.array.all() else None


@algebra()
def twice_the_same_term(x: Tensor) -> tuple[Tensor, Tensor]:
    return accumulate(x, x), 2 * x


@algebra(
    Example(lambda x: accumulate(2 * x, 3 * x), "i"),
    Example(lambda x: accumulate(3 * x, x), "i"),
    reorders=True,
)
def like_terms_collect(found: Found, x: Tensor) -> Maybe:
    factors = [scale_of(t.operands[0]) if t.operands else 1.0 for t in found.root.operands]
    return None if None in factors or not sum(factors) else scaled(sum(factors), x)


@algebra(Example(lambda x, y: accumulate(3 * x, -3 * y), "i", "i"), reorders=True)
def equal_factors_leave_terms(found: Found, x: Tensor, y: Tensor) -> Maybe:
    first, second = map(scale_of, found[constant])
    if first is None or second is None or abs(first) != abs(second) or abs(first) == 1:
        return None
    return first * (accumulate(x, y) if first == second else x - y)


@algebra(reorders=True)
def common_factor_leaves_terms(a: Tensor, b: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return accumulate(a * x, b * x), accumulate(a, b) * x


@algebra(
    Example(
        lambda a, b, x: accumulate(*[_masked(y, x, (False, True)) for y in (a, b)]), "i", "i", "i"
    ),
    reorders=True,
)
def common_mask_leaves_terms(found: Found, a: Tensor, b: Tensor, x: Tensor) -> Maybe:
    masks = {term.attrs.masks for term in found.root.operands}
    return _masked(accumulate(a, b), x, (False, True)) if masks == {(False, True)} else None
