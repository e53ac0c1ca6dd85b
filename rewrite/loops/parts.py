"""Branches and loops taken apart, so that a pass can change a part and put them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gradsmith.symbolic.ir.graph import Body, bodies_of, rebuild, substitute
from gradsmith.symbolic.ir.leaves import constant, fill_value, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import get, pack, results_of, unpacked
from gradsmith.symbolic.ir.types import INT, Type
from gradsmith.symbolic.ops.control import LOOPS, region, scan, split_operands

ASSUMED_ITERATIONS = 10  # of a loop whose count is not known


class Input(NamedTuple):
    """An operand, and the node that stands for it inside. That may be any node of the body."""

    outer: Node
    inner: Node


class Carry(NamedTuple):
    outer: Node
    inner: Node
    next: Node


@dataclasses.dataclass
class Loop:
    op: Op
    control: Input  # inside, it is the iteration number
    go_on: Node
    carries: list[Carry]
    tapes: list[Input]
    invariants: list[Input]
    records: dict[Node, Type]  # each recorded value, with the type of its tape
    reverse: bool

    @classmethod
    def of(cls, node: Node) -> Loop:
        body, count = node.attrs.body, node.attrs.carries
        inputs = list(map(Input, node.operands, body.parameters))
        control, carried, tapes, invariants = split_operands(inputs, count, node.attrs.tapes)
        return cls(
            node.op,
            control,
            body.outputs[0],
            [Carry(*pair, after) for pair, after in zip(carried, body.outputs[1:], strict=False)],
            list(tapes),
            list(invariants),
            dict(zip(body.outputs[1 + count :], node.item_types[1 + count :], strict=True)),
            node.attrs.reverse,
        )

    @property
    def inputs(self) -> list[Input]:
        return [self.control, *[Input(*c[:2]) for c in self.carries], *self.tapes, *self.invariants]

    @property
    def outputs(self) -> list[Node]:
        return [self.go_on, *[carry.next for carry in self.carries], *self.records]

    @property
    def surely_runs(self) -> bool:
        control = self.control.outer
        return control.op is constant and control.attrs.value.array > 0

    def node(self, replacing: Mapping[Node, Node] | None = None) -> Node:
        """The loop as a node, with some nodes of its body replaced."""
        return self.op.node(
            *[pair.outer for pair in self.inputs],
            body=closed(self.inputs, self.outputs, replacing),
            carries=len(self.carries),
            tapes=len(self.tapes),
            reverse=self.reverse,
            types=(INT, *[carry.outer.type for carry in self.carries], *self.records.values()),
        )

    def standing_for(self, old: Node) -> Node:
        """The loop, with its results arranged as those of `old`, which had the same carries."""
        node = self.node()
        inherit(node, old)
        count = 1 + len(self.carries)
        positions = {value: count + i for i, value in enumerate(self.records)}
        items = [*range(count), *[positions[value] for value in old.attrs.body.outputs[count:]]]
        return node if node is old else pack.node(*[get.node(node, item=item) for item in items])


@dataclasses.dataclass
class Branches:
    """A `cond`, whose first input is the predicate, or a `region`."""

    old: Node
    inputs: list[Input]
    outputs: dict[str, list[Node]]  # of each body
    types: list[Type]

    @classmethod
    def of(cls, node: Node) -> Branches:
        bodies = bodies_of(node)
        parameters = next(iter(bodies.values())).parameters
        outputs = {name: list(body.outputs) for name, body in bodies.items()}
        return cls(
            node, list(map(Input, node.operands, parameters)), outputs, list(node.item_types)
        )

    def results(self, replacing: Mapping[Node, Node] | None = None) -> list[Node]:
        bodies = {
            name: closed(self.inputs, nodes, replacing) for name, nodes in self.outputs.items()
        }
        attrs = self.old.attrs.replace(**bodies, types=tuple(self.types))
        node = self.old.op.node(*[pair.outer for pair in self.inputs], **dict(attrs))
        inherit(node, self.old)
        return results_of(node)


def is_errstate(node: Node) -> bool:
    """Whether it is the block of an `np.errstate`. The other regions are checkpoints."""
    return node.op is region and bool(node.attrs.errstate)


def closed(
    inputs: Sequence[Input], outputs: Sequence[Node], replacing: Mapping[Node, Node] | None = None
) -> Body:
    nodes = [*[pair.inner for pair in inputs], *outputs]
    if replacing:
        nodes = substitute(nodes, replacing)
    return Body.of(nodes[: len(inputs)], nodes[len(inputs) :])


def absent(kind: Type) -> Node:
    """A stand-in for a result that nothing reads."""
    return known_zeros.node(type=kind)


def assumed_iterations(node: Node) -> int:
    """How often a node runs its body: once, unless it is a loop."""
    if node.op not in LOOPS:
        return 1
    count = fill_value(node.operands[0]) if node.op is scan else None
    return ASSUMED_ITERATIONS if count is None else max(int(count), 0)


def depending_on(order: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The sources, and those of a topological order that need one of them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def replace_nodes(outputs: Sequence[Node], changes: Mapping[Node, Node]) -> list[Node]:
    """`outputs` with nodes replaced by others, built on the same graph but not on themselves."""
    moved: dict[Node, Node] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node not in moved:
            new = changes.get(node, node)
            waiting = [x for x in (node.inputs if new is node else [new]) if x not in moved]
            if waiting:
                stack += [node, *waiting]
            else:
                moved[node] = unpacked(rebuild(node, moved)) if new is node else moved[new]
                inherit(moved[node], node)
    return [moved[node] for node in outputs]
