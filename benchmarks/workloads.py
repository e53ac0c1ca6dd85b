"""The speed workloads: plain NumPy objectives, as their users would write them.

Each entry of WORKLOADS maps a name to ``(objective, make_args)``. The timed job is
the objective's value and its gradient with respect to the first argument, which is
an array or a tuple of arrays. ``make_args(rng)`` builds the arguments, and
``make_args(rng, k)`` makes the largest array, or the loop, about ``k`` times as large.
"""

import numpy as np


def rosenbrock(x):
    return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def logistic(w, X, y):
    z = X @ w
    return np.mean(np.log(1.0 + np.exp(z)) - y * z) + 0.01 * np.sum(w**2)


def logsumexp(a):
    top = np.max(a, axis=-1, keepdims=True)
    return top + np.log(np.sum(np.exp(a - top), axis=-1, keepdims=True))


def silu(x):
    return x / (1.0 + np.exp(-x))


def mlp(params, X, onehot):
    W1, b1, W2, b2, W3, b3 = params
    logits = silu(silu(X @ W1 + b1) @ W2 + b2) @ W3 + b3
    return -np.mean(np.sum(onehot * (logits - logsumexp(logits)), axis=1))


def layer_norm(x):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5)


def transformer_block(params, x):
    Wq, Wk, Wv, W1, W2 = params
    h = layer_norm(x)
    scores = (h @ Wq) @ np.swapaxes(h @ Wk, 1, 2) / 8.0
    x = x + np.exp(scores - logsumexp(scores)) @ (h @ Wv)
    u = layer_norm(x) @ W1
    gelu = 0.5 * u * (1.0 + np.tanh(0.7978845608 * (u + 0.044715 * u**3)))
    return np.mean((x + gelu @ W2) ** 2)


def gaussian_mixture(params, X):
    log_weights, means, log_diag, lower = params
    factors = np.tril(lower, -1) + np.exp(log_diag)[:, :, None] * np.eye(X.shape[1])
    whitened = np.einsum("kij,nkj->nki", factors, X[:, None, :] - means)
    scores = log_weights + np.sum(log_diag, axis=1) - 0.5 * np.sum(whitened**2, axis=2)
    return np.sum(logsumexp(scores)) - X.shape[0] * np.sum(logsumexp(log_weights))


def kmeans(centres, X):
    return np.sum(np.min(np.sum((X[:, None, :] - centres) ** 2, axis=2), axis=1))


def lennard_jones(r):
    eye = np.eye(r.shape[0])
    d2 = np.sum((r[:, None, :] - r[None, :, :]) ** 2, axis=2) + eye
    return 2.0 * np.sum((1.0 - eye) * (d2**-6 - d2**-3))


def gaussian_process(theta, X, y):
    d2 = np.sum((X[:, None, :] - X[None, :, :]) ** 2, axis=2)
    K = np.exp(theta[0] - 0.5 * d2 * np.exp(theta[1])) + np.exp(theta[2]) * np.eye(X.shape[0])
    return 0.5 * y @ np.linalg.solve(K, y) + 0.5 * np.linalg.slogdet(K)[1]


def matrix_chain(W, A, B, v):
    return np.sum((A @ W @ B @ v) ** 2) + np.trace(W @ A)


def heat(u0, target, steps):
    u = u0.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1]
        )
    return np.sum((u - target) ** 2)


def predator_prey(p, observed):
    prey, predators, loss = 1.0, 0.5, 0.0
    for t in range(observed.shape[0]):
        growth = p[0] * prey - p[1] * prey * predators
        if prey > 2.0:
            growth = growth - p[4] * (prey - 2.0) ** 2
        predators = predators + 0.01 * (p[2] * prey * predators - p[3] * predators)
        prey = prey + 0.01 * growth
        loss = loss + (prey - observed[t]) ** 2
    return loss


def spectrum_fit(params, frequency, signal):
    centre, log_width, height, mixing = params
    offset = ((frequency[:, None] - centre) / np.exp(log_width)) ** 2
    profile = mixing / (1.0 + offset) + (1.0 - mixing) * np.exp(-0.693147 * offset)
    return np.sum(np.log(1.0 + (np.sum(height * profile, axis=1) - signal) ** 2))


def truss_energy(position, start, end, rest, load):
    length = np.sqrt(np.sum((position[start] - position[end]) ** 2, axis=1))
    return 0.5 * np.sum((length - rest) ** 2 / rest) - np.sum(load * position)


def item_response(params, answers, seen):
    ability, loading, difficulty = params
    p = 1.0 / (1.0 + np.exp(-(ability @ loading.T - difficulty)))
    likelihood = answers * np.log(p) + (1.0 - answers) * np.log(1.0 - p)
    return 0.5 * np.sum(ability**2) - np.sum(np.where(seen, likelihood, 0.0))


def yield_curve(params, times, flows, prices):
    """Finance: bond prices from a Nelson-Siegel curve for each issuer."""
    level, slope, hump, log_decay = params
    x = times / np.exp(log_decay)[:, None]
    loading = (1.0 - np.exp(-x)) / x
    rate = level[:, None] + slope[:, None] * loading + hump[:, None] * (loading - np.exp(-x))
    return np.sum((np.sum(flows * np.exp(-rate * times), axis=1) - prices) ** 2)


def cox_hazards(beta, X, event):
    """Medicine: the partial likelihood of patients in order of falling survival time."""
    risk = X @ beta
    return -np.sum(event * (risk - np.log(np.cumsum(np.exp(risk), axis=0))))


def antenna_array(params, direction, wanted):
    """Radio engineering: the power pattern of a line of antennas."""
    position, amplitude, phase = params
    angle = 6.283185307 * direction[:, None] * position + phase
    power = np.sum(amplitude * np.cos(angle), axis=1) ** 2
    power = power + np.sum(amplitude * np.sin(angle), axis=1) ** 2
    return np.mean((power - wanted) ** 2)


def denoising(image, noisy):
    """Imaging: smoothed total variation."""
    down, across = image[1:, :-1] - image[:-1, :-1], image[:-1, 1:] - image[:-1, :-1]
    return 0.5 * np.sum((image - noisy) ** 2) + 0.1 * np.sum(np.sqrt(down**2 + across**2 + 1e-4))


def gravity_survey(params, stations, measured):
    """Geophysics: the vertical pull of buried point masses."""
    source, mass = params
    offset = source - stations[:, None, :]
    pull = np.sum(mass * offset[:, :, 2] / np.sum(offset**2, axis=2) ** 1.5, axis=1)
    return np.sum((pull - measured) ** 2)


def topic_model(params, counts):
    """Linguistics: a Poisson factorisation of word counts."""
    log_topics, log_words = params
    rate = np.exp(log_topics) @ np.exp(log_words)
    return np.sum(rate - counts * np.log(rate))


def weights(rng, *shapes):
    return tuple((rng.normal(size=s) / np.sqrt(s[0])).astype(np.float32) for s in shapes)


def lattice(rng, side):
    grid = np.stack(np.meshgrid(*[np.arange(side)] * 3), axis=-1).reshape(-1, 3)
    return 1.1 * grid + 0.05 * rng.normal(size=grid.shape)


def widen(length, k):
    """The side of a square that has ``k`` times the area."""
    return round(length * k**0.5)


WORKLOADS = {
    "rosenbrock_small": (rosenbrock, lambda r, k=1: (r.normal(size=50 * k),)),
    "rosenbrock_large": (rosenbrock, lambda r, k=1: (r.normal(size=1_000_000 * k),)),
    "logistic": (
        logistic,
        lambda r, k=1: (
            r.normal(size=30) / 5,
            r.normal(size=(20_000 * k, 30)),
            r.integers(0, 2, 20_000 * k) * 1.0,
        ),
    ),
    "mlp": (
        mlp,
        lambda r, k=1: (
            weights(r, (64, 128), (128,), (128, 128), (128,), (128, 10), (10,)),
            r.normal(size=(512 * k, 64)).astype(np.float32),
            np.eye(10, dtype=np.float32)[r.integers(0, 10, 512 * k)],
        ),
    ),
    "transformer_block": (
        transformer_block,
        lambda r, k=1: (
            weights(r, (64, 64), (64, 64), (64, 64), (64, 256), (256, 64)),
            r.normal(size=(8 * k, 128, 64)).astype(np.float32),
        ),
    ),
    "gaussian_mixture": (
        gaussian_mixture,
        lambda r, k=1: (
            tuple(0.3 * r.normal(size=s) for s in [(25,), (25, 10), (25, 10), (25, 10, 10)]),
            r.normal(size=(1000 * k, 10)),
        ),
    ),
    "kmeans": (kmeans, lambda r, k=1: (r.normal(size=(50, 16)), r.normal(size=(2000 * k, 16)))),
    "lennard_jones": (lennard_jones, lambda r, k=1: (lattice(r, round(7 * k ** (1 / 6))),)),
    "gaussian_process": (
        gaussian_process,
        lambda r, k=1: (
            np.array([0.1, -0.3, -2.0]),
            r.normal(size=(widen(300, k), 4)),
            r.normal(size=widen(300, k)),
        ),
    ),
    "matrix_chain": (
        matrix_chain,
        lambda r, k=1: (
            *(r.normal(size=(widen(400, k),) * 2) / 20 for _ in range(3)),
            r.normal(size=widen(400, k)),
        ),
    ),
    "heat": (heat, lambda r, k=1: (*(r.normal(size=(widen(128, k),) * 2) for _ in range(2)), 100)),
    "predator_prey": (
        predator_prey,
        lambda r, k=1: (np.array([1.5, 1.0, 1.0, 3.0, 0.2]), 2.0 + r.normal(size=2000 * k)),
    ),
    "spectrum_fit": (
        spectrum_fit,
        lambda r, k=1: (
            (r.uniform(0, 10, 30), r.uniform(-1, 0, 30), r.uniform(size=30), r.uniform(size=30)),
            np.linspace(0, 10, 4000 * k),
            r.uniform(size=4000 * k),
        ),
    ),
    "truss_energy": (
        truss_energy,
        lambda r, k=1: (
            r.normal(size=(10_000 * k, 3)),
            r.integers(0, 5000 * k, 40_000 * k),
            r.integers(5000 * k, 10_000 * k, 40_000 * k),
            r.uniform(1, 2, 40_000 * k),
            r.normal(size=(10_000 * k, 3)),
        ),
    ),
    "item_response": (
        item_response,
        lambda r, k=1: (
            (r.normal(size=(1000 * k, 4)), r.normal(size=(100, 4)) / 2, r.normal(size=100)),
            r.integers(0, 2, (1000 * k, 100)) * 1.0,
            r.uniform(size=(1000 * k, 100)) < 0.8,
        ),
    ),
    "yield_curve": (
        yield_curve,
        lambda r, k=1: (
            tuple(0.02 * r.normal(size=2000 * k) for _ in range(4)),
            r.uniform(0.25, 30, (2000 * k, 40)),
            r.uniform(size=(2000 * k, 40)),
            r.uniform(10, 20, 2000 * k),
        ),
    ),
    "cox_hazards": (
        cox_hazards,
        lambda r, k=1: (
            r.normal(size=12) / 5,
            r.normal(size=(30_000 * k, 12)),
            r.integers(0, 2, 30_000 * k) * 1.0,
        ),
    ),
    "antenna_array": (
        antenna_array,
        lambda r, k=1: (
            (np.arange(64) / 2, r.uniform(size=64) / 8, r.normal(size=64)),
            np.linspace(-1, 1, 2000 * k),
            r.uniform(size=2000 * k),
        ),
    ),
    "denoising": (
        denoising,
        lambda r, k=1: tuple(r.uniform(size=(widen(512, k),) * 2) for _ in range(2)),
    ),
    "gravity_survey": (
        gravity_survey,
        lambda r, k=1: (
            (r.uniform(1, 5, (150, 3)), r.uniform(size=150)),
            r.uniform(0, 6, (1000 * k, 3)) * [1, 1, 0],
            r.uniform(size=1000 * k),
        ),
    ),
    "topic_model": (
        topic_model,
        lambda r, k=1: (
            (r.normal(size=(300 * k, 10)) - 1, r.normal(size=(10, 800)) - 1),
            r.poisson(2.0, (300 * k, 800)) * 1.0,
        ),
    ),
}

# From other fields, and written to see whether gains carry over. They count in no headline figure.
# Nothing was tuned for speed on these six.
UNTUNED = (
    *("yield_curve", "cox_hazards", "antenna_array"),
    *("denoising", "gravity_survey", "topic_model"),
)
OTHER_FIELDS = ("spectrum_fit", "truss_energy", "item_response", *UNTUNED)

# These two write in place or branch on data; the others are straight-line code.
WITH_CONTROL_FLOW = ("heat", "predator_prey")


def warm_up(w, X):
    """Not a workload: each tool runs this first, so that its start-up is not counted."""
    return np.sum(np.tanh(X @ w) ** 2)
