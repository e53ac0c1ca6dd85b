"""Where SciPy's real sparse matrices and factors meet traced values, and traced ones meet SciPy."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.capture.outside.libraries import is_sparse, is_users_class
from gradsmith.capture.outside.objects import is_size
from gradsmith.capture.runtime.state import about_to_change
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.scipy_api.numpy_matrix import DenseMatrix, numpy_on_matrices
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.scipy_api.sparse_factors import Factors
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.public_names import public_name
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Tensor

# NumPy hands these calls on to the matrix's own method.
_METHODS = {
    "numpy.absolute": "__abs__", "numpy.negative": "__neg__", "numpy.conjugate": "conj",
    "numpy.sum": "sum", "numpy.mean": "mean", "numpy.transpose": "transpose", "numpy.sqrt": "sqrt",
    "numpy.tanh": "tanh", "numpy.log1p": "log1p", "numpy.expm1": "expm1",
}  # fmt: skip


def numpy_on_stand_ins(
    name: str, function: Function, args: Sequence[Any], kwargs: Mapping[str, object]
) -> object:
    """A call of NumPy on a traced sparse matrix or `np.matrix`; else NotImplemented."""
    if args and isinstance(args[0], SparseMatrix) and name in _METHODS:
        return getattr(args[0], _METHODS[name])(*args[1:], **kwargs)
    if args and isinstance(args[0], SparseMatrix) and name in ("numpy.shape", "numpy.ndim"):
        return getattr(args[0], function.__name__)
    if any(isinstance(x, DenseMatrix) for x in args):
        return numpy_on_matrices(function, args, kwargs)
    return NotImplemented


def is_varying(value: object) -> bool:
    """Whether it holds anything but constants, on which SciPy itself can run."""
    if isinstance(value, Mapping) and not is_sparse(value):
        value = list(value.values())
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, list | tuple):
        return any(map(is_varying, value))
    if isinstance(value, Tensor):
        return not value._node.is_constant
    return isinstance(value, StandIn) or is_size(value)


def has_traced_form(value: object) -> bool:
    """Whether it is SciPy's own sparse matrix, `SuperLU` or `LinearOperator`."""
    linalg = sys.modules.get("scipy.sparse.linalg")
    kinds = (linalg.SuperLU, linalg.LinearOperator) if linalg else ()
    return is_sparse(value) or isinstance(value, kinds)


def needs_traced_form(method: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """A user's own operator may hold traced values itself."""
    is_product = method.__name__ in ("matvec", "rmatvec", "matmat", "rmatmat", "dot")
    return is_varying((args, kwargs)) or (is_product and is_users_class(type(method.__self__)))


def traced_form(value: object) -> Any:
    if is_sparse(value):
        return SparseMatrix.of(value)
    linalg = sys.modules["scipy.sparse.linalg"]
    if isinstance(value, linalg.SuperLU):
        return Factors.of(value)
    return registry.call_function(linalg.aslinearoperator, (value,), {})


def works_in_place(operate: Function, matrix: Any, other: Any) -> bool:
    """SciPy's other augmented assignments make a new matrix."""
    if operate in (operator.imul, operator.itruediv):
        return not other.ndim
    return operate in (operator.iadd, operator.isub) and matrix.format == "lil"


def about_to_hold_traced(matrix: object) -> SparseMatrix:
    about_to_change(matrix)
    return SparseMatrix.take_over(matrix)


def traced_method(method: Any) -> Function:
    """A method of such an object, for traced arguments."""
    owner, name = method.__self__, method.__name__
    writes = name in ("setdiag", "__setitem__")
    return getattr(about_to_hold_traced(owner) if writes else traced_form(owner), name)


def with_real_objects(function: Function, value: Any) -> Any:
    """The arguments of a call that has no traced form, with SciPy's objects for their stand-ins."""
    if type(value) in (list, tuple):
        return type(value)(with_real_objects(function, item) for item in value)
    if not isinstance(value, StandIn):
        return value
    name = public_name(function)
    if name.startswith(("scipy.sparse.issparse", "scipy.sparse.isspmatrix")):
        return value.example() if isinstance(value, SparseMatrix) else object()
    known = value.known()
    if known is None:
        raise TraceError(registry.not_supported(name))
    return known
