import pickle

import numpy as np
import pytest

import gradsmith as gs
from tests.api.frameworks.simulator import (
    PICKS,
    RATE,
    STATE,
    framework,
    gradient,
    loss,
    second_for_rate,
    simulate,
)

pytensor, pt = framework("pytensor"), framework("pytensor.tensor")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:Numba will use object")]


def test_gradients_of_a_pickled_graph_with_unknown_lengths():
    u, rate, picks = pt.dvector("u"), pt.dscalar("rate"), pt.lvector("picks")
    found = gs.as_pytensor(simulate)(u, picks=picks, steps=2, rate=rate)
    total = found["energy"] + found["picked"].sum()
    du, drate = pytensor.grad(total, [u, rate])
    graph = [u, rate, picks], [total, du, drate, pytensor.grad(drate, rate)]
    run = pytensor.function(*pickle.loads(pickle.dumps(graph)), mode="FAST_COMPILE")
    value, *slopes, second = run(STATE, RATE, PICKS)
    assert np.isclose(value, loss(STATE, RATE))
    assert np.allclose(np.append(*slopes), gradient())
    assert np.isclose(second, second_for_rate())


def test_float32_with_the_default_linker():
    def misfit(parameters, data):
        a, b, c, d = parameters
        return np.sum((a * b + c * d - data) ** 2)

    x = pt.fvector("x")
    value = gs.as_pytensor(misfit)(x, pt.constant(STATE.astype("float32")))
    slope = pytensor.function([x], pytensor.grad(value, x))(np.float32([1, 2, 3, 4]))
    assert slope.dtype == np.float32
    assert np.allclose(slope, 2 * np.sum(14 - STATE) * np.array([2, 1, 4, 3]))


def test_lengths_that_cannot_be_guessed_are_asked_for():
    data = np.ones(100)
    layer = gs.as_pytensor(lambda x: data * x)
    assert layer(pt.vector(shape=(100,))).type.shape == (100,)
    with pytest.raises(gs.GradsmithError, match="specify_shape"):
        layer(pt.vector())
