"""What `lower()` gives: one compilation, to read, measure and save."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradsmith.module import ModuleWriter
from gradsmith.program import Program
from gradsmith.symbolic.graph import Graph


class Lowered:
    """One compilation of a function."""

    def __init__(self, program: Program, captured: Sequence[Any]) -> None:
        self._program = program
        self._captured = captured
        self.name = program.name
        self.graph = Graph(program.lowering.outputs)
        self.rules_fired = dict(program.session.rules_fired)
        self.cost = program.lowering.cost
        self.optimal = program.lowering.optimal

    @property
    def source(self) -> str:
        writer = ModuleWriter(self._program)
        after = [f"return {writer.results()[0]}"]
        lines = writer.lines(", ".join(self._program.traces.inputs), [], after)
        return "".join(f"{line.text}\n" for line in lines)
