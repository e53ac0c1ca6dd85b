"""`dynamic=`: axes whose lengths are named sizes, so that one compilation serves them all.

Each axis has a size of its own, and those that must agree are compared at run time. A named size
does not broadcast, so where code fails on a length of 1, that call is compiled for its own shapes.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import numpy as np

from gradsmith.compiler.options import DynamicAxes
from gradsmith.compiler.signature import Arguments, Leaf, Signature, Traced
from gradsmith.compiler.transformed import Transformed
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.dims import Dim, argument_size
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.tracer.paths import PathChanged

# What NumPy and our checks raise for lengths that do not fit.
SIZE_ERRORS = (ValueError, IndexError)


def with_dynamic_axes(target: Transformed, arguments: Arguments) -> Arguments:
    """The call with named sizes on its dynamic axes; as it is if one of those is empty."""
    signature, dynamic = arguments.signature, dict(target.options.dynamic)
    args, kwargs = signature.structure.children
    known = target.parameter_names()
    _require_parameters(target, target.options.dynamic, [*known, *kwargs.keys])
    names = [*(known + [""] * len(args.children))[: len(args.children)], *kwargs.keys]
    leaves, fixed = list(signature.leaves), signature.sparse_positions()
    start = 0
    for name, child in zip(names, (*args.children, *kwargs.children), strict=True):
        for i, path in enumerate(child.paths() if name in dynamic else (), start):
            leaf = leaves[i]
            if i in fixed or (isinstance(leaf, Traced) and leaf.labels is not None):
                raise TypeError(f"dynamic= takes arrays, and {name} is sparse or a pandas object")
            if isinstance(leaf, Traced) and (leaf.type.shape or not path):
                label = name + "".join(f"[{key!r}]" for key in path)
                leaves[i] = _with_sizes(leaf, label, dynamic[name])
        start += len(child.paths())
    general = arguments._replace(signature=signature._replace(leaves=tuple(leaves)))
    return arguments if 0 in dynamic_lengths(general) else general


def _require_parameters(target: Transformed, dynamic: DynamicAxes, known: list[str]) -> None:
    for name, _ in dynamic:
        if name not in known:
            parameters = inspect.signature(target.function).parameters
            has_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
            is_keyword = name in parameters and parameters[name].kind.name == "KEYWORD_ONLY"
            if not (has_any or is_keyword):
                raise TypeError(f"dynamic= names {name!r}, but the arguments are {known}")


def _with_sizes(leaf: Traced, label: str, axes: tuple[int, ...]) -> Traced:
    shape: list[Dim] = list(leaf.type.shape)
    for axis in axes:
        if not -len(shape) <= axis < len(shape):
            raise ShapeError(f"dynamic= names axis {axis} of {label}, which has {len(shape)} axes")
        shape[axis] = argument_size(label, axis % len(shape))
    return leaf._replace(type=leaf.type.with_shape(tuple(shape)))


def dynamic_places(signature: Signature) -> list[tuple[int, int]]:
    """Each axis with a named size, as the array's position among the traced leaves and the axis."""
    traced = [leaf for leaf in signature.leaves if isinstance(leaf, Traced)]
    return [
        (i, axis)
        for i, leaf in enumerate(traced)
        for axis, dim in enumerate(leaf.type.shape)
        if type(dim) is not int
    ]


def dynamic_lengths(arguments: Arguments) -> list[int]:
    values = arguments.traced_values()
    return [np.shape(values[i])[axis] for i, axis in dynamic_places(arguments.signature)]


def declining_short_axes(
    places: list[tuple[int, int]], code: Function, *, follows_path: bool
) -> Function:
    """`code`, which leaves empty axes to other code, and so any call with a length 1 that fails.

    Code that follows a path leaves every length 1, since a `try` may have caught that failure.
    """

    def run(*inputs: np.ndarray) -> object:
        shortest = min([inputs[i].shape[axis] for i, axis in places])
        if shortest == 0 or (shortest == 1 and follows_path):
            raise PathChanged
        try:
            return code(*inputs)
        except SIZE_ERRORS:
            if shortest == 1:
                raise PathChanged from None
            raise

    return run


def changed_axes(parameters: Sequence[str], old: Signature, new: Signature) -> dict[str, object]:
    """The `dynamic=` that would serve two calls of one structure, if their lengths differ."""
    args, kwargs = new.structure.children
    children = zip(parameters, (*args.children, *kwargs.children), strict=True)
    found: dict[str, list[int]] = {}
    for i, name in enumerate(name for name, child in children for _ in child.paths()):
        pairs = zip(_shape(old.leaves[i]), _shape(new.leaves[i]), strict=False)
        for axis, (a, b) in enumerate(pairs):
            if a != b and axis not in found.setdefault(name, []):
                found[name].append(axis)
    return {name: axes[0] if len(axes) == 1 else tuple(axes) for name, axes in found.items()}


def _shape(leaf: Leaf) -> tuple[Dim, ...]:
    return leaf.type.shape if isinstance(leaf, Traced) and leaf.labels is None else ()
