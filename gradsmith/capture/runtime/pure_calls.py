"""A library call as a function of its traced arguments alone, and the proof that it is one.

Compiled code may drop, repeat and reorder such a call, so it must have no effect but its result.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradsmith.capture.outside.libraries import is_library, package_of
from gradsmith.capture.outside.objects import bound_instance, is_size
from gradsmith.capture.runtime.values import real_value
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.types import Array, Function
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor, snapshot
from gradsmith.symbolic.trees import flatten_tree

_COMPUTING = frozenset({"numpy", "scipy", "sklearn", "math", "cmath", "_bisect", "statistics"})
_FOR_EFFECT = ("scipy.io", "scipy.datasets", "sklearn.datasets", "numpy.testing", "numpy.ctypeslib")
_WRITING = ("save", "dump", "write", "tofile", "export", "plot", "memmap", "open")
# These would be told about the memory of a copy.
_ABOUT_MEMORY = ("shares_memory", "may_share_memory", "byte_bounds", "isfortran")
_STATELESS = (type, types.ModuleType, types.BuiltinFunctionType, np.ufunc)


def is_for_effect(function: object) -> bool:
    """Whether it is one of the libraries' ways to files and screens, which must not be tried."""
    module, name = (str(getattr(function, key, "")) for key in ("__module__", "__name__"))
    return module.startswith(_FOR_EFFECT) or name.startswith(_WRITING)


def may_be_pure(function: object) -> bool:
    """Whether it is safe to try the function, or to hold an instance of the class."""
    if is_for_effect(function) or getattr(function, "__name__", None) in _ABOUT_MEMORY:
        return False
    owner = bound_instance(function)
    package = package_of(function if owner is None else owner)
    is_third_party = not is_library(package) and package not in sys.stdlib_module_names
    return package in _COMPUTING or is_third_party


@contextlib.contextmanager
def global_draws() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether `np.random` has been drawn from, and undoes those draws."""
    generator = np.random.get_bit_generator()
    state = generator.state
    try:
        yield lambda: _contents(generator.state) != _contents(state)
    finally:
        generator.state = state


class PureCall:
    """`function(*args, **kwargs)`, to be called with the values of the tensors in `operands`.

    An argument may itself be a `PureCall`, which stands for its result.
    """

    def __init__(
        self, name: str, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.name = name
        self.operands: list[Tensor] = []
        owner = bound_instance(function)
        self._method = None if owner is None else function.__name__
        leaves, self._structure = flatten_tree((tuple(args), dict(kwargs)))
        self._leaves = [
            self._kept(leaf) for leaf in (function if owner is None else owner, *leaves)
        ]

    def _kept(self, leaf: object) -> object:
        if type(leaf) is PureCall:
            self.operands += leaf.operands
            return leaf
        if isinstance(leaf, Tensor) or is_size(leaf):
            self.operands.append(snapshot(as_tensor(leaf)))
            return self.operands[-1]
        if _is_stateless(leaf):
            return leaf
        pickle.dumps(leaf)  # fails on a closure, and on an object that holds traced values
        return copy.deepcopy(leaf)

    def __call__(self, *values: Array) -> object:
        return self._run(values, is_checked=False)

    def checked(self, values: Sequence[Any]) -> object:
        """The result, or a TraceError if the call proves to have effects or to be random."""
        with global_draws() as has_drawn, np.errstate(all="ignore"):
            results = [self._run(values, is_checked=True) for _ in range(2)]
            if has_drawn() or _contents(results[0]) != _contents(results[1]):
                raise TraceError(f"{self.name} gives something else each time")
        return results[0]

    def _run(self, values: Sequence[Array], is_checked: bool) -> object:
        leaves: list[Any] = []
        arrays: list[tuple[np.ndarray, Array]] = []
        position = 0
        for leaf in self._leaves:
            if isinstance(leaf, Tensor):
                leaves.append(real_value(leaf, values[position]))
                if isinstance(leaves[-1], np.ndarray):
                    arrays.append((leaves[-1], values[position]))
                position += 1
            elif type(leaf) is PureCall:
                leaves.append(leaf(*values[position : position + len(leaf.operands)]))
                position += len(leaf.operands)
            else:
                leaves.append(leaf)
        function = leaves[0] if self._method is None else getattr(leaves[0], self._method)
        args, kwargs = self._structure.build(leaves[1:])
        before = _contents((leaves[0], args, kwargs)) if is_checked else None
        result = function(*args, **kwargs)
        is_written = any(given.tobytes() != np.asarray(x).tobytes() for given, x in arrays)
        if is_written or (is_checked and before != _contents((leaves[0], args, kwargs))):
            raise TraceError(f"{self.name} changes an argument, or its own object")
        parts = [x for x in flatten_tree(result)[0] if isinstance(x, np.ndarray)]
        if any(np.may_share_memory(part, given) for part in parts for given, _ in arrays):
            raise TraceError(f"{self.name} gives a view of an argument")
        return result


def _is_stateless(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return is_library(value.__globals__.get("__name__")) and "<" not in value.__qualname__
    is_compiled = "cython_function" in type(value).__name__ or hasattr(value, "_implementation")
    return is_compiled or (isinstance(value, _STATELESS) and bound_instance(value) is None)


def _contents(tree: object) -> object:
    """What a tree holds, to compare. Private attributes are left out, as libraries cache there."""
    leaves, structure = flatten_tree(tree)
    return structure, list(map(_leaf_contents, leaves))


def _leaf_contents(leaf: object) -> object:
    if _is_stateless(leaf):
        return id(leaf)
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.shape, leaf.dtype, leaf.tobytes()
    attributes = getattr(leaf, "__dict__", {})
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    try:
        return pickle.dumps(public or leaf)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TraceError(f"a {type(leaf).__name__} cannot be compared") from error
