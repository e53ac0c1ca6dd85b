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
import operator
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from gradsmith.rewrite.autodiff.activity import active_loop_parameters
from gradsmith.rewrite.recheck.kinks import kink_hits
from gradsmith.rewrite.recheck.regions import Region, outermost, unmarked_inputs, walk
from gradsmith.rewrite.wide.matrices import clusters, spectrum_item
from gradsmith.symbolic.ir.graph import Body, all_nodes, bodies_of, users_of
from gradsmith.symbolic.ir.leaves import constant_node, fill_value, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ir.types import INT, TapeType, carries_gradient
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import LOOPS, cond, region, scan
from gradsmith.symbolic.ops.indexing import Span, index
from gradsmith.symbolic.ops.recheck_marks import derivative, varied
from gradsmith.symbolic.ops.shape import broadcast, stop_gradient
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Tensor

Counter = Callable[[Body, tuple[bool, ...]], Node | None]
Vanishes = Callable[[Node, Node], bool]  # whether a product or quotient can be 0 by this operand
_GROWING = ("exp", "exp2", "cosh", "sinh")
LASTING = 2**32  # what a hit counts that is singular although it stays when the point moves
_DEEPEST = 12  # ops that a look upstream passes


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
    active, users = _active(order, sources, entries), users_of(order)
    # A recognised function of a matrix stops its vectors, which then matter at higher orders only.
    moving = walk(values, lambda x: () if x.op is stop_gradient and level == 1 else inputs_of(x))
    hits = [*kink_hits(order, active, users, level), *_cluster_hits(active, moving)]
    inner = functools.partial(_on_body, _forward, level=level)
    return _total([*map(_count, hits), *[_in_bodies(x, active, inner) for x in order]])


def _backward(
    slopes: Sequence[Node], entries: Collection[Node], sources: Collection[Node]
) -> Node | None:
    order = walk(slopes, lambda node: () if node in entries else unmarked_inputs(node))
    active = _active(order, sources, entries)
    hits = [found for node in order if (found := _hidden_zeros(node, active)) is not None]
    inner = functools.partial(_on_body, _backward)
    return _total([*map(_count, hits), *[_in_bodies(x, active, inner) for x in order]])


def _in_bodies(node: Node, active: Collection[Node], count: Counter) -> Node | None:
    """The hits inside a branch or loop, from a twin of it that lowering merges with it."""
    if node.op not in (cond, region, *LOOPS):
        return None
    flags, attrs = tuple(x in active for x in node.operands), dict(node.attrs)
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
        if type(length) is int:  # only the pairs of which a vector is used
            used = np.any([_used_vectors(x, users[x], length) for x in vectors], axis=0)
            met = met & (used[1:] | used[:-1])
        yield met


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


def _masks(node: Node) -> Sequence[bool]:
    if node.op is ew.masked_multiply:
        return node.attrs.masks
    return (True, False) if node.op is ew.masked_divide else ()


def _kept(node: Node, vanishes: Vanishes, depth: int = _DEEPEST) -> tuple[Tensor, bool]:
    """Where a marked cotangent is not discarded, and whether it can be 0 there all the same."""
    masks = _masks(node)
    if depth and any(masks):
        pairs = list(zip(node.operands, masks, strict=True))
        found = [_kept(x, vanishes, depth - 1) for x, mask in pairs if mask]
        may_vanish = any(vanishes(node, x) for x, mask in pairs if not mask)
        kept = functools.reduce(operator.and_, [x for x, _ in found])
        return kept, may_vanish or any(flag for _, flag in found)
    if depth and (node.op in (ew.negative, broadcast) or node.op.moves >= Moves.PERMUTATION):
        kept, may_vanish = _kept(node.operands[0], vanishes, depth - 1)
        if may_vanish:
            return kept if node.op is ew.negative else node.op(kept, **dict(node.attrs)), True
    if depth and node.op is ew.accumulate:
        (left, first), (right, second) = (_kept(x, vanishes, depth // 2) for x in node.operands)
        if first or second:
            return left | right, True
    return Tensor(node) != 0, False


def _is_positive(node: Node, depth: int = 4, *, or_zero: bool = False) -> bool:
    """Whether the graph shows that `node` is never 0 or negative, leaving underflow aside."""
    name, fill = node.op.name, fill_value(node)
    if fill is not None:
        return bool(fill.real > 0)
    if name in ("exp", "exp2", "cosh", "sigmoid", "softplus", "sigmoid_grad", "tanh_grad"):
        return node.type.dtype.kind == "f"
    if not depth or (or_zero and name in ("square", "absolute", "sqrt", "norm_root")):
        return bool(depth)
    inner = functools.partial(_is_positive, depth=depth - 1)
    if name == "add":
        x, y = node.operands
        return any(
            inner(a, or_zero=or_zero) and inner(b, or_zero=True) for a, b in [(x, y), (y, x)]
        )
    if name in ("multiply", "divide", "sqrt", "sum", "square") or node.op.moves >= Moves.VIEW:
        return all(inner(x, or_zero=or_zero) for x in node.operands)
    return False


def _pole_of(slope: Node, depth: int = 3) -> Node | None:
    """What is 0 where a slope is infinite, if the graph shows that it can be."""
    name = slope.op.name
    if name in ("reciprocal", "power") or (name == "constant_power" and slope.attrs.exponent < 0):
        return slope.operands[0]
    if depth and name in ("multiply", "masked_multiply"):
        return next(filter(None, (_pole_of(x, depth - 1) for x in slope.operands)), None)
    return slope.operands[1] if name == "divide" else None


def _near(node: Node, depth: int = 6) -> set[Node]:
    """The node, and those a few elementwise ops before it."""
    operands = node.operands if depth and node.op.is_elementwise else ()
    return {node}.union(*[_near(x, depth - 1) for x in operands])


def _is_from_a_branch(cotangent: Node, depth: int = 4) -> bool:
    """Whether it comes out of a branch's pullback, where its zeros cannot be told apart."""
    if cotangent.op is get:
        return cotangent.operands[0].op is cond
    is_passed_on = depth and (_masks(cotangent) or cotangent.op in (ew.accumulate, ew.negative))
    return bool(is_passed_on) and any(_is_from_a_branch(x, depth - 1) for x in cotangent.operands)


def _hidden_zeros(node: Node, active: Collection[Node]) -> Tensor | None:
    masks = _masks(node)
    if sum(masks) != 1:
        return None
    cotangent, other = node.operands if masks[0] else node.operands[::-1]
    if node.op is ew.masked_multiply and other.op.name in _GROWING and other in active:
        kept, may_vanish = _kept(cotangent, lambda _, x: x in active and other in _near(x))
        if not (may_vanish or _is_from_a_branch(cotangent)):
            return None
        has_overflowed = np.isinf(Tensor(other))
        return np.any(kept & has_overflowed if may_vanish else has_overflowed) * LASTING
    pole = other if node.op is ew.masked_divide else _pole_of(other)
    if pole is None or pole not in active or _is_positive(pole):
        return None
    if pole.op.name == "sqrt" and _is_from_a_branch(cotangent):
        return Tensor(pole) == 0
    kept, may_vanish = _kept(
        cotangent, lambda by, x: by.op is ew.masked_multiply and x in active and not _is_positive(x)
    )
    if not may_vanish:
        return None
    if pole.op is broadcast:  # one test serves all the rows of a Jacobian
        return Tensor(pole.operands[0]) == 0
    return kept & (Tensor(pole) == 0)
