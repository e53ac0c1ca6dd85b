"""Logarithms of sums of exponentials that have weights or an offset, as in mixture models."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsmith.rewrite.rule import Example, Found, stability
from gradsmith.rewrite.rules.algebra_layout import column
from gradsmith.rewrite.rules.softmax import finite_top, is_real
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.leaves import constant, fill_value
from gradsmith.symbolic.numpy_api.axis_reductions import reduced
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.contraction import contract, contract_by
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_sum
from gradsmith.symbolic.ops.shape import Axes, permute, reshape_to, spread, stop_gradient, without
from gradsmith.symbolic.ops.ufuncs import exp, expm1, isinf, log, log1p
from gradsmith.symbolic.tracer.tensor import Tensor

Maybe = Tensor | None


def _rows(x: Tensor) -> Tensor:
    return reduce_sum(x, axes=(1,))


def _excess(top: Tensor) -> Tensor:
    """The shift for terms up to exp(top). It is 0 in the usual range, where nothing changes."""
    top, limit = stop_gradient(top), math.log(np.finfo(top.dtype).max) / 4
    return ew.where(isinf(top), 0, top - ew.minimum(ew.maximum(top, -limit), limit))


def _counted(x: Tensor, weights: Tensor) -> Tensor:
    """A term of weight 0 has no say in the shift, unless it is NaN."""
    return x + ew.where(weights == 0, x.dtype.type(-np.inf), 0)


def _term(x: Tensor, weights: Tensor, shift: Tensor) -> Tensor:
    """The shift may make a term of weight 0 overflow. The mask also keeps rules from rematching."""
    return ew.masked_multiply(weights, exp(x - shift), masks=(True, False))


def _log_mixture(
    x: Tensor, weights: Tensor, axes: Axes, term: Callable[[Tensor, Tensor, Tensor], Tensor] = _term
) -> Tensor:
    lengths = [x._type.shape[axis] for axis in axes]
    initial = None if is_static(lengths) and all(lengths) else -np.inf
    shift = _excess(reduced(reduce_max, _counted(x, weights), axes, False, initial))
    terms = term(x, weights, spread(shift, axes, x._type.shape))
    return log(reduce_sum.over(terms, axes)) + shift


@stability(
    Example(lambda x, w: log(_rows(w * exp(x))), "ij", "ij"),
    Example(lambda x, w: log(column(_rows(w * exp(x)))), "ij", "ij"),
    Example(lambda x, w: log(_rows(w * exp(x)) / 3), "ij", "ij"),
    Example(lambda x, w, s: log(_rows(w * exp(x) / s)), "ij", "ij", "ij"),
    Example(lambda x, w, s: log(_rows(w * (exp(x) / s))), "ij", "ij", "ij"),
)
def log_of_mixture(found: Found, x: Tensor, weights: Tensor, scale: Maybe = None) -> Maybe:
    counts = [fill_value(node) for node in found[constant]]
    if not is_real(found) or not all(n is not None and 1 <= n < np.inf for n in counts):
        return None

    def term(x: Tensor, weights: Tensor, shift: Tensor) -> Tensor:
        """In the order written, since weights / scale may overflow where no term does."""
        if scale is None:
            return _term(x, weights, shift)
        if found[ew.divide][0].operands[0].op is exp:
            # The mask must not hide 0 * (1 / 0).
            weights = weights + ew.where(weights == 0, 0 / stop_gradient(scale), 0)
            return ew.masked_multiply(weights, exp(x - shift) / scale, masks=(True, False))
        return _term(x, weights, shift) / scale

    total = _log_mixture(x, weights, found[reduce_sum][0].attrs.axes, term)
    return reshape_to(total - np.log(counts[0]) if counts else total, found.root.type.shape)


@stability(
    Example(lambda x, w: log(contract_by(exp(x), "ij", w, "j", "i")), "ij", "j"),
    Example(lambda x, w: log(contract_by(w, "i", exp(x), "ij", "j")), "ij", "i"),
)
def log_of_contracted_mixture(found: Found, x: Tensor, weights: Tensor) -> Maybe:
    """Only where the weights add no axis, so that no product of matrices is spread out."""
    (product,) = found[contract]
    own, other, out = product.attrs.subscripts
    if product.operands[0].op is not exp:
        own, other = other, own
    axes = tuple(axis for axis, letter in enumerate(own) if letter not in out)
    if not (is_real(found) and axes and {*other} <= {*own}) or any(product.attrs.masks):
        return None
    weights = permute(weights, [other.index(letter) for letter in own if letter in other])
    added = [axis for axis, letter in enumerate(own) if letter not in other]
    total = _log_mixture(x, spread(weights, added, x._type.shape), axes)
    return permute(total, [without(own, axes).index(letter) for letter in out])


@stability(Example(lambda x, y, a, b: log(a * exp(x) + b * exp(y)), "i", "i", "i", "i"))
def log_of_mixture_of_two(found: Found, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Maybe:
    if not is_real(found):
        return None
    shift = _excess(ew.maximum(_counted(x, a), _counted(y, b)))
    return log(_term(x, a, shift) + _term(y, b, shift)) + shift


@stability(
    Example(lambda x: log1p(_rows(exp(x))), "ij"),
    Example(lambda x: log1p(column(_rows(exp(x)))), "ij"),
)
def log_of_one_plus_sum_of_exp(found: Found, x: Tensor) -> Maybe:
    if not is_real(found):
        return None
    axes = found[reduce_sum][0].attrs.axes
    shift = ew.maximum(finite_top(x, axes), 0)
    total = reduce_sum.over(exp(x - spread(shift, axes, x._type.shape)), axes)
    return reshape_to(log1p(total + expm1(-shift)) + shift, found.root.type.shape)
