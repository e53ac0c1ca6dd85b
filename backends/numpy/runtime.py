"""Helpers whose source is copied into the generated modules that need them."""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.types import Array, Function
from gradsmith.symbolic.ops.contraction import zero_wins_einsum


def all_finite(x: Array) -> bool:
    """A quick test, which huge finite numbers fail too."""
    if x.size <= 10_000:  # beyond this, BLAS would wake its threads
        return cmath.isfinite(np.vdot(x, x))
    return cmath.isfinite(np.einsum(x, range(x.ndim), ()))


def unthreaded_dot(x: Array, y: Array) -> Array:
    """The dot product of two vectors, in pieces for which BLAS does not wake its threads."""
    total = x[:10_000].dot(y[:10_000])
    for start in range(10_000, len(x), 10_000):
        total += x[start : start + 10_000].dot(y[start : start + 10_000])
    return total


def masked_multiply(g: Array, x: Array, out: Array | None = None) -> Array:
    """g * x, where a zero of g wins over NaN and infinity."""
    return np.multiply(g, x if all_finite(x) else np.where(g == 0, 0, x), out)


def masked_multiply_both(g: Array, h: Array, out: Array | None = None) -> Array:
    """g * h, where a zero of either wins over NaN and infinity."""
    return masked_multiply(g if all_finite(g) else np.where(h == 0, 0, g), h, out)


def masked_divide(g: Array, x: Array, out: Array | None = None) -> Array:
    """g / x, where a zero of g wins over zero and NaN."""
    is_safe = not x.size or x.min() > 0 or np.abs(x).min() > 0
    return np.divide(g, x if is_safe else np.where(g == 0, 1, x), out)


def masked_product(
    product: Function | None,
    spec: str,
    a: Array,
    b: Array,
    masks: tuple[bool, bool],
    out: Array | None = None,
) -> Array:
    """The contraction `spec`, where a zero of a masked operand wins over NaN and infinity."""
    with np.errstate(invalid="ignore"):
        result = product(a, b, out=out) if product else np.einsum(spec, a, b, out=out)
        if all_finite(result):
            return result
        repaired = zero_wins_einsum(spec, a, b, masks).astype(result.dtype)
    if out is None:
        return repaired
    out[...] = repaired
    return out


def keep_where(mask: Array, x: Array, out: Array | None = None) -> Array:
    """np.where(mask, x, 0), as a product of bit patterns, which has no branch to mispredict."""
    bits = f"i{x.itemsize}"
    return np.multiply(x.view(bits), mask, None if out is None else out.view(bits)).view(x.dtype)


def blend(mask: Array, x: Array, y: Array, out: Array | None = None) -> Array:
    """np.where(mask, x, y), on bit patterns, which has no branch to mispredict."""
    bits = f"i{x.itemsize}"
    changes = (x.view(bits) ^ y.view(bits)) * mask
    out = changes if out is None else out.view(bits)
    return np.bitwise_xor(changes, y.view(bits), out).view(x.dtype)


def quick_sign(x: Array, out: Array | None = None) -> Array:
    """np.sign, without its branches."""
    if not all_finite(x):
        return np.sign(x, out)
    signs = (x > 0).view(np.int8) - (x < 0).view(np.int8)
    return np.positive(signs, out, dtype=x.dtype)


def by_rows(function: Function, *operands: Array, out: Array | None = None) -> Array:
    """Call a ufunc with buffers so small that it works on long rows where they are."""
    size = np.setbufsize(256)
    try:
        return function(*operands, out=out)
    finally:
        np.setbufsize(size)


def gather(x: Array, positions: Array, axis: int, out: Array | None = None) -> Array:
    """np.take, which writes straight to `out` only if it need not check the positions."""
    are_valid = positions.min() >= 0 and positions.max() < x.shape[axis]
    return x.take(positions, axis, out, "clip" if are_valid else "raise")


def scatter_add(target: Array, indices: tuple[np.ndarray, ...], values: Array) -> None:
    """np.add.at on the leading axes, by way of its fast one-dimensional case."""
    # That case wants NumPy's own dtype object, which an array loses when it is pickled.
    target, values = target.view(target.dtype.type), values.view(values.dtype.type)
    rows: Any = 0
    for index, length in zip(indices, target.shape, strict=False):
        is_inside = index.size and 0 <= index.min() <= index.max() < length
        if not (target.flags.c_contiguous and is_inside):
            return np.add.at(target, indices, values)
        rows = rows * length + index
    width = math.prod(target.shape[len(indices) :])
    if width > 8:
        rows, width = rows[..., None] * width + np.arange(width), 1
    columns = zip(target.reshape(-1, width).T, values.reshape(-1, width).T, strict=True)
    for column, additions in columns:
        np.add.at(column, rows.ravel(), additions)
    return None


def checked_result(value: Array, shape: tuple[int, ...], dtype: type, op: str) -> Array:
    """A copy of what an op's function returned, which must fit the declared type."""
    value = np.asarray(value)
    kinds = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
    if value.size and kinds.get(value.dtype.kind, 0) > kinds[np.dtype(dtype).kind]:
        raise TypeError(
            f"{op} returned {value.dtype}, but was declared to give {np.dtype(dtype)}; see infer="
        )
    result = np.array(value, dtype, order="C")
    if result.shape != shape:
        raise ShapeError(f"{op} returned shape {result.shape}, but was declared to give {shape}")
    return result[()]


def aligned_bytes(size: int) -> Array:
    """Memory that starts on a cache line, where vector instructions are fastest."""
    raw = np.empty(size + 63, np.uint8)
    return raw[-raw.ctypes.data % 64 :]
