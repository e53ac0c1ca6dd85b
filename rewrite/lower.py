"""Lowering: from a differentiated graph to the cheapest one of ops that a back end can run."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.decompose import decompositions_of, no_decomposition
from gradsmith.rewrite.egraph.contents import EGraph
from gradsmith.rewrite.egraph.exact_extraction import solve_exactly
from gradsmith.rewrite.egraph.extraction import (
    Cost,
    Problem,
    Selection,
    UnextractableError,
    improve,
)
from gradsmith.rewrite.egraph.saturation import left_sides, saturate
from gradsmith.rewrite.folding import erase
from gradsmith.rewrite.loops.parts import assumed_iterations
from gradsmith.rewrite.passes.pass_list import Phase, run_passes, shrink
from gradsmith.rewrite.patterns import op_signature, pattern_nodes
from gradsmith.rewrite.rule import Rule, identities
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.rewrite.stabilise.stable_forms import stabilise
from gradsmith.symbolic.ir.graph import bodies_of, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op, OpDecomposition
from gradsmith.symbolic.ir.tuples import get, pack


def is_composite(op: Op) -> bool:
    return op.kernel is None and bool(op.decompositions)


class GraphCosts:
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
        return self.for_extraction(signature) + assumed_iterations(node) * max(inside, default=0)

    def of_graph(self, outputs: Sequence[Node]) -> float:
        return sum(map(self.of_node, topological_order(outputs)))


class Lowering:
    """One graph on its way to a back end, under the options of the open session.

    Call `stabilise`, `saturate` and `extract`, in that order; `outputs` is then the result.
    """

    def __init__(self, given: Sequence[Node], cost: Cost, *, keep_egraphs: bool = False) -> None:
        self.given = list(given)
        self.outputs = list(given)
        self.cost_before = 0.0  # modelled nanoseconds as written, with composites decomposed
        self.cost = 0.0
        self.selections: list[Selection] = []  # what was extracted from each e-graph, if kept
        self._keep_egraphs = keep_egraphs
        self._session = current_session()
        self._costs = GraphCosts(cost)
        self._rules = [rule for rule in self._session.rules if rule.kind == "algebra"]
        if self._session.optimises:
            self._rules += identities("algebra")
        # Whether a solver proved each graph and body the cheapest in its e-graph.
        self.optimal = self._session.optimize == "optimal"

    def stabilise(self) -> None:
        """Apply the stability rules, with the passes that precede and follow them."""
        with self._session.stage("lower"):
            self._run_passes(Phase.BEFORE_STABILISING)
            self.outputs = stabilise(self.outputs)
            self.outputs = shrink(self.outputs)
            self._run_passes(Phase.AFTER_STABILISING)
            self.cost_before = self._costs.of_graph(self.outputs)

    def saturate(self) -> EGraph | None:
        """The e-graph of all decompositions and identities; None if no rule could apply."""
        with self._session.stage("lower"):
            self._run_passes(Phase.BEFORE_SATURATION)
            return self._saturated(self.outputs)

    def extract(self, egraph: EGraph | None) -> None:
        """Take the cheapest graph. Each body in it is saturated and extracted in its turn."""
        with self._session.stage("lower"):
            self.outputs = self._cheapest(self.outputs, egraph)
            self._run_passes(Phase.AFTER_EXTRACTION)
            self.cost = self._costs.of_graph(self.outputs)

    def _run_passes(self, phase: Phase) -> None:
        self.outputs = run_passes(phase, self.outputs, self._costs.of_node)

    def _decompositions(self, op: Op) -> Sequence[OpDecomposition]:
        """An op that has a kernel keeps it, if the arithmetic must stay as written."""
        return op.decompositions if self._session.optimises or op.kernel is None else ()

    def _expansions(self, signature: Node) -> list[tuple[Rule, Node]]:
        found = decompositions_of(signature, self._decompositions(signature.op))
        return [(rule, erase([right])[0]) for rule, right in found]

    def _saturated(self, outputs: Sequence[Node]) -> EGraph | None:
        nodes = topological_order(outputs)
        if not any(self._decompositions(x.op) or (self._rules and x.operands) for x in nodes):
            return None
        with self._session.stage("saturate"):
            return saturate("lower", outputs, self._expansions, left_sides(self._rules))

    def _cheapest(self, outputs: Sequence[Node], egraph: EGraph | None) -> list[Node]:
        if egraph is not None:
            with self._session.stage("extract"):
                outputs = self._extracted(egraph)
        return in_bodies(outputs, self._cheapest_body)

    def _cheapest_body(self, outputs: Sequence[Node]) -> list[Node]:
        return self._cheapest(outputs, self._saturated(outputs))

    def _extracted(self, egraph: EGraph) -> list[Node]:
        problem = Problem(egraph, self._costs.for_extraction)
        try:
            best = improve(problem, problem.as_written())
        except UnextractableError as error:
            raise no_decomposition(error) from None
        if self._session.optimize == "optimal":
            best, proved = solve_exactly(problem, best)
            self.optimal &= proved
        if self._keep_egraphs:
            self.selections.append(best)
        return egraph.build(problem.enodes_of(best.choice))


def lower(given: Sequence[Node], cost: Cost, *, keep_egraphs: bool = False) -> Lowering:
    """All of lowering at once."""
    with current_session():
        lowering = Lowering(given, cost, keep_egraphs=keep_egraphs)
        lowering.stabilise()
        lowering.extract(lowering.saturate())
        return lowering
