"""The logistic function and its kin. All are composites: rules alone define them."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.node import Op
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.shape import Axes, without


def _sigmoid(s: Any, x: Any) -> Any:
    return 1 / (1 + s.exp(-x))


def _slope(s: Any, x: Any) -> Any:
    return _sigmoid(s, x) * _sigmoid(s, -x)


# exp(-|x|), which never overflows. At 0 its derivatives are those from the left.
tail = Elementwise("tail", None, lambda s, x: s.Piecewise((s.exp(-x), x > 0), (s.exp(x), True)))
sigmoid = Elementwise("sigmoid", None, _sigmoid)
softplus = Elementwise("softplus", None, lambda s, x: s.log(1 + s.exp(x)))
silu = Elementwise("silu", None, lambda s, x: x * _sigmoid(s, x))
relu = Elementwise("relu", None, lambda s, x: s.Max(x, 0))

# `f_grad` is the first derivative of `f`, and `f_double_grad` the second.
sigmoid_grad = Elementwise("sigmoid_grad", None, _slope)
silu_grad = Elementwise("silu_grad", None, lambda s, x: _sigmoid(s, x) + x * _slope(s, x))
silu_double_grad = Elementwise(
    "silu_double_grad", None, lambda s, x: _slope(s, x) * (2 + x * (1 - 2 * _sigmoid(s, x)))
)
relu_grad = Elementwise("relu_grad", None, lambda s, x: s.Piecewise((1, x > 0), (0, True)))
tanh_grad = Elementwise("tanh_grad", None, lambda s, x: 1 / s.cosh(x) ** 2)
tanh_double_grad = Elementwise(
    "tanh_double_grad", None, lambda s, x: -2 * s.tanh(x) / s.cosh(x) ** 2
)


def _logsumexp(x: Any, *, axes: Axes) -> Any:
    return np.logaddexp.reduce(x, axis=axes)


def _log_softmax(x: Any, *, axes: Axes) -> Any:
    x = x - np.max(x, axis=axes, keepdims=True, initial=-np.inf)
    return x - np.expand_dims(_logsumexp(x, axes=axes), axes)


# These work over the sorted `axes`, of which there is at least one.
logsumexp = Op(
    "logsumexp",
    lambda x, *, axes: x.with_shape(without(x.shape, axes)),
    reference=_logsumexp,
    batches=True,
)
log_softmax = Op("log_softmax", lambda x, *, axes: x, reference=_log_softmax, batches=True)
softmax = Op(
    "softmax",
    lambda x, *, axes: x,
    reference=lambda x, *, axes: np.exp(_log_softmax(x, axes=axes)),
    batches=True,
)
