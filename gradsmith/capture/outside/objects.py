"""What a Python object is and holds, found out without running any of its code."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.symbolic.ir.dims import is_expression, is_size_symbol
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import is_record, stored_attributes

PLAIN = (bool, int, str, bytes, range, np.integer, np.bool_, np.dtype)
NUMBERS = (float, complex, np.inexact)
GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_CONTAINERS = (
    list, tuple, collections.deque,
    dict, collections.OrderedDict, collections.defaultdict, collections.Counter,
)  # fmt: skip


def is_constant(value: object) -> bool:
    """Whether `value` is a number or the like, which cannot change and leads to nothing."""
    if type(value) is tuple or type(value) is frozenset:
        return all(map(is_constant, value))
    if isinstance(value, np.dtype):
        return value.names is None  # fields can be renamed in place
    is_plain = value is None or isinstance(value, PLAIN + NUMBERS)
    return is_plain and not is_users_class(type(value))


def is_float(leaf: object) -> bool:
    """Whether a leaf holds real or complex floating-point numbers."""
    if isinstance(leaf, Tensor | np.ndarray | np.generic):
        return leaf.dtype.kind in "fc"
    return isinstance(leaf, float | complex)


def is_numeric_array(value: object) -> TypeGuard[np.ndarray]:
    """Whether `value` is an array that a tensor can stand for."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative


def is_container(value: object) -> TypeGuard[Collection[object]]:
    """Whether `value` is a sequence or dict of Python's own, which can be built from its items."""
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    return type(value) in _CONTAINERS or is_named_tuple


def is_dataclass_instance(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def rebuilt(sequence: object, items: Iterable[object]) -> Sequence[object]:
    """A list, tuple or named tuple like `sequence`, with these items."""
    make: Function = getattr(sequence, "_make", type(sequence))
    return make(items)


def same_objects(ones: Collection[object], others: Collection[object]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def contents_of(container: Collection[object]) -> list[object]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


def parts_of(tree: object) -> dict[Any, object]:
    """The fields of a dataclass or the items of a list, tuple or dict, by name, position or key."""
    fields = getattr(type(tree), "__dataclass_fields__", None)
    if fields is not None:
        return {name: getattr(tree, name, None) for name in fields}
    if is_record(tree):
        return stored_attributes(tree)
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else {}


def instance_dict(value: object) -> dict[str, object]:
    return getattr(value, "__dict__", {})


def bound_instance(function: object) -> object:
    """What a method is bound to; None for any other callable, such as a module's built-in."""
    kinds = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    owner = function.__self__ if isinstance(function, kinds) else None
    return None if isinstance(owner, types.ModuleType) else owner


def proxied(proxy: Any) -> object:
    """The object behind a `weakref.proxy`."""
    return proxy.__getattribute__.__self__


def class_member(kind: type, name: str) -> Any:
    """What a class or its bases define under `name`, without running descriptors; else None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_size(value: Any) -> bool:
    """Whether `value` is an expression over named sizes, as `.shape` shows them."""
    symbols = value.free_symbols if is_expression(value) else ()
    return bool(symbols) and all(map(is_size_symbol, symbols))


def is_traced(value: object) -> bool:
    """Whether `value` is, or nested containers and slices hold, a tensor or a named size."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    if isinstance(value, dict):
        return any(map(is_traced, value.values()))
    if isinstance(value, slice):
        return is_traced((value.start, value.stop, value.step))
    return isinstance(value, Tensor) or is_size(value)


def getter_arguments(getter: Any) -> tuple[tuple[Any, ...], dict[str, object]]:
    """What an `attrgetter`, `itemgetter` or `methodcaller` was made from."""
    maker, args = getter.__reduce__()
    if isinstance(maker, functools.partial):
        return (*maker.args, *args), maker.keywords
    return args, {}


def filled_cells(function: types.FunctionType) -> list[tuple[int, object]]:
    """The position and contents of each cell of a closure that is not empty."""
    cells = enumerate(function.__closure__ or ())
    return [(i, cell.cell_contents) for i, cell in cells if cell != types.CellType()]


def slots_of(value: object) -> list[str]:
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base)]
    members = [item for base in bases for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def buffer_contents(value: Any) -> bytes | None:
    """The contents of a buffer, such as an `array.array` or memory shared between processes."""
    try:
        return memoryview(value).tobytes()
    except (TypeError, ValueError):
        return None


def public_attributes(value: object) -> list[str]:
    return [name for name in vars(value) if not name.startswith("_")]
