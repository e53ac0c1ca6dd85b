"""Random loops that append, full of aliases, lazy terms and mixed types, against plain Python."""

import importlib.util
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs

# In each group the first choices let the loop stay a loop, and the second are the hazards.
STARTS = ["[y]", "[y.copy()]", "[2 * y, y]"], ["[buffer]", "[y, y]", "[y.astype(np.float32)]"]
HEADS = ["for i in range(36):"], ["while y[0] < 1.3:", "for i in range(2 + int(4 * p[0])):"]
STEPS = (
    ["y = y + 0.1 * p", "y = y + 0.1 * p + 0.1 * np.tanh(out[-1])", "y = y + p / (5 + len(out))"],
    ["y += 0.1 * p", "y[0] += 0.1; y = y + 0.01 * p", "y, other = other + 0.2 * p, y"],
)
APPENDS = (
    ["out.append(y)", "out.append(y.copy())", "out.append(y); out.append(y * p)"],
    [
        "out.append(y); out.append(y)",
        "out.append(y[::-1])",
        "out.append(buffer)",
        "buffer[:] = y; out.append(buffer)",
        "out.append(out[-1])",
        "z = y * 2; out.append(z); z[1] = 0.5",
        "out.append(y * 1); out[-1][1] *= 0.5",
        "out.append(y); other[1] += 0.01",
        "out.append(y if y[1] > 0.6 else buffer)",
        "out.append(y.astype(np.float32)); out.append(y)",
        "out.append(y * len(alias[0]))",
        "out.append(y * count())",
        "out.append(y); late.append(lambda: y)",
        "out.append(y); late.append((y * k for k in (1, 2)).__next__)",
        "if y[1] > 0.6: out.append(y)",
        "for k in range(2): out.append(y * (k + 1))",
        "out.append(y); numbers.append(s); s = s + y[0]",
        "out.append(y); numbers.append(1); numbers.append(y[1])",
    ],
)
AFTER = (
    ["pass", "out.append(y)"],
    [
        "y[1] = 2.0",
        "first[1] = 3.0",
        "buffer *= 2",
        "out[-1][0] = 0.25",
        "out[1] *= 2",
        "for item in out: item[1] *= 0.9",
        "out.reverse()",
        "out = out[1:] + out[:1]",
    ],
)
USES = (
    ["np.array(out)", "np.stack(out, axis=1)", "sum(out)", "out[-1] * out[1] * len(out)"],
    ["np.concatenate(out[::2])", "sum(x * x for x in out)", "np.array(alias[0])"],
)
TEMPLATE = """
import numpy as np

def f(p):
    y = first = p * 0.5
    buffer, other, s, numbers, late = p * 0.25, p * 0.75, 0, [], []
    out = {start}
    {aliases}
    {head}
        {one}
        {two}
    {after}
    result = {use}
    total = np.sum(np.sin(result).ravel() * np.cos(np.arange(result.size)))
    extra = np.sum(late[0]()) if late else 0.0
    return total + extra + sum(numbers) + y[1] * first[1] * buffer[0] * other[1]
"""


def program(seed, folder):
    rng = random.Random(seed)

    def pick(group, risk):
        return rng.choice(group[rng.random() < risk])

    one, two = rng.sample([pick(STEPS, 0.25), pick(APPENDS, 0.6)], 2)
    parts = {"start": pick(STARTS, 0.2), "head": pick(HEADS, 0.5), "one": one, "two": two}
    parts |= {"after": pick(AFTER, 0.4), "use": pick(USES, 0.3)}
    is_shared = any(name in text for name in ("alias", "count") for text in parts.values())
    aliases = "alias, count = (out,), lambda: len(out)" if is_shared else "pass"
    path = folder / f"appending_{seed}.py"
    path.write_text(TEMPLATE.format(aliases=aliases, **parts))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.f, path.read_text()


POINTS = [np.array([1.1, 0.7]), np.array([1.63, 0.9])]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_loop_gives_pythons_value(seed, tmp_path):
    f, source = program(seed, tmp_path)
    compiled = gs.jit(f, optimize="none")
    for p in POINTS:
        try:
            value = compiled(p)
        except gs.TraceError as refusal:  # as ever, after a write to what a branch may have chosen
            assert "else buffer" in source and "share memory" in str(refusal), source
        else:
            assert_allclose(value, f(p), rtol=1e-9, err_msg=source)


def differences(f, p):
    return np.array([f(p + h) - f(p - h) for h in 1e-6 * np.eye(2)]) / 2e-6


def counted(p):
    states = [p]
    for _ in range(40):
        states.append(np.sin(states[-1] * p[::-1]) + 0.3)
    return np.sum(np.array(states) ** 2)


def open_ended(p):
    y, states = p, [p]
    while y[0] < 3:
        y = y + 0.2 * p**2
        if y[1] > 1:
            states.append(y)
    return np.sum(np.sin(np.array(states)))


def in_a_loop(f):
    def outer(p):
        total = 0.0
        for i in range(12):
            total = total + (f(p + 0.01 * i) if p[0] > 1.2 else p[1])
        return total

    return outer


@pytest.mark.parametrize("f", [counted, open_ended])
def test_transformations_agree_with_differences(f):
    slope = gs.grad(f)
    hessian, nested = gs.hessian(f), gs.grad(in_a_loop(f))
    for p in POINTS:
        expected = differences(f, p)
        assert_allclose(slope(p), expected, rtol=1e-6)
        assert_allclose(gs.grad(gs.checkpoint(f))(p), expected, rtol=1e-6)
        assert_allclose(gs.jvp(f, (p,), (p,))[1], expected @ p, rtol=1e-6)
        assert_allclose(hessian(p), differences(slope, p), rtol=1e-5)
        assert_allclose(nested(p), differences(in_a_loop(f), p), rtol=1e-6, atol=1e-7)


def test_a_loop_that_appends_can_be_mapped():
    expected = [differences(counted, p) for p in POINTS]
    assert_allclose(gs.vmap(gs.grad(counted))(np.array(POINTS)), expected, rtol=1e-6)
