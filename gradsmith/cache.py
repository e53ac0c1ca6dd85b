"""The compilations that wrappers of the same code and options share."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from gradsmith.entry import Entry, make_entry
from gradsmith.module import load
from gradsmith.program import Program
from gradsmith.signature import Signature

MOST_VARIANTS = 64  # compilations kept for one function
_MOST_DROPPED = 64  # functions whose compilations outlive their wrappers
_PATIENCE = 10.0  # seconds
_INT_VALUES = 2  # values of an int that are compiled in, before it is traced


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


class Variant(NamedTuple):
    signature: Signature
    program: Program
    code: Callable[..., Any]  # takes the value of each input
    entry: Entry

    @classmethod
    def of(cls, program: Program) -> Variant:
        code = load(program)
        return cls(program.traces.signature, program, code, make_entry(program.traces, code))


class Family:
    """The compilations of one function.

    `variants` has the last one used first. It is replaced and never changed, so that calls need
    no lock.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # so that threads which call together compile once
        self.clear()

    def clear(self) -> None:
        self.hits = self.misses = 0
        self.variants: tuple[Variant, ...] = ()
        self.entry: Entry | None = None
        self.static_ints: set[int] = set()  # the positions of ints that could not be traced
        self.static_outside_ints: set[str] = set()

    def use(self, variant: Variant) -> None:
        others = [other for other in self.variants if other is not variant]
        self.variants = (variant, *others[: MOST_VARIANTS - 1])
        self.entry = variant.entry

    def changing_ints(self, signature: Signature) -> list[int]:
        """The positions of the call's ints that have changed often enough to be traced."""
        alike = [v.signature for v in self.variants if v.signature.structure == signature.structure]
        return [
            i
            for i in signature.ints()
            if i not in self.static_ints
            and (
                len({other.leaves[i] for other in (signature, *alike)}) > _INT_VALUES
                or any(other.with_traced_ints([i]) == other for other in alike)
            )
        ]

    def changing_outside_ints(self, signature: Signature) -> set[str]:
        """The labels of the ints from outside that have had this call compiled again."""
        values = collections.defaultdict(set)
        for variant in self.variants:
            if variant.signature == signature:
                for label, value in variant.program.traces.outside_ints.items():
                    values[label].add(value)
        changing = {label for label, seen in values.items() if len(seen) >= _INT_VALUES}
        return changing - self.static_outside_ints

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, MOST_VARIANTS, len(self.variants))


class _Shared:
    def __init__(self) -> None:
        self.families: weakref.WeakValueDictionary[Any, Family] = weakref.WeakValueDictionary()
        self.recent: collections.OrderedDict[Family, None] = collections.OrderedDict()
        self.new_locks()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._await_turn, after_in_child=self.new_locks)

    def new_locks(self) -> None:
        self.lock = threading.RLock()
        self._turn = threading.RLock()
        for family in list(self.families.values()):
            family.lock = threading.RLock()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """One compilation at a time, since imports in two threads may meet half-made modules.

        The one that has its turn may be waiting for this thread, so this waits only so long.
        """
        turn = self._turn
        has_turn = turn.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if has_turn:
                turn.release()

    def _await_turn(self) -> None:
        """A compilation holds locks, of imports too, that a forked child could never get."""
        with self.turn():
            pass


SHARED = _Shared()


def forget_all() -> None:
    with SHARED.lock:
        for family in list(SHARED.families.values()):
            family.clear()


def family_for(key: Hashable) -> Family:
    with SHARED.lock:
        family = SHARED.families.get(key)
        if family is None:
            family = SHARED.families[key] = Family()
        SHARED.recent[family] = None
        SHARED.recent.move_to_end(family)
        if len(SHARED.recent) > _MOST_DROPPED:
            SHARED.recent.popitem(last=False)
    return family
