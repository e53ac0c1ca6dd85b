"""Choosing one e-node for each class, so that the joint cost of the outputs is small.

A shared class is paid for once. The search starts from the graph as written and takes only steps
that lower the exact cost, so the result is never worse than that.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from gradsmith.rewrite.egraph.contents import EGraph, ENode
from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.node import Node

Cost = Callable[[Node], float]  # of a signature; infinite for what may not be extracted

_MOST_ROUNDS = 8
# How many of the most expensive classes to try doing without: more of them in a small e-graph.
_FEWEST_EVICTIONS, _EVICTION_WORK = 20, 6000
_NOTICEABLE = 0.004  # of the total cost


class UnextractableError(Exception):
    """A root needs a class that holds only forbidden e-nodes."""

    def __init__(self, signature: Node, origin: Location | None) -> None:
        self.signature, self.origin = signature, origin


class Problem:
    """An e-graph's allowed e-nodes, numbered, with integer costs."""

    def __init__(self, egraph: EGraph, cost: Cost) -> None:
        self.egraph = egraph
        self.enodes: list[ENode] = []
        self.owner: list[int] = []
        self.cost: list[int] = []
        self.children: list[tuple[int, ...]] = []  # each once
        self.members: list[list[int]] = [[] for _ in egraph.classes]
        self.parents: list[list[int]] = [[] for _ in egraph.classes]
        self.written: list[int | None] = [None] * len(egraph.classes)
        prices: dict[Node, float] = {}
        for number, members in enumerate(egraph.classes):
            written = egraph.written[number]
            twins = set()
            for enode in [written, *members] if written else members:
                if enode.signature not in prices:
                    prices[enode.signature] = cost(enode.signature)
                children = tuple(sorted(set(enode.children)))
                # One of a + b and b + a will do: they have one cost and the same children.
                key = (prices[enode.signature], children)
                if key[0] == math.inf or number in children or key in twins:
                    continue
                twins.add(key)
                if enode is written:
                    self.written[number] = len(self.enodes)
                for child in children:
                    self.parents[child].append(len(self.enodes))
                self.members[number].append(len(self.enodes))
                self.enodes.append(enode)
                self.owner.append(number)
                is_constant = number in egraph.constants and egraph.constants.issuperset(children)
                self.cost.append(min(round(key[0]), 1) if is_constant else round(key[0]))
                self.children.append(children)

    def settle(
        self,
        choice: list[int],
        fixed: dict[int, float],
        share: Sequence[int] | None = None,
        reluctance: Callable[[int], int] | None = None,
    ) -> dict[int, float]:
        """Choose, cheapest first and without cycles, for each class that `fixed` gives no price.

        Each user of a class pays its price over its `share`. Gives the prices in the order found.
        An e-node of higher `reluctance` is taken only when no other can be.
        """
        prices = dict(fixed)
        missing = [len(children) for children in self.children]
        total = [float(cost) for cost in self.cost]
        queue: list[tuple[int, float, int]] = []

        def offer(enode: int) -> None:
            if self.owner[enode] not in prices:
                heapq.heappush(queue, (reluctance(enode) if reluctance else 0, total[enode], enode))

        def announce(number: int) -> None:
            part = prices[number] / (share[number] if share else 1)
            for parent in self.parents[number]:
                total[parent] = min(total[parent] + part, 1e300)
                missing[parent] -= 1
                if not missing[parent]:
                    offer(parent)

        for enode, count in enumerate(missing):
            if not count:
                offer(enode)
        for number in fixed:
            announce(number)
        while queue:
            _, price, enode = heapq.heappop(queue)
            if self.owner[enode] not in prices:
                choice[self.owner[enode]] = enode
                prices[self.owner[enode]] = price
                announce(self.owner[enode])
        return prices

    def as_written(self) -> list[int]:
        """The graph as written, with the cheapest stand-in for each node that is forbidden."""
        choice = [-1] * len(self.members)

        def reluctance(enode: int) -> int:
            if self.enodes[enode] in self.egraph.unstable:
                return 2
            return self.written[self.owner[enode]] not in (None, enode)

        self.settle(choice, {}, None, reluctance)
        if any(choice[root] < 0 for root in self.egraph.roots):
            loaded = {number: node.origin for node, number in self.egraph.class_of.items()}
            stuck = [n for n, members in enumerate(self.egraph.classes) if choice[n] < 0]
            culprit = next((n for n in reversed(stuck) if not self.members[n]), stuck[0])
            raise UnextractableError(self.egraph.classes[culprit][0].signature, loaded.get(culprit))
        return choice

    def required(self) -> set[int]:
        """Classes that every choice needs: the roots, and what all forms of such a class read."""
        found, stack = set(self.egraph.roots), list(self.egraph.roots)
        while stack:
            forms = [set(self.children[enode]) for enode in self.members[stack.pop()]]
            common = set.intersection(*forms) - found
            found |= common
            stack += common
        return found

    def enodes_of(self, choice: Sequence[int]) -> list[ENode | None]:
        return [self.enodes[enode] if enode >= 0 else None for enode in choice]


class Selection:
    """An acyclic choice with its exact cost, kept by counting the references to each class."""

    def __init__(self, problem: Problem, choice: list[int]) -> None:
        self.problem = problem
        self.choice = choice
        self.references = [0] * len(choice)
        self.cost = self._count(problem.egraph.roots, 1)
        self.level = [0] * len(choice)  # never lower than a chosen child's

    def live(self) -> list[int]:
        return self.problem.egraph.needed(self.problem.enodes_of(self.choice))

    def _count(self, classes: Iterable[int], change: int) -> int:
        """Add or drop a reference to each class; gives the cost of what came or went with it."""
        references, choice, problem = self.references, self.choice, self.problem
        boundary = max(change, 0)
        cost, stack = 0, list(classes)
        while stack:
            number = stack.pop()
            references[number] += change
            if references[number] == boundary:
                cost += problem.cost[choice[number]]
                stack.extend(problem.children[choice[number]])
        return cost

    def _switch(self, number: int, enode: int) -> None:
        problem, old = self.problem, self.choice[number]
        # New references first, so that what both need is never released.
        self.cost += problem.cost[enode] + self._count(problem.children[enode], 1)
        self.cost -= problem.cost[old] + self._count(problem.children[old], -1)
        self.choice[number] = enode

    def _fits_below(self, number: int, enode: int) -> bool:
        """Whether the e-node needs nothing that needs this class; if so, levels are put right."""
        level, limit = self.level, self.level[number]
        seen: set[int] = set()
        stack = list(self.problem.children[enode])
        while stack:
            child = stack.pop()
            if child == number:
                return False
            if level[child] >= limit and child not in seen:
                seen.add(child)
                stack.extend(self.problem.children[self.choice[child]])
        for child in seen:
            level[child] = limit
        return True

    def _settle_unused(self, *, live_is_free: bool) -> tuple[list[int], set[int]]:
        """Choose afresh for the classes not in use. Gives those in use, and all that are usable."""
        problem, live = self.problem, self.live()
        prices: dict[int, float] = {}
        for position, number in enumerate(live):
            self.level[number] = position
            enode = self.choice[number]
            # What it would save to do without the class, if its users shared that equally.
            inherited = sum(prices[child] for child in problem.children[enode])
            saved = (problem.cost[enode] + inherited) / self.references[number]
            prices[number] = 0.0 if live_is_free else saved
        usable = problem.settle(self.choice, prices)
        for number in usable:
            if not self.references[number]:
                children = problem.children[self.choice[number]]
                self.level[number] = max([self.level[child] for child in children], default=0)
        return live, set(usable)

    def _switches(self, number: int, usable: set[int]) -> list[tuple[int, int]]:
        """The other e-nodes of a class, each after the change in cost that it would bring."""
        problem, current, before = self.problem, self.choice[number], self.cost
        options = []
        for enode in problem.members[number]:
            if enode != current and usable.issuperset(problem.children[enode]):
                self._switch(number, enode)
                options.append((self.cost - before, enode))
                self._switch(number, current)
        return sorted(options)

    def alternatives(self) -> dict[int, list[tuple[int, int]]]:
        """For each class in use, the switches that would leave no cycle."""
        live, usable = self._settle_unused(live_is_free=False)
        return {
            number: [s for s in self._switches(number, usable) if self._fits_below(number, s[1])]
            for number in live
        }

    def _best_switch(self, number: int, usable: set[int]) -> bool:
        for change, enode in self._switches(number, usable):
            if change < 0 and self._fits_below(number, enode):
                self._switch(number, enode)
                return True
        return False

    def _sweep(self, live: Sequence[int], usable: set[int]) -> bool:
        members = self.problem.members
        changed = False
        for number in reversed(live):
            if self.references[number] and len(members[number]) > 1:
                changed |= self._best_switch(number, usable)
        return changed

    def descend(self) -> Selection:
        """Switch single classes for as long as that helps."""
        idle = 0
        for round_number in range(_MOST_ROUNDS):
            changed = self._sweep(*self._settle_unused(live_is_free=round_number % 2 == 1))
            idle = 0 if changed else idle + 1
            if idle == 2:
                break
        return self

    def without(self, avoided: Collection[int]) -> Selection:
        """A selection that differs from this one only so as to do without some classes."""
        problem, references = self.problem, self.references
        affected = set(avoided)
        fixed = {}
        for number in self.live():
            if number in affected or not affected.isdisjoint(problem.children[self.choice[number]]):
                affected.add(number)
            else:
                fixed[number] = 0.0

        def reluctance(enode: int) -> int:
            owner = problem.owner[enode]
            return 2 if owner in avoided else int(owner in affected and enode != self.choice[owner])

        choice = list(self.choice)
        problem.settle(choice, fixed, [max(count, 1) for count in references], reluctance)
        return Selection(problem, choice)

    def expensive_classes(self) -> list[list[int]]:
        """Single classes, and groups that do one kind of work, by falling cost and sharing."""
        cost = {n: self.problem.cost[self.choice[n]] for n in self.live()}
        required = self.problem.required()
        expensive = [n for n in cost if cost[n] > _NOTICEABLE * self.cost and n not in required]
        kinds: dict[Node, list[int]] = {}
        for number in expensive:
            kinds.setdefault(self.problem.enodes[self.choice[number]].signature, []).append(number)
        groups = [[number] for number in expensive]
        groups += [group for group in kinds.values() if len(group) > 1]
        return sorted(groups, key=lambda g: -cost[g[0]] * min(self.references[g[0]] * len(g), 3))


def improve(problem: Problem, start: list[int]) -> Selection:
    """A selection that costs no more than `start`."""
    best = Selection(problem, list(start))
    if all(len(members) < 2 for members in problem.members):
        return best
    fresh = list(start)
    problem.settle(fresh, {}, [max(count, 1) for count in best.references])
    best = min(best.descend(), Selection(problem, fresh).descend(), key=lambda s: s.cost)
    tried: list[list[int]] = []
    waiting = best.expensive_classes()
    while waiting and len(tried) < max(_EVICTION_WORK // len(problem.enodes), _FEWEST_EVICTIONS):
        tried.append(group := waiting.pop(0))
        trial = best.without(group)
        if not all(trial.references[n] for n in group) and trial.descend().cost < best.cost:
            best = trial
            waiting = [group for group in best.expensive_classes() if group not in tried]
    return best


def extract_as_written(egraph: EGraph, allowed: Callable[[Node], bool]) -> list[Node]:
    """The roots as written, except that forbidden and removed nodes are replaced."""
    problem = Problem(egraph, lambda signature: 1 if allowed(signature) else math.inf)
    return egraph.build(problem.enodes_of(problem.as_written()))
