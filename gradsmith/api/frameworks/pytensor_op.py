"""A compiled function as a PyTensor `Op`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op

from gradsmith.api.compiled import Compiled
from gradsmith.api.frameworks.array_functions import ArrayFunction, Results
from gradsmith.symbolic.errors import GradsmithError
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.trees import Tree

_GUESSED_LENGTHS = range(2, 17)


def call(compiled: Compiled, /, *args: Tree, **kwargs: Tree) -> Tree:
    function, given = ArrayFunction.of_call(
        compiled, (args, kwargs), lambda leaf: isinstance(leaf, Variable)
    )
    operands = list(map(pt.as_tensor_variable, given))
    results = _results(function, operands)
    is_known = all(None not in x.type.shape for x in operands)
    types = [
        pt.TensorType(
            kind.dtype.name, [n if is_known and type(n) is int else None for n in kind.shape]
        )
        for kind in results.types
    ]
    return results.build(NumPyOp(function, types)(*operands, return_list=True))


def _results(function: ArrayFunction, operands: Sequence[Variable]) -> Results:
    """The results' ranks and dtypes, for which any lengths do that the function takes."""
    shapes = [x.type.shape for x in operands]
    fixed = [x.shape for x in function.leaves if isinstance(x, np.ndarray)]
    known = [n for shape in (*shapes, *fixed) for n in shape if n is not None and n > 1]
    failure: Exception | None = None
    for guess in dict.fromkeys([*known, *_GUESSED_LENGTHS]):
        types = [
            TensorType(tuple(guess if n is None else n for n in shape), np.dtype(x.dtype))
            for x, shape in zip(operands, shapes, strict=True)
        ]
        try:
            return function.results([np.ones(*kind) for kind in types])
        except (ValueError, IndexError, AssertionError) as error:
            if all(None not in shape for shape in shapes):
                raise
            failure = failure or error
    raise GradsmithError(
        f"{function.name} needs the lengths of its operands, whose shapes are {shapes}; give them "
        "with shape= or pytensor.tensor.specify_shape"
    ) from failure


def _is_float(x: Variable) -> bool:
    return np.dtype(x.dtype).kind in "fc"


class NumPyOp(Op):
    def __init__(self, function: ArrayFunction, types: Sequence[pt.TensorType]) -> None:
        self.function, self.types = function, types

    def __str__(self) -> str:
        return f"gradsmith{{{self.function.name}}}"

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(map(pt.as_tensor_variable, inputs)), [x() for x in self.types])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        pairs = zip(inputs, node.inputs, strict=True)  # Numba's linker may pass Python numbers
        arrays = self.function(*[np.asarray(value, x.dtype) for value, x in pairs])
        for cell, array, kind in zip(storage, arrays, self.types, strict=True):
            cell[0] = np.require(array, kind.dtype, "CW")

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[_is_float(x)] * len(node.outputs) for x in node.inputs]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        if any(x.dtype.startswith("complex") for x in (*inputs, *outputs)):
            raise TypeError("PyTensor has no gradients of complex values")
        given = {
            i: g
            for i, g in enumerate(cotangents)
            if _is_float(outputs[i]) and not isinstance(g.type, DisconnectedType)
        }
        # A constant is data, whose gradient would cost time and need not exist.
        wanted = {
            i: x for i, x in enumerate(inputs) if _is_float(x) and not isinstance(x, Constant)
        }
        found = [x.zeros_like() for x in wanted.values()]
        if given and wanted:
            function = self.function.pullback(tuple(wanted), tuple(given))
            op = NumPyOp(function, [x.type for x in wanted.values()])
            found = op(*given.values(), *inputs, return_list=True)
        others = [
            grad_not_implemented(self, i, x, "It is a constant.")
            if _is_float(x)
            else disconnected_type()
            for i, x in enumerate(inputs)
        ]
        by_position = dict(zip(wanted, found, strict=True))
        return [by_position.get(i, other) for i, other in enumerate(others)]

    L_op = pullback  # its name before PyTensor 3
