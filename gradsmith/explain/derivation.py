"""The steps from a function as written to the graph that runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import overload

from gradsmith.backends.common.routine import backend_named
from gradsmith.capture.tracing import STANDS_FOR
from gradsmith.compiler.naming import Namer
from gradsmith.compiler.program import Program
from gradsmith.explain import formulas as f
from gradsmith.explain.formulas import Formula
from gradsmith.explain.mathematics import Writer, Written, readable, where_rows
from gradsmith.explain.provenance import Provenance, Rewrite
from gradsmith.explain.pullback import as_pullback, pullback
from gradsmith.rewrite.autodiff.sweep import vjp
from gradsmith.rewrite.egraph.firings import Extraction
from gradsmith.rewrite.loops.tape_sums import expand_tape_sums
from gradsmith.rewrite.lower import lower
from gradsmith.rewrite.passes.indices import erase_picks
from gradsmith.rewrite.patterns import pattern_variable
from gradsmith.rewrite.session import PassChange
from gradsmith.symbolic.ir.graph import move_sizes, rebuild, substitute, topological_order
from gradsmith.symbolic.ir.leaves import new_variable, parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import results_of, unpacked
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.recheck_marks import MARKS
from gradsmith.symbolic.ops.shape import boundary
from gradsmith.symbolic.tracer.tensor import Form, Tensor, identity

_MOST_PRINTED, _MOST_DISPLAYED = 500, 100  # steps
_MARKERS = (identity, boundary, *MARKS)
_SHORTEST_NAMED = 14  # characters


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One use of a rule or a graph pass, which replaced `before` by the equal `after`.

    Both are symbolic tensors of `inputs`: those of the function, and then any values that only
    exist further in, such as a loop's variables.
    """

    rule: str
    before: Tensor
    after: Tensor
    _arguments: Sequence[Node]

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        nodes = topological_order([self.before._node, self.after._node])
        needed = [node for node in nodes if node.op is variable]
        return [Tensor(node, Form.ARRAY) for node in dict.fromkeys([*self._arguments, *needed])]

    def __repr__(self) -> str:
        return _text(_Page(self._arguments).lines([self], numbered=False))

    def _repr_latex_(self) -> str:
        return _latex(_Page(self._arguments).lines([self], numbered=False))


class Derivation(Sequence[Step]):
    """A sequence of `Step`s. Print it, or let a notebook display it.

    `written` are the values that were first differentiated, or else the function's results, and
    `result` those of the graph that runs. They are tensors of `inputs`.
    """

    def __init__(self, program: Program) -> None:
        history: list[object] = []
        # A compilation keeps no history, so it is made again. It comes out the same.
        for differentiation in program.session.differentiations:
            with differentiation.options.recording(history):
                differentiation.run()
        with program.session.recording(history):
            lowering = lower(program.lowering.given, backend_named(program.backend).cost)
        ordinary = _Ordinary(program.call.inputs)
        self._arguments = ordinary.arguments
        self._steps = [
            Step(rule, Tensor(before), Tensor(after), self._arguments)
            for rule, *sides in _rewrites(history)
            for before, after in ordinary.pairs(*sides)
            if ordinary.is_new(rule, before, after)
        ]
        first = [x.targets for x in program.session.differentiations[:1]] or [lowering.given]
        self.inputs = [Tensor(node, Form.ARRAY) for node in self._arguments]
        self.written, self.result = (
            [Tensor(ordinary.of(node)) for node in nodes if isinstance(node.type, TensorType)]
            for nodes in (first[0], lowering.outputs)
        )

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, position: int) -> Step: ...
    @overload
    def __getitem__(self, position: slice) -> list[Step]: ...
    def __getitem__(self, position: int | slice) -> Step | list[Step]:
        return self._steps[position]

    def _lines(self, most: int) -> list[_Line]:
        page = _Page(self._arguments)
        lines = [page.values("as written", self.written)]
        lines += page.lines(self._steps[:most], numbered=True)
        if len(self) > most:
            lines.append((f"and {len(self) - most} more steps", Written([], [])))
        return [*lines, page.values("runs as", self.result)]

    def __repr__(self) -> str:
        return _text(self._lines(_MOST_PRINTED))

    def _repr_latex_(self) -> str:
        return _latex(self._lines(_MOST_DISPLAYED))


def _rewrites(history: Sequence[object]) -> Iterator[Rewrite]:
    for event in history:
        if isinstance(event, Extraction):
            yield from Provenance(event.egraph).rewrites(event.choice)
        # The pass that applies a user's rule tells of each firing by itself.
        elif isinstance(event, PassChange) and not event.name.startswith("your rule "):
            pairs = dict.fromkeys(zip(event.before, event.after, strict=True))
            yield from (Rewrite(event.name, before, after) for before, after in pairs)


class _Ordinary:
    """Makes graphs from inside a compilation into ones that a user could have built."""

    def __init__(self, inputs: dict[str, Node]) -> None:
        self.arguments = [STANDS_FOR.get(node, node) for node in inputs.values()]
        self._moved = {node: node for node in self.arguments}
        self._namer = Namer([node.attrs.name for node in self.arguments])
        self._seen: set[object] = set()
        self._has_locals: set[Node] = set()  # among their inputs
        self._has_tapes: set[Node] = set()  # among their inputs, for which there is no tensor

    def of(self, root: Node) -> Node:
        moved = self._moved
        for node in topological_order([root], stop=moved):
            if node not in moved:
                moved[node] = new = self._one(node)
                for found in (self._has_locals, self._has_tapes):
                    found.update([] if found.isdisjoint(new.inputs) else [new])
        return moved[root]

    def _one(self, node: Node) -> Node:
        if node in STANDS_FOR:
            return self.of(STANDS_FOR[node])
        new = rebuild(node, self._moved, label=0)
        if node.op in (variable, parameter):
            name = node.attrs.name if node.op is variable else f"in{node.attrs.position}"
            new = new_variable(self._namer.fresh(name), move_sizes(node.type, self._moved))
            self._has_locals.add(new)
            self._has_tapes.update([] if isinstance(new.type, TensorType) else [new])
        elif node.op in _MARKERS:
            new = new.operands[0]
        elif node.op is vjp:
            is_marker = node.attrs.of.op in _MARKERS
            new = new.operands[-1] if is_marker else self.of(as_pullback(node))
        elif node.op.name == "pick":
            (new,) = erase_picks([new])
        elif node.op.name == "tape_sum":
            (new,) = expand_tape_sums([new])
        return unpacked(new)

    def is_new(self, rule: str, *sides: Node) -> bool:
        """False for a step that was taken before. A body is swept again on each new request."""
        if not self._has_locals.isdisjoint(sides):
            own = [x for x in topological_order(sides) if not x.inputs and x in self._has_locals]
            alike = {x: pattern_variable(i, x.type) for i, x in enumerate(own)}
            sides = tuple(substitute(sides, alike))
        count = len(self._seen)
        self._seen.add((rule, *sides))
        return len(self._seen) > count

    def pairs(self, before: Node, after: Node) -> Iterator[tuple[Node, Node]]:
        """The results of the two that are arrays, and that still differ."""
        sides = [self.of(before), self.of(after)]
        if self._has_tapes.isdisjoint(sides):
            for old, new in zip(*[map(unpacked, results_of(x)) for x in sides], strict=True):
                if old is not new and isinstance(old.type, TensorType):
                    yield old, new


_Line = tuple[str, Written]  # a heading, and one formula for what stands under it


class _Page:
    """Steps in one notation, so that a name holds from where it is defined to the end."""

    def __init__(self, arguments: Sequence[Node]) -> None:
        taken = [node.attrs.name for node in arguments]
        self._writer = Writer(taken=taken, shortest=_SHORTEST_NAMED, is_literal=True)

    def values(self, heading: str, tensors: Sequence[Tensor]) -> _Line:
        formulas, definitions = self._writer.write(readable([x._node for x in tensors]))
        return heading, Written([f.listed(formulas)], definitions)

    def lines(self, steps: Sequence[Step], *, numbered: bool) -> list[_Line]:
        return [
            (f"{i}. {step.rule}" if numbered else step.rule, self._change(step))
            for i, step in enumerate(steps)
        ]

    def _change(self, step: Step) -> Written:
        sides = [step.before._node, step.after._node]
        before, after = readable(sides)
        if before is after:
            before, after = readable(sides, keeps_lowering=True)
        if before is after:
            return Written([_UNCHANGED], [])
        changed = set(topological_order([before])) ^ set(topological_order([after]))
        if before.op is pullback:  # of its operands, only the result has anything to show
            changed = {before.operands[len(before.attrs.request.wanted)]}
        formulas, definitions = self._writer.write([before, after], {before, *changed})
        if formulas[0].text == formulas[1].text:
            return Written([_UNCHANGED], definitions)
        return Written([f.filled(r"# \;\to\; #", "#  →  #", *formulas)], definitions)


_UNCHANGED: Formula = f.words("(same formula)")


def _text(lines: Sequence[_Line]) -> str:
    rows = []
    for heading, (formulas, definitions) in lines:
        rows.append(": ".join([heading, *[formula.text for formula in formulas]]))
        rows += [f"    where {name.text} = {formula.text}" for name, formula in definitions]
    return "\n".join(rows)


def _latex(lines: Sequence[_Line]) -> str:
    rows = []
    for heading, (formulas, definitions) in lines:
        rows.append((f.words(heading).latex + r"\quad", "".join(x.latex for x in formulas)))
        rows += [("", rf"\quad {name} {rest}") for name, rest in where_rows(definitions)]
    return rf"$\displaystyle {f.aligned(rows)}$"
