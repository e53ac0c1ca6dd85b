"""A linear map on a batch of inputs in which each element is one in one lane, and else zero.

Most of such a batch stays zero for a long way, so it is followed entry by entry for as long as that
is less work. From there on it is an ordinary batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import LinearMap
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.folding import drop_zeros
from gradsmith.rewrite.sparsity.entries import (
    Run,
    as_span,
    elements_of,
    merged,
    numbered,
    origins,
    paired,
    scattered,
)
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.types import TensorType, carries_gradient
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index, numpy_key
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import broadcast_to, filled, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor

LARGEST_FOLLOWED = 4_000_000  # elements of a value; its places are worked out while compiling
_GATHER_COST = 3  # of an entry that needs an index array, in elements of a batch
_LONG_RUN = 1000  # entries, beside which the cost of one more call is small
_MOST_LONG_RUNS = 32
_MOST_SCALAR_RUNS = 4


class OnUnitVectors:
    """`lane_of_each` gives a lane, or -1 for none, to each element of the map's inputs in order."""

    def __init__(self, linear: LinearMap, lane_of_each: np.ndarray, lanes: int) -> None:
        self._lanes = lanes
        self._runs: dict[Node, list[Run]] = {}
        ends = itertools.accumulate([x.type.size for x in linear.inputs], initial=0)
        for node, (start, end) in zip(linear.inputs, itertools.pairwise(ends), strict=True):
            elements = np.flatnonzero(lane_of_each[start:end] >= 0)
            run = Run(filled(1, node.type.with_shape(())), lane_of_each[start + elements], elements)
            self._runs[node] = [run] if len(elements) else []
        varying = set(linear.inputs)
        handed_over: dict[Node, None] = {}
        for node in topological_order(linear.outputs):
            sources = [x for x in node.inputs if x in varying]
            if sources:
                varying.add(node)
                runs = self._follow(node) if all(x in self._runs for x in sources) else None
                if runs is None:
                    handed_over.update({x: None for x in sources if x in self._runs})
                else:
                    self._runs[node] = runs
        rest = [node for node in linear.outputs if node not in self._runs]
        batches = {node: self.batch(node)._node for node in handed_over}
        self._batches = dict(zip(rest, stacked(rest, batches, lanes), strict=True))

    def batch(self, node: Node) -> Tensor:
        """An output, with the lanes along a new first axis."""
        if node not in self._runs:
            return Tensor(self._batches[node])
        size = node.type.size
        parts = [(run, run.lanes * size + run.elements) for run in paired(self._runs[node])]
        flat = scattered(parts, self._lanes * size, node.type.dtype)
        return reshape_to(flat, (self._lanes, *node.type.shape))

    def picked(self, node: Node, places: np.ndarray) -> Tensor:
        """The flattened batch of an output at these distinct places."""
        size = node.type.size
        if node not in self._runs:
            return reshape_to(self.batch(node), [self._lanes * size])[places]
        order = np.argsort(places)
        parts = []
        for run in paired(self._runs[node]):
            own = run.lanes * size + run.elements
            positions = order[np.searchsorted(places, own, sorter=order) % len(places)]
            wanted = np.flatnonzero(places[positions] == own)
            parts += [(run.part(wanted), positions[wanted])] if len(wanted) else []
        return scattered(parts, len(places), node.type.dtype)

    def _follow(self, node: Node) -> list[Run] | None:
        """The node's entries, or None if it is better as a batch."""
        types = [x.type for x in (node, *node.operands)]
        if not all(isinstance(kind, TensorType) and is_static(kind.shape) for kind in types):
            return None
        if not (carries_gradient(node.type) and all(0 < x.size <= LARGEST_FOLLOWED for x in types)):
            return None
        op, first = node.op, node.operands[0]
        if op.is_elementwise:
            return self._elementwise(node)
        if op.moves >= Moves.RESHAPE:
            return self._runs[first]
        if op.moves and op not in (index, assign_out_, add_at):
            return self._moved(node, node.operands, [])
        if op is reduce_sum:
            totals = np.expand_dims(numbered(node.type.shape), node.attrs.axes)
            return self._sent(first, np.broadcast_to(totals, first.type.shape))
        count = 1 if op is index else 2
        indices = node.operands[count:]
        if op not in (index, assign_out_, add_at) or not all(x.is_constant for x in indices):
            return None
        try:
            if op is not add_at:
                return self._moved(node, node.operands[:count], evaluate(indices))
            targets = numbered(node.type.shape)[numpy_key(node.attrs.key, evaluate(indices))]
        except IndexError:
            return None  # the call itself will raise
        return [*self._runs.get(first, []), *self._sent(node.operands[1], targets)]

    def _sent(self, source: Node, targets: np.ndarray) -> list[Run]:
        targets = np.ravel(targets)
        return [run._replace(elements=targets[run.elements]) for run in self._runs.get(source, [])]

    def _tidied(self, node: Node) -> list[Run]:
        """The node's entries, in as few runs as is worth it before more work is done on them."""
        runs = paired(self._runs[node])
        lengths = [len(run.lanes) for run in runs]
        if len(runs) <= _MOST_SCALAR_RUNS and not any(run.values.ndim for run in runs):
            is_tidy = sum(lengths) <= self._lanes * node.type.size
        else:
            is_tidy = len(runs) <= _MOST_LONG_RUNS and min(lengths) >= _LONG_RUN
            is_tidy &= all(as_span(run.elements) is not None for run in runs)
        self._runs[node] = runs if is_tidy else [merged(runs, node.type.size)]
        return self._runs[node]

    def _moved(
        self, node: Node, sources: Sequence[Node], indices: list[np.ndarray]
    ) -> list[Run] | None:
        starts = [1, *(1 + np.cumsum([x.type.size for x in sources]))]
        numbers = [
            start + numbered(x.type.shape) for start, x in zip(starts, sources, strict=False)
        ]
        origin = origins(node, numbers, indices)
        copies = np.bincount(origin, minlength=starts[-1])
        by_origin, first_copy = np.argsort(origin, kind="stable"), np.cumsum(copies) - copies
        most_entries = max(min(self._lanes * node.type.size, 4 * LARGEST_FOLLOWED), starts[-1])
        found, entries = [], 0
        for start, source in zip(starts, sources, strict=False):
            if source not in self._runs:
                continue
            is_costly = copies[1:].max() > 1 or len(self._runs[source]) > _MOST_LONG_RUNS
            for run in self._tidied(source) if is_costly else self._runs[source]:
                counts = copies[start + run.elements]
                entries += counts.sum()
                if entries > most_entries:
                    return None
                chosen = np.repeat(np.arange(len(counts)), counts)
                if len(chosen):
                    copy = np.arange(len(chosen)) - (np.cumsum(counts) - counts)[chosen]
                    elements = by_origin[first_copy[start + run.elements[chosen]] + copy]
                    found.append(run.part(chosen)._replace(elements=elements))
        return found

    def _elementwise(self, node: Node) -> list[Run] | None:
        """By linearity, the sum of the op on each operand with zeros for the others."""
        factors = [x for x in node.operands if x not in self._runs and x.op is not known_zeros]
        found = []
        for position, operand in enumerate(node.operands):
            if operand in self._runs:
                runs = self._tidied(operand) if factors else self._runs[operand]
                if factors and _cost(runs) > self._lanes * node.type.size:
                    return None
                for run in runs:
                    given = {x: elements_of(x, run.elements) for x in factors}
                    found.append(run._replace(values=_applied(node, position, run.values, given)))
        return paired(found)


def _cost(runs: Sequence[Run]) -> int:
    return sum(
        len(run.lanes) * (1 if as_span(run.elements) else _GATHER_COST)
        for run in runs
        if run.values.ndim or np.any(run.elements != run.elements[0])
    )


def _applied(node: Node, position: int, values: Tensor, factors: Mapping[Node, Tensor]) -> Tensor:
    shape = max(x._type.shape for x in (values, *factors.values()))
    operands = [
        broadcast_to(values if i == position else factors[x], shape)._node
        if i == position or x in factors
        else known_zeros.node(type=x.type.with_shape(shape))
        for i, x in enumerate(node.operands)
    ]
    result = drop_zeros(node.op.node(*operands, **dict(node.attrs)))
    result.origin = result.origin or node.origin
    return Tensor(result)
