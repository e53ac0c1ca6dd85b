"""Softmax, logsumexp and the normalisations: their rules, and the forms that stand for them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, decomposition, on_reals, stability, vjp_rule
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
    logsumexp_grad,
    rms_norm,
    softmax,
)
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_sum
from gradsmith.symbolic.ops.shape import (
    Axes,
    broadcast,
    cast_to,
    reshape_to,
    spread,
    stop_gradient,
)
from gradsmith.symbolic.ops.ufuncs import exp, log, sqrt
from gradsmith.symbolic.tracer.tensor import Tensor


def _examples(op: Op) -> list[Example]:
    return [Example(lambda x, axes=axes: op(x, axes=axes), "ijk") for axes in ((1,), (0, 2))]


def _summed(x: Tensor, axes: Axes) -> Tensor:
    """The sum over `axes`, repeated along them."""
    return spread(reduce_sum.over(x, axes), axes, x._type.shape)


def largest(x: Tensor, axes: Axes, if_empty: float) -> Tensor:
    lengths = [x._type.shape[axis] for axis in axes]
    return reduced(
        reduce_max, x, axes, False, None if is_static(lengths) and all(lengths) else if_empty
    )


def _finite_top(x: Tensor, axes: Axes) -> Tensor:
    """A finite shift that keeps exp in range. It cancels, so no gradient need pass it."""
    limits = np.finfo(x.dtype)
    top = largest(stop_gradient(x), axes, limits.min)
    return ew.minimum(ew.maximum(top, limits.min), limits.max)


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
    return spread(g, axes, x._type.shape) * logsumexp_grad(x, axes=axes)


@tried_on_each(_examples(logsumexp_grad))
@decomposition(logsumexp_grad, keeps_derivatives=False)
def logsumexp_grad_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    weights = exp(_shifted(x, axes))
    total = ew.maximum(reduce_sum.over(weights, axes), 0.5)  # at least 1, unless all weights are 0
    return weights / spread(total, axes, x._type.shape)


@tried_on_each(_examples(logsumexp_grad))
@vjp_rule(logsumexp_grad)
def logsumexp_grad_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return out * (g - _summed(g * out, axes))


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
@tried_on_each(picking(lambda x, pick: log(pick(softmax(x, axes=(1,))))))
@stability(
    "log(softmax(x))",
    *[f"log(index(softmax(x){indices}))" for indices in ("", ", i", ", i, j")],
)
def log_of_softmax(match: Match, x: Tensor, *indices: Tensor) -> Tensor:
    logs = log_softmax(x, axes=match[softmax][0].attrs.axes)
    return index(logs, *indices, key=match[index][0].attrs.key) if match[index] else logs
