"""`scipy.fft`: the discrete cosine and sine transforms. The others are NumPy's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.numpy_api.arguments import as_array, inexact, refuse_unless
from gradsmith.symbolic.numpy_api.axes import AxisLike, one_axis, some_axes
from gradsmith.symbolic.numpy_api.fft import norm_name, resized
from gradsmith.symbolic.ops.filtering import (
    INVERSE_VARIANT,
    halved_ends,
    trigonometric_transform,
    with_ends_scaled,
)
from gradsmith.symbolic.ops.fourier import OPPOSITE_NORM
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.substitutes import substitutes
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_dim, as_tensor, snapshot


def _transformed(
    call: str,
    signal: Operand,
    variant: int,
    n: Dim | Tensor | None,
    axis: int,
    norm: str | None,
    orthogonalize: bool | None,
) -> Tensor:
    x, name, norm = inexact(as_array(signal)), call.removeprefix("i"), norm_name(norm)
    x, axis = cast_to(x, np.result_type(x.dtype, np.float32)), one_axis(axis, x.ndim)
    variant, n = operator.index(variant), x._type.shape[axis] if n is None else as_dim(n)
    if variant not in INVERSE_VARIANT:
        raise ValueError(f"invalid {name.upper()} type")
    if isinstance(n, int) and n < 1:
        raise ValueError(f"invalid number of data points ({n}) specified")
    if (name, variant, n) == ("dct", 1, 1):
        raise RuntimeError("a DCT of type 1 needs at least two data points")
    if call != name:
        variant, norm = INVERSE_VARIANT[variant], OPPOSITE_NORM[norm]
    is_orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
    is_ignored = x.dtype.kind == "c" and is_orthogonal != (norm == "ortho")  # by SciPy, silently
    refuse_unless(not is_ignored, f"{call} of complex numbers with `orthogonalize`")
    before, after = (
        halved_ends(name, each) if is_orthogonal else ()
        for each in (variant, INVERSE_VARIANT[variant])
    )
    x = with_ends_scaled(resized(x, n, axis), axis, before, 2**0.5)
    y = trigonometric_transform(x, axis=axis, name=name, variant=variant)
    y = with_ends_scaled(y, axis, after, 0.5**0.5)
    period = 2.0 * (as_tensor(n) + (0 if variant > 1 else -1 if name == "dct" else 1))
    return y if norm == "backward" else y / (period**0.5 if norm == "ortho" else period)


def _over_axes(
    call: str,
    signal: Operand,
    variant: int,
    s: int | Sequence[int] | None,
    axes: AxisLike,
    norm: str | None,
    orthogonalize: bool | None,
) -> Tensor:
    x = snapshot(as_array(signal))
    lengths = None if s is None else list(map(operator.index, np.ravel(s)))
    axes = some_axes(tuple(range(-len(lengths), 0)) if lengths and axes is None else axes, x.ndim)
    if lengths is not None and len(lengths) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    for axis, n in zip(axes, lengths or [-1] * len(axes), strict=True):
        x = _transformed(call, x, variant, None if n == -1 else n, axis, norm, orthogonalize)
    return x


def _register(call: str) -> None:
    along_one, along_several = (functools.partial(f, call) for f in (_transformed, _over_axes))

    @substitutes(f"scipy.fft.{call}")
    def transform(
        x: Operand,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        return along_one(x, type, n, axis, norm, orthogonalize)

    @substitutes(f"scipy.fft.{call}n")
    def transform_n(
        x: Operand,
        type: int = 2,
        s: int | Sequence[int] | None = None,
        axes: AxisLike = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        return along_several(x, type, s, axes, norm, orthogonalize)


for _call in ("dct", "idct", "dst", "idst"):
    _register(_call)
