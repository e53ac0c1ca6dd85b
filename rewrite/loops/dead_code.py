"""Dead-code elimination: dropping the results, carries, tapes and operands that nothing needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.loops.parts import Branches, Input, Loop, absent
from gradsmith.rewrite.session import current_session, in_bodies
from gradsmith.symbolic.ir.graph import Body, bodies_of, rebuild, topological_order
from gradsmith.symbolic.ir.leaves import constant, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.tuples import get, pack
from gradsmith.symbolic.ir.types import Type
from gradsmith.symbolic.ops.control import LOOPS, cond, region

_PRUNED = (cond, region, *LOOPS)  # a custom VJP's backward reads all its operands and results


def demand(outputs: Sequence[Node]) -> dict[Node, set[int]]:
    """The nodes that are needed, each with those of its results that are."""
    needed: dict[Node, set[int]] = {node: set() for node in outputs}
    for node in reversed(topological_order(outputs)):
        if node in needed:
            if node.op is get:
                needed.setdefault(node.operands[0], set()).add(node.attrs.item)
            for source in needed_inputs(node, needed[node]):
                needed.setdefault(source, set())
    return needed


def needed_inputs(node: Node, results: set[int]) -> Sequence[Node]:
    if node.op not in _PRUNED:
        return node.inputs
    operands = [node.operands[i] for i in sorted(_needed_operands(node, results))]
    return [*operands, *node.inputs[len(node.operands) :]]


def _parameters_read(body: Body, outputs: Collection[int]) -> set[int]:
    def compute() -> set[int]:
        needed = demand([body.outputs[i] for i in sorted(outputs)])
        return {i for i, parameter in enumerate(body.parameters) if parameter in needed}

    return current_session().remember((_parameters_read, body, frozenset(outputs)), compute)


def _needed_operands(node: Node, results: set[int]) -> set[int]:
    if node.op not in LOOPS:
        found = [_parameters_read(body, results) for body in bodies_of(node).values()]
        return set().union(*found, [0] if node.op is cond else [])
    carries = set(range(1 + node.attrs.carries))
    results = results | {0}
    while not (read := _parameters_read(node.attrs.body, results)) & carries <= results:
        results |= read & carries
    return read | (results & carries)


def _distinct(inputs: Sequence[Input], replacing: dict[Node, Node], *, inline: bool) -> list[Input]:
    """Each operand once. With `inline`, constants are left for the body to hold itself."""
    kept: dict[tuple[Node, Type], Input] = {}
    for pair in inputs:
        outer, inner = pair
        if inline and outer.op in (constant, known_zeros) and outer.is_constant:
            replacing[inner] = outer
        # A body may know one operand under two run-time lengths, which must stay apart.
        elif (first := kept.setdefault((outer, inner.type), pair)) is not pair:
            replacing[inner] = first.inner
    return list(kept.values())


def _pruned_loop(old: Node, operands: dict[int, Node], results: set[int]) -> Node:
    loop = Loop.of(old)
    outer = {old.attrs.body.parameters[i]: node for i, node in operands.items()}
    count = 1 + len(loop.carries)
    recorded = {i: old.attrs.body.outputs[i] for i in sorted(results) if i >= count}
    carries = {
        i: c._replace(outer=outer[c.inner])
        for i, c in enumerate(loop.carries, 1)
        if c.inner in outer
    }
    unchanged = {i: carry for i, carry in carries.items() if carry.next is carry.inner}
    steady = [x.inner for x in loop.invariants] + [x.inner for x in unchanged.values()]
    replacing: dict[Node, Node] = {}
    loop.control = loop.control._replace(outer=operands[0])
    loop.carries = [carry for i, carry in carries.items() if i not in unchanged]
    tapes = [Input(outer[x.inner], x.inner) for x in loop.tapes if x.inner in outer]
    loop.tapes = _distinct(tapes, replacing, inline=False)
    invariants = [Input(outer[inner], inner) for inner in steady if inner in outer]
    loop.invariants = _distinct(invariants, replacing, inline=True)
    loop.records = {value: old.item_types[i] for i, value in recorded.items()}
    node = loop.node(replacing)
    inherit(node, old)
    kept = [0, *[i for i in carries if i not in unchanged]]
    items = {i: position for position, i in enumerate(kept)}
    items |= {i: len(kept) + list(loop.records).index(value) for i, value in recorded.items()}
    found = {i: get.node(node, item=item) for i, item in items.items()}
    found |= {i: carry.outer for i, carry in unchanged.items()}
    return pack.node(*[found.get(i) or absent(kind) for i, kind in enumerate(old.item_types)])


def _pruned_branches(old: Node, operands: dict[int, Node], results: set[int]) -> Node:
    parts = Branches.of(old)
    inputs = [Input(operands[i], parts.inputs[i].inner) for i in sorted(operands)]
    outer = {inner: node for node, inner in inputs}
    choices = {i: tuple(nodes[i] for nodes in parts.outputs.values()) for i in sorted(results)}
    found = {i: outer[c[0]] for i, c in choices.items() if len(set(c)) == 1 and c[0] in outer}
    kept = {choice: i for i, choice in choices.items() if i not in found}
    replacing: dict[Node, Node] = {}
    first = int(old.op is cond)
    parts.inputs = inputs[:first] + _distinct(inputs[first:], replacing, inline=True)
    parts.outputs = {
        name: [nodes[i] for i in kept.values()] for name, nodes in parts.outputs.items()
    }
    parts.types = [parts.types[i] for i in kept.values()]
    computed = dict(zip(kept, parts.results(replacing), strict=True))
    found |= {i: computed[choice] for i, choice in choices.items() if i not in found}
    return pack.node(*[found.get(i) or absent(kind) for i, kind in enumerate(old.item_types)])


def _prune_once(outputs: Sequence[Node]) -> list[Node]:
    needed = demand(outputs)
    moved: dict[Node, Node] = {}
    for node in topological_order(outputs):
        if node not in needed:
            moved[node] = node  # only its type is still looked at
            continue
        rebuilt = rebuild(node, moved)
        if node.op in _PRUNED:
            operands = {i: rebuilt.operands[i] for i in _needed_operands(node, needed[node])}
            pruned = _pruned_loop if node.op in LOOPS else _pruned_branches
            rebuilt = pruned(rebuilt, operands, needed[node])
        moved[node] = fold(rebuilt)
        inherit(moved[node], node)
    return in_bodies([moved[node] for node in outputs], _prune_once)


def prune(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, whose branches and loops take and give only what is needed."""
    outputs = list(outputs)
    while (pruned := _prune_once(outputs)) != outputs:
        outputs = pruned
    return outputs
