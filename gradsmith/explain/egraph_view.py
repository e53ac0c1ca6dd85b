"""An e-graph as a user sees it: what extraction chose, and what it passed over."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.explain import html_page
from gradsmith.explain.mathematics import Writer, readable
from gradsmith.explain.picture import describe
from gradsmith.explain.provenance import Provenance
from gradsmith.rewrite.egraph.extraction import Selection
from gradsmith.rewrite.egraph.firings import RecordedEGraph
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import Type

_MOST_ALTERNATIVES = 4  # shown for one value
_DEEPEST = 6  # ops within ops, in `Alternative.other`
_MOST_VIEWED = 400  # e-nodes; the viewer's layout freezes a browser on many more


class _Change(NamedTuple):
    value: str  # the e-class
    chosen: str
    other: str
    extra_cost: float  # modelled nanoseconds that the whole graph would gain by this one change


class Alternative(_Change):
    """It unpacks to four values, so these two are attributes alone."""

    formula = ""  # `other`, as mathematics
    rule = ""  # that made it, or "as written"


class EGraphView:
    """The e-graph that one graph or body was extracted from."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._problem = selection.problem
        assert isinstance(self._problem.egraph, RecordedEGraph)
        self._provenance = Provenance(self._problem.egraph)

    def _name(self, number: int) -> str:
        if self._is_leaf(number):
            return self._written(self._selection.choice[number], 0)
        return f"v{number}"

    def _is_leaf(self, number: int) -> bool:
        return not self._problem.children[self._selection.choice[number]]

    def _written(self, enode: int, depth: int) -> str:
        """An e-node, with the operands that the chosen graph does not compute written out."""
        signature, children = self._problem.enodes[enode]
        selection = self._selection
        operands = [
            self._name(child)
            if selection.references[child] or self._is_leaf(child)
            else (self._written(selection.choice[child], depth - 1) if depth else "...")
            for child in children
        ]
        return f"{describe(signature)}({', '.join(operands)})" if operands else describe(signature)

    def _operand(self, number: int, kind: Type, built: dict[int, Node]) -> Node:
        """A class as its name if the code computes it, and else as what it would be made of."""
        if number not in built:
            enode = self._selection.choice[number]
            is_named = self._selection.references[number] and not self._is_leaf(number)
            built[number] = (
                new_variable(f"v{number}", kind) if is_named else self._node(enode, built)
            )
        return built[number]

    def _node(self, enode: int, built: dict[int, Node]) -> Node:
        signature, children = self._problem.enodes[enode]
        pairs = zip(children, signature.operands, strict=False)
        return signature.with_operands(self._operand(child, x.type, built) for child, x in pairs)

    def _formula(self, enode: int) -> str:
        nodes = readable([self._node(enode, {})], keeps_lowering=True)
        (formula,), definitions = Writer(shortest=20, is_literal=True).write(nodes)
        where = ", ".join(f"{name.text} = {term.text}" for name, term in definitions)
        return f"{formula.text} where {where}" if where else formula.text

    def _rule(self, enode: int) -> str:
        return self._provenance.rule_of(self._problem.enodes[enode]) or "as written"

    def _alternative(self, number: int, enode: int, extra_cost: float) -> Alternative:
        chosen = self._written(self._selection.choice[number], 0)
        found = Alternative(f"v{number}", chosen, self._written(enode, _DEEPEST), extra_cost)
        found.formula, found.rule = self._formula(enode), self._rule(enode)
        return found

    def alternatives(self) -> list[Alternative]:
        """For each value that the code computes, other ways to get it, cheapest first."""
        return [
            self._alternative(number, enode, extra)
            for number, options in self._selection.alternatives().items()
            for extra, enode in options
        ]

    def _rows(self) -> list[list[str]]:
        others: dict[str, list[str]] = {}
        for item in self.alternatives():
            line = f"{item.formula}  [{item.rule}]  {item.extra_cost:+,.0f} ns"
            others.setdefault(item.value, []).append(line)
        rows = []
        for number in self._selection.live():
            if not self._is_leaf(number):
                enode = self._selection.choice[number]
                chosen = f"v{number} = {self._formula(enode)}  [{self._rule(enode)}]"
                passed = others.get(f"v{number}", [])[:_MOST_ALTERNATIVES]
                rows.append([chosen, f"{self._problem.cost[enode]:,} ns", *passed])
        return rows

    def _viewed(self) -> list[int]:
        """The chosen e-nodes, and then the others outwards from those, up to a limit."""
        problem, choice = self._problem, self._selection.choice
        classes = self._selection.live()[::-1][:_MOST_VIEWED]
        shown = dict.fromkeys(choice[number] for number in classes)
        for number in classes:
            for enode in problem.members[number]:
                children = problem.children[enode]
                if len(shown) < _MOST_VIEWED and all(choice[child] >= 0 for child in children):
                    new = [child for child in children if choice[child] not in shown]
                    shown.update(dict.fromkeys([enode, *[choice[child] for child in new]]))
                    classes += new
        return list(shown)

    def _serialised(self) -> str:
        problem, selection = self._problem, self._selection
        shown = self._viewed()
        nodes = {
            f"n{enode}": {
                "op": f"{describe(problem.enodes[enode].signature)} [{problem.cost[enode]} ns]",
                "eclass": f"v{problem.owner[enode]}",
                "cost": problem.cost[enode],
                "children": [
                    f"n{selection.choice[child]}"
                    for child in problem.enodes[enode].children
                    if selection.choice[child] in shown
                ],
            }
            for enode in shown
        }
        kinds = {
            f"v{number}": {"type": "in the code" if selection.references[number] else "passed over"}
            for number in (problem.owner[enode] for enode in shown)
        }
        roots = [f"v{root}" for root in problem.egraph.roots]
        return json.dumps({"nodes": nodes, "root_eclasses": roots, "class_data": kinds})

    def viewer(self) -> object:
        """egglog's interactive viewer, as a Jupyter widget. Each e-node shows its own cost."""
        from egglog.visualizer_widget import VisualizerWidget

        return VisualizerWidget(egraphs=[self._serialised()])

    def _title(self) -> str:
        return f"{len(self._problem.enodes)} e-nodes in {len(self._problem.members)} classes"

    def __repr__(self) -> str:
        lines = [self._title()]
        for chosen, cost, *passed in self._rows():
            lines += [f"{chosen}  {cost}", *[f"    or {other}" for other in passed]]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [[chosen, cost, _stacked(passed)] for chosen, cost, *passed in self._rows()]
        headings = ["Chosen", "Own cost", "Passed over, with its rule and the change in total cost"]
        # Every row shows, since any may define a name that another uses.
        return f"<p>{self._title()}</p>{html_page.table(headings, rows, most=len(rows))}"


def _stacked(lines: Sequence[str]) -> html_page.Markup:
    return html_page.Markup("<br>".join(map(html_page.escaped, lines)))
