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

jax = framework("jax")
pytestmark = pytest.mark.frameworks
jnp = jax.numpy
layer = gs.as_jax(simulate)


def total(u, rate):
    found = layer(u, picks=jnp.asarray(PICKS), steps=2, rate=rate)
    return found["energy"] + found["picked"].sum() + 0 * found["largest"]


def close(found, expected):
    return np.allclose(found, expected, rtol=1e-4, atol=1e-5)  # JAX works in float32


def test_jit_grad_and_vmap():
    u = jnp.asarray(STATE)
    value, (du, drate) = jax.jit(jax.value_and_grad(total, (0, 1)))(u, RATE)
    assert close(value, loss(STATE, RATE))
    assert close([*du, drate], gradient())
    batched = jax.vmap(total, (1, None))
    slopes = jax.grad(lambda *x: batched(*x).sum(), (0, 1))(jnp.stack([u, 2 * u], 1), RATE)
    assert close(slopes[0][:, 1], gradient(2 * STATE)[:-1])
    assert close(slopes[1], gradient()[-1] + gradient(2 * STATE)[-1])


@pytest.mark.parametrize("outer, inner", [(jax.jacfwd, jax.grad), (jax.grad, jax.jacfwd)])
def test_forward_mode_and_second_order(outer, inner):
    assert close(
        outer(inner(lambda rate: total(jnp.asarray(STATE), rate)))(RATE), second_for_rate()
    )


def test_complex_cotangents_follow_jax():
    ours = gs.as_jax(lambda z: z * np.exp(z))
    found, expected = (
        jax.vjp(f, jnp.asarray(1 + 2j))[1](jnp.asarray(2 - 1j))
        for f in (ours, lambda z: z * jnp.exp(z))
    )
    assert close(found, expected)


def test_a_setting_that_changes_before_the_backward_pass_is_refused():
    settings = {"shape": "sin"}
    layer = gs.as_jax(lambda x: np.sin(x) if settings["shape"] == "sin" else x)
    _, pullback = jax.vjp(layer, 0.5)
    settings["shape"] = "line"
    with pytest.raises(gs.GradsmithError, match="has changed"):
        pullback(1.0)
