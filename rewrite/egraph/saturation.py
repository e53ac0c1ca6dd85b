"""Saturation: loading a graph into egglog, applying rules step by step, and reading it back.

An e-node is `(Op<arity> op signature operands...)`. A rule's match is joined with a row of
`Row<n>`, which gives the signatures of its right side. For a pattern of several ops, a probe first
records the signatures that egglog matched in `Need<n>`, and their rows are added between steps.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gradsmith.rewrite.egraph.contents import EGraph, ENode
from gradsmith.rewrite.egraph.firings import LOG_TABLES, FiringLog, RecordedEGraph
from gradsmith.rewrite.egraph.helper import HELPER
from gradsmith.rewrite.egraph.rule_compiler import Template
from gradsmith.rewrite.patterns import Pattern, Term, op_signature, pattern_variable
from gradsmith.rewrite.rule import Identity, Rule
from gradsmith.rewrite.session import Saturation, current_session
from gradsmith.symbolic.errors import GradsmithError, LimitError
from gradsmith.symbolic.ir.graph import topological_order
from gradsmith.symbolic.ir.leaves import constant
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops.elementwise import COMMUTATIVE

# For one op on pattern variables, the rules that must be applied to it, each with its right side.
Expansions = Callable[[Node], Iterable[tuple[Rule, Node]]]

_MOST_STEPS = 16
_SPARE_NODES = 1200  # identities may add this many e-nodes, plus twice the graph's own
_DEEPEST_DECOMPOSITION = 100
_KEYS = itertools.count()


class LeftSide(NamedTuple):
    rule: Identity
    number: int  # among the rule's own patterns
    pattern: Pattern


def left_sides(rules: Iterable[Identity]) -> list[LeftSide]:
    return [LeftSide(rule, *numbered) for rule in rules for numbered in enumerate(rule._patterns)]


def saturate(
    stage: str,
    outputs: Sequence[Node],
    expansions: Expansions = lambda _: (),
    sides: Sequence[LeftSide] = (),
) -> EGraph:
    """The e-graph of `outputs` after every expansion, and the identities within budget."""
    with HELPER.lock:
        engine = _Engine(expansions, sides)
        try:
            return engine.run(stage, outputs)
        finally:
            if HELPER.is_running:
                HELPER.call("drop", engine.key)


class _Engine:
    def __init__(self, expansions: Expansions, sides: Sequence[LeftSide]) -> None:
        self.key = next(_KEYS)
        self.session = current_session()
        self.expansions = expansions
        self.stabilises = any(side.rule.kind == "stability" for side in sides)
        self.signatures: dict[Node, int] = {}
        self.unexamined: list[Node] = []
        self.ops: dict[Op, int] = {}
        self.single: dict[tuple[Op, int], list[LeftSide]] = defaultdict(list)
        self.waiting: list[tuple[LeftSide, set[Op]]] = []  # until all their ops have appeared
        self.probed: list[LeftSide] = []
        self.needs_met: set[tuple[int, ...]] = set()
        self.egglog_rules: dict[object, int] = {}
        self.rule_names: list[str] = []
        self.firings = None if self.session.history is None else FiringLog()
        self.declared: set[str] = set()
        self.declarations = [
            "(sort E) (constructor Id (i64) E)",
            "(ruleset load) (ruleset required) (ruleset optional) (ruleset probe)",
        ]
        self.tables: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for side in sides:
            if side.rule.name in self.session.without:
                continue
            (op, wires), *others = side.pattern.terms
            if not others and len(set(wires)) == len(wires):
                self.single[op, len(wires)].append(side)
            else:
                self.waiting.append((side, {term.op for term in side.pattern.terms}))

    def run(self, stage: str, outputs: Sequence[Node]) -> EGraph:
        nodes = topological_order(outputs)
        loaded = self._load(nodes)
        sizes, reason = [len(nodes)], None
        for step in range(_MOST_STEPS + _DEEPEST_DECOMPOSITION):
            exploring = reason is None
            self._examine_signatures(exploring)
            if exploring:
                self._declare_probes()
            schedule = "(run required 1)" + ("(run optional 1) (run probe 1)" if exploring else "")
            applied, size = self._step(("(run load 1)" if step == 0 else "") + schedule)
            sizes.append(size)
            if exploring and size > _SPARE_NODES + 3 * len(nodes):
                reason = "reached the budget of e-nodes"
            elif exploring and step + 1 == _MOST_STEPS:
                reason = "reached the budget of steps"
            elif exploring and self.probed:
                self._meet_needs()
            if not (applied or self.tables or self.unexamined):
                break
        else:
            raise LimitError("decomposition rules keep leading to one another; break the cycle")
        self.session.saturations.append(Saturation(stage, sizes, reason or "saturated"))
        return self._read(nodes, loaded, outputs)

    def _step(self, schedule: str) -> tuple[int, int]:
        declarations, tables = "\n".join(self.declarations), dict(self.tables)
        self.declarations.clear()
        self.tables.clear()
        matches, size = HELPER.call("run", self.key, declarations, tables, schedule)
        applied = 0
        for name, count in sorted(matches.items()):
            if count and name.startswith("rule"):
                self.session.rules_fired[self.rule_names[int(name[4:])]] += count
                applied += count
        return applied, size

    # ---- names in the egglog program; only numbers of ours ever enter it

    def _signature(self, signature: Node) -> int:
        number = self.signatures.get(signature)
        if number is None:
            number = self.signatures[signature] = len(self.signatures)
            self.ops.setdefault(signature.op, len(self.ops))
            self.unexamined.append(signature)
        return number

    def _relation(self, prefix: str, width: int) -> str:
        name = f"{prefix}{width}"
        if name not in self.declared:
            self.declared.add(name)
            self.declarations.append(f"(relation {name} ({' i64' * width}))")
        return name

    def _term(self, op: Op | str, signature: str, operands: Sequence[str]) -> str:
        name = f"Op{len(operands)}"
        if name not in self.declared:
            self.declared.add(name)
            self.declarations.append(f"(constructor {name} (i64 i64{' E' * len(operands)}) E)")
        number = op if isinstance(op, str) else self.ops[op]
        return f"({name} {number} {signature} {' '.join(operands)})"

    def _load(self, nodes: Sequence[Node]) -> list[int]:
        ids = {node: number for number, node in enumerate(nodes)}
        signatures = [self._signature(op_signature(node, node.label)) for node in nodes]
        for node, signature in zip(nodes, signatures, strict=True):
            row = (ids[node], self.ops[node.op], signature, *[ids[x] for x in node.operands])
            self.tables[self._relation("Load", len(row))].append(row)
        for name, rows in self.tables.items():
            operands = [f"x{i}" for i in range(len(rows[0]) - 3)]
            term = self._term("op", "s", [f"(Id {x})" for x in operands])
            query = f"({name} n op s {' '.join(operands)})"
            self.declarations.append(f"(rule ({query}) ((union (Id n) {term})) :ruleset load)")
        return signatures

    # ---- rules

    def _examine_signatures(self, exploring: bool) -> None:
        """Add the rows of rules on a single op, which need no probe."""
        batch, self.unexamined = self.unexamined, []
        for signature in batch:
            left = op_signature(signature) if signature.label else signature
            wires = tuple(range(-1, -1 - len(left.operands), -1))
            pattern = Pattern((Term(left.op, wires),), 0)
            for rule, right in self.expansions(left):
                if rule.name not in self.session.without:
                    self._add_row(rule, pattern, [signature], right, "required")
            if exploring:
                for side in self.single[left.op, len(wires)]:
                    self._instantiate(side, [signature])

    def _declare_probes(self) -> None:
        ready = [side for side, ops in self.waiting if ops <= self.ops.keys()]
        self.waiting = [(side, ops) for side, ops in self.waiting if not ops <= self.ops.keys()]
        for side in ready:
            count = len(side.pattern.terms)
            signatures = " ".join(f"s{i}" for i in range(count))
            need = f"({self._relation('Need', count + 1)} {len(self.probed)} {signatures})"
            query = self._query(side.pattern)
            self.declarations.append(f"(rule ({query}) ({need}) :ruleset probe)")
            self.probed.append(side)

    def _meet_needs(self) -> None:
        signatures = list(self.signatures)
        found = {row for rows in HELPER.call("read", self.key, ("Need",)).values() for row in rows}
        for row in sorted(found - self.needs_met):
            self._instantiate(self.probed[row[0]], [signatures[number] for number in row[1:]])
        self.needs_met = found

    def _instantiate(self, side: LeftSide, signatures: Sequence[Node]) -> None:
        """Add the row for one match of an identity, if its guards and its function accept it."""
        rule, number, pattern = side
        matched: list[Node] = []
        for (op, wires), signature in zip(pattern.terms, signatures, strict=True):
            operands = tuple(
                matched[wire] if wire >= 0 else pattern_variable(-1 - wire, operand.type)
                for wire, operand in zip(wires, signature.operands, strict=True)
            )
            matched.append(make_node(op, operands, signature.attrs, signature.type))
        left = matched[-1]
        right = self.session.remember((rule, number, left), lambda: rule._right_side(left, number))
        if right is not None and right is not left:
            self._add_row(rule, pattern, signatures, right, "optional")

    def _add_row(
        self, rule: Rule, left: Pattern, matched: Sequence[Node], right: Node, ruleset: str
    ) -> None:
        template = self.session.remember((Template, right), lambda: Template.of(right))
        made = list(template.signatures)
        if made and matched[-1].label and made[-1].operands:  # it is still the user's tensor
            made[-1] = op_signature(made[-1], matched[-1].label)
        signatures = [self._signature(signature) for signature in (*matched, *made)]
        relation = self._relation("Row", len(signatures) + 1)
        key = (rule, left, template.pattern)
        if key not in self.egglog_rules:
            number = self.egglog_rules[key] = len(self.rule_names)
            self.rule_names.append(rule.name)
            columns = [
                *(f"s{i}" for i in range(len(matched))),
                *(f"r{i}" for i in range(len(made))),
            ]
            query = f"{self._query(left)} ({relation} {number} {' '.join(columns)})"
            # A left side that comes down to its own operand would only leave a cycle behind.
            one_way = isinstance(rule, Identity) and (rule._one_way or not made)
            actions = self._actions(left, template.pattern, one_way=one_way)
            if self.firings is not None:
                declaration, action = self.firings.watch(number, rule.name, left, template.pattern)
                self.declarations.append(declaration)
                actions += action
            self.declarations.append(
                f'(rule ({query}) ({actions}) :ruleset {ruleset} :name "rule{number}")'
            )
        self.tables[relation].append((self.egglog_rules[key], *signatures))

    def _terms(self, pattern: Pattern, prefix: str, signature: str) -> list[str]:
        return [
            self._term(op, f"{signature}{i}", [_name(wire, prefix) for wire in wires])
            for i, (op, wires) in enumerate(pattern.terms)
        ]

    def _query(self, pattern: Pattern) -> str:
        return " ".join(f"(= m{i} {term})" for i, term in enumerate(self._terms(pattern, "m", "s")))

    def _actions(self, left: Pattern, right: Pattern, *, one_way: bool) -> str:
        root = f"m{left.root}"
        actions = [f"(let n{i} {term})" for i, term in enumerate(self._terms(right, "n", "r"))]
        actions.append(f"(union {root} {_name(right.root, 'n')})")
        if one_way:
            op, wires = left.terms[-1]
            for order in (wires, wires[::-1]) if op in COMMUTATIVE else (wires,):
                term = self._term(op, f"s{left.root}", [_name(wire, "m") for wire in order])
                actions.append(f"(union {root} {term}) (subsume {term})")
        return " ".join(actions)

    # ---- reading back

    def _read(
        self, nodes: Sequence[Node], loaded: Sequence[int], outputs: Sequence[Node]
    ) -> EGraph:
        tables = HELPER.call("read", self.key, ("Id", "Op", LOG_TABLES))
        logs = {name: tables.pop(name) for name in list(tables) if name.startswith(LOG_TABLES)}
        signatures = list(self.signatures)
        class_of = {nodes[number]: found for number, found, _ in sorted(tables.pop("Id"))}
        rows = sorted(row for table in tables.values() for row in table)
        classes: list[list[ENode]] = [[] for _ in range(1 + max(row[-2] for row in rows))]

        def enode(signature: Node, operands: Iterable[int]) -> ENode:
            sizes = signature.inputs[len(signature.operands) :]
            return ENode(signature, (*operands, *[class_of[definer] for definer in sizes]))

        unstable = set()
        for _, signature, *operands, found, subsumed in sorted(rows, key=lambda row: row[-1]):
            classes[found].append(enode(signatures[signature], operands))
            if subsumed and self.stabilises:
                unstable.add(classes[found][-1])
        written: list[ENode | None] = [None] * len(classes)
        as_loaded = {
            node: enode(signatures[signature], [class_of[x] for x in node.operands])
            for node, signature in zip(nodes, loaded, strict=True)
        }
        for node, first in reversed(as_loaded.items()):
            written[class_of[node]] = None if first in unstable else first
        for members in classes:
            _check_agreement(members)
        roots = [class_of[node] for node in outputs]
        constants = _constant_classes(classes, class_of)
        contents = classes, written, roots, class_of, constants, unstable
        if self.firings is None:
            return EGraph(*contents)
        return RecordedEGraph(
            *contents, loaded=as_loaded, firings=self.firings.read(logs, signatures)
        )


def _name(wire: int, prefix: str) -> str:
    return f"{prefix}{wire}" if wire >= 0 else f"x{-1 - wire}"


def _constant_classes(classes: Sequence[Sequence[ENode]], class_of: dict[Node, int]) -> set[int]:
    found = {number for node, number in class_of.items() if node.is_constant}
    for number, members in enumerate(classes):
        if any(member.signature.is_constant for member in members):
            found.add(number)
    for number, members in enumerate(classes):  # one pass finds nearly all, and it is only a price
        if any(
            m.signature.op.foldable and m.children and found.issuperset(m.children) for m in members
        ):
            found.add(number)
    return found


def _check_agreement(members: Sequence[ENode]) -> None:
    """One false identity poisons a whole e-graph, so its first visible sign is fatal."""
    if len(members) > 1:
        signatures = [member.signature for member in members]
        constants = {s.attrs.value for s in signatures if s.op is constant}
        if len({s.type for s in signatures}) > 1 or len(constants) > 1:
            raise GradsmithError(
                f"the rules made different values equal ({', '.join(map(repr, signatures[:4]))}); "
                "check your own rules with gs.verify"
            )
