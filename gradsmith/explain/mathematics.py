"""Graphs as mathematics to read, with shared terms named. `to_sympy` is for computing."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradsmith.explain import formulas as f
from gradsmith.explain.formulas import Formula
from gradsmith.explain.notation import Notation
from gradsmith.symbolic.ir.graph import Graph, topological_order, transform
from gradsmith.symbolic.ir.leaves import parameter, variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.control import cond
from gradsmith.symbolic.ops.library_kernels import anchored
from gradsmith.symbolic.sympy_bridge.plain_forms import band_of, plain_forms
from gradsmith.symbolic.sympy_bridge.tidying import tidy
from gradsmith.symbolic.tracer.tensor import Tensor

_MOST_NODES = 300  # in one display
_LONGEST = 70  # characters; a longer term gets a name, though it be used once
_LETTERS = ("abcst", "zuvrpq", "ZUVMPQ")  # for scalars, for vectors, and for the rest
# These add next to nothing to their operand, which is the thing to name.
_SLIGHT = (ops.transpose, ops.broadcast, ops.reshape, ops.cast, ew.negative, get)


class Written(NamedTuple):
    formulas: list[Formula]
    definitions: list[tuple[Formula, Formula]]  # of the names that are new, earliest first


def _as_choice(node: Node) -> Node:
    """A branch as a `where` of its arms, and a library's value as its formula."""
    if node.op is anchored:
        return node.operands[1]
    if not (node.op is get and node.operands[0].op is cond and isinstance(node.type, TensorType)):
        return node
    branch, shape = node.operands[0], node.type.shape
    arms = [arm.inline(branch.operands) for arm in (branch.attrs.if_true, branch.attrs.if_false)]
    a, b = readable([arm[node.attrs.item] for arm in arms])
    taken = ops.spread(Tensor(branch.operands[0]), range(len(shape)), shape)._node
    return ew.where.node(taken, a, b) if a.type == b.type == node.type else node


def readable(nodes: Sequence[Node], *, keeps_lowering: bool = False) -> list[Node]:
    """Equal graphs of the ops that have a notation."""
    return transform(plain_forms(nodes, keeps_lowering=keeps_lowering), _as_choice)


class Writer:
    """Writes graphs, and remembers the names that it gave to their terms.

    A shared term gets a name if it is longer than `shortest` characters, and the operands of an op
    are written as they are if `is_literal`.
    """

    def __init__(
        self,
        names: Mapping[Node, Formula] | None = None,
        taken: Iterable[str] = (),
        *,
        shortest: float = 0,
        is_literal: bool = False,
    ) -> None:
        self.names = dict(names or {})
        self._taken = {*taken, *[name.text for name in self.names.values()]}
        self._shortest = shortest
        self._is_literal = is_literal

    def _new_name(self, node: Node) -> Formula:
        letters = _LETTERS[min(len(getattr(node.type, "shape", "any")), 2)]
        numbered = (f"{letters[0]}{i}" for i in itertools.count(1))
        name = next(x for x in itertools.chain(letters, numbered) if x not in self._taken)
        self._taken.add(name)
        return f.symbol(name)

    def write(self, roots: Sequence[Node], opened: Collection[Node] = ()) -> Written:
        """The formulas of `readable` graphs. The `opened` nodes are written out, names or not."""
        closed = {node for node in self.names if node not in opened}
        order = topological_order(roots, stop=closed)
        if len(order) > _MOST_NODES:
            counts = [sum(Graph([root]).op_counts().values()) for root in roots]
            return Written([f.words(f"an expression of {count} ops") for count in counts], [])
        self._taken |= {node.attrs.name for node in order if node.op is variable}
        self._taken |= {str(size) for node in order for size in getattr(node.type, "shape", ())}
        uses = Counter(roots)
        for node in reversed(order):
            if uses[node] and node not in closed and not band_of(node):
                for operand in node.operands:
                    uses[operand] += uses[node] if node.op in _SLIGHT else 1
        written: dict[Node, Formula] = {}
        named = set(closed)
        notation = Notation(written, named, is_literal=self._is_literal)
        definitions = []
        for node in order:
            if node in closed:
                written[node] = self.names[node]
            elif node.op is variable:
                written[node] = f.symbol(node.attrs.name)
            elif node.op is parameter:
                written[node] = f.symbol(f"in{node.attrs.position}")
            else:
                written[node] = formula = notation.of(node)
                if self._deserves_name(node, formula, uses[node], is_root=node in roots):
                    if node not in self.names:
                        self.names[node] = self._new_name(node)
                        definitions.append((self.names[node], formula))
                    written[node] = self.names[node]
                    named.add(node)
        formulas = [written[root] for root in roots]
        return Written(formulas, definitions)

    def _deserves_name(self, node: Node, formula: Formula, uses: int, *, is_root: bool) -> bool:
        if not uses or not node.operands or node.op in _SLIGHT or band_of(node):
            return False
        if node.op.name in ("slogdet", "pack"):
            return False
        if len(formula.text) > _LONGEST and not is_root:
            return True
        is_scale = node.op in (ew.multiply, ew.divide) and len(formula.text) < 6
        is_element = node.op.name == "index" and len(formula.text) < 9
        return uses > 1 and len(formula.text) > self._shortest and not (is_scale or is_element)


def where_rows(definitions: Sequence[tuple[Formula, Formula]]) -> list[tuple[str, str]]:
    return [
        ((r"\text{where}\quad " if not i else "") + name.latex, f"= {formula.latex}")
        for i, (name, formula) in enumerate(definitions)
    ]


def tidy_formulas(nodes: Sequence[Node]) -> Written:
    """As a person would write them."""
    if len(topological_order(nodes)) > 4 * _MOST_NODES:
        return Writer().write(nodes)  # which only counts them
    return Writer().write(tidy(readable(nodes)))


def tensors_latex(nodes: Sequence[Node | None], *, is_list: bool) -> str:
    """One tensor, or each of a list on its own line, with its type."""
    formulas, definitions = tidy_formulas([node for node in nodes if node])
    remaining = iter(formulas)
    lines = [
        rf"{next(remaining).latex} \quad : \quad {f.words(node.type).latex}"
        if node
        else f.words(None).latex
        for node in nodes
    ]
    if not (is_list or definitions):
        return rf"$\displaystyle {lines[0]}$"
    rows = [(rf"[{i}]\quad" if is_list else "", line) for i, line in enumerate(lines)]
    rows = [("{}" + label, line) for label, line in rows]  # a bracket after \\ would be its option
    return rf"$\displaystyle {f.aligned(rows + where_rows(definitions))}$"
