"""Objects that traced code holds, although it neither made them nor read them from a known place.

A singleton is one, and so is whatever a library hands out. Those that a library made for this call
die with it. Any that outlives the call is outside.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from gradsmith.symbolic.tracer.tensor import Tensor


class Strangers:
    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._changed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._attributes: dict[int, dict[str, None]] = {}
        self._libraries: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note_made(self, instance: Any) -> None:
        _add(self._made, instance)

    def note_rebuilt(self, tree: Any) -> None:
        """Note the dataclasses in a call's arguments, which were built around their stand-ins."""
        if hasattr(type(tree), "__dataclass_fields__") and id(tree) not in self._made:
            self.note_made(tree)
        for part in _parts(tree):
            self.note_rebuilt(part)

    def note_read(self, instance: Any) -> None:
        if id(instance) not in self._made:
            _add(self._met, instance)

    def note_attribute(self, instance: Any, name: str) -> None:
        """Note a read from a library's object, of which only what was read is to be guarded."""
        if id(instance) not in self._libraries:
            self._attributes[id(instance)] = {}
        _add(self._libraries, instance)
        self._attributes[id(instance)][name] = None

    def surviving_attributes(self) -> list[tuple[Any, str]]:
        return [(x, name) for x in self._libraries.values() for name in self._attributes[id(x)]]

    def note_changed(self, instance: Any) -> None:
        if id(instance) not in self._made:
            _add(self._changed, instance)

    def changed(self) -> list[Any]:
        return list(self._changed.values())

    def survivors(self) -> list[Any]:
        """Those still alive, except what the trace itself filled and has not let go of yet."""
        return [x for x in self._met.values() if not _holds_tensor(x)]


def _add(instances: weakref.WeakValueDictionary[int, Any], instance: Any) -> None:
    with contextlib.suppress(TypeError):  # not every class allows weak references
        instances[id(instance)] = instance


def _parts(tree: Any) -> list[Any]:
    if hasattr(type(tree), "__dataclass_fields__"):
        return [getattr(tree, name, None) for name in type(tree).__dataclass_fields__]
    if isinstance(tree, dict):
        return list(tree.values())
    return list(tree) if isinstance(tree, list | tuple) else []


def _holds_tensor(instance: Any) -> bool:
    values = getattr(instance, "__dict__", {}).values()
    return any(isinstance(x, Tensor) for value in values for x in (value, *_parts(value)))
