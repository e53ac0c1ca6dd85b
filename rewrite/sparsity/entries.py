"""A batch that is mostly zeros, held as the entries that are not. Their places are constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.elementwise import accumulate
from gradsmith.symbolic.ops.indexing import OPERAND, Span, add_at, along, index
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import (
    broadcast,
    broadcast_to,
    filled,
    join,
    reshape_to,
    without,
    zero_cotangent,
)
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_LARGEST_LITERAL = 256


class Run(NamedTuple):
    """Entries whose `values` are one vector, or one scalar for them all. It is never empty.

    A batch is a list of runs, in which entries at the same place add up.
    """

    values: Tensor
    lanes: np.ndarray
    elements: np.ndarray  # positions in the flattened value of one lane

    def part(self, chosen: np.ndarray) -> Run:
        values = taken(self.values, chosen) if self.values.ndim else self.values
        return Run(values, self.lanes[chosen], self.elements[chosen])

    def vector(self) -> Tensor:
        return broadcast_to(self.values, self.lanes.shape)


def as_span(positions: np.ndarray) -> Span | None:
    """The positions as a slice, which needs no index array, if they are evenly spaced."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    if step == 0 or np.any(np.diff(positions) != step):
        return None
    return Span(int(positions[0]), len(positions), step)


def taken(vector: Tensor, positions: np.ndarray) -> Tensor:
    """`vector[positions]`, or a scalar if they are all one."""
    if np.all(positions == positions[0]):
        return along(vector, 0, int(positions[0]))
    span = as_span(positions)
    return along(vector, 0, span) if span else index(vector, positions, key=(OPERAND,))


def elements_of(node: Node, elements: np.ndarray) -> Tensor:
    """As `taken`, from the flattened value of a node, and without carrying out a broadcast."""
    while node.op is broadcast and node.operands[0].type.shape:
        position = without(np.unravel_index(elements, node.type.shape), node.attrs.axes)
        node = node.operands[0]
        elements = np.ravel_multi_index(position, node.type.shape)
    node = node.operands[0] if node.op is broadcast else node
    if fill_value(node) is not None:
        return filled(fill_value(node), node.type.with_shape(()))
    x = Tensor(node)
    return taken(reshape_to(x, [node.type.size]), elements) if x.ndim else x


def scattered(parts: Sequence[tuple[Run, np.ndarray]], size: int, dtype: np.dtype) -> Tensor:
    """A vector of zeros, with each run added in at its positions."""
    total = zero_cotangent(TensorType((size,), dtype))
    # Constants first, so that their sum is a constant too.
    for run, positions in sorted(parts, key=lambda part: not part[0].values._node.is_constant):
        if np.all(positions == positions[0]):
            value = reduce_sum.over(run.vector(), (0,)) if len(positions) > 1 else run.values
            total = add_at(total, reshape_to(value, ()), key=(int(positions[0]),))
        elif span := as_span(positions):
            total = add_at(total, run.vector(), key=(span,))
        else:
            total = add_at(total, run.vector(), positions, key=(OPERAND,))
    if parts and total._node.is_constant and size <= _LARGEST_LITERAL:
        return as_tensor(evaluate([total._node])[0])  # so that its zeros and ones can be seen
    return total


def paired(runs: Sequence[Run]) -> list[Run]:
    """The same batch, with runs that have the same places added together."""
    alike: dict[tuple[bytes, bytes], list[Run]] = {}
    for run in runs:
        alike.setdefault((run.lanes.tobytes(), run.elements.tobytes()), []).append(run)
    return [
        group[0]._replace(values=functools.reduce(accumulate, [run.values for run in group]))
        for group in alike.values()
    ]


def merged(runs: Sequence[Run], size: int) -> Run:
    """One run with each place once, for values of this size."""
    places = np.concatenate([run.lanes * size + run.elements for run in runs])
    distinct, first, positions = np.unique(places, return_index=True, return_inverse=True)
    if len(distinct) == len(places):
        return Run(join([run.vector() for run in runs], 0), *np.divmod(places, size))
    # In order of appearance, so that a run without repeats is added in as a slice.
    order = np.argsort(first)
    ends = np.cumsum([len(run.lanes) for run in runs])
    pieces = np.split(np.argsort(order)[positions], ends[:-1])
    values = scattered(list(zip(runs, pieces, strict=True)), len(order), runs[0].values.dtype)
    return Run(values if len(order) > 1 else along(values, 0, 0), *np.divmod(distinct[order], size))


# ---- run on serial numbers, a move shows what goes where


def numbered(shape: Sequence[Dim]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def origins(
    node: Node, numbers: Sequence[np.ndarray], indices: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """For each element of the result, the number of the one it copies, or 0 if it copies none."""
    assert node.op.function is not None
    return np.ravel(node.op.function(*numbers, *indices, **dict(node.attrs)))
