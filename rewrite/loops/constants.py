"""Passing constants into loops, so that loops that differ only in those become equal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from gradsmith.rewrite.loops.parts import replace_nodes
from gradsmith.rewrite.passes.indices import READS, WRITES, indices_of
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order, transform
from gradsmith.symbolic.ir.leaves import constant_node, fill_value, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.control import LOOPS, cond
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.indexing import OPERAND
from gradsmith.symbolic.ops.shape import broadcast

_FEWEST_COPIES = 3


def takes_any_constant(node: Node) -> bool:
    """Whether an op is as cheap and as accurate on a run-time value. A power is not."""
    return node.op.name != "power"


class _Opening:
    """Numbers each use of a scalar constant in a loop, and passes in those that are `chosen`."""

    def __init__(self, chosen: Callable[[int], bool]) -> None:
        self.chosen = chosen
        self.constants: list[Node] = []
        self.passed: dict[Node, Node] = {}  # the constant behind each variable

    def _variable(self, constant: Node) -> Node | None:
        self.constants.append(constant)
        if not self.chosen(len(self.constants) - 1):
            return None
        variable = new_variable("constant", constant.type)
        self.passed[variable] = constant
        return variable

    def _operand(self, node: Node) -> Node:
        value, shape = fill_value(node), node.type.shape
        if value is None or not is_static(shape):
            return node
        variable = self._variable(constant_node(value))
        if variable and shape:
            return broadcast.node(variable, axes=tuple(range(len(shape))), shape=shape)
        return variable or node

    def _visit(self, node: Node) -> Node:
        if node.label:
            return node
        if node.op in (*LOOPS, cond):
            return self._with_variables(node)
        if isinstance(node.op, Elementwise) and takes_any_constant(node):
            return node.with_operands(map(self._operand, node.operands))
        if node.op in (*READS, *WRITES) and not any(x.type.shape for x in indices_of(node)):
            return self._access(node)
        return node

    def _access(self, node: Node) -> Node:
        given = indices_of(node)
        remaining, key, indices = iter(given), [], []
        for entry in node.attrs.key:
            if entry is OPERAND:
                indices.append(next(remaining))
            elif type(entry) is int and (variable := self._variable(constant_node(entry))):
                indices.append(variable)
                entry = OPERAND
            key.append(entry)
        arrays = node.operands[: len(node.operands) - len(given)]
        return node.op.node(*arrays, *indices, key=tuple(key))

    def _with_variables(self, node: Node) -> Node:
        known, bodies = len(self.passed), bodies_of(node)
        outputs = {name: transform(body.outputs, self._visit) for name, body in bodies.items()}
        variables = list(itertools.islice(self.passed, known, None))
        changes = {
            name: Body.of([*body.parameters, *variables], outputs[name])
            for name, body in bodies.items()
        }
        return node.op.node(*node.operands, *variables, **dict(node.attrs.replace(**changes)))

    def opened(self, loop: Node) -> Node:
        node = self._with_variables(loop)
        node = node.with_operands([self.passed.get(x, x) for x in node.operands])
        node.origin = loop.origin
        return node


def pass_differing_constants(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with one body for loops that differed only in constants."""
    loops = [x for x in topological_order(outputs) if x.op in LOOPS and not x.label]
    copies: dict[Hashable, dict[Node, list[Node]]] = defaultdict(dict)
    for loop in loops if len(loops) >= _FEWEST_COPIES else ():
        opening = _Opening(lambda _: True)
        copies[loop.op, opening.opened(loop).attrs][loop] = opening.constants
    changes: dict[Node, Node] = {}
    for constants in copies.values():
        differs = [len(set(uses)) > 1 for uses in zip(*constants.values(), strict=True)]
        if len(constants) >= _FEWEST_COPIES and any(differs):
            changes |= {x: _Opening(differs.__getitem__).opened(x) for x in constants}
    return replace_nodes(outputs, changes) if changes else list(outputs)
