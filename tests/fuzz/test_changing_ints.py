"""Random functions of ints, called with one value after another, against the plain function.

An int is traced from its third value, so most calls here run code that was made for other values.
"""

import importlib.util
import random
import warnings

import numpy as np
import pytest

import gradsmith as gs

INTS = [
    "{i} + {i}", "{i} - {i}", "{i} * {i}", "{i} * 1000 * 1000", "{i} // {i}", "{i} % {i}", "-{i}",
    "abs({i})", "{i} ** 2", "{i} << ({i} % 70)", "{i} >> ({i} % 9 - 1)", "{i} & {i}", "{i} ^ {i}",
    "~{i}", "min({i}, {i})", "max({i}, {i})", "{i} if {b} else {i}", "int({i} / 3)", "{b} + {b}",
    "divmod({i}, {i})[1]", "{i} * 10**20 % 7", "round({i} / 2)", "sum([{i}, {i}])", "{i} + 2**62",
    "[3, 0, 1][{i} % 4]", "len(x[: {i}])", "{i}.bit_length()", "len(range({i} % 99))",
]  # fmt: skip
BOOLS = [
    "{i} > {i}", "{i} == {i}", "{i} % 2 == 0", "not {i}", "{i} in (1, 4)", "0 < {i} < 5",
    "isinstance({f}, int)", "type({f}) is float", "{i} < {f}",
]  # fmt: skip
NUMBERS = [
    "{i} / {i}", "float({i})", "2 ** ({i} % 90 - 3)", "0.9 ** {i}", "{i} ** -1", "1.0 / {i}",
    "math.sqrt({i})", "math.log({i})", "math.exp({i})", "min({i}, 2.5)", "1 if {b} else 0.5",
    "{f} * {f}", "{f} - {i}", "[1, 2.5][{i} % 2]", "sorted([{i}, 2.5])[0]", "{i} and 0.5",
    "{i} ** 0.5", "{i} // 2.0",
]  # fmt: skip
ARRAYS = [
    "x * {f}", "single * {f}", "small + {i}", "small < {i}", "whole * {i}", "x / {i}", "x[{i}]",
    "whole ** ({i} % 5 - 1)", "x ** ({i} % 5)", "x[: {i}]", "x[{i} :]", "x[{i} : {i}]",
    "x[:: {i}]", "table[: {i}].squeeze()", "table[:, {i} :].squeeze().sum(axis=0)",
    "x[: {i}] + x[: {i}]", "x[: {i}] * x", "np.ones({s})", "np.arange({s}) * 0.5",
    "np.zeros(({s}, 2)).squeeze()", "np.linspace(0, 1, {s})", "np.roll(x, {i} % 2**40)",
    "x.reshape({s}, -1)", "table.sum(axis={s})", "np.clip(small, 0, {i})", "np.diff(x[: {i}])",
    "single if {b} else x", "single[0] if {b} else 0.0", "np.where(x > 1, {i}, single)",
    "np.tile(x, {s})", "np.repeat(x, {s})", "np.convolve(x[: {i}], x[:3])", "np.max(x[: {i}])",
    "np.pad(x, {s})", "np.full({s}, {f})", "x[: {i}] @ x[: {i}]", "np.mean(table[: {i}], axis=0)",
    "np.sqrt({i})", "np.sort(x[: {i}])[-1]", "np.cumsum(x[{i} :])", "np.array([{i}, {i}])",
    "np.eye({s})",
]  # fmt: skip
# Each sets `r`. None runs more than 8 times, beyond which a loop is traced whatever its count is.
STATEMENTS = [
    "r = {a}",
    "r = {a}",
    "r = {a}",
    "r = {a}",
    "r = {i}",
    "r = {f}",
    "r = {b}",
    "unused = {a}\nr = x",
    "r = small.copy()\nr[0] = {i}",
    "r = x.copy()\nr[: {i}] = x[: {i}] + 1",
    "r = 0\nfor j in range({i} % 9):\n    r = r + single * j",
    "r = 1\nfor j in range({i} % 9):\n    r *= 100003",
    "r = 0.0\nfor j in range({i} % 9):\n    r += 1 / (j - {i})",
    "r = x\nfor j in range({i} % 9):\n    r = r * 2 ** (j - 2)",
    "r = 0.0\nfor j in range({i} % 4):\n    r = r + np.ndim(table[: j + 1].squeeze())",
    "k = 0\nfor j in range({i} % 9):\n    k += 1\nr = table[: k - 1].squeeze()",
    "r, j = 0.0, 0\nwhile j < {i} % 9:\n    r, j = r + single, j + 1",
    "r = {i}\nfor j in range(3):\n    r = r * r + j",
    "r = x\nif {b}:\n    r = r[:2]",
    "r = x\nif {b}:\n    raise ValueError('refused')",
]
SMALL = [0, 1, 2, 3, 4, 5, 6, 7, 9, -1, -2]
LARGE = [127, 128, 300, -129, 2**31, 10**10, 10**13, 2**53 + 1, 2**62, -(2**63), 2**64, 10**25]
ARGUMENTS = (
    np.array([0.5, 1.5, 0.0, 2.0, -1.0, 3.0]),
    np.arange(12.0).reshape(4, 3),
    np.array([0.5, 1.25, 2.0], np.float32),
    np.array([1, -2, 100], np.int8),
    np.array([3, -2, 5]),
)


def filled_in(rng, template, depth):
    class Parts(dict):
        def __missing__(self, kind):
            if kind == "s":  # a size, which must stay small
                return f"({filled_in(rng, '{i}', depth)} % 7 - 1)"
            if kind == "i" and (depth <= 0 or rng.random() < 0.5):
                return rng.choice(["n", "n", "n", "m", "settings.k", "(2)"])
            if kind in "bf" and depth < 0:
                return "(n > 2)" if kind == "b" else "(n / 2)"
            choices = {"i": INTS, "b": BOOLS, "f": NUMBERS, "a": ARRAYS}[kind]
            return f"({filled_in(rng, rng.choice(choices), depth - (kind != 'a'))})"

    return template.format_map(Parts())


def random_source(rng):
    body = filled_in(rng, rng.choice(STATEMENTS), rng.choice([0, 1, 2])).replace("\n", "\n    ")
    return (
        "import math, types\nimport numpy as np\nsettings = types.SimpleNamespace(k=0)\n"
        f"def f(x, table, single, small, whole, n, m):\n    {body}\n    return r\n"
    )


def outcome(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*args)
        except (ArithmeticError, ValueError, IndexError, TypeError, gs.TraceError) as error:
            return error


def is_alike(found, expected):
    if isinstance(expected, np.ndarray) and expected.dtype == object:  # of ints beyond 64 bits
        return isinstance(found, gs.TraceError)
    if isinstance(expected, Exception) or isinstance(found, Exception):
        return isinstance(found, type(expected))
    if (type(found) is bool) != (type(expected) is bool):
        return False
    if type(expected) is int and not -(2**63) <= expected < 2**63:
        expected = float(expected)  # what a compiled function returns for it
    found, expected = np.asarray(found), np.asarray(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind not in "fc":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, 100 * np.finfo(expected.dtype).eps, 0, equal_nan=True)


@pytest.mark.seeds(quick=40, long=500)
def test_each_call_gives_what_the_plain_function_does(seed, tmp_path):
    rng = random.Random(seed)
    source = random_source(rng)
    (tmp_path / "program.py").write_text(source)
    spec = importlib.util.spec_from_file_location("program", tmp_path / "program.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    f, compiled = module.f, gs.jit(module.f)
    # Three ordinary values come first, so that the unusual ones meet traced code.
    columns = [
        [*rng.sample(range(2, 7), 3), *(rng.choice(pool) for pool in [SMALL, SMALL, LARGE] * 3)]
        for _ in range(3)
    ]
    for call, (n, m, module.settings.k) in enumerate(zip(*columns, strict=True)):
        expected = outcome(f, *ARGUMENTS, n, m)
        found = outcome(compiled, *ARGUMENTS, n, m)
        case = f"{source}call {call}: n={n}, m={m}, {module.settings}"
        assert is_alike(found, expected), f"{case}\ngave {found!r}, not {expected!r}"
