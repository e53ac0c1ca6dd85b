"""Which elements of a linear map's inputs can reach which elements of its outputs.

The answer holds for every value of the arguments: both arms of a branch count, and an index or an
op about which nothing is known connects everything.

A pattern is a boolean CSR array with a row for each element of a value, in C order, and a column
for each element of the inputs. A pattern of one row holds for every element; None is the empty one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from gradsmith.rewrite.autodiff.forward_mode import LinearMap
from gradsmith.rewrite.sparsity.entries import numbered, origins
from gradsmith.symbolic.errors import LimitError
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import Body, rebuild, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node, parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get, pack
from gradsmith.symbolic.ir.types import Array, TapeType, TensorType, TupleType
from gradsmith.symbolic.ops import control
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import add_at, assign_out_, index, numpy_key
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.ops.sparse import rows_of_entries, sparse_matmul

Sparsity: TypeAlias = scipy.sparse.csr_array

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


def _pattern(indices: np.ndarray, indptr: np.ndarray | list[int], columns: int) -> Sparsity:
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


def _only_where(keep: Array | None, pattern: Sparsity) -> Sparsity:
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


def _across(
    pattern: Sparsity, names: Sequence[Hashable], out: Sequence[Hashable], sizes: Mapping[Any, int]
) -> Sparsity:
    """Each element of the result takes in all those that agree with it on their shared axes."""
    shared = [name for name in names if name in out]
    groups = numbered([sizes[name] for name in shared])

    def group_of_each(axes: Sequence[Hashable]) -> np.ndarray:
        ordered = groups.transpose([shared.index(name) for name in axes if name in shared])
        lone = [axis for axis, name in enumerate(axes) if name not in shared]
        return np.broadcast_to(np.expand_dims(ordered, lone), [sizes[name] for name in axes])

    members = group_of_each(names)
    merged = routed(pattern, numbered(members.shape), members, groups.size)
    return merged if groups.size == 1 else rows(merged, group_of_each(out).ravel())


def _through_factor(node: Node, side: int, pattern: Sparsity, factor: Array | None) -> Sparsity:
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
    if node.inputs[len(node.operands) :]:  # a slice from a position that is not known
        return mixed(fact.pattern for fact in facts)
    if node.type.size == 0:
        return None
    if op.moves >= Moves.RESHAPE or op is ops.cast:
        return facts[0].pattern
    if isinstance(op, ew.Elementwise):
        return _elementwise(node, facts)
    if op in (ops.broadcast, ops.transpose) and facts[0].pattern.shape[0] == 1:
        return facts[0].pattern
    if op in (index, assign_out_, add_at):
        return _indexed(node, facts)
    if op.moves:
        return _moved(node, facts)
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


# ---- the analysis of a whole graph


# Up to this many iterations of loops are followed one by one, so that `x[i]` is one element.
MOST_ITERATIONS = 50_000
_ROUNDS_BEFORE_MIXING = 4


def dependence(linear: LinearMap) -> Sparsity:
    """A row for each element of the outputs and a column for each of the inputs, in order."""
    ends = list(itertools.accumulate([x.type.size for x in linear.inputs], initial=0))
    each = scipy.sparse.eye_array(ends[-1], dtype=bool, format="csr")
    given = {}
    for node, (start, end) in zip(linear.inputs, itertools.pairwise(ends), strict=True):
        given[node] = Fact(each[start:end] if end > start else None)
    blocks = [
        scipy.sparse.csr_array((node.type.size, ends[-1]), dtype=bool)
        if fact.pattern is None
        else expanded(fact.pattern, node.type.size)
        for node, fact in zip(linear.outputs, _Analysis().run(linear.outputs, given), strict=True)
    ]
    check_size(sum(block.nnz for block in blocks))
    return scipy.sparse.vstack(blocks, format="csr")


def _either(facts: Sequence[Any]) -> Fact:
    """A fact that holds whichever of these does. A tape's facts, one an iteration, become one."""
    return Fact(union((_either(x) if isinstance(x, list) else x).pattern for x in facts))


def _entries(fact: Fact) -> tuple[int, int]:
    return (0, 0) if fact.pattern is None else (fact.pattern.shape[0], fact.pattern.nnz)


class _Analysis:
    """Interprets a graph on facts. Several results, and a tape's entries, are lists of them."""

    def __init__(self) -> None:
        self.iterations_left = MOST_ITERATIONS

    def run(self, outputs: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        facts = dict(given)
        order = [node for node in topological_order(outputs, stop=given) if node not in given]
        last_reader = {x: node for node in order for x in node.inputs if x not in outputs}
        for node in order:
            facts[node] = self._fact_of(node, [facts[x] for x in node.inputs])
            for x in node.inputs:
                if last_reader.get(x) is node:
                    facts.pop(x, None)
        return [facts[node] for node in outputs]

    def _call(self, body: Body, operands: Sequence[Any]) -> list[Any]:
        return self.run(body.outputs, dict(zip(body.parameters, operands, strict=True)))

    def _fact_of(self, node: Node, inputs: list[Any]) -> Any:
        op, operands = node.op, inputs[: len(node.operands)]
        if op is get:
            return operands[0][node.attrs.item]
        if op is pack:
            return operands
        if op in (control.region, control.custom_vjp):
            return self._call(node.attrs.body, operands)
        if op is control.cond:
            arms = node.attrs.if_false, node.attrs.if_true
            if operands[0].value is not None:
                return self._call(arms[bool(operands[0].value)], operands)
            results = [self._call(arm, operands) for arm in arms]
            return list(map(_either, zip(*results, strict=True)))
        if op in control.LOOPS:
            return self._each_iteration(node, operands) or self._any_iterations(node, operands)
        patterns = [fact.pattern for fact in operands]
        if all(pattern is None for pattern in patterns):
            value = _value_of(node, inputs)
            if isinstance(node.type, TupleType):
                return [Fact(value=x) for x in value or [None] * len(node.item_types)]
            return Fact(value=value)
        pattern = pattern_of(_with_known_starts(node, inputs), operands)
        if pattern is NotImplemented and op.kernel is None and op.decompositions:
            given = dict(zip(node.inputs, inputs, strict=True))
            return self.run([op.decompositions[0].expand(node)], given)[0]
        fact = Fact(mixed(patterns) if pattern is NotImplemented else pattern)
        return [fact] * len(node.item_types) if isinstance(node.type, TupleType) else fact

    def _each_iteration(self, node: Node, operands: list[Any]) -> list[Any] | None:
        """A loop's results, if it is known when it stops and that is soon enough."""
        carries = node.attrs.carries
        limit, state, tapes, invariants = control.split_operands(
            operands, carries, node.attrs.tapes
        )
        counted = node.op is control.scan
        if limit.value is None or (counted and limit.value > self.iterations_left):
            return None
        step = -1 if node.attrs.reverse else 1
        go, recorded = limit, []
        for iteration in range(limit.value)[::step] if counted else range(self.iterations_left):
            if go.value is None or not go.value:
                break
            self.iterations_left -= 1
            read = [tape[iteration] if isinstance(tape, list) else tape for tape in tapes]
            inputs = [Fact(value=np.int64(iteration)), *state, *read, *invariants]
            go, *results = self._call(node.attrs.body, inputs)
            state = results[:carries]
            recorded.append(results[carries:])
        if not counted and (go.value is None or go.value):
            return None
        count = len(node.item_types) - 1 - carries
        tapes = [[values[i] for values in recorded[::step]] for i in range(count)]
        return [Fact(value=np.int64(len(recorded))), *state, *tapes]

    def _any_iterations(self, node: Node, operands: list[Any]) -> list[Any]:
        """A loop's results after any number of iterations: a fixed point."""
        carries = node.attrs.carries
        _, state, tapes, invariants = control.split_operands(operands, carries, node.attrs.tapes)
        state, tapes = ([_either([fact]) for fact in facts] for facts in (state, tapes))
        for round_number in itertools.count():
            _, *results = self._call(node.attrs.body, [Fact(), *state, *tapes, *invariants])
            wider = list(map(_either, zip(state, results, strict=False)))
            if round_number >= _ROUNDS_BEFORE_MIXING + carries:
                # A pattern that keeps spreading would take a round for each element.
                wider = [
                    old if _entries(old) == _entries(new) else Fact(mixed([new.pattern]))
                    for old, new in zip(state, wider, strict=True)
                ]
            if list(map(_entries, wider)) == list(map(_entries, state)):
                break
            state = wider
        return [Fact(), *state, *[_either([fact]) for fact in results[carries:]]]


def _with_known_starts(node: Node, inputs: Sequence[Fact]) -> Node:
    """A slice of fixed length, at the position that it has in this iteration if that is known."""
    starts = dict(list(zip(node.inputs, inputs, strict=True))[len(node.operands) :])
    if not starts or any(fact.value is None for fact in starts.values()):
        return node
    if definers_in(tuple(x.type for x in (node, *node.operands))):
        return node
    known = {start: constant_node(fact.value) for start, fact in starts.items()}
    return rebuild(node, {x: x for x in node.operands} | known)


def _value_of(node: Node, inputs: Sequence[Fact]) -> Any:
    """The node's value if those of its inputs are known, else None."""
    if node.op in (variable, parameter, control.check) or isinstance(node.type, TapeType):
        return None
    if not node.op.built_in or any(fact.value is None for fact in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            values = {x: fact.value for x, fact in zip(node.inputs, inputs, strict=True)}
            return evaluate([node], values)[0]
    except (ArithmeticError, IndexError, ValueError):
        return None  # the call itself will raise, if it gets this far
