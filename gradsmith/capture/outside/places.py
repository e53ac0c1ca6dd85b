"""The places outside a function that hold one value each: attributes, globals and cells."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from gradsmith.capture.outside.guards import Path
from gradsmith.capture.outside.libraries import is_read_by_attribute, is_users_function
from gradsmith.capture.outside.objects import class_member, instance_dict, is_traced

ABSENT = object()


class OutsidePlace(NamedTuple):
    """`name` in `holder`: a namespace's dict, a cell, a class, or an instance with slots."""

    holder: Any
    name: str
    path: Path  # an expression for the holder
    label: str  # as the user wrote it

    @classmethod
    def of_attribute(cls, owner: object, name: str, path: Path, label: str) -> OutsidePlace:
        is_slot = isinstance(class_member(type(owner), name), types.MemberDescriptorType)
        if isinstance(owner, type) or is_slot or not hasattr(owner, "__dict__"):
            return cls(owner, name, path, f"{label}.{name}")
        return cls(vars(owner), name, f"{path}.__dict__", f"{label}.{name}")

    @classmethod
    def of_variable(cls, function: Any, name: str, path: Path) -> OutsidePlace:
        """A variable of the function's closure, or else a global."""
        free = function.__code__.co_freevars
        if name not in free:
            return cls(function.__globals__, name, f"{path}.__globals__", name)
        position = free.index(name)
        return cls(function.__closure__[position], name, f"{path}.__closure__[{position}]", name)

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def load(self) -> object:
        """What is stored here, without running any of the user's code."""
        holder = self.holder
        if isinstance(holder, dict | type):
            return (holder if isinstance(holder, dict) else vars(holder)).get(self.name, ABSENT)
        name = "cell_contents" if isinstance(holder, types.CellType) else self.name
        try:
            return object.__getattribute__(holder, name)
        except (AttributeError, ValueError):
            return ABSENT


def store(holder: Any, name: str, value: object) -> None:
    """Set a place, or empty it for ABSENT, without running any of the user's code."""
    if isinstance(holder, dict):
        if value is ABSENT:
            holder.pop(name, None)
        else:
            holder[name] = value
        return
    base: Any = type if isinstance(holder, type) else object
    attribute = "cell_contents" if isinstance(holder, types.CellType) else name
    if value is not ABSENT:
        base.__setattr__(holder, attribute, value)
    elif OutsidePlace(holder, name, "", "").load() is not ABSENT:
        base.__delattr__(holder, attribute)


class Originals:
    """What objects held before code ran whose writes the journal does not see."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any, bool]] = {}

    def remember(self, value: object, *, may_be_new: bool = False) -> None:
        if is_users_function(value):
            holders = [value.__globals__, *(value.__closure__ or ())]
        else:
            holders = [value, instance_dict(value) if is_read_by_attribute(value) else None]
        for holder in holders:
            if type(holder) in (list, dict, types.CellType) and id(holder) not in self._saved:
                self._saved[id(holder)] = holder, _contents(holder), may_be_new

    def restore(self) -> bool:
        """Take out the tensors that were left in them. True if one was surely outside."""
        was_outside = False
        for holder, before, may_be_new in self._saved.values():
            now = _contents(holder)
            left = [k for k, x in now.items() if x is not before.get(k) and _holds_tensor(x)]
            was_outside = was_outside or (bool(left) and not may_be_new)
            if isinstance(holder, list) and left:
                holder[:] = before.values()
            else:
                for key in left:
                    store(holder, key, before.get(key, ABSENT))
        return was_outside


def _contents(holder: Any) -> dict[Any, object]:
    if isinstance(holder, types.CellType):
        return {"": OutsidePlace(holder, "", "", "").load()}
    return dict(enumerate(holder) if isinstance(holder, list) else holder)


def _holds_tensor(value: object) -> bool:
    return is_traced(value) or (is_read_by_attribute(value) and is_traced(instance_dict(value)))
