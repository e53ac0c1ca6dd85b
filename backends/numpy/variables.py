"""Which values share a variable of the generated function, and what each variable is called."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from gradsmith.backends.common.module import Module, Namespace
from gradsmith.backends.numpy.steps import Block, Kind, Step, Value
from gradsmith.symbolic.ir.notes import Place, Rank

FREED_EARLY = 1 << 20  # bytes


def may_be_large(value: Value) -> bool:
    is_lent = value.buffer is not None and not value.buffer.escapes
    return bool(value.shape) and not is_lent and (value.nbytes or FREED_EARLY) >= FREED_EARLY


class Variables:
    """A run of updates that builds up one value is one variable, named for what it ends as.

    An array that only lends its memory to another value keeps a variable of its own.
    """

    def __init__(self, module: Module, block: Block, reads: Counter[Value], *, is_global: bool):
        self._module, self._reads, self._is_global = module, reads, is_global
        self._space: Namespace = module if is_global else module.local_names()
        self._first: dict[Value, Value] = {}  # of its variable
        self._best: dict[Value, Value] = {}  # for a first value, the one that gives the name
        self._places: dict[Value, Place | None] = {}
        self._last_read: dict[Value, float] = {}  # a position in its own block
        self._replaced: set[Value] = set()
        self._renewing: set[Value] = set()  # what loops carry on with
        self._holders: dict[str, Value] = {}
        self._owned: dict[Block, list[str]] = {}
        self._group(block, is_outermost=True)

    def first(self, value: Value) -> Value:
        return self._first.get(value, value)

    def _group(self, block: Block, *, is_outermost: bool = False) -> None:
        kept = set() if is_outermost else _updated_in_place(block)
        if block.repeats:
            self._renewing.update(block.ends)
        for position, step in enumerate(block.steps):
            self._last_read.update({x: position for x in step.reads if x.block is block})
            for body in step.bodies:
                for parameter in body.parameters:
                    self._join(parameter)
                self._group(body)
            for i, result in enumerate(step.results):
                if step.kind is Kind.BRANCH:
                    result.replaces = _common_source([body.ends[i] for body in step.bodies])
                self._places[result] = step.place
                if result.replaces is not None:
                    self._replaced.add(result.replaces)
                    is_costly = not is_outermost and may_be_large(result)  # it would stay alive
                    if result in kept or is_costly or self._continues(step, result):
                        self._join(result)
        self._last_read.update({x: math.inf for x in block.ends if x.block is block})

    def _continues(self, step: Step, result: Value) -> bool:
        dead = result.replaces
        assert dead is not None
        note = self._best.get(self.first(dead), self.first(dead)).note
        if step.kind is not Kind.EXPRESSION or note.name == result.note.name:
            return True
        is_unnamed = note.rank <= Rank.TERM
        return is_unnamed and self._reads[dead] == 1 and self._places.get(dead) == step.place

    def _join(self, value: Value) -> None:
        if value.replaces is not None:
            self._replaced.add(value.replaces)
            first = self._first[value] = self.first(value.replaces)
            if _weight(value) >= _weight(self._best.get(first, first)):
                self._best[first] = value

    def name_result(self, value: Value, hint: str) -> None:
        """Let a result's variable be called `hint`, unless the user has a name for it."""
        first = self.first(value)
        if first.name is None and self._best.get(first, first).note.rank < Rank.ASSIGNED:
            first.name = self.fresh(hint)

    def pin(self, value: Value) -> str:
        """The value's name, which no later value will take."""
        name = self.name(value)
        self._holders.pop(name, None)
        return name

    def fresh(self, hint: str) -> str:
        return self._space.fresh(hint)

    def name(self, value: Value, may_overwrite: Callable[[Value], bool] | None = None) -> str:
        """`may_overwrite` allows it the name of a value that is no longer needed."""
        first = self.first(value)
        if first.name is None:
            wanted = self._best.get(first, first).note.name.lstrip("_") or "value"
            holder = self._holders.get(wanted)
            if self._is_global:
                first.name = self.fresh(wanted.upper())
            elif holder and may_overwrite and self._is_alone(holder) and may_overwrite(holder):
                first.name = wanted
            else:
                first.name = self.fresh(
                    f"new_{wanted}" if holder and value in self._renewing else wanted
                )
                self._owned.setdefault(first.block, []).append(first.name)
            self._holders[first.name] = first
        value.name = first.name
        return first.name

    def _is_alone(self, holder: Value) -> bool:
        """Whether no later value has its variable. A scalar carry is assigned again in any case."""
        is_carry = not holder.shape and holder in holder.block.parameters
        return is_carry or holder not in self._replaced

    def is_dead(self, value: Value, block: Block, position: int) -> bool:
        """Whether no step of the block after this one reads the value."""
        return value.block is block and self._last_read.get(value, math.inf) <= position

    def release(self, body: Block, kept: Sequence[Value]) -> None:
        """Let later values have the names from a body, but for those that the `kept` hold."""
        names = {self.first(value).name for value in kept}
        for name in self._owned.pop(body, ()):
            self._holders.pop(name, None)
            if name in names:
                self._owned.setdefault(body.parent or body, []).append(name)
            else:
                self._space.release(name)


def _weight(value: Value) -> int:
    return min(value.note.rank, Rank.ASSIGNED)


def _updated_in_place(body: Block) -> set[Value]:
    """The values by which an array that enters a body becomes one of its ends."""
    found: set[Value] = set()
    for end in body.ends:
        chain = [end]
        while (dead := chain[-1].replaces) is not None:
            chain.append(dead)
            if dead in body.parameters or dead.block is body.parent:
                found.update(chain)
                break
    return found


def _common_source(ends: Sequence[Value]) -> Value | None:
    """The outer array that every arm updates in place, whose name the result can keep."""
    sources = set()
    for end in ends:
        arm = end.block
        while end.replaces is not None and (end.block is arm or end.block.parent is arm):
            end = end.replaces
        sources.add(None if end.block is arm or not end.shape else end)
    return sources.pop() if len(sources) == 1 else None
