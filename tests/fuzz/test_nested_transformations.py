"""Random stacks of transformations over random programs, against finite differences.

Each layer turns a scalar function of `(x, M)` into another, once with gradsmith and once with
differences of the plain program. Those run on mpmath's numbers, with a step so small that it
crosses no branch's threshold and leaves no error at any order.
"""

from types import SimpleNamespace

import mpmath
import numpy as np
import pytest

import gradsmith as gs
from tests.fuzz.programs import check_a_program, define, random_arguments

# Every seed makes new closures of the same few layers.
pytestmark = pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")

DIGITS, STEP = 120, mpmath.mpf(2) ** -80
HIGHEST_ORDER = 3

precise = np.frompyfunc(mpmath.mpf, 1, 1)
sin, cos, tanh = (np.frompyfunc(f, 1, 1) for f in (mpmath.sin, mpmath.cos, mpmath.tanh))
PRECISE_NUMPY = SimpleNamespace(
    sin=sin, cos=cos, tanh=tanh, sum=np.sum, array=np.array, add=np.add, copyto=np.copyto
)


def slope(f, x, M, dx=0, dM=0):
    return (f(x + dx * STEP, M + dM * STEP) - f(x, M)) / STEP


def grad(f, plain, rng):
    dx, dM = random_arguments(rng)

    def layer(x, M):
        value, (grad_x, grad_M) = gs.value_and_grad(f, (0, 1))(x, M)
        return value + grad_x @ (dx * x) + np.sum(grad_M * dM)

    return layer, lambda x, M: plain(x, M) + slope(plain, x, M, dx * x, dM)


def jvp(f, plain, rng):
    dx, dM = random_arguments(rng)

    def layer(x, M):
        value, tangent = gs.jvp(f, (x, M), (dx, dM * M))
        return value * tangent

    return layer, lambda x, M: plain(x, M) * slope(plain, x, M, dx, dM * M)


def vjp(f, plain, rng):
    weights, dM = random_arguments(rng)

    def layer(x, M):
        _, pullback = gs.vjp(lambda M: f(x, M) * x, M)
        return np.sum(pullback(weights * x)[0] * dM)

    return layer, lambda x, M: slope(plain, x, M, dM=dM) * np.sum(x * weights * x)


def jacobian(f, plain, rng):
    """Fewer outputs than inputs, or more, so that both modes are taken."""
    outputs = rng.choice([2, 12])
    weights, dx = rng.normal(size=outputs), rng.normal(size=6)

    def layer(x, M):
        return weights @ gs.jacobian(lambda x: f(x, M) * M.ravel()[:outputs])(x) @ dx

    return layer, lambda x, M: slope(plain, x, M, dx) * np.sum(weights * M.ravel()[:outputs])


def second_slope(plain, u, v):
    return lambda x, M: slope(lambda x, M: slope(plain, x, M, u), x, M, v)


def hessian(f, plain, rng):
    u, v = rng.normal(size=(2, 6))
    return lambda x, M: u @ gs.hessian(f)(x, M) @ v, second_slope(plain, u, v)


def hvp(f, plain, rng):
    u, v = rng.normal(size=(2, 6))
    return lambda x, M: u @ gs.hvp(f)(x, v, M), second_slope(plain, u, v)


def vmap(f, plain, rng):
    """The examples are far enough apart to take different branches."""
    shifts, weights = rng.normal(size=(3, 6)), rng.normal(size=3)
    scales = rng.normal(size=(3, 1, 1))
    x_axis, M_axis = [(0, 0), (0, None), (None, 0)][rng.integers(3)]

    def batches(x, M):
        return x if x_axis is None else x + shifts, M if M_axis is None else M * scales

    def one_by_one(x, M):
        xs, Ms = batches(x, M)
        examples = zip(np.broadcast_to(xs, (3, 6)), np.broadcast_to(Ms, (3, 3, 4)), strict=True)
        return sum(plain(*example) * w for example, w in zip(examples, weights, strict=True))

    return lambda x, M: weights @ gs.vmap(f, (x_axis, M_axis))(*batches(x, M)), one_by_one


def checkpoint(f, plain, rng):
    return lambda x, M: gs.checkpoint(f)(x, M) * x[1], lambda x, M: plain(x, M) * x[1]


def jit(f, plain, rng):
    return gs.jit(f), plain


ORDERS = {grad: 1, jvp: 1, vjp: 1, jacobian: 1, hessian: 2, hvp: 2, vmap: 0, checkpoint: 0, jit: 0}


def random_stack(rng):
    """Two to four layers, innermost first."""
    while True:
        layers = rng.choice([*ORDERS, grad, vmap], rng.integers(2, 5)).tolist()
        if 0 < sum(map(ORDERS.get, layers)) <= HIGHEST_ORDER:
            return layers


def check_stack(seed, backend):
    rng = np.random.default_rng(seed)
    layers = random_stack(rng)
    print(*[layer.__name__ for layer in reversed(layers)], sep=" of ")
    # Each order makes the graph several times larger.
    lines = 14 - 2 * sum(map(ORDERS.get, layers))
    check_a_program(lambda source: compare_stack(source, layers, rng, backend), rng, lines, most=2)


def compare_stack(source, layers, rng, backend):
    f, plain = define(source), define(source, PRECISE_NUMPY, mpmath)
    for layer in layers:
        f, plain = layer(f, plain, rng)
    compiled = gs.jit(f, backend=backend)
    for _ in range(2):
        x, M = random_arguments(rng)
        with mpmath.workdps(DIGITS):
            expected = float(plain(precise(x), precise(M)))
        np.testing.assert_allclose(compiled(x, M), expected, rtol=1e-8, atol=1e-9)


@pytest.mark.seeds(quick=6, long=500)
def test_nested_transformations(seed):
    check_stack(seed, "numpy")


def test_a_tape_that_a_loop_reads_under_two_run_time_lengths():
    check_stack(300, "numpy")


@pytest.mark.native
@pytest.mark.seeds(quick=1, long=50)
def test_native_nested_transformations(seed):
    check_stack(seed, "native")
