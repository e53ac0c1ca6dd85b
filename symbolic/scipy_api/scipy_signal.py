"""`scipy.signal`: convolutions, and filters given by difference equations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, is_static
from gradsmith.symbolic.numpy_api.arguments import (
    as_array,
    checked,
    in_common,
    inexact,
    refuse_unless,
    static,
)
from gradsmith.symbolic.numpy_api.axes import AxisLike, one_axis, some_axes, with_rank
from gradsmith.symbolic.ops.filtering import linear_filter
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.sequences import flipped, padded
from gradsmith.symbolic.ops.shape import broadcast_to, conform, filled
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.scipy_api.windows import as_width, correlated, extended
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot

_PAD_MODES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap",
    "symm": "symmetric", "symmetric": "symmetric",
}  # fmt: skip


def _operands(in1: Operand, in2: Operand, mode: str) -> list[Tensor]:
    x, kernel = in_common([as_array(in1), as_array(in2)])
    refuse_unless(x.dtype.kind in "fc" and x.dtype != np.float16, f"a convolution of {x.dtype}")
    refuse_unless(0 not in (*x._type.shape, *kernel._type.shape), "a convolution of nothing")
    if x.ndim != kernel.ndim:
        raise ValueError("in1 and in2 should have the same dimensionality")
    if mode not in ("full", "same", "valid"):
        raise ValueError("Acceptable mode flags are 'valid', 'same', or 'full'.")
    return [x, kernel]


def _lengths(x: Tensor) -> list[int]:
    return [static(length, "a convolution") for length in x._type.shape]


def _larger_first(x: Tensor, kernel: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    for one, other in ((x, kernel), (kernel, x)):
        if all(_lengths(one)[axis] >= _lengths(other)[axis] for axis in axes):
            return one, other
    raise ValueError(
        "For 'valid' mode, one must be at least as large as the other in every dimension"
    )


def _direct(
    x: Tensor, kernel: Tensor, mode: str, pad: str = "constant", fill: Operand = 0, late: int = 0
) -> Tensor:
    """A convolution as plain sums. With `late`, "same" rounds the kernel's centre up."""
    if mode == "valid":
        x, kernel = _larger_first(x, kernel, range(x.ndim))
        return correlated(x, np.flip(kernel))
    reaches = [width - 1 for width in _lengths(kernel)]
    skipped = [(reach + late) // 2 if mode == "same" else 0 for reach in reaches]
    widths = [
        (reach - first, first if mode == "same" else reach)
        for reach, first in zip(reaches, skipped, strict=True)
    ]
    return correlated(extended(x, widths, pad, fill), np.flip(kernel))


def _by_fft(in1: Operand, in2: Operand, mode: str, axes: AxisLike = None) -> Tensor:
    from scipy.fft import next_fast_len

    x, kernel = _operands(inexact(as_array(in1)), inexact(as_array(in2)), mode)
    listed = some_axes(axes, x.ndim)
    if axes is not None and not listed:
        raise ValueError("when provided, axes cannot be empty")
    axes = [axis for axis in listed if 1 not in (_lengths(x)[axis], _lengths(kernel)[axis])]
    if mode == "valid":
        x, kernel = _larger_first(x, kernel, axes)
    own, widths, is_real = _lengths(x), _lengths(kernel), x.dtype.kind == "f"
    forward, back = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    sizes = [next_fast_len(own[axis] + widths[axis] - 1, is_real) for axis in axes]
    y = forward(x, sizes, axes) * forward(kernel, sizes, axes) if axes else x * kernel
    y = back(y, sizes, axes) if axes else y
    for axis in range(x.ndim):
        full = own[axis] + widths[axis] - 1 if axis in axes else _lengths(y)[axis]
        valid = own[axis] - widths[axis] + 1 if axis in axes else full
        kept = {"full": full, "same": own[axis], "valid": valid}[mode]
        y = along(y, axis, Span((full - kept) // 2, kept))
    return y


def _convolved(in1: Operand, in2: Operand, mode: str, method: str) -> Tensor:
    from scipy.signal import choose_conv_method

    x, kernel = _operands(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if not x.ndim:
        return x * kernel
    if mode == "valid":
        x, kernel = _larger_first(x, kernel, range(x.ndim))
    if not is_static(x._type.shape + kernel._type.shape):
        return _direct(x, kernel, mode)
    if method == "auto":
        blanks = [np.broadcast_to(x.dtype.type(0), _lengths(each)) for each in (x, kernel)]
        method = choose_conv_method(*blanks, mode)
    if method == "fft":
        return _by_fft(x, kernel, mode)
    if x.ndim == 1 and (mode != "same" or len(x) >= len(kernel)):
        return np.convolve(x, kernel, mode)
    return _direct(x, kernel, mode)


def _reversed_conjugate(kernel: Operand) -> Tensor:
    return np.flip(conjugated(as_array(kernel)))


@substitutes("scipy.signal.convolve")
def convolve(in1: Operand, in2: Operand, mode: str = "full", method: str = "auto") -> Tensor:
    return _convolved(in1, in2, mode, method)


@substitutes("scipy.signal.correlate")
def correlate(in1: Operand, in2: Operand, mode: str = "full", method: str = "auto") -> Tensor:
    return _convolved(in1, _reversed_conjugate(in2), mode, method)


@substitutes("scipy.signal.fftconvolve", "scipy.signal.oaconvolve")
def fftconvolve(in1: Operand, in2: Operand, mode: str = "full", axes: AxisLike = None) -> Tensor:
    return _by_fft(in1, in2, mode, axes)


def _in_two_dimensions(
    in1: Operand, in2: Operand, mode: str, boundary: str, fill: Operand, late: int
) -> Tensor:
    x, kernel = _operands(in1, in2, mode)
    if x.ndim != 2:
        raise ValueError("inputs must both be 2-D arrays")
    if boundary not in _PAD_MODES:
        raise ValueError("Acceptable boundary flags are 'fill', 'wrap' and 'symm'.")
    return _direct(x, kernel, mode, _PAD_MODES[boundary], as_array(fill).reshape(()), late)


@substitutes("scipy.signal.convolve2d")
def convolve2d(
    in1: Operand, in2: Operand, mode: str = "full", boundary: str = "fill", fillvalue: Operand = 0
) -> Tensor:
    return _in_two_dimensions(in1, in2, mode, boundary, fillvalue, 0)


@substitutes("scipy.signal.correlate2d")
def correlate2d(
    in1: Operand, in2: Operand, mode: str = "full", boundary: str = "fill", fillvalue: Operand = 0
) -> Tensor:
    return _in_two_dimensions(in1, _reversed_conjugate(in2), mode, boundary, fillvalue, 1)


# ---- difference equations


def _for_filter(*arrays: Operand) -> list[Tensor]:
    found = in_common(map(as_array, arrays))
    refuse_unless(found[0].dtype.char in "fdFD", f"a filter of {found[0].dtype}")
    return found


def _normalised(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients at one length, divided by `a[0]`."""
    b, a = with_rank(b, 1), with_rank(a, 1)
    if b.ndim != 1 or a.ndim != 1 or 0 in (len(b), len(a)):
        raise ValueError("b and a must be non-empty 1-D arrays")
    count = max(len(b), len(a))
    if len(a) > 1:
        a = checked(a, a[0] != 0, ValueError, "the filter coefficient a[0] must not be zero")
    return padded(b / a[0], 0, 0, count - len(b)), padded(a / a[0], 0, 0, count - len(a))


def _last_terms(signal: Tensor, coefficients: Tensor) -> Tensor:
    """What the end of `signal` adds to the next outputs, through the coefficients of its lags."""
    last, length, order = signal.ndim - 1, signal._type.shape[-1], len(coefficients)
    end = along(padded(signal, last, order, 0), last, Span(length, order))
    return correlated(padded(end, last, 0, order - 1), with_rank(coefficients[::-1], signal.ndim))


def _filtered(x: Tensor, b: Tensor, a: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    """Output and final state along the last axis. `a` lacks its 1; without it, nothing recurs."""
    last, length, order = x.ndim - 1, x._type.shape[-1], len(b) - 1
    if not order:
        return x * b[0], snapshot(state)
    initial = padded(state, last, 0, length)
    final = along(initial, last, Span(length, order)) + _last_terms(x, b[1:])
    if a is None:
        sums = correlated(padded(x, last, order, 0), with_rank(flipped(b, 0), x.ndim))
        return sums + along(initial, last, Span(0, length)), final
    y = linear_filter(x, b, a, state)
    return y, final - _last_terms(y, a)


def _at_rest(x: Tensor, order: Dim) -> Tensor:
    return filled(0, x._type.with_shape((*x._type.shape[:-1], order)))


def _lfilter(b: Operand, a: Operand, x: Operand, axis: int, zi: Operand | None) -> list[Tensor]:
    b, a = as_array(b), as_array(a)
    is_recursive = a.size > 1
    x = as_array(x) if is_recursive or b.dtype.kind in "fc" else inexact(as_array(x))
    b, a, x, *given = _for_filter(b, a, x, *([] if zi is None else [zi]))
    (b, a), axis = _normalised(b, a), one_axis(axis, x.ndim)
    x = np.moveaxis(x, axis, -1)
    state = _at_rest(x, len(b) - 1)
    if given:
        if given[0].ndim != x.ndim or given[0].shape[axis] != len(b) - 1:
            raise ValueError(f"Unexpected shape for zi: {given[0].shape}")
        state = broadcast_to(np.moveaxis(given[0], axis, -1), state._type.shape)
    results = _filtered(x, b, a[1:] if is_recursive else None, state)
    return [np.moveaxis(each, -1, axis) for each in results]


@substitutes("scipy.signal.lfilter")
def lfilter(
    b: Operand, a: Operand, x: Operand, axis: int = -1, zi: Operand | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    y, final = _lfilter(b, a, x, axis, zi)
    return y if zi is None else (y, final)


def _steady_state(b: Operand, a: Operand) -> Tensor:
    b, a = _normalised(*map(inexact, in_common([b, a])))
    a = checked(a, a.sum() != 0, np.linalg.LinAlgError, "a pole at 1 has no steady state")
    return (b - b.sum() / a.sum() * a)[:0:-1].cumsum()[::-1]


@substitutes("scipy.signal.lfilter_zi")
def lfilter_zi(b: Operand, a: Operand) -> Tensor:
    return _steady_state(b, a)


@substitutes("scipy.signal._polyutils.poly")
def poly(seq_of_zeros: Operand, *, xp: object = None) -> Tensor:
    """SciPy's own takes the real part in a branch, whose arms would join as complex."""
    return np.poly(np.atleast_1d(seq_of_zeros))


def _sections(sos: Tensor) -> Tensor:
    sos = with_rank(sos, 2)
    if sos.shape[1:] != (6,):
        raise ValueError("sos array must be shape (n_sections, 6)")
    return checked(sos, sos[:, 3] == 1, ValueError, "sos[:, 3] should be all ones")


def _sosfilt(sos: Operand, x: Operand, axis: int, zi: Operand | None) -> tuple[Tensor, Tensor]:
    sos, x, *given = _for_filter(sos, x, *([] if zi is None else [zi]))
    sos, axis = _sections(sos), one_axis(axis, x.ndim)
    y, finals = np.moveaxis(x, axis, -1), []
    states = [_at_rest(y, 2)] * len(sos)
    if given:
        shape = (len(sos), *states[0]._type.shape)
        states = list(conform(np.moveaxis(given[0], axis + 1, -1), shape))
    for section, state in zip(sos, states, strict=True):
        y, final = _filtered(y, section[:3], section[4:], state)
        finals.append(final)
    return np.moveaxis(y, -1, axis), np.moveaxis(np.stack(finals), -1, axis + 1)


@substitutes("scipy.signal.sosfilt")
def sosfilt(
    sos: Operand, x: Operand, axis: int = -1, zi: Operand | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    y, final = _sosfilt(sos, x, axis, zi)
    return y if zi is None else (y, final)


def _with_borders(x: Tensor, width: Dim, padtype: str | None) -> Tensor:
    if padtype not in ("even", "odd", "constant", None):
        raise ValueError(f"padtype must be 'even', 'odd', 'constant', or None, not {padtype!r}")
    message = "The length of the input vector x must be greater than padlen"
    x = checked(x, as_tensor(x._type.shape[-1]) > as_tensor(width), ValueError, message)
    widths = [*[(0, 0)] * (x.ndim - 1), (width, width)]
    if padtype == "odd":
        return 2 * extended(x, widths, "edge") - extended(x, widths, "reflect")
    return extended(x, widths, "reflect" if padtype == "even" else "edge")


def _there_and_back(
    sos: Operand, x: Operand, axis: int, padtype: str | None, padlen: int | None
) -> Tensor:
    sos, x = _for_filter(sos, x)
    sos, x = _sections(sos), np.moveaxis(x, axis, -1)
    if padlen is None and padtype is not None:
        unused = np.minimum((sos[:, 2] == 0).sum(), (sos[:, 5] == 0).sum())
        padlen = 3 * (2 * len(sos) + 1 - unused)
    width = as_width(0 if padtype is None or padlen is None else padlen)
    y, last = _with_borders(x, width, padtype), x.ndim - 1
    for _ in range(2):
        level = y[..., :1]  # each section starts as if this had always been its input
        for section in sos:
            b, a = section[:3], np.concatenate([np.ones_like(section[:1]), section[4:]])
            y = linear_filter(y, b, a[1:], level * _steady_state(b, a))
            level = level * (b.sum() / a.sum())
        y = flipped(y, last)
    return np.moveaxis(along(y, last, Span(width, x._type.shape[-1])), -1, axis)


@substitutes("scipy.signal.sosfiltfilt")
def sosfiltfilt(
    sos: Operand, x: Operand, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None
) -> Tensor:
    return _there_and_back(sos, x, axis, padtype, padlen)
