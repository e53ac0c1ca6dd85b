"""What one compilation knows of each node's name and line. Only the text of the code depends on it.

Equal nodes are one object in the whole process, so a name stored on a node would turn up in the
code of other functions. Each compilation keeps a table instead.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from gradsmith.symbolic.errors import Location, location_of, user_frame

if TYPE_CHECKING:
    from gradsmith.symbolic.ir.graph import Body
    from gradsmith.symbolic.ir.node import Node


class Rank(enum.IntEnum):
    """Where a name comes from. Of two names for one value, the higher stays."""

    NONE = 0
    TERM = 1  # one of several terms of a cotangent
    COTANGENT = 2  # of a value that the user did not name
    USERS_COTANGENT = 3
    DESCRIBED = 4  # by what computes it
    ALIAS = 5  # a parameter of the user's, or the `b` of `b = a`
    ASSIGNED = 6
    PASSED = 7  # assigned, and then handed to a function, which must not rename it


class Place(NamedTuple):
    """The part of the program that a value belongs to."""

    location: Location | None
    is_backward: bool = False


class Note(NamedTuple):
    place: Place | None = None
    name: str = ""
    rank: Rank = Rank.NONE

    def joined(self, other: Note) -> Note:
        """The note of a value that two nodes have turned out to share."""
        is_forward = other.place and not other.place.is_backward
        place = self.place
        if place is None or (place.is_backward and is_forward):
            place = other.place
        best = other if other.rank > self.rank else self
        if best.rank < Rank.DESCRIBED and place and not place.is_backward:
            return Note(place)
        return Note(place, best.name, best.rank)

    def contradicts(self, other: Note) -> bool:
        stems = {note.name.rstrip("_0123456789") for note in (self, other) if note.name}
        return self.place != other.place or len(stems) > 1


BLANK = Note()
# Parameters are known by position alone, so one node can be different values in two bodies.
_AMBIGUOUS = Note()


class Notes:
    """The table. `caller` is the user's frame that asked for the compilation, while it traces."""

    def __init__(self, caller: FrameType | None = None) -> None:
        self.of: dict[Node, Note] = {}
        self.parameters: dict[Body, dict[Node, Note]] = {}  # for a body about to be differentiated
        self.caller = caller
        self.is_renumbering = False
        self.compilation = object()  # the same in every copy

    def __enter__(self) -> Notes:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        self.caller = None

    def only(self, nodes: Iterable[Node]) -> Notes:
        """A copy that holds on to no other nodes."""
        copy = Notes()
        copy.compilation = self.compilation
        copy.of = {node: self.of[node] for node in nodes if node in self.of}
        return copy

    def add(self, node: Node, note: Note) -> None:
        old = self.of.get(node)
        if old is None:
            if node.operands or _is_nameable_leaf(node):
                self.of[node] = note
        elif old is not note and old is not _AMBIGUOUS:
            self.of[node] = old.joined(note)

    def inherit(self, new: Node, old: Node) -> None:
        note = self.of.get(old)
        there = self.of.get(new) if self.is_renumbering and new.operands else None
        if there is not None and (note is None or there.contradicts(note)):
            self.of[new] = _AMBIGUOUS
        elif note is not None and there is not None and there is not _AMBIGUOUS:
            self.of[new] = note.joined(there)
        elif note is not None and note is not _AMBIGUOUS:
            self.add(new, note)


def _is_nameable_leaf(node: Node) -> bool:
    """Numbers and parameters are shared by too many values."""
    name = node.op.name
    return name == "variable" or (name == "constant" and node.attrs.value.array.ndim > 0)


_CURRENT: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)
current_notes = _CURRENT.get


@contextlib.contextmanager
def renumbering() -> Iterator[None]:
    """While a body's parameters change, a node that exists already may be another value."""
    notes = current_notes() or Notes()
    notes.is_renumbering = True
    try:
        yield
    finally:
        notes.is_renumbering = False


def note_of(node: Node) -> Note:
    notes = current_notes()
    return notes.of.get(node, BLANK) if notes else BLANK


def add_note(node: Node, note: Note) -> None:
    if notes := current_notes():
        notes.add(node, note)


def note_traced(node: Node) -> None:
    """Record the user's line that has just computed the node."""
    notes = current_notes()
    if notes is None or notes.caller is None or node in notes.of or not node.operands:
        node.origin = node.origin or location_of(user_frame())
        return
    frame = user_frame()
    location = location_of(frame)
    node.origin = node.origin or location
    if frame is not notes.caller:
        notes.of[node] = Note(Place(location))


def inherit(new: Node, old: Node) -> None:
    """Let `new`, which takes the place of `old`, have its line and name."""
    # What the user wrote is forward code, even if another body's gradient holds the same node.
    is_written = new.is_shared and type(old.origin) is Location
    if new.origin is None or (is_written and type(new.origin) is not Location):
        new.origin = old.origin
    if new is not old and (notes := current_notes()):
        notes.inherit(new, old)


def note_variable(node: Node, name: str, rank: Rank) -> None:
    """Record that the user's variable `name` holds the node."""
    notes = current_notes()
    if notes is None:
        return
    old = notes.of.get(node, BLANK)
    if old.rank is Rank.ASSIGNED and node.operands:
        # The caller's name for a result beats the callee's, and so does its name for an argument.
        is_renamed = rank is Rank.ASSIGNED
        notes.of[node] = old._replace(name=name) if is_renamed else old._replace(rank=Rank.PASSED)
    else:
        notes.add(node, Note(None, name, rank))
