"""`scipy.spatial.distance`: distances between the rows of matrices."""

from __future__ import annotations

import numpy as np

from gradsmith.symbolic.errors import ShapeError, TraceError
from gradsmith.symbolic.ir.dims import may_equal
from gradsmith.symbolic.numpy_api.arguments import in_float64
from gradsmith.symbolic.numpy_api.linalg import norm, sum_of_squares
from gradsmith.symbolic.ops import library_kernels
from gradsmith.symbolic.ops.library_kernels import with_value
from gradsmith.symbolic.ops.shape import conform
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor


def _unit_rows(x: Tensor, *, centred: bool) -> Tensor:
    x = x - x.mean(axis=1, keepdims=True) if centred else x
    return x / norm(x, axis=1, keepdims=True)


_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


@overloads("scipy.spatial.distance.cdist")
def cdist(
    XA: Operand, XB: Operand, metric: str = "euclidean", *, p: Operand | None = None
) -> Tensor:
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
        return with_value(library_kernels.cdist(a, b, metric=metric), 1 - u @ v.T)
    differences = a[:, None, :] - b
    if metric == "sqeuclidean":
        return sum_of_squares(differences, (2,))
    if metric == "minkowski" or metric in _ORDERS:
        return norm(differences, _ORDERS.get(metric, p), axis=2)
    raise TraceError(
        f"cdist cannot be traced with the metric {metric!r}; it takes {', '.join(_ORDERS)}, "
        "sqeuclidean, minkowski, cosine and correlation"
    )


@overloads("scipy.spatial.distance.pdist")
def pdist(X: Operand, metric: str = "euclidean", *, p: Operand | None = None) -> Tensor:
    x = as_tensor(X)
    return cdist(x, x, metric, p=p)[np.triu_indices(len(x), 1)]
