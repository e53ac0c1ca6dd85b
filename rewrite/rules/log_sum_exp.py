"""Softmax, logsumexp and the normalisations: their rules, and the forms that stand for them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, Sides, decomposition, on_reals, stability, vjp_rule
from gradsmith.rewrite.rules.arithmetic import masked_by_first
from gradsmith.rewrite.rules.examples import (
    Example,
    column,
    flattened,
    picking,
    row_sums,
    tried_on,
    tried_on_each,
)
from gradsmith.symbolic.ir.dims import is_static, product
from gradsmith.symbolic.ir.leaves import constant, fill_value, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.numpy_api.axis_reductions import reduced
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.activations import (
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
)
from gradsmith.symbolic.ops.contraction import contract, contract_by
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_sum
from gradsmith.symbolic.ops.shape import (
    Axes,
    broadcast,
    cast_to,
    permute,
    reshape_to,
    spread,
    stop_gradient,
    without,
)
from gradsmith.symbolic.ops.ufuncs import exp, expm1, isinf, log, log1p, sqrt
from gradsmith.symbolic.tracer.tensor import Tensor


def _examples(op: Op) -> list[Example]:
    return [Example(lambda x, axes=axes: op(x, axes=axes), "ijk") for axes in ((1,), (0, 2))]


def _summed(x: Tensor, axes: Axes) -> Tensor:
    """The sum over `axes`, repeated along them."""
    return spread(reduce_sum.over(x, axes), axes, x._type.shape)


def _largest(x: Tensor, axes: Axes, if_empty: float) -> Tensor:
    lengths = [x._type.shape[axis] for axis in axes]
    return reduced(
        reduce_max, x, axes, False, None if is_static(lengths) and all(lengths) else if_empty
    )


def _finite_top(x: Tensor, axes: Axes) -> Tensor:
    """A finite shift that keeps exp in range. It cancels, so no gradient need pass it."""
    limits = np.finfo(x.dtype)
    largest = _largest(stop_gradient(x), axes, limits.min)
    return ew.minimum(ew.maximum(largest, limits.min), limits.max)


def _shifted(x: Tensor, axes: Axes) -> Tensor:
    return x - spread(_finite_top(x, axes), axes, x._type.shape)


def _log_total(x: Tensor, axes: Axes) -> Tensor:
    return log(reduce_sum.over(exp(_shifted(x, axes)), axes))


@tried_on_each(_examples(logsumexp))
@decomposition(logsumexp)
def logsumexp_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    return _finite_top(x, axes) + _log_total(x, axes)


@tried_on_each(_examples(softmax))
@decomposition(softmax)
def softmax_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    weights = exp(_shifted(x, axes))
    return weights / _summed(weights, axes)


@tried_on_each(_examples(log_softmax))
@decomposition(log_softmax)
def log_softmax_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    return _shifted(x, axes) - spread(_log_total(x, axes), axes, x._type.shape)


@tried_on_each(_examples(logsumexp))
@vjp_rule(logsumexp)
def logsumexp_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return spread(g, axes, x._type.shape) * softmax(x, axes=axes)


@tried_on_each(_examples(softmax))
@vjp_rule(softmax)
def softmax_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return out * (g - _summed(g * out, axes))


@tried_on_each(_examples(log_softmax))
@vjp_rule(log_softmax)
def log_softmax_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return g - softmax(x, axes=axes) * _summed(g, axes)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    count = Tensor(node_of(product(x._type.shape[axis] for axis in axes)))
    return reduce_sum.over(x, axes) / cast_to(count, x.dtype)


@tried_on(lambda x: rms_norm(x, x.dtype.type(0.1), axes=(1,)), "ij")
@decomposition(rms_norm)
def rms_norm_by_mean_square(x: Tensor, eps: Tensor, *, axes: Axes) -> Tensor:
    return x / spread(sqrt(_mean(x**2, axes) + eps), axes, x._type.shape)


@tried_on(lambda x: layer_norm(x, x.dtype.type(0.1), axes=(1,)), "ij")
@decomposition(layer_norm)
def layer_norm_centres_first(x: Tensor, eps: Tensor, *, axes: Axes) -> Tensor:
    return rms_norm(x - spread(_mean(x, axes), axes, x._type.shape), eps, axes=axes)


# ---- written forms. A `keepdims` sum is reshaped to keep its axes, and again to broadcast.


def _across(rows: Tensor, x: Tensor) -> Tensor:
    return broadcast(rows, axes=(1,), shape=x._type.shape)


def _with_keepdims(
    function: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor],
) -> list[Example]:
    """Both forms of an expression in a matrix, whose second argument broadcasts a reduction."""
    return [
        Example(lambda x: function(x, lambda rows: _across(rows, x)), "ij"),
        Example(lambda x: function(x, lambda rows: _across(flattened(column(rows)), x)), "ij"),
    ]


def _total(x: Tensor) -> Tensor:
    return row_sums(exp(x))


def _logsumexp(x: Tensor) -> Tensor:
    return logsumexp(x, axes=(1,))


def _summed_axes(match: Match) -> Axes:
    return (match[reduce_sum] or match[logsumexp])[0].attrs.axes


def _restores_axes(match: Match) -> bool:
    """A guard: the broadcast repeats along just the axes that were reduced."""
    return match[broadcast][0].attrs.axes == _summed_axes(match)


def _divides_by_a_count(match: Match) -> bool:
    """A guard: the constant, if there is one, could be the number of terms of a mean."""
    return all(n is not None and 1 <= n < np.inf for n in map(fill_value, match[constant]))


def _less_log_of_count(match: Match, total: Tensor) -> Tensor:
    return total - np.log(fill_value(*match[constant])) if match[constant] else total


@stability(
    "log(sum(exp(x)))",
    "log(reshape(sum(exp(x))))",
    "log(sum(exp(x)) / constant)",
    "log(reshape(sum(exp(x))) / constant)",
    when=[on_reals, _divides_by_a_count],
)
def log_of_sum_of_exp(match: Match, x: Tensor) -> Tensor:
    total = reshape_to(logsumexp(x, axes=_summed_axes(match)), match.root.type.shape)
    return _less_log_of_count(match, total)


def _only_reshapes(node: Node) -> bool:
    """Whether an `index` keeps every element in its order, as `column[:, 0]` does."""
    forwards = all(getattr(entry, "step", 1) == 1 for entry in node.attrs.key)
    return forwards and node.type.size == node.operands[0].type.size


@tried_on(lambda x, c: c + _logsumexp(x - _across(c, x)), "ij", "i")
@tried_on(lambda x, c: c + _logsumexp(x - _across(flattened(column(c)), x)), "ij", "i")
@tried_on(lambda x, c: c + column(_logsumexp(x - _across(flattened(c), x))), (2, 3), (2, 1))
@tried_on(lambda x, c: c[:, 0] + _logsumexp(x - _across(flattened(c), x)), (2, 3), (2, 1))
@stability(
    "shift + logsumexp(x - broadcast(shift))",
    "shift + logsumexp(x - broadcast(reshape(reshape(shift))))",
    "shift + reshape(logsumexp(x - broadcast(reshape(shift))))",
    "index(shift) + logsumexp(x - broadcast(reshape(shift)))",
    when=[on_reals, _restores_axes],
)
def logsumexp_needs_no_shift(match: Match, x: Tensor, shift: Tensor) -> Maybe:
    if x._type.size == 0 or not all(map(_only_reshapes, match[index])):
        return None
    return reshape_to(logsumexp(x, axes=_summed_axes(match)), match.root.type.shape)


@tried_on(lambda x, c: softmax(x - _across(c, x), axes=(1,)), "ij", "i")
@tried_on(lambda x, c: log_softmax(x - _across(c, x), axes=(1,)), "ij", "i")
@stability("softmax(x - broadcast(shift))", "log_softmax(x - broadcast(shift))")
def softmax_needs_no_shift(match: Match, x: Tensor, shift: Tensor) -> Maybe:
    axes = match.root.attrs.axes
    return match.root.op(x, axes=axes) if {*axes} <= {*match[broadcast][0].attrs.axes} else None


@tried_on_each(_with_keepdims(lambda x, across: exp(x) / across(_total(x))))
@stability(
    "exp(x) / broadcast(sum(exp(x)))",
    "exp(x) / broadcast(reshape(reshape(sum(exp(x)))))",
    when=[on_reals, _restores_axes],
)
def exp_over_its_sum(match: Match, x: Tensor) -> Tensor:
    return softmax(x, axes=_summed_axes(match))


@tried_on(lambda x, y: exp(y) / _total(x), "ij", "i")
@stability("exp(y) / sum(exp(x))", when=[on_reals])
def exp_over_a_sum_of_exps(match: Match, x: Tensor, y: Tensor) -> Maybe:
    axes = _summed_axes(match)
    return exp(y - _finite_top(x, axes) - _log_total(x, axes)) if x._type.size else None


@tried_on_each(_with_keepdims(lambda x, across: x - across(_logsumexp(x))))
@stability(
    "x - broadcast(logsumexp(x))",
    "x - broadcast(reshape(reshape(logsumexp(x))))",
    when=[on_reals, _restores_axes],
)
def less_its_logsumexp(match: Match, x: Tensor) -> Tensor:
    return log_softmax(x, axes=_summed_axes(match))


@tried_on(lambda x: exp(log_softmax(x, axes=(1,))), "ij")
@stability("exp(log_softmax(x))")
def exp_of_log_softmax(match: Match, x: Tensor) -> Tensor:
    return softmax(x, axes=match[log_softmax][0].attrs.axes)


@tried_on(lambda x: log(softmax(x, axes=(1,))), "ij")
@stability("log(softmax(x))")
def log_of_softmax(match: Match, x: Tensor) -> Tensor:
    return log_softmax(x, axes=match[softmax][0].attrs.axes)


@tried_on_each(picking(lambda x, pick: log(pick(softmax(x, axes=(1,))))))
@stability("log(index(softmax(x)))", "log(index(softmax(x), i))", "log(index(softmax(x), i, j))")
def log_of_picked_softmax(match: Match, x: Tensor, *indices: Tensor) -> Tensor:
    logs = log_softmax(x, axes=match[softmax][0].attrs.axes)
    return index(logs, *indices, key=match[index][0].attrs.key)


def _picked_share(x: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    part = pick(exp(x))
    return part / reduce_sum(exp(x), axes=(1,) if part.ndim else (0, 1))


@tried_on_each(picking(_picked_share))
@stability(
    "index(exp(x)) / sum(exp(x))",
    "index(exp(x), i) / sum(exp(x))",
    "index(exp(x), i, j) / sum(exp(x))",
    when=[on_reals],
)
def picked_exp_over_its_sum(match: Match, x: Tensor, *indices: Tensor) -> Maybe:
    part = index(x, *indices, key=match[index][0].attrs.key)
    return exp(part) / Tensor(match.root.operands[1])


@stability(when=[on_reals])
def log_of_share(x: Tensor, total: Tensor) -> Sides:
    """What `exp_over_a_sum_of_exps` leaves under a logarithm."""
    return log(exp(x - log(total))), x - log(total)


# ---- sums of exponentials that have weights or an offset, as in mixture models


def _excess(top: Tensor) -> Tensor:
    """The shift for terms up to exp(top). It is 0 in the usual range, where nothing changes."""
    top, limit = stop_gradient(top), math.log(np.finfo(top.dtype).max) / 4
    return ew.where(isinf(top), 0, top - ew.minimum(ew.maximum(top, -limit), limit))


def _counted(x: Tensor, weights: Tensor) -> Tensor:
    """A term of weight 0 has no say in the shift, unless it is NaN."""
    return x + ew.where(weights == 0, x.dtype.type(-np.inf), 0)


def _term(x: Tensor, weights: Tensor, shift: Tensor) -> Tensor:
    """The shift may make a term of weight 0 overflow. The mask also keeps rules from rematching."""
    return masked_by_first(weights, exp(x - shift))


def _mixture_shift(x: Tensor, weights: Tensor, axes: Axes) -> Tensor:
    return _excess(_largest(_counted(x, weights), axes, -np.inf))


@stability(
    "log(sum(weights * exp(x)))",
    "log(reshape(sum(weights * exp(x))))",
    "log(sum(weights * exp(x)) / constant)",
    "log(sum(weights * exp(x) / scale))",
    "log(sum(weights * (exp(x) / scale)))",
    when=[on_reals, _divides_by_a_count],
)
def log_of_mixture(match: Match, x: Tensor, weights: Tensor, scale: Maybe = None) -> Maybe:
    axes = _summed_axes(match)
    shift = _mixture_shift(x, weights, axes)
    repeated_shift = spread(shift, axes, x._type.shape)
    # In the order written, since weights / scale may overflow where no term does.
    if scale is None:
        terms = _term(x, weights, repeated_shift)
    elif match[ew.divide][0].operands[0].op is exp:
        # The mask must not hide 0 * (1 / 0).
        weights = weights + ew.where(weights == 0, 0 / stop_gradient(scale), 0)
        terms = masked_by_first(weights, exp(x - repeated_shift) / scale)
    else:
        terms = _term(x, weights, repeated_shift) / scale
    total = log(reduce_sum.over(terms, axes)) + shift
    return reshape_to(_less_log_of_count(match, total), match.root.type.shape)


@tried_on(lambda x, w: log(contract_by(exp(x), "ij", w, "j", "i")), "ij", "j")
@tried_on(lambda x, w: log(contract_by(w, "i", exp(x), "ij", "j")), "ij", "i")
@stability("log(contract(exp(x), weights))", "log(contract(weights, exp(x)))", when=[on_reals])
def log_of_contracted_mixture(match: Match, x: Tensor, weights: Tensor) -> Maybe:
    """Only where the weights add no axis, so that no product of matrices is spread out."""
    (product,) = match[contract]
    own, other, out = product.attrs.subscripts
    if product.operands[0].op is not exp:
        own, other = other, own
    axes = tuple(axis for axis, letter in enumerate(own) if letter not in out)
    if not (axes and {*other} <= {*own}) or any(product.attrs.masks):
        return None
    weights = permute(weights, [other.index(letter) for letter in own if letter in other])
    added = [axis for axis, letter in enumerate(own) if letter not in other]
    weights = spread(weights, added, x._type.shape)
    shift = _mixture_shift(x, weights, axes)
    terms = _term(x, weights, spread(shift, axes, x._type.shape))
    total = log(reduce_sum.over(terms, axes)) + shift
    return permute(total, [without(own, axes).index(letter) for letter in out])


@stability("log(a * exp(x) + b * exp(y))", when=[on_reals])
def log_of_mixture_of_two(match: Match, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Maybe:
    shift = _excess(ew.maximum(_counted(x, a), _counted(y, b)))
    return log(_term(x, a, shift) + _term(y, b, shift)) + shift


@stability("log1p(sum(exp(x)))", "log1p(reshape(sum(exp(x))))", when=[on_reals])
def log_of_one_plus_sum_of_exp(match: Match, x: Tensor) -> Maybe:
    axes = _summed_axes(match)
    shift = ew.maximum(_finite_top(x, axes), 0)
    total = reduce_sum.over(exp(x - spread(shift, axes, x._type.shape)), axes)
    return reshape_to(log1p(total + expm1(-shift)) + shift, match.root.type.shape)
