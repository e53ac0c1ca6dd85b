"""Which forward values to store for a backward pass, and which to compute again: a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.node import Node


def cheapest_to_store(
    needed: Sequence[Node], storing: Callable[[Node], float], recomputing: Callable[[Node], float]
) -> list[Node]:
    """The nodes to store so that `needed` can be had at the least cost of both kinds."""
    order = topological_order(needed)
    spare: dict[Any, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for node in needed:
        spare["source"][node] = math.inf
    for node in order:  # `node` is "it is needed" and `(node,)` is "it is computed again"
        spare[node][(node,)] = storing(node)
        spare[(node,)]["sink"] = recomputing(node)
        for source in node.inputs:
            spare[(node,)][source] = math.inf
    while "sink" in (came_from := _search(spare)):
        path, at = [], "sink"
        while at != "source":
            path.append((came_from[at], at))
            at = came_from[at]
        flow = min(spare[a][b] for a, b in path)
        for a, b in path:
            spare[a][b] -= flow
            spare[b][a] += flow
    stored = {node for node in order if node in came_from and (node,) not in came_from}
    return [node for node in topological_order(needed, stop=stored) if node in stored]


def _search(spare: dict[Any, dict[Any, float]]) -> dict[Any, Any]:
    came_from: dict[Any, Any] = {"source": None}
    queue = deque(["source"])
    while queue and "sink" not in came_from:
        at = queue.popleft()
        for target, capacity in spare[at].items():
            if capacity > 0 and target not in came_from:
                came_from[target] = at
                queue.append(target)
    return came_from
