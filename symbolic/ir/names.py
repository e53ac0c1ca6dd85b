"""A name for each node: the user's own, or else one that says what the node holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gradsmith.symbolic.errors import BackwardLocation
from gradsmith.symbolic.ir.descriptions import (
    ITEMS,
    LONGEST,
    by_role,
    is_transparent,
    leaf_name,
    op_name,
    spelt_out,
)
from gradsmith.symbolic.ir.graph import Body, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import BLANK, Note, Place, Rank, add_note, current_notes
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TapeType

TERM_SUFFIX = "_part"


def cotangent_note(primal: Note, *, is_whole: bool) -> Note:
    """The note of a value's cotangent, or of one of its terms."""
    name = primal.name
    if Rank.NONE < primal.rank < Rank.DESCRIBED and name.startswith("grad_"):
        name = f"tangent_{name.removeprefix('grad_')}"  # the transpose of a transpose
    else:
        name = f"grad_{name}"
    if not is_whole:
        return Note(None, name + TERM_SUFFIX, Rank.TERM)
    return Note(None, name, Rank.USERS_COTANGENT if primal.rank >= Rank.ALIAS else Rank.COTANGENT)


def as_given(named: Iterable[tuple[str, Node]]) -> dict[Node, Note]:
    """Notes for a graph's results and inputs."""
    return {node: Note(None, name, Rank.ALIAS) for name, node in named if not node.is_constant}


class Names:
    """A full note for each node behind some outputs. A described name has the rank NONE.

    `given` has those of inputs and results. `goal` and `place` are those of the op around a body.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        given: Mapping[Node, Note] | None = None,
        goal: str = "value",
        place: Place | None = None,
    ) -> None:
        notes = current_notes()
        self._noted = notes.of if notes else {}
        self._given = given or {}
        self._order = topological_order(outputs)
        self._items = {(x.operands[0], x.attrs.item): x for x in self._order if x.op is get}
        self._bodies: dict[tuple[Node, Body], Names] = {}
        # A node without a note serves the line, and the named value, that first read it.
        self._goals = dict.fromkeys(outputs, goal)
        self._places: dict[Node, Place | None] = dict.fromkeys(outputs, place)
        self._readers: dict[Node, Node] = {}
        self._vague: set[Node] = set()  # named by their role, which is no part for a longer name
        self._notes: dict[Node, Note] = {}
        for node in reversed(self._order):
            note = self._own(node)
            here = self._places[node] = note.place or self._places.get(node)
            is_goal = note.rank >= Rank.USERS_COTANGENT and not bodies_of(node)
            is_goal &= note.rank is not Rank.DESCRIBED or bool(node.op.decompositions)
            wanted = note.name if is_goal and len(note.name) < LONGEST else self._goals[node]
            for source in node.inputs:
                self._goals[source], self._readers[source] = wanted, node
                known = self._places.get(source)
                if known is None or known.is_backward or (here and not here.is_backward):
                    self._places[source] = here or known
        for node in self._order:
            note = self._own(node)
            if not note.name or (bodies_of(node) and not _is_control(node)):
                note = self._described(node)
            self._notes[node] = Note(self._place_of(node), note.name, note.rank)

    def __getitem__(self, node: Node) -> Note:
        return self._notes.get(node) or self._given.get(node) or Note(None, "unused")

    def _place_of(self, node: Node) -> Place | None:
        place = self._places[node]
        if place and place.is_backward and _is_control(node) and _runs_forwards(node):
            # The VJP of a loop runs it again to record its tapes, which is still the forward pass.
            inside = (self._noted.get(x, BLANK).place for x in node.attrs.body.outputs)
            if not any(x and x.is_backward for x in inside):
                place = self._places[node] = Place(place.location)
        if place and place.is_backward and node.op.name in ("add", "subtract"):
            # A sum that algebra made of cotangents belongs with its terms, not with its reader.
            known = (self._noted.get(x, BLANK).place for x in (node, *node.operands))
            return next((x for x in known if x and x.is_backward), place)
        return place

    def _own(self, node: Node) -> Note:
        note, given = self._noted.get(node, BLANK), self._given.get(node)
        if given is None or (node.operands and note.rank >= Rank.ASSIGNED):
            return note
        return Note(note.place or given.place, given.name, given.rank)

    def inside(self, node: Node, body: Body) -> Names:
        """The names in one of a node's bodies."""
        if (node, body) not in self._bodies:
            place = self._places.get(node)
            goal = self._goals.get(node, "value") if _is_control(node) else "result"
            given = self.parameters(node, body)
            self._bodies[node, body] = Names(body.outputs, given, goal, place)
        return self._bodies[node, body]

    def parameters(self, node: Node, body: Body) -> dict[Node, Note]:
        """A body's parameters are named after what the op passes for them."""
        shared = getattr(node.attrs, "closed", len(node.operands))
        notes = [Note(None, *self[x][1:]) for x in node.operands[:shared]]
        if hasattr(node.attrs, "carries"):
            counter = self._noted.get(node, BLANK)
            notes[0] = Note(None, counter.name.strip("_") or "i", Rank.ALIAS)
            for i in range(1, 1 + node.attrs.carries):
                notes[i] = self._result(node, i) or self._carry(node.operands[i], node)
            for i in range(1 + node.attrs.carries, 1 + node.attrs.carries + node.attrs.tapes):
                notes[i] = notes[i]._replace(name=notes[i].name.removesuffix("_tape"))
        return dict(zip(body.parameters, notes, strict=False))

    def _carry(self, first: Node, loop: Node) -> Note:
        if not first.is_constant:
            return Note(None, *self[first][1:])
        is_count = getattr(first.type, "dtype", None) == "int64"
        return Note(None, "count" if is_count else f"running_{self._goals.get(loop, 'value')}")

    def _result(self, node: Node, item: int) -> Note | None:
        """The name that a branch's or loop's result was given, inside or after it."""
        found = [self._own(self._items[node, item])] if (node, item) in self._items else []
        for body in bodies_of(node).values():
            found.append(self._updated(body.outputs[item]))
        inner = max(found[::-1], key=lambda note: note.rank)
        if not inner.name:
            return None
        name = inner.name.removesuffix(TERM_SUFFIX) if inner.rank is Rank.TERM else inner.name
        return Note(None, name, max(inner.rank, Rank.COTANGENT))

    def _updated(self, node: Node) -> Note:
        """The note of a value in a body, or else of what it is an update or a result of."""
        pending = [node]
        for x in pending:
            if (note := self._noted.get(x, BLANK)).name or len(pending) > 16:
                is_summand = x is not node and node.op.name == "accumulate"
                return note._replace(rank=min(note.rank, Rank.TERM)) if is_summand else note
            if x.op is get and _is_control(x.operands[0]):
                pending += [y.outputs[x.attrs.item] for y in bodies_of(x.operands[0]).values()]
            elif x.op.name == "accumulate":
                pending += x.operands
            elif is_transparent(x):
                pending.append(x.operands[0])
        return BLANK

    def _described(self, node: Node) -> Note:
        if node.op is variable:
            return Note(None, str(node.attrs.name), Rank.ALIAS)
        if not node.operands:
            return Note(None, leaf_name(node))
        if node.op.name in ("add_at", "add_block") and node.operands[0].is_constant:
            return self._short(node, f"{self[node.operands[1]].name}_scattered")
        if is_transparent(node):
            if node.operands[0] in self._vague:
                self._vague.add(node)
            return self[node.operands[0]]
        is_total = node.op.name == "accumulate" and node not in self._readers
        if is_total and node.operands[0].op is parameter:
            return self[node.operands[0]]  # a loop's running total
        if node.op is get:
            return self._item(node)
        if bodies_of(node):
            return Note(None, f"{node.op.name}_result")
        varying = [x for x in node.operands if not x.is_constant]
        is_vague = len(varying) > 1 and not self._vague.isdisjoint(varying)
        return self._short(node, "" if is_vague else spelt_out(node, lambda x: self[x].name))

    def _short(self, node: Node, name: str) -> Note:
        if name and len(name) <= LONGEST:
            return Note(None, name)
        self._vague.add(node)
        reader = self._readers.get(node)
        while reader and is_transparent(reader) and len(reader.operands) == 1:
            reader = self._readers.get(reader)
        return Note(None, by_role(node, reader, self._goals[node]))

    def _item(self, node: Node) -> Note:
        (source,), item = node.operands, node.attrs.item
        is_loop = hasattr(source.attrs, "carries")
        if is_loop and item == 0:
            return Note(None, "iteration_count")
        if _is_control(source):
            if note := None if isinstance(node.type, TapeType) else self._result(source, item):
                return note
            body = next(iter(bodies_of(source).values()))
            inside = self.inside(source, body)
            if is_loop and item <= source.attrs.carries:
                return inside[body.parameters[item]]
            note = inside[body.outputs[item]]
            if is_loop:
                return note._replace(name=f"{note.name}_tape")
            return self._short(node, "") if body.outputs[item].is_constant else note
        nouns = ITEMS.get(op_name(source), ())
        if item < len(nouns):
            name = f"{self[source.operands[0]].name.removesuffix('_factors')}_{nouns[item]}"
            return Note(None, name if len(name) <= LONGEST else nouns[item])
        return Note(None, self[source].name)

    def keep(self, node: Node) -> None:
        """Note a described name, so that it outlasts what the node was computed from."""
        add_note(node, Note(self[node].place, self[node].name, self[node].rank or Rank.DESCRIBED))

    def keep_through_lowering(self) -> None:
        """Note each node's line, and the names of composites, whose decompositions read worse."""
        for node in self._order:
            if node.label and node.origin:  # a symbolic graph's own, so its origin is too
                add_note(node, Note(Place(node.origin, type(node.origin) is BackwardLocation)))
            if node.op.decompositions:
                self.keep(node)
            elif node.operands and not node.is_constant:
                add_note(node, Note(self[node].place))


def _is_control(node: Node) -> bool:
    return node.op.name in ("scan", "while_loop", "cond", "region")


def _runs_forwards(node: Node) -> bool:
    return not getattr(node.attrs, "reverse", True)


def number_namesakes(outputs: Sequence[Node], given: Mapping[Node, Note]) -> None:
    """Rename the later values of one name `x_2`, `x_3`..., so that `grad_x_2` is that of `x_2`."""
    notes = current_notes()
    if notes is None:
        return
    counts: Counter[str] = Counter()
    entering = {note.name for note in given.values()}  # a body's update of one keeps its name
    for node in topological_order(outputs):
        note = notes.of.get(node, BLANK)
        is_update = is_transparent(node) or (node.op is get and _is_control(node.operands[0]))
        if note.rank >= Rank.ALIAS and not (is_update or note.name in entering or bodies_of(node)):
            counts[note.name] += 1
            if counts[note.name] > 1 and node.operands:
                notes.of[node] = note._replace(name=f"{note.name}_{counts[note.name]}")
