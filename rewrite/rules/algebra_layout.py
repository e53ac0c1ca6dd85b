"""Transposes, reshapes, broadcasts and slices, cancelled or moved to where they cost less."""

from __future__ import annotations

import numpy as np

from gradsmith.rewrite.patterns import Match
from gradsmith.rewrite.rule import Maybe, algebra
from gradsmith.rewrite.rules.arithmetic import masked_by_first
from gradsmith.rewrite.rules.examples import (
    Example,
    column,
    flattened,
    repeated,
    tried_on,
    tried_on_each,
)
from gradsmith.symbolic.ir.dims import canonical, is_static
from gradsmith.symbolic.ir.leaves import fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops.indexing import Key, Span, assign_out_, index, whole
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import (
    broadcast,
    cast,
    filled,
    permute,
    reshape_to,
    spread,
    transpose,
    without,
)
from gradsmith.symbolic.tracer.tensor import Tensor


def kept_axes(node: Node) -> tuple[int, ...]:
    """The axes of the larger side of a broadcast or sum that the smaller side has too."""
    rank = max(node.type.ndim, node.operands[0].type.ndim)
    return without(range(rank), node.attrs.axes)


def select(x: Tensor, key: Key) -> Tensor:
    return x if key == whole(x._type.shape) else index(x, key=key)


@tried_on(lambda x: permute(permute(x, (1, 0, 2)), (2, 0, 1)), "ijk")
@algebra("transpose(transpose(x))")
def transposes_compose(match: Match, x: Tensor) -> Tensor:
    inner, outer = match[transpose]
    return permute(x, [inner.attrs.axes[axis] for axis in outer.attrs.axes])


@tried_on(lambda x: flattened(column(x)), "ij")
@algebra("reshape(reshape(x))")
def reshapes_compose(match: Match, x: Tensor) -> Tensor:
    return reshape_to(x, match.root.type.shape)


@tried_on(lambda x: repeated(repeated(x), 2), "i")
@algebra("broadcast(broadcast(x))")
def broadcasts_compose(match: Match, x: Tensor) -> Tensor:
    inner, outer = match[broadcast]
    added = [kept_axes(outer)[axis] for axis in inner.attrs.axes]
    return spread(x, [*outer.attrs.axes, *added], outer.type.shape)


@tried_on(lambda x: repeated(x).T, "i")
@algebra("transpose(broadcast(x))")
def transposed_broadcast_is_a_broadcast(match: Match, x: Tensor) -> Tensor:
    inner, order = match.root.operands[0], match.root.attrs.axes
    kept = kept_axes(inner)
    x = permute(x, [kept.index(axis) for axis in order if axis in kept])
    return spread(x, [i for i, axis in enumerate(order) if axis not in kept], match.root.type.shape)


@tried_on(lambda x: column(repeated(x)), "i")
@tried_on(lambda x: flattened(repeated(x)), "")
@algebra("reshape(broadcast(x))")
def reshaped_broadcast_is_a_broadcast(match: Match, x: Tensor) -> Maybe:
    """Where the reshape only adds or drops axes of length 1, or there is a single number."""
    inner, shape = match.root.operands[0], match.root.type.shape
    before, after = ([i for i, d in enumerate(s) if d != 1] for s in (inner.type.shape, shape))
    if x.ndim and [inner.type.shape[i] for i in before] != [shape[i] for i in after]:
        return None
    kept = [new for old, new in zip(before, after, strict=False) if old in kept_axes(inner)]
    x = reshape_to(x, [shape[axis] for axis in kept])
    return spread(x, without(range(len(shape)), kept), shape)


@tried_on_each(
    Example(lambda x, y, op=op: op(repeated(x), repeated(y)), "i", "i")
    for op in (ew.multiply, ew.divide, ew.accumulate, masked_by_first)
)
@tried_on(lambda x: 2 * repeated(x), "i")
@tried_on(lambda x: cast(repeated(x), dtype=np.dtype(np.float64)), "i", dtype=np.float32)
@algebra(
    "broadcast(x) * broadcast(y)",
    "broadcast(x) / broadcast(y)",
    "accumulate(broadcast(x), broadcast(y))",
    "masked_multiply(broadcast(x), broadcast(y))",
    "constant * broadcast(x)",
    "cast(broadcast(x))",
    one_way=True,
)
def arithmetic_comes_before_broadcast(match: Match, *_: Tensor) -> Maybe:
    """Along the axes that all the operands repeat, the work is done once."""
    root, broadcasts = match.root, match[broadcast]
    common = sorted(set.intersection(*[set(node.attrs.axes) for node in broadcasts]))
    # Along an empty axis nothing is computed, so nothing may warn.
    lengths = [root.type.shape[axis] for axis in common]
    if not (common and is_static(lengths) and all(lengths)):
        return None
    axes, shape = without(range(root.type.ndim), common), without(root.type.shape, common)
    operands = []
    for node in root.operands:
        if node.op is broadcast:
            own = [i for i, axis in enumerate(axes) if axis in node.attrs.axes]
            operands.append(spread(Tensor(node.operands[0]), own, shape))
        elif fill_value(node) is None:
            return None
        else:
            operands.append(filled(fill_value(node), node.type.with_shape(shape)))
    return spread(root.op(*operands, **dict(root.attrs)), common, root.type.shape)


@tried_on(lambda x: reduce_sum.over(column(x), (1,)), "i")
@algebra("sum(reshape(x))")
def sum_passes_unit_axes(match: Match, x: Tensor) -> Maybe:
    shape, have = match.root.operands[0].type.shape, x._type.shape
    before, after = ([i for i, d in enumerate(s) if d != 1] for s in (have, shape))
    if match.root.type.ndim == 0:
        return reduce_sum.over(x, range(x.ndim))
    if [have[i] for i in before] != [shape[i] for i in after]:
        return None
    axes = [old for old, new in zip(before, after, strict=True) if new in match.root.attrs.axes]
    return reshape_to(reduce_sum.over(x, axes), match.root.type.shape)


@tried_on(lambda x: reduce_sum.over(reduce_sum.over(x, (1,)), (1,)), "ijk")
@algebra("sum(sum(x))", reorders=True)
def sums_compose(match: Match, x: Tensor) -> Tensor:
    inner, outer = match[reduce_sum]
    return reduce_sum.over(x, [*inner.attrs.axes, *[kept_axes(inner)[a] for a in outer.attrs.axes]])


@tried_on(lambda x: reduce_sum.over(permute(x, (2, 0, 1)), (1,)), "ijk")
@algebra("sum(transpose(x))", reorders=True)
def sum_comes_before_transpose(match: Match, x: Tensor) -> Tensor:
    order, axes = match.root.operands[0].attrs.axes, match.root.attrs.axes
    remaining = without(order, axes)
    total = reduce_sum.over(x, [order[axis] for axis in axes])
    return permute(total, [sorted(remaining).index(axis) for axis in remaining])


@tried_on(lambda x: reduce_sum.over(repeated(x, 1), (0, 1)), "ij")
@algebra("sum(broadcast(x))", reorders=True)
def sum_of_broadcast_is_a_multiple(match: Match, x: Tensor) -> Maybe:
    root, inner = match.root, match.root.operands[0]
    counts = [inner.type.shape[axis] for axis in root.attrs.axes if axis in inner.attrs.axes]
    if not (is_static(counts) and all(counts)) or x.dtype.kind not in "fc":
        return None
    total = reduce_sum.over(x, [i for i, a in enumerate(kept_axes(inner)) if a in root.attrs.axes])
    axes = [i for i, axis in enumerate(kept_axes(root)) if axis in inner.attrs.axes]
    return spread(int(np.prod(counts)) * total if counts else total, axes, root.type.shape)


@tried_on(lambda x: x[1:, ::-2][::2, 1], (4, 5))
@algebra("index(index(x))")
def slices_compose(match: Match, x: Tensor) -> Maybe:
    inner, outer = (node.attrs.key for node in match[index])
    remaining = iter(outer)
    key: list[Span | int | None] = []
    for entry in inner:
        if isinstance(entry, Span):
            part = next(remaining)
            start = canonical(entry.start + entry.step * getattr(part, "start", part))
            if type(start) is not int or start < 0:
                return None
            key.append(
                Span(start, part.length, entry.step * part.step)
                if isinstance(part, Span)
                else start
            )
        else:
            key.append(entry)
    return select(x, tuple(key))


@tried_on(lambda x: repeated(x)[1, 1:], (4,))
@tried_on(lambda x: repeated(x)[:2, 0], (4,))
@algebra("index(broadcast(x))")
def slice_comes_before_broadcast(match: Match, x: Tensor) -> Tensor:
    key, axes = match.root.attrs.key, match.root.operands[0].attrs.axes
    spans = [axis for axis, entry in enumerate(key) if isinstance(entry, Span)]
    added = [i for i, axis in enumerate(spans) if axis in axes]
    return spread(select(x, without(key, axes)), added, match.root.type.shape)


def _read_back(destination: Tensor, source: Tensor) -> Tensor:
    key = (Span(1, 2), 0)
    return index(assign_out_(destination, source, key=key), key=key)


@tried_on(_read_back, (3, 2), (2,))
@algebra("index(assign_out_(destination, source))")
def reading_back_a_write(match: Match, destination: Tensor, source: Tensor) -> Maybe:
    """The source where the same part is read; the old contents where another element is."""
    read, written = match.root.attrs.key, match.root.operands[0].attrs.key
    if read == written:
        return source
    apart = any(type(a) is type(b) is int and a != b for a, b in zip(read, written, strict=True))
    return index(destination, key=read) if apart else None


@tried_on(lambda a, b: assign_out_(a, b, key=whole(a._type.shape)), "ij", "ij")
@algebra("assign_out_(destination, source)")
def overwriting_everything(match: Match, destination: Tensor, source: Tensor) -> Maybe:
    return source if match.root.attrs.key == whole(destination._type.shape) else None
