"""Orthogonal polynomials of whole degree, differentiated through their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.ops.partials.taylor import Jet, Orders, jets


def _recurrence(n: np.ndarray, first: Jet, following: Callable[[int, Jet, Jet], Jet]) -> np.ndarray:
    """`following(k, current, previous)` is the polynomial of degree k + 1."""
    is_whole = n % 1 == 0
    result = np.where(is_whole, 0.0, np.nan)
    current, previous = first, Jet({first.origin: 1.0}, first.orders)
    for k in range(1, int(np.max(n, initial=0, where=is_whole)) + 1):
        result = np.where(n == k, current.derivative(), result)
        current, previous = following(k, current, previous), current
    return result


def eval_genlaguerre_derivative(
    n: np.ndarray, alpha: np.ndarray, x: np.ndarray, orders: Orders
) -> np.ndarray:
    _, a, t = jets((n, alpha, x), orders)
    result = _recurrence(
        n, a - t + 1, lambda k, p, q: ((a - t + (2 * k + 1)) * p - (a + k) * q) / (k + 1)
    )
    return np.where(alpha > -1, result, np.nan)


def eval_gegenbauer_derivative(
    n: np.ndarray, alpha: np.ndarray, x: np.ndarray, orders: Orders
) -> np.ndarray:
    _, a, t = jets((n, alpha, x), orders)
    return _recurrence(
        n, a * t * 2, lambda k, p, q: ((a + k) * t * p - (a + (k - 1) / 2) * q) * (2 / (k + 1))
    )


def eval_jacobi_derivative(
    n: np.ndarray, alpha: np.ndarray, beta: np.ndarray, x: np.ndarray, orders: Orders
) -> np.ndarray:
    _, a, b, t = jets((n, alpha, beta, x), orders)
    total, gap = a + b, a - b

    def following(k: int, p: Jet, q: Jet) -> Jet:
        c = total + 2 * k
        rise = (c + 1) * ((c + 2) * c * t + total * gap) * p * 0.5
        return (rise - (a + k) * (b + k) * (c + 2) * q) / ((total + (k + 1)) * c * (k + 1))

    return _recurrence(n, ((total + 2) * t + gap) * 0.5, following)
