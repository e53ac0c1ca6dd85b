"""The functions that converted code calls, under the names that it uses."""

# ruff: noqa: F401
import numpy as np

from gradsmith.capture.outside.reads import exposed
from gradsmith.capture.outside.recording import refuse_change
from gradsmith.capture.runtime.access import Target, attribute, item, unpacked, unpacked_items
from gradsmith.capture.runtime.assignments import OuterVariables
from gradsmith.capture.runtime.attempts import trying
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
from gradsmith.capture.runtime.comprehensions import listed
from gradsmith.capture.runtime.failures import in_message, pass_on_refusal, raised, shown
from gradsmith.capture.runtime.iterables import iterations
from gradsmith.capture.runtime.loops import loop_callee, run_for, run_while
from gradsmith.capture.runtime.operators import binary, compare, in_place, unary
from gradsmith.capture.runtime.state import UNBOUND, Variables, local
from gradsmith.capture.runtime.values import plain
from gradsmith.capture.runtime.variable_names import named

KEY = np.s_  # gives back what it is subscripted with
