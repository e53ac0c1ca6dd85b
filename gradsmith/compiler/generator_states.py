"""Running code that draws: it takes its generators' states, and they move on when it has ended."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.outside.generators import EARLIER_STATES
from gradsmith.compiler.program import TracedCall
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.drawing import draw, set_state_words, state_words
from gradsmith.symbolic.tracer.paths import PathChanged


class _Turns:
    """Calls that share a generator take turns, or each would draw the same numbers."""

    COUNT = 61

    def __init__(self) -> None:
        self.new_locks()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.new_locks)

    def new_locks(self) -> None:
        self._locks = [threading.RLock() for _ in range(self.COUNT)]

    def locks_of(self, generators: Sequence[object]) -> list[threading.RLock]:
        return [self._locks[i] for i in sorted({id(x) % self.COUNT for x in generators})]


_TURNS = _Turns()


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """After a call in this block, inputs that are looked up hold the states that it began with."""
    token = EARLIER_STATES.set({})
    try:
        yield
    finally:
        EARLIER_STATES.reset(token)


def advancing_generators(call: TracedCall, code: Function) -> Function:
    """`code`, which then sets the generators. Their states are no longer among its results."""
    slots = {position: 1 + i for i, position in enumerate(call.written)}
    others = [slot for position, slot in slots.items() if position not in call.generators]
    others += range(1 + len(slots), 1 + len(slots) + len(call.stored))

    def run(*given: Any) -> object:
        generators = [given[i].generator for i in call.generators]
        with contextlib.ExitStack() as turn:
            for lock in _TURNS.locks_of(generators):
                turn.enter_context(lock)
            inputs, earlier = list(given), EARLIER_STATES.get({})
            for i, generator in zip(call.generators, generators, strict=True):
                inputs[i] = state_words(generator)
                earlier[id(generator)] = inputs[i].copy()
            try:
                results = code(*inputs)
            except PathChanged:  # the call is yet to happen
                raise
            except Exception:
                states = _states_at_failure(call, inputs)
                for generator, words in zip(generators, states, strict=True):
                    set_state_words(generator, words)
                raise
            for i, generator in zip(call.generators, generators, strict=True):
                if i in slots:
                    _require_untouched(generator, inputs[i])
                    set_state_words(generator, results[slots[i]])
        if others:
            return results[0], *[results[slot] for slot in others]
        return results[0] if slots else results

    return run


def _require_untouched(generator: Any, words: np.ndarray) -> None:
    if state_words(generator).tobytes() != words.tobytes():
        raise RuntimeError(
            "another thread or an op drew from a random generator while a compiled function was "
            "using it, so both got the same numbers; give each its own generator"
        )


def _states_at_failure(call: TracedCall, inputs: Sequence[Any]) -> list[np.ndarray]:
    """The states after the draws that led to an error, so that another try gets other numbers."""
    states = [inputs[i] for i in call.generators]

    def watch(node: Node, operands: Sequence[Any], value: Any) -> None:
        for i, words in enumerate(states):
            if node.op is draw and np.array_equal(operands[0], words):
                states[i] = value[0]

    values = dict(zip(call.inputs.values(), inputs, strict=True))
    sizes = {
        dim: length
        for node, value in values.items()
        for dim, length in zip(node.type.shape, np.shape(value), strict=True)
        if type(dim) is not int
    }
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it fails as the code did
        evaluate(call.outputs(), values, sizes, watch=watch)
    return states
