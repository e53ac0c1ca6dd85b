"""Where tracing is: the open scopes, and the mutable storage behind tensors."""

from __future__ import annotations

import contextvars
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator

from gradsmith.symbolic.errors import LimitError, Location, TraceError, user_location
from gradsmith.symbolic.ir.dims import definers_in
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.ir.leaves import constant_node
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Array

MOST_OPS = 100_000  # in one trace, casts and broadcasts included
MOST_NESTING = 100

_CURRENT: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
# The innermost open scope; None while a user builds a symbolic graph.
current_scope = _CURRENT.get


def _constant_value(node: Node) -> Array | None:
    return evaluate([node])[0] if node.is_constant else None


def known_value(node: Node) -> Array | None:
    """The value of `node` if it can be had while tracing, else None. It must not be written to."""
    scope = current_scope()
    return scope.root.find_value(node) if scope else _constant_value(node)


class Scope:
    """The tracing of one function, branch or loop body.

    `captured` lists the outer values that it read. Its writes to outer storage are undone when it
    ends and left in `writes` and `invalidated`, for its opener to turn into results. Entering it
    again carries on where it ended. An `isolated` scope knows nothing of those around it.

    One that `runs_once` is no branch or loop, so a path can be followed in it. `bound` then has the
    outer value that each of its own variables stands for.
    """

    def __init__(self, *, isolated: bool = False, runs_once: bool = False) -> None:
        self.parent = parent = None if isolated else current_scope()
        self.isolated = isolated
        self.runs_once = runs_once
        self.is_explicit = False  # the body of a gs.cond or the like, which is never unrolled
        self.is_mapped = False  # the function under a vmap
        self.bound: dict[Node, Node] = {}
        self.errstate: tuple[tuple[str, str], ...] = ()  # of the region that it is the body of
        self.root: Scope = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MOST_NESTING:
            raise LimitError(
                f"branches, loops and transformations nest more than {MOST_NESTING} deep; write a "
                "recursion whose depth depends on traced data as a loop"
            )
        self.is_open = False
        self.captured: dict[Node, None] = {}
        self.writes: dict[Storage, Node] = {}
        self.invalidated: dict[Storage, Location | str] = {}
        self._undo: dict[Storage, tuple[Node, Scope | None]] = {}
        # Run-time checks chain on this value, so it threads through control flow like any write.
        self.effects: Storage = parent.effects if parent else Storage(constant_node(True))
        if parent is None:
            self.effects.writer = self
        # Whether comparisons of sizes join that chain. Rules only repeat the user's own.
        self.checks_sizes: bool = parent.checks_sizes if parent else False
        # These are kept by the root alone.
        self.may_raise = True  # false for a rule's body, which has no place for a check
        self._op_count = 0
        self.find_value: Callable[[Node], Array | None] = _constant_value
        self.follow_value: Callable[[Node], int | None] = lambda _: None  # see `paths`
        self.before_op: Callable[[Node], None] | None = None  # may raise the op's error at once
        # The last error to leave a scope that may not run, or whose effects went with it.
        self.uncertain_error: BaseException | None = None
        self.warning_filters = list(warnings.filters) if runs_once and not parent else []

    def __enter__(self) -> Scope:
        self._token = _CURRENT.set(self)
        self.is_open = True
        self._undo = {}
        self.take_effects(self.writes.items(), self.invalidated.items())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.parent and (self._undo or not self.runs_once):
            self.root.uncertain_error = error
        for storage, before in self._undo.items():
            self.writes[storage] = storage.node
            storage.node, storage.writer = before
        for storage in self.invalidated if self.parent else ():
            storage.invalidated_at = None
        self.is_open = False
        _CURRENT.reset(self._token)

    @staticmethod
    def take_effects(
        writes: Iterable[tuple[Storage, Node]],
        invalidated: Iterable[tuple[Storage, Location | str]],
    ) -> None:
        """Let what a nested scope did to outer storage take effect in the current one."""
        for storage, node in list(writes):
            storage.rebind(node)
        for storage, where in list(invalidated):
            storage.invalidate(where)

    def outwards(self) -> Iterator[Scope]:
        """This scope and those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def owns(self, storage: Storage) -> bool:
        """Whether `storage` was made inside this scope, which must be the current one."""
        return storage not in self._undo if storage.writer is self else storage.has_ended

    def count_op(self) -> None:
        self.root._op_count += 1
        if self.root._op_count > MOST_OPS:
            raise LimitError(
                f"tracing made more than {MOST_OPS:,} ops, so a Python loop is being unrolled or "
                "never ends; use array operations, gs.scan or gs.while_loop"
            )

    def capture(self, node: Node) -> None:
        if node not in self.captured:
            self.captured.update(dict.fromkeys((*definers_in(node.type), node)))


class Storage:
    """The memory behind a tensor and its views: a write replaces the node, old readers keep theirs.

    Where NumPy might or might not share memory between two arrays, their storages are linked, and
    a write to one invalidates the other: it is unreadable, not possibly wrong. Links are
    not transitive, which is what lets a loop swap two buffers.
    """

    __slots__ = ("__weakref__", "initial", "invalidated_at", "links", "node", "row_major", "writer")

    def __init__(self, node: Node, *, row_major: bool = True) -> None:
        self.node = self.initial = node
        self.writer = current_scope()
        self.row_major = row_major  # known to be C-contiguous
        self.links: weakref.WeakSet[Storage] | None = None
        self.invalidated_at: Location | str | None = None

    @property
    def has_ended(self) -> bool:
        return self.writer is not None and not self.writer.is_open

    def read(self) -> Node:
        if self.invalidated_at is not None:
            raise TraceError(
                f"this array may share memory with one written at {self.invalidated_at}, and "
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
            other.invalidate(user_location() or "another line")

    def invalidate(self, where: Location | str) -> None:
        if self.invalidated_at is None:
            self.invalidated_at = where
            scope = current_scope()
            if scope is not None:
                scope.invalidated[self] = where

    def rebind(self, node: Node) -> None:
        """Let `node` stand for the contents from here on, without touching linked storage."""
        scope = current_scope()
        if scope is not self.writer:
            if self.has_ended:
                self.read()
            if scope is not None:
                scope._undo.setdefault(self, (self.node, self.writer))
        self.node, self.writer = node, scope

    def may_be(self) -> list[Storage]:
        """This storage, and those that may be the same memory."""
        return [self, *(self.links or ())]

    def link(self, other: Storage) -> None:
        """Record that the two may be the same memory."""
        for one, two in ((self, other), (other, self)):
            if one is not two:
                one.links = one.links or weakref.WeakSet()
                one.links.add(two)

    def share_with(self, other: Storage) -> None:
        """Record that this may be the memory of `other`, or of anything that may be `other`."""
        for storage in other.may_be():
            self.link(storage)
