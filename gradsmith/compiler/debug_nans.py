"""`debug_nans=True`: interpreting the graph to find the op where a NaN in the results began."""

from __future__ import annotations

import dataclasses
import functools
import linecache
from collections.abc import Sequence

import numpy as np

from gradsmith.backends.common.routine import Line
from gradsmith.compiler.program import Program
from gradsmith.symbolic.errors import BackwardLocation
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Function
from gradsmith.symbolic.ops.elementwise import Elementwise, where


def _has_nan(value: object) -> bool:
    return getattr(value, "dtype", np.dtype(bool)).kind in "fc" and bool(np.isnan(value).any())


class _Blame:
    """What made each NaN, by the identity of the value, so that it follows it into bodies.

    A NaN that is discarded on the way, as by `np.where`, is blamed for nothing.
    """

    def __init__(self) -> None:
        self.causes: dict[int, tuple[object, str]] = {}  # holding the value keeps its id unique

    def cause(self, value: object) -> str | None:
        return self.causes.get(id(value), (None, None))[1]

    def watch(self, node: Node, operands: Sequence[object], value: object) -> None:
        if node.is_constant and not node.operands:
            return  # a NaN spelled out in the code is blamed on the op that lets it through
        for result in value if isinstance(value, tuple | list) else [value]:
            if id(result) not in self.causes and _has_nan(result):
                self.causes[id(result)] = result, self._explain(node, operands, result)

    def _explain(self, node: Node, operands: Sequence[object], result: object) -> str:
        suspects, inputs = operands, ""
        if isinstance(node.op, Elementwise):
            at = np.unravel_index(np.argmax(np.isnan(result)), np.shape(result))
            numbers = [np.asarray(operand)[at] for operand in operands]
            suspects = [x for x, number in zip(operands, numbers, strict=True) if _has_nan(number)]
            if node.op is where:
                suspects = [operands[1 if numbers[0] else 2]]
            inputs = f"({', '.join(map(str, numbers))})"
            inputs += f" at index {tuple(map(int, at))}" if at else ""
        for cause in filter(None, map(self.cause, suspects)):
            return cause
        direction = "backward" if isinstance(node.origin, BackwardLocation) else "forward"
        place = ""
        if node.origin:
            place = f", from {node.origin}\n    {linecache.getline(*node.origin).strip()}".rstrip()
        return f"{node.op.name}{inputs} made a NaN in the {direction} pass{place}"


def watching_for_nans(program: Program, is_rechecked: bool) -> Program:
    """The program, which interprets its graph: first, or else if the recheck leaves a NaN."""
    name, inputs, routine = f"{program.prefix}debug_nans", program.call.inputs, program.routine
    outputs = program.lowering.outputs[: len(routine.results)]
    functions: dict[str, Function] = {
        name: functools.partial(_raise_at_first_nan, inputs, outputs),
        f"{name}_in": lambda *results: any(map(_has_nan, results)),
    }
    line = f"{name}({', '.join(inputs)})"
    if is_rechecked:
        body = [*routine.body, Line(f"if {name}_in({', '.join(routine.results)}): {line}")]
    else:
        body = [Line(line), *routine.body]
    routine = dataclasses.replace(routine, body=body, functions=routine.functions | functions)
    return dataclasses.replace(program, routine=routine)


def _raise_at_first_nan(inputs: dict[str, Node], outputs: Sequence[Node], *values: object) -> None:
    """Raise FloatingPointError, naming its cause, if an output would hold a NaN."""
    blame = _Blame()
    given, sizes = {}, {}
    for (name, node), value in zip(inputs.items(), values, strict=True):
        given[node] = array = np.asarray(value, node.type.dtype)
        pairs = zip(node.type.shape, array.shape, strict=True)
        sizes.update({dim: size for dim, size in pairs if getattr(dim, "is_Symbol", False)})
        if _has_nan(array):
            blame.causes[id(array)] = array, f"the NaN in the input {name} reaches the result"
    with np.errstate(all="ignore"):
        results = evaluate(outputs, given, sizes, watch=blame.watch)
    for cause in filter(None, map(blame.cause, results)):
        raise FloatingPointError(cause)
