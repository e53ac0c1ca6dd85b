"""Moving values between traced code and the plain Python around it."""

from __future__ import annotations

import collections
import contextvars
import types
from collections.abc import MappingView
from typing import Any, cast

import numpy as np

from gradsmith.capture.convert.conversion import is_converted
from gradsmith.capture.outside.freezing import GETTERS, slots_of
from gradsmith.capture.outside.libraries import is_namespace, is_users_class, is_users_function
from gradsmith.capture.outside.recording import current_recording, is_container, refuse_change
from gradsmith.capture.pandas_objects import Labelled, labelled
from gradsmith.capture.runtime import joined_copies
from gradsmith.symbolic.ir.dims import is_expression, is_size_symbol
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseOperator
from gradsmith.symbolic.tracer.scope import current_scope, known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree

_CONVERSIONS = (
    "__array__", "__array_interface__", "__buffer__", "__index__", "__int__", "__float__",
    "__complex__", "__getitem__", "__iter__",
)  # fmt: skip

# Symbolic graphs are built with no scope open, so that alone does not tell.
IN_TRACED_CALL = contextvars.ContextVar("in traced call", default=False)


def is_tracing() -> bool:
    """False where a function or generator that was made while tracing is used afterwards."""
    return current_scope() is not None or IN_TRACED_CALL.get()


def is_size(value: Any) -> bool:
    """Whether `value` is an expression over named sizes, as `.shape` shows them."""
    symbols = value.free_symbols if is_expression(value) else ()
    return bool(symbols) and all(map(is_size_symbol, symbols))


def as_number(value: Any) -> Any:
    return as_tensor(value) if is_size(value) else value


def is_traced(value: Any) -> bool:
    """Whether `value` is, or nested containers and slices hold, a tensor or a named size."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    if isinstance(value, dict):
        return any(map(is_traced, value.values()))
    if isinstance(value, slice):
        return is_traced((value.start, value.stop, value.step))
    return isinstance(value, Tensor) or is_size(value)


def real_type(value: Any) -> type:
    """The type of the value that a tensor, named size or traced sparse matrix stands for."""
    if isinstance(value, SparseOperator):
        return type(value.empty_like())
    if not isinstance(value, Tensor):
        return int if is_size(value) else type(value)
    if value._dressing:
        import pandas as pd

        return pd.Series if value.ndim == 1 else pd.DataFrame
    if value._form is Form.PYTHON:
        return type(value.dtype.type(0).item())
    return np.ndarray if value._form is Form.ARRAY else value.dtype.type


def real_value(x: Tensor, value: Any) -> Any:
    """`value` as the kind of object that `x` stands for."""
    array = np.array(value)
    return array if x._form is Form.ARRAY else array[()] if x._form is Form.SCALAR else array.item()


def settled(value: Any) -> Any:
    """`value` as traced code holds it: arrays are tensors, and known scalars are themselves.

    An array made while tracing may later be written with traced values, or inside a traced loop.
    """
    if type(value) is Tensor:
        is_known = value._form is not Form.ARRAY and value._storage.node.is_constant
        return real_value(value, known_value(value._node)) if is_known else value
    if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return as_tensor(value) if is_tracing() else value
    if isinstance(value, tuple | list) and is_container(value) and value:
        items = [settled(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def as_frame(value: Any) -> Any:
    """A pandas object as a constant tensor that goes on behaving as pandas does."""
    recording = current_recording()
    found = Labelled(value, recording.indexes if recording else [])
    axes = tuple(("outside", axis) for axis in found.labels.axes)  # never an argument's own
    return labelled(as_tensor(found.array), found.labels._replace(axes=axes))


def about_to_change(container: Any) -> None:
    """Refuse to change a Python object from outside, and invalidate the twins of any other."""
    recording = current_recording()
    label = recording and recording.label_if_outliving(container)
    if label:
        refuse_change(label)
    if recording is not None:
        recording.strangers.note_changed(container)
    joined_copies.before_change(container)


def plain(value: Any) -> Any:
    """`value` with its real contents, for Python to hash or compare."""
    if isinstance(value, Tensor):
        way_out = "compare it with `==`, or keep the values in an array and index that"
        return real_value(value, value._concrete("use as a key or in a set", way_out))
    if type(value) is tuple:
        return tuple(map(plain, value))
    recording = current_recording()
    if recording is not None:
        recording.pin(value)
    return exposed(value)


def exposed(value: Any) -> Any:
    """`value`, about to be used by unconverted code, with all that it leads to guarded."""
    recording = current_recording()
    stack, seen = [value], set()
    while recording is not None and stack:
        item = stack.pop()
        if type(item) is str:
            recording.hint(item)
        if isinstance(item, Tensor) or type(item) in (float, int, str) or id(item) in seen:
            continue
        seen.add(id(item))
        if (is_users_function(item) and not is_converted(item)) or isinstance(item, GETTERS):
            recording.fixed_origin(item)
        recording.freeze(item)
        if recording.origin(item) is None:
            stack += _held_by(item)
    return value


def _held_by(value: Any) -> list[Any]:
    """What unconverted code can get from something that was made while tracing."""
    held: list[Any] = []
    if isinstance(value, dict):
        held += [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | collections.deque | MappingView):
        held += value  # type: ignore[arg-type]
    elif isinstance(value, slice):
        held += [value.start, value.stop, value.step]
    elif isinstance(value, types.MethodType) and is_users_function(value.__func__):
        function = cast(types.FunctionType, value.__func__)
        held += [] if is_converted(function) else [function, value.__self__]
    if is_users_class(type(value)) or is_namespace(value):
        held += getattr(value, "__dict__", {}).values()
        held += [getattr(value, name, None) for name in slots_of(value)]
    return held


def coerced(value: Any) -> Any:
    """`value`, about to be read as numbers, which runs an object's own methods unconverted."""
    if is_users_class(type(value)) and not is_container(value):
        if any(hasattr(type(value), name) for name in _CONVERSIONS):
            exposed(value)
    elif isinstance(value, list | tuple | dict | slice):
        for part in _held_by(value):
            coerced(part)
    return value


def exported(tree: Any) -> Any:
    """`tree`, safe to take apart: outside dataclasses become copies with stand-ins for fields."""
    recording = current_recording()
    if recording is None or isinstance(tree, Tensor | type):
        return tree
    origin = recording.origin(tree)
    if hasattr(type(tree), "__dataclass_fields__"):
        if origin is None:
            recording.note_read(tree)
        names = flatten_tree(tree)[1].keys
        old = [getattr(tree, name) for name in names]
        read = [recording.adopt_attribute(tree, origin, n) for n in names] if origin else old
    elif is_container(tree):
        read = old = list(tree.values() if isinstance(tree, dict) else tree)
    else:
        return tree
    new = [exported(item) for item in read]
    if all(a is b for a, b in zip(new, old, strict=True)):
        return tree
    if isinstance(tree, dict):
        return type(tree)(zip(tree, new, strict=True))
    if is_container(tree):
        return getattr(tree, "_make", type(tree))(new)
    result = object.__new__(type(tree))
    for name, item in zip(names, new, strict=True):
        object.__setattr__(result, name, item)
    return result
