"""Warnings that a derivative gives at run time, when it finds that it cannot be trusted."""

from __future__ import annotations

import sys
import warnings

import numpy as np

from gradsmith.rewrite.rule import vjp_rule
from gradsmith.rewrite.rules.examples import tried_on
from gradsmith.symbolic.errors import user_location
from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import Array
from gradsmith.symbolic.ops.solving import like_first
from gradsmith.symbolic.tracer.tensor import Tensor


def located(*messages: str) -> tuple[str, ...]:
    """The messages, each with the user's line that is being traced."""
    location = user_location()
    return tuple(f"{message} (at {location})" if location else message for message in messages)


def _doubted(cotangent: Array, doubt: Array, *, messages: tuple[str, ...]) -> Array:
    if np.count_nonzero(doubt):
        # A saved module runs without the package that has this category.
        category = getattr(sys.modules.get("gradsmith"), "AccuracyWarning", UserWarning)
        for number in np.unique(np.extract((cotangent != 0) & (doubt != 0), doubt)):
            warnings.warn(messages[number - 1], category, stacklevel=2)
    return cotangent


# Hands a cotangent on. Where that is not 0, a `doubt` of k > 0 gives the k-th message as a warning.
doubted = Op(
    "doubted",
    like_first,
    _doubted,
    is_elementwise=True,
    foldable=False,
    cost="memory",
)


@tried_on(lambda x: doubted(x, np.zeros_like(x, int), messages=()), "i")
@vjp_rule(doubted)
def doubted_vjp(
    g: Tensor, out: Tensor, x: Tensor, doubt: Tensor, *, messages: tuple[str, ...]
) -> tuple[Tensor, None]:
    return doubted(g, doubt, messages=messages), None
