"""Random programs that change outside state, called in turn, against the plain function."""

import copy
import random
import runpy
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

HEADER = """
import numpy as np

def make():
    class Model:
        made = 0

        def __init__(self):
            self.w, self.v, self.s, self.n = np.ones(3), np.full(3, 0.5), np.float64(0.3), 0

        @property
        def both(self):
            return self.w + self.v

    a, b, log, row = Model(), Model(), [np.float64(1.0)], [np.float64(0.2), np.float64(0.4)]
    table, cell = {"s": np.float64(0.1), "n": 0}, np.float64(0.7)

    def state():
        return [vars(a), vars(b), log, row, table, cell, Model.made]

    def load(saved):
        nonlocal cell
        a.__dict__, b.__dict__, log[:], row[:], items, cell, Model.made = saved
        table.update(items)

    def f(x):
        nonlocal cell
        y = np.sum(np.sin(x))
{body}
        return y + {scalar} * np.sum({vector} * x)

    return f, state, load
"""
SCALARS = ["a.s", "b.s", "cell", "table['s']", "row[0]", "row[1]", "y"]
VECTORS = ["a.w", "a.v", "b.w"]
COUNTERS = ["a.n", "b.n", "table['n']", "Model.made"]
DIRECTION = np.array([0.3, -0.2, 0.5])


def scalar(rng):
    return rng.choice([*SCALARS, *COUNTERS, "b.made", "log[-1]", "len(log)", "x[1]", "a.both[2]"])


def statement(rng, depth):
    """Inside a branch or loop, arrays are only computed, since a chosen one is stored as a copy."""
    kind = rng.randrange(9 if depth < 2 else 6)
    if kind < 2:
        return f"{rng.choice(SCALARS)} = np.sin(x[0] * {scalar(rng)} + {scalar(rng)})"
    if kind == 2:
        return f"{rng.choice(COUNTERS)} += 1"
    if kind == 3:
        return f"log.append(np.cos({scalar(rng)} + y))"
    if kind == 4 and depth == 0:
        return f"{rng.choice(VECTORS)} = {rng.choice([*VECTORS, 'x', 'x[::-1]'])}"
    if kind < 6:
        return f"{rng.choice(VECTORS)} = np.tanh({rng.choice(VECTORS)} * x + {scalar(rng)})"
    test = f"x[{rng.randrange(3)}] > 0"
    head = rng.choice([f"if {test}:", f"if {test}:", "for _ in range(2):", "for _ in range(9):"])
    if depth and "9" in head:
        head = "with np.errstate(over='ignore'):"
    return f"{head}\n{block(rng, depth + 1, 2)}"


def block(rng, depth, length):
    return textwrap.indent("\n".join(statement(rng, depth) for _ in range(length)), "    ")


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def sharing(state, x):
    arrays = [x, state[0]["w"], state[0]["v"], state[1]["w"]]
    return [np.shares_memory(one, other) for one in arrays for other in arrays]


SLOPES = {
    "grad": lambda f, x: gs.grad(f)(x) @ DIRECTION,
    "jvp": lambda f, x: gs.jvp(f, (x,), (DIRECTION,))[1],
    "vjp": lambda f, x: gs.vjp(f, x)[1](1.0)[0] @ DIRECTION,
    "checkpoint": lambda f, x: gs.grad(gs.checkpoint(f))(x) @ DIRECTION,
    "hessian": lambda f, x: DIRECTION @ gs.hessian(f)(x) @ DIRECTION,
}


@pytest.mark.seeds(quick=5, long=200)
def test_a_sequence_of_calls(seed, tmp_path):
    rng, name = random.Random(seed), list(SLOPES)[seed % len(SLOPES)]
    body = textwrap.indent(block(rng, 0, 6), "    ")
    source = HEADER.replace("{body}", body).replace("{scalar}", scalar(rng))
    source = source.replace("{vector}", rng.choice(VECTORS))
    (tmp_path / "program.py").write_text(source)
    make = runpy.run_path(str(tmp_path / "program.py"), run_name="program")["make"]
    (plain, plain_state, load), (traced, traced_state, _) = make(), make()
    for _ in range(4):
        x = np.array([rng.choice([-1, 1]) * rng.uniform(0.2, 1) for _ in range(3)])
        before, h, values = copy.deepcopy(plain_state()), 1e-4, []
        kept = [copy.copy(part) for part in plain_state()]
        for step in (-h, 0, h):
            load(copy.deepcopy(before))
            values.append(plain(x + step * DIRECTION))
        load(kept)
        plain(x)
        slope, curvature = (values[2] - values[0]) / (2 * h), np.diff(values, 2)[0] / h**2
        expected = curvature if name == "hessian" else slope
        assert_allclose(SLOPES[name](traced, x), expected, rtol=2e-3, atol=1e-4, err_msg=source)
        assert_same(traced_state(), plain_state())
        if "    if " not in body:
            assert sharing(traced_state(), x) == sharing(plain_state(), x), source
