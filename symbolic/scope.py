"""Where tracing is: the open scopes, and the mutable storage behind tensors."""

from __future__ import annotations

import contextvars
import weakref
from types import TracebackType

from gradsmith.symbolic.dims import definers_in
from gradsmith.symbolic.errors import Location, TraceError, user_location
from gradsmith.symbolic.leaves import constant_node
from gradsmith.symbolic.node import Node

_CURRENT: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current_scope() -> Scope | None:
    """The innermost open scope; None while a user builds a symbolic graph."""
    return _CURRENT.get()


class Scope:
    """The tracing of one function, branch or loop body.

    `captured` lists the outer values that it read. Its writes to outer storage are undone when it
    ends and left in `writes`, for whoever opened it to turn into results. An `isolated` scope
    knows nothing of those around it.
    """

    def __init__(self, *, isolated: bool = False) -> None:
        self.parent = None if isolated else current_scope()
        self.captured: dict[Node, None] = {}
        self.writes: dict[Storage, Node] = {}
        self.is_open = False
        self._undo: dict[Storage, tuple[Node, Scope | None]] = {}

    def __enter__(self) -> Scope:
        self._token = _CURRENT.set(self)
        self.is_open = True
        # Run-time checks chain on this value, so it threads through control flow like any write.
        self.effects: Storage = self.parent.effects if self.parent else Storage(constant_node(True))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        for storage, before in self._undo.items():
            self.writes[storage] = storage.node
            storage.node, storage.writer = before
        self.is_open = False
        _CURRENT.reset(self._token)

    def capture(self, node: Node) -> None:
        if node not in self.captured:
            self.captured.update(dict.fromkeys((*definers_in(node.type), node)))


class Storage:
    """The memory behind a tensor and its views: a write replaces the node, old readers keep theirs.

    Where NumPy might or might not share memory between two arrays, their storages are linked, and
    a write to one makes the other unreadable rather than possibly wrong.
    """

    __slots__ = ("__weakref__", "initial", "links", "node", "row_major", "spoilt_at", "writer")

    def __init__(self, node: Node, *, row_major: bool = True) -> None:
        self.node = self.initial = node
        self.writer = current_scope()
        self.row_major = row_major  # known to be C-contiguous
        self.links: weakref.WeakSet[Storage] | None = None
        self.spoilt_at: Location | str | None = None

    def read(self) -> Node:
        if self.spoilt_at is not None:
            raise TraceError(
                f"this array may share memory with one that was written at {self.spoilt_at}, and "
                "whether it does is known only at run time; call .copy() on one of the two"
            )
        scope = current_scope()
        if scope is not self.writer and not self.node.is_constant:
            while scope is not self.writer:
                if scope is None:
                    raise TraceError(
                        "a traced value was used after its trace ended; return it from the "
                        "function (with has_aux=True beside a gradient) instead of keeping it"
                    )
                scope.capture(self.node)
                scope = scope.parent
        return self.node

    def write(self, node: Node) -> None:
        self.rebind(node)
        for other in self.links or ():
            other.spoilt_at = user_location() or "another line"

    def rebind(self, node: Node) -> None:
        """Let `node` stand for the contents from here on, without touching linked storage."""
        scope = current_scope()
        if scope is not self.writer:
            if self.writer is not None and not self.writer.is_open:
                self.read()
            if scope is not None:
                scope._undo.setdefault(self, (self.node, self.writer))
        self.node, self.writer = node, scope

    def link(self, other: Storage) -> None:
        """Record that the two may be the same memory."""
        for one, two in ((self, other), (other, self)):
            if one is not two:
                one.links = one.links or weakref.WeakSet()
                one.links.add(two)

    def share_with(self, other: Storage) -> None:
        """Record that this may be the memory of `other`, or of anything that may be `other`."""
        for storage in (other, *(other.links or ())):
            self.link(storage)
