"""Setting attributes and variables that may outlive the call."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Sequence
from typing import Any

from gradsmith.capture.outside.libraries import is_users_class
from gradsmith.capture.outside.objects import class_member
from gradsmith.capture.outside.places import ABSENT, OutsidePlace, store
from gradsmith.capture.outside.reads import read_outer
from gradsmith.capture.outside.recording import current_recording, refuse_change
from gradsmith.capture.runtime.state import about_to_change
from gradsmith.symbolic.ir.types import Function


def set_attribute(owner: object, name: str, value: object, fallback: Function = setattr) -> None:
    """Store an attribute, or delete it for ABSENT. `fallback` does it if `owner` is not outside."""
    recording = current_recording()
    origin = recording.origin(owner)
    if origin is None:
        about_to_change(owner)
        fallback(owner, name, *([] if value is ABSENT else [value]))
        return
    place = OutsidePlace.of_attribute(owner, name, *origin)
    if not recording.is_watched(owner) or not _is_plain_store(owner, place, value):
        refuse_change(place.label)
    is_local_class = isinstance(owner, type) and "<locals>" in owner.__qualname__
    if is_local_class and recording.guards.is_constant(origin.path):
        refuse_change(place.label)  # each call may be meant to make a new class
    recording.check_may_write(place.label)
    read = functools.partial(recording.adopt_attribute, owner, name, origin)
    if value is ABSENT:
        read(only_indexed=True)  # it must be there
    about_to_change(owner, is_journalled=True)
    if isinstance(place.holder, dict) and recording.stand_in(place.holder) is not place.holder:
        attributes = recording.stand_in(place.holder)  # the trace has had `vars(owner)`
        about_to_change(attributes)
        store(attributes, name, value)
    else:
        recording.writes.binding(place, owner, read)[name] = value


def inherited_assignment(function: Any, args: Sequence[Any]) -> object:
    """A call of `object.__setattr__` or `__delattr__`, bound or not; else NotImplemented."""
    if not isinstance(function, types.WrapperDescriptorType | types.MethodWrapperType):
        return NotImplemented
    is_assignment = function.__name__ in ("__setattr__", "__delattr__")
    if function.__objclass__ is not object or not is_assignment:
        return NotImplemented
    if isinstance(function, types.MethodWrapperType):
        args = (function.__self__, *args)
    owner, name, *value = args
    member = class_member(type(owner), name)
    if hasattr(type(member), "__set__") and not isinstance(member, types.MemberDescriptorType):
        return NotImplemented
    fallback = getattr(object, function.__name__)
    set_attribute(owner, name, value[0] if value else ABSENT, fallback)
    return None


def _is_plain_store(owner: object, place: OutsidePlace, value: object) -> bool:
    """Whether the assignment does no more than fill a place, from which it can be read again."""
    if isinstance(owner, type):
        is_data = value is not ABSENT and not hasattr(type(value), "__get__")
        return is_data and not issubclass(owner, enum.Enum) and not place.name.startswith("__")
    member = class_member(type(owner), place.name)
    if isinstance(member, types.MemberDescriptorType):
        return is_users_class(member.__objclass__) and not isinstance(owner, dict)
    if value is ABSENT and hasattr(type(owner), place.name):
        return False
    return isinstance(place.holder, dict) and not hasattr(type(member), "__set__")


class OuterVariables:
    """Stands for the globals and the closure of a function, when one of them is set or deleted."""

    def __init__(self, outer: functools.partial[object]) -> None:
        (self._function,) = outer.args

    def __setitem__(self, name: str, value: object) -> None:
        recording, function = current_recording(), self._function
        path = recording.fixed_origin(function).path
        place = OutsidePlace.of_variable(function, name, path)
        # Code that was not converted may make a new closure on each call.
        if isinstance(place.holder, types.CellType) and recording.guards.is_constant(path):
            refuse_change(f"the variable {name}")
        if recording.stand_in(place.holder) is not place.holder:  # from `vars(module)`
            refuse_change(f"the variable {name}")
        recording.check_may_write(f"the variable {name}")
        read = functools.partial(read_outer, function, name)
        recording.writes.binding(place, function, read)[name] = value

    def __delitem__(self, name: str) -> None:
        read_outer(self._function, name, only_indexed=True)  # it must be there
        self[name] = ABSENT
