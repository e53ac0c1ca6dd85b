"""Seeded operands for library calls, of every dtype, shape and magnitude that is documented."""

from typing import NamedTuple

import numpy as np


class Variant(NamedTuple):
    """What one compilation is for."""

    dtype: str = "f8"
    rows: int = 3
    columns: int = 4
    stack: tuple = ()  # the leading axes of the operands of linear algebra


VARIANTS = [
    *[Variant(dtype) for dtype in ("i8", "f4", "c16", "?", "u1", "i1", "f2", "c8")],
    Variant(rows=1, columns=1),
    Variant(rows=0),
    Variant(columns=0),
    Variant(stack=(2,)),
    Variant(stack=(3,)),
]
REGIMES = ["ordinary", "whole", "huge", "tiny", "mixed", "equal", "infinite", "nan"]


def shapes(variant):
    """The operands that take the variant's dtype."""
    _, n, m, stack = variant
    return {
        **dict.fromkeys("xy", (n, m)),
        **dict.fromkeys("uwe", (m,)),  # `e` is sorted
        **dict.fromkeys("sr", ()),
        **dict.fromkeys("ghj", (40,)),  # for elementwise calls
        **dict.fromkeys("APQ", (*stack, n, n)),  # `P` and `Q` are positive definite, mostly
        "T": (*stack, n + 2, n),
        "W": (*stack, n, m),
        "B": (*stack, n, 2),
        "b": (n,),
        "t": (n + 2,),
        "c": (2, n, m),
        "v": (7,),
    }


OPERANDS = [*shapes(Variant()), "k", "z", "p", "n"]


def _reals(rng, shape, regime, dtype):
    x = np.array(rng.normal(size=shape) * 2)
    reach = 0.65 * np.log10(float(np.finfo(dtype).max))  # squares leave the range
    some = rng.random(shape) < 0.25
    if regime == "whole":
        return np.rint(x * 0.6)
    if regime in ("huge", "tiny"):
        return x * 10 ** (reach if regime == "huge" else -reach)
    if regime == "mixed":
        return x * 10 ** (reach * rng.choice([-1, -0.06, 0, 0.06, 1], shape))
    if regime == "equal":
        return np.full(shape, rng.choice([0.0, 1.0, 4.0, -0.5]))
    if regime == "infinite":
        return np.where(some, np.copysign(np.inf, x), x)
    return np.where(some, np.nan, x) if regime == "nan" else x


def _numbers(rng, shape, regime, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        top = min(limits.max, 10**12) if regime == "huge" else 4
        x = rng.integers(max(limits.min, -top), top, () if regime == "equal" else shape)
        return np.full(shape, x, dtype)
    x = np.array(_reals(rng, shape, regime, dtype), dtype)
    if dtype.kind == "c":
        x.imag = _reals(rng, shape, regime, dtype)
    return x


def operand(name, rng, variant, regime):
    if name == "k":  # positions along a row
        return rng.integers(0, max(variant.columns, 1), variant.columns)
    if name == "z":
        return rng.random((variant.rows, variant.columns)) < (0 if regime == "equal" else 0.6)
    if name == "p":  # probabilities
        ends = rng.choice([0, 1, 0.5, 1e-200, 1 - 1e-12], 40)
        return np.where(rng.random(40) < 0.4 * (regime != "ordinary"), ends, rng.random(40))
    if name == "n":  # counts
        return rng.integers(0, 10**12 if regime == "huge" else 8, 40)
    shape = shapes(variant)[name]
    if name in "PQ" and regime != "equal":
        root = _numbers(rng, shape, "whole", variant.dtype)
        scale = abs(_numbers(rng, (), regime, variant.dtype)) if root.dtype.kind in "fc" else True
        return (root @ root.conj().mT + np.eye(shape[-1], dtype=root.dtype)) * scale
    if name == "e":
        return np.sort(_numbers(rng, shape, regime.replace("nan", "ordinary"), variant.dtype))
    return _numbers(rng, shape, regime, variant.dtype)


def samples(names, rng, variant, regimes, count):
    """Sets of operands: each regime for all of them, and then a regime of its own for each."""
    with np.errstate(all="ignore"):
        for i in range(count):
            chosen = [regimes[i]] * len(names) if regimes[i:] else rng.choice(regimes, len(names))
            yield [operand(name, rng, variant, regime) for name, regime in zip(names, chosen)]
