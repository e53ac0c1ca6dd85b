"""The part of a graph that belongs to one derivative, as its marks bound it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.recheck_marks import derivative, varied


def walk(outputs: Iterable[Node], inputs_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """A topological order along these edges."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(outputs))]
    while stack:
        child = next((x for x in stack[-1][1] if x not in seen), None)
        if child is not None:
            seen.add(child)
            stack.append((child, iter(inputs_of(child))))
        elif (finished := stack.pop()[0]) is not None:
            order.append(finished)
    return order


def unmarked_inputs(node: Node) -> Sequence[Node]:
    """What plain code needs for `node`, which leaves out the values that a mark keeps."""
    return node.operands[:1] if node.op is derivative else node.inputs


class Region(NamedTuple):
    """The marks on the results of one differentiation, and the nodes at which it begins."""

    marks: tuple[Node, ...]
    entries: tuple[Node, ...]  # its own point, earlier derivatives, and inputs

    @classmethod
    def of(cls, marks: Sequence[Node]) -> Region:
        level = marks[0].attrs.level

        def is_entry(node: Node) -> bool:
            if node.op is varied or node.op is derivative:
                return node.attrs.level >= level
            return node.op.built_in and node.op.name in ("variable", "parameter")

        operands = [x for mark in marks for x in mark.operands]
        order = walk(operands, lambda node: () if is_entry(node) else node.inputs)
        return cls(tuple(marks), tuple(filter(is_entry, order)))

    @property
    def level(self) -> int:
        return self.marks[0].attrs.level

    @property
    def points(self) -> list[Node]:
        return [x for x in self.entries if x.op is varied and x.attrs.level == self.level]

    @property
    def slopes(self) -> list[Node]:
        return [mark.operands[0] for mark in self.marks]

    @property
    def values(self) -> tuple[Node, ...]:
        return self.marks[0].operands[1:]


def outermost(
    outputs: Sequence[Node], known: Container[Node] = ()
) -> tuple[list[Node], dict[Node, Region]]:
    """The order of a graph in which each derivative is one step, and the region of each mark."""
    groups: dict[object, list[Node]] = {}
    for node in walk(outputs, lambda node: () if node in known else node.inputs):
        if node.op is derivative and node not in known:
            groups.setdefault((node.attrs, node.operands[1:]), []).append(node)
    regions: dict[Node, Region] = {}

    def inputs_of(node: Node) -> Sequence[Node]:
        if node in known or node.op is not derivative:
            return () if node in known else node.inputs
        if node not in regions:
            marks = groups[node.attrs, node.operands[1:]]
            found = Region.of(marks)
            # A pullback may be given its own result, and then its calls are separate steps.
            is_cyclic = any(x.op is derivative for x in found.entries) and len(marks) > 1
            regions.update({node: Region.of([node])} if is_cyclic else dict.fromkeys(marks, found))
        return regions[node].entries

    return walk(outputs, inputs_of), regions
