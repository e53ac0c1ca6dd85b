"""What the spellings of NumPy's array functions share: reading arguments, shaping results."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, dim_max
from gradsmith.symbolic.ops import control, elementwise
from gradsmith.symbolic.ops.shape import cast_to, reshape_to
from gradsmith.symbolic.tracer.bodies import repeat, require
from gradsmith.symbolic.tracer.registry import Function, not_supported, overloads
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor, snapshot
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in

_LONGEST_UNROLLED = 8


def as_array(value: Any) -> Tensor:
    """`value` as a tensor that promotes as an array does, even if it is a Python number."""
    x = as_tensor(value)
    return Tensor(x._node, Form.SCALAR) if x._form is Form.PYTHON else x


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with `as_array` applied to the arguments that it annotates as tensors."""
    hints = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    names = {name for name, hint in hints.items() if hint in ("Tensor", "Tensor | None")}
    places = {position for position, name in enumerate(hints) if name in names}

    @functools.wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        return function(
            *[as_array(x) if i in places and x is not None else x for i, x in enumerate(args)],
            **{k: as_array(x) if k in names and x is not None else x for k, x in kwargs.items()},
        )

    return convert


def _qualified(names: str) -> list[str]:
    return [name if name.startswith("scipy.") else f"numpy.{name}" for name in names.split()]


def shows(names: str, method: str | None = None) -> Callable[[Function], Function]:
    """Register the spelling of NumPy calls whose result may be their argument or a view of it."""
    return lambda function: overloads(*_qualified(names), method=method)(_converting(function))  # type: ignore[return-value]


def computes(
    names: str, method: str | None = None, form: Form = Form.SCALAR
) -> Callable[[Function], Function]:
    """Register the spelling of NumPy calls whose results have memory of their own.

    `form` is that of a result without axes.
    """

    def register(function: Function) -> Function:
        convert = _converting(function)

        @functools.wraps(function)
        def compute(*args: Any, **kwargs: Any) -> Any:
            result = convert(*args, **kwargs)
            given = list(tensors_in([args, list(kwargs.values())]))
            if isinstance(result, tuple):
                return tuple(_owned(item, given, form) for item in result)
            return _owned(result, given, form)

        return overloads(*_qualified(names), method=method)(compute)  # type: ignore[return-value]

    return register


def _owned(result: Tensor, given: Sequence[Tensor], form: Form) -> Tensor:
    row_major = result._row_major and all(x._row_major for x in given)
    shared = result._views or result._storage.links
    if shared or any(result._storage is x._storage for x in given):
        result = snapshot(result)
    result._form = Form.ARRAY if result.ndim else form
    result._storage.row_major = row_major
    return result


def refuse_unless(supported: Any, what: str) -> None:
    if not supported:
        raise TraceError(not_supported(what))


def one_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def some_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that an `axis` argument names: all of them for None."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def flattened(x: Tensor) -> Tensor:
    return reshape_to(x, [x._type.size])


def axis_or_flat(x: Tensor, axis: Any) -> tuple[Tensor, int]:
    """The operand and axis of a call for which `axis=None` means the flattened array."""
    if axis is None or not x.ndim:
        return flattened(x), one_axis(axis or 0, 1)
    return x, one_axis(axis, x.ndim)


def kept_shape(x: Tensor, axes: Sequence[int]) -> list[Dim]:
    """The shape that `keepdims` gives."""
    return [1 if axis in axes else dim for axis, dim in enumerate(x._type.shape)]


def with_rank(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading axes of length 1 added, until it has `ndim` axes."""
    return reshape_to(x, (1,) * (ndim - x.ndim) + x._type.shape)


def static(dim: Dim, call: str) -> int:
    compile_ints_in([as_tensor(dim)])
    refuse_unless(type(dim) is int, f"{call} over a length that is not known while tracing")
    return dim


def in_common(values: Iterable[Any], dtype: Any = None, casting: Any = "unsafe") -> list[Tensor]:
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


def in_float64(value: Any, call: str) -> Tensor:
    """An argument of a call that works on real numbers, in double precision."""
    x = as_tensor(value)
    refuse_unless(x.dtype.kind != "c", f"{call} of complex numbers")
    return cast_to(x, np.float64)


def writable(target: Any) -> Tensor:
    """The array that a call writes into, which must be traced for the write to be seen."""
    if not isinstance(target, Tensor):
        raise TraceError(
            "a traced value cannot be written into a plain NumPy array; make the array inside "
            "the traced function, for example with np.zeros_like"
        )
    return target


def checked(x: Tensor, holds: Any, error: type[Exception], message: str) -> Tensor:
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


def for_each(count: Dim, step: Callable[[Any], object]) -> None:
    """Run `step(i)`, which writes into arrays, for each i below `count`; many make a loop."""
    if type(count) is int and count <= _LONGEST_UNROLLED:
        for i in range(count):
            step(i)
    else:
        repeat(lambda i, _: (step(i), True), None, iterations=as_tensor(dim_max(count, 0)))


def positions(indices: Any) -> Tensor:
    """An argument that holds indices, as int64."""
    is_empty = isinstance(indices, list | tuple) and not indices
    return in_common([np.zeros(0, int) if is_empty else indices], np.int64, "same_kind")[0]


def on_axis(axis: int, entry: Any) -> tuple[Any, ...]:
    """The index expression that applies `entry` to one axis."""
    return (*[slice(None)] * axis, entry)
