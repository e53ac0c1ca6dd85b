"""VJPs of products, accumulations, correlations and order statistics."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Pair, vjp_rule
from gradsmith.rewrite.rules.arithmetic import Masks
from gradsmith.rewrite.rules.examples import Example, tried_on, tried_on_each
from gradsmith.symbolic.ir.dims import canonical
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.ordering import order_statistic
from gradsmith.symbolic.ops.reductions import reduce_prod, reduce_sum
from gradsmith.symbolic.ops.sequences import (
    correlate,
    cumlogaddexp,
    cummax,
    cummin,
    cumprod,
    cumsum,
    flipped,
    merged_last,
    others_product,
    padded,
    previous,
    recurrence,
)
from gradsmith.symbolic.ops.shape import (
    Axes,
    cast_to,
    inverse,
    permute,
    reshape_to,
    spread,
    without,
    zero_cotangent,
)
from gradsmith.symbolic.tracer.tensor import Tensor


def _along_each_axis(op: Op) -> list[Example]:
    return [Example(lambda x, axis=axis: op(x, axis=axis), "ij") for axis in (0, 1)]


def _backwards(factors: Tensor, terms: Tensor, axis: int) -> Tensor:
    """The transposed recurrence: `y[i] = factors[i + 1] * y[i + 1] + terms[i]`."""
    factors = previous(flipped(factors, axis), axis, 0)
    return flipped(recurrence(factors, flipped(terms, axis), axis=axis), axis)


@tried_on_each(_along_each_axis(cumsum))
@vjp_rule(cumsum)
def cumsum_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return flipped(cumsum(flipped(g, axis), axis=axis), axis)


@tried_on_each(_along_each_axis(cumprod))
@vjp_rule(cumprod)
def cumprod_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return previous(out, axis, 1) * _backwards(x, g, axis)


@tried_on(lambda a, b: recurrence(a, b, axis=1), "ij", "ij")
@vjp_rule(recurrence)
def recurrence_vjp(g: Tensor, out: Tensor, factors: Tensor, terms: Tensor, *, axis: int) -> Pair:
    reaching = _backwards(factors, g, axis)
    return reaching * previous(out, axis, 0), reaching


@tried_on_each(
    [Example(lambda x, a=axes: reduce_prod.over(x, a), "ijk") for axes in [(1,), (0, 2)]]
)
@vjp_rule(reduce_prod)
def prod_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    others = others_product(merged_last(x, axes))
    order = (*without(range(x.ndim), axes), *axes)
    others = permute(reshape_to(others, [x._type.shape[axis] for axis in order]), inverse(order))
    return spread(g, axes, x._type.shape) * others


@tried_on(others_product, "ij")
@vjp_rule(others_product)
def others_product_vjp(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """The product rule on (those before) * (those after), which needs no division."""
    last = x.ndim - 1

    def before(factors: Tensor, weights: Tensor) -> Pair:
        """The product of the earlier factors, and its derivative along `weights`."""
        product = previous(cumprod(factors, axis=last), last, 1)
        return product, previous(recurrence(factors, weights * product, axis=last), last, 0)

    left, left_slope = before(x, g)
    right, right_slope = (flipped(y, last) for y in before(flipped(x, last), flipped(g, last)))
    return left_slope * right + left * right_slope


def _shared_along_each_run(g: Tensor, out: Tensor, x: Tensor, axis: int) -> Tensor:
    """A running extreme's cotangent, shared among the elements so far that equal it."""
    continues = cast_to(ew.equal(out, previous(out, axis, np.nan)), x.dtype)
    attains = ew.equal(x, out)
    ties = recurrence(continues, cast_to(attains, x.dtype), axis=axis)
    share = _backwards(continues, g / ew.where(ew.equal(out, out), ties, np.nan), axis)
    return ew.where(attains | ew.not_equal(out, out), share, zero_cotangent(x._type))


@tried_on_each(_along_each_axis(cummax))
@vjp_rule(cummax, discards=True)
def cummax_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _shared_along_each_run(g, out, x, axis)


@tried_on_each(_along_each_axis(cummin))
@vjp_rule(cummin, discards=True)
def cummin_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _shared_along_each_run(g, out, x, axis)


@tried_on_each(_along_each_axis(cumlogaddexp))
@vjp_rule(cumlogaddexp)
def cumlogaddexp_vjp(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    def part_of_sum(term: Tensor) -> Tensor:
        return ew.where(ew.equal(term, -np.inf), 0, np.exp(term - out))

    return part_of_sum(x) * _backwards(part_of_sum(previous(out, axis, -np.inf)), g, axis)


@tried_on(lambda a, v: correlate(a, v, masks=(False, False)), (2, 6), (2, 3))
@vjp_rule(correlate)
def correlate_vjp(
    g: Tensor, out: Tensor, signal: Tensor, weights: Tensor, *, masks: Masks, request: Request
) -> Pair:
    last, (masked,) = g.ndim - 1, request.masked
    border = canonical(weights._type.shape[-1] - 1)
    widened, backwards = padded(g, last, border, border), flipped(weights, last)
    return (
        correlate(widened, backwards, masks=(masked, masks[1])),
        correlate(signal, g, masks=(masks[0], masked)),
    )


@tried_on(lambda x: order_statistic(x, np.array([[1, 1, 0], [3, 2, 0]])), (2, 4))
@vjp_rule(order_statistic, discards=True)
def order_statistic_vjp(g: Tensor, out: Tensor, x: Tensor, ranks: Tensor) -> tuple[Tensor, None]:
    last = x.ndim - 1
    pairs = (*out._type.shape, x._type.shape[-1])
    # Nothing is above or below a NaN result, so every element shares in it and the NaN shows.
    element, result = spread(x, [last], pairs), spread(out, [last + 1], pairs)
    tied = ew.equal(element, result) | ew.not_equal(result, result)
    ties = reduce_sum.over(cast_to(tied, x.dtype), [last + 1])
    share = spread(g / ew.where(ew.equal(out, out), ties, np.nan), [last + 1], pairs)
    return reduce_sum.over(ew.where(tied, share, zero_cotangent(share._type)), [last]), None
