"""Taking a derivative for an object of an ordinary class, which is otherwise a static argument."""

from __future__ import annotations

import types

from gradsmith.capture.outside.libraries import is_read_by_attribute
from gradsmith.capture.outside.objects import (
    bound_instance,
    filled_cells,
    is_float,
)
from gradsmith.capture.outside.reads import with_stand_ins
from gradsmith.capture.outside.recording import current_recording
from gradsmith.symbolic.trees import Tree, flatten_tree, open_object, split_node, stored_attributes


def is_plain_object(value: object) -> bool:
    """Whether `value` is only its attributes, and is not taken apart as a tree."""
    is_ordinary = type(value).__new__ is object.__new__ or type(value) is types.SimpleNamespace
    return is_ordinary and is_read_by_attribute(value) and split_node(value) is None


def with_objects_opened(argument: Tree) -> Tree:
    """An argument to differentiate. If it holds no float, its plain objects become trees.

    Those are copies. Beside a float, an object stays static, as settings and data are meant to.
    """
    if any(map(is_float, flatten_tree(argument)[0])):
        return argument
    originals: dict[int, object] = {}
    opened = _opened(argument, (), originals)
    for leaf in flatten_tree(opened)[0]:
        for held in _bound_to(leaf):
            if id(held) in originals:
                _refuse(held, "a method or function that is bound to it")
    return opened


def _opened(tree: Tree, enclosing: tuple[int, ...], originals: dict[int, object]) -> Tree:
    leaves, structure = flatten_tree(with_stand_ins(tree))
    for i, leaf in enumerate(leaves):
        if not is_plain_object(leaf):
            continue
        if id(leaf) in enclosing:
            _refuse(leaf, "itself, through its attributes")
        attributes = _opened(_attributes(leaf), (*enclosing, id(leaf)), originals)
        assert isinstance(attributes, dict)
        if any(map(is_float, flatten_tree(attributes)[0])):
            originals[id(leaf)] = leaf
            leaves[i] = open_object(type(leaf), attributes)
    return structure.build(leaves)


def _attributes(value: object) -> dict[str, object]:
    recording = current_recording()
    if recording.origin(value):
        return recording.adopt_attributes(value, cached=False)
    recording.strangers.note_read(value)
    return stored_attributes(value, cached=False)


def _bound_to(function: object) -> list[object]:
    if isinstance(function, types.FunctionType):
        return [held for _, held in filled_cells(function)]
    return [bound_instance(function)]


def _refuse(value: object, what: str) -> None:
    raise TypeError(
        f"a {type(value).__name__} that holds {what} cannot be differentiated, since a derivative "
        "works on a copy; say how to take it apart with gs.register_tree"
    )
