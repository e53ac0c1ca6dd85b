"""Sampled functions: differences, integrals, interpolation and convolution."""

from __future__ import annotations

import operator

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, canonical, dim_max, dim_min, is_static
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    in_common,
    inexact,
    numpy_is_at_least,
    refuse_unless,
)
from gradsmith.symbolic.numpy_api.axes import (
    AxisLike,
    flattened,
    laid_along,
    on_axis,
    one_axis,
    some_axes,
    with_rank,
)
from gradsmith.symbolic.numpy_api.registration import computes, may_alias
from gradsmith.symbolic.ops import elementwise, library_kernels, sequences
from gradsmith.symbolic.ops.contraction import UNMASKED
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import (
    broadcast_to,
    cast_to,
    conform,
    join,
    replaced,
    stop_gradient,
)
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.tracer.bodies import branch
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor

# A convolution with up to this many weights is a sum of slices, which fuses with its neighbours.
_MOST_SLICED_WEIGHTS = 4


def _part(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return x[on_axis(axis, slice(start, stop))]


@may_alias("diff")
def diff(
    a: Tensor,
    n: int = 1,
    axis: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    if operator.index(n) < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = one_axis(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = replaced(a._type.shape, axis, 1)
        parts = [
            x if x.ndim else broadcast_to(x, edge) for x in (prepend, a, append) if x is not None
        ]
        a = join(in_common(parts), axis)
    subtract = elementwise.not_equal if a.dtype == bool else elementwise.subtract
    for _ in range(n):
        a = subtract(_part(a, axis, 1, None), _part(a, axis, None, -1))
    return a


@computes("ediff1d")
def ediff1d(ary: Tensor, to_end: Tensor | None = None, to_begin: Tensor | None = None) -> Tensor:
    parts = [flattened(x) for x in (to_begin, diff(flattened(ary)), to_end) if x is not None]
    return join(in_common(parts, ary.dtype, "same_kind"), 0)


def _slope(f: Tensor, axis: int, spacing: Tensor | float, edge_order: int) -> Tensor:
    """Second-order differences inside, and one-sided ones at the two ends."""
    length = f._type.shape[axis]
    message = f"a numerical gradient needs at least {edge_order + 1} elements along each axis"
    f = checked(f, as_tensor(length) > edge_order, ValueError, message)
    count = dim_max(length - 2, 0)
    if np.ndim(spacing):
        gaps = laid_along(diff(inexact(conform(as_array(spacing), [length]))), axis, f.ndim)
        slopes = diff(f, axis=axis) / gaps
        left, right = (along(gaps, axis, Span(i, count)) for i in (0, 1))
        before, after = (along(slopes, axis, Span(i, count)) for i in (0, 1))
        inner = (right * before + left * after) / (left + right)
        # For even gaps NumPy does not read the middle value, which may be NaN or infinite.
        central = (along(f, axis, Span(2, count)) - along(f, axis, Span(0, count))) / (2 * left)
        is_even = (gaps == _part(gaps, axis, None, 1)).all()
        inner = with_value(elementwise.where(is_even, central, inner), inner)
        first, last = _part(slopes, axis, None, 1), _part(slopes, axis, -1, None)
    else:
        inner = (along(f, axis, Span(2, count)) - along(f, axis, Span(0, count))) / (2.0 * spacing)
        first, last = (diff(_part(f, axis, *s), axis=axis) / spacing for s in [(0, 2), (-2, None)])
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first = 2 * first - _part(inner, axis, None, 1)
        last = 2 * last - _part(inner, axis, -1, None)
    return conform(join(in_common([first, inner, last], f.dtype), axis), f._type.shape)


@computes("gradient")
def gradient(
    f: Tensor, *varargs: Tensor | float, axis: AxisLike = None, edge_order: int = 1
) -> Tensor | tuple[Tensor, ...]:
    if f.dtype == bool:
        raise TypeError("a numerical gradient cannot subtract booleans")
    axes = some_axes(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2):
        raise ValueError("'edge_order' greater than 2 not supported")
    slopes = [_slope(inexact(f), *pair, edge_order) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(axes) == 1 else tuple(slopes)


def trapezia(y: Tensor, x: Tensor | None, dx: Operand, axis: int) -> Tensor:
    """The area between each pair of neighbouring samples."""
    which = one_axis(axis, y.ndim)
    if x is not None:
        dx = laid_along(diff(x), which, y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    return dx * (_part(y, which, 1, None) + _part(y, which, None, -1)) / 2.0


@computes("trapezoid trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    return trapezia(y, x, dx, axis).sum(axis)


@computes("unwrap")
def unwrap(
    p: Tensor, discont: Operand | None = None, axis: int = -1, *, period: Tensor | float = 2 * np.pi
) -> Tensor:
    if p.dtype.kind == "c":
        raise TypeError("unwrap takes real numbers, not complex ones")
    refuse_unless(p.dtype != bool, "unwrap of booleans")
    axis, jumps = one_axis(axis, p.ndim), diff(p, axis=axis)
    # The nearest whole number of periods, and the smaller one at a tie.
    turns = np.sign(jumps) * np.ceil(abs(jumps) / period - 0.5)
    turns = np.where(abs(jumps) < (period / 2 if discont is None else discont), 0, turns)
    turns = sequences.padded(turns.cumsum(axis), axis, dim_min(p._type.shape[axis], 1), 0)
    return cast_to(p - conform(turns, p._type.shape) * period, np.result_type(p, period))


@computes("interp")
def interp(
    x: Tensor,
    xp: Tensor,
    fp: Tensor,
    left: Operand | None = None,
    right: Operand | None = None,
    period: Tensor | float | None = None,
) -> Tensor:
    is_empty = x._type.size == 0 and xp._type.shape == fp._type.shape == (0,)
    if is_empty and period is None and numpy_is_at_least("2.5.0"):
        return cast_to(x, np.result_type(fp.dtype, np.float64))
    if xp.ndim != 1 or fp.ndim != 1 or xp._type.size == 0:
        raise ShapeError("interp needs sample points in one dimension, and at least one")
    at, knots = in_common([x, xp], np.float64, "safe" if period is None else "unsafe")
    values = conform(cast_to(fp, np.result_type(fp.dtype, np.float64)), xp._type.shape)
    if period is not None:
        at = checked(at, as_tensor(period) != 0, ValueError, "period must be a non-zero value")
        left = right = None
        at, knots, period = at % abs(period), knots % abs(period), abs(period)
        order = knots.argsort()
        knots, values = knots[order], values[order]
        knots = join([knots[-1:] - period, knots, knots[:1] + period], 0)
        values = join([values[-1:], values, values[:1]], 0)
    result = with_value(library_kernels.interp(at, knots, values), _broken_line(at, knots, values))
    if left is not None:
        result = elementwise.where(at < knots[0], left, result)
    return result if right is None else elementwise.where(at > knots[-1], right, result)


def _broken_line(at: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    upper = np.minimum(np.maximum(knots.searchsorted(at, "right"), 1), knots.size - 1)
    x0, x1, f0, f1 = knots[upper - 1], knots[upper], values[upper - 1], values[upper]
    width = x1 - x0
    # An infinite interval is flat, at the value of its finite end.
    is_flat = (width == 0) | (width == np.inf)
    slope = (f1 - f0) / elementwise.where(is_flat, 1, width)
    line = slope * elementwise.where(is_flat, 0, at - x0) + f0
    level = elementwise.where(at < x1, elementwise.where(x0 == -np.inf, f1, f0), f1)
    result = elementwise.where(is_flat & (at == at), level, line)
    result = elementwise.where(at < knots[0], values[0], result)
    return elementwise.where(at > knots[-1], values[-1], result)


def _convolved(a: Tensor, v: Tensor, mode: str, *, rounds_up: Dim = 0) -> Tensor:
    """The part of the full convolution that `mode` names, centred downwards or upwards."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    a, v = in_common([with_rank(a, 1), with_rank(v, 1)])
    if a.dtype == np.float16:  # NumPy adds these up in single precision
        wider = _convolved(cast_to(a, np.float32), v, mode, rounds_up=rounds_up)
        return cast_to(wider, np.float16)
    n, m = a._type.size, v._type.size
    if a.ndim > 1 or v.ndim > 1:
        raise ShapeError("a convolution takes arrays of one dimension")
    a = checked(a, as_tensor(dim_min(n, m)) > 0, ValueError, "cannot convolve an empty array")
    if is_static((n, m)) and n < m:
        a, v, n, m = v, a, m, n
    trimmed: Dim = {"full": 0, "same": 1, "valid": 2}[mode] * dim_max(dim_min(n, m) - 1, 0)
    skipped = canonical((trimmed + rounds_up) // 2)
    border = (m - 1 - skipped, m - 1 - (trimmed - skipped))
    signal = sequences.padded(a, 0, *border)
    if isinstance(m, int) and m <= _MOST_SLICED_WEIGHTS:
        length = canonical(n + m - 1 - trimmed)
        first, *others = [along(signal, 0, Span(i, length)) * v[m - 1 - i] for i in range(m)]
        result = sum(others, first)
    else:
        result = sequences.correlate(signal, sequences.flipped(v, 0), masks=UNMASKED)
    # The zeros of the border stand for no element, so they must not meet an infinity or a NaN.
    if border == (0, 0) or a.dtype.kind not in "fc":
        return result
    if v._node.is_constant and np.isfinite(np.asarray(v)).all():
        return result
    a, v, found = map(stop_gradient, (a, v, result))
    value = branch(np.isfinite(v).all(), lambda: found, lambda: _without_border(a, v, border))
    return with_value(value, result)


def _without_border(a: Tensor, v: Tensor, border: tuple[Dim, Dim]) -> Tensor:
    """A convolution that skips every zero, plus the NaNs that the zeros of `a` itself give."""

    def skipping_zeros(x: Tensor, weights: Tensor) -> Tensor:
        signal = sequences.padded(x, 0, *border)
        return sequences.correlate(signal, sequences.flipped(weights, 0), masks=(True, False))

    nans = elementwise.where(np.isfinite(v), np.zeros((), a.dtype), np.nan)
    return skipping_zeros(a, v) + skipping_zeros(cast_to(a == 0, a.dtype), nans)


@computes("convolve")
def convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    return _convolved(a, v, mode)


@computes("correlate")
def correlate(a: Tensor, v: Tensor, mode: str = "valid") -> Tensor:
    weights = with_rank(conjugated(v), 1)[::-1]
    excess = dim_min(dim_max(v._type.size - a._type.size, 0), 1)  # 1 where NumPy swaps the two
    return _convolved(a, weights, mode, rounds_up=excess if mode == "same" else 0)
