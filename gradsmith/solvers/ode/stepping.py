"""Adaptive stepping as traceable loops, which the native back end fuses with a right-hand side.

These stand in for the kernels after all differentiation, so no derivative passes the controller.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.capture.runtime.appends import as_arrays
from gradsmith.solvers.ode import ops
from gradsmith.solvers.ode.integrating import SLACK
from gradsmith.solvers.ode.loops import Ended, loop
from gradsmith.solvers.ode.lsoda import FEW_STATES
from gradsmith.solvers.ode.ops import Problem, holds_solver
from gradsmith.solvers.ode.steppers import Explicit, Field, Radau, Stepper, Tolerances
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import Body, all_nodes
from gradsmith.symbolic.ir.leaves import new_variable, node_of
from gradsmith.symbolic.ir.types import FLOAT, TapeType
from gradsmith.symbolic.ops.shape import filled, join
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_EPS = np.finfo(float).eps
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_SMALL_STATE = 32
_SHORT_RATES = 100  # nodes
_TIGHT = 1e-8


class Span(NamedTuple):
    start: Tensor
    end: Tensor
    sign: Tensor
    longest_step: Tensor


class Table(NamedTuple):
    values: Tensor  # a row for each time
    filled: Any


class Progress(NamedTuple):
    t: Tensor
    y: Tensor
    step: Tensor  # the next one's size
    memory: tuple[Tensor, ...]
    table: Table
    evaluations: Any
    attempts: Any
    is_sound: Any


def _first_step(
    rates: Field, span: Span, y: Tensor, slope: Tensor, order: int, tolerances: Tolerances
) -> Tensor:
    """The rule of Hairer, Norsett and Wanner, II.4, which SciPy follows too."""
    scale, length = tolerances.scale(y), np.abs(span.end - span.start)
    size, speed = tolerances.norm(y / scale), tolerances.norm(slope / scale)
    trial = np.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed)
    trial = np.minimum(trial, length)
    ahead = rates(span.start + span.sign * trial, y + span.sign * trial * slope)
    change = np.maximum(speed, tolerances.norm((ahead - slope) / scale) / trial)
    step = np.where(
        change <= 1e-15, np.maximum(1e-6, 1e-3 * trial), (0.01 / change) ** (1 / (order + 1))
    )
    return np.minimum(np.minimum(100 * trial, step), length)


def _advanced(stepper: Stepper, span: Span, now: Progress, marks: Tensor) -> Progress:
    """After one step, shortened until its error passes or it is too short to move the time.

    It fills in the values for the `marks` that it passes, which are the times, signed to rise.
    """
    attempt_of = stepper.steps_from(now.t, now.y, now.memory)
    least = 10 * _EPS * np.abs(now.t) + 1e-300

    def attempt(i: Tensor, last: Progress) -> tuple[Progress, Tensor]:
        t = now.t + span.sign * last.step
        t = np.where(span.sign * (t - span.end) > 0, span.end, t)
        tried = attempt_of(t - now.t)
        passes, factor = tried.error < 1, _SAFETY * tried.error ** (-1 / (stepper.order + 1))
        factor = np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)  # NaN is not greater
        step = np.abs(t - now.t) * np.minimum(factor, np.where(i == 0, _MOST_FACTOR, 1.0))

        def fill(_: Tensor, table: Table) -> tuple[Table, Tensor]:
            values, row = table
            values[row] = tried.interpolant((span.sign * marks[row] - now.t) / (t - now.t))
            return Table(values, row + 1), marks[row + 1] <= span.sign * t

        table = last.table
        if table.values._type.shape[0] != 0:
            table = loop(fill, table, passes & (marks[table.filled] <= span.sign * t)).state
        counts = last.evaluations + tried.evaluations, last.attempts + 1
        after = Progress(t, tried.state, step, tried.memory, table, *counts, passes)
        return after, ~passes & (step >= least)

    step = np.maximum(np.minimum(now.step, span.longest_step), least)
    return loop(attempt, now._replace(step=step), True).state


def _integrated(
    stepper: Stepper,
    rates: Field,
    span: Span,
    state: Tensor,
    times: Tensor,
    tolerances: Tolerances,
    first_step: Tensor | None = None,
    *,
    keeps_steps: bool = False,
) -> tuple[Ended, Tensor]:
    """How far it got, and the solution at times that are in order; NaN at those not reached."""
    marks = join([span.sign * times, as_tensor(np.full(1, np.nan))], 0)

    def iteration(_: Tensor, now: Progress) -> list[object]:
        after = _advanced(stepper, span, now, marks)
        rows = [join([after.t[None], after.y], 0)] * keeps_steps
        return [after, after.is_sound & (after.t != span.end), *rows]

    slope = rates(span.start, state)
    step = _first_step(rates, span, state, slope, stepper.order, tolerances)
    step = step if first_step is None else np.where(np.isnan(first_step), step, first_step)
    table = Table(filled(np.nan, FLOAT.with_shape((*times._type.shape, *state._type.shape))), 0)
    first = Progress(span.start, state, step, stepper.first_memory(slope), table, 2, 0, True)
    ended = loop(iteration, first, span.start != span.end)
    return ended, np.where(span.start == span.end, state, ended.state.table.values)


def _stepper(
    name: str, closed: Sequence[Tensor], attrs: dict[str, Any], tolerances: Tolerances
) -> tuple[Stepper, Field]:
    def field(body: Body, t: Tensor, y: Tensor) -> Tensor:
        return Tensor(body.inline([x._node for x in (*closed, t, y)])[0])

    def jacobian(t: Tensor, y: Tensor) -> Tensor:
        return np.reshape(field(attrs["jacobian"], t, y), (tolerances.block,) * 2)

    rates = functools.partial(field, attrs["rates"])
    if name == "Radau":
        return Radau(rates, jacobian, tolerances), rates
    is_small = attrs["rates"].outputs[0].type.size <= _SMALL_STATE
    is_short = len(list(all_nodes(attrs["rates"].outputs))) <= _SHORT_RATES
    return Explicit(name, rates, tolerances, unrolls=is_small and is_short), rates


def _native_flow(*operands: Tensor, **attrs: Any) -> Tensor | None:
    problem, (times,) = Problem.of(operands, attrs)
    is_stiff = problem.jacobian is not None
    if attrs["nested"] or problem.breaks._type.size or (is_stiff and problem.block > FEW_STATES):
        return None
    allowed = np.exp(problem.accuracy)
    tolerances = Tolerances(allowed[0], allowed[1:], problem.block)
    name = "Radau" if is_stiff else "DOP853"
    stepper, rates = _stepper(name, problem.closed, attrs, tolerances)
    start, longest = problem.start, np.abs(problem.longest_step)
    sign = np.where(problem.longest_step < 0, -1.0, 1.0)
    is_valid = sign * (times - start) >= -SLACK * longest
    marks = np.where(is_valid, np.maximum(sign * times, sign * start), sign * start)
    order = np.argsort(marks)
    end = sign * np.max(join([marks, (sign * start)[None]], 0))
    span, in_order = Span(start, end, sign, longest), sign * marks[order]
    ended, values = _integrated(stepper, rates, span, problem.state, in_order, tolerances)
    result = np.empty_like(values)
    result[order] = values
    return np.where((is_valid & ended.state.is_sound)[:, None], result, np.nan)


def _native_solve_ivp(*operands: Tensor, closed: int, **attrs: Any) -> list[Tensor] | None:
    start, end, state, times, rtol, atol, max_step, first_step = operands[closed:]
    method, size = attrs["method"], state._type.size
    has_extras = attrs["events"] or attrs["degree"] or attrs["options"] or state.dtype.kind == "c"
    is_explicit = method in ("RK23", "RK45", "DOP853")
    is_small = attrs["jacobian"] is not None and size <= FEW_STATES
    if has_extras or holds_solver(attrs["rates"]) or not (is_explicit or is_small):
        return None
    name, known = method if is_explicit else "Radau", known_value(rtol._node)
    is_tight = known is not None and np.all(known <= _TIGHT)
    if is_explicit and is_tight and not attrs["keeps_steps"]:
        name = "DOP853"  # the steps are not seen, and the values differ by about the tolerance
    tolerances = Tolerances(np.maximum(rtol, 100 * _EPS), atol, size)
    stepper, rates = _stepper(name, operands[:closed], attrs, tolerances)
    span = Span(start, end, np.where(end < start, -1.0, 1.0), max_step)
    (last, steps, tapes), values = _integrated(
        stepper, rates, span, state, times, tolerances, first_step, keeps_steps=attrs["keeps_steps"]
    )
    status = np.where(last.is_sound, 0, -1)
    factorising = [0, 0] if is_explicit else [steps, 2 * last.attempts]
    counts = [status, last.evaluations, *factorising, last.table.filled]
    counts += [steps + status] * attrs["keeps_steps"]  # a step that failed is not kept
    return [np.stack(list(map(as_tensor, counts))), values, *tapes]


def _native_rows(tape: Tensor, *, closed: int, shape: Shape) -> Tensor:
    kind = tape._node.type
    assert isinstance(kind, TapeType) and kind.element is not None
    row = new_variable("row", kind.element)
    return as_arrays([tape._node], [row], node_of(shape[0]))[0]


ops.tape_rows.native_form = _native_rows
ops.flow.native_form = _native_flow
ops.solve_ivp_run.native_form = _native_solve_ivp
