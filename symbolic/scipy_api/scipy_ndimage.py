"""`scipy.ndimage`: the linear filters along one axis, of which SciPy builds the separable ones."""

from __future__ import annotations

import operator

import numpy as np

from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.numpy_api.arguments import in_float64, refuse_unless, static
from gradsmith.symbolic.numpy_api.axes import one_axis
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.views import write_out

# What np.pad calls each way of extending an array.
_PAD_MODES = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "edge",
    "wrap": "wrap", "grid-wrap": "wrap", "constant": "constant", "grid-constant": "constant",
}  # fmt: skip


@overloads("scipy.ndimage.correlate1d")
def correlate1d(
    input: Operand,
    weights: Operand,
    axis: int = -1,
    output: Tensor | DTypeLike | None = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: int = 0,
) -> Tensor:
    x, weights = as_tensor(input), in_float64(weights, "a filter")
    is_given = isinstance(output, Tensor | np.ndarray)
    dtype = np.result_type(x if output is None else output)
    refuse_unless(dtype in (np.float32, np.float64), f"a filter with results of dtype {dtype}")
    refuse_unless(x.dtype != np.float16, "a filter of float16")
    if weights.ndim != 1 or weights.size == 0:
        raise RuntimeError("no filter weights given")
    if mode not in _PAD_MODES:
        raise RuntimeError("boundary mode not supported")
    if is_given and np.shape(output) != x.shape:
        raise RuntimeError("output shape not correct")
    width, axis = static(weights._type.size, "a filter"), one_axis(axis, x.ndim)
    before = width // 2 + operator.index(origin)
    if not 0 <= before < width:
        raise ValueError("invalid origin")
    result = in_float64(x, "a filter")
    if 0 not in x._type.shape:
        widths = [(before, width - 1 - before) if i == axis else (0, 0) for i in range(x.ndim)]
        filling = {"constant_values": cval} if _PAD_MODES[mode] == "constant" else {}
        padded = np.pad(result, widths, _PAD_MODES[mode], **filling)
        result = np.lib.stride_tricks.sliding_window_view(padded, width, axis) @ weights
    result = snapshot(cast_to(result, dtype))
    return write_out(result, output) if is_given else result


@overloads("scipy.ndimage.uniform_filter1d")
def uniform_filter1d(
    input: Operand,
    size: int,
    axis: int = -1,
    output: Tensor | DTypeLike | None = None,
    mode: str = "reflect",
    cval: Operand = 0.0,
    origin: int = 0,
) -> Tensor:
    if size < 1:
        raise RuntimeError("incorrect filter size")
    return correlate1d(input, np.full(size, 1 / size), axis, output, mode, cval, origin)
