"""Patterns of dependence, and how each op on arrays passes them on.

A pattern is a boolean CSR array with a row for each element of a value, in C order, and a column
for each element of the inputs. A pattern of one row holds for every element; None is the empty one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from gradsmith.rewrite.sparsity.moves import IN_PLACE, MOVES, numbered, origins
from gradsmith.symbolic.errors import LimitError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index, numpy_key
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.ops.sparse import rows_of_entries, sparse_matmul

Sparsity: TypeAlias = Any

MOST_ENTRIES = 200_000_000


class Fact(NamedTuple):
    """What a value depends on, and the value itself if no input can change it."""

    pattern: Sparsity = None
    value: Any = None


def check_size(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise LimitError(
            f"the sparsity pattern found from the code has {entries:,} entries, and the limit is "
            f"{MOST_ENTRIES:,}; use gs.jvp, gs.vjp or gs.hvp, which need no matrix"
        )


def _pattern(indices: np.ndarray, indptr: Any, columns: int) -> Sparsity:
    parts = np.ones(len(indices), bool), indices, np.asarray(indptr, indices.dtype)
    return scipy.sparse.csr_array(parts, shape=(len(indptr) - 1, columns))


def _row(pattern: Sparsity, number: int) -> np.ndarray:
    return pattern.indices[pattern.indptr[number] : pattern.indptr[number + 1]]


def _with_row(pattern: Sparsity, number: int, row: np.ndarray) -> Sparsity:
    """A write to one element. Loops make many, and SciPy's general ways cost ten times as much."""
    start, end = pattern.indptr[number : number + 2]
    indptr = pattern.indptr.copy()
    indptr[number + 1 :] += len(row) - (end - start)
    indices = np.concatenate([pattern.indices[:start], row, pattern.indices[end:]])
    return _pattern(indices, indptr, pattern.shape[1])


def rows(pattern: Sparsity, numbers: np.ndarray) -> Sparsity:
    if len(numbers) == 1:
        row = _row(pattern, numbers[0])
        return _pattern(row, [0, len(row)], pattern.shape[1])
    check_size(np.diff(pattern.indptr)[numbers].sum())
    return pattern[numbers]


def expanded(pattern: Sparsity, size: int) -> Sparsity:
    return pattern if pattern.shape[0] == size else rows(pattern, np.zeros(size, int))


def union(patterns: Iterable[Sparsity]) -> Sparsity:
    distinct = list({id(p): p for p in patterns if p is not None}.values())
    if not distinct:
        return None
    size = max(p.shape[0] for p in distinct)
    return functools.reduce(lambda a, b: a + b, [expanded(p, size) for p in distinct])


def mixed(patterns: Iterable[Sparsity]) -> Sparsity:
    """The pattern of a value in which any element may depend on any element of these."""
    found = [p for p in patterns if p is not None]
    if not found:
        return None
    columns = np.unique(np.concatenate([p.indices for p in found]))
    return _pattern(columns, [0, len(columns)], found[0].shape[1])


def routed(pattern: Sparsity, sources: np.ndarray, targets: np.ndarray, size: int) -> Sparsity:
    """The pattern of `size` elements, where each target takes in its source."""
    sources, targets = (x.ravel() for x in np.broadcast_arrays(sources, targets))
    if pattern.shape[0] == 1:
        sources = np.zeros_like(sources)
    shape = size, pattern.shape[0]
    routes = scipy.sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), shape=shape)
    lengths = routes @ np.diff(pattern.indptr).astype(np.int64)
    check_size(np.minimum(lengths, pattern.shape[1]).sum())
    return routes @ pattern


def _only_where(keep: Any, pattern: Sparsity) -> Sparsity:
    if keep is None or pattern is None or np.all(keep):
        return pattern
    kept = np.flatnonzero(keep)
    return routed(pattern, kept, kept, np.size(keep))


def _elementwise(node: Node, facts: Sequence[Fact]) -> Sparsity:
    if node.op is ew.where and facts[0].value is not None:
        chosen = facts[0].value
        return union(
            [_only_where(chosen, facts[1].pattern), _only_where(~chosen, facts[2].pattern)]
        )
    pattern = union(fact.pattern for fact in facts)
    if node.op in (ew.multiply, ew.masked_multiply):
        for fact in facts:
            pattern = _only_where(fact.value, pattern)
    return pattern


def _moved(node: Node, facts: Sequence[Fact], indices: Sequence[np.ndarray] = ()) -> Sparsity:
    """An op that only moves numbers about, run on the numbers of their rows."""
    found = [fact.pattern for fact in facts if fact.pattern is not None]
    table = [scipy.sparse.csr_array((1, found[0].shape[1]), dtype=bool), *found]
    operands, start = [], 1
    for operand, (pattern, _) in zip(node.operands, facts, strict=False):
        shape = operand.type.shape
        if pattern is None or pattern.shape[0] == 1:
            operands.append(np.full(shape, 0 if pattern is None else start))
        else:
            operands.append(start + numbered(shape))
        start += 0 if pattern is None else pattern.shape[0]
    return rows(scipy.sparse.vstack(table, format="csr"), origins(node, operands, indices))


def _indexed(node: Node, facts: Sequence[Fact]) -> Sparsity:
    count = 1 if node.op is index else 2
    indices = [fact.value for fact in facts[count:]]
    shape = node.operands[0].type.shape
    try:
        known = all(i is not None for i in indices)
        picked = numbered(shape)[numpy_key(node.attrs.key, indices)] if known else None
    except IndexError:
        picked = None  # the call itself will raise, if it gets this far
    if picked is None:
        return union(
            [*[fact.pattern for fact in facts[: count - 1]], mixed([facts[count - 1].pattern])]
        )
    if node.op is index:
        pattern = facts[0].pattern
        return pattern if pattern.shape[0] == 1 else rows(pattern, np.ravel(picked))
    destination, source = facts[0].pattern, facts[1].pattern
    if np.ndim(picked) == 0 and destination is not None and destination.shape[0] > 1:
        row = destination.indices[:0] if source is None else source.indices
        if node.op is add_at:
            row = np.union1d(row, _row(destination, picked))
        return _with_row(destination, picked, row)
    if node.op is assign_out_:
        return _moved(node, facts[:2], indices)
    if source is None:
        return destination
    return union(
        [destination, routed(source, numbered(np.shape(picked)), picked, math.prod(shape))]
    )


def _across(pattern: Sparsity, names: Sequence[Any], out: Sequence[Any], sizes: Any) -> Sparsity:
    """Each element of the result takes in all those that agree with it on their shared axes."""
    shared = [name for name in names if name in out]
    groups = numbered([sizes[name] for name in shared])

    def group_of_each(axes: Sequence[Any]) -> np.ndarray:
        ordered = groups.transpose([shared.index(name) for name in axes if name in shared])
        lone = [axis for axis, name in enumerate(axes) if name not in shared]
        return np.broadcast_to(np.expand_dims(ordered, lone), [sizes[name] for name in axes])

    members = group_of_each(names)
    merged = routed(pattern, numbered(members.shape), members, groups.size)
    return merged if groups.size == 1 else rows(merged, group_of_each(out).ravel())


def _through_factor(node: Node, side: int, pattern: Sparsity, factor: Any) -> Sparsity:
    """What one operand of a contraction gives its result. Zeros of a known factor pass nothing."""
    own, other = node.attrs.subscripts[side], node.attrs.subscripts[1 - side]
    out = node.attrs.subscripts.out
    sizes = dict(zip(own + out, node.operands[side].type.shape + node.type.shape, strict=True))
    if factor is None or not other or np.all(factor):
        return _across(pattern, own, out, sizes)
    free = [name for name in own if name not in other]
    nonzero = np.nonzero(factor)
    grid = np.indices([len(nonzero[0]), *[sizes[name] for name in free]], sparse=True)
    check_size(math.prod(x.size for x in grid))
    at = {name: x[grid[0]] for name, x in zip(other, nonzero, strict=True)}
    at.update(zip(free, grid[1:], strict=True))
    sources, targets = (
        numbered([sizes[name] for name in names])[tuple(at[name] for name in names)]
        for names in (own, out)
    )
    return routed(pattern, sources, targets, node.type.size)


def _through_sparse(node: Node, facts: Sequence[Fact]) -> Sparsity:
    data, indices, indptr, x = facts
    if data.pattern is not None or indices.value is None or indptr.value is None:
        return NotImplemented
    ends = [indices.value, rows_of_entries(indices.value, indptr.value)]
    source, target = ends[::-1] if node.attrs.transposed else ends
    sources, targets = numbered(node.operands[-1].type.shape), numbered(node.type.shape)
    return routed(x.pattern, sources[source], targets[target], targets.size)


def pattern_of(node: Node, facts: Sequence[Fact]) -> Sparsity:
    """The pattern of an op's result, or NotImplemented if nothing is known about the op."""
    op = node.op
    types = [x.type for x in (node, *node.operands)]
    if not all(isinstance(kind, TensorType) and is_static(kind.shape) for kind in types):
        return mixed(fact.pattern for fact in facts)
    if node.type.size == 0:
        return None
    if op in IN_PLACE:
        return facts[0].pattern
    if isinstance(op, ew.Elementwise):
        return _elementwise(node, facts)
    if op in (ops.broadcast, ops.transpose) and facts[0].pattern.shape[0] == 1:
        return facts[0].pattern
    if op in MOVES:
        return _moved(node, facts)
    if op in (index, assign_out_, add_at):
        return _indexed(node, facts)
    if op is sparse_matmul:
        return _through_sparse(node, facts)
    if op is contract:
        return union(
            _through_factor(node, side, facts[side].pattern, facts[1 - side].value)
            for side in (0, 1)
            if facts[side].pattern is not None
        )
    axes = range(types[1].ndim)
    sizes = dict(enumerate(types[1].shape))
    if isinstance(op, Reduction):
        return _across(facts[0].pattern, axes, ops.without(axes, node.attrs.axes), sizes)
    axis = getattr(node.attrs, "axis", None)
    if op.batches and type(axis) is int and all(kind.shape == types[0].shape for kind in types):
        sizes["along"] = sizes[axis % len(axes)]  # type: ignore[index]
        out = ops.replaced(axes, axis % len(axes), "along")
        return _across(union(fact.pattern for fact in facts), axes, out, sizes)
    return NotImplemented
