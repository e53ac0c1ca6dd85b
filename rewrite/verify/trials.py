"""What trials share: the numbers tried, and how two results are compared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.errors import GradsmithError
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import topological_order, transform
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Array, TensorType, Type

Values = Mapping[Node, Any]
Sampler = Callable[[np.random.Generator, tuple[int, ...], np.dtype], np.ndarray]

# How an expression says that it does not take some shapes, dtypes or values.
REFUSALS = (GradsmithError, ValueError, TypeError, IndexError, ArithmeticError)


class Trial(NamedTuple):
    compared: bool  # false where nothing was finite, or the reference could not be trusted
    failure: str | None = None
    refusal: str | None = None  # why the rule did not take this case


def is_float(kind: Type) -> bool:
    return isinstance(kind, TensorType) and kind.dtype.kind in "fc"


def resolution(*kinds: Type) -> float:
    """The rounding error of the coarsest of these types."""
    return max([2.0**-52, *[float(np.finfo(k.dtype).eps) for k in kinds if is_float(k)]])


def tolerance(*kinds: Type) -> float:
    """The relative error allowed: 1e-10 in float64 and 4e-5 in float32."""
    return resolution(*kinds) ** 0.64


def singular_points(dtype: np.dtype) -> list[float]:
    """Kinks, zeros of denominators, and the tails where formulas cancel or leave the range."""
    if np.finfo(dtype).bits < 64:
        sizes = [1e-25, 1e-9, 1e-4, 0.5, 1 - 2**-13, 1, 2, 3, 6, 10, 20, 45, 80, 95, 1e4, 1e25]
    else:
        sizes = [1e-170, 1e-20, 1e-8, 0.5, 1 - 2**-30, 1, 2, 3, 6, 20, 45, 300, 710, 800, 1e170]
    return [0.0, *sizes, *[-size for size in sizes]]


def _between(low: float, high: float) -> Sampler:
    return lambda rng, shape, dtype: rng.uniform(low, high, shape)


def _sprinkled(points: Callable[[np.dtype], Sequence[float]], share: float) -> Sampler:
    def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        special = rng.choice(points(dtype), shape)
        return np.where(rng.random(shape) < share, special, rng.uniform(-2, 2, shape))

    return sample


# Between them these meet the domain of every function.
ORDINARY = [_between(-2, 2), _between(0.1, 0.9), _between(1.2, 3)]
WIDE = [_between(-12, 12), _between(-150, 150)]
TIES = _sprinkled(lambda _: [0.0, 0.0, 1.0, -1.0], 1)
NOT_FINITE = [_sprinkled(lambda _: [0.0, -0.0, np.inf, -np.inf, np.nan], p) for p in (0.15, 0.6)]
EXTREME = [
    *[_sprinkled(singular_points, share) for share in (0.3, 0.9)],
    _between(995, 1000),
    _between(-1000, -995),
]


def _dominant(*, symmetric: bool, negative: int) -> Sampler:
    """Well-conditioned square matrices, with so many negative eigenvalues."""

    def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        x = rng.uniform(-1, 1, shape)
        if not _is_square(shape):
            return x
        signs = np.where(np.arange(shape[-1]) < negative, -1, 1)
        return ((x + x.swapaxes(-1, -2)) / 2 if symmetric else x) + np.diag(signs * (shape[-1] + 1))

    return sample


def _is_square(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2]


_NEGATIVE = _between(-3, -0.1)
_MATRICES = [_dominant(symmetric=s, negative=n) for s in (True, False) for n in (0, 1, 2)]


def general_for(operands: Sequence[Node]) -> list[Sampler]:
    """Negative numbers, and matrices definite or not, symmetric or not, of either determinant."""
    has_matrix = any(_is_square(x.type.shape) for x in operands)
    return [_NEGATIVE, *_MATRICES] if has_matrix else [_NEGATIVE]


def _singular(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    x = _MATRICES[0](rng, shape, dtype)
    if _is_square(shape) and shape[-1]:
        x[..., -1, :] = x[..., -1] = 0
    return x


def singular_for(operands: Sequence[Node]) -> list[Sampler]:
    """Matrices that are singular whatever the rounding."""
    return [_singular] if any(_is_square(x.type.shape) for x in operands) else []


def _constants(roots: Sequence[Node]) -> list[float]:
    filled = (fill_value(node) for node in topological_order(roots))
    return [float(x) for x in filled if x is not None and x.dtype.kind in "iuf"]


def at_thresholds(roots: Sequence[Node]) -> Sampler:
    """The expressions' own constants, where comparisons tie, and halves, where rounding does."""
    own = [x for x in _constants(roots) if abs(x) < 1e3]
    return _sprinkled(lambda _: [*own, *own, -1.5, -0.5, 0.5, 1.5, 2.5], 1)


def in_branches(roots: Sequence[Node]) -> list[float]:
    """Points on both sides of each constant, and so in each branch that one of them may choose."""
    sizes = {abs(x) for x in _constants(roots) if 1e-100 < abs(x) < 1e100}
    near = [size * factor for size in sizes for factor in (0.4, 0.999, 1.001, 2.5)]
    return sorted({0.0, *[sign * x for x in (*near, 1e-20, 45, 300) for sign in (1, -1)]})


def draw(rng: np.random.Generator, kind: TensorType, sampler: Sampler = ORDINARY[0]) -> Any:
    shape, dtype = kind
    if dtype.kind in "biu":
        value = rng.integers(0, 2 if dtype.kind == "b" else 4, shape)
    elif dtype.kind == "c":
        value = sampler(rng, shape, dtype) + 1j * rng.uniform(-1, 1, shape)
    else:
        value = sampler(rng, shape, dtype)
    return np.asarray(value).astype(dtype)[()]


def opened(outputs: Sequence[Node], keep: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`outputs` with composites decomposed once, and not on every evaluation."""

    def expand(node: Node) -> Node:
        if node.op.kernel is not None or not node.op.decompositions or keep(node):
            return node
        expansion = node.op.decompositions[0].expand(node)
        return transform([expansion], expand, {x: x for x in node.operands})[0]

    return transform(outputs, expand)


def has_reference(node: Node) -> bool:
    return node.op.reference is not None


def agree(found: Any, expected: Any, relative: float, absolute: Any = 0) -> Any:
    """Which elements are equal, both NaN, or close."""
    if np.asarray(expected).dtype.kind not in "fc":
        return np.asarray(found == expected)
    close = np.isfinite(expected) & (abs(found - expected) <= relative * abs(expected) + absolute)
    return close | (found == expected) | (np.isnan(found) & np.isnan(expected))


def described(
    values: Values, at: int | tuple[int, ...] | None = None, shape: Shape | None = None
) -> str:
    """The inputs of a trial; only the element `at` of those that have this shape."""

    def shown(value: Array) -> str:
        value = np.asarray(value)
        value = value[at] if at is not None and value.shape == shape else value
        return f"{value.dtype.name}({np.array2string(np.asarray(value), separator=', ')})"

    inputs = [(x, value) for x, value in values.items() if isinstance(x.type, TensorType)]
    return ", ".join(f"{x.attrs.name} = {shown(value)}" for x, value in inputs)
