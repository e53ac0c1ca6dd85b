"""Checking a function's derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from gradsmith.api.derivatives import grad
from gradsmith.capture import call_traced
from gradsmith.capture.tracebacks import hides_our_frames
from gradsmith.capture.tracing import Function, is_float, is_tracing
from gradsmith.compiler.naming import path_name
from gradsmith.compiler.options import Keywords
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.trees import Tree, flatten_tree

_STEPS = (1e-4, 1e-6, 1e-2)  # relative; a right derivative agrees for at least one
_TOLERANCE = 1e-5


@hides_our_frames
def check_grads(
    f: Function, args: Sequence[Tree], order: int = 2, **keywords: Unpack[Keywords]
) -> None:
    """Raise AssertionError where finite differences disagree with f's derivatives.

    Parameters
    ----------
    f : callable
    args : tuple
        Its arguments. Each float leaf is tried in a fixed random direction, in double precision.
    order : int
        The highest derivative to check.
    **keywords
        As for `jit`.

    Examples
    --------
    >>> gs.check_grads(np.tanh, (np.array([0.5, 1.0]),))
    """
    if not isinstance(args, tuple | list):
        raise TypeError("args must be a tuple of f's arguments, such as (x,)")
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    leaves, structure = flatten_tree(tuple(args))
    places = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    if not places:
        raise TypeError("no argument holds a float; pass a float (1.0, not 1)")
    point = [
        np.asarray(leaves[i]).astype(np.result_type(leaves[i], np.float64))[()] for i in places
    ]
    names = [path_name("argument", structure.paths()[i]).replace("_", " ", 1) for i in places]
    random = np.random.default_rng(0)

    def outputs(values: Sequence[Array]) -> list[Array]:
        tracing = is_tracing(values)
        given = {**dict(enumerate(leaves)), **dict(zip(places, values, strict=True))}
        # Copies, since f may write into them.
        copies = structure.build(x.copy() if hasattr(x, "shape") else x for x in given.values())
        result = call_traced(f, copies, {}) if tracing else f(*copies)
        return [leaf for leaf in flatten_tree(result)[0] if is_float(leaf)]

    function: Function = outputs
    for level in range(1, order + 1):
        results = function(point)
        if not results:
            raise TypeError("f returns no float, so there is nothing to check")
        weights = [_random_like(random, result) for result in results]
        gradient = grad(_weighted(function, weights), **keywords)
        for i, found in enumerate(gradient(point)):
            direction = _random_like(random, point[i]) * np.where(point[i], np.abs(point[i]), 1)
            terms = (np.conj(found) * direction).real
            estimates = [_difference(function, weights, point, i, direction, h) for h in _STEPS]
            if not any(
                abs(terms.sum() - estimate) <= _TOLERANCE * np.linalg.norm(terms) + noise
                for estimate, noise in estimates
            ):
                raise AssertionError(
                    f"the derivative of order {level} for {names[i]} is {terms.sum():.9g} in a "
                    f"random direction, but finite differences give {estimates[0][0]:.9g}"
                )
        function = gradient


def _random_like(random: np.random.Generator, model: Array) -> Array:
    def draw() -> Array:
        # Away from zero, so that no element goes untested.
        return random.choice([-1, 1], np.shape(model)) * random.uniform(0.5, 1.5, np.shape(model))

    return draw() + 1j * draw() if np.iscomplexobj(model) else draw()


def _weighted(function: Function, weights: Sequence[Array]) -> Function:
    def total(values: Sequence[Array]) -> Array:
        return sum(np.sum((x * w).real) for x, w in zip(function(values), weights, strict=True))

    return total


def _difference(
    function: Function, weights: list[Array], point: list[Array], i: int, direction: Array, h: float
) -> tuple[float, float]:
    """A fourth-order estimate of the slope of the weighted outputs, and its rounding error."""
    slope = noise = 0.0
    for offset, factor in ((-2, 1), (-1, -8), (1, 8), (2, -1)):
        moved = [*point[:i], (point[i] + offset * h * direction)[()], *point[i + 1 :]]
        for result, weight in zip(function(moved), weights, strict=True):
            terms = factor / (12 * h) * (np.asarray(result) * weight).real
            slope += terms.sum()
            noise += 4 * np.finfo(np.asarray(result).dtype).eps * np.abs(terms).sum()
    return slope, noise if np.isfinite(noise) else 0.0
