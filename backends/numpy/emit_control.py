"""Branches, loops, regions and checks as Python's own statements. Tapes are lists."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numpy import emit_scalars
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.steps import COUNT, Block, Kind, Value, is_weakable
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.names import Names
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import BLANK, Note
from gradsmith.symbolic.ir.types import BOOL, INT, TensorType, Type
from gradsmith.symbolic.ops import control as ops

Results = tuple[Placed, ...]

_FEWEST_PACKED, _MOST_COLUMNS = 4, 6  # from 4 values on, a tuple is as quick as an append for each
_LONGEST_NAME = 30


def _shape(kind: Type) -> Shape:
    return kind.shape if isinstance(kind, TensorType) else ()


def _standing_for(b: Builder, kind: Type, **facts: object) -> Value:
    """A value in the form in which values of this type cross the edge of a body."""
    if not isinstance(kind, TensorType):
        return b.value(None, (), **facts)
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
    for block, body in zip(blocks, bodies.values(), strict=True):
        with b.inside(block, node, body, operands) as outputs:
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


def _new_tapes(b: Builder, node: Node, names: Names) -> tuple[list[Value], dict[Value, list[int]]]:
    """A value for each tape that a loop records, and the lists with the results that each holds.

    Many tapes are columns of a few lists of tuples, and their own values are never assigned.
    """
    items = range(1 + node.attrs.carries, len(node.item_types))
    packed = [item for item in items if (node, item) in b.packable]
    packed = packed if len(packed) >= _FEWEST_PACKED else []
    count = -(-len(packed) // _MOST_COLUMNS)
    rows = [packed[len(packed) * i // count : len(packed) * (i + 1) // count] for i in range(count)]
    tapes: dict[int, Value] = {}
    lists: dict[Value, list[int]] = {}
    for row in [*rows, *[[item] for item in items if item not in packed]]:
        held = [names[node.attrs.body.outputs[item]].name for item in row]
        name = "_".join(held) if len("_".join(held)) <= _LONGEST_NAME else f"{held[0]}_etc"
        whole = b.compute("[]", None, note=Note(None, f"{name if row[1:] else held[0]}_tape"))
        lists[whole] = row
        for column, item in enumerate(row):
            tapes[item] = b.value(None) if row[1:] else whole
            if row[1:]:
                b.columns[tapes[item]] = whole, column, len(row)
    return [tapes[item] for item in items], lists


def _record(b: Builder, tape: Value, row: Sequence[Placed]) -> None:
    values = [_crossing(b, x) for x in row]
    entry = tuple_of(map(str, values)) if values[1:] else values[0]
    b.add(Kind.STATEMENT, [], f"{tape}.append({entry})", keeps=values).place = None


@handles(*ops.LOOPS)
def loop(b: Builder, node: Node, *operands: Placed) -> Results:
    attrs, counted = node.attrs, node.op is ops.scan
    control, first, tapes, invariants = ops.split_operands(operands, attrs.carries, attrs.tapes)
    counter, carried, elements, _ = ops.split_operands(
        attrs.body.parameters, attrs.carries, attrs.tapes
    )
    types = node.item_types[1 : 1 + attrs.carries]
    names = b.names.inside(node, attrs.body)
    recorded, lists = _new_tapes(b, node, names)
    block = Block(b.block, repeats=True)
    with b.entering(block):
        most = min(control.value.bounds[1], COUNT[1]) if counted else COUNT[1]
        iteration = _standing_for(b, INT, bounds=(0, max(most - 1, 0)), note=names[counter])
        block.parameters = [_standing_for(b, x.type, note=names[x]) for x in carried]
        state = [b.place(x, _shape(p.type)) for x, p in zip(block.parameters, carried, strict=True)]
        values = [_standing_for(b, x.type, note=names[x]) for x in elements]
        _read(b, [tape.value for tape in tapes], iteration, values)
        read = [b.place(x, _shape(p.type)) for x, p in zip(values, elements, strict=True)]
        if not counted:
            block.parameters += [_standing_for(b, BOOL, note=Note(None, "goes_on")), iteration]
    arguments = [Placed.of(iteration, ()), *state, *read, *invariants]
    with b.inside(block, node, attrs.body, arguments) as (go, *outputs):
        for tape, items in lists.items():
            _record(b, tape, [outputs[item - 1] for item in items])
        block.ends = [_crossing(b, x) for x in outputs[: attrs.carries]]
        if not counted:
            block.ends += [go.value, b.compute(f"{iteration} + 1", INT.dtype, weak=True)]
    with b.entering(b.block, repeats=True):
        starts = [_crossing(b, x) for x in first]
    results = [_standing_for(b, x, note=names[p]) for x, p in zip(types, carried, strict=True)]
    if counted:
        iterations = f"{b.module.builtin('range')}({control.value})"
        if attrs.reverse:
            iterations = f"{b.module.builtin('reversed')}({iterations})"
        block.header, text = f"for {iteration} in {iterations}:", iterations
    else:
        starts += [control.value, b.literal(INT.dtype.type(0))]
        results += [_standing_for(b, BOOL, note=BLANK), _standing_for(b, INT, bounds=COUNT)]
        block.header, text = f"while {block.parameters[-2]}:", ""
    b.add(Kind.LOOP, results, text, takes=starts, bodies=[block])
    for tape in lists if attrs.reverse else ():
        b.add(Kind.STATEMENT, [], f"{tape}.reverse()")
    zero = b.literal(INT.dtype.type(0))
    count = emit_scalars.extreme(b, "maximum", control.value, zero) if counted else results[-1]
    shapes = map(_shape, node.item_types)
    return tuple(map(b.place, [count, *results[: attrs.carries], *recorded], shapes))


def _read(b: Builder, tapes: Sequence[Value], iteration: Value, elements: Sequence[Value]) -> None:
    rows: dict[Value, list[Value | None]] = {}
    for tape, value in zip(tapes, elements, strict=True):
        whole, column, width = b.columns.get(tape, (tape, 0, 1))
        value.bases = (whole,) if value.shape else ()
        if width == 1:
            b.add(Kind.EXPRESSION, [value], f"{tape}[{iteration}]").place = None
        elif rows.setdefault(whole, [None] * width)[column] is None:
            rows[whole][column] = value
        else:  # the loop takes one tape twice
            b.add(Kind.EXPRESSION, [value], f"{whole}[{iteration}][{column}]")
    for whole, row in rows.items():
        targets = ", ".join(str(x or b.value(None, note=Note(None, "unused"))) for x in row)
        step = b.add(Kind.STATEMENT, [x for x in row if x], f"{targets} = {whole}[{iteration}]")
        step.reads, step.place = [whole, iteration], None
