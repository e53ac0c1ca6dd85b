"""Nothing that a function reads from outside goes stale, and nothing outside changes in silence."""

import collections
import dataclasses
import datetime
import functools
import gc
import importlib
import random
import subprocess
import sys
import time
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.sparse
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.capture.following import X, assert_sees

RATE = 2.0
TABLE = np.array([1.0, 2.0, 3.0])


def scaled(x):
    return RATE * x * TABLE


def test_globals_of_helpers_are_inputs(monkeypatch):
    module = sys.modules[__name__]
    assert_sees(
        lambda x: sum(map(scaled, [x, x])),
        lambda: monkeypatch.setattr(module, "RATE", 5.0),
        lambda: monkeypatch.setattr(module, "TABLE", TABLE + 1),
        lambda: TABLE.fill(7.0),
        compilations=1,
    )


def test_a_rebound_helper_is_seen(monkeypatch):
    change = lambda: monkeypatch.setattr(sys.modules[__name__], "scaled", lambda x: -x)
    assert_sees(lambda x: scaled(x) + 1, change, compilations=2)


def test_closures_of_one_code_share_a_compilation_but_not_values():
    def make(a, n):
        return lambda x, b=a: a * x**n + b

    assert [gs.jit(make(a, 2))(3.0) for a in (1.0, 2.0)] == [10, 20]
    assert gs.jit(make(1.0, 2)).cache_info().misses == 1
    assert gs.jit(make(1.0, 3))(3.0) == 28


def test_items_of_containers():
    config = {"rate": 2.0, "layers": [X.copy()], "step": 0, "mode": "a"}

    def f(x):
        config["mode"]
        for layer in config["layers"]:
            x = x * layer
        return x * config["rate"] + (config["mode"] == "a")

    assert_sees(f, lambda: config.update(rate=3.0, step=1), compilations=1)
    assert_sees(f, lambda: config["layers"].append(X), lambda: config.update(mode="b"))


class Base:
    offset = 1.0

    def forward(self, x):
        return x + self.offset


class Model(Base):
    def __init__(self):
        self.__weights = X.copy()
        self.inner = types.SimpleNamespace(gain=2.0)
        self.calls = 0

    @property
    def weights(self):
        return self.__weights

    def forward(self, x):
        return super().forward(x) * self.__weights

    def __call__(self, x):
        return self.forward(x) * self.inner.gain if x[0] > 0 else x

    def __rmul__(self, x):
        return x * self.weights

    def __getitem__(self, i):
        return self.weights[i]

    def __iter__(self):
        return iter(self.weights)

    def __len__(self):
        return len(self.weights)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: functools.partial(Model.forward, model),
        lambda model: lambda x: gs.jit(model.forward)(x),
        lambda model: gs.checkpoint(model.forward),
        lambda model: lambda x: x * (2.0 * model),
        lambda model: lambda x: x * model[1] + sum(model) + len(model),
        lambda model: lambda x: x * getattr(model, "weights", None),
        lambda model: lambda x: x * vars(model)["_Model__weights"],
        lambda model: lambda x: x * np.array(model),
    ],
)
def test_attributes_of_objects(use):
    model = Model()
    assert_sees(use(model), lambda: model.weights.fill(4.0))


def test_class_attributes_reach_objects_made_inside(monkeypatch):
    assert_sees(lambda x: Model()(x), lambda: monkeypatch.setattr(Base, "offset", 3.0))


def test_an_outside_dataclass_can_be_differentiated_and_returned():
    @dataclasses.dataclass
    class Parameters:
        w: np.ndarray

    p = Parameters(X.copy())
    assert_sees(lambda x: gs.grad(lambda p: np.sum(p.w**2 * x))(p).w, lambda: p.w.fill(2.0))
    assert_sees(lambda x: dataclasses.asdict(p)["w"] * x, lambda: p.w.fill(3.0))


def test_values_needed_while_tracing_are_guarded():
    span, knots = {"end": 1.0, "wide": 0.0}, X.copy()

    def f(x):
        times = np.arange(int(span["end"] / 0.25))
        x = np.tile(x, 2) if span["wide"] > 0 else x
        return np.sum(x) * np.sum(times) * scipy.interpolate.CubicSpline([0, 1, 2], knots)(0.5)

    assert_sees(
        f, lambda: span.update(end=2.0), lambda: span.update(wide=1.0), lambda: knots.sort()
    )


def test_sparse_and_pandas_objects():
    matrix = scipy.sparse.csr_array(np.tri(3))
    frame = pd.DataFrame({"a": [1.0, np.nan, 3.0], "b": X})

    def f(x):
        made = scipy.sparse.diags([1.0, 2.0, 3.0])
        return matrix @ x + made @ x + np.sum(frame["a"] * x) + frame[["b"]].to_numpy().T @ x

    assert_sees(f, lambda: matrix.data.fill(2.0), lambda: frame.update({"a": [5.0, np.nan, 1.0]}))


def test_a_users_module_is_watched(tmp_path, monkeypatch):
    (tmp_path / "settings_of_a_user.py").write_text("GAIN = 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("settings_of_a_user")

    def f(x):
        from settings_of_a_user import GAIN

        return x * GAIN + settings.GAIN

    assert_sees(f, lambda: setattr(settings, "GAIN", 3.0), compilations=1)


def test_a_write_into_an_outside_array_shows_as_in_numpy():
    total = np.zeros(3)

    def f(x):
        total[:] += x
        return total * 2

    gs.jit(f)(X)
    assert_allclose(gs.jit(f)(X), 4 * X)
    assert_allclose(total, 2 * X)


def without_source(text, **namespace):
    namespace["np"] = np
    exec(text, namespace)
    return namespace


def test_a_function_without_source_does_not_go_stale():
    model = Model()
    space = without_source("def f(x): return x * w * k + m.inner.gain", w=X.copy(), k=2.0, m=model)
    changes = [lambda: space["w"].fill(3.0), lambda: space.update(k=4.0)]
    assert_sees(space["f"], *changes, lambda: setattr(model.inner, "gain", 9.0))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import gradsmith as gs\nf = gs.vmap(lambda x: x if x > 0 else -x)", r"gs\.cond"),
        ("f = lambda x: x + np.random.normal()", "random"),
        ("import time\nf = lambda x: x + time.time()", "clock"),
        ("log = []\nf = lambda x: log.append(1) or x", "outlives"),
    ],
)
def test_a_function_without_source_is_refused_where_it_would_be_wrong(text, words):
    with pytest.raises(gs.TraceError, match=words):
        gs.jit(without_source(text)["f"])(X)


def test_a_file_edited_since_import_is_not_believed(tmp_path, monkeypatch):
    file = tmp_path / "edited_by_a_user.py"
    file.write_text("def f(x):\n    return 2 * x\ndef g(x):\n    return x if x > 0 else -x\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_by_a_user")
    file.write_text("# moved\n" + file.read_text().replace("2 * x", "3 * x"))
    assert gs.grad(module.f)(1.0) == 2
    assert gs.grad(module.g)(-1.0) == -1


def test_lambdas_on_one_line_are_told_apart():
    pair = lambda x: x if x > 0 else 2 * x, lambda x: x if x > 0 else 3 * x
    assert [gs.grad(f)(-1.0) for f in pair] == [2, 3]


def test_a_program_given_on_the_command_line():
    program = "import gradsmith as gs; print(gs.grad(lambda x: x if x > 0 else 3 * x)(-1.0))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3.0\n"


def test_notebook_cells():
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell()
    cell = "import numpy as np\nk = 2.0\ndef f(x):\n    return np.sin(k * x) if x > 0 else 0.0"
    main = sys.modules["__main__"]
    try:
        shell.run_cell(cell, store_history=False).raise_error()
    finally:
        sys.modules["__main__"] = main
    assert_allclose(gs.grad(shell.user_ns["f"])(1.0), 2 * np.cos(2))


ITEMS, LOG, MODEL = iter(range(9)), [], Model()
QUEUE, CACHE, COUNT = collections.deque([1.0]), {}, 0


def counts(x):
    global COUNT
    COUNT += 1
    return x


def caches(x):
    CACHE["last"] = x
    return x


def counts_on_an_object(x):
    MODEL.calls += 1
    return x


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x + np.random.RandomState().normal(), "pass them in"),
        (lambda x: x + random.random(), "pass them in"),
        (lambda x: x + time.time(), "clock"),
        (lambda x: x + datetime.datetime.now().second, "clock"),
        (lambda x: x + next(ITEMS), "pass it in"),
        (lambda x: x + sum(ITEMS), "pass it in"),
    ],
)
def test_what_would_happen_only_once_is_refused(f, words):
    with pytest.raises(gs.TraceError, match=words):
        gs.jit(f)(X)


def test_changes_to_outside_objects_happen_on_every_call():
    for f in (lambda x: LOG.append(x), counts, caches, counts_on_an_object):
        gs.jit(f)(X), gs.jit(f)(X)
    assert_allclose(gs.jit(lambda x: x * QUEUE.pop())(X), X)
    assert LOG[0] is LOG[1] is CACHE["last"] is X
    assert (COUNT, MODEL.calls, len(QUEUE)) == (2, 2, 0)


def test_a_generator_may_be_passed_in_or_seeded_inside():
    noisy = gs.jit(lambda x, rng: x + rng.normal())
    assert_allclose(noisy(X, np.random.default_rng(0)), X + np.random.default_rng(0).normal())

    def f(x):
        rng = np.random.default_rng(3)
        for _ in range(20):
            x = x + rng.normal(size=3)
        return x

    assert_allclose(gs.jit(f)(X), f(X))


def test_compiling_keeps_neither_function_nor_data_alive():
    data = X.copy()
    f = lambda x, data=data: np.sum(x * data)
    gs.grad(f)(X)
    references = [weakref.ref(f), weakref.ref(data)]
    del f, data
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_quasi_random_sampler_needs_a_seed():
    from scipy.stats import qmc

    def seeded(x):
        return x * qmc.Sobol(1, seed=0).random(2).sum()

    assert gs.grad(seeded)(2.0) == seeded(1.0)
    with pytest.raises(gs.TraceError, match="random"):
        gs.grad(lambda x: x * qmc.Sobol(1).random(2).sum())(2.0)


def test_an_outside_float_formats_and_collects_as_in_python():
    rate = 1.23456

    def looked_up(x):
        return x * {"1.2": 2.0}.get("%.1f" % rate, 5.0)  # noqa: UP031

    def collected(x):
        return x * (2.0 if isinstance(frozenset([rate]), frozenset) else 3.0)

    assert gs.grad(looked_up)(1.0) == gs.grad(collected)(1.0) == 2


def test_a_function_without_source_sees_the_layout_of_an_array():
    space = without_source("def f(x): return x * w.ravel('K')[1]", w=np.arange(4.0).reshape(2, 2))
    assert_sees(space["f"], lambda: space.update(w=np.asfortranarray(space["w"])))


@pytest.mark.parametrize("size", [None, 4])
def test_a_function_without_source_sees_a_cached_dict(size):
    options = functools.lru_cache(size)(lambda name: {"rate": 2.0})
    space = without_source("def f(x): return x * options('a')['rate']", options=options)
    assert_sees(space["f"], lambda: options("a").update(rate=3.0), compilations=2)
