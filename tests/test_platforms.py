"""Unusual ways to start Python, to install gradsmith, and to be interrupted."""

import os
import pickle
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import threadpoolctl

import gradsmith as gs
from gradsmith.symbolic.ops.lapack import on_one_thread

PRELUDE = "import sys, numpy as np, gradsmith as gs\n"


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def script(folder, text, *options):
    (folder / "program.py").write_text(PRELUDE + textwrap.dedent(text))
    return python(*options, "program.py", cwd=folder)


BRANCH = PRELUDE + "print(gs.grad(lambda x: x if x > 0 else 3 * x)(-1.0))"


@pytest.mark.parametrize("arguments", [["-Bc", BRANCH, "-c", "1"], ["-uc" + BRANCH]])
def test_a_command_joined_to_other_options_has_source(arguments):
    assert python(*arguments) == ["3.0"]


def test_the_prompt_has_source_wherever_inspect_finds_it(tmp_path):
    typed = """
        import inspect, pickle
        def f(x):
            return x if x > 0 else 3 * x

        slope = gs.grad(f)
        print(slope(-1.0), slope(1.0), slope.cache_info().misses, sep=",")

        try: print(bool(inspect.getsource(f)))
        except OSError: print(False)

        _ = open("slope.pickle", "wb", buffering=0).write(pickle.dumps(gs.grad(f)))
    """
    result, has_source = python("-i", input=PRELUDE + textwrap.dedent(typed), cwd=tmp_path)
    # Only with source can the two paths share a compilation.
    assert result == ("3.0,1.0,1" if has_source == "True" else "3.0,1.0,2")
    if has_source == "True":
        assert pickle.loads((tmp_path / "slope.pickle").read_bytes())(-1.0) == 3


def test_lambdas_on_one_line_are_told_apart_without_columns(tmp_path):
    program = """
        import itertools
        f, g = lambda *a: sum(a) + len(a), lambda *a: 10.0 * sum(a)
        pairs = [
            (lambda x, y, z: x - y, lambda x, y, z: y - x),
            (lambda x, y, z: x if z > 0 else y, lambda x, y, z: y if z > 0 else x),
            (lambda x, y, z: f(g(x), y), lambda x, y, z: f(g(x, y))),
            (lambda a, b, c: 1 if a and b or c else 2, lambda a, b, c: 1 if a and (b or c) else 2),
        ]
        for function in itertools.chain(*pairs):
            print(gs.jit(function)(0.0, 2.0, 3.0) == function(0.0, 2.0, 3.0))
        gs.grad(lambda x: np.sum(np.sort(x) ** 2)).lower(np.ones(3)).save("saved.py")
    """
    assert script(tmp_path, program, "-B", "-X", "no_debug_ranges") == ["True"] * 8


def test_bytecode_that_was_cached_without_columns_has_source(tmp_path):
    (tmp_path / "model.py").write_text(
        "f, g = lambda x: x if x > 0 else 2, lambda x: 2 if x > 0 else x"
    )
    python("-X", "no_debug_ranges", "-m", "py_compile", "model.py", cwd=tmp_path)
    assert script(tmp_path, "import model; print(gs.grad(model.g)(-1.0))") == ["1.0"]


def test_a_frozen_application_is_not_started_again(tmp_path):
    program = """
        import os, threading
        sys.frozen, sys.executable = True, "/nonexistent/application"
        print(gs.grad(lambda x: x * x, optimize="optimal")(2.0))
        thread = threading.Thread(target=lambda: print(gs.grad(lambda x: x**3)(2.0)))
        thread.start()
        thread.join()
        print("egglog" in sys.modules, flush=True)
        if os.fork() == 0:
            try:
                gs.grad(np.sin)(1.0)
            except gs.GradsmithError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert script(tmp_path, program) == ["4.0", "12.0", "False", "True"]


def test_gradsmith_runs_from_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        root = Path(__file__).resolve().parent.parent
        for folder in ("gradsmith", "backends", "rewrite", "symbolic"):
            for file in (root / folder).rglob("*.py"):
                inner = file.relative_to(root)
                archive.write(file, inner if folder == "gradsmith" else "gradsmith" / inner)
    program = PRELUDE + textwrap.dedent("""
        import runpy
        lowered = gs.grad(lambda a: np.linalg.slogdet(a)[1]).lower(np.eye(2))
        print("library.zip" in gs.__file__)
        print(runpy.run_path(lowered.save("saved.py"))[lowered.name](np.eye(2) / 4)[0, 0])
    """)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "library.zip")}
    assert python("-c", program, cwd=tmp_path, env=environment) == ["True", "4.0"]


def test_a_long_sum_in_a_thread_with_a_small_stack(tmp_path):
    program = f"""
        import threading
        def total(x):
            return {" + ".join(["x"] * 1500)}
        threading.stack_size(256 * 1024)
        thread = threading.Thread(target=lambda: print(gs.grad(total)(1.0)))
        thread.start()
        thread.join()
        print(threading.stack_size() // 1024)
    """
    assert script(tmp_path, program) == ["1500.0", "256"]


@pytest.mark.parametrize(
    ("backend", "module"),
    [
        ("numpy", "gradsmith.symbolic.ops.shape"),
        ("numpy", "gradsmith.backends.numpy.blocking"),
        pytest.param("native", "llvmlite.binding", marks=pytest.mark.native),
    ],
)
def test_ctrl_c_during_a_first_import_does_no_harm(backend, module, tmp_path):
    program = f"""
        import signal

        def interrupt_at_end_of_module(frame, event, _):
            if frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") != {module!r}:
                return None
            if event == "return":
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return interrupt_at_end_of_module

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(interrupt_at_end_of_module)
        for attempt in range(2):
            try:
                print(gs.grad(lambda x: np.sum(x * x), backend={backend!r})(np.ones(2))[0])
            except KeyboardInterrupt:
                print("interrupted")
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert script(tmp_path, program) == ["interrupted", "2.0", "True"]


def test_scipys_own_blas_is_held_to_one_thread_for_a_small_call():
    def thread_counts():
        return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    scipy.linalg.lu_factor(np.eye(2))
    with threadpoolctl.threadpool_limits(2):
        before = thread_counts()
        bundled = [path for path in before if Path(path).parent.name == "scipy.libs"]
        assert on_one_thread(10**5, thread_counts) == before | dict.fromkeys(bundled, 1)
        assert on_one_thread(10**10, thread_counts) == before == thread_counts()


def test_a_saved_module_needs_no_threadpoolctl(tmp_path):
    a, b = 4 * np.eye(60), np.ones(60)
    lowered = gs.grad(lambda b, a: np.sum(np.linalg.solve(a, b))).lower(b, a)
    lowered.save(tmp_path / "saved.py")
    program = f"""if True:
        import sys
        sys.modules["threadpoolctl"] = sys.modules["gradsmith"] = None
        import numpy as np, saved
        print(saved.{lowered.name}(np.ones(60), 4 * np.eye(60))[0])
    """
    assert python("-c", program, cwd=tmp_path) == ["0.25"]
