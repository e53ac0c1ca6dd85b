"""The ops that only move numbers about. Run on serial numbers, they show what goes where."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.tracer.tensor import identity

# These keep each element's position in C order.
IN_PLACE = (identity, ops.stop_gradient, ops.cast, ops.reshape, ops.require_shape)
MOVES = (ops.transpose, ops.broadcast, ops.concatenate, ops.diagonal, ops.embed_diagonal)


def numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def origins(
    node: Node, numbers: Sequence[np.ndarray], indices: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """For each element of the result, the number of the one it copies, or 0 if it copies none."""
    assert node.op.function is not None
    return np.ravel(node.op.function(*numbers, *indices, **dict(node.attrs)))
