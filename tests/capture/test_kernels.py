"""Classic loop kernels in ordinary in-place NumPy, differentiated unchanged."""

import math

import numpy as np
import pytest

from tests.capture.agreeing import assert_agrees, ops_of

N = 10
_RNG = np.random.default_rng(0)
B = _RNG.normal(size=N)
A = 0.3 * _RNG.normal(size=(N, N)) + 4 * np.eye(N)
KERNELS = []


def kernel(argument):
    return lambda f: KERNELS.append(pytest.param(f, argument, id=f.__name__)) or f


@kernel(A)
def lu(A):
    for i in range(N):
        for j in range(i):
            A[i, j] -= A[i, :j] @ A[:j, j]
            A[i, j] /= A[j, j]
        for j in range(i, N):
            A[i, j] -= A[i, :i] @ A[:i, j]
    return np.sum(A**2)


@kernel(A[::-1].copy())
def elimination_with_pivoting(A):
    b = B.copy()
    for k in range(N - 1):
        p = k + np.argmax(np.abs(A[k:, k]))
        if p != k:
            A[[k, p]] = A[[p, k]]
            b[k], b[p] = b[p], b[k]
        factors = A[k + 1 :, k] / A[k, k]
        A[k + 1 :, k:] -= np.outer(factors, A[k, k:])
        b[k + 1 :] -= factors * b[k]
    x = np.zeros(N)
    for i in reversed(range(N)):
        x[i] = (b[i] - np.dot(A[i, i + 1 :], x[i + 1 :])) / A[i, i]
    return x @ x


@kernel(A @ A.T)
def cholesky(A):
    L = np.zeros_like(A)
    for i in range(N):
        for j in range(i + 1):
            rest = A[i, j] - np.sum(L[i, :j] * L[j, :j])
            L[i, j] = math.sqrt(rest) if i == j else rest / L[j, j]
    return np.sum(L)


@kernel(A)
def gram_schmidt(A):
    Q, R = np.zeros((N, N)), np.zeros((N, N))
    for k in range(N):
        R[k, k] = np.linalg.norm(A[:, k])
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, N):
            R[k, j] = Q[:, k] @ A[:, j]
            A[:, j] -= Q[:, k] * R[k, j]
    return np.sum(R) + B @ Q @ B


@kernel(A)
def gauss_seidel(A):
    x, change = np.zeros(N), np.inf
    while change > 1e-13:
        before = x.copy()
        for i in range(N):
            x[i] = (B[i] - A[i, :i] @ x[:i] - A[i, i + 1 :] @ x[i + 1 :]) / A[i, i]
        change = np.max(np.abs(x - before))
    return np.sum(x**2)


@kernel(A)
def conjugate_gradients(A):
    A = A + A.T
    x, r = np.zeros(N), B.copy()
    p, squared = r.copy(), r @ r
    for _ in range(50):
        Ap = A @ p
        step = squared / (p @ Ap)
        x += step * p
        r -= step * Ap
        previous, squared = squared, r @ r
        if squared < 1e-24:
            break
        p = r + squared / previous * p
    return x @ B


@kernel(A[:3] * 0.1 + [[1], [4], [1]])
def tridiagonal_solve(bands):
    lower, diagonal, upper = bands
    x = B.copy()
    for i in range(1, N):
        w = lower[i] / diagonal[i - 1]
        diagonal[i] -= w * upper[i - 1]
        x[i] -= w * x[i - 1]
    x[-1] /= diagonal[-1]
    for i in range(N - 2, -1, -1):
        x[i] = (x[i] - upper[i] * x[i + 1]) / diagonal[i]
    return np.sum(x**2)


@kernel(np.array([0.9, 0.2, 0.5]))
def kalman_filter(theta):
    F, H = np.array([[theta[0], 0.1], [0.0, 1.0]]), np.array([1.0, 0.0])
    mean, P, log_likelihood = np.zeros(2), np.eye(2), 0.0
    for y in B:
        mean, P = F @ mean, F @ P @ F.T + theta[1] * np.eye(2)
        surprise, variance = y - H @ mean, H @ P @ H + theta[2]
        gain = P @ H / variance
        mean += gain * surprise
        P -= np.outer(gain, H @ P)
        log_likelihood -= 0.5 * (math.log(variance) + surprise**2 / variance)
    return log_likelihood


@kernel(np.array([9.8, 0.3]))
def runge_kutta(p):
    def slope(t, y):
        return np.array([y[1], -p[0] * np.sin(y[0]) - p[1] * y[1] + math.cos(t)])

    path, t, h = np.empty((31, 2)), 0.0, 0.05
    path[0] = 1.0, 0.0
    for n in range(30):
        y = path[n]
        k1 = slope(t, y)
        k2 = slope(t + h / 2, y + h / 2 * k1)
        k3 = slope(t + h / 2, y + h / 2 * k2)
        k4 = slope(t + h, y + h * k3)
        path[n + 1] = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        t += h
    return np.sum(path**2)


@kernel(B)
def leapfrog_wave(u0):
    previous, current, following = u0.copy(), u0.copy(), np.zeros(N)
    for _ in range(20):
        curvature = current[2:] - 2 * current[1:-1] + current[:-2]
        following[1:-1] = 2 * current[1:-1] - previous[1:-1] + 0.25 * curvature
        following[0] = following[-1] = 0
        previous, current, following = current, following, previous
    return np.sum(current**2)


@kernel(B)
def dynamic_time_warping(x):
    cost = np.full((N + 1, N + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, N + 1):
        for j in range(1, N + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (x[i - 1] - A[0, j - 1]) ** 2 + best
    return cost[-1, -1]


@kernel(B)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x @ np.arange(N) ** 2


@kernel(B)
def levinson_durbin(signal):
    r = np.array([signal[k:] @ signal[: N - k] for k in range(N)])
    a, error = np.zeros(N), r[0]
    for k in range(1, N):
        reflection = (r[k] - a[1:k] @ r[k - 1 : 0 : -1]) / error
        a[1:k] -= reflection * a[k - 1 : 0 : -1]
        a[k] = reflection
        error *= 1 - reflection**2
    return error + np.sum(a)


@pytest.mark.parametrize(("f", "argument"), KERNELS)
def test_the_kernel_stays_a_loop_and_its_gradient_matches_differences(f, argument):
    assert_agrees(f, (argument,))
    ops = ops_of(f, argument.copy())
    assert ops.get("scan", 0) + ops.get("while_loop", 0) >= 1
    assert sum(ops.values()) < 200
