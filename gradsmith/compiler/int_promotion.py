"""Which of a call's ints are compiled in, which are traced, and which make no difference.

An int is compiled in at first, which gives the best code. From its third value it is traced, unless
`RealIntNeeded` says that this would show. One that nothing reads never compiles again. This file
decides all that. An outside int that the function itself changes is traced from the start, and an
outside list that it changes is tried as a `Log` in the same way; `tracer.traced_ints` follows the
traced ints through a function's arithmetic.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gradsmith.capture import Recording
from gradsmith.compiler.program import TracedCall
from gradsmith.compiler.signature import TRACED_INT, UNREAD_INT, Signature, Static
from gradsmith.symbolic.errors import GradsmithError, LimitError
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.int_guard import IntGuard
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.tracer.traced_ints import (
    InputKind,
    IntKey,
    RealIntNeeded,
    TracedInts,
    decided_by_ints,
    is_computed_from_ints,
)

Result = TypeVar("Result")

_VALUES_COMPILED_IN = 2


class Promotion(NamedTuple):
    """The ints to trace. With `unread`, the trace gives up as soon as one of them is read."""

    ints: frozenset[IntKey] = frozenset()
    unread: bool = False

    def applied_to(self, signature: Signature) -> Signature:
        return signature.with_leaf(TRACED_INT, self.ints)

    @property
    def outside(self) -> set[str]:
        """The labels of those that are read from outside. An argument goes by its position."""
        return {key for key in self.ints if isinstance(key, str)}


class IntTracer:
    """Carries out a promotion in one trace."""

    def __init__(self, promotion: Promotion) -> None:
        self._promotion = promotion
        self._arguments: dict[Node, InputKind] = {}
        self._traced = TracedInts(self._describe, unread=promotion.unread)

    def add_argument(self, variable: Node, position: int, value: int) -> None:
        is_promoted = position in self._promotion.ints
        self._arguments[variable] = InputKind(position, value) if is_promoted else InputKind()

    def watching(self, scope: Scope, recording: Recording) -> contextlib.AbstractContextManager:
        self._recording = recording
        return self._traced.watching(scope) if self._promotion.ints else contextlib.nullcontext()

    def _describe(self, variable: Node) -> InputKind | None:
        for item in self._recording.inputs:
            if item.variable is variable:
                if item.name in self._promotion.ints and isinstance(item.value, int | np.integer):
                    return InputKind(item.name, item.value)
                return InputKind(is_outside=True)
        return self._arguments.get(variable)

    def as_if_compiled_in(self, leaf: object) -> object:
        """A leaf of the result. A Python bool is returned as such only if it is known."""
        is_bool = isinstance(leaf, Tensor) and leaf._form is Form.PYTHON and leaf.dtype == bool
        return decided_by_ints(leaf) if is_bool and is_computed_from_ints(leaf) else leaf

    def guard(self, call: TracedCall) -> IntGuard | None:
        """The test that a later call's ints must pass."""
        if not self._promotion.ints:
            return None
        return self._traced.finish(list(call.inputs.values()), call.outputs())


def serves(known: Signature, signature: Signature) -> bool:
    """Whether a compilation for `known` takes a call's arguments, as far as their types tell."""
    return _differing_ints(known, signature) == set()


def _differing_ints(known: Signature, signature: Signature) -> set[int] | None:
    """The positions of the ints that `known` has other values of; None if more differs."""
    if known.structure != signature.structure:
        return None
    ints, others = signature.ints(), known.ints()
    differing = set()
    for i, (old, new) in enumerate(zip(known.leaves, signature.leaves, strict=True)):
        if old == new or (i in ints and old in (TRACED_INT, UNREAD_INT)):
            continue
        if i not in ints or i not in others:
            return None
        differing.add(i)
    return differing


class _ChangingStateError(Exception):
    """A trace has shown counters or logs, which the next call would find changed."""


class IntHistory:
    """What compiling one function has shown about its ints."""

    def __init__(self) -> None:
        self._real: set[IntKey] = set()  # not worth tracing again
        self._read: set[IntKey] = set()

    def maybe_unread(self, known: TracedCall, signature: Signature) -> set[int]:
        """The ints in which alone a call differs from a known one, unless one of them is read."""
        differing = _differing_ints(known.signature, signature) or set()
        # Guarded code is for paths that one trace with this call's values might not show.
        is_guarded = known.int_guard is not None or bool(known.followed)
        return differing if not is_guarded and self._read.isdisjoint(differing) else set()

    def are_unread(self, positions: set[int], trace: Callable[[Promotion], TracedCall]) -> bool:
        """Whether the function reads none of these arguments, as a trace shows."""
        try:
            _traced(trace, Promotion(frozenset(positions), unread=True))
        except RealIntNeeded as signal:
            self._read |= signal.ints
            return False
        return True

    def compile(
        self,
        signature: Signature,
        earlier: Sequence[TracedCall],
        trace: Callable[[Promotion], TracedCall],
        build: Callable[[Callable[[], TracedCall]], Result],
    ) -> Result:
        """`build` on a `trace` in which as many of the changing ints are traced as can be."""
        changing = _changing_arguments(signature, earlier) | _changing_outside(signature, earlier)
        promotion = Promotion(frozenset(changing - self._real))
        real: set[IntKey] = set()
        tried = changing | self._real

        def traced() -> TracedCall:
            call = _traced(trace, promotion)
            if call.changing - tried:
                raise _ChangingStateError(call.changing - tried)
            return call

        while True:
            try:
                # A later stage may refuse a run-time size. Its other errors are faults, and show.
                with _blaming(promotion, GradsmithError):
                    result = build(traced)
            except _ChangingStateError as found:
                tried.update(*found.args)
                promotion = Promotion(promotion.ints.union(*found.args))
            except RealIntNeeded as signal:
                if signal.ints.isdisjoint(promotion.ints):
                    raise
                promotion = Promotion(promotion.ints - signal.ints)
                real |= signal.ints if signal.always else set()
            else:
                self._real |= real  # only now, since a call that is simply wrong shows nothing
                return result


def _traced(trace: Callable[[Promotion], TracedCall], promotion: Promotion) -> TracedCall:
    # The user's code and its libraries may refuse a traced int, or quote it, in an error of any
    # class. Only a trace with real ints gives the error that the plain function would.
    with _blaming(promotion, Exception):
        return trace(promotion)


@contextlib.contextmanager
def _blaming(promotion: Promotion, errors: type[Exception]) -> Iterator[None]:
    """Take such an error as a request for real ints, if there are traced ones."""
    try:
        yield
    except errors as error:
        if not promotion.ints or isinstance(error, LimitError):
            raise
        raise RealIntNeeded(promotion.ints, always=True) from error


def _changing_arguments(signature: Signature, earlier: Sequence[TracedCall]) -> set[IntKey]:
    alike = [x.signature for x in earlier if x.signature.structure == signature.structure]
    changing: set[IntKey] = set()
    for i in signature.ints():
        leaves = {other.leaves[i] for other in (signature, *alike)}
        values = sum(isinstance(leaf, Static) for leaf in leaves)
        if values > _VALUES_COMPILED_IN or TRACED_INT in leaves:
            changing.add(i)
    return changing


def _changing_outside(signature: Signature, earlier: Sequence[TracedCall]) -> set[IntKey]:
    """The labels of the outside ints that have had such a call compiled again."""
    values = collections.defaultdict(set)
    changed: set[IntKey] = {label for call in earlier for label in call.changing}
    for call in earlier:
        if _differing_ints(call.signature, signature) is not None:
            for label, value in call.outside_ints.items():
                values[label].add(value)
    return changed | {label for label, seen in values.items() if len(seen) >= _VALUES_COMPILED_IN}
