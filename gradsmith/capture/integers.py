"""Python's ints never overflow, and traced ones are int64: keeping that difference from showing."""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.control import Loop, require
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.graph import topological_order
from gradsmith.symbolic.leaves import fill_value
from gradsmith.symbolic.node import Node
from gradsmith.symbolic.tensor import Form, Tensor

_MOST_UNROLLED = 1000  # trips; a longer loop checks its ints as it runs instead
_GROWING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "pow": operator.pow}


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


def in_loop(known_trips: int | None) -> Any:
    return _changed(unrolls=known_trips is not None and known_trips <= _MOST_UNROLLED)


def exactly() -> Any:
    """The setting for a loop whose ints may grow without bound."""
    prefer_unrolling()
    return _changed(checks_all=True)


def prefer_unrolling(reason: str = "a Python int may outgrow 64 bits") -> None:
    """Give up tracing the loop around this code as a loop, if it can be unrolled instead."""
    if _CONTEXT.get().unrolls:
        raise TraceError(reason)


def _is_python_int(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value._form is Form.PYTHON and value.dtype.kind == "i"
    return type(value) is int


def check_range(name: str, left: Any, right: Any) -> None:
    """Before an operator on traced values: see that Python ints will give Python's result."""
    if not (_is_python_int(left) and _is_python_int(right)):
        return
    if name == "lshift":
        name, right = "mul", 2.0**right
    elif name == "pow":
        is_sign = type(left) is int and abs(left) <= 1
        if is_sign or (type(right) is int and right <= 2 and not _CONTEXT.get().checks_all):
            return
    elif name not in _GROWING or not _CONTEXT.get().checks_all:
        return
    if not (name == "pow" and type(right) is int and right <= 6):  # 1000**6 still fits
        prefer_unrolling()
    size = np.abs(_GROWING[name](left * 1.0, right))
    require(size < 2.0**63, OverflowError, "a traced Python int outgrew 64 bits; use a float")


def may_overflow(loop: Loop) -> bool:
    """Whether the loop multiplies or doubles a Python int from trip to trip."""
    ints = [i for i, s in loop.slots.items() if s.form is Form.PYTHON and s.type.dtype.kind == "i"]
    return bool(ints) and _grows([loop.next[i] for i in ints], {loop.carried[i] for i in ints})


def _grows(outputs: Sequence[Node], carried: set[Node]) -> bool:
    # 1: carried or counted from what is carried. 2: may be a multiple of it.
    level = dict.fromkeys(carried, 1)
    for node in topological_order(outputs):
        levels = [level.get(operand, 0) for operand in node.operands]
        name = node.op.name
        if not any(levels) or name in ("remainder", "index", "bitwise_and"):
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
        elif name in ("multiply", "power", "left_shift"):
            level[node] = max(levels) if -1 in map(fill_value, node.operands) else 2
        elif name in ("add", "subtract"):
            level[node] = min(sum(levels), 2)
        else:
            level[node] = max(levels)
        if getattr(node.type, "dtype", np.dtype(int)).kind != "i":
            del level[node]
    return any(level.get(node) == 2 for node in outputs)
