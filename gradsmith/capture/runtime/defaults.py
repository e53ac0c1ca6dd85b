"""The defaults of dataclasses and named tuples, whose generated constructors have no source."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradsmith.capture.outside.freezing import is_constant
from gradsmith.capture.outside.recording import Origin, current_recording


def omitted_arguments(
    kind: type,
    constructor: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    callee: Callable[[Any], Any],
) -> dict[str, Any]:
    """What traced code gets for the arguments that a call of `kind` leaves out.

    Constants are guarded, and left for the constructor to fill in.
    """
    recording = current_recording()
    if recording is None:
        return {}
    guards, code = recording.guards, constructor.__code__
    positional = code.co_varnames[1 : code.co_argcount]
    given = {*positional[: len(args)], *kwargs}
    defaults = constructor.__defaults__ or ()
    places: list[tuple[str, str, Any]] = [
        (positional[i], "__defaults__", i) for i in range(-len(defaults), 0)
    ]
    places += [(name, "__kwdefaults__", name) for name in constructor.__kwdefaults__ or ()]
    fields = getattr(kind, "__dataclass_fields__", {})
    found = {}
    for name, table, key in places:
        if name in given:
            continue
        factory = getattr(fields.get(name), "default_factory", dataclasses.MISSING)
        if factory is not dataclasses.MISSING:
            recording.fixed_origin(factory)
            found[name] = callee(recording.stand_in(factory))()
            continue
        value, values = getattr(constructor, table)[key], getattr(constructor, table)
        path = guards.attribute(guards.constant(constructor), table)
        if not is_constant(value):
            origin = Origin(guards.item(path, key), f"{kind.__name__}.{name}")
            found[name] = recording.adopt(value, origin)
        elif type(values) is tuple:
            guards.same_object(path, values)
        else:
            guards.same_value(guards.item(path, key), value)
    return found
