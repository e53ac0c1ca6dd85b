"""A log of where each rule fired, which a saturation keeps only if its session has a history."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsmith.rewrite.egraph.contents import EGraph, ENode
from gradsmith.rewrite.patterns import Pattern
from gradsmith.rewrite.session import current_session
from gradsmith.symbolic.ir.node import Node

# These are read after the e-nodes' tables, so the classes get the same numbers as without them.
LOG_TABLES = "Trace"


class Side(NamedTuple):
    """A rule's pattern at one place in an e-graph."""

    pattern: Pattern
    signatures: tuple[Node, ...]  # one a term
    classes: tuple[int, ...]  # likewise
    variables: tuple[tuple[int, int], ...]  # each one's wire and class

    def enodes(self) -> list[ENode]:
        """One a term, without the definers of its sizes."""
        classes = dict([*enumerate(self.classes), *self.variables])
        return [
            ENode(signature, tuple(classes[wire] for wire in term.wires))
            for term, signature in zip(self.pattern.terms, self.signatures, strict=True)
        ]


class Firing(NamedTuple):
    rule: str
    left: Side
    right: Side


class Extraction(NamedTuple):
    """An event in a session's history."""

    egraph: RecordedEGraph
    choice: Sequence[ENode | None]


@dataclasses.dataclass(kw_only=True)
class RecordedEGraph(EGraph):
    loaded: dict[Node, ENode]  # operands first
    firings: list[Firing]

    def build(self, choice: Sequence[ENode | None]) -> list[Node]:
        current_session().note(Extraction(self, choice))
        return super().build(choice)


def _variable_wires(pattern: Pattern) -> list[int]:
    return sorted({wire for term in pattern.terms for wire in term.wires if wire < 0})


class FiringLog:
    """Each egglog rule gets a table, which no rule reads, of the signatures and classes it met."""

    def __init__(self) -> None:
        self._watched: dict[str, tuple[str, Pattern, Pattern]] = {}

    def watch(self, number: int, rule: str, left: Pattern, right: Pattern) -> tuple[str, str]:
        """The declaration of a rule's table, and the action that adds a row."""
        table = f"{LOG_TABLES}{number}"
        self._watched[table] = rule, left, right
        old, new = range(len(left.terms)), range(len(right.terms))
        signatures = [*(f"s{i}" for i in old), *(f"r{i}" for i in new)]
        classes = [*(f"m{i}" for i in old), *(f"n{i}" for i in new)]
        classes += [f"x{-1 - wire}" for wire in _variable_wires(left)]
        declaration = f"(relation {table} ({' i64' * len(signatures)}{' E' * len(classes)}))"
        return declaration, f" ({table} {' '.join(signatures + classes)})"

    def read(
        self, tables: Mapping[str, Sequence[tuple[int, ...]]], signatures: Sequence[Node]
    ) -> list[Firing]:
        firings = []
        for table, (rule, *patterns) in self._watched.items():
            for row in sorted(tables[table]):
                columns = iter(row)
                numbers = [tuple(itertools.islice(columns, len(x.terms))) for x in patterns * 2]
                variables = tuple(zip(_variable_wires(patterns[0]), columns, strict=True))
                left, right = (
                    Side(pattern, tuple(signatures[i] for i in own), classes, variables)
                    for pattern, own, classes in zip(patterns, numbers, numbers[2:], strict=False)
                )
                firings.append(Firing(rule, left, right))
        return firings
