"""The op that hands bodies, as callbacks, to a library's solver.

It stands for `routine(*args, **kwargs)`. `call` is the structure of `(args, kwargs)`, and `leaves`
says what each leaf is. A callback's body takes the op's first `closed` operands, and then what the
solver passes. Each result is the part of the solver's answer at the end of a path in `fields`.
"""

from __future__ import annotations

import enum
import functools
import pkgutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array, Function, TensorType, TupleType
from gradsmith.symbolic.trees import Structure

Path = tuple[int | str, ...]


class Source(enum.Enum):
    OPERAND = enum.auto()  # `key` is its position
    CALLBACK = enum.auto()  # `key` names the body, of whose outputs `results` are returned
    STATIC = enum.auto()  # `key` is the value, beside its repr, which tells 1 from 1.0


class Leaf(NamedTuple):
    source: Source
    key: Any
    results: int = 0


def field_of(answer: Any, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A part of a solver's answer, with this type. One that it left out is NaN, or else 0."""
    for key in path:
        answer = (answer if isinstance(answer, dict) else dict(enumerate(answer))).get(key)
    if answer is None:
        return np.full(shape, np.nan if dtype.kind in "fc" else 0, dtype)[()]
    if isinstance(answer, str):
        answer = bytearray(answer.encode()[: shape[0]].ljust(shape[0], b"\0"))
    elif hasattr(answer, "todense"):
        answer = answer.todense()
    return np.array(answer, dtype).reshape(shape)[()]


def _call_back(body: Function, closed: Sequence[Array], results: int, *given: object) -> object:
    found = [np.array(x)[()] for x in body(*closed, *[np.array(x)[()] for x in given])[:results]]
    return found[0] if results == 1 else tuple(found)


def _solver_call(
    *operands: Array,
    routine: str | Function,
    call: Structure,
    leaves: tuple[Leaf, ...],
    closed: int,
    fields: tuple[Path, ...],
    types: tuple[TensorType, ...],
    **bodies: Function,
) -> list[Array]:
    def value(leaf: Leaf) -> object:
        if leaf.source is Source.CALLBACK:
            return functools.partial(_call_back, bodies[leaf.key], operands[:closed], leaf.results)
        return np.array(operands[leaf.key])[()] if leaf.source is Source.OPERAND else leaf.key[0]

    args, kwargs = call.build(map(value, leaves))
    function = pkgutil.resolve_name(routine) if isinstance(routine, str) else routine
    answer = function(*args, **kwargs)
    return [field_of(answer, path, *kind) for path, kind in zip(fields, types, strict=True)]


# It has no VJP, since the derivative of a search is not that of its solution.
solver_call = Op(
    "solver_call", lambda *_, types, **__: TupleType(types), _solver_call, raises=Exception
)
