"""The disk cache and the threads, as a user's processes meet them."""

import concurrent.futures
import importlib.util
import multiprocessing
import os
import re
import stat
import subprocess
import sys

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.backends.native.runtime import disk_cache

pytestmark = pytest.mark.native
X = np.random.default_rng(0).normal(size=(30_000, 7))


def loss(w, x):
    return np.sum(np.tanh(x * w) ** 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A saved module with one threaded kernel, whose machine code is in a cache of its own."""
    folder = tmp_path_factory.mktemp("saved")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADSMITH_CACHE_DIR", str(folder / "cache"))
        lowered = gs.value_and_grad(loss, backend="native").lower(np.ones(7), X)
        lowered.save(folder / "model.py")

        def load():
            spec = importlib.util.spec_from_file_location("model", folder / "model.py")
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return getattr(module, lowered.name)

        subprocess.run([sys.executable, "-c", "import model"], cwd=folder, check=True)
        assert " in shared(" in lowered.source
        yield folder, load


def assert_right(result):
    t = np.tanh(X)
    np.testing.assert_allclose(result[0], np.sum(t * t))
    np.testing.assert_allclose(result[1], np.sum(2 * t * (1 - t * t) * X, axis=0))


def test_another_process_needs_neither_gradsmith_nor_the_compiler(saved):
    script = """if True:
        import sys, llvmlite.binding, numpy as np
        sys.modules["gradsmith"] = llvmlite.binding.TargetMachine.emit_object = None
        import model
        print(model.value_and_grad_loss(np.ones(7), np.full((30_000, 7), 100.0))[0])
    """
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=saved[0], capture_output=True, text=True
    )
    assert run.stdout.strip() == "210000.0", run.stderr


def test_the_cache_is_private_and_is_rebuilt_when_damaged(saved):
    folder = saved[0] / "cache" / "kernels"
    files = list(folder.iterdir())
    assert all(stat.S_IMODE(x.stat().st_mode) & 0o077 == 0 for x in [folder, *files])
    for file in files:
        file.write_bytes(file.read_bytes()[:-20] + b"\xff" * 20)
    assert not any(map(disk_cache.read_cached, files))
    assert_right(saved[1]()(np.ones(7), X))
    assert any(map(disk_cache.read_cached, files))


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_DIR", str(tmp_path))
    assert disk_cache.cache_folder() == tmp_path / "kernels"
    (tmp_path / "kernels").chmod(0o777)
    assert disk_cache.cache_folder() is None


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "CACHE_BYTES", 3500)
    for number in range(3):
        disk_cache.write_cached(tmp_path / f"{number}.kernel", bytes(1000))
        os.utime(tmp_path / f"{number}.kernel", (number, number))
    assert disk_cache.read_cached(tmp_path / "0.kernel") == bytes(1000)
    disk_cache.write_cached(tmp_path / "3.kernel", bytes(1000))
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["0", "2", "3"]


def test_the_result_does_not_depend_on_the_number_of_threads(saved, monkeypatch):
    results = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("GRADSMITH_NUM_THREADS", threads)
        results.append(np.hstack(saved[1]()(np.ones(7), X)))
    assert_right((results[0][0], results[0][1:]))
    assert all(np.array_equal(results[0], other) for other in results)
    monkeypatch.setenv("GRADSMITH_NUM_THREADS", "none")
    with pytest.raises(ValueError, match="GRADSMITH_NUM_THREADS"):
        saved[1]()(np.ones(7), X)


def test_concurrent_calls(saved):
    run = saved[1]()
    weights = [np.full(7, 1 + n / 10) for n in range(24)]
    expected = [np.hstack(run(w, X)) for w in weights]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda w: np.hstack(run(w, X)), weights))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own(saved):
    run = saved[1]()
    run(np.ones(7), X)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_right(run(np.ones(7), X))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_without_llvmlite_the_error_says_what_to_install():
    script = """if True:
        import sys, gradsmith as gs
        sys.modules["llvmlite"] = None
        gs.jit(lambda x: x + 1, backend="native")(1.0)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[native]"' in run.stderr


def test_threads_share_the_passes_of_a_loop(monkeypatch):
    def relaxed(u):
        total = 0.0
        for _ in range(60):
            u = np.tanh(u + 0.3 * np.roll(u, 1, 0) - 0.2 * np.roll(u, -1, 1))
            total = total + np.sum(u * u)
        return total

    u, results = np.random.default_rng(0).normal(size=(150, 130)), []
    for threads in ("1", "3"):
        monkeypatch.setenv("GRADSMITH_NUM_THREADS", threads)
        run = gs.value_and_grad(relaxed, backend="native")
        run.cache_clear()
        results.append(np.append(*run(u)))
    assert re.search(r"for step.*\n(     .*\n)*.* in shared\(", run.lower(u).source)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], np.append(*gs.value_and_grad(relaxed)(u)), 1e-6, 1e-9)
