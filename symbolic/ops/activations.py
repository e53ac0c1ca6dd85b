"""Activations and normalisations. All are composites: rules alone define them."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise, Expr, OperandDType, to_float
from gradsmith.symbolic.ops.shape import Axes, without


def to_real(*dtypes: OperandDType) -> tuple[np.dtype, ...]:
    resolved = to_float(*dtypes)
    if resolved[0].kind == "c":
        raise TypeError("activation functions take real numbers, not complex ones")
    return resolved


def _activation(name: str, formula: Callable[..., Expr]) -> Elementwise:
    return Elementwise(name, None, formula, resolve=to_real)


def _real(x: TensorType, *_: TensorType, axes: Axes) -> TensorType:
    return x.with_dtype(to_real(x.dtype)[0])


def _sigmoid(s: ModuleType, x: Expr) -> Expr:
    return 1 / (1 + s.exp(-x))


def _slope(s: ModuleType, x: Expr) -> Expr:
    return _sigmoid(s, x) * _sigmoid(s, -x)


def _higher_slope(s: ModuleType, x: Expr, order: int) -> Expr:
    # In terms of the two tails, which differentiate into each other and keep the result short.
    high, low = s.Dummy(), s.Dummy()
    result = high * low
    for _ in range(order - 1):
        result = s.expand(high * low * (result.diff(high) - result.diff(low)))
    return result.subs({high: _sigmoid(s, x), low: _sigmoid(s, -x)})


def _over_growth(s: ModuleType, y: Expr, x: Expr, of: str) -> Expr:
    """y over the function of x that `of` names: exp, expm1, one_minus_exp, cosh or sinh."""
    shifted = {"expm1": s.exp(x) - 1, "one_minus_exp": 1 - s.exp(x)}
    return y / (shifted[of] if of in shifted else getattr(s, of)(x))


def _exp_share(x: Array, c: Array, k: Array) -> Array:
    low, high = np.exp(np.minimum(x, 0)), np.exp(np.maximum(x, 0))
    return low / (c / high - (0 - k) * low)  # adding k = 0 would lose the sign of a zero


# exp(-|x|), which never overflows. At 0 its derivatives are those from the left.
tail = _activation("tail", lambda s, x: s.Piecewise((s.exp(-x), x > 0), (s.exp(x), True)))
sigmoid = _activation("sigmoid", _sigmoid)
softplus = _activation("softplus", lambda s, x: s.log(1 + s.exp(x)))
silu = _activation("silu", lambda s, x: x * _sigmoid(s, x))
relu = _activation("relu", lambda s, x: s.Max(x, 0))
gelu = _activation("gelu", lambda s, x: x * s.erfc(-x / s.sqrt(2)) / 2)
softsign = _activation("softsign", lambda s, x: x / (1 + s.Abs(x)))
elu = _activation(
    "elu", lambda s, x, alpha: s.Piecewise((x, x > 0), (alpha * (s.exp(x) - 1), True))
)
leaky_relu = _activation(
    "leaky_relu", lambda s, x, slope: s.Piecewise((x, x > 0), (slope * x, True))
)
log_cosh = _activation("log_cosh", lambda s, x: s.log(s.cosh(x)))
over_growth = _activation("over_growth", _over_growth)
over_exp_sum = Elementwise(
    "over_exp_sum", resolve=to_real, reference=lambda y, x, c, k: y / (c + k * np.exp(x))
)
exp_share = Elementwise("exp_share", resolve=to_real, reference=_exp_share)
# Marks an exponent that an analysis has made, so that it is not shifted again.
shifted = _activation("shifted", lambda s, x: x)
log1mexp = _activation("log1mexp", lambda s, x: s.log(1 - s.exp(x)))

# `f_grad` is the first derivative of `f`, and `f_double_grad` the second.
sigmoid_grad = _activation("sigmoid_grad", _slope)
sigmoid_derivative = _activation("sigmoid_derivative", _higher_slope)  # of an order from 2 up
silu_grad = _activation("silu_grad", lambda s, x: _sigmoid(s, x) + x * _slope(s, x))
silu_double_grad = _activation(
    "silu_double_grad", lambda s, x: _slope(s, x) * (2 + x * (1 - 2 * _sigmoid(s, x)))
)
relu_grad = _activation("relu_grad", lambda s, x: s.Piecewise((1, x > 0), (0, True)))
tanh_grad = _activation("tanh_grad", lambda s, x: 1 / s.cosh(x) ** 2)
tanh_double_grad = _activation("tanh_double_grad", lambda s, x: -2 * s.tanh(x) / s.cosh(x) ** 2)


def _logsumexp(x: Array, *, axes: Axes) -> Array:
    return np.logaddexp.reduce(x, axis=axes)


def _log_softmax(x: Array, *, axes: Axes) -> Array:
    x = x - np.nan_to_num(np.max(x, axis=axes, keepdims=True, initial=-np.inf))
    return x - np.expand_dims(_logsumexp(x, axes=axes), axes)


def _logsumexp_grad(x: Array, *, axes: Axes) -> Array:
    is_empty = np.all(x == -np.inf, axis=axes, keepdims=True)
    return np.exp(_log_softmax(np.where(is_empty, 0, x), axes=axes)) * ~is_empty


def _rms_norm(x: Array, eps: Array, *, axes: Axes) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=axes, keepdims=True) + eps)


def _layer_norm(x: Array, eps: Array, *, axes: Axes) -> Array:
    return _rms_norm(x - np.mean(x, axis=axes, keepdims=True), eps, axes=axes)


# These work over the sorted `axes`, of which there is at least one.
logsumexp = Op(
    "logsumexp",
    lambda x, *, axes: _real(x, axes=axes).with_shape(without(x.shape, axes)),
    reference=_logsumexp,
    batches=True,
)
log_softmax = Op("log_softmax", _real, reference=_log_softmax, batches=True)
softmax = Op(
    "softmax", _real, reference=lambda x, *, axes: np.exp(_log_softmax(x, axes=axes)), batches=True
)
# The softmax, but 0 where all the operands are -inf.
logsumexp_grad = Op("logsumexp_grad", _real, reference=_logsumexp_grad, batches=True)
# These take (x, a scalar epsilon), and have no weight or bias.
layer_norm = Op("layer_norm", _real, reference=_layer_norm)
rms_norm = Op("rms_norm", _real, reference=_rms_norm)
