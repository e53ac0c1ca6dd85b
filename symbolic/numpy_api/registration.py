"""Decorators that register an overload, and read its arguments and mark its results for it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence

from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.numpy_api.arguments import as_array
from gradsmith.symbolic.tracer.registry import Overload, overloads
from gradsmith.symbolic.tracer.tensor import Form, Tensor, snapshot


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _converting(function: Function) -> Function:
    """`function`, with `as_array` applied to the arguments that it annotates as tensors."""
    hints = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    names = {name for name, hint in hints.items() if hint in ("Tensor", "Tensor | None")}
    places = {position for position, name in enumerate(hints) if name in names}

    @functools.wraps(function)
    def convert(*args: object, **kwargs: object) -> object:
        return function(
            *[as_array(x) if i in places and x is not None else x for i, x in enumerate(args)],
            **{k: as_array(x) if k in names and x is not None else x for k, x in kwargs.items()},
        )

    return convert


def _qualified(names: str) -> list[str]:
    return [name if name.startswith("scipy.") else f"numpy.{name}" for name in names.split()]


def may_alias(names: str, method: str | None = None) -> Callable[[Overload], Overload]:
    """Register the overload of NumPy calls whose result may be their argument or a view of it."""
    register = overloads(*_qualified(names), method=method)
    return lambda function: register(_converting(function))  # type: ignore[return-value]


def computes(
    names: str, method: str | None = None, form: Form = Form.SCALAR
) -> Callable[[Overload], Overload]:
    """Register the overload of NumPy calls whose results have memory of their own.

    `form` is that of a result without axes.
    """

    def register(function: Overload) -> Overload:
        convert = _converting(function)

        @functools.wraps(function)
        def compute(*args: object, **kwargs: object) -> object:
            result = convert(*args, **kwargs)
            given = list(_tensors_in([args, list(kwargs.values())]))
            if isinstance(result, tuple):
                return tuple(_owned(item, given, form) for item in result)
            return _owned(result, given, form)

        return overloads(*_qualified(names), method=method)(compute)  # type: ignore[return-value]

    return register


def _owned(result: Tensor, given: Sequence[Tensor], form: Form) -> Tensor:
    """`result`, in memory that none of the `given` tensors shares."""
    row_major = result._row_major and all(x._row_major for x in given)
    shared = result._views or result._storage.links
    if shared or any(result._storage is x._storage for x in given):
        result = snapshot(result)
    result._form = Form.ARRAY if result.ndim else form
    result._storage.row_major = row_major
    return result
