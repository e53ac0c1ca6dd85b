"""`for` and `while`: traced once, as a loop op, where that is needed or pays; else unrolled."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gradsmith.capture.runtime import failures, integers, joined_copies
from gradsmith.capture.runtime.branches import (
    Block,
    naming,
    negation,
    refuse_irreversible,
    run_if,
    short_circuit,
)
from gradsmith.capture.runtime.calls import iterated
from gradsmith.capture.runtime.counters import count_iterations, final_counts
from gradsmith.capture.runtime.iterables import Counted, as_counted
from gradsmith.capture.runtime.limits import MOST_ITERATIONS, never_ends
from gradsmith.capture.runtime.state import (
    UNBOUND,
    MaybeNone,
    Place,
    Snapshot,
    Variables,
    joined,
    split,
)
from gradsmith.capture.runtime.values import exported, is_tracing
from gradsmith.symbolic.errors import LimitError, ShapeError, TraceError
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.tracer.bodies import Loop, require
from gradsmith.symbolic.tracer.path_joins import ABSENT, DIFFERS, Slot, differ, matching_leaves
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.tracer.traced_ints import (
    SHORT_LOOP,
    IntKey,
    RealIntNeeded,
    compile_ints_in,
    decided_by_ints,
    is_computed_from_ints,
    loop_over_ints,
    traced_ints,
)
from gradsmith.symbolic.trees import Structure, flatten_tree

_MOST_COPIES = 32  # of a short loop's body, with the loops around it, up to which it is unrolled
_MOST_PEELED = (
    2  # first iterations that may be traced apart, since they often change a variable's type
)

_COPIES: contextvars.ContextVar[int] = contextvars.ContextVar("copies", default=1)

Iteration = Callable[[Any], Any]  # from the iteration's number to whether to go on


class _NewStateError(Exception):
    """An iteration changed state that the loop does not carry yet."""


class _Rolling:
    """One attempt to trace a loop's body into an op. If it fails, nothing has changed."""

    def __init__(self, iteration: Iteration, blocks: list[Any], variables: Variables) -> None:
        self._iteration = iteration
        self._state = Snapshot(blocks, variables)
        self._initial = {place: split(exported(place.get())) for place in self._state.needed}
        self._sources = {place: [x.value] for place, x in self._initial.items()}
        self._layouts = {
            p: flatten_tree(x.value) for p, x in self._initial.items() if x.value is not UNBOUND
        }

    def run(
        self,
        *,
        iterations: Any = None,
        start: Any = True,
        can_unroll: bool = False,
        can_peel: bool = False,
    ) -> None:
        refuse_irreversible(self._state)
        with integers.in_loop(iterations if can_unroll else None):
            loop = self._trace()
            if integers.may_overflow(loop):
                with integers.exactly():
                    loop = self._trace()
        if can_peel and loop.may_write_an_input():
            raise TraceError("its first iteration may write into an argument")
        if iterations is None and start is True and can_unroll:
            iterations = count_iterations(loop, self._initial_leaves())
        leaves = loop.run(iterations=iterations, start=start)
        if type(iterations) is int and iterations > 0:
            for i, value in final_counts(loop, self._initial_leaves(), iterations).items():
                leaves[i] = value
        if watcher := traced_ints():
            for i, slot in loop.slots.items():
                if slot.form is Form.PYTHON and slot.type == INT and type(leaves[i]) is Tensor:
                    watcher.mark_counted(leaves[i]._node)
        self._state.commit(self._contents(leaves))

    def _trace(self) -> Loop:
        while True:
            with contextlib.suppress(_NewStateError):
                return Loop(self._step, self._initial_leaves())

    def _initial_leaves(self) -> list[Any]:
        """For each place, whether it is bound and then the leaves of its value."""
        leaves = []
        for place, (found, _) in self._layouts.items():
            is_bound, value = self._initial[place]
            leaves += [is_bound, *([ABSENT] * len(found) if value is UNBOUND else found)]
        return leaves

    def _contents(self, leaves: list[Any]) -> dict[Place, Any]:
        remaining = iter(leaves)
        contents = {}
        for place, (found, structure) in self._layouts.items():
            is_bound, parts = next(remaining), [next(remaining) for _ in found]
            is_absent = any(part is ABSENT for part in parts)
            value = functools.reduce(
                joined_copies.link, self._sources[place], structure.build(parts)
            )
            or_none = type(self._initial[place]) is MaybeNone
            contents[place] = UNBOUND if is_absent else joined(is_bound, value, or_none=or_none)
        return contents

    def _step(self, number: Tensor, entering: list[Any]) -> tuple[list[Any], Any]:
        try:
            self._state.commit(self._contents(entering))
            go = self._iteration(number)
            self._notice_new_state()
            leaving: list[Any] = []
            for place, (found, structure) in self._layouts.items():
                before = entering[len(leaving) + 1 :][: len(found)]
                leaving += self._leaving(place, structure, before)
            return leaving, go
        finally:
            self._state.restore()

    def _notice_new_state(self) -> None:
        changes = {p: split(x).value for p, x in self._state.changes().items()}
        new = {p: x for p, x in changes.items() if p not in self._layouts and x is not UNBOUND}
        if new:
            self._state.restore()
            for place, value in new.items():
                initial = self._initial.setdefault(place, split(exported(place.get())))
                self._sources.setdefault(place, [initial.value])
                self._layouts[place] = flatten_tree(
                    value if initial.value is UNBOUND else initial.value
                )
            raise _NewStateError

    def _leaving(self, place: Place, structure: Structure, before: list[Any]) -> list[Any]:
        if type(place.get()) is MaybeNone and type(self._initial[place]) is not MaybeNone:
            raise TraceError(f"{place} is None {DIFFERS} and a number or an array on another")
        is_bound, value = split(place.get())
        if value is UNBOUND:
            return [False, *before]
        self._sources[place][1:] = [value]
        leaves = matching_leaves(
            structure, exported(value), f"before and after an iteration, {place}"
        )
        with naming(str(place)):
            for old, new in zip(before, leaves, strict=True):
                if differ(old, new):
                    Slot.holding(old, new)
        return [is_bound, *leaves]


@contextlib.contextmanager
def _copying(times: int) -> Iterator[None]:
    token = _COPIES.set(_COPIES.get() * max(times, 1))
    try:
        yield
    finally:
        _COPIES.reset(token)


def _attempt(
    iteration: Iteration, blocks: list[Any], variables: Variables, **how: Any
) -> Exception | None:
    """Trace as a loop op what could also be unrolled; the reason if that fails."""
    try:
        _Rolling(iteration, blocks, variables).run(can_unroll=True, **how)
    except (LimitError, RecursionError):
        raise
    except Exception as error:  # if it is the program's own, unrolling will raise it again
        return error
    return None


def _both(first: Any, second: Block) -> Any:
    return short_circuit(True, first, second)


def _roll(
    iteration_from: Callable[[int], Iteration],
    blocks: list[Any],
    variables: Variables,
    start: Tensor,
    length: Any = None,
    *,
    is_counted: bool = False,
) -> bool:
    """Trace a loop whose count depends on traced values; false if it can and must be unrolled."""
    try:
        iterations = length if is_counted else None
        _Rolling(iteration_from(0), blocks, variables).run(iterations=iterations, start=start)
        return True
    except IndexError as error:  # a fixed position is out of range, so the loop must not start
        failures.require_or_raise(negation(start), error)
        return True
    except (TraceError, ShapeError) as error:
        can_peel = DIFFERS in error.message and is_computed_from_ints(length)
        if not can_peel and known_value((start if length is None else length)._node) is not None:
            return False
        if DIFFERS not in error.message:
            raise
        reason = error.message.replace("{", "{{").replace("}", "}}")
    # A first iteration may settle a variable's type, as `total = 0.0` then `total + x` does.
    require(start, ShapeError, f"this loop must run at least once, since {reason}")
    go = iteration_from(0)(0)
    if go is not False:
        iterations = length - 1 if is_counted else None
        _Rolling(iteration_from(1), blocks, variables).run(iterations=iterations, start=go)
    return True


def run_for(items: Any, body: Callable[[Any], None], goes_on: Block, variables: Variables) -> None:
    sequence = as_counted(items) if is_tracing() else None
    if sequence is None:
        _unroll(iterated(items), body, goes_on, variables)
        return
    if is_computed_from_ints(sequence.length) and not decided_by_ints(sequence.length > 1):
        # So few iterations do not give the variables the types that they have after a loop.
        sequence = Counted(decided_by_ints(sequence.length), sequence.at)
    can_stop = bool(goes_on.__closure__)
    blocks = [body, goes_on]

    def iteration_from(first: int) -> Iteration:
        def iteration(number: Any) -> Any:
            number = number + first if first else number
            body(sequence.at(number))
            is_counted = sequence.length is not None and (can_stop or type(number) is int)
            return (
                _both(goes_on(), lambda: number + 1 < sequence.length) if is_counted else goes_on()
            )

        return iteration

    length = sequence.length
    if isinstance(length, Tensor):
        with loop_over_ints(count=length._node):
            if _roll(
                iteration_from, blocks, variables, length > 0, length, is_counted=not can_stop
            ):
                return
        length = int(length)
    cause, first, remaining = None, 0, iter(sequence)
    if length is None or length > SHORT_LOOP or length * _COPIES.get() > _MOST_COPIES:
        while (
            first <= _MOST_PEELED
            and (length is None or length - first > 1)
            and goes_on() is not False
        ):
            iterations = None if can_stop or length is None else length - first
            cause = _attempt(
                iteration_from(first),
                blocks,
                variables,
                iterations=iterations,
                start=goes_on(),
                can_peel=not first,
            )
            if cause is None:
                return
            _unroll(itertools.islice(remaining, 1), body, goes_on, variables)
            first += 1
    with _copying(length or _MOST_COPIES):
        _unroll(remaining, body, goes_on, variables, cause)


def _unroll(
    items: Iterator[Any],
    body: Callable[[Any], None],
    goes_on: Block,
    variables: Variables,
    cause: Exception | None = None,
) -> None:
    if goes_on() is False:
        return
    for iterations, item in enumerate(items):
        if iterations == MOST_ITERATIONS:
            raise never_ends(cause)
        run_if(goes_on(), lambda item=item: body(item), lambda: None, variables)  # type: ignore[misc]
        if goes_on() is False:
            return


def run_while(test: Block, body: Block, goes_on: Block, variables: Variables) -> None:
    watcher = traced_ints()
    steering: set[IntKey] = set()  # the traced ints that decided the test

    def watched_test() -> Any:
        if watcher is None:
            return test()
        before = len(watcher.decided)
        go = test()
        steering.update(*watcher.decided[before:])
        return go

    def iteration(_: Any) -> Any:
        body()
        return _both(goes_on(), watched_test)

    blocks = [test, body, goes_on]
    go, cause = watched_test(), None
    for iterations in range(MOST_ITERATIONS):
        if go is False:
            return
        if isinstance(go, Tensor):
            compile_ints_in([go])
            if _roll(lambda _: iteration, blocks, variables, go) or not go:
                return
        elif steering and iterations:  # unrolled, it would be compiled again for each count
            with loop_over_ints(steering):
                if _attempt(iteration, blocks, variables) is None:
                    return
            raise RealIntNeeded(steering, always=True)
        elif iterations == min(SHORT_LOOP, _MOST_COPIES // _COPIES.get()) and is_tracing():
            cause = _attempt(iteration, blocks, variables)
            if cause is None:
                return
        with _copying(SHORT_LOOP):
            go = iteration(iterations)
    raise never_ends(cause)
