"""SciPy's calls that only place the elements of vectors in a matrix, or back.

SciPy itself arranges the elements' positions, which are then looked up.
"""

from __future__ import annotations

import pkgutil

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import checked, refuse_unless, static
from gradsmith.symbolic.numpy_api.registration import computes
from gradsmith.symbolic.tracer.tensor import Tensor


def _arranged(name: str, *vectors: Tensor) -> Tensor:
    """Position 0 stands for a zero that the function puts in."""
    refuse_unless(all(x.ndim == 1 for x in vectors), f"{name} of anything but vectors")
    ends = np.cumsum([static(x._type.size, name) for x in vectors])
    places = pkgutil.resolve_name(name)(*np.split(1 + np.arange(ends[-1]), ends[:-1]))
    return np.concatenate([np.zeros(1, vectors[0].dtype), *vectors])[places]


@computes("scipy.linalg.toeplitz")
def toeplitz(c: Tensor, r: Tensor | None = None) -> Tensor:
    return _arranged("scipy.linalg.toeplitz", c, c.conj() if r is None else r)


@computes("scipy.linalg.hankel")
def hankel(c: Tensor, r: Tensor | None = None) -> Tensor:
    return _arranged("scipy.linalg.hankel", c, np.zeros_like(c) if r is None else r)


@computes("scipy.linalg.circulant")
def circulant(c: Tensor) -> Tensor:
    return _arranged("scipy.linalg.circulant", c)


@computes("scipy.spatial.distance.squareform")
def squareform(X: Tensor, *, checks: bool = True) -> Tensor:
    name = "scipy.spatial.distance.squareform"
    if X.ndim == 1:
        return _arranged(name, X)
    if X.ndim != 2 or X._type.shape[0] != X._type.shape[1]:
        raise ValueError("squareform takes a vector or a square matrix")
    if checks:
        X = checked(X, X == X.T, ValueError, "Distance matrix 'X' must be symmetric.")
        X = checked(X, X.diagonal() == 0, ValueError, "Distance matrix 'X' diagonal must be zero.")
    return X[np.triu_indices(static(X._type.shape[0], name), 1)]
