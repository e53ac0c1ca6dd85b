"""`scipy.integrate.odeint`."""

from __future__ import annotations

import numpy as np

from gradsmith.solvers.callbacks import Arguments, call_user, keep_checks, overloads_solver
from gradsmith.solvers.ode import ops, runs
from gradsmith.solvers.ode.tracing import Derivatives, System, fixed, floats, insist, setting
from gradsmith.solvers.results import RunTimeText
from gradsmith.symbolic.ir.types import FLOAT, INT
from gradsmith.symbolic.ops.shape import reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_DEFAULT_TOLERANCE = 1.49012e-8
_COUNTS = ("ixpr", "mxstep", "mxhnil", "mxordn", "mxords", "printmessg")


def _first_state(value: object) -> Tensor:
    state = as_tensor(value)
    if state.dtype.kind == "c":
        raise TypeError("odeint cannot take a complex y0; solve_ivp can")
    if state.ndim > 1:
        raise ValueError("Initial condition y0 must be one-dimensional.")
    return reshape_to(floats(state), [state._type.size])


def _system(given: Arguments, state: Tensor) -> System:
    args, time_first = given.get("args", ()), fixed(given.get("tfirst"), "tfirst")
    if not isinstance(args, tuple):
        raise TypeError("Extra arguments must be in a tuple.")

    def rates(t: Tensor, y: Tensor) -> Tensor:
        result = as_tensor(call_user(given["func"], *((t, y) if time_first else (y, t)), *args))
        if result.ndim > 1:
            raise RuntimeError(
                f"The array return by func must be one-dimensional, but got ndim={result.ndim}."
            )
        if result._type.size != state._type.size:
            raise RuntimeError(
                f"The size of the array returned by func ({result._type.size}) does not match the "
                f"size of y0 ({state._type.size})."
            )
        return reshape_to(floats(result), state._type.shape)

    return System(state, rates, is_stiff=True)


@overloads_solver("scipy.integrate.odeint")
def odeint(name: str, given: Arguments) -> object:
    from scipy.integrate._odepack_py import _msgs

    given = {key: value for key, value in given.items() if value is not None}
    state, times = _first_state(given["y0"]), floats(given["t"])
    if times.ndim != 1:
        raise ValueError("Output times t must be one-dimensional.")
    gaps = np.diff(times)
    insist(
        np.all(gaps >= 0) | np.all(gaps <= 0),
        "The values in t must be monotonically increasing or monotonically decreasing; repeated "
        "values are allowed.",
    )
    system = _system(given, state)
    tolerances = [setting(given.get(key, _DEFAULT_TOLERANCE)) for key in ("rtol", "atol")]
    breaks = np.ravel(setting(given.get("tcrit", np.zeros(0))))
    steps = np.stack([setting(given.get(key, 0.0)) for key in ("h0", "hmax", "hmin")])
    # The exact Jacobian replaces `Dfun`, and the band of its pattern `ml` and `mu`.
    passed_on = _COUNTS + (() if system.jacobian else ("ml", "mu"))
    intervals = gaps._type.shape[0]
    values, status, *report = ops.odeint_run(
        *system.closed,
        state,
        times,
        *tolerances,
        breaks,
        steps,
        closed=len(system.closed),
        rates=system.rates,
        jacobian=system.jacobian if state._type.size > runs.FEW_STATES else None,
        messages=tuple(_msgs.items()),
        options=tuple((key, fixed(given[key], key)) for key in passed_on if key in given),
        types=(
            FLOAT.with_shape((*times._type.shape, *state._type.shape)),
            INT,
            FLOAT.with_shape((len(runs.REPORTED_FLOATS), intervals)),
            INT.with_shape((len(runs.REPORTED_INTS), intervals)).with_dtype(np.int32),
            INT.with_shape([len(runs.REPORTED_ONCE)]),
        ),
    )
    keep_checks(system.callbacks, status)
    max_step = np.where(steps[1] > 0, steps[1], np.inf)
    span, evaluations = (times[0], times[-1]), report[1][runs.REPORTED_INTS.index("nfe")]
    evaluations = np.sum(evaluations[-1:]) * (status > 0)
    derivatives = Derivatives(system, span, tolerances, max_step, breaks, status > 0, evaluations)
    values = derivatives.solution(values, times)
    if not fixed(given.get("full_output"), "full_output"):
        return values
    groups = zip(
        (runs.REPORTED_FLOATS, runs.REPORTED_INTS, runs.REPORTED_ONCE), report, strict=True
    )
    info = {key: rows[i] for keys, rows in groups for i, key in enumerate(keys)}
    return values, {**info, "message": RunTimeText.chosen(status, dict(_msgs))}
