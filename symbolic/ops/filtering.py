"""Linear filters and transforms of signals and images, which compiled kernels do best."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import canonical
from gradsmith.symbolic.ir.op import EITHER, FIRST, Op
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.shape import Axes, arange, cast_to, replaced, reshape_to
from gradsmith.symbolic.ops.solving import like_first
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def difference_equation(x: Array, b: Array, a: Array, state: Array) -> Array:
    """`scipy.signal.lfilter` along the last axis; `a` lacks its leading 1.

    The coefficients' other axes are the first axes of `x`.
    """
    import scipy.signal

    if not x.size:
        return np.zeros(x.shape, x.dtype)
    first, a = (0,) * (b.ndim - 1), np.concatenate([np.ones_like(b[..., :1]), a], -1)
    if not first or ((b == b[first]).all() and (a == a[first]).all()):
        return scipy.signal.lfilter(b[first], a[first], x, zi=state)[0]
    y = np.empty(x.shape, x.dtype)
    for at in np.ndindex(b.shape[:-1]):
        y[at] = scipy.signal.lfilter(b[at], a[at], x[at], zi=state[at])[0]
    return y


linear_filter = Op("linear_filter", like_first, difference_equation, batches=True)


def window_sums(signal: Array, weights: Array, *, axes: Axes, masks: tuple[bool, bool]) -> Array:
    """`y[i] = sum(signal[i + j] * weights[j] for each j)` over `axes`, which are the last ones."""
    import scipy.ndimage

    batch, widths = signal.shape[: axes[0]], weights.shape[axes[0] :]
    counts = tuple(signal.shape[axis] - weights.shape[axis] + 1 for axis in axes)
    y = np.zeros(batch + counts, signal.dtype)
    if not (y.size and weights.size):
        return y
    wide = [axis for axis in axes if weights.shape[axis] > 1]

    def window(starts: Sequence[int], sizes: Sequence[int]) -> Array:
        return signal[(..., *[slice(i, i + size) for i, size in zip(starts, sizes, strict=True)])]

    if signal.ndim == 1 and signal.dtype.kind == "f":
        y = np.correlate(signal, weights)
    elif y.size < weights.size:
        labels, weights = list(range(signal.ndim)), np.ascontiguousarray(weights)
        for i in np.ndindex(counts):
            y[(..., *i)] = np.einsum(window(i, widths), labels, weights, labels, labels[: axes[0]])
    elif len(wide) == 1 and not batch and y.dtype == np.float64 and np.isfinite(weights).all():
        # SciPy takes weights that differ by 2e-16 for equal, whatever their size.
        scale = np.ldexp(1.0, -np.frexp(max(abs(weights).max(), 1e-300))[1])
        whole = scipy.ndimage.correlate1d(signal, weights.ravel() * scale, wide[0])
        starts = [width // 2 for width in widths]
        np.divide(whole[tuple(map(slice, starts, np.add(starts, counts)))], scale, out=y)
    else:
        for j in np.ndindex(widths):
            y += window(j, counts) * weights[(..., *j)].reshape(batch + (1,) * len(axes))
    if any(masks) and np.isnan(y).any():  # as for `masked_multiply`
        for at in map(tuple, np.argwhere(np.isnan(y))):
            u, v = window(at[axes[0] :], widths)[at[: axes[0]]], weights[at[: axes[0]]]
            live = ~((masks[0] & (u == 0)) | (masks[1] & (v == 0)))
            y[at] = u[live] @ v[live]
    return y


def _window_counts(
    signal: TensorType, weights: TensorType, *, axes: Axes, **_: object
) -> TensorType:
    counts = [canonical(signal.shape[axis] - weights.shape[axis] + 1) for axis in axes]
    return signal.with_shape((*signal.shape[: axes[0]], *counts))


correlate_nd = Op("correlate_nd", _window_counts, window_sums, batches=True, linear_in=EITHER)


def spline_coefficients(x: Array, *, axis: int, order: int, mode: str) -> Array:
    import scipy.ndimage

    return scipy.ndimage.spline_filter1d(x, order, axis, x.dtype, mode)


# `mode` is "mirror", "reflect" or "grid-wrap".
spline_prefilter = Op(
    "spline_prefilter", like_first, spline_coefficients, linear_in=FIRST, batches=True
)


def cosine_or_sine_sums(x: Array, *, axis: int, name: str, variant: int) -> Array:
    import scipy.fft

    return getattr(scipy.fft, name)(x, variant, axis=axis)


# `name` is "dct" or "dst", and `variant` is SciPy's `type`. It is not normalised.
trigonometric_transform = Op(
    "trigonometric_transform",
    like_first,
    cosine_or_sine_sums,
    linear_in=FIRST,
    batches=True,
    cost="fft",
)
# A transform's inverse is a multiple of this variant, and so is its transpose but for the ends.
INVERSE_VARIANT = {1: 1, 2: 3, 3: 2, 4: 4}
_HALVED_ENDS = {("dct", 1): (0, -1), ("dct", 3): (0,), ("dst", 3): (-1,)}


def halved_ends(name: str, variant: int) -> tuple[int, ...]:
    """The terms that a transform counts once, where it counts the others twice."""
    return _HALVED_ENDS.get((name, variant), ())


def with_ends_scaled(x: Tensor, axis: int, ends: Sequence[int], factor: float) -> Tensor:
    """`x` with its first (0) or last (-1) elements along `axis` multiplied by `factor`."""
    if not ends:
        return x
    length = x._type.shape[axis]
    places = [as_tensor(length) - 1 if end else 0 for end in ends]
    is_end = (arange(length=length) == places[0]) | (arange(length=length) == places[-1])
    factors = cast_to(np.where(is_end, factor, 1.0), x.real.dtype)
    return x * reshape_to(factors, replaced([1] * x.ndim, axis, length))
