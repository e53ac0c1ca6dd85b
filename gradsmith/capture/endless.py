"""Seeing that a `while` loop whose condition depends on no data would never end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.control import Loop
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.evaluate import evaluate
from gradsmith.symbolic.graph import topological_order
from gradsmith.symbolic.leaves import fill_value, variable
from gradsmith.symbolic.node import Node

_INEQUALITIES = ("less", "less_equal", "greater", "greater_equal")
_LONGEST_RUN = 40  # as a power of two; no loop gets that far


def _increment(carried: Node, after: Node) -> Any:
    """What each trip adds to a carried number, if that is a constant."""
    if after.op.name in ("add", "subtract") and after.operands[0] is carried:
        step = fill_value(after.operands[1])
        return -step if step is not None and after.op.name == "subtract" else step
    return None


def refuse_endless(loop: Loop, initial: Sequence[Any]) -> None:
    """Raise a LimitError if the loop surely never ends, or a TraceError if running it would tell."""
    positions = {node: i for i, node in loop.carried.items()}
    steering: dict[Node, int] = {}
    waiting = [loop.go]
    while waiting:
        for node in topological_order([waiting.pop()]):
            if node.op is variable and node not in steering:
                if node not in positions or not isinstance(initial[positions[node]], int | float):
                    return
                steering[node] = positions[node]
                waiting.append(loop.next[positions[node]])
    steps = {node: _increment(node, loop.next[i]) for node, i in steering.items()}
    if None in steps.values() or (steps and loop.go.op.name not in _INEQUALITIES):
        raise TraceError("only running it shows whether it ends")
    for power in range(_LONGEST_RUN if steps else 1):
        state = {n: initial[i] + steps[n] * (2**power - 1) for n, i in steering.items()}
        with np.errstate(all="ignore"):
            if not evaluate([loop.go], state)[0]:
                return
    raise LimitError("this loop never ends: nothing in it leads to its condition being false")
