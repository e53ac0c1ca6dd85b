"""Bottleneck's compiled versions of NumPy's reductions, which packages use when it is installed."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import refuse_unless
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor, snapshot


def _as_numpys(name: str) -> None:
    @overloads(f"bottleneck.{name}")
    def reduce(a: Operand, axis: int | None = None, **keywords: int) -> Tensor:
        x = as_tensor(a)
        refuse_unless(x.dtype in (np.float32, np.float64), f"bottleneck.{name} of {x.dtype}")
        result = getattr(np, name)(x, axis, **keywords)
        return result if result.ndim else snapshot(cast_to(result, np.float64), Form.PYTHON)


for _name in ("nansum", "nanmean", "nanstd", "nanvar", "nanmin", "nanmax", "median", "nanmedian"):
    _as_numpys(_name)
