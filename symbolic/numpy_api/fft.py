"""`numpy.fft`. The same overloads serve `scipy.fft`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical, dim_max, dim_min
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import as_array, inexact
from gradsmith.symbolic.numpy_api.axes import AxisLike, one_axis, some_axes
from gradsmith.symbolic.ops import fourier as ops
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.sequences import padded
from gradsmith.symbolic.ops.shape import cast_to, conform, replaced
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_dim, snapshot

Transform = Callable[..., Tensor]


def resized(x: Tensor, length: Dim, axis: int) -> Tensor:
    """`x` cut, or padded with zeros."""
    shape = x._type.shape
    kept, missing = dim_min(shape[axis], length), dim_max(canonical(length - shape[axis]), 0)
    return conform(
        padded(along(x, axis, Span(0, kept)), axis, 0, missing), replaced(shape, axis, length)
    )


def norm_name(norm: str | None) -> str:
    if norm is not None and norm not in ops.OPPOSITE_NORM:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    return norm or "backward"


def _transform(op: Op) -> Transform:
    def transform(
        a: Operand, n: Dim | Tensor | None = None, axis: int = -1, norm: str | None = None
    ) -> Tensor:
        x = inexact(as_array(a))
        if op is ops.rfft and x.dtype.kind == "c":
            raise TypeError("rfft needs real input")
        x = cast_to(x, np.result_type(x.dtype, np.float32 if op is ops.rfft else np.complex64))
        axis = one_axis(axis, x.ndim)
        have = x._type.shape[axis]
        usual = canonical(2 * (have - 1)) if op is ops.irfft else have
        n = usual if n is None else as_dim(n)
        if isinstance(n, int) and n < 1:
            raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
        norm = norm_name(norm)
        if op is ops.irfft:
            return op(resized(x, canonical(n // 2 + 1), axis), n=n, axis=axis, norm=norm)
        return op(resized(x, n, axis), axis=axis, norm=norm)

    return transform


fft, ifft, rfft, irfft = map(_transform, (ops.fft, ops.ifft, ops.rfft, ops.irfft))


def hfft(
    a: Operand, n: Dim | Tensor | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    return irfft(as_array(a).conj(), n, axis, ops.OPPOSITE_NORM[norm_name(norm)])


def ihfft(
    a: Operand, n: Dim | Tensor | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    return rfft(a, n, axis, ops.OPPOSITE_NORM[norm_name(norm)]).conj()


def _over_axes(
    on_last: Transform, on_others: Transform, usual_axes: Sequence[int] | None
) -> Transform:
    def transform(
        a: Operand,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = usual_axes,
        norm: str | None = None,
    ) -> Tensor:
        x = snapshot(as_array(a))
        axes = list(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)
        if s is not None and len(s) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        lengths = [None] * len(axes) if s is None else list(s)
        order = range(len(axes))
        for i in order if on_last is irfft else reversed(order):
            is_whole = isinstance(lengths[i], int | np.integer) and lengths[i] == -1
            length = x.shape[axes[i]] if is_whole else lengths[i]
            x = (on_last if i == order[-1] else on_others)(x, length, axes[i], norm)
        return x

    return transform


def _register(name: str, transform: Transform) -> None:
    overloads(f"numpy.fft.{name}", f"scipy.fft.{name}")(transform)


_register("hfft", hfft)
_register("ihfft", ihfft)
for _name, _last, _others in (
    ("fft", fft, fft),
    ("ifft", ifft, ifft),
    ("rfft", rfft, fft),
    ("irfft", irfft, ifft),
):
    _register(_name, _last)
    _register(f"{_name}2", _over_axes(_last, _others, (-2, -1)))
    _register(f"{_name}n", _over_axes(_last, _others, None))


def _shift(sign: int) -> Function:
    def shift(x: Operand, axes: AxisLike = None) -> Tensor:
        x = as_array(x)
        axes = some_axes(axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)

    return shift


overloads("numpy.fft.fftshift", "scipy.fft.fftshift")(_shift(1))
overloads("numpy.fft.ifftshift", "scipy.fft.ifftshift")(_shift(-1))
