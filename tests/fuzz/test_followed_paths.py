"""Seeded programs with branches that cannot be merged and `try` blocks, against plain Python."""

import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.fuzz.programs import define

pytestmark = pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")

# In these, I and J are positions, C is a threshold, and BLOCK is more statements.
SIMPLE = [
    "y[I] += np.sin(y[J])",
    "y = np.tanh(y) + 0.3 * x",
    "s = np.cos(s) + y[I] * x[J]",
    "terms.append(y[I] * s)",
    "mode = 'a' if y[I] > C else 'b'",
    "s += y[I] ** 2 if mode == 'a' else y[J]",
    "table[int(np.argmax(y))] = np.sin(s)",
    "s += np.trace(np.linalg.cholesky(np.diag(y[:2] + 1 + C)))",
    "s += y[np.argmin(y) + J]",
    "s += safe_log(y[I] + 1 + C)",
    "assert y[I] > C - 1",
    "s += np.sum(y[: 1 + np.argmax(x)].squeeze()) * y[: 1 + np.argmax(x)].squeeze().ndim",
]
COMPOUND = [
    "if y[I] > C:\nBLOCK",
    "if s > C:\nBLOCK\nelse:\nBLOCK",
    "if y[I] > 1 + C:\n    raise ValueError('too large')",
    "if x[I] > 1 + C:\n    return s + len(terms)",
    "for _ in range(2):\nBLOCK",
    "for k in range(9):\n    s += 0.1 * y[k % 4]\n    if s > 1 + C:\n        mode += 'c'",
    "try:\nBLOCK\nexcept Exception:\nBLOCK",
    "try:\nBLOCK\nexcept ValueError:\nBLOCK\nelse:\nBLOCK\nfinally:\n    s *= 0.9",
    "with contextlib.suppress(IndexError, AssertionError):\nBLOCK",
    (
        "try:\n    with np.errstate(invalid='raise'):\n        s += 0.1 * x[J]\n"
        "        s += np.sqrt(y[I] + 1)\nexcept FloatingPointError:\nBLOCK"
    ),
]
PROGRAM = """\
def program(x):
    import contextlib
    def safe_log(v):
        try:
            return math.log(v)
        except ValueError:
            return v * v
    y, s, terms, table, mode = x.copy(), x[0] * x[1], [], {{}}, 'a'
{}
    return s + y @ y + sum(terms) + sum(k * v for k, v in table.items()) + len(mode) * x[2]
"""
FAILURES = (ValueError, IndexError, AssertionError)


def random_block(rng, depth, count):
    statements = []
    for _ in range(count):
        text = str(rng.choice(COMPOUND if depth and rng.random() < 0.7 else SIMPLE))
        for name in "IJ":
            text = text.replace(f"{name}]", f"{rng.integers(4)}]")
        threshold = f"{rng.normal(scale=0.4):.3f}"
        for before in ("> ", "+ "):
            text = text.replace(f"{before}C", f"{before}({threshold})")
        while "BLOCK" in text:
            text = text.replace("BLOCK", random_block(rng, depth - 1, rng.integers(1, 3)), 1)
        statements.append(text)
    return textwrap.indent("\n".join(statements), "    ")


def random_program(rng):
    return define(PROGRAM.format(random_block(rng, 2, 3)))


def slope(f, x, direction):
    return (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6


def check_calls(seed, wrap=lambda f: f, **options):
    rng = np.random.default_rng(seed)
    program = wrap(random_program(rng))
    compiled = gs.value_and_grad(program, **options)
    compiled.cache_clear()
    points = list(rng.normal(size=(4, 4)))
    for x in [*points, *reversed(points)]:
        try:
            expected = program(x)
        except FAILURES as error:
            # Something further on may fail too, and run before the op that failed here.
            is_from_a_check = type(error) in (ValueError, AssertionError)
            with pytest.raises(type(error) if is_from_a_check else FAILURES):
                compiled(x)
            continue
        value, gradient = compiled(x)
        direction = rng.normal(size=4)
        assert_allclose(value, expected, rtol=1e-9, atol=1e-9)
        assert_allclose(gradient @ direction, slope(program, x, direction), rtol=1e-4, atol=1e-6)
    assert compiled.cache_info().misses <= len(points)


def in_a_checkpoint(f):
    return lambda x: gs.checkpoint(f)(np.sin(x) + x) * x[0]


def in_a_branch(f):
    return lambda x: f(x) if x[3] > -0.5 else x @ x


def in_a_loop(f):
    def looped(x):
        total = 0.0
        for i in range(9):
            total += f(x + 0.01 * i) if i % 8 == 0 else x[0]
        return total

    return looped


@pytest.mark.seeds(quick=5, long=500)
def test_values_gradients_and_errors(seed):
    check_calls(seed)


@pytest.mark.native
@pytest.mark.seeds(quick=2, long=100)
def test_native_values_gradients_and_errors(seed):
    check_calls(seed, backend="native")


@pytest.mark.parametrize("wrap", [in_a_checkpoint, in_a_branch, in_a_loop])
@pytest.mark.seeds(quick=1, long=100)
def test_inside_other_control_flow(seed, wrap):
    check_calls(1000 + seed, wrap)


@pytest.mark.seeds(quick=2, long=100)
def test_other_transformations(seed):
    rng = np.random.default_rng(2000 + seed)
    program = random_program(rng)
    gradient, hessian = gs.grad(program), gs.hessian(program)
    scaled = gs.vmap(lambda scale, x: scale * program(x), in_axes=(0, None))
    for x, direction in rng.normal(size=(3, 2, 4)):
        try:
            expected = program(x)
        except FAILURES:
            continue
        _, tangent = gs.jvp(program, (x,), (direction,))
        assert_allclose(tangent, slope(program, x, direction), rtol=1e-4, atol=1e-6)
        assert_allclose(hessian(x) @ direction, slope(gradient, x, direction), rtol=1e-4, atol=1e-5)
        assert_allclose(scaled(direction, x), direction * expected, rtol=1e-9, atol=1e-9)
