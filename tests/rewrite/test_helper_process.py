"""The process that runs egglog may die or be interrupted without harm to later compilations."""

import sys

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.egraph.helper import HELPER, _Replies


def test_a_dead_helper_is_replaced():
    assert gs.grad(lambda x: x * x)(3.0) == 6
    HELPER._process.kill()
    HELPER._process.wait()
    assert gs.grad(lambda x: x * x * x)(3.0) == 27


def test_an_interrupted_compilation_leaves_the_library_usable(monkeypatch):
    def interrupt(self, size):
        raise KeyboardInterrupt

    slope = gs.grad(lambda x: np.sin(2 * x))
    with monkeypatch.context() as patch:
        patch.setattr(_Replies, "read", interrupt)
        with pytest.raises(KeyboardInterrupt):
            slope(0.0)
    assert slope(0.0) == 2


@pytest.fixture
def no_helper():
    HELPER.stop()
    yield
    HELPER.stop()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (None, "No such file"),
        ("exit 3", "exited with status 3"),
        ("echo usage: not Python; exit 2", "exited with status 2"),
        ("kill -SEGV $$", "signal 11"),
    ],
)
def test_a_failure_to_start_names_its_cause(program, cause, no_helper, monkeypatch, tmp_path):
    executable = tmp_path / "python"
    if program:
        executable.write_text(f"#!/bin/sh\n{program}\n")
        executable.chmod(0o755)
    slope = gs.grad(lambda x: np.cos(3 * x) + x)
    slope.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(executable))
        with pytest.raises(gs.GradsmithError, match=f"could not start.*{cause}") as caught:
            slope(0.0)
    assert "memory" not in caught.value.message
    assert slope(0.0) == 1


def test_a_broken_egglog_is_named(no_helper, monkeypatch, tmp_path):
    (tmp_path / "egglog").mkdir()
    (tmp_path / "egglog" / "__init__.py").touch()
    (tmp_path / "egglog" / "bindings.py").write_text("raise ImportError('wrong architecture')")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        with pytest.raises(gs.GradsmithError, match="could not start.*wrong architecture"):
            gs.grad(lambda x: np.cos(5 * x))(0.0)


def test_a_helper_that_is_killed_at_work_may_have_lacked_memory(monkeypatch):
    assert gs.grad(lambda x: 7 * x * x)(1.0) == 14
    send = HELPER._send

    def kill_and_send(message):
        HELPER._process.kill()
        send(message)

    monkeypatch.setattr(HELPER, "_send", kill_and_send)
    with pytest.raises(gs.GradsmithError, match="signal 9.*out of memory"):
        gs.grad(lambda x: np.cos(7 * x))(0.0)
