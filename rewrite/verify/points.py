"""Operands that the user chose for a rule's trials, and values near them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradsmith.rewrite.verify.trials import Sampler
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Array

Operands = tuple[object, ...]


def _within(radius: float) -> Sampler:
    return lambda rng, shape, dtype: rng.uniform(-radius, radius, shape)


AROUND_POINT = [_within(radius) for radius in (0, 1e-4, 1e-3, 1e-3)]  # relative changes


class Point(NamedTuple):
    values: dict[Node, Array]
    fixed: set[Node]

    def sample(self, rng: np.random.Generator, changes: Sampler) -> dict[Node, Array]:
        """Values nearby, with the same signs, zeros and symmetry."""
        found = {}
        for node, value in self.values.items():
            x = np.asarray(value)
            if x.dtype.kind in "fc" and node not in self.fixed:
                change = changes(rng, x.shape, x.dtype)
                if x.ndim > 1 and np.array_equal(x, x.swapaxes(-1, -2).conj()):
                    change = (change + change.swapaxes(-1, -2)) / 2
                x = (x * (1 + change)).astype(x.dtype)
            found[node] = x[()]
        return found

    def steps(self) -> list[dict[Node, Any]]:
        """Scales for finite differences: absolute ones, and relative ones for far-out values."""
        absolute = {node: float(node not in self.fixed) for node in self.values}
        return [absolute, {node: absolute[node] * abs(x) for node, x in self.values.items()}]


def checked_points(at: Iterable[object]) -> list[Operands]:
    """Each item as a tuple of operands, with arrays for all but text, None, bools and ints."""
    points = []
    for item in at:
        given = item if isinstance(item, tuple) else (item,)
        is_all_ints = all(type(x) is int for x in given)
        points.append(tuple(_operand(x, as_float=is_all_ints) for x in given))
    if not points:
        raise ValueError("at= takes a list with one tuple of operands for each point")
    return points


def _operand(value: object, *, as_float: bool) -> object:
    if isinstance(value, str | int | None) and not as_float:
        return value
    array = np.asarray(value)
    is_typed = isinstance(value, np.ndarray | np.generic)
    return array.astype(float) if array.dtype.kind == "i" and not is_typed else array
