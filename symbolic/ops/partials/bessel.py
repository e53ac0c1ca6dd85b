"""Bessel functions, differentiated under their contour integrals (DLMF 10.9.18, 10.32.9, 10.32.12).

With an integrand exp(x sinh(w) - v w), or cosh for I, a derivative for the order is a factor -w.
The contours are polygons that leave a saddle point downhill, so the integrands hardly oscillate.
Nothing here depends on whether the order is an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ops.partials.quadrature import (
    NEGLIGIBLE,
    falling_integrals,
    trapezoid_sums,
)
from gradsmith.symbolic.ops.partials.taylor import Orders


class _Factor(NamedTuple):
    """What differentiating puts in front of an integrand."""

    orders: Orders
    slope: Callable[[np.ndarray], np.ndarray]  # of its exponent, for x

    def at(self, w: np.ndarray) -> np.ndarray:
        in_v, in_x = self.orders
        return (-w) ** in_v * self.slope(w) ** in_x if in_x else (-w) ** in_v


def _cosh_minus_one(w: np.ndarray) -> np.ndarray:
    return 2 * np.sinh(0.5 * w) ** 2


def _half_turns(v: np.ndarray) -> np.ndarray:
    """exp(i pi v), with exact zeros at multiples of a half."""
    quarters = np.rint(2 * v)
    whole = np.array([1, 1j, -1, -1j])[np.nan_to_num(quarters % 4).astype(int)]
    return whole * np.exp(1j * np.pi * (v - 0.5 * quarters))


def _from_saddle(
    factor: _Factor,
    v: np.ndarray,
    saddle: np.ndarray,
    curvature: np.ndarray,
    direction: complex,
    length: np.ndarray | float,
) -> np.ndarray:
    """The integral along a ray from a saddle point, over the integrand's value there."""

    def integrand(
        s: np.ndarray, v: np.ndarray, saddle: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        step = direction * s
        exponent = curvature * _cosh_minus_one(step) + v * (np.sinh(step) - step)
        return exponent, [factor.at(saddle + step)]

    scale = 1 / (np.sqrt(np.abs(curvature)) + np.cbrt(v))
    return direction * falling_integrals(integrand, (v, saddle, curvature), scale, length)[0]


def _level(
    factor: _Factor,
    v: np.ndarray,
    start: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    direction: int,
    length: np.ndarray | float = np.inf,
) -> np.ndarray:
    """Along a horizontal ray, on which the exponent is p exp(u) + q exp(-u) - v u, for u = Re w."""

    def integrand(
        s: np.ndarray, v: np.ndarray, start: np.ndarray, p: np.ndarray, q: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        step = direction * s
        return p * np.expm1(step) + q * np.expm1(-step) - v * step, [factor.at(start + step)]

    p, q = weights[0] * np.exp(start.real), weights[1] * np.exp(-start.real)
    scale = 1 / (np.abs(p - q - v) + np.sqrt(np.abs(p + q)) + np.cbrt(v) + 1)
    (integral,) = falling_integrals(integrand, (v, start, p, q), scale, length, factor.orders[1])
    return direction * integral


def _peak(v: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For I and K: the saddle, the curvature there, and the exponent of I less x."""
    saddle, curvature = np.arcsinh(v / x), np.hypot(v, x)
    return saddle, curvature, v * (v / (curvature + x) - saddle)


def _decaying(v: np.ndarray, x: np.ndarray, orders: Orders, scaled: bool) -> np.ndarray:
    """K, for v >= 0: the integral of exp(-x cosh(t)) cosh(v t) over positive t."""
    in_v, in_x = orders

    def integrand(k: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        v, first, step, saddle, p, q = columns
        t = (first + k) * step
        rise, fall = np.expm1(t - saddle), np.expm1(saddle - t)
        mirror = np.expm1(-2 * v * t)
        values = np.exp(v * (t - saddle) - p * rise - q * fall) * (
            mirror if in_v % 2 else 2 + mirror
        )
        values *= (-t) ** in_v
        if in_x:
            slope = -_cosh_minus_one(t) if scaled else -np.cosh(t)
            values = np.where(values == 0, 0.0, values * slope**in_x)
        values[:, :1] *= np.where(first == 0, 0.5, 1.0)
        return values

    saddle, curvature, height = _peak(v, x)
    p, drop = 0.5 * (curvature + v), NEGLIGIBLE + 4 * sum(orders)
    q = 0.25 * x * (x / p)
    step = 1 / np.sqrt(2.4 * curvature + 22 + 4 * sum(orders))
    right = 2 * np.arcsinh(np.sqrt(0.5 * drop) / np.sqrt(curvature))
    left = np.fmin(2 * np.arcsinh(0.5 * np.sqrt(drop / q)), drop / v + np.sqrt(2 * drop / v))
    first = np.floor(np.maximum(saddle - left, 0) / step)
    counts = (saddle + right) / step - first + 2
    total = trapezoid_sums(integrand, (v, first, step, saddle, p, q), counts)
    return 0.5 * step * total * np.exp(-height if scaled else -height - x)


def _growing(v: np.ndarray, x: np.ndarray, orders: Orders, scaled: bool) -> np.ndarray:
    """I, for v >= 0: up from the saddle to Im w = pi, and on to the right."""
    factor = _Factor(orders, _cosh_minus_one if scaled else np.cosh)
    saddle, curvature, height = _peak(v, x)
    up = _from_saddle(factor, v, saddle, curvature, 1j, np.pi)
    top = _half_turns(-v) * _level(factor, v, saddle + 1j * np.pi, (-x / 2, -x / 2), 1)
    shift = 0 if scaled else x
    above = top.imag / np.pi * np.exp(shift - x - curvature - v * saddle)
    half = np.exp(0.5 * (height + shift))  # the whole may overflow where the result does not
    return np.where(up.imag == 0, 0.0, up.imag / np.pi * half * half) + above


def _oscillating(
    v: np.ndarray, x: np.ndarray, orders: Orders, needs_y: bool
) -> tuple[np.ndarray, np.ndarray]:
    """J and Y, for v >= 0. J + iY is an integral from -inf, through the saddle, to inf + i pi."""
    factor, slant = _Factor(orders, np.sinh), np.exp(1j * np.pi / 3)
    root, is_wave = np.sqrt(np.abs(v - x)) * np.sqrt(v + x), x > v
    along = np.where(is_wave, 0.0, np.arcsinh(root / x))
    height = np.where(is_wave, np.arctan2(root, v), 0.0)
    saddle, curvature = along + 1j * height, np.where(is_wave, 1j * root, root)
    wave = np.exp(1j * x) * np.exp(-1j * v * (v / (x + root) + height))  # x stays exact
    peak = np.where(is_wave, wave, np.exp(root - v * along))

    climb = (np.pi - height) / slant.imag
    total = _from_saddle(factor, v, saddle, curvature, slant, climb)
    total -= _from_saddle(factor, v, saddle, curvature, -np.sqrt(1j), np.sqrt(2) * height)
    corner = along + climb * slant.real
    top = _half_turns(-v) * _level(factor, v, corner + 1j * np.pi, (-x / 2, x / 2), 1)
    total = peak * total + top * np.exp(-x * np.sinh(corner) - v * corner)
    if needs_y:  # the part on the real axis, which may overflow where J does not
        foot, weights = -along - height, (x / 2, -x / 2)
        flat = _level(factor, v, foot, weights, 1, 2 * along) - _level(factor, v, foot, weights, -1)
        return total.imag / np.pi, -(
            total.real + flat * np.exp(x * np.sinh(foot) - v * foot)
        ) / np.pi
    return total.imag / np.pi, np.full(v.shape, np.nan)


def _turned(v: np.ndarray, in_v: int) -> list[tuple[int, np.ndarray]]:
    """For Leibniz's rule on exp(i pi v) f(v): each order of f, with what multiplies it."""
    turn = _half_turns(v)
    return [
        (in_v - k, math.comb(in_v, k) * np.pi**k * [1, 1j, -1, -1j][k % 4] * turn)
        for k in range(in_v + 1)
    ]


def _with_limits(result: np.ndarray, v: np.ndarray, x: np.ndarray, in_x: int) -> np.ndarray:
    """Of J or I, which start as x**v. For negative x, nearby orders have no real value."""
    return np.where(x > 0, result, np.where((x == 0) & (v > in_x), 0.0, np.nan))


def _k_derivative(v: np.ndarray, x: np.ndarray, orders: Orders, scaled: bool) -> np.ndarray:
    result = np.where(v < 0, -1.0, 1.0) ** orders[0] * _decaying(np.abs(v), x, orders, scaled)
    return np.where((x == np.inf) & np.isfinite(v), 0.0, np.where(x > 0, result, np.nan))


def _i_derivative(v: np.ndarray, x: np.ndarray, orders: Orders, scaled: bool) -> np.ndarray:
    in_v, in_x = orders
    result, at = _growing(np.abs(v), x, orders, scaled), v < 0
    if at.any():  # I(-v) = I(v) + 2 sin(pi v) K(v) / pi
        for order, weight in _turned(-v[at], in_v):
            for k in range(in_x + 1) if scaled else [in_x]:
                share = math.comb(in_x, k) * (-1) ** (in_x - k) * np.exp(-x[at]) if scaled else 1
                part = share * _decaying(-v[at], x[at], (order, k), False)
                result[at] += np.where(weight.imag == 0, 0.0, 2 / np.pi * weight.imag * part)
        result[at] *= (-1) ** in_v
    return _with_limits(result, v, x, in_x)


def _hankel_derivative(v: np.ndarray, x: np.ndarray, orders: Orders, is_y: bool) -> np.ndarray:
    in_v, in_x = orders
    result, at = np.zeros(v.shape), v < 0
    result[~at] = _oscillating(v[~at], x[~at], orders, is_y)[is_y]
    if at.any():  # H(-v) = exp(i pi v) H(v)
        for order, weight in _turned(-v[at], in_v):
            j, y = _oscillating(-v[at], x[at], (order, in_x), True)
            for_j, for_y = (weight.imag, weight.real) if is_y else (weight.real, -weight.imag)
            result[at] += (-1) ** in_v * (for_j * j + np.where(for_y == 0, 0.0, for_y * y))
    return result


def jv_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return _with_limits(_hankel_derivative(v, x, orders, False), v, x, orders[1])


def yv_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return np.where(x > 0, _hankel_derivative(v, x, orders, True), np.nan)


def iv_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return _i_derivative(v, x, orders, False)


def ive_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return _i_derivative(v, x, orders, True)


def kv_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return _k_derivative(v, x, orders, False)


def kve_derivative(v: np.ndarray, x: np.ndarray, orders: Orders) -> np.ndarray:
    return _k_derivative(v, x, orders, True)
