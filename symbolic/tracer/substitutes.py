"""Functions that are traced in place of a library's own source, where that is compiled or unfit.

Unlike an overload, a substitute stands in only where the source would be traced: when the call,
or the object whose method it is, depends on the arguments. It is converted as the source would be,
so it may use the library's objects. If it refuses a call, that is made at run time.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType

from gradsmith.symbolic.tracer.registry import Overload

SUBSTITUTES: dict[str, FunctionType] = {}
_by_last_name: dict[str, list[str]] = {}


def substitutes(*names: str) -> Callable[[Overload], Overload]:
    """Register the function for these functions, classes or methods of a subpackage."""

    def register(function: Overload) -> Overload:
        assert isinstance(function, FunctionType)  # only that can be converted
        for name in names:
            SUBSTITUTES[name] = function
            _by_last_name.setdefault(name.rpartition(".")[2], []).append(name)
        return function

    return register


def substitute_for(function: object) -> FunctionType | None:
    for name in _by_last_name.get(getattr(function, "__name__", ""), ()):
        package, subpackage, *path = name.split(".")
        module = sys.modules.get(f"{package}.{subpackage}")
        if functools.reduce(lambda x, part: getattr(x, part, None), path, module) == function:
            return SUBSTITUTES[name]
    return None
