"""Packing: work that a trace repeated on scalars or small arrays becomes array ops again.

Nodes that apply one op to like operands form a *pack*, as in superword-level parallelism. They
have one height in the graph, so none needs another, and one op on stacked operands computes all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.rewrite.batching.batch_graph import stacked
from gradsmith.rewrite.passes.building import (
    in_order_total,
    joined,
    reshaped,
    side_by_side,
)
from gradsmith.rewrite.passes.indices import has_static_key, indices_of
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import rebuild, substitute, topological_order, users_of
from gradsmith.symbolic.ir.leaves import constant, constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import (
    OPERAND,
    Span,
    add_at,
    assign_out_,
    index,
    whole,
)
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.ops.stacking import pick

Roles = Callable[[Sequence[Node]], Mapping[Node, Hashable]]

_LARGEST = 512  # elements of a value that is worth stacking
_FEWEST_SCALARS, _FEWEST_ARRAYS = 12, 4  # in a pack
# Work is counted in ops on scalars.
_ARRAY_OP, _COPY, _GATHER, _LEAST_SAVING = 8, 12, 16, 150
_FREE = (ops.reshape, ops.broadcast, ops.transpose)
_JOINS_AND_VIEWS = (*_FREE, ops.concatenate, ops.stop_gradient)
_KEYED = (index, assign_out_, add_at)
_SUMS = (ew.add, ew.subtract, ew.accumulate)
# The rules of other ops may rely on the value of a constant, as that of a power does.
_TAKE_ANY_CONSTANT = (*_SUMS, ew.multiply, ew.divide, ops.concatenate)


def is_small(node: Node) -> bool:
    kind = node.type
    return isinstance(kind, TensorType) and is_static(kind.shape) and 0 < kind.size <= _LARGEST


def _can_pack(node: Node) -> bool:
    op = node.op
    if node.label or node.is_constant or not op.built_in or not is_small(node):
        return False
    if op in _KEYED:
        return has_static_key(node) and not indices_of(node)
    is_known = op.is_elementwise or isinstance(op, Reduction) or op in (contract, *_JOINS_AND_VIEWS)
    return is_known and all(is_static(x.type.shape) for x in node.operands)


def _fewest(node: Node) -> int:
    return _FEWEST_SCALARS if node.type.size == 1 else _FEWEST_ARRAYS


def _work(node: Node) -> int:
    if node.is_constant or not node.operands or node.op in _FREE:
        return 0
    if node.op is ops.concatenate:
        return _ARRAY_OP + sum(1 if x.type.size == 1 else _COPY for x in node.operands)
    if node.op in (*_KEYED, pick) and indices_of(node):
        return _GATHER
    sizes = [getattr(x.type, "size", 1) for x in (node, *node.operands)]
    return 1 if set(sizes[:1] if node.op in (index, pick) else sizes) == {1} else _ARRAY_OP


def _rows(stack: Node, lanes: Sequence[int]) -> Node:
    if list(lanes) == list(range(stack.type.shape[0])):
        return stack
    key = (OPERAND, *whole(stack.type.shape[1:]))
    return pick.node(stack, constant_node(lanes, np.int64), key=key)


def _positions(read: Node) -> list[Any]:
    """For each axis of a read's operand, the position on it of each element of the result."""
    grids = iter(np.indices(read.type.shape))
    return [
        entry.start + entry.step * next(grids)
        if isinstance(entry, Span)
        else np.full(read.type.shape, entry)
        for entry in read.attrs.key
    ]


def _is_fixed_read(node: Node) -> bool:
    return node.op is index and _can_pack(node) and bool(node.attrs.key)


def _gathered(array: Node, reads: Sequence[Node]) -> Node:
    """The stack of fixed reads, made from `array` in place of their operand."""
    axes = zip(*map(_positions, reads), strict=True)
    positions = [constant_node(np.stack(axis), np.int64) for axis in axes]
    return index.node(array, *positions, key=(OPERAND,) * len(positions))


def stack_of(nodes: Sequence[Node]) -> Node:
    """Small nodes of one type, along a new first axis."""
    if all(x.op is constant for x in nodes):
        return constant_node([np.broadcast_to(x.attrs.value.array, x.type.shape) for x in nodes])
    if all(_is_fixed_read(x) and x.operands == nodes[0].operands for x in nodes):
        return _gathered(nodes[0].operands[0], nodes)
    return joined([reshaped(x, (1, *x.type.shape)) for x in nodes])


def heights_of(order: Sequence[Node]) -> dict[Node, int]:
    """The length of the longest path from an input to each node. A constant's is 0."""
    height: dict[Node, int] = {}
    for node in order:
        below = max([height[x] for x in node.inputs], default=0)
        height[node] = 0 if node.is_constant else below + 1
    return height


class _Packing:
    def __init__(self, outputs: Sequence[Node], roles: Mapping[Node, Hashable]) -> None:
        self.roles = roles
        self.order = topological_order(outputs)
        self.users = users_of(self.order)
        for output in outputs:
            self.users[output].append(output)
        self.levels: dict[int, list[Node]] = defaultdict(list)
        self.height = heights_of(self.order)
        for node in self.order:
            self.levels[self.height[node]].append(node)
        self.packs: list[list[Node]] = []
        self.place: dict[Node, tuple[int, int]] = {}  # a member's pack, and its lane there
        self.stacks: dict[int, Node] = {}
        self.moved: dict[Node, Node] = {}
        for height in sorted(self.levels):
            self._find_packs(self.levels[height])

    def _is_part(self, node: Node) -> bool:
        """Whether `node` is a fixed part of a lone array, so that many such are one gather."""
        return _is_fixed_read(node) and node.operands[0] not in self.place

    def _kind(self, node: Node, user: Node) -> Hashable:
        """What the operands in one position of a pack have in common."""
        if node in self.place:
            return self.place[node][0]
        if node.op is constant:
            is_shared = len(self.users[node]) >= _FEWEST_ARRAYS
            is_data = user.op in _TAKE_ANY_CONSTANT and is_small(node) and not is_shared
            return node.type if is_data else node
        if node.is_constant or not is_small(node):
            return node
        return node.type, node.operands[0] if self._is_part(node) else self.height[node]

    def _find_packs(self, level: Sequence[Node]) -> None:
        alike: dict[Hashable, list[Node]] = defaultdict(list)
        for node in level:
            if _can_pack(node) and not self._is_part(node):
                operands = tuple([self._kind(x, node) for x in node.operands])
                alike[node.op, node.attrs, operands, self.roles.get(node)].append(node)
        for members in alike.values():
            if len(members) >= _fewest(members[0]):
                self.place |= {x: (len(self.packs), lane) for lane, x in enumerate(members)}
                self.packs.append(members)

    def _source(self, node: Node) -> Hashable:
        if node in self.place:
            return self.place[node][0]
        if self._is_part(node):
            return node.operands[0]
        return "constant" if node.op is constant else "other"

    def _stack_of_one_source(self, nodes: Sequence[Node]) -> Node:
        first = nodes[0]
        if first in self.place:
            return _rows(self.stacks[self.place[first][0]], [self.place[x][1] for x in nodes])
        if self._is_part(first):
            return _gathered(self.moved[first.operands[0]], nodes)
        if first.op is constant:
            return stack_of(nodes)
        distinct = {x: lane for lane, x in enumerate(dict.fromkeys(nodes))}
        parts = [reshaped(self.moved[x], (1, *x.type.shape)) for x in distinct]
        return _rows(joined(parts), [distinct[x] for x in nodes])

    def stack(self, nodes: Sequence[Node]) -> Node:
        """Nodes of one type, along a new first axis."""
        lanes: dict[Hashable, list[int]] = defaultdict(list)
        for lane, node in enumerate(nodes):
            lanes[self._source(node)].append(lane)
        parts = [self._stack_of_one_source([nodes[i] for i in some]) for some in lanes.values()]
        return _rows(joined(parts), np.argsort(np.concatenate(list(lanes.values()))).tolist())

    def _compute_pack(self, members: Sequence[Node]) -> Node:
        columns = list(zip(*[member.operands for member in members], strict=True))
        operands = [new_variable("operand", column[0].type) for column in columns]
        shared, batches = {}, {}
        for operand, column in zip(operands, columns, strict=True):
            if len(set(column)) == 1:
                shared[operand] = self.moved[column[0]]
            else:
                batches[operand] = self.stack(column)
        # On stand-ins, so that batching does not walk the graph behind the operands.
        stand_ins = {x: new_variable("stack", stack.type) for x, stack in batches.items()}
        found = stacked([members[0].with_operands(operands)], stand_ins, len(members))
        return substitute(found, shared | {stand_ins[x]: batches[x] for x in batches})[0]

    def _are_packed(self, nodes: Sequence[Node]) -> bool:
        packed = sum(x in self.place for x in nodes)
        is_even = len({x.type for x in nodes}) == 1
        return is_even and 2 * packed > len(nodes) and packed >= _fewest(nodes[0])

    def _continues(self, node: Node) -> bool:
        """Whether `node` is only a partial sum of the next addition in a chain."""
        user, *others = self.users[node]
        is_link = user.op is node.op and user is not node and user.operands[0] is node
        return (
            is_link and not others and not (node.label or user in self.place or node in self.place)
        )

    def _chain(self, node: Node) -> Node | None:
        op, terms = node.op, [node.operands[1]]
        while (node := node.operands[0]).op is op and self._continues(node):
            terms.append(node.operands[1])
        if not self._are_packed(terms) or node.type.dtype.kind != "f":
            return None
        stack = self.stack(terms[::-1])
        stack = ew.negative.node(stack) if op is ew.subtract else stack
        return in_order_total(joined([self.stack([node]), stack]))

    def _concatenation(self, node: Node) -> Node | None:
        if not self._are_packed(node.operands):
            return None
        return side_by_side(self.stack(node.operands), node.attrs.axis)

    def _new(self, node: Node) -> Node:
        if node in self.place:
            number, lane = self.place[node]
            if number not in self.stacks:
                self.stacks[number] = self._compute_pack(self.packs[number])
            return pick.node(self.stacks[number], key=(lane, *whole(node.type.shape)))
        found = None
        if node.op is ops.concatenate and not node.label:
            found = self._concatenation(node)
        elif node.op in _SUMS and not (node.label or self._continues(node)):
            found = self._chain(node)
        return found or rebuild(node, self.moved)

    def run(self) -> dict[Node, Node]:
        for height in sorted(self.levels):
            for node in self.levels[height]:
                self.moved[node] = new = self._new(node)
                new.origin = new.origin or node.origin
        return self.moved


def _may_pay(order: Sequence[Node]) -> bool:
    """A quick test: whether enough ops occur often enough at one height."""
    height, alike = heights_of(order), defaultdict(list)
    for node in order:
        if node.operands and height[node]:
            alike[node.op, node.type, height[node]].append(node)
    groups = [x for x in alike.values() if len(x) >= _FEWEST_ARRAYS and is_small(x[0])]
    return sum(len(x) * _work(x[0]) for x in groups if len(x) >= _fewest(x[0])) >= _LEAST_SAVING


def pack_like_ops(outputs: Sequence[Node], roles_in: Roles | None) -> list[Node]:
    """`outputs` with packs computed as array ops, if that saves much work. The result has `pick`s.

    Nodes to which `roles_in(outputs)` gives different roles are kept apart.
    """
    if not _may_pay(topological_order(outputs)):
        return list(outputs)
    packing = _Packing(outputs, roles_in(outputs) if roles_in else {})
    packed = sum(map(_work, packing.place))
    if packed < _LEAST_SAVING:
        return list(outputs)
    moved = packing.run()
    new = [moved[node] for node in outputs]
    saving = sum(map(_work, packing.order)) - sum(map(_work, topological_order(new)))
    return new if saving >= max(_LEAST_SAVING, packed // 3) else list(outputs)
