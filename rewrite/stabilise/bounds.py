"""Which data may be infinite. Zeros are supposed anywhere, but infinities only in bounds."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops import activations as act
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import special as sp
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.indexing import index
from gradsmith.symbolic.ops.shape import broadcast

_DISTRIBUTIONS = (sp.erf, sp.erfc, sp.ndtr, sp.log_ndtr, sp.gammainc, sp.gammaincc, uf.arctan)
# These have other uses, and count as distribution functions only in a difference.
_LEVELLING = (uf.exp, uf.expm1, uf.tanh, act.sigmoid)
_MOST_DATA = 8  # behind one node

Data = frozenset[Node]


def bounds_in(order: Sequence[Node], active: Collection[Node]) -> set[Node]:
    """The data that reaches a distribution function element by element, as edges of bins do."""
    none: Data = frozenset()
    behind: dict[Node, Data] = {}
    levelled: dict[Node, Data] = {}
    bounds: set[Node] = set()
    for node in order:
        if node not in active:
            data = node.operands[0] if node.op is broadcast else node
            behind[node] = none if data.op is constant else frozenset([data])
        elif node.op.is_elementwise or node.op.moves >= Moves.VIEW:
            data_of = [behind.get(x, none) for x in node.operands]
            if 0 < len(found := none.union(*data_of)) <= _MOST_DATA:
                behind[node] = found
                parts = [levelled.get(x, none) for x in node.operands]
                levelled[node] = found if node.op in _LEVELLING else none.union(*parts)
                if node.op in _DISTRIBUTIONS:
                    bounds |= found
                elif node.op is ew.subtract and all(parts):
                    is_diff = all(x.op is index for x in node.operands)
                    bounds |= parts[0] if is_diff else parts[0] ^ parts[1]
    return bounds
