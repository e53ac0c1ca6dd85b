"""What a sweep would do at each node. Only nodes of one role may be packed into one array."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsmith.rewrite.autodiff.activity import active_nodes
from gradsmith.rewrite.autodiff.sweep import Cotangent, sweep
from gradsmith.rewrite.folding import is_known_zero
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node


def roles_in_sweep(
    values: Sequence[Node], seeds: Sequence[Cotangent], is_source: Callable[[Node], bool]
) -> dict[Node, str]:
    """The role of each active node. An unreached one in a pack with others would give 0 * inf."""
    order = topological_order(values)
    active = active_nodes(order, set(filter(is_source, order)))
    nodes = [node for node in order if node in active]
    roles = {}
    for node, found in zip(nodes, sweep(zip(values, seeds, strict=False), nodes), strict=True):
        if found is None or is_known_zero(found.node):
            roles[node] = "unreached"
        else:
            roles[node] = "masked" if found.masked else "plain"
    return roles
