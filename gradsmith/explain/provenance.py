"""Which of the rules that fired in an e-graph led to the graph that was extracted from it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradsmith.rewrite.egraph.contents import EGraph, ENode
from gradsmith.rewrite.egraph.firings import Firing, RecordedEGraph, Side
from gradsmith.symbolic.ir.graph import rebuild, topological_order
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ops.elementwise import COMMUTATIVE


class Rewrite(NamedTuple):
    rule: str
    before: Node
    after: Node


def _key(enode: ENode) -> ENode:
    """The same for a + b and b + a, which are one thing to a reader."""
    count = len(enode.signature.operands)
    operands = enode.children[:count]
    is_commutative = enode.signature.op in COMMUTATIVE
    return ENode(enode.signature, tuple(sorted(operands)) if is_commutative else operands)


def _keys(side: Side) -> list[ENode]:
    return list(map(_key, side.enodes()))


class Provenance:
    def __init__(self, egraph: RecordedEGraph) -> None:
        self._egraph = egraph
        # By class, the e-nodes that were loaded, each with its place in the graph.
        self._loaded: dict[int, dict[ENode, int]] = defaultdict(dict)
        for place, (node, enode) in enumerate(egraph.loaded.items()):
            self._loaded[egraph.class_of[node]].setdefault(_key(enode), place)
        self._maker: dict[ENode, Firing] = {}
        self._round: dict[Firing, int] = {}
        # Between the roots of a firing's sides. None is a right side that is only an operand.
        self._edges: dict[ENode, list[tuple[ENode | None, Firing]]] = defaultdict(list)
        self._replay()

    def _replay(self) -> None:
        """Find the first round in which each firing's left side was there."""
        known = {enode for loaded in self._loaded.values() for enode in loaded}
        waiting = [(firing, _keys(firing.left)) for firing in self._egraph.firings]
        number = 0
        while ready := [(firing, left) for firing, left in waiting if known.issuperset(left)]:
            for firing, left in ready:
                self._round[firing] = number
                made = _keys(firing.right)
                self._maker.update({enode: firing for enode in made if enode not in known})
                known.update(made)
                root = made[-1] if made else None
                if root != left[-1]:
                    self._edges[left[-1]].append((root, firing))
                    if root is not None:
                        self._edges[root].append((left[-1], firing))
            waiting = [pair for pair in waiting if pair[0] not in self._round]
            number += 1

    def rule_of(self, enode: ENode) -> str | None:
        """The rule that made an e-node; None for one that was loaded."""
        firing = self._maker.get(_key(enode))
        return firing and firing.rule

    def _path(self, start: ENode, goal: ENode) -> list[Firing]:
        """The fewest firings that lead from one e-node to another of its class."""
        paths: dict[ENode | None, list[Firing]] = {start: []}
        queue = deque([start])
        while queue and goal not in paths and None not in paths:
            enode = queue.popleft()
            for other, firing in self._edges[enode]:
                if other not in paths:
                    paths[other] = [*paths[enode], firing]
                    queue.extend([other] if other else [])
        return paths.get(goal, paths.get(None, []))

    def _origin(self, enode: ENode) -> ENode:
        """The loaded e-node that it descends from."""
        while enode in self._maker:
            enode = _keys(self._maker[enode].left)[-1]
        return enode

    def _needed(self, wanted: Iterable[tuple[int, ENode]]) -> list[Firing]:
        """What made these e-nodes, and what joined them to all that was loaded in their classes."""
        found: dict[Firing, None] = {}
        stack, seen = list(wanted), set()
        while stack:
            number, enode = stack.pop()
            if enode not in seen:
                seen.add(enode)
                origin = self._origin(enode)
                starts = [x for x in self._loaded[number] if x != origin]
                firings = [x for start in starts for x in self._path(start, enode)]
                firings += [self._maker[enode]] if enode in self._maker else []
                for firing in firings:
                    found[firing] = None
                    *inner, root = zip(firing.left.classes, _keys(firing.left), strict=True)
                    stack += [*inner, root] if root[1] in self._maker else inner
        return list(found)

    def rewrites(self, choice: Sequence[ENode | None]) -> Iterator[Rewrite]:
        """The firings behind a choice of e-nodes, in the order in which they became possible."""
        chosen = [(n, _key(enode)) for n in self._egraph.needed(choice) if (enode := choice[n])]

        def moment(firing: Firing) -> tuple[int, int]:
            places = self._loaded[firing.left.classes[-1]]
            nearest = max(places.values(), default=0)
            return self._round[firing], places.get(_keys(firing.left)[-1], nearest)

        terms, last = _Terms(self._egraph), 0
        for firing in sorted(self._needed(chosen), key=moment):
            if self._round[firing] != last:
                terms.start_round()
                last = self._round[firing]
            yield terms.rewritten(firing)


class _Terms:
    """A graph for each class, kept up with the rewrites so far."""

    def __init__(self, egraph: EGraph) -> None:
        self._current = {number: node for node, number in reversed(egraph.class_of.items())}
        self._moved: dict[Node, Node] = {}
        self._rewritten: dict[Node, Node] = {}

    def start_round(self) -> None:
        self._current = {number: self._term(number) for number in self._current}
        self._moved, self._rewritten = {}, {}

    def _term(self, number: int) -> Node:
        moved = self._moved
        for node in topological_order([self._current[number]], stop=moved):
            if node not in moved:  # signatures mention a size's definer, so that must stay
                new = node if node.symbol is not None else rebuild(node, moved)
                moved[node] = node if node.symbol is not None else self._rewritten.get(new, new)
        return moved[self._current[number]]

    def _instance(self, side: Side, variables: Mapping[int, Node]) -> Node:
        nodes = dict(variables)
        for i, (term, signature) in enumerate(
            zip(side.pattern.terms, side.signatures, strict=True)
        ):
            operands = tuple(nodes[wire] for wire in term.wires)
            nodes[i] = make_node(
                term.op, operands, signature.attrs, signature.type, signature.label
            )
            self._current.setdefault(side.classes[i], nodes[i])
        return nodes[side.pattern.root]

    def rewritten(self, firing: Firing) -> Rewrite:
        variables = {wire: self._term(number) for wire, number in firing.left.variables}
        before, after = (self._instance(side, variables) for side in (firing.left, firing.right))
        number = firing.left.classes[-1]
        self._rewritten[before] = self._moved[self._current[number]] = after
        self._current[number] = self._moved[after] = after
        return Rewrite(firing.rule, before, after)
