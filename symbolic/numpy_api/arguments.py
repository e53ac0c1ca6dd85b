"""Converting and checking the arguments of overloads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, dim_max
from gradsmith.symbolic.ir.types import DTypeLike
from gradsmith.symbolic.ops import control, elementwise
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.tracer.bodies import repeat, require
from gradsmith.symbolic.tracer.registry import not_supported
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Operand, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in

ShapeLike: TypeAlias = "Dim | Tensor | Sequence[Dim | Tensor]"
DTypeArg: TypeAlias = DTypeLike | None

_LONGEST_UNROLLED = 8


def as_array(value: Operand) -> Tensor:
    """`value` as a tensor that promotes as an array does, even if it is a Python number."""
    x = as_tensor(value)
    return Tensor(x._node, Form.SCALAR) if x._form is Form.PYTHON else x


def refuse_unless(supported: object, what: str) -> None:
    if not supported:
        raise TraceError(not_supported(what))


def static(dim: Dim, call: str) -> int:
    compile_ints_in([as_tensor(dim)])
    refuse_unless(type(dim) is int, f"{call} over a length that is not known while tracing")
    return dim


def in_common(
    values: Iterable[Operand], dtype: DTypeArg = None, casting: str = "unsafe"
) -> list[Tensor]:
    """The values as tensors of one dtype, by default the one that NumPy promotes them to."""
    tensors = [as_tensor(value) for value in values]
    dtype = np.result_type(*{x.dtype for x in tensors}) if dtype is None else np.dtype(dtype)
    for x in tensors:
        if not np.can_cast(x.dtype, dtype, casting):
            raise TypeError(
                f"Cannot cast array data from {x.dtype!r} to {dtype!r} according to the rule "
                f"{casting!r}"
            )
    return [cast_to(x, dtype) for x in tensors]


def inexact(x: Tensor) -> Tensor:
    """`x`, as float64 if it holds integers or booleans."""
    return x if x.dtype.kind in "fc" else cast_to(x, np.float64)


def numpy_is_at_least(version: str) -> bool:
    return bool(np.lib.NumpyVersion(np.__version__) >= version)


def scipy_is_at_least(version: str) -> bool:
    import scipy

    return bool(np.lib.NumpyVersion(scipy.__version__) >= f"{version}.dev0")


def in_float64(value: Operand, call: str) -> Tensor:
    """An argument of a call that works on real numbers, in double precision."""
    x = as_tensor(value)
    refuse_unless(x.dtype.kind != "c", f"{call} of complex numbers")
    return cast_to(x, np.float64)


def writable(target: Tensor | np.ndarray) -> Tensor:
    """The array that a call writes into, which must be traced for the write to be seen."""
    if not isinstance(target, Tensor):
        raise TraceError(
            "a traced value cannot be written into a plain NumPy array; make the array inside "
            "the traced function, for example with np.zeros_like"
        )
    return target


def checked(x: Tensor, holds: Operand, error: type[Exception], message: str) -> Tensor:
    """`x`, which NumPy refuses with this error unless `holds` everywhere."""
    holds = as_tensor(holds).all()
    if holds._node.is_constant:
        if not holds:
            raise error(message)
    elif current_scope() is not None:
        require(holds, error, message)
    else:  # a symbolic graph has no chain of checks, so the value itself must wait for this one
        passed = control.check(True, holds, failure=control.Failure(error, message))
        return elementwise.where(passed, x, np.zeros((), x.dtype))
    return x


def checked_finite(x: Tensor) -> Tensor:
    return checked(x, np.isfinite(x), ValueError, "array must not contain infs or NaNs")


def for_each(count: Dim, step: Callable[[int | Tensor], object]) -> None:
    """Run `step(i)`, which writes into arrays, for each i below `count`; many make a loop."""
    if type(count) is int and count <= _LONGEST_UNROLLED:
        for i in range(count):
            step(i)
    else:
        repeat(lambda i, _: (step(i), True), None, iterations=as_tensor(dim_max(count, 0)))


def positions(indices: Operand) -> Tensor:
    """An argument that holds indices, as int64."""
    is_empty = isinstance(indices, list | tuple) and not indices
    return in_common([np.zeros(0, int) if is_empty else indices], np.int64, "same_kind")[0]


def memory_order(order: str | None, default: str) -> str:
    order = (order or default).upper()
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    return order
