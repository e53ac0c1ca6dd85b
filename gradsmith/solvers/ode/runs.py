"""The kernels that give values: the user's own call of SciPy, on compiled callbacks."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from gradsmith.solvers.ode.integrating import fitted_pieces, piece_times
from gradsmith.solvers.ode.lsoda import FEW_STATES, Band, has_succeeded, run_lsoda, sparse_matrix
from gradsmith.symbolic.ir.types import Array, Function

# Entries of odeint's report: those with a value for each interval, and those with just one.
REPORTED_FLOATS = ("hu", "tcur", "tolsf", "tsw")
REPORTED_INTS = ("nst", "nfe", "nje", "nqu", "mused")
REPORTED_ONCE = ("imxer", "lenrw", "leniw")


def _event(events: Function, number: int, rule: tuple[int, float], places: Any) -> Function:
    def event(t: float, y: Array) -> float:
        return events(t, y[places])[number]

    vars(event).update(terminal=rule[0], direction=rule[1])
    return event


def _pieces(solution: Any, degree: int, places: Any) -> list[Array]:
    """For each step its end time, in every column, and then its polynomial's coefficients."""
    if not solution.interpolants:
        return []
    pairs = zip(solution.interpolants, piece_times(solution.ts, degree), strict=True)
    pieces = fitted_pieces(np.array([piece(times).T[:, places] for piece, times in pairs]))
    ends = np.broadcast_to(solution.ts[1:, None, None], pieces[:, :1].shape)
    return list(np.concatenate([ends, pieces], axis=1))


def run_solve_ivp(
    start: float,
    end: float,
    state: Array,
    times: Array,
    rtol: Array,
    atol: Array,
    max_step: float,
    first_step: float,
    *,
    rates: Function,
    jacobian: Function | None,
    events: Function | None,
    method: str | type,
    event_rules: tuple[tuple[int, float], ...],
    keeps_steps: bool,
    degree: int,
    options: tuple[tuple[str, object], ...],
) -> list[object]:
    """See `ops.solve_ivp_run`."""
    import scipy.integrate

    given: dict[str, Any] = dict(options, rtol=rtol, atol=atol, max_step=max_step)
    if not np.isnan(first_step):
        given["first_step"] = first_step
    places: Any = slice(None)
    if jacobian is not None and len(state) > FEW_STATES and method != "LSODA":
        given["jac"] = sparse_matrix(jacobian)
    elif jacobian is not None and len(state) > FEW_STATES:
        _, rows, columns = jacobian(start, state)
        band = Band(rows, columns, len(state))
        rates, state, places = band.ordered(rates), state[band.order], band.places
        given.update({k: given[k][band.order] for k in ("rtol", "atol") if np.ndim(given[k])})
        # Releases differ in how this class takes a banded matrix, and its differences are cheap.
        given.update(lband=band.widths[0], uband=band.widths[1])
        given["jac"] = None if band.is_narrow else band.matrix(jacobian)
    if events is not None:
        given["events"] = [_event(events, i, rule, places) for i, rule in enumerate(event_rules)]
    result = scipy.integrate.solve_ivp(
        rates, (start, end), state, method, None if keeps_steps else times, degree > 0, **given
    )

    def rows_of(t: Array, y: Array) -> list[Array]:
        return list(np.column_stack([t, y[:, places]])) if len(t) else []

    values = np.full((len(times), len(state)), np.nan, state.dtype)
    tapes = [rows_of(result.t[1:], result.y.T[1:])] if keeps_steps else []
    if not keeps_steps and len(result.t):
        values[: len(result.t)] = result.y.T[:, places]
    tapes += map(rows_of, result.t_events or (), result.y_events or ())
    tapes += [_pieces(result.sol, degree, places)] if degree else []
    counts = [result.status, result.nfev, result.njev, result.nlu, len(result.t)]
    return [np.array([*counts, *map(len, tapes)]), values, *tapes]


def run_odeint(
    state: Array,
    times: Array,
    rtol: Array,
    atol: Array,
    breaks: Array,
    steps: Array,
    *,
    rates: Function,
    jacobian: Function | None,
    messages: tuple[tuple[int, str], ...],
    options: tuple[tuple[str, object], ...],
) -> list[object]:
    """See `ops.odeint_run`."""
    import scipy.integrate

    given = dict(options, rtol=rtol, atol=atol, h0=steps[0], hmax=steps[1], hmin=steps[2])
    band, always_warns = None, given.pop("printmessg", False)
    if jacobian is not None and len(state) > FEW_STATES:
        _, rows, columns = jacobian(times[0], state)
        band = Band(rows, columns, len(state))
    tcrit = breaks if len(breaks) else None
    values, report = run_lsoda(rates, jacobian, band, state, times, tcrit=tcrit, **given)
    message, succeeded = report["message"], has_succeeded(report)
    if not succeeded:
        # SciPy leaves the rows from the failure on as they happen to be.
        falls_short = np.sign(times[-1] - times[0]) * (report["tcur"] - times[1:]) < 0
        values[1 + np.argmax(falls_short & (times[1:] != times[0])) :] = np.nan
    if always_warns or not succeeded:
        advice = "" if succeeded else " Run with full_output = 1 to get quantitative information."
        warnings.warn(message + advice, scipy.integrate.ODEintWarning, stacklevel=2)
    return [
        values,
        next(status for status, text in messages if text == message),
        np.array([report[name] for name in REPORTED_FLOATS]),
        np.array([report[name] for name in REPORTED_INTS]),
        np.array([report[name] for name in REPORTED_ONCE]),
    ]


def stacked_rows(tape: list[Array], *, shape: tuple[int, ...]) -> Array:
    return np.reshape(tape, shape)
