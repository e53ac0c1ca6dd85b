"""Finding the cotangents that may vanish where a slope is infinite, and pass for discarded ones."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence

import numpy as np

from gradsmith.symbolic.ir.leaves import fill_value, parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.control import LOOPS, cond, region
from gradsmith.symbolic.ops.shape import broadcast
from gradsmith.symbolic.tracer.tensor import Tensor

Vanishes = Callable[[Node, Node], bool]  # whether a product or quotient can be 0 by this operand
_GROWING = ("exp", "exp2", "cosh", "sinh")
LASTING = 2**32  # what a hit counts that is singular although it stays when the point moves
_DEEPEST = 12  # ops that a look upstream passes
_PASSING = (ew.accumulate, ew.negative, broadcast)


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


def _crosses_a_body(cotangent: Node, in_loop: bool, depth: int = 4) -> bool:
    """Whether it comes into or out of a body, where its zeros cannot be told apart.

    In a loop, where every test costs a tape, only a branch's results count.
    """
    if cotangent.op is get:
        return cotangent.operands[0].op in ((cond,) if in_loop else (cond, region, *LOOPS))
    if cotangent.op is parameter:
        return not in_loop
    masks = _masks(cotangent) or [cotangent.op in _PASSING] * len(cotangent.operands)
    marked = itertools.compress(cotangent.operands, masks)
    return depth > 0 and any(_crosses_a_body(x, in_loop, depth - 1) for x in marked)


def hidden_zeros(node: Node, active: Collection[Node], in_loop: bool) -> Tensor | None:
    """What to count for one node of a backward pass, if anything."""
    masks = _masks(node)
    if sum(masks) != 1:
        return None
    cotangent, other = node.operands if masks[0] else node.operands[::-1]
    if node.op is ew.masked_multiply and other.op.name in _GROWING and other in active:
        kept, may_vanish = _kept(cotangent, lambda _, x: x in active and other in _near(x))
        if not (may_vanish or _crosses_a_body(cotangent, in_loop)):
            return None
        has_overflowed = np.isinf(Tensor(other))
        return np.any(kept & has_overflowed if may_vanish else has_overflowed) * LASTING
    pole = other if node.op is ew.masked_divide else _pole_of(other)
    if pole is None or pole not in active or _is_positive(pole):
        return None
    if (pole.op.name == "sqrt" or not in_loop) and _crosses_a_body(cotangent, in_loop):
        return Tensor(pole) == 0
    kept, may_vanish = _kept(
        cotangent, lambda by, x: by.op is ew.masked_multiply and x in active and not _is_positive(x)
    )
    if not may_vanish:
        return None
    if pole.op is broadcast:  # one test serves all the rows of a Jacobian
        return Tensor(pole.operands[0]) == 0
    return kept & (Tensor(pole) == 0)
