"""The contents of a saturated e-graph, and turning a choice of e-nodes back into a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.graph import move_sizes
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.notes import BLANK, Note, add_note, note_of
from gradsmith.symbolic.ir.tuples import unpacked


class ENode(NamedTuple):
    signature: Node  # the op on pattern variables
    children: tuple[int, ...]  # the classes of its operands, then of the definers of its sizes


@dataclasses.dataclass
class EGraph:
    classes: list[list[ENode]]
    written: list[ENode | None]  # each class as it was first written, unless that is unstable
    roots: list[int]
    class_of: dict[Node, int]  # for the nodes that were loaded
    constants: set[int] = dataclasses.field(default_factory=set)  # classes computed only once
    # What stability rules replaced. One is needed only where it has become its own replacement,
    # as -x does once -(-x) is x.
    unstable: set[ENode] = dataclasses.field(default_factory=set)

    def needed(self, choice: Sequence[ENode | None]) -> list[int]:
        """The classes that the roots need under an acyclic choice, children first."""
        order: list[int] = []
        seen = set()
        stack = [(-1, iter(self.roots))]
        while stack:
            for child in stack[-1][1]:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(choice[child].children)))  # type: ignore[union-attr]
                    break
            else:
                order.append(stack.pop()[0])
        return order[:-1]

    def build(self, choice: Sequence[ENode | None]) -> list[Node]:
        """The roots as nodes."""
        order = self.needed(choice)
        chosen = {number: enode for number in order if (enode := choice[number])}
        origins: dict[int, Location | None] = {}
        for node, number in self.class_of.items():
            origins[number] = origins.get(number) or node.origin
        unplaced = {number for number in order if not origins.get(number)}
        for number in reversed(order):  # what a rule made comes from the first line that it serves
            for child in unplaced.intersection(chosen[number].children):
                if type(origins.get(child)) is not Location:
                    origins[child] = origins.get(number) or origins.get(child)
        notes: dict[int, Note] = {}
        for node, number in self.class_of.items():
            if (note := note_of(node)) is not BLANK:
                notes[number] = notes[number].joined(note) if number in notes else note
        built: dict[int, Node] = {}
        has_sizes = any(node.symbol is not None for node in self.class_of)
        for number, (signature, children) in chosen.items():
            operands = tuple([built[child] for child in children[: len(signature.operands)]])
            attrs, result = signature.attrs, signature.type
            if has_sizes:
                sizes = zip(
                    signature.inputs[len(operands) :], children[len(operands) :], strict=True
                )
                moved = {definer: built[child] for definer, child in sizes}
                attrs = move_sizes(attrs, moved)
                result = signature.op.infer(*[x.type for x in operands], **dict(attrs))
            node = unpacked(make_node(signature.op, operands, attrs, result, signature.label))
            node.origin = node.origin or origins.get(number)
            if number in notes:
                add_note(node, notes[number])
            built[number] = node
        return [built[root] for root in self.roots]
