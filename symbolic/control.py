"""Tracing Python functions into the bodies of branches, loops and regions.

A write to an outer tensor inside a body becomes one more result of the op, so such a variable is
both an input and an output of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import Location, ShapeError, TraceError
from gradsmith.symbolic.graph import Body
from gradsmith.symbolic.leaves import constant_node, fill_value, new_variable, variable
from gradsmith.symbolic.node import Node, Op
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.ops.shape import cast_to, reshape_to
from gradsmith.symbolic.paths import (
    ABSENT,
    Sharing,
    Slot,
    differ,
    is_numeric,
    matching_leaves,
    memory_of,
    outer_inputs,
    result_types,
)
from gradsmith.symbolic.scope import Scope, Storage, current_scope
from gradsmith.symbolic.tensor import Form, Tensor, apply, as_tensor
from gradsmith.symbolic.trees import flatten_tree
from gradsmith.symbolic.types import BOOL, INT

__all__ = ["Loop", "as_predicate", "branch", "is_numeric", "join", "repeat", "require", "run_apart"]


def as_predicate(value: Any) -> Tensor:
    """The truth of a value with one element."""
    x = as_tensor(value)
    if any(dim != 1 for dim in x._type.shape):
        raise ShapeError(
            f"the truth value of an array of shape {x._type.shape} is ambiguous; use .any() or "
            ".all(), or np.where to choose element by element"
        )
    x = reshape_to(x, ())
    return x if x.dtype == bool else np.not_equal(x, 0)


def _run(op: Op, operands: Sequence[Node], **attrs: Any) -> list[Node]:
    return [result._node for result in apply(op, [Tensor(node) for node in operands], attrs)]


def _contents(storage: Storage) -> Node:
    """What `storage` holds, spoilt or not: if it is, it stays so outside and is never read."""
    where, storage.spoilt_at = storage.spoilt_at, None
    try:
        return storage.read()
    finally:
        storage.spoilt_at = where


def join(chosen: Node, arms: Sequence[Scope], sides: Sequence[Sequence[Any]]) -> list[Any]:
    """The leaves after a branch whose arms, true and then false, ended with these leaves."""
    pairs = list(zip(*sides, strict=True))
    leaves = [other if one is ABSENT else one for one, other in pairs]
    with Scope():
        slots = {i: Slot.holding(*pair) for i, pair in enumerate(pairs) if differ(*pair)}
    written = list(dict.fromkeys(storage for arm in arms for storage in arm.writes))
    outputs = []
    sharing = Sharing()
    for arm, side in zip(arms, sides, strict=True):
        with arm:
            outputs.append([*map(_contents, written), *[s.fit(side[i]) for i, s in slots.items()]])
            sharing.add_path({i: side[i] for i in slots}, arm)
    if not outputs[0]:
        return leaves
    # Inside a branch the predicate is an ordinary captured value, so parameter 0 goes unused.
    unused = new_variable("predicate", BOOL)
    inputs = outer_inputs(arms, [*outputs[0], *outputs[1]], [unused])
    results = _run(
        ops.cond,
        [chosen, *inputs],
        if_true=Body.of([unused, *inputs], outputs[0]),
        if_false=Body.of([unused, *inputs], outputs[1]),
        types=result_types(outputs[0], inputs),
    )
    spoilt = [item for arm in arms for item in arm.spoilt.items()]
    Scope.take_effects(zip(written, results, strict=False), spoilt)
    for (i, slot), node in zip(slots.items(), results[len(written) :], strict=True):
        leaves[i] = slot.tensor(node)
    sharing.apply(leaves)
    return leaves


def branch(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of one of two functions, chosen at run time."""
    chosen = as_predicate(predicate)._node
    with Scope() as true_arm:
        leaves, structure = flatten_tree(if_true())
    with Scope() as false_arm:
        others = matching_leaves(structure, if_false(), "the results of both branches")
    return structure.build(join(chosen, [true_arm, false_arm], [leaves, others]))


def _storages(leaves: Iterable[Any]) -> Iterable[Storage]:
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            yield leaf._storage
            yield from _storages(x for view in leaf._views for x in getattr(view, "indices", ()))


def run_apart(function: Callable[[], Any], errstate: tuple[tuple[str, str], ...] = ()) -> Any:
    """The result of `function`, traced into a region.

    A region runs exactly once, so the arrays made in it move out with their aliasing intact.
    """
    with Scope() as scope:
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
    Scope.take_effects(writes, scope.spoilt.items())
    return result


def require(holds: Any, error: type[BaseException], message: str, *values: Any) -> None:
    """Raise `error(message.format(*values))` at run time unless `holds`."""
    scope = current_scope()
    if scope is None or not scope.root.isolated:
        raise TraceError(
            "a function with run-time checks (assert, raise) cannot be applied to symbolic "
            "tensors; compile it with gs.jit instead"
        )
    effects = Tensor(scope.effects.read())
    after = ops.check(effects, as_predicate(holds), *values, failure=ops.Failure(error, message))
    scope.effects.write(after._node)


class Loop:
    """A loop's body, traced until what it carries, and with which types, stops changing.

    A trip runs `step(trip number, leaves) -> (leaves, go on)`. Nothing takes effect before `run`.
    """

    def __init__(
        self, step: Callable[[Tensor, list[Any]], tuple[Sequence[Any], Any]], leaves: Sequence[Any]
    ) -> None:
        self._step = step
        self._leaves = list(leaves)
        self.slots: dict[int, Slot] = {}  # the leaves that a trip rebinds
        self._written: dict[Storage, None] = {}  # the outer arrays that a trip writes into
        self._spoilt: dict[Storage, Location | str] = {}
        self._sharing = Sharing()  # at the start of any trip
        while self._trace():
            pass

    def _progress(self) -> tuple[Any, ...]:
        absent = sum(leaf is ABSENT for leaf in self._leaves)
        return dict(self.slots), len(self._written), len(self._spoilt), len(self._sharing), absent

    def _trace(self) -> bool:
        """Trace one trip; true if that showed something new, so that it must be traced again."""
        before = self._progress()
        self.trip = new_variable("i", INT)
        self._stand_ins = [new_variable("written", s.node.type) for s in self._written]
        self.carried = {i: new_variable("carried", slot.type) for i, slot in self.slots.items()}
        with Scope() as self._scope:
            written = zip(self._written, self._stand_ins, strict=True)
            Scope.take_effects(written, self._spoilt.items())
            entering = self._state(self.carried.values(), self._sharing)
            self.leaving, go = self._step(Tensor(self.trip, Form.PYTHON), list(entering))
            self._sources = {  # for each array that a trip only hands on, where it comes from
                i: j
                for i in self.slots
                for j in self.slots
                if self.leaving[i] is entering[j] and memory_of(entering[j])
            }
            self.go = as_predicate(go)._node
            self._outputs = [_contents(storage) for storage in self._written]
            for i, pair in enumerate(zip(entering, self.leaving, strict=True)):
                if pair[0] is ABSENT and not isinstance(pair[1], Tensor):
                    self._leaves[i] = pair[1]  # a known value stays known if no trip changes it
                elif i in self.slots or differ(*pair):
                    differ(0, pair[1])
                    self.slots[i] = Slot.holding(*pair)
            if self.slots == before[0]:
                self.next = {i: slot.fit(self.leaving[i]) for i, slot in self.slots.items()}
            self._at_end = Sharing()  # after at least one trip
            for sharing in (self._at_end, self._sharing):
                sharing.add_path({i: self.leaving[i] for i in self.slots}, self._scope)
            outer = {s: at for s, at in self._scope.spoilt.items() if not self._scope.owns(s)}
        self._sharing.add_path({i: self._leaves[i] for i in self.slots})
        if self.slots.keys() == before[0].keys():
            self._written.update(dict.fromkeys(self._scope.writes))
            self._spoilt.update(outer)
        else:  # a leaf that starts to be carried takes the writes to it along
            moved = {s for i in self.slots for s in memory_of(self._leaves[i])[:1]}
            self._written = {s: None for s in self._scope.writes if s not in moved}
        return self._progress() != before

    def _state(self, carried: Iterable[Node], sharing: Sharing) -> list[Any]:
        """The state's leaves, with these nodes for the ones that a trip rebinds."""
        leaves = list(self._leaves)
        for (i, slot), node in zip(self.slots.items(), carried, strict=True):
            leaves[i] = slot.tensor(node)
        sharing.apply(leaves)
        return leaves

    def run(self, *, trips: Any = None, start: Any = True) -> list[Any]:
        """The leaves after the loop.

        With `trips` and a body that always goes on, it runs that many times. Otherwise it starts
        if `start` holds and runs until a trip says to stop.
        """
        if not self._stand_ins and not self.carried:
            return self._leaves
        control = (as_predicate(start) if trips is None else cast_to(trips, np.int64))._node
        initial = [_contents(storage) for storage in self._written]
        initial += [slot.fit(self._leaves[i]) for i, slot in self.slots.items()]
        go = self.go if trips is None else constant_node(True)
        outputs = [go, *self._outputs, *self.next.values()]
        own = [self.trip, *self._stand_ins, *self.carried.values()]
        inputs = outer_inputs([self._scope], outputs, own)
        _, *results = _run(
            ops.while_loop if trips is None else ops.scan,
            [control, *initial, *inputs],
            body=Body.of([*own, *inputs], outputs),
            carries=len(initial),
            tapes=0,
            reverse=False,
            types=(INT, *result_types(outputs[1:], inputs)),
        )
        known_trips = fill_value(control)
        surely_runs = (known_trips or 0) > 0
        sharing = self._at_end if surely_runs else self._sharing
        leaves = self._state(results[len(self._written) :], sharing)
        writes = dict(zip(self._written, results, strict=False))
        spoilt = dict(self._spoilt)
        if trips is not None and known_trips is not None:
            for i, buffer in self._swapped_buffers(int(known_trips)).items():
                if spoilt.pop(buffer._storage, None):
                    writes[buffer._storage] = leaves[i]._node
                leaves[i] = buffer
        Scope.take_effects(writes.items(), spoilt.items())
        return leaves

    def may_write_an_input(self) -> bool:
        """Whether a write may reach an input on some trips only, which leaves it unreadable."""
        return not self._sources and any(s.initial.op is variable for s in self._spoilt)

    def _swapped_buffers(self, trips: int) -> dict[int, Tensor]:
        """Which of the first arrays each leaf ends as, where trips only pass those round."""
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
            ends[i] = first[cycle[trips % len(cycle)]]
        return ends


def repeat(
    step: Callable[[Tensor, Any], tuple[Any, Any]],
    state: Any,
    *,
    trips: Any = None,
    start: Any = True,
) -> Any:
    """The state after a loop whose trips run `step(trip number, state) -> (state, go on)`."""
    leaves, structure = flatten_tree(state)

    def flat_step(trip: Tensor, leaves: list[Any]) -> tuple[list[Any], Any]:
        state, go = step(trip, structure.build(leaves))
        return matching_leaves(structure, state, "a loop's state before and after a trip"), go

    return structure.build(Loop(flat_step, leaves).run(trips=trips, start=start))
