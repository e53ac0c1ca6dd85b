"""Rolling repeats: steps that a trace unrolled, each of which feeds the next, become a loop again.

A *column* is a tuple with one node for each iteration. Starting from columns of like nodes at
evenly spaced heights, the operands' columns are followed. Each is one node throughout (an
invariant), another column one iteration late (a carry), like nodes (an op of the body), or data.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from gradsmith.rewrite.loops.constants import pass_differing_constants, takes_any_constant
from gradsmith.rewrite.loops.groups import can_repeat
from gradsmith.rewrite.loops.parts import Carry, Input, Loop, replace_nodes
from gradsmith.rewrite.passes.indices import READS, WRITES, indices_of
from gradsmith.rewrite.passes.packing import heights_of, is_small, stack_of
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import expressions_in
from gradsmith.symbolic.ir.graph import all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant_node, filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, results_of
from gradsmith.symbolic.ir.types import INT, TapeType, TensorType, TupleType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import LOOPS, scan
from gradsmith.symbolic.ops.indexing import OPERAND, assign_out_, index, whole

Column = tuple[Node, ...]

_FEWEST_ITERATIONS = 3
# A long repeat is rolled if it has this many ops; a shorter one needs more in proportion.
_FEWEST_OPS, _LONG = 200, 16
_LOOP_WEIGHT = 400  # ops that an inner loop counts as
_LARGEST = 1 << 15  # elements; on larger arrays, straight code is fused and stays in the cache
_SOME_DATA = 4  # columns
_LOOKBACK = 3  # levels of operands that tell like nodes apart
_MOST_ATTEMPTS = 24  # for one graph, since each takes linear time


class _IrregularError(Exception):
    """These columns make no loop that is worth having."""


def _has_fixed_key(node: Node) -> bool:
    return node.op in (*READS, *WRITES) and not indices_of(node)


def _kind(node: Node) -> Hashable:
    """What the nodes of one op of the body share; None if the node cannot be in a body."""
    types = tuple([x.type for x in node.operands])
    if node.label or node.is_constant or not types or any(expressions_in((node.attrs, *types))):
        return None
    if _has_fixed_key(node):
        return node.op, tuple([... if type(x) is int else x for x in node.attrs.key]), types
    return node.op, node.attrs, types


def _even_runs(nodes: Sequence[Node], height: dict[Node, int]) -> Iterator[tuple[int, Column]]:
    """The runs of nodes whose heights rise by one gap, each with that gap."""
    pairs = itertools.pairwise(sorted(nodes, key=height.__getitem__))
    for gap, links in itertools.groupby(pairs, lambda pair: height[pair[1]] - height[pair[0]]):
        (first, second), *rest = links
        if gap and 2 + len(rest) >= _FEWEST_ITERATIONS:
            yield gap, (first, second, *[node for _, node in rest])


class _Graph:
    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs, self.order = outputs, topological_order(outputs)
        self.height = heights_of(self.order)
        numbers: dict[Hashable, int] = {None: 0}
        self.kinds = {x: numbers.setdefault(_kind(x), len(numbers)) for x in self.order}

    def _alike(self) -> Iterator[list[Node]]:
        """Groups of nodes of one kind, and then of nodes whose ancestors are alike too."""
        deep = self.kinds
        for _ in range(_LOOKBACK):
            numbers: dict[Hashable, int] = {}
            deep = {
                x: kind and numbers.setdefault((kind, *map(deep.get, x.operands)), len(numbers) + 1)
                for x, kind in self.kinds.items()
            }
        for colours in (self.kinds, deep):
            groups = defaultdict(list)
            for node, colour in colours.items():
                groups[colour].append(node)
            yield from (nodes for colour, nodes in groups.items() if colour)

    def seeds(self) -> Iterator[list[Column]]:
        """Sets of columns to start from, those that span most of the graph first."""
        runs: dict[tuple[int, int], dict[Column, None]] = defaultdict(dict)
        for nodes in self._alike():
            for gap, run in _even_runs(nodes, self.height):
                runs[gap, len(run)][run] = None
        for gap, count in sorted(runs, key=lambda pair: (-pair[0] * pair[1], pair[0])):
            top = max(self.height[run[-1]] for run in runs[gap, count])
            columns = [x for x in runs[gap, count] if top - self.height[x[-1]] < gap * count / 2]
            # The first iterations often differ, since they start from constants.
            for skipped in range(min(3, count + 1 - _FEWEST_ITERATIONS)):
                yield [column[skipped:] for column in columns]


def _weight(node: Node) -> int:
    if not bodies_of(node):
        return 1
    return sum(_LOOP_WEIGHT if x.op in LOOPS else 1 for x in _with_bodies(node))


def _with_bodies(node: Node) -> Iterator[Node]:
    yield node
    for body in bodies_of(node).values():
        yield from all_nodes(body.outputs)


class _Rolling:
    def __init__(self, graph: _Graph, seeds: Sequence[Column]) -> None:
        self.graph, self.count = graph, len(seeds[0])
        self.number = new_variable("i", INT)
        self.ops: list[Column] = []  # each after its users
        self.successors: dict[Column, Column] = {}  # of the carried columns
        self.data: list[Column] = []
        self.values: dict[Column, Node] = {}  # in the body
        self.invariants: dict[Node, Node] = {}
        self.carries: list[Carry] = []
        self._follow(seeds)

    def _follow(self, seeds: Sequence[Column]) -> None:
        """Highest first, so that a column is known before the one that lags behind it."""
        height, kinds = self.graph.height, self.graph.kinds
        waiting: list[tuple[int, int, Column]] = []
        seen: set[Column] = set()
        by_start: dict[Column, Column] = {}
        stacked = 0  # columns of computed data, too many of which show that nothing repeats

        def reach(column: Column) -> None:
            if column not in seen:
                seen.add(column)
                heapq.heappush(waiting, (-height[column[-1]], len(seen), column))
            if len(seen) * self.count > 8 * len(height):
                raise _IrregularError

        for column in seeds:
            reach(column)
        while waiting:
            *_, column = heapq.heappop(waiting)
            if len(set(column)) == 1:
                self.values[column] = self._inside(column[0])
                continue
            if column[1:] in by_start:
                self.successors[column] = by_start[column[1:]]
            elif kinds[column[0]] and len({kinds[x] for x in column}) == 1:
                self.ops.append(column)
                for operands in zip(*[x.operands for x in column], strict=True):
                    reach(operands)
            else:
                self.data.append(column)
                stacked += not column[0].is_constant
                if stacked > _SOME_DATA + len(self.ops) / 4:
                    raise _IrregularError
            by_start[column[:-1]] = column

    def _inside(self, node: Node) -> Node:
        if node.is_constant and not node.operands:
            return node
        return self.invariants.setdefault(node, new_variable("invariant", node.type))

    def _require_worth(self) -> None:
        if not self.successors or not all(is_small(column[0]) for column in self.data):
            raise _IrregularError
        if not all(isinstance(column[0].type, TensorType) for column in self.successors):
            raise _IrregularError
        if not all(can_repeat(column[0]) for column in self.ops):
            raise _IrregularError
        weight = sum(_weight(column[0]) for column in self.ops)
        if weight * self.count * min(self.count, _LONG) < _FEWEST_OPS * _LONG:
            raise _IrregularError
        is_large = any(getattr(column[0].type, "size", 0) > _LARGEST for column in self.ops)
        if is_large and not any(column[0].op in LOOPS for column in self.ops):
            raise _IrregularError

    def _members(self) -> dict[Node, None]:
        """The nodes that the loop replaces: all of its ops but those that its operands need."""
        outer = [*self.invariants, *[x[0] for x in self.successors], *itertools.chain(*self.data)]
        needed = set(topological_order(outer))
        everything = dict.fromkeys(itertools.chain(*self.ops))
        members = {node: None for node in everything if node not in needed}
        stacked = sum(not node.is_constant for column in self.data for node in column)
        twice = [node for node in everything if node in needed]
        if any(map(bodies_of, twice)) or 4 * (stacked + len(twice)) > len(members):
            raise _IrregularError
        if len(members) < 0.75 * self.count * len(self.ops):  # the columns overlap
            raise _IrregularError
        return members

    def _row_of(self, stack: Node) -> Node:
        key = (OPERAND, *whole(stack.type.shape[1:]))
        return index.node(self._inside(stack), self.number, key=key)

    def _position(self, positions: Sequence[int]) -> Node:
        start, step = positions[0], positions[1] - positions[0]
        if any(np.diff(positions) != step):
            return self._row_of(constant_node(positions, np.int64))
        scaled = self.number
        if abs(step) != 1:
            scaled = ew.multiply.node(scaled, constant_node(abs(step)))
        if step < 0:
            return ew.subtract.node(constant_node(start), scaled)
        return ew.add.node(scaled, constant_node(start)) if start else scaled

    def _op(self, column: Column) -> Node:
        first = column[0]
        columns = list(zip(*[x.operands for x in column], strict=True))
        for operand in columns:
            varies = operand[0] is not operand[-1] and operand[-1].is_constant
            if varies and not takes_any_constant(first):
                raise _IrregularError
        operands = [self.values[operand] for operand in columns]
        if not _has_fixed_key(first):
            return first.with_operands(operands)
        entries = list(zip(*[x.attrs.key for x in column], strict=True))
        positions = [self._position(entry) for entry in entries if len(set(entry)) > 1]
        key = tuple(OPERAND if len(set(entry)) > 1 else entry[0] for entry in entries)
        node = first.op.node(*operands, *positions, key=key)
        node.origin = first.origin
        return node

    def _build_body(self) -> None:
        for column in self.data:
            self.values[column] = self._row_of(stack_of(column))
        for column in self.successors:
            self.values[column] = new_variable("carry", column[0].type)
        for column in reversed(self.ops):
            self.values[column] = self._op(column)
        for column, successor in self.successors.items():
            self.carries.append(Carry(column[0], self.values[column], self.values[successor]))

    def _places(self, members: dict[Node, None]) -> dict[Node, tuple[Node, int]]:
        """For each member that is read from outside, a value of the body and an iteration."""
        places: dict[Node, tuple[Node, int]] = {}
        for column in (*self.ops, *self.successors):
            for number, node in enumerate(column):
                if node in members and (node not in places or number == self.count - 1):
                    places[node] = self.values[column], number
        read = [*self.graph.outputs]
        for node in self.graph.order:
            if node.op is get and node not in members and node.operands[0] in members:
                if node.label:
                    raise _IrregularError
                value, number = places[node.operands[0]]
                places[node] = get.node(value, item=node.attrs.item), number
            elif node not in members:
                read += node.inputs
        return {node: places[node] for node in read if node in places}

    def _carry_out(self, value: Node, numbers: Sequence[int]) -> int:
        """The position of a carry that ends as the last `value`, or as the stack of them all."""
        kind = value.type
        if isinstance(kind, TapeType | TupleType):
            raise _IrregularError
        if set(numbers) == {self.count - 1}:
            for position, carry in enumerate(self.carries):
                if carry.next is value:
                    return position
            self.carries.append(Carry(filled_node(0, *kind), new_variable("last", kind), value))
        elif is_small(value) or 2 * len(numbers) >= self.count:
            blank = filled_node(0, (self.count, *kind.shape), kind.dtype)
            stack = new_variable("stack", blank.type)
            grown = assign_out_.node(stack, value, self.number, key=(OPERAND, *whole(kind.shape)))
            self.carries.append(Carry(blank, stack, grown))
        else:
            raise _IrregularError
        return len(self.carries) - 1

    def run(self) -> list[Node]:
        self._require_worth()
        members = self._members()
        self._build_body()
        places = self._places(members)
        wanted = defaultdict(list)
        for value, number in places.values():
            wanted[value].append(number)
        positions = {value: self._carry_out(value, numbers) for value, numbers in wanted.items()}
        control = Input(constant_node(self.count), self.number)
        invariants = [Input(*pair) for pair in self.invariants.items()]
        loop = Loop(scan, control, constant_node(True), self.carries, [], invariants, {}, False)
        _, *results = results_of(rolled := loop.node())
        rolled.origin = self.ops[0][0].origin
        changes = {}
        for node, (value, number) in places.items():
            result = results[positions[value]]
            if result.type != node.type:
                result = index.node(result, key=(number, *whole(node.type.shape)))
            changes[node] = result
        return replace_nodes(self.graph.outputs, changes)


def _may_repeat(order: Sequence[Node]) -> bool:
    # A loop that is rolled without its taped twin would run twice.
    if any(isinstance(node.type, TapeType) for node in order):
        return False
    return len(order) >= _FEWEST_OPS or sum(bool(bodies_of(x)) for x in order) >= _FEWEST_ITERATIONS


def roll_repeats(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with long or heavy repeats as loops, in bodies too."""
    outputs = in_bodies(outputs, roll_repeats)
    attempts = iter(range(_MOST_ATTEMPTS))
    while _may_repeat(topological_order(outputs)):
        graph = _Graph(pass_differing_constants(outputs))
        for seeds, _ in zip(graph.seeds(), attempts, strict=False):
            try:
                outputs = _Rolling(graph, seeds).run()
                break
            except _IrregularError:
                continue
        else:
            break
    return list(outputs)
