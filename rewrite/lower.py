"""Lowering: from a differentiated graph to the cheapest one of ops that a back end can run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence

import gradsmith.rewrite.rules  # noqa: F401  (declares the built-in rules)
from gradsmith.rewrite.engine import saturate
from gradsmith.rewrite.extract import Cost, Problem, Selection, UnextractableError, improve
from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.rule import Identity, on_holes
from gradsmith.rewrite.session import current_session
from gradsmith.rewrite.stages import (
    decompose_where,
    decompositions_of,
    identities,
    in_bodies,
    no_decomposition,
    stabilise,
)
from gradsmith.rewrite.tuples import pack
from gradsmith.symbolic.graph import bodies_of, rebuild, topological_order
from gradsmith.symbolic.node import Node, Op
from gradsmith.symbolic.ops.control import cond, custom_vjp, scan, while_loop
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tensor import get, identity

_ASSUMED_TRIPS = 10  # for the cost of a loop whose trips are not known


@dataclasses.dataclass
class Lowering:
    outputs: list[Node]
    cost: float  # modelled nanoseconds
    cost_before: float  # as written, with composites decomposed
    optimal: bool  # a solver proved each graph and body the cheapest in its e-graph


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


def graph_cost(outputs: Sequence[Node], cost: Cost) -> float:
    """The modelled cost of a lowered graph, bodies included."""
    total = 0.0
    for node in topological_order(outputs):
        inside = [graph_cost(body.outputs, cost) for body in bodies_of(node).values()]
        trips = 1
        if node.op in (scan, while_loop):
            is_counted = node.op is scan and node.operands[0].op.name == "constant"
            trips = (
                max(int(node.operands[0].attrs.value.array), 0) if is_counted else _ASSUMED_TRIPS
            )
        total += cost(on_holes(node)) + trips * (max if node.op is cond else sum)(inside)
    return total


class _Optimiser:
    def __init__(self, cost: Cost) -> None:
        self.session = current_session()
        self.backend_cost = cost
        self.optimal = self.session.optimize == "optimal"
        self.saved = 0.0
        self.rules: list[Identity] = list(self.session.rules)
        if self.session.optimize != "none":
            self.rules += identities("algebra")

    def cost(self, signature: Node) -> float:
        if is_composite(signature.op):
            return math.inf
        if signature.op in (get, pack):
            return 0
        return self.session.remember((self, signature), lambda: self.backend_cost(signature))

    def run(self, outputs: Sequence[Node]) -> list[Node]:
        nodes = topological_order(outputs)
        if not any(node.op.decompositions or (self.rules and node.operands) for node in nodes):
            return in_bodies(outputs, self.run)
        with self.session.stage("saturate"):
            egraph = saturate(
                "lower", outputs, lambda x: decompositions_of(x, x.op.decompositions), self.rules
            )
        with self.session.stage("extract"):
            problem = Problem(egraph, self.cost)
            try:
                start = problem.as_written()
            except UnextractableError as error:
                raise no_decomposition(error) from None
            best = improve(problem, start)
            self.saved += Selection(problem, start).cost - best.cost
            outputs = egraph.build(problem.enodes_of(best.choice))
        return in_bodies(outputs, self.run)


def lower(outputs: Sequence[Node], cost: Cost) -> Lowering:
    """The graph to generate code from, under the session's options."""
    with current_session() as session, session.stage("lower"):
        outputs = erase(outputs)
        if session.optimize != "none" and not session.stabilised:
            with session.stage("stabilise"):
                outputs = stabilise(outputs)
        optimiser = _Optimiser(cost)
        outputs = erase(optimiser.run(outputs))
        after = graph_cost(outputs, optimiser.cost)
        return Lowering(outputs, after, after + optimiser.saved, False)
