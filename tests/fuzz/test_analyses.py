"""The analyses on random formulas with zeros in their data, and on each model of theirs."""

import numpy as np
import pytest

import gradsmith as gs
from tests.fuzz.programs import define
from tests.rewrite.stabilise import models
from tests.rewrite.stabilise.reference import BACKENDS, check

# Each keeps its value positive or 0, so that any may be an operand of any other.
LEAVES = ["p", "p[0] * t", "t / p[1]", "np.exp(p)", "np.exp(-p[2] * t)", "np.exp(p[0] - t)"]
LEAVES += ["np.exp(p * p[1])", "(t + p[0])", "np.cosh(p)", "2**p", "np.expm1(p)"]
FORMULAS = [
    *("{a} + {b}", "{a} * {b}", "{a} / {b}", "{a} / ({c} + {b})", "{c} * {a}", "{a} + {c}"),
    *("np.sqrt({a})", "{a} ** 2", "{a} ** p[1]", "({c} + {a}) ** -{c}", "1 / (1 + {a})"),
    *("np.log(1 + {a})", "np.log({a} + {b}) ** 2", "np.exp(-{a})", "np.tanh({a})"),
    *("{a} / np.sum({b})", "np.cumsum({a})", "np.abs(W) @ {a}", "{a}[::-1]", "{a} @ {b} + t"),
    *("np.where(t > 0.5, {a}, {b})", "np.prod({a}) * p", "{a} * np.linalg.norm({b})"),
    *("np.abs({a} - 9)", "np.concatenate([{a}[:1], {b}[1:]])", "np.exp(p) - {a} / (9 + {a}) / 2"),
]
STATEMENTS = [
    *["{new} = {value}"] * 4,
    "{new} = 0 * t\n    for i in range({n}):\n        {new} = {new} + ({value}) / (i + 1)",
    "{new} = {a}\n    for i in range({n}):\n        {new} = {new} * np.exp(-p / 40) + {value}",
    "{new} = {a}\n    if p[0] > 1:\n        {new} = {value}",
]


def random_formula(rng):
    names, lines = [], ["def program(p, t):"]

    def operand():
        return f"({rng.choice(names[-2:] if names and rng.random() < 0.65 else LEAVES)})"

    for line in range(rng.integers(3, 7)):
        parts = {"a": operand(), "b": operand(), "c": rng.choice([0.5, 1, 2, 3])}
        value = rng.choice(FORMULAS).format(**parts).replace("W", "np.outer(t, p)")
        count = rng.choice([3, 3, 40])
        statement = rng.choice(STATEMENTS).format(new=f"v{line}", value=value, a=operand(), n=count)
        lines.append(f"    {statement}")
        names.append(f"v{line}")
    last = rng.choice(["np.log({})", "1 / {}", "{}", "np.exp(-{})"]).format(names[-1])
    source = "\n".join([*lines, f"    return np.sum({last})", ""])
    print(source)
    return define(source)


@pytest.mark.seeds(quick=6, long=1000)
@np.errstate(all="ignore")
def test_values_stay_and_finite_gradients_are_right(seed):
    rng = np.random.default_rng(seed)
    program = random_formula(rng)
    compiled = gs.value_and_grad(program, recheck="never")
    for t in ([0.3, 1.2, 0.7], [0.0, 1.2, 0.7]):
        p, t, direction = rng.uniform(0.6, 1.4, 3), np.array(t), rng.normal(size=3)
        expected, (value, gradient) = program(p, t), compiled(p, t)
        if not abs(expected) < 1e30:
            continue
        np.testing.assert_allclose(value, expected, rtol=1e-9, atol=1e-12)
        differences = [
            (program(p + h * direction, t) - program(p - h * direction, t)) / (2 * h)
            for h in (1e-5, 1e-7)
        ]
        slope, noise = gradient @ direction, 1e-7 * (1 + abs(expected))
        assert np.isclose(differences, slope, rtol=1e-5, atol=noise).any(), (t, slope, differences)


@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.seeds(quick=3, long=len(models.ALL))
def test_models(seed, backend):
    name = list(models.ALL)[-1 - seed % len(models.ALL)]
    print(name)
    check(*models.ALL[name], backend=backend)
