"""Discrete Fourier transforms along one axis. `norm` is as in `numpy.fft`, and never None."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.shape import replaced
from gradsmith.symbolic.ops.solving import like_first, real_type


def _halved(x: TensorType, *, axis: int, **_: Any) -> TensorType:
    length = canonical(x.shape[axis] // 2 + 1)
    return TensorType(replaced(x.shape, axis, length), np.result_type(x.dtype, 1j))


def _restored(x: TensorType, *, axis: int, n: Dim, **_: Any) -> TensorType:
    return real_type(x).with_shape(replaced(x.shape, axis, n))


fft = Op("fft", like_first, "numpy.fft.fft", batches=True)
ifft = Op("ifft", like_first, "numpy.fft.ifft", batches=True)
rfft = Op("rfft", _halved, "numpy.fft.rfft", batches=True)
irfft = Op("irfft", _restored, "numpy.fft.irfft", batches=True)  # takes exactly n // 2 + 1 terms

# The `norm` that gives the opposite transform the same scale.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
