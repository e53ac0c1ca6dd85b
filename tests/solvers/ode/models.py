"""Objectives of a vector of parameters, by the kind of call that they make, and their check."""

import dataclasses
import functools

import numpy as np
import scipy.integrate
from scipy.integrate import odeint, solve_ivp

import gradsmith as gs

TIGHT = {"rtol": 1e-10, "atol": 1e-12}
TIMES = np.linspace(0, 2, 6)
MODELS = {}


def model(*point):
    def register(objective):
        MODELS[objective.__name__] = objective, np.array(point, float)
        return objective

    return register


def differences(function, x, h=1e-3):
    """Central differences of fourth order, with the axis of `x` last."""
    slopes = []
    for step in h * np.eye(len(x)):
        near, far = (function(x + k * step) - function(x - k * step) for k in (1, 2))
        slopes.append((8 * near - far) / (12 * h))
    return np.stack(slopes, axis=-1)


def assert_close(found, expected, tolerance=2e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.max(np.abs(expected)))


def check(name, backend, order=1):
    objective, x = MODELS[name]
    direction = np.cos(1.0 + np.arange(len(x)))
    both = gs.value_and_grad(objective, backend=backend)
    value, gradient = both(x)
    assert_close(value, objective(x), 1e-7)
    along = lambda f: differences(lambda s: f(x + s * direction), np.zeros(1))[..., 0]
    assert_close(gradient @ direction, along(objective))
    if order == 2:
        assert_close(
            gs.hessian(objective, backend=backend)(x) @ direction, along(lambda x: both(x)[1])
        )


def pendulum(t, y, stiffness, damping):
    return [y[1], -stiffness * np.sin(y[0]) - damping * y[1] + 0.3 * np.cos(t)]


def by_method(method, p):
    options = {"rtol": 1e-9, "atol": 1e-11}
    solution = solve_ivp(pendulum, (0, 1), p[2:], method, TIMES / 2, args=(p[0], p[1]), **options)
    return np.sum(solution.y**3)


for method in ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA", scipy.integrate.DOP853]:
    name = f"method_{method if isinstance(method, str) else 'class'}"
    MODELS[name] = functools.partial(by_method, method), np.array([2.0, 0.3, 0.7, -0.2])


@model(2.0, 0.3, 0.2, 1.7)
def moving_times(p):
    times = np.linspace(p[2], p[3], 4) + np.array([0, 0.1, -0.1, 0]) * p[0]
    span = times[0], times[-1]
    return np.sum(
        solve_ivp(pendulum, span, [1, 0], t_eval=times, args=(p[0], p[1]), **TIGHT).y ** 2
    )


@model(2.0, 0.3, 1.5, -0.4)
def backwards_without_t_eval(p):
    solution = solve_ivp(pendulum, p[2:], [1.0, p[1]], args=p[:2], first_step=0.01, **TIGHT)
    return solution.y[0, -1] * solution.t[-1] + solution.y[1, 0] * solution.t[0]


@dataclasses.dataclass
class Epidemic:
    infection: float
    recovery: float

    def __call__(self, t, y):
        new = self.infection * y[0] * y[1]
        return np.array([-new, new - self.recovery * y[1]])

    def jacobian(self, t, y):
        a, b = self.infection * y[1], self.infection * y[0]
        return [[-a, -b], [a, b - self.recovery]]


@model(3.0, 0.5, 0.05)
def callable_object_and_options(p):
    epidemic = Epidemic(p[0], p[1])
    options = {"jac": epidemic.jacobian, "vectorized": True, "max_step": 0.1 * p[1]}
    options |= {"rtol": 1e-9, "atol": [1e-10, 1e-12], "t_eval": TIMES}
    return np.sum(solve_ivp(epidemic, [0, 2], [1 - p[2], p[2]], method="Radau", **options).y[1])


@model(2.0, 0.3, 0.8, 1.9)
def dense_output(p):
    solution = solve_ivp(pendulum, (0, 2), [1, 0], dense_output=True, args=p[:2], **TIGHT).sol
    return solution(p[2])[0] + np.sum(solution(np.array([p[3], 0.0, 2.0, 0.4])) ** 2)


@model(9.0, 0.1, 0.3)
def several_events(p):
    def passes(t, y, *_):
        return y[0] - p[2]

    def turns(t, y, *_):
        return y[1] + 0.01 * t

    turns.terminal, turns.direction = 2, 1
    options = {"events": [passes, turns], "args": p[:2], "method": "DOP853", **TIGHT}
    solution = solve_ivp(pendulum, (0, 30), [1.0, -0.1], **options)
    passing = np.sum(solution.t_events[0] * solution.y_events[0][:, 1])
    return passing + solution.t[-1] + solution.y[0, -1] ** 2 + solution.t_events[1][0]


def reaches_ground(t, y):
    return y[0]


reaches_ground.terminal, reaches_ground.direction = True, -1


@model(9.8, 0.7, 2.0)
def bouncing(p):
    t, y = 0.0, np.array([p[2], 0.0])
    for _ in range(3):
        flight = solve_ivp(lambda t, y: [y[1], -p[0]], (t, 50), y, events=reaches_ground, **TIGHT)
        t, y = flight.t_events[0][0], np.array([1e-9, -p[1] * flight.y_events[0][0][1]])
    return t + y[1]


@model(1.0, 0.6)
def t_eval_cut_by_an_event(p):
    fall = lambda t, y: [y[1], -p[0]]
    solution = solve_ivp(fall, (0, 2), [p[1], 0], "LSODA", TIMES, True, reaches_ground, **TIGHT)
    return np.sum(solution.y * solution.t) + len(solution.t) * solution.sol(0.5)[0] ** 2


@model(1.3, 0.4, 0.2)
def complex_state(p):
    hamiltonian = np.array([[p[0], p[1] + 0.2j], [p[1] - 0.2j, -p[0]]])
    rates = lambda t, y: -1j * (hamiltonian @ y) * (1 + 0.1 * np.abs(y[0]) ** 2)
    start = np.array([1, 1j * p[2]])
    return np.sum(np.real(solve_ivp(rates, (0, 2), start, t_eval=TIMES, **TIGHT).y ** 2 * (1 + 2j)))


@model(2.0, 0.3, 0.9)
def odeint_with_options(p):
    jacobian = lambda t, y, k, c: [[0, 1], [-k * np.cos(y[0]), -c]]
    options = {"tfirst": True, "Dfun": jacobian, "hmax": 0.2, "mxstep": 2000, "tcrit": [0.8, 3.0]}
    times = np.array([0.0, 0.0, 0.8, 0.8, p[2], 2.0])
    values, info = odeint(
        pendulum, [1, p[1]], times, (p[0], p[1]), full_output=1, **options, **TIGHT
    )
    return np.sum(values**2) if info["message"] == "Integration successful." else 0.0


@model(0.7, 1.2)
def odeint_scalar_backwards(p):
    return np.sum(odeint(lambda y, t: -p[0] * y[0] ** 2 * t, p[1], [1.0, 0.5, -1.0], **TIGHT))


def heat(p, method):
    """On a ring, so that the band must be found by reordering; with a parameter for each cell."""

    def rates(t, u):
        return 50 * p[0] * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) - np.repeat(p, 8) * u**2

    start = 1 + np.sin(np.arange(40) * 2 * np.pi / 40) * p[1]
    if method == "odeint":
        return np.sum(odeint(rates, start, TIMES / 4, tfirst=True, **TIGHT) ** 2)
    options = {"rtol": 1e-9, "atol": 1e-11}
    return np.sum(solve_ivp(rates, (0, 0.5), start, method, TIMES / 4, **options).y ** 2)


for method in ["odeint", "LSODA", "BDF", "RK45"]:
    MODELS[f"heat_by_{method}"] = functools.partial(heat, method=method), np.linspace(1, 0.4, 5)


@model(0.5, 0.3, 0.4)
def adjoint_with_moving_times(p):
    weights = np.cos(np.arange(400).reshape(20, 20) * 1.7) * p[0] ** np.linspace(1, 2, 20)
    rates = lambda t, y: np.tanh(weights @ y + t)
    times = np.array([0.6, 1.0 + p[2]])
    start = np.linspace(-1, p[2], 20)
    return np.sum(np.sin(solve_ivp(rates, (p[1], 2), start, t_eval=times, **TIGHT).y))


@model(0.0, 0.0)
def at_rest_to_second_order(p):
    rates = lambda t, y: [y[1], (p[0] + p[0] * p[1]) * np.cos(9 * t) - 25 * y[0]]
    return 1 + solve_ivp(rates, (0, 2), [0.0, 0.0], rtol=1e-10, atol=1e-15).y[0, -1]


@model(0.8, 1.5)
def infusion_of_fixed_length(p):
    def rates(t, y):
        if t < 0.7:
            return p[1] - p[0] * y
        return -p[0] * y

    return np.sum(solve_ivp(rates, (0, 2), [0.0], t_eval=TIMES, **TIGHT).y ** 2)


@model(3.0, 0.9, 1.37)
def lockdown_at_fitted_times(p):
    def rates(y, t):
        if t < p[1]:
            infection = p[0]
        elif t < p[2]:
            infection = 0.2 * p[0]
        else:
            infection = 0.7 * p[0]
        return Epidemic(infection, 0.5)(t, y)

    return np.sum(odeint(rates, [0.95, 0.05], TIMES, rtol=1e-11, atol=1e-13) ** 2)


@model(4.0, 0.3, 1.0)
def dry_friction(p):
    rates = lambda t, y: [y[1], -p[0] * y[0] - p[1] * np.sign(y[1])]
    return np.sum(
        solve_ivp(rates, (0, 2), [p[2], 0.0], t_eval=TIMES, rtol=1e-12, atol=1e-13).y ** 2
    )


@model(0.71, 0.3, 1.0)
def pulses_of_fitted_period(p):
    rates = lambda y, t: np.where(t % p[0] < p[1], 2.0, 0.0) - p[2] * y
    return np.sum(odeint(rates, [0.1], TIMES, hmax=0.1, rtol=1e-12, atol=1e-13, mxstep=5000) ** 2)


@model(0.5, 1.1, 1.5)
def doses_in_a_loop_and_a_table(p):
    def rates(y, t):
        total = -np.array([1.0, 2.0, 0.5])[np.searchsorted(p[:2] + 0.03, t)] * y[0]
        for start in p:
            if t > start:
                total += 1.0
        return total

    return np.sum(odeint(rates, 1.0, TIMES, rtol=1e-12, atol=1e-13, mxstep=5000) ** 2)


@model(4.0, 0.2, 30.0)
def kinks(p):
    def rates(t, y):
        wall = p[2] * np.maximum(-p[1] - y[0], 0)
        drag = y[1] ** 2 if y[1] > 0 else 0.0
        return [y[1], wall - p[0] * y[0] - drag]

    return np.sum(solve_ivp(rates, (0, 2), [1.0, 0.0], t_eval=TIMES, rtol=1e-12, atol=1e-13).y ** 2)


@model(1.0, 0.9, 0.4)
def event_after_a_jump(p):
    rates = lambda t, y: [y[1], -p[0] - (2 * p[0] if y[0] < p[2] else 0)]
    options = {"events": reaches_ground, "rtol": 1e-12, "atol": 1e-13}
    return solve_ivp(rates, (0, 9), [p[1], 0.0], **options).t[-1]


@model(0.9, 0.5)
def driven_by_another_solution(p):
    drive = solve_ivp(lambda t, y: -p[0] * y, (0, 0.3), [1.0], dense_output=True, **TIGHT).sol
    return solve_ivp(lambda t, y: drive(t) - p[1] * y, (0, 0.3), [0.0], **TIGHT).y[0, -1]


@model(0.9, 0.5, 1.4)
def subjects_in_a_loop(p):
    total = 0.0
    for i in range(len(p)):

        def rates(t, y, rate):
            assert y[0] > 0
            return -rate * y * np.interp(t, TIMES, 1 + TIMES**2)

        options = {"args": (p[i],), "t_eval": [1], "rtol": 1e-13, "atol": 1e-14}
        total += solve_ivp(rates, (0, 1), [1.0 + i], **options).y[0, 0]
    return total


@model(2.0, 0.3)
def clipped_and_interpolated(p):
    def rates(y, t):
        spring = np.interp(y[0], [-1, -0.2, 0.5, 1.5], [-1, -0.1, 0.2, 2]) + np.abs(y[0] - p[1])
        return [y[1], -p[0] * spring - np.clip(y[1], -p[1], p[1])]

    return np.sum(odeint(rates, [1.0, 0.0], TIMES, rtol=1e-12, atol=1e-13, mxstep=5000) ** 2)
