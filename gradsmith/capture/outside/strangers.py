"""Objects that traced code holds, although it neither made them nor read them from a known place.

A singleton is one, and so is whatever a library hands out. Those that a library made for this call
die with it. Any that outlives the call is outside.
"""

from __future__ import annotations

import contextlib
import weakref

from gradsmith.capture.outside.libraries import is_read_by_attribute
from gradsmith.capture.outside.objects import instance_dict, parts_of
from gradsmith.symbolic.tracer.tensor import Tensor


class _Survivors(weakref.WeakValueDictionary[int, object]):
    """A set of objects by identity, which does not keep them alive."""

    def add(self, instance: object) -> None:
        with contextlib.suppress(TypeError):  # not every class allows weak references
            self[id(instance)] = instance


class Strangers:
    def __init__(self) -> None:
        self.made = _Survivors()
        self.changed = _Survivors()
        self._read = _Survivors()
        self._of_libraries = _Survivors()
        self._attributes: dict[int, dict[str, None]] = {}

    def note_read(self, instance: object) -> None:
        if is_read_by_attribute(instance) and id(instance) not in self.made:
            self._read.add(instance)

    def note_changed(self, instance: object) -> None:
        if id(instance) not in self.made:
            self.changed.add(instance)

    def note_attribute(self, instance: object, name: str) -> None:
        """Note a read from a library's object, of which only what was read is to be guarded."""
        if id(instance) not in self._of_libraries:
            self._attributes[id(instance)] = {}
        self._of_libraries.add(instance)
        self._attributes[id(instance)][name] = None

    def surviving_attributes(self) -> list[tuple[object, str]]:
        return [(x, name) for x in self._of_libraries.values() for name in self._attributes[id(x)]]

    def survivors(self) -> list[object]:
        """Those still alive, except what the trace itself filled and has not let go of yet."""
        return [x for x in self._read.values() if not _holds_tensor(x)]


def _holds_tensor(instance: object) -> bool:
    values = instance_dict(instance).values()
    return any(
        isinstance(x, Tensor) for value in values for x in (value, *parts_of(value).values())
    )
