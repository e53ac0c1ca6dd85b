"""Activations, layers and losses. They work on traced values and on plain arrays alike."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

import gradsmith.rewrite.rules
import gradsmith.symbolic.scipy_api  # noqa: F401  (the two register what the functions below use)
from gradsmith.capture.tracing import is_tracing
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import new_variable, numeric_array
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import DTypeLike, Function, TensorType
from gradsmith.symbolic.numpy_api.arguments import inexact
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops.shape import cast_to, conform
from gradsmith.symbolic.ops.special import xlogy
from gradsmith.symbolic.scipy_api import scipy_special
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

__all__: list[str] = []  # `_on_arrays` adds each public function

Axis: TypeAlias = int | tuple[int, ...] | None
Pair: TypeAlias = int | Sequence[int]

# A name means the same in every function, so each docstring's Parameters section comes from here.
_PARAMETERS = {
    "x y logits log_q target labels indices mask": "array_like",
    "weight": "array_like\n    A layer's weights, or the scale after a normalisation.",
    "bias": "array_like, optional\n    Added last.",
    "mean var": "array_like, optional\n    One number for each channel. Give both or neither.",
    "negative_slope alpha delta p": "float or array_like",
    "eps": "float\n    Added under the square root.",
    "axis": "int\n    A softmax or a normalisation also takes a tuple of axes, or None for all.",
    "approximate": 'bool, "none" or "tanh"',
    "keepdims": "bool\n    Leave the reduced axes, with length 1.",
    "num_classes num_groups groups": "int",
    "dtype": "dtype\n    That of the result.",
    "kernel_size stride padding dilation": "int, or a pair of ints for height and width",
    "reduction": '{"mean", "sum", "none"}\n    How the losses are combined.',
}
_MEANINGS = {name: text for names, text in _PARAMETERS.items() for name in names.split()}


def _with_parameters(docstring: str, names: Iterable[str]) -> str:
    section = "".join(f"{name} : {_MEANINGS[name]}\n" for name in names)
    heading = "Parameters\n----------\n"
    return inspect.cleandoc(docstring).replace("Examples\n", f"{heading}{section}\nExamples\n")


def _on_arrays(function: Function) -> Function:
    """Give `function` tensors for array-like arguments, and interpret it if nothing is traced."""
    signature = inspect.signature(function)
    names = [name for name, p in signature.parameters.items() if p.annotation.startswith("Tensor")]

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

    __all__.append(function.__name__)
    call.__doc__ = _with_parameters(function.__doc__ or "", signature.parameters)
    return call


# ---- activations


@_on_arrays
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)).

    Examples
    --------
    >>> gs.nn.sigmoid([0.0, 800.0])
    array([0.5, 1. ])
    """
    return act.sigmoid(x)


@_on_arrays
def log_sigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)).

    Examples
    --------
    >>> gs.nn.log_sigmoid([-800.0])
    array([-800.])
    """
    return -act.softplus(-inexact(x))


@_on_arrays
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)).

    Examples
    --------
    >>> gs.nn.softplus([800.0])
    array([800.])
    """
    return act.softplus(x)


@_on_arrays
def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x).

    Examples
    --------
    >>> gs.nn.silu([0.0, 50.0])
    array([ 0., 50.])
    """
    return act.silu(x)


@_on_arrays
def swiglu(x: Tensor, y: Tensor | None = None, *, axis: int = -1) -> Tensor:
    """silu(x) * y. Without `y`, the two are the halves of `x` along `axis`.

    Examples
    --------
    >>> gs.nn.swiglu([50.0, 2.0])
    array([100.])
    """
    if y is None:
        x, y = np.split(x, 2, axis=axis)
    return act.silu(x) * y


@_on_arrays
def tanh(x: Tensor) -> Tensor:
    """The same as np.tanh.

    Examples
    --------
    >>> gs.nn.tanh([0.0, 50.0])
    array([0., 1.])
    """
    return np.tanh(x)


@_on_arrays
def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """x times the normal distribution function at x, or the usual tanh approximation to that.

    Examples
    --------
    >>> gs.nn.gelu(1.0)
    np.float64(0.84134...)
    """
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    x = inexact(x)
    if approximate in (False, "none"):
        return cast_to(act.gelu(cast_to(x, np.promote_types(x.dtype, np.float32))), x.dtype)
    return x * act.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))


@_on_arrays
def relu(x: Tensor) -> Tensor:
    """max(x, 0), with slope 0 at 0.

    Examples
    --------
    >>> gs.nn.relu([-1.0, 2.0])
    array([0., 2.])
    """
    return act.relu(x)


@_on_arrays
def relu6(x: Tensor) -> Tensor:
    """min(relu(x), 6).

    Examples
    --------
    >>> gs.nn.relu6([-1.0, 2.0, 9.0])
    array([0., 2., 6.])
    """
    return np.minimum(act.relu(x), 6)


@_on_arrays
def leaky_relu(x: Tensor, negative_slope: Tensor | float = 0.01) -> Tensor:
    """x where it is positive, and negative_slope * x elsewhere.

    Examples
    --------
    >>> gs.nn.leaky_relu([-1.0, 2.0], 0.5)
    array([-0.5,  2. ])
    """
    return act.leaky_relu(x, negative_slope)


@_on_arrays
def elu(x: Tensor, alpha: Tensor | float = 1.0) -> Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere.

    Examples
    --------
    >>> gs.nn.elu([-50.0, 2.0])
    array([-1.,  2.])
    """
    return act.elu(x, alpha)


@_on_arrays
def hardsigmoid(x: Tensor) -> Tensor:
    """relu6(x + 3) / 6.

    Examples
    --------
    >>> gs.nn.hardsigmoid([-3.0, 0.0, 3.0])
    array([0. , 0.5, 1. ])
    """
    return relu6(inexact(x) + 3) / 6


@_on_arrays
def hardswish(x: Tensor) -> Tensor:
    """x * hardsigmoid(x).

    Examples
    --------
    >>> gs.nn.hardswish([1.5, 3.0])
    array([1.125, 3.   ])
    """
    return x * hardsigmoid(x)


@_on_arrays
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|).

    Examples
    --------
    >>> gs.nn.softsign([1.0, 3.0])
    array([0.5 , 0.75])
    """
    return act.softsign(x)


@_on_arrays
def softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`.

    Examples
    --------
    >>> gs.nn.softmax(np.log([1.0, 3.0]))
    array([0.25, 0.75])
    """
    return scipy_special.softmax(x, axis)


@_on_arrays
def log_softmax(x: Tensor, axis: Axis = -1) -> Tensor:
    """log(softmax(x)).

    Examples
    --------
    >>> gs.nn.log_softmax([0.0, 800.0])
    array([-800.,    0.])
    """
    return scipy_special.log_softmax(x, axis)


@_on_arrays
def logsumexp(x: Tensor, axis: Axis = -1, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) along `axis`.

    Examples
    --------
    >>> gs.nn.logsumexp([0.0, 800.0])
    np.float64(800.0)
    """
    result = scipy_special.logsumexp(x, axis, keepdims=keepdims)
    assert isinstance(result, Tensor)  # no sign was asked for
    return result


# ---- normalisation


def _normalised(op: Op, x: Tensor, axis: Axis, eps: Tensor | float) -> Tensor:
    x = inexact(x)
    return scipy_special.over_axes(op, x, axis, conform(cast_to(eps, x.dtype), ()))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _require_channels(x: Tensor, least: int = 2) -> None:
    if x.ndim < least:
        raise ShapeError(f"expected at least {least} axes, (batch, channels, ...), not {x.shape}")


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    """Vectors with a number for each channel of `x`, shaped to broadcast against it."""
    channels, spread = x._type.shape[1:2], (slice(None), *[None] * (x.ndim - 2))
    return [v if v is None or not v.ndim else conform(v, channels)[spread] for v in vectors]


@_on_arrays
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: Axis = -1,
    eps: Tensor | float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the statistics along `axis`.

    Examples
    --------
    >>> gs.nn.layer_norm([1.0, 5.0], eps=0.0)
    array([-1.,  1.])
    """
    return _affine(_normalised(act.layer_norm, x, axis, eps), weight, bias)


@_on_arrays
def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, axis: Axis = -1, eps: Tensor | float = 1e-6
) -> Tensor:
    """x / sqrt(mean(x**2) + eps) * weight, with the mean along `axis`.

    Examples
    --------
    >>> gs.nn.rms_norm([1.0, 7.0], eps=0.0)
    array([0.2, 1.4])
    """
    return _affine(_normalised(act.rms_norm, x, axis, eps), weight, None)


@_on_arrays
def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    eps: Tensor | float = 1e-5,
) -> Tensor:
    """Each channel (axis 1) normalised, by the batch's statistics or by the given ones.

    Examples
    --------
    >>> gs.nn.batch_norm([[1.0], [5.0]], eps=0.0).ravel()
    array([-1.,  1.])
    """
    _require_channels(x)
    if (mean is None) != (var is None):
        raise ValueError("batch_norm needs both mean and var, or neither")
    if mean is None:
        x = _normalised(act.layer_norm, x, (0, *range(2, x.ndim)), eps)
    else:
        mean, var = _by_channel(x, mean, var)
        assert var is not None
        x = (x - mean) / np.sqrt(var + eps)
    return _affine(x, *_by_channel(x, weight, bias))


@_on_arrays
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: Tensor | float = 1e-5,
) -> Tensor:
    """Each sample normalised over each of `num_groups` equal groups of channels (axis 1).

    Examples
    --------
    >>> gs.nn.group_norm([[1.0, 5.0, 0.0, 2.0]], 2, eps=0.0)
    array([[-1.,  1., -1.,  1.]])
    """
    _require_channels(x)
    batch, channels, *rest = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ShapeError(f"{channels} channels do not divide into {num_groups} groups")
    groups = x.reshape(batch, num_groups, channels // num_groups, *rest)
    x = _normalised(act.layer_norm, groups, tuple(range(2, groups.ndim)), eps).reshape(x.shape)
    return _affine(x, *_by_channel(x, weight, bias))


@_on_arrays
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: Tensor | float = 1e-5,
) -> Tensor:
    """Each channel (axis 1) of each sample normalised over the remaining axes.

    Examples
    --------
    >>> gs.nn.instance_norm([[[1.0, 5.0]]], eps=0.0)
    array([[[-1.,  1.]]])
    """
    _require_channels(x, 3)
    x = _normalised(act.layer_norm, x, tuple(range(2, x.ndim)), eps)
    return _affine(x, *_by_channel(x, weight, bias))


# ---- layers


def _require_integers(x: Tensor, what: str) -> None:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {x.dtype}")


@_on_arrays
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias, so `weight` has shape (inputs, outputs).

    Examples
    --------
    >>> gs.nn.linear([1.0, 2.0], [[3.0], [4.0]], 0.5)
    array([11.5])
    """
    return _affine(x @ weight, None, bias)


@_on_arrays
def dropout(x: Tensor, mask: Tensor, p: Tensor | float = 0.5) -> Tensor:
    """x / (1 - p) where `mask` is true, and 0 elsewhere. `p` is the rate of dropping.

    Examples
    --------
    >>> gs.nn.dropout([1.0, 2.0], [True, False], 0.5)
    array([2., 0.])
    """
    rate = as_tensor(p)
    if rate._node.is_constant and not rate.ndim and not 0 <= float(rate) <= 1:
        raise ValueError(f"p must lie between 0 and 1, not {float(rate)}")
    return np.where(mask, x / (1 - rate + (rate == 1)), 0)


@_on_arrays
def one_hot(labels: Tensor, num_classes: int, dtype: DTypeLike = float) -> Tensor:
    """A new last axis that is 1 at each label and 0 elsewhere; all 0 for a label out of range.

    Examples
    --------
    >>> gs.nn.one_hot(1, 3)
    array([0., 1., 0.])
    """
    _require_integers(labels, "labels")
    return (labels[..., None] == np.arange(operator.index(num_classes))).astype(dtype)


@_on_arrays
def embedding(indices: Tensor, weight: Tensor) -> Tensor:
    """The rows of `weight` at `indices`.

    Examples
    --------
    >>> gs.nn.embedding([1], np.eye(2))
    array([[0., 1.]])
    """
    _require_integers(indices, "the indices, which come before the table,")
    return np.take(weight, indices, axis=0)


def _pair(value: Pair, name: str, least: int) -> tuple[int, ...]:
    pair = tuple(map(operator.index, value if isinstance(value, Sequence) else (value, value)))
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} must be an int or a pair of ints, at least {least}, not {value}")
    return pair


def _windows(
    x: Tensor, size: Pair, stride: Pair, padding: Pair, dilation: Pair, fill: float
) -> Tensor:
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
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Images (n, c, h, w) cross-correlated with filters (outputs, c / groups, height, width).

    Examples
    --------
    >>> gs.nn.conv2d(np.ones((1, 1, 2, 3)), np.ones((1, 1, 2, 2)))
    array([[[[4., 4.]]]])
    """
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
def max_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """The largest value in each window of images (n, c, h, w). `stride` defaults to the window.

    Examples
    --------
    >>> gs.nn.max_pool2d(np.arange(8.0).reshape(1, 1, 2, 4), 2)
    array([[[[5., 7.]]]])
    """
    stride = kernel_size if stride is None else stride
    return _windows(inexact(x), kernel_size, stride, padding, 1, -np.inf).max(axis=(2, 3))


@_on_arrays
def avg_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """The mean of each window of images (n, c, h, w), padding's zeros included.

    Examples
    --------
    >>> gs.nn.avg_pool2d(np.arange(8.0).reshape(1, 1, 2, 4), 2)
    array([[[[2.5, 4.5]]]])
    """
    stride = kernel_size if stride is None else stride
    return _windows(x, kernel_size, stride, padding, 1, 0).mean(axis=(2, 3))


# ---- losses


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else getattr(losses, reduction)()


def _weighted(weights: Tensor, logs: Tensor) -> Tensor:
    """weights * logs, where an impossible event of weight 0 counts for nothing."""
    return weights * np.where((weights == 0) & (logs == -np.inf), 0, logs)


@_on_arrays
def cross_entropy(
    logits: Tensor, labels: Tensor, *, axis: int = -1, reduction: str = "mean"
) -> Tensor:
    """-log(softmax(logits)) at integer labels, or weighted by labels of the logits' own shape.

    Examples
    --------
    >>> gs.nn.cross_entropy([[0.0, 0.0]], [1])
    np.float64(0.69314...)
    """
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
    logits: Tensor, labels: Tensor, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of sigmoid(logits) against labels between 0 and 1.

    Examples
    --------
    >>> gs.nn.binary_cross_entropy_with_logits([0.0], [1.0])
    np.float64(0.69314...)
    """
    logits = inexact(logits)
    labels = conform(
        labels if labels.dtype.kind == "f" else labels.astype(logits.dtype), logits._type.shape
    )
    losses = labels * act.softplus(-logits) + (1 - labels) * act.softplus(logits)
    return _reduced(losses, reduction)


@_on_arrays
def huber_loss(
    x: Tensor, target: Tensor, delta: Tensor | float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """Half the squared error, which grows only linearly once it passes `delta`.

    Examples
    --------
    >>> gs.nn.huber_loss([1.0, 3.0], 0.0, reduction="none")
    array([0.5, 2.5])
    """
    errors = inexact(x) - target
    return _reduced(scipy_special.huber(cast_to(delta, errors.dtype), errors), reduction)


@_on_arrays
def kl_div(log_q: Tensor, p: Tensor, *, reduction: str = "mean") -> Tensor:
    """p * (log(p) - log_q) for each element, from log probabilities and probabilities.

    Examples
    --------
    >>> gs.nn.kl_div(np.log([0.5, 0.5]), [1.0, 0.0], reduction="sum")
    np.float64(0.69314...)
    """
    p = inexact(p)
    return _reduced(xlogy(p, p) - _weighted(p, log_q), reduction)
