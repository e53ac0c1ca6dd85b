"""The tidying that a person does while writing down a gradient.

Factors of 1 go, and signs and scalars move to the front of their products. Values stay the same in
exact arithmetic; this is for formulas, and never for code.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsmith.symbolic.ir.graph import rebuild, topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value, filled_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.solving import cofactor, det, inv
from gradsmith.symbolic.ops.ufuncs import power
from gradsmith.symbolic.sympy_bridge.plain_forms import IDENTITY, band_of
from gradsmith.symbolic.tracer.tensor import Tensor

_MOST_SCALARS = 6  # in one product; a longer one is a factor of the next
_SOLVES = ("solve", "solve_triangular")


class _Product(NamedTuple):
    """`number * prod(above) / prod(below) * array`, of which only the last has axes."""

    number: float = 1.0
    above: tuple[Node, ...] = ()
    below: tuple[Node, ...] = ()
    array: Node | None = None  # None stands for ones

    def times(self, other: _Product, array: Node | None) -> _Product:
        above, below = Counter(self.above + other.above), Counter(self.below + other.below)
        left = (tuple((above - below).elements()), tuple((below - above).elements()))
        return _Product(self.number * other.number, *left, array)

    def inverted(self) -> _Product:
        return _Product(1 / self.number, self.below, self.above)

    def node(self, kind: TensorType) -> Node:
        if self.number < 0 and self[1:] != ((), (), None):
            return ew.negative.node(self._replace(number=-self.number).node(kind))
        if not (self.above or self.below or self.array):
            return filled_node(self.number, *kind)
        above, below = (_powers(factors) for factors in (self.above, self.below))
        if self.number != 1 or (below and not above):
            above.insert(0, filled_node(self.number, (), kind.dtype))
        if not above:
            return self.array or filled_node(1, *kind)
        scale = functools.reduce(ew.multiply.node, above)
        if below:
            scale = ew.divide.node(scale, functools.reduce(ew.multiply.node, below))
        if kind.shape:
            scale = ops.broadcast.node(scale, axes=tuple(range(kind.ndim)), shape=kind.shape)
        return ew.multiply.node(scale, self.array) if self.array else scale


def _powers(factors: Sequence[Node]) -> list[Node]:
    return [
        x if count == 1 else power.node(x, filled_node(count, *x.tensor_type))
        for x, count in Counter(factors).items()
    ]


def _whole(node: Node) -> _Product:
    return _Product(array=node) if node.type.shape else _Product(above=(node,))


def _scaled(scale: _Product, node: Node) -> _Product:
    return scale.times(_whole(node), _whole(node).array)


def _sum(a: _Product, b: _Product, kind: TensorType) -> _Product:
    if not (a.number and b.number):
        return a if a.number else b
    if a[1:] == b[1:] and a.number + b.number:
        return a._replace(number=a.number + b.number)
    common = _Product()
    if a.array and b.array and (abs(a.number), *a[1:3]) == (abs(b.number), *b[1:3]):
        common = _Product(abs(a.number), a.above, a.below)
        a, b = (_Product(math.copysign(1, x.number), array=x.array) for x in (a, b))
    if a.number < 0 and b.number < 0:
        common = common._replace(number=-common.number)
        a, b = (x._replace(number=-x.number) for x in (a, b))
    a, b = (b, a) if a.number < 0 else (a, b)
    op = ew.subtract if b.number < 0 else ew.add
    return _scaled(common, op.node(a.node(kind), b._replace(number=abs(b.number)).node(kind)))


def _quotient(a: _Product, b: _Product, kind: TensorType) -> _Product | None:
    if not b.number:
        return None
    array = b.array and ew.divide.node(a.array or filled_node(1, *kind), b.array)
    return a.times(b.inverted(), array or a.array)


def _elementwise_product(a: _Product, b: _Product) -> _Product:
    if not (a.array and b.array):
        return a.times(b, a.array or b.array)
    is_square = a.array is b.array
    return a.times(b, ew.square.node(a.array) if is_square else ew.multiply.node(a.array, b.array))


def _is_scaling(node: Node) -> bool:
    left, right, out = node.attrs.subscripts
    return not (left and right) and out == left + right


def _beside_identity(node: Node, operands: Sequence[Node]) -> Node | None:
    """The other factor of a matrix product with the identity."""
    *sides, out = node.attrs.subscripts
    for i in (0, 1):
        own, other = sides[i], sides[1 - i]
        shared = set(own) & set(other)
        if band_of(operands[i]) == IDENTITY and len(shared) == 1 and shared.isdisjoint(out):
            (kept,) = set(own) - shared
            letters = [kept if letter in shared else letter for letter in other]
            return ops.permute(Tensor(operands[1 - i]), [letters.index(x) for x in out])._node
    return None


def _product_of(node: Node, parts: Sequence[_Product]) -> _Product | None:
    """`node`, whose operands are these, with its scalars brought out."""
    op, kind = node.op, node.tensor_type
    if op is constant and (fill := fill_value(node)) is not None and math.isfinite(fill):
        return _Product(float(fill))
    if op is ew.negative:
        return parts[0]._replace(number=-parts[0].number)
    if op is ew.square and not kind.shape:
        return parts[0].times(parts[0], None)
    if op is cofactor and len(parts) == 1 and kind.ndim == 2:
        inverse = ops.transpose.node(inv.node(*node.operands, checked=True), axes=(1, 0))
        return _Product(above=(det.node(*node.operands),), array=inverse)
    if op is ew.multiply or (op is contract and _is_scaling(node)):
        return _elementwise_product(*parts)
    if op is ew.divide:
        return _quotient(parts[0], parts[1], kind)
    if op in (ew.add, ew.subtract):
        sign = -1 if op is ew.subtract else 1
        return _sum(parts[0], parts[1]._replace(number=sign * parts[1].number), kind)
    is_view = op.moves >= Moves.VIEW and len(parts) == 1
    if is_view and not parts[0].array:
        return parts[0]
    if op is contract:
        linear = [0, 1]
    elif is_view or op in (reduce_sum, ops.embed_diagonal):
        linear = [0]
    elif op.built_in and op.name in _SOLVES:
        linear = [1]
    else:
        return None
    scale, operands = _Product(), list(node.operands)
    for i in linear:
        scale = scale.times(parts[i], None)
        operands[i] = parts[i].array or filled_node(1, *operands[i].tensor_type)
    if op is contract and not all(x.type.shape for x in node.operands):
        return None
    if op is contract and (other := _beside_identity(node, operands)):
        return _scaled(scale, other)
    if op is ops.transpose and operands[0].op is op and kind.ndim == 2:
        return _scaled(scale, operands[0].operands[0])
    return _scaled(scale, node.with_operands(operands))


def _is_real(node: Node) -> bool:
    return isinstance(node.type, TensorType) and node.type.dtype.kind == "f"


def _tidied(node: Node, products: Mapping[Node, _Product]) -> _Product:
    found = None
    if all(x in products for x in node.operands):
        found = _product_of(node, [products[x] for x in node.operands])
    is_usable = found and math.isfinite(found.number)
    if found and is_usable and len(found.above + found.below) <= _MOST_SCALARS:
        return found
    return _whole(node)


def tidy(outputs: Sequence[Node]) -> list[Node]:
    """Graphs of `plain_forms`, tidied."""
    moved: dict[Node, Node] = {}
    products: dict[Node, _Product] = {}  # by the new nodes
    for node in topological_order(outputs):
        moved[node] = new = rebuild(node, moved)
        if _is_real(new):
            product = _tidied(new, products)
            moved[node] = product.node(new.tensor_type)
            products.setdefault(moved[node], product)
    return [moved[node] for node in outputs]
