"""An op on small arrays, written out as ops on their elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradsmith.rewrite.folding import fold
from gradsmith.rewrite.passes.building import (
    joined,
    reshaped,
)
from gradsmith.rewrite.passes.indices import WRITES, has_static_key, indices_of
from gradsmith.symbolic.ir.leaves import constant_node, fill_value
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import reductions
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import contract
from gradsmith.symbolic.ops.indexing import assign_out_, index, numpy_key

Elements: TypeAlias = NDArray[Any]  # of nodes

# NumPy's own kernels for these move nodes as well as numbers.
_MOVES = (ops.reshape, ops.transpose, ops.broadcast, ops.diagonal, ops.concatenate, index)
_COMBINERS: dict[Op, Op] = {
    reductions.reduce_sum: ew.add,
    reductions.reduce_prod: ew.multiply,
    reductions.reduce_max: ew.maximum,
    reductions.reduce_min: ew.minimum,
    reductions.reduce_any: ew.logical_or,
    reductions.reduce_all: ew.logical_and,
}


def arranged(nodes: Sequence[Node], shape: Sequence[int]) -> Elements:
    return np.array(nodes, object).reshape(shape)


def elements_of(array: Node) -> Elements:
    """The elements of an array that exists whole."""
    shape = array.type.shape
    if not shape:
        return arranged([array], ())
    return arranged([fold(index.node(array, key=at)) for at in np.ndindex(shape)], shape)


def array_of(elements: Elements) -> Node:
    if not elements.shape:
        return elements.item()
    return reshaped(joined([reshaped(x, (1,)) for x in elements.flat]), elements.shape)


def scalar_ops(node: Node) -> int | None:
    """How many ops on scalars do the work of `node`, or None if it cannot be written out."""
    op = node.op
    if op in (index, *WRITES) and (indices_of(node) or not has_static_key(node)):
        return None
    if op in (*_MOVES, assign_out_, ops.embed_diagonal):
        return 0
    if op in WRITES:
        return int(node.operands[1].type.size)
    if op in _COMBINERS:
        return int(node.operands[0].type.size - node.type.size)
    if op is contract:
        left, right, _ = node.attrs.subscripts
        shapes = node.operands[0].type.shape + node.operands[1].type.shape
        products = math.prod(dict(zip(left + right, shapes, strict=True)).values())
        return int(2 * products - node.type.size)
    return int(node.type.size) if op.is_elementwise and op.built_in else None


def _applied(op: Op, *operands: Node, **attrs: Any) -> Node:
    if op in (ew.multiply, ew.masked_multiply):
        for factor, other in (operands, operands[::-1]):
            if fill_value(factor) == 1:
                return other
    return fold(op.node(*operands, **attrs))


def _each(function: Callable[..., Node], *operands: Any) -> Elements:
    found = np.broadcast_arrays(*[np.asarray(x, object) for x in operands])
    nodes = [function(*items) for items in zip(*[x.flat for x in found], strict=True)]
    return arranged(nodes, found[0].shape)


def _combined(op: Op, elements: Elements, axes: Sequence[int]) -> Elements:
    shape = ops.without(elements.shape, axes)
    rows = np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return arranged([functools.reduce(functools.partial(_applied, op), row) for row in rows], shape)


def _contracted(node: Node, a: Elements, b: Elements) -> Elements:
    (left, right, out), masks = node.attrs.subscripts, node.attrs.masks
    letters = list(dict.fromkeys([*out, *left, *right]))

    def aligned(x: Elements, own: Sequence[int]) -> Elements:
        ordered = x.transpose([own.index(letter) for letter in letters if letter in own])
        return np.expand_dims(ordered, [i for i, letter in enumerate(letters) if letter not in own])

    if any(masks):
        multiply = functools.partial(_applied, ew.masked_multiply, masks=masks)
    else:
        multiply = functools.partial(_applied, ew.multiply)
    products = _each(multiply, aligned(a, left), aligned(b, right))
    return _combined(ew.add, products, range(len(out), len(letters)))


def written_out(node: Node, operands: Sequence[Elements]) -> Elements:
    """The elements of `node`, for which `scalar_ops` is not None, from those of its operands."""
    op, attrs = node.op, dict(node.attrs)
    if op in _MOVES:
        assert op.function is not None
        return np.asarray(op.function(*operands, **attrs), object)
    if op is ops.embed_diagonal:
        on_diagonal = np.eye(node.type.shape[-1], dtype=bool)
        zero = arranged([constant_node(0, node.type.dtype)], ())
        return np.where(on_diagonal, operands[0][..., None], zero)
    if op in WRITES:
        result, key = operands[0].copy(), (*numpy_key(node.attrs.key, ()), ...)
        add = functools.partial(_applied, ew.add)
        result[key] = operands[1] if op is assign_out_ else _each(add, result[key], operands[1])
        return result
    if op in _COMBINERS:
        return _combined(_COMBINERS[op], operands[0], node.attrs.axes)
    if op is contract:
        return _contracted(node, *operands)
    return _each(functools.partial(_applied, op, **attrs), *operands)
