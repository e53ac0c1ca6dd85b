"""Rematerialisation: a loop records what its backward pass reads, and not its whole carries.

The part of a backward body that depends only on the forward loop is cut where that is cheapest.
What lies before the cut moves into the forward loop, and the values on it are recorded.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from gradsmith.rewrite.loops.checkpoint import is_too_long_to_keep
from gradsmith.rewrite.loops.dead_code import demand, needed_inputs
from gradsmith.rewrite.loops.loop_fusion import merge_twins
from gradsmith.rewrite.loops.parts import (
    ASSUMED_ITERATIONS,
    Branches,
    Input,
    Loop,
    absent,
    closed,
    depending_on,
    is_errstate,
)
from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import (
    all_nodes,
    bodies_of,
    substitute,
    topological_order,
    transform,
)
from gradsmith.symbolic.ir.leaves import parameter
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.tuples import get, pack, unpacked
from gradsmith.symbolic.ir.types import FLOAT, TapeType, TensorType, TupleType, Type
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.control import LOOPS, check, cond, split_operands
from gradsmith.symbolic.ops.elementwise import add
from gradsmith.symbolic.tracer.tensor import identity

_NANOSECONDS_AN_ELEMENT = 2  # to write, keep and read back
_LARGEST_CUT = 2000  # nodes; the cut takes quadratic time


def _elements(kind: Type) -> int:
    if isinstance(kind, TapeType):
        return ASSUMED_ITERATIONS * (
            _elements(kind.element) if kind.element else ASSUMED_ITERATIONS
        )
    return assumed_size(kind.shape)


class _Narrowing:
    """`cost(node)` is that of computing one node. A `holding` maps each parameter that the forward
    pass knows to the cost of having it in the backward pass.
    """

    def __init__(self, cost: Callable[[Node], float]) -> None:
        self.cost = cost
        self.overhead = 2 * math.ceil(
            cost(add.node(pattern_variable(0, FLOAT), pattern_variable(1, FLOAT)))
        )

    def storing(self, node: Node) -> float:
        if isinstance(node.type, TupleType):
            return math.inf
        return self.overhead + _NANOSECONDS_AN_ELEMENT * _elements(node.type)

    def cut(
        self,
        outputs: Sequence[Node],
        holding: Mapping[Node, float],
        can_store: Callable[[Node], bool],
    ) -> list[Node]:
        """The values, besides parameters, that the forward pass should compute and store."""
        order = topological_order(outputs)
        unknown = depending_on(order, [x for x in order if x.op is parameter and x not in holding])
        solves = [x for x in order if bodies_of(x) and x.op.cost == "kernel"]
        expensive = depending_on(order, [*solves, *[x for x, cost in holding.items() if cost]])
        # Inner loops and branches still list the wide operands that they no longer read.
        backward = [(node, results) for node, results in demand(outputs).items() if node in unknown]
        read = [*outputs, *[x for node, results in backward for x in needed_inputs(node, results)]]
        needed = [node for node in dict.fromkeys(read) if node not in unknown and node in expensive]
        if len(order) - len(unknown) > _LARGEST_CUT:
            return []

        def storing(node: Node) -> float:
            if node.op is parameter:
                return holding[node]
            return self.storing(node) if node in expensive and can_store(node) else math.inf

        def recomputing(node: Node) -> float:
            if node.op is parameter:
                return math.inf
            return math.ceil(self.cost(node)) if node in expensive and node.op is not check else 0

        stored = _cheapest_to_store(needed, storing, recomputing)
        sizes = definers_in(tuple(node.type for node in stored))
        return [node for node in dict.fromkeys([*sizes, *stored]) if node.op is not parameter]

    def split_branches(self, outputs: Sequence[Node], holding: Mapping[Node, float]) -> list[Node]:
        """Give a backward branch only the few elements that it reads of an expensive array."""
        known, expensive = set(holding), {node for node, cost in holding.items() if cost}

        def visit(node: Node) -> Node:
            node = unpacked(node)
            if node.op is not parameter and known.issuperset(node.inputs):
                known.add(node)
                if not expensive.isdisjoint(node.inputs):
                    expensive.add(node)
            elif (node.op is cond and node.operands[0] in known) or is_errstate(node):
                costs = {
                    x: self.storing(x) if x in expensive else 0 for x in node.operands if x in known
                }
                if any(cost > self.overhead + _NANOSECONDS_AN_ELEMENT for cost in costs.values()):
                    return self._split(node, costs)
            return node

        return transform(outputs, visit)

    def _split(self, node: Node, costs: Mapping[Node, float]) -> Node:
        backward, forward = Branches.of(node), Branches.of(node)
        holding = {inner: costs[outer] for outer, inner in backward.inputs if outer in costs}
        stored: dict[str, list[Node]] = {}
        for name, outputs in backward.outputs.items():
            backward.outputs[name] = split = self.split_branches(outputs, holding)
            stored[name] = self.cut(
                split, holding, lambda x: isinstance(x.type, TensorType) and not definers_in(x.type)
            )
        values = list(dict.fromkeys(x for nodes in stored.values() for x in nodes))
        if not values:
            return node
        forward.inputs = [pair for pair in forward.inputs if pair.outer in costs]
        forward.types = [value.type for value in values]
        for name, outputs in backward.outputs.items():
            # A value that one branch stores stands in for the same value in the other one too.
            used = set(topological_order(outputs, stop=values))
            forward.outputs[name] = [x if x in used else absent(x.type) for x in values]
        backward.inputs += map(Input, forward.results(), values)
        return pack.node(*backward.results())

    def narrow_loop(self, node: Node, source: Node, varying: Collection[Node]) -> Node:
        """The loop `node`, reading narrower tapes of the loop `source`."""
        backward, forward = Loop.of(node), Loop.of(source)
        inside = {pair.outer: pair.inner for pair in (*forward.tapes, *forward.invariants)}
        renaming = {backward.control.inner: forward.control.inner}
        holding: dict[Node, float] = {backward.control.inner: 0}
        for outer, inner in backward.tapes:
            if outer.op is get and outer.operands[0] is source:
                renaming[inner] = source.attrs.body.outputs[outer.attrs.item]
                holding[inner] = self.storing(inner)
            elif outer in inside:
                renaming[inner], holding[inner] = inside[outer], 0
        for outer, inner in backward.invariants:
            if outer in inside:
                renaming[inner] = inside[outer]
                holding[inner] = (
                    self.storing(inner) // ASSUMED_ITERATIONS if outer in varying else 0
                )
        outputs = self.split_branches(node.attrs.body.outputs, holding)
        stored = self.cut(outputs, holding, lambda x: not is_too_long_to_keep(x))
        if not stored:
            return node
        recorded = substitute(stored, renaming)
        for value in recorded:
            element: Any = value.type  # which may be an inner loop's tape
            forward.records.setdefault(value, TapeType(None if definers_in(element) else element))
        twin, first = forward.node(), 1 + len(forward.carries)
        items = {value: item for item, value in enumerate(forward.records, first)}
        backward.tapes += [
            Input(get.node(twin, item=items[value]), inner)
            for value, inner in zip(recorded, stored, strict=True)
        ]
        attrs = node.attrs.replace(body=closed(backward.inputs, outputs), tapes=len(backward.tapes))
        return node.op.node(*[pair.outer for pair in backward.inputs], **dict(attrs))

    def run(self, outputs: Sequence[Node], parameters: Collection[Node] = ()) -> list[Node]:
        """`parameters` are those that an enclosing loop would have to record on each iteration."""
        varying = set(parameters)

        def visit(node: Node) -> Node:
            node = unpacked(node)
            for name, body in bodies_of(node).items():
                changing = node.attrs.carries + node.attrs.tapes if node.op in LOOPS else 0
                pairs = enumerate(zip(node.operands, body.parameters, strict=False))
                inner = [p for i, (x, p) in pairs if 0 < i <= changing or x in varying]
                narrowed = body.with_outputs(self.run(body.outputs, inner))
                node = node.op.node(*node.operands, **dict(node.attrs.replace(**{name: narrowed})))
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
            return node

        outputs = transform(outputs, visit)
        # At higher orders a loop both reads and records tapes. It is narrowed after its readers,
        # since what they move into it repeats its body as it is now.
        for depth in range(max(_depths(outputs).values(), default=0), 0, -1):
            outputs = self._narrow_at(depth, merge_twins(outputs), parameters)
        return merge_twins(outputs)

    def _narrow_at(
        self, depth: int, outputs: Sequence[Node], parameters: Collection[Node]
    ) -> list[Node]:
        varying = set(parameters)
        bodies = {loop.attrs.body for loop, found in _depths(outputs).items() if found == depth}

        def visit(node: Node) -> Node:
            if node.op in LOOPS and node.attrs.body in bodies:
                for source in _sources(node):
                    node = self.narrow_loop(node, source, varying)
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
            return node

        return transform(outputs, visit)


def _sources(loop: Node) -> list[Node]:
    """The loops whose tapes this one reads."""
    _, _, tapes, _ = split_operands(loop.operands, loop.attrs.carries, loop.attrs.tapes)
    found = [tape.operands[0] for tape in tapes if tape.op is get]
    return [source for source in dict.fromkeys(found) if source.op in LOOPS]


def _depths(outputs: Sequence[Node]) -> dict[Node, int]:
    """For each loop, the longest chain of tapes that leads to it."""
    depths: dict[Node, int] = {}
    for node in topological_order(outputs):
        if node.op in LOOPS:
            depths[node] = max([1 + depths[source] for source in _sources(node)], default=0)
    return depths


def narrow_tapes(outputs: Sequence[Node], cost: Callable[[Node], float]) -> list[Node]:
    """`outputs` with narrower tapes. The wide ones are left, unread, for pruning."""
    return _Narrowing(cost).run(outputs)


def _is_tape_of_arrays(node: Node) -> bool:
    return isinstance(node.type, TapeType) and getattr(node.type.element, "shape", ()) != ()


def with_label_apart(node: Node) -> Node:
    """The results of a rebuilt loop are new nodes, so their labels need nodes of their own."""
    if node.op is not get or not node.label:
        return node
    named = identity.node(get.node(*node.operands, item=node.attrs.item))
    return make_node(identity, named.operands, named.attrs, named.type, node.label)


def narrow_tapes_to_differentiate(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with tapes as small as can be, whatever must then be computed again.

    The cotangent of a tape is as wide as the tape, and lowering could not narrow it.
    """
    if not any(map(_is_tape_of_arrays, all_nodes(outputs))):
        return list(outputs)
    return _Narrowing(lambda _: 0).run(merge_twins(transform(outputs, with_label_apart)))


# ---- the minimum cut


Vertex = str | Node | tuple[Node]


def _cheapest_to_store(
    needed: Sequence[Node], storing: Callable[[Node], float], recomputing: Callable[[Node], float]
) -> list[Node]:
    """The nodes to store so that `needed` can be had at the least cost of both kinds."""
    order = topological_order(needed)
    spare: dict[Vertex, dict[Vertex, float]] = defaultdict(lambda: defaultdict(float))
    for node in needed:
        spare["source"][node] = math.inf
    for node in order:  # `node` is "it is needed" and `(node,)` is "it is computed again"
        spare[node][(node,)] = storing(node)
        spare[(node,)]["sink"] = recomputing(node)
        for source in node.inputs:
            spare[(node,)][source] = math.inf
    while "sink" in (came_from := _reachable(spare)):
        path = []
        at: Vertex = "sink"
        while at != "source":
            path.append((came_from[at], at))
            at = came_from[at]
        flow = min(spare[a][b] for a, b in path)
        for a, b in path:
            spare[a][b] -= flow
            spare[b][a] += flow
    stored = {node for node in order if node in came_from and (node,) not in came_from}
    return [node for node in topological_order(needed, stop=stored) if node in stored]


def _reachable(spare: dict[Vertex, dict[Vertex, float]]) -> dict[Vertex, Vertex]:
    came_from: dict[Vertex, Vertex] = {"source": "source"}
    queue: deque[Vertex] = deque(["source"])
    while queue and "sink" not in came_from:
        at = queue.popleft()
        for target, capacity in spare[at].items():
            if capacity > 0 and target not in came_from:
                came_from[target] = at
                queue.append(target)
    return came_from
