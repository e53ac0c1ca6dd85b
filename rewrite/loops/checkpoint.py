"""Checkpointing: a loop whose tapes would not fit the budget runs in segments.

Loops that tapes connect form a group, and are all cut at the same iterations. Each becomes an
outer loop over the segments, which records only the carries at the start of each. A loop that
read a tape computes one segment of it again from those. That holds at any order of derivative.

Where the number of iterations is known only at run time, the first iterations, the *head*, are
taped as before until the budget is used up. A short run then computes nothing twice.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from gradsmith.rewrite.loops.dead_code import needed_inputs, prune
from gradsmith.rewrite.loops.groups import can_repeat, iterations_of, source_of, tape_groups
from gradsmith.rewrite.loops.parts import Carry, Input, Loop, replace_nodes
from gradsmith.symbolic.ir.dims import definers_in, is_static
from gradsmith.symbolic.ir.graph import all_nodes, map_bodies, substitute, transform
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, pack, results_of
from gradsmith.symbolic.ir.types import BOOL, FLOAT, INT, TapeType, TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.assumed_sizes import assumed_length, assumed_size
from gradsmith.symbolic.ops.control import LOOPS, scan, while_loop
from gradsmith.symbolic.ops.ordering import flatnonzero
from gradsmith.symbolic.ops.shape import cast
from gradsmith.symbolic.ops.ufuncs import sqrt

TAPE_BUDGET = 256 << 20  # bytes, for one group of loops
# A head triples a loop's code, so one that records less in an iteration gets none, and stays whole.
SMALLEST_WITH_HEAD = 4096  # bytes
_FEW, _MANY = 32, 1000  # iterations that an inner loop may have, where that is unknown

_TRUE, _ZERO, _ONE = constant_node(True), constant_node(0), constant_node(1)


def _bytes(node: Node, iterations: int = _FEW) -> int:
    """The memory that a value takes, which for a tape is that of all its elements."""
    if isinstance(node.type, TensorType):
        return assumed_size(node.type.shape) * node.type.dtype.itemsize
    loop = source_of(node)
    if loop is None:
        return 0
    count = iterations_of(loop)
    return (iterations if count is None else count) * _entry_bytes(loop, node.attrs.item)


def _longest_part(loop: Node) -> int:
    """A bound on the run-time lengths in a loop: those of slices, and of what masks select."""
    masks = [x.operands[0] for x in all_nodes(loop.attrs.body.outputs) if x.op is flatnonzero]
    arrays = [x for x in (*loop.operands, *masks) if isinstance(x.type, TensorType)]
    return max([assumed_length(dim) for x in arrays for dim in x.type.shape], default=1)


def _entry_bytes(loop: Node, item: int) -> int:
    """What one iteration adds to a tape."""
    value = loop.attrs.body.outputs[item]
    if not (isinstance(value.type, TensorType) and definers_in(value.type)):
        return _bytes(value)
    longest = _longest_part(loop)
    lengths = [longest if definers_in(dim) else dim for dim in value.type.shape]
    return assumed_size(lengths) * value.type.dtype.itemsize


def is_too_long_to_keep(node: Node) -> bool:
    """Whether an outer loop should compute an inner loop's tape again, and not record it."""
    return isinstance(node.type, TapeType) and 4 * _bytes(node, _MANY) > TAPE_BUDGET


def _tape_items(loop: Node) -> range:
    return range(1 + loop.attrs.carries, len(loop.item_types))


def _carries(loop: Node) -> list[Node]:
    """The carries that a loop ends with."""
    return results_of(loop)[1 : 1 + loop.attrs.carries]


def _initial(loop: Node) -> list[Node]:
    return list(loop.operands[1 : 1 + loop.attrs.carries])


def _checkpoint_bytes(loop: Node) -> int:
    """The size of those carries from which the loop's tapes can be computed again."""
    if not _tape_items(loop):
        return 0
    needed = needed_inputs(loop, set(_tape_items(loop)))
    return sum(_bytes(x) for x in _initial(loop) if x in needed)


def _segment(
    loop: Node, start: Node, length: Node, state: Sequence[Node], sources: dict[Node, Node]
) -> Loop:
    """`length` iterations of a loop from `start`, on the tapes of its sources' same segment."""
    parts = Loop.of(loop)
    number = new_variable("i", INT)
    shifted = number if start is _ZERO else ew.add.node(number, start)
    go_on, *outputs = substitute(parts.outputs, {parts.control.inner: shifted})
    carries = zip(state, parts.carries, outputs, strict=False)
    tapes = [
        Input(get.node(sources[tape.operands[0]], item=tape.attrs.item), inner)
        for tape, inner in parts.tapes
    ]
    return dataclasses.replace(
        parts,
        control=Input(length, number),
        go_on=go_on,
        carries=[Carry(outer, carry.inner, after) for outer, carry, after in carries],
        tapes=tapes,
        invariants=[*parts.invariants, Input(start, start)]
        if start is not _ZERO
        else parts.invariants,
        records=dict(zip(outputs[len(state) :], parts.records.values(), strict=True)),
    )


def _counted(segment: Loop) -> Node:
    return dataclasses.replace(segment, op=scan, go_on=_TRUE).node()


def _until_it_stops(segment: Loop, starts: Node) -> tuple[Node, Node]:
    """A segment of a `while_loop`, which may end early; and whether the loop goes on after it."""
    limit, number = segment.control
    inner_limit = new_variable("limit", INT)
    has_room = ew.less.node(ew.add.node(number, _ONE), inner_limit)
    node = dataclasses.replace(
        segment,
        control=Input(starts, number),
        go_on=ew.logical_and.node(segment.go_on, has_room),
        carries=[*segment.carries, Carry(starts, new_variable("goes_on", BOOL), segment.go_on)],
        invariants=[*segment.invariants, Input(limit, inner_limit)],
    ).node()
    *results, goes_on = results_of(node)[: 2 + len(segment.carries)]
    tapes = results_of(node)[2 + len(segment.carries) :]
    return pack.node(*results, *tapes), goes_on


class _Segmenting:
    """Builds the segmented form of one group. `ratio` is checkpoint size over entry size."""

    def __init__(self, group: Sequence[Node], head: int, ratio: float) -> None:
        self.group, self.head, self.ratio = group, head, ratio
        self.number = new_variable("segment", INT)
        self.heads: dict[Node, Node] = {}
        self.again: dict[Node, Node] = {}  # each loop's segment, computed from its checkpoint
        self.checkpoints: list[Input] = []
        self.replacements: dict[Node, Node] = {}
        # Stand-ins, so that no work from outside moves into the outer loops.
        self.invariants: dict[Node, Node] = {}

    def run(self) -> dict[Node, Node]:
        first, *others = self.group
        if first.op is while_loop:
            self._add_while_loop(first)
        else:
            self._divide(ew.maximum.node(first.operands[0], _ZERO))
            self._add_scan(first)
        for loop in others:
            self._add_scan(loop)
        return self.replacements

    def _inside(self, node: Node) -> Node:
        return self.invariants.setdefault(node, new_variable("invariant", node.type))

    def _divide(self, total: Node) -> None:
        """Choose the segments' length for the least memory, that of checkpoints and one segment."""
        self.total = total
        self.head_length = ew.minimum.node(total, constant_node(self.head)) if self.head else _ZERO
        rest = ew.subtract.node(total, self.head_length)
        scaled = ew.multiply.node(cast.node(rest, dtype=FLOAT.dtype), constant_node(self.ratio))
        longest = ew.add.node(cast.node(sqrt.node(scaled), dtype=INT.dtype), _ONE)
        rounded_up = ew.add.node(rest, ew.subtract.node(longest, _ONE))
        self.count = ew.floor_divide.node(rounded_up, longest)
        self.start = ew.multiply.node(self.number, self._inside(longest))
        if self.head:
            self.start = ew.add.node(self.start, constant_node(self.head))
        left = ew.subtract.node(self._inside(total), self.start)
        self.length = ew.minimum.node(self._inside(longest), left)

    def _inner(self, loop: Node, start: Node, length: Node, state: Sequence[Node]) -> Loop:
        segment = _segment(loop, start, length, state, self.again)
        own = len(Loop.of(loop).invariants)
        inside = [Input(self._inside(outer), inner) for outer, inner in segment.invariants[:own]]
        segment.invariants = [*inside, *segment.invariants[own:]]
        return segment

    def _outer(self, loop: Node, control: Node, carries: list[Carry], kept: list[Node]) -> Loop:
        return Loop(
            loop.op,
            Input(control, self.number),
            _TRUE,
            carries,
            list(self.checkpoints),
            [Input(*pair) for pair in self.invariants.items()],
            {value: TapeType(value.tensor_type) for value in kept},
            loop.attrs.reverse,
        )

    def _read(self, tapes: Sequence[Node]) -> list[Node]:
        """The elements of these tapes, as the later outer loops see them."""
        recorded = [tape.operands[0].attrs.body.outputs[tape.attrs.item] for tape in tapes]
        elements = [new_variable("checkpoint", value.type) for value in recorded]
        self.checkpoints += map(Input, tapes, elements)
        return elements

    def _run_head(self, loop: Node, state: Sequence[Node]) -> list[Node]:
        if not self.head:
            return list(state)
        self.heads[loop] = _counted(_segment(loop, _ZERO, self.head_length, state, self.heads))
        return _carries(self.heads[loop])

    def _finish(self, loop: Node, final: Sequence[Node], checkpoints: Sequence[Node]) -> None:
        inner = self._inner(loop, self.start, self.length, self._read(checkpoints))
        self.again[loop] = _counted(inner)
        # Only the group's own loops read the tapes, and those are replaced too.
        self.replacements |= dict(zip(results_of(loop), [self.total, *final], strict=False))

    def _add_scan(self, loop: Node) -> None:
        state = _initial(loop) if loop.attrs.reverse else self._run_head(loop, _initial(loop))
        before = [new_variable("carry", x.type) for x in state]
        after = _carries(_counted(self._inner(loop, self.start, self.length, before)))
        outer = self._outer(loop, self.count, list(map(Carry, state, before, after)), before).node()
        final = self._run_head(loop, _carries(outer)) if loop.attrs.reverse else _carries(outer)
        self._finish(loop, final, results_of(outer)[1 + len(state) :])

    def _add_while_loop(self, loop: Node) -> None:
        """Its length is unknown until it ends, so each segment is a little longer than the last."""
        segment = _segment(loop, _ZERO, constant_node(self.head), _initial(loop), {})
        self.heads[loop], starts = _until_it_stops(segment, loop.operands[0])
        self.head_length, *state = results_of(self.heads[loop])[: 1 + loop.attrs.carries]

        grown = ew.multiply.node(
            cast.node(self.number, dtype=FLOAT.dtype), constant_node(self.ratio)
        )
        limit = ew.add.node(cast.node(grown, dtype=INT.dtype), _ONE)
        start, before = new_variable("start", INT), [new_variable("carry", x.type) for x in state]
        inner, goes_on = _until_it_stops(self._inner(loop, start, limit, before), _TRUE)
        length, *after = results_of(inner)[: 1 + len(state)]
        position = Carry(self.head_length, start, ew.add.node(start, length))
        carries = [position, *map(Carry, state, before, after)]
        parts = self._outer(loop, starts, carries, [start, length, *before])
        parts.go_on = goes_on
        self.count, self.total, *results = results_of(parts.node())
        final, tapes = results[: len(state)], results[len(state) :]
        self.start, self.length = self._read(tapes[:2])
        self._finish(loop, final, tapes[2:])


def _segmented(group: Sequence[Node], smallest_with_head: float) -> dict[Node, Node]:
    """What replaces the results of a group's loops; nothing if they are better left whole."""
    entry = sum(_entry_bytes(loop, item) for loop in group for item in _tape_items(loop))
    checkpoint = sum(map(_checkpoint_bytes, group))
    count, head = iterations_of(group[0]), 0
    if count is None:
        if entry < smallest_with_head:
            return {}
        head = max(TAPE_BUDGET // entry, 1)
        count = 100 * head
    # Segments of the best length need 2 * sqrt(count * checkpoint * entry); half must be saved.
    if count * entry <= max(TAPE_BUDGET, 16 * checkpoint) or count < 2:
        return {}
    return _Segmenting(group, head, checkpoint / entry).run()


def _has_fixed_types(loop: Node) -> bool:
    kinds = [x.type for x in _initial(loop)]
    is_fixed = all(isinstance(kind, TensorType) and is_static(kind.shape) for kind in kinds)
    number, *parameters = loop.attrs.body.parameters
    if not is_fixed or number in definers_in(tuple(x.type for x in parameters)):
        return False
    return not definers_in((loop.type, *[x.type for x in loop.operands]))


def _in_segments(outputs: Sequence[Node], smallest_with_head: float) -> list[Node]:
    changes: dict[Node, Node] = {}
    for group in tape_groups(outputs):
        is_plain = all(_has_fixed_types(loop) and can_repeat(loop) for loop in group)
        if is_plain and all(loop.op is scan for loop in group[1:]):
            changes |= _segmented(group, smallest_with_head)
    if not changes:
        return list(outputs)
    # The checkpoints may pass the budget in turn.
    return _in_segments(prune(replace_nodes(outputs, changes)), math.inf)


def checkpoint_long_loops(outputs: Sequence[Node], *, is_nested: bool = False) -> list[Node]:
    """`outputs`, which are pruned, with the loops whose tapes pass the budget run in segments."""

    def enter(node: Node) -> Node:
        inside = is_nested or node.op in LOOPS
        return map_bodies(
            node,
            lambda body: body.with_outputs(checkpoint_long_loops(body.outputs, is_nested=inside)),
        )

    smallest = TAPE_BUDGET / _MANY if is_nested else SMALLEST_WITH_HEAD
    return _in_segments(transform(outputs, enter), smallest)
