"""Adding cotangents where they are needed, so that a few elements never cost a whole array."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from gradsmith.rewrite.folding import drop_zeros, is_known_zero
from gradsmith.rewrite.loops.parts import (
    Branches,
    Input,
    Loop,
    depending_on,
    is_errstate,
    replace_nodes,
)
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.graph import map_bodies, topological_order, transform, users_of
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get, pack, unpacked
from gradsmith.symbolic.ir.types import INT
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.control import LOOPS, cond
from gradsmith.symbolic.ops.elementwise import accumulate
from gradsmith.symbolic.ops.indexing import add_at, index
from gradsmith.symbolic.ops.shape import reshape, transpose

_SMALL_PART = 16  # a part this many times smaller than its array may be computed more than once
_MOST_SHARED_PARTS = 8


def _is_small(parts: Sequence[Node], whole: Node) -> bool:
    size = sum(assumed_size(part.type.shape) for part in parts)
    return _SMALL_PART * size <= assumed_size(whole.type.shape)


def _is_scatter(node: Node) -> bool:
    return node.op is add_at and is_known_zero(node.operands[0])


class Sums:
    """The sums of one graph, each flattened through partial sums that are private or sparse."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.order = topological_order(outputs)
        self.users = users_of(self.order)
        for output in outputs:
            self.users[output].append(output)
        self._scattered: dict[Node, list[Node]] = {}
        for node in self.order:
            if _is_scatter(node):
                parts = [node.operands[1]]
            elif node.op in (accumulate, reshape, transpose) and all(
                map(self.is_sparse, node.operands)
            ):
                parts = [part for term in node.operands for part in self._scattered[term]]
            else:
                continue
            if len(parts) <= _MOST_SHARED_PARTS and _is_small(parts, node):
                self._scattered[node] = parts

    def is_sparse(self, node: Node) -> bool:
        """Whether it is zero but for a few elements, which each sum that reads it can add."""
        return node in self._scattered

    def is_private(self, node: Node) -> bool:
        return len(self.users[node]) == 1

    def _is_partial(self, node: Node) -> bool:
        user = self.users[node][0]
        return self.is_private(node) and user is not node and user.op is accumulate

    def roots(self) -> list[Node]:
        return [
            x for x in self.order if x.op is accumulate and x.type.ndim and not self._is_partial(x)
        ]

    def terms(self, root: Node) -> list[Node]:
        terms, stack = [], [root]
        while stack:
            node = stack.pop()
            if node.op is accumulate and (
                node is root or self.is_private(node) or self.is_sparse(node)
            ):
                stack += reversed(node.operands)
            else:
                terms.append(node)
        return terms


def sum_of(terms: Sequence[Node]) -> Node:
    return functools.reduce(lambda a, b: drop_zeros(accumulate.node(a, b)), terms)


def _added_into(total: Node, term: Node) -> Node:
    """`total + term`, where the term is made of scatters, their sums and their views."""
    if term.op is add_at:
        return term.with_operands([total, *term.operands[1:]])
    if term.op is accumulate:
        return functools.reduce(_added_into, term.operands, total)
    (inner,) = term.operands
    if term.op is reshape:
        view = reshape.node(total, shape=inner.type.shape)
    else:
        view = transpose.node(total, axes=tuple(map(term.attrs.axes.index, range(term.type.ndim))))
    return term.with_operands([_added_into(view, inner)])


def _scattered(sums: Sums, root: Node) -> Node:
    """The sum with its dense terms first, and the others added into that in place."""
    dense: list[Node] = []
    scatters: list[Node] = []
    for term in sums.terms(root):
        is_scatter = sums.is_sparse(term) or (_is_scatter(term) and sums.is_private(term))
        (scatters if is_scatter else dense).append(term)
    if not scatters:
        return root
    total = sum_of(dense) if dense else scatters.pop(0)
    return functools.reduce(_added_into, scatters, total)


def only_adds_to(node: Node, item: int) -> bool:
    """Whether a loop does nothing with one of its carries but add to it."""
    if not 0 < item <= node.attrs.carries:
        return False
    body = node.attrs.body
    sums, before, after = Sums(body.outputs), body.parameters[item], body.outputs[item]
    return sums.is_private(after) and before in sums.terms(after) and sums.is_private(before)


def _starting_from(base: Node, node: Node, item: int) -> Node:
    """A branch or loop whose result `item` has `base` added to it inside."""
    if node.op in LOOPS:
        loop = Loop.of(node)
        carry = loop.carries[item - 1]
        loop.carries[item - 1] = carry._replace(outer=sum_of([base, carry.outer]))
        return loop.standing_for(node)
    parts = Branches.of(node)
    inner = new_variable("sum", next(iter(parts.outputs.values()))[item].type)
    parts.inputs.append(Input(base, inner))
    for outputs in parts.outputs.values():
        outputs[item] = sum_of([inner, outputs[item]])
    return pack.node(*parts.results())


def _next_to_sink(sums: Sums) -> Mapping[Node, Node]:
    """One sum moved into the branch or loop that gives one of its terms."""
    position = {node: number for number, node in enumerate(sums.order)}
    for root in sums.roots():
        terms = sums.terms(root)
        results = [x for x in terms if x.op is get and sums.is_private(x)]
        for term in sorted(results, key=lambda x: -position[x.operands[0]]):
            source, item = term.operands[0], term.attrs.item
            runs_once = source.op is cond or is_errstate(source)
            if runs_once or (source.op in LOOPS and only_adds_to(source, item)):
                later = depending_on(sums.order[position[source] :], [source])
                if is_errstate(source):  # inside the block a sparse term would be a whole array
                    later |= set(filter(sums.is_sparse, terms))
                if earlier := [x for x in terms if x not in later]:
                    rest = sum_of([x for x in terms if x in later])
                    return {root: rest, source: _starting_from(sum_of(earlier), source, item)}
    return {}


def _read_from_terms(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with `a[i] + b[i]` for `(a + b)[i]`, where nothing needs the whole sum."""
    sums, changes = Sums(outputs), {}
    for root in sums.roots():
        reads, terms = sums.users[root], sums.terms(root)
        is_indexed = all(read.op is index for read in reads)
        if is_indexed and _is_small(reads, root) and all(x.type == root.type for x in terms):
            for read in reads:
                changes[read] = sum_of([read.with_operands([x, *read.operands[1:]]) for x in terms])
    return _read_from_terms(replace_nodes(outputs, changes)) if changes else list(outputs)


def _opened(node: Node) -> Node:
    """What an `np.errstate` block gives, if it only scatters. Its sums can then see the parts."""
    if is_errstate(node):
        inside = [x for x in topological_order(node.attrs.body.outputs) if x.operands]
        if all(_is_scatter(x) or x.op is accumulate or x.type == INT for x in inside):
            return pack.node(*node.attrs.body.inline(node.operands))
    return unpacked(node)


def _inside_loops(outputs: Sequence[Node]) -> list[Node]:
    if any(map(is_errstate, topological_order(outputs))):
        outputs = transform(outputs, _opened)
    outputs = _read_from_terms(outputs)
    while changes := _next_to_sink(Sums(outputs)):
        outputs = replace_nodes(outputs, changes)
    return in_bodies(_scatter_all(outputs), _inside_loops)


def _scatter_all(outputs: Sequence[Node]) -> list[Node]:
    sums = Sums(outputs)
    return replace_nodes(outputs, {root: _scattered(sums, root) for root in sums.roots()})


def add_in_place(outputs: Sequence[Node]) -> list[Node]:
    """`outputs` with the cotangents of slices and elements added straight into their sums."""

    def enter(node: Node) -> Node:
        run = _inside_loops if node.op in LOOPS else add_in_place
        return map_bodies(node, lambda body: body.with_outputs(run(body.outputs)))

    return transform(_scatter_all(outputs), enter)
