"""The functions that converted code calls, under the names that it uses."""

from __future__ import annotations

from typing import Any

import numpy as np

import gradsmith.capture.runtime.builtin_overloads
import gradsmith.capture.runtime.copies  # noqa: F401  (these register Python's own functions)
from gradsmith.capture.outside.recording import refuse_change
from gradsmith.capture.runtime.branches import (
    Exits,
    choose,
    decided,
    is_none,
    negation,
    run_assert,
    run_if,
    run_with,
    short_circuit,
    summands,
    truth,
)
from gradsmith.capture.runtime.calls import callee, iterated
from gradsmith.capture.runtime.failures import in_message, pass_on_refusal, raised, shown, trying
from gradsmith.capture.runtime.iterables import OPEN_FORMS
from gradsmith.capture.runtime.limits import iterations
from gradsmith.capture.runtime.loops import run_for, run_while
from gradsmith.capture.runtime.operators import (
    Target,
    attribute,
    binary,
    compare,
    in_place,
    item,
    unary,
    unpacked,
    unpacked_items,
)
from gradsmith.capture.runtime.state import UNBOUND, Variables, local
from gradsmith.capture.runtime.values import exposed, plain

__all__ = [
    "KEY",
    "UNBOUND",
    "Exits",
    "Target",
    "Variables",
    "attribute",
    "binary",
    "callee",
    "choose",
    "compare",
    "decided",
    "exposed",
    "in_message",
    "in_place",
    "is_none",
    "item",
    "iterated",
    "iterations",
    "local",
    "loop_callee",
    "negation",
    "pass_on_refusal",
    "plain",
    "raised",
    "refuse_change",
    "run_assert",
    "run_for",
    "run_if",
    "run_while",
    "run_with",
    "short_circuit",
    "shown",
    "summands",
    "truth",
    "trying",
    "unary",
    "unpacked",
    "unpacked_items",
]  # fmt: skip

KEY = np.s_  # gives back what it is subscripted with


def loop_callee(function: Any) -> Any:
    """`callee` for the head of a `for`."""
    open_form = OPEN_FORMS.get(function) if isinstance(function, type) else None
    if open_form is None:
        return callee(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = open_form(*args, **kwargs)
        return callee(function)(*args, **kwargs) if result is NotImplemented else result

    return call
