"""The steps from which the analyses build graphs, and how they hand values into bodies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.loops.parts import Carry, depending_on
from gradsmith.symbolic.errors import BackwardLocation
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, new_variable, parameter
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import pack, results_of
from gradsmith.symbolic.ir.types import TapeType, TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.shape import broadcast

CONTROL = (cond, region, *LOOPS)


def is_real(node: Node) -> bool:
    return isinstance(node.type, TensorType) and node.type.dtype.kind == "f"


def is_real_tape(node: Node) -> bool:
    element = node.type.element if isinstance(node.type, TapeType) else None
    return isinstance(element, TensorType) and element.dtype.kind == "f"


def is_backward(node: Node) -> bool:
    """Whether a VJP rule wrote the node. Those are in the form that their rule chose."""
    # An op on parameters alone is one node in many bodies, and its origin may be another's.
    is_shared = all(x.op is parameter for x in node.operands)
    return isinstance(node.origin, BackwardLocation) and not is_shared


def number(node: Node) -> float | None:
    """The real number that fills a node, if one does."""
    fill = fill_value(node)
    return float(fill) if isinstance(fill, np.floating) else None


def filled(value: float, like: Node) -> Node:
    return filled_node(value, *like.tensor_type)


def make(op: Op, *operands: Node | float, **attrs: object) -> Node:
    """An elementwise op on nodes of one shape and on numbers, computed before any broadcast."""
    like = [x for x in operands if isinstance(x, Node)][-1]
    nodes = [x if isinstance(x, Node) else filled(x, like) for x in operands]
    varying = [x for x in nodes if fill_value(x) is None]
    if varying and all(x.op is broadcast and x.attrs == varying[0].attrs for x in varying):
        shape = varying[0].operands[0].type.shape
        small = [
            x.operands[0] if x in varying else filled_node(fill_value(x), shape, x.type.dtype)
            for x in nodes
        ]
        return broadcast.node(make(op, *small, **attrs), **dict(varying[0].attrs))
    return fold(op.node(*nodes, **attrs))


def unless_negative(x: Node) -> Node:
    """`x`, or NaN where it is negative: what sqrt(x)**2 is. The sum turns -0.0 into 0.0."""
    mask = make(ew.where, make(ew.less, x, 0), filled(np.nan, x), 1)
    return make(ew.multiply, make(ew.add, x, 0), mask)


def in_place_of(old: Node, new: Node) -> Node:
    """`new`, as the same tensor of the user's and from the same line."""
    if old.label and new.operands:
        new = make_node(new.op, new.operands, new.attrs, new.type, old.label)
    new.origin = new.origin or old.origin
    return new


def steady_inputs(node: Node) -> range:
    """The positions of the operands that a branch's or loop's body sees as they are."""
    first = 1 + node.attrs.carries + node.attrs.tapes if node.op in LOOPS else 0
    return range(first, len(node.operands))


def repeated_in(node: Node, order: Sequence[Node]) -> set[Node]:
    """If `node` is a loop, those nodes of its body that are the same in each iteration."""
    if node.op not in LOOPS:
        return set()
    return set(order) - depending_on(order, node.attrs.body.parameters[: steady_inputs(node).start])


class Widening:
    """A branch or loop that is given further operands, tapes, carries or results."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.bodies = bodies_of(node)
        self.parameters = next(iter(self.bodies.values())).parameters
        self._inner: dict[Node, Node] = {}
        self._tapes: dict[Node, Node] = {}

    def inside(self, outer: Node, position: int) -> Node:
        """What stands for `outer` in the bodies. It has the shape of the operand at `position`."""
        kind = self.parameters[position].tensor_type.with_dtype(outer.type.dtype)
        if (fill := fill_value(outer)) is not None:
            return filled_node(fill, *kind)
        if outer not in self._inner:
            self._inner[outer] = new_variable("part", kind)
        return self._inner[outer]

    def read(self, tape: Node, position: int) -> Node:
        """What stands for the elements of a further tape, which is like that at `position`."""
        if tape not in self._tapes:
            self._tapes[tape] = new_variable("part", self.parameters[position].type)
        return self._tapes[tape]

    def rebuilt(
        self, outputs: Mapping[str, Sequence[Node]], carries: Sequence[Carry] = ()
    ) -> tuple[Node, list[Node]]:
        """What stands for the node; and the results of the new carries, then of further outputs."""
        node = self.node
        if not carries and all(tuple(outputs[n]) == x.outputs for n, x in self.bodies.items()):
            return node, []
        is_loop, count = node.op in LOOPS, len(node.item_types)
        at = 1 + node.attrs.carries if is_loop else 0
        further = [x.tensor_type for x in next(iter(outputs.values()))[count:]]
        types = [*node.item_types, *(map(TapeType, further) if is_loop else further)]
        types[at:at] = [carry.outer.type for carry in carries]
        outputs = {n: [*x[:at], *[c.next for c in carries], *x[at:]] for n, x in outputs.items()}
        read = set(topological_order(x for nodes in outputs.values() for x in nodes))
        tapes = [pair for pair in self._tapes.items() if pair[1] in read]
        inputs = list(zip(node.operands, self.parameters, strict=True))
        inputs[at:at] = [*[(carry.outer, carry.inner) for carry in carries], *tapes]
        inputs += [pair for pair in self._inner.items() if pair[1] in read]
        bodies = {n: Body.of([inner for _, inner in inputs], x) for n, x in outputs.items()}
        attrs = node.attrs.replace(**bodies, types=tuple(types))
        if is_loop:
            attrs = attrs.replace(carries=at - 1 + len(carries), tapes=attrs.tapes + len(tapes))
        new = node.op.node(*[outer for outer, _ in inputs], **dict(attrs))
        new.origin = new.origin or node.origin
        if len(types) == count:
            return new, []
        results, end = results_of(new), at + len(carries)
        old = [*results[:at], *results[end:]]
        return pack.node(*old[:count]), [*results[at:end], *old[count:]]
