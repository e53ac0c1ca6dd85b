import pickle

import numpy as np
import pytest

import gradsmith as gs
from tests.api.frameworks.simulator import PICKS, RATE, STATE, framework, gradient, loss, simulate

torch = framework("torch")
pytestmark = pytest.mark.frameworks


def leaf(value, dtype=torch.float64):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def total(layer, u, rate):
    found = layer(u, picks=torch.tensor(PICKS), steps=2, rate=rate)
    assert found["unit"] == "J" and found["largest"].dtype == torch.int64
    return found["energy"] + found["picked"].sum()


def test_first_and_second_derivatives_and_batches():
    layer, u, rate = gs.as_torch(simulate), leaf(STATE), leaf(RATE)
    value = total(layer, u, rate)
    value.backward()
    assert np.isclose(value.item(), loss(STATE, RATE))
    assert np.allclose([*u.grad, rate.grad], gradient())
    assert np.array_equal(u.detach(), STATE)
    assert torch.autograd.gradcheck(lambda *x: total(layer, *x), (u, rate))
    assert torch.autograd.gradgradcheck(lambda *x: total(layer, *x), (u, rate), fast_mode=True)
    values = torch.vmap(lambda x: total(layer, x, rate))(torch.stack([2 * u, u]))
    assert np.allclose(torch.autograd.grad(values[1], u)[0], gradient()[:-1])


@pytest.mark.native
def test_float32_on_the_native_back_end_after_pickling():
    layer = pickle.loads(
        pickle.dumps(gs.as_torch(lambda x, a: np.sin(a * x)[::-1], backend="native"))
    )
    x = leaf(STATE, torch.float32)
    y = layer(x, 2.0)
    y.sum().backward()
    assert y.dtype == torch.float32
    assert np.allclose(x.grad, 2 * np.cos(2 * STATE), atol=1e-6)


def test_complex_numbers_and_unused_results():
    layer = gs.as_torch(lambda z: (z * np.exp(z), np.sqrt(0 * z)))
    assert torch.autograd.gradcheck(lambda z: layer(z)[0], (leaf(1 + 2j, torch.complex128),))


def test_a_function_that_would_differ_in_the_backward_pass_is_refused():
    rng, scale = np.random.default_rng(0), np.ones(3)
    with pytest.raises(gs.TraceError, match="draws random numbers"):
        gs.as_torch(lambda x: x * rng.normal())(leaf(1.0))
    y = gs.as_torch(lambda x: np.sum(scale * x))(leaf(1.0))
    scale += 1
    with pytest.raises(gs.GradsmithError, match="has changed"):
        y.backward()
