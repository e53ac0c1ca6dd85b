"""The recheck's marks for `gs.gradients`. Users read those graphs, so they come only at the end."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.rewrite.session import Differentiation
from gradsmith.symbolic.ir.graph import substitute, topological_order, transform
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.ops.shape import cast_to, join, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor


class _Taken(NamedTuple):
    """How a gradient came about."""

    value: Node
    sources: tuple[object, ...]  # their identities, and those of the derivatives inside
    level: int

    def varying(self, node: Node) -> Node:
        if node.identity not in self.sources:
            return node
        return varied.node(node, level=self.level, number=self.sources.index(node.identity))


_TAKEN: weakref.WeakKeyDictionary[Node, _Taken] = weakref.WeakKeyDictionary()
_HISTORIES: weakref.WeakKeyDictionary[Node, list[Differentiation]] = weakref.WeakKeyDictionary()


def as_one(values: Sequence[Node]) -> Node:
    """All the values' elements in one array."""
    if len(values) == 1:
        return values[0]
    dtype = np.result_type(*[x.type.dtype for x in values])
    return join([reshape_to(cast_to(Tensor(x), dtype), [x.type.size]) for x in values], 0)._node


def note_gradients(
    slopes: Sequence[Node], values: Sequence[Node], sources: Sequence[Node], how: Differentiation
) -> None:
    inner = [_TAKEN[x] for x in topological_order(values) if x in _TAKEN]
    identities = [x.identity for x in sources] + [x for taken in inner for x in taken.sources]
    level = 1 + max((taken.level for taken in inner), default=0)
    taken = _Taken(as_one(values), tuple(dict.fromkeys(identities)), level)
    _TAKEN.update({slope: taken for slope in slopes if slope.label})
    history = [*differentiations_behind(values), how]
    _HISTORIES.update({slope: history for slope in slopes if slope.label})


def differentiations_behind(outputs: Sequence[Node]) -> list[Differentiation]:
    """Those that `gs.gradients` did on the way to these values, earliest first."""
    found = [how for x in topological_order(outputs) for how in _HISTORIES.get(x, ())]
    return list({id(how): how for how in found}.values())


def with_marks(outputs: Sequence[Node], inputs: Collection[object]) -> list[Node]:
    """The outputs with each gradient marked whose value the `inputs`, identities, give too."""

    def needed(nodes: Sequence[Node]) -> list[Node]:
        fed = {x for x in topological_order(nodes) if x.identity in inputs}
        return [x for x in topological_order(nodes, stop=fed) if x not in fed]

    groups: dict[_Taken, list[Node]] = {}
    for node in sorted((x for x in needed(outputs) if x in _TAKEN), key=lambda x: x.label):
        groups.setdefault(_TAKEN[node], []).append(node)
    marked: dict[Node, Node] = {}
    for taken, nodes in groups.items():
        if not any(x.op is variable for x in needed([taken.value])):
            slopes = substitute([x.operands[0] for x in nodes], marked)  # from under their labels
            value, *slopes = transform([*with_marks([taken.value], inputs), *slopes], taken.varying)
            for node, slope in zip(nodes, slopes, strict=True):
                marked[node] = derivative.node(slope, value, level=taken.level, axis=0)
    return substitute(outputs, marked)
