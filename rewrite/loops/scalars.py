"""Scalar replacement: in a loop, a small array becomes one scalar for each of its elements.

A carry is split. A tape or an invariant is offered both split and whole, and pruning keeps what
is read. The back end's costs decide, for each group of loops, up to which size arrays are split.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.loops.groups import tape_groups
from gradsmith.rewrite.loops.parts import replace_nodes
from gradsmith.rewrite.passes.elements import (
    Elements,
    arranged,
    array_of,
    elements_of,
    scalar_ops,
    written_out,
)
from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import (
    Body,
    all_nodes,
    bodies_of,
    map_bodies,
    rebuild,
    topological_order,
    transform,
)
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.tuples import results_of
from gradsmith.symbolic.ir.types import FLOAT, TapeType, TensorType, Type
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.elementwise import add, where
from gradsmith.symbolic.ops.routines import CallsBack
from gradsmith.symbolic.ops.shape import cast

Cost = Callable[[Node], float]  # of a node, with its bodies and all their iterations

_LARGEST = 16  # elements
_LARGEST_IN_CALLBACK = 64
_MOST_SCALAR_OPS = 2000  # in a group
_LEAST_GAIN = 1.4


def _tensor_in(kind: Any) -> Any:
    while isinstance(kind, TapeType):
        kind = kind.element
    return kind


def _is_tape(node: Node) -> bool:
    return isinstance(node.type, TapeType)


def _element_type(kind: Any) -> Any:
    if isinstance(kind, TapeType):
        return TapeType(_element_type(kind.element))
    return kind.with_shape(())


def _is_small(kind: Any, largest: int) -> bool:
    """Whether values of this type, or the values on such a tape, have few enough elements."""
    kind = _tensor_in(kind)
    if not isinstance(kind, TensorType) or not is_static(kind.shape):
        return False
    return kind.dtype.kind in "fbi" and 0 < kind.size <= largest


def _work_as_scalars(node: Node, largest: int) -> int | None:
    kinds = [x.type for x in (node, *node.operands)]
    if not all(isinstance(kind, TensorType) and _is_small(kind, largest) for kind in kinds):
        return None
    count = scalar_ops(node) if node.operands and any(kind.shape for kind in kinds) else None
    # Integer arrays wrap around in silence, where NumPy's scalars would warn.
    may_wrap = count and node.type.dtype.kind == "i" and node.op not in (cast, where)
    return None if may_wrap else count


class _Splitting:
    """One graph's nodes, each whole or as elements; the other form is made when it is asked for."""

    def __init__(self, largest: int) -> None:
        self.largest = largest
        self.wholes: dict[Node, Node] = {}
        self.parts: dict[Node, Elements] = {}

    def whole(self, node: Node) -> Node:
        if node not in self.wholes:
            self.wholes[node] = array_of(self.parts[node]) if node in self.parts else node
        return self.wholes[node]

    def elements(self, node: Node) -> Elements:
        if node not in self.parts:
            self.parts[node] = elements_of(self.whole(node))
        return self.parts[node]

    def _splits(self, kind: Type) -> bool:
        return _is_small(kind, self.largest) and bool(_tensor_in(kind).shape)

    def _types(self, kind: Type, *, is_carry: bool) -> list[Type]:
        """The types of the values that stand for one at the edge of a body."""
        if not self._splits(kind):
            return [kind]
        return [kind] * (not is_carry) + [_element_type(kind)] * _tensor_in(kind).size

    def _leaving(self, node: Node, *, is_carry: bool) -> list[Node]:
        if not self._splits(node.type):
            return [self.whole(node)]
        return [*([] if is_carry else [self.whole(node)]), *self.elements(node).flat]

    def _arrive(self, node: Node, values: Iterator[Node], *, is_carry: bool) -> None:
        if not (is_carry and self._splits(node.type)):
            self.wholes[node] = next(values)
        if self._splits(node.type):
            shape = _tensor_in(node.type).shape
            self.parts[node] = arranged([next(values) for _ in range(math.prod(shape))], shape)

    def _body(self, body: Body, carried: range) -> Body:
        inside, inputs = _Splitting(self.largest), []
        for i, parameter in enumerate(body.parameters):
            kinds = self._types(parameter.type, is_carry=i in carried)
            variables = [new_variable("x", kind) for kind in kinds]
            inside._arrive(parameter, iter(variables), is_carry=i in carried)
            inputs += variables
        for node in topological_order(body.outputs):
            inside.add(node)
        outputs = [inside._leaving(x, is_carry=i in carried) for i, x in enumerate(body.outputs)]
        return Body.of(inputs, [x for values in outputs for x in values])

    def _add_with_bodies(self, node: Node) -> None:
        is_loop = node.op in LOOPS
        carried = range(1, 1 + node.attrs.carries if is_loop else 1)
        operands = [self._leaving(x, is_carry=i in carried) for i, x in enumerate(node.operands)]
        types = [self._types(x, is_carry=i in carried) for i, x in enumerate(node.item_types)]
        changes: dict[str, Any] = {
            name: self._body(body, carried) for name, body in bodies_of(node).items()
        }
        changes["types"] = tuple(kind for kinds in types for kind in kinds)
        if is_loop:
            changes["carries"] = sum(len(operands[i]) for i in carried)
            changes["tapes"] = sum(map(len, operands[carried.stop :][: node.attrs.tapes]))
        attrs = dict(node.attrs.replace(**changes))
        new = node.op.node(*[x for values in operands for x in values], **attrs)
        inherit(new, node)
        results = iter(results_of(new))
        for i, result in enumerate(results_of(node)):
            self._arrive(result, results, is_carry=i in carried)

    def add(self, node: Node) -> None:
        if node in self.wholes or node in self.parts:  # an input, or a result of a branch or loop
            return
        if node.op in (*LOOPS, cond, region):
            self._add_with_bodies(node)
        elif _work_as_scalars(node, self.largest) is not None:
            self.parts[node] = written_out(node, [self.elements(x) for x in node.operands])
            for element in self.parts[node].flat:
                element.origin = element.origin or node.origin
        else:
            self.wholes[node] = rebuild(node, {x: self.whole(x) for x in node.inputs})


def _best_size(group: Sequence[Node], cost: Cost) -> int | None:
    """The size up to which splitting promises most, leaving out the price of changing forms."""
    nodes = [x for loop in group for x in all_nodes(loop.attrs.body.outputs)]
    arrays = [x for x in nodes if _is_small(x.type, _LARGEST) and not _is_tape(x)]
    sizes = {x.type.size for x in arrays if x.type.shape}
    edges = [x.type for node in (*group, *nodes) if bodies_of(node) for x in (node, *node.operands)]
    bodies = [body for node in (*group, *nodes) for body in bodies_of(node).values()]
    edges += [x.type for body in bodies for x in (*body.parameters, *body.outputs)]
    if not sizes or definers_in(tuple(edges)):
        return None
    prices = {x: cost(x) for x in nodes if not bodies_of(x)}
    scalar_op = cost(add.node(pattern_variable(0, FLOAT), pattern_variable(1, FLOAT)))
    best, least = None, sum(prices.values()) / _LEAST_GAIN
    for size in sorted(sizes):
        counts = {x: count for x in prices if (count := _work_as_scalars(x, size)) is not None}
        total = sum(counts.values())
        estimate = total * scalar_op + sum(prices[x] for x in prices if x not in counts)
        if estimate < least and total <= _MOST_SCALAR_OPS:
            best, least = size, estimate
    return best


def _split(group: Sequence[Node], largest: int, cost: Cost) -> dict[Node, Node]:
    """What replaces the results of a group's loops; nothing if splitting gains too little."""
    # On stand-ins, so that the work does not grow with the graph around the loops.
    splitting = _Splitting(largest)
    outside: dict[Node, Node] = {}
    results: dict[Node, Node] = {}
    for loop in group:
        for operand in loop.operands:
            if not (operand.is_constant or _is_tape(operand)):
                stand_in = new_variable("operand", operand.type)
                outside[stand_in] = operand
                splitting.wholes[operand] = stand_in
                splitting.parts.pop(operand, None)
        splitting.add(loop)
        results |= {x: splitting.whole(x) for x in results_of(loop) if not _is_tape(x)}
    new = prune(list(results.values()))
    if _LEAST_GAIN * sum(map(cost, topological_order(new))) > sum(map(cost, group)):
        return {}
    return outside | dict(zip(results, new, strict=True))


def by_elements(outputs: Sequence[Node], given: dict[Node, Elements]) -> list[Elements]:
    """The outputs' elements, by ops on scalars where arrays are small. Some inputs' are `given`."""
    splitting = _Splitting(_LARGEST)
    splitting.parts.update(given)
    for node in topological_order(outputs, stop=given):
        splitting.add(node)
    return list(map(splitting.elements, outputs))


def _as_callback(body: Body, cost: Cost) -> Body:
    """A solver calls its bodies over and over, as a loop does, but with arrays whole."""
    nodes = list(all_nodes(body.outputs))
    work = sum(_work_as_scalars(node, _LARGEST_IN_CALLBACK) or 0 for node in nodes)
    if work > _MOST_SCALAR_OPS or definers_in(tuple(x.type for x in (*body.parameters, *nodes))):
        return body
    splitting = _Splitting(_LARGEST_IN_CALLBACK)
    for node in topological_order(body.outputs):
        splitting.add(node)
    outputs = prune([splitting.whole(x) for x in body.outputs])
    before, after = (sum(map(cost, topological_order(x))) for x in (body.outputs, outputs))
    return body.with_outputs(outputs) if after < before else body


def split_small_arrays(outputs: Sequence[Node], cost: Cost) -> list[Node]:
    """`outputs`, which are pruned, with scalars for small arrays in the loops where that pays."""

    def enter(node: Node) -> Node:
        if isinstance(node.op, CallsBack):
            node = map_bodies(node, lambda body: _as_callback(body, cost))
        return map_bodies(node, lambda x: x.with_outputs(split_small_arrays(x.outputs, cost)))

    changes: dict[Node, Node] = {}
    for group in tape_groups(outputs):
        if size := _best_size(group, cost):
            changes |= _split(group, size, cost)
    return transform(prune(replace_nodes(outputs, changes)) if changes else outputs, enter)
