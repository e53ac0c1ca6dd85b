"""Generated code keeps the user's names and lines, and nothing but its text depends on them."""

import ast
import inspect
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from benchmarks import structured_workloads, workloads
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from tests.fuzz.programs import define

V = np.array([0.5, -1.5, 2.0])
HEADLINE = [name for name in workloads.WORKLOADS if name not in workloads.OTHER_FIELDS]
# Words that place a value without saying what it is.
VAGUE = {"term", "factor", "in", "far"}
NOUNS = {"value", "residual", "workspace", "start", "ones"}


def function_of(source):
    return next(x for x in ast.parse(source).body if isinstance(x, ast.FunctionDef))


def assigned(function):
    names = (x for x in ast.walk(function) if isinstance(x, ast.Name))
    return {x.id for x in names if isinstance(x.ctx, ast.Store)}


def users_names(function):
    """The variables of a function, and of the helpers beside it that it calls."""
    code = function.__code__
    names = {*code.co_varnames, *code.co_cellvars}
    for helper in map(function.__globals__.get, code.co_names):
        if inspect.isfunction(helper) and helper is not function:
            names |= users_names(helper)
    return names


def says_something(name, known):
    """Whether it is a name of the user's, or one of those with words on what was done to it."""
    is_theirs = any(f"_{word}_" in f"_{name}_" for word in known)
    return is_theirs or name.removeprefix("grad_") in NOUNS


def telling_share(sources):
    """Of all assigned names, those that tell; and those that also do so without a vague word."""
    total = telling = exact = 0
    for function, source in sources:
        known, generated = users_names(function), function_of(source)
        for name in assigned(generated) - {x.arg for x in generated.args.args}:
            stem = re.sub(r"_?\d+$", "", name)
            assert name in known or not (stem != name and stem in {*BUILT_IN_OPS, "t", "v", "tmp"})
            total += 1
            telling += says_something(name, known)
            exact += says_something(name, known) and VAGUE.isdisjoint(name.split("_"))
    return telling / total, exact / total


def runs_alone(lowered):
    exec(lowered.source, module := {})
    return module[lowered.name]


def test_the_workloads_keep_their_names():
    assert len(HEADLINE) == 12
    sources = []
    for function, make_args in map(workloads.WORKLOADS.get, HEADLINE):
        lowered = gs.value_and_grad(function, recheck="never").lower(
            *make_args(np.random.default_rng(0))
        )
        sources.append((function, lowered.source))
        assert "C_MINUS" not in lowered.source and "b64decode" not in lowered.source
    telling, exact = telling_share(sources)
    assert telling >= 0.9 and exact >= 0.8


@pytest.mark.parametrize("name", ["kalman", "reservoirs", "relaxation"])
def test_other_programs_keep_their_names(name):
    transform, make_args = structured_workloads.WORKLOADS[name]
    source = transform(gs, recheck="never").lower(*make_args()).source
    assert telling_share([(getattr(structured_workloads, name), source)])[0] >= 0.8


def network(params, X):
    W, bias = params
    hidden = np.tanh(X @ W + bias)
    score = hidden @ bias
    return np.sum(np.sin(score) * score) + np.sum(hidden**3)


def test_names_lines_and_shapes_are_those_of_the_function():
    args = (np.ones((3, 4)), np.ones(4)), np.ones((5, 3))
    source = gs.value_and_grad(network).lower(*args).source
    function = function_of(source)
    assert function.name == "value_and_grad_network"
    assert {"W", "hidden", "score", "grad_score", "grad_W", "grad_bias"} <= assigned(function)
    line = network.__code__.co_firstlineno + 3
    marks = [
        "# forward",
        f"# line {line}: score = hidden @ bias\n    score = hidden.dot(bias)  # (5,)",
        "# backward",
        f"# gradient of line {line}: score = hidden @ bias",
        "def _gs_check_arguments",
    ]
    positions = [source.index(mark) for mark in marks]
    assert positions == sorted(positions)


def layer(x):
    return np.sin(x) * x


def test_a_cotangent_has_the_number_of_its_value():
    source = gs.grad(lambda v, A: np.sum(layer(A @ layer(A @ v)))).lower(V, np.eye(3)).source
    assert re.search(r"x_2 = A\.dot\(", source) and "np.cos(x_2)" in source
    assert source.index("grad_x_2") < re.search(r"grad_x\b|grad_v =", source).start()


def coupled(p):
    a, b, c, d, e = p[0], p[1], p[2], 1.0, 2.0
    for _ in range(30):
        a, b, c, d, e = np.sin(a * b), np.cos(b * c), np.sin(c * d), np.cos(d * e), np.sin(e * a)
    return a + b + c + d + e


def test_many_tapes_share_a_list():
    lowered = gs.grad(coupled).lower(V)
    assert 1 <= len(re.findall(r"_tape\w*\.append\(\(", lowered.source)) <= 3
    assert "_tape.append(a)" not in lowered.source
    slopes = [coupled(V + 1e-30j * unit).imag / 1e-30 for unit in np.eye(3)]
    assert_allclose(runs_alone(lowered)(V), slopes)


LOOP = """
def program(x):
    {a}, {b} = x[0], x * 2.0
    for {c} in range(20):
        {d} = np.sin({a} * {b}[1])  {comment}
        if {d} > 0.1:
            {d} = {d} * {d}
        {a} = {a} + 0.1 * {d}
        {b} = np.cos({b}) * {d}
    return {a} * np.sum({b})
"""


def loop_with(names, comment=""):
    return define(LOOP.format(**dict(zip("abcd", names.split())), comment=comment))


def test_the_text_owes_nothing_to_earlier_functions():
    alone = gs.grad(loop_with("level wave n pull")).lower(V).source
    other = gs.grad(loop_with("stock flow k gain", "# elsewhere")).lower(V)  # keeps its nodes alive
    assert "grad_stock" in other.source and "level" not in other.source
    assert gs.grad(loop_with("level wave n pull")).lower(V).source == alone
    first = gs.grad(np.sin).lower(0.0).source
    assert gs.grad(np.sin).lower(0.0).source == first  # whichever line asks for it


@pytest.mark.parametrize(
    "names",
    ["float reversed workspace grad_x", "θ ﬁ _ __", "grad_b b b_tape new_b", "flat rare9 i step"],
)
def test_any_names_give_the_same_numbers(names):
    program = loop_with(names, "# \x0c\u2028 ''' \"\"\" \\")
    slopes = [gs.grad(program, backend=backend) for backend in ("numpy", "native")]
    steps = 1e-6 * np.eye(3)
    expected = [(program(V + step) - program(V - step)) / 2e-6 for step in steps]
    for slope in [*slopes, runs_alone(slopes[0].lower(V))]:
        assert_allclose(slope(V), expected, rtol=1e-5, atol=1e-9)


def test_kernels_have_the_names_and_their_machine_code_does_not():
    one, other = (
        gs.grad(loop_with(names), backend="native").lower(V).source
        for names in ("level wave n pull", "stock flow k gain")
    )
    kernels = one[one.index("@compiled") :]
    assert all(name in kernels for name in ("grad_level", "wave_tape", "pull = ", "# line 5: pull"))
    packed = [re.findall(r"'([A-Za-z0-9+/=]{100,})'", source) for source in (one, other)]
    assert packed[0] and packed[0] == packed[1]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
def test_small_arrays_are_written_out_exactly(dtype):
    table = np.random.default_rng(0).normal(size=(10, 20)).astype(dtype)
    table[0, :4] = np.inf, -np.inf, np.nan, -0.0
    lowered = gs.jit(lambda i: table[i]).lower(np.arange(10))
    assert "b64decode" not in lowered.source
    assert runs_alone(lowered)(np.arange(10)).tobytes() == table.tobytes()


def test_sums_and_numbers_are_plain_where_arrays_are_large():
    source = gs.jit(lambda x, w: np.sum(np.exp(x)) * (0.3 * w)).lower(np.ones(10**5), V).source
    assert "exp_x.sum()" in source and "0.3 * w" in source


def test_a_notebook_shows_the_function_alone():
    lowered = gs.grad(layer).lower(1.0)
    for shown in (lowered._repr_html_(), lowered.source._repr_html_()):
        assert "grad_layer" in shown and "<span style=" in shown
        assert "ShapeError" not in shown and "import" not in shown
    assert type(pickle.loads(pickle.dumps(lowered.source))) is str
