"""Models whose gradients are matrix calculus, on symbolic tensors or on arrays."""

import numpy as np

import gradsmith as gs

SHAPES = {"X": "nd", "w": "d", "y": "n", "K": "nn", "W": "dk", "b": "k", "Y": "nk", "s": ""}
SIZES = {"n": 4, "d": 3, "k": 2}


def plus_diagonal(K, s):
    return K + np.diag(s + np.zeros_like(K[0]))


def least_squares(w, X, y):
    return np.sum((X @ w - y) ** 2) / 2


def ridge(w, s, X, y):
    return np.mean((X @ w - y) ** 2) + s * (w @ w)


def logistic(w, X, y):
    z = X @ w
    return np.sum(np.log(1 + np.exp(z)) - y * z)


def cross_entropy(w, s, X, y):
    p = 1 / (1 + np.exp(-(X @ w + s)))
    return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))


def gaussian_process(K, s, y):
    C = plus_diagonal(K, s**2)
    return y @ np.linalg.solve(C, y) / 2 + np.linalg.slogdet(C)[1] / 2


def gaussian_process_by_cholesky(s, K, y):
    L = np.linalg.cholesky(plus_diagonal(K, s))
    return np.sum(np.linalg.solve(L, y) ** 2) / 2 + np.sum(np.log(np.diag(L)))


def radial_kernel(s, X, y):
    C = plus_diagonal(np.exp(-np.sum((X[:, None] - X) ** 2, -1) / s**2), 1)
    return y @ np.linalg.inv(C) @ y + np.log(np.linalg.det(C))


def softmax_regression(W, b, X, Y):
    return -np.sum(Y * gs.nn.log_softmax(X @ W + b, axis=1))


def log_determinant(K, X):
    return np.trace(X.T @ K @ X) - np.linalg.slogdet(K)[1]


def tanh_layer(W, b, X, Y):
    return np.sum((np.tanh(X @ W + b) - Y) ** 2)


def rectified_layer(W, b, X, Y):
    return np.sum(np.maximum(X @ W + b, 0) * Y)


def with_intercept(w, X, y):
    return np.sum((X[:, 1:] @ w[1:] + w[0] - y) ** 2)


MODELS = [
    *(least_squares, ridge, logistic, cross_entropy, softmax_regression, with_intercept),
    *(gaussian_process, gaussian_process_by_cholesky, radial_kernel, log_determinant),
    *(tanh_layer, rectified_layer),
]


def names_of(model):
    return model.__code__.co_varnames[: model.__code__.co_argcount]


def tensors_for(model, sizes=None):
    """With named sizes, unless `sizes` gives numbers."""
    return [gs.tensor(x, [(sizes or {}).get(n, n) for n in SHAPES[x]]) for x in names_of(model)]


def arrays_for(model, sizes=SIZES):
    rng = np.random.default_rng(0)
    arrays = {x: rng.normal(size=[sizes[n] for n in shape]) for x, shape in SHAPES.items()}
    arrays["K"] = arrays["K"] / 4 + 3 * np.eye(sizes["n"])  # not symmetric, so transposes show
    arrays["s"] = np.float64(0.8)
    return [arrays[x] for x in names_of(model)]


def differences(model, arrays, position):
    """The gradient for one argument, by central differences of plain NumPy."""
    x = np.asarray(arrays[position])

    def moved(step):
        return model(*arrays[:position], x + step, *arrays[position + 1 :])

    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(moved(h) - moved(-h)) / 2e-6 for h in steps], x.shape)
