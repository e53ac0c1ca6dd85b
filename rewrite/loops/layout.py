"""Layout: an array that a loop sweeps along its last axis gets that axis first.

Each slice is then contiguous, where before it took one element from every cache line.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradsmith.rewrite.folding import is_known_zero
from gradsmith.rewrite.loops.groups import iterations_of
from gradsmith.rewrite.loops.parts import Carry, Input, Loop
from gradsmith.rewrite.passes.building import (
    permuted,
    reshaped,
)
from gradsmith.rewrite.passes.indices import WRITES, indices_of
from gradsmith.rewrite.session import in_bodies
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import rebuild, topological_order, transform, users_of
from gradsmith.symbolic.ir.leaves import fill_value, filled_node, known_zeros, new_variable
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.notes import inherit
from gradsmith.symbolic.ir.tuples import pack, results_of, unpacked
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.elementwise import Elementwise
from gradsmith.symbolic.ops.indexing import OPERAND, Span, index
from gradsmith.symbolic.ops.shape import inverse, transpose

_SMALLEST = 1 << 15  # elements; a smaller array stays in the cache, where strides cost little
_SHORTEST_AXIS, _SMALLEST_SLICE = 8, 64


def _last_first(rank: int) -> tuple[int, ...]:
    return (rank - 1, *range(rank - 1))


def _is_column(access: Node, array: Node) -> bool:
    """Whether a node reads or writes a large slice of `array` at one position of its last axis."""
    if access.op not in (index, *WRITES) or array in access.operands[1:]:
        return False
    *others, last = access.attrs.key
    if isinstance(last, Span) or not all(isinstance(entry, Span) for entry in others):
        return False
    size = (access if access.op is index else access.operands[1]).type.size
    is_single = not any(x.type.shape for x in indices_of(access))
    return is_single and type(size) is int and size >= _SMALLEST_SLICE


def _sweep(array: Node, end: Node | None, users: dict[Node, list[Node]]) -> set[Node]:
    """All reads and writes of an array in a body, if each is of a column; else none."""
    found: set[Node] = set()
    versions = [array]
    for version in versions:
        for user in users.get(version, ()):
            if user is version and version is end:
                continue
            if user is version or not _is_column(user, version):
                return set()
            found.add(user)
            versions += [user] * (user.op in WRITES)
    moves = any(access.attrs.key[-1] is OPERAND for access in found)
    return found if moves and (end is None or end in versions) else set()


def _is_worth(kind: object, iterations: int) -> bool:
    """A transposed copy pays only if the loop visits much of the array."""
    if not (isinstance(kind, TensorType) and kind.ndim > 1 and is_static(kind.shape)):
        return False
    return kind.size >= _SMALLEST and _SHORTEST_AXIS <= kind.shape[-1] <= 2 * iterations


def _for_free(node: Node, axes: tuple[int, ...], depth: int = 3) -> Node | None:
    """The transpose of `node`, if it can be had without moving elements."""
    kind = node.type.with_shape(node.type.shape[axis] for axis in axes)
    if is_known_zero(node):
        return known_zeros.node(type=kind)
    if (value := fill_value(node)) is not None:
        return filled_node(value, *kind)
    if node.op is transpose and node.attrs.axes == inverse(axes):
        return node.operands[0]
    if depth and isinstance(node.op, Elementwise) and node.op.built_in:
        operands = [found for x in node.operands if (found := _for_free(x, axes, depth - 1))]
        if len(operands) == len(node.operands):
            return node.op.node(*operands, **dict(node.attrs))
    return None


def _laid_out(node: Node) -> Node:
    axes = _last_first(node.type.ndim)
    view = permuted(node, axes)
    # As in NumPy, flattening a transposed view makes the contiguous copy.
    return _for_free(node, axes) or reshaped(reshaped(view, [view.type.size]), view.type.shape)


def _with_rows(node: Node) -> Node:
    iterations = iterations_of(node)
    if not iterations or not any(_is_worth(x.type, iterations) for x in node.operands):
        return unpacked(node)
    loop = Loop.of(node)
    users = users_of(topological_order(loop.outputs))
    for output in loop.outputs:
        users[output].append(output)
    ends = {x.inner: None for x in loop.invariants} | {x.inner: x.next for x in loop.carries}
    accesses: set[Node] = set()
    turned: dict[Node, Node] = {}
    for array, end in ends.items():
        is_recorded = end in loop.records or sum(x.next is end for x in loop.carries) > 1
        if (
            _is_worth(array.type, iterations)
            and not is_recorded
            and (found := _sweep(array, end, users))
        ):
            accesses |= found
            turned[array] = new_variable("rows", permuted(array, _last_first(array.type.ndim)).type)
    if not turned:
        return node
    moved = dict(turned)
    for inner in topological_order(loop.outputs):
        if inner in accesses:
            *others, last = inner.attrs.key
            moved[inner] = inner.op.node(*[moved[x] for x in inner.operands], key=(last, *others))
            inherit(moved[inner], inner)
        elif inner not in moved:
            moved[inner] = rebuild(inner, moved)

    def entering(outer: Node, inner: Node) -> Input:
        return Input(_laid_out(outer), turned[inner]) if inner in turned else Input(outer, inner)

    carried = [carry.inner in turned for carry in loop.carries]
    loop.go_on = moved[loop.go_on]
    loop.carries = [Carry(*entering(x.outer, x.inner), moved[x.next]) for x in loop.carries]
    loop.invariants = [entering(*pair) for pair in loop.invariants]
    loop.records = {moved[value]: kind for value, kind in loop.records.items()}
    new = loop.node()
    inherit(new, node)
    results = results_of(new)
    for item, is_turned in enumerate(carried, 1):
        if is_turned:
            results[item] = permuted(results[item], inverse(_last_first(results[item].type.ndim)))
    return pack.node(*results)


def lay_out_swept_arrays(outputs: Sequence[Node]) -> list[Node]:
    """`outputs`, which are pruned, with a better layout for what their loops sweep."""
    return transform(in_bodies(outputs, lay_out_swept_arrays), _with_rows)
