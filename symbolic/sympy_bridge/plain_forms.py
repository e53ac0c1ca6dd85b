"""A graph as the mathematics that it means, without what only serves the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.ir.dims import Shape
from gradsmith.symbolic.ir.graph import rebuild, topological_order
from gradsmith.symbolic.ir.leaves import constant, fill_value, known_zeros
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Moves
from gradsmith.symbolic.ir.tuples import get, pack, unpacked
from gradsmith.symbolic.ops import control, solving
from gradsmith.symbolic.ops import elementwise as ew
from gradsmith.symbolic.ops import shape as ops
from gradsmith.symbolic.ops.contraction import UNMASKED, contract
from gradsmith.symbolic.ops.indexing import index

# Each has the value of its first operand. Some are defined in layers above this one.
_MARKERS = {"derivative", "boundary", "pin", "shifted", "unless_singular"}
_SYNONYMS = {
    "accumulate": ew.add,
    "masked_multiply": ew.multiply,
    "gated_multiply": ew.multiply,
    "masked_divide": ew.divide,
    "gated_divide": ew.divide,
}


def _factorised(factors: Node) -> Node | None:
    is_item = factors.op is get and factors.operands[0].op is solving.factorise
    return factors.operands[0].operands[0] if is_item else None


def _unlowered(node: Node) -> Node:
    """The solve, inverse or determinant that an op of lowering computes."""
    op, operands = node.op, node.operands
    is_stack = op in (solving.stack_solve, solving.stack_inverse, solving.stack_slogdet)
    matrix = operands[0] if is_stack else _factorised(operands[0])
    if matrix is None:
        return node
    if op in (solving.stack_solve, solving.factored_solve):
        return solving.solve.node(matrix, operands[-1], transposed=node.attrs.transposed)
    if op in (solving.stack_inverse, solving.factored_inverse):
        return solving.inv.node(matrix, checked=True)
    is_slogdet = op in (solving.stack_slogdet, solving.factored_slogdet)
    return solving.slogdet.node(matrix) if is_slogdet else node


def _plain(node: Node, *, keeps_lowering: bool) -> Node:
    op, operands = node.op, node.operands
    if not (op.built_in and operands):
        return node
    if op.name in _MARKERS or op.moves is Moves.IDENTITY:
        return operands[0] if operands[0].type == node.type else node
    if op.name in _SYNONYMS:
        return _SYNONYMS[op.name].node(*operands)
    if op is contract or op.name == "gated_contract":
        return contract.node(*operands, subscripts=node.attrs.subscripts, masks=UNMASKED)
    if op is solving.inv:
        return op.node(*operands, checked=True)
    if op.name == "pick":
        return index.node(*operands, **dict(node.attrs))
    if op is ops.reshape:
        source = operands[0].operands[0] if operands[0].op is ops.reshape else operands[0]
        return source if source.type == node.type else op.node(source, shape=node.type.shape)
    if op in (control.region, control.custom_vjp):
        inside = node.attrs.body.inline(operands)
        return pack.node(*plain_forms(inside, keeps_lowering=keeps_lowering))
    if isinstance(op, solving.Lowered) and not keeps_lowering:
        return _unlowered(node)
    return unpacked(node)


def plain_forms(outputs: Sequence[Node], *, keeps_lowering: bool = False) -> list[Node]:
    """Equal values, with no labels, markers or masked products, and solves for factorisations."""
    moved: dict[Node, Node] = {}
    for node in topological_order(outputs):
        moved[node] = _plain(rebuild(node, moved, label=0), keeps_lowering=keeps_lowering)
    return [moved[node] for node in outputs]


def is_zero(node: Node) -> bool:
    return node.op is known_zeros or fill_value(node) == 0


class Band(NamedTuple):
    """The elements of a matrix that are 1, by where they lie from its diagonal."""

    below: bool
    on: bool
    above: bool


IDENTITY = Band(below=False, on=True, above=False)


def _index_offset(node: Node, axis: int) -> int | None:
    """The k for which each element is k more than its position along `axis`."""
    if node.op is not ops.broadcast or node.attrs.axes != (1 - axis,):
        return None
    line, offset = node.operands[0], 0
    if line.op is ew.add and (fill := fill_value(line.operands[1])) is not None:
        line, offset = line.operands[0], int(fill)
    return offset if line.op is ops.arange else None


def band_of(node: Node) -> Band | None:
    """Which identity matrix or triangular mask this is, if it is one."""
    shape: Shape = getattr(node.type, "shape", ())
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] in (0, 1):
        return None
    if node.op is ops.cast:
        return band_of(node.operands[0])
    if node.op is ops.embed_diagonal:
        return IDENTITY if fill_value(node.operands[0]) == 1 else None
    if node.op is ops.transpose:
        band = band_of(node.operands[0])
        return band and Band(*band[::-1])
    if node.op is constant and node.attrs.value.array.ndim:
        array = node.attrs.value.array
        band = Band(bool(array[1, 0]), bool(array[0, 0]), bool(array[0, 1]))
        side = np.sign(np.arange(len(array)) - np.arange(len(array))[:, None])
        return band if np.array_equal(array, np.array(band)[side + 1]) else None
    if node.op in (ew.equal, ew.greater_equal, ew.less_equal):
        row, column = map(_index_offset, node.operands, (0, 1))
        if row is not None and column is not None and node.op.function:
            near = node.op.function(row - column, np.arange(-1 - abs(row), 2 + abs(row))).tolist()
            below, above = set(near[: len(near) // 2]), set(near[len(near) // 2 + 1 :])
            if not column and len(below) == len(above) == 1:
                return Band(below.pop(), near[len(near) // 2], above.pop())
    return None
