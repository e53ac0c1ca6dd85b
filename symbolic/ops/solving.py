"""Solves, inverses and determinants: composites that lower to one shared factorisation.

Operands are stacks of square matrices with one batch shape and one dtype. A right-hand side is a
stack of matrices, or of vectors if it has one axis fewer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import DTypeLike, Function, TensorType, TupleType, Type
from gradsmith.symbolic.ops import lapack
from gradsmith.symbolic.ops.elementwise import Elementwise, conjugate, where
from gradsmith.symbolic.ops.shape import permute, zero_cotangent
from gradsmith.symbolic.tracer.registry import OVERLOADS
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor


def like_first(first: TensorType, *_: TensorType, **__: object) -> TensorType:
    return first


def like_last(*operands: TensorType, **_: object) -> TensorType:
    return operands[-1]


def real_type(kind: TensorType) -> TensorType:
    return kind.with_dtype(np.finfo(kind.dtype).dtype)


def each_transposed(x: Tensor) -> Tensor:
    """Each matrix of the stack transposed, as a value and not a view."""
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def conjugated(x: Tensor) -> Tensor:
    return conjugate(x) if x.dtype.kind == "c" else x


def adjoint(x: Tensor) -> Tensor:
    return each_transposed(conjugated(x))


def identity_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """One identity matrix, as wide as the last axis of `x`."""
    return as_tensor(OVERLOADS["numpy.eye"](x._type.shape[-1], dtype=dtype or x.dtype))


def in_triangle(x: Tensor, *, lower: bool, strict: bool = False) -> Tensor:
    """Which elements of a square matrix lie in one triangle; `strict` leaves out the diagonal."""
    mask = as_tensor(OVERLOADS["numpy.tri"](x._type.shape[-1], k=-strict, dtype=bool))
    return mask if lower else each_transposed(mask)


def triangle(x: Tensor, *, lower: bool, strict: bool = False) -> Tensor:
    return where(in_triangle(x, lower=lower, strict=strict), x, zero_cotangent(x._type))


def _one_each(a: TensorType) -> TensorType:
    return a.with_shape(a.shape[:-2])


def _sign_and_log(a: TensorType, *_: TensorType) -> TupleType:
    return TupleType((_one_each(a), real_type(_one_each(a))))


def factor_types(a: TensorType, **_: object) -> TupleType:
    return TupleType((a, TensorType(a.shape[:-1], np.dtype(np.int32))))


solve = Op(
    "solve", like_last, reference=lapack.stack_solve, batches=True, raises=np.linalg.LinAlgError
)
# Unless `checked`, a singular matrix gives NaN: `slogdet` does not raise, so its VJP must not.
inv = Op(
    "inv", like_first, reference=lapack.stack_inverse, batches=True, raises=np.linalg.LinAlgError
)
slogdet = Op("slogdet", _sign_and_log, reference=np.linalg.slogdet, batches=True)
det = Op("det", _one_each, reference=np.linalg.det, batches=True)
# The gradient of `det`. Further operands are directions to differentiate it along.
cofactor = Op("cofactor", like_first, reference=lapack.cofactor_derivative, batches=True)


class Lowered(Op):
    """An op that only lowering makes, after all differentiation, so it needs no VJP."""

    def __init__(
        self,
        name: str,
        infer: Callable[..., Type],
        kernel: str | Function | None = None,
        **traits: Any,
    ) -> None:
        super().__init__(name, infer, kernel or getattr(lapack, name), **traits)


factorise = Lowered("factorise", factor_types, cubic=1)
unless_singular = Lowered("unless_singular", like_first, cost="view")
factored_solve = Lowered("factored_solve", like_last, cost="substitution")
factored_inverse = Lowered("factored_inverse", like_first, cubic=3)
factored_slogdet = Lowered("factored_slogdet", _sign_and_log, cost="pass")
cofactor_from_inverse = Lowered("cofactor_from_inverse", like_first)
cofactor_derivative = Lowered("cofactor_derivative", like_first, cubic=200)
# For stacks of small matrices, where NumPy's compiled loop gains more than sharing does.
stack_solve = Lowered("stack_solve", like_last, cubic=1.5, cost="substitution")
stack_inverse = Lowered("stack_inverse", like_first, cubic=5)
stack_slogdet = Lowered("stack_slogdet", _sign_and_log, "numpy.linalg.slogdet", cubic=1.5)

# The square root of a sum of squares. Its slope at 0 is 0, which is the convention for norms.
norm_root = Elementwise(
    "norm_root", None, lambda s, x: s.sqrt(x), reference=np.sqrt, nonnegative=True
)
