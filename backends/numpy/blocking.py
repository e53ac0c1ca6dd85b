"""Running chains of ops on huge arrays block by block, so that temporaries stay in the cache.

A group of nodes that all work along one long axis becomes a `scan` over blocks of that axis. Its
carries are what the rest of the graph reads: sums over the axis, arrays that parts are added to,
and whole arrays, which are filled block by block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradsmith.backends.numpy.builder import LARGEST_CONSTANT
from gradsmith.backends.numpy.emit_elementwise import SHORT_AXIS
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body, substitute, topological_order, users_of
from gradsmith.symbolic.ir.leaves import constant_node, filled_node, new_serial, new_variable
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Note, Rank, add_note, inherit
from gradsmith.symbolic.ir.op import Op, is_view
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import INT, TensorType
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.control import scan
from gradsmith.symbolic.ops.elementwise import Elementwise, accumulate, multiply
from gradsmith.symbolic.ops.indexing import Key, Span, add_at, selected, whole
from gradsmith.symbolic.ops.reductions import Reduction, reduce_sum
from gradsmith.symbolic.ops.shape import broadcast, replaced, transpose, without

HUGE = 1 << 22  # bytes; a few smaller arrays fit in the last-level cache together
BLOCK = 1 << 18  # bytes
_MOST_GROUPS = 8

# As `index`, `assign_out_` and `add_at`, with the span on `axis` moved along by the last operand.
read_block = Op("read_block", lambda x, start, *, key, axis: selected(x, key=key), foldable=False)
write_block = Op("write_block", lambda x, *_, key, axis: x, foldable=False)
add_block = Op("add_block", lambda x, *_, key, axis: x, foldable=False)
uninitialised = Op("uninitialised", lambda *, type, serial: type, foldable=False)
OPS = (read_block, write_block, add_block)

# A way to split a node: the axis of its result, and that of each operand. None is "not split".
Split = tuple[int | None, tuple[int | None, ...]]


def _bytes(node: Node) -> int:
    kind = node.type
    is_known = isinstance(kind, TensorType) and is_static(kind.shape)
    return math.prod(kind.shape) * kind.dtype.itemsize if is_known else 0


def _position(items: Sequence[int], item: int) -> int | None:
    return items.index(item) if item in items else None


def _splits(node: Node) -> list[Split]:
    """Each axis along which the node can be computed in blocks."""
    op, attrs = node.op, node.attrs
    is_kept = node.is_constant and _bytes(node) <= LARGEST_CONSTANT
    if is_kept or not op.built_in or not all(map(_bytes, (node, *node.operands))):
        return []
    axes = range(node.type.ndim)
    if op.is_elementwise:
        return [(axis, (axis,) * len(node.operands)) for axis in axes]
    if op is transpose:
        return [(axis, (attrs.axes[axis],)) for axis in axes]
    if op is broadcast:
        return [(axis, (_position(without(axes, attrs.axes), axis),)) for axis in axes]
    if isinstance(op, Reduction):
        kept = without(range(node.operands[0].type.ndim), attrs.axes)
        summed = [(None, (axis,)) for axis in attrs.axes if op is reduce_sum]
        return [*[(axis, (kept[axis],)) for axis in axes], *summed]
    if op is contract:
        left, right, out = attrs.subscripts
        return [
            (_position(out, letter), (_position(left, letter), _position(right, letter)))
            for letter in dict.fromkeys(left + right)
        ]
    if op is add_at and len(node.operands) == 2:
        spans = [entry for entry in attrs.key if isinstance(entry, Span)]
        return [(None, (None, axis)) for axis, span in enumerate(spans) if span.step == 1]
    return []


class _Group:
    """The nodes that can run in one loop with a seed that is split in a given way."""

    def __init__(
        self, order: Sequence[Node], users: dict[Node, list[Node]], seed: Node, split: Split
    ) -> None:
        assert split[0] is not None
        self.length = seed.type.shape[split[0]]
        self.splits = self._reachable(users, seed, split)
        self._make_convex(order, users)
        self.results = [
            node
            for node in self.splits
            if not users[node] or not all(self._is_inner(node, user) for user in users[node])
        ]

    def _reachable(
        self, users: dict[Node, list[Node]], seed: Node, split: Split
    ) -> dict[Node, Split]:
        splits, found = {seed: split}, [seed]

        def join(node: Node, fitting: list[Split]) -> None:
            if fitting and node not in splits:
                splits[node] = fitting[0]
                found.append(node)

        for node in found:
            own, axes = splits[node]
            for operand, axis in zip(node.operands, axes, strict=True):
                if axis is not None and _bytes(operand) >= HUGE // 8:
                    join(operand, [s for s in _splits(operand) if s[0] == axis])
            for user in users[node] if own is not None and node.op is not broadcast else ():
                if node in user.operands:
                    position = user.operands.index(node)
                    join(user, [s for s in _splits(user) if s[1][position] == own])
        return splits

    def _continues(self, node: Node, user: Node) -> bool:
        """Whether `user` goes on adding to the array that `node` adds to."""
        return node.op is add_at and user.op is add_at and user.operands[0] is node

    def _is_inner(self, node: Node, user: Node) -> bool:
        return user in self.splits and (
            self.splits[node][0] is not None or self._continues(node, user)
        )

    def _make_convex(self, order: Sequence[Node], users: dict[Node, list[Node]]) -> None:
        """Keep the nodes that need nothing which is known only after the loop."""
        later: set[Node] = set()
        candidates, self.splits = self.splits, {}
        for node in order:
            fits = node in candidates and later.isdisjoint(node.inputs)
            if fits:
                for operand, axis in zip(node.operands, candidates[node][1], strict=True):
                    if operand in self.splits:
                        continues = self._continues(operand, node) and len(users[operand]) == 1
                        fits &= continues or (axis is not None and self.splits[operand][0] == axis)
            if fits:
                self.splits[node] = candidates[node]
            elif any(source in later or source in self.splits for source in node.inputs):
                later.add(node)

    def saving(self, outputs: Sequence[Node]) -> int:
        """The bytes of temporaries that the loop never stores, less those that it must copy."""
        stored = {*self.results, *outputs}
        parts = [node for node, (axis, _) in self.splits.items() if axis is not None]
        saved = sum(_bytes(node) for node in parts if node not in stored and not is_view(node))
        return saved - sum(_bytes(node) for node in parts if node in stored)

    def rows(self) -> int:
        """The length of a block: one that divides the axis, if there is one near the ideal."""
        widest = max((x for x, split in self.splits.items() if split[0] is not None), key=_bytes)
        ideal = max(BLOCK * self.length // _bytes(widest), 2)
        if self.splits[widest][0] == widest.type.ndim - 1 or widest.type.shape[-1] < SHORT_AXIS:
            # This axis is then NumPy's inner loop, which must not be short.
            ideal = max(ideal, min(256, 8 * ideal))
        near = sorted(range(max(ideal // 2, 2), 2 * ideal), key=lambda rows: abs(rows - ideal))
        return next((rows for rows in near if self.length % rows == 0), ideal)

    def block(
        self, start: Node, rows: int, state: Sequence[Node], results: Sequence[Node]
    ) -> list[Node]:
        """The results after one more block, given their `state` before it."""
        parts: dict[Node, Node] = {}
        totals = dict(zip(map(self._first_addition, results), state, strict=True))

        def key(node: Node, axis: int) -> Key:
            return replaced(whole(node.type.shape), axis, Span(0, rows))

        def part(node: Node, axis: int | None) -> Node:
            if axis is None or node in parts:
                return parts.get(node, node)
            return read_block.node(node, start, key=key(node, axis), axis=axis)

        for node, (axis, axes) in self.splits.items():
            operands, attrs = list(map(part, node.operands, axes)), node.attrs
            if node.op is broadcast and axis is not None:
                attrs = attrs.replace(shape=replaced(node.type.shape, axis, rows))
            if node.op is add_at:
                spans = [i for i, entry in enumerate(attrs.key) if isinstance(entry, Span)]
                at = spans[axes[1] or 0]
                moved = replaced(attrs.key, at, Span(attrs.key[at].start, rows))
                total = totals.get(node, operands[0])
                parts[node] = add_block.node(total, operands[1], start, key=moved, axis=at)
            else:
                value = node.op.node(*operands, **dict(attrs))
                parts[node] = accumulate.node(totals[node], value) if axis is None else value
            inherit(parts[node], node)
        after = []
        for node, total in zip(results, state, strict=True):
            value, axis = parts[node], self.splits[node][0]
            if axis is not None:
                value = write_block.node(total, value, start, key=key(node, axis), axis=axis)
            after.append(value)
        return after

    def _first_addition(self, node: Node) -> Node:
        while node.operands[0] in self.splits and self._continues(node.operands[0], node):
            node = node.operands[0]
        return node

    def _initial(self, node: Node, serial: int) -> Node:
        if node.op is add_at:
            return self._first_addition(node).operands[0]
        if self.splits[node][0] is None:
            return filled_node(0, *node.tensor_type)
        return uninitialised.node(type=node.type, serial=serial)

    def applied(self, outputs: Sequence[Node]) -> list[Node]:
        results = list(dict.fromkeys([*self.results, *[x for x in outputs if x in self.splits]]))
        rows = self.rows()
        iterations, rest = divmod(self.length, rows)
        names = Names(outputs)
        for node in results:
            names.keep(node)
        iteration = new_variable("block", INT)
        start = multiply.node(iteration, constant_node(rows, np.int64))
        add_note(start, Note(None, "start", Rank.DESCRIBED))
        state = [new_variable("total", node.type) for node in results]
        ends = self.block(start, rows, state, results)
        outer = [x for node in self.splits for x in node.operands if x not in self.splits]
        read = set(topological_order(ends, set(outer)))
        outer = [node for node in dict.fromkeys(outer) if node in read]
        loop = scan.node(
            constant_node(iterations, np.int64),
            *[self._initial(node, new_serial()) for node in results],
            *outer,
            body=Body.of([iteration, *state, *outer], [constant_node(True), *ends]),
            carries=len(results),
            tapes=0,
            reverse=False,
            types=(INT, *[node.type for node in results]),
        )
        add_note(loop, Note(names[next(iter(self.splits))].place))
        values = [get.node(loop, item=1 + i) for i in range(len(results))]
        if rest:
            values = self.block(constant_node(iterations * rows, np.int64), rest, values, results)
        for node, value in zip(results, values, strict=True):
            inherit(value, node)
        return substitute(outputs, dict(zip(results, values, strict=True)))


def in_blocks(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, with chains of ops on huge arrays as loops over blocks."""
    outputs, tried = list(outputs), set()
    for _ in range(_MOST_GROUPS):
        order = topological_order(outputs)
        huge = (x for x in order if _bytes(x) >= HUGE and x not in tried and not x.is_constant)
        seed = next((x for x in huge if isinstance(x.op, Elementwise) and _splits(x)), None)
        if seed is None:
            break
        users = users_of(order)
        groups = [_Group(order, users, seed, split) for split in _splits(seed)]
        groups = [group for group in groups if group.splits and group.length >= 4 * group.rows()]
        best = max(groups, key=lambda group: group.saving(outputs), default=None)
        tried.update([seed, *(best.splits if best else ())])
        if best is not None and best.saving(outputs) >= 2 * HUGE:
            outputs = best.applied(outputs)
    return outputs
