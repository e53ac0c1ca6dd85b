"""Small functions whose gradients other tools get wrong, each with its right answer.

Each stands for a whole kind of fault: fix the kind, not the case.
Order 1 is the gradient for the first argument; order n is a scalar function's n-th derivative.
The answers come from calculus, checked by differences, except for these kinds:
  convention  no derivative exists; see docs/numerics.md
  ieee        the answer is what NumPy's own arithmetic gives
  stabilise   NumPy's value overflows; the answer is the true one
"""

import numpy as np
import scipy.special

CASES = []
INF, NAN = np.inf, np.nan


def arr(*values):
    return np.array(values, dtype=np.float64)


def case(kind, args, expected, order=1):
    def register(fn):
        CASES.append((kind, fn, args, order, np.asarray(expected, dtype=np.asarray(args[0]).dtype)))
        return fn

    return register


# ---- discarded values must not reach the gradient


@case("masked", (arr(-1, 4, 9),), [0, 1 / 4, 1 / 6])
def where_guards_sqrt(x):
    return np.sum(np.where(x > 0, np.sqrt(x), 0.0))


@case("masked", (-2.0,), -12.0, order=2)
def where_second_derivative(x):
    return np.where(x > 0, x * np.sqrt(x), x * x * x)


@case("masked", (arr(2, 1), arr(1, 2, 3), arr(2, NAN, 5)), [14, 6])
def mask_drops_missing_data(p, t, y):
    squared = (p[0] * t + p[1] - y) ** 2
    return np.sum(squared[~np.isnan(y)])


@case("masked", (arr(1, 5),), [0, 1.25])
def sqrt_of_clamped(x):
    return np.sum(np.sqrt(np.maximum(x * x - 9.0, 0.0)))


@case("masked", (arr(1, 1), arr([1, 2], [NAN, 4], [3, 1]), np.array([True, False, True])), [30, 20])
def missing_row_after_matmul(w, X, seen):
    return np.sum(np.where(seen, (X @ w) ** 2, 0.0))


# ---- smooth function, singular textbook formula


@case("singular", (arr(1, 2), arr(1, 2)), [1, 1])
def norm_squared_at_zero(x, centre):
    return np.linalg.norm(x - centre) ** 2 + np.sum(x)


@case("singular", (0.0, arr(5, 3, 2, 7), arr(0, 1, 2, 3)), 3.0)
def polynomial_at_zero(x, coeffs, degrees):
    return np.sum(coeffs * x**degrees)


@case("singular", (arr([2, 3, 4], [2, 0, 5], [0, 0, 7]),), [[12, 8, 6], [0, 10, 0], [0, 0, 0]])
def prod_with_zeros(x):
    return np.sum(np.prod(x, axis=1))


@case("singular", (arr(3, 0, 2, 5),), [1, 39, 0, 0])
def cumprod_with_zero(x):
    return np.sum(np.cumprod(x, axis=0))


@case("singular", (arr([2, 6], [1, 3]),), [[3, -1], [-6, 2]])
def det_of_singular(a):
    return np.linalg.det(a)


@case("singular", (0.0,), -(np.pi**2) / 3, order=2)
def sinc_curvature(x):
    return np.sinc(x)


@case("singular", (arr(0, 0.5), arr(0, 2)), [0, 4])
def xlogy_zero_count(p, counts):
    return np.sum(scipy.special.xlogy(counts, p))


# ---- finite forward value, derivative formula overflows or cancels


@case("range", (arr(-800, 0),), [0, 0.25])
def sigmoid_spelled_out(x):
    return np.sum(1.0 / (1.0 + np.exp(-x)))


@case("range", (45.0,), np.exp(-45.0))
def expit_tail(x):
    return scipy.special.expit(x)


@case("range", (arr(1e-170), arr(2e-170)), [-2e170])
def quotient_of_tiny(x, a):
    return np.sum(a / x)


@case("stabilise", (arr(800, 0),), [1, 0.5])
def softplus_spelled_out(x):
    return np.sum(np.log(1.0 + np.exp(x)))


@case("stabilise", (arr(1000, 1001),), [1 / (1 + np.e), np.e / (1 + np.e)])
def logsumexp_spelled_out(x):
    return np.log(np.sum(np.exp(x)))


# ---- kinks


@case("convention", (arr(4, 1, 4),), [0.5, 0, 0.5])
def max_tie(x):
    return np.max(x)


@case("kink", (0.0,), 0.5)
def stable_softplus_at_zero(x):
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


# ---- indices, shapes, dtypes


@case("indexing", (arr(1, 2, 3), np.array([2, 0, 2, -1])), [2, 0, 18])
def gather_repeated(x, idx):
    return np.sum(x[idx] ** 2)


@case("indexing", (arr(1, 2, 3), np.array([0, 1, 0]), arr(10, 20, 30)), [0, 20, 10])
def scatter_repeated_last_wins(x, idx, weights):
    y = np.zeros_like(x)
    y[idx] = x
    return np.sum(y * weights)


@case("shape", (arr(2, 3),), [1, 1])
def empty_product(x):
    return np.prod(x[:0]) * np.sum(x)


@case("dtype", (np.array([1, 2], dtype=np.float32), arr(0.5, 3)), [1, 12])
def float32_meets_float64(x, w):
    return np.sum(w * x * x)


@case("complex", (arr(0.25, 1.0),), arr(2, -2) * np.sin(0.75))
def real_through_complex(phase):
    return np.abs(np.sum(np.exp(1j * phase))) ** 2


# ---- writes and aliases


@case("inplace", (arr(1, 2),), [18, 36])
def augmented_assign_alias(x):
    a = 2.0 * x
    b = a
    b += x
    return np.sum(a * a)


@case("inplace", (arr(2, 3, 4),), [16, 10, 6])
def recurrence_in_buffer(x):
    y = np.zeros_like(x)
    y[0] = x[0]
    for i in range(1, 3):
        y[i] = y[i - 1] * x[i]
    return np.sum(y)


@case("inplace", (arr(1, 2),), [3, 12])
def out_reuses_operand(x):
    work = x * x
    np.multiply(work, x, out=work)
    return np.sum(work)


@case("inplace", (arr(1, 2),), [4, 4])
def constant_buffer_reused(x):
    scale = np.ones(2)
    first = np.sum(scale * x)
    scale *= 3.0
    return first + np.sum(scale * x)


# ---- Python control flow on data


@case("control", (9.0,), 1 / 6)
def newton_sqrt_while(a):
    root = a
    while np.abs(root * root - a) > 1e-12:
        root = 0.5 * (root + a / root)
    return root


# ---- linear algebra


@case("triangle", (0.5,), -1 / 0.75)
def cholesky_lower_filled(rho):
    lower = np.eye(2) + rho * np.array([[0.0, 0.0], [1.0, 0.0]])
    return 2.0 * np.sum(np.log(np.diag(np.linalg.cholesky(lower))))


@case("degenerate", (arr([4, 0], [0, 4]), arr([1, 2], [2, 3])), arr([1, 2], [2, 3]) / 4)
def matrix_sqrt_repeated_eigenvalue(a, probe):
    w, v = np.linalg.eigh(0.5 * (a + a.T))
    return np.sum(probe * ((v * np.sqrt(w)) @ v.T))


# ---- traps for the optimiser


@case("rewrite", (arr(-3, 2),), [-1 - 2 / 3, 2])
def even_powers_of_negative(x):
    return np.sum(np.sqrt(x**2) + np.log(x**2))


@case("rewrite", (arr(1), arr(1)), [np.log(1e-20)])
def epsilon_inside_log(w, p):
    return np.sum(w * np.log(1.0 - p + 1e-20))


@case("rewrite", (arr(1, 1), arr(49, 60)), [1, 1])
def floor_of_quotient(w, t):
    return np.sum(w * np.floor(t / 49.0))


@case("ieee", (arr(1), arr(1e16), arr(1)), [1])
def compensated_sum_residual(w, big, small):
    return np.sum(w * (small - ((big + small) - big)))
