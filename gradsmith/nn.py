"""Activations, layers and losses. They work on traced values and on plain arrays alike."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

import gradsmith.rewrite.rules
import gradsmith.symbolic.scipy_api  # noqa: F401  (the two register what the functions below use)
from gradsmith.capture.tracing import is_tracing
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import new_variable, numeric_array
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.numpy_api.arguments import inexact
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.ops.special import xlogy
from gradsmith.symbolic.scipy_api import scipy_special
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "instance_norm",
    "kl_div",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "one_hot",
    "relu",
    "relu6",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "swiglu",
    "tanh",
]

Array: TypeAlias = Any  # a tensor or anything array-like; always a tensor inside a function's body
Axis: TypeAlias = int | tuple[int, ...] | None
Pair: TypeAlias = int | Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


def _on_arrays(function: Function) -> Function:
    """Give `function` tensors for its `Array` arguments, and interpret it if nothing is traced."""
    signature = inspect.signature(function)
    names = [name for name, p in signature.parameters.items() if p.annotation == "Array"]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        arrays = {name: given[name] for name in names if given.get(name) is not None}
        if is_tracing(given):
            return function(**given | {name: as_tensor(x) for name, x in arrays.items()})
        values = {}
        with Scope(isolated=True):
            for name, array in arrays.items():
                if type(array) in (int, float):  # these stay weak
                    given[name] = as_tensor(array)
                    continue
                array = numeric_array(array)
                kind = TensorType(array.shape, array.dtype.newbyteorder("="))
                variable = new_variable(name, kind)
                values[variable], given[name] = np.asarray(array, kind.dtype), Tensor(variable)
            result = function(**given)._node
        return np.array(evaluate([result], values)[0])[()]

    return call  # type: ignore[return-value]


# ---- activations


@_on_arrays
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    return act.sigmoid(x)


@_on_arrays
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x))."""
    return -act.softplus(-inexact(x))


@_on_arrays
def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    return act.softplus(x)


@_on_arrays
def silu(x: Array) -> Array:
    """x * sigmoid(x)."""
    return act.silu(x)


@_on_arrays
def swiglu(x: Array, y: Array = None, *, axis: int = -1) -> Array:
    """silu(x) * y. Without `y`, the two are the halves of `x` along `axis`."""
    if y is None:
        x, y = np.split(x, 2, axis=axis)
    return act.silu(x) * y


@_on_arrays
def tanh(x: Array) -> Array:
    """The same as np.tanh."""
    return np.tanh(x)


@_on_arrays
def gelu(x: Array, approximate: bool | str = False) -> Array:
    """x times the normal distribution function at x, or the usual tanh approximation to that."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    x = inexact(x)
    if approximate in (False, "none"):
        return cast_to(act.gelu(cast_to(x, np.promote_types(x.dtype, np.float32))), x.dtype)
    return x * act.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))


@_on_arrays
def relu(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return act.relu(x)


@_on_arrays
def relu6(x: Array) -> Array:
    """min(relu(x), 6)."""
    return np.minimum(act.relu(x), 6)


@_on_arrays
def leaky_relu(x: Array, negative_slope: Array = 0.01) -> Array:
    """x where it is positive, and negative_slope * x elsewhere."""
    return act.leaky_relu(x, negative_slope)


@_on_arrays
def elu(x: Array, alpha: Array = 1.0) -> Array:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return act.elu(x, alpha)


@_on_arrays
def hardsigmoid(x: Array) -> Array:
    """relu6(x + 3) / 6."""
    return relu6(inexact(x) + 3) / 6


@_on_arrays
def hardswish(x: Array) -> Array:
    """x * hardsigmoid(x)."""
    return x * hardsigmoid(x)


@_on_arrays
def softsign(x: Array) -> Array:
    """x / (1 + |x|)."""
    return act.softsign(x)


@_on_arrays
def softmax(x: Array, axis: Axis = -1) -> Array:
    """exp(x), scaled to sum to 1 along `axis`."""
    return scipy_special.softmax(x, axis)


@_on_arrays
def log_softmax(x: Array, axis: Axis = -1) -> Array:
    """log(softmax(x))."""
    return scipy_special.log_softmax(x, axis)


@_on_arrays
def logsumexp(x: Array, axis: Axis = -1, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) along `axis`."""
    return scipy_special.logsumexp(x, axis, keepdims=keepdims)


# ---- normalisation


def _normalised(op: Any, x: Array, axis: Axis, eps: Array) -> Array:
    x = inexact(x)
    return scipy_special.over_axes(op, x, axis, conform(cast_to(eps, x.dtype), ()))


def _affine(x: Array, weight: Array, bias: Array) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _require_channels(x: Array, least: int = 2) -> None:
    if x.ndim < least:
        raise ShapeError(f"expected at least {least} axes, (batch, channels, ...), not {x.shape}")


def _by_channel(x: Array, *vectors: Array) -> list[Array]:
    """Vectors with a number for each channel of `x`, shaped to broadcast against it."""
    channels, spread = x._type.shape[1:2], (slice(None), *[None] * (x.ndim - 2))
    return [v if v is None or not v.ndim else conform(v, channels)[spread] for v in vectors]


@_on_arrays
def layer_norm(
    x: Array, weight: Array = None, bias: Array = None, *, axis: Axis = -1, eps: Array = 1e-5
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the statistics along `axis`."""
    return _affine(_normalised(act.layer_norm, x, axis, eps), weight, bias)


@_on_arrays
def rms_norm(x: Array, weight: Array = None, *, axis: Axis = -1, eps: Array = 1e-6) -> Array:
    """x / sqrt(mean(x**2) + eps) * weight, with the mean along `axis`."""
    return _affine(_normalised(act.rms_norm, x, axis, eps), weight, None)


@_on_arrays
def batch_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    mean: Array = None,
    var: Array = None,
    eps: Array = 1e-5,
) -> Array:
    """Each channel (axis 1) normalised, by the batch's statistics or by the given ones."""
    _require_channels(x)
    if (mean is None) != (var is None):
        raise ValueError("batch_norm needs both mean and var, or neither")
    if mean is None:
        x = _normalised(act.layer_norm, x, (0, *range(2, x.ndim)), eps)
    else:
        mean, var = _by_channel(x, mean, var)
        x = (x - mean) / np.sqrt(var + eps)
    return _affine(x, *_by_channel(x, weight, bias))


@_on_arrays
def group_norm(
    x: Array, num_groups: int, weight: Array = None, bias: Array = None, *, eps: Array = 1e-5
) -> Array:
    """Each sample normalised over each of `num_groups` equal groups of channels (axis 1)."""
    _require_channels(x)
    batch, channels, *rest = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ShapeError(f"{channels} channels do not divide into {num_groups} groups")
    groups = x.reshape(batch, num_groups, channels // num_groups, *rest)
    x = _normalised(act.layer_norm, groups, tuple(range(2, groups.ndim)), eps).reshape(x.shape)
    return _affine(x, *_by_channel(x, weight, bias))


@_on_arrays
def instance_norm(
    x: Array, weight: Array = None, bias: Array = None, *, eps: Array = 1e-5
) -> Array:
    """Each channel (axis 1) of each sample normalised over the remaining axes."""
    _require_channels(x, 3)
    x = _normalised(act.layer_norm, x, tuple(range(2, x.ndim)), eps)
    return _affine(x, *_by_channel(x, weight, bias))


# ---- layers


def _require_integers(x: Array, what: str) -> None:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {x.dtype}")


@_on_arrays
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """x @ weight + bias, so `weight` has shape (inputs, outputs)."""
    return _affine(x @ weight, None, bias)


@_on_arrays
def dropout(x: Array, mask: Array, p: Array = 0.5) -> Array:
    """x / (1 - p) where `mask` is true, and 0 elsewhere. `p` is the rate of dropping."""
    rate = as_tensor(p)
    if rate._node.is_constant and not rate.ndim and not 0 <= float(rate) <= 1:
        raise ValueError(f"p must lie between 0 and 1, not {float(rate)}")
    return np.where(mask, x / (1 - rate + (rate == 1)), 0)


@_on_arrays
def one_hot(labels: Array, num_classes: int, dtype: Any = float) -> Array:
    """A new last axis that is 1 at each label and 0 elsewhere; all 0 for a label out of range."""
    _require_integers(labels, "labels")
    return (labels[..., None] == np.arange(operator.index(num_classes))).astype(dtype)


@_on_arrays
def embedding(indices: Array, weight: Array) -> Array:
    """The rows of `weight` at `indices`."""
    _require_integers(indices, "the indices, which come before the table,")
    return np.take(weight, indices, axis=0)


def _pair(value: Pair, name: str, least: int) -> tuple[int, ...]:
    pair = tuple(map(operator.index, value if isinstance(value, Sequence) else (value, value)))
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} must be an int or a pair of ints, at least {least}, not {value}")
    return pair


def _windows(
    x: Array, size: Pair, stride: Pair, padding: Pair, dilation: Pair, fill: float
) -> Array:
    """The windows of images (n, c, h, w), as (n, c, window h, window w, output h, output w)."""
    if x.ndim != 4:
        raise ShapeError(
            f"expected images of shape (batch, channels, height, width), not {x.shape}"
        )
    margins = _pair(padding, "padding", 0)
    if any(margins):
        x = np.pad(x, [(0, 0), (0, 0), *[(m, m) for m in margins]], constant_values=fill)
    settings = (
        _pair(size, "the window", 1),
        _pair(stride, "stride", 1),
        _pair(dilation, "dilation", 1),
    )
    for side, (length, step, gap) in enumerate(zip(*settings, strict=True)):
        room = x.shape[side - 2] - gap * (length - 1)
        if type(room) is int and room < 1:
            raise ShapeError(f"a window of {size} does not fit in images of {x.shape[-2:]}")
        starts = range(0, gap * length, gap)
        keys = [(..., slice(i, i + room, step), *[slice(None)] * (1 - side)) for i in starts]
        x = np.stack([x[key] for key in keys], axis=2 + side)
    return x


@_on_arrays
def conv2d(
    x: Array,
    weight: Array,
    bias: Array = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Images (n, c, h, w) cross-correlated with filters (outputs, c / groups, height, width)."""
    if x.ndim != 4 or weight.ndim != 4 or groups < 1 or x.shape[1] != groups * weight.shape[1]:
        raise ShapeError(
            f"conv2d with {groups} group(s) cannot apply filters {weight.shape} to images {x.shape}"
        )
    outputs, span = weight.shape[0], math.prod(weight.shape[1:])
    if outputs % groups:
        raise ShapeError(f"{outputs} filters do not divide into {groups} groups")
    windows = _windows(x, weight.shape[2:], stride, padding, dilation, 0)
    batch, *_, height, width = windows.shape
    columns = windows.reshape(batch, groups, span, height * width)
    result = np.einsum("gos,ngsp->ngop", weight.reshape(groups, outputs // groups, span), columns)
    result = result.reshape(batch, outputs, height, width)
    return _affine(result, None, *_by_channel(result, bias))


@_on_arrays
def max_pool2d(x: Array, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Array:
    """The largest value in each window of images (n, c, h, w). `stride` defaults to the window."""
    stride = kernel_size if stride is None else stride
    return _windows(inexact(x), kernel_size, stride, padding, 1, -np.inf).max(axis=(2, 3))


@_on_arrays
def avg_pool2d(x: Array, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Array:
    """The mean of each window of images (n, c, h, w), padding's zeros included."""
    stride = kernel_size if stride is None else stride
    return _windows(x, kernel_size, stride, padding, 1, 0).mean(axis=(2, 3))


# ---- losses


def _reduced(losses: Array, reduction: str) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else getattr(losses, reduction)()


def _weighted(weights: Array, logs: Array) -> Array:
    """weights * logs, where an impossible event of weight 0 counts for nothing."""
    return weights * np.where((weights == 0) & (logs == -np.inf), 0, logs)


@_on_arrays
def cross_entropy(
    logits: Array, labels: Array, *, axis: int = -1, reduction: str = "mean"
) -> Array:
    """-log(softmax(logits)) at integer labels, or weighted by labels of the logits' own shape."""
    logs = log_softmax(logits, axis)
    if labels.ndim == logits.ndim:
        return _reduced(-_weighted(conform(labels, logs._type.shape), logs).sum(axis), reduction)
    _require_integers(labels, "labels without a class axis")
    logs = np.moveaxis(logs, axis, -1)
    labels = conform(cast_to(labels, np.int64), logs._type.shape[:-1])
    # A negative label must raise like any other out of range, and not count from the end.
    labels = np.where(labels < 0, labels - logs.shape[-1], labels)
    return _reduced(-np.take_along_axis(logs, labels[..., None], -1)[..., 0], reduction)


@_on_arrays
def binary_cross_entropy_with_logits(
    logits: Array, labels: Array, *, reduction: str = "mean"
) -> Array:
    """The cross-entropy of sigmoid(logits) against labels between 0 and 1."""
    logits = inexact(logits)
    labels = conform(
        labels if labels.dtype.kind == "f" else labels.astype(logits.dtype), logits._type.shape
    )
    losses = labels * act.softplus(-logits) + (1 - labels) * act.softplus(logits)
    return _reduced(losses, reduction)


@_on_arrays
def huber_loss(x: Array, target: Array, delta: Array = 1.0, *, reduction: str = "mean") -> Array:
    """Half the squared error, which grows only linearly once it passes `delta`."""
    errors = inexact(x) - target
    return _reduced(scipy_special.huber(cast_to(delta, errors.dtype), errors), reduction)


@_on_arrays
def kl_div(log_q: Array, p: Array, *, reduction: str = "mean") -> Array:
    """p * (log(p) - log_q) for each element, from log probabilities and probabilities."""
    p = inexact(p)
    return _reduced(xlogy(p, p) - _weighted(p, log_q), reduction)
