"""Threads, processes, Dask, limits and memory."""

import concurrent.futures
import gc
import linecache
import multiprocessing
import os
import pickle
import subprocess
import sys
import tracemalloc
import weakref

import dask.array as da
import distributed
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from gradsmith.compiler import cache
from gradsmith.symbolic.tracer import scope

W = np.array([0.5, -1.5, 2.0])
X = np.sin(np.arange(3000.0)).reshape(1000, 3)
Y = np.cos(np.arange(1000.0))


def squares(reduce=np.sum):
    return gs.value_and_grad(lambda w, X, y: reduce((X @ w - y) ** 2))


def assert_is_fit(result, w=W, rows=1):
    residual = X @ w - Y
    assert_allclose(result[0], residual @ residual / rows, rtol=1e-12)
    assert_allclose(result[1], 2 * residual @ X / rows, rtol=1e-10)


def test_threads_compile_once_and_share_no_workspace():
    f = squares()
    f.cache_clear()
    points = [W + i for i in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda w: f(w, X, Y), points))
    for w, result in zip(points, results):
        assert_is_fit(result, w)
    assert f.cache_info().misses == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_compiles_and_runs(method):
    f, fresh = squares(), gs.grad(lambda x: x**3)
    f(W, X, Y)
    with cache.SHARED.turn(), multiprocessing.get_context(method).Pool(1) as pool:
        assert_is_fit(pool.apply_async(f, (W, X, Y)).get(120))
        assert pool.apply_async(fresh, (2.0,)).get(120) == 12
    assert fresh(3.0) == 27


def test_joblib_runs_a_notebook_function_with_a_branch():
    cell, lines = "<cell 1>", ["def f(x):\n", "    return x * x if x > 0 else -x\n"]
    linecache.cache[cell] = (0, None, lines, cell)
    notebook = {"__name__": "__main__"}
    exec(compile("".join(lines), cell, "exec"), notebook)
    slope = joblib.delayed(gs.grad(notebook["f"]))
    assert joblib.Parallel(2, timeout=120)(slope(x) for x in (3.0, -3.0)) == [6, -1]


UNEVEN = (da.from_array(X, ((300, 0, 1, 300, 399), 2)), da.from_array(Y, 77))


def test_data_parallel_on_the_local_scheduler():
    f = squares()
    f.cache_clear()
    assert_is_fit(gs.data_parallel(f, reduce="sum")(W, *UNEVEN))
    assert f.cache_info().misses == 3
    mean = gs.data_parallel(squares(np.mean), reduce="mean")
    assert_is_fit(mean(W, *UNEVEN), rows=1000)
    assert_is_fit(mean(W, X, Y), rows=1000)
    everything = da.from_array(Y, 50) < 2  # chunks of unknown size
    assert_is_fit(mean(W, da.from_array(X, 50)[everything], y=da.from_array(Y, 50)), rows=1000)


def test_data_parallel_refuses_what_does_not_add_up():
    with pytest.raises(ValueError, match="reduce"):
        gs.data_parallel(squares(), reduce="max")
    with pytest.raises(gs.ShapeError, match="same number of rows"):
        gs.data_parallel(squares(), reduce="sum")(W, UNEVEN[0], UNEVEN[1][1:])
    with pytest.raises(TypeError, match="each row"):
        gs.data_parallel(gs.grad(np.sum), reduce="sum")(UNEVEN[1])
    with pytest.raises(gs.ShapeError, match="depends on the chunk"):
        gs.data_parallel(gs.jit(np.sin), reduce="sum")(UNEVEN[0])
    with pytest.raises(gs.TraceError, match="data_parallel"):
        squares()(W, *UNEVEN)


def test_data_parallel_on_a_cluster_survives_a_killed_worker(tmp_path):
    marker = tmp_path / "killed"

    def dying(block, block_id=None):
        if block_id == (5,) and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    def compilations():
        return sum(family.misses for family in cache.SHARED.recent)

    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path,
    )
    with cluster, distributed.Client(cluster) as client:
        f = gs.data_parallel(squares(np.mean), reduce="mean")
        rows = da.from_array(X, (120, 3))
        for w in (W, W + 1, W + 2):
            assert_is_fit(f(w, rows, da.from_array(Y, 120)), w, rows=1000)
        assert 1 <= max(client.run(compilations).values()) <= 2  # 120 rows, and the last 40
        targets = da.from_array(Y, 120).map_blocks(dying, meta=Y[:0])
        assert_is_fit(f(W, rows, targets), rows=1000)
        assert marker.exists()


def test_a_graph_too_large_meets_a_limit_and_leaves_the_library_usable(monkeypatch):
    def endless(x):
        while True:
            x = [x + 1][0]

    monkeypatch.setattr(scope, "MOST_OPS", 500)
    without_source = type(endless)(endless.__code__.replace(co_filename="<none>"), {})
    with pytest.raises(gs.LimitError, match="gs.while_loop"):
        gs.jit(without_source)(1.0)
    assert gs.grad(np.sin)(0.0) == 1


def test_a_loop_that_never_ends_meets_a_limit():
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(gs.LimitError, match="loop"):
        gs.jit(endless)(1.0)


def test_endless_nesting_meets_a_limit():
    def recurse(x):
        return gs.cond(x > 1, lambda: recurse(x / 2), lambda: x)

    holds_itself = []
    holds_itself.append(holds_itself)
    for argument in (4.0, holds_itself):
        with pytest.raises(gs.LimitError, match="as a loop"):
            gs.jit(recurse)(argument)


def test_calls_keep_no_memory():
    f, rows, targets = squares(), X[:4], Y[:4]
    f(W, rows, targets)
    tracemalloc.start()
    for _ in range(100_000):
        f(W, rows, targets)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 10_000


def test_dropped_functions_are_forgotten(monkeypatch):
    def compile_and_drop(i):
        space = {"np": np, "table": np.ones(3)}
        f = gs.grad(eval(f"lambda x: np.sum(x * table * {i}.5)", space))
        f(W)
        return weakref.ref(space["table"]), weakref.ref(f._family.variants[0].program)

    monkeypatch.setattr(cache, "_MOST_DROPPED", 2)
    monkeypatch.setattr(cache.SHARED, "recent", type(cache.SHARED.recent)())
    tables, programs = zip(*map(compile_and_drop, range(6)))
    gc.collect()
    assert all(table() is None for table in tables)
    assert [program() is None for program in programs] == [True] * 4 + [False] * 2


def test_heavy_libraries_load_late_and_no_file_is_left(tmp_path):
    code = (
        "import sys, gradsmith as gs\n"
        "heavy = {'sympy', 'scipy', 'egglog', 'llvmlite', 'dask', 'pandas'}\n"
        "assert not heavy & set(sys.modules)\n"
        "assert gs.grad(lambda x: x * x)(3.0) == 6\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)\n"
        "assert all(hasattr(gs, name) for name in gs.__all__)\n"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=tmp_path, check=True, timeout=120
    )
    assert not list(tmp_path.iterdir())


def test_data_parallel_pickles_and_must_be_outermost():
    fit = pickle.loads(pickle.dumps(gs.data_parallel(squares(), reduce="sum")))
    fit.__wrapped__.cache_clear()
    chunks = da.from_array(X, 300), da.from_array(Y, 300)
    assert_is_fit(fit(W, *chunks))
    with pytest.raises(gs.TraceError, match="outermost"):
        gs.grad(lambda w: fit(w, *chunks)[0])(W)


def test_sparse_hessians_add_up_over_chunks():
    curvature = gs.hessian(lambda w, X: np.sum((X * w) ** 2), sparse=True)
    total = gs.data_parallel(curvature, reduce="sum")(W, da.from_array(X, 300))
    assert_allclose(total.toarray(), np.diag(2 * np.sum(X**2, axis=0)))


def test_a_traced_function_may_wait_for_a_thread_that_compiles(monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE", 0.01)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slope = gs.grad(lambda x: x**5)
        assert gs.grad(lambda x: pool.submit(slope, 1.0).result(60) * x)(2.0) == 5


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_first_compilation():
    script = """if True:
        import multiprocessing, threading, time
        import numpy as np, gradsmith as gs
        def child(x):
            return gs.grad(np.square)(x)
        threading.Thread(target=gs.grad(np.tanh), args=(1.0,)).start()
        time.sleep(0.1)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(child, [4.0]).get(60))
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "8.0", run.stderr


def test_the_first_trace_of_a_process_knows_constant_composites():
    script = "import numpy as np, gradsmith as gs\n"
    script += "print(gs.jit(lambda x: x * int((np.arange(3.0) ** 3)[2]))(1.0))"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "8.0", run.stderr
