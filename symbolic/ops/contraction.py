"""`contract`: the one op behind `dot`, `matmul`, `outer`, `tensordot` and `einsum`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.ir.op import EITHER, Op
from gradsmith.symbolic.ir.types import Array, TensorType
from gradsmith.symbolic.ops.reductions import reduce_sum
from gradsmith.symbolic.ops.shape import common_dim, conform, without
from gradsmith.symbolic.tracer.tensor import Tensor

UNMASKED = (False, False)


class Subscripts(NamedTuple):
    """Einsum's letters, as ints numbered by first use.

    Each stands in at least two of the three places, and never twice in one.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    out: tuple[int, ...]

    def __str__(self) -> str:
        letters = "ijklmnopqrstuvwxyzabcdefghIJKLMNOPQRSTUVWXYZABCDEFGH"
        return "{},{}->{}".format(*("".join(letters[i] for i in part) for part in self))


def _contracted(
    a: TensorType, b: TensorType, *, subscripts: Subscripts, masks: tuple[bool, bool]
) -> TensorType:
    sizes = dict(zip(subscripts.left + subscripts.right, a.shape + b.shape, strict=True))
    return a.with_shape(sizes[letter] for letter in subscripts.out)


def zero_wins_einsum(spec: str, a: Array, b: Array, masks: tuple[bool, bool]) -> Array:
    """`np.einsum`, where a zero of a masked operand times anything is zero."""
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    result = np.einsum(spec, np.where(finite_a, a, 0), np.where(finite_b, b, 0), optimize=True)

    def any_pair(left: Array, right: Array) -> Array:
        return np.einsum(spec, left * 1.0, right * 1.0, optimize=True) > 0

    live_a, live_b = (a != 0) | (not masks[0]), (b != 0) | (not masks[1])
    if np.iscomplexobj(result):
        return np.where(any_pair(~finite_a, live_b) | any_pair(live_a, ~finite_b), np.nan, result)
    undefined = any_pair(np.isnan(a), live_b) | any_pair(live_a, np.isnan(b))
    undefined |= any_pair(np.isinf(a), live_b & (b == 0)) | any_pair(live_a & (a == 0), np.isinf(b))
    up, down = (
        any_pair(a == np.inf, sign * b > 0)
        | any_pair(a == -np.inf, sign * b < 0)
        | any_pair(sign * a > 0, b == np.inf)
        | any_pair(sign * a < 0, b == -np.inf)
        for sign in (1, -1)
    )
    result = np.where(up, np.inf, np.where(down, -np.inf, result))
    return np.where(undefined | (up & down), np.nan, result)[()]


def _contract(a: Array, b: Array, *, subscripts: Subscripts, masks: tuple[bool, bool]) -> Array:
    if any(masks):
        return zero_wins_einsum(str(subscripts), a, b, masks)
    return np.einsum(str(subscripts), a, b)


# `masks` is as for `masked_multiply`.
contract = Op("contract", _contracted, _contract, linear_in=EITHER)


def contract_by(
    a: Tensor,
    left: Sequence[Hashable],
    b: Tensor,
    right: Sequence[Hashable],
    out: Sequence[Hashable],
    masks: tuple[bool, bool] = UNMASKED,
) -> Tensor:
    """The einsum of two tensors of one dtype, whose axes have any names, none twice in a place."""
    a, left = _sum_unshared(a, left, {*right, *out})
    b, right = _sum_unshared(b, right, {*left, *out})
    sizes = dict(zip(left, a._type.shape, strict=True))
    for name, dim in zip(right, b._type.shape, strict=True):
        sizes[name] = common_dim([sizes.get(name, dim), dim])
        if sizes[name] is None:
            raise ShapeError(f"shapes {a._type.shape} and {b._type.shape} are not aligned")
    numbers = {name: number for number, name in enumerate(sizes)}
    subscripts = Subscripts(*(tuple(numbers[name] for name in part) for part in (left, right, out)))
    a, b = conform(a, [sizes[n] for n in left]), conform(b, [sizes[n] for n in right])
    return contract(a, b, subscripts=subscripts, masks=masks)


def _sum_unshared(
    x: Tensor, names: Sequence[Hashable], shared: set[Hashable]
) -> tuple[Tensor, Sequence[Hashable]]:
    axes = [axis for axis, name in enumerate(names) if name not in shared]
    return reduce_sum.over(x, axes), without(names, axes)
