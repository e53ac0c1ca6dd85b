"""Values with a leading batch axis, each of whose positions is a *lane*."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import Dim, definers_in
from gradsmith.symbolic.ir.graph import Body, move_sizes
from gradsmith.symbolic.ir.leaves import known_zeros, new_variable, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT, TapeType, Type
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.indexing import OPERAND, index, whole
from gradsmith.symbolic.ops.reductions import reduce_min
from gradsmith.symbolic.ops.shape import arange, join, reshape_to, spread
from gradsmith.symbolic.tracer.tensor import Tensor


class Value(NamedTuple):
    """What a node becomes: the same for all lanes, or `batched`, with one slice a lane."""

    node: Node
    batched: bool = False


class LanesDifferError(Exception):
    """The lanes do not fit in one array, so each must be computed in turn."""


class Lanes(NamedTuple):
    size: Dim

    def type_of(self, kind: Type, batched: bool = True) -> Any:
        if not batched:
            return kind
        if isinstance(kind, TapeType):
            return TapeType(kind.element and self.type_of(kind.element))
        return kind.with_shape((self.size, *kind.shape))

    def full(self, value: Value) -> Tensor:
        """The value with a batch axis, repeated along it if it had none."""
        node = value.node
        if value.batched:
            return Tensor(node)
        if node.op is known_zeros:
            return Tensor(known_zeros.node(type=self.type_of(node.type)))
        if isinstance(node.type, TapeType):
            raise LanesDifferError
        return spread(Tensor(node), (0,), self.type_of(node.type).shape)

    def fitted(self, values: Sequence[Value], batched: Sequence[bool]) -> list[Node]:
        pairs = zip(values, batched, strict=True)
        return [self.full(value)._node if flag else value.node for value, flag in pairs]

    def numbers(self) -> Tensor:
        return arange(length=self.size)

    def first(self, flags: Tensor) -> Tensor:
        """The number of the first lane whose flag is set, or `size` if none is."""
        size = Tensor(node_of(self.size))
        candidates = join([where(flags, self.numbers(), size), reshape_to(size, (1,))], 0)
        return reduce_min.over(candidates, (0,))


def lane_of(x: Tensor, number: Tensor) -> Tensor:
    return index(x, number, key=(OPERAND, *whole(x._type.shape[1:])))


def by_lane(flags: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    """The lanes of `chosen` where the flag is set, and elsewhere those of `others`."""
    return where(spread(flags, range(1, chosen.ndim), chosen._type.shape), chosen, others)


def batch_first(x: Tensor, axis: int) -> tuple[int, ...]:
    """The permutation that brings an axis of `x` to the front."""
    return (axis, *np.delete(np.arange(x.ndim), axis).tolist())


class Inside:
    """A body's parameters as fresh variables, some batched, to build another body from.

    Bodies are closed, so a number of lanes that is known only at run time must be passed in: the
    op that holds the new body takes `size_operands` after its own.
    """

    def __init__(self, outer: Lanes, parameters: Sequence[Node], batched: Sequence[bool]) -> None:
        self.size_operands = definers_in(outer.size)
        self.sizes = [new_variable("size", INT) for _ in self.size_operands]
        moved = dict(zip(self.size_operands, self.sizes, strict=True))
        self.lanes = Lanes(move_sizes(outer.size, moved))
        made: dict[Node, Node] = {}
        # Scalars first, since the types of the others may mention them.
        pairs = zip(parameters, batched, strict=True)
        for parameter, flag in sorted(pairs, key=lambda pair: bool(definers_in(pair[0].type))):
            if any(made[size].type != INT for size in definers_in(parameter.type)):
                raise LanesDifferError
            kind = self.lanes.type_of(move_sizes(parameter.type, made), flag)
            made[parameter] = new_variable("x", kind)
        self.variables = [made[parameter] for parameter in parameters]
        self.values = list(map(Value, self.variables, batched))

    def close(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Body:
        return Body.of([*inputs, *self.sizes], outputs)
