"""Truncated Taylor series in several variables, as dicts from exponents to coefficients."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

Orders: TypeAlias = tuple[int, ...]
Coefficient: TypeAlias = np.ndarray | float
Series: TypeAlias = dict[Orders, Coefficient]


def exponents_to(orders: Orders) -> list[Orders]:
    return list(np.ndindex(*[order + 1 for order in orders]))


def series_sum(*terms: Series) -> Series:
    total: Series = {}
    for term in terms:
        for key, coefficient in term.items():
            total[key] = total[key] + coefficient if key in total else coefficient
    return total


def series_scaled(factor: Coefficient, f: Series) -> Series:
    return {key: factor * coefficient for key, coefficient in f.items()}


def series_product(f: Series, g: Series, orders: Orders) -> Series:
    total: Series = {}
    for i, left in f.items():
        for j, right in g.items():
            key = tuple(map(operator.add, i, j))
            if all(map(operator.le, key, orders)):
                total[key] = total[key] + left * right if key in total else left * right
    return total


def series_exp(f: Series, orders: Orders) -> Series:
    """The exponential of a series without a constant term."""
    term: Series = {(0,) * len(orders): 1.0}
    total = term
    for power in range(1, sum(orders) + 1):
        term = series_scaled(1 / power, series_product(term, f, orders))
        total = series_sum(total, term)
    return total


def factorials(orders: Orders) -> int:
    return math.prod(map(math.factorial, orders))


def derivative_from(f: Series, orders: Orders) -> np.ndarray:
    return np.asarray(f.get(orders, 0.0) * factorials(orders))


class Jet:
    """A series with arithmetic, so that an ordinary formula gives its own derivatives."""

    __array_ufunc__ = None  # an array leaves its arithmetic with a jet to the jet

    def __init__(self, series: Series, orders: Orders) -> None:
        self.series, self.orders = series, orders
        self.origin = (0,) * len(orders)

    def _series_of(self, other: Jet | Coefficient) -> Series:
        return other.series if isinstance(other, Jet) else {self.origin: other}

    def __add__(self, other: Jet | Coefficient) -> Jet:
        return Jet(series_sum(self.series, self._series_of(other)), self.orders)

    def __sub__(self, other: Jet | Coefficient) -> Jet:
        return self + other * -1.0

    def __mul__(self, other: Jet | Coefficient) -> Jet:
        return Jet(series_product(self.series, self._series_of(other), self.orders), self.orders)

    def __truediv__(self, other: Jet | Coefficient) -> Jet:
        return self * other**-1.0

    def __pow__(self, exponent: float) -> Jet:
        def coefficient(k: int, value: Coefficient) -> Coefficient:
            binomial = math.prod((exponent - i) / (i + 1) for i in range(k))
            return binomial * value ** (exponent - k)

        return self.through(coefficient)

    def exp(self) -> Jet:
        return self.through(lambda k, value: np.exp(value) / math.factorial(k))

    def sin(self) -> Jet:
        def coefficient(k: int, value: Coefficient) -> Coefficient:
            return (-1) ** (k // 2) * (np.cos if k % 2 else np.sin)(value) / math.factorial(k)

        return self.through(coefficient)

    def through(self, coefficient: Callable[[int, Coefficient], Coefficient]) -> Jet:
        """The function whose Taylor coefficients about a value are `coefficient(k, value)`."""
        value = self.series[self.origin]
        change = Jet({k: c for k, c in self.series.items() if any(k)}, self.orders)
        total = Jet({}, self.orders)
        for k in range(sum(self.orders), -1, -1):
            total = total * change + coefficient(k, value)
        return total

    def derivative(self) -> np.ndarray:
        return derivative_from(self.series, self.orders)


def jets(values: Sequence[np.ndarray], orders: Orders) -> list[Jet]:
    """The independent variables, at these values."""
    origin, found = (0,) * len(orders), []
    for i, value in enumerate(values):
        slope: Series = {(*origin[:i], 1, *origin[i + 1 :]): 1.0} if orders[i] else {}
        found.append(Jet({origin: value, **slope}, orders))
    return found


def rising(a: float, count: int) -> float:
    """Pochhammer's symbol."""
    return math.prod(a + k for k in range(count))
