"""Models that the analyses must get right, in many spellings: `model(m, p, *data)`."""

import numpy as np

TIMES = np.array([0.0, 1.0, 4.0])
EDGES = np.array([-np.inf, 0.5, 2.0, np.inf])
DESIGN = np.array([[0.0, 0.0], [1.0, 0.0], [0.5, 2.0]])


def root_in_a_loop(m, p, t):
    total = 0.0
    for time in t:
        total = 0.5 * total + p[1] * m.sqrt(p[0] * time)
    return total


def root_after_a_loop(m, p, t):
    spread = 0.0 * t
    for _ in range(3):
        spread = spread * p[1] + p[0] * t
    return m.cbrt(spread)


def root_of_a_list(m, p, t):
    spreads = []
    for i in range(50):
        spreads.append(p[0] * t[i % 3])
    return m.sqrt(np.array(spreads))


def root_in_a_branch(m, p, t):
    scaled = t / p[0]
    if p[1] > 0:
        return (p[1] * scaled) ** 0.3
    return scaled


def barrier_from_a_branch(m, p, t):
    barrier = p[0] / t if p[1] > 0 else t * p[0]
    return m.exp(-barrier * p[1])


def growth_from_nothing(m, p, t):
    mass = t[0]
    for _ in range(4):
        mass = mass + 0.1 + (mass / p[0]) ** (p[1] / 4)
    return mass


def fitted(model):
    """The residuals make the cotangent depend on the parameters."""
    return lambda m, p, *data: (p[0] * model(m, p, *data) + p[1] - 0.3) ** 2


# These take TIMES.
FIXED = {
    "activation": lambda m, p, t: m.exp(-p[0] / t),
    "scaled activation": lambda m, p, t: m.exp(p[1] - (p[0] + 1) / (8.3 * t)),
    "activation by a reciprocal": lambda m, p, t: m.exp(-p[0] * (1 / t)),
    "activation by a power": lambda m, p, t: m.exp(-p[0] * t ** -p[1]),
    "activation over a logged scale": lambda m, p, t: m.exp(-p[0] / t / m.exp(p[1])),
    "root over a logged scale": lambda m, p, t: m.sqrt(t / m.exp(p[0])),
    "root over a logistic": lambda m, p, t: m.sqrt(p[0] * t / (p[1] + p[0] * m.exp(p[1]))),
    "cube root": lambda m, p, t: m.cbrt(t * p[0] * p[1]),
    "root of a sum": lambda m, p, t: m.sqrt(p[0] * t + p[1] * t**2),
    "root of a running sum": lambda m, p, t: m.sqrt(np.cumsum(p[0] * t) / p[1]),
    "root of a rise": lambda m, p, t: m.sqrt(p[1] * (1 - m.exp(-p[0] * t))),
    "root of a versine": lambda m, p, t: m.sqrt(1 - m.cos(p[0] * t)),
    "root after a lag": lambda m, p, t: m.sqrt(p[0] * m.maximum(t - p[1], 0)),
    "root of an outer product": lambda m, p, t: m.sqrt(np.outer(p, t)),
    "saturation": lambda m, p, t: p[1] / (1 + p[0] / t),
    "hill": lambda m, p, t: 1 / (1 + (p[0] / t) ** p[1]),
    "hill of two": lambda m, p, t: 1 / (p[1] + (p[0] / t) ** 2),
    "hill by logarithms": lambda m, p, t: m.expit(p[1] * (m.log(t) - m.log(p[0]))),
    "weibull": lambda m, p, t: m.exp(-((t / p[0]) ** (p[1] / 4))),
    "power by logarithms": lambda m, p, t: m.exp(p[1] * m.log(p[0] * t)),
    "diffusion front": lambda m, p, t: m.erfc(p[0] / (2 * m.sqrt(p[1] * t))),
    "lognormal": lambda m, p, t: m.ndtr((m.log(t) - p[0]) / p[1]),
    "angle": lambda m, p, t: m.arctan(p[0] / (p[1] * t)),
    "brillouin": lambda m, p, t: m.tanh(p[0] * p[1] / t),
    "planck": lambda m, p, t: p[1] / (m.exp(p[0] / t) - 1),
    "fermi": lambda m, p, t: 1 / (m.exp((p[0] - p[1]) / t) + 1),
    "mixture": lambda m, p, t: m.logsumexp(m.log(p[0] * t) + p[1] * t),
    "root in a loop": root_in_a_loop,
    "root after a loop": root_after_a_loop,
    "root of a list": root_of_a_list,
    "root in a branch": root_in_a_branch,
    "barrier from a branch": barrier_from_a_branch,
    "growth from nothing": growth_from_nothing,
}
FIXED_ELSEWHERE = {
    "root of a design": (lambda m, p, x: m.sqrt(x @ p), DESIGN),
    "root of a basis": (lambda m, p, x: m.cbrt(m.tanh(x * p[0]) @ p), DESIGN),
    "root of columns": (lambda m, p, x: (p[0] * x[:, 0] + p[1] * x[:, 1]) ** 0.7, DESIGN),
    "scaled distance": (lambda m, p, x: m.exp(-m.sqrt(np.sum(x**2 / p**2, axis=1))), DESIGN),
    "normal bins": (lambda m, p, e: m.log(np.diff(m.ndtr((e - p[0]) / p[1]))), EDGES),
    "logistic bins": (
        lambda m, p, e: m.log(m.expit(p[1] * (e[1:] - p[0])) - m.expit(p[1] * (e[:-1] - p[0]))),
        EDGES,
    ),
    "censored": (lambda m, p, e: m.exp(-p[0] * e[1:-1]) - m.exp(-p[0] * e[2:] * p[1]), EDGES),
}


def total_in_a_loop(m, x):
    total = 0.0
    for v in x:
        total += m.exp(v)
    return m.log(total)


def total_in_a_long_loop(m, x):
    total = 0.0
    for i in range(40):
        total += m.exp(x[i % 2] - i)
    return m.log(total / 40)


def total_in_a_while_loop(m, x):
    total, v = m.exp(x[1]), x[0]
    while v > x[0] - 2.5:
        total, v = 0.5 * total + 2 * m.exp(v + x[1] / 1e3), v - 1
    return m.log(total)


def total_under_a_condition(m, x):
    total = 0.0
    for i in range(2):
        for v in x:
            if v > x[0] - 5:
                total = total + m.exp(v - i)
    return m.exp(x[0]) / total


def mixture_in_a_loop(m, x):
    density = 0 * x
    for i in range(3):
        density = density + (i + 1) * m.exp(-((x - i / 99) ** 2) / 999) + m.exp(-(x**2) / 998)
    return m.log(density)


def total_of_exps_made_before(m, x):
    grown, total = m.exp(x), 0.0
    for i in range(2):
        total += (i + 1) * grown[i]
    return m.log(total)


def exps_written_in_a_loop(m, x):
    grown = 0 * x
    for i in range(2):
        grown[i] = m.exp(x[i])
    return m.log(np.sum(grown))


def exps_in_a_list(m, x):
    grown = []
    for i in range(50):
        grown.append(2 * m.exp(x[i % 2] - i))
    return m.log(np.sum(np.array(grown)))


def forward_algorithm(m, x):
    belief = np.array([0.5, 0.5]) * m.exp(x)
    for i in range(3):
        belief = (belief @ np.array([[0.9, 0.1], [0.0, 1.0]])) * m.exp(x - i)
    return m.log(np.sum(belief))


def exp_before_a_branch(m, x):
    grown = m.exp(x[0])
    return m.log(1 + grown) if x[0] > -30 else grown


def sum_from_a_branch(m, x):
    total = m.exp(x[0]) + 2 * m.exp(x[1]) if x[0] < x[1] else m.exp(x[0])
    return m.log(total)


MATRIX = np.array([[1.0, 0.5, 0.0], [0.25, 0.0, 2.0]])
# These are tried where exp(x) overflows, where it underflows, and in between.
SCALED = {
    "four terms": lambda m, x: m.log(m.exp(x[0]) + m.exp(x[1]) + m.exp(x[0] - 1) + m.exp(x[1] / 2)),
    "average": lambda m, x: m.log((1 + m.exp(x)) / 2),
    "scaled softplus": lambda m, x: m.log(2 + 3 * m.exp(x)),
    "log1p of a multiple": lambda m, x: m.log1p(x**2 * m.exp(x)),
    "log1p of a sum": lambda m, x: m.log(1 + np.sum(m.exp(x))),
    "difference": lambda m, x: m.log(m.exp(x[1]) - m.exp(x[0])),
    "stacked": lambda m, x: m.log(np.sum(np.array([m.exp(x[0]), 3 * m.exp(x[1])]))),
    "product of sums": lambda m, x: m.log((m.exp(x[0]) + m.exp(x[1])) * np.sum(m.exp(x))),
    "likelihood": lambda m, x: m.log(np.prod(0.3 * m.exp(x) + 0.7 * m.exp(x[::-1] - 1))),
    "root of a sum": lambda m, x: m.log(m.sqrt(np.sum(m.exp(x) ** 2))),
    "decibels": lambda m, x: m.log10(10 ** x[0] + 10 ** x[1] + 1),
    "running sum": lambda m, x: m.log(np.cumsum(m.exp(x))),
    "weights": lambda m, x: m.log(np.dot(x**2, m.exp(x))),
    "matrix": lambda m, x: m.log(m.exp(x) @ MATRIX),
    "rows of weights": lambda m, x: m.log(np.mean(m.exp(x) * MATRIX.T, axis=1, keepdims=True)),
    "spin one": lambda m, x: m.log(1 + 2 * m.cosh(x)) + m.sinh(x) / (1 + 2 * m.cosh(x)),
    "two matrices": lambda m, x: m.log(m.exp(x[:, None] + MATRIX).T @ m.exp(MATRIX + x[0])),
    "offset": lambda m, x: x[1] / (x[0] ** 2 + m.exp(x)),
    "share": lambda m, x: m.exp(x[0]) / (m.exp(x[0]) + 2 * m.exp(x[1]) + m.exp(x[1] - 1)),
    "responsibility": lambda m, x: (x**2 * m.exp(x) / np.sum(x**2 * m.exp(x)))[0],
    "boltzmann mean": lambda m, x: np.sum(x * m.exp(x)) / np.sum(m.exp(x)),
    "density": lambda m, x: 3 * m.exp(x) / (2 + m.exp(x)) ** 2,
    "richards": lambda m, x: (1 + 2 * m.exp(x)) ** -0.3,
    "ratio": lambda m, x: m.exp(x[0]) / m.exp(x[1]),
    "fin": lambda m, x: 2 * m.sinh(x[0]) / m.cosh(x[1]),
    "einstein": lambda m, x: x**2 * m.exp(x) / (m.exp(x) - 1) ** 2,
    "gompertz": lambda m, x: m.exp(-3 * m.exp(x)),
    "gompertz with a rate": lambda m, x: x[0] * m.exp(-(x[1] ** 2) * m.expm1(x) ** 2 / 1e6),
    "gumbel": lambda m, x: m.exp(x - m.exp(x)),
    "tanh of exp": lambda m, x: m.tanh(2 * m.exp(x) - 1),
    "total in a loop": total_in_a_loop,
    "total in a long loop": total_in_a_long_loop,
    "total in a while loop": total_in_a_while_loop,
    "total under a condition": total_under_a_condition,
    "mixture in a loop": mixture_in_a_loop,
    "total of exps made before": total_of_exps_made_before,
    "exps written in a loop": exps_written_in_a_loop,
    "exps in a list": exps_in_a_list,
    "selection": lambda m, x: m.log(np.sum((x**2 * m.exp(x))[x > x[0] - 1])),
    "forward algorithm": forward_algorithm,
    "exp before a branch": exp_before_a_branch,
    "sum from a branch": sum_from_a_branch,
}


def huber(m, x):
    distance = m.norm(x) / 2
    return 0.5 * distance**2 if distance < 1 else distance - 0.5


def squares_in_a_loop(m, x):
    distance, total = m.sqrt(x @ x), 0.0
    for i in range(3):
        total += (distance * (i + 1)) ** 2
    return total


def lengths(m, x):
    return m.norm(x[:, None] * MATRIX, axis=0)


# These are tried at 0.
POWERS = {
    "scaled": lambda m, x: (2 * m.norm(x) / 3) ** 2,
    "by a dot": lambda m, x: (m.sqrt(x @ x) / 2) ** 2,
    "apart": lambda m, x: -m.norm(x) * (x[0] + 2) / 3 * m.norm(x),
    "twice": lambda m, x: ((m.norm(x) / (1 + x[1])) ** 2) ** 2 + x[0],
    "two norms": lambda m, x: (m.norm(x) / m.norm(x + 1)) ** 2,
    "viewed": lambda m, x: (lengths(m, x)[1:, None] / MATRIX[0, :2]) ** 2,
    "dotted": lambda m, x: lengths(m, x) @ lengths(m, x),
    "magnitude": lambda m, x: (m.abs(x) / 0.7) ** 2 + (3 * m.abs(x)) ** 4,
    "hypotenuse": lambda m, x: (m.hypot(x[0], 2 * x[1]) / 3) ** 2,
    "fourth root": lambda m, x: (2 * np.sum(x**2) ** 0.25) ** 4,
    "huber": huber,
    "squares in a loop": squares_in_a_loop,
    "stacked": lambda m, x: np.array([m.norm(x), 3 * m.norm(x[:1]) / (1 + x[1])]) ** 2,
}

# Each with its points and its data.
ALL = {
    **{f"fixed: {name}": (fitted(f), [[2, 1.25]], TIMES) for name, f in FIXED.items()},
    **{f"fixed: {name}": (fitted(f), [[2, 1.25]], x) for name, (f, x) in FIXED_ELSEWHERE.items()},
    **{
        f"scaled: {name}": (f, [[offset + 0.25, offset + 1] for offset in (900, -900, 0)])
        for name, f in SCALED.items()
    },
    **{f"powers: {name}": (f, [[0, 0]]) for name, f in POWERS.items()},
}
