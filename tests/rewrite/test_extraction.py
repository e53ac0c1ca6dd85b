"""The extractors, on random e-graphs, against trying every choice."""

import collections
import itertools
import math
import random

import pytest

from gradsmith.rewrite.egraph.contents import EGraph, ENode
from gradsmith.rewrite.egraph.exact_extraction import solve_exactly
from gradsmith.rewrite.egraph.extraction import Problem, Selection, improve

Signature = collections.namedtuple("Signature", "cost serial type", defaults=[None])


def random_problem(seed, size):
    """Alternatives may point anywhere, so cycles occur."""
    rng = random.Random(seed)
    serials = itertools.count()

    def enode(candidates):
        children = rng.sample(candidates, min(len(candidates), rng.randint(1, 2)))
        return ENode(Signature(rng.choice([1, 2, 5, 20, 100]), next(serials)), tuple(children))

    written = [enode(range(number)) for number in range(size)]
    classes = [
        [first, *[enode(range(size)) for _ in range(rng.randint(0, 2))]] for first in written
    ]
    return Problem(EGraph(classes, written, [size - 1, size - 2], {}), lambda x: x.cost)


def joint_cost(egraph, choice):
    """Each needed class once; infinite if the choice has a cycle."""
    paid = {}

    def visit(number, path):
        if number in path:
            return False
        paid[number] = choice[number].signature.cost
        return all(visit(child, path | {number}) for child in choice[number].children)

    return sum(paid.values()) if all(visit(root, set()) for root in egraph.roots) else math.inf


@pytest.mark.parametrize("seed", range(40))
def test_the_solver_finds_the_cheapest_acyclic_choice(seed):
    problem = random_problem(seed, size=8)
    egraph = problem.egraph
    least = min(joint_cost(egraph, choice) for choice in itertools.product(*egraph.classes))
    best, proved = solve_exactly(problem, Selection(problem, problem.as_written()))
    assert proved
    assert best.cost == joint_cost(egraph, problem.enodes_of(best.choice)) == least


@pytest.mark.parametrize("seed", range(60))
def test_the_fast_extractor_is_acyclic_counts_exactly_and_never_loses(seed):
    problem = random_problem(seed, size=18)
    best = improve(problem, problem.as_written())
    assert best.cost == joint_cost(problem.egraph, problem.enodes_of(best.choice))
    assert best.cost <= joint_cost(problem.egraph, problem.egraph.written)


def test_a_shared_class_is_dropped_although_no_single_switch_gains():
    def enode(cost, *children):
        return ENode((cost, children), children)

    classes = [
        [enode(0)],
        [enode(100, 0)],
        [enode(1, 1), enode(30, 0)],
        [enode(2, 1), enode(60, 0)],
    ]
    egraph = EGraph(classes, [members[0] for members in classes], [2, 3], {})
    problem = Problem(egraph, lambda pair: pair[0])
    assert improve(problem, problem.as_written()).cost == 90
