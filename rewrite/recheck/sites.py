"""The places where a finite derivative may be wrong, and a node that counts a call's hits on them.

- A *guard* is a test that can single out one point: `==` on a differentiated value, or an
  inequality on one that touches its bound without crossing, as a norm does.
- Kinks *may cancel*. One alone has the mean of its two slopes, which is right whenever the
  derivative exists, so only those count that nest or meet a step, on the same values. From the
  second order on, one that a curved function follows counts too.
- A *hidden zero* is a cotangent that happens to vanish where a slope is infinite. Past a discard,
  it wins as a discarded one does.
- A *cluster* of eigenvalues or singular values makes their vectors' slopes cancel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from gradsmith.rewrite.autodiff.activity import active_loop_parameters
from gradsmith.rewrite.recheck.hidden_zeros import hidden_zeros
from gradsmith.rewrite.recheck.kinks import kink_hits
from gradsmith.rewrite.recheck.regions import Region, outermost, unmarked_inputs, walk
from gradsmith.rewrite.wide.matrices import clusters, spectrum_item
from gradsmith.symbolic.ir.graph import Body, all_nodes, bodies_of, users_of
from gradsmith.symbolic.ir.leaves import constant_node, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import INT, TapeType, TensorType, carries_gradient
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import LOOPS, cond, region, scan
from gradsmith.symbolic.ops.indexing import Span, index
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.ops.shape import stop_gradient
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

Counter = Callable[[Body, tuple[bool, ...]], Node | None]


def hit_count(outputs: Sequence[Node]) -> Node | None:
    """The number of elements on such places, or None if the graph has none.

    It also counts the elements that are not finite, of each derivative that is no output.
    """
    with Scope(isolated=True):
        return _in_graph(outputs, exposed=outputs)


def _total(counts: Sequence[Node | None]) -> Node | None:
    found = [x for x in dict.fromkeys(counts) if x is not None]
    return functools.reduce(ew.add.node, found) if found else None


def _count(hits: Tensor) -> Node:
    return np.sum(hits, dtype=np.int64)._node


def _in_graph(outputs: Sequence[Node], exposed: Collection[Node] = ()) -> Node | None:
    order, regions = outermost(outputs)
    counts = [_in_region(found) for found in dict.fromkeys(regions.values())]
    for node in order:
        if node.op is derivative and node not in exposed:
            counts.append(_count(~np.isfinite(Tensor(node))))
        elif any(
            x.op is derivative for b in bodies_of(node).values() for x in all_nodes(b.outputs)
        ):
            counts.append(_in_bodies(node, (), lambda body, _: _in_graph(body.outputs)))
    return _total(counts)


def _in_region(found: Region) -> Node | None:
    entries, points = set(found.entries), found.points
    forward = _forward(found.values, entries, points, found.level)
    return _total([forward, _backward(found.slopes, entries, points)])


def _active(
    order: Sequence[Node], sources: Collection[Node], entries: Collection[Node]
) -> set[Node]:
    active = set(sources)
    for node in order:
        passes = node.op.differentiable and node.op is not stop_gradient
        is_reached = node.op is varied or (passes and not active.isdisjoint(node.operands))
        if is_reached and node not in entries and carries_gradient(node.type):
            active.add(node)
    return active


def _on_body(
    count: Callable[..., Node | None], body: Body, flags: tuple[bool, ...], **keywords: int
) -> Node | None:
    sources = [x for x, flag in zip(body.parameters, flags, strict=True) if flag]
    return count(body.outputs, (), sources, **keywords)


def _forward(
    values: Sequence[Node], entries: Collection[Node], sources: Collection[Node], level: int
) -> Node | None:
    """The hits in the user's own code, which leaves out the backward passes of inner marks."""

    def inputs_of(node: Node) -> Sequence[Node]:
        return (
            () if node in entries else node.operands[1:] if node.op is derivative else node.inputs
        )

    order = walk(values, inputs_of)
    active = _active(order, sources, entries)
    # A recognised function of a matrix stops its vectors, which then matter at higher orders only.
    moving = walk(values, lambda x: () if x.op is stop_gradient and level == 1 else inputs_of(x))
    hits = [*kink_hits(order, values, active, level), *_cluster_hits(active, moving)]
    inner = functools.partial(_on_body, _forward, level=level)
    return _total([*map(_count, hits), *[_in_bodies(x, active, inner) for x in order]])


def _backward(
    slopes: Sequence[Node],
    entries: Collection[Node],
    sources: Collection[Node],
    in_loop: bool = False,
) -> Node | None:
    order = walk(slopes, lambda node: () if node in entries else unmarked_inputs(node))
    active = _active(order, sources, entries)
    counts = []
    for node in order:
        hits = hidden_zeros(node, active, in_loop)
        inner = functools.partial(_on_body, _backward, in_loop=in_loop or node.op in LOOPS)
        counts += [None if hits is None else _count(hits), _in_bodies(node, active, inner)]
    return _total(counts)


def _in_bodies(node: Node, active: Collection[Node], count: Counter) -> Node | None:
    """The hits inside a branch or loop, from a twin of it that lowering merges with it."""
    if node.op not in (cond, region, *LOOPS):
        return None
    flags = tuple(x in active for x in node.operands)
    attrs: dict[str, object] = dict(node.attrs)
    if node.op in LOOPS:
        flags = active_loop_parameters(node.attrs.body, node.attrs.carries, flags)
    bodies = bodies_of(node)
    counts = {name: count(body, flags) for name, body in bodies.items()}
    if not any(counts.values()):
        return None
    kept = 1 + node.attrs.carries if node.op in LOOPS else 0
    for name, body in bodies.items():
        attrs[name] = body.with_outputs([*body.outputs[:kept], counts[name] or _ZERO])
    attrs["types"] = (*node.item_types[:kept], TapeType(INT) if kept else INT)
    twin = node.op.node(*node.operands, **attrs)
    found = get.node(twin, item=kept)
    return _tape_total(get.node(twin, item=0), found) if kept else found


_ZERO = constant_node(0, np.int64)


def _tape_total(iterations: Node, tape: Node) -> Node:
    i, total, term = (new_variable(name, INT) for name in ("i", "total", "term"))
    body = Body.of([i, total, term], [constant_node(True), ew.add.node(total, term)])
    loop = scan.node(
        iterations, _ZERO, tape, body=body, carries=1, tapes=1, reverse=False, types=(INT, INT)
    )
    return get.node(loop, item=1)


def _cluster_hits(active: Collection[Node], order: Sequence[Node]) -> Iterator[Tensor]:
    users = users_of(order) if any(spectrum_item(node) is not None for node in order) else {}
    for node in order:
        item = spectrum_item(node)
        if item is None or node not in active:
            continue
        values = Tensor(get.node(node, item=item))
        length = values._type.shape[-1]
        vectors = [x for x in users[node] if x.op is get and x.attrs.item != item]
        if not vectors or length in (0, 1):
            continue
        met = clusters(values)
        if node.op.name == "eig":  # as most uses pick out one simple pair, such as a steady state
            if not _is_change_of_basis(vectors[0], order):
                continue
        elif type(length) is int:  # only the pairs of which a vector is used
            used = np.any([_used_vectors(x, users[x], length) for x in vectors], axis=0)
            met = met & (used[1:] | used[:-1])
        yield met


def _is_change_of_basis(vectors: Node, order: Sequence[Node]) -> bool:
    """Whether the vectors, as a matrix, reach a product, an inverse or a solve."""
    matrices = {vectors}
    for node in order:
        if not matrices.isdisjoint(node.operands):
            if node.op.name in ("contract", "inv", "pinv", "solve") or bodies_of(node):
                return True
            if isinstance(node.type, TensorType) and node.type.size == vectors.type.size:
                matrices.add(node)
    return False


def _used_vectors(vectors: Node, readers: Sequence[Node], length: int) -> np.ndarray:
    used = np.full(length, not readers)
    axis = -2 if vectors.attrs.item == 2 else -1  # the rows of `vh`
    for reader in readers:
        entry = reader.attrs.key[axis] if reader.op is index else None
        if isinstance(entry, Span) and all(type(x) is int for x in entry):
            used[entry.start + entry.step * np.arange(entry.length)] = True
        else:
            used[entry if type(entry) is int else ...] = True
    return used
