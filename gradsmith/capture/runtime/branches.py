"""`if`, conditional expressions, `and`, `or`, `assert` and `with`, on traced values."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import types
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from gradsmith.capture.outside.reads import with_stand_ins
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime import failures
from gradsmith.capture.runtime.attempts import trying
from gradsmith.capture.runtime.calls import special_method
from gradsmith.capture.runtime.failures import under_errstate
from gradsmith.capture.runtime.state import (
    NO_VARIABLES,
    UNBOUND,
    MaybeBound,
    MaybeNone,
    Place,
    Snapshot,
    Variables,
    joined,
    link_twins,
    local,
    split,
)
from gradsmith.capture.runtime.values import Block, Truth, as_number, is_capturing, setting
from gradsmith.symbolic.errors import LimitError, ShapeError, TraceError
from gradsmith.symbolic.tracer.bodies import as_predicate, join, require
from gradsmith.symbolic.tracer.path_joins import ABSENT, Sharing, Slot, differ, matching_leaves
from gradsmith.symbolic.tracer.paths import followed_value
from gradsmith.symbolic.tracer.scope import Scope, current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.tracer.traced_ints import decided_by_ints
from gradsmith.symbolic.trees import Structure, flatten_tree

# For each trace, the branches whose merging nested without end. Finding that out again is slow.
_RECURSIVE: weakref.WeakKeyDictionary[Scope, set[types.CodeType]] = weakref.WeakKeyDictionary()
# A recursion in one arm alone reaches the limit on nesting before it has this many.
_DEEP, _MOST_DEEP_MERGES = 4, 200


@dataclasses.dataclass
class _Merge:
    """A branch whose arms are being traced."""

    site: object
    scope: Scope | None
    deep_merges: int = 0  # of the same branch, at least `_DEEP` levels inside this one


_OPEN: contextvars.ContextVar[tuple[_Merge, ...]] = contextvars.ContextVar("open", default=())


def truth(value: object) -> Truth:
    """A bool, or a traced one if only the running code can tell."""
    if type(value) is bool:
        return value
    value = as_number(value)
    if isinstance(value, Tensor):
        predicate = as_predicate(value)
        if predicate._node.is_constant:
            return bool(predicate)
        outcome = decided_by_ints(Tensor(predicate._node, Form.PYTHON))
        return outcome if isinstance(outcome, Tensor) else bool(outcome)
    method = special_method(value, "__bool__") or special_method(value, "__len__")
    if method:
        return truth(method())
    if isinstance(value, Sized) and not isinstance(value, str | type):
        current_recording().freeze(value)
    return bool(value)


def decided(test: Truth) -> bool:
    """The outcome of a test in a place that cannot become a traced branch."""
    way_out = "in a generator or a comprehension's `if`, use np.where, a `for` statement or gs.cond"
    return bool(test._concrete("this test", way_out)) if isinstance(test, Tensor) else test


def negation(test: Truth) -> Truth:
    return _not(test) if isinstance(test, Tensor) else not test


def _not(test: Tensor) -> Tensor:
    return Tensor(np.logical_not(test)._node, Form.PYTHON)


def is_none(contents: object) -> Truth:
    """`variable is None`, given the variable's contents."""
    return negation(contents.is_bound) if type(contents) is MaybeNone else local(contents) is None


class _OneArmError(Exception):
    """One arm raises, which is now a run-time check. The other needs no branch."""

    def __init__(self, *, outcome: bool) -> None:
        self.outcome = outcome


def run_if(test: Truth, if_true: Block, if_false: Block, variables: Variables) -> object:
    """Merge both arms into a branch op, or failing that follow the one that this call takes."""
    if not isinstance(test, Tensor):
        return if_true() if test else if_false()
    scope, site = current_scope(), getattr(if_true, "__code__", None)
    recursive = _RECURSIVE.setdefault(scope.root, set()) if scope else set()
    if site in recursive and (followed := followed_value(test)) is not None:
        return if_true() if followed else if_false()
    state = Snapshot([if_true, if_false], variables)
    try:
        with _bounding_recursion(site):
            return _traced_if(test, (if_true, if_false), state)
    except _OneArmError as only:
        outcome = only.outcome
    except Exception as error:  # if it is the program's own, the arm taken raises it again
        followed = followed_value(test)
        if followed is None:
            raise
        outcome = bool(followed)
        if site and isinstance(error, LimitError | RecursionError):
            recursive.add(site)
    state.restore()
    return if_true() if outcome else if_false()


@contextlib.contextmanager
def _bounding_recursion(site: object) -> Iterator[None]:
    """Give up merging a branch that recurses in both arms, as a bisection does, and so doubles."""
    opened = _OPEN.get()
    outer = [merge for merge in opened if merge.site is site]
    if len(outer) >= _DEEP:
        outer[0].deep_merges += 1
        scopes = outer[0].scope.outwards() if outer[0].scope else ()
        is_wide = outer[0].deep_merges > _MOST_DEEP_MERGES
        if is_wide and all(each.runs_once and not each.is_mapped for each in scopes):
            raise LimitError("a recursion has too many branches to trace them all")
    with setting(_OPEN, (*opened, _Merge(site, current_scope()))):
        yield


def choose(test: Truth, if_true: Block, if_false: Block) -> object:
    return run_if(test, if_true, if_false, NO_VARIABLES)


def summands(function: object, test: Truth, term: Block) -> list[object]:
    """What one item gives to `function(term for ... if test)`: a sum may as well get 0."""
    if function is sum and isinstance(test, Tensor):
        return [choose(test, term, lambda: 0)]
    return [term()] if decided(test) else []


def short_circuit(is_and: bool, first: object, second: Block) -> Any:
    test = truth(first)
    if isinstance(test, Tensor) and isinstance(first, Tensor) and first._type == test._type:
        first = not is_and
    return choose(test, second, lambda: first) if is_and else choose(test, lambda: first, second)


def run_assert(test: Truth, message: Block | None) -> None:
    if test is True:
        return
    error = AssertionError(*([failures.in_message(message)] if message else []))
    if test is False:
        raise failures.raised(error)
    failures.require_or_raise(test, error)


def refuse_irreversible(state: Snapshot) -> None:
    if state.irreversible is not None:
        raise TraceError(
            f"a branch or loop that depends on traced values uses a "
            f"{type(state.irreversible).__name__}, which can be advanced only while tracing; put "
            "its values in an array beforehand"
        )


def _traced_if(test: Tensor, blocks: Sequence[Block], state: Snapshot) -> object:
    refuse_irreversible(state)
    result = Place({"value": None}, "value")
    arms: list[Scope] = []
    changes: list[dict[Place, Any]] = []
    for side, block in enumerate(blocks):
        try:
            with Scope() as arm:
                value = block()
            changes.append({**state.changes(), result: value})
        except Exception as error:
            if not failures.can_be_deferred(error):
                raise
            _fail_at_run_time(test if side == 0 else _not(test), arm, error)
            break
        finally:
            state.restore()
        arms.append(arm)
    if len(arms) < 2:
        raise _OneArmError(outcome=bool(arms))
    places = list({**changes[0], **changes[1]})
    sides: list[list[Any]] = [[], []]
    ends = []
    for place in places:
        contents = [found.get(place, place.get()) for found in changes]
        or_none = place.is_users_variable and _is_none_on_some_paths(contents)
        parts = [split(UNBOUND if or_none and x is None else x) for x in contents]
        what = "the result" if place is result else str(place)
        ends.append((place, _lay_out(parts, sides, what), parts, or_none))
    leaves = iter(join(test._node, arms, sides))
    merged = {}
    for place, layout, ((_, one), (_, other)), or_none in ends:
        is_bound, value = next(leaves), layout.build(leaves)
        value = one if one is other else link_twins(link_twins(value, one), other)
        merged[place] = joined(is_bound, value, or_none=or_none)
    state.commit(merged)
    return result.get()


def _is_none_on_some_paths(contents: Sequence[object]) -> bool:
    if any(type(x) is MaybeNone for x in contents):
        return True
    values = [split(x).value for x in contents]
    return sum(x is None for x in contents) == 1 and not any(x is UNBOUND for x in values)


def _fail_at_run_time(taken: Tensor, arm: Scope, error: Exception) -> None:
    if arm.effects not in arm.writes:
        failures.require_or_raise(negation(taken), error)
        return
    with arm:  # its own checks come first
        failures.require_or_raise(False, error)
    arm.writes, arm.invalidated = {arm.effects: arm.writes[arm.effects]}, {}
    join(taken._node, [arm, Scope()], [[], []])


def _lay_out(parts: Sequence[MaybeBound], sides: list[list[object]], what: str) -> Structure:
    """Add a place's leaves to each side: whether it is bound there, and then its value."""
    values = [with_stand_ins(part.value) for part in parts]
    leaves, structure = flatten_tree(values[1] if values[0] is UNBOUND else values[0])
    pair = [
        [ABSENT] * len(leaves)
        if value is UNBOUND
        else matching_leaves(structure, value, f"on both sides of a traced branch, {what}")
        for value in values
    ]
    with Scope():
        check_joinable(pair[0], pair[1], what)
    for side, part, found in zip(sides, parts, pair, strict=True):
        side += [part.is_bound, *found]
    return structure


def check_joinable(ones: Sequence[object], others: Sequence[object], what: str) -> None:
    """Refuse leaves of two paths that no one value can hold, and say whose they are."""
    try:
        for one, other in zip(ones, others, strict=True):
            if differ(one, other):
                Slot.holding(one, other)
    except (TraceError, ShapeError) as error:
        error.message = error.message.replace("a value", what, 1)
        raise


def run_with(manager: Any, body: Callable[[object], None], variables: Variables) -> None:
    if isinstance(manager, np.errstate) and is_capturing():
        under_errstate(manager, lambda: body(None), Snapshot([body], variables).held)
        return
    if isinstance(manager, contextlib.suppress):
        caught = vars(manager)["_exceptions"]
        try:
            with trying(lambda: caught):
                body(None)
        except caught:
            failures.pass_on_refusal()
        return
    enter, leave = (special_method(manager, name) for name in ("__enter__", "__exit__"))
    with contextlib.ExitStack() as stack:
        if enter and leave:
            entered = enter()
            stack.push(leave)
        else:
            entered = stack.enter_context(manager)
        body(entered)


class Exits:
    """The `return` statements of one call.

    Nothing that a function does after one path has returned happens on that path, so the result
    is joined to the arrays that it may be only once the function ends.
    """

    def __init__(self) -> None:
        self._scope = current_scope()
        self._sharing = Sharing()

    def add(self, value: object) -> object:
        if current_scope() is self._scope:
            return value
        leaves, structure = flatten_tree(with_stand_ins(value))
        self._sharing.add_path(dict(enumerate(leaves)))
        for i, x in enumerate(leaves):
            if type(x) is Tensor:
                leaves[i] = Tensor(x._node, x._form, row_major=x._row_major and not x._views)
        return link_twins(structure.build(leaves), value)

    def result(self, contents: object) -> object:
        if type(contents) is MaybeBound and contents.value is not None:
            message = "the function ended without a return on the path that was taken"
            require(contents.is_bound, TypeError, message)
        value = split(contents).value
        if value is UNBOUND:
            return None
        self._sharing.apply(flatten_tree(value)[0])
        return value
