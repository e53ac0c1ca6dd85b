"""Lists, dicts and dataclasses that a traced branch or loop had to copy to join its paths.

The copy may really be its source. As with arrays, changing one makes the other unusable.
"""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from gradsmith.symbolic.errors import TraceError, user_location
from gradsmith.symbolic.tracer.scope import Scope, current_scope

# For each trace, by id: a container, and the containers that it was copied from or to.
_TWINS: weakref.WeakKeyDictionary[Scope, dict[int, tuple[Any, list[Any]]]]
_TWINS = weakref.WeakKeyDictionary()


class Invalidated:
    """An item of a container whose twin was changed."""

    def __init__(self) -> None:
        self._where = user_location()

    def refuse(self, *_: Any) -> NoReturn:
        raise TraceError(
            f"this list, dict or object may be the one that was changed at {self._where}, and "
            "whether it is is known only at run time; copy one of the two"
        )

    __bool__ = __float__ = __eq__ = __array__ = __iter__ = __getitem__ = refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = refuse


def _parts(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if hasattr(type(tree), "__dataclass_fields__"):
        return {name: getattr(tree, name, None) for name in type(tree).__dataclass_fields__}
    return tree if isinstance(tree, dict) else {}


def link(copy: Any, source: Any) -> Any:
    """`copy`, after noting that each container in it may be the one at that place in `source`."""
    scope, parts, sources = current_scope(), _parts(copy), _parts(source)
    if scope is None or copy is source:
        return copy
    if parts and sources and not isinstance(copy, tuple):
        twins = _TWINS.setdefault(scope.root, {})
        for one, other in ((copy, source), (source, copy)):
            twins.setdefault(id(one), (one, []))[1].append(other)
    for key in parts.keys() & sources.keys():
        link(parts[key], sources[key])
    return copy


def before_change(container: Any) -> None:
    scope = current_scope()
    twins = _TWINS.get(scope.root, {}) if scope else {}
    near = twins.get(id(container), (None, []))[1]
    farther = [other for source in near for other in twins[id(source)][1]]
    for twin in (*near, *farther):
        if twin is not container and not isinstance(twin, tuple):
            for key in _parts(twin):
                if isinstance(twin, list | dict):
                    twin[key] = Invalidated()
                else:
                    object.__setattr__(twin, key, Invalidated())
