"""Lowering: from a differentiated graph to the cheapest one of ops that a back end can run."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.egraph.exact_extraction import solve_exactly
from gradsmith.rewrite.egraph.extraction import (
    Cost,
    Problem,
    Selection,
    UnextractableError,
    improve,
)
from gradsmith.rewrite.egraph.saturation import patterns_of, saturate
from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.loops.code_motion import hoist
from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.in_place_sums import add_in_place
from gradsmith.rewrite.loops.loop_fusion import merge_twins
from gradsmith.rewrite.loops.outer_products import multiply_after_loops
from gradsmith.rewrite.loops.tapes import narrow_tapes
from gradsmith.rewrite.rule import Identity, Rule, op_signature, pattern_nodes
from gradsmith.rewrite.session import current_session
from gradsmith.rewrite.stages import (
    decompose_where,
    decompositions_of,
    identities,
    in_bodies,
    no_decomposition,
    stabilise,
)
from gradsmith.symbolic.ir.graph import bodies_of, rebuild, topological_order, transform
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ops.control import LOOPS, custom_vjp, scan
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.tensor import get, identity

_ASSUMED_ITERATIONS = 10  # for the cost of a loop whose iterations are not known


@dataclasses.dataclass
class Lowering:
    given: list[Node]
    outputs: list[Node]
    cost: float  # modelled nanoseconds
    cost_before: float  # as written, with composites decomposed
    optimal: bool  # a solver proved each graph and body the cheapest in its e-graph
    selections: list[Selection]  # what was extracted from each e-graph, if that was asked for


def is_composite(op: Op) -> bool:
    return op.kernel is None and bool(op.decompositions)


def decompose(
    outputs: Sequence[Node], only: Collection[str] | None = None, keep: Collection[str] = ()
) -> list[Node]:
    """`outputs` with composites replaced by primitives, in bodies too."""

    def chosen(op: Op) -> bool:
        return op.kernel is None and op.name not in keep and (only is None or op.name in only)

    def run(nodes: Sequence[Node]) -> list[Node]:
        return in_bodies(decompose_where(nodes, chosen), run)

    with current_session():
        return run(outputs)


def erase(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` without all that only matters to derivatives."""
    outputs = in_bodies(outputs, erase)
    moved: dict[Node, Node] = {}
    for node in topological_order(outputs):
        plain = rebuild(node, moved, label=0)
        if plain.op in (identity, stop_gradient):
            plain = plain.operands[0]
        elif plain.op is custom_vjp:
            plain = pack.node(*plain.attrs.body.inline(plain.operands))
        moved[node] = fold(plain)
    return [moved[node] for node in outputs]


def _all_decompositions(node: Node) -> list[tuple[Rule, Node]]:
    found = decompositions_of(node, node.op.decompositions)
    return [(rule, erase([right])[0]) for rule, right in found]


class _Costs:
    """A back end's cost model, extended to composites, bodies and whole graphs."""

    def __init__(self, cost: Cost) -> None:
        self._of_signature = functools.cache(cost)

    def for_extraction(self, signature: Node) -> float:
        if is_composite(signature.op):
            return math.inf
        return 0 if signature.op in (get, pack) else self._of_signature(signature)

    def of_node(self, node: Node) -> float:
        if node.is_constant:
            return 0
        signature = op_signature(node)
        if is_composite(node.op):
            expansions = decompositions_of(signature, node.op.decompositions)
            return min((sum(map(self.of_node, pattern_nodes(x))) for _, x in expansions), default=0)
        inside = [self.of_graph(body.outputs) for body in bodies_of(node).values()]
        iterations = 1
        if node.op in LOOPS:
            count = fill_value(node.operands[0]) if node.op is scan else None
            iterations = _ASSUMED_ITERATIONS if count is None else max(int(count), 0)
        return self.for_extraction(signature) + iterations * max(inside, default=0)

    def of_graph(self, outputs: Sequence[Node]) -> float:
        return sum(map(self.of_node, topological_order(outputs)))


class _Optimiser:
    def __init__(self, costs: _Costs, keep_egraphs: bool) -> None:
        self.selections: list[Selection] = []
        self.keep_egraphs = keep_egraphs
        self.session = current_session()
        self.costs = costs
        self.optimal = self.session.optimize == "optimal"
        self.rules: list[Identity] = list(self.session.rules)
        if self.session.optimize != "none":
            self.rules += identities("algebra")

    def run(self, outputs: Sequence[Node]) -> list[Node]:
        nodes = topological_order(outputs)
        if any(node.op.decompositions or (self.rules and node.operands) for node in nodes):
            outputs = self._cheapest(outputs)
        return in_bodies(outputs, self.run)

    def _cheapest(self, outputs: Sequence[Node]) -> list[Node]:
        with self.session.stage("saturate"):
            egraph = saturate("lower", outputs, _all_decompositions, patterns_of(self.rules))
        with self.session.stage("extract"):
            problem = Problem(egraph, self.costs.for_extraction)
            try:
                best = improve(problem, problem.as_written())
            except UnextractableError as error:
                raise no_decomposition(error) from None
            if self.session.optimize == "optimal":
                best, proved = solve_exactly(problem, best)
                self.optimal &= proved
            self.selections += [best] * self.keep_egraphs
            return egraph.build(problem.enodes_of(best.choice))


def lower(given: Sequence[Node], cost: Cost, *, keep_egraphs: bool = False) -> Lowering:
    """The graph to generate code from, under the session's options."""
    with current_session() as session, session.stage("lower"):
        costs, optimising = _Costs(cost), session.optimize != "none"
        outputs = erase(given)
        has_bodies = any(map(bodies_of, topological_order(outputs)))
        if optimising:
            with session.stage("stabilise"):
                outputs = stabilise(outputs)
        if has_bodies:
            outputs = prune(narrow_tapes(merge_twins(outputs), costs.of_node))
        outputs = add_in_place(outputs)
        before = costs.of_graph(outputs)
        if has_bodies and optimising:
            outputs = prune(multiply_after_loops(hoist(outputs)))
        optimiser = _Optimiser(costs, keep_egraphs)
        outputs = optimiser.run(outputs)
        outputs = prune(outputs) if has_bodies else transform(outputs, fold)
        after = costs.of_graph(outputs)
        return Lowering([*given], outputs, after, before, optimiser.optimal, optimiser.selections)
