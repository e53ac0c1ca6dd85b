"""A call of a compiled function as frameworks see an op: from a list of arrays to a list of arrays.

Its derivatives are such functions too, so an op that wraps one has derivatives of every order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.api.compiled import Compiled, compile_with
from gradsmith.api.derivatives import _vjp
from gradsmith.api.jacobians import _jvp
from gradsmith.capture.outside.guards import same_numbers
from gradsmith.compiler.dispatch import Dispatcher
from gradsmith.compiler.signature import take_apart
from gradsmith.compiler.transformed import Interface
from gradsmith.symbolic.errors import GradsmithError, TraceError
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function, TensorType
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.trees import Structure, Tree, flatten_tree

Positions = tuple[int, ...]


class OutsideState:
    """What a call read from outside its arguments. Its derivatives run later, and read it again."""

    def __init__(self, name: str, read: Callable[[], Sequence[object] | None]) -> None:
        self._name, self._read = name, read
        self._values = [np.array(x) for x in read() or ()]

    def require_unchanged(self) -> None:
        now = self._read()
        if now is None or not all(map(same_numbers, now, self._values)):
            raise GradsmithError(
                f"something that {self._name} reads from outside has changed since the op was "
                "applied; pass it as an argument"
            )


class Results(NamedTuple):
    """What a call gives, as its trace shows."""

    types: list[TensorType]  # of the arrays
    leaves: list[object]  # with a node for each array
    structure: Structure
    outside: OutsideState

    def build(self, arrays: Sequence[object]) -> Tree:
        remaining = iter(arrays)
        return self.structure.build(
            next(remaining) if isinstance(leaf, Node) else leaf for leaf in self.leaves
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayFunction:
    """`compiled`, with all the leaves of its arguments fixed but those at `slots`."""

    compiled: Compiled
    structure: Structure  # of (args, kwargs)
    leaves: tuple[object, ...]
    slots: Positions

    @classmethod
    def of_call(
        cls, compiled: Compiled, call: Tree, is_operand: Callable[[object], bool]
    ) -> tuple[ArrayFunction, list[Any]]:
        """The function of the framework's values among `(args, kwargs)`, and those values."""
        leaves, structure = flatten_tree(call)
        slots = tuple(i for i, leaf in enumerate(leaves) if is_operand(leaf))
        # Derivatives run later, by when the caller may have changed an array.
        fixed = tuple(
            None if i in slots else leaf.copy() if type(leaf) is np.ndarray else leaf
            for i, leaf in enumerate(leaves)
        )
        return cls(compiled, structure, fixed, slots), [leaves[i] for i in slots]

    @property
    def name(self) -> str:
        return self.compiled._target.name.replace("on_copies_", "", 1)

    def _arguments(self, arrays: Sequence[object]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        given = dict(zip(self.slots, [np.asarray(x)[()] for x in arrays], strict=True))
        return self.structure.build(given.get(i, leaf) for i, leaf in enumerate(self.leaves))

    def __call__(self, *arrays: object) -> list[np.ndarray]:
        args, kwargs = self._arguments(arrays)
        leaves = flatten_tree(self.compiled(*args, **kwargs))[0]
        return [np.asarray(leaf) for leaf in leaves if _is_array(leaf)]

    def results(self, arrays: Sequence[object]) -> Results:
        """It is compiled for these operands, but not run."""
        dispatcher = Dispatcher(self.compiled._target, self.compiled._family)
        arguments = take_apart(*self._arguments(arrays))
        call = dispatcher.match(arguments)[0].program.call
        if call.generators or call.write_back or call.written:
            raise TraceError(
                f"{self.name} draws random numbers or changes something outside it, and another "
                "framework would run it again for each derivative; pass the numbers in, and "
                "return the new values"
            )
        types = [leaf.tensor_type for leaf in call.leaves if isinstance(leaf, Node)]
        subject = arguments.subject(self.compiled._function)
        outside = OutsideState(self.name, lambda: call.reader(subject) if call.reader else ())
        return Results(types, call.leaves, call.structure, outside)

    def static_results(self, types: Sequence[TensorType]) -> Results:
        """`results` for made-up operands, with a number for each length."""
        arrays = [np.ones(*kind) for kind in types]
        found = self.results(arrays)
        if all(is_static(kind.shape) for kind in found.types):
            return found
        with np.errstate(all="ignore"):
            return found._replace(types=[TensorType(x.shape, x.dtype) for x in self(*arrays)])

    def pullback(self, operands: Positions, results: Positions) -> ArrayFunction:
        """From (cotangents of those results, all operands) to the cotangents of those operands."""
        return self._derived(pullback, len(results), operands, results)

    def pushforward(self, operands: Positions, results: Positions) -> ArrayFunction:
        """From (tangents of those operands, all operands) to the tangents of those results."""
        return self._derived(pushforward, len(operands), operands, results)

    def _derived(
        self, transformation: Function, seeds: int, operands: Positions, results: Positions
    ) -> ArrayFunction:
        moving = tuple(self.slots[i] for i in operands)
        args, kwargs = self.structure.build(self.leaves)
        leaves, structure = flatten_tree((((None,) * seeds, *args), kwargs))
        slots = (*range(seeds), *[seeds + i for i in self.slots])
        compiled = compile_with(self.compiled, transformation, moving, results)
        return ArrayFunction(compiled, structure, tuple(leaves), slots)


def _is_array(leaf: object) -> bool:
    """Whether a leaf of a result is an array in compiled code, as every number but a bool is."""
    kinds = Tensor | np.ndarray | np.number | np.bool_ | int | float | complex
    return isinstance(leaf, kinds) and type(leaf) is not bool


def on_copies(f: Function) -> Function:
    """The transformation that keeps `f` from writing into the framework's arrays."""

    def run(*args: Tree, **kwargs: Tree) -> Tree:
        leaves, structure = flatten_tree((args, kwargs))
        args, kwargs = structure.build(
            x.copy() if type(x) is Tensor and x._form is Form.ARRAY else x for x in leaves
        )
        return f(*args, **kwargs)

    return run


def _restricted(
    f: Function, call: Tree, moving: Positions, results: Positions
) -> tuple[Function, list[Any]]:
    """Some results of a call as a function of some leaves of its arguments, and those leaves."""
    leaves, structure = flatten_tree(call)

    def run(*values: Tensor) -> tuple[Any, ...]:
        given = dict(zip(moving, values, strict=True))
        args, kwargs = structure.build(given.get(i, leaf) for i, leaf in enumerate(leaves))
        arrays = list(filter(_is_array, flatten_tree(f(*args, **kwargs))[0]))
        return tuple(arrays[i] for i in results)

    return run, [leaves[i] for i in moving]


@Interface(leading_arguments=("g",))
def pullback(f: Function, moving: Positions, results: Positions) -> Function:
    def run(seeds: tuple[Tensor, ...], /, *args: Tree, **kwargs: Tree) -> Tree:
        function, point = _restricted(f, (args, kwargs), moving, results)
        return _vjp(function)(*point)[1](seeds)

    return run


@Interface(leading_arguments=("tangents",))
def pushforward(f: Function, moving: Positions, results: Positions) -> Function:
    def run(seeds: tuple[Tensor, ...], /, *args: Tree, **kwargs: Tree) -> Tree:
        function, point = _restricted(f, (args, kwargs), moving, results)
        return _jvp(function)(*point, *seeds)[1]

    return run
