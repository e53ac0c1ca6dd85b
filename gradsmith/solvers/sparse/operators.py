"""`LinearOperator`, as a function that is traced each time that it is applied."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.capture import call_traced
from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.solvers.callbacks import Arguments, overloads_solver
from gradsmith.symbolic.numpy_api.arguments import DTypeArg, refuse_unless
from gradsmith.symbolic.ops.solving import conjugated
from gradsmith.symbolic.scipy_api.numpy_matrix import dense_operand
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix, is_sparse_matrix
from gradsmith.symbolic.scipy_api.sparse_layouts import Compressed
from gradsmith.symbolic.tracer.registry import overloads
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor

Map = Callable[[Tensor], Any]


def is_operator(value: object) -> bool:
    return hasattr(type(value), "matvec")


def _undefined(_: Tensor) -> Tensor:
    raise NotImplementedError("rmatvec is not defined")


def _users(function: object) -> Map:
    return _undefined if function is None else lambda x: call_traced(function, (x,), {})


class Operator(StandIn):
    """`forward` and `backward` apply the matrix and its adjoint to a vector."""

    ndim = 2

    def __init__(self, shape: Any, forward: Map, backward: Map, dtype: DTypeArg = None) -> None:
        self.shape, self._forward, self._backward = tuple(shape), forward, backward
        if dtype is None:
            dtype = self.matvec(as_tensor(np.zeros(self.shape[1], np.int8))).dtype
        self.dtype = np.dtype(dtype)

    @classmethod
    def of(cls, value: Any) -> Operator:
        """As `aslinearoperator`, also for the operators that SciPy itself has made."""
        if isinstance(value, Operator):
            return value
        if not is_operator(value):
            matrix = _for_products(value)
            adjoint = matrix.conj().T
            return cls(matrix.shape, matrix.__matmul__, adjoint.__matmul__, matrix.dtype)
        if is_users_class(type(value)):
            own = hasattr(value, "_matvec")
            methods = [getattr(value, "_" * own + name, None) for name in ("matvec", "rmatvec")]
        elif type(value).__name__ == "MatrixLinearOperator":
            return cls.of(value.A)
        else:
            stored = [f"_CustomLinearOperator__{name}_impl" for name in ("matvec", "rmatvec")]
            refuse_unless(hasattr(value, stored[0]), "a sum or product of outside LinearOperators")
            methods = [getattr(value, name) for name in stored]
        return cls(
            value.shape, _users(methods[0]), _users(methods[1]), getattr(value, "dtype", None)
        )

    @property
    def real_type(self) -> type:
        from scipy.sparse.linalg import LinearOperator

        return LinearOperator

    def known(self) -> Any:
        """It fails when it is applied, if its function reads what is not known."""

        def on_arrays(method: Map, x: np.ndarray) -> np.ndarray:
            return np.asarray(method(as_tensor(x)))

        both = [functools.partial(on_arrays, method) for method in (self.matvec, self.rmatvec)]
        return self.real_type(self.shape, *both, dtype=self.dtype)

    def _applied(self, function: Map, x: Any, shape: tuple[Any, ...]) -> Tensor:
        x = dense_operand(x)
        if x.ndim == 2:
            return np.stack([self._applied(function, column, shape) for column in x.T], 1)
        return dense_operand(function(x.reshape(shape[1]))).reshape(shape[0])

    def matvec(self, x: Any) -> Tensor:
        return self._applied(self._forward, x, self.shape)

    def rmatvec(self, x: Any) -> Tensor:
        return self._applied(self._backward, x, self.shape[::-1])

    matmat, rmatmat = matvec, rmatvec

    def adjoint(self) -> Operator:
        return Operator(self.shape[::-1], self.rmatvec, self.matvec, self.dtype)

    def transpose(self) -> Operator:
        def mirrored(method: Map) -> Map:
            return lambda x: conjugated(method(conjugated(x)))

        return Operator(self.shape[::-1], mirrored(self.rmatvec), mirrored(self.matvec), self.dtype)

    H, T = property(adjoint), property(transpose)

    def dot(self, other: Any) -> Any:
        if is_operator(other):
            inner = Operator.of(other)
            return Operator(
                (self.shape[0], inner.shape[1]),
                lambda x: self.matvec(inner.matvec(x)),
                lambda x: inner.rmatvec(self.rmatvec(x)),
            )
        factor = dense_operand(other)
        if factor.ndim:
            return self.matvec(factor)
        return Operator(
            self.shape,
            lambda x: factor * self.matvec(x),
            lambda x: conjugated(factor) * self.rmatvec(x),
        )

    __call__ = __mul__ = __matmul__ = dot

    def __rmul__(self, other: Any) -> Any:
        x = dense_operand(other)
        return self.transpose().matvec(x.T).T if x.ndim else self.dot(x)

    __rmatmul__ = __rmul__

    def __truediv__(self, other: Any) -> Operator:
        return self.dot(1.0 / other)

    def __neg__(self) -> Operator:
        return self.dot(-1)

    def __add__(self, other: Any) -> Operator:
        term = Operator.of(other)
        return Operator(
            self.shape,
            lambda x: self.matvec(x) + term.matvec(x),
            lambda x: self.rmatvec(x) + term.rmatvec(x),
        )

    def __sub__(self, other: Any) -> Operator:
        return self + -Operator.of(other)


def _for_products(value: Any) -> Any:
    """A matrix in the form that is quickest to apply many times."""
    if not is_sparse_matrix(value):
        return np.atleast_2d(dense_operand(value))
    matrix = SparseMatrix.of(value)
    if isinstance(matrix.layout, Compressed):
        return matrix
    return SparseMatrix(matrix.layout.triplets().by_rows(), "csr_array", "summed")


@overloads_solver("scipy.sparse.linalg.LinearOperator")
def linear_operator(name: str, given: Arguments) -> Operator:
    def constructed(
        shape: Any,
        matvec: object,
        rmatvec: object = None,
        matmat: object = None,
        dtype: DTypeArg = None,
        rmatmat: object = None,
    ) -> Operator:
        return Operator(shape, _users(matvec), _users(rmatvec), dtype)

    return constructed(*given.pop("args", ()), **given)


@overloads("scipy.sparse.linalg.aslinearoperator")
def aslinearoperator(A: Any) -> Operator:
    return Operator.of(A)
