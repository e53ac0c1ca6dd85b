"""Solver inlining: on the native back end, a solver becomes loops around its callbacks."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.loops.dead_code import prune
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.symbolic.ir.graph import all_nodes, transform
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack, unpacked
from gradsmith.symbolic.ops.library_kernels import anchored
from gradsmith.symbolic.ops.routines import CallsBack
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor


def _inlined(node: Node) -> Node:
    if not isinstance(node.op, CallsBack) or node.op.native_form is None:
        return unpacked(node)
    with Scope(isolated=True):
        found = node.op.native_form(*map(Tensor, node.operands), **dict(node.attrs))
        if found is None:
            return node
        return found._node if isinstance(found, Tensor) else pack.node(*[x._node for x in found])


def _without_formulas(outputs: Sequence[Node]) -> list[Node]:
    """A solve that only stood for derivatives is not worth writing out."""
    outputs = in_bodies(outputs, _without_formulas)
    return transform(outputs, lambda x: x.operands[0] if x.op is anchored else x)


def _inline_all(outputs: Sequence[Node]) -> list[Node]:
    return transform(in_bodies(outputs, _inline_all), _inlined)


def inline_solvers(outputs: Sequence[Node]) -> list[Node]:
    if not any(isinstance(node.op, CallsBack) for node in all_nodes(outputs)):
        return list(outputs)
    outputs = prune(_without_formulas(outputs))
    return _inline_all(outputs) if current_session().is_native else outputs
