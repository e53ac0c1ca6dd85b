"""The report that `explain()` gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gradsmith.backends.common.routine import backend_named
from gradsmith.compiler.program import Program
from gradsmith.explain import html_page
from gradsmith.explain.egraph_view import EGraphView
from gradsmith.explain.picture import graph_html
from gradsmith.rewrite.lower import lower
from gradsmith.rewrite.session import Session
from gradsmith.symbolic.ir.graph import Graph

_MOST_SATURATIONS = 12


class Report:
    """What one compilation did. Print it, or let a notebook display it."""

    def __init__(self, program: Program, source: Callable[[], str]) -> None:
        self._program = program
        self._source = source

    def __str__(self) -> str:
        program = self._program
        lowering, session = program.lowering, program.session
        before = Graph(lowering.given)
        saturations = [
            f"{stage}: {' -> '.join(map(str, sizes))} e-nodes; stopped: {reason}"
            for stage, sizes, reason in session.saturations
        ]
        if len(saturations) > _MOST_SATURATIONS:
            saturations[_MOST_SATURATIONS:] = [f"and {len(saturations) - _MOST_SATURATIONS} more"]
        sections = {
            "Modelled cost": [
                f"before: {lowering.cost_before:,.0f} ns",
                f"after:  {lowering.cost:,.0f} ns{', proved optimal' * lowering.optimal}",
            ],
            "Ops": [
                f"before: {_counted(before.op_counts())}",
                f"after:  {_counted(Graph(lowering.outputs).op_counts())}",
            ],
            "Rules used": [
                f"{count:6} {name}" for name, count in session.rules_fired.most_common()
            ],
            "Saturation": saturations,
            "Time per stage": [f"{s * 1e3:8.1f} ms {name}" for name, s in session.seconds.items()],
            "Back end": program.routine.notes,
        }
        lines = [f"{program.name}, for {program.backend}, optimize={session.optimize or 'default'}"]
        for title, items in sections.items():
            lines += ["", title, *[f"  {item}" for item in items]] if items else []
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        program = self._program
        lowering, session = program.lowering, program.session
        cost = f"modelled cost {lowering.cost_before:,.0f} ns as written, {lowering.cost:,.0f} ns"
        cost += " optimised" + ", proved optimal" * lowering.optimal
        growth = [
            (stage, html_page.bars(sizes), reason) for stage, sizes, reason in session.saturations
        ]
        times = [(name, f"{seconds * 1e3:.1f}") for name, seconds in session.seconds.items()]
        sections = {
            "Graph before": html_page.Markup(graph_html(lowering.given)),
            "Graph after": html_page.Markup(graph_html(lowering.outputs)),
            "Rules used": html_page.table(["Rule", "Matches"], session.rules_fired.most_common()),
            "E-graph growth": html_page.table(
                ["Stage", "E-nodes, step by step", "Why it stopped"], growth
            ),
            "Time per stage": html_page.table(["Stage", "ms"], times),
            "Source": html_page.highlighted(self._source()),
        }
        if program.routine.notes:
            sections["Back end"] = html_page.table(
                ["Note"], [[note] for note in program.routine.notes]
            )
        shown = [
            html_page.section(k, part, is_open=k == "Graph after") for k, part in sections.items()
        ]
        return f"<p><b>{html_page.escaped(program.name)}</b>: {cost}</p>{''.join(shown)}"

    def egraphs(self) -> list[EGraphView]:
        """The e-graph of the whole function, and then those of its branches and loops.

        They are built again, since a compilation does not keep them; they come out the same.
        """
        old = self._program.session
        backend = backend_named(self._program.backend)
        with Session(old.optimize, old.rules, old.without):
            lowering = lower(self._program.lowering.given, backend.cost, keep_egraphs=True)
        return list(map(EGraphView, lowering.selections))


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
