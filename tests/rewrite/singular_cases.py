"""More functions with their right derivatives, in the form of hard_cases.py.

guard       a test fills in one point of a smooth function
kink        kinks that cancel, so the function is smooth
  chain       the chain rule meets 0 * inf, though the derivative exists (one-sided at an edge)
fixed       a 0 in the data holds an element constant; this recurs on every call of a fit
range       an intermediate overflows
degenerate  repeated eigenvalues or singular values
cancel      the value is accurate, but the slope's formula cancels
special     SciPy functions and parameters that have no gradient yet
"""

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats

import gradsmith as gs
from tests.rewrite.hard_cases import arr

CASES = []


def case(kind, args, expected, order=1):
    def register(fn):
        CASES.append((kind, fn, args, order, np.asarray(expected, dtype=np.asarray(args[0]).dtype)))
        return fn

    return register


@case("guard", (arr(0, 0, 0), arr(1, 2, 3), arr(2, -1, 5)), [13, 1, -5])
def rotation_vector_at_zero(w, point, probe):
    angle = np.linalg.norm(w)
    axis = w / np.where(angle == 0, 1.0, angle)
    side = np.cross(axis, point)
    turned = point + np.sin(angle) * side + (1 - np.cos(angle)) * np.cross(axis, side)
    return np.sum(probe * turned)


@case("guard", (0.0,), -1 / 3, order=2)
def sine_over_x_patched_at_zero(x):
    return np.where(x == 0, 1.0, np.sin(x) / x)


@case("guard", (0.0, 7.0), np.log(7.0))
def x_log_y_with_zero_shortcut(x, y):
    return np.where(x == 0, 0.0, x * np.log(y))


@case("guard", (0.0, arr(2, 5)), (np.log(2) ** 2 + np.log(5) ** 2) / 2)
def box_cox_at_zero_power(power, y):
    if power == 0:
        return np.sum(np.log(y))
    return np.sum((y**power - 1) / power)


@case("guard", (arr(3, 3),), [0.5, 0.5])
def log_mean_of_equal_temperatures(t):
    return np.where(t[0] == t[1], t[0], (t[0] - t[1]) / np.log(t[0] / t[1]))


@case("kink", (0.0,), -5 / 3, order=2)
def matern_curvature_at_zero_lag(lag):
    s = np.sqrt(5.0) * np.abs(lag)
    return (1 + s + s * s / 3) * np.exp(-s)


@case("kink", (0.0,), 1.0, order=2)
def huber_by_minimum(x):
    inner = np.minimum(np.abs(x), 1.0)
    return 0.5 * inner**2 + (np.abs(x) - inner)


@case("kink", (0.0,), 1.0)
def signed_log(x):
    return np.sign(x) * np.log1p(np.abs(x))


@case("kink", (np.ones((2, 2)), arr(0, 0)), -3 * np.eye(2))
def matern_hessian_at_zero_distance(s, x):
    def kernel(x):
        r = np.sqrt(3.0) * np.linalg.norm(x)
        return (1 + r) * np.exp(-r)

    return np.sum(s * gs.hessian(kernel)(x))


@case("chain", (arr(0, 0, 2),), [0.5, 1.5, 0])
def harmonic_on_the_pole(p):
    polar = np.arccos(p[2] / np.linalg.norm(p))
    azimuth = np.arctan2(p[1], p[0])
    return np.sin(polar) * np.cos(polar) * (np.cos(azimuth) + 3 * np.sin(azimuth))


@case("chain", (arr(0, 0.25, 0.75), np.log(arr(3, 1, 2))), arr(3, 1, 2) / 1.75)
def mixture_with_zero_weight(weights, log_density):
    return scipy.special.logsumexp(np.log(weights) + log_density)


@case("chain", (arr(0, 0, 2), arr(0, 0, 1)), [0, 0, 1])
def squared_geodesic_at_the_target(x, target):
    cosine = np.sum(x * target) / np.linalg.norm(x)
    return np.arccos(np.clip(cosine, -1.0, 1.0)) ** 2 + x[2]


@case("chain", (arr(0, 4),), [-0.5, 0])  # one-sided at 0
def cosine_of_root_then_indexed(x):
    return np.cos(np.sqrt(x))[0]


@case("chain", (arr(1, 2), arr(1, 2)), [1, 1])
def norm_by_dot_scaled_then_squared(x, c):
    d = x - c
    return (np.sqrt(d @ d) / 2) ** 2 + np.sum(x)


@case("range", (arr(800, 0),), [0, -3 * np.exp(-3)])
def gompertz_survival(x):
    return np.sum(np.exp(-3 * np.exp(x)))


@case("range", (arr(800, 0),), [1, 0.5])
def softplus_of_average(x):
    return np.sum(np.log((1 + np.exp(x)) / 2))


E = np.e


@case("range", (arr(1000, 1001, 1000),), arr(1, E, 1) / (2 + E))
def logsumexp_in_a_loop(x):
    total = 0.0
    for v in x:
        total += np.exp(v)
    return np.log(total)


@case("degenerate", (np.diag(arr(2, 2, 1)),), np.diag(arr(2, 2, 1)) / 3)
def svd_put_back_together(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.linalg.norm((u * s) @ vh)


TWICE = np.diag(arr(1, 1, 3))


PROBE = arr([1, 2, 3], [2, 5, 7], [3, 7, 4])


@case("degenerate", (TWICE, PROBE), [[0.0, 0.0, -1.5], [0.0, 0.0, -3.5], [-1.5, -3.5, 0.0]])
def projector_on_a_degenerate_pair(a, probe):
    v = np.linalg.eigh((a + a.T) / 2)[1][:, :2]
    return np.sum(probe * (v @ v.T))


@case("degenerate", (0.0, arr([1, 2], [2, 3])), -8 / 32, order=2)
def matrix_root_curvature(t, direction):
    w, v = np.linalg.eigh(4 * np.eye(2) + t * direction)
    return ((v * np.sqrt(w)) @ v.T)[0, 1]


@case("cancel", (1e-7,), -1e-7 / 3)
def sine_over_x_near_zero(x):
    return np.sin(x) / x


@case("cancel", (1e8,), 1e-24)
def algebraic_sigmoid_tail(x):
    return x / np.sqrt(1 + x * x)


@case("special", (arr(2, 3),), [-0.24086937608755657, 0.15634433641359877])
def betainc_for_its_shapes(p):
    return scipy.special.betainc(p[0], p[1], 0.4)


@case("special", (2.5,), -0.25217540042362785)
def gammainc_for_its_shape(a):
    return scipy.special.gammainc(a, 1.5)


@case("special", (1.5,), 1.6413419363129373)
def bessel_k_for_its_order(order):
    return scipy.special.kv(order, 0.8)


@case("special", (arr(3, 0.05),), [-39.50062305585471, 3240.0249222341877])
def truncated_normal_far_from_its_window(p):
    return scipy.stats.truncnorm.logpdf(0.9, (0 - p[0]) / p[1], (1 - p[0]) / p[1], p[0], p[1])


@case("special", (arr([4, 0], [0, 9]), arr([1, 2], [3, 4])), [[1 / 4, 2 / 5], [3 / 5, 4 / 6]])
def scipy_matrix_root(a, probe):
    return np.sum(probe * np.real(scipy.linalg.sqrtm(a)))


@case(
    "special",
    (arr([2, 1], [0.5, 3]),),
    [[0.2113248654051871, 0.28867513459481287], [0.5773502691896257, 0.7886751345948129]],
)
def spectral_radius(a):
    return np.max(np.abs(np.linalg.eigvals(a)))


TIMES = arr(0, 1, 4)


@case("fixed", (1.0, TIMES), -np.exp(-1) - np.exp(-1 / 4) / 4)
def activation_from_time_zero(k, t):
    return np.sum(np.exp(-k / t))


@case("fixed", (1.0, TIMES), (1 + 4 ** (1 / 3)) / 3)
def cube_root_from_time_zero(k, t):
    return np.sum(np.cbrt(k * t))


@case("fixed", (1.0, TIMES), -1 / 4 - 4 / 25)
def saturation_at_zero_dose(k, dose):
    return np.sum(1 / (1 + k / dose))


@case("range", (800.0,), 4.0)
def log_of_four_exps(x):
    return np.log(np.exp(x) + np.exp(2 * x) + np.exp(3 * x) + np.exp(4 * x))


@case("range", (800.0,), 1.0)
def softplus_split_by_a_branch(x):
    grown = np.exp(x)
    return np.log(1 + grown) if x > -30 else grown


@case("degenerate", (np.eye(2),), [[0, 0], [np.e, 0]])
def matrix_exponential_through_inv(a):
    w, v = np.linalg.eigh(a)
    return (v @ np.diag(np.exp(w)) @ np.linalg.inv(v))[1, 0]


# ---- no derivative exists here, so the conventions must stay


@case("convention", (arr(0, 2),), [0, 1])
def lasso_penalty_at_zero(w):
    return np.sum(np.abs(w))


@case("convention", (0.0,), 0.0)
def guard_that_really_jumps(x):
    return np.where(x == 0, 5.0, 3 * x)
