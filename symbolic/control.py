"""Tracing Python functions into the bodies of branches, loops and regions.

A write to an outer tensor inside a body becomes one more result of the op, so such a variable is
both an input and an output of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.dims import definers_in
from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.graph import Body, topological_order
from gradsmith.symbolic.leaves import constant_node, new_variable, variable
from gradsmith.symbolic.node import Node, Op
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.ops.elementwise import promoted, promotion_dtype
from gradsmith.symbolic.ops.shape import cast_to, common_dim, conform, reshape_to
from gradsmith.symbolic.scope import Scope, Storage, current_scope
from gradsmith.symbolic.tensor import Form, Tensor, apply, as_tensor, snapshot
from gradsmith.symbolic.trees import Structure, flatten_tree, leaves_like
from gradsmith.symbolic.types import BOOL, INT, TensorType


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float | complex)


def as_predicate(value: Any) -> Tensor:
    """The truth of a value with one element."""
    x = as_tensor(value)
    if any(dim != 1 for dim in x._type.shape):
        raise ShapeError(
            f"the truth value of an array of shape {x._type.shape} is ambiguous; use .any() or "
            ".all(), or np.where to choose element by element"
        )
    x = reshape_to(x, ())
    return x if x.dtype == bool else np.not_equal(x, 0)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class Slot:
    """The type of a value that control flow chooses at run time."""

    type: TensorType
    form: Form
    row_major: bool = True

    @classmethod
    def holding(cls, *values: Tensor) -> Slot:
        shapes = [value._type.shape for value in values]
        shape = tuple(common_dim(dims) for dims in zip(*shapes, strict=False))
        if len(set(map(len, shapes))) > 1 or None in shape:
            raise ShapeError(
                f"a value has shape {shapes[0]} on one path through a branch or loop and "
                f"{shapes[-1]} on another; give it one shape on all of them"
            )
        dtype = promoted(*map(promotion_dtype, values))
        form = max(value._form for value in values)
        return cls(TensorType(shape, dtype), form, all(value._row_major for value in values))

    def fit(self, value: Tensor) -> Tensor:
        return conform(cast_to(value, self.type.dtype), self.type.shape)

    def tensor(self, node: Node) -> Tensor:
        return Tensor(node, self.form, row_major=self.row_major)


def outer_inputs(
    scopes: Sequence[Scope], outputs: Sequence[Node], own: Sequence[Node]
) -> list[Node]:
    """The values from outside the scopes that `outputs` need, besides the body's `own` inputs."""
    boundary = {node for scope in scopes for node in scope.captured} | set(own)
    found = [
        node
        for node in topological_order(
            [*definers_in(tuple(x.type for x in own)), *outputs], boundary
        )
        if node in boundary or node.op is variable
    ]
    sizes = definers_in(tuple(node.type for node in found))
    return [node for node in dict.fromkeys([*sizes, *found]) if node not in own]


def _result_types(outputs: Sequence[Node], known: Sequence[Node]) -> tuple[Any, ...]:
    types = tuple(node.type for node in outputs)
    if not set(definers_in(types)) <= set(known):
        raise TraceError(
            "an array whose length is computed inside a branch or loop cannot leave it; write it "
            "into an array made beforehand"
        )
    return types


def _run(op: Op, operands: Sequence[Node], **attrs: Any) -> list[Node]:
    return [result._node for result in apply(op, [Tensor(node) for node in operands], attrs)]


def _matching_leaves(structure: Structure, tree: Any, what: str) -> list[Any]:
    leaves = leaves_like(structure, tree)
    if leaves is None:
        raise TraceError(f"{what} must have the same structure of tuples, lists and dicts")
    return leaves


def _unchanged(before: Any, after: Any) -> bool:
    """Whether a leaf is the same on two paths. Only numbers and arrays may differ."""
    if before is after:
        return True
    is_plain = type(before) is type(after) and isinstance(before, str | int | float | range | slice)
    if is_plain and repr(before) == repr(after):
        return True
    if is_numeric(before) and is_numeric(after):
        return False
    raise TraceError(
        f"a value is {before!r} on one path through a branch or loop and {after!r} on another; "
        "only numbers and arrays can depend on traced data"
    )


class _Arm:
    """A function traced in a scope of its own, which can be reopened to fit its results."""

    def __init__(self, function: Callable[[], Any]) -> None:
        with Scope() as self.scope:
            self.result = function()
            leaves = [x for x in flatten_tree(self.result)[0] if isinstance(x, Tensor)]
            self._nodes = {x: x._node for x in leaves if x._storage.spoilt_at is None}

    def value(self, leaf: Any) -> Tensor:
        """A leaf of the result as it was when the function ended."""
        if not isinstance(leaf, Tensor):
            return as_tensor(leaf)
        return Tensor(self._nodes.get(leaf) or leaf._node, leaf._form, row_major=leaf._row_major)

    def written(self, storage: Storage) -> Node:
        node = self.scope.writes.get(storage)
        if node is None:
            node = storage.read()
            self.scope.capture(node)
        return node


def _share(results: Sequence[Tensor], sources: Sequence[Sequence[Any]]) -> None:
    """Link each result with the arrays that it may be, and with results that may be the same."""
    seen: dict[Storage, list[Storage]] = {}
    for result, candidates in zip(results, sources, strict=True):
        for source in candidates:
            if isinstance(source, Tensor) and source._form is Form.ARRAY:
                result._storage.share_with(source._storage)
                for other in seen.setdefault(source._storage, []):
                    result._storage.link(other)
                seen[source._storage].append(result._storage)


def branch(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of one of two functions, chosen at run time."""
    chosen = as_predicate(predicate)._node
    arms = _Arm(if_true), _Arm(if_false)
    leaves, structure = flatten_tree(arms[0].result)
    others = _matching_leaves(structure, arms[1].result, "the results of both branches")
    pairs = {i: p for i, p in enumerate(zip(leaves, others, strict=True)) if not _unchanged(*p)}
    written = list(dict.fromkeys(storage for arm in arms for storage in arm.scope.writes))
    outputs = [[arm.written(storage) for storage in written] for arm in arms]
    slots = []
    with Scope():
        for pair in pairs.values():
            values = [arm.value(leaf) for arm, leaf in zip(arms, pair, strict=True)]
            slots.append(Slot.holding(*values))
            for nodes, value in zip(outputs, values, strict=True):
                nodes.append(slots[-1].fit(value)._node)
    if not outputs[0]:
        return arms[0].result
    # Inside a branch the predicate is an ordinary captured value, so parameter 0 goes unused.
    unused = new_variable("predicate", BOOL)
    inputs = outer_inputs([arm.scope for arm in arms], [*outputs[0], *outputs[1]], [unused])
    results = _run(
        ops.cond,
        [chosen, *inputs],
        if_true=Body.of([unused, *inputs], outputs[0]),
        if_false=Body.of([unused, *inputs], outputs[1]),
        types=_result_types(outputs[0], inputs),
    )
    for storage, node in zip(written, results, strict=False):
        storage.rebind(node)
    for i, slot, node in zip(pairs, slots, results[len(written) :], strict=True):
        leaves[i] = slot.tensor(node)
    _share([leaves[i] for i in pairs], list(pairs.values()))
    return structure.build(leaves)


def run_apart(function: Callable[[], Any], errstate: tuple[tuple[str, str], ...] = ()) -> Any:
    """The result of `function`, traced into a region."""
    arm = _Arm(function)
    leaves, structure = flatten_tree(arm.result)
    made = [
        i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x._storage.writer is arm.scope
    ]
    values = [arm.value(leaves[i]) for i in made]
    outputs = [*arm.scope.writes.values(), *[value._node for value in values]]
    if not outputs:
        return arm.result
    inputs = outer_inputs([arm.scope], outputs, [])
    body, types = Body.of(inputs, outputs), _result_types(outputs, inputs)
    results = _run(ops.region, inputs, body=body, errstate=errstate, types=types)
    for storage, node in zip(arm.scope.writes, results, strict=False):
        storage.rebind(node)
    sources = [[leaves[i]] for i in made]
    for i, value, node in zip(made, values, results[len(arm.scope.writes) :], strict=True):
        leaves[i] = Tensor(node, value._form, row_major=value._row_major)
    _share([leaves[i] for i in made], sources)
    return structure.build(leaves)


def require(holds: Any, error: type[BaseException], message: str, *values: Any) -> None:
    """Raise `error(message.format(*values))` at run time unless `holds`."""
    scope = current_scope()
    if scope is None:
        raise TraceError("a run-time check needs a function that is being traced")
    effects = Tensor(scope.effects.read())
    after = ops.check(effects, as_predicate(holds), *values, failure=ops.Failure(error, message))
    scope.effects.write(after._node)


class _Loop:
    """Traces a loop's body until what it carries, and with which types, stops changing."""

    def __init__(self, step: Callable[[Tensor, Any], tuple[Any, Any]], state: Any) -> None:
        self.step = step
        self.leaves, self.structure = flatten_tree(state)
        self.slots: dict[int, Slot] = {}  # the leaves that a trip rebinds
        self.written: dict[Storage, None] = {}  # the outer arrays that a trip writes into
        self.may_be: dict[int, dict[Storage, None]] = {}  # the outer arrays that a leaf may be
        self.twins: set[tuple[int, int]] = set()  # the leaves that may be one array
        while self._trace():
            pass

    def _progress(self) -> tuple[Any, ...]:
        sharing = sum(map(len, self.may_be.values())), len(self.twins)
        spoilt = [s.spoilt_at is None for outer in self.may_be.values() for s in outer]
        return dict(self.slots), len(self.written), sharing, spoilt

    def _trace(self) -> bool:
        """Trace one trip; true if that showed something new, so that it must be traced again."""
        before = self._progress()
        self.trip = new_variable("i", INT)
        stand_ins = [new_variable("written", storage.node.type) for storage in self.written]
        carried = [new_variable("carried", slot.type) for slot in self.slots.values()]
        self.carries = [*stand_ins, *carried]
        with Scope() as self.scope:
            for storage, node in zip(self.written, stand_ins, strict=True):
                storage.rebind(node)
            entering = self.state(carried)
            state, go = self.step(Tensor(self.trip, Form.PYTHON), self.structure.build(entering))
            leaving = _matching_leaves(
                self.structure, state, "a loop's state before and after a trip"
            )
            self.outputs = [as_predicate(go)._node, *[storage.read() for storage in self.written]]
            self._widen(entering, leaving)
            if self.slots == before[0]:
                self.outputs += [s.fit(as_tensor(leaving[i]))._node for i, s in self.slots.items()]
        # A leaf that starts to be carried takes the writes to it along, so look at those afresh.
        newly_carried = self.slots.keys() != before[0].keys()
        moved = {m for i in self.slots for m in _memory_of(self.leaves[i])[:1] if newly_carried}
        self.written.update({s: None for s in self.scope.writes if s not in moved})
        return self._progress() != before

    def state(self, carried: Sequence[Node]) -> list[Any]:
        """The state's leaves, with these nodes for the ones that a trip rebinds."""
        leaves = list(self.leaves)
        for (i, slot), node in zip(self.slots.items(), carried, strict=True):
            leaves[i] = slot.tensor(node)
            for storage in self.may_be[i]:
                leaves[i]._storage.link(storage)
        for i, j in self.twins:
            leaves[i]._storage.link(leaves[j]._storage)
        return leaves

    def _widen(self, entering: Sequence[Any], leaving: Sequence[Any]) -> None:
        for i, (old, new) in enumerate(zip(entering, leaving, strict=True)):
            if i in self.slots or not _unchanged(old, new):
                _unchanged(0, new)
                self.slots[i] = Slot.holding(as_tensor(old), as_tensor(new))
                self.may_be.setdefault(i, {})
        for side in (self.leaves, leaving):
            memory = {i: _memory_of(side[i]) for i in self.slots}
            for i, storages in memory.items():
                self.may_be[i].update({s: None for s in storages if self._is_outer(s)})
                self.twins.update(
                    (i, j) for j in memory if j < i and storages and storages[0] in memory[j]
                )

    def _is_outer(self, storage: Storage) -> bool:
        if storage.writer is self.scope:
            return storage in self.scope._undo
        return storage.writer is None or storage.writer.is_open


def _memory_of(value: Any) -> list[Storage]:
    if isinstance(value, Tensor) and value._form is Form.ARRAY:
        return [value._storage, *(value._storage.links or ())]
    return []


def repeat(
    step: Callable[[Tensor, Any], tuple[Any, Any]],
    state: Any,
    *,
    trips: Any = None,
    start: Any = True,
) -> Any:
    """The state after a loop whose trips run `step(trip number, state) -> (state, go on)`.

    With `trips`, the loop runs that many times and `step` must always go on. Otherwise it starts
    if `start` holds and runs until `step` says to stop.
    """
    control = as_predicate(start) if trips is None else cast_to(trips, np.int64)
    # Taken now, since a trip that swaps and overwrites buffers leaves the first ones unreadable.
    entry = [snapshot(x) if isinstance(x, Tensor) else x for x in flatten_tree(state)[0]]
    loop = _Loop(step, state)
    if not loop.carries:
        return state
    initial = [storage.read() for storage in loop.written]
    initial += [slot.fit(as_tensor(entry[i]))._node for i, slot in loop.slots.items()]
    outputs = loop.outputs if trips is None else [constant_node(True), *loop.outputs[1:]]
    own = [loop.trip, *loop.carries]
    inputs = outer_inputs([loop.scope], outputs, own)
    _, *results = _run(
        ops.while_loop if trips is None else ops.scan,
        [control._node, *initial, *inputs],
        body=Body.of([*own, *inputs], outputs),
        carries=len(initial),
        tapes=0,
        reverse=False,
        types=(INT, *_result_types(outputs[1:], inputs)),
    )
    for storage, node in zip(loop.written, results, strict=False):
        storage.rebind(node)
    return loop.structure.build(loop.state(results[len(loop.written) :]))
