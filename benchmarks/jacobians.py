"""Time a large sparse Hessian beside its gradient, and a SymPy model's Jacobian beside SymPy.

    python -m benchmarks.jacobians [-c hessian pendulum]

Each result is checked before it is timed. Calls are timed in turn, and the best round counts.
"""

from __future__ import annotations

import argparse
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import sympy
from sympy.physics import mechanics
from sympy.physics.mechanics.models import n_link_pendulum_on_cart

import gradsmith as gs

ROUNDS = 50


def best_seconds(*calls: Callable[[], Any]) -> list[float]:
    rounds = [[timeit.timeit(call, number=3) / 3 for call in calls] for _ in range(ROUNDS)]
    return np.min(rounds, axis=0).tolist()


def first_call(build: Callable[[], Any], *args: Any) -> tuple[Any, Any, float]:
    """The function that `build` gives, its first result, and the seconds that both took."""
    start = time.perf_counter()
    function = build()
    return function, function(*args), time.perf_counter() - start


def rosenbrock(x: Any) -> Any:
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def hessian(backend: str) -> None:
    x, v = np.random.default_rng(0).normal(size=(2, 100_000))
    gradient, slope, _ = first_call(lambda: gs.grad(rosenbrock, backend=backend), x)
    second, matrix, built = first_call(
        lambda: gs.hessian(rosenbrock, sparse=True, backend=backend), x
    )
    np.testing.assert_allclose(slope, scipy.optimize.rosen_der(x), atol=1e-8)
    np.testing.assert_allclose(matrix @ v, scipy.optimize.rosen_hess_prod(x, v), atol=1e-8)
    once, twice = best_seconds(lambda: gradient(x), lambda: second(x))
    print(f"Rosenbrock, n = {len(x):,}: gradient {once * 1e3:.2f} ms, sparse Hessian", end=" ")
    print(f"{twice * 1e3:.2f} ms ({twice / once:.1f} gradients), its first call {built:.2f} s")


def pendulum(backend: str) -> None:
    model = n_link_pendulum_on_cart(10)
    forcing, state = model.forcing_full, [*model.q, *model.u]
    others = [*mechanics.find_dynamicsymbols(forcing, state)]
    others += sorted(forcing.free_symbols - {mechanics.dynamicsymbols._t}, key=str)
    random = np.random.default_rng(0)
    values = random.uniform(size=len(state)), random.uniform(size=len(others))
    ours, found, our_build = first_call(
        lambda: gs.jacobian(gs.lambdify([state, others], forcing), backend=backend), *values
    )
    theirs, expected, their_build = first_call(
        lambda: sympy.lambdify([state, others], forcing.jacobian(state), cse=True), *values
    )
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-12)
    our_call, their_call = best_seconds(lambda: ours(*values), lambda: theirs(*values))
    print(f"10-link pendulum, building: {our_build:.2f} s, SymPy {their_build:.2f} s", end=" ")
    print(f"({their_build / our_build:.1f} times as fast)")
    print(
        f"10-link pendulum, a call: {our_call * 1e6:.0f} µs, SymPy {their_call * 1e6:.0f} µs",
        end=" ",
    )
    print(f"({their_call / our_call:.1f} times as fast)")


def main() -> None:
    # The pendulum goes first, so that its building time includes starting the engine.
    cases = {"pendulum": pendulum, "hessian": hessian}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-c", "--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--backend", default="numpy", choices=["numpy", "native"])
    options = parser.parse_args()
    for name in options.cases:
        cases[name](options.backend)


if __name__ == "__main__":
    main()
