"""Leaves, and the ops that rearrange numbers. Most of them need no code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numpy.builder import Builder, Placed, handles, real_axes
from gradsmith.backends.numpy.steps import COUNT, INT64, Kind
from gradsmith.symbolic.ir.dims import Shape, is_static
from gradsmith.symbolic.ir.leaves import constant, known_zeros, size_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.tuples import get
from gradsmith.symbolic.ops import shape as ops


@handles(constant)
def given_constant(b: Builder, node: Node) -> Placed:
    array = node.attrs.value.array
    if not array.ndim:
        return Placed(b.literal(array[()]), node.type.shape, ())
    name = b.module.array(node.attrs.value, b.note.name.lstrip("_").upper())
    finite = bool(np.isfinite(array).all())
    value = b.value(array.dtype, array.shape, block=b.setup, name=name, finite=finite)
    return b.place(value, array.shape)


@handles(known_zeros)
def zeros(b: Builder, node: Node) -> Placed:
    return Placed(b.literal(node.type.dtype.type(0)), node.type.shape, ())


@handles(size_value)
def size(b: Builder, node: Node) -> Placed:
    """Any integer expression of sizes; only a named size is known to be small."""
    dim = node.attrs.size
    bounds = COUNT if dim in b.sizes else INT64
    return Placed.of(b.compute(b.dim(dim), node.type.dtype, weak=True, bounds=bounds), ())


@handles(ops.arange)
def arange(b: Builder, node: Node) -> Placed:
    text = f"{b.np}.arange({b.dim(node.attrs.length)})"
    return b.place(b.shared(text, node.type.dtype, node.type.shape), node.type.shape)


@handles(get)
def item(b: Builder, node: Node, results: Sequence[Placed]) -> Placed:
    result = results[node.attrs.item]
    if result.value.literal is None and b.note.rank >= result.value.note.rank:
        result.value.note = result.value.owner.note = b.note
    return result


@handles(ops.stop_gradient)
def unchanged(b: Builder, node: Node, x: Placed) -> Placed:
    return x


@handles(ops.transpose)
def transpose(b: Builder, node: Node, x: Placed) -> Placed:
    return Placed(x.value, node.type.shape, tuple([node.attrs.axes.index(a) for a in x.axes]))


@handles(ops.broadcast)
def broadcast(b: Builder, node: Node, x: Placed) -> Placed:
    old = ops.without(range(node.type.ndim), node.attrs.axes)
    return Placed(x.value, node.type.shape, tuple([old[axis] for axis in x.axes]))


def _regrouped(old: Shape, new: Shape) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The runs of old axes, each with the run of new axes that a reshape turns it into."""
    before, after = real_axes(old), real_axes(new)
    if [old[axis] for axis in before] == [new[axis] for axis in after]:
        yield from (((i,), (j,)) for i, j in zip(before, after, strict=True))
    elif not is_static(old + new) or 0 in old:
        yield before, after
    else:
        start = end = 0
        for i, axis in enumerate(before, 1):
            for j, other in enumerate(after, 1):
                if math.prod(old[: axis + 1]) == math.prod(new[: other + 1]):
                    yield before[start:i], after[end:j]
                    start, end = i, j


@handles(ops.reshape)
def reshape(b: Builder, node: Node, x: Placed) -> Placed:
    shape = node.type.shape
    runs = list(_regrouped(x.shape, shape))
    if all(len(old) == len(new) == 1 and x.lengths(old)[0] == shape[new[0]] for old, new in runs):
        moved = {old[0]: new[0] for old, new in runs}
        return Placed(x.value, shape, tuple([moved[axis] for axis in x.axes]))
    if not is_static(x.shape + shape):
        # NumPy checks here that the sizes agree.
        source = b.full(x) if x.shape else b.copy(Placed(x.value, (1,), ()), [0])
        text = f"{source}.reshape({b.shape(shape)})"
        if not shape:
            return Placed.of(b.compute(f"{text}[()]", source.dtype), ())
        return b.place(b.compute(text, source.dtype, shape, bases=(source,), whole=True), shape)
    runs = [(old, new) for old, new in runs if not set(old).isdisjoint(x.axes)]
    if not all(is_run(old, x.axes) for old, _ in runs):
        x = b.packed(x, [axis for old, _ in runs for axis in old])
    runs.sort(key=lambda run: x.axes.index(run[0][0]))
    axes = tuple(axis for _, new in runs for axis in new)
    return Placed(b.reshaped(x.value, [shape[axis] for axis in axes]), shape, axes)


def is_run(axes: Sequence[int], order: tuple[int, ...]) -> bool:
    """Whether `axes` follow each other in `order`."""
    start = order.index(axes[0]) if axes and axes[0] in order else 0
    return order[start : start + len(axes)] == tuple(axes)


@handles(ops.require_shape)
def require_shape(b: Builder, node: Node, x: Placed) -> Placed:
    shape = node.type.shape
    have, wanted = tuple_of(map(b.dim, x.shape)), tuple_of(map(b.dim, shape))
    message = f'"an array of shape %s met one of shape %s" % ({have}, {wanted})'
    b.add(Kind.CHECK, [], f"if {have} != {wanted}:\n    raise {b.module.shape_error}({message})")
    return b.retyped(x, shape)


@handles(ops.diagonal)
def diagonal(b: Builder, node: Node, x: Placed) -> Placed:
    source, shape = b.full(x), node.type.shape
    axes = "" if len(shape) == 1 else "0, -2, -1"
    return b.place(b.view(f"{source}.diagonal({axes})", source, shape), shape)


@handles(ops.concatenate)
def concatenate(b: Builder, node: Node, *parts: Placed) -> Placed:
    (shape, dtype), axis = node.tensor_type, node.attrs.axis
    if all(x.shape[axis] == 1 for x in parts):
        if len(parts) == 1:
            return parts[0]
        # A stack: the new axis goes outermost, where each part is one contiguous piece.
        rest = real_axes(parts[0].shape)
        rows = ", ".join(str(b.arranged(b.dense(x), rest)) for x in parts)
        text, order = f"{b.np}.array([{rows}], {b.module.dtype(dtype)})", (axis, *rest)
        return Placed(b.compute(text, dtype, [shape[a] for a in order]), shape, order)
    arrays = tuple_of(str(b.full(x)) for x in parts)
    arguments = [arrays, axis] if axis else [arrays]
    return b.place(b.call(f"{b.np}.concatenate", arguments, dtype, shape), shape)
