"""Working with nested arguments: mapping over their leaves, and packing them into a vector."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradsmith.capture import call_traced
from gradsmith.capture.tracing import Function, is_float, is_tracing
from gradsmith.compiler.cache import forget_all
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import (
    Flatten,
    Tree,
    Unflatten,
    flatten_tree,
    leaves_like,
    register_node,
)


def register_tree(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Let instances of a class be arguments and results, as lists and dicts are.

    Parameters
    ----------
    cls : type
        Its subclasses are not included.
    flatten : callable
        From an instance to `(children, aux_data)`. The second is compiled in, and holds no array.
    unflatten : callable
        From `(aux_data, children)` to an instance. The children may be gradients, or None.

    Examples
    --------
    >>> class Spring:
    ...     def __init__(self, stiffness, name):
    ...         self.stiffness, self.name = stiffness, name
    >>> gs.register_tree(Spring, lambda s: ([s.stiffness], s.name), lambda n, k: Spring(*k, n))
    >>> gs.grad(lambda s: s.stiffness**2)(Spring(3.0, "front")).stiffness
    np.float64(6.0)
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_tree needs a class, not a {type(cls).__name__}")
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError("register_tree needs two functions: flatten and unflatten")
    register_node(cls, flatten, unflatten)
    forget_all()  # they took its instances for static arguments


def tree_map(f: Function, tree: Tree, *others: Tree) -> Any:
    """`f` applied to the leaves at each place in trees of one structure.

    Parameters
    ----------
    f : callable
        Takes a leaf of each tree.
    tree, *others : nested tuples, lists, dicts and dataclasses
        Where any holds None, as a gradient does for what is not a float, `tree`'s leaf is kept.

    Examples
    --------
    >>> gs.tree_map(lambda p, g: p - g, {"w": 3.0, "n": 2}, {"w": 1.0, "n": None})
    {'w': 2.0, 'n': 2}
    """
    leaves, structure = flatten_tree(tree)
    columns = [leaves]
    for other in others:
        matched = leaves_like(structure, other)
        if matched is None:
            raise ValueError("tree_map needs trees with the same nesting, lengths and keys")
        columns.append(matched)
    tracing = is_tracing(columns)

    def mapped(*row: object) -> object:
        if any(leaf is None for leaf in row):
            return row[0]
        return call_traced(f, row, {}) if tracing else f(*row)

    return structure.build(list(map(mapped, *columns)))


def flatten(tree: Tree) -> tuple[Any, Function]:
    """The tree's float leaves as one vector, and the function that turns a vector into a tree.

    Parameters
    ----------
    tree : nested tuples, lists, dicts and dataclasses
        Other leaves are left out, so its gradient flattens to a vector of the same length.

    Examples
    --------
    >>> vector, unflatten = gs.flatten({"w": np.ones(2), "n": 7})
    >>> unflatten(2 * vector)
    {'w': array([2., 2.]), 'n': 7}
    """
    leaves, structure = flatten_tree(tree)
    floats = {
        i: x if isinstance(x, Tensor) else np.asarray(x)
        for i, x in enumerate(leaves)
        if is_float(x)
    }
    layout = {i: (x.shape, x.dtype) for i, x in floats.items()}
    kept = [None if i in floats else leaf for i, leaf in enumerate(leaves)]
    size = sum(math.prod(shape) for shape, _ in layout.values())

    def unflatten(vector: Operand) -> Tree:
        flat = as_tensor(vector) if is_tracing(vector) else np.asarray(vector)
        if flat.shape != (size,):
            raise ShapeError(f"unflatten needs a vector of shape ({size},), not {flat.shape}")
        filled, start = list(kept), 0
        for i, (shape, dtype) in layout.items():
            part = flat[start : start + math.prod(shape)]
            start += math.prod(shape)
            part = (part if dtype.kind == "c" else part.real).astype(dtype)
            filled[i] = part.reshape(shape) if shape else part[0]
        return structure.build(filled)

    parts = [x.reshape(-1) for x in floats.values()]
    return np.concatenate(parts) if parts else np.zeros(0), unflatten
