"""The order in which stored values are computed, and which of them share a pass over the rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Container, Sequence

from gradsmith.backends.common.schedule import guards_path, has_check, waits_for_checks
from gradsmith.backends.native.planning.native_ops import (
    UPDATES,
    consumed_by,
    is_array,
    is_reduction,
    name_of,
    nominal,
    volume,
)
from gradsmith.backends.native.planning.storing import choose_stored, is_statement
from gradsmith.backends.native.planning.terms import Axis, Statement, Terms, sizes_needed
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node

_SMALL = 4096  # elements of work that need no tiles
_LARGE = 2_000_000  # elements of a temporary that is worth computing twice to avoid
_MOST_MEMBERS = 100
_MOST_SMALL_MEMBERS = 25  # kernels are cut between groups, and long ones compile slowly


@dataclasses.dataclass(eq=False)
class Group:
    """Statements that run together. With `rows`, they run tile by tile along one axis of each."""

    statements: list[Statement]
    rows: dict[Node, Axis]

    @property
    def nodes(self) -> list[Node]:
        return [statement.node for statement in self.statements]


Step = Group | Node


def nodes_of(step: Step) -> list[Node]:
    return step.nodes if isinstance(step, Group) else [step]


class Plan:
    """The steps of one graph.

    Nodes `outside` are not computed by kernels: they are inputs, or NumPy computes them from the
    nodes that `feeds` lists for each. `wanted` nodes must be in memory at the end.
    """

    def __init__(
        self,
        order: Sequence[Node],
        wanted: Collection[Node],
        outside: Container[Node],
        feeds: dict[Node, list[Node]],
    ) -> None:
        self.order, self.wanted, self.outside, self.feeds = order, set(wanted), outside, feeds
        recomputed: set[Node] = set()
        while True:
            self._make(recomputed)
            large = {x for x in self._large_temporaries() if x not in recomputed}
            if not large:
                break
            recomputed |= large

    def _make(self, recomputed: set[Node]) -> None:
        fed = {x for feed in self.feeds.values() for x in feed}
        self.stored = choose_stored(self.order, self.outside, self.wanted | fed, recomputed)
        self.terms = Terms(self.stored)
        self.needs = self._dependencies()
        self.readers: dict[Node, list[Node]] = {node: [] for node in self.needs}
        for node, needs in self.needs.items():
            for x in needs:
                self.readers[x].append(node)
        self.statements = {
            node: self.terms.statement(node)
            for node in self.needs
            if node in self.stored and node not in self.outside and is_statement(node)
            if name_of(node) != "require_shape"
        }
        self.steps: list[Step] = []
        self.donated: dict[Node, list[int]] = {}  # the operands that are dead once a node has run
        self._schedule()

    def _dependencies(self) -> dict[Node, list[Node]]:
        """For each step's node that is needed, the others that must have run first."""
        below: dict[Node, dict[Node, None]] = {}
        for node in self.order:
            found = below[node] = dict.fromkeys(sizes_needed(node))
            for x in self.feeds.get(node, []) if node in self.outside else node.operands:
                if x not in self.stored:
                    found.update(below[x])
                # A shape's check is a step, though its value is only a view.
                if x in self.stored or name_of(x) == "require_shape":
                    found.update(dict.fromkeys([x, *sizes_needed(x)]))
        live = set(self.wanted)
        for node in reversed(self.order):
            if node in live:
                live.update(below[node])
        return {node: list(below[node]) for node in self.order if node in live}

    def is_local(self, node: Node, members: Container[Node]) -> bool:
        return node not in self.wanted and all(x in members for x in self.readers[node])

    def _large_temporaries(self) -> list[Node]:
        """Large values that pass between steps, though they follow from far smaller ones."""
        found = []
        for step in self.steps:
            for statement in step.statements if isinstance(step, Group) else ():
                node, size = statement.node, statement.work
                if size < _LARGE or is_reduction(node) or self.is_local(node, nodes_of(step)):
                    continue
                sources = [node]
                for x in sources:
                    if x in self.statements and not is_reduction(x):
                        loaded = [term.detail for term in self.statements[x].loads]
                        large = [y for y in loaded if 16 * volume(y.type.shape) > size]
                        sources += [y for y in large if y not in sources]
                if all(x in self.statements and not is_reduction(x) for x in sources):
                    found += [node] if node not in self.wanted else []
        return found

    def _urgencies(self) -> dict[Node, int]:
        """Checks, and what they need, run before anything that they may guard."""
        urgency: dict[Node, int] = {}
        for node in self.order:
            if has_check(node):
                level = len(urgency)
                for x in topological_order([node], stop=urgency):
                    urgency.setdefault(x, level)
        return {node: urgency.get(node, len(urgency)) for node in self.needs}

    def _schedule(self) -> None:
        self._urgency = self._urgencies()
        self._checks_first = any(guards_path(x) or waits_for_checks(x) for x in self.order)
        self._done: set[Node] = set()
        self._waiting = {node: len(needs) for node, needs in self.needs.items()}
        self._unread = {node: len(readers) for node, readers in self.readers.items()}
        self._consumed = {node: consumed_by(node) for node in self.needs}
        self._ready = {node: None for node, count in self._waiting.items() if not count}
        while self._ready:
            seed = min(self._ready, key=self._rank)
            step = self._group(self.statements[seed]) if seed in self.statements else seed
            self.donated[seed] = [i for i in self._consumed[seed] if self._is_last_use(seed, i)]
            self.steps.append(step)
            for node in nodes_of(step):
                self._finish(node)

    def _finish(self, node: Node) -> None:
        del self._ready[node]
        self._done.add(node)
        for x in self.needs[node]:
            self._unread[x] -= 1
        for reader in self.readers[node]:
            self._waiting[reader] -= 1
            if not self._waiting[reader]:
                self._ready[reader] = None

    def _is_last_use(self, node: Node, position: int) -> bool:
        array = node.operands[position]
        if self._unread.get(array) != 1 or array in self.wanted or node.operands.count(array) > 1:
            return False
        if name_of(node) in UPDATES and node not in self.outside:
            return all(term.detail is not array for term in self.terms.writes(node)[1].loads)
        return True

    def _rank(self, node: Node) -> tuple[bool, int, bool, int, int]:
        """Small work first, then NumPy's, so that most is ready when a large group forms."""
        if name_of(node) == "get":
            return False, -1, False, 0, 0
        arrays = [node.operands[position] for position in self._consumed[node]]
        would_copy = any(self._unread.get(x, 0) > 1 and name_of(x) != "variable" for x in arrays)
        work = self.statements[node].work if node in self.statements else 0
        if node in self.outside:
            follows = not self.steps or nodes_of(self.steps[-1])[0] in self.outside
            kind = 0 if follows or not self.needs[node] else 3
        else:
            kind = 1 if name_of(node) == "check" else 2 if work < _SMALL else 4
        # Sparing a copy is no reason to run, before a check, what may fail without it.
        can_wait = would_copy and not self._checks_first
        return can_wait, self._urgency[node], would_copy, kind, work if kind == 4 else 0

    def _group(self, seed: Statement) -> Group:
        if seed.work < _SMALL:
            return self._grown(seed, None)

        def saved(group: Group) -> tuple[float, bool]:
            members = set(group.nodes)
            sizes = [volume(x.type.shape) for x in members if self.is_local(x, members)]
            extent = nominal(group.rows[seed.node].extent)
            # An axis too short to share out must save much more to be chosen.
            return sum(size for size in sizes if 8 * size >= seed.work / 16) * min(
                extent, 8
            ), extent >= 8

        return max((self._grown(seed, axis) for axis in seed.loops), key=saved)

    def _grown(self, seed: Statement, row: Axis | None) -> Group:
        """The seed, and all that can run with it."""
        members: dict[Node, Statement] = {}
        rows: dict[Node, Axis] = {}
        along: dict[Node, int | None] = {}  # the dimension of each array that the rows run along
        most = _MOST_MEMBERS if row else _MOST_SMALL_MEMBERS
        candidates = [seed.node, *self._ready]
        for node in candidates:
            statement = self.statements.get(node)
            if statement is None or node in members or len(members) == most:
                continue
            if self._urgency[node] != self._urgency[seed.node]:
                continue
            if not all(x in members or x in self._done for x in self.needs[node]):
                continue
            if row is None:
                if statement.work >= _SMALL or any(x in members for x in sizes_needed(node)):
                    continue
            else:
                axis = self._row_of(statement, row, members, along) if members else row
                if axis is None:
                    continue
                rows[node] = axis
                for load in statement.loads:
                    for dimension, index in enumerate(load.position):
                        if load.kind == "load" and index.axis == axis:
                            along.setdefault(load.detail, dimension)
                along[node] = statement.dimension_of(axis)
            members[node] = statement
            candidates += self.readers[node]
        return Group(list(members.values()), rows)

    def _row_of(
        self,
        statement: Statement,
        row: Axis,
        members: dict[Node, Statement],
        along: dict[Node, int | None],
    ) -> Axis | None:
        """The axis on which a statement reads only its own rows of the members, if it has one."""
        inside = [load for load in statement.loads if load.detail in members]
        if any(x in members and not is_array(x) for x in self.needs[statement.node]):
            return None
        # Work far larger than the group's has better axes of its own, unless it reads much of it.
        is_larger = statement.work > 8 * max(member.work for member in members.values())
        if is_larger and all(16 * volume(load.detail.type.shape) < _LARGE for load in inside):
            return None
        if not inside and statement.work < _SMALL:
            return None
        found = []
        for load in inside or statement.loads:
            dimension = along.get(load.detail) if load.kind == "load" else None
            found.append(None if dimension is None else load.position[dimension].axis)
        axis = next(filter(None, found), None)
        if inside and len(set(found)) > 1:
            return None
        return axis if axis and axis.extent == row.extent else None


def plan_body(outputs: Sequence[Node]) -> Plan:
    """The plan of a body that runs wholly inside a kernel."""
    order = topological_order(outputs)
    given = {
        node
        for node in order
        if name_of(node) == "parameter"
        or (name_of(node) == "constant" and node.attrs.value.array.ndim)
    }
    return Plan(order, outputs, given, {})
