"""Fixed elements: where a 0 or an infinity holds a result still, nothing else gets a cotangent.

`sqrt(k * t)` at t = 0 has an infinite slope for the product and none for `k`. So the cotangent
of `k` is dropped where `t` is 0. That of the holder itself never is: if it does move, its
NaN or infinity shows. Values change by rounding at most, and the marks go once the sweep is over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from gradsmith.rewrite.session import in_bodies
from gradsmith.rewrite.stabilise.building import filled, is_real
from gradsmith.rewrite.stabilise.held_values import OVERFLOW, SCALED_QUOTIENTS, Flow, Site
from gradsmith.symbolic.ir.graph import Body, bodies_of, rebuild, topological_order, transform
from gradsmith.symbolic.ir.node import Attrs, Node, make_node
from gradsmith.symbolic.ir.op import Moves, Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import ufuncs as uf
from gradsmith.symbolic.ops.contraction import UNMASKED, contract
from gradsmith.symbolic.ops.holding import (
    Extreme,
    gated_contract,
    gated_divide,
    gated_multiply,
    pin,
)
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import stop_gradient

Holders = set[tuple[int, Extreme]]  # the operands that hold a node still, and at what


def guard_fixed_elements(outputs: Sequence[Node], is_source: Callable[[Node], bool]) -> list[Node]:
    """`outputs`, marked for one sweep. `erase_guards` takes the marks off."""
    flow = Flow()
    top = Site(flow, outputs, set(filter(is_source, topological_order(outputs))))
    top.follow()
    holders: dict[tuple[Site, Node], Holders] = defaultdict(set)
    for hold in flow.harmful_holds():
        holders[hold.result[:2]].add((hold.operand, "infinity" if hold.value else "zero"))

    def guarded(site: Site) -> list[Node]:
        squares = _squares_of_distances(site.order, site.active)
        moved: dict[Node, Node] = {}
        for node in site.order:
            new = rebuild(node, moved)
            if inner := site.inner.get(node):
                old = bodies_of(node)
                bodies = {n: Body(old[n].parameters, guarded(x)) for n, x in inner.items()}
                new = _like(new, new.op, new.operands, new.attrs.replace(**bodies))
            elif node in squares:
                new = _guarded(new, {(0, "zero"), (1, "zero")})
            elif (site, node) in holders:
                new = _guarded(new, holders[site, node])
            moved[node] = new
        return [moved[node] for node in site.outputs]

    return guarded(top)


def _like(node: Node, op: Op, operands: Sequence[Node], attrs: Attrs) -> Node:
    new = make_node(op, tuple(operands), attrs, node.type, node.label)
    new.origin = new.origin or node.origin
    return new


def _guarded(node: Node, holders: Holders) -> Node:
    op, attrs, operands = node.op, node.attrs, list(node.operands)
    # A factor of 0 gates the cotangent and stays in its formula, so mixed derivatives are exact.
    gates = ((0, "zero") in holders, (1, "zero") in holders)
    if op is ew.square:
        return _like(node, gated_multiply, operands * 2, attrs.replace(gates=gates))
    if op is contract:
        if any(attrs.masks):
            return node
        return _like(
            node, gated_contract, operands, _attrs(gates=gates, subscripts=attrs.subscripts)
        )
    if op in SCALED_QUOTIENTS:
        return _guarded_quotient(node, holders)
    if op is ew.multiply and any(gates):
        op, attrs = gated_multiply, _attrs(gates=gates)
    elif op is ew.divide and gates[0]:
        op = gated_divide
    for position, at in sorted(holders):
        is_factor = (
            at == "zero" and node.op is not uf.power and (node.op, position) != (ew.divide, 1)
        )
        if position == OVERFLOW:
            operands[-1] = pin.node(operands[-1], stop_gradient.node(node), at=at)
        elif not is_factor:
            operands[1 - position] = pin.node(
                operands[1 - position], node.operands[position], at=at
            )
    for operand in operands:
        operand.origin = operand.origin or (node.origin if operand.op is pin else None)
    return _like(node, op, operands, attrs)


def _guarded_quotient(node: Node, holders: Holders) -> Node:
    """Only the dividend holds a scaled quotient still. To gate, it becomes a factor."""
    dividend, *others = node.operands
    if (0, "infinity") in holders:
        others = [pin.node(x, dividend, at="infinity") for x in others]
    if (0, "zero") not in holders:
        return _like(node, node.op, [dividend, *others], node.attrs)
    inverse = node.op.node(filled(1, dividend), *others, **dict(node.attrs))
    inverse.origin = inverse.origin or node.origin
    return _like(node, gated_multiply, [dividend, inverse], _attrs(gates=(True, False)))


def _attrs(**attrs: object) -> Attrs:
    return Attrs(sorted(attrs.items()))


def _squares_of_distances(order: Sequence[Node], active: Collection[Node]) -> set[Node]:
    """The squares in each root of a sum of squares. As a norm, that has gradient 0 at 0."""
    parts: dict[Node, Sequence[Node]] = {}  # of each node that is made of squares
    summed: set[Node] = set()
    roots = []
    for node in order:
        op, operands = node.op, node.operands
        if node not in active or not is_real(node):
            continue
        if op is ew.square or (op in (ew.multiply, contract) and operands[0] is operands[1]):
            parts[node] = ()
        elif op is uf.sqrt or (op is uf.constant_power and 0.5 < node.attrs.exponent < 1):
            roots += [x for x in operands if x in summed]
        elif op is ew.add:
            if all(x in parts for x in operands):
                parts[node] = operands
        elif op in (ew.multiply, contract, ew.divide, reduce_sum) or op.moves >= Moves.VIEW:
            factors = operands if op in (ew.multiply, contract) else operands[:1]
            if squared := [x for x in factors if x in parts]:
                parts[node] = squared[:1]
        if node in parts and (
            op in (ew.add, reduce_sum, contract) or summed.intersection(parts[node])
        ):
            summed.add(node)
    needed = set(roots)
    for node in reversed(order):
        if node in needed:
            needed.update(parts[node])
    return {node for node in needed if not parts[node]}


def _plain(node: Node) -> Node:
    if node.op is pin:
        return node.operands[0]
    if node.op is gated_contract:
        attrs = _attrs(subscripts=node.attrs.subscripts, masks=UNMASKED)
        return _like(node, contract, node.operands, attrs)
    if node.op is gated_multiply and node.operands[0] is node.operands[1]:
        return _like(node, ew.square, node.operands[:1], Attrs())
    if node.op in (gated_multiply, gated_divide):
        return _like(
            node, ew.divide if node.op is gated_divide else ew.multiply, node.operands, Attrs()
        )
    return node


def erase_guards(outputs: Sequence[Node]) -> list[Node]:
    return transform(in_bodies(outputs, erase_guards), _plain)
