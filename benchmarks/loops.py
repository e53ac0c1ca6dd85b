"""The two loop workloads without writes or `if`, for the tools that need them so.

`np` is replaced by the tool's namespace, which adds three functions to NumPy's:
`fold(step, carry, constants, xs=None, length=None)` runs `carry = step(carry, x, *constants)`,
`add_interior(u, v)` adds `v` to `u[1:-1, 1:-1]`, and `branch(test, then, otherwise)` picks
`then()` or `otherwise`.
"""

import numpy as np


def heat_step(carry, _):
    (u,) = carry
    laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1]
    return (np.add_interior(u, 0.2 * laplacian),)


def heat(u0, target, steps):
    (u,) = np.fold(heat_step, (u0,), (), length=steps)
    return np.sum((u - target) ** 2)


def predator_prey_step(carry, seen, birth, predation, feeding, death, crowding):
    prey, predators, loss = carry
    free = birth * prey - predation * prey * predators
    growth = np.branch(prey > 2.0, lambda: free - crowding * (prey - 2.0) ** 2, free)
    predators = predators + 0.01 * (feeding * prey * predators - death * predators)
    prey = prey + 0.01 * growth
    return prey, predators, loss + (prey - seen) ** 2


def predator_prey(p, observed):
    start = np.asarray(1.0), np.asarray(0.5), np.asarray(0.0)
    return np.fold(predator_prey_step, start, [p[i] for i in range(5)], xs=observed)[2]
