"""Norms of vectors and matrices, and distances between rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.numpy_api.arguments import in_float64, some_axes
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import library_kernels
from gradsmith.symbolic.ops.reductions import reduce_max, reduce_min, reduce_sum
from gradsmith.symbolic.ops.shape import (
    Axes,
    cast_to,
    conform,
    filled,
    permute,
    reshape_to,
    without,
)
from gradsmith.symbolic.ops.solving import norm_root
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, snapshot


def _sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum.over(ew.real(x * ew.conjugate(x)) if x.dtype.kind == "c" else x * x, axes)


def _largest(sizes: Any, axes: Axes) -> Tensor:
    shape = sizes._type.shape
    if any(shape[axis] == 0 for axis in axes):
        return filled(0, sizes._type.with_shape(without(shape, axes)))
    return reduce_max.over(sizes, axes)


def _vector_norm(x: Tensor, order: Any, axes: Axes) -> Tensor:
    """Any norm but the Euclidean."""
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    sizes = abs(x)
    if order in (np.inf, -np.inf):
        return _largest(sizes, axes) if order > 0 else reduce_min.over(sizes, axes)
    if order in (0, 1):
        return reduce_sum.over(sizes if order else cast_to(sizes != 0, sizes.dtype), axes)
    total = reduce_sum.over(sizes ** float(order), axes)
    vanishes = ew.equal(total, 0) & (order > 0)
    return ew.where(vanishes, 0, ew.where(vanishes, 1, total) ** (1 / float(order)))


def _matrix_norm(x: Tensor, order: Any, axes: Axes) -> Tensor:
    """Any norm but Frobenius'."""
    x = permute(x, (*without(range(x.ndim), axes), *axes))
    last = (x.ndim - 2,)
    parts: Any
    if order in (2, -2, "nuc"):
        parts = np.linalg.svd(x, compute_uv=False)
    elif order in (1, -1, np.inf, -np.inf):
        parts = reduce_sum.over(abs(x), last if abs(order) == 1 else (x.ndim - 1,))
    else:
        raise ValueError("Invalid norm order for matrices.")
    if order == "nuc":
        return reduce_sum.over(parts, last)
    return _largest(parts, last) if order > 0 else reduce_min.over(parts, last)


def _norm(x: Tensor, order: Any, axes: Axes, keepdims: bool, *, of_matrices: bool) -> Tensor:
    if isinstance(order, Tensor):
        order = order._concrete("a norm's order", "pass a Python int").item()
    x = x if x.dtype.kind in "fc" else cast_to(x, float)
    shape = x._type.shape
    shape = [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes]
    if order in ((None, "fro", "f") if of_matrices else (None, 2)):
        return norm_root(reshape_to(_sum_of_squares(x, axes), shape))
    result = (_matrix_norm if of_matrices else _vector_norm)(x, order, axes)
    return snapshot(reshape_to(result, shape), Form.SCALAR)


@overloads("numpy.linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = as_tensor(x)
    axes = some_axes(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(x, ord, axes, keepdims, of_matrices=len(axes) == 2)


@overloads("numpy.linalg.vector_norm")
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    x = as_tensor(x)
    return _norm(x, ord, some_axes(axis, x.ndim), keepdims, of_matrices=False)


@overloads("numpy.linalg.matrix_norm")
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


def scaled_norm(x: Tensor) -> Tensor:
    """The length of a vector whose squares may leave the range. Powers of 2 scale it exactly."""
    limits, largest = np.finfo(x.dtype), abs(x).max(initial=0)
    one, step = limits.dtype.type(1), limits.dtype.type(2.0 ** (limits.maxexp * 5 // 8))
    is_huge, is_tiny = largest > step**0.5, (largest < step**-0.5) & (largest > 0)
    scale = ew.where(is_huge, step, ew.where(is_tiny, 1 / step, one))
    return scale * norm_root(_sum_of_squares(x / scale, (0,)))


def _unit_rows(x: Tensor, *, centred: bool) -> Tensor:
    x = x - x.mean(axis=1, keepdims=True) if centred else x
    return x / norm(x, axis=1, keepdims=True)


_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


@overloads("scipy.spatial.distance.cdist")
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, p: Any = None) -> Any:
    a, b = in_float64(XA, "cdist"), in_float64(XB, "cdist")
    if a.ndim != 2 or b.ndim != 2 or not may_equal(a._type.shape[1], b._type.shape[1]):
        raise ShapeError(
            "cdist needs two matrices with the same number of columns, not shapes "
            f"{a._type.shape} and {b._type.shape}"
        )
    if p is not None and metric != "minkowski":
        raise TypeError(f"the metric {metric!r} takes no `p`")
    if isinstance(p, int | float) and p <= 0:
        raise ValueError("p must be greater than 0")
    b = conform(b, (b._type.shape[0], a._type.shape[1]))
    if metric in ("cosine", "correlation"):
        u, v = (_unit_rows(x, centred=metric == "correlation") for x in (a, b))
        return library_kernels.with_value(library_kernels.cdist(a, b, metric=metric), 1 - u @ v.T)
    differences = a[:, None, :] - b
    if metric == "sqeuclidean":
        return _sum_of_squares(differences, (2,))
    if metric == "minkowski" or metric in _ORDERS:
        return norm(differences, _ORDERS.get(metric, p), axis=2)
    raise TraceError(
        f"cdist cannot be traced with the metric {metric!r}; it takes {', '.join(_ORDERS)}, "
        "sqeuclidean, minkowski, cosine and correlation"
    )


@overloads("scipy.spatial.distance.pdist")
def pdist(X: Any, metric: Any = "euclidean", *, p: Any = None) -> Tensor:
    x = as_tensor(X)
    return cdist(x, x, metric, p=p)[np.triu_indices(len(x), 1)]
