"""What the stages hand on: a call as a graph, and then that graph with its code."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradsmith.capture.outside.guards import same_numbers
from gradsmith.capture.outside.write_back import WriteBack
from gradsmith.capture.tracing import Pairs
from gradsmith.compiler.signature import Signature
from gradsmith.symbolic.errors import Concern, Location, TraceError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.trees import Structure

if TYPE_CHECKING:
    from gradsmith.backends.common.routine import Routine
    from gradsmith.rewrite.lower import Lowering
    from gradsmith.rewrite.session import Session
    from gradsmith.symbolic.tracer.int_guard import IntGuard


@dataclasses.dataclass
class TracedCall:
    """A call as a graph, with all that the trace relied on. Ints are positions in `inputs`."""

    signature: Signature
    parameters: list[str]  # the names of the positional and then the keyword arguments
    inputs: dict[str, Node]  # the traced leaves, then the values captured from outside
    leaves: list[object]  # of the result: nodes, and static values
    structure: Structure  # of the result
    effects: Node | None = None  # the run-time checks
    written: dict[int, Node] = dataclasses.field(default_factory=dict)  # inputs' new contents
    overwritten: list[int] = dataclasses.field(default_factory=list)  # may overlap no other
    generators: list[int] = dataclasses.field(default_factory=list)  # their states are inputs
    captured: int = 0  # how many inputs come from outside
    # Gives their values for a later call, or None if something else outside has changed.
    reader: Callable[[object], Sequence[object] | None] | None = None
    backend: str | None = None  # that an inner function asked for
    recheck: str | None = None  # likewise
    frozen: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # values relied on
    outside_ints: dict[str, int] = dataclasses.field(default_factory=dict)
    # The answers that `is` gave, for pairs of inputs or floats.
    identities: list[tuple[Pairs, bool]] = dataclasses.field(default_factory=list)
    write_back: WriteBack | None = None  # its changes to outside objects
    changing: frozenset[str] = frozenset()  # the labels of the counters and logs among them
    int_guard: IntGuard | None = None
    concerns: tuple[Concern, ...] = ()
    followed: tuple[Location | None, ...] = ()  # the line behind each guard on its path

    def suits(self, inputs: Sequence[object]) -> bool:
        """Whether what tracing relied on, beyond their types, holds for these inputs too."""

        def found(side: object) -> object:
            return inputs[side] if type(side) is int else side

        guard = self.int_guard
        if guard is not None and not guard.function()(*[inputs[i] for i in guard.positions]):
            return False
        return all(same_numbers(inputs[i], x) for i, x in self.frozen.items()) and all(
            all(found(a) is found(b) for a, b in pairs) is answer
            for pairs, answer in self.identities
        )

    @property
    def stored(self) -> list[Node]:
        """The values that it leaves in outside objects."""
        return self.write_back.nodes if self.write_back else []

    def outputs(self) -> list[Node]:
        """The run-time checks, the nodes of the result, what was written, and what is stored."""
        candidates = (self.effects, *self.leaves, *self.written.values(), *self.stored)
        return [node for node in candidates if isinstance(node, Node)]


@dataclasses.dataclass
class Program:
    """A traced call, lowered and emitted by a back end."""

    name: str
    call: TracedCall
    session: Session
    lowering: Lowering
    routine: Routine
    backend: str

    @property
    def counts_hits(self) -> bool:
        """Whether a further result counts the elements at which a derivative may be wrong."""
        return len(self.lowering.outputs) > len(self.call.outputs())

    @functools.cached_property
    def prefix(self) -> str:
        """Starts every name that the module adds around the routine, and no name of the user's."""
        names = [self.name, *self.call.inputs, *self.call.parameters]
        prefix = "_gs_"
        while any(name.startswith(prefix) for name in names):
            prefix += "_"
        return prefix


def require_inputs(outputs: Iterable[Node], inputs: Iterable[Node]) -> None:
    known = set(inputs)
    for node in topological_order(outputs):
        if node.op is variable and node not in known:
            raise TraceError(
                f"the result needs the symbolic tensor {node.attrs.name!r}; list it among the "
                "inputs of gs.function, or pass it as an argument"
            )
