"""Python's ints never overflow, and traced ones are int64: keeping that difference from showing."""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.bodies import Loop, require
from gradsmith.symbolic.tracer.int_guard import EXACT_INTS
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, is_python_number
from gradsmith.symbolic.tracer.traced_ints import COUNT_BITS, TracedInts, traced_ints

_MOST_UNROLLED = 1000  # iterations; a longer loop checks its ints as it runs instead
# Python's operators, with their ops and the same arithmetic on floats.
_GROWING = {
    "add": ("add", operator.add),
    "sub": ("subtract", operator.sub),
    "mul": ("multiply", operator.mul),
    "pow": ("power", operator.pow),
    "lshift": ("left_shift", lambda x, y: x * 2.0**y),
}
_DIVIDING = ("truediv", "floordiv", "mod")
_ESTIMATED = {*[op for op, _ in _GROWING.values()], "square", "remainder", "floor_divide"}


class _Context(NamedTuple):
    unrolls: bool = False  # a loop around this code would rather be unrolled than risk overflow
    checks_all: bool = False


_CONTEXT: contextvars.ContextVar[_Context] = contextvars.ContextVar("ints", default=_Context())  # noqa: B039


@contextlib.contextmanager
def _changed(**changes: bool) -> Iterator[None]:
    token = _CONTEXT.set(_CONTEXT.get()._replace(**changes))
    try:
        yield
    finally:
        _CONTEXT.reset(token)


def in_loop(known_iterations: int | None) -> Any:
    return _changed(unrolls=known_iterations is not None and known_iterations <= _MOST_UNROLLED)


def exactly() -> Any:
    """The setting for a loop whose ints may grow without bound."""
    prefer_unrolling()
    return _changed(checks_all=True)


def prefer_unrolling(reason: str = "a Python int may outgrow 64 bits") -> None:
    """Give up tracing the loop around this code as a loop, if it can be unrolled instead."""
    if watcher := traced_ints():
        watcher.refuse(())
    if _CONTEXT.get().unrolls:
        raise TraceError(reason)


def _is_python_int(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value._form is Form.PYTHON and value.dtype.kind == "i"
    return type(value) is int


def check_range(name: str, left: Any, right: Any) -> None:
    """Before an operator on traced values: see that Python ints will give Python's result."""
    watcher = traced_ints()
    if watcher and _is_guarded(watcher, name, left, right):
        return
    if not (_is_python_int(left) and _is_python_int(right)):
        return
    if name not in _GROWING or (name == "pow" and type(left) is int and abs(left) <= 1):
        return
    op, grow = _GROWING[name]
    operands = [as_tensor(x)._node for x in (left, right)]
    if _bits(op, operands, COUNT_BITS) <= 63 and not _CONTEXT.get().checks_all:
        return
    if watcher:
        watcher.refuse(operands)
    if _bits(op, operands, math.log2(_MOST_UNROLLED)) > 63:
        prefer_unrolling()
    _require_fit(grow(left * 1.0, right))


def _is_guarded(watcher: TracedInts, name: str, left: Any, right: Any) -> bool:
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


def check_conversion(value: Tensor) -> None:
    """Before `int(value)`. A symbolic graph and a rule's body have no place for the check."""
    scope = current_scope()
    if value.dtype.kind == "f" and scope and scope.root.isolated and scope.root.may_raise:
        _require_fit(value.astype(np.float64))


def _require_fit(estimate: Any) -> None:
    message = "a traced Python int must be finite and fit 64 bits; use a float"
    require(np.abs(estimate) < 2.0**63, OverflowError, message)


def _bits(op: str, operands: Sequence[Node], count_bits: float, depth: int = 8) -> float:
    """The base-2 logarithm of an op's largest result, if counters have `count_bits`."""

    def bits_of(node: Node) -> float:
        value = fill_value(node)
        if value is not None:
            return math.log2(max(abs(float(value)), 1))
        if node.op.name == "constant_power":
            return abs(node.attrs.exponent) * bits_of(node.operands[0])
        is_known = depth and node.op.name in _ESTIMATED
        return _bits(node.op.name, node.operands, count_bits, depth - 1) if is_known else count_bits

    first, last = bits_of(operands[0]), bits_of(operands[-1])
    if op in ("power", "left_shift"):
        return first * 2 ** min(last, 8) if op == "power" else first + 2 ** min(last, 8)
    if op in ("multiply", "square"):
        return first + last
    return (
        last
        if op == "remainder"
        else first
        if op == "floor_divide"
        else float(np.logaddexp2(first, last))
    )


def may_overflow(loop: Loop) -> bool:
    """Whether the loop multiplies or doubles a Python int from iteration to iteration."""
    ints = [i for i, s in loop.slots.items() if s.form is Form.PYTHON and s.type.dtype.kind == "i"]
    return bool(ints) and _grows([loop.next[i] for i in ints], {loop.carried[i] for i in ints})


def _grows(outputs: Sequence[Node], carried: set[Node]) -> bool:
    # 1: carried or counted from what is carried. 2: may be a multiple of it.
    level = dict.fromkeys(carried, 1)
    for node in topological_order(outputs):
        levels = [level.get(operand, 0) for operand in node.operands]
        name = node.op.name
        if not any(levels) or name == "index":
            continue
        if (
            name in ("remainder", "bitwise_and")
            and _bits("remainder", node.operands, COUNT_BITS) <= COUNT_BITS + 2
        ):
            continue
        if name == "get" and node.operands[0].op.name == "cond":
            branch = node.operands[0]
            arms = (branch.attrs.if_true, branch.attrs.if_false)
            level[node] = max(levels)
            for arm in arms:
                inner = {
                    p for p, x in zip(arm.parameters, branch.operands, strict=True) if x in level
                }
                level[node] = 2 if _grows([arm.outputs[node.attrs.item]], inner) else level[node]
        elif name in ("multiply", "square", "power", "left_shift"):
            level[node] = max(levels) if -1 in map(fill_value, node.operands) else 2
        elif name in ("add", "subtract"):
            level[node] = min(sum(levels), 2)
        else:
            level[node] = max(levels)
        if getattr(node.type, "dtype", np.dtype(int)).kind != "i":
            del level[node]
    return any(level.get(node) == 2 for node in outputs)
