"""`gs.set_defaults` and GRADSMITH_BACKEND."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from gradsmith.compiler import pipeline
from gradsmith.compiler.options import NATIVE

X = np.linspace(0, 1, 5)


@pytest.fixture
def ran(monkeypatch):
    """The back end of each compilation that runs. All emit NumPy code, which compiles quickly."""

    def load(program):
        code = real_load(program)
        return lambda *inputs: (backends.append(program.backend), code(*inputs))[1]

    backends, real_load, numpy_backend = [], pipeline.load, pipeline.backend_named("numpy")
    monkeypatch.setattr(pipeline, "load", load)
    monkeypatch.setattr(pipeline, "backend_named", lambda name: numpy_backend)
    with gs.set_defaults(backend="numpy"):
        yield backends


def test_a_function_made_earlier_follows_the_default_and_keeps_both_compilations(ran):
    f = gs.grad(lambda x: np.sum(np.sin(x)))
    for _ in range(2):
        f(X), f(X)
        with gs.set_defaults(backend="native"):
            f(X), f(X)
    assert ran == ["numpy", "numpy", NATIVE, NATIVE] * 2
    assert f.cache_info().misses == 2


def test_recent_compilations_for_other_shapes_and_ints_follow_too(ran):
    f = gs.jit(lambda x, unread: x + 1)
    calls = [(X, 0), (X[1:], 0), (X, 1), (X[1:], 0)]
    for backend in ("numpy", NATIVE, "numpy"):
        gs.set_defaults(backend=backend)
        for args in calls:
            f(*args)
        assert ran[-len(calls) :] == [backend] * len(calls)


def test_a_symbolic_graph_follows_the_default(ran):
    x = gs.tensor("x", ("n",))
    f = gs.function([x], x.sum())
    for backend in ("numpy", NATIVE, "numpy"):
        gs.set_defaults(backend=backend)
        assert f(X) == f(X) == f(list(X)) == X.sum()
        assert ran[-3:] == [backend] * 3
    assert f.cache_info().misses == 2


def test_a_keyword_wins_also_from_an_inner_function(ran):
    inner = gs.jit(lambda x: x * 2, backend="numpy")
    outer = gs.jit(lambda x: inner(x) + 1)
    inner(X), outer(X)
    with gs.set_defaults(backend="native"):
        inner(X), outer(X)
    assert ran == ["numpy"] * 4
    assert inner.cache_info().misses == outer.cache_info().misses == 1


def test_numba_is_another_name_for_native(ran):
    f = lambda x: x * 3
    for name in ("native", "numba"):
        gs.jit(f, backend=name)(X)
    assert ran == [NATIVE] * 2
    assert gs.jit(f, backend="native").cache_info().misses == 1


def test_blocks_nest_reach_other_threads_and_end_on_an_error(ran):
    f = gs.jit(lambda x: x * 4)
    with pytest.raises(KeyError), gs.set_defaults(backend="native"):
        with gs.set_defaults(backend="numpy"):
            f(X)
        thread = threading.Thread(target=f, args=(X,))
        thread.start(), thread.join()
        raise KeyError
    f(X)
    assert ran == ["numpy", NATIVE, "numpy"]


def test_a_change_during_a_compilation_holds_for_the_next_call(ran, monkeypatch):
    def emit(*args):
        gs.set_defaults(backend="native")
        return real_emit(*args)

    real_emit = pipeline._emit
    monkeypatch.setattr(pipeline, "_emit", emit)
    f = gs.jit(lambda x: x * 5)
    f(X), f(X)
    assert ran == ["numpy", NATIVE]


@pytest.mark.parametrize("bad", ["gpu", "", 1, ["native"]])
def test_a_bad_back_end_is_refused_and_changes_nothing(ran, bad):
    with pytest.raises(ValueError, match="backend must be one of"):
        gs.set_defaults(backend=bad)
    f = gs.jit(lambda x: x * 6)
    f.cache_clear()
    f(X)
    assert ran == ["numpy"]


@pytest.mark.native
def test_the_default_gives_real_native_code():
    f = lambda x: np.sum(np.exp(x) * x)
    with gs.set_defaults(backend="native"):
        assert_allclose(gs.grad(f)(X), np.exp(X) * (1 + X))
        source = gs.grad(f).lower(X).source
    assert source == gs.grad(f, backend="native").lower(X).source
    assert source != gs.grad(f, backend="numpy").lower(X).source


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("numba", f"for {NATIVE},"),
        ("", "for numpy,"),
        ("gpu", "ValueError: GRADSMITH_BACKEND must be one of ('numpy', 'native', 'numba'), not"),
    ],
)
def test_the_environment_gives_the_first_default(value, expected):
    script = "import gradsmith as gs; print(gs.jit(lambda x: x).lower(1.0).explain())"
    environment = {**os.environ, "GRADSMITH_BACKEND": value}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert expected in done.stdout + done.stderr
