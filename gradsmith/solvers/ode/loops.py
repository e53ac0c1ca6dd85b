"""Loops whose state is known beforehand. Unlike `repeat`, which finds that out, they trace once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradsmith.symbolic.ir.graph import Body
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.types import INT, TapeType
from gradsmith.symbolic.ops.control import scan, while_loop
from gradsmith.symbolic.tracer.path_joins import outer_inputs
from gradsmith.symbolic.tracer.scope import Scope
from gradsmith.symbolic.tracer.tensor import Operand, Tensor, as_tensor
from gradsmith.symbolic.trees import flatten_tree


class Ended(NamedTuple):
    state: Any
    iterations: Tensor
    tapes: Sequence[Tensor]


def loop(step: Callable[[Tensor, Any], Sequence[Any]], state: Any, control: Operand) -> Ended:
    """Run `step(number, state) -> (state of the same types, go on, *values to record)`.

    `control` is the number of iterations, or else whether to start. A step may write into the
    arrays of its state, and into no others from outside it.
    """
    leaves, structure = flatten_tree(state)
    operands = [as_tensor(x)._node for x in (control, *leaves)]
    own = [new_variable("i", INT), *[new_variable("carried", x.type) for x in operands[1:]]]
    with Scope() as scope:
        state, go, *recorded = step(Tensor(own[0]), structure.build(map(Tensor, own[1:])))
        outputs = [as_tensor(x)._node for x in (go, *flatten_tree(state)[0], *recorded)]
    assert not scope.writes
    inputs = outer_inputs([scope], outputs, own)
    count, *results = (scan if operands[0].type == INT else while_loop)(
        *map(Tensor, (*operands, *inputs)),
        body=Body.of([*own, *inputs], outputs),
        carries=len(leaves),
        tapes=0,
        reverse=False,
        types=(*[x.type for x in own], *[TapeType(x.tensor_type) for x in outputs[len(own) :]]),
    )
    return Ended(structure.build(results), count, results[len(leaves) :])
