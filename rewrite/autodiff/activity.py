"""Which nodes a gradient can flow through, given the nodes that it is taken for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.shape import boundary

Flags = tuple[bool, ...]


def active_nodes(order: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """Those of a topological order that vary with the sources and are not stopped."""
    active: set[Node] = set()
    results: dict[Node, Flags] = {}
    for node in order:
        if node.stopped or (node.op is boundary and node.attrs.stops):
            continue
        if node in sources:
            active.add(node)
        elif node.op.differentiable and not active.isdisjoint(node.operands):
            if node.op is get and node.operands[0] in results:
                if not results[node.operands[0]][node.attrs.item]:
                    continue
            elif node.op in (cond, region, *LOOPS):
                results[node] = _active_results(node, tuple(x in active for x in node.operands))
            active.add(node)
    return active


def active_outputs(body: Body, parameters: Flags) -> Flags:
    def compute() -> Flags:
        sources = {p for p, flag in zip(body.parameters, parameters, strict=True) if flag}
        active = active_nodes(topological_order(body.outputs), sources)
        return tuple(output in active for output in body.outputs)

    return current_session().remember((active_outputs, body, parameters), compute)


def active_loop_parameters(body: Body, carries: int, operands: Flags) -> Flags:
    """A carry is active if it starts so, or if any iteration makes it so."""
    while True:
        outputs = active_outputs(body, operands)
        wider = tuple(flag or (0 < i <= carries and outputs[i]) for i, flag in enumerate(operands))
        if wider == operands:
            return operands
        operands = wider


def _active_results(node: Node, operands: Flags) -> Flags:
    if node.op in LOOPS:
        body, carries = node.attrs.body, node.attrs.carries
        parameters = active_loop_parameters(body, carries, operands)
        return (*parameters[: 1 + carries], *active_outputs(body, parameters)[1 + carries :])
    found = [active_outputs(body, operands) for body in bodies_of(node).values()]
    return tuple(map(any, zip(*found, strict=True)))
