"""Branches, loops, regions and checks as Python's own statements. Tapes are lists."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.backends.numpy import emit_scalars
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.steps import COUNT, Block, Kind, Value, is_weakable
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import BOOL, INT, TensorType, Type
from gradsmith.symbolic.ops import control as ops

Results = tuple[Placed, ...]


def _shape(kind: Type) -> Shape:
    return kind.shape if isinstance(kind, TensorType) else ()


def _standing_for(b: Builder, kind: Type, **facts: object) -> Value:
    """A value in the form in which values of this type cross the edge of a body."""
    if not isinstance(kind, TensorType):
        return b.value(None)
    return b.value(kind.dtype, kind.shape, weak=not kind.shape and is_weakable(kind.dtype), **facts)


def _crossing(b: Builder, x: Placed) -> Value:
    value = b.owned(x)
    if value.shape or value.dtype is None:
        return value
    if emit_scalars.uses_python_floats(b, value.dtype):
        return b.plain(value)
    return value if is_weakable(value.dtype) else b.strong(value)


def _one_of(b: Builder, node: Node, operands: Sequence[Placed], bodies: dict[str, Body]) -> Results:
    blocks = [Block(b.block, header) for header in bodies]
    errstate = bool(getattr(node.attrs, "errstate", ()))
    for block, body in zip(blocks, bodies.values(), strict=True):
        with b.inside(block, body, operands, errstate=errstate) as outputs:
            block.ends = [_crossing(b, x) for x in outputs]
    results = [_standing_for(b, kind) for kind in node.item_types]
    for result, *ends in zip(results, *[block.ends for block in blocks], strict=True):
        result.weak = any(end.weak for end in ends)
        result.bounds = emit_scalars.hull(ends)
    b.add(Kind.BRANCH, results, blocks[0].header, bodies=blocks)
    return tuple(map(b.place, results, map(_shape, node.item_types)))


@handles(ops.cond)
def cond(b: Builder, node: Node, *operands: Placed) -> Results:
    arms = {f"if {operands[0].value}:": node.attrs.if_true, "else:": node.attrs.if_false}
    return _one_of(b, node, operands, arms)


@handles(ops.region)
def region(b: Builder, node: Node, *operands: Placed) -> Results:
    settings = ", ".join(f"{name}={b.module.value(how)}" for name, how in node.attrs.errstate)
    return _one_of(b, node, operands, {f"with {b.np}.errstate({settings}):": node.attrs.body})


@handles(ops.check)
def check(b: Builder, node: Node, effects: Placed, holds: Placed, *shown: Placed) -> Placed:
    error, message = node.attrs.failure
    values = ", ".join(str(b.full(x)) for x in shown)
    text = f"{message!r}.format({values})" if shown else repr(message.format())
    raised = f"raise {b.module.value(error, hint=error.__name__)}({text})"
    b.add(Kind.CHECK, [], f"if not {holds.value}:\n    {raised}")
    return effects


def _recorded(b: Builder, tape: Value, x: Placed) -> None:
    value = _crossing(b, x)
    b.add(Kind.STATEMENT, [], f"{tape}.append({value})", keeps=value)


@handles(*ops.LOOPS)
def loop(b: Builder, node: Node, *operands: Placed) -> Results:
    attrs, counted = node.attrs, node.op is ops.scan
    control, first, tapes, invariants = ops.split_operands(operands, attrs.carries, attrs.tapes)
    _, carried, elements, _ = ops.split_operands(attrs.body.parameters, attrs.carries, attrs.tapes)
    types = node.item_types[1 : 1 + attrs.carries]
    recorded = [b.compute("[]", None) for _ in node.item_types[1 + attrs.carries :]]
    block = Block(b.block, repeats=True)
    with b.entering(block):
        most = min(control.value.bounds[1], COUNT[1]) if counted else COUNT[1]
        iteration = _standing_for(b, INT, bounds=(0, max(most - 1, 0)), name=b.module.fresh("i"))
        block.parameters = [_standing_for(b, parameter.type) for parameter in carried]
        state = [b.place(x, _shape(p.type)) for x, p in zip(block.parameters, carried, strict=True)]
        read = [
            _element(b, tape.value, iteration, p.type)
            for tape, p in zip(tapes, elements, strict=True)
        ]
        if not counted:
            block.parameters += [_standing_for(b, BOOL), iteration]
    arguments = [Placed.of(iteration, ()), *state, *read, *invariants]
    with b.inside(block, attrs.body, arguments) as (go, *outputs):
        for tape, x in zip(recorded, outputs[attrs.carries :], strict=True):
            _recorded(b, tape, x)
        block.ends = [_crossing(b, x) for x in outputs[: attrs.carries]]
        if not counted:
            block.ends += [go.value, b.compute(f"{iteration} + 1", INT.dtype, weak=True)]
    with b.entering(b.block, repeats=True):
        starts = [_crossing(b, x) for x in first]
    results = [_standing_for(b, kind) for kind in types]
    if counted:
        iterations = f"{b.module.builtin('range')}({control.value})"
        if attrs.reverse:
            iterations = f"{b.module.builtin('reversed')}({iterations})"
        block.header, text = f"for {iteration} in {iterations}:", iterations
    else:
        starts += [control.value, b.literal(INT.dtype.type(0))]
        results += [_standing_for(b, BOOL), _standing_for(b, INT, bounds=COUNT)]
        block.header, text = f"while {block.parameters[-2]}:", ""
    b.add(Kind.LOOP, results, text, takes=starts, bodies=[block])
    for tape in recorded if attrs.reverse else ():
        b.add(Kind.STATEMENT, [], f"{tape}.reverse()")
    zero = b.literal(INT.dtype.type(0))
    count = emit_scalars.extreme(b, "maximum", control.value, zero) if counted else results[-1]
    shapes = map(_shape, node.item_types)
    return tuple(map(b.place, [count, *results[: attrs.carries], *recorded], shapes))


def _element(b: Builder, tape: Value, iteration: Value, kind: Type) -> Placed:
    value = _standing_for(b, kind)
    value.bases = (tape,) if value.shape else ()
    b.add(Kind.EXPRESSION, [value], f"{tape}[{iteration}]")
    return b.place(value, _shape(kind))
