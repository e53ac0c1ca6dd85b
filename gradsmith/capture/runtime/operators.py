"""Operators, attributes and subscripts in converted code."""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradsmith.capture.outside.freezing import is_constant
from gradsmith.capture.outside.libraries import (
    PROCESS_STATE,
    class_member,
    is_sparse,
    is_users_class,
    is_users_function,
    package_of,
)
from gradsmith.capture.outside.recording import current_recording, is_container
from gradsmith.capture.outside.rereading import reread_attribute, reread_layout
from gradsmith.capture.pandas_objects import PandasTensor, is_pandas
from gradsmith.capture.runtime import failures, integers
from gradsmith.capture.runtime.branches import negation, short_circuit, truth
from gradsmith.capture.runtime.calls import callee, dispatched, iterated, special_method
from gradsmith.capture.runtime.identity import is_same
from gradsmith.capture.runtime.library_calls import call_for_real
from gradsmith.capture.runtime.state import local
from gradsmith.capture.runtime.values import (
    about_to_change,
    as_frame,
    as_number,
    coerced,
    exposed,
    is_size,
    is_traced,
    plain,
    real_type,
    settled,
)
from gradsmith.capture.tracing import note_assignment
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.path_joins import Slot, is_numeric
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in

_MOST_SELECTED = 64  # items of a list; a write at a traced position costs a select for each
_NUMBERS = (int, float, bool)
_KEEP_SIZES = ("add", "sub", "mul", "floordiv", "mod")
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def binary(name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    operate = getattr(operator, f"__{'i' * in_place}{name}__")
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        return operate(left, right)
    methods = [(left, f"__i{name}__", right)] * in_place
    methods += [
        (left, f"__{name}__", right),
        (right, f"__{_MIRRORED.get(name, 'r' + name)}__", left),
    ]
    for owner, method_name, other in methods:
        method = special_method(owner, method_name)
        result = method(other) if method else NotImplemented
        if result is not NotImplemented:
            return result
    if name not in _KEEP_SIZES or not all(type(x) is int or is_size(x) for x in (left, right)):
        left, right = as_number(left), as_number(right)
    if isinstance(left, str) and name == "mod" and is_traced(right):
        return failures.percent_formatted(left, right)
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return settled(_traced_binary(name, operate, left, right))
    if is_container(left) and name not in _MIRRORED:  # joining and repeating look at no item
        if in_place and not isinstance(left, tuple):
            about_to_change(left)
        return operate(left, right if is_container(right) else exposed(right))
    result = operate(exposed(left), exposed(right))
    return result if result is left else settled(result)


def _traced_binary(name: str, operate: Callable[..., Any], left: Any, right: Any) -> Any:
    if name == "mul":  # `[0.0] * n` repeats the list
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, list | tuple | str) and count._form is not Form.ARRAY:
                return sequence * operator.index(count)
    if isinstance(left, list) and operate is operator.iadd:
        about_to_change(left)
        return operate(left, iterated(right))
    if is_sparse(left) or is_sparse(right):
        left, right = (SparseMatrix.of(x) if is_sparse(x) else x for x in (left, right))
    elif is_pandas(left) or is_pandas(right):
        left, right = (as_frame(x) if is_pandas(x) else x for x in (left, right))
    integers.check_range(name, left, right)
    return operate(exposed(left), exposed(right))


def in_place(name: str, left: Any, right: Any) -> Any:
    if type(left) is np.ndarray and isinstance(right, Tensor):
        right = _for_plain_array(right)
    return binary(name, left, right, in_place=True)


def _for_plain_array(value: Any) -> Any:
    way_out = (
        "that array was made by a library or outside any function, so make a new one with np.array"
    )
    return (
        value._concrete("a write into a plain array", way_out)
        if isinstance(value, Tensor)
        else value
    )


def unary(name: str, value: Any) -> Any:
    method = special_method(value, f"__{name}__")
    return method() if method else settled(getattr(operator, name)(exposed(value)))


def compare(names: tuple[str, ...], left: Any, right: Any, *rest: Callable[[], Any]) -> Any:
    result = _compare(names[0], left, right)
    if not rest:
        return result
    return short_circuit(True, result, lambda: compare(names[1:], right, rest[0](), *rest[1:]))


def _compare(name: str, left: Any, right: Any) -> Any:
    if name in ("is not", "not in"):
        return negation(_compare(name.replace("not", "").strip(), left, right))
    if name == "in":
        return _contains(right, left)
    return is_same(left, right) if name == "is" else binary(name, left, right)


def _contains(container: Any, value: Any) -> Any:
    method = special_method(container, "__contains__")
    if method:
        return truth(method(value))
    if isinstance(container, PandasTensor):
        return plain(value) in container
    if isinstance(container, Tensor):
        return truth(np.any(container == coerced(value)))
    if isinstance(value, Tensor) and not value.ndim:
        numbers = [x for x in iterated(container) if is_numeric(x)]
        return truth(functools.reduce(np.logical_or, [value == x for x in numbers], False))
    if isinstance(container, dict | set | frozenset):
        recording = current_recording()
        if recording is not None:
            recording.freeze(container)
        return plain(value) in container
    return plain(value) in exposed(container)


def attribute(owner: Any, name: str, only_indexed: bool = False) -> Any:
    if isinstance(owner, Tensor):
        return _tensor_attribute(owner, name)
    recording = current_recording()
    if recording is None:
        return getattr(owner, name)
    if isinstance(owner, super):
        return _inherited_attribute(owner, name)
    member = class_member(type(owner), name)
    if isinstance(member, functools.singledispatchmethod):
        return functools.partial(_call_by_type, member, owner)
    if isinstance(owner, enum.Enum) and _is_settled_member(owner, name):
        return getattr(owner, name)
    if isinstance(owner, types.ModuleType) and (owner.__name__, name) in PROCESS_STATE:
        return recording.adopt_attribute(owner, recording.fixed_origin(owner), name)
    origin = recording.origin(owner)
    if origin is None:
        recording.note_read(owner)
        if is_users_function(class_member(type(owner), "__getattribute__")):
            exposed(owner)
        elif _is_stored_by_library(owner, name):
            recording.strangers.note_attribute(owner, name)
    elif not recording.is_watched(owner):
        return reread_attribute(recording, owner, origin, name)
    else:
        if isinstance(member, property) and recording.written_inputs():
            return callee(member.fget)(owner)  # run for real, it would miss those writes
        return recording.adopt_attribute(owner, origin, name, only_indexed=only_indexed)
    if is_users_class(type(owner)) and name not in getattr(owner, "__dict__", ()):
        return local(_class_attribute(owner, name))
    return local(getattr(owner, name))


def _is_stored_by_library(owner: Any, name: str) -> bool:
    if is_users_class(type(owner)) or isinstance(owner, type | types.ModuleType):
        return False
    return package_of(owner) != "gradsmith" and name in getattr(owner, "__dict__", ())


def _is_settled_member(member: enum.Enum, name: str) -> bool:
    """Whether this is the name or the value of an enumeration's member, and cannot change."""
    is_standard = class_member(type(member), name) is class_member(enum.Enum, name)
    return name in ("name", "value") and is_standard and is_constant(getattr(member, name))


def _inherited_attribute(view: Any, name: str) -> Any:
    bases = view.__self_class__.__mro__
    later = bases[bases.index(view.__thisclass__) + 1 :]
    base = next((base for base in later if name in vars(base)), None)
    member = vars(base)[name] if base else None
    if isinstance(member, property):
        return callee(member.fget)(view.__self__)
    watched = attribute(base, name) if is_users_class(base) else None
    return getattr(view, name) if watched is None or hasattr(member, "__get__") else watched


def _call_by_type(method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    chosen = dispatched(method.dispatcher, args[0])
    return callee(chosen.__get__(owner, type(owner)))(*args, **kwargs)


def _tensor_attribute(x: Tensor, name: str) -> Any:
    if name == "__class__":
        return real_type(x)
    if x._form is Form.PYTHON:
        compile_ints_in([x])
    recording = current_recording()
    layout = reread_layout(recording, x, name) if recording else NotImplemented
    if layout is not NotImplemented:
        return layout
    try:
        return getattr(x, name)
    except AttributeError as error:
        if not isinstance(error, TraceError) or known_value(x._node) is None:
            raise
    member = getattr(np.ndarray, name)
    if not callable(member):
        return call_for_real(getattr, (x, name), {}, f"ndarray.{name}")
    return functools.partial(_real_method, member, x)


def _real_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_for_real(method, args, kwargs, f"ndarray.{method.__name__}")


def _class_attribute(owner: Any, name: str) -> Any:
    """An attribute that an object made while tracing gets from its class, which is outside."""
    kind = type(owner)
    member = class_member(kind, name)
    recording = current_recording()
    if recording is not None and isinstance(member, property | functools.cached_property):
        path = recording.guards.attribute(recording.guards.constant(kind), name)
        recording.guards.same_object(path, member)
    if isinstance(member, property):
        return callee(member.fget)(owner)
    if isinstance(member, functools.cached_property):
        return vars(owner).setdefault(name, callee(member.func)(owner))
    if not hasattr(kind, name):
        if recording is not None:
            recording.guards.require("not hasattr({}, {})", kind, name)
        fallback = special_method(owner, "__getattr__")
        return fallback(name) if fallback else getattr(owner, name)
    if not hasattr(member, "__get__") and not name.startswith("__"):
        return attribute(kind, name)
    if is_users_function(member) or isinstance(member, staticmethod | classmethod):
        attribute(kind, name)
    if is_users_class(type(member)) and recording is not None:  # a descriptor
        recording.fixed_origin(member)
        exposed((member, owner))
    return getattr(owner, name)


def item(owner: Any, key: Any, only_indexed: bool = False) -> Any:
    if isinstance(owner, Tensor):
        return settled(owner[coerced(key)])
    method = special_method(owner, "__getitem__")
    if method:
        return method(key)
    recording = current_recording()
    origin = recording and recording.origin(owner)
    if recording and origin and isinstance(owner, list | tuple | dict):
        if type(key) in (int, str):
            return recording.adopt_item(owner, origin, key, only_indexed=only_indexed)
        owner = recording.adopt(owner, origin) if is_container(owner) else exposed(owner)
    if isinstance(owner, dict):
        key = plain(key)
        fallback = special_method(owner, "__missing__") if key not in owner else None
        return fallback(key) if fallback else local(owner[key])
    if isinstance(owner, list | tuple | str | range):
        return _pick(owner, key) if isinstance(key, Tensor) else local(owner[coerced(key)])
    coerced(key)
    for name in ("r_", "c_"):
        if owner is getattr(np, name):
            return settled(
                registry.OVERLOADS[f"numpy.{name}"](key) if is_traced(key) else owner[key]
            )
    if package_of(owner) == "gradsmith":
        return settled(owner[key])
    if owner is np.s_ or not is_traced(key):
        return (
            settled(owner[key]) if owner is np.mgrid or owner is np.ogrid else exposed(owner)[key]
        )
    if type(owner) is np.ndarray and owner.dtype.kind in "biufc":
        return as_tensor(owner)[key]
    return call_for_real(operator.getitem, (owner, key), {}, f"indexing a {type(owner).__name__}")


def _pick(items: Any, index: Tensor) -> Any:
    """An item of a Python sequence at a traced position, which works if all are numbers."""
    if not items or not all(is_numeric(x) and np.ndim(x) == 0 for x in items) or index.ndim:
        way_out = "keep the items in one array (np.stack) and index that"
        return items[int(index._concrete(f"indexing a {type(items).__name__}", way_out))]
    if len(set(map(real_type, items))) > 1:
        compile_ints_in([index])
    slot = Slot.holding(*items)
    table = (
        np.stack([Tensor(slot.fit(x)) for x in items])
        if is_traced(items)
        else np.array(items, slot.type.dtype)
    )
    return Tensor(as_tensor(table)[index]._node, slot.form)


def _replace(items: list[Any], index: Tensor, value: Any) -> None:
    """Set an item of a list at a traced position, which works for a few numbers."""
    numbers = [*items, value]
    can_select = 0 < len(items) <= _MOST_SELECTED and known_value(index._node) is None
    if index.ndim or not (can_select and all(is_numeric(x) and np.ndim(x) == 0 for x in numbers)):
        way_out = "keep the items in one array (np.stack) and write into that"
        items[int(index._concrete("setting an item of a list", way_out))] = value
        return
    if index.dtype.kind == "f":
        raise TypeError("list indices must be integers or slices, not float")
    integers.prefer_unrolling("the position of a list's item is traced")
    count, slot = len(items), Slot.holding(*numbers)
    require((index >= -count) & (index < count), IndexError, "list assignment index out of range")
    new = Tensor(slot.fit(value))
    for i, old in enumerate(items):
        chosen = np.where(index % count == i, new, Tensor(slot.fit(old)))
        items[i] = Tensor(chosen._node, slot.form)


class Target:
    """Stands for an object whose item or attribute is being set or deleted."""

    owner: Any

    def __init__(self, owner: Any) -> None:
        if not isinstance(owner, Tensor):
            about_to_change(owner)
        vars(self)["owner"] = owner

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = self.owner
        method = special_method(owner, "__setitem__")
        if method:
            method(key, value)
        elif isinstance(owner, list) and isinstance(key, Tensor):
            _replace(owner, key, value)
        elif isinstance(owner, Tensor):
            owner[coerced(key)] = coerced(value)
        elif isinstance(owner, list):
            owner[coerced(key)] = coerced(value) if isinstance(key, slice) else value
        elif isinstance(owner, dict):
            owner[plain(key)] = value
        elif type(owner) is np.ndarray and owner.dtype != object:
            owner[key] = _for_plain_array(value)
        elif is_sparse(owner) or is_pandas(owner):
            call_for_real(owner.__setitem__, (key, value), {})
        else:
            owner[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.owner[key]

    def __setattr__(self, name: str, value: Any) -> None:
        owner = self.owner
        note_assignment(owner, name)
        member = class_member(type(owner), name)
        method = special_method(owner, "__setattr__")
        if isinstance(owner, Tensor):
            if name != "flat":
                raise TraceError(
                    f"setting .{name} of a traced array is not supported; make a new array"
                )
            owner.flat[:] = coerced(value)
        elif method:
            method(name, value)
        elif isinstance(member, property) and member.fset:
            callee(member.fset)(owner, value)
        else:
            setattr(owner, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.owner, name)


def unpacked(value: Any, is_nested: bool = False) -> Any:
    """The right side of an assignment to several names, or to nested groups of them."""
    if is_nested:
        return coerced(unpacked(value))
    if special_method(value, "__iter__") or (isinstance(value, Tensor) and value._node.is_constant):
        return list(iterated(value))
    return value if is_container(value) else exposed(value)


def unpacked_items(items: Any, is_nested: bool) -> Iterator[Any]:
    """What a comprehension with several names after its `for` runs over."""
    return (unpacked(found, is_nested) for found in iterated(items))
