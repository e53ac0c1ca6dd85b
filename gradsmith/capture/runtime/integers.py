"""Python ints in a trace: what a loop's counters come to, and whether 64 bits will hold them.

Python's ints never overflow, and traced ones are int64. That difference must not show.
"""

from __future__ import annotations

import bisect
import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.runtime.int_bits import (
    MOST_UNROLLED,
    SHORT_COUNT_BITS,
    bits_of,
    note_carried,
    result_bits,
)
from gradsmith.capture.runtime.values import Int, setting
from gradsmith.symbolic.errors import LimitError, TraceError
from gradsmith.symbolic.ir.graph import bodies_of, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import fill_value, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.tracer.bodies import Loop, require
from gradsmith.symbolic.tracer.int_guard import EXACT_INTS
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, is_python_number
from gradsmith.symbolic.tracer.traced_ints import COUNT_BITS, TracedInts, traced_ints

# Python's operators, with their ops and the same arithmetic on floats.
_GROWING = {
    "add": ("add", operator.add),
    "sub": ("subtract", operator.sub),
    "mul": ("multiply", operator.mul),
    "pow": ("power", operator.pow),
    "lshift": ("left_shift", lambda x, y: x * 2.0**y),
}
_DIVIDING = ("truediv", "floordiv", "mod")
_INEQUALITIES = ("less", "less_equal", "greater", "greater_equal")
_COUNTER_BITS = COUNT_BITS + 2  # a 32-bit hash passes for a counter too
_LONGEST_RUN = 40  # as a power of two; no loop gets that far


# A loop around this code would rather be unrolled than risk overflow.
_UNROLLS = contextvars.ContextVar("unrolls", default=False)
# A loop around this code has ints that may grow without bound.
_CHECKS_ALL = contextvars.ContextVar("checks all ints", default=False)
Arithmetic = tuple[str, Sequence[Node]]  # an op's name, and its operands
# What went unchecked in the innermost loop, while its carried ints were taken for counters.
_UNCHECKED: contextvars.ContextVar[list[Arithmetic] | None]
_UNCHECKED = contextvars.ContextVar("unchecked", default=None)


def trace_exactly(
    trace: Callable[[], Loop], initial: Callable[[], Sequence[Any]], known_iterations: Int | None
) -> Loop:
    """Trace a loop, and do so again with every int checked if one of them may overflow."""
    is_short = isinstance(known_iterations, int) and known_iterations <= MOST_UNROLLED

    def estimated() -> Loop:
        loop, leaves = trace(), initial()
        known = [i for i in python_ints(loop) if is_python_int(leaves[i])]
        note_carried(_int_steps(loop), {loop.carried[i]: as_tensor(leaves[i])._node for i in known})
        return loop

    unchecked: list[Arithmetic] = []
    with setting(_UNROLLS, is_short):
        with setting(_UNCHECKED, unchecked):
            loop = estimated()
        if not _may_overflow(_int_steps(loop), unchecked, is_short):
            _note_unchecked(unchecked)
            return loop
        prefer_unrolling()
        with setting(_CHECKS_ALL, True):
            return estimated()


def _note_unchecked(arithmetic: Sequence[Arithmetic]) -> None:
    if (found := _UNCHECKED.get()) is not None:
        found += arithmetic


def prefer_unrolling(reason: str = "a Python int may outgrow 64 bits") -> None:
    """Give up tracing the loop around this code as a loop, if it can be unrolled instead."""
    if watcher := traced_ints():
        watcher.refuse(())
    if _UNROLLS.get():
        raise TraceError(reason)


def is_python_int(value: object) -> bool:
    if isinstance(value, Tensor):
        return value._form is Form.PYTHON and value.dtype.kind == "i"
    return type(value) is int


def check_range(name: str, left: Int, right: Int) -> None:
    """Before an operator on traced values: see that Python ints will give Python's result."""
    watcher = traced_ints()
    if watcher and _is_guarded(watcher, name, left, right):
        return
    if not (is_python_int(left) and is_python_int(right)):
        return
    if name not in _GROWING or (name == "pow" and type(left) is int and abs(left) <= 1):
        return
    op, grow = _GROWING[name]
    operands = [as_tensor(x)._node for x in (left, right)]
    if result_bits(op, operands, COUNT_BITS) <= 63 and not _CHECKS_ALL.get():
        _note_unchecked([(op, operands)])
        return
    if watcher:
        watcher.refuse(operands)
    if result_bits(op, operands, SHORT_COUNT_BITS) > 63:
        prefer_unrolling()
    _require_fit(grow(left * 1.0, right))


def _is_guarded(watcher: TracedInts, name: str, left: object, right: object) -> bool:
    """Whether the guard on traced ints does this arithmetic too. If not, note what it relies on."""
    nodes = [x._node for x in (left, right) if isinstance(x, Tensor)]
    sources = [watcher.sources(node) for node in nodes]
    if any(type(x) is int and abs(x) >= EXACT_INTS for x in (left, right)):
        for node in nodes:
            watcher.relies_on(node, even_if_computed=True)
    if not (is_python_number(left) and is_python_number(right)) or any(x.data for x in sources):
        return False
    if all(node in watcher.guard for node in nodes):
        return True
    if name in _DIVIDING and isinstance(right, Tensor):
        watcher.relies_on(right._node)
        if right._node in watcher.guard:
            watcher.require(f"{watcher.guard.text(right._node)} != 0", right._node)
    elif name in ("pow", "lshift", "rshift"):
        for node in nodes:
            watcher.relies_on(node, even_if_computed=True)
    return False


def check_sum(items: Tensor) -> None:
    """Before Python's `sum` of the ints in an array."""
    if bits_of(items._node, COUNT_BITS) + COUNT_BITS > 63:
        _require_fit(np.sum(items, dtype=np.float64))


def check_conversion(value: Tensor) -> None:
    """Before `int(value)`. A symbolic graph and a rule's body have no place for the check."""
    scope = current_scope()
    if value.dtype.kind == "f" and scope and scope.root.isolated and scope.root.may_raise:
        _require_fit(value.astype(np.float64))


def _require_fit(estimate: Tensor) -> None:
    message = "a traced Python int must be finite and fit 64 bits; use a float"
    require(np.abs(estimate) < 2.0**63, OverflowError, message)


def _may_overflow(steps: dict[Node, Node], unchecked: Sequence[Arithmetic], is_short: bool) -> bool:
    """Whether a loop's carried ints may outgrow 64 bits, or make some arithmetic do so."""
    if not steps:
        return False
    count_bits = SHORT_COUNT_BITS if is_short else COUNT_BITS
    # Unrolling keeps a large int exact for the code after the loop too.
    if is_short and any(bits_of(x, count_bits) > _COUNTER_BITS for x in steps):
        return True
    is_too_large = any(result_bits(op, operands, count_bits) > 63 for op, operands in unchecked)
    return is_too_large or _grows(list(steps.values()), set(steps))


def _int_steps(loop: Loop) -> dict[Node, Node]:
    """Each Python int that the loop carries, before and after an iteration."""
    steps = {loop.carried[i]: loop.next[i] for i in python_ints(loop)}
    # The last items of a list that the loop appends to are carried as writes.
    return steps | {before: after for before, after in loop.written().items() if before.type == INT}


def python_ints(loop: Loop) -> list[int]:
    return [i for i, slot in loop.slots.items() if slot.form is Form.PYTHON and slot.type == INT]


def _grows(outputs: Sequence[Node], carried: set[Node]) -> bool:
    # 1: carried or counted from what is carried. 2: may be a multiple of it.
    level = dict.fromkeys(carried, 1)
    for node in topological_order(outputs):
        levels = [level.get(operand, 0) for operand in node.operands]
        name = node.op.name
        if not any(levels) or name == "index":
            continue
        wraps = name in ("remainder", "bitwise_and")
        if wraps and result_bits("remainder", node.operands, COUNT_BITS) <= _COUNTER_BITS:
            continue
        if name == "get" and (holder := node.operands[0]).op in (cond, region, *LOOPS):
            level[node] = max(levels)
            for body in bodies_of(holder).values():
                pairs = zip(body.parameters, holder.operands, strict=True)
                inner = {parameter for parameter, operand in pairs if operand in level}
                if _grows([body.outputs[node.attrs.item]], inner):
                    level[node] = 2
        elif name in ("multiply", "square", "power", "constant_power", "left_shift"):
            level[node] = max(levels) if -1 in map(fill_value, node.operands) else 2
        elif name in ("add", "subtract"):
            level[node] = min(sum(levels), 2)
        else:
            level[node] = max(levels)
        if getattr(node.type, "dtype", np.dtype(int)).kind != "i":
            del level[node]
    return any(level.get(node) == 2 for node in outputs)


def _increment(carried: Node, after: Node) -> float | None:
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
    increments = {node: _increment(node, loop.next[i]) for node, i in steering.items()}
    steps = {node: step for node, step in increments.items() if step is not None}
    undecided = TraceError("only running it shows whether it ends")
    if len(steps) < len(steering):
        raise undecided

    def is_last(iteration: int) -> bool:
        state = {}
        for node, i in steering.items():
            state[node] = node.type.dtype.type(initial[i] + steps[node] * iteration)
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


def final_counts(loop: Loop, initial: Sequence[Any], iterations: int) -> dict[int, object]:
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
