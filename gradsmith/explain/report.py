"""The report that `explain()` gives."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

from gradsmith.backends.common.routine import backend_named
from gradsmith.compiler.options import NATIVE
from gradsmith.compiler.program import Program
from gradsmith.explain import html_page
from gradsmith.explain.derivation import Derivation
from gradsmith.explain.egraph_view import EGraphView
from gradsmith.explain.picture import graph_html
from gradsmith.explain.rule_outcomes import outcome_of
from gradsmith.explain.source_view import Source
from gradsmith.rewrite.lower import GraphCosts, lower
from gradsmith.rewrite.session import Session
from gradsmith.symbolic.ir.graph import Graph
from gradsmith.symbolic.ir.node import Node

_MOST_SATURATIONS = 12
_MANY_TIMES = 5
_CALL = 2000.0  # nanoseconds that a call takes on any back end, beyond its ops


class Report:
    """What one compilation did. Print it, or let a notebook display it."""

    def __init__(self, program: Program, source: Callable[[], str]) -> None:
        self._program = program
        self._source = source
        self._proof = ", proved optimal" if program.lowering.optimal else ""

    def __str__(self) -> str:
        program = self._program
        lowering, session = program.lowering, program.session
        saturations = [
            f"{stage}: {' -> '.join(map(str, sizes))} e-nodes; stopped: {reason}"
            for stage, sizes, reason in session.saturations
        ]
        if len(saturations) > _MOST_SATURATIONS:
            saturations[_MOST_SATURATIONS:] = [f"and {len(saturations) - _MOST_SATURATIONS} more"]
        sections = {
            "Advice": self._advice(),
            "Modelled cost": [
                f"before: {lowering.cost_before:,.0f} ns",
                f"after:  {lowering.cost:,.0f} ns{self._proof}",
            ],
            "Ops": [
                f"before: {_counted(lowering.given)}",
                f"after:  {_counted(lowering.outputs)}",
            ],
            "Your rules": [f"{name}: {outcome}" for name, outcome in self._users_rules],
            "Rules used": [
                f"{count:6} {name}" for name, count in session.rules_fired.most_common()
            ],
            "Graph passes": [f"{name}: {outcome}" for name, outcome in self._passes()],
            "Saturation": saturations,
            "Time per stage": [f"{s * 1e3:8.1f} ms {name}" for name, s in session.seconds.items()],
            "Back end": program.routine.notes,
        }
        lines = [f"{program.name}, for {program.backend}, optimize={session.optimize or 'default'}"]
        for title, items in sections.items():
            if items:
                lines += ["", title, *[f"  {item}" for item in items]]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        program = self._program
        lowering, session = program.lowering, program.session
        cost = f"modelled cost {lowering.cost_before:,.0f} ns as written, {lowering.cost:,.0f} ns"
        cost += f" optimised{self._proof}"
        growth = [
            (stage, html_page.bars(sizes), reason) for stage, sizes, reason in session.saturations
        ]
        times = [(name, f"{seconds * 1e3:.1f}") for name, seconds in session.seconds.items()]
        sections = {
            "Graph before": graph_html(lowering.given),
            "Graph after": graph_html(lowering.outputs),
            "Rules used": html_page.table(["Rule", "Matches"], session.rules_fired.most_common()),
            "Graph passes": html_page.table(["Pass", "Outcome"], self._passes()),
            "E-graph growth": html_page.table(
                ["Stage", "E-nodes, step by step", "Why it stopped"], growth
            ),
            "Time per stage": html_page.table(["Stage", "ms"], times),
            "Source": Source(self._source())._repr_html_(),
        }
        if self._users_rules:
            sections["Your rules"] = html_page.table(["Rule", "Outcome"], self._users_rules)
        if program.routine.notes:
            sections["Back end"] = html_page.table(["Note"], zip(program.routine.notes))
        shown = [
            html_page.section(title, markup, is_open=title in ("Graph after", "Your rules"))
            for title, markup in sections.items()
        ]
        advice = "".join(f"<p>{html_page.escaped(line)}</p>" for line in self._advice())
        return f"<p><b>{html_page.escaped(program.name)}</b>: {cost}</p>{advice}{''.join(shown)}"

    def _advice(self) -> list[str]:
        """A word on the native back end, if its cost model prices this graph far lower."""
        if self._program.backend == NATIVE:
            return []
        lowering = self._program.lowering
        with Session():
            native = GraphCosts(backend_named(NATIVE).cost).of_graph(lowering.outputs)
        gain = (lowering.cost + _CALL) / (native + _CALL)
        if gain < _MANY_TIMES:
            return []
        return [f'the cost model expects backend="native" to be about {gain:.0f} times as fast']

    @functools.cached_property
    def _users_rules(self) -> list[tuple[str, str]]:
        return [(x.name, outcome_of(x, self._program)) for x in self._program.session.rules]

    def _passes(self) -> list[tuple[str, str]]:
        """Each pass outside the e-graph, in the order of first running, and what it did."""
        runs = Counter(run.name for run in self._program.session.passes)
        changes = Counter(run.name for run in self._program.session.passes if run.changed)
        return [
            (name, f"changed the graph in {changes[name]} of {runs[name]} runs") for name in runs
        ]

    def egraphs(self) -> list[EGraphView]:
        """The e-graph of the whole function, and then those of its branches and loops.

        They are built again, since a compilation does not keep them; they come out the same.
        """
        backend = backend_named(self._program.backend)
        with self._program.session.recording([]):
            lowering = lower(self._program.lowering.given, backend.cost, keep_egraphs=True)
        return list(map(EGraphView, lowering.selections))

    def derivation(self) -> Derivation:
        """The rules and passes that led from the function as written to the graph that runs.

        Each step has the `rule`'s name, and `before` and `after`: equal tensors of its `inputs`.

        Examples
        --------
        >>> [step.rule for step in gs.grad(np.sin).lower(0.0).explain().derivation()][0]
        'sin_vjp'
        """
        return Derivation(self._program)


def _counted(outputs: list[Node]) -> str:
    counts = Graph(outputs).op_counts()
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
