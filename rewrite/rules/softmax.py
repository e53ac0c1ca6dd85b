"""Softmax, logsumexp and the normalisations: their rules, and the spellings that stand for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsmith.rewrite.rule import Example, Found, decomposition, stability, vjp_rule
from gradsmith.rewrite.rules.algebra_layout import column, flattened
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

Maybe = Tensor | None


def _examples(op: Op) -> list[Example]:
    return [Example(lambda x, axes=axes: op(x, axes=axes), "ijk") for axes in ((1,), (0, 2))]


def _summed(x: Tensor, axes: Axes) -> Tensor:
    """The sum over `axes`, repeated along them."""
    return spread(reduce_sum.over(x, axes), axes, x._type.shape)


def finite_top(x: Tensor, axes: Axes) -> Tensor:
    """A finite shift that keeps exp in range. It cancels, so no gradient need pass it."""
    limits = np.finfo(x.dtype)
    lengths = [x._type.shape[axis] for axis in axes]
    initial = None if is_static(lengths) and all(lengths) else limits.min
    largest = reduced(reduce_max, stop_gradient(x), axes, False, initial)
    return ew.minimum(ew.maximum(largest, limits.min), limits.max)


def _shifted(x: Tensor, axes: Axes) -> Tensor:
    return x - spread(finite_top(x, axes), axes, x._type.shape)


def _log_total(x: Tensor, axes: Axes) -> Tensor:
    return log(reduce_sum.over(exp(_shifted(x, axes)), axes))


@decomposition(logsumexp, examples=_examples(logsumexp))
def logsumexp_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    return finite_top(x, axes) + _log_total(x, axes)


@decomposition(softmax, examples=_examples(softmax))
def softmax_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    weights = exp(_shifted(x, axes))
    return weights / _summed(weights, axes)


@decomposition(log_softmax, examples=_examples(log_softmax))
def log_softmax_by_shift(x: Tensor, *, axes: Axes) -> Tensor:
    return _shifted(x, axes) - spread(_log_total(x, axes), axes, x._type.shape)


@vjp_rule(logsumexp, examples=_examples(logsumexp))
def logsumexp_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return spread(g, axes, x._type.shape) * softmax(x, axes=axes)


@vjp_rule(softmax, examples=_examples(softmax))
def softmax_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return out * (g - _summed(g * out, axes))


@vjp_rule(log_softmax, examples=_examples(log_softmax))
def log_softmax_vjp(g: Tensor, out: Tensor, x: Tensor, *, axes: Axes) -> Tensor:
    return g - softmax(x, axes=axes) * _summed(g, axes)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    count = Tensor(node_of(product(x._type.shape[axis] for axis in axes)))
    return reduce_sum.over(x, axes) / cast_to(count, x.dtype)


@decomposition(
    rms_norm, examples=[Example(lambda x: rms_norm(x, x.dtype.type(0.1), axes=(1,)), "ij")]
)
def rms_norm_by_mean_square(x: Tensor, eps: Tensor, *, axes: Axes) -> Tensor:
    return x / spread(sqrt(_mean(x**2, axes) + eps), axes, x._type.shape)


@decomposition(
    layer_norm, examples=[Example(lambda x: layer_norm(x, x.dtype.type(0.1), axes=(1,)), "ij")]
)
def layer_norm_centres_first(x: Tensor, eps: Tensor, *, axes: Axes) -> Tensor:
    return rms_norm(x - spread(_mean(x, axes), axes, x._type.shape), eps, axes=axes)


# ---- spellings. A `keepdims` sum is reshaped once to keep its axes and again to broadcast.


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
    return reduce_sum(exp(x), axes=(1,))


def _logsumexp(x: Tensor) -> Tensor:
    return logsumexp(x, axes=(1,))


def is_real(found: Found) -> bool:
    return found.root.type.dtype.kind == "f"


def _axes_restored(found: Found, reduction: Op) -> Axes | None:
    """The axes of the pattern's reduction, if its broadcast repeats along just those."""
    axes = found[reduction][0].attrs.axes
    return axes if found[broadcast][0].attrs.axes == axes and is_real(found) else None


@stability(
    Example(lambda x: log(_total(x)), "ij"),
    Example(lambda x: log(column(_total(x))), "ij"),
    Example(lambda x: log(_total(x) / 3), "ij"),
    Example(lambda x: log(column(_total(x)) / 3), "ij"),
)
def log_of_sum_of_exp(found: Found, x: Tensor) -> Maybe:
    counts = [fill_value(node) for node in found[constant]]
    if not is_real(found) or not all(n is not None and 1 <= n < np.inf for n in counts):
        return None
    total = reshape_to(logsumexp(x, axes=found[reduce_sum][0].attrs.axes), found.root.type.shape)
    return total - np.log(counts[0]) if counts else total


def _only_reshapes(node: Node) -> bool:
    """Whether an `index` keeps every element in its order, as `column[:, 0]` does."""
    forwards = all(getattr(entry, "step", 1) == 1 for entry in node.attrs.key)
    return forwards and node.type.size == node.operands[0].type.size


@stability(
    Example(lambda x, c: c + _logsumexp(x - _across(c, x)), "ij", "i"),
    Example(lambda x, c: c + _logsumexp(x - _across(flattened(column(c)), x)), "ij", "i"),
    Example(lambda x, c: c + column(_logsumexp(x - _across(flattened(c), x))), (2, 3), (2, 1)),
    Example(lambda x, c: c[:, 0] + _logsumexp(x - _across(flattened(c), x)), (2, 3), (2, 1)),
)
def logsumexp_needs_no_shift(found: Found, x: Tensor, shift: Tensor) -> Maybe:
    axes = _axes_restored(found, logsumexp)
    if axes is None or x._type.size == 0 or not all(map(_only_reshapes, found[index])):
        return None
    return reshape_to(logsumexp(x, axes=axes), found.root.type.shape)


@stability(
    *[
        Example(lambda x, c, op=op: op(x - _across(c, x), axes=(1,)), "ij", "i")
        for op in (softmax, log_softmax)
    ]
)
def softmax_needs_no_shift(found: Found, x: Tensor, shift: Tensor) -> Maybe:
    axes = found.root.attrs.axes
    return found.root.op(x, axes=axes) if {*axes} <= {*found[broadcast][0].attrs.axes} else None


@stability(*_with_keepdims(lambda x, across: exp(x) / across(_total(x))))
def exp_over_its_sum(found: Found, x: Tensor) -> Maybe:
    axes = _axes_restored(found, reduce_sum)
    return None if axes is None else softmax(x, axes=axes)


@stability(Example(lambda x, y: exp(y) / _total(x), "ij", "i"))
def exp_over_a_sum_of_exps(found: Found, x: Tensor, y: Tensor) -> Maybe:
    axes = found[reduce_sum][0].attrs.axes
    return (
        exp(y - finite_top(x, axes) - _log_total(x, axes))
        if is_real(found) and x._type.size
        else None
    )


@stability(*_with_keepdims(lambda x, across: x - across(_logsumexp(x))))
def less_its_logsumexp(found: Found, x: Tensor) -> Maybe:
    axes = _axes_restored(found, logsumexp)
    return None if axes is None else log_softmax(x, axes=axes)


@stability(Example(lambda x: exp(log_softmax(x, axes=(1,))), "ij"))
def exp_of_log_softmax(found: Found, x: Tensor) -> Tensor:
    return softmax(x, axes=found[log_softmax][0].attrs.axes)


@stability(Example(lambda x: log(softmax(x, axes=(1,))), "ij"))
def log_of_softmax(found: Found, x: Tensor) -> Tensor:
    return log_softmax(x, axes=found[softmax][0].attrs.axes)


class _PickedExample(Example):
    """`function(x, pick)`, where `pick` selects by `key`, with its integer index arrays."""

    def __init__(self, function: Callable[..., Tensor], *key: int | None) -> None:
        super().__init__(
            lambda x, *indices: function(x, lambda y: index(y, *indices, key=key)),
            (9, 9),
            *[(9,)] * key.count(None),
        )

    def holes(self, sizes: Mapping[str, int] | None = None, dtype: Any = float) -> list[Node]:
        return [super().holes(sizes, dtype)[0], *super().holes(sizes, np.int64)[1:]]


def picked(function: Callable[..., Tensor]) -> list[Example]:
    return [_PickedExample(function, *key) for key in ((1, 2), (1, None), (None, None))]


@stability(*picked(lambda x, pick: log(pick(softmax(x, axes=(1,))))))
def log_of_picked_softmax(found: Found, x: Tensor, *indices: Tensor) -> Tensor:
    logs = log_softmax(x, axes=found[softmax][0].attrs.axes)
    return index(logs, *indices, key=found[index][0].attrs.key)


def _picked_share(x: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    part = pick(exp(x))
    return part / reduce_sum(exp(x), axes=(1,) if part.ndim else (0, 1))


@stability(*picked(_picked_share))
def picked_exp_over_its_sum(found: Found, x: Tensor, *indices: Tensor) -> Maybe:
    part = index(x, *indices, key=found[index][0].attrs.key)
    return exp(part) / Tensor(found.root.operands[1]) if is_real(found) else None


@stability()
def log_of_share(x: Tensor, total: Tensor) -> tuple[Tensor, Maybe]:
    """What `exp_over_a_sum_of_exps` leaves under a logarithm."""
    return log(exp(x - log(total))), x - log(total) if x.dtype.kind == "f" else None
