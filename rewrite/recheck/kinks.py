"""Judging from a graph which of its ties can give a wrong slope. `sites.py` defines the kinds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from gradsmith.rewrite.recheck.regions import walk
from gradsmith.rewrite.wide.suspects import COMPARISONS, is_step, tie_test
from gradsmith.symbolic.ir.graph import bodies_of, users_of, with_nested
from gradsmith.symbolic.ir.leaves import fill_value, parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ops.elementwise import divide
from gradsmith.symbolic.ops.ufuncs import reciprocal
from gradsmith.symbolic.tracer.tensor import Tensor

_EVEN = ("absolute", "square", "hypot", "norm_root", "sqrt", "cos", "cosh", "sin", "log_cosh")
_ONE_SIDED = ("relu", "leaky_relu", "elu")  # their slope at the kink is that of one side
_SIGNS = ("sign", "copysign", "heaviside")
_NORMS = ("norm_root", "hypot", "sqrt")
_MOST_ROOTS = 8


def kink_hits(
    order: Sequence[Node], outputs: Collection[Node], active: Collection[Node], level: int
) -> Iterator[Tensor]:
    """Masks of the elements that are on a guard, or on kinks that may cancel."""
    kinks = [x for x in order if tie_test(x) and any(y in active for y in x.operands)]
    kinks = [x for x in kinks if x.op.name != "arctan2" and not any(map(_is_infinite, x.operands))]
    yield from _patched_quotients(order, active)
    if not kinks:
        return
    touching, curved = _touching(order, active), _curved(order, outputs, active)
    roots, above = _roots(order, active, set(kinks))
    signs = [x for x in kinks if x.op.name in _SIGNS]
    # A kink inside a branch or loop can cancel one outside it.
    holders = [x for x in order if any(map(tie_test, with_nested(x))) and bodies_of(x)]
    passed_in = {root for x in holders for y in x.operands for root in roots[y]}
    is_body = any(x.op is parameter for x in order)
    families: dict[object, list[Node]] = {}
    for kink in kinks:
        name = kink.op.name
        if name in ("equal", "not_equal", "cast"):
            counts = not _asks_if_real(kink)
        elif name in COMPARISONS:
            counts = _may_touch(kink, touching) or (level > 1 and kink in curved)
        elif name in _SIGNS:  # unless its own family has it, an even function may lie anywhere
            counts = not any(roots[x] == roots[kink] for x in kinks if x not in signs)
            counts = counts and (is_body or bool(touching))
        elif name in _NORMS:
            counts = level > 1 and kink in curved
        else:
            counts = level > 1 and kink in curved and not is_step(kink)
        is_step_or_scalar = is_step(kink) or not (kink.type.shape or name == "sqrt")
        if counts or (is_step_or_scalar and not passed_in.isdisjoint(roots[kink])):
            yield _ties(kink)
        elif name != "sqrt":  # whose infinite slope shows, or is discarded
            families.setdefault((roots[kink], kink.type.shape), []).append(kink)
    for family in families.values():
        is_lopsided = any(is_step(x) or x.op.name in _ONE_SIDED for x in family)
        is_nested = any(not above[x].isdisjoint(family) and not _is_clip(x) for x in family)
        if len(family) > 1 and (is_lopsided or is_nested):
            ties = list(map(_ties, family))
            if len(ties) == 2:
                yield ties[0] & ties[1]
            else:
                yield functools.reduce(operator.add, [x.astype(np.int32) for x in ties]) > 1


def _patched_quotients(order: Sequence[Node], active: Collection[Node]) -> Iterator[Tensor]:
    """Where a test for NaN guards a division by 0. A NaN in the data is no such place."""
    tests = [x for x in order if x.op.name in ("isnan", "isfinite") and x.operands[0] in active]
    for node in walk(tests, lambda x: x.operands if _is_pointwise(x) else ()):
        if node.op in (divide, reciprocal) and node.operands[-1] in active:
            yield Tensor(node.operands[-1]) == 0


def _ties(kink: Node) -> Tensor:
    test = tie_test(kink)
    assert test is not None
    return test(*map(Tensor, kink.operands))


def _may_touch(test: Node, touching: Collection[Node]) -> bool:
    """An absolute value turns back at 0 only, so it crosses any other bound."""
    has_other_bound = any(fill_value(x) for x in test.operands)
    parts = [
        x.operands[0] if has_other_bound and x.op.name == "absolute" else x for x in test.operands
    ]
    return any(x in touching for x in parts)


def _asks_if_real(test: Node) -> bool:
    """A real matrix's real eigenvalues stay real, so such a test would tie on every call."""
    parts = [x.operands[0] if x.op.name == "absolute" else x for x in test.operands]
    return any(x.op.name == "imag" for x in parts)


def _is_infinite(node: Node) -> bool:
    fill = fill_value(node)
    return fill is not None and not np.isfinite(fill)


def _is_clip(kink: Node) -> bool:
    """Whether it bounds a maximum or minimum from the other side, by another constant."""
    inner = next((x for x in kink.operands if x.op.name in ("maximum", "minimum")), None)
    if inner is None or kink.op.name not in ("maximum", "minimum"):
        return False
    bounds = [
        fill for x in (*kink.operands, *inner.operands) if (fill := fill_value(x)) is not None
    ]
    return len(set(bounds)) == 2


def _is_pointwise(node: Node) -> bool:
    return node.op.is_elementwise or node.op.moves >= Moves.IDENTITY


def _touching(order: Sequence[Node], active: Collection[Node]) -> set[Node]:
    """The values that may reach a bound and turn back. A product with weights mixes that away."""
    found: set[Node] = set()
    for node in order:
        if node not in active:
            continue
        name, moving = node.op.name, [x for x in node.operands if x in active]
        is_product = name in ("multiply", "contract") and len(moving) == 2
        is_even = name in _EVEN or "power" in name or "square" in name
        if is_product:
            (x, y) = moving
            is_even = x is y or x in y.operands or y in x.operands
        if is_even or (name != "contract" and not found.isdisjoint(moving)):
            found.add(node)
    return found


def _curved(
    order: Sequence[Node], outputs: Collection[Node], active: Collection[Node]
) -> set[Node]:
    """The values that go into a curved function of differentiated ones, element by element."""
    found: set[Node] = set()
    users, is_body = users_of(order), any(x.op is parameter for x in order)
    for node in reversed(order):
        # What goes into or out of a branch or loop may meet anything.
        if any(map(bodies_of, users[node])) or (is_body and node in outputs):
            found.add(node)
        for user in users[node]:
            if not (user.op.is_elementwise or user.op.moves >= Moves.COPY):
                continue
            moving = {i for i, x in enumerate(user.operands) if x in active}
            positions = range(len(user.operands))
            is_linear = any(moving <= set(positions[part]) for part in user.op.linear_in)
            is_piecewise_linear = tie_test(user) is not None and user.op.name not in _NORMS
            if user in found or (moving and not (is_linear or is_piecewise_linear)):
                found.add(node)
    return found


def _roots(
    order: Sequence[Node], active: Collection[Node], kinks: Collection[Node]
) -> tuple[dict[Node, frozenset[Node]], dict[Node, frozenset[Node]]]:
    """For each node, the differentiated arrays that it is a pointwise function of.

    And the nearest kinks on the way from those.
    """
    roots: dict[Node, frozenset[Node]] = {}
    above: dict[Node, frozenset[Node]] = {}
    nothing: frozenset[Node] = frozenset()
    for node in order:
        inner = [x for x in node.operands if roots.get(x)] if _is_pointwise(node) else []
        own = nothing.union(*[roots[x] for x in inner])
        if inner and len(own) <= _MOST_ROOTS:
            roots[node] = own
            above[node] = nothing.union(*[{x} if x in kinks else above[x] for x in inner])
        else:
            roots[node] = frozenset([node]) if node in active or inner else nothing
            above[node] = nothing
    return roots, above
