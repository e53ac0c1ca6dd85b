"""How branches, loops, regions and checks take a batch axis.

Where lanes part ways, a body runs for all of them if any needs it. An idle lane repeats the work of
a busy one, so it can neither raise nor warn nor spin, and its results are discarded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.rewrite.batching.lanes import Inside, Lanes, Value, by_lane, lane_of
from gradsmith.rewrite.batching.scalar_lanes import is_better_apart, with_lanes_apart
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import BOOL, INT, TapeType, Type
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.reductions import reduce_all, reduce_any, reduce_max, reduce_sum
from gradsmith.symbolic.ops.shape import (
    cast_to,
    filled,
    join,
    replaced,
    stop_gradient,
    zero_cotangent,
)
from gradsmith.symbolic.tracer.tensor import Tensor

# Gives the batched outputs of a body from the values of its parameters.
Run = Callable[[Lanes, Body, Sequence[Value]], list[Value]]
Types = tuple[Type, ...]


def _flags(values: Sequence[Value]) -> list[bool]:
    return [value.batched for value in values]


def _nodes(values: Sequence[Value]) -> list[Node]:
    return [value.node for value in values]


def _applied(
    op: Op, lanes: Lanes, operands: Sequence[Node], batched: Sequence[bool], **attrs: Any
) -> list[Value]:
    """The results of an op whose `types` are still those of one lane."""
    attrs["types"] = tuple(map(lanes.type_of, attrs["types"], batched))
    node = op.node(*operands, **attrs)
    return [Value(get.node(node, item=i), flag) for i, flag in enumerate(batched)]


def _borrowed(lanes: Lanes, busy: Tensor, values: Sequence[Value]) -> list[Value]:
    """The values with each idle lane a copy of the first busy one, which must exist."""
    first = lanes.first(busy)

    def borrow(x: Tensor) -> Value:
        return Value(by_lane(busy, x, lanes.full(Value(_stopped(lane_of(x, first)))))._node, True)

    # An inner loop's tape was recorded while the same lanes were idle.
    return [
        borrow(Tensor(x.node)) if x.batched and not isinstance(x.node.type, TapeType) else x
        for x in values
    ]


def _stopped(x: Tensor) -> Node:
    return x._node if x._node.stopped else stop_gradient(x)._node


def _together(
    op: Op,
    run: Run,
    lanes: Lanes,
    operands: Sequence[Value],
    bodies: dict[str, Body],
    **attrs: object,
) -> list[Value]:
    """An op that runs the same one of its bodies, once, for every lane."""
    inside = Inside(lanes, next(iter(bodies.values())).parameters, _flags(operands))
    results = {name: run(inside.lanes, body, inside.values) for name, body in bodies.items()}
    batched = [any(_flags(values)) for values in zip(*results.values(), strict=True)]
    for name, values in results.items():
        attrs[name] = inside.close(inside.variables, inside.lanes.fitted(values, batched))
    return _applied(op, lanes, [*_nodes(operands), *inside.size_operands], batched, **attrs)


def _region(run: Run, lanes: Lanes, *operands: Value, body: Body, **attrs: object) -> list[Value]:
    return _together(ops.region, run, lanes, operands, {"body": body}, **attrs)


def _cond(run: Run, lanes: Lanes, *operands: Value, types: Types, **bodies: Body) -> list[Value]:
    if not operands[0].batched:
        return _together(ops.cond, run, lanes, operands, bodies, types=types)
    taken = Tensor(operands[0].node)
    if_true = _arm(run, lanes, taken, bodies["if_true"], True, operands[1:], types)
    if_false = _arm(
        run, lanes, ew.logical_not(taken), bodies["if_false"], False, operands[1:], types
    )
    pairs = zip(if_true, if_false, strict=True)
    return [Value(by_lane(taken, *map(lanes.full, pair))._node, True) for pair in pairs]


def _arm(
    run: Run,
    lanes: Lanes,
    taken: Tensor,
    body: Body,
    predicate: bool,
    operands: Sequence[Value],
    types: Types,
) -> list[Value]:
    """One branch's results, which hold in the lanes that take it."""
    inside = Inside(lanes, body.parameters, [True, *_flags(operands)])
    given = _borrowed(inside.lanes, Tensor(inside.variables[0]), inside.values[1:])
    results = run(inside.lanes, body, [Value(constant_node(predicate)), *given])
    inputs = [new_variable("predicate", BOOL), *inside.variables]
    needed = reduce_any.over(taken, (0,))
    return _applied(
        ops.cond,
        lanes,
        [needed._node, taken._node, *_nodes(operands), *inside.size_operands],
        _flags(results),
        if_true=inside.close(inputs, _nodes(results)),
        if_false=inside.close(inputs, [filled(0, x.node.tensor_type)._node for x in results]),
        types=types,
    )


def _loop(op: Op, run: Run, lanes: Lanes, *operands: Value, **attrs: Any) -> list[Value]:
    """Which carries differ between lanes is a fixed point."""
    body, carries = attrs["body"], attrs["carries"]
    batched = _flags(operands)
    while not batched[0]:
        inside = Inside(lanes, body.parameters, batched)
        results = run(inside.lanes, body, inside.values)
        wider = [flag or (i <= carries and results[i].batched) for i, flag in enumerate(batched)]
        if wider == batched:
            leaving = [*batched[: 1 + carries], *_flags(results[1 + carries :])]
            if is_better_apart(lanes, attrs, batched, leaving):
                return with_lanes_apart(op, lanes, operands, attrs, batched, leaving)
            attrs["body"] = inside.close(inside.variables, inside.lanes.fitted(results, leaving))
            entering = [*lanes.fitted(operands, batched), *inside.size_operands]
            return _applied(op, lanes, entering, leaving, **attrs)
        batched = wider
    return _uneven_loop(op, run, lanes, operands, **attrs)


def _uneven_loop(
    op: Op, run: Run, lanes: Lanes, operands: Sequence[Value], **attrs: Any
) -> list[Value]:
    """A loop that makes as many iterations as its longest lane. Two more carries lead the others:
    each lane's own control, and its own count of iterations."""
    body, carries = attrs["body"], attrs["carries"]
    batched = [False, *[True] * carries, *_flags(operands[1 + carries :])]
    inside = Inside(lanes, body.parameters, batched)
    iteration, *rest = inside.variables
    controls = lanes.full(operands[0])
    control = Tensor(new_variable("control", inside.lanes.type_of(controls._type.with_shape(()))))
    count = Tensor(new_variable("count", inside.lanes.type_of(INT)))
    busy = ew.less(Tensor(iteration), control) if op is ops.scan else control
    go, *results = run(inside.lanes, body, _borrowed(inside.lanes, busy, inside.values))
    if op is ops.scan:
        start = reduce_max.over(join([controls, filled(0, INT.with_shape((1,)))], 0), (0,))
        next_control, any_goes = control, go.node
    else:
        start = reduce_any.over(controls, (0,))
        next_control = ew.logical_and(busy, inside.lanes.full(go))
        any_goes = reduce_any.over(next_control, (0,))._node
    kept = [
        by_lane(busy, inside.lanes.full(new), Tensor(old))._node
        for new, old in zip(results[:carries], rest, strict=False)
    ]
    next_count = count + cast_to(busy, INT.dtype)
    attrs["body"] = inside.close(
        [iteration, control._node, count._node, *rest],
        [any_goes, next_control._node, next_count._node, *kept, *_nodes(results[carries:])],
    )
    attrs["carries"] += 2
    attrs["types"] = (INT, controls._type.with_shape(()), *attrs["types"])
    entering = [start._node, controls._node, filled(0, lanes.type_of(INT))._node]
    entering += [*lanes.fitted(operands[1:], batched[1:]), *inside.size_operands]
    leaving = [False, *[True] * (2 + carries), *_flags(results[carries:])]
    return _applied(op, lanes, entering, leaving, **attrs)[2:]


def _custom_vjp(
    run: Run, lanes: Lanes, *operands: Value, body: Body, backward: Body, types: Types
) -> list[Value]:
    count, every = len(operands), [True] * len(types)
    inside = Inside(lanes, backward.parameters, [*_flags(operands), *every, *every])
    inputs = [*inside.variables[:count], *inside.sizes]
    results = inside.lanes.fitted(run(inside.lanes, body, inside.values[:count]), every)
    cotangents = []
    pulled = run(inside.lanes, backward, inside.values)
    for operand, found in zip(inside.values, pulled, strict=False):
        if is_known_zero(found.node):
            cotangents.append(zero_cotangent(operand.node.tensor_type))
        else:
            each = inside.lanes.full(found)
            cotangents.append(each if operand.batched else reduce_sum.over(each, (0,)))
    cotangents += [zero_cotangent(INT) for _ in inside.sizes]
    return _applied(
        ops.custom_vjp,
        lanes,
        [*_nodes(operands), *inside.size_operands],
        every,
        body=Body.of(inputs, results),
        backward=Body.of([*inputs, *inside.variables[count:]], [g._node for g in cotangents]),
        types=types,
    )


def all_lanes(flags: Value) -> Tensor:
    return reduce_all.over(Tensor(flags.node), (0,) if flags.batched else ())


def _check(
    run: Run, lanes: Lanes, effects: Value, holds: Value, *shown: Value, failure: ops.Failure
) -> Value:
    """One check for all lanes, which reports the first that fails."""
    first = lanes.first(ew.logical_not(lanes.full(holds)))

    def reported(value: Value) -> Tensor:
        x = Tensor(value.node)
        if not value.batched:
            return x
        spare = filled(0, x._type.with_shape(replaced(x._type.shape, 0, 1)))  # read if none fails
        return lane_of(join([x, spare], 0), first)

    operands = [all_lanes(effects), all_lanes(holds), *map(reported, shown)]
    return Value(ops.check(*operands, failure=failure)._node)


CONTROL_RULES: dict[Op, Callable[..., Value | list[Value]]] = {
    ops.region: _region,
    ops.cond: _cond,
    **{op: functools.partial(_loop, op) for op in ops.LOOPS},
    ops.custom_vjp: _custom_vjp,
    ops.check: _check,
}
