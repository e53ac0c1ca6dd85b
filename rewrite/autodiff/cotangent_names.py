"""Naming the cotangents of one sweep after the values that they belong to."""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.symbolic.ir.graph import Body, bodies_of
from gradsmith.symbolic.ir.names import Names, cotangent_note, number_namesakes
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Note, Notes, Place, current_notes


class CotangentNames:
    def __init__(self, targets: Sequence[Node], body: Body | None) -> None:
        self._notes = current_notes() or Notes()
        given = self._notes.parameters.get(body, {}) if body else {}
        number_namesakes(targets, given)
        self._names = Names(targets, given)

    def enter(self, node: Node) -> None:
        """A VJP rule sees a body without its operands, so leave their names for its sweep."""
        for body in bodies_of(node).values():
            self._notes.parameters[body] = self._names.parameters(node, body)

    def place(self, term: Node, through: Node) -> None:
        """`term` belongs to the gradient of the line that computed `through`."""
        self._notes.add(term, Note(self._backward(through)))

    def name(self, primal: Node, terms: Sequence[Node], total: Node) -> None:
        """`total`, the sum of `terms`, is the cotangent of `primal`."""
        for node in dict.fromkeys([*terms, total]):
            note = cotangent_note(self._names[primal], is_whole=node is total)
            is_sum = node is total and len(terms) > 1
            if is_sum or (node in self._notes.of and node.op.name == "vjp"):  # and not a seed
                place = self._notes.of.get(terms[-1], note).place if is_sum else None
                self._notes.add(node, note._replace(place=place))

    def _backward(self, node: Node) -> Place:
        place = self._names[node].place
        return Place(place.location if place else None, is_backward=True)
