"""Weighted sums over windows of an array, which filters and interpolants have in common."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, canonical, is_static
from gradsmith.symbolic.numpy_api.arguments import static
from gradsmith.symbolic.numpy_api.repetition import with_borders
from gradsmith.symbolic.ops.contraction import UNMASKED
from gradsmith.symbolic.ops.filtering import correlate_nd
from gradsmith.symbolic.ops.indexing import Span, index
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_dim, as_tensor

# A correlation with up to this many weights is a sum of slices, which fuses with its neighbours.
_MOST_SLICED_WEIGHTS = 4


def as_width(count: int | Tensor) -> Dim:
    """A number of elements, which is compiled in unless it depends on the arguments."""
    value = known_value(as_tensor(count)._node)
    return as_dim(count if value is None else value)


def extended(x: Tensor, widths: Sequence[tuple[Dim, Dim]], mode: str, value: Operand = 0) -> Tensor:
    """`np.pad`, whose `value` serves only the mode "constant"."""
    for axis, pair in enumerate(widths):
        x = with_borders(x, axis, pair, mode, (value, value))
    return x


def correlated(x: Tensor, weights: Tensor, *, skips_zeros: bool = False) -> Tensor:
    """The sum over each whole window of `x`. With `skips_zeros`, a weight of 0 hides a NaN."""
    widths = weights._type.shape
    if skips_zeros or not is_static(widths) or math.prod(widths) > _MOST_SLICED_WEIGHTS:
        masks = (False, True) if skips_zeros else UNMASKED
        return correlate_nd(x, weights, axes=tuple(range(x.ndim)), masks=masks)
    counts = [canonical(n - width + 1) for n, width in zip(x._type.shape, widths, strict=True)]
    terms = [index(x, key=tuple(map(Span, at, counts))) * weights[at] for at in np.ndindex(widths)]
    return functools.reduce(operator.add, terms)


def tensor_product_sums(
    table: Tensor, starts: Sequence[Tensor], weights: Sequence[Tensor]
) -> Tensor:
    """For each point, the weighted sum over its window on the first axes of `table`.

    An axis has its `starts`, one a point, and `weights` of shape (width, points). The result has
    the points first, and then the table's further axes.
    """
    rank = len(starts)
    grid = [static(length, "interpolation") for length in table._type.shape[:rank]]
    strides = [math.prod(grid[axis + 1 :]) for axis in range(rank)]
    corner = functools.reduce(operator.add, map(operator.mul, starts, strides))
    offsets = np.tensordot(strides, np.indices([len(each) for each in weights]), 1)
    result = table.reshape(math.prod(grid), *table.shape[rank:])[offsets[..., None] + corner]
    for axis, each in enumerate(weights):
        later = list(range(axis + 1, table.ndim + 1))  # `rank` labels the points
        result = np.einsum(result, [axis, *later], each, [axis, rank], later)
    return result
