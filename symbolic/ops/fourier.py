"""Discrete Fourier transforms along one axis. `norm` is as in `numpy.fft`, and never None."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ir.op import FIRST, Op
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.shape import replaced
from gradsmith.symbolic.ops.solving import like_first, real_type


def _halved(x: TensorType, *, axis: int, **_: object) -> TensorType:
    length = canonical(x.shape[axis] // 2 + 1)
    return TensorType(replaced(x.shape, axis, length), np.result_type(x.dtype, 1j))


def _restored(x: TensorType, *, axis: int, n: Dim, **_: object) -> TensorType:
    return real_type(x).with_shape(replaced(x.shape, axis, n))


def _transform(name: str, infer: Callable[..., TensorType]) -> Op:
    return Op(name, infer, f"numpy.fft.{name}", linear_in=FIRST, batches=True, cost="fft")


fft = _transform("fft", like_first)
ifft = _transform("ifft", like_first)
rfft = _transform("rfft", _halved)
irfft = _transform("irfft", _restored)  # takes exactly n // 2 + 1 terms

# The `norm` that gives the opposite transform the same scale.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
