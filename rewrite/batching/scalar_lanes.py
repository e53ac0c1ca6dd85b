"""When array code for all the lanes is slower than scalar code for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradsmith.rewrite.batching.lanes import Lanes, Value
from gradsmith.rewrite.loops.parts import assumed_iterations
from gradsmith.symbolic.ir.dims import is_static
from gradsmith.symbolic.ir.graph import Body, all_nodes, bodies_of, topological_order
from gradsmith.symbolic.ir.leaves import constant, known_zeros, new_variable, parameter
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.tuples import get, results_of
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.assumed_sizes import assumed_size
from gradsmith.symbolic.ops.control import LOOPS, split_operands
from gradsmith.symbolic.ops.elementwise import accumulate, where
from gradsmith.symbolic.ops.indexing import add_at, along, assign_out_
from gradsmith.symbolic.ops.shape import concatenate, join, reshape_to
from gradsmith.symbolic.tracer.tensor import Tensor

# ---- lanes that part ways inside a loop are computed in turn
#
# A batch merges what its lanes did by selecting between whole arrays, or by joining them. In a loop
# that writes one element at a time that takes quadratic time, and a loop over the lanes does not.

# What Python takes to run an op, in units of the time to select one element.
_SCALAR_OP, _ARRAY_OP = 40, 400


def _total(
    outputs: Sequence[Node], cost: Callable[[Node, bool], int], in_loop: bool = False
) -> int:
    total = 0
    for node in topological_order(outputs):
        repeats = in_loop or node.op in LOOPS
        inside = sum(_total(body.outputs, cost, repeats) for body in bodies_of(node).values())
        total += cost(node, in_loop) + assumed_iterations(node) * inside
    return total


def _overhead(node: Node, in_loop: bool) -> int:
    if not node.operands or node.op is get:
        return 0
    is_scalar = not all(getattr(x.type, "shape", ()) for x in (node, *node.operands[:2]))
    return _SCALAR_OP if is_scalar else _ARRAY_OP


def _merged(outputs: Sequence[Node], first_axis: int) -> int:
    """How many elements the loops select or join in all, counting the axes from `first_axis` on."""

    def elements(node: Node, in_loop: bool) -> int:
        is_counted = in_loop and node.op in (where, concatenate)
        return assumed_size(node.type.shape[first_axis:]) if is_counted else 0

    return _total(outputs, elements)


def is_better_in_turn(example: Sequence[Node], batched: Sequence[Node]) -> bool:
    """`example` is the graph for one lane, and `batched` the array code for all of them."""
    merging = _merged(batched, 1) - _merged(example, 0)
    return merging > 0 and merging > _total(example, _overhead)


# ---- a loop on scalars, for a few lanes, is one loop with its own scalars for each
#
# An op on a short array costs as much as twenty on scalars, and a model's Jacobian for its handful
# of parameters is such a loop.

_MOST_LANES = 16
_MOST_NODES = 3000  # in the body that results


def _is_scalar_work(node: Node) -> bool:
    if node.op in (assign_out_, add_at):
        node = node.operands[1]
    elif node.op in (parameter, constant, get, known_zeros, accumulate):  # the last works in place
        return True
    return not getattr(node.type, "shape", ())


def is_better_apart(
    lanes: Lanes, attrs: Mapping[str, Any], entering: Sequence[bool], leaving: Sequence[bool]
) -> bool:
    """`entering` and `leaving` say which of the loop's operands and results are batched."""
    if not (is_static([lanes.size]) and 0 < lanes.size <= _MOST_LANES):
        return False
    _, _, tapes, _ = split_operands(entering, attrs["carries"], attrs["tapes"])
    if any(tapes):  # each of its elements holds all the lanes
        return False
    body = attrs["body"]
    types = [*[x.type for x in body.parameters], *attrs["types"]]
    split = [kind for kind, flag in zip(types, [*entering, *leaving], strict=True) if flag]
    nodes = list(all_nodes(body.outputs))
    return (
        all(isinstance(kind, TensorType) and is_static(kind.shape) for kind in split)
        and lanes.size * len(nodes) <= _MOST_NODES
        and all(map(_is_scalar_work, nodes))
    )


def with_lanes_apart(
    op: Op,
    lanes: Lanes,
    operands: Sequence[Value],
    attrs: Mapping[str, Any],
    entering: Sequence[bool],
    leaving: Sequence[bool],
) -> list[Value]:
    body, numbers = attrs["body"], range(lanes.size)

    def listed(by_lane: Sequence[Sequence[Any]], batched: Sequence[bool]) -> list[Any]:
        """Each batched item once for each lane, and each other item once."""
        columns = zip(zip(*by_lane, strict=True), batched, strict=True)
        return [item for column, flag in columns for item in (column if flag else column[:1])]

    pairs = list(zip(body.parameters, entering, strict=True))
    inputs = [[new_variable("x", x.type) if flag else x for x, flag in pairs] for _ in numbers]
    given = [
        [along(Tensor(x.node), 0, lane)._node if x.batched else x.node for x in operands]
        for lane in numbers
    ]
    changes = {
        "body": Body.of(listed(inputs, entering), listed(list(map(body.inline, inputs)), leaving)),
        "carries": sum(lanes.size if flag else 1 for flag in entering[1 : 1 + attrs["carries"]]),
        "types": tuple(listed([attrs["types"]] * lanes.size, leaving)),
    }
    loop = op.node(*listed(given, entering), **{**attrs, **changes})
    results = map(Tensor, results_of(loop))

    def stacked() -> Tensor:
        parts = [next(results) for _ in numbers]
        return join([reshape_to(x, (1, *x._type.shape)) for x in parts], 0)

    return [Value((stacked() if flag else next(results))._node, flag) for flag in leaving]
