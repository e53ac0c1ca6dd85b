"""Nested tuples, lists, dicts, named tuples and dataclasses, as leaves and a structure."""

from __future__ import annotations

import collections
import dataclasses
import functools
import numbers
import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

Tree: TypeAlias = object  # whatever is not one of those containers is a leaf

_MAPPINGS = (dict, collections.OrderedDict)


class _ExactKeys(tuple[object, ...]):
    """A dict's keys. Code can tell 1 from True and 0.0 from -0.0, so here they differ."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and _are_same_keys(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _are_same_keys(ones: tuple[object, ...], others: tuple[object, ...]) -> bool:
    if len(ones) != len(others):
        return False
    return all(map(operator.is_, ones, others)) or all(map(_is_same_key, ones, others))


def _is_same_key(one: object, other: object) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple) and isinstance(other, tuple):
        return _are_same_keys(one, other)
    if isinstance(one, numbers.Number | range):
        return repr(one) == repr(other)
    return bool(one == other)


class Structure(NamedTuple):
    """A tree without its leaves. `kind` is None for a leaf."""

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]

    def build(self, leaves: Iterable[object]) -> Any:
        """The tree with these leaves."""
        remaining = iter(leaves)  # the children share it, each taking its own leaves
        if self.kind is None:
            return next(remaining)
        items = [child.build(remaining) for child in self.children]
        if self.kind in (tuple, list):
            return self.kind(items)
        if self.kind in _MAPPINGS:
            return self.kind(zip(self.keys, items, strict=True))
        if issubclass(self.kind, tuple):
            return self.kind._make(items)
        # Not through __init__: a __post_init__ must not run again, least of all on a gradient.
        instance = object.__new__(self.kind)
        for key, item in zip(self.keys, items, strict=True):
            object.__setattr__(instance, key, item)
        return instance

    def paths(self) -> list[tuple[Hashable, ...]]:
        """For each leaf, the keys and positions that lead to it."""
        if self.kind is None:
            return [()]
        keys = self.keys or range(len(self.children))
        return [
            (key, *path)
            for key, child in zip(keys, self.children, strict=True)
            for path in child.paths()
        ]


LEAF = Structure(None, (), ())


def flatten_tree(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and its structure. None is a leaf."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    keys: tuple[Any, ...]
    if kind in (tuple, list):
        keys, items = (), tree
    elif kind in _MAPPINGS:
        keys, items = tuple(tree), tree.values()
        keys = keys if all(type(key) is str for key in keys) else _ExactKeys(keys)
    elif isinstance(tree, tuple) and hasattr(tree, "_make"):
        keys, items = tree._fields, tree
    elif hasattr(kind, "__dataclass_fields__"):
        fields = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        # A cached property follows from the fields, and must go on doing so.
        others = [
            name
            for name in getattr(tree, "__dict__", ())
            if not isinstance(getattr(kind, name, None), functools.cached_property)
        ]
        keys = tuple(dict.fromkeys([*fields, *others]))
        items = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return LEAF
    return Structure(kind, keys, tuple([_flatten(item, leaves) for item in items]))


def leaves_like(structure: Structure, tree: Tree) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is built differently.

    Dicts match whatever the order of their keys, and a list matches a tuple.
    """
    if structure.kind is None:
        return [tree] if flatten_tree(tree)[1] == LEAF else None
    if structure.kind in _MAPPINGS:
        if not isinstance(tree, dict) or set(tree) != set(structure.keys):
            return None
        items = [tree[key] for key in structure.keys]
    elif issubclass(structure.kind, tuple | list):
        if not isinstance(tree, tuple | list) or len(tree) != len(structure.children):
            return None
        items = list(tree)
    elif type(tree) is structure.kind:
        items = [getattr(tree, key) for key in structure.keys]
    else:
        return None
    leaves = []
    for child, item in zip(structure.children, items, strict=True):
        found = leaves_like(child, item)
        if found is None:
            return None
        leaves += found
    return leaves
