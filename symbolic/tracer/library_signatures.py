"""Reading a call's arguments by the library's own signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence


def without_defaults(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]] | None:
    """The same call with optional arguments as keywords, and none that repeats its default.

    An overload then need not list the arguments that it leaves at their defaults. None if the
    function has no fixed signature, or the arguments do not fit it.
    """
    try:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return None
    required: list[object] = []
    optional: dict[str, object] = {}
    for name, value in given.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            return None
        if parameter.kind is parameter.VAR_KEYWORD:
            optional |= value
        elif parameter.default is parameter.empty:
            required.append(value)
        elif type(value) is not type(parameter.default) or value != parameter.default:
            optional[name] = value
    return required, optional
