"""Moving values between traced code and the plain Python around it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.capture.outside.logs import Log
from gradsmith.capture.outside.objects import (
    is_container,
    is_numeric_array,
    is_size,
    rebuilt,
    same_objects,
)
from gradsmith.capture.outside.reads import exposed, held_by
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import Labelled, labelled
from gradsmith.symbolic.tracer.path_joins import is_numeric
from gradsmith.symbolic.tracer.scope import current_scope, known_value
from gradsmith.symbolic.tracer.stand_ins import StandIn
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor

_CONVERSIONS = (
    "__array__", "__array_interface__", "__buffer__", "__index__", "__int__", "__float__",
    "__complex__", "__getitem__", "__iter__",
)  # fmt: skip

# Symbolic graphs are built with no scope open, so that alone does not tell.
IN_TRACED_CALL = contextvars.ContextVar("in traced call", default=False)
T = TypeVar("T")

Block = Callable[[], Any]  # a piece of the user's function
Truth = bool | Tensor
Int = int | Tensor


def is_capturing() -> bool:
    """False where a function or generator that was made while tracing is used afterwards."""
    return current_scope() is not None or IN_TRACED_CALL.get()


def as_number(value: object) -> object:
    return as_tensor(value) if is_size(value) else value


def real_type(value: object) -> type:
    """The type of the value that a tensor, named size or traced sparse matrix stands for."""
    if isinstance(value, StandIn):
        return value.real_type
    if type(value) is Log:
        return type(value.original)
    if not isinstance(value, Tensor):
        return int if is_size(value) else type(value)
    if value._dressing:
        import pandas as pd

        return pd.Series if value.ndim == 1 else pd.DataFrame
    if value._form is Form.PYTHON:
        return type(value.dtype.type(0).item())
    return np.ndarray if value._form is Form.ARRAY else value.dtype.type


def real_value(x: Tensor, value: object) -> object:
    """`value` as the kind of object that `x` stands for."""
    array = np.array(value)
    if x._form is Form.PYTHON:
        return array.item()
    return array if x._form is Form.ARRAY else array[()]


def as_held(value: object) -> Any:
    """`value` as traced code holds it: arrays are tensors, and known scalars are themselves.

    An array made while tracing may later be written with traced values, or inside a traced loop.
    """
    if type(value) is Tensor:
        is_known = value._form is not Form.ARRAY and value._storage.node.is_constant
        return real_value(value, known_value(value._node)) if is_known else value
    if type(value) is np.ndarray and is_numeric_array(value):
        return as_tensor(value) if is_capturing() else value
    if isinstance(value, tuple | list) and is_container(value):
        items = [as_held(item) for item in value]
        return value if same_objects(items, value) else rebuilt(value, items)
    return value


def as_frame(value: object) -> object:
    """A pandas object as a constant tensor that goes on behaving as pandas does."""
    found = Labelled(value, current_recording().indexes)
    axes = tuple(("outside", axis) for axis in found.labels.axes)  # never an argument's own
    return labelled(as_tensor(found.array), found.labels._replace(axes=axes))


def plain(value: object) -> object:
    """`value` with its real contents, for Python to hash or compare."""
    if isinstance(value, Tensor):
        way_out = "compare it with `==`, or keep the values in an array and index that"
        return real_value(value, value._concrete("use as a key or in a set", way_out))
    if type(value) is tuple:
        return tuple(map(plain, value))
    current_recording().pin(value)
    return exposed(value)


def coerced(value: T) -> T:
    """`value`, about to be read as numbers, which runs an object's own methods unconverted."""
    if is_users_class(type(value)) and not is_container(value):
        if any(hasattr(type(value), name) for name in _CONVERSIONS):
            exposed(value)
    elif isinstance(value, list | tuple | dict | slice):
        for part in held_by(value):
            coerced(part)
    return value


def for_plain_array(value: object) -> object:
    """`value`, about to be written into an array that is not traced."""
    if not isinstance(value, Tensor):
        return value
    way_out = (
        "that array was made by a library or outside any function, so make a new one with np.array"
    )
    return value._concrete("a write into a plain array", way_out)


def are_scalars(values: Iterable[object]) -> bool:
    return all(is_numeric(x) and np.ndim(x) == 0 for x in values)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
