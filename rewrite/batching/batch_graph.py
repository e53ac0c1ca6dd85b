"""The pass behind `vmap`: a graph for one example becomes array code for a batch of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradsmith.rewrite.batching.batch_arrays import ARRAY_RULES, moved_along
from gradsmith.rewrite.batching.batch_control import CONTROL_RULES
from gradsmith.rewrite.batching.lanes import Inside, Lanes, LanesDifferError, Value, lane_of
from gradsmith.rewrite.batching.scalar_lanes import is_better_in_turn
from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, definers_in
from gradsmith.symbolic.ir.graph import Body, move_sizes, rebuild, topological_order
from gradsmith.symbolic.ir.leaves import constant, constant_node, new_variable, node_of
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.tuples import get, pack, results_of
from gradsmith.symbolic.ir.types import INT, TensorType, TupleType
from gradsmith.symbolic.ops.control import scan
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.indexing import OPERAND, assign_out_, whole
from gradsmith.symbolic.ops.shape import filled
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor


def batch(outputs: Sequence[Node], batches: Mapping[Node, Node], size: Dim) -> list[Value]:
    """`outputs` for each slice of the `batches`, whose first axis has this size.

    The keys of `batches` are the variables that stand for one slice.
    """
    given = {variable: Value(node, True) for variable, node in batches.items()}
    try:
        with Scope(isolated=True):
            values = _run(Lanes(size), outputs, given)
            if is_better_in_turn(outputs, [value.node for value in values]):
                with contextlib.suppress(LanesDifferError):
                    return run_in_turn(Lanes(size), outputs, given)
            return values
    except LanesDifferError:
        raise TraceError(
            "a result of the function under vmap has a shape that depends on the batched values, "
            "so the results cannot be stacked; use np.where to keep one shape"
        ) from None


def stacked(outputs: Sequence[Node], batches: Mapping[Node, Node], size: Dim) -> list[Node]:
    """As `batch`, with a batch axis on every output."""
    values = batch(outputs, batches, size)
    with Scope(isolated=True):
        return [Lanes(size).full(value)._node for value in values]


def _run(lanes: Lanes, outputs: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
    try:
        return _Batcher(lanes, given).values_of(outputs)
    except LanesDifferError:
        return run_in_turn(lanes, outputs, given)


def run_in_turn(lanes: Lanes, outputs: Sequence[Node], given: Mapping[Node, Value]) -> list[Value]:
    order = [node for node in topological_order(outputs, stop=given) if node not in given]
    varying = depending_on(order, [node for node, value in given.items() if value.batched])
    inner = [node for node in order if node in varying]
    inputs = [x for node in inner for x in node.inputs if x in given or x not in varying]
    targets = [node for node in dict.fromkeys(outputs) if node in varying and node not in given]
    if not varying.isdisjoint(definers_in(tuple(node.type for node in targets))):
        raise LanesDifferError
    rest = _Batcher(lanes, given)
    rest.values.update(zip(targets, rest.in_turn(targets, inputs), strict=True))
    return rest.values_of(outputs)


def _run_body(lanes: Lanes, body: Body, values: Sequence[Value]) -> list[Value]:
    return _run(lanes, body.outputs, dict(zip(body.parameters, values, strict=True)))


class _Batcher:
    def __init__(self, lanes: Lanes, given: Mapping[Node, Value]) -> None:
        self.lanes = lanes
        # A node with several results has a list of values.
        self.values: dict[Node, Any] = dict(given)

    def values_of(self, outputs: Sequence[Node]) -> list[Any]:
        for node in topological_order(outputs, stop=self.values):
            if node not in self.values:
                self.values[node] = value = self._value_of(node)
                if isinstance(value, Value):
                    value.node.origin = node.origin or value.node.origin
                    inherit(value.node, node)
        return [self.values[node] for node in outputs]

    def _value_of(self, node: Node) -> Any:
        op, lanes = node.op, self.lanes
        operands = [self.values[operand] for operand in node.operands]
        if op is get:
            return operands[0][node.attrs.item]
        if op is pack:
            return operands
        sizes = [*node.inputs[len(operands) :], *definers_in(node.type)]
        if sizes and any(value.batched for value in self.values_of(sizes)):
            raise LanesDifferError
        moved = {x: self.values[x].node for x in (*node.operands, *sizes)}
        if not any(operand.batched for operand in operands):
            return _results(rebuild(node, moved), batched=False)
        attrs = dict(move_sizes(node.attrs, moved) if sizes else node.attrs)
        if op in CONTROL_RULES:
            return CONTROL_RULES[op](_run_body, lanes, *operands, **attrs)
        result = ARRAY_RULES[op](lanes, *operands, **attrs) if op in ARRAY_RULES else None
        if result is not None:
            return Value(result._node, True)
        if op.batches:
            if not isinstance(op, Elementwise):
                attrs |= {name: moved_along(attrs[name]) for name in {"axis", "axes"} & set(attrs)}
            full = [lanes.full(x)._node for x in operands]
            return _results(op.node(*full, **attrs), batched=True)
        # A composite with a VJP of its own stays whole, since its parts may have a worse one.
        if op.kernel is None and op.vjp_rule is None:
            for rule in op.decompositions[:1]:
                if rule._keeps_derivatives or not op.differentiable:
                    return self.values_of([rule.expand(node)])[0]
        values = self.in_turn(results_of(node), node.inputs)
        return values if isinstance(node.type, TupleType) else values[0]

    def in_turn(self, targets: Sequence[Node], inputs: Iterable[Node]) -> list[Value]:
        """The targets, by a loop over the lanes that computes them from `inputs`."""
        passed = [x for x in inputs if x.op is not constant]
        sizes = definers_in(tuple(node.type for node in (*passed, *targets)))
        passed = list(dict.fromkeys([*sizes, *passed]))
        operands = self.values_of(passed)
        body = Body.of(passed, targets)
        inside = Inside(self.lanes, body.parameters, [operand.batched for operand in operands])
        if not all(isinstance(node.type, TensorType) for node in (*passed, *targets)):
            raise LanesDifferError
        lane = Tensor(new_variable("lane", INT))
        results = body.inline(
            [lane_of(Tensor(x), lane)._node if batched else x for x, batched in inside.values]
        )
        stacks = [new_variable("stack", inside.lanes.type_of(x.type)) for x in results]
        grown = [
            assign_out_.node(stack, x, lane._node, key=(OPERAND, *whole(x.type.shape)))
            for stack, x in zip(stacks, results, strict=True)
        ]
        moved = {size: self.values[size].node for size in sizes}
        types = [self.lanes.type_of(move_sizes(node.type, moved)) for node in targets]
        loop = scan.node(
            node_of(self.lanes.size),
            *[filled(0, kind)._node for kind in types],
            *[operand.node for operand in operands],
            *inside.size_operands,
            body=inside.close(
                [lane._node, *stacks, *inside.variables], [constant_node(True), *grown]
            ),
            carries=len(stacks),
            tapes=0,
            reverse=False,
            types=(INT, *types),
        )
        return _results(loop, batched=True)[1:]


def _results(node: Node, *, batched: bool) -> Any:
    if not isinstance(node.type, TupleType):
        return Value(node, batched)
    return [Value(result, batched) for result in results_of(node)]
