"""What every back end offers, and the code that it hands back."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np

from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import Place
from gradsmith.symbolic.ir.types import Function


class Line(NamedTuple):
    text: str  # indented relative to the function's body
    origin: Location | None = None  # the user's line behind it
    # For `comments.commented`.
    place: Place | None = None
    shape: Shape = ()  # of the array that it assigns


@dataclasses.dataclass
class Routine:
    """The parts of a generated module. The caller adds the `def` line and the `return`.

    `body` starts with each input in the local variable that `emit` was given for it, and each
    named size bound and checked by the body itself. It never changes an input. It ends with each
    output in the local variable named in `results`: a new array or a NumPy scalar.
    """

    imports: list[str]
    definitions: list[str]  # module-level statements: helpers, kernels, small constants
    body: list[Line]
    results: list[str]
    # Globals that the caller must supply: large constants, and the functions of users' ops.
    # Code that raises `ShapeError` relies on the caller for that name too.
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    functions: dict[str, Function] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  # for explain()


class Backend(Protocol):
    """A back end is a module with these two functions."""

    def cost(self, node: Node) -> float:
        """The modelled nanoseconds of one op, from its attributes and types alone.

        The operands are placeholders, and the cost of bodies is left out.
        """

    def emit(
        self, inputs: Mapping[str, Node], outputs: Sequence[tuple[str, Node]], taken: Sequence[str]
    ) -> Routine:
        """Code for the outputs, each given with the name that it should have.

        Input names are valid, distinct identifiers and must be kept, whatever they shadow.
        `taken` lists other names that the code must leave alone.
        """


def backend_named(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"gradsmith.backends.{name}"))
