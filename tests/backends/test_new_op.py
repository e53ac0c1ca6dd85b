"""An elementwise op that no back end has heard of is fast on both, from its record alone."""

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.backends.common.routine import backend_named
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.op import BUILT_IN_OPS
from gradsmith.symbolic.ir.types import FLOAT
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.ufuncs import sqrt, tanh
from tests.backends.numpy.test_generated_code import peak_bytes


def plain_hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


hard_swish = Elementwise("hard_swish", expansion=plain_hard_swish)
float_abs = Elementwise("float_abs", "numpy.fabs", expansion=np.absolute, cost="memory")
nested = Elementwise("nested", expansion=lambda x, y, scale: hard_swish(x * scale) + float_abs(y))
for declared in (hard_swish, float_abs, nested):
    del BUILT_IN_OPS[declared.name]  # other tests go through all the ops

NEW = [(hard_swish, plain_hard_swish), (float_abs, np.fabs)]


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    if request.param != "numpy":
        pytest.importorskip("llvmlite")
    return request.param


def chain(op):
    return lambda x: np.sum(op(op(np.sin(x) * 4) - 1) * x)


@pytest.mark.parametrize(("op", "plain"), NEW)
@pytest.mark.parametrize("length", [50_000, 2_000_000])
def test_numpy_runs_it_in_place_and_in_blocks(op, plain, length):
    x = np.linspace(-2, 3, length)
    f = gs.jit(chain(op))
    source = f.lower(x).source
    assert ("for i in range(" in source) == (length > 1_000_000)
    np.testing.assert_allclose(f(x), chain(plain)(x), rtol=1e-11)
    assert peak_bytes(lambda: f(x)) < 100_000  # a quarter of the smaller array


def test_native_fuses_it_in_and_out_of_loops():
    pytest.importorskip("llvmlite")

    def run(x, steps, op):
        for _ in range(steps):
            x = op(x, x - 1, scale=0.5) / 2
        return np.sum(op(np.sin(x), x, scale=4.0))

    def plain(x, y, scale):
        return plain_hard_swish(x * scale) + np.fabs(y)

    x, steps = np.linspace(-9, 9, 1000), np.int64(3)
    f = gs.jit(lambda x, steps: run(x, steps, nested), backend="native")
    np.testing.assert_allclose(f(x, steps), run(x, steps, plain), rtol=1e-12)
    assert "Run by NumPy" not in str(f.lower(x, steps).explain())


def test_it_costs_what_its_parts_do(backend):
    cost = backend_named(backend).cost
    x = new_variable("x", FLOAT.with_shape([10_000]))
    both = Elementwise("both", expansion=lambda x: np.tanh(np.sqrt(x)), built_in=False)
    assert cost(both.node(x)) == pytest.approx(cost(sqrt.node(x)) + cost(tanh.node(x)))
    assert cost(float_abs.node(x)) < cost(sqrt.node(x))
