"""The compilations that wrappers of the same code and options share."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple

from gradsmith.compiler.entry import Entry, make_entry
from gradsmith.compiler.int_promotion import IntHistory
from gradsmith.compiler.options import DEFAULTS
from gradsmith.compiler.program import Program
from gradsmith.compiler.signature import UNREAD_INT, Signature
from gradsmith.symbolic.ir.types import Function

MOST_VARIANTS = 64  # compilations kept for one function
_MOST_DROPPED = 64  # functions whose compilations outlive their wrappers
_PATIENCE = 10.0  # seconds


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


class Variant(NamedTuple):
    """One compilation, ready to run."""

    program: Program
    code: Function  # takes the value of each input
    entry: Entry
    defaults: dict[str, str]  # those that it was made with, since no keyword chose otherwise
    without_recheck: Callable[[], Program]

    def is_current(self) -> bool:
        return all(getattr(DEFAULTS, name) == value for name, value in self.defaults.items())

    def plain_program(self) -> Program:
        """The program as it is shown, without the recheck's test."""
        return dataclasses.replace(self.without_recheck(), call=self.program.call)

    @property
    def signature(self) -> Signature:
        return self.program.call.signature

    def ignoring(self, ints: Collection[int]) -> Variant:
        """The same code, for any value of these int arguments, which it does not read."""
        signature = self.signature.with_leaf(UNREAD_INT, ints)
        call = dataclasses.replace(self.program.call, signature=signature)
        program = dataclasses.replace(self.program, call=call)
        return self._replace(program=program, entry=make_entry(call, self.code))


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
        self.ints = IntHistory()

    def add(self, variant: Variant) -> None:
        self.misses += 1
        self.use(variant)

    def use(self, variant: Variant) -> None:
        others = [other for other in self.variants if other is not variant]
        self.variants = (variant, *others[: MOST_VARIANTS - 1])
        self.entry = variant.entry
        if not variant.is_current():  # tested last, since any thread may change the default
            self.entry = None

    def current(self) -> list[Variant]:
        """The variants that the defaults allow. The others wait for those to change back."""
        return [variant for variant in self.variants if variant.is_current()]

    def replace(self, old: Variant, new: Variant) -> None:
        self.variants = tuple(other for other in self.variants if other is not old)
        self.use(new)

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, MOST_VARIANTS, len(self.variants))


class _Shared:
    """Every family in the process. `recent` keeps the last ones alive."""

    def __init__(self) -> None:
        self.families = weakref.WeakValueDictionary[Hashable, Family]()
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


def forget_entries() -> None:
    """Make each function's next call choose among its compilations again."""
    with SHARED.lock:
        for family in list(SHARED.families.values()):
            family.entry = None


def unshared_family() -> Family:
    with SHARED.lock:
        return SHARED.families.setdefault(object(), Family())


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
