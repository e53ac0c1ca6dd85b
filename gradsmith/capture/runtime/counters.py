"""What can be known, without running it, about the Python numbers that a loop counts with."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import fill_value, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.bodies import Loop
from gradsmith.symbolic.tracer.tensor import Form

_INEQUALITIES = ("less", "less_equal", "greater", "greater_equal")
_LONGEST_RUN = 40  # as a power of two; no loop gets that far


def _increment(carried: Node, after: Node) -> Any:
    """What each iteration adds to a carried number, if that is a constant."""
    if after.op.name in ("add", "subtract") and after.operands[0] is carried:
        step = fill_value(after.operands[1])
        if step is not None:
            return step.item() * (-1 if after.op.name == "subtract" else 1)
    return None


def _variables_in(node: Node) -> list[Node]:
    return [found for found in topological_order([node]) if found.op is variable]


def count_iterations(loop: Loop, initial: Sequence[Any]) -> int | None:
    """The iterations of a `while` loop that starts, if it only counts an int up or down to a bound.

    If its condition depends on no data, it is refused with a LimitError where it surely never
    ends, and with a TraceError where only running it would tell.
    """
    positions = {node: i for i, node in loop.carried.items()}
    steering: dict[Node, int] = {}
    waiting = [loop.go]
    while waiting:
        for node in _variables_in(waiting.pop()):
            if node not in positions or not isinstance(initial[positions[node]], int | float):
                return None
            if node not in steering:
                steering[node] = positions[node]
                waiting.append(loop.next[positions[node]])
    steps = {node: _increment(node, loop.next[i]) for node, i in steering.items()}
    undecided = TraceError("only running it shows whether it ends")
    if None in steps.values():
        raise undecided

    def is_last(iteration: int) -> bool:
        state = {
            n: n.type.dtype.type(initial[i] + steps[n] * iteration) for n, i in steering.items()
        }
        with np.errstate(all="ignore"):
            return not evaluate([loop.go], state)[0]

    late = next((2**p - 1 for p in range(_LONGEST_RUN) if is_last(2**p - 1)), None)
    is_bounded = loop.go.op.name in _INEQUALITIES
    if late is None and steps and not is_bounded:
        raise undecided
    if late is None:
        raise LimitError("this loop never ends: nothing in it leads to its condition being false")
    counters = {loop.next[i] for i in steering.values() if loop.next[i].type.dtype.kind == "i"}
    if is_bounded and all(side in counters or side.is_constant for side in loop.go.operands):
        return bisect.bisect_left(range(late), True, key=is_last) + 1
    return None


def final_counts(loop: Loop, initial: Sequence[Any], iterations: int) -> dict[int, Any]:
    """The Python ints and bools that the iteration count gives, so that they need no tracing."""
    known = {}
    for i, slot in loop.slots.items():
        if slot.form is Form.PYTHON and slot.type.dtype.kind in "bi":
            step = _increment(loop.carried[i], loop.next[i])
            if step is not None and type(initial[i]) is int:
                known[i] = initial[i] + step * iterations
            elif set(_variables_in(loop.next[i])) <= {loop.iteration} and loop.next[i].op.foldable:
                try:
                    (last,) = evaluate([loop.next[i]], {loop.iteration: np.int64(iterations - 1)})
                except TypeError:  # it depends on a named size
                    continue
                known[i] = last.item()
    return known
