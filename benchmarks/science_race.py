"""Two ODE workloads in each tool's own terms. `benchmarks.science` runs each form in a process.

A first call covers building, compiling and running, after the tool has compiled something trivial.
"""

import functools
import pickle
import sys
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.science_workloads import WORKLOADS, arguments


class Model(NamedTuple):
    """A workload for a peer. `rates(y, k)` gives a list, where `k` is `p` or its exponential."""

    rates: object
    is_logarithmic: bool
    start: list
    weights: list
    rtol: float
    atol: float


def _predation(y, k):
    return [k[0] * y[0] - k[1] * y[0] * y[1], k[2] * y[0] * y[1] - k[3] * y[1]]


def _kinetics(y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [back - slow, slow - fast - back, fast]


MODELS = {
    "lotka_volterra": Model(_predation, False, [1.0, 1.0], [1.0, 1.0], 1e-10, 1e-10),
    "robertson": Model(_kinetics, True, [1.0, 0.0, 0.0], [1.0, 1e4, 1.0], 1e-8, 1e-12),
}


def with_gradsmith(name):
    import gradsmith as gs

    gs.grad(lambda x: np.sum(np.sin(x)), backend="native")(np.ones(3))
    return gs.value_and_grad(WORKLOADS[name][0], backend="native")


def with_diffrax(name, solver, forward):
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    jax.jit(jax.grad(lambda x: jnp.sum(jnp.sin(x))))(np.ones(3))
    model = MODELS[name]

    def loss(p, times, observed):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: jnp.stack(model.rates(y, k))),
            getattr(diffrax, solver)(),
            0.0,
            times[-1],
            None,
            jnp.array(model.start),
            jnp.exp(p) if model.is_logarithmic else p,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=model.rtol, atol=model.atol),
            adjoint=diffrax.ForwardMode() if forward else diffrax.RecursiveCheckpointAdjoint(),
        )
        value = jnp.sum((solution.ys * jnp.array(model.weights) - observed.T) ** 2)
        return value, value

    compiled = jax.jit((jax.jacfwd if forward else jax.grad)(loss, has_aux=True))
    return lambda *args: tuple(map(np.asarray, compiled(*args)))[::-1]


def with_casadi(name, forward, method):
    import casadi

    model, ((x, times, observed), _) = MODELS[name], arguments(name)

    @functools.cache
    def built():
        y, k = casadi.SX.sym("y", len(model.start)), casadi.SX.sym("k", len(x))
        problem = {"x": y, "p": k, "ode": casadi.vertcat(*model.rates(y, k))}
        options = {"reltol": model.rtol, "abstol": model.atol, "linear_multistep_method": method}
        solve = casadi.integrator("solve", "cvodes", problem, 0.0, times, options)
        p = casadi.MX.sym("p", len(x))
        states = solve(x0=model.start, p=casadi.exp(p) if model.is_logarithmic else p)["xf"]
        value = casadi.sumsqr(casadi.diag(casadi.DM(model.weights)) @ states - observed)
        if forward:
            gradient = casadi.jtimes(value, p, casadi.DM.eye(len(x)))
        else:
            gradient = casadi.gradient(value, p)
        return casadi.Function("loss", [p], [value, gradient])

    def call(p, *_):
        value, gradient = built()(p)
        return float(value), gradient.full().ravel()

    return call


def _forms(solvers, method):
    forms = {"gradsmith, native": with_gradsmith}
    for solver, forward in solvers:
        label = f"diffrax, {solver}, {'forward mode' if forward else 'default adjoint'}"
        forms[label] = functools.partial(with_diffrax, solver=solver, forward=forward)
    for forward in (True, False):
        label = f"CasADi, CVODES {method}, {'forward mode' if forward else 'adjoint'}"
        forms[label] = functools.partial(with_casadi, forward=forward, method=method.lower())
    return forms


FORMS = {
    "lotka_volterra": _forms([("Tsit5", False), ("Tsit5", True), ("Dopri8", True)], "Adams"),
    "robertson": _forms([("Kvaerno5", False), ("Kvaerno5", True)], "BDF"),
}


def timed(function, *args):
    """Seconds for the first call and for the quickest of later ones, and the result."""
    start = time.perf_counter()
    result = function(*args)
    first = time.perf_counter() - start
    timer = timeit.Timer(lambda: function(*args))
    once = timer.timeit(1)
    number, repeats = max(int(0.01 / once), 1), min(int(0.5 / once), 15)
    return first, min([once * number, *timer.repeat(repeats, number)]) / number, result


if __name__ == "__main__":
    name, form, file = sys.argv[1:]
    figures = timed(FORMS[name][form](name), *arguments(name)[0])
    Path(file).write_bytes(pickle.dumps(figures))
