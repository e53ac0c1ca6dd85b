"""gs.nn against plain NumPy and SciPy, on arrays and compiled, with gradients by differences."""

import numpy as np
import pytest
from scipy import signal, special

import gradsmith as gs
from gradsmith import nn

RNG = np.random.default_rng(0)
X = 3 * RNG.normal(size=(3, 4))
IMAGES = RNG.normal(size=(2, 4, 5, 6))
FILTERS = RNG.normal(size=(6, 2, 2, 3))
W, B = RNG.normal(size=(2, 4))
LABELS = np.array([2, 0, 3])
P = special.softmax(RNG.normal(size=(3, 4)), axis=1)


def standardised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def by_channel(x):
    return x * W[:, None, None] + B[:, None, None]


def convolved(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    spaced = np.zeros((6, 2, 3, 3))
    spaced[:, :, ::2] = FILTERS
    planes = [
        [signal.correlate(image[o // 3 * 2 :][:2], spaced[o], "valid")[0] + o for o in range(6)]
        for image in padded
    ]
    return np.array(planes)[..., ::2]


def windows(x, size, step):
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::step, ::step]


CASES = {
    "sigmoid": (nn.sigmoid, special.expit),
    "log_sigmoid": (nn.log_sigmoid, special.log_expit),
    "softplus": (nn.softplus, lambda x: np.logaddexp(x, 0)),
    "silu": (nn.silu, lambda x: x * special.expit(x)),
    "swiglu": (nn.swiglu, lambda x: x[:, :2] * special.expit(x[:, :2]) * x[:, 2:]),
    "tanh": (nn.tanh, np.tanh),
    "gelu": (nn.gelu, lambda x: x * special.erfc(-x / 2**0.5) / 2),
    "gelu by tanh": (
        lambda x: nn.gelu(x, approximate=True),
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "relu": (nn.relu, lambda x: x.clip(0)),
    "relu6": (lambda x: nn.relu6(2 * x), lambda x: (2 * x).clip(0, 6)),
    "leaky_relu": (nn.leaky_relu, lambda x: np.maximum(x, x / 100)),
    "elu": (lambda x: nn.elu(x, 2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    "hardsigmoid": (nn.hardsigmoid, lambda x: (x / 6 + 0.5).clip(0, 1)),
    "hardswish": (nn.hardswish, lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    "softsign": (nn.softsign, lambda x: x / (1 + abs(x))),
    "softmax": (nn.softmax, lambda x: special.softmax(x, -1)),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: special.log_softmax(x, 0)),
    "logsumexp": (nn.logsumexp, lambda x: special.logsumexp(x, -1)),
    "layer_norm": (lambda x: nn.layer_norm(x, W, B), lambda x: standardised(x, 1) * W + B),
    "rms_norm": (nn.rms_norm, lambda x: x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6)),
    "linear": (lambda x: nn.linear(x, P.T, B[:3]), lambda x: x @ P.T + B[:3]),
    "dropout": (lambda x: nn.dropout(x, P > 0.2, 0.25), lambda x: x * (P > 0.2) / 0.75),
    "one_hot": (lambda x: x * nn.one_hot(LABELS, 4), lambda x: x * np.eye(4)[LABELS]),
    "embedding": (lambda x: nn.embedding([[2, 2], [0, 1]], x), lambda x: x[[[2, 2], [0, 1]], :]),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS),
        lambda x: -special.log_softmax(x, 1)[range(3), LABELS].mean(),
    ),
    "cross_entropy of probabilities": (
        lambda x: nn.cross_entropy(x, P, reduction="none"),
        lambda x: -(P * special.log_softmax(x, 1)).sum(1),
    ),
    "binary_cross_entropy_with_logits": (
        lambda x: nn.binary_cross_entropy_with_logits(x, P, reduction="sum"),
        lambda x: np.sum(np.logaddexp(0, x) - P * x),
    ),
    "huber_loss": (lambda x: nn.huber_loss(x, P, 2.0), lambda x: special.huber(2, x - P).mean()),
    "kl_div": (lambda x: nn.kl_div(x, P), lambda x: special.rel_entr(P, np.exp(x)).mean()),
}
IMAGE_CASES = {
    "batch_norm": (
        lambda x: nn.batch_norm(x, W, B),
        lambda x: by_channel(standardised(x, (0, 2, 3))),
    ),
    "batch_norm with statistics": (
        lambda x: nn.batch_norm(x, mean=-B / W, var=W**-2, eps=0),
        lambda x: by_channel(x) * np.sign(W)[:, None, None],
    ),
    "group_norm": (
        lambda x: nn.group_norm(x, 2, W, B),
        lambda x: by_channel(standardised(x.reshape(2, 2, -1), 2).reshape(x.shape)),
    ),
    "instance_norm": (nn.instance_norm, lambda x: standardised(x, (2, 3))),
    "conv2d": (lambda x: nn.conv2d(x, FILTERS, np.arange(6), (1, 2), 1, (2, 1), 2), convolved),
    "max_pool2d": (lambda x: nn.max_pool2d(x, 2), lambda x: windows(x, (2, 2), 2).max((4, 5))),
    "avg_pool2d": (
        lambda x: nn.avg_pool2d(x, (3, 2), 1),
        lambda x: windows(x, (3, 2), 1).mean((4, 5)),
    ),
}


@pytest.mark.parametrize("name", CASES | IMAGE_CASES)
def test_value_and_gradient(name):
    (f, reference), x = (CASES | IMAGE_CASES)[name], X if name in CASES else IMAGES
    expected = reference(x)
    np.testing.assert_allclose(f(x), expected, atol=1e-14, strict=True)

    rng = np.random.default_rng(1)
    weights, step = rng.normal(size=expected.shape), 1e-6 * rng.normal(size=x.shape)
    value, gradient = gs.value_and_grad(lambda x: np.sum(weights * f(x)))(x)
    change = np.sum(weights * (reference(x + step) - reference(x - step))) / 2
    np.testing.assert_allclose(value, np.sum(weights * expected))
    np.testing.assert_allclose(np.sum(gradient * step), change, rtol=1e-6)


def test_every_function_has_a_case():
    assert set(nn.__all__) <= {*CASES, *IMAGE_CASES}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", "sigmoid softplus silu gelu relu elu softmax layer_norm".split())
def test_plain_arrays_keep_their_dtype_and_never_warn(name):
    f = getattr(nn, name)
    result = f(np.array([-1000, 0, 1000], ">f4"))
    assert result.dtype == np.float32 and np.isfinite(result).all() and result.flags.writeable
    assert f([1, 2]).dtype == np.float64
    assert type(f(1.0)) is np.float64


def test_classes_that_are_masked_out():
    logits, target = np.array([[0.0, -np.inf, 0.0]]), np.array([[1.0, 0.0, 0.0]])
    value, gradient = gs.value_and_grad(nn.cross_entropy)(logits, target)
    np.testing.assert_allclose([value, *gradient[0]], [np.log(2), -0.5, 0, 0.5])


def test_named_batch_size():
    x = gs.tensor("x", ("n", 4, 5, 6))
    y = nn.max_pool2d(nn.group_norm(nn.conv2d(x, FILTERS, groups=2), 3), 2)
    expected = nn.max_pool2d(nn.group_norm(nn.conv2d(IMAGES, FILTERS, groups=2), 3), 2)
    np.testing.assert_allclose(gs.function([x], y)(IMAGES), expected)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: nn.cross_entropy(X, [0, 1, 4]), IndexError),
        (lambda: nn.cross_entropy(X, [0, 1, -1]), IndexError),
        (lambda: nn.cross_entropy(X, [0.0, 1.0, 2.0]), TypeError),
        (lambda: nn.cross_entropy(X, LABELS[:, None]), gs.ShapeError),
        (lambda: nn.huber_loss(X, P, reduction="median"), ValueError),
        (lambda: nn.conv2d(IMAGES, FILTERS), gs.ShapeError),
        (lambda: nn.max_pool2d(IMAGES, 7), gs.ShapeError),
        (lambda: nn.avg_pool2d(IMAGES, 2, stride=0), ValueError),
        (lambda: nn.group_norm(IMAGES, 3), gs.ShapeError),
        (lambda: nn.batch_norm(IMAGES, mean=W), ValueError),
        (lambda: nn.dropout(X, P > 0, 1.5), ValueError),
        (lambda: nn.embedding(X, LABELS), TypeError),
        (lambda: nn.sigmoid(1j * X), TypeError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()
