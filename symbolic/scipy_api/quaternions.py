"""Rotations as unit quaternions (x, y, z, w) on the last axis, with SciPy's signs and ranges.

Functions of a rotation vector's length are series in its square near 0, where the length itself
has no derivative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import checked
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.bodies import repeat
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

_SERIES_TERMS = 6
_SERIES_BELOW = 1e-3  # the first term left out is then below 1e-18
_GIMBAL_LOCK = 1e-7  # SciPy's margin, in radians


@functools.cache
def _product_table() -> np.ndarray:
    """Component k of the product of the units i and j."""
    table = np.zeros((4, 4, 4))
    table[3] = table[:, 3] = np.eye(4)
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        table[i, i, 3], table[i, j, k], table[j, i, k] = -1, 1, -1
    return table


@functools.cache
def _matrix_table() -> np.ndarray:
    """A rotation's matrix as a quadratic form of its quaternion, from `q * v * conjugate(q)`."""
    table = _product_table()
    form = np.einsum("ajm,mbi,b->abij", table[:, :3], table[..., :3], [-1, -1, -1, 1])
    return (form + form.swapaxes(0, 1)).reshape(16, 9) / 2


def _pairs(p: Tensor, q: Tensor) -> Tensor:
    products = p[..., :, None] * q[..., None, :]
    return products.reshape(*products.shape[:-2], 16)


def _squared_length(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdims=True)


def _series(x: Tensor, denominator: Callable[[int], int]) -> Tensor:
    """The sum of `(-x)**k / denominator(k)`."""
    result = 1 / denominator(_SERIES_TERMS - 1)
    for k in reversed(range(_SERIES_TERMS - 1)):
        result = 1 / denominator(k) - x * result
    return as_tensor(result)


def normalised(q: Tensor) -> Tensor:
    squared = _squared_length(q)
    squared = checked(squared, squared > 0, ValueError, "Found zero norm quaternions in `quat`.")
    return q / np.sqrt(squared)


def canonical(q: Tensor) -> Tensor:
    """Of q and -q, the one whose first component that is not 0, from w on, is positive."""
    signs = np.sign(stop_gradient(q)) @ np.array([4.0, 2.0, 1.0, 8.0])
    return q * np.where(signs < 0, -1.0, 1.0)[..., None]


def product(p: Tensor, q: Tensor) -> Tensor:
    return _pairs(p, q) @ _product_table().reshape(16, 4)


def inverse(q: Tensor) -> Tensor:
    return q * np.array([-1.0, -1.0, -1.0, 1.0])


def as_matrix(q: Tensor) -> Tensor:
    return (_pairs(q, q) @ _matrix_table()).reshape(*q.shape[:-1], 3, 3)


def outer_form(matrix: Tensor) -> Tensor:
    """`4 * outer(q, q) - I` for a rotation's matrix. It is linear in the matrix."""
    flat = matrix.reshape(*matrix.shape[:-2], 9)
    return (flat @ _matrix_table().T).reshape(*matrix.shape[:-2], 4, 4)


def _row(outer: Tensor, sizes: Tensor) -> Tensor:
    """The unit vector along the row of largest size."""
    is_chosen = sizes.argmax(-1)[..., None] == np.arange(4)
    row = (outer * is_chosen[..., None]).sum(-2)
    return row / np.sqrt(_squared_length(row))


def top_projector(matrix: Tensor) -> Tensor:
    """`outer(q, q)` for the eigenvector of the largest eigenvalue, which no other may outweigh.

    Unlike `eigh`, repeated squaring is smooth where the other eigenvalues meet. Each squaring
    after the value has settled doubles the order to which the derivatives are right.
    """

    def step(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        power, settled = state
        square = power @ power
        trace = np.trace(square, 0, -2, -1)[..., None, None]
        square = square / trace
        settled = np.where((abs(square - power) > 1e-12).any(), 0, settled + 1)
        return (square, settled), settled < 4

    start = matrix / np.trace(matrix, 0, -2, -1)[..., None, None]
    return repeat(step, (start, as_tensor(np.int64(0))), iterations=64)[0]


def from_matrix(matrix: Tensor, *, orthogonalises: bool) -> Tensor:
    """By Shepperd's method; or the nearest rotation, which is Bar-Itzhack's eigenvector."""
    diagonal, form = np.diagonal(matrix, 0, -2, -1), outer_form(matrix)
    trace = diagonal[..., :1] + diagonal[..., 1:2] + diagonal[..., 2:]
    sizes = np.concatenate([diagonal, trace], -1)
    direct = _row(form + np.eye(4), sizes)
    if not orthogonalises:
        return direct
    message = "Non-positive determinant (left-handed or null coordinate frame) in rotation matrix"
    form = checked(form, np.linalg.det(matrix) > 0, ValueError, message)
    shift = np.sqrt((matrix * matrix).sum((-2, -1), keepdims=True) / 3)
    outer = top_projector(form + shift * np.eye(4))
    is_rotation = np.isclose(matrix @ matrix.mT, np.eye(3), atol=1e-12).all((-2, -1))[..., None]
    nearest = _row(outer, np.where(is_rotation, sizes, np.diagonal(outer, 0, -2, -1)))
    return with_value(np.where(is_rotation, direct, nearest), nearest)


def from_rotvec(vector: Tensor) -> Tensor:
    half = vector / 2
    squared = _squared_length(half)
    is_small = squared < _SERIES_BELOW
    angle, small = np.sqrt(np.where(is_small, 1, squared)), np.where(is_small, squared, 0)
    sinc = _series(small, lambda k: math.factorial(2 * k + 1))
    cosine = _series(small, lambda k: math.factorial(2 * k))
    axis = half * np.where(is_small, sinc, np.sin(angle) / angle)
    return np.concatenate([axis, np.where(is_small, cosine, np.cos(angle))], -1)


def as_rotvec(q: Tensor) -> Tensor:
    q = canonical(q)
    axis, w = q[..., :3], q[..., 3:]
    squared = _squared_length(axis)
    is_small = squared < _SERIES_BELOW
    sine, cosine = np.sqrt(np.where(is_small, 1, squared)), np.where(is_small, w, 1)
    series = _series(squared / (cosine * cosine), lambda k: 2 * k + 1) / cosine
    return 2 * axis * np.where(is_small, series, np.arctan2(sine, w) / sine)


def from_mrp(mrp: Tensor) -> Tensor:
    squared = _squared_length(mrp)
    return np.concatenate([2 * mrp, 1 - squared], -1) / (1 + squared)


def as_mrp(q: Tensor) -> Tensor:
    q = q * np.where(q[..., 3:] < 0, -1.0, 1.0)
    return q[..., :3] / (1 + q[..., 3:])


def _axis_numbers(sequence: str) -> list[int]:
    if not (1 <= len(sequence) <= 3 and any(set(sequence) <= set(x) for x in ("xyz", "XYZ"))):
        raise ValueError(f"Expected up to 3 axes from 'xyz' or from 'XYZ', got {sequence}")
    if any(map(str.__eq__, sequence, sequence[1:])):
        raise ValueError(f"Expected consecutive axes to be different, got {sequence}")
    return ["xyz".index(letter) for letter in sequence.lower()]


def from_euler(sequence: str, angles: Tensor) -> Tensor:
    half, units = angles[..., None] / 2, np.eye(4)
    turns = np.sin(half) * units[_axis_numbers(sequence)] + np.cos(half) * units[3]
    factors = [turns[..., i, :] for i in range(len(sequence))]
    return functools.reduce(product, factors if sequence.isupper() else factors[::-1])


def as_euler(q: Tensor, sequence: str) -> Tensor:
    """By the method of Bernardes and Viollet (2022). At gimbal lock the third angle is 0."""
    if len(sequence) != 3:
        raise ValueError(f"Expected 3 axes, got {sequence}.")
    direction = -1 if sequence.isupper() else 1  # an intrinsic sequence is an extrinsic reversed
    i, j, third = _axis_numbers(sequence)[::direction]
    parity, is_proper = 1 if (j - i) % 3 == 1 else -1, i == third
    a, b, c, d = q[..., 3], q[..., i], q[..., j], parity * q[..., 3 - i - j]
    if not is_proper:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
    mean, spread = np.arctan2(b, a), np.arctan2(d, c)
    is_flat, is_flipped = middle <= _GIMBAL_LOCK, middle >= np.pi - _GIMBAL_LOCK
    mean = np.where(is_flipped, -direction * spread, mean)
    spread = np.where(is_flat, -direction * mean, spread)
    first, last = mean - spread, mean + spread
    ordered = [first, middle, last] if is_proper else [first, middle - np.pi / 2, parity * last]
    angles = np.stack(ordered[::direction], -1)
    return angles - 2 * np.pi * ((angles > np.pi) * 1.0 - (angles < -np.pi))
