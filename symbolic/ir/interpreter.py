"""A plain interpreter for graphs: it folds constants, checks rules and is the back ends' oracle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import Dim, map_expressions
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function, TensorType

if TYPE_CHECKING:
    import sympy


def evaluate(
    outputs: Sequence[Node],
    inputs: Mapping[Node, object] | None = None,
    sizes: Mapping[sympy.Symbol, int] | None = None,
    *,
    by_reference: bool = False,
    watch: Callable[[Node, Sequence[Any], Any], None] | None = None,
) -> list[Any]:
    """The values of `outputs`, given those of the inputs and of the named sizes.

    Results may be views of the inputs. `by_reference` computes a composite by its reference
    function where it has one, so that the result does not depend on its rules. `watch` is shown
    each node with its operands' values and its own.
    """
    values: dict[Node, Any] = dict(inputs or {})

    def resolve(dim: sympy.Expr) -> Dim:
        known = {s: int(values[s.definer]) for s in dim.free_symbols if hasattr(s, "definer")}
        return dim.xreplace({**(sizes or {}), **known})

    def as_function(body: Body) -> Function:
        return lambda *arguments: evaluate(
            body.outputs,
            dict(zip(body.parameters, arguments, strict=True)),
            sizes,
            by_reference=by_reference,
            watch=watch,
        )

    for node in topological_order(outputs, stop=values):
        if node in values:
            continue
        operands = [values[operand] for operand in node.operands]
        function = (by_reference and node.op.reference) or node.op.function
        if function is not None:
            attrs = {
                name: as_function(value) if isinstance(value, Body) else value
                for name, value in map_expressions(resolve, node.attrs)
            }
            value = function(*operands, **attrs)
        elif node.op.decompositions:
            expansion = node.op.decompositions[0].expand(node)
            (value,) = evaluate([expansion], values, sizes, by_reference=by_reference)
        else:
            raise TraceError(f"{node.op.name} has no value here: it is an input or has no kernel")
        if isinstance(node.type, TensorType) and getattr(value, "dtype", None) != node.type.dtype:
            value = node.type.dtype.type(value)
        if watch:
            watch(node, operands, value)
        values[node] = value
    return [values[node] for node in outputs]


def quiet_value(node: Node) -> object:
    """The node's value, or None if computing it warns or raises: that must happen at run time."""
    try:
        with np.errstate(all="raise", under="ignore"):
            return evaluate([node])[0]
    except (ArithmeticError, IndexError, ValueError):
        return None
