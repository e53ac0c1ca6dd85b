"""Nested tuples, lists, dicts, dataclasses and registered classes, as leaves and a structure."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import numbers
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Tree: TypeAlias = object  # whatever is not one of those containers is a leaf

Flatten: TypeAlias = Callable[[Any], tuple[Iterable[Tree], object]]
Unflatten: TypeAlias = Callable[[Any, tuple[Any, ...]], object]

_MAPPINGS = (dict, collections.OrderedDict)
_REGISTERED: dict[type, tuple[Flatten, Unflatten]] = {}
_OWN_ITEMS = "its items"  # the attributes of a dict that is its own `__dict__`
OPENED = "opened"  # the static part of a plain object
# By id, the plain objects that are trees for the rest of this trace, since it differentiates them.
OPEN_OBJECTS: contextvars.ContextVar[dict[int, object] | None]
OPEN_OBJECTS = contextvars.ContextVar("open objects", default=None)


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
    """A tree without its leaves. `kind` is None for a leaf.

    `static` is whatever else it takes to build a registered class, a dict subclass or an object.
    """

    kind: Any
    keys: tuple[Any, ...]
    children: tuple[Structure, ...]
    static: Any = None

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
        if self.kind in _REGISTERED:
            return _REGISTERED[self.kind][1](self.static.value(), tuple(items))
        if issubclass(self.kind, tuple):
            return self.kind._make(items)
        parts = dict(zip(self.keys, items, strict=True))
        if self.static is None:
            return _new_instance(self.kind, parts)
        if self.static == OPENED:
            return open_object(self.kind, parts)
        return _new_mapping(self.kind, parts, self.static.value())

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


class _Static(NamedTuple):
    """A value that is compiled in, safe from later changes to the containers in it."""

    structure: Structure
    leaves: _ExactKeys

    @classmethod
    def of(cls, value: Tree) -> _Static | None:
        """None if it holds an array, which could change unseen."""
        leaves, structure = flatten_tree(value)
        if any(hasattr(type(x), "__array__") and not isinstance(x, np.generic) for x in leaves):
            return None
        return cls(structure, _ExactKeys(leaves))

    def value(self) -> Any:
        return self.structure.build(self.leaves)


class Parts(NamedTuple):
    """One level of a tree."""

    keys: tuple[Any, ...]
    items: Collection[Tree]
    static: object = None

    def replaced(self, kind: type, items: Collection[Tree]) -> Any:
        """That level, with other items."""
        return Structure(kind, self.keys, (LEAF,) * len(items), self.static).build(items)


def register_node(kind: type, flatten: Flatten, unflatten: Unflatten) -> None:
    if kind in (tuple, list, *_MAPPINGS, *_REGISTERED):
        raise ValueError(f"{kind.__name__} is registered as a tree already")
    _REGISTERED[kind] = flatten, unflatten


def is_registered(kind: type) -> bool:
    return kind in _REGISTERED


def open_object(kind: type, attributes: Mapping[str, object]) -> object:
    """A new plain object, which is a tree until the trace ends."""
    instance, opened = _new_instance(kind, attributes), OPEN_OBJECTS.get()
    if opened is not None:
        opened[id(instance)] = instance
    return instance


def is_record(value: object) -> bool:
    """Whether `value` is a tree of its attributes."""
    return hasattr(type(value), "__dataclass_fields__") or id(value) in (OPEN_OBJECTS.get() or ())


def _is_read_only(kind: type, name: str) -> bool:
    member = getattr(kind, name, None)
    return isinstance(member, property) and member.fset is None


def _new_instance(kind: Any, attributes: Mapping[str, object]) -> object:
    # Not through __init__: a __post_init__ must not run again, least of all on a gradient.
    instance = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


def _base_mapping(kind: type) -> Any:
    return collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict


def _new_mapping(kind: type, items: Mapping[object, object], attributes: Any) -> object:
    """A dict subclass as it was stored, since its constructor may take anything."""
    base = _base_mapping(kind)
    mapping = base.__new__(kind)
    for key, item in items.items():
        base.__setitem__(mapping, key, item)
    for name, value in ({"__dict__": mapping} if attributes == _OWN_ITEMS else attributes).items():
        object.__setattr__(mapping, name, value)
    return mapping


def stored_attributes(value: object, *, cached: bool = True) -> dict[str, object]:
    """What an instance holds in its slots and its `__dict__`, with or without cached properties."""
    kind = type(value)
    members = [x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    for name, item in (vars(value) if kind.__dictoffset__ else {}).items():
        if cached or not isinstance(getattr(kind, name, None), functools.cached_property):
            attributes[name] = item
    return attributes


def flatten_tree(tree: Tree) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and its structure. None is a leaf."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def _flatten(tree: Tree, leaves: list[Any]) -> Structure:
    parts = split_node(tree)
    if parts is None:
        leaves.append(tree)
        return LEAF
    children = tuple([_flatten(item, leaves) for item in parts.items])
    return Structure(type(tree), parts.keys, children, parts.static)


def split_node(tree: Any) -> Parts | None:
    """The top level of a tree; None for a leaf."""
    kind = type(tree)
    if kind in (tuple, list):
        return Parts((), tree)
    if kind in _MAPPINGS:
        return Parts(_exact_keys(tree), tree.values())
    if kind in _REGISTERED:
        return _split_registered(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return Parts(kind._fields, tree)
    if is_record(tree):
        is_opened = not hasattr(kind, "__dataclass_fields__")
        fields = [] if is_opened else [field.name for field in dataclasses.fields(tree)]
        # A cached property follows from the fields, and must go on doing so.
        names = [name for name in fields if hasattr(tree, name) and not _is_read_only(kind, name)]
        keys = tuple(dict.fromkeys([*names, *stored_attributes(tree, cached=False)]))
        return Parts(keys, [getattr(tree, key) for key in keys], OPENED if is_opened else None)
    is_mapping = issubclass(kind, dict) and not kind.__module__.startswith("scipy.sparse")
    return _split_mapping(tree) if is_mapping else None


def _exact_keys(keys: Iterable[object]) -> tuple[object, ...]:
    keys = tuple(keys)
    return keys if all(type(key) is str for key in keys) else _ExactKeys(keys)


def _split_registered(tree: object) -> Parts:
    name, found = type(tree).__name__, _REGISTERED[type(tree)][0](tree)
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[0], Iterable)):
        raise TypeError(f"the flatten function of {name} must return a pair: (children, aux_data)")
    static = _Static.of(found[1])
    if static is None:
        raise TypeError(f"the aux_data of {name} holds an array; put that among its children")
    return Parts((), tuple(found[0]), static)


def _split_mapping(tree: dict[object, object]) -> Parts | None:
    """A dict subclass, whose attributes are static. It is a leaf if an array is among them."""
    attributes = stored_attributes(tree)
    if isinstance(tree, collections.defaultdict):
        attributes["default_factory"] = tree.default_factory
    is_own_dict = bool(type(tree).__dictoffset__) and vars(tree) is tree
    static = _Static.of(_OWN_ITEMS if is_own_dict else attributes)
    items = dict(_base_mapping(type(tree)).items(tree))
    return static and Parts(_exact_keys(items), items.values(), static)


def leaves_like(structure: Structure, tree: Tree) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is built differently.

    Dicts match whatever the order of their keys, and a list matches a tuple.
    """
    if structure.kind is None:
        return [tree] if flatten_tree(tree)[1] == LEAF else None
    if structure.kind in _REGISTERED or structure.static == OPENED:
        parts = split_node(tree) if type(tree) is structure.kind else None
        if parts is None or (parts.keys, parts.static) != (structure.keys, structure.static):
            return None
        items = list(parts.items)
        if len(items) != len(structure.children):
            return None
    elif issubclass(structure.kind, dict):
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
