"""Tracing Python functions into the bodies of branches, loops and regions.

A write to an outer tensor inside a body becomes one more result of the op, so such a variable is
both an input and an output of it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradsmith.symbolic.errors import Location, ShapeError, TraceError
from gradsmith.symbolic.ir.dims import Dim
from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import (
    constant_node,
    dim_of,
    fill_value,
    new_variable,
    node_of,
    variable,
)
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import add_note, note_of
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import BOOL, INT, TapeType
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.ops.elementwise import where
from gradsmith.symbolic.ops.shape import cast_to, require_shape, reshape_to
from gradsmith.symbolic.tracer.lengths import note_join, varying_axes, with_lengths
from gradsmith.symbolic.tracer.padding import Padding, Trial
from gradsmith.symbolic.tracer.path_joins import (
    ABSENT,
    Sharing,
    Slot,
    differ,
    matching_leaves,
    memory_of,
    outer_inputs,
    result_types,
    shapes_of,
)
from gradsmith.symbolic.tracer.scope import Scope, Storage, current_scope
from gradsmith.symbolic.tracer.size_checks import add_check
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import Tree, flatten_tree

Result = TypeVar("Result")


def as_predicate(value: Operand) -> Tensor:
    """The truth of a value with one element."""
    x = as_tensor(value)
    if any(dim != 1 for dim in x._type.shape):
        raise ShapeError(
            f"the truth value of an array of shape {x._type.shape} is ambiguous; use .any() or "
            ".all(), or np.where to choose element by element"
        )
    x = reshape_to(x, ())
    return x if x.dtype == bool else np.not_equal(x, 0)


def _run(op: Op, operands: Sequence[Node], **attrs: object) -> list[Node]:
    return [result._node for result in op(*map(Tensor, operands), **attrs)]


def _contents(storage: Storage) -> Node:
    """What `storage` holds, invalidated or not: if it is, it stays so outside and is never read."""
    where, storage.invalidated_at = storage.invalidated_at, None
    try:
        return storage.read()
    finally:
        storage.invalidated_at = where


def _cond(chosen: Node, arms: Sequence[Scope], outputs: Sequence[Sequence[Node]]) -> list[Node]:
    # Inside a branch the predicate is an ordinary captured value, so parameter 0 goes unused.
    unused = new_variable("predicate", BOOL)
    inputs = outer_inputs(arms, [*outputs[0], *outputs[1]], [unused])
    return _run(
        ops.cond,
        [chosen, *inputs],
        if_true=Body.of([unused, *inputs], outputs[0]),
        if_false=Body.of([unused, *inputs], outputs[1]),
        types=result_types(outputs[0], inputs),
    )


def _capture(arm: Scope, leaves: Iterable[object]) -> None:
    """Let the arm capture the outer arrays that it only hands on, and so their sizes."""
    with arm:
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                _ = leaf._node


def _with_joined_lengths(
    chosen: Node,
    arms: Sequence[Scope],
    values: Sequence[Sequence[Node]],
    varying: Sequence[Sequence[int]],
) -> list[list[Node]]:
    """Each arm's values, with the lengths of whichever arm is taken on their `varying` axes.

    A result's type may mention only operands, so an earlier branch gives these lengths alone.
    """
    choices = [  # for each value and axis, the length in each arm
        {axis: tuple(node.type.shape[axis] for node in pair) for axis in axes}
        for *pair, axes in zip(*values, varying, strict=True)
    ]
    distinct = list(dict.fromkeys(dims for choice in choices for dims in choice.values()))
    lengths = []
    for arm, dims in zip(arms, zip(*distinct, strict=True), strict=True):
        found = [node_of(dim) for dim in dims]
        if arm.effects in arm.writes:  # the arm's checks come first
            found = [where.node(arm.writes[arm.effects], x, constant_node(0)) for x in found]
        lengths.append(found)
    joined = dict(zip(distinct, _cond(chosen, arms, lengths), strict=True))
    for dims, length in joined.items():
        note_join(length, dims)
    for arm in arms:
        arm.captured.update(dict.fromkeys(joined.values()))

    def retyped(node: Node, choice: dict[int, tuple[Dim, ...]]) -> Node:
        dims = {axis: dim_of(joined[pair]) for axis, pair in choice.items()}
        shape = with_lengths(node.type.shape, dims)
        return require_shape.node(node, shape=shape) if choice else node

    return [list(map(retyped, nodes, choices)) for nodes in values]


def join(chosen: Node, arms: Sequence[Scope], sides: Sequence[Sequence[object]]) -> list[Any]:
    """The leaves after a branch whose arms, true and then false, ended with these leaves."""
    pairs = list(zip(*sides, strict=True))
    leaves = [other if one is ABSENT else one for one, other in pairs]
    with Scope():
        slots = {i: Slot.holding(*pair) for i, pair in enumerate(pairs) if differ(*pair)}
    for arm, side in zip(arms, sides, strict=True):
        _capture(arm, [side[i] for i in slots])
    outer = {node for arm in arms for node in arm.captured}
    varying = {i: varying_axes(shapes_of(pairs[i]), outer) for i in slots}
    values = []
    sharing = Sharing()
    for arm, side in zip(arms, sides, strict=True):
        with arm:
            values.append([slot.fit(side[i], varying[i]) for i, slot in slots.items()])
            sharing.add_path({i: side[i] for i in slots}, arm)
    if any(varying.values()):
        values = _with_joined_lengths(chosen, arms, values, list(varying.values()))
    written = list(dict.fromkeys(storage for arm in arms for storage in arm.writes))
    outputs = []
    for arm, nodes in zip(arms, values, strict=True):
        with arm:
            outputs.append([*map(_contents, written), *nodes])
    if not outputs[0]:
        return leaves
    results = _cond(chosen, arms, outputs)
    invalidated = [item for arm in arms for item in arm.invalidated.items()]
    Scope.take_effects(zip(written, results, strict=False), invalidated)
    for (i, slot), node in zip(slots.items(), results[len(written) :], strict=True):
        leaves[i] = slot.tensor(node)
    sharing.apply(leaves)
    return leaves


def branch(
    predicate: Operand, if_true: Callable[[], Result], if_false: Callable[[], Result]
) -> Result:
    """The result of one of two functions, chosen at run time."""
    chosen = as_predicate(predicate)._node
    with Scope() as true_arm:
        leaves, structure = flatten_tree(if_true())
    with Scope() as false_arm:
        others = matching_leaves(structure, if_false(), "the results of both branches")
    return structure.build(join(chosen, [true_arm, false_arm], [leaves, others]))


def _storages(leaves: Iterable[object]) -> Iterable[Storage]:
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            yield leaf._storage
            yield from _storages(x for view in leaf._views for x in getattr(view, "indices", ()))


def run_apart(function: Callable[[], Result], errstate: tuple[tuple[str, str], ...] = ()) -> Result:
    """The result of `function`, traced into a region.

    A region runs exactly once, so the arrays made in it move out with their aliasing intact.
    """
    with Scope(runs_once=True) as scope:
        scope.errstate = errstate
        result = function()
        made = [s for s in dict.fromkeys(_storages(flatten_tree(result)[0])) if scope.owns(s)]
        leaving = [s for s in made if not s.node.is_constant]
        outputs = [_contents(storage) for storage in leaving]
    outputs += scope.writes.values()
    results = []
    if outputs:
        inputs = outer_inputs([scope], outputs, [])
        body, types = Body.of(inputs, outputs), result_types(outputs, inputs)
        results = _run(ops.region, inputs, body=body, errstate=errstate, types=types)
    for storage, node in zip(leaving, results, strict=False):
        storage.node = node
    for storage in made:
        storage.writer = current_scope()
    writes = zip(scope.writes, results[len(leaving) :], strict=True)
    Scope.take_effects(writes, scope.invalidated.items())
    return result


def require(holds: Operand, error: type[BaseException], message: str, *values: Operand) -> None:
    """Raise `error(message.format(*values))` at run time unless `holds`."""
    scope = current_scope()
    if scope is None or not scope.root.isolated:
        raise TraceError(
            "a function with run-time checks (assert, raise) cannot be applied to symbolic "
            "tensors; compile it with gs.jit instead"
        )
    add_check(scope, as_predicate(holds), ops.Failure(error, message), values)


class Loop:
    """A loop's body, traced until what it carries, and with which types, stops changing.

    An iteration is `step(number, leaves) -> (leaves, go on)`. Nothing takes effect before `run`.
    """

    def __init__(
        self, step: Callable[[Tensor, list[Any]], tuple[Sequence[Any], Any]], leaves: Sequence[Any]
    ) -> None:
        self._step = step
        self._leaves = list(leaves)
        self.slots: dict[int, Slot] = {}  # the leaves that an iteration rebinds
        self._paddings: defaultdict[int, Padding] = defaultdict(Padding)
        self._written: dict[Storage, None] = {}  # the outer arrays that an iteration writes into
        self._invalidated: dict[Storage, Location | str] = {}
        self._sharing = Sharing()  # at the start of any iteration
        while self._trace():
            pass

    def _progress(self) -> tuple[dict[int, Slot], list[int]]:
        absent = sum(leaf is ABSENT for leaf in self._leaves)
        counts = [len(self._written), len(self._invalidated), len(self._sharing), absent]
        return dict(self.slots), counts

    def _trace(self) -> bool:
        """Trace one iteration; true if it showed something new and must be traced again."""
        old_slots, old_counts = self._progress()
        self.iteration = new_variable("i", INT)
        self._stand_ins = [new_variable("written", s.node.type) for s in self._written]
        self.carried = {i: new_variable("carried", slot.type) for i, slot in self.slots.items()}
        with Scope() as self._scope:
            written = zip(self._written, self._stand_ins, strict=True)
            Scope.take_effects(written, self._invalidated.items())
            entering = self._state(self.carried.values(), {}, self._sharing)
            self.leaving, go = self._step(Tensor(self.iteration, Form.PYTHON), list(entering))
            self._sources = {  # for each array that an iteration only hands on, where it comes from
                i: j
                for i in self.slots
                for j in self.slots
                if self.leaving[i] is entering[j] and memory_of(entering[j])
            }
            self.go = as_predicate(go)._node
            for i, (old, new) in enumerate(zip(entering, self.leaving, strict=True)):
                if old is ABSENT and not isinstance(new, Tensor):
                    self._leaves[i] = new  # a known value stays known if no iteration changes it
                elif i in self.slots or differ(old, new):
                    differ(0, new)  # raises unless it is a number or an array
                    self.slots[i] = self._slot(i, (old, new))
            if self.slots == old_slots:
                values = self._fitted(self.leaving)
                self.next, self._next_lengths = self._padded(values), self._lengths_of(values)
            self._outputs = [_contents(storage) for storage in self._written]
            self._at_end = Sharing()  # after at least one iteration
            for sharing in (self._at_end, self._sharing):
                sharing.add_path({i: self.leaving[i] for i in self.slots}, self._scope)
            outer = {s: at for s, at in self._scope.invalidated.items() if not self._scope.owns(s)}
        self._sharing.add_path({i: self._leaves[i] for i in self.slots})
        if self.slots.keys() == old_slots.keys():
            self._written.update(dict.fromkeys(self._scope.writes))
            self._invalidated.update(outer)
        else:  # a leaf that starts to be carried takes the writes to it along
            moved = {s for i in self.slots for s in memory_of(self._leaves[i])[:1]}
            self._written = {s: None for s in self._scope.writes if s not in moved}
        return self._progress() != (old_slots, old_counts)

    def _slot(self, i: int, pair: tuple[object, object]) -> Slot:
        """What carries leaf `i`, which an iteration starts and ends with as `pair`."""
        slot, padding = Slot.holding(*pair), self._paddings[i]
        padding.include(varying_axes(shapes_of(pair), self._scope.captured))
        for axis, length in padding.lengths.items():
            note_join(length, [shape[axis] for shape in shapes_of(pair)])
        return dataclasses.replace(slot, type=padding.buffer_type(slot.type))

    def _fitted(self, leaves: Sequence[object]) -> dict[int, Node]:
        return {i: slot.fit(leaves[i], self._paddings[i].lengths) for i, slot in self.slots.items()}

    def _padded(self, values: dict[int, Node]) -> dict[int, Node]:
        return {i: self._paddings[i].padded(value) for i, value in values.items()}

    def _lengths_of(self, values: dict[int, Node]) -> list[Node]:
        return [length for i, x in values.items() for length in self._paddings[i].lengths_of(x)]

    def _state(
        self, carried: Iterable[Node], lengths: dict[Node, Node], sharing: Sharing
    ) -> list[Any]:
        """The state's leaves, with these nodes for the ones that an iteration rebinds."""
        leaves = list(self._leaves)
        for (i, slot), node in zip(self.slots.items(), carried, strict=True):
            leaves[i] = slot.tensor(self._paddings[i].unpadded(node, lengths))
        sharing.apply(leaves)
        return leaves

    def run(
        self,
        *,
        iterations: Operand | None = None,
        start: Operand = True,
        recorded: Sequence[Node] = (),
    ) -> list[Any]:
        """The leaves after the loop.

        With `iterations` and a body that always goes on, it runs that often. Otherwise it starts
        if `start` holds and runs until an iteration says to stop. Afterwards `tapes` has what each
        `recorded` value of the body was in each of the `count` iterations.
        """
        if not self._stand_ins and not self.carried:
            return self._leaves
        if iterations is None:
            op, control, go = ops.while_loop, as_predicate(start)._node, self.go
        else:
            op, control, go = ops.scan, cast_to(iterations, np.int64)._node, constant_node(True)
        values = self._fitted(self._leaves)
        written = [_contents(storage) for storage in self._written]
        paddings = [self._paddings[i] for i in self.slots]
        lengths = [node for padding in paddings for node in padding.lengths.values()]
        first_lengths = self._lengths_of(values)
        initial = [*written, *self._padded(values).values(), *first_lengths]
        outputs = [go, *self._outputs, *self.next.values(), *self._next_lengths]
        if recorded and lengths:
            raise TraceError("a loop cannot both append to a list and change an array's length")
        own = [self.iteration, *self._stand_ins, *self.carried.values(), *lengths]
        inputs = outer_inputs([self._scope], [*outputs, *recorded], own)
        operands = [control, *initial, *inputs]
        types = (
            INT,
            *result_types(outputs[1:], inputs),
            *[TapeType(x.tensor_type) for x in recorded],
        )
        layout = {"carries": len(initial), "tapes": 0, "reverse": False}
        body = Body.of([*own, *inputs], [*outputs, *recorded])
        if lengths:
            capacities = [node for padding in paddings for node in padding.capacities.values()]
            outer = [control, *written, *values.values(), *inputs]
            trial = Trial(operands, body, types, capacities, self._position_of_checks())
            operands, types = trial.with_sufficient_capacities(outer)
        count, *results = _run(op, operands, body=body, types=types, **layout)
        add_note(count.operands[0], note_of(self.iteration))  # a loop is named for its counter
        self.count = count if iterations is None else control
        results, self.tapes = results[: len(initial)], results[len(initial) :]
        last_lengths = dict(zip(lengths, results[len(results) - len(lengths) :], strict=True))
        for inner, last in last_lengths.items():
            note_join(last, [dim_of(inner)])
        known_iterations = fill_value(control)
        surely_runs = (known_iterations or 0) > 0
        sharing = self._at_end if surely_runs else self._sharing
        leaves = self._state(results[len(written) :][: len(values)], last_lengths, sharing)
        writes = dict(zip(self._written, results, strict=False))
        invalidated = dict(self._invalidated)
        if iterations is not None and known_iterations is not None:
            for i, buffer in self._swapped_buffers(int(known_iterations)).items():
                if invalidated.pop(buffer._storage, None):
                    writes[buffer._storage] = leaves[i]._node
                leaves[i] = buffer
        Scope.take_effects(writes.items(), invalidated.items())
        return leaves

    def _position_of_checks(self) -> int | None:
        """Which of the body's outputs is the chain of run-time checks, if it has any."""
        storages, effects = list(self._written), self._scope.effects
        return 1 + storages.index(effects) if effects in storages else None

    def changes(self, memory: Iterable[Storage]) -> bool:
        """Whether an iteration may write into any of these outer arrays."""
        return any(storage in self._written or storage in self._invalidated for storage in memory)

    def written(self) -> dict[Node, Node]:
        """For each outer array that an iteration writes into, its value before and after one."""
        return dict(zip(self._stand_ins, self._outputs, strict=True))

    def reads_outer_values(self) -> bool:
        return bool(self._scope.captured)

    def may_write_an_input(self) -> bool:
        """Whether only some iterations may write to an input, which leaves it unreadable."""
        return not self._sources and any(s.initial.op is variable for s in self._invalidated)

    def _swapped_buffers(self, iterations: int) -> dict[int, Tensor]:
        """Which of the first arrays each leaf ends as, where iterations only pass those round."""
        sources = self._sources
        first = {i: self._leaves[i] for i in sources}
        is_exact = not self._sharing.twins and all(
            type(x) is Tensor
            and not x._views
            and x._type == self.slots[i].type
            and x._storage not in self._written
            for i, x in first.items()
        )
        if not is_exact or sorted(sources.values()) != sorted(sources):
            return {}
        ends = {}
        for i in sources:
            cycle = [i]
            while sources[cycle[-1]] != i:
                cycle.append(sources[cycle[-1]])
            ends[i] = first[cycle[iterations % len(cycle)]]
        return ends


def repeat(
    step: Callable[[Tensor, Any], tuple[Tree, Operand]],
    state: Tree,
    *,
    iterations: Operand | None = None,
    start: Operand = True,
) -> Any:
    """The state after a loop whose iterations are `step(number, state) -> (state, go on)`."""
    leaves, structure = flatten_tree(state)

    def flat_step(iteration: Tensor, leaves: Sequence[object]) -> tuple[Sequence[object], Operand]:
        state, go = step(iteration, structure.build(leaves))
        return matching_leaves(structure, state, "a loop's state before and after an iteration"), go

    return structure.build(Loop(flat_step, leaves).run(iterations=iterations, start=start))
