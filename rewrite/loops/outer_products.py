"""Adding up a loop's outer products by one matrix product after it, which is far quicker."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.loops.in_place_sums import Sums, only_adds_to, sum_of
from gradsmith.rewrite.loops.parts import Carry, Loop
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import transform
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, pack, unpacked
from gradsmith.symbolic.ops.contraction import contract, contract_by
from gradsmith.symbolic.ops.control import scan
from gradsmith.symbolic.ops.elementwise import negative
from gradsmith.symbolic.ops.indexing import OPERAND, assign_out_, whole
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

_FEWEST_ITERATIONS, _SMALLEST = 4, 2048  # elements of the sum
_MOST_KEPT = 1 << 22  # elements of factors, or else as many as a few of the sums have


def _product_in(term: Node) -> Node:
    return term.operands[0] if term.op is negative else term


def _pays_to_keep(product: Node, iterations: int) -> bool:
    if product.op is not contract:
        return False
    sizes = [x.type.size for x in (product, *product.operands)]
    if not is_static(sizes) or sizes[0] < max(_SMALLEST, 4 * sum(sizes[1:])):
        return False
    return iterations * sum(sizes[1:]) <= max(_MOST_KEPT, 4 * sizes[0])


def keep_rows(loop: Loop, value: Node, iterations: int) -> int:
    """The item of the loop's results that holds `value` for each iteration."""
    kind = value.type.with_shape((iterations, *value.type.shape))
    rows, key = new_variable("rows", kind), (OPERAND, *whole(value.type.shape))
    after = assign_out_.node(rows, value, loop.control.inner, key=key)
    loop.carries.append(Carry(filled_node(0, *kind), rows, after))
    return len(loop.carries)


def results_like(loop: Loop, old: Node) -> tuple[Node, list[Node]]:
    """The loop as a node, and those of its results that `old`, with fewer carries, had."""
    new, count = loop.node(), 1 + old.attrs.carries
    new.origin = old.origin
    records = {value: i for i, value in enumerate(loop.records, 1 + len(loop.carries))}
    items = [*range(count), *[records[x] for x in old.attrs.body.outputs[count:]]]
    return new, [get.node(new, item=item) for item in items]


def _over_all_iterations(term: Node, factors: Sequence[Node]) -> Node:
    attrs = _product_in(term).attrs
    (left, right, out), (a, b) = attrs.subscripts, map(Tensor, factors)
    total = contract_by(a, ("iteration", *left), b, ("iteration", *right), out, attrs.masks)._node
    return negative.node(total) if term.op is negative else total


def _with_products_after(node: Node) -> Node:
    count = fill_value(node.operands[0]) if node.op is scan else None
    if count is None or count < _FEWEST_ITERATIONS:
        return unpacked(node)
    loop, sums = Loop.of(node), Sums(node.attrs.body.outputs)
    moved: list[tuple[int, Node, list[int]]] = []
    for item, carry in enumerate(loop.carries[:], 1):
        terms = sums.terms(carry.next) if only_adds_to(node, item) else []
        products = [x for x in terms if _pays_to_keep(_product_in(x), int(count))]
        if products:
            rest = sum_of([x for x in terms if x not in products])
            loop.carries[item - 1] = carry._replace(next=rest)
        for term in products:
            kept = [keep_rows(loop, x, int(count)) for x in _product_in(term).operands]
            moved.append((item, term, kept))
    if not moved:
        return node
    new, results = results_like(loop, node)
    with Scope(isolated=True):
        for item, term, kept in moved:
            product = _over_all_iterations(term, [get.node(new, item=i) for i in kept])
            results[item] = sum_of([results[item], product])
    return pack.node(*results)


def multiply_after_loops(outputs: Sequence[Node]) -> list[Node]:
    return transform(in_bodies(outputs, multiply_after_loops), _with_products_after)
