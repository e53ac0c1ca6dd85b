"""What users keep: generated source, saved modules and pickles."""

import ast
import collections
import copy
import importlib.util
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gradsmith as gs

V = np.array([0.5, -1.5, 2.0])
TABLE = np.linspace(0, 1, 300).reshape(100, 3)
Pair = collections.namedtuple("Pair", "left right")


def loss(p, mode, *, scale):
    return scale * np.sum(np.sin(TABLE @ p["w"])) * p["pair"].left


def function_in(lowered):
    module = {}
    exec(lowered.source, module)
    return module[lowered.name]


def run_python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
        **options,
    ).stdout


def test_source_is_called_as_the_compiled_function_is_and_checks_its_arguments():
    p = {"w": V, "pair": Pair(2.0, 3)}
    lowered = gs.value_and_grad(loss).lower(p, "sum", scale=1.0)
    f = function_in(lowered)
    value, gradient = f(p, "sum", scale=3.0)
    assert value == pytest.approx(loss(p, "sum", scale=3.0))
    assert_allclose(gradient["w"], 6 * np.cos(TABLE @ V) @ TABLE)
    assert (type(gradient["pair"]), gradient["pair"].right) == (Pair, None)
    assert "grad_p_w" in lowered.source
    for w, error in ((V[:2], ValueError), (V.astype("f4"), TypeError), (np.ma.array(V), TypeError)):
        with pytest.raises(error, match=r"p\['w'\] must"):
            f({**p, "w": w}, "sum", scale=1.0)
    with pytest.raises(ValueError, match="mode = 'sum'"):
        f(p, "mean", scale=1.0)
    with pytest.raises(ValueError, match="items"):
        f({"w": V}, "sum", scale=1.0)


def test_source_writes_into_its_arguments():
    def double(x, y):
        x *= y

    f = function_in(gs.jit(double).lower(V.copy(), V))
    x = V.copy()
    assert f(x, V) is None
    assert_array_equal(x, V * V)
    with pytest.raises(ValueError, match="shares memory"):
        f(x, x)


def test_source_is_the_same_on_every_run():
    code = (
        "import numpy as np, gradsmith as gs; A = np.arange(90.).reshape(30, 3)\n"
        "f = lambda p: gs.scan(lambda c, x: (np.tanh(c + x @ p['w']), c), p['c'], A)[1].sum()\n"
        "print(gs.grad(f).lower({'w': np.ones(3), 'c': 1.0}).source)"
    )
    texts = [run_python(code, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"]
    assert texts[0] == texts[1]
    assert "def grad_lambda(p)" in texts[0]


def test_a_saved_module_needs_only_numpy_and_scipy(tmp_path):
    dawson = gs.define_op("dawson", scipy.special.dawsn)
    gs.jit(lambda w: dawson(TABLE @ w).sum()).lower(V).save(tmp_path / "model.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.npz", "model.py"]
    printed = run_python(
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['gradsmith', 'sympy', 'egglog', 'llvmlite']))\n"
        f"import model; print(model.__format_version__, model.lambda_({V.tolist()}))",
        cwd=tmp_path,
    )
    assert [*map(float, printed.split())] == [1, pytest.approx(dawson(TABLE @ V).sum())]


def test_a_saved_module_refuses_the_arrays_of_another(tmp_path):
    for name, table in (("a", TABLE), ("b", TABLE + 1)):
        gs.jit(lambda w: table @ w).lower(V).save(tmp_path / f"{name}.py")
    (tmp_path / "b.npz").replace(tmp_path / "a.npz")
    spec = importlib.util.spec_from_file_location("a", tmp_path / "a.py")
    with pytest.raises(ImportError, match="not saved together"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_an_op_that_cannot_be_imported_is_refused_and_nothing_is_written(tmp_path):
    local = gs.define_op("local", lambda x: x, elementwise=True)
    with pytest.raises(gs.GradsmithError, match="imported by name"):
        gs.jit(local).lower(V).save(tmp_path / "model.py")
    assert not list(tmp_path.iterdir())


def test_lower_reports():
    lowered = gs.grad(lambda x: np.sum(np.exp(x) * np.exp(x))).lower(V)
    assert lowered.graph.op_counts()["exp"] == 1
    assert lowered.cost > 0
    assert not lowered.optimal
    report = str(lowered.explain())
    assert all(word in report for word in ("before", "after", "exp_vjp", "stopped", "trace"))


HOSTILE = ["np", "lambda", "x y", "", "__debug__", "_gs_checked", "ShapeError", "ﬁ", "fi", "{1/0}"]
HOSTILE += ["'\"\n raise SystemExit #", ') (panic "x") (', "\ud800", "\0", "len", "grad_x", "t1"]
TEXT = st.sampled_from(HOSTILE) | st.text(max_size=12)


def assert_only_library_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or node.names[0].name
            assert module.partition(".")[0] in {"numpy", "scipy", *sys.stdlib_module_names}


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(TEXT, TEXT, TEXT)
@example("ﬁ", "fi", "{1/0}")
@example("np", "ShapeError", "np")
def test_names_of_tensors_sizes_and_ops_stay_text(first, second, size):
    op = gs.define_op(first + "!", np.negative)
    gs.vjp_rule(op)(lambda g, out, x: -g)
    x, y = gs.tensor(first, (size,)), gs.tensor(second, (size,))
    compiled = gs.function([x, y], gs.gradients(op(x) * y, [x, y]))
    assert_only_library_imports(compiled.lower().source)
    for f in (compiled, function_in(compiled.lower())):
        assert_array_equal(f(V, 2 * V), [-2 * V, -V])
        with pytest.raises(ValueError, match="must have shape"):
            f(V, V[:2])


@pytest.mark.filterwarnings("ignore::gradsmith.RecompileWarning")
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXT, min_size=2, max_size=2, unique=True), TEXT)
def test_keys_keywords_and_strings_stay_text(keys, text):
    def f(tree, note, /, **keywords):
        return {key: value * keywords[key] for key, value in tree.items()}, note

    f.__name__ = text
    tree, keywords = dict(zip(keys, (2.0, 3.0))), dict(zip(keys, (5.0, 7.0)))
    lowered = gs.jit(f).lower(tree, text, **keywords)
    assert_only_library_imports(lowered.source)
    for compiled in (gs.jit(f), function_in(lowered)):
        assert compiled(tree, text, **keywords) == f(tree, text, **keywords)


@gs.jit
def decorated(x):
    return x * 2


def test_lambdas_closures_ops_and_rules_pickle():
    weights = V * 2
    op = gs.define_op("wave", lambda x: np.sin(x), elementwise=True)
    gs.vjp_rule(op)(lambda g, out, x: g * op(x + np.pi / 2))
    odd = gs.rule(lambda x: (op(-x), -op(x)))
    inner = gs.jit(lambda x: op(-x) @ weights)
    restored = pickle.loads(pickle.dumps(gs.grad(lambda x: inner(x), rules=[odd])))
    assert_allclose(restored(V), -np.cos(V) * weights)
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(gs.grad(decorated)))(1.0) == 2
    assert copy.deepcopy(inner) is inner


def test_a_deep_symbolic_function_pickles():
    x = y = gs.tensor("x", "n")
    for _ in range(400):
        y = y + 1
    y = gs.cond(y.sum() > 0, lambda: y[x > 0].sum(), lambda: y.sum())
    assert pickle.loads(pickle.dumps(gs.function([x], y, optimize="none")))(V) == 802.5


def test_pickles_of_format_1_still_open():
    stored = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    assert stored["jit"](0.0) == 0
    assert stored["grad"](0.0) == stored["elementwise_grad"](np.zeros(1)) == 1
    assert stored["value_and_grad"](2.0, 3.0) == (6, (3, 2))
    assert stored["jacobian"](0.0) == stored["hessian"](0.0) == stored["hvp"](0.0, 1.0) == 1
    assert_allclose(stored["vmap"](V), np.exp(V))
    assert stored["op"](0.5) == scipy.special.dawsn(0.5)
    assert_allclose(stored["function"](V), np.cos(V) * [0, 2, 2])


def test_a_pickle_from_the_future_is_refused():
    restore, (version, python, *rest) = gs.jit(lambda x: x).__reduce__()
    with pytest.raises(gs.GradsmithError, match="upgrade"):
        restore(version + 1, python, *rest)
    with pytest.raises(gs.GradsmithError, match="Python 2.7"):
        restore(version, (2, 7), *rest)


@pytest.mark.parametrize("page", ["api", "production"])
def test_the_manuals_examples_run(page, tmp_path):
    fenced = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text().split("```")[1::2]
    code = "".join(block.removeprefix("python") for block in fenced)
    assert "assert" in code
    (tmp_path / "examples.py").write_text(code)
    runpy.run_path(str(tmp_path / "examples.py"), run_name="__main__")
