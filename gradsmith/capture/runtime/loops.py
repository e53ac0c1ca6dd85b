"""`for` and `while`: traced once, as a loop op, where that is needed or pays; else unrolled."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from gradsmith.capture.outside.reads import with_stand_ins
from gradsmith.capture.runtime import failures, integers
from gradsmith.capture.runtime.appends import Appends
from gradsmith.capture.runtime.branches import (
    check_joinable,
    negation,
    refuse_irreversible,
    run_if,
    short_circuit,
)
from gradsmith.capture.runtime.calls import callee, iterated
from gradsmith.capture.runtime.int_bits import note_as_large_as
from gradsmith.capture.runtime.integers import count_iterations, final_counts
from gradsmith.capture.runtime.iterables import (
    COUNTED_FORMS,
    MOST_ITERATIONS,
    Counted,
    as_counted,
    limited,
    never_ends,
)
from gradsmith.capture.runtime.recorded_lists import counted_rows
from gradsmith.capture.runtime.state import (
    UNBOUND,
    GrowthError,
    MaybeNone,
    Place,
    Snapshot,
    Variables,
    joined,
    link_twins,
    split,
)
from gradsmith.capture.runtime.values import (
    Block,
    Int,
    Truth,
    is_capturing,
    setting,
)
from gradsmith.symbolic.errors import LimitError, ShapeError, TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.bodies import Loop, require
from gradsmith.symbolic.tracer.path_joins import ABSENT, DIFFERS, matching_leaves
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.scope import Scope, known_value
from gradsmith.symbolic.tracer.tensor import Tensor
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
_MOST_PEELED = 2  # first iterations traced apart, since they often change a variable's type

_COPIES: contextvars.ContextVar[int] = contextvars.ContextVar("copies", default=1)

Body = Callable[[object], None]  # of a `for`, given the item
Iteration = Callable[[Int], Truth]  # from the iteration's number to whether to go on


class _NewStateError(Exception):
    """An iteration changed state that the loop does not carry yet."""


class _LoopTrace:
    """One attempt to trace a loop's body into an op. If it fails, nothing has changed."""

    def __init__(self, iteration: Iteration, state: Snapshot, appends: Appends, first: int) -> None:
        """`first` is the number of iterations that were peeled off before this loop."""
        self._iteration, self._state, self._first = iteration, state, first
        self._appends = appends
        self._initial = {place: split(with_stand_ins(place.get())) for place in self._state.needed}
        self._sources = {place: [x.value] for place, x in self._initial.items()}
        bound = {place: x.value for place, x in self._initial.items() if x.value is not UNBOUND}
        self._layouts = {place: flatten_tree(value) for place, value in bound.items()}

    def run(self, iterations: Int | None, start: Truth, can_unroll: bool, can_peel: bool) -> None:
        refuse_irreversible(self._state)
        known_iterations = iterations if can_unroll else None
        loop = integers.trace_exactly(self._trace, self._initial_leaves, known_iterations)
        if can_peel and loop.may_write_an_input():
            raise TraceError("its first iteration may write into an argument")
        if iterations is None and start is True and can_unroll:
            iterations = count_iterations(loop, self._initial_leaves())
        if self._appends.lists:
            leaves, lists = self._appends.run(loop, self._initial_leaves(), iterations, start)
        else:
            leaves, lists = loop.run(iterations=iterations, start=start), []
        if type(iterations) is int and iterations > 0:
            for i, value in final_counts(loop, self._initial_leaves(), iterations).items():
                leaves[i] = value
        for i in integers.python_ints(loop):
            if type(leaves[i]) is Tensor:
                note_as_large_as(leaves[i]._node, loop.carried[i])
                if watcher := traced_ints():
                    watcher.mark_counted(leaves[i]._node)
        self._appends.put_back(lists)
        self._state.commit(self._contents(leaves))

    def _trace(self) -> Loop:
        while True:
            with contextlib.suppress(_NewStateError):
                return Loop(self._step, self._initial_leaves())

    def _initial_leaves(self) -> list[object]:
        """For each place, whether it is bound and then the leaves of its value."""
        leaves = []
        for place, (found, _) in self._layouts.items():
            is_bound, value = self._initial[place]
            leaves += [is_bound, *([ABSENT] * len(found) if value is UNBOUND else found)]
        return leaves

    def _contents(self, leaves: list[Any]) -> dict[Place, object]:
        remaining = iter(leaves)
        contents = {}
        for place, (found, structure) in self._layouts.items():
            is_bound, parts = next(remaining), [next(remaining) for _ in found]
            is_absent = any(part is ABSENT for part in parts)
            value = functools.reduce(link_twins, self._sources[place], structure.build(parts))
            or_none = type(self._initial[place]) is MaybeNone
            contents[place] = UNBOUND if is_absent else joined(is_bound, value, or_none=or_none)
        return contents

    def _step(self, number: Tensor, entering: list[object]) -> tuple[list[object], Truth]:
        try:
            self._state.commit(self._contents(entering))
            with self._appends.iteration(number):
                go = self._iteration(number + self._first if self._first else number)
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
                initial = self._initial.setdefault(place, split(with_stand_ins(place.get())))
                self._sources.setdefault(place, [initial.value])
                model = value if initial.value is UNBOUND else initial.value
                self._layouts[place] = flatten_tree(model)
            raise _NewStateError

    def _leaving(self, place: Place, structure: Structure, before: list[object]) -> list[object]:
        if type(place.get()) is MaybeNone and type(self._initial[place]) is not MaybeNone:
            raise TraceError(f"{place} is None {DIFFERS} and a number or an array on another")
        is_bound, value = split(place.get())
        if value is UNBOUND:
            return [False, *before]
        self._sources[place][1:] = [value]
        what = f"before and after an iteration, {place}"
        leaves = matching_leaves(structure, with_stand_ins(value), what)
        check_joinable(before, leaves, str(place))
        return [is_bound, *leaves]


def _run_as_op(
    iteration: Iteration,
    snapshot: Callable[[], Snapshot],
    iterations: Int | None,
    start: Truth,
    first: int = 0,
    *,
    can_unroll: bool = False,
    can_peel: bool = False,
) -> None:
    """Trace a loop into an op, and again with a stand-in for each list that it is seen to grow."""
    appends, reason = Appends(snapshot, is_exact=can_unroll), ""
    try:
        while True:
            try:
                _LoopTrace(iteration, snapshot(), appends, first).run(
                    iterations, start, can_unroll, can_peel
                )
                return
            except GrowthError as error:
                if not appends.add(error.container, iterations):
                    raise
                reason = reason or error.message
                error.about(None).with_traceback(None)  # the list must have no other holder
    except TraceError as error:
        if reason and DIFFERS not in error.message:  # the stand-in was only worth a try
            error.message = reason
        raise
    finally:
        appends.put_back()


def attempt_as_op(
    iteration: Iteration,
    snapshot: Callable[[], Snapshot],
    first: int = 0,
    iterations: int | None = None,
    start: Truth = True,
    can_peel: bool = False,
) -> Exception | None:
    """Trace as a loop op what could also be unrolled; the reason if that fails."""
    try:
        _run_as_op(
            iteration, snapshot, iterations, start, first, can_unroll=True, can_peel=can_peel
        )
    except (LimitError, RecursionError):
        raise
    except Exception as error:  # if it is the program's own, unrolling will raise it again
        return error.with_traceback(None)
    return None


def _trace_loop(
    iteration: Iteration,
    snapshot: Callable[[], Snapshot],
    start: Tensor,
    length: Tensor | None = None,
    is_counted: bool = False,
) -> bool:
    """Trace a loop whose count depends on traced values; false if it can and must be unrolled."""
    iterations = length if is_counted else None
    try:
        _run_as_op(iteration, snapshot, iterations, start)
        return True
    except IndexError as error:  # a fixed position is out of range, so the loop must not start
        failures.require_or_raise(negation(start), error)
        return True
    except (TraceError, ShapeError) as error:
        can_peel = DIFFERS in error.message and is_computed_from_ints(length)
        if not can_peel and known_value((start if length is None else length)._node) is not None:
            return False
        if DIFFERS not in error.message or not _first_iteration_merges(iteration, snapshot()):
            if followed_value(start if length is None else length) is None:
                raise
            return False
        error.with_traceback(None)
        reason = error.message.replace("{", "{{").replace("}", "}}")
    # A first iteration may settle a variable's type, as `total = 0.0` then `total + x` does.
    require(start, ShapeError, f"this loop must run at least once, since {reason}")
    go = iteration(0)
    if go is not False:
        iterations = None if iterations is None else iterations - 1
        _run_as_op(iteration, snapshot, iterations, go, first=1)
    return True


def _first_iteration_merges(iteration: Iteration, state: Snapshot) -> bool:
    """Whether peeling may help: it cannot if a branch inside the body must be followed."""
    if state.irreversible is not None:
        return False
    try:
        with Scope():
            iteration(0)
    except (TraceError, ShapeError):
        return False
    finally:
        state.restore()
    return True


def run_for(items: object, body: Body, goes_on: Block, variables: Variables) -> None:
    sequence = as_counted(items) if is_capturing() else None
    if sequence is None:
        sequence = counted_rows(items)
    if sequence is None:
        _unroll(iterated(items), body, goes_on, variables)
        return
    if is_computed_from_ints(sequence.length) and not decided_by_ints(sequence.length > 1):
        # So few iterations do not give the variables the types that they have after a loop.
        sequence = Counted(decided_by_ints(sequence.length), sequence.at)
    can_stop = bool(goes_on.__closure__)
    snapshot = functools.partial(Snapshot, [body, goes_on], variables)

    def iteration(number: Int) -> Truth:
        body(sequence.at(number))
        if sequence.length is not None and (can_stop or type(number) is int):
            return short_circuit(True, goes_on(), lambda: number + 1 < sequence.length)
        return goes_on()

    length = sequence.length
    if isinstance(length, Tensor):
        with loop_over_ints(count=length._node):
            if _trace_loop(iteration, snapshot, length > 0, length, is_counted=not can_stop):
                return
        length = int(length)
    cause, remaining = None, iter(sequence)
    if length is None or length > SHORT_LOOP or length * _COPIES.get() > _MOST_COPIES:
        for first in range(_MOST_PEELED + 1):
            if (length is not None and length - first <= 1) or goes_on() is False:
                break
            iterations = None if can_stop or length is None else length - first
            cause = attempt_as_op(
                iteration, snapshot, first, iterations, goes_on(), can_peel=not first
            )
            if cause is None:
                return
            _unroll(itertools.islice(remaining, 1), body, goes_on, variables)
    with setting(_COPIES, _COPIES.get() * (length or _MOST_COPIES)):
        _unroll(remaining, body, goes_on, variables, cause)


def _unroll(
    items: Iterator[object],
    body: Body,
    goes_on: Block,
    variables: Variables,
    cause: Exception | None = None,
) -> None:
    if goes_on() is False:
        return
    for item in limited(items, cause):
        run_if(goes_on(), functools.partial(body, item), lambda: None, variables)
        if goes_on() is False:
            return


def _mentions(code: types.CodeType, name: str) -> bool:
    blocks = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return name in code.co_consts or any(_mentions(block, name) for block in blocks)


def run_while(test: Block, body: Block, goes_on: Block, variables: Variables) -> None:
    watcher = traced_ints()
    steering: set[IntKey] = set()  # the traced ints that decided the test

    def watched_test() -> Truth:
        if watcher is None:
            return test()
        before = len(watcher.decided)
        go = test()
        steering.update(*watcher.decided[before:])
        return go

    def iteration(_: Int) -> Truth:
        body()
        return short_circuit(True, goes_on(), watched_test)

    snapshot = functools.partial(Snapshot, [test, body, goes_on], variables)
    attempted_at = {min(SHORT_LOOP, _MOST_COPIES // _COPIES.get())}
    if goes_on.__closure__ and _mentions(body.__code__, "append"):
        attempted_at.add(0)  # unrolled, an append after a `break` would have its path followed
    go, cause = watched_test(), None
    for iterations in range(MOST_ITERATIONS):
        if go is False:
            return
        if isinstance(go, Tensor):
            compile_ints_in([go])
            if _trace_loop(iteration, snapshot, go) or not go:
                return
        elif steering and iterations:  # unrolled, it would be compiled again for each count
            with loop_over_ints(steering):
                if attempt_as_op(iteration, snapshot) is None:
                    return
            raise RealIntNeeded(steering, always=True)
        elif iterations in attempted_at and is_capturing():
            cause = attempt_as_op(iteration, snapshot)
            if cause is None:
                return
        with setting(_COPIES, _COPIES.get() * SHORT_LOOP):
            go = iteration(iterations)
    raise never_ends(cause)


def loop_callee(function: object) -> Function:
    """`callee` for the head of a `for`."""
    counted_form = COUNTED_FORMS.get(function) if isinstance(function, type) else None
    if counted_form is None:
        return callee(function)

    def call(*args: object, **kwargs: object) -> object:
        result = counted_form(*args, **kwargs)
        return callee(function)(*args, **kwargs) if result is None else result

    return call
