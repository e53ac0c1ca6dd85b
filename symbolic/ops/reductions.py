"""Ops that reduce whole axes away. `keepdims` is a reshape after them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.op import FIRST, Op
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.shape import Axes, without
from gradsmith.symbolic.tracer.tensor import Tensor


class Reduction(Op):
    """A ufunc's `reduce` over the sorted `axes`, in the operand's own dtype."""

    def __init__(self, name: str, ufunc: np.ufunc) -> None:
        linear_in = FIRST if ufunc is np.add else ()
        raises = ValueError if ufunc.identity is None else None
        super().__init__(
            name, self._infer, self._reduce, linear_in=linear_in, batches=True, raises=raises
        )
        self.ufunc = ufunc

    def _infer(self, x: TensorType, *, axes: Axes) -> TensorType:
        if self.ufunc.identity is None and any(x.shape[axis] == 0 for axis in axes):
            name = self.ufunc.__name__
            raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
        return x.with_shape(without(x.shape, axes))

    def _reduce(self, x: Array, *, axes: Axes) -> Array:
        return self.ufunc.reduce(x, axis=axes, dtype=x.dtype)

    def over(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The reduction over non-negative `axes`; `x` itself if there are none."""
        return self(x, axes=tuple(sorted(axes))) if axes else x


reduce_sum = Reduction("sum", np.add)
reduce_prod = Reduction("prod", np.multiply)
reduce_max = Reduction("max", np.maximum)
reduce_min = Reduction("min", np.minimum)
reduce_any = Reduction("any", np.logical_or)
reduce_all = Reduction("all", np.logical_and)
