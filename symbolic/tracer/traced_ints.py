"""Tracing an int that could have been compiled in, without letting that show.

Each new node is looked at. One that depends on traced ints alone is *computed* by the guard too,
which so knows before each call whether it is exact, in range, and takes the same branch. One that
compiling the ints in would make known, but that the guard cannot compute, is *unchecked*. Where its
value would matter, `RealIntNeeded` asks for the trace to be made again with those ints compiled in.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeVar

from gradsmith.symbolic.ir.dims import Dim, definers_in
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import node_of, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import INT, Array, TensorType
from gradsmith.symbolic.tracer.int_guard import GuardWriter, IntGuard, PythonNumber
from gradsmith.symbolic.tracer.scope import Scope, current_scope

IntKey = int | str  # a position among a call's leaves, or the label of an outside value
Value = TypeVar("Value")

SHORT_LOOP = 8  # loops of no more iterations are unrolled
COUNT_BITS = 30  # what a position or a counter is taken to need; larger results are checked
_LOOP_VARIABLES = ("i", "carried")


class RealIntNeeded(BaseException):
    """These ints must be compiled in: `always`, or only for the values that they have now.

    It is no Exception, since it must pass the user's handlers and the trials of loops.
    """

    def __init__(self, ints: Iterable[IntKey], *, always: bool) -> None:
        self.ints = frozenset(ints)
        self.always = always
        super().__init__(self.ints)


class InputKind(NamedTuple):
    """What a variable is. `key` is None unless it is a traced int."""

    key: IntKey | None = None
    value: int = 0
    is_outside: bool = False


class _Sources(NamedTuple):
    """What a node depends on."""

    ints: frozenset[IntKey] = frozenset()
    counters: bool = False  # a loop's own ints, which unrolling would make known
    outside: bool = False  # outside arrays or floats, which can be had on demand
    arguments: bool = False

    @property
    def data(self) -> bool:
        return self.outside or self.arguments


class _Loop(NamedTuple):
    """A loop whose number of iterations depends on traced ints."""

    ints: frozenset[IntKey]
    length: str | None  # as the guard computes it


class TracedInts:
    """Watches one trace. `describe` tells what an input is, and gives None for other variables.

    With `unread`, an int is traced only to see that nothing reads it.
    """

    def __init__(
        self, describe: Callable[[Node], InputKind | None], *, unread: bool = False
    ) -> None:
        self.guard = GuardWriter()
        self.decided: list[frozenset[IntKey]] = []  # the ints behind each decision so far
        self.loops: list[_Loop] = []
        self._describe = describe
        self._unread = unread
        self._sources: dict[Node, _Sources] = {}

    @contextlib.contextmanager
    def watching(self, root: Scope) -> Iterator[None]:
        find_value = root.find_value

        def find_value_or_signal(node: Node) -> Array | None:
            sources = self.sources(node)
            if sources.ints and not (sources.arguments or sources.counters):
                raise RealIntNeeded(sources.ints, always=True)
            return find_value(node)

        self.root, root.find_value = root, find_value_or_signal
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def sources(self, node: Node) -> _Sources:
        """What the node depends on. Whatever is new behind it gets its conditions."""
        if node not in self._sources:
            for new in topological_order([node], stop=self._sources):
                if new not in self._sources:
                    self._add(new)
        return self._sources[node]

    def _add(self, node: Node) -> None:
        if node.op is variable:
            self._sources[node] = self._add_variable(node)
            return
        parts = [self._sources[source] for source in node.inputs]
        sources = self._sources[node] = _Sources(
            frozenset().union(*[part.ints for part in parts]),
            any(part.counters for part in parts),
            any(part.outside for part in parts),
            # Random numbers are data, whatever their seed is.
            any(part.arguments for part in parts) or node.op.name == "seeded_state",
        )
        if sources.ints and not (sources.data or sources.counters or self.guard.add_node(node)):
            self._refuse_values(node)
        if (sources.ints or sources.counters) and node not in self.guard:
            self._check_operands(node)
            self._check_sizes(node)

    def _add_variable(self, node: Node) -> _Sources:
        found = self._describe(node)
        if found is None:
            is_counter = node.type == INT and node.attrs.name in _LOOP_VARIABLES
            return _Sources(counters=is_counter, arguments=not is_counter)
        if found.key is None:
            return _Sources(outside=found.is_outside, arguments=not found.is_outside)
        if self._unread or not self.guard.add_input(node, found.value):
            raise RealIntNeeded([found.key], always=False)
        return _Sources(frozenset([found.key]))

    def _refuse_values(self, node: Node) -> NoReturn:
        raise RealIntNeeded(self.sources(node).ints, always=False)

    def require(self, test: str, node: Node) -> None:
        """Guard a test of what `node` is computed from."""
        if not self.guard.require(test):
            self._refuse_values(node)

    def _check_operands(self, node: Node) -> None:
        """The conditions on traced ints that meet an op which the guard does not compute."""
        name, operands = node.op.name, node.operands
        if not node.op.built_in:
            return
        if name == "cast" and node.type.dtype.kind in "iu" and operands[0].type == INT:
            self.relies_on(operands[0])
        elif name == "cond":
            self.relies_on(operands[0], even_if_computed=True)
        elif name == "check" and operands[1] in self.guard:
            self.require(self.guard.names[operands[1]], operands[1])
        elif name == "power" and node.type.dtype.kind in "iu":
            exponent = operands[1]
            while exponent.op.name == "broadcast":
                exponent = exponent.operands[0]
            if exponent in self.guard:
                self.require(f"{self.guard.text(exponent)} >= 0", exponent)
        elif name in ("index", "assign_out_", "add_at"):
            self._check_indices(node)
        for operand in operands:
            if operand in self.guard and operand.type.dtype.kind in "iu" and name != "cast":
                self.require(f"abs({self.guard.text(operand)}) <= {2**COUNT_BITS}", operand)

    def _check_indices(self, node: Node) -> None:
        """A known index that is out of bounds raises even if nothing uses the result."""
        key, shape = node.attrs.key, node.operands[0].type.shape
        sizes = [size for entry, size in zip(key, shape, strict=True) if entry is None]
        indices = node.operands[len(node.operands) - len(sizes) :]
        for index, size in zip(indices, sizes, strict=True):
            position, length = self.guard.text(index), self.guard.size_text(size)
            if position and length:
                self.require(f"-{length} <= {position} < {length}", node)

    def _check_sizes(self, node: Node) -> None:
        """A run-time length is never empty, and never has to be broadcast or found to differ."""
        if not isinstance(node.type, TensorType):
            return
        for dim in filter(definers_in, node.type.shape):
            text = self.guard.size_text(dim)
            if text:
                self.require(f"{text} > 0", node)
            elif node.inputs is not node.operands:
                self.relies_on(node_of(dim))
        if node.op.name == "reshape":
            self._require_equal(node.operands[0].type.size, node.type.size, node)
        elif node.op.name == "require_shape":
            for have, wanted in zip(node.operands[0].type.shape, node.type.shape, strict=True):
                self._require_equal(have, wanted, node)

    def _require_equal(self, one: Dim, other: Dim, node: Node) -> None:
        texts = self.guard.size_text(one), self.guard.size_text(other)
        if one != other and all(texts):
            self.require(f"{texts[0]} == {texts[1]}", node)

    def relies_on(self, node: Node, *, even_if_computed: bool = False) -> None:
        """Note that knowing this value while tracing could make a difference."""
        sources = self.sources(node)
        if sources.data or (node in self.guard and not even_if_computed):
            return
        if sources.counters:
            self.needs_long_loops()
        elif sources.ints:
            raise RealIntNeeded(sources.ints, always=True)

    def needs_long_loops(self) -> None:
        """The loops around this code may be traced only where they would not be unrolled."""
        for loop in self.loops:
            if loop.length is None or not self.guard.require(f"{loop.length} > {SHORT_LOOP}"):
                raise RealIntNeeded(loop.ints, always=loop.length is None)

    def refuse(self, nodes: Iterable[Node]) -> None:
        """Compile in the ints behind these nodes, and behind the lengths of the open loops."""
        found = [self.sources(node).ints for node in nodes] + [loop.ints for loop in self.loops]
        if any(found):
            raise RealIntNeeded(frozenset().union(*found), always=True)

    def decide(self, node: Node) -> PythonNumber | None:
        """This call's value of a node that the guard computes. Another value compiles again."""
        sources = self.sources(node)
        if node not in self.guard:
            return None
        value = self.guard.value(self.guard.names[node])
        self.require(f"{self.guard.names[node]} == {value!r}", node)
        self.decided.append(sources.ints)
        return value

    def check_size(self, node: Node) -> None:
        """The node is about to be a length or an offset, which is taken never to be negative."""
        self.relies_on(node)
        if node in self.guard:
            self.require(f"0 <= {self.guard.text(node)}", node)

    def finish(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> IntGuard | None:
        """The guard of the whole trace. Even an int that nothing reads must fit its input."""
        for node in outputs if self._unread else inputs:
            self.sources(node)
        return self.guard.finish(inputs)

    def mark_counted(self, node: Node) -> None:
        """Note that a loop's result may be known once the loop's own length is."""
        if self.loops:
            self._sources[node] = _Sources(self.loops[-1].ints | self.sources(node).ints)


_CURRENT: contextvars.ContextVar[TracedInts | None] = contextvars.ContextVar("ints", default=None)


def traced_ints() -> TracedInts | None:
    """The watcher of the open trace, if that has traced ints."""
    watcher, scope = _CURRENT.get(), current_scope()
    return watcher if watcher and scope and scope.root is watcher.root else None


def _node_in(value: object) -> Node | None:
    return getattr(value, "_node", None) if hasattr(type(value), "_storage") else None


def decided_by_ints(value: Value) -> Value | PythonNumber:
    """The number that a tensor holds in this call if traced ints alone decide it, else `value`."""
    watcher = traced_ints()
    node = watcher and _node_in(value)
    found = watcher.decide(node) if watcher and node else None
    return value if found is None else found


def is_computed_from_ints(value: object) -> bool:
    """Whether the guard vouches for this tensor's value."""
    watcher = traced_ints()
    node = watcher and _node_in(value)
    return bool(watcher and node and watcher.sources(node).ints and node in watcher.guard)


def compile_ints_in(values: Iterable[object]) -> None:
    """Have real numbers in place of those values that depend on traced ints alone."""
    watcher = traced_ints()
    if watcher is not None:
        for node in filter(None, map(_node_in, values)):
            watcher.relies_on(node, even_if_computed=True)


@contextlib.contextmanager
def loop_over_ints(ints: Iterable[IntKey] = (), count: Node | None = None) -> Iterator[None]:
    """Open while a loop is traced whose length depends on these ints, or is `count`."""
    watcher = traced_ints()
    if watcher is None:
        yield
        return
    if count is not None:
        watcher.relies_on(count)
        ints = watcher.sources(count).ints if count in watcher.guard else ()
    outer = watcher.loops
    if ints:
        length = None if count is None else watcher.guard.text(count)
        watcher.loops = [*outer, _Loop(frozenset(ints), length)]
    try:
        yield
    finally:
        watcher.loops = outer


def is_one(dim: Dim) -> bool:
    """Whether a length is known to be 1, for calls that then drop its axis."""
    watcher = traced_ints()
    if watcher is None or not definers_in(dim):
        return dim == 1
    node = node_of(dim)
    watcher.relies_on(node)
    if node not in watcher.guard:
        return False
    test = f"{watcher.guard.text(node)} == 1"
    answer = bool(watcher.guard.value(test))
    watcher.require(f"({test}) is {answer}", node)
    return answer
