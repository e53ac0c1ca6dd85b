"""VJPs of linear filters and transforms. Each is the transposed filter."""

from __future__ import annotations

import itertools

from gradsmith.rewrite.egraph.rule_compiler import Request
from gradsmith.rewrite.rule import Cotangents, Pair, vjp_rule
from gradsmith.rewrite.rules.arithmetic import Masks
from gradsmith.rewrite.rules.examples import Example, ExampleShape, tried_on_each
from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ops.contraction import UNMASKED
from gradsmith.symbolic.ops.filtering import (
    INVERSE_VARIANT,
    correlate_nd,
    halved_ends,
    linear_filter,
    spline_prefilter,
    trigonometric_transform,
    with_ends_scaled,
)
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.sequences import flipped, padded
from gradsmith.symbolic.ops.shape import Axes, filled, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor


def _stable_filter(length: int, *batch: int, channels: tuple[int, ...] = ()) -> Example:
    rows = (*batch, *channels)
    shapes = (*rows, length), (*batch, 3), (*batch, 2), (*rows, 2)
    return Example(lambda x, b, a, state: linear_filter(x, b, a / 4, state), *shapes)


@tried_on_each([_stable_filter(6), _stable_filter(1), _stable_filter(4, 2, channels=(3,))])
@vjp_rule(linear_filter)
def linear_filter_vjp(
    g: Tensor, out: Tensor, x: Tensor, b: Tensor, a: Tensor, state: Tensor, *, request: Request
) -> Cotangents:
    last, order, (masked,) = g.ndim - 1, a._type.shape[-1], request.masked

    def backwards(numerator: Tensor) -> Tensor:
        return flipped(linear_filter(flipped(g, last), numerator, a, filled(0, state._type)), last)

    # The cotangent of the right side of `a * y = b * x + state`, where `*` convolves.
    one = filled(1, b._type.with_shape((*b._type.shape[:-1], 1)))
    source = backwards(padded(one, b.ndim - 1, 0, order))

    def lagged_products(signal: Tensor, lags: Dim) -> Tensor:
        """`sum(source[n] * signal[n - lag] for each n)`, from lag 0, summed over the channels."""
        axes = tuple(range(b.ndim - 1, g.ndim))
        sums = correlate_nd(padded(signal, last, lags, 0), source, axes=axes, masks=(False, masked))
        return flipped(reshape_to(sums, b._type.shape), b.ndim - 1)

    return (
        backwards(b),
        lagged_products(x, order),
        -along(lagged_products(out, order), b.ndim - 1, Span(1, order)),
        along(padded(source, last, 0, order), last, Span(0, order)),
    )


def _correlation(axes: Axes, *shapes: ExampleShape) -> Example:
    return Example(lambda x, w: correlate_nd(x, w, axes=axes, masks=UNMASKED), *shapes)


@tried_on_each(
    [
        _correlation((0, 1), (4, 5), (2, 3)),
        _correlation((0, 1), (6, 2), (4, 1)),
        _correlation((1,), (2, 5), (2, 4)),
    ]
)
@vjp_rule(correlate_nd)
def correlate_nd_vjp(
    g: Tensor, out: Tensor, x: Tensor, w: Tensor, *, axes: Axes, masks: Masks, request: Request
) -> Pair:
    widened, backwards, (masked,) = g, w, request.masked
    for axis in axes:
        border = canonical(w._type.shape[axis] - 1)
        widened, backwards = padded(widened, axis, border, border), flipped(backwards, axis)
    return (
        correlate_nd(widened, backwards, axes=axes, masks=(masked, masks[1])),
        correlate_nd(x, g, axes=axes, masks=(masks[0], masked)),
    )


@tried_on_each(
    Example(lambda x, k=order, m=mode: spline_prefilter(x, axis=0, order=k, mode=m), shape)
    for order, mode, shape in [(3, "mirror", (5, 2)), (2, "reflect", (24,)), (5, "grid-wrap", (4,))]
)
@vjp_rule(spline_prefilter)
def spline_prefilter_vjp(
    g: Tensor, out: Tensor, x: Tensor, *, axis: int, order: int, mode: str
) -> Tensor:
    """The filter is symmetric, except that a mirror repeats every element but the two ends."""
    ends = (0, -1) if mode == "mirror" else ()
    back = spline_prefilter(with_ends_scaled(g, axis, ends, 2.0), axis=axis, order=order, mode=mode)
    return with_ends_scaled(back, axis, ends, 0.5)


@tried_on_each(
    Example(
        lambda x, n=name, v=variant: trigonometric_transform(x, axis=0, name=n, variant=v), (4,)
    )
    for name, variant in itertools.product(["dct", "dst"], INVERSE_VARIANT)
)
@vjp_rule(trigonometric_transform)
def trigonometric_transform_vjp(
    g: Tensor, out: Tensor, x: Tensor, *, axis: int, name: str, variant: int
) -> Tensor:
    other = INVERSE_VARIANT[variant]
    evened = with_ends_scaled(g, axis, halved_ends(name, other), 2.0)
    back = trigonometric_transform(evened, axis=axis, name=name, variant=other)
    return with_ends_scaled(back, axis, halved_ends(name, variant), 0.5)
