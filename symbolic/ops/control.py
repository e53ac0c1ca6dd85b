"""Ops that hold bodies: branches, loops and regions, and the run-time check.

A body's parameters line up with the op's operands, and `types` states the op's results.

Both loops take (control, *carries, *tapes, *invariants) and give (iterations, *carries, *tapes).
Their body takes (iteration number, *carries, *tape elements, *invariants) and gives
(whether to go on, *carries, *values to record on the resulting tapes). The control of `scan` is
its number of iterations, and its body always goes on; that of `while_loop` says whether to start.
Tapes are read and recorded by iteration number, which counts down when `reverse` is set.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import BOOL, Array, Function, TupleType, Type

Item = TypeVar("Item")
Types = tuple[Type, ...]


def _stated(*_: Type, types: Types, **__: object) -> TupleType:
    return TupleType(types)


def _cond(
    predicate: Array, *rest: object, if_true: Function, if_false: Function, types: Types
) -> object:
    return (if_true if predicate else if_false)(predicate, *rest)


def _loop(
    control: Array,
    *rest: Any,
    body: Function,
    carries: int,
    tapes: int,
    reverse: bool,
    types: Types,
) -> list[object]:
    _, state, read, invariants = split_operands((control, *rest), carries, tapes)
    counted = control.dtype != bool
    iterations = range(control)[:: -1 if reverse else 1] if counted else itertools.count()
    go, count = counted or control, 0
    recorded: list[list[object]] = [[] for _ in types[1 + carries :]]
    for iteration in iterations:
        if not go:
            break
        go, *results = body(
            np.int64(iteration), *state, *[tape[iteration] for tape in read], *invariants
        )
        state, count = results[:carries], count + 1
        for tape, value in zip(recorded, results[carries:], strict=True):
            tape.append(value)
    return [np.int64(count), *state, *[tape[::-1] if reverse else tape for tape in recorded]]


def split_operands(
    items: Sequence[Item], carries: int, tapes: int
) -> tuple[Item, Sequence[Item], Sequence[Item], Sequence[Item]]:
    """A loop's operands or parameters as (control, carries, tapes, invariants)."""
    middle = 1 + carries + tapes
    return items[0], items[1 : 1 + carries], items[1 + carries : middle], items[middle:]


def _region(
    *operands: object, body: Function, errstate: tuple[tuple[str, str], ...], types: Types
) -> object:
    with np.errstate(**dict(errstate)):
        return body(*operands)


class Failure(NamedTuple):
    """The exception that a check raises: `error(message.format(*values))`."""

    error: type[BaseException]
    message: str


def _check(effects: Array, holds: Array, *values: Array, failure: Failure) -> Array:
    if not holds:
        raise failure.error(failure.message.format(*values))
    return effects


_statement = functools.partial(Op, foldable=False, cost="statement")
cond = _statement("cond", _stated, _cond)
scan = _statement("scan", _stated, _loop)
while_loop = _statement("while_loop", _stated, _loop)
LOOPS = (scan, while_loop)
# A body run once and kept apart from its surroundings, so its VJP computes it again. `errstate`
# holds the keywords of an np.errstate around it; a checkpoint is a region with none.
region = _statement("region", _stated, _region)
# A region with a VJP of the user's: `backward` takes (*operands, *results, *cotangents) and gives
# a cotangent for each operand, `known_zeros` where there is none. Lowering inlines `body`.
custom_vjp = Op(
    "custom_vjp",
    _stated,
    reference=lambda *operands, body, backward, types: body(*operands),
    foldable=False,
)
# Takes (effects so far, condition, *values for the message) and gives the effects after it.
check = _statement("check", lambda *operands, failure: BOOL, _check)
