"""Bodies as the callbacks of a library's routine, in the interpreter and on both back ends."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.solvers.callbacks import Callback, call_solver, call_user
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.types import FLOAT


def root_of(function, upper):
    callback = Callback.traced(lambda x: call_user(function, x), FLOAT)
    return call_solver("scipy.optimize.brentq", (callback, 0, upper), {}, {(): FLOAT})[()]


def norm(values):
    return root_of(lambda x: np.sum((x / values) ** 0 * values**2) - x * x, 100.0)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("native", marks=pytest.mark.native)])
def test_a_callback_reads_arrays_of_any_length(backend):
    both = gs.jit(lambda v: (norm(v), norm(v[v > 1])), backend=backend, dynamic={"v": 0})
    for values in (np.array([3.0, 4.0, 0.5]), np.linspace(0.1, 2, 5000)):
        expected = np.linalg.norm(values), np.linalg.norm(values[values > 1])
        np.testing.assert_allclose(both(values), expected)


def test_the_interpreter_calls_back_too():
    a = gs.tensor("a", ())
    root = root_of(lambda x: x * x - a, a + 1)
    assert evaluate([root._node], {a._node: np.float64(9)}) == [pytest.approx(3)]


def test_no_gradient_passes_a_bare_search():
    with pytest.raises(gs.MissingGradientError, match="solver_call"):
        gs.grad(norm)(np.ones(2))
