"""`copy.copy` and `copy.deepcopy`, whose results hold traced arrays like any object made here."""

from __future__ import annotations

import copy
from typing import Any

from gradsmith.capture.outside.libraries import class_member, is_users_class
from gradsmith.capture.outside.recording import current_recording
from gradsmith.capture.runtime.builtin_overloads import stands_for
from gradsmith.capture.runtime.values import exposed, settled

_CUSTOMISING = (
    "__copy__", "__deepcopy__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__",
    "__new__",
)  # fmt: skip


def _attributes(value: Any) -> dict[str, Any] | None:
    """All that an instance holds, as traced code sees it; None if it is copied in its own way."""
    kind = type(value)
    if (
        not is_users_class(kind)
        or not hasattr(value, "__dict__")
        or class_member(kind, "__slots__")
        or any(class_member(kind, n) is not class_member(object, n) for n in _CUSTOMISING)
    ):
        return None
    recording = current_recording()
    origin = recording.origin(value) if recording else None
    if recording is None or origin is None:
        return vars(value)
    return recording.adopt_attribute(value, origin, "__dict__")


@stands_for(copy.copy, only_traced=False)
def _shallow(x: Any) -> Any:
    attributes = _attributes(x)
    if attributes is None:
        return NotImplemented
    result = object.__new__(type(x))
    vars(result).update(attributes)
    return result


@stands_for(copy.deepcopy, only_traced=False)
def _deep(x: Any, memo: dict[int, Any] | None = None) -> Any:
    memo = {} if memo is None else memo
    if id(x) in memo:
        return memo[id(x)]
    attributes = _attributes(x)
    if attributes is not None:
        memo[id(x)] = object.__new__(type(x))
        vars(memo[id(x)]).update({name: _deep(item, memo) for name, item in attributes.items()})
    elif type(x) is list:
        memo[id(x)] = []
        memo[id(x)].extend([_deep(item, memo) for item in x])
    elif type(x) is dict:
        memo[id(x)] = {}
        memo[id(x)].update({_deep(key, memo): _deep(item, memo) for key, item in x.items()})
    elif type(x) is tuple:
        memo[id(x)] = tuple(_deep(item, memo) for item in x)
    else:
        memo[id(x)] = settled(copy.deepcopy(exposed(x), memo))
    return memo[id(x)]
