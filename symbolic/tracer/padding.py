"""Carrying an array whose length changes through a loop.

A carry has one type, so the loop carries the length beside a padded buffer. The buffer's capacity
is found by a trial run, which lowering prunes to the work that the lengths need.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.graph import Body, move_sizes, new_parameter, substitute
from gradsmith.symbolic.ir.leaves import constant_node, dim_of, filled_node, new_variable, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import results_of
from gradsmith.symbolic.ir.types import INT, TensorType, Type
from gradsmith.symbolic.ops import elementwise
from gradsmith.symbolic.ops.control import while_loop
from gradsmith.symbolic.ops.indexing import assign_out_, index, whole
from gradsmith.symbolic.tracer.lengths import with_lengths


class Padding:
    """How a loop carries an array whose length changes: at the start of a larger buffer.

    `capacities` and `lengths` hold a variable for each axis that changes.
    """

    def __init__(self) -> None:
        self.capacities: dict[int, Node] = {}
        self.lengths: dict[int, Node] = {}

    def include(self, axes: Sequence[int]) -> None:
        for axis in axes:
            if axis not in self.capacities:
                self.capacities[axis] = new_variable("capacity", INT)
                self.lengths[axis] = new_variable("length", INT)

    def buffer_type(self, kind: TensorType) -> TensorType:
        capacities = {axis: dim_of(node) for axis, node in self.capacities.items()}
        return kind.with_shape(with_lengths(kind.shape, capacities))

    def lengths_of(self, value: Node) -> list[Node]:
        return [node_of(value.type.shape[axis]) for axis in self.lengths]

    def padded(self, value: Node) -> Node:
        """A buffer that starts with `value`, or in a trial run with as much of it as fits."""
        if not self.capacities:
            return value
        fitting = {
            axis: dim_of(elementwise.minimum.node(node_of(value.type.shape[axis]), capacity))
            for axis, capacity in self.capacities.items()
        }
        key = whole(with_lengths(value.type.shape, fitting))
        buffer = filled_node(0, *self.buffer_type(value.tensor_type))
        return assign_out_.node(buffer, index.node(value, key=key), key=key)

    def unpadded(self, buffer: Node, lengths: Mapping[Node, Node]) -> Node:
        """The array in `buffer`. `lengths` may give other nodes for the length variables."""
        if not self.capacities:
            return buffer
        dims = {axis: dim_of(lengths.get(node, node)) for axis, node in self.lengths.items()}
        return index.node(buffer, key=whole(with_lengths(buffer.type.shape, dims)))


def _fit_within(lengths: Sequence[Node], capacities: Sequence[Node]) -> Node:
    fits = map(elementwise.less_equal.node, lengths, capacities)
    return functools.reduce(elementwise.logical_and.node, fits)


def _carried(operands: Sequence[Node], body: Body, types: tuple[Type, ...]) -> list[Node]:
    """The carries after a while loop."""
    layout = {"carries": len(types) - 1, "tapes": 0, "reverse": False}
    return results_of(while_loop.node(*operands, body=body, types=types, **layout))[1:]


@dataclasses.dataclass
class Trial:
    """A loop with padded carries, whose `capacities` are still variables among its operands.

    Its last carries are the lengths, one for each capacity.
    """

    operands: list[Node]
    body: Body
    types: tuple[Type, ...]
    capacities: list[Node]
    checks: int | None  # the body's output that is the chain of run-time checks

    def with_sufficient_capacities(
        self, outer: Sequence[Node]
    ) -> tuple[list[Node], tuple[Type, ...]]:
        """The loop's operands and types. `outer` is all else that the operands are made from."""
        sizes = definers_in(tuple(node.type for node in outer))
        outer = [
            node
            for node in dict.fromkeys([*sizes, *outer])
            if not node.is_constant and node not in self.capacities
        ]
        moved = {node: node for node in outer}
        moved.update(zip(self.capacities, self._search(outer), strict=True))
        return substitute(self.operands, moved), move_sizes(self.types, moved)

    def _search(self, outer: Sequence[Node]) -> list[Node]:
        """Repeat the trial run, with twice the room that it lacked, until it does not overflow."""
        last, count = self._last_lengths(), len(self.capacities)
        grown = [
            elementwise.where.node(
                _fit_within([length], [capacity]), capacity, elementwise.add.node(length, length)
            )
            for length, capacity in zip(last, self.capacities, strict=True)
        ]
        overflowed = elementwise.logical_not.node(_fit_within(last, self.capacities))
        first = self.operands[: len(self.types)][-count:]
        body = Body.of([new_variable("i", INT), *self.capacities, *outer], [overflowed, *grown])
        return _carried([constant_node(True), *first, *outer], body, (INT,) * (1 + count))

    def _last_lengths(self) -> list[Node]:
        """The lengths after a run that stops at the first one to outgrow its buffer."""
        (control, *operands), parameters = self.operands, list(self.body.parameters)
        go, *outputs = self.body.outputs
        count = len(self.capacities)
        if control.type == INT:
            operands.append(control)
            parameters.append(new_parameter(len(parameters), INT))
            done = elementwise.add.node(parameters[0], constant_node(1))
            go = elementwise.less.node(done, parameters[-1])
            control = elementwise.less.node(constant_node(0), control)
        if self.checks is not None:  # a check may be all that ends the loop
            go = elementwise.logical_and.node(self.body.outputs[self.checks], go)
        inner = [parameters[self.operands.index(node, len(self.types))] for node in self.capacities]
        go = elementwise.logical_and.node(go, _fit_within(outputs[-count:], inner))
        return _carried([control, *operands], Body(parameters, [go, *outputs]), self.types)[-count:]
