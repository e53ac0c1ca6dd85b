"""Sparse factorisations leave the branches and loops that only solve with them."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import Body, bodies_of, substitute, topological_order, transform
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops.control import LOOPS
from gradsmith.symbolic.ops.sparse_solving import sparse_factorise, sparse_solve


def _made_outside(body: Body, first_invariant: int) -> list[Node]:
    """The factors from `splu` and its kin whose matrix the body is given."""
    given = set(body.parameters[first_invariant:])
    return [
        node
        for node in topological_order(body.outputs)
        if node.op is get
        and (source := node.operands[0]).op is sparse_factorise
        and source.attrs.routine != "spsolve"
        and all(x in given or x.is_constant for x in source.inputs)
    ]


def _split(node: Node) -> Node:
    if node.op is sparse_solve:
        return sparse_solve.decompositions[0].expand(node)
    bodies = bodies_of(node)
    start = 1 + node.attrs.carries + node.attrs.tapes if node.op in LOOPS else 0
    lifted = list(dict.fromkeys(x for body in bodies.values() for x in _made_outside(body, start)))
    if not lifted:
        return node
    parameters = next(iter(bodies.values())).parameters
    passed = {x: new_variable("factors", x.type) for x in lifted}
    inputs = [*parameters, *passed.values()]
    changed = {name: Body.of(inputs, substitute(x.outputs, passed)) for name, x in bodies.items()}
    outside = Body(parameters, lifted).inline(node.operands)
    return node.op.node(*node.operands, *outside, **dict(node.attrs.replace(**changed)))


def lift_factorisations(outputs: Sequence[Node]) -> list[Node]:
    """Split each solve from its factorisation, which code motion can then hoist as well."""
    return transform(in_bodies(outputs, lift_factorisations), _split)
