"""NumPy's calls that write into an argument: `copyto`, `fill` and a ufunc's `at`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.numpy_api.arguments import refuse_unless, writable
from gradsmith.symbolic.numpy_api.subscripts import add_into
from gradsmith.symbolic.ops.elementwise import promoted, promotion_dtype
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.registry import UFUNC_METHODS, overloads
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.views import fit, write


def _destination(target: Any) -> Tensor:
    if writable(target)._form is not Form.ARRAY:
        raise TypeError("the destination must be an array, not a scalar")
    return target


def _cast_for(destination: Tensor, value: Any, casting: Any = "same_kind") -> Tensor:
    x = as_tensor(value)
    dtype = promoted(promotion_dtype(x), destination.dtype) if x._form is Form.PYTHON else x.dtype
    if not np.can_cast(dtype, destination.dtype, casting):
        raise TypeError(
            f"Cannot cast array data from {x.dtype!r} to {destination.dtype!r} according to the "
            f"rule {casting!r}"
        )
    return cast_to(x, destination.dtype)


@overloads("numpy.copyto")
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    value = fit(_cast_for(_destination(dst), src, casting), dst._type)
    write(dst, value if where is True else np.where(where, value, dst))


@overloads(method="fill")
def fill(a: Tensor, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    write(_destination(a), value)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    refuse_unless(ufunc in (np.add, np.subtract), f"{ufunc.__name__}.at")
    refuse_unless(_destination(a).dtype != bool, "adding into a boolean array")
    value = _cast_for(a, b)
    add_into(a, indices, value if ufunc is np.add else -value)


UFUNC_METHODS["at"] = at
