"""Vectorising: a loop whose iterations are independent becomes array code over all of them.

Each carry must be one of these:
- a *temporary*, which no iteration reads;
- a *total*, to which iterations only add, and whose terms keep their order;
- an array in which no iteration touches an element that another one writes;
- an array to whose elements iterations only add, again in their order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.decompose import with_vjp_rules
from gradsmith.rewrite.loops.groups import iterations_of, source_of
from gradsmith.rewrite.loops.parts import Carry, Loop, depending_on, replace_nodes
from gradsmith.rewrite.loops.tapes import with_label_apart
from gradsmith.rewrite.loops.updates import updates_after_branches
from gradsmith.rewrite.passes.building import (
    discarding,
    in_order_total,
    joined,
    permuted,
    reshaped,
)
from gradsmith.rewrite.passes.indices import WRITES, has_static_key, indices_of, known_positions
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import (
    all_nodes,
    bodies_of,
    substitute,
    topological_order,
    transform,
    users_of,
)
from gradsmith.symbolic.ir.leaves import constant_node, new_variable, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack, unpacked
from gradsmith.symbolic.ir.types import INT, TensorType, Type
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import cond, scan
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Key,
    Span,
    add_at,
    assign_out_,
    index,
    index_axes_start,
    whole,
)
from gradsmith.symbolic.ops.shape import arange, broadcast, concatenate, replaced, reshape
from gradsmith.symbolic.ops.stacking import pick

_FEWEST_ITERATIONS, _FEWEST_FOR_SCALARS = 8, 32
_LARGEST = 1024  # elements in one iteration; an op on more is efficient as it is
_LARGEST_STACK = 1 << 21  # elements in all iterations

Build = Callable[[list[Node]], Node]  # from the stacks of some values of the body


class _DependentError(Exception):
    """The loop must stay a loop."""


def _with_index_array(node: Node) -> Node:
    """A read or write of a slice that starts at a run-time position, by an index array."""
    if node.op not in (index, *WRITES) or has_static_key(node):
        return node
    key, scalars = node.attrs.key, list(indices_of(node))
    axis = next((a for a, x in enumerate(key) if isinstance(x, Span) and not is_static(x)), None)
    if axis is None or type(key[axis].length) is not int or any(x.type.shape for x in scalars):
        raise _DependentError
    (start, length, step), new_key = key[axis], replaced(key, axis, OPERAND)
    if index_axes_start(new_key) != sum(isinstance(entry, Span) for entry in key[:axis]):
        raise _DependentError
    sizes = {x.symbol: x for x in definers_in(start)}
    arrays = [
        broadcast.node(x, axes=(0,), shape=(length,))
        for x in (*scalars, sizes.get(start) or node_of(start))
    ]
    moving = ew.add.node(arrays.pop(), constant_node(np.arange(length) * step, np.int64))
    arrays.insert(key[:axis].count(OPERAND), moving)
    return node.op.node(*node.operands[: len(node.operands) - len(scalars)], *arrays, key=new_key)


def _written_at_once(op: Any, array: Node, sources: Node, indices: list[Node], key: Key) -> Node:
    """The writes of all iterations, whose values and indices are stacked."""
    at = index_axes_start(key)
    axes = [*range(1, at + 1), 0, *range(at + 1, sources.type.ndim)]
    return op.node(array, permuted(sources, axes), *indices, key=key)


def _interleaved(blocks: Sequence[Node]) -> Node:
    """The rows of several blocks, iteration by iteration. Each has some rows for each iteration."""
    together = joined(blocks, 1)
    count, rows, *shape = together.type.shape
    return reshaped(together, (count * rows, *shape))


def _as_block(node: Node, axis: int = 0) -> Node:
    shape = node.type.shape
    return reshaped(node, (*shape[:axis], 1, *shape[axis:]))


def _term(total: Node, before: Node) -> Node:
    """What is added to `before` to give `total`."""
    if total.op in (ew.add, ew.subtract) and total.operands[0] is before:
        term = total.operands[1]
        return ew.negative.node(term) if total.op is ew.subtract else term
    if total.op is ew.add and total.operands[1] is before:
        return total.operands[0]
    raise _DependentError


def _without_marks(outputs: Sequence[Node], carries: Sequence[Node]) -> list[Node]:
    """Without the `discarding` that an inner loop left on the carries. This one marks them too."""
    carried = depending_on(topological_order(outputs), carries)
    marks: dict[Node, Node] = {}
    for node in topological_order(outputs):
        if node.op is index and node in carried and node is discarding(array := node.operands[0]):
            is_state = array in carries or array.op in (*WRITES, pick, ew.add, ew.subtract)
            marks |= {node: array} if is_state else {}
    return replace_nodes(outputs, marks)


def _can_batch(node: Node) -> bool:
    return not definers_in(node.attrs) and (node.op.foldable or node.op is cond)


class _Vectorising:
    def __init__(self, loop: Loop, count: int) -> None:
        self.count, self.number = count, new_variable("i", INT)
        before = [new_variable("carry", carry.inner.type) for carry in loop.carries]
        inside = {loop.control.inner: self.number}
        inside |= {carry.inner: x for carry, x in zip(loop.carries, before, strict=True)}
        self.outside: dict[Node, Node] = {}  # what each stand-in is, after the loop is gone
        for outer, inner in loop.invariants:
            inside[inner] = outer if outer.is_constant else new_variable("invariant", inner.type)
            self.outside[inside[inner]] = outer
        after = transform(substitute([x.next for x in loop.carries], inside), _with_index_array)
        after = _without_marks(after, before)
        if not all(map(_can_batch, all_nodes(after))):
            raise _DependentError
        after = with_vjp_rules(updates_after_branches(after, before, self._is_in_range))
        self.carries = list(map(Carry, [carry.outer for carry in loop.carries], before, after))
        order = topological_order(after)
        self.users = users_of(order)
        for output in after:
            self.users[output].append(output)
        self.versions: dict[Node, Node] = {}  # a stand-in for each state of a shared array
        self.jobs: list[tuple[Node, list[Node], Build]] = []

    def _stacks(self, nodes: Sequence[Node]) -> list[Node]:
        return stacked(nodes, {self.number: arange.node(length=self.count)}, self.count)

    def _job(self, needs: Sequence[Node], build: Build, kind: Type) -> Node:
        """A stand-in for what `build` will make from the stacks of `needs`."""
        stand_in = new_variable("result", kind)
        self.jobs.append((stand_in, list(needs), build))
        return stand_in

    def _only_user(self, node: Node) -> Node:
        if len(self.users[node]) != 1:
            raise _DependentError
        return self.users[node][0]

    def _addition(self, total: Node) -> tuple[Node, Node]:
        """The next value of a total, and the rows that are added to give it."""
        user = self._only_user(total)
        if user.op is not reshape:
            return user, _as_block(_term(user, total))
        # An inner loop that was vectorised.
        terms = self._only_user(user)
        if terms.op is not concatenate or terms.operands[:-1] != (user,) or terms.attrs.axis:
            raise _DependentError
        after = self._only_user(self._only_user(terms))
        if user is not _as_block(total) or after is not in_order_total(terms):
            raise _DependentError
        return after, terms.operands[1]

    def _total(self, carry: Carry) -> Node:
        node, blocks = carry.inner, []
        while node is not carry.next:
            node, block = self._addition(node)
            blocks.append(block)
        if self._only_user(node) is not node or node.type.dtype.kind != "f":
            raise _DependentError
        first = _as_block(discarding(carry.outer))
        return self._job(
            blocks, lambda x: in_order_total(joined([first, _interleaved(x)])), node.type
        )

    def _positions(self, access: Node, axis: int) -> Any:
        """For each iteration, the positions on an axis that a read or write touches, or None."""
        key, length = access.attrs.key, access.operands[0].type.shape[axis]
        entry = key[axis]
        if entry is OPERAND:
            (stack,) = self._stacks([indices_of(access)[key[:axis].count(OPERAND)]])
            positions = known_positions(stack, length)
            return None if positions is None else positions.reshape(self.count, -1)
        is_span = isinstance(entry, Span)
        return (
            entry.start + entry.step * np.arange(entry.length) if is_span else np.array([entry])
        )[None]

    def _is_in_range(self, access: Node) -> bool:
        """Whether a read or write is known to stay inside its array in every iteration."""
        if any(map(bodies_of, topological_order(indices_of(access)))):
            return False
        return all(self._positions(access, a) is not None for a in range(len(access.attrs.key)))

    def _separates(self, axis: int, writes: Sequence[Node], reads: Sequence[Node]) -> bool:
        """Whether each position on an axis that is written belongs to one iteration alone."""
        if any(write.attrs.key[axis] is not OPERAND for write in writes):
            return False
        touched = [self._positions(access, axis) for access in (*writes, *reads)]
        if any(positions is None for positions in touched):
            return False
        numbers = np.arange(self.count)[:, None]
        owner = np.full(writes[0].type.shape[axis], -1)
        for positions in touched[: len(writes)]:
            owner[positions] = numbers
        return all(np.all((owner[x] == numbers) | (owner[x] < 0)) for x in touched)

    def _shared_array(self, carry: Carry) -> Node:
        writes: list[Node] = []
        node = carry.next
        while node.op in WRITES:
            writes.insert(0, node)
            node = node.operands[0]
        if node is not carry.inner:
            raise _DependentError
        reads = []
        for version, successor in zip([node, *writes], [*writes, writes[-1]], strict=True):
            others = list(self.users[version])
            others.remove(successor)
            if any(x.op is not index or version in indices_of(x) for x in others):
                raise _DependentError
            reads += others
        if not any(self._separates(axis, writes, reads) for axis in range(node.type.ndim)):
            return self._sums_in_array(carry, writes, reads)
        array = self.versions[node] = new_variable("array", node.type)
        self.outside[array] = discarding(carry.outer)
        for write in writes:

            def build(x: list[Node], write: Node = write, array: Node = array) -> Node:
                return _written_at_once(write.op, array, x[0], x[1:], write.attrs.key)

            array = self.versions[write] = self._job(write.operands[1:], build, write.type)
        return array

    def _sums_in_array(self, carry: Carry, writes: Sequence[Node], reads: Sequence[Node]) -> Node:
        """For `array[i] += term`, where several iterations may have one `i`."""
        key, needs, others = writes[0].attrs.key, [], set(reads)
        for write in writes:
            array, total, *indices = write.operands
            old = index.node(array, *indices, key=key) if write.attrs.key == key else None
            is_scalar = bool(indices) and not indices[0].type.shape
            if write.op is not assign_out_ or old not in others or not is_scalar:
                raise _DependentError
            if self._only_user(old) is not total or self._only_user(total) is not write:
                raise _DependentError
            others.remove(old)
            needs += [discarding(_term(total, old)), *indices]
        if others or carry.inner.type.dtype.kind != "f":
            raise _DependentError
        width = len(needs) // len(writes)

        def build(stacks: list[Node]) -> Node:
            blocks = [_as_block(stack, 1) for stack in stacks]
            terms, *positions = [_interleaved(blocks[i::width]) for i in range(width)]
            return _written_at_once(add_at, discarding(carry.outer), terms, positions, key)

        return self._job(needs, build, carry.inner.type)

    def _final(self, carry: Carry) -> Node:
        kind = carry.inner.type
        if carry.next is carry.inner:
            self.outside[carry.inner] = carry.outer
            return carry.outer
        if carry.inner not in self.users:
            last = (self.count - 1, *whole(kind.shape))
            return self._job([carry.next], lambda x: index.node(x[0], key=last), kind)
        return self._shared_array(carry) if carry.next.op in WRITES else self._total(carry)

    def _require_small(self, needs: Sequence[Node]) -> None:
        varying = {self.number}
        for node in topological_order(needs):
            if node in needs or not varying.isdisjoint(node.operands):
                varying.add(node)
                for kind in getattr(node.type, "items", [node.type]):
                    if not 0 < kind.size <= min(_LARGEST, _LARGEST_STACK // self.count):
                        raise _DependentError

    def results(self) -> list[Node]:
        """The carries after the loop."""
        finals = list(map(self._final, self.carries))
        needs = substitute([x for _, needs, _ in self.jobs for x in needs], self.versions)
        self._require_small(needs)
        stacks = self._stacks(needs)
        for node in topological_order(stacks):
            inside = [x for body in bodies_of(node).values() for x in all_nodes(body.outputs)]
            if any(x.op is scan for x in (node, *inside)):  # some op has no form for a batch
                raise _DependentError
            sizes = [getattr(x.type, "size", 0) for x in inside if x.operands]
            if max(sizes, default=0) > _LARGEST_STACK:
                raise _DependentError
        for stand_in, outer in self.outside.items():
            if not outer.is_constant and any(
                x.op is not index for x in self.users.get(stand_in, ())
            ):
                self.outside[stand_in] = discarding(outer)
        for stand_in, wanted, build in self.jobs:
            self.outside[stand_in], stacks = build(stacks[: len(wanted)]), stacks[len(wanted) :]
        return replace_nodes(finals, self.outside)


def _works_on_arrays(loop: Loop) -> bool:
    arithmetic = [x for x in all_nodes(loop.outputs) if isinstance(x.op, ew.Elementwise)]
    return any(x.type.shape for x in arithmetic)


def _is_worth(loop: Loop, count: int) -> bool:
    return count >= (_FEWEST_ITERATIONS if _works_on_arrays(loop) else _FEWEST_FOR_SCALARS)


def _fused_with_recorder(loop: Loop, count: int) -> Loop | None:
    """A loop over tapes, such as those of an appended list, inside the loop that records them."""
    sources = {source_of(tape.outer) for tape in loop.tapes}
    source = sources.pop()
    if sources or source is None or iterations_of(source) != count or loop.invariants:
        return None
    recorder = Loop.of(source)
    if recorder.tapes or recorder.reverse or loop.reverse or loop.records:
        return None
    inside = {tape.inner: source.attrs.body.outputs[tape.outer.attrs.item] for tape in loop.tapes}
    inside[loop.control.inner] = recorder.control.inner
    inside |= {carry.inner: new_variable("carry", carry.inner.type) for carry in loop.carries}
    ends = substitute([carry.next for carry in loop.carries], inside)
    own = [Carry(x.outer, inside[x.inner], end) for x, end in zip(loop.carries, ends, strict=True)]
    if not set(topological_order(ends)).isdisjoint(x.inner for x in recorder.carries):
        return None
    return dataclasses.replace(recorder, carries=own, records={})


def _vectorised(node: Node, around: int = 1) -> Node:
    """`around` counts the iterations of the outer loops that are being vectorised too."""
    count = iterations_of(node)
    if not count or count * around > _LARGEST_STACK or count < 2:
        return unpacked(node)
    loop = Loop.of(node)
    if loop.tapes:
        loop = _fused_with_recorder(loop, count) or loop
    kinds = [x.inner.type for x in loop.inputs]
    is_static_data = all(isinstance(x, TensorType) and is_static(x.shape) for x in kinds)
    if loop.records or loop.tapes or loop.reverse or not is_static_data:
        return node
    inner = [iterations_of(x) or 1 for x in topological_order(loop.outputs)]
    if not _is_worth(loop, around * count * max(inner)):
        return node
    ends = transform([x.next for x in loop.carries], lambda x: _vectorised(x, around * count))
    loop.carries = [x._replace(next=end) for x, end in zip(loop.carries, ends, strict=True)]
    try:
        return pack.node(node.operands[0], *_Vectorising(loop, count).results())
    except _DependentError:
        return node


def vectorise_loops(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with independent iterations as array code, inner loops first. It has `pick`s."""
    outputs = transform(in_bodies(outputs, vectorise_loops), with_label_apart)
    return transform(outputs, _vectorised)
