"""`np.matrix`, which is what SciPy's `*_matrix` classes give for sums and dense results."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.registry import call_function
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

# What these calls give for an array, they give for a matrix: as it is, or as a matrix.
_GIVE_ARRAYS = frozenset({
    "array", "asarray", "ascontiguousarray", "ravel", "diag", "diagonal", "trace", "outer", "where",
    "shape", "ndim", "size", "norm", "det", "slogdet", "eigvals", "eigvalsh", "vdot", "allclose",
})  # fmt: skip
_GIVE_MATRICES = frozenset({"dot", "inv", "pinv", "transpose", "real", "imag", "clip", "cholesky"})
_METHODS = frozenset({"sum", "mean", "max", "min", "prod", "squeeze", "reshape"})


def _refusal(name: str) -> TraceError:
    return TraceError(
        f"{name} is not supported on the np.matrix that a SciPy sparse matrix gave; pass that "
        "through np.asarray, or use the sparse `*_array` classes"
    )


def as_matrix(x: Any) -> Any:
    """A scalar stays one, and a vector becomes a row."""
    if not isinstance(x, Tensor) or not x.ndim:
        return x
    return DenseMatrix(x if x.ndim == 2 else x.reshape(1, -1))


def plain_array(value: Any) -> Any:
    return value.A if isinstance(value, DenseMatrix) else value


def dense_operand(value: Any) -> Tensor:
    value = plain_array(value)
    return as_tensor(np.asarray(value) if isinstance(value, np.matrix) else value)


@dataclasses.dataclass(frozen=True, eq=False)
class DenseMatrix(StandIn):
    """Always has two axes, and its `*` is the matrix product."""

    A: Tensor

    @property
    def real_type(self) -> type:
        return np.matrix

    def in_library(self) -> object:
        return self.A.view(np.matrix)

    @property
    def A1(self) -> Tensor:
        return self.A.ravel()

    def getA(self) -> Tensor:
        return self.A

    def getA1(self) -> Tensor:
        return self.A1

    def squeeze(self) -> DenseMatrix:
        return as_matrix(self.A.reshape(-1) if 1 in self.A._type.shape else self.A)

    def _reduced(self, name: str, axis: int | None = None) -> Any:
        return as_matrix(getattr(self.A, name)(axis=axis, keepdims=axis is not None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "dtype", "item", "tolist", "T", "real", "imag"):
            return as_matrix(getattr(self.A, name)) if name != "size" else self.A.size
        if name in ("ravel", "flatten", "reshape", "transpose", "copy", "astype", "conj", "dot"):
            method = getattr(self.A, name)
            return lambda *args, **kwargs: as_matrix(method(*map(plain_array, args), **kwargs))
        if name in _METHODS:
            return functools.partial(self._reduced, name)
        raise _refusal(f"`.{name}`")

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, key: Any) -> Any:
        part = self.A[key]
        is_column = isinstance(key, tuple) and len(key) == 2 and np.isscalar(key[1])
        return as_matrix(part[:, None] if is_column and part.ndim == 1 else part)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.A[plain_array(key)] = plain_array(value)

    def __mul__(self, other: Any) -> Any:
        return _starred(self, other)

    def __rmul__(self, other: Any) -> Any:
        return _starred(other, self)

    def __matmul__(self, other: Any) -> Any:
        return as_matrix(self.A @ plain_array(other))

    def __rmatmul__(self, other: Any) -> Any:
        return as_matrix(other @ self.A)

    def __pow__(self, power: int) -> DenseMatrix:
        return as_matrix(np.linalg.matrix_power(self.A, power))


def _starred(left: Any, right: Any) -> Any:
    a, b = plain_array(left), plain_array(right)
    if hasattr(b, "tocsr"):
        return as_matrix(a @ b if isinstance(b, StandIn) and b.star_is_matmul else a * b)
    a, b = as_tensor(a), as_tensor(b)
    return as_matrix(a @ np.atleast_2d(b) if a.ndim and b.ndim else a * b)


def _define_elementwise_operators() -> None:
    def method(operate: Function, order: int) -> Function:
        return lambda *operands: as_matrix(operate(*map(plain_array, operands[::order])))

    for name in ("add", "sub", "truediv", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(DenseMatrix, f"__{name}__", method(getattr(operator, name), 1))
    for name in ("add", "sub", "truediv"):
        setattr(DenseMatrix, f"__r{name}__", method(getattr(operator, name), -1))
        setattr(DenseMatrix, f"__i{name}__", method(getattr(operator, f"i{name}"), 1))


_define_elementwise_operators()


def numpy_on_matrices(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call of NumPy with a `DenseMatrix` among its positional arguments."""
    name = function.__name__
    if name in _METHODS:
        return getattr(args[0], name)(*args[1:], **kwargs)
    keeps_class = isinstance(function, np.ufunc) or name in _GIVE_MATRICES
    keeps_class |= name == "solve" and isinstance(args[-1], DenseMatrix)
    if not (keeps_class or name in _GIVE_ARRAYS or name == "solve"):
        raise _refusal(public_name(function))
    result = call_function(function, list(map(plain_array, args)), kwargs)
    return as_matrix(result) if keeps_class else result
