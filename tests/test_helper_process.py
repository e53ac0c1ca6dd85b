"""The process that runs egglog may die or be interrupted without harm to later compilations."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.rewrite.helper import HELPER, _Replies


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
