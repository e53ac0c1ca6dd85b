"""Which elements of a linear map's inputs can reach which elements of its outputs.

The answer holds for every value of the arguments: both arms of a branch count, and an index or an
op about which nothing is known connects everything.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from gradsmith.rewrite.autodiff.forward_mode import LinearMap
from gradsmith.rewrite.sparsity.op_patterns import (
    Fact,
    Sparsity,
    check_size,
    expanded,
    mixed,
    pattern_of,
    union,
)
from gradsmith.symbolic.ir.graph import Body, topological_order
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack
from gradsmith.symbolic.ir.types import TapeType, TupleType
from gradsmith.symbolic.ops import control as ops
from gradsmith.symbolic.tracer.tensor import get

# Up to this many iterations of loops are followed one by one, so that `x[i]` is one element.
MOST_ITERATIONS = 50_000
_ROUNDS_BEFORE_MIXING = 4


def dependence(linear: LinearMap) -> Sparsity:
    """A row for each element of the outputs and a column for each of the inputs, in order."""
    ends = list(itertools.accumulate([x.type.size for x in linear.inputs], initial=0))
    each = scipy.sparse.eye_array(ends[-1], dtype=bool, format="csr")
    given = {}
    for node, (start, end) in zip(linear.inputs, itertools.pairwise(ends), strict=True):
        given[node] = Fact(each[start:end] if end > start else None)
    blocks = [
        scipy.sparse.csr_array((node.type.size, ends[-1]), dtype=bool)
        if fact.pattern is None
        else expanded(fact.pattern, node.type.size)
        for node, fact in zip(linear.outputs, _Analysis().run(linear.outputs, given), strict=True)
    ]
    check_size(sum(block.nnz for block in blocks))
    return scipy.sparse.vstack(blocks, format="csr")


def _either(facts: Sequence[Any]) -> Fact:
    """A fact that holds whichever of these does. A tape's facts, one an iteration, become one."""
    return Fact(union((_either(x) if isinstance(x, list) else x).pattern for x in facts))


def _entries(fact: Fact) -> tuple[int, int]:
    return (0, 0) if fact.pattern is None else (fact.pattern.shape[0], fact.pattern.nnz)


class _Analysis:
    """Interprets a graph on facts. Several results, and a tape's entries, are lists of them."""

    def __init__(self) -> None:
        self.iterations_left = MOST_ITERATIONS

    def run(self, outputs: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        facts = dict(given)
        order = [node for node in topological_order(outputs, stop=given) if node not in given]
        last_reader = {x: node for node in order for x in node.inputs if x not in outputs}
        for node in order:
            facts[node] = self._fact_of(node, [facts[x] for x in node.inputs])
            for x in node.inputs:
                if last_reader.get(x) is node:
                    facts.pop(x, None)
        return [facts[node] for node in outputs]

    def _call(self, body: Body, operands: Sequence[Any]) -> list[Any]:
        return self.run(body.outputs, dict(zip(body.parameters, operands, strict=True)))

    def _fact_of(self, node: Node, inputs: list[Any]) -> Any:
        op, operands = node.op, inputs[: len(node.operands)]
        if op is get:
            return operands[0][node.attrs.item]
        if op is pack:
            return operands
        if op in (ops.region, ops.custom_vjp):
            return self._call(node.attrs.body, operands)
        if op is ops.cond:
            arms = node.attrs.if_false, node.attrs.if_true
            if operands[0].value is not None:
                return self._call(arms[bool(operands[0].value)], operands)
            return list(
                map(_either, zip(*[self._call(arm, operands) for arm in arms], strict=True))
            )
        if op in ops.LOOPS:
            return self._iteration_by_iteration(node, operands) or self._any_iterations(
                node, operands
            )
        patterns = [fact.pattern for fact in operands]
        if all(pattern is None for pattern in patterns):
            value = _value_of(node, inputs)
            if isinstance(node.type, TupleType):
                return [Fact(value=x) for x in value or [None] * len(node.type.items)]
            return Fact(value=value)
        pattern = pattern_of(node, operands)
        if pattern is NotImplemented and op.kernel is None and op.decompositions:
            given = dict(zip(node.inputs, inputs, strict=True))
            return self.run([op.decompositions[0].expand(node)], given)[0]
        fact = Fact(mixed(patterns) if pattern is NotImplemented else pattern)
        return [fact] * len(node.type.items) if isinstance(node.type, TupleType) else fact

    def _iteration_by_iteration(self, node: Node, operands: list[Any]) -> list[Any] | None:
        """A loop's results, if it is known when it stops and that is soon enough."""
        carries = node.attrs.carries
        control, state, tapes, invariants = ops.split_operands(operands, carries, node.attrs.tapes)
        counted = node.op is ops.scan
        if control.value is None or (counted and control.value > self.iterations_left):
            return None
        step = -1 if node.attrs.reverse else 1
        go, recorded = control, []
        for iteration in range(control.value)[::step] if counted else range(self.iterations_left):
            if go.value is None or not go.value:
                break
            self.iterations_left -= 1
            read = [tape[iteration] if isinstance(tape, list) else tape for tape in tapes]
            inputs = [Fact(value=np.int64(iteration)), *state, *read, *invariants]
            go, *results = self._call(node.attrs.body, inputs)
            state = results[:carries]
            recorded.append(results[carries:])
        if not counted and (go.value is None or go.value):
            return None
        count = len(node.type.items) - 1 - carries
        tapes = [[values[i] for values in recorded[::step]] for i in range(count)]
        return [Fact(value=np.int64(len(recorded))), *state, *tapes]

    def _any_iterations(self, node: Node, operands: list[Any]) -> list[Any]:
        """A loop's results after any number of iterations: a fixed point."""
        carries = node.attrs.carries
        _, state, tapes, invariants = ops.split_operands(operands, carries, node.attrs.tapes)
        state, tapes = ([_either([fact]) for fact in facts] for facts in (state, tapes))
        for round_number in itertools.count():
            _, *results = self._call(node.attrs.body, [Fact(), *state, *tapes, *invariants])
            wider = list(map(_either, zip(state, results, strict=False)))
            if round_number >= _ROUNDS_BEFORE_MIXING + carries:
                # A pattern that keeps spreading would take a round for each element.
                wider = [
                    old if _entries(old) == _entries(new) else Fact(mixed([new.pattern]))
                    for old, new in zip(state, wider, strict=True)
                ]
            if list(map(_entries, wider)) == list(map(_entries, state)):
                break
            state = wider
        return [Fact(), *state, *[_either([fact]) for fact in results[carries:]]]


def _value_of(node: Node, inputs: Sequence[Fact]) -> Any:
    """The node's value if those of its inputs are known, else None."""
    if node.op in (variable, parameter, ops.check) or isinstance(node.type, TapeType):
        return None
    if not node.op.built_in or any(fact.value is None for fact in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            values = {x: fact.value for x, fact in zip(node.inputs, inputs, strict=True)}
            return evaluate([node], values)[0]
    except (ArithmeticError, IndexError, ValueError):
        return None  # the call itself will raise, if it gets this far
