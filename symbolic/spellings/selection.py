"""Picking elements by position or by condition."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ops import elementwise, ordering
from gradsmith.symbolic.ops.shape import cast_to
from gradsmith.symbolic.spellings.arguments import computes, flattened
from gradsmith.symbolic.tensor import Form, Tensor, as_dim


@computes("flatnonzero")
def flatnonzero(a: Tensor) -> Tensor:
    mask = cast_to(a, bool)
    return ordering.flatnonzero(flattened(mask), count=as_dim(mask.sum()))


@computes("nonzero", method="nonzero")
def nonzero(a: Tensor) -> tuple[Tensor, ...]:
    if not a.ndim:
        raise ShapeError("Calling nonzero on 0d arrays is not allowed.")
    rest, positions = flatnonzero(a), []
    for dim in a._type.shape[:0:-1]:
        quotient = rest // dim
        positions.append(rest - quotient * dim)
        rest = quotient
    return (rest, *positions[::-1])


@computes("where", form=Form.ARRAY)
def where(condition: Tensor, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise ValueError("either both or neither of x and y should be given")
    return elementwise.where(condition, *choices) if choices else nonzero(condition)
