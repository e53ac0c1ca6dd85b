"""Which values a logarithm or a quotient would like to have as scaled exponentials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gradsmith.rewrite.session import current_session
from gradsmith.rewrite.stabilise.building import CONTROL, is_backward, is_real
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves, Op
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.ops.indexing import assign_out_
from gradsmith.symbolic.ops.reductions import reduce_prod, reduce_sum
from gradsmith.symbolic.ops.sequences import cumsum
from gradsmith.symbolic.ops.shape import cast, concatenate
from gradsmith.symbolic.ops.stacking import pick

HYPERBOLIC = (uf.sinh, uf.cosh, uf.expm1)
GROWING = (uf.exp, uf.exp2, uf.power, act.sigmoid, *HYPERBOLIC)
LOGARITHMS = (uf.log, uf.log2, uf.log10, uf.log1p)
POWERS = (ew.square, uf.sqrt, uf.cbrt, uf.reciprocal, uf.constant_power, uf.power)
JOINING = (ew.where, concatenate, assign_out_)
_EXPONENTS: dict[Op, float] = {ew.square: 2, uf.sqrt: 0.5, uf.cbrt: 1 / 3, uf.reciprocal: -1}
_CARRYING = {
    *(ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide, cast, contract),
    *(reduce_sum, reduce_prod, cumsum, *POWERS, *JOINING),
}


def exponent_of(node: Node) -> float | None:
    """The constant power that a node takes of its operand."""
    return node.attrs.exponent if node.op is uf.constant_power else _EXPONENTS.get(node.op)


def carries_scale(node: Node) -> bool:
    return is_real(node) and (node.op in _CARRYING or node.op.moves >= Moves.VIEW)


def divisor_of(node: Node) -> Node | None:
    if node.op is ew.divide:
        return node.operands[1]
    return node.operands[0] if (exponent_of(node) or 0) < 0 else None


class Demand:
    """That of one graph, if the outputs at the `asked` positions are wanted in scaled form.

    `raw` nodes are needed as plain numbers anyway, and `running` sums for more than their total.
    """

    def __init__(self, outputs: Sequence[Node], asked: frozenset[int] = frozenset()) -> None:
        self.order = topological_order(outputs)
        self.wanted = {outputs[i] for i in asked}
        self.raw = {x for i, x in enumerate(outputs) if i not in asked}
        self.running: set[Node] = set()
        self.asked: dict[Node, frozenset[int]] = defaultdict(frozenset)  # of branches and loops
        self._growing: set[Node] = set()
        for node in self.order:
            is_open = node.op in GROWING or node.op in (parameter, get)
            if is_open or (carries_scale(node) and not self._growing.isdisjoint(node.operands)):
                self._growing.add(node)
        for node in reversed(self.order):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node.op is not pick:
            self.running.update(node.operands)
        if node.op in CONTROL:
            self._enter(node)
        elif node.op is get and node in self.wanted:
            self.asked[node.operands[0]] |= {node.attrs.item}
        elif self.takes_scale_out(node):
            self.wanted.update(filter(is_real, node.operands))
        else:
            if is_carrier := node in self.wanted and carries_scale(node):
                self.wanted.update(filter(is_real, node.operands))
            if node in self.raw or not is_carrier:
                self.raw.update(node.operands)

    def takes_scale_out(self, node: Node) -> bool:
        operand = node.operands[0] if node.op in LOGARITHMS else divisor_of(node)
        return operand in self._growing and is_real(node) and not is_backward(node)

    def _enter(self, node: Node) -> None:
        while True:
            positions = {
                i
                for body in bodies_of(node).values()
                for i, x in enumerate(body.parameters)
                if x in demand_in(body, self.asked[node]).wanted
            }
            carried = {i for i in positions if node.op in LOOPS and 0 < i <= node.attrs.carries}
            if carried <= self.asked[node]:
                break
            self.asked[node] |= carried
        for i, operand in enumerate(node.operands):
            (self.wanted if i in positions else self.raw).add(operand)


def demand_in(body: Body, asked: frozenset[int]) -> Demand:
    return current_session().remember((Demand, body, asked), lambda: Demand(body.outputs, asked))
