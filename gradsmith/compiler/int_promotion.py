"""Which of a call's ints are compiled in, which are traced, and which make no difference.

An int is compiled in at first, which gives the best code. From its third value it is traced, unless
`RealIntNeeded` says that this would show. One that nothing reads never compiles again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gradsmith.compiler.signature import TRACED_INT, UNREAD_INT, Signature, Static
from gradsmith.symbolic.errors import GradsmithError, LimitError
from gradsmith.symbolic.tracer.traced_ints import IntKey, RealIntNeeded

if TYPE_CHECKING:
    from gradsmith.compiler.program import Traces

Result = TypeVar("Result")

_VALUES_COMPILED_IN = 2


class Promotion(NamedTuple):
    """The ints to trace. With `unread`, the trace gives up as soon as one of them is read."""

    ints: frozenset[IntKey] = frozenset()
    unread: bool = False

    def applied_to(self, signature: Signature) -> Signature:
        return signature.with_leaf(TRACED_INT, self.ints)


def serves(known: Signature, signature: Signature) -> bool:
    """Whether a compilation for `known` takes a call's arguments, as far as their types tell."""
    return differing_ints(known, signature) == set()


def differing_ints(known: Signature, signature: Signature) -> set[int] | None:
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


class IntHistory:
    """What compiling one function has shown about its ints."""

    def __init__(self) -> None:
        self._real: set[IntKey] = set()  # not worth tracing again
        self._read: set[IntKey] = set()

    def unread(self, positions: Collection[int], trace: Callable[[Promotion], Traces]) -> bool:
        """Whether the function reads none of these arguments."""
        if not self._read.isdisjoint(positions):
            return False
        try:
            _traced(trace, Promotion(frozenset(positions), unread=True))
        except RealIntNeeded as signal:
            self._read |= signal.ints
            return False
        return True

    def compile(
        self,
        signature: Signature,
        earlier: Sequence[Traces],
        trace: Callable[[Promotion], Traces],
        build: Callable[[Callable[[], Traces]], Result],
    ) -> Result:
        """`build` on a `trace` in which as many of the changing ints are traced as can be."""
        changing = _changing_arguments(signature, earlier) | _changing_outside(signature, earlier)
        promotion = Promotion(frozenset(changing - self._real))
        real: set[IntKey] = set()
        while True:
            try:
                # A later stage may refuse a run-time size. Its other errors are faults, and show.
                with _blaming(promotion, GradsmithError):
                    result = build(functools.partial(_traced, trace, promotion))
            except RealIntNeeded as signal:
                if signal.ints.isdisjoint(promotion.ints):
                    raise
                promotion = Promotion(promotion.ints - signal.ints)
                real |= signal.ints if signal.always else set()
            else:
                self._real |= real  # only now, since a call that is simply wrong shows nothing
                return result


def _traced(trace: Callable[[Promotion], Traces], promotion: Promotion) -> Traces:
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


def _changing_arguments(signature: Signature, earlier: Sequence[Traces]) -> set[IntKey]:
    alike = [x.signature for x in earlier if x.signature.structure == signature.structure]
    changing: set[IntKey] = set()
    for i in signature.ints():
        leaves = {other.leaves[i] for other in (signature, *alike)}
        values = sum(isinstance(leaf, Static) for leaf in leaves)
        if values > _VALUES_COMPILED_IN or TRACED_INT in leaves:
            changing.add(i)
    return changing


def _changing_outside(signature: Signature, earlier: Sequence[Traces]) -> set[IntKey]:
    """The labels of the outside ints that have had such a call compiled again."""
    values = collections.defaultdict(set)
    for traces in earlier:
        if differing_ints(traces.signature, signature) is not None:
            for label, value in traces.outside_ints.items():
                values[label].add(value)
    return {label for label, seen in values.items() if len(seen) >= _VALUES_COMPILED_IN}
