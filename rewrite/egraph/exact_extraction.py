"""Exact extraction, as an integer program that HiGHS solves under a deterministic limit."""

from __future__ import annotations

from gradsmith.rewrite.egraph.extraction import Problem, Selection
from gradsmith.rewrite.egraph.helper import HELPER

_MOST_ENODES = 5000
_MOST_BRANCHES = 2000  # nodes of HiGHS's search tree
_MOST_CYCLES = 20  # rounds of forbidding the cycles that a solution had


def solve_exactly(problem: Problem, known: Selection) -> tuple[Selection, bool]:
    """The cheapest selection and True; or `known` and False, if a limit is reached first.

    Cycles are forbidden only as solutions show them, which keeps the program small. An acyclic
    optimum of the program with fewer constraints is the optimum of the whole one.
    """
    count = len(problem.enodes)
    if count > _MOST_ENODES:
        return known, False
    rows: list[tuple[list[tuple[int, int]], int]] = []  # sum of weight * chosen >= bound

    def any_of(number: int) -> list[tuple[int, int]]:
        return [(enode, 1) for enode in problem.members[number]]

    rows += [(any_of(root), 1) for root in dict.fromkeys(problem.egraph.roots)]
    readers: dict[tuple[int, int], list[int]] = {}
    for enode, children in enumerate(problem.children):
        for child in children:
            readers.setdefault((problem.owner[enode], child), []).append(enode)
    # One row for all of a class's e-nodes that read a child is tighter than one for each.
    rows += [(any_of(child) + [(e, -1) for e in group], 0) for (_, child), group in readers.items()]

    def require_a_way_out(classes: set[int]) -> None:
        """If any of the classes is used, one of them must be computed without the others."""
        enodes = [enode for number in sorted(classes) for enode in problem.members[number]]
        exits = [(enode, 1) for enode in enodes if classes.isdisjoint(problem.children[enode])]
        rows.extend((exits + [(e, -1) for e in problem.members[n]], 0) for n in sorted(classes))

    kinds = [members[0].signature.type if members else None for members in problem.egraph.classes]
    # Most cycles run through multiples of one value, which have one type.
    for edges in (list(readers), [(a, b) for a, b in readers if kinds[a] == kinds[b]]):
        for classes in _strong_components(edges, len(problem.members)):
            require_a_way_out(classes)
    for _ in range(_MOST_CYCLES):
        entries = [(row, *entry) for row, (terms, _) in enumerate(rows) for entry in terms]
        bounds = [bound for _, bound in rows]
        status, values = HELPER.call("solve", problem.cost, entries, bounds, _MOST_BRANCHES)
        if status != 0:
            break
        choice = [-1] * len(problem.members)
        for enode, value in enumerate(values):
            if value > 0.5:
                choice[problem.owner[enode]] = enode
        cycles = _cycles(problem, choice)
        if not cycles:
            return min(known, Selection(problem, choice), key=lambda s: s.cost), True
        for cycle in cycles:
            require_a_way_out(set(cycle))
    return known, False


def _strong_components(edges: list[tuple[int, int]], count: int) -> list[set[int]]:
    """The strongly connected sets of two or more classes."""
    from scipy import sparse

    sources, targets = ([edge[end] for edge in edges] for end in (0, 1))
    matrix = sparse.csr_array(([1] * len(edges), (sources, targets)), shape=(count, count))
    groups: dict[int, set[int]] = {}
    _, labels = sparse.csgraph.connected_components(matrix, connection="strong")
    for number, label in enumerate(labels):
        groups.setdefault(label, set()).add(number)
    return [group for group in groups.values() if len(group) > 1]


def _cycles(problem: Problem, choice: list[int]) -> list[list[int]]:
    """Cycles of classes among those that the roots need."""
    cycles = []
    finished: set[int] = set()
    path: dict[int, None] = {}
    stack = [iter(problem.egraph.roots)]
    while stack:
        for child in stack[-1]:
            if child in path:
                cycles.append(list(path)[list(path).index(child) :])
            elif child not in finished:
                path[child] = None
                stack.append(iter(problem.children[choice[child]]))
                break
        else:
            stack.pop()
            if path:
                finished.add(path.popitem()[0])
    return cycles
