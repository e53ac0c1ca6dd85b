"""Moving updates out of branches, so that a loop with an `if` shows which elements it touches.

`if c: y[i] = a` becomes `y[i] = a if c else y[i]`, and `if c: total += a` becomes
`total += a if c else -0.0`. What may raise or warn, such as `a`, stays in its branch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from gradsmith.rewrite.loops.parts import depending_on
from gradsmith.rewrite.passes.indices import indices_of
from gradsmith.symbolic.ir.graph import Body, substitute, topological_order, transform
from gradsmith.symbolic.ir.leaves import filled_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import pack, results_of, unpacked
from gradsmith.symbolic.ir.types import BOOL
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import cond
from gradsmith.symbolic.ops.indexing import assign_out_, index
from gradsmith.symbolic.ops.shape import broadcast


class _Branch:
    """One `cond`, with its arms written on the nodes outside it."""

    def __init__(self, node: Node, carried: set[Node], cannot_fail: Callable[[Node], bool]) -> None:
        self.predicate, self.outside = node.operands[0], set(node.operands)
        self.carried, self.cannot_fail = carried, cannot_fail
        self.choices: dict[tuple[Node, Node], Node] = {}  # a stand-in for each new result

    def _is_update(self, node: Node) -> bool:
        if node in self.outside:
            return False
        if node.op is assign_out_:
            return self.cannot_fail(node)
        return node.op in (ew.add, ew.subtract) and node.type.dtype.kind == "f"

    def _before_updates(self, node: Node) -> Node:
        while self._is_update(node):
            node = node.operands[0]
        return node

    def _choice(self, if_true: Node, if_false: Node) -> Node:
        return self.choices.setdefault((if_true, if_false), new_variable("choice", if_true.type))

    def _in_one_arm(self, update: Node, before: Node, *, arm: bool) -> Node:
        _, value, *indices = update.operands
        order = 1 if arm else -1
        if update.op is not assign_out_:
            neutral = filled_node(-0.0 if update.op is ew.add else 0.0, *value.tensor_type)
            return update.with_operands([before, self._choice(*[value, neutral][::order])])
        new = self._choice(*[value, filled_node(0, *value.tensor_type)][::order])
        old = index.node(before, *indices, key=update.attrs.key)
        shape, taken = value.type.shape, self.predicate
        if shape:
            taken = broadcast.node(taken, axes=tuple(range(len(shape))), shape=shape)
        return update.with_operands([before, ew.where.node(taken, *[new, old][::order]), *indices])

    def merged(self, if_true: Node, if_false: Node) -> Node:
        """One result of the branch."""
        result = self._before_updates(if_true)
        if result not in self.carried or result is not self._before_updates(if_false):
            return self._choice(if_true, if_false)
        steps: list[tuple[Node | None, Node | None]] = []
        while self._is_update(if_true) or self._is_update(if_false):
            one, other = (x if self._is_update(x) else None for x in (if_true, if_false))
            if one and other and not _are_alike(one, other):
                other = None
            steps.append((one, other))
            if_true = if_true.operands[0] if one else if_true
            if_false = if_false.operands[0] if other else if_false
        for one, other in reversed(steps):
            if one and other:
                value = self._choice(one.operands[1], other.operands[1])
                result = one.with_operands([result, value, *one.operands[2:]])
            else:
                result = self._in_one_arm(one or other, result, arm=bool(one))  # type: ignore[arg-type]
        return result

    def chosen(self) -> dict[Node, Node]:
        """What the stand-ins are: the results of a branch that reads as little as it can."""
        if not self.choices:
            return {}
        if_true, if_false = zip(*self.choices, strict=True)
        given = set(self.outside)
        for node in topological_order([*if_true, *if_false], stop=given):
            if node.op is index and node.operands[0] in given and self.cannot_fail(node):
                given.add(node)
        read = topological_order([*if_true, *if_false], stop=given)
        inputs = [x for x in read if x in given and not x.is_constant]
        parameters = [new_variable("predicate", BOOL), *inputs]
        node = cond.node(
            self.predicate,
            *inputs,
            if_true=Body.of(parameters, if_true),
            if_false=Body.of(parameters, if_false),
            types=tuple(x.type for x in if_true),
        )
        return dict(zip(self.choices.values(), results_of(node), strict=True))


def _are_alike(one: Node, other: Node) -> bool:
    same_place = one.op is not assign_out_ or indices_of(one) == indices_of(other)
    return one.op is other.op and one.attrs == other.attrs and same_place


def updates_after_branches(
    outputs: Sequence[Node],
    carries: Collection[Node],
    cannot_fail: Callable[[Node], bool],
    given: Collection[Node] = (),
) -> list[Node]:
    """`outputs` with the carries updated after each branch. The `given` nodes stay as they are.

    `cannot_fail` says of a read or write whether it may be made although its branch is not taken.
    """
    carried = depending_on(topological_order(given), carries)

    def visit(node: Node) -> Node:
        node = unpacked(node)
        if not carried.isdisjoint(node.operands):
            carried.add(node)
        if node.op is not cond:
            return node
        inside = carried.intersection(node.operands)
        arms = [
            updates_after_branches(body.inline(node.operands), inside, cannot_fail, node.operands)
            for body in (node.attrs.if_true, node.attrs.if_false)
        ]
        branch = _Branch(node, inside, cannot_fail)
        results = list(map(branch.merged, *arms))
        unchanged = {x: x for x in node.operands}
        return pack.node(*substitute(results, unchanged | branch.chosen()))

    return transform(outputs, visit, {x: x for x in given})
