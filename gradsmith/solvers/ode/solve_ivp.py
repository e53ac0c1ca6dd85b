"""`scipy.integrate.solve_ivp`, with its events and its dense output."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.capture.runtime.calls import attribute_of_callback
from gradsmith.solvers.callbacks import Arguments, call_user, keep_checks, overloads_solver
from gradsmith.solvers.ode import ops
from gradsmith.solvers.ode.tracing import Derivatives, System, fixed, floats, insist, setting
from gradsmith.solvers.results import RunTimeText
from gradsmith.symbolic.ir.types import INT, Function, TapeType
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import broadcast_to, cast_to, join, reshape_to, stop_gradient
from gradsmith.symbolic.tracer.tensor import Tensor, as_dim, as_tensor

# The degree of each method's dense output, which is LSODA's for a class of the user's.
_DEGREES = {"RK23": 3, "RK45": 4, "DOP853": 7, "Radau": 3, "BDF": 5, "LSODA": 12}
_EXPLICIT = ("RK23", "RK45", "DOP853")
_OWN = {"fun", "t_span", "y0", "method", "t_eval", "dense_output", "events", "vectorized", "args"}
_OWN |= {"rtol", "atol", "max_step", "first_step"}
_REPLACED = {"jac", "jac_sparsity", "lband", "uband"}  # by the exact Jacobian, and its pattern


class DenseOutput:
    """`OdeSolution`: the solver's own polynomials, with the derivatives of the true solution."""

    def __init__(self, start: Tensor, pieces: Tensor, derivatives: Derivatives) -> None:
        self.ts = join([stop_gradient(start)[None], np.real(pieces[:, 0, 0])], 0)
        self.t_min, self.t_max = np.min(self.ts), np.max(self.ts)
        self.ascending = self.ts[-1] >= self.ts[0]
        self.n_segments = pieces.shape[0]
        self._coefficients, self._derivatives = pieces[:, 1:], derivatives

    def __call__(self, t: object) -> Tensor:
        given = floats(t)
        if given.ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        times, ts = reshape_to(given, [given._type.size]), self.ts
        sign = np.where(self.ascending, 1.0, -1.0)
        piece = np.searchsorted(sign * ts[1:-1], sign * times)
        width = ts[piece + 1] - ts[piece]
        x = 2 * (times - ts[piece]) / np.where(width == 0, 1.0, width) - 1
        coefficients = self._coefficients[piece]
        values = coefficients[:, -1]
        for power in reversed(range(coefficients._type.shape[1] - 1)):
            values = values * x[:, None] + coefficients[:, power]
        # Beyond their ends the polynomials part from the solution, and so from its derivatives.
        is_beyond = np.abs(2 * times - ts[0] - ts[-1]) > (1 + 1e-9) * np.abs(ts[-1] - ts[0])
        states = self._derivatives.states(values, times + np.where(is_beyond, np.nan, 0.0))
        return states.T if given.ndim else states[0]


def _method(given: Arguments) -> Any:
    """A name for one of SciPy's own, and else the user's class."""
    import scipy.integrate

    method = given.get("method", "RK45")
    if isinstance(method, type) and issubclass(method, scipy.integrate.OdeSolver):
        is_scipys = getattr(scipy.integrate, method.__name__, None) is method
        return method.__name__ if is_scipys else method
    if not isinstance(method, str) or method not in _DEGREES:
        raise ValueError(f"`method` must be one of {list(_DEGREES)} or OdeSolver class.")
    return method


def _first_state(value: object, method: object) -> Tensor:
    state = as_tensor(value)
    if state.dtype.kind == "c" and method in ("Radau", "LSODA"):
        raise ValueError(
            "`y0` is complex, but the chosen solver does not support integration in a complex "
            "domain."
        )
    if state.ndim != 1:
        raise ValueError("`y0` must be 1-dimensional.")
    insist(np.all(np.isfinite(state)), "All components of the initial state `y0` must be finite.")
    return cast_to(state, complex if state.dtype.kind == "c" else float)


def _event_rule(event: Function) -> tuple[int, float]:
    """How many occurrences end the solve, with 0 for none, and the direction that counts."""
    terminal = fixed(attribute_of_callback(event, "terminal", None), "terminal") or 0
    if int(terminal) != terminal or terminal < 0:
        raise ValueError(
            "The `terminal` attribute of each event must be a boolean or positive integer."
        )
    return int(terminal), float(fixed(attribute_of_callback(event, "direction", 0), "direction"))


def _system(given: Arguments, state: Tensor, events: Sequence[object], method: object) -> System:
    try:
        args = [*given.get("args", ())]
    except TypeError:
        raise TypeError("Supplied 'args' cannot be unpacked. Please supply a tuple") from None
    in_columns = fixed(given.get("vectorized"), "vectorized")

    def rates(t: Tensor, y: Tensor) -> Tensor:
        result = as_tensor(call_user(given["fun"], t, y[:, None] if in_columns else y, *args))
        result = np.ravel(result) if in_columns else result
        return broadcast_to(cast_to(result, state.dtype), state._type.shape)

    def distance(event: object, t: Tensor, y: Tensor) -> Tensor:
        return reshape_to(floats(call_user(event, t, y, *args)), ())

    distances = [functools.partial(distance, event) for event in events]
    return System(state, rates, distances, is_stiff=method not in _EXPLICIT)


def _check_times(times: Tensor, start: Tensor, end: Tensor) -> None:
    if times.ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    is_outside = (times < np.minimum(start, end)) | (times > np.maximum(start, end))
    insist(~np.any(is_outside), "Values in `t_eval` are not within `t_span`.")
    is_sorted = np.all(np.sign(end - start) * np.diff(times) > 0) | (end == start)
    insist(is_sorted, "Values in `t_eval` are not properly sorted.")


def _settings(given: Arguments, state: Tensor, length: Tensor) -> list[Tensor]:
    """rtol, atol, max_step, and first_step or NaN."""
    defaults = {"rtol": 1e-3, "atol": 1e-6, "max_step": np.inf, "first_step": np.nan}
    rtol, atol, max_step, first_step = (setting(given.get(*item)) for item in defaults.items())
    if atol.ndim and atol._type.shape != state._type.shape:
        raise ValueError("`atol` has wrong shape.")
    insist(np.all(atol >= 0), "`atol` must be positive.")
    insist(max_step > 0, "`max_step` must be positive.")
    if "first_step" in given:
        insist(first_step > 0, "`first_step` must be positive.")
        insist(first_step <= np.abs(length), "`first_step` exceeds bounds.")
    return [rtol, atol, max_step, first_step]


def _step_times(found: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The solver's steps, which keep their shares of the span as its ends move."""
    length = found[-1] - found[0]
    shares = stop_gradient((found - found[0]) / np.where(length == 0, 1.0, length))
    shares = join([shares[:-1], as_tensor(np.ones(1))], 0)
    return with_value(found, broadcast_to(start + shares * (end - start), found._type.shape))


@overloads_solver("scipy.integrate.solve_ivp")
def solve_ivp(name: str, given: Arguments) -> object:
    from scipy.integrate import OdeSolver
    from scipy.integrate._ivp.ivp import MESSAGES, OdeResult

    given = {key: value for key, value in given.items() if value is not None}
    method = _method(given)
    start, end = (reshape_to(floats(x), ()) for x in given["t_span"])
    state, times = _first_state(given["y0"], method), floats(given.get("t_eval", np.zeros(0)))
    _check_times(times, start, end)
    settings = _settings(given, state, end - start)
    events = given.get("events", ())
    events = [events] if callable(events) else list(events)
    rules = tuple(map(_event_rule, events))
    system = _system(given, state, events, method)

    keeps_steps = "t_eval" not in given
    degree = _DEGREES.get(method, 12) if fixed(given.get("dense_output"), "dense_output") else 0
    size, dtype = state._type.size, state._type
    shapes = [(1 + size,)] * (keeps_steps + len(events)) + [(degree + 2, size)] * bool(degree)
    takes_jacobian = isinstance(method, str) and state.dtype.kind == "f"
    counts, values, *tapes = ops.solve_ivp_run(
        *system.closed,
        *(start, end, state, times, *settings),
        closed=len(system.closed),
        rates=system.rates,
        jacobian=system.jacobian if takes_jacobian else None,
        events=system.events,
        method=method,
        event_rules=rules,
        keeps_steps=keeps_steps,
        degree=degree,
        options=tuple((k, fixed(x, k)) for k, x in given.items() if k not in _OWN | _REPLACED),
        types=(
            INT.with_shape([5 + len(shapes)]),
            dtype.with_shape((*times._type.shape, size)),
            *[TapeType(dtype.with_shape(shape)) for shape in shapes],
        ),
    )
    records = [
        ops.tape_rows(tape, closed=0, shape=(as_dim(counts[5 + i]), *shapes[i]))
        for i, tape in enumerate(tapes)
    ]
    status = counts[0]
    keep_checks(system.callbacks, status)
    # With a break, the native back end leaves derivatives to SciPy too. Events need three solves,
    # whose steppers would be slow to compile and would save little beside the value's.
    breaks = start[None] if events else np.zeros(0)
    derivatives = Derivatives(
        system, (start, end), settings[:2], settings[2], breaks, status >= 0, counts[1]
    )

    t_events, y_events = [], []
    for number, rows in enumerate(records[keeps_steps:][: len(events)]):
        t_events.append(derivatives.event_times(number, np.real(rows[:, 0])))
        y_events.append(derivatives.states(rows[:, 1:], t_events[-1]))
    if keeps_steps:
        found = join([stop_gradient(start)[None], np.real(records[0][:, 0])], 0)
        for (terminal, _), at in zip(rules, t_events, strict=True):
            if terminal:
                is_last = (status == 1) & (at == found[-1])
                matches = np.sum(is_last)
                mean = np.sum(np.where(is_last, at, 0.0)) / np.maximum(matches, 1)
                end = np.where(matches > 0, mean, end)
        times = _step_times(found, start, end + np.where(status >= 0, 0.0, np.nan))
        values = join([state[None], records[0][:, 1:]], 0)
    elif any(terminal for terminal, _ in rules):
        times, values = times[: counts[4]], values[: counts[4]]
    failure = "Unexpected istate in LSODA." if method == "LSODA" else OdeSolver.TOO_SMALL_STEP
    return OdeResult(
        t=np.copy(times),
        y=derivatives.solution(values, times).T,
        sol=DenseOutput(start, records[-1], derivatives) if degree else None,
        t_events=t_events if "events" in given else None,
        y_events=y_events if "events" in given else None,
        nfev=counts[1],
        njev=counts[2],
        nlu=counts[3],
        status=status,
        message=RunTimeText.chosen(status, {-1: failure, **MESSAGES}),
        success=status >= 0,
    )
