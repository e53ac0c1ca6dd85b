"""Finding an input that reaches a result only by steering a search, as in bisection.

A comparison passes no derivative on. That is right for piecewise code, where it picks a piece once.
In a search its outcome feeds back into the same comparison, again and again, and the result
approaches a smooth function of the input although its derivative stays zero.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TensorType, carries_gradient
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.paths import Comparison

_SEARCH = 3  # rounds of feedback through one line's comparison that make a search
_ROUNDS, _NARROWING = 8, 1e-2  # of the margins of followed tests that make a search
_STEPS = ("sign", "heaviside")  # comparisons whose results are floats
_MAGNITUDES = ("absolute", "square", "sqrt", "norm_root")
_KEEP_MAGNITUDE = ("max", "sum", "mean", "divide", "maximum", "reshape", "cast")


class Part(NamedTuple):
    """An input, or one element of it."""

    source: Node
    element: tuple[int, ...] | None = None


class Flow(NamedTuple):
    """How the inputs reach a value. A set of parts is an int, with a bit for each."""

    direct: int = 0  # with a derivative
    # For a line that compares and a number of rounds, the parts that went through that many.
    compared: frozenset[tuple[Location | None, int, int]] = frozenset()
    source: Node | None = None  # the input that the value is

    def searching(self) -> int:
        return _union(parts for _, rounds, parts in self.compared if rounds == _SEARCH)

    def is_only_steered(self) -> bool:
        return bool(self.searching()) and not self.direct

    def without(self, lines: Container[Location | None]) -> Flow:
        return self._replace(compared=frozenset(x for x in self.compared if x[0] not in lines))


_NONE = Flow()


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(int.__or__, sets, 0)


def _searching_lines(flows: Iterable[Flow]) -> set[Location | None]:
    return {line for flow in flows for line, rounds, _ in flow.compared if rounds == _SEARCH}


def _merged(flows: Iterable[Flow]) -> Flow:
    direct, compared = 0, set()
    for flow in flows:
        direct |= flow.direct
        if flow.compared:
            compared.add(flow.compared)
    if len(compared) < 2:
        return Flow(direct, compared.pop() if compared else frozenset())
    found: dict[tuple[Location | None, int], int] = {}
    for line, rounds, parts in frozenset().union(*compared):
        found[line, rounds] = found.get((line, rounds), 0) | parts
    return Flow(direct, frozenset((*key, parts) for key, parts in found.items()))


class Influence:
    """How `sources` reach the nodes of a graph."""

    def __init__(self, sources: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._bits: dict[Part, int] = {}
        self._bodies: dict[tuple[Body, tuple[Flow, ...]], list[Flow]] = {}
        # Bodies are shared between functions, so only a loop itself knows its line.
        self._loops: dict[Location | None, Location | None] = {}
        given = {x: Flow(self._bit(Part(x)), source=x) for x in sources}
        self._flows = dict(zip(outputs, self._walk(outputs, given), strict=True))

    def differentiable_in(self, outputs: Iterable[Node]) -> set[Node]:
        """The sources for which these outputs have a derivative."""
        return {part.source for part in self._parts(_union(self._flows[x].direct for x in outputs))}

    def searches(self, output: Node, also: Iterable[Node]) -> dict[Part, Location | None]:
        """The parts that only steer a search for `output`, and have no derivative in `also`."""
        outputs = [output, *also]
        return {
            part: self._loops.get(line, line)
            for line, rounds, parts in sorted(self._flows[output].compared, key=str)
            if rounds == _SEARCH
            for part in self._without_derivative(parts, outputs)
        }

    def only_in(self, values: Iterable[Node], outputs: Iterable[Node]) -> list[Part]:
        """The parts that have a derivative in `values`, and none in `outputs`."""
        return self._without_derivative(_union(self._flows[x].direct for x in values), outputs)

    def _without_derivative(self, parts: int, outputs: Iterable[Node]) -> list[Part]:
        direct = self._parts(_union(self._flows[x].direct for x in outputs))
        whole = {part.source for part in direct if part.element is None}
        touched = {part.source for part in direct}
        return [
            part
            for part in self._parts(parts)
            if part not in direct and part.source not in (whole if part.element else touched)
        ]

    def _bit(self, part: Part) -> int:
        return self._bits.setdefault(part, 1 << len(self._bits))

    def _parts(self, bits: int) -> list[Part]:
        return [part for part, bit in self._bits.items() if bit & bits]

    def _walk(self, outputs: Sequence[Node], given: Mapping[Node, Flow]) -> list[Flow]:
        flows = dict(given)
        results: dict[Node, list[Flow]] = {}
        for node in topological_order(outputs):
            if node in flows:
                continue
            operands = [flows[operand] for operand in node.operands]
            if node.op is get and node.operands[0] in results:
                flows[node] = results[node.operands[0]][node.attrs.item]
            elif node.op in (cond, region, *LOOPS):
                results[node], flows[node] = self._through_bodies(node, operands), _NONE
            else:
                flows[node] = self._through_op(node, operands)
        return [flows[output] for output in outputs]

    def _through_op(self, node: Node, operands: Sequence[Flow]) -> Flow:
        if node.op is stop_gradient:
            return _NONE
        if node.op is index and operands[0].source and all(type(i) is int for i in node.attrs.key):
            return Flow(self._bit(Part(operands[0].source, node.attrs.key)))
        if node.op.name == "copysign":
            return _merged([operands[0], self._compared(node, operands[1:])])
        if carries_gradient(node.type) and node.op.name not in _STEPS:
            return _merged(operands)
        return self._compared(node, operands)

    def _compared(self, node: Node, operands: Sequence[Flow]) -> Flow:
        flow = _merged(operands)
        if not flow.direct:
            return flow
        compared = flow.direct
        if len(operands) == 2:  # a tolerance only says when to stop
            for side, other in ((0, 1), (1, 0)):
                if _is_magnitude(node.operands[side]) and operands[side].direct:
                    compared &= operands[side].direct | ~operands[other].direct
        again = [
            (line, rounds + 1, parts & compared)
            for line, rounds, parts in flow.compared
            if line == node.origin and rounds < _SEARCH and parts & compared
        ]
        new = Flow(0, frozenset([(node.origin, 1, compared), *again]))
        return _merged([flow._replace(direct=0), new])

    def _through_body(self, body: Body, operands: Sequence[Flow]) -> list[Flow]:
        key = body, tuple(operands)
        if key not in self._bodies:
            given = dict(zip(body.parameters, operands, strict=True))
            self._bodies[key] = self._walk(body.outputs, given)
        return self._bodies[key]

    def _through_bodies(self, node: Node, operands: Sequence[Flow]) -> list[Flow]:
        if node.op in LOOPS:
            return self._through_loop(node, operands)
        arms = [self._through_body(body, operands) for body in bodies_of(node).values()]
        steering = operands[:1] if node.op is cond else []
        return [_merged([*flows, *steering]) for flows in zip(*arms, strict=True)]

    def _through_loop(self, node: Node, operands: Sequence[Flow]) -> list[Flow]:
        carried = range(1, 1 + node.attrs.carries)
        results = self._at_fixed_point(node, operands)
        if not any(results[i].searching() for i in carried):
            return results
        # A bracket forgets where it started, so a derivative through its first ends is as wrong.
        # Its ends are chosen within an iteration, and not only by when the loop stops.
        started = [_NONE if i in carried else flow for i, flow in enumerate(operands)]
        alone = self._at_fixed_point(node, started, with_stop=False)
        floats = [i for i in carried if _is_float(node.operands[i])]
        ends = [i for i in floats if alone[i].is_only_steered()]
        for i in ends if len(ends) > 1 else ():
            results[i] = results[i]._replace(direct=results[i].direct & ~alone[i].searching())
        lines = _searching_lines(results) - _searching_lines(operands)
        own = {line for line in lines if self._loops.get(line, node.origin) == node.origin}
        # A search moves floats that have no derivative. If all have one, the loop converges by
        # itself, and its comparisons only say when to stop or which piece to take.
        if not (ends or any(results[i].is_only_steered() for i in floats)):
            return [flow.without(own) for flow in results]
        self._loops.update(dict.fromkeys(own, node.origin))
        return results

    def _at_fixed_point(
        self, node: Node, operands: Sequence[Flow], *, with_stop: bool = True
    ) -> list[Flow]:
        end = 1 + node.attrs.carries
        carries = [_merged([flow]) for flow in operands[1:end]]
        while True:
            go, *outputs = self._through_body(node.attrs.body, [_NONE, *carries, *operands[end:]])
            steering = _merged([operands[0], go]) if with_stop else _NONE
            wider = [_merged([*pair, steering]) for pair in zip(carries, outputs, strict=False)]
            if wider == carries:
                return [steering, *carries, *outputs[len(carries) :]]
            carries = wider


def closing_in(comparisons: Iterable[Comparison]) -> dict[Location | None, list[Node]]:
    """The lines whose followed tests go both ways as their sides meet, and those sides.

    A followed test picks constants, so the graph does not show that its outcome feeds back.
    """
    lines: dict[Location | None, list[Comparison]] = {}
    for comparison in comparisons:
        lines.setdefault(comparison.location, []).append(comparison)
    return {
        line: [side for test in tests for side in test.sides]
        for line, tests in lines.items()
        if _closes_in(tests)
    }


def _closes_in(tests: Sequence[Comparison]) -> bool:
    margins = [test.margin for test in tests]
    if len({*margins}) < _ROUNDS or not max(margins[-_SEARCH:]) < _NARROWING * max(margins):
        return False
    return sum(a.outcome != b.outcome for a, b in itertools.pairwise(tests)) >= _SEARCH


def _is_float(node: Node) -> bool:
    return isinstance(node.type, TensorType) and carries_gradient(node.type)


def _is_magnitude(node: Node) -> bool:
    """Whether this is the size of something, such as an error."""
    while node.op.name in _KEEP_MAGNITUDE:
        node = node.operands[0]
    return node.op.name in _MAGNITUDES
