"""The kernels behind derivatives: a solution at any times, and its adjoint.

All take `ops.Problem`'s operands, and give NaN where the integration fails.
"""

from __future__ import annotations

import bisect
import threading
from typing import Any

import numpy as np

from gradsmith.solvers.ode.lsoda import FEW_STATES, Band, has_succeeded, run_lsoda, sparse_matrix
from gradsmith.symbolic.ir.types import Array, Function

# A time may precede the start by this many longest steps, as one that was computed may by rounding.
SLACK = 1e-7
_DEGREE = 7  # of the pieces of a stored trajectory


class Integrator:
    """LSODA, which is compiled, with one of SciPy's one-step methods for where it gives up."""

    def __init__(
        self,
        rates: Function,
        entries: Function | None,
        accuracy: Array,
        longest_step: float,
        breaks: Array,
        nested: bool,
    ) -> None:
        import scipy

        self.rates, self.entries = rates, entries
        self.band: Band | None = None
        # At equal tolerances a multistep method ends further off than a Runge-Kutta method.
        tolerances = np.exp(accuracy)
        tighter = min(0.1, 1e-6 / tolerances[0])
        self.rtol, self.atol = max(tighter * tolerances[0], 5e-14), tighter * tolerances[1:]
        self.sign, self.longest_step = (-1 if longest_step < 0 else 1), abs(longest_step)
        self.breaks = np.sort(self.sign * breaks)
        # LSODA keeps its state in globals, which old releases do not lock.
        is_locked = np.lib.NumpyVersion(scipy.__version__) >= "1.15.0"
        is_alone = is_locked or threading.current_thread() is threading.main_thread()
        self.may_use_lsoda = is_alone and not nested

    def at(self, start: float, state: Array, times: Array) -> Array:
        """The solution at times in any order; NaN at those that are NaN or precede the start."""
        sign, values = self.sign, np.full((len(times), len(state)), np.nan)
        is_valid = sign * (times - start) >= -SLACK * self.longest_step
        stops, places = np.unique(sign * times[is_valid], return_inverse=True)
        found, done = np.empty((len(stops), len(state))), 0
        if len(stops):
            for end in self.breaks[(sign * start < self.breaks) & (self.breaks < stops[-1])]:
                count = np.searchsorted(stops, end)
                piece = self.along(start, state, sign * np.append(stops[done:count], end))
                found[done:count], start, state, done = piece[:-1], sign * end, piece[-1], count
            found[done:] = self.along(start, state, sign * stops[done:])
        values[is_valid] = found[places]
        return values

    def along(self, start: float, state: Array, stops: Array) -> Array:
        """The solution at times in order, with no break between them."""
        values = np.tile(state, (len(stops), 1))
        is_later = self.sign * (stops - start) > 1e-15 * np.abs(stops)
        if is_later.any():
            with np.errstate(all="ignore"):
                values[is_later] = self._solved(start, state, stops[is_later])
        return values

    def _solved(self, start: float, state: Array, stops: Array) -> Any:
        if not np.isfinite(state.sum() + self.atol.sum() + stops[-1]):
            return np.nan
        if not np.isfinite(self.rates(start, state)).all():
            return np.nan
        # Given no Jacobian, LSODA would difference a dense one. With zeros it merely iterates.
        entries = self.entries or no_entries
        if self.band is None and len(state) > FEW_STATES:
            _, rows, columns = entries(start, state)
            self.band = Band(rows, columns, len(state))
        options = {"rtol": self.rtol, "atol": self.atol}
        if self.may_use_lsoda and not (self.band and self.band.is_wasteful):
            limits = {"tcrit": stops[-1:], "hmax": self.longest_step, "mxstep": 200_000}
            times = np.append(start, stops)
            values, report = run_lsoda(
                self.rates, entries, self.band, state, times, **options, **limits
            )
            if has_succeeded(report) and np.isfinite(values[-1]).all():
                return values[1:]
        return self._solved_in_python(start, state, stops, options)

    def _solved_in_python(
        self, start: float, state: Array, stops: Array, options: dict[str, Any]
    ) -> Any:
        import scipy.integrate

        if self.entries is not None:
            options = {**options, "jac": sparse_matrix(self.entries)}
        method, longest = "Radau" if self.entries else "DOP853", 4 * self.longest_step or np.inf
        try:
            result = scipy.integrate.solve_ivp(
                self.rates, (start, stops[-1]), state, method, stops, max_step=longest, **options
            )
        except ValueError:  # Radau's way to say that a value is not finite
            return np.nan
        return result.y.T if result.success else np.nan


def no_entries(t: float, y: Array) -> tuple[Array, Array, Array]:
    return np.zeros(0), np.zeros(0, int), np.zeros(0, int)


def in_blocks(jacobian: Function | None, block: int, size: int) -> Function | None:
    """For a state that is followed by its tangents, the diagonal blocks of the whole Jacobian."""
    if jacobian is None or block == size:
        return jacobian
    offsets = np.arange(0, size, block)[:, None]

    def entries(t: float, y: Array) -> tuple[Array, Array, Array]:
        values, rows, columns = jacobian(t, y[:block])
        return np.tile(values, len(offsets)), (offsets + rows).ravel(), (offsets + columns).ravel()

    return entries


def fitted_pieces(samples: Array) -> Array:
    """Coefficients in powers of x from -1 to 1, for values at `piece_times` along axis 1."""
    degree = samples.shape[1] - 1
    nodes = piece_times(np.array([-1.0, 1.0]), degree)[0]
    return np.linalg.inv(np.vander(nodes, increasing=True)) @ samples


def piece_times(mesh: Array, degree: int) -> Array:
    """The Chebyshev points of each interval."""
    share = np.sin(np.linspace(0, np.pi / 2, degree + 1)) ** 2
    return mesh[:-1, None] * (1 - share) + mesh[1:, None] * share


class Trajectory:
    """A solution as piecewise polynomials, each over a few of the solver's steps."""

    def __init__(self, integrator: Integrator, start: float, state: Array, end: float) -> None:
        rates, visited, sign = integrator.rates, [], integrator.sign

        def watched(t: float, y: Array) -> Array:
            visited.append(t)
            return rates(t, y)

        # The compiled solver tells nothing of its steps, so a first run finds them.
        integrator.rates = watched
        self.is_finite = np.isfinite(integrator.at(start, state, np.array([end]))).all()
        integrator.rates = rates
        inner = np.append(np.unique(sign * np.array(visited))[::3], integrator.breaks)
        inner = np.unique(inner[(sign * start < inner) & (inner < sign * end)])
        self.mesh = np.concatenate([[start], sign * inner, [end]])
        self.times = piece_times(self.mesh, _DEGREE)
        self.sign, self._edges = sign, (sign * self.mesh).tolist()
        self._powers = np.arange(_DEGREE + 1.0)
        if self.is_finite:
            samples = integrator.at(start, state, self.times.ravel())
            self.pieces = fitted_pieces(samples.reshape(*self.times.shape, len(state)))

    def __call__(self, t: float) -> Array:
        edges, t = self._edges, self.sign * t
        i = bisect.bisect(edges, t, 1, len(edges) - 1)
        x = (2 * t - edges[i - 1] - edges[i]) / (edges[i] - edges[i - 1] or 1.0)
        return x**self._powers @ self.pieces[i - 1]


def forward_integrator(size: int, *settings: Any, **problem: Any) -> Integrator:
    """From a problem's accuracy, longest step and breaks, and its op's attributes."""
    entries = in_blocks(problem["jacobian"], problem["block"], size)
    accuracy, longest_step, breaks = settings
    return Integrator(problem["rates"], entries, accuracy, longest_step, breaks, problem["nested"])


def ode_solution(start: float, state: Array, *operands: Any, **problem: Any) -> Array:
    *settings, times = operands
    return forward_integrator(len(state), *settings, **problem).at(start, state, times)


def ode_cotangents(
    start: float, state: Array, *operands: Any, adjoint: Function, **problem: Any
) -> Array:
    """The gradient of `sum(weights * solution)`, for the state and then the wanted parameters.

    Only the adjoint runs backwards. It reads the state from a stored forward solution.
    """
    accuracy, longest_step, breaks, times, weights, magnitudes = operands
    size, total = len(state), np.zeros(len(state) + len(magnitudes))
    counts = (weights != 0).any(axis=1)
    if not counts.any():
        return total
    times, weights, scale = times[counts], weights[counts], np.abs(weights).max()
    forward = forward_integrator(size, accuracy, longest_step, breaks, **problem)
    entries, elapsed = forward.entries, forward.sign * (times - start)
    if not (np.isfinite(scale) and np.all(elapsed >= -SLACK * forward.longest_step)):
        return total * np.nan
    path = Trajectory(forward, start, state, times[np.argmax(elapsed)])
    if not path.is_finite:
        return total * np.nan

    def backward_entries(t: float, _: Array) -> tuple[Array, Array, Array]:
        assert entries is not None
        values, rows, columns = entries(t, path(t))
        return -values, columns, rows

    # An error in a cotangent counts as much as the value that it multiplies is large.
    sizes = np.append(np.maximum(np.abs(path.pieces[:, 0]).max(axis=0), 1), magnitudes)
    allowed = np.minimum(accuracy[1:].min() - np.log(sizes), accuracy[0])
    backward = Integrator(
        lambda t, z: adjoint(t, path(t), z[:size]),
        entries and backward_entries,
        np.append(accuracy[0], allowed),
        -longest_step,
        breaks,
        problem["nested"],
    )
    order = np.argsort(-elapsed)
    stops = np.append(np.where(elapsed > 0, times, start)[order], start)
    for i, weight in enumerate(weights[order] / scale):
        total[:size] += weight
        total = backward.at(stops[i], total, stops[i + 1 : i + 2])[0]
    return scale * total
