"""Values that tracing can have on demand, since they depend on no argument."""

from __future__ import annotations

import copy
import sys
from typing import Any, NamedTuple

import numpy as np

from gradsmith.capture.outside.guards import Guards, Path
from gradsmith.symbolic.ir.dims import expressions_in, symbols_of
from gradsmith.symbolic.ir.graph import all_nodes, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.tracer.tensor import Tensor


class Input(NamedTuple):
    name: str
    variable: Node
    tensor: Tensor
    path: Path
    value: Any


class KnownValues:
    def __init__(self, guards: Guards) -> None:
        self.unfrozen: dict[Node, Input] = {}  # the outside inputs whose values were not needed yet
        self._guards = guards
        self._values: dict[Node, Any] = {}
        self._unknowable: set[Node] = set()

    def find_value(self, node: Node) -> object:
        """The value of a node that depends on no argument. The outside values in it get frozen."""
        if node in self._values or node in self._unknowable:
            return self._values.get(node)
        order = topological_order([node], stop=self._values)
        if not node.is_constant:
            free = [n for n in order if n.op is variable and n not in self._values]
            if any(n not in self.unfrozen for n in free) or _has_named_size(node):
                self._unknowable.add(node)
                return None
            for item in [self.unfrozen.pop(n) for n in free]:
                self._values[item.variable] = np.array(item.value)
                self._guards.same_value(item.path, copy.copy(item.value))
                if np.ndim(item.value) > 1:  # a library may follow the layout, as order="K" does
                    self._guards.require(f"{item.path}.strides == {item.value.strides}")
        # Operands are kept too, so that reading elements does not compute their array each time.
        wanted = [n for n in (*node.operands, node) if isinstance(n.type, TensorType)]
        known = {n: self._values[n] for n in order if n in self._values}
        self._values.update(zip(wanted, evaluate(wanted, known), strict=True))
        return self._values[node]


def _has_named_size(node: Node) -> bool:
    return "sympy" in sys.modules and any(
        not hasattr(symbol, "definer")
        for inner in all_nodes([node])
        for dim in expressions_in(inner.attrs)
        for symbol in symbols_of(dim)
    )
