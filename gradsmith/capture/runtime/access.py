"""Attributes and subscripts in converted code: reading, setting and unpacking them."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from gradsmith.capture.outside.libraries import (
    PROCESS_STATE,
    is_sparse,
    is_users_class,
    is_users_function,
    package_of,
)
from gradsmith.capture.outside.objects import (
    class_member,
    instance_dict,
    is_constant,
    is_container,
    is_traced,
)
from gradsmith.capture.outside.places import ABSENT
from gradsmith.capture.outside.reads import exposed, read_layout, read_library_attribute
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.pandas_objects import is_pandas
from gradsmith.capture.runtime import array_flags, integers
from gradsmith.capture.runtime.assignments import set_attribute
from gradsmith.capture.runtime.calls import callee, dispatched, iterated, special_method
from gradsmith.capture.runtime.library_calls import call_on_values
from gradsmith.capture.runtime.library_tracing import is_traceable
from gradsmith.capture.runtime.sparse_calls import about_to_hold_traced, is_varying
from gradsmith.capture.runtime.state import GrowthError, about_to_change, local
from gradsmith.capture.runtime.values import (
    are_scalars,
    as_held,
    coerced,
    for_plain_array,
    plain,
    real_type,
)
from gradsmith.capture.tracing import note_assignment
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.bodies import require
from gradsmith.symbolic.tracer.path_joins import Slot
from gradsmith.symbolic.tracer.scope import known_value
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.traced_ints import compile_ints_in

_MOST_SELECTED = 64  # items of a list; a write at a traced position costs a select for each


def attribute(owner: object, name: str, only_indexed: bool = False) -> object:
    if isinstance(owner, Tensor):
        return _tensor_attribute(owner, name)
    recording = current_recording()
    if not recording.is_watching:
        return getattr(owner, name)
    if isinstance(owner, super):
        return _inherited_attribute(owner, name)
    member = class_member(type(owner), name)
    if isinstance(member, functools.singledispatchmethod):
        return functools.partial(_call_by_type, member, owner)
    if isinstance(owner, enum.Enum) and _is_constant_member(owner, name):
        return getattr(owner, name)
    if isinstance(owner, types.ModuleType) and (owner.__name__, name) in PROCESS_STATE:
        return recording.adopt_attribute(owner, name)
    origin = recording.origin(owner)
    if origin is None:
        recording.strangers.note_read(owner)
        if is_users_function(class_member(type(owner), "__getattribute__")):
            exposed(owner)
        elif _is_stored_by_library(owner, name):
            recording.strangers.note_attribute(owner, name)
    elif not recording.is_watched(owner):
        return read_library_attribute(owner, origin, name)
    else:
        # Run for real, by the guards too, the class's code would miss the changes made so far.
        if isinstance(member, property) and (recording.writes or recording.written_inputs()):
            _guard_member(type(owner), name, member)
            return callee(member.fget)(owner)
        if isinstance(member, functools.cached_property) and recording.writes:
            return _cached_attribute(owner, name, member.func)
        if recording.writes and _is_computed(owner, name, member):
            return _class_attribute(owner, name)
        return recording.adopt_attribute(owner, name, origin, only_indexed=only_indexed)
    if is_users_class(type(owner)) and name not in instance_dict(owner):
        return local(_class_attribute(owner, name))
    if isinstance(member, property) and is_traceable(member.fget) and origin is None:
        return callee(types.MethodType(member.fget, owner))()
    return local(getattr(owner, name))


def _is_computed(owner: object, name: str, member: object) -> bool:
    """Whether reading the attribute runs a descriptor or a `__getattr__` of the user's."""
    kind = type(owner)
    if is_users_function(class_member(kind, "__getattribute__")):
        exposed(owner)
    if member is not None:
        return is_users_class(type(member)) and hasattr(type(member), "__get__")
    has_fallback = is_users_function(class_member(kind, "__getattr__"))
    is_missing = has_fallback and not isinstance(owner, type) and name not in _held(owner)
    if is_missing and not current_recording().writes.has_set_attribute_of(owner, name):
        _guard_presence(owner, name)
    return is_missing


def _held(owner: object) -> dict[str, object]:
    attributes = current_recording().stand_in(instance_dict(owner))
    assert isinstance(attributes, dict)
    return attributes


def _guard_presence(owner: object, name: str) -> None:
    recording = current_recording()
    if hasattr(owner, "__dict__"):
        path = recording.fixed_origin(owner).path
        recording.guards.require(f"({{}} in {path}.__dict__) is {name in vars(owner)}", name)


def _cached_attribute(owner: object, name: str, compute: Function) -> object:
    recording = current_recording()
    if not recording.writes.has_set_attribute_of(owner, name):
        _guard_presence(owner, name)
    if name not in _held(owner):
        set_attribute(owner, name, callee(compute)(owner))
    return recording.adopt_attribute(owner, name)


def _is_stored_by_library(owner: object, name: str) -> bool:
    if is_users_class(type(owner)) or isinstance(owner, type | types.ModuleType):
        return False
    return package_of(owner) != "gradsmith" and name in instance_dict(owner)


def _is_constant_member(member: enum.Enum, name: str) -> bool:
    """Whether this is the name or the value of an enumeration's member, and cannot change."""
    is_standard = class_member(type(member), name) is class_member(enum.Enum, name)
    return name in ("name", "value") and is_standard and is_constant(getattr(member, name))


def _inherited_attribute(view: Any, name: str) -> object:
    bases = view.__self_class__.__mro__
    later = bases[bases.index(view.__thisclass__) + 1 :]
    base = next((base for base in later if name in vars(base)), None)
    member = vars(base)[name] if base else None
    if isinstance(member, property):
        return callee(member.fget)(view.__self__)
    watched = attribute(base, name) if is_users_class(base) else None
    return getattr(view, name) if watched is None or hasattr(member, "__get__") else watched


def _call_by_type(
    method: functools.singledispatchmethod[object],
    owner: object,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    chosen = dispatched(method.dispatcher, args[0])
    return callee(chosen.__get__(owner, type(owner)))(*args, **kwargs)


def _tensor_attribute(x: Tensor, name: str) -> object:
    if name == "__class__":
        return real_type(x)
    if x._form is Form.PYTHON:
        compile_ints_in([x])
    layout = read_layout(x, name)
    if layout is not NotImplemented:
        return layout
    if name in array_flags.ATTRIBUTES and hasattr(real_type(x), name) and not x._dressing:
        return array_flags.ATTRIBUTES[name](x)
    try:
        return getattr(x, name)
    except AttributeError as error:
        if not isinstance(error, TraceError) or not hasattr(real_type(x), name):
            kind = real_type(x)
            prefix = "numpy." if kind.__module__ == "numpy" else ""
            message = f"'{prefix}{kind.__name__}' object has no attribute {name!r}"
            raise AttributeError(message) from None
        if known_value(x._node) is None:
            raise TraceError(error.message) from None  # no handler may take it for a missing one
    member = getattr(np.ndarray, name)
    if not callable(member):
        return call_on_values(getattr, (x, name), {}, f"ndarray.{name}")
    return lambda *args, **kwargs: call_on_values(member, (x, *args), kwargs, f"ndarray.{name}")


def _guard_member(kind: type, name: str, member: object) -> None:
    guards = current_recording().guards
    guards.same_object(guards.attribute(guards.constant(kind), name), member)


def _class_attribute(owner: object, name: str) -> object:
    """An attribute that an object made while tracing gets from its class, which is outside."""
    kind = type(owner)
    member = class_member(kind, name)
    recording = current_recording()
    if isinstance(member, property | functools.cached_property):
        _guard_member(kind, name, member)
    if isinstance(member, property):
        return callee(member.fget)(owner)
    if isinstance(member, functools.cached_property):
        return vars(owner).setdefault(name, callee(member.func)(owner))
    if not hasattr(kind, name):
        recording.guards.require("not hasattr({}, {})", kind, name)
        fallback = special_method(owner, "__getattr__")
        return fallback(name) if fallback else getattr(owner, name)
    if not hasattr(member, "__get__") and not name.startswith("__"):
        return attribute(kind, name)
    if is_users_function(member) or isinstance(member, staticmethod | classmethod):
        attribute(kind, name)
    if is_users_class(type(member)):  # a descriptor
        recording.fixed_origin(member)
        exposed((member, owner))
    return getattr(owner, name)


def item(owner: Any, key: Any, only_indexed: bool = False) -> object:
    if isinstance(owner, Tensor):
        return as_held(owner[coerced(key)])
    method = special_method(owner, "__getitem__")
    if method:
        return method(key)
    recording = current_recording()
    if is_container(owner):
        owner = recording.stand_in(owner)  # working out the key may have changed it
    origin = recording.origin(owner)
    if origin and isinstance(owner, list | tuple | dict):
        if type(key) in (int, str) and not _adds_key(owner, key):
            return recording.adopt_item(owner, origin, key, only_indexed=only_indexed)
        owner = recording.adopt(owner, origin) if is_container(owner) else exposed(owner)
    if isinstance(owner, dict):
        key = plain(key)
        if _adds_key(owner, key):
            about_to_change(owner)
            return owner.setdefault(key, callee(owner.default_factory)())
        fallback = special_method(owner, "__missing__") if key not in owner else None
        return fallback(key) if fallback else local(owner[key])
    if isinstance(owner, list | tuple | str | range):
        return _pick(owner, key) if isinstance(key, Tensor) else local(owner[coerced(key)])
    coerced(key)
    if (owner is np.r_ or owner is np.c_) and is_traced(key):
        return as_held(registry.OVERLOADS["numpy.r_" if owner is np.r_ else "numpy.c_"](key))
    makes_array = any(owner is maker for maker in (np.r_, np.c_, np.mgrid, np.ogrid))
    if package_of(owner) == "gradsmith" or (makes_array and not is_traced(key)):
        return as_held(owner[key])
    if owner is np.s_ or owner is np.index_exp or not is_traced(key):
        return exposed(owner)[key]
    if is_sparse(owner) and is_varying(key):
        return as_held(SparseMatrix.of(exposed(owner))[key])
    subscript = class_member(type(owner), "__getitem__")
    if is_traceable(subscript) and not isinstance(owner, np.ndarray):
        return callee(types.MethodType(subscript, owner))(key)
    if type(owner) is np.ndarray and owner.dtype.kind in "biufc":
        return as_tensor(owner)[key]
    return call_on_values(operator.getitem, (owner, key), {}, f"indexing a {type(owner).__name__}")


def _adds_key(owner: Any, key: object) -> TypeGuard[collections.defaultdict[object, object]]:
    is_default = type(owner) is collections.defaultdict
    return is_default and owner.default_factory is not None and key not in owner


def _pick(items: Sequence[object], index: Tensor) -> object:
    """An item of a Python sequence at a traced position, which works if all are numbers."""
    if not items or not are_scalars(items) or index.ndim:
        way_out = "keep the items in one array (np.stack) and index that"
        try:
            return items[int(index._concrete(f"indexing a {type(items).__name__}", way_out))]
        except TraceError as error:  # a loop that is about to append to the list can read its end
            raise GrowthError(error.message).about(items) from None
    if len(set(map(real_type, items))) > 1:
        compile_ints_in([index])
    slot = Slot.holding(*items)
    if is_traced(items):
        table = np.stack([Tensor(slot.fit(x)) for x in items])
    else:
        table = np.array(items, slot.type.dtype)
    return Tensor(as_tensor(table)[index]._node, slot.form)


def _replace(items: list[object], index: Tensor, value: object) -> None:
    """Set an item of a list at a traced position, which works for a few numbers."""
    numbers = [*items, value]
    can_select = 0 < len(items) <= _MOST_SELECTED and known_value(index._node) is None
    if index.ndim or not (can_select and are_scalars(numbers)):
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

    def __init__(self, owner: object) -> None:
        vars(self)["owner"] = owner

    def __setitem__(self, key: Any, value: object) -> None:
        owner = self.owner
        method = special_method(owner, "__setitem__")
        if not (method or isinstance(owner, Tensor)):
            about_to_change(owner)
        if method:
            method(key, value)
        elif is_sparse(owner) and is_varying((key, value)):
            about_to_hold_traced(owner)[key] = value
        elif isinstance(owner, list) and isinstance(key, Tensor):
            _replace(owner, key, value)
        elif isinstance(owner, Tensor):
            owner[coerced(key)] = coerced(value)
        elif isinstance(owner, list):
            owner[coerced(key)] = coerced(value) if isinstance(key, slice) else value
        elif isinstance(owner, dict):
            owner[plain(key)] = value
        elif type(owner) is np.ndarray and owner.dtype != object:
            owner[key] = for_plain_array(value)
        elif is_sparse(owner) or is_pandas(owner):
            call_on_values(owner.__setitem__, (key, value), {})
        else:
            owner[key] = value

    def __delitem__(self, key: object) -> None:
        method = special_method(self.owner, "__delitem__")
        if method:
            method(key)
        else:
            about_to_change(self.owner)
            del self.owner[plain(key) if isinstance(self.owner, dict) else key]

    def __setattr__(self, name: str, value: object) -> None:
        owner = self.owner
        note_assignment(owner, name)
        if is_sparse(owner) and is_varying(value):
            about_to_hold_traced(owner)
        member = class_member(type(owner), name)
        method = special_method(owner, "__setattr__")
        if isinstance(owner, Tensor):
            array_flags.set_attribute(owner, name, coerced(value))
        elif method:
            method(name, value)
        elif isinstance(member, property) and member.fset:
            callee(member.fset)(owner, value)
        else:
            set_attribute(owner, name, value)

    def __delattr__(self, name: str) -> None:
        owner = self.owner
        member = class_member(type(owner), name)
        method = special_method(owner, "__delattr__")
        if method:
            method(name)
        elif isinstance(member, property) and member.fdel:
            callee(member.fdel)(owner)
        else:
            set_attribute(owner, name, ABSENT, delattr)


def unpacked(value: object, is_nested: bool = False) -> object:
    """The right side of an assignment to several names, or to nested groups of them."""
    if is_nested:
        return coerced(unpacked(value))
    if special_method(value, "__iter__") or (isinstance(value, Tensor) and value._node.is_constant):
        return list(iterated(value))
    return value if is_container(value) else exposed(value)


def unpacked_items(items: object, is_nested: bool) -> Iterator[object]:
    """What a comprehension with several names after its `for` runs over."""
    return (unpacked(found, is_nested) for found in iterated(items))
