"""Signs, constant factors and like terms. The engine is told that operands commute, so each
pattern is written in one order.
"""

from __future__ import annotations

import math

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Sides, algebra, on_reals
from gradsmith.rewrite.rules.arithmetic import gated, masked_by_first
from gradsmith.rewrite.rules.examples import repeated, tried_on
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.elementwise import accumulate
from gradsmith.symbolic.ops.shape import broadcast
from gradsmith.symbolic.tracer.tensor import Tensor


def scale_of(*nodes: Node) -> float | None:
    """The product of constants that may move through products: real, and of a size that cannot
    turn an ordinary value into zero or infinity. Otherwise None.
    """
    factors = [float(x) for x in map(fill_value, nodes) if isinstance(x, np.floating)]
    if len(factors) < len(nodes):
        return None
    limit = float(np.finfo(nodes[0].type.dtype).max) ** 0.125
    product = math.prod(factors)
    return product if all(1 / limit < abs(x) < limit for x in (*factors, product)) else None


def has_scale(match: Match) -> bool:
    """A guard: the match's constants may move through products."""
    return scale_of(*match[constant]) is not None


def scale(match: Match) -> float:
    """The product of the constants of a match that `has_scale`."""
    return math.prod(node.attrs.value.array.item(0) for node in match[constant])


def scaled(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else factor * x


def _same_op(node: Node, *operands: Tensor) -> Tensor:
    return node.op(*operands, **dict(node.attrs))


@algebra("x + y", "x * y", "accumulate(x, y)")
def operands_commute(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return match.root.op(y, x)


@algebra("masked_multiply(x, y)")
def masked_operands_commute(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return ew.masked_multiply(y, x, masks=match.root.attrs.masks[::-1])


@tried_on(lambda x: 1 * x, "i")
@tried_on(lambda x: -1 * x, "i")
@algebra("constant * x")
def unit_factors_vanish(match: Match, x: Tensor) -> Maybe:
    factor = scale_of(*match[constant])
    return x if factor == 1 else -x if factor == -1 else None


@algebra("-x", when=[on_reals])
def negation_is_a_factor(match: Match, x: Tensor) -> Tensor:
    return -1 * x


@tried_on(lambda x: x / 8, "i")
@algebra("x / constant")
def halving_is_a_factor(match: Match, x: Tensor) -> Maybe:
    """Only a power of two has an exact reciprocal."""
    divisor = scale_of(*match[constant])
    return scaled(1 / divisor, x) if divisor and abs(math.frexp(divisor)[0]) == 0.5 else None


@algebra("x + -y", "accumulate(x, -y)")
def adding_a_negative_subtracts(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return x - y


@algebra()
def subtracting_a_negative_adds(x: Tensor, y: Tensor) -> Sides:
    return x - -y, x + y


@algebra()
def product_with_itself_is_square(x: Tensor) -> Sides:
    return x * x, ew.square(x)


@algebra("constant * (constant * x)", when=[has_scale], reorders=True, one_way=True)
def factors_combine(match: Match, x: Tensor) -> Tensor:
    return scaled(scale(match), x)


@algebra(
    "constant * x * y",
    "masked_multiply(constant * x, y)",
    "constant * x / y",
    when=[has_scale],
    reorders=True,
    one_way=True,
)
def factor_leaves_product(match: Match, x: Tensor, y: Tensor) -> Tensor:
    return scaled(scale(match), _same_op(match.root, x, y))


@tried_on(lambda s, y: 3 * (repeated(s) * y), (2,), (3, 2))
@tried_on(lambda s, y: 3 * masked_by_first(repeated(s), y), (2,), (3, 2))
@algebra(
    "constant * (broadcast(s) * y)",
    "constant * masked_multiply(broadcast(s), y)",
    when=[has_scale],
    reorders=True,
)
def factor_joins_a_repeated_factor(match: Match, s: Tensor, y: Tensor) -> Tensor:
    """The only way back into a product: any other would multiply the forms of a long one."""
    factor = _same_op(match[broadcast][0], scaled(scale(match), s))
    return _same_op(match.root.operands[1], factor, y)


@algebra("constant * (constant / x)", when=[has_scale], reorders=True)
def factor_joins_a_constant_dividend(match: Match, x: Tensor) -> Tensor:
    return scale(match) / x


@algebra("masked_multiply(x, constant)", "masked_divide(x, constant)")
def ordinary_constants_need_no_mask(match: Match, x: Tensor) -> Maybe:
    """Zero times such a constant is zero already, and the constant itself discards nothing."""
    (node,) = match[constant]
    if not (np.isfinite(node.attrs.value.array).all() and node.attrs.value.array.all()):
        return None
    return x / Tensor(node) if match.root.op is ew.masked_divide else x * Tensor(node)


@algebra("masked_divide(constant, y)")
def ordinary_dividends_need_no_mask(match: Match, y: Tensor) -> Maybe:
    (node,) = match[constant]
    return Tensor(node) / y if node.attrs.value.array.all() else None


@algebra()
def twice_the_same_term(x: Tensor) -> Sides:
    return accumulate(x, x), 2 * x


@algebra("accumulate(constant * x, constant * x)", "accumulate(constant * x, x)", reorders=True)
def like_terms_collect(match: Match, x: Tensor) -> Maybe:
    first, second = (scale_of(t.operands[0]) if t.operands else 1.0 for t in match.root.operands)
    if first is None or second is None or first + second == 0:
        return None
    return scaled(first + second, x)


@tried_on(lambda x, y: accumulate(3 * x, -3 * y), "i", "i")
@algebra("accumulate(constant * x, constant * y)", reorders=True)
def equal_factors_leave_terms(match: Match, x: Tensor, y: Tensor) -> Maybe:
    first, second = map(scale_of, match[constant])
    if first is None or second is None or abs(first) != abs(second) or abs(first) == 1:
        return None
    return first * (accumulate(x, y) if first == second else x - y)


@algebra(reorders=True)
def common_factor_leaves_terms(a: Tensor, b: Tensor, x: Tensor) -> Sides:
    return accumulate(a * x, b * x), accumulate(a, b) * x


@tried_on(lambda a, b, x: accumulate(gated(a, x), gated(b, x)), "i", "i", "i")
@algebra("accumulate(masked_multiply(a, x), masked_multiply(b, x))", reorders=True)
def common_mask_leaves_terms(match: Match, a: Tensor, b: Tensor, x: Tensor) -> Maybe:
    masks = {term.attrs.masks for term in match.root.operands}
    return gated(accumulate(a, b), x) if masks == {(False, True)} else None
