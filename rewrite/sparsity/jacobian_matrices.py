"""Jacobians: one batched pass of a linear map over unit vectors, or over colours if sparse."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.autodiff.forward_mode import Derivative, LinearMap
from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.sparsity.unit_vectors import OnUnitVectors
from gradsmith.symbolic.errors import MissingGradientError, TraceError
from gradsmith.symbolic.ir.dims import Dim, canonical, is_static
from gradsmith.symbolic.ir.graph import substitute
from gradsmith.symbolic.ir.leaves import filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.elementwise import equal
from gradsmith.symbolic.ops.indexing import Span, along
from gradsmith.symbolic.ops.shape import arange, cast_to, join, permute, reshape_to, spread
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def _spans(nodes: Sequence[Node]) -> list[Span]:
    """Where each node's elements stand when all are flattened one after another."""
    starts = itertools.accumulate([x.type.size for x in nodes], initial=0)
    return [Span(canonical(start), x.type.size) for start, x in zip(starts, nodes, strict=False)]


def _size(nodes: Sequence[Node]) -> Dim:
    return canonical(sum(x.type.size for x in nodes))


def _on_identity(linear: LinearMap, lanes: Dim) -> list[Tensor]:
    seeds = {}
    for node, span in zip(linear.inputs, _spans(linear.inputs), strict=True):
        shape = (lanes, span.length)
        own = spread(along(arange(length=lanes), 0, span), (0,), shape)
        ones = cast_to(equal(spread(arange(length=lanes), (1,), shape), own), node.type.dtype)
        seeds[node] = reshape_to(ones, (lanes, *node.type.shape))._node
    return list(map(Tensor, stacked(linear.outputs, seeds, lanes)))


def _matrices(linear: LinearMap, *, is_linear: bool) -> list[list[Tensor]]:
    """For each output and each input, the map's matrix, with the input's axes first."""
    lanes = _size(linear.inputs)
    if lanes == 1:
        ones = {x: filled_node(1, *x.type) for x in linear.inputs}
        found = [
            spread(Tensor(y), (0,), (1, *y.type.shape)) for y in substitute(linear.outputs, ones)
        ]
    elif is_linear and is_static([lanes]):
        found = list(map(OnUnitVectors(linear, np.arange(lanes), lanes).batch, linear.outputs))
    else:
        found = _on_identity(linear, lanes)
    return [
        [
            reshape_to(along(y, 0, span), x.type.shape + y._type.shape[1:])
            for x, span in zip(linear.inputs, _spans(linear.inputs), strict=True)
        ]
        for y in found
    ]


def _is_complex(nodes: Sequence[Node]) -> bool:
    return any(node.type.dtype.kind == "c" for node in nodes)


def _modes(targets: Sequence[Node], sources: Sequence[Node]) -> tuple[bool, bool]:
    """Whether forward mode, and whether reverse mode, gives everything from real seeds."""
    if _is_complex(targets) and _is_complex(sources):
        raise TraceError(
            "a complex function of a complex argument has no single Jacobian; pass the real and "
            "imaginary parts apart, or use gs.jvp or gs.vjp"
        )
    return not _is_complex(sources), not _is_complex(targets)


def _dtype(target: Node, source: Node) -> np.dtype:
    """A Jacobian has its argument's precision, as a gradient has."""
    return np.result_type(source.type.dtype, 1j if _is_complex([target]) else 1.0)


def dense_jacobians(targets: Sequence[Node], sources: Sequence[Node]) -> list[list[Node]]:
    """For each target and each source, an array of shape `target.shape + source.shape`."""
    forward, reverse = _modes(targets, sources)
    rows, columns = _size(targets), _size(sources)
    # A gradient has no rows to keep apart. A size that is not known counts as large.
    derivative = Derivative(targets, sources, masked=rows != 1)
    is_tall = is_static([columns]) and (not is_static([rows]) or columns < rows)
    pushforward = None
    if forward and (is_tall or not reverse):
        try:
            pushforward = derivative.pushforward()
        except MissingGradientError:
            if not reverse:
                raise
    with Scope(isolated=True):
        if pushforward is None:
            by_source = _matrices(derivative.pullback, is_linear=derivative.is_linear)
            blocks = [[row[i] for row in by_source] for i in range(len(targets))]
        else:
            blocks = [
                [
                    permute(x, (*range(source.type.ndim, x.ndim), *range(source.type.ndim)))
                    for x, source in zip(row, sources, strict=True)
                ]
                for row in _matrices(pushforward, is_linear=True)
            ]
        return [
            [
                cast_to(x, _dtype(target, source))._node
                for x, source in zip(row, sources, strict=True)
            ]
            for row, target in zip(blocks, targets, strict=True)
        ]


class SparseBlock(NamedTuple):
    """A CSR matrix whose entries a graph computes."""

    data: Node
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]


def sparse_jacobians(targets: Sequence[Node], sources: Sequence[Node]) -> list[list[SparseBlock]]:
    """For each target and each source, a matrix of shape `(target.size, source.size)`."""
    from gradsmith.rewrite.sparsity.colouring import UNUSED, colour
    from gradsmith.rewrite.sparsity.dependence import dependence

    if not is_static([_size(targets), _size(sources)]):
        raise TraceError("sparse=True needs sizes that are known while tracing")
    derivative = Derivative(targets, sources, masked=True)
    derivative.require_linear("sparse=True")
    pattern = dependence(derivative.pullback).T.tocsr()
    forward, reverse = _modes(targets, sources)
    colours = colour(pattern, forward=forward, reverse=reverse)

    def compressed(linear: LinearMap, lane_of_each: np.ndarray) -> OnUnitVectors:
        return OnUnitVectors(linear, lane_of_each, int(lane_of_each.max()) + 1)

    def block(i: int, rows: Span, j: int, columns: Span) -> SparseBlock:
        part = pattern[rows.start : rows.start + rows.length]
        part = part[:, columns.start : columns.start + columns.length]
        part.sort_indices()
        row, column = np.repeat(np.arange(rows.length), np.diff(part.indptr)), part.indices
        row_colour = colours.rows[rows.start + row]
        by_row = row_colour != UNUSED
        dtype = _dtype(targets[i], sources[j])
        parts = [] if part.nnz else [as_tensor(np.zeros(0, dtype))]
        if by_row.any():
            places = row_colour * columns.length + column
            parts.append(by_rows.picked(derivative.pullback.outputs[j], places[by_row]))
        if not by_row.all():
            places = colours.columns[columns.start + column] * rows.length + row
            parts.append(by_columns.picked(pushforward.outputs[i], places[~by_row]))
        data = join([cast_to(x, dtype) for x in parts], 0)
        if len(parts) > 1:
            data = data[np.argsort(np.argsort(~by_row, kind="stable"))]
        small = np.int32 if max(part.nnz, *part.shape) < 2**31 else np.int64
        return SparseBlock(data._node, column.astype(small), part.indptr.astype(small), part.shape)

    with Scope(isolated=True):
        if np.any(colours.rows != UNUSED):
            by_rows = compressed(derivative.pullback, colours.rows)
        if np.any(colours.columns != UNUSED):
            pushforward = derivative.pushforward()
            by_columns = compressed(pushforward, colours.columns)
        return [
            [block(i, rows, j, columns) for j, columns in enumerate(_spans(sources))]
            for i, rows in enumerate(_spans(targets))
        ]
