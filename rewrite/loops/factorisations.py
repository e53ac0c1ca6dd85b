"""Sparse factorisations leave the branches, loops and callbacks that only solve with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import Body, bodies_of, substitute, topological_order, transform
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops.callbacks import Source, solver_call
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.sparse_solving import sparse_factorise, sparse_solve


def _invariants(node: Node) -> slice:
    """The operands that each run of the node's bodies gets as they are, at the same positions."""
    if node.op in LOOPS:
        return slice(1 + node.attrs.carries + node.attrs.tapes, len(node.operands))
    if node.op in (cond, region):
        return slice(len(node.operands))
    return slice(getattr(node.attrs, "closed", 0))


def _made_outside(body: Body, invariants: slice) -> list[Node]:
    """The factors from `splu` and its kin whose matrix the body is given."""
    given = set(body.parameters[invariants])
    return [
        node
        for node in topological_order(body.outputs)
        if node.op is get
        and not node.is_constant
        and (source := node.operands[0]).op is sparse_factorise
        and source.attrs.routine != "spsolve"
        and all(x in given or x.is_constant for x in source.inputs)
    ]


def _split(node: Node) -> Node:
    if node.op is sparse_solve:
        return sparse_solve.decompositions[0].expand(node)
    bodies, invariants = bodies_of(node), _invariants(node)
    passed = {
        x: new_variable("factors", x.type)
        for body in bodies.values()
        for x in _made_outside(body, invariants)
    }
    if not passed:
        return node
    end = invariants.stop
    attrs: dict[str, Any] = dict(node.attrs)
    for name, body in bodies.items():
        inputs = [*body.parameters[:end], *passed.values(), *body.parameters[end:]]
        attrs[name] = Body.of(inputs, substitute(body.outputs, passed))
    if "closed" in attrs:
        attrs["closed"] += len(passed)
    if node.op is solver_call:
        attrs["leaves"] = tuple(
            x._replace(key=x.key + len(passed)) if x.source is Source.OPERAND else x
            for x in attrs["leaves"]
        )
    outside = Body(body.parameters[:end], list(passed)).inline(node.operands[:end])
    return node.op.node(*node.operands[:end], *outside, *node.operands[end:], **attrs)


def lift_factorisations(outputs: Sequence[Node]) -> list[Node]:
    """Split each solve from its factorisation, which code motion can then hoist as well."""
    return transform(in_bodies(outputs, lift_factorisations), _split)
